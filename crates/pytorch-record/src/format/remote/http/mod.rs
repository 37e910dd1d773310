//! HTTP for the Hub and the web: redirects, retries, and who gets the token.

mod file;
mod pace;

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
pub use file::{HttpFile, Version, body_start};
pub use pace::Attempts;
use pace::Pace;
use reqwest::header::{ACCEPT_ENCODING, LOCATION, RANGE, RETRY_AFTER};
use reqwest::{Method, Response, StatusCode, Url, redirect};
use tokio::time::error::Elapsed;
use tokio::time::timeout;

use super::runtime::block_on;
use crate::error::{Error, Result, error};

const MOST_REDIRECTS: usize = 10;

pub struct Http {
    client: reqwest::Client,
    token: Option<Token>,
    /// How long a server may send nothing.
    silence: Duration,
    pace: Pace,
}

pub struct Token {
    pub secret: String,
    /// It goes to this address's scheme, host and port alone.
    pub home: Url,
}

#[derive(Clone)]
pub struct Request {
    pub method: Method,
    pub url: Url,
    pub range: Option<Range<u64>>,
    /// For all of it. Without one, only silence counts.
    pub timeout: Option<Duration>,
    /// Whether a redirect is itself the answer.
    pub is_answer: fn(&Response) -> bool,
}

/// Why a request failed. Each kind of source has its own words for that.
pub enum Trouble {
    /// No request can be made of the token or the address.
    Unsendable,
    NoConnection(reqwest::Error),
    TimedOut,
    Cut,
    Refused(Refusal),
    /// An answer that fits no request of ours.
    Nonsense,
    /// A redirect from https to http.
    Insecure,
    Replaced,
    Other(Error),
}

pub struct Refusal {
    pub status: StatusCode,
    /// The Hub's name for the reason.
    pub code: String,
    pause: Option<Duration>,
}

impl Http {
    pub fn new(token: Option<Token>, silence: Duration) -> Result<Self> {
        let builder = reqwest::Client::builder()
            .user_agent(concat!("pytorch-record/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            // HTTP/2 would put all pieces on one connection.
            .http1_only();
        let client = builder.build().map_err(|cause| {
            error!(
                Network,
                "cannot set up a client; check the proxy and certificates"
            )
            .caused_by(cause)
        })?;
        Ok(Self {
            client,
            token,
            silence,
            pace: Pace::new(),
        })
    }

    /// Sends a request and lets `read` take its response, both again after transient trouble.
    pub fn exchange<T: Send, F: Future<Output = Result<T, Trouble>> + Send>(
        &self,
        request: &Request,
        mut attempts: Attempts,
        read: impl Fn(Response) -> F + Sync,
    ) -> Result<T, Trouble> {
        loop {
            let attempt = async { read(self.send(request.clone()).await?).await };
            match block_on(self.pace.run(attempt))? {
                Ok(answer) => return Ok(answer),
                Err(trouble) => attempts.pause_after(trouble, &self.pace)?,
            }
        }
    }

    /// The next part of a body.
    pub async fn chunk(&self, response: &mut Response) -> Result<Option<Bytes>, Trouble> {
        let chunk = timeout(self.silence, response.chunk()).await??;
        self.pace.note_arrival();
        Ok(chunk)
    }

    /// Up to `limit` bytes of a body.
    pub async fn body(&self, mut response: Response, limit: u64) -> Result<Vec<u8>, Trouble> {
        let mut bytes = Vec::new();
        // One turn more lets a body of just that length end, and its connection be used again.
        while bytes.len() as u64 <= limit
            && let Some(chunk) = self.chunk(&mut response).await?
        {
            bytes.extend_from_slice(&chunk);
        }
        bytes.truncate(limit as usize);
        Ok(bytes)
    }

    /// Follows redirects, and gives a response only if it is no refusal.
    async fn send(&self, mut request: Request) -> Result<Response, Trouble> {
        for _ in 0..MOST_REDIRECTS {
            let limit = request.timeout.unwrap_or(self.silence);
            let response = timeout(limit, self.build(&request).send()).await??;
            let status = response.status();
            if status.is_success() || (status.is_redirection() && (request.is_answer)(&response)) {
                return Ok(response);
            }
            if !status.is_redirection() {
                return Err(Trouble::Refused(Refusal::of(&response)));
            }
            request.url = redirect_target(&request.url, &response)?;
        }
        Err(Trouble::Nonsense)
    }

    fn build(&self, request: &Request) -> reqwest::RequestBuilder {
        let mut builder = self
            .client
            .request(request.method.clone(), request.url.clone())
            .header(ACCEPT_ENCODING, "identity");
        if let Some(token) = &self.token
            && request.url.origin() == token.home.origin()
        {
            builder = builder.bearer_auth(&token.secret);
        }
        if let Some(range) = &request.range {
            builder = builder.header(RANGE, format!("bytes={}-{}", range.start, range.end - 1));
        }
        if let Some(timeout) = request.timeout {
            builder = builder.timeout(timeout);
        }
        builder
    }
}

impl Request {
    pub fn get(url: Url, range: Option<Range<u64>>) -> Self {
        Self {
            method: Method::GET,
            url,
            range,
            timeout: None,
            is_answer: |_| false,
        }
    }
}

pub fn redirect_target(from: &Url, response: &Response) -> Result<Url, Trouble> {
    let location = header(response, LOCATION.as_str()).ok_or(Trouble::Nonsense)?;
    let target = from.join(location).map_err(|_| Trouble::Nonsense)?;
    match (from.scheme(), target.scheme()) {
        (_, "https") | ("http", "http") => Ok(target),
        (_, "http") => Err(Trouble::Insecure),
        _ => Err(Trouble::Nonsense),
    }
}

pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

impl Refusal {
    fn of(response: &Response) -> Self {
        let seconds = header(response, RETRY_AFTER.as_str()).and_then(|text| text.parse().ok());
        Self {
            status: response.status(),
            code: header(response, "x-error-code").unwrap_or_default().into(),
            pause: seconds.map(Duration::from_secs),
        }
    }

    pub fn is_transient(&self) -> bool {
        self.status.is_server_error() || [408, 429].contains(&self.status.as_u16())
    }
}

impl Trouble {
    fn is_busy(&self) -> bool {
        matches!(self, Self::Refused(refusal) if [429, 503].contains(&refusal.status.as_u16()))
    }
}

impl From<reqwest::Error> for Trouble {
    fn from(cause: reqwest::Error) -> Self {
        if cause.is_builder() {
            Self::Unsendable
        } else if cause.is_timeout() {
            Self::TimedOut
        } else if cause.is_connect() {
            Self::NoConnection(cause.without_url())
        } else {
            Self::Cut
        }
    }
}

impl From<Elapsed> for Trouble {
    fn from(_: Elapsed) -> Self {
        Self::TimedOut
    }
}

impl From<Error> for Trouble {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}
