//! Requests to the Hub, and words for what goes wrong with them.

use std::sync::Arc;

use reqwest::header::{CONTENT_LENGTH, ETAG};
use reqwest::{Method, Response, StatusCode, Url};
use serde::Deserialize;

use super::address::Address;
use super::hashes::{Commit, FileHash};
use super::repository::Contents;
use super::settings::Settings;
use crate::error::{Error, Result, error};
use crate::format::folder::check_name;
use crate::format::remote::http::{
    self, Attempts, Http, HttpFile, Refusal, Request, Token, Trouble,
};
use crate::io::remote::replaced;
use crate::limits;

/// A large file's hash and size, on the redirect to where it is kept.
const LINKED_ETAG: &str = "x-linked-etag";
const LINKED_SIZE: &str = "x-linked-size";

pub struct Client {
    http: Arc<Http>,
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

/// What the Hub says of a file before it is downloaded.
pub struct Announcement {
    pub hash: FileHash,
    pub file: HttpFile,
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
        let token = settings.token.clone().map(|secret| Token {
            secret,
            home: endpoint.clone(),
        });
        Ok(Self {
            http: Arc::new(Http::new(token, settings.download_timeout)?),
            endpoint,
            settings,
            address: address.clone(),
        })
    }

    /// The commit that the address's revision stands for now, and its files.
    pub fn listing(&self) -> Result<Contents, Failure> {
        let Address {
            kind, id, revision, ..
        } = &self.address;
        let url = self.url(
            ["api", kind]
                .into_iter()
                .chain(id.split('/'))
                .chain(["revision", revision]),
        );
        let read = |response| self.http.body(response, limits::TEXT_FILE);
        let body = self.http.exchange(
            &self.question(Method::GET, url),
            Attempts::with_silences(0),
            read,
        );
        let body = body.map_err(|trouble| self.failure(trouble))?;
        let info: Info = serde_json::from_slice(&body).map_err(|_| not_the_hub())?;
        let commit = Commit::parse(&info.sha).ok_or_else(not_the_hub)?;
        if Commit::parse(revision).is_some_and(|asked| asked != commit) {
            return Err(not_the_hub());
        }
        let names = info.siblings.into_iter().map(|file| file.rfilename);
        Ok(Contents {
            is_listed: true,
            commit,
            names: names.filter(|name| check_name(name).is_ok()).collect(),
        })
    }

    pub fn announcement(&self, commit: &Commit, name: &str) -> Result<Announcement, Failure> {
        let url = self.file_url(commit, name);
        let request = Request {
            is_answer: announces_large_file,
            ..self.question(Method::HEAD, url.clone())
        };
        let response = self
            .http
            .exchange(&request, Attempts::new(), async |response| Ok(response));
        let response = response.map_err(|trouble| self.failure(trouble))?;
        let place = match announces_large_file(&response) {
            true => http::redirect_target(response.url(), &response)
                .map_err(|trouble| self.failure(trouble))?,
            false => response.url().clone(),
        };
        let header = |name: &str| http::header(&response, name);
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
            (Some(hash), Some(len)) => Ok(Announcement {
                hash,
                file: HttpFile::new(self.http.clone(), url, place, len),
            }),
            _ => Err(error!(
                Hub,
                "the server announces no hash and size to check the file by; check HF_ENDPOINT"
            )
            .into()),
        }
    }

    fn question(&self, method: Method, url: Url) -> Request {
        Request {
            method,
            timeout: Some(self.settings.metadata_timeout),
            ..Request::get(url, None)
        }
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

    pub fn failure(&self, trouble: Trouble) -> Failure {
        let unreachable = match trouble {
            Trouble::Refused(refusal) => return self.refusal(&refusal),
            Trouble::Nonsense | Trouble::Insecure => return not_the_hub(),
            Trouble::Replaced => return replaced().into(),
            Trouble::Other(error) => return error.into(),
            Trouble::Unsendable => {
                return error!(
                    Hub,
                    "no request can be made; check that HF_TOKEN and HF_ENDPOINT hold nothing else"
                )
                .into();
            }
            Trouble::TimedOut => error!(
                Hub,
                "the Hub is unreachable: the request timed out; on a slow network, raise HF_HUB_ETAG_TIMEOUT and HF_HUB_DOWNLOAD_TIMEOUT"
            ),
            Trouble::NoConnection(cause) => error!(
                Hub,
                "the Hub is unreachable; check the network, the proxy, certificates and HF_ENDPOINT"
            )
            .caused_by(cause),
            Trouble::Cut => error!(
                Hub,
                "the transfer was interrupted again and again; run again to go on with it"
            ),
        };
        Failure::Unreachable(unreachable)
    }

    fn refusal(&self, Refusal { status, code, .. }: &Refusal) -> Failure {
        let Address { id, revision, .. } = &self.address;
        match (code.as_str(), *status) {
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

fn announces_large_file(response: &Response) -> bool {
    let has = |header| response.headers().contains_key(header);
    response.status().is_redirection() && has(LINKED_ETAG) && has(LINKED_SIZE)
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
