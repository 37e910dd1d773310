//! `https://` sources: a file on any server, and its neighbours.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, Once};

use foldhash::HashMap;
use percent_encoding::percent_decode_str;
use reqwest::{Response, StatusCode, Url};

use super::http::{self, Attempts, Http, HttpFile, Request, Trouble, Version};
use super::runtime::{TIMEOUT_VARIABLE, timeout};
use super::{Address, Work, companions};
use crate::error::{Error, Result, bail, error};
use crate::format::folder::{Folder, Presence, names};
use crate::format::sniff::{self, Content};
use crate::io::remote::{self, EDGE_BYTES, Origin, Ranges, RemoteFile};
use crate::io::{Blob, Spool};
use crate::progress::{Meter, Progress};
use crate::sync::lock;

struct WebFolder {
    http: Arc<Http>,
    /// Of the file that was named, or of the folder if it ends in a slash. Its query goes to the
    /// neighbours too, since one signature may cover them all.
    url: Url,
    progress: Option<Progress>,
    answers: Mutex<HashMap<String, Answer>>,
}

/// To the first request for a file.
#[derive(Clone)]
enum Answer {
    Found(Arc<Found>),
    Refused(Error),
}

struct Found {
    /// After redirects.
    place: Url,
    version: Version,
    ranges: Ranges,
    head: Vec<u8>,
}

struct WebFile(HttpFile);

pub fn parse(Address { scheme, rest }: Address<'_>) -> Result<Url> {
    Url::parse(&format!("{scheme}://{rest}"))
        .map_err(|cause| error!(Usage, "not a valid address: {cause}"))
}

pub fn with_folder<T>(url: Url, progress: Option<&Progress>, work: Work<'_, T>) -> Result<T> {
    let http = Arc::new(Http::new(None, timeout(TIMEOUT_VARIABLE))?);
    let folder_at = |url| WebFolder {
        http: http.clone(),
        url,
        progress: progress.cloned(),
        answers: Mutex::default(),
    };
    if let Some((archive, member)) = names::split_at_archive(url.path()) {
        let mut of_archive = url.clone();
        of_archive.set_path(archive);
        let folder = folder_at(of_archive);
        let name = folder.own_name();
        if folder.presence(&name)? == Presence::AtHand {
            return work(
                Arc::new(folder),
                Some(&format!("{name}/{}", decoded(member))),
            );
        }
    }
    let folder = folder_at(url);
    let name = folder.own_name();
    work(
        Arc::new(folder),
        Some(name.as_str()).filter(|name| !name.is_empty()),
    )
}

impl WebFolder {
    fn own_name(&self) -> String {
        names::file_of(&decoded(self.url.path())).into()
    }

    fn url_of(&self, name: &str) -> Url {
        let mut url = self.url.clone();
        // A signature covers the path as it was spelt.
        if name != self.own_name() {
            let mut segments = url.path_segments_mut().expect("a web address has a path");
            segments.pop().extend(name.split('/'));
        }
        url
    }

    fn answer(&self, name: &str) -> Result<Answer> {
        let attempts = match &*lock(&self.answers) {
            answers if let Some(known) = answers.get(name) => return Ok(known.clone()),
            answers if answers.is_empty() => Attempts::with_silences(1),
            _ => Attempts::new(),
        };
        let request = Request::get(self.url_of(name), Some(0..EDGE_BYTES));
        let answer = match self.http.exchange(&request, attempts, |response| {
            Found::read(&self.http, response)
        }) {
            Ok(found) => Answer::Found(Arc::new(found)),
            Err(Trouble::Refused(refusal))
                if refusal.status == StatusCode::RANGE_NOT_SATISFIABLE =>
            {
                Answer::Found(Arc::new(Found::empty(request.url)))
            }
            Err(Trouble::Refused(refusal)) if !refusal.is_transient() => {
                Answer::Refused(worded(Trouble::Refused(refusal)))
            }
            Err(trouble) => return Err(worded(trouble)),
        };
        Ok(lock(&self.answers)
            .entry(name.into())
            .or_insert(answer)
            .clone())
    }

    /// One response is one version, also where nothing tells versions apart.
    fn download_at_once(&self, name: &str, len: Option<u64>) -> Result<Blob> {
        warn_of_download(
            "the server gives no size, or neither ETag nor time, to tell the file's versions apart",
        );
        let read = |mut response: Response| async move {
            Version::of(&response)?;
            let meter = Meter::for_download(self.progress.as_ref(), len.unwrap_or(0));
            let (spool, mut received) = (Spool::new()?, 0);
            while let Some(chunk) = self.http.chunk(&mut response).await? {
                spool.write_at(received, &chunk)?;
                received += chunk.len() as u64;
                meter.add(chunk.len() as u64)?;
            }
            Ok(spool.range(0, received))
        };
        let request = Request::get(self.url_of(name), None);
        self.http
            .exchange(&request, Attempts::new(), read)
            .map_err(worded)
    }
}

impl Folder for WebFolder {
    fn names(&self) -> Result<Vec<String>> {
        let mut names = companions::usual_names_in(self)?;
        let own = self.own_name();
        if own.is_empty() && !names.iter().any(|name| names::is_weights(name)) {
            bail!(
                Usage,
                "a web folder cannot be listed, and this one has no weights under a standard name; add the file's name to the address"
            );
        }
        if !own.is_empty() && !names.contains(&own) {
            names.push(own);
        }
        Ok(names)
    }

    fn open(&self, name: &str, _: bool) -> Result<Blob> {
        let found = match self.answer(name)? {
            Answer::Found(found) => found,
            Answer::Refused(error) => return Err(error),
        };
        let Found {
            place,
            version,
            head,
            ..
        } = &*found;
        match version.len {
            len if len == Some(head.len() as u64) || found.is_web_page() => {
                Ok(Blob::memory(Arc::new(head.clone())))
            }
            Some(len) if version.stamp.is_some() => {
                let file = HttpFile::new(self.http.clone(), self.url_of(name), place.clone(), len);
                let origin = WebFile(file.known_as(version.clone(), found.ranges));
                let name = if name == self.own_name() { "" } else { name };
                let file = RemoteFile::new(name, len, origin, self.progress.clone())?;
                file.keep_head(head.clone());
                Ok(file.blob())
            }
            len => self.download_at_once(name, len),
        }
    }

    fn path(&self, name: &str) -> Result<PathBuf> {
        let file = self.open(name, true)?;
        companions::copy_to_disk(self.url.as_str(), name, &file, self.progress.as_ref())
    }

    /// Some servers answer any path with a page, or with their one file.
    fn presence(&self, name: &str) -> Result<Presence> {
        let Answer::Found(found) = self.answer(name)? else {
            return Ok(Presence::Absent);
        };
        let is_checkpoint =
            sniff::identify_head(&found.head).is_ok_and(|content| content != Content::Json);
        Ok(
            match found.is_web_page() || (is_checkpoint && name.ends_with(".json")) {
                true => Presence::Absent,
                false => Presence::AtHand,
            },
        )
    }

    fn is_whole(&self) -> bool {
        false
    }

    fn is_remote(&self) -> bool {
        true
    }
}

impl Found {
    async fn read(client: &Http, response: Response) -> Result<Self, Trouble> {
        let (place, mut version) = (response.url().clone(), Version::of(&response)?);
        let is_whole_file = response.status() == StatusCode::OK;
        if http::body_start(&response)? != 0 {
            return Err(Trouble::Nonsense);
        }
        let head = client.body(response, EDGE_BYTES).await?;
        if is_whole_file && (head.len() as u64) < EDGE_BYTES {
            version.len = Some(head.len() as u64);
        }
        let ranges = if is_whole_file {
            Ranges::Ignored
        } else {
            Ranges::Served
        };
        Ok(Self {
            place,
            version,
            ranges,
            head,
        })
    }

    fn empty(place: Url) -> Self {
        let version = Version {
            len: Some(0),
            stamp: None,
        };
        Self {
            place,
            version,
            ranges: Ranges::Served,
            head: Vec::new(),
        }
    }

    fn is_web_page(&self) -> bool {
        let start = self.head.trim_ascii_start();
        let starts_with = |mark: &&[u8]| {
            start
                .get(..mark.len())
                .is_some_and(|start| start.eq_ignore_ascii_case(mark))
        };
        [&b"<!doctype"[..], b"<html", b"<?xml"]
            .iter()
            .any(starts_with)
    }
}

impl Origin for WebFile {
    fn fetch(&self, start: u64, out: &mut [u8]) -> Result<Ranges> {
        self.0.fetch(start, out).map_err(worded)
    }

    fn download(&self, meter: &Meter) -> Result<Blob> {
        warn_of_download("the server sends no parts of a file");
        let spool = Spool::new()?;
        let sink = &mut |position, bytes: &[u8]| {
            spool.write_at(position, bytes)?;
            meter.add(bytes.len() as u64)
        };
        self.0.receive_all(sink).map_err(worded)?;
        Ok(spool.range(0, self.0.len))
    }
}

/// Once, however many shards there are.
fn warn_of_download(reason: &str) {
    static WARNING: Once = Once::new();
    WARNING.call_once(|| log::warn!(target: "pytorch_record::open", "{reason}, so all of it is downloaded to a temporary file"));
}

pub fn decoded(path: &str) -> String {
    percent_decode_str(path).decode_utf8_lossy().into_owned()
}

fn worded(trouble: Trouble) -> Error {
    match trouble {
        Trouble::Unsendable => error!(Usage, "no request can be made of this address"),
        Trouble::NoConnection(cause) => error!(
            Network,
            "the server is unreachable; check the address, the network, the proxy and certificates"
        )
        .caused_by(cause),
        Trouble::TimedOut => error!(
            Network,
            "the request timed out; on a slow network, raise {TIMEOUT_VARIABLE}"
        ),
        Trouble::Cut => error!(
            Network,
            "the transfer was interrupted again and again; try again later"
        ),
        Trouble::Refused(refusal) => match refusal.status.as_u16() {
            status @ (401 | 403) => error!(
                Network,
                "access is denied (HTTP {status}); check the address and its login, and that a signed one is whole and has not expired"
            ),
            status @ (404 | 410) => error!(
                Network,
                "the server has no such file (HTTP {status}); check the address"
            ),
            status if refusal.is_transient() => error!(
                Network,
                "the server cannot serve it now (HTTP {status}); try again later"
            ),
            status => error!(
                Network,
                "the server refuses the request (HTTP {status}); check the address"
            ),
        },
        Trouble::Nonsense => error!(
            Network,
            "the server's answer does not fit the request; download the file by other means, and open that"
        ),
        Trouble::Insecure => error!(
            Network,
            "the server redirects from https to http, where anyone could change the weights; to accept that, give the http address"
        ),
        Trouble::Replaced => remote::replaced(),
        Trouble::Other(error) => error,
    }
}
