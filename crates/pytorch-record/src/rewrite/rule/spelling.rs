//! A rule's three spellings: in Rust, in a rules file and in the debug print.

use std::fmt::Debug;

use toml_writer::{ToTomlValue, TomlStringBuilder};

use crate::tensor::DType;
use crate::text;

/// A rule apart from its patterns.
pub struct Spelling<'a> {
    /// The word that starts it in a rules file.
    kind: &'static str,
    /// The builder method without its `with_`.
    method: &'static str,
    has_pattern: bool,
    /// In the order of the method's arguments.
    fields: Vec<(&'static str, Value<'a>)>,
}

#[derive(Clone)]
pub enum Value<'a> {
    Text(&'a str),
    Texts(&'a [String]),
    /// Spelt alike everywhere: numbers, lists of numbers and booleans.
    Literal(String),
    DType(DType),
    /// In Rust, this is part of the method's name.
    Mode(&'static str),
}

impl<'a> Spelling<'a> {
    pub fn of(kind: &'static str) -> Self {
        Self {
            kind,
            method: kind,
            has_pattern: true,
            fields: Vec::new(),
        }
    }

    pub fn method(self, method: &'static str) -> Self {
        Self { method, ..self }
    }

    pub fn without_pattern(self) -> Self {
        Self {
            has_pattern: false,
            ..self
        }
    }

    pub fn field(mut self, name: &'static str, value: Value<'a>) -> Self {
        self.fields.push((name, value));
        self
    }

    pub fn literal(self, name: &'static str, value: impl Debug) -> Self {
        self.field(name, Value::Literal(format!("{value:?}")))
    }

    pub fn to_rust(&self, patterns: &'a [String]) -> String {
        let arguments = self
            .all_fields(patterns)
            .filter_map(|(_, value)| match value {
                Value::Mode(_) => None,
                Value::DType(dtype) => Some(format!("DType::{dtype:?}")),
                other => Some(other.spell(rust_string)),
            });
        format!(".with_{}({})", self.method, text::join(arguments, ", "))
    }

    pub fn to_toml(&self, patterns: &'a [String]) -> Vec<String> {
        let lines = self
            .all_fields(patterns)
            .map(|(name, value)| format!("{name} = {}", value.spell(toml_string)));
        ["[[rule]]".into()].into_iter().chain(lines).collect()
    }

    pub fn to_text(&self, patterns: &'a [String]) -> String {
        let plain = |text: &str| {
            if text.is_empty() {
                "\"\"".into()
            } else {
                text.into()
            }
        };
        let spell = |(name, value): (&str, Value<'_>)| match name {
            _ if name == self.kind => format!("{name} {}", value.spell(plain)),
            "to" | "into" => format!(" → {}", value.spell(plain)),
            _ => format!(", {name} {}", value.spell(plain)),
        };
        self.all_fields(patterns).map(spell).collect()
    }

    /// The patterns come first, under the rule's kind.
    fn all_fields(
        &self,
        patterns: &'a [String],
    ) -> impl Iterator<Item = (&'static str, Value<'a>)> {
        let first = match patterns {
            _ if !self.has_pattern => Value::Mode("true"),
            [pattern] => Value::Text(pattern),
            _ => Value::Texts(patterns),
        };
        [(self.kind, first)]
            .into_iter()
            .chain(self.fields.iter().cloned())
    }
}

impl Value<'_> {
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

/// In single quotes where it can be, since a backslash is plain text there.
pub fn toml_string(text: &str) -> String {
    let builder = TomlStringBuilder::new(text);
    let literal = builder
        .as_literal()
        .filter(|_| !text.contains(text::is_unprintable));
    let quoted = literal
        .unwrap_or_else(|| builder.as_basic())
        .to_toml_value();
    text::escape_in_strings(&quoted).into()
}
