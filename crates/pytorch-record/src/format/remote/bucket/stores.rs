//! A client for each kind of store, set up from the environment, and words for its errors.
//!
//! The client's own messages are never shown: they quote addresses and the server's answers, and
//! S3 answers an expired token with that token.

use std::env;
use std::error::Error as _;
use std::ffi::OsString;
use std::str::FromStr;

use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::client::{HttpError, HttpErrorKind};
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::{ClientOptions, ObjectStore, RetryConfig, RetryError};
use reqwest::Url;

use crate::error::{Error, Result, bail, error};
use crate::format::remote::runtime::{TIMEOUT_VARIABLE, timeout};

const RETRIES: usize = 8;

pub struct Store {
    pub client: Box<dyn ObjectStore>,
    /// Without a path.
    pub address: String,
    advice: &'static str,
}

pub fn advice(scheme: &str) -> &'static str {
    match scheme {
        "gs" => {
            "set GOOGLE_APPLICATION_CREDENTIALS, run `gcloud auth application-default login`, or for a public bucket set GOOGLE_SKIP_SIGNATURE=true"
        }
        "az" => {
            "set AZURE_STORAGE_ACCOUNT_NAME, and AZURE_STORAGE_ACCOUNT_KEY, AZURE_STORAGE_SAS_KEY or AZURE_USE_AZURE_CLI=true"
        }
        _ => {
            "set AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION (`aws configure export-credentials --format env` prints a profile's keys), or for a public bucket AWS_SKIP_SIGNATURE=true"
        }
    }
}

/// The builders have these methods by name only.
macro_rules! build {
    ($builder:ident, $prefix:literal, $address:expr) => {{
        let settings = Settings::with_prefix($prefix);
        let retry = RetryConfig {
            max_retries: RETRIES,
            ..RetryConfig::default()
        };
        let mut builder = $builder::from_env()
            .with_url($address)
            .with_retry(retry)
            .with_client_options(settings.client_options());
        for (key, value) in settings.known()? {
            builder = builder.with_config(key, value);
        }
        builder
            .build()
            .map(|store| Box::new(store) as Box<dyn ObjectStore>)
    }};
}

impl Store {
    pub fn connect(scheme: &str, bucket: &str) -> Result<Self> {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.$".contains(&byte);
        if bucket.is_empty() || !bucket.bytes().all(is_allowed) {
            bail!(Usage, "write it as {scheme}://bucket/path");
        }
        let (address, advice) = (format!("{scheme}://{bucket}"), advice(scheme));
        let client = match scheme {
            "gs" => build!(GoogleCloudStorageBuilder, "GOOGLE_", &address),
            "az" => build!(MicrosoftAzureBuilder, "AZURE_", &address),
            _ => build!(AmazonS3Builder, "AWS_", &address),
        };
        let client = client.map_err(|_| {
            error!(
                Usage,
                "the store's settings are incomplete or malformed; {advice}"
            )
        })?;
        Ok(Self {
            client,
            address,
            advice,
        })
    }

    pub fn worded(&self, cause: &object_store::Error) -> Error {
        let advice = self.advice;
        let request = find::<RetryError>(cause);
        let code = request.and_then(|request| error_code(request.body()?));
        let code = code.map(|code| format!(", {code}")).unwrap_or_default();
        match (
            request
                .and_then(RetryError::status)
                .map(|status| status.as_u16()),
            find::<HttpError>(cause),
        ) {
            (Some(404), _) => error!(
                Network,
                "there is no such bucket (HTTP 404{code}); check the address"
            ),
            (Some(status @ (408 | 429 | 500..)), _) => {
                error!(
                    Network,
                    "the store cannot serve it now (HTTP {status}{code}); try again later"
                )
            }
            (Some(status), _) => {
                error!(Network, "access is denied (HTTP {status}{code}); {advice}")
            }
            (None, Some(http)) if http.kind() == HttpErrorKind::Timeout => error!(
                Network,
                "a request to the store, or for the machine's credentials, timed out; raise {TIMEOUT_VARIABLE}, or {advice}"
            ),
            (None, Some(_)) => error!(
                Network,
                "the store, or the machine's service for credentials, is unreachable; check the network and the endpoint, or {advice}"
            ),
            // Such a redirect has no status of its own.
            (None, None) if request.is_some() => {
                error!(Network, "the bucket is in another region; set AWS_REGION")
            }
            (None, None) => error!(
                Network,
                "the answer is not an object store's, such as a whole file for a range, or no credentials were found; check the endpoint, or {advice}"
            ),
        }
    }
}

/// Whether the store has answered, and will not say anything else if asked again.
pub fn is_refusal(cause: &object_store::Error) -> bool {
    let status = find::<RetryError>(cause).and_then(RetryError::status);
    status.is_some_and(|status| [400, 401, 403, 404].contains(&status.as_u16()))
}

/// The variables of one store, without the line ends that a file of secrets leaves on them.
struct Settings(Vec<(String, String)>);

impl Settings {
    fn with_prefix(prefix: &str) -> Self {
        let own = |(name, value): (OsString, OsString)| {
            let name = name.to_str().filter(|name| name.starts_with(prefix))?;
            Some((name.to_ascii_lowercase(), value.to_str()?.trim().to_owned()))
        };
        Self(env::vars_os().filter_map(own).collect())
    }

    /// Those that the builder knows.
    fn known<Key: FromStr>(&self) -> Result<Vec<(Key, &str)>> {
        let mut known = Vec::new();
        for (name, value) in &self.0 {
            if let Ok(key) = name.parse() {
                check_setting(name, value)?;
                known.push((key, value.as_str()));
            }
        }
        Ok(known)
    }

    fn client_options(&self) -> ClientOptions {
        let names_http = self.0.iter().any(|(name, value)| {
            (name.contains("endpoint") || name.ends_with("base_url"))
                && value.starts_with("http://")
        });
        let silence = timeout(TIMEOUT_VARIABLE);
        ClientOptions::new()
            .with_allow_http(names_http)
            .with_timeout_disabled()
            .with_connect_timeout(silence)
            .with_read_timeout(silence)
    }
}

/// The client panics where it cannot make a header or an address of one.
fn check_setting(name: &str, value: &str) -> Result<()> {
    let ends_in = |endings: &[&str]| endings.iter().any(|ending| name.ends_with(ending));
    let is_address = ends_in(&[
        "_endpoint",
        "_endpoint_url",
        "_endpoint_url_s3",
        "_base_url",
    ]);
    let is_one_word = is_address || ends_in(&["_key_id", "_token", "_region", "_account_name"]);
    let name = name.to_ascii_uppercase();
    if is_one_word
        && !value
            .bytes()
            .all(|byte| byte.is_ascii_graphic() && !b"\"'<>".contains(&byte))
    {
        bail!(
            Usage,
            "{name} holds a space, a quote or another character that it cannot have"
        );
    }
    if is_address && !Url::parse(value).is_ok_and(|url| ["http", "https"].contains(&url.scheme())) {
        bail!(
            Usage,
            "{name} is no address such as https://storage.example.com:9000"
        );
    }
    Ok(())
}

fn find<T: std::error::Error + 'static>(cause: &object_store::Error) -> Option<&T> {
    std::iter::successors(cause.source(), |&cause| cause.source())
        .find_map(|cause| cause.downcast_ref())
}

/// The one word of an answer that is safe to show, such as `ExpiredToken`.
fn error_code(body: &str) -> Option<&str> {
    const LONGEST: usize = 40;
    let (code, _) = body.split_once("<Code>")?.1.split_once('<')?;
    (code.len() <= LONGEST && code.bytes().all(|byte| byte.is_ascii_alphabetic())).then_some(code)
}
