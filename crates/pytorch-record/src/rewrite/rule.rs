//! Rules as data, and their three spellings: in the debug print, in a rules file and in Rust.

use std::fmt;

use crate::tensor::DType;
use crate::text;

#[derive(Debug, Clone, PartialEq)]
pub struct Rule {
    pub pattern: String,
    pub action: Action,
    /// The file and line, for a rule from a rules file.
    pub place: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Action {
    Rename {
        to: String,
        repeat: bool,
    },
    Drop,
    Split {
        into: Vec<String>,
        dim: isize,
        sizes: Option<Vec<usize>>,
    },
    /// The rule's own pattern finds the first part.
    Concat {
        others: Vec<String>,
        to: String,
        dim: isize,
    },
    Stack {
        to: String,
        dim: isize,
    },
    Transpose,
    KeepLayout,
    Permute {
        dims: Vec<isize>,
    },
    Reshape {
        shape: Vec<isize>,
    },
    Tie {
        to: String,
    },
    Rotary {
        to: Pairing,
        head_dim: usize,
        rotary_dim: Option<usize>,
    },
    RotaryAsStored,
    Cast {
        dtype: DType,
    },
    Shard {
        dim: isize,
        rank: usize,
        world_size: usize,
    },
    AllowUnused,
    AllowMissing,
    NormFirst {
        value: bool,
    },
}

/// Which features a rotary encoding turns together.
#[derive(Debug, Clone, Copy, PartialEq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pairing {
    Interleaved,
    HalfSplit,
}

/// A rule's argument.
enum Argument<'a> {
    Text(&'a str),
    Texts(Vec<&'a str>),
    /// Spelt alike everywhere: numbers, lists of numbers and booleans.
    Literal(String),
    DType(DType),
    /// Part of the builder method's name in Rust.
    Mode(&'static str),
}

impl Rule {
    pub fn new(pattern: impl Into<String>, action: Action) -> Self {
        Self {
            pattern: pattern.into(),
            action,
            place: None,
        }
    }

    pub fn rename(pattern: impl Into<String>, to: impl Into<String>) -> Self {
        Self::new(
            pattern,
            Action::Rename {
                to: to.into(),
                repeat: false,
            },
        )
    }

    /// Whether the rule speaks of the model, and so changes no key.
    pub fn is_about_model(&self) -> bool {
        matches!(
            self.action,
            Action::AllowMissing | Action::NormFirst { .. } | Action::RotaryAsStored
        )
    }

    /// The builder method without its `with_`, and the fields of the rules file in that method's order.
    fn parts(&self) -> (&'static str, Vec<(&'static str, Argument<'_>)>) {
        use Argument::{Literal, Mode, Text, Texts};
        let literal = |value: &dyn fmt::Debug| Literal(format!("{value:?}"));
        let simple = |name| (name, vec![(name, Text(&self.pattern))]);
        let (method, mut fields) = match &self.action {
            Action::Rename { repeat, .. } => (
                if *repeat {
                    "repeated_key_remap"
                } else {
                    "key_remap"
                },
                simple("rename").1,
            ),
            Action::Drop => simple("drop"),
            Action::Split { sizes, .. } => (
                if sizes.is_some() {
                    "split_sizes"
                } else {
                    "split"
                },
                simple("split").1,
            ),
            Action::Concat { others, .. } => (
                "concat",
                vec![(
                    "concat",
                    Texts(
                        [&self.pattern]
                            .into_iter()
                            .chain(others)
                            .map(String::as_str)
                            .collect(),
                    ),
                )],
            ),
            Action::Stack { .. } => simple("stack"),
            Action::Transpose => simple("transpose"),
            Action::KeepLayout => simple("keep_layout"),
            Action::Permute { .. } => simple("permute"),
            Action::Reshape { .. } => simple("reshape"),
            Action::Tie { .. } => simple("tie"),
            Action::Rotary {
                to: Pairing::HalfSplit,
                ..
            } => ("rotary_to_half_split", simple("rotary").1),
            Action::Rotary {
                rotary_dim: None, ..
            } => ("rotary_to_interleaved", simple("rotary").1),
            Action::Rotary { .. } => ("partial_rotary_to_interleaved", simple("rotary").1),
            Action::RotaryAsStored => {
                ("rotary_as_stored", vec![("rotary_as_stored", Mode("true"))])
            }
            Action::Cast { .. } => simple("cast"),
            Action::Shard { .. } => simple("shard"),
            Action::AllowUnused => simple("allow_unused"),
            Action::AllowMissing => simple("allow_missing"),
            Action::NormFirst { .. } => simple("norm_first"),
        };
        match &self.action {
            Action::Rename { to, repeat } => {
                fields.push(("to", Text(to)));
                fields.extend(repeat.then_some(("repeat", Mode("true"))));
            }
            Action::Split { into, dim, sizes } => {
                fields.extend([
                    ("into", Texts(into.iter().map(String::as_str).collect())),
                    ("dim", literal(dim)),
                ]);
                fields.extend(sizes.as_ref().map(|sizes| ("sizes", literal(sizes))));
            }
            Action::Concat { to, dim, .. } | Action::Stack { to, dim } => {
                fields.extend([("to", Text(to)), ("dim", literal(dim))])
            }
            Action::Permute { dims } => fields.push(("dims", literal(dims))),
            Action::Reshape { shape } => fields.push(("shape", literal(shape))),
            Action::Tie { to } => fields.push(("to", Text(to))),
            Action::Rotary {
                to,
                head_dim,
                rotary_dim,
            } => {
                fields.push((
                    "to",
                    Mode(if *to == Pairing::Interleaved {
                        "'interleaved'"
                    } else {
                        "'half_split'"
                    }),
                ));
                // A suggested rule leaves the size for the user to fill in.
                fields.push((
                    "head_dim",
                    if *head_dim == 0 {
                        Literal("HEAD_DIM".into())
                    } else {
                        literal(head_dim)
                    },
                ));
                fields.extend(rotary_dim.map(|dim| ("rotary_dim", literal(&dim))));
            }
            Action::Cast { dtype } => fields.push(("dtype", Argument::DType(*dtype))),
            Action::Shard {
                dim,
                rank,
                world_size,
            } => {
                fields.extend([
                    ("dim", literal(dim)),
                    ("rank", literal(rank)),
                    ("world_size", literal(world_size)),
                ]);
            }
            Action::NormFirst { value } => fields.push(("value", literal(value))),
            _ => {}
        }
        (method, fields)
    }

    /// A call of the builder method.
    pub fn to_rust(&self) -> String {
        let (method, fields) = self.parts();
        let arguments = fields.iter().filter_map(|(_, argument)| match argument {
            Argument::Mode(_) => None,
            Argument::DType(dtype) => Some(format!("DType::{dtype:?}")),
            other => Some(other.spell(rust_string)),
        });
        format!(".with_{method}({})", text::join(arguments, ", "))
    }

    /// The lines of an entry in a rules file.
    pub fn to_toml(&self) -> Vec<String> {
        let fields = self
            .parts()
            .1
            .into_iter()
            .map(|(name, argument)| format!("{name} = {}", argument.spell(toml_string)));
        ["[[rule]]".into()].into_iter().chain(fields).collect()
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, (name, argument)) in self.parts().1.iter().enumerate() {
            let value = argument.spell(|text| {
                if text.is_empty() {
                    "\"\"".into()
                } else {
                    text.into()
                }
            });
            match (position, *name) {
                (0, _) => write!(f, "{name} {value}"),
                (_, "to" | "into") => write!(f, " → {value}"),
                _ => write!(f, ", {name} {value}"),
            }?;
        }
        Ok(())
    }
}

impl Argument<'_> {
    fn spell(&self, string: fn(&str) -> String) -> String {
        match self {
            Self::Text(text) => string(text),
            Self::Texts(texts) => format!(
                "[{}]",
                text::join(texts.iter().map(|text| string(text)), ", ")
            ),
            Self::Literal(literal) => literal.clone(),
            Self::DType(dtype) => string(&dtype.to_string()),
            Self::Mode(mode) => (*mode).into(),
        }
    }
}

pub fn rust_string(text: &str) -> String {
    let can_be_raw = text.contains('\\') && !text.contains(|c| c == '"' || text::is_unprintable(c));
    if can_be_raw {
        format!("r\"{text}\"")
    } else {
        format!("{text:?}")
    }
}

pub fn toml_string(text: &str) -> String {
    if !text.contains(|c| c == '\'' || text::is_unprintable(c)) {
        return format!("'{text}'");
    }
    let spell = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        _ if text::is_unprintable(c) => format!("\\u{:04X}", u32::from(c)),
        _ => c.into(),
    };
    format!("\"{}\"", text.chars().map(spell).collect::<String>())
}
