//! `[models/|datasets/|spaces/]org/name[@revision][/path]`, as huggingface_hub reads it, and the
//! address of a page on the Hub.

use std::sync::LazyLock;

use regex::Regex;
use reqwest::Url;

use super::settings;
use crate::error::{Result, bail};
use crate::format::folder::names;
use crate::format::remote::web::decoded;

static ADDRESS: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?x)
        ^(?:(?<kind>models|datasets|spaces)/)?
        (?<id>[[:word:].-]+/[[:word:].-]+)
        (?:@(?<revision>refs/pr/[0-9]+ | refs/convert/[[:word:].-]+ | [^/]+))?
        (?:/(?<path>.*))?$";
    Regex::new(pattern).expect("a valid pattern")
});

/// The oldest models have no organisation.
static PAGE: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?x)
        ^/(?:(?<kind>datasets|spaces)/)?
        (?<id>(?:[[:word:].-]+/)??[[:word:].-]+)
        (?:/(?:tree|blob|resolve|raw|blame|commit|commits)
           /(?<revision>refs/pr/[0-9]+ | refs/convert/[[:word:].-]+ | [^/]+)
           (?:/(?<path>.*))?)?$";
    Regex::new(pattern).expect("a valid pattern")
});

const HOSTS: [&str; 3] = ["huggingface.co", "www.huggingface.co", "hf.co"];

#[derive(Clone)]
pub struct Address {
    /// `models`, `datasets` or `spaces`.
    pub kind: String,
    /// `org/name`.
    pub id: String,
    pub revision: String,
    /// A file or subfolder, or nothing.
    pub path: String,
}

impl Address {
    pub fn parse(text: &str) -> Result<Self> {
        // Such as a pasted `?download=true`.
        let without_query = text.split_once('?').map_or(text, |(place, _)| place);
        match Self::matching(&ADDRESS, without_query) {
            Some(address) => Ok(address),
            None => bail!(
                Usage,
                "write a Hub source as hf://org/name, hf://org/name@revision or hf://org/name@revision/file"
            ),
        }
    }

    /// `None` unless the address is the Hub's, or one of a repository at `HF_ENDPOINT`.
    pub fn of_page(url: &Url) -> Option<Result<Self>> {
        let is_hub = url.host_str().is_some_and(|host| HOSTS.contains(&host));
        let endpoint = Url::parse(&settings::endpoint())
            .ok()
            .filter(|endpoint| endpoint.origin() == url.origin());
        let path = match endpoint {
            _ if is_hub => url.path(),
            Some(endpoint) => url
                .path()
                .strip_prefix(endpoint.path().trim_end_matches('/'))?,
            None => return None,
        };
        // A mirror may serve other files too.
        let page = Self::matching(&PAGE, path)
            .filter(|page| is_hub || !page.path.is_empty() || !names::is_weights(path));
        let Some(mut page) = page else {
            return is_hub.then(|| {
                bail!(Usage, "this page of the Hub shows no files; give the address of the model, or of a folder or file under its Files tab")
            });
        };
        // The Hub shows a file's tensors over its folder's page.
        let shown = url.query_pairs().find(|(name, _)| name == "show_file_info");
        page.path = shown.map_or_else(|| decoded(&page.path), |(_, file)| file.into_owned());
        Some(Ok(page))
    }

    fn matching(pattern: &Regex, text: &str) -> Option<Self> {
        let parts = pattern.captures(text.trim_end_matches('/'))?;
        let part = |name, default| parts.name(name).map_or(default, |part| part.as_str());
        let address = Self {
            kind: part("kind", "models").into(),
            id: part("id", "").into(),
            revision: decoded(part("revision", "main")),
            path: part("path", "").into(),
        };
        (is_plain(&address.id) && is_plain(&address.revision)).then_some(address)
    }
}

/// Whether a name is safe as a relative path in the cache.
fn is_plain(name: &str) -> bool {
    let is_allowed = |c: char| c.is_alphanumeric() || "-_.+=@".contains(c);
    name.split('/').all(|part| {
        !["", "."].contains(&part) && !part.contains("..") && part.chars().all(is_allowed)
    })
}
