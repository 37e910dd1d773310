//! Ranges of one version of a file. A transfer that is cut goes on where it stopped.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use reqwest::header::{CONTENT_ENCODING, CONTENT_RANGE, ETAG, LAST_MODIFIED};
use reqwest::{Response, StatusCode, Url};

use super::{Attempts, Http, Request, Trouble, header};
use crate::error::Result;
use crate::format::remote::runtime::block_on;
use crate::io::remote::Ranges;
use crate::sync::lock;

/// Headers lie this near a file's start, so they are worth having from a server that sends it all.
const NEAR_START: u64 = 1 << 20;

pub struct HttpFile {
    http: Arc<Http>,
    url: Url,
    /// Where its redirects led last. That saves a round trip, until a signature there expires.
    place: Mutex<Url>,
    pub len: u64,
    /// As the first response gave it.
    version: OnceLock<Version>,
    ignores_ranges: AtomicBool,
}

/// What a response tells of the whole file.
#[derive(Clone, PartialEq)]
pub struct Version {
    pub len: Option<u64>,
    /// Its ETag, or else its time.
    pub stamp: Option<String>,
}

/// Takes a position and the bytes from there on. It is also called with none, so that it may stop
/// the attempts.
type Sink<'a> = &'a mut (dyn FnMut(u64, &[u8]) -> Result<()> + Send);

/// What is left to receive.
struct Transfer<'a> {
    range: Range<u64>,
    /// Of a response that starts too early, as many bytes may be thrown away.
    most_skipped: u64,
    sink: Sink<'a>,
}

impl HttpFile {
    pub fn new(http: Arc<Http>, url: Url, place: Url, len: u64) -> Self {
        Self {
            http,
            place: Mutex::new(with_login_of(&url, place)),
            url,
            len,
            version: OnceLock::new(),
            ignores_ranges: false.into(),
        }
    }

    /// For a file that has answered a request already.
    pub fn known_as(self, version: Version, ranges: Ranges) -> Self {
        Self {
            version: version.into(),
            ignores_ranges: (ranges == Ranges::Ignored).into(),
            ..self
        }
    }

    /// For a caller who checks a hash. The nodes of a mirror may each have their own ETag.
    pub fn of_any_stamp(&self) -> Self {
        let file = Self::new(
            self.http.clone(),
            self.url.clone(),
            lock(&self.place).clone(),
            self.len,
        );
        let ranges = if self.ignores_ranges.load(Relaxed) {
            Ranges::Ignored
        } else {
            Ranges::Served
        };
        file.known_as(
            Version {
                len: Some(self.len),
                stamp: None,
            },
            ranges,
        )
    }

    pub fn fetch(&self, start: u64, out: &mut [u8]) -> Result<Ranges, Trouble> {
        self.receive(start..start + out.len() as u64, &mut |position, bytes| {
            out[(position - start) as usize..][..bytes.len()].copy_from_slice(bytes);
            Ok(())
        })
    }

    pub fn receive(&self, range: Range<u64>, sink: Sink<'_>) -> Result<Ranges, Trouble> {
        self.run(Transfer {
            range,
            most_skipped: NEAR_START,
            sink,
        })
    }

    /// On one connection, whether or not the server serves ranges.
    pub fn receive_all(&self, sink: Sink<'_>) -> Result<(), Trouble> {
        let transfer = Transfer {
            range: 0..self.len,
            most_skipped: u64::MAX,
            sink,
        };
        self.run(transfer).map(drop)
    }

    fn run(&self, mut transfer: Transfer<'_>) -> Result<Ranges, Trouble> {
        let mut attempts = Attempts::new();
        while !transfer.range.is_empty() {
            let start = transfer.range.start;
            match block_on(self.http.pace.run(self.attempt(&mut transfer)))? {
                Ok(Ranges::Ignored) => return Ok(Ranges::Ignored),
                Ok(Ranges::Served) => {}
                Err(Trouble::Cut | Trouble::TimedOut) if transfer.range.start > start => {
                    attempts = Attempts::new();
                }
                Err(trouble) => attempts.pause_after(trouble, &self.http.pace)?,
            }
        }
        Ok(Ranges::Served)
    }

    async fn attempt(&self, transfer: &mut Transfer<'_>) -> Result<Ranges, Trouble> {
        let Transfer { range, sink, .. } = transfer;
        sink(range.start, &[])?;
        if self.ignores_ranges.load(Relaxed) && range.start > transfer.most_skipped {
            return Ok(Ranges::Ignored);
        }
        let mut response = self.request(range).await?;
        if response.status() == StatusCode::OK && *range != (0..self.len) {
            self.ignores_ranges.store(true, Relaxed);
        }
        let mut position = self.check(&response)?;
        match range.start.checked_sub(position) {
            None => return Err(Trouble::Nonsense),
            Some(skipped) if skipped > transfer.most_skipped => return Ok(Ranges::Ignored),
            Some(_) => {}
        }
        while !range.is_empty() {
            let chunk = self.http.chunk(&mut response).await?.ok_or(Trouble::Cut)?;
            let end = range.end.min(position + chunk.len() as u64);
            if end > range.start {
                sink(
                    range.start,
                    &chunk[(range.start - position) as usize..(end - position) as usize],
                )?;
                range.start = end;
            }
            position += chunk.len() as u64;
        }
        Ok(Ranges::Served)
    }

    async fn request(&self, range: &Range<u64>) -> Result<Response, Trouble> {
        let get = |url: &Url| {
            self.http
                .send(Request::get(url.clone(), Some(range.clone())))
        };
        let place = lock(&self.place).clone();
        let outcome = match get(&place).await {
            Err(Trouble::Refused(refusal)) if place != self.url && !refusal.is_transient() => {
                get(&self.url).await
            }
            outcome => outcome,
        };
        match outcome {
            Ok(response) => {
                *lock(&self.place) = with_login_of(&self.url, response.url().clone());
                Ok(response)
            }
            Err(Trouble::Refused(refusal))
                if refusal.status == StatusCode::RANGE_NOT_SATISFIABLE =>
            {
                Err(Trouble::Replaced)
            }
            Err(trouble) => Err(trouble),
        }
    }

    /// Gives the position of the body's first byte.
    fn check(&self, response: &Response) -> Result<u64, Trouble> {
        let version = Version::of(response)?;
        let first = self.version.get_or_init(|| version.clone());
        let has_other_stamp = first.stamp.is_some() && version.stamp != first.stamp;
        if has_other_stamp || version.len.is_some_and(|len| len != self.len) {
            return Err(Trouble::Replaced);
        }
        body_start(response)
    }
}

impl Version {
    pub fn of(response: &Response) -> Result<Self, Trouble> {
        if header(response, CONTENT_ENCODING.as_str()).is_some_and(|coding| coding != "identity") {
            return Err(Trouble::Nonsense);
        }
        let etag = header(response, ETAG.as_str()).map(|etag| etag.trim_start_matches("W/"));
        Ok(Self {
            len: content_range(response)?
                .map_or(response.content_length(), |range| range.whole_len),
            stamp: etag
                .or(header(response, LAST_MODIFIED.as_str()))
                .map(String::from),
        })
    }
}

/// A response's address has lost its login, which is good for its own host.
fn with_login_of(url: &Url, mut place: Url) -> Url {
    if place.origin() == url.origin() {
        place
            .set_username(url.username())
            .and(place.set_password(url.password()))
            .ok();
    }
    place
}

/// Where in the file a response's body starts.
pub fn body_start(response: &Response) -> Result<u64, Trouble> {
    Ok(content_range(response)?.map_or(0, |range| range.start))
}

struct ContentRange {
    start: u64,
    whole_len: Option<u64>,
}

/// `None` for a response with the whole file.
fn content_range(response: &Response) -> Result<Option<ContentRange>, Trouble> {
    let parse = |text: &str| {
        let (range, whole_len) = text.strip_prefix("bytes ")?.split_once('/')?;
        Some(ContentRange {
            start: range.split_once('-')?.0.parse().ok()?,
            whole_len: whole_len.parse().ok(),
        })
    };
    match response.status() {
        StatusCode::OK => Ok(None),
        StatusCode::PARTIAL_CONTENT => {
            let range = header(response, CONTENT_RANGE.as_str()).and_then(parse);
            range.map(Some).ok_or(Trouble::Nonsense)
        }
        _ => Err(Trouble::Nonsense),
    }
}
