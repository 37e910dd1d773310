//! The TOML rules file.

use std::path::Path;

use serde::Deserialize;
use toml::Spanned;

use super::{Action, Pairing, Rule};
use crate::error::{Result, bail, error};
use crate::io::replace::{write_error, write_file};
use crate::io::{Blob, read_text};
use crate::tensor::DType;
use crate::text;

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

/// The fields of one entry that have not been taken yet.
struct Fields(toml::Table);

const KINDS: [&str; 17] = [
    "rename",
    "drop",
    "split",
    "concat",
    "stack",
    "transpose",
    "keep_layout",
    "permute",
    "reshape",
    "tie",
    "rotary",
    "rotary_as_stored",
    "cast",
    "shard",
    "allow_unused",
    "allow_missing",
    "norm_first",
];

impl Document {
    /// Any text of nothing but `#` lines parses as a rules file too.
    fn has_content(self) -> bool {
        self.version.is_some() || self.top_level_key.is_some() || !self.rule.is_empty()
    }
}

impl RulesFile {
    pub const VERSION: u32 = 1;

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
                path.display()
            ),
            _ => write_file(path, text.as_bytes()),
        }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let text = Blob::open(path, true)
            .and_then(|blob| read_text(&blob))
            .map_err(|error| error.within(path.display()))?;
        let newlines: Vec<_> = text.match_indices('\n').map(|(at, _)| at).collect();
        let place = |offset: usize| {
            format!(
                "{}, line {}",
                path.display(),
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
        if let Some(version) = toml::from_str::<Version>(&text)
            .map_err(invalid)?
            .version
            .filter(|&version| version != Self::VERSION)
        {
            bail!(
                Unsupported,
                "{}: version {version} is not the supported {}; update pytorch-record",
                path.display(),
                Self::VERSION
            );
        }
        let document: Document = toml::from_str(&text).map_err(invalid)?;
        let rule = |entry: Spanned<toml::Table>| {
            let place = place(entry.span().start);
            let rule = Fields(entry.into_inner())
                .into_rule()
                .map_err(|error| error.within(&place))?;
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
    match () {
        _ if line.contains(['‘', '’', '“', '”']) => {
            "; use straight quotes, not typographic ones"
        }
        _ if line.starts_with("```") => "; remove the Markdown fence",
        _ if line.contains('\u{a0}') => "; the line holds a no-break space, so retype its spaces",
        _ if line.contains('\\') && line.contains('"') => {
            "; put patterns in 'single quotes', where a backslash is plain text"
        }
        _ if line.trim() == "[rule]"
            || message.contains("duplicate key")
            || message.contains("unknown field") =>
        {
            "; start each rule with a line [[rule]]"
        }
        _ => "",
    }
}

impl Fields {
    fn into_rule(mut self) -> Result<Rule> {
        let present: Vec<_> = KINDS
            .into_iter()
            .filter(|kind| self.0.contains_key(*kind))
            .collect();
        let [kind] = present[..] else {
            let found = text::list(self.0.keys());
            bail!(
                Usage,
                "a [[rule]] needs exactly one of {}; this one has: {found}",
                KINDS.join(", ")
            );
        };
        let mut patterns: Vec<String> = match kind {
            "concat" => self.required(kind)?,
            "rotary_as_stored" if self.required(kind)? => Vec::new(),
            "rotary_as_stored" => bail!(
                Usage,
                "`rotary_as_stored` can only be true; remove the rule instead"
            ),
            _ => vec![self.required(kind)?],
        };
        let others = patterns.split_off(patterns.len().min(1));
        let action = match kind {
            "rename" => Action::Rename {
                to: self.required("to")?,
                repeat: self.or_default("repeat")?,
            },
            "drop" => Action::Drop,
            "split" => Action::Split {
                into: self.required("into")?,
                dim: self.or_default("dim")?,
                sizes: self.or_default("sizes")?,
            },
            "concat" => Action::Concat {
                others,
                to: self.required("to")?,
                dim: self.or_default("dim")?,
            },
            "stack" => Action::Stack {
                to: self.required("to")?,
                dim: self.or_default("dim")?,
            },
            "transpose" => Action::Transpose,
            "keep_layout" => Action::KeepLayout,
            "permute" => Action::Permute {
                dims: self.required("dims")?,
            },
            "reshape" => Action::Reshape {
                shape: self.required("shape")?,
            },
            "tie" => Action::Tie {
                to: self.required("to")?,
            },
            "rotary" => Action::Rotary {
                to: self.required::<Pairing>("to")?,
                head_dim: self.required("head_dim")?,
                rotary_dim: self.or_default("rotary_dim")?,
            },
            "rotary_as_stored" => Action::RotaryAsStored,
            "cast" => Action::Cast {
                dtype: self.required::<DType>("dtype")?,
            },
            "shard" => Action::Shard {
                dim: self.required("dim")?,
                rank: self.required("rank")?,
                world_size: self.required("world_size")?,
            },
            "allow_unused" => Action::AllowUnused,
            "allow_missing" => Action::AllowMissing,
            _ => Action::NormFirst {
                value: self.required("value")?,
            },
        };
        match self.0.keys().next().map(String::as_str) {
            Some(name @ ("top_level_key" | "version")) => {
                bail!(Usage, "`{name}` belongs above the first [[rule]]")
            }
            Some(name) => bail!(Usage, "a {kind} rule has no field `{name}`"),
            None => Ok(Rule::new(patterns.pop().unwrap_or_default(), action)),
        }
    }

    fn required<T: serde::de::DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        let Some(value) = self.0.remove(name) else {
            let others = if self.0.is_empty() {
                String::new()
            } else {
                format!("; it has: {}", text::list(self.0.keys()))
            };
            bail!(Usage, "the rule lacks `{name}`{others}");
        };
        value
            .try_into()
            .map_err(|error: toml::de::Error| error!(Usage, "`{name}`: {}", error.message()))
    }

    fn or_default<T: serde::de::DeserializeOwned + Default>(&mut self, name: &str) -> Result<T> {
        if self.0.contains_key(name) {
            self.required(name)
        } else {
            Ok(T::default())
        }
    }
}
