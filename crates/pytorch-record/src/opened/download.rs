//! What a source on a server needs before its values are read.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::{HashMap, HashSet};

use super::Opened;
use crate::error::Result;
use crate::io::remote::{RemoteFile, side_by_side};
use crate::progress::{self, Meter, Progress};
use crate::tensor::{Tensor, footprint};

const FILES_AT_ONCE: usize = 8;
/// Reading this much of a source counts as loading it, so that a model beside Adam's two moments is
/// cached too.
const LARGE_PART: f64 = 0.3;
/// A rank's share is fetched whole only if that takes hardly more.
const NEARLY_ALL: f64 = 0.95;

type Files = Vec<Arc<RemoteFile>>;

impl Opened {
    /// Downloads the source into its cache, if it has one and `tensors` are a large part of it. Gives the
    /// progress function for reading them, which counts on from the download's bytes.
    pub fn prepare<'a>(
        &self,
        tensors: impl IntoIterator<Item = &'a Tensor>,
    ) -> Result<Option<Progress>> {
        self.download_for(tensors)?;
        let downloaded = self.downloaded.swap(0, Relaxed);
        let progress = self.options.progress.as_ref();
        Ok(progress.map(|progress| progress::between(progress, downloaded, 0)))
    }

    pub(super) fn download_for<'a>(
        &self,
        tensors: impl IntoIterator<Item = &'a Tensor>,
    ) -> Result<()> {
        let remote: Vec<_> = tensors
            .into_iter()
            .filter(|tensor| tensor.is_remote())
            .collect();
        let files = worth_downloading(&remote);
        if files.is_empty() {
            return Ok(());
        }
        let bytes = files.iter().map(|file| file.len).sum();
        let to_read = remote.iter().map(|tensor| tensor.count() as u64).sum();
        let progress = self.options.progress.as_ref();
        let progress = progress.map(|progress| progress::between(progress, 0, to_read));
        let meter = Meter::for_download(progress.as_ref(), bytes);
        side_by_side(&files, FILES_AT_ONCE, |file| file.download(&meter))?;
        self.downloaded.store(bytes, Relaxed);
        Ok(())
    }

    /// Fails if a request has. Whatever was concluded without its bytes must then not be shown.
    pub fn check_requests(&self) -> Result<()> {
        let mut outcome = Ok(());
        for stored in &self.rewriter.stored {
            stored.tensor.for_each_remote_file(&mut |file| {
                if outcome.is_ok() {
                    outcome = file.check();
                }
            });
        }
        outcome
    }
}

fn worth_downloading(tensors: &[&Tensor]) -> Files {
    let address = |file: &Arc<RemoteFile>| Arc::as_ptr(file).addr();
    let mut wanted = HashMap::<usize, u64>::default();
    let mut touched = Files::new();
    for span in footprint::spans(tensors.iter().copied()) {
        if !wanted.contains_key(&address(&span.file)) {
            touched.push(span.file.clone());
        }
        *wanted.entry(address(&span.file)).or_default() += span.len();
    }
    let wanted_of = |file: &Arc<RemoteFile>| {
        wanted
            .get(&address(file))
            .map_or(0, |bytes| file.len.min(*bytes))
    };
    let has_shares = tensors.iter().any(|tensor| tensor.holds_share());
    let least_part = if has_shares { NEARLY_ALL } else { LARGE_PART };
    let mut chosen = Files::new();
    // An adapter and its base are two sources.
    while let Some(first) = touched.pop() {
        let mut source = first.cached_together();
        if source.is_empty() {
            continue;
        }
        let members: HashSet<_> = source.iter().map(address).collect();
        touched.retain(|file| !members.contains(&address(file)));
        source.retain(|file| file.copy().is_none());
        let size: u64 = source.iter().map(|file| file.len).sum();
        if source.iter().map(wanted_of).sum::<u64>() as f64 >= least_part * size as f64 {
            chosen.append(&mut source);
        }
    }
    chosen
}
