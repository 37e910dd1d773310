//! `[models/|datasets/|spaces/]org/name[@revision][/path]`, as huggingface_hub reads it.

use std::sync::LazyLock;

use regex::Regex;

use crate::error::{Result, bail};

static ADDRESS: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?x)
        ^(?:(?<kind>models|datasets|spaces)/)?
        (?<id>[[:word:].-]+/[[:word:].-]+)
        (?:@(?<revision>refs/pr/[0-9]+ | refs/convert/[[:word:].-]+ | [^/]+))?
        (?:/(?<path>.*))?$";
    Regex::new(pattern).expect("a valid pattern")
});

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
        let parsed = ADDRESS.captures(text.trim_end_matches('/')).map(|parts| {
            let part = |name, default| parts.name(name).map_or(default, |part| part.as_str());
            Self {
                kind: part("kind", "models").into(),
                id: part("id", "").into(),
                revision: part("revision", "main")
                    .replace("%2F", "/")
                    .replace("%2f", "/"),
                path: part("path", "").into(),
            }
        });
        match parsed {
            Some(address) if is_plain(&address.id) && is_plain(&address.revision) => Ok(address),
            _ => bail!(
                Usage,
                "write a Hub source as hf://org/name, hf://org/name@revision or hf://org/name@revision/file"
            ),
        }
    }
}

/// Whether a name is safe as a relative path in the cache.
fn is_plain(name: &str) -> bool {
    let is_allowed = |c: char| c.is_alphanumeric() || "-_.+=@".contains(c);
    name.split('/').all(|part| {
        !["", "."].contains(&part) && !part.contains("..") && part.chars().all(is_allowed)
    })
}
