//! The TOML rules file.

use std::path::Path;

use serde::Deserialize;
use toml::Spanned;

use super::rule::{Fields, Rule, toml_string};
use crate::error::{Result, bail, error};
use crate::format::shown;
use crate::io::replace::{write_error, write_file};
use crate::io::{Blob, read_text};

pub struct RulesFile {
    pub top_level_key: Option<String>,
    pub rules: Vec<Rule>,
}

#[derive(Deserialize)]
struct Version {
    version: Option<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    version: Option<u32>,
    top_level_key: Option<String>,
    #[serde(default)]
    rule: Vec<Spanned<toml::Table>>,
}

impl Document {
    /// Any text of nothing but `#` lines parses as a rules file too.
    fn has_content(self) -> bool {
        self.version.is_some() || self.top_level_key.is_some() || !self.rule.is_empty()
    }
}

impl RulesFile {
    const VERSION: u32 = 1;

    pub fn to_text(&self) -> String {
        let mut lines = vec![format!("version = {}", Self::VERSION)];
        if let Some(key) = &self.top_level_key {
            lines.push(format!("top_level_key = {}", toml_string(key)));
        }
        for rule in &self.rules {
            lines.push(String::new());
            lines.extend(rule.to_toml());
        }
        lines.join("\n") + "\n"
    }

    /// Replaces only an older rules file. A pipe or a terminal is written to.
    pub fn write(path: &Path, text: &str) -> Result<()> {
        let is_rules_file = || {
            let old = Blob::open(path, true).and_then(|old| read_text(&old));
            old.is_ok_and(|old| {
                old.trim().is_empty() || toml::from_str(&old).is_ok_and(Document::has_content)
            })
        };
        match path.metadata() {
            Ok(old) if !old.is_file() => {
                std::fs::write(path, text).map_err(|cause| write_error(path, cause))
            }
            Ok(_) if !is_rules_file() => bail!(
                Usage,
                "cannot write {}: it exists and is not a rules file; remove it, or choose another name",
                shown(path)
            ),
            _ => write_file(path, text.as_bytes()),
        }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let text = Blob::open(path, true)
            .and_then(|blob| read_text(&blob))
            .map_err(|error| error.within(shown(path)))?;
        let newlines: Vec<_> = text.match_indices('\n').map(|(at, _)| at).collect();
        let place = |offset: usize| {
            format!(
                "{}, line {}",
                shown(path),
                newlines.partition_point(|&at| at < offset) + 1
            )
        };
        let invalid = |error: toml::de::Error| {
            let offset = error.span().map_or(0, |span| span.start);
            error!(
                Usage,
                "{}{}",
                error.message(),
                hint(&text, offset, error.message())
            )
            .within(place(offset))
        };
        let Version { version } = toml::from_str(&text).map_err(invalid)?;
        if let Some(version) = version.filter(|&version| version != Self::VERSION) {
            bail!(
                Unsupported,
                "{}: version {version} is not the supported {}; update pytorch-record",
                shown(path),
                Self::VERSION
            );
        }
        let document: Document = toml::from_str(&text).map_err(invalid)?;
        let rule = |entry: Spanned<toml::Table>| {
            let place = place(entry.span().start);
            let rule =
                Rule::read(Fields(entry.into_inner())).map_err(|error| error.within(&place))?;
            Ok(Rule {
                place: Some(place),
                ..rule
            })
        };
        Ok(Self {
            top_level_key: document.top_level_key,
            rules: document.rule.into_iter().map(rule).collect::<Result<_>>()?,
        })
    }
}

/// The fix for a slip that is common when typing TOML.
fn hint(text: &str, offset: usize, message: &str) -> &'static str {
    let start = text.as_bytes()[..offset.min(text.len())]
        .iter()
        .rposition(|&byte| byte == b'\n')
        .map_or(0, |at| at + 1);
    let line = text[start..].lines().next().unwrap_or_default();
    let lacks_heading = line.trim() == "[rule]"
        || message.contains("duplicate key")
        || message.contains("unknown field");
    if line.contains(['‘', '’', '“', '”']) {
        "; use straight quotes, not typographic ones"
    } else if line.starts_with("```") {
        "; remove the Markdown fence"
    } else if line.contains('\u{a0}') {
        "; the line holds a no-break space, so retype its spaces"
    } else if line.contains('\\') && line.contains('"') {
        "; put patterns in 'single quotes', where a backslash is plain text"
    } else if lacks_heading {
        "; start each rule with a line [[rule]]"
    } else {
        ""
    }
}
