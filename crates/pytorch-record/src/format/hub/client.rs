//! Requests to the Hub. No message quotes the server or an address: either can carry a token.

use std::io::Read;
use std::path::Path;
use std::thread;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use reqwest::blocking::Response;
use reqwest::header::{CONTENT_LENGTH, ETAG, LOCATION};
use reqwest::{Method, StatusCode, Url, redirect};
use serde::Deserialize;

use super::address::Address;
use super::hashes::{Commit, FileHash, PIECE_BYTES};
use super::settings::Settings;
use crate::error::{Error, Result, error};
use crate::format::folder::check_name;
use crate::io::replace::Replacement;
use crate::{limits, text};

const MOST_REDIRECTS: usize = 10;
/// Before each further attempt at a request that the server could not serve just now.
const PAUSES: [Duration; 2] = [Duration::from_millis(200), Duration::from_millis(800)];
/// A large file's hash and size, on the redirect to where it is kept.
const LINKED_ETAG: &str = "x-linked-etag";
const LINKED_SIZE: &str = "x-linked-size";

pub struct Client {
    http: reqwest::blocking::Client,
    endpoint: Url,
    settings: Settings,
    address: Address,
}

pub enum Failure {
    /// No answer, or the server's own trouble.
    Unreachable(Error),
    /// The repository is gated, private or unknown.
    Denied(Error),
    Final(Error),
}

pub struct Listing {
    pub commit: Commit,
    pub names: Vec<String>,
}

/// What the Hub says of a file before it is downloaded.
pub struct Announcement {
    pub hash: FileHash,
    len: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Request {
    Listing,
    Announcement,
    Download,
}

#[derive(Deserialize)]
struct Info {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

impl Client {
    pub fn new(settings: Settings, address: &Address) -> Result<Self> {
        let endpoint = Url::parse(&settings.endpoint)
            .ok()
            .filter(|url| url.has_host());
        let endpoint = endpoint.ok_or_else(|| {
            error!(
                Hub,
                "HF_ENDPOINT is no address such as https://huggingface.co"
            )
        })?;
        // A blocking client's own timeout applies to each read, and a request's to all of it.
        let builder = reqwest::blocking::Client::builder()
            .user_agent(concat!("pytorch-record/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .timeout(settings.download_timeout);
        let http = off_runtime(|| builder.build())?.map_err(|cause| {
            error!(
                Hub,
                "cannot set up the Hub client; check the proxy and certificates"
            )
            .caused_by(cause)
        })?;
        Ok(Self {
            http,
            endpoint,
            settings,
            address: address.clone(),
        })
    }

    /// The commit that the address's revision stands for now, and its files.
    pub fn listing(&self) -> Result<Listing, Failure> {
        let Address {
            kind, id, revision, ..
        } = &self.address;
        let url = self.url(
            ["api", kind]
                .into_iter()
                .chain(id.split('/'))
                .chain(["revision", revision]),
        );
        let body = off_runtime(|| {
            let mut body = Vec::new();
            let read = self
                .send(Request::Listing, url)?
                .take(limits::TEXT_FILE)
                .read_to_end(&mut body);
            read.map(|_| body).map_err(|_| interrupted())
        })??;
        let info: Info = serde_json::from_slice(&body).map_err(|_| not_the_hub())?;
        let commit = Commit::parse(&info.sha).ok_or_else(not_the_hub)?;
        if Commit::parse(revision).is_some_and(|asked| asked != commit) {
            return Err(not_the_hub());
        }
        let names = info.siblings.into_iter().map(|file| file.rfilename);
        Ok(Listing {
            commit,
            names: names.filter(|name| check_name(name).is_ok()).collect(),
        })
    }

    pub fn announcement(&self, commit: &Commit, name: &str) -> Result<Announcement, Failure> {
        let response =
            off_runtime(|| self.send(Request::Announcement, self.file_url(commit, name)))??;
        let header = |name: &str| response.headers().get(name)?.to_str().ok();
        if header("x-repo-commit")
            .is_some_and(|served| Commit::parse(served).as_ref() != Some(commit))
        {
            return Err(error!(
                Hub,
                "the server offers the file from another commit than {commit}; check HF_ENDPOINT"
            )
            .into());
        }
        let hash = header(LINKED_ETAG)
            .or(header(ETAG.as_str()))
            .and_then(FileHash::from_etag);
        let len = header(LINKED_SIZE)
            .or(header(CONTENT_LENGTH.as_str()))
            .and_then(|len| len.parse().ok());
        match (hash, len) {
            (Some(hash), Some(len)) => Ok(Announcement { hash, len }),
            _ => Err(error!(
                Hub,
                "the server announces no hash and size to check the file by; check HF_ENDPOINT"
            )
            .into()),
        }
    }

    /// Writes the file to `path`, if it is what was announced.
    pub fn download(
        &self,
        commit: &Commit,
        name: &str,
        announced: &Announcement,
        path: &Path,
    ) -> Result<(), Failure> {
        off_runtime(|| {
            let response = self.send(Request::Download, self.file_url(commit, name))?;
            let bar = progress_bar(name, announced.len);
            let outcome = receive(bar.wrap_read(response), announced, path);
            bar.finish_and_clear();
            outcome
        })?
    }

    fn url<'a>(&self, segments: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut()
            .expect("an address with a host has a path")
            .pop_if_empty()
            .extend(segments);
        url
    }

    fn file_url(&self, commit: &Commit, name: &str) -> Url {
        let Address { kind, id, .. } = &self.address;
        let kind = Some(kind.as_str()).filter(|&kind| kind != "models");
        let commit = commit.to_string();
        let repository = kind.into_iter().chain(id.split('/'));
        self.url(
            repository
                .chain(["resolve", &commit])
                .chain(name.split('/')),
        )
    }

    /// Gives a response only if it is the answer to the request.
    fn send(&self, request: Request, url: Url) -> Result<Response, Failure> {
        let mut response = self.follow(request, url.clone())?;
        for pause in PAUSES {
            if !is_transient(response.status()) {
                break;
            }
            thread::sleep(pause);
            response = self.follow(request, url.clone())?;
        }
        if response.status() == StatusCode::OK || announces_large_file(request, &response) {
            return Ok(response);
        }
        Err(self.refusal(&response))
    }

    /// Follows redirects. The token goes to the endpoint alone.
    fn follow(&self, request: Request, mut url: Url) -> Result<Response, Failure> {
        let method = if request == Request::Announcement {
            Method::HEAD
        } else {
            Method::GET
        };
        for _ in 0..MOST_REDIRECTS {
            let mut builder = self
                .http
                .request(method.clone(), url.clone())
                .header("accept-encoding", "identity");
            if let Some(token) = &self.settings.token
                && url.origin() == self.endpoint.origin()
            {
                builder = builder.bearer_auth(token);
            }
            if request != Request::Download {
                builder = builder.timeout(self.settings.metadata_timeout);
            }
            let response = builder.send().map_err(unanswered)?;
            let location = response
                .headers()
                .get(LOCATION)
                .and_then(|location| location.to_str().ok());
            match location {
                Some(location)
                    if response.status().is_redirection()
                        && !announces_large_file(request, &response) =>
                {
                    url = url.join(location).map_err(|_| not_the_hub())?;
                }
                _ => return Ok(response),
            }
        }
        Err(not_the_hub())
    }

    fn refusal(&self, response: &Response) -> Failure {
        let Address { id, revision, .. } = &self.address;
        let code = response
            .headers()
            .get("x-error-code")
            .and_then(|code| code.to_str().ok());
        match (code.unwrap_or_default(), response.status()) {
            ("GatedRepo", _) => Failure::Denied(error!(
                Hub,
                "{id} is gated; accept its terms on its page at huggingface.co, then set HF_TOKEN to a token of that account"
            )),
            ("RepoNotFound", _) => Failure::Denied(error!(
                Hub,
                "{id} does not exist or is private; check its spelling, or set HF_TOKEN to a token with access"
            )),
            ("RevisionNotFound", _) => Failure::Final(error!(
                Hub,
                "{id} has no revision `{revision}`; name a branch, tag or commit that exists"
            )),
            (_, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => Failure::Denied(error!(
                Hub,
                "access to {id} is denied: it is private, gated or does not exist; check its spelling and HF_TOKEN"
            )),
            (_, StatusCode::NOT_FOUND) => {
                Failure::Final(error!(Hub, "not found in {id} at `{revision}`"))
            }
            (_, StatusCode::TOO_MANY_REQUESTS) => Failure::Unreachable(error!(
                Hub,
                "the Hub limits the rate of requests; wait, or set HF_TOKEN"
            )),
            (_, status) if status.is_server_error() => Failure::Unreachable(error!(
                Hub,
                "the Hub is unreachable (HTTP {}); try again later",
                status.as_u16()
            )),
            _ => not_the_hub(),
        }
    }
}

fn receive(body: impl Read, announced: &Announcement, path: &Path) -> Result<(), Failure> {
    let file = Replacement::begin(path)?;
    let mut hasher = announced.hash.hasher(announced.len);
    // One byte more than was announced is enough to spoil the hash.
    let mut body = body.take(announced.len.saturating_add(1));
    let mut piece = vec![0; PIECE_BYTES];
    let mut received = 0;
    while let len @ 1.. = body.read(&mut piece).map_err(|_| interrupted())? {
        hasher.update(&piece[..len]);
        file.append(&piece[..len])?;
        received += len as u64;
    }
    if received < announced.len {
        return Err(interrupted());
    }
    if !announced.hash.matches(hasher) {
        return Err(error!(
            Hub,
            "the download does not match its announced hash, so it was not kept; run again to retry"
        )
        .into());
    }
    Ok(file.commit()?)
}

/// It draws only on a terminal.
fn progress_bar(name: &str, len: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")
        .expect("a valid template");
    ProgressBar::new(len)
        .with_style(style)
        .with_message(text::escape(name).into_owned())
}

/// The blocking client panics on a thread of an async runtime, which the caller's may be.
fn off_runtime<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T> {
    thread::scope(|scope| {
        let worker = thread::Builder::new().spawn_scoped(scope, work);
        let worker = worker.map_err(|cause| {
            error!(Io, "cannot start a thread for the Hub: {cause}").caused_by(cause)
        })?;
        Ok(worker
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

fn announces_large_file(request: Request, response: &Response) -> bool {
    let has = |header| response.headers().contains_key(header);
    request == Request::Announcement
        && response.status().is_redirection()
        && has(LINKED_ETAG)
        && has(LINKED_SIZE)
}

fn is_transient(status: StatusCode) -> bool {
    status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS
}

fn unanswered(cause: reqwest::Error) -> Failure {
    if cause.is_builder() {
        return error!(
            Hub,
            "no request can be made; check that HF_TOKEN and HF_ENDPOINT hold nothing else"
        )
        .into();
    }
    let error = match cause.is_timeout() {
        true => error!(
            Hub,
            "the Hub is unreachable: the request timed out; on a slow network, raise HF_HUB_ETAG_TIMEOUT and HF_HUB_DOWNLOAD_TIMEOUT"
        ),
        false => error!(
            Hub,
            "the Hub is unreachable; check the network, the proxy, certificates and HF_ENDPOINT"
        ),
    };
    Failure::Unreachable(error.caused_by(cause.without_url()))
}

fn interrupted() -> Failure {
    Failure::Unreachable(error!(
        Hub,
        "the download was interrupted or timed out; run again to retry, and on a slow network raise HF_HUB_DOWNLOAD_TIMEOUT"
    ))
}

/// A captive portal answers like this, so the cache may serve.
fn not_the_hub() -> Failure {
    Failure::Unreachable(error!(
        Hub,
        "the server's answer is not the Hub's; check HF_ENDPOINT"
    ))
}

impl Failure {
    pub fn into_error(self) -> Error {
        match self {
            Self::Unreachable(error) | Self::Denied(error) | Self::Final(error) => error,
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}
