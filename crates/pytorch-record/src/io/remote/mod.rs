//! Files on a server, read by position like any other. Nothing here knows a protocol.
//!
//! A read is served by the first of these that has its bytes: a whole copy on this machine, a pass's
//! [`Prefetch`], the scraps of earlier reads, and a request of its own.

mod pieces;
mod prefetch;
mod scraps;

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread;

pub use pieces::Span;
pub use prefetch::Prefetch;
use scraps::Scraps;

use super::{Blob, Input, zeroed};
use crate::error::{Error, Result, bail, error};
use crate::progress::{Meter, Progress};
use crate::sync::lock;
use crate::{limits, text};

/// Requests that are under way at one time.
pub const CONNECTIONS: usize = 32;
/// So much comes sooner on the connection that is open than a second one is made.
pub const ONE_CONNECTION_BYTES: u64 = 2 << 20;
/// What is fetched of a file's start or end, when anything there is read.
pub const EDGE_BYTES: u64 = 16 << 10;

/// One version of a file on a server. Once that is gone, every call fails.
pub trait Origin: Send + Sync {
    fn fetch(&self, start: u64, out: &mut [u8]) -> Result<Ranges>;

    /// Brings the whole file onto this machine.
    fn download(&self, meter: &Meter) -> Result<Blob>;

    /// Whether a download is kept, and checked against a hash.
    fn has_cache(&self) -> bool {
        false
    }

    /// If there is a cache, all files of this one's source.
    fn cached_together(&self) -> Vec<Arc<RemoteFile>> {
        Vec::new()
    }
}

/// What a server does with a request for a part of a file.
#[derive(Clone, Copy, PartialEq)]
pub enum Ranges {
    Served,
    Ignored,
}

pub struct RemoteFile {
    /// For errors, if the source has other files too.
    name: String,
    pub len: u64,
    origin: Box<dyn Origin>,
    /// For a download that comes about in the middle of other work.
    progress: Option<Progress>,
    copy: OnceLock<Blob>,
    downloading: Mutex<()>,
    prefetches: Mutex<Vec<Weak<prefetch::Shared>>>,
    scraps: Mutex<Scraps>,
    /// The first failure stays, so that a caller who carries on without some bytes cannot succeed.
    failure: OnceLock<Error>,
}

impl RemoteFile {
    pub fn new(
        name: &str,
        len: u64,
        origin: impl Origin + 'static,
        progress: Option<Progress>,
    ) -> Result<Arc<Self>> {
        if len > limits::REMOTE_FILE {
            let [len, limit] = [len, limits::REMOTE_FILE].map(text::byte_size);
            bail!(
                Limit,
                "the server gives its size as {len}, over the limit of {limit}"
            );
        }
        Ok(Arc::new(Self {
            name: name.into(),
            len,
            origin: Box::new(origin),
            progress,
            copy: OnceLock::new(),
            downloading: Mutex::default(),
            prefetches: Mutex::default(),
            scraps: Mutex::default(),
            failure: OnceLock::new(),
        }))
    }

    pub fn blob(self: Arc<Self>) -> Blob {
        Blob {
            start: 0,
            len: self.len,
            input: Arc::new(Input::Remote(self)),
        }
    }

    /// Keeps bytes that came with the file's description.
    pub fn keep_head(&self, bytes: Vec<u8>) {
        lock(&self.scraps).add(0, bytes);
    }

    pub fn copy(&self) -> Option<&Blob> {
        self.copy.get()
    }

    pub fn cached_together(&self) -> Vec<Arc<Self>> {
        self.origin.cached_together()
    }

    /// Fails if any request for this file has, or if its copy has changed.
    pub fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)?;
        self.copy()
            .map_or(Ok(()), |copy| copy.input.check_unchanged())
    }

    pub fn read_at(&self, mut position: u64, mut out: &mut [u8]) -> Result<()> {
        while !out.is_empty() {
            if let Some(copy) = self.copy() {
                return copy.read_at(position, out);
            }
            let copied = self.read_some(position, out)?;
            position += copied as u64;
            out = &mut out[copied..];
        }
        Ok(())
    }

    /// Gives 0 if it has only made the bytes available.
    fn read_some(&self, position: u64, out: &mut [u8]) -> Result<usize> {
        for prefetch in self.prefetches() {
            if let Some(copied) = prefetch.read(self, position, out)? {
                return Ok(copied);
            }
        }
        let scraps = lock(&self.scraps);
        if let Some(copied) = scraps.read(position, out) {
            return Ok(copied);
        }
        let range = scraps.worth_fetching(position..position + out.len() as u64, self.len);
        // A parser that reads this much, such as that of a plain pickle, will read the rest.
        let is_reading_all = scraps.ever_added + (range.end - range.start) > self.len / 2;
        drop(scraps);
        if is_reading_all && self.origin.has_cache() {
            return self.download_unannounced().map(|()| 0);
        }
        let Some(bytes) = self.fetch_scrap(range.clone())? else {
            return Ok(0);
        };
        let copied = copy_from(&bytes, position - range.start, out);
        lock(&self.scraps).add(range.start, bytes);
        Ok(copied)
    }

    fn fetch_scrap(&self, range: Range<u64>) -> Result<Option<Vec<u8>>> {
        self.fetch(range.start, zeroed((range.end - range.start) as usize)?)
    }

    /// Gives the buffer back filled, or `None` if the whole file is here instead.
    fn fetch<B: AsMut<[u8]>>(&self, start: u64, mut buffer: B) -> Result<Option<B>> {
        if self.copy().is_some() {
            return Ok(None);
        }
        self.check()?;
        if self.noting_failure(self.origin.fetch(start, buffer.as_mut()))? == Ranges::Served {
            return Ok(Some(buffer));
        }
        self.download_unannounced().map(|()| None)
    }

    fn download_unannounced(&self) -> Result<()> {
        let _alone = lock(&self.downloading);
        let meter = Meter::for_download(self.progress.as_ref(), self.len);
        self.noting_failure(self.download_alone(&meter))
    }

    /// From then on, all reads are from the copy.
    pub fn download(&self, meter: &Meter) -> Result<()> {
        let _alone = lock(&self.downloading);
        self.download_alone(meter)
    }

    fn download_alone(&self, meter: &Meter) -> Result<()> {
        self.check()?;
        if self.copy().is_some() {
            return Ok(());
        }
        let copy = self
            .origin
            .download(meter)
            .map_err(|error| self.named(error))?;
        // The headers came on their own, and no hash has covered them.
        if copy.len != self.len || !std::mem::take(&mut *lock(&self.scraps)).agree_with(&copy)? {
            return self.noting_failure(Err(replaced()));
        }
        self.copy.set(copy).ok();
        Ok(())
    }

    /// Whether a read of the range would need no request of its own.
    fn is_provided(&self, range: &Range<u64>) -> bool {
        let is_prefetched = |position| {
            let prefetches = self.prefetches();
            prefetches.iter().any(|pass| pass.includes(self, position))
        };
        lock(&self.scraps).hold(range)
            || [range.start, range.end - 1].into_iter().all(is_prefetched)
    }

    fn prefetches(&self) -> Vec<Arc<prefetch::Shared>> {
        let mut known = lock(&self.prefetches);
        known.retain(|pass| pass.upgrade().is_some_and(|pass| !pass.is_over()));
        known.iter().filter_map(Weak::upgrade).collect()
    }

    fn noting_failure<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| self.failure.get_or_init(|| self.named(error)).clone())
    }

    fn named(&self, error: Error) -> Error {
        match self.name.as_str() {
            "" => error,
            name => error.within(name),
        }
    }
}

impl Blob {
    /// For a caller who will read it from start to end, while it holds the result.
    pub fn prefetch_whole(&self) -> Result<Option<Prefetch>> {
        let Some(span) = Span::of(self) else {
            return Ok(None);
        };
        if span.file.origin.has_cache() && self.len > span.file.len / 2 {
            return span.file.download_unannounced().map(|()| None);
        }
        Ok(Prefetch::unless_provided(vec![span]))
    }
}

pub fn replaced() -> Error {
    error!(
        Damaged,
        "it changed on the server after it was opened; load it again once nothing writes to it"
    )
}

/// Fills as much of `out` as `bytes` have from `offset` on.
fn copy_from(bytes: &[u8], offset: u64, out: &mut [u8]) -> usize {
    let rest = &bytes[offset as usize..];
    let len = rest.len().min(out.len());
    out[..len].copy_from_slice(&rest[..len]);
    len
}

/// Maps items on up to `threads` threads, for work that mostly waits. After an error no more are
/// begun, and that of the earliest item is returned.
pub fn side_by_side<I: Sync, T: Send>(
    items: &[I],
    threads: usize,
    work: impl Fn(&I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let (next, outcomes) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
    let take_turns = || {
        loop {
            let number = next.fetch_add(1, Relaxed);
            let Some(outcome) = items.get(number).map(&work) else {
                break;
            };
            if outcome.is_err() {
                next.fetch_max(items.len(), Relaxed);
            }
            lock(&outcomes).push((number, outcome));
        }
    };
    thread::scope(|scope| {
        for _ in 1..threads.min(items.len()) {
            // Where no thread may start, this one does all.
            thread::Builder::new().spawn_scoped(scope, take_turns).ok();
        }
        take_turns();
    });
    let mut outcomes = std::mem::take(&mut *lock(&outcomes));
    outcomes.sort_unstable_by_key(|(number, _)| *number);
    outcomes.into_iter().map(|(_, outcome)| outcome).collect()
}
