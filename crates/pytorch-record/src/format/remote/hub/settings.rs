//! The environment variables that huggingface_hub reads, with its defaults.

use std::env;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use regex::{Captures, Regex};

use crate::format::remote::runtime::timeout;

pub struct Settings {
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    pub is_offline: bool,
    /// For the whole of a request that asks about files.
    pub metadata_timeout: Duration,
    /// For each wait for more of a file.
    pub download_timeout: Duration,
}

impl Settings {
    pub fn from_environment() -> Self {
        let home = path("HF_HOME").unwrap_or_else(|| caches().join("huggingface"));
        let token_file = path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"));
        let token = variable("HF_TOKEN")
            .or_else(|| variable("HUGGING_FACE_HUB_TOKEN"))
            .or_else(|| std::fs::read_to_string(token_file).ok())
            .map(|token| token.trim().to_owned())
            .filter(|token| !token.is_empty() && !is_on(variable("HF_HUB_DISABLE_IMPLICIT_TOKEN")));
        Self {
            endpoint: endpoint(),
            cache: path("HF_HUB_CACHE")
                .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
                .unwrap_or_else(|| home.join("hub")),
            token,
            is_offline: is_on(
                variable("HF_HUB_OFFLINE").or_else(|| variable("TRANSFORMERS_OFFLINE")),
            ),
            metadata_timeout: timeout("HF_HUB_ETAG_TIMEOUT"),
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT"),
        }
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn is_on(value: Option<String>) -> bool {
    value.is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

/// Where the user's programs keep their caches.
pub fn caches() -> PathBuf {
    path("XDG_CACHE_HOME").unwrap_or_else(|| expand("~/.cache"))
}

pub fn endpoint() -> String {
    variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into())
}

fn path(name: &str) -> Option<PathBuf> {
    variable(name).map(|value| expand(&value))
}

/// Fills in `~` and `$NAME`, which no shell has done for a value from a Dockerfile or `.env`.
fn expand(path: &str) -> PathBuf {
    static VARIABLE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\$(\w+|\{\w+\})").expect("a valid pattern"));
    let filled = VARIABLE.replace_all(path, |found: &Captures<'_>| {
        env::var(found[1].trim_matches(['{', '}'])).unwrap_or_else(|_| found[0].into())
    });
    let path = PathBuf::from(&*filled);
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    }
}
