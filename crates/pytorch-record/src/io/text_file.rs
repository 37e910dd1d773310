//! Indexes, configurations and rules files, as people save them.

use std::fmt;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde::de::{DeserializeOwned, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::Blob;
use crate::error::{Result, bail, error, truncated};
use crate::limits;

/// A JSON object's entries, in order and with repeats.
#[derive(Default)]
pub struct Entries<T>(pub Vec<(String, T)>);

/// The text of a small file, without the byte order mark that Windows editors add.
pub fn read_text(blob: &Blob) -> Result<String> {
    if blob.len > limits::TEXT_FILE {
        bail!(
            Limit,
            "over the limit of {} for a text file",
            crate::text::byte_size(limits::TEXT_FILE)
        );
    }
    let text = String::from_utf8(blob.head(blob.len)?)
        .ok()
        .filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| {
        error!(
            Unsupported,
            "not UTF-8 text; save the file with the UTF-8 encoding"
        )
    })?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

pub fn read_json<T: DeserializeOwned>(blob: &Blob) -> Result<T> {
    parse_json(&read_text(blob)?)
}

/// JSON as Python writes it. `NaN` and `Infinity`, which real configs hold, read as `null`.
pub fn read_config<T: DeserializeOwned>(blob: &Blob) -> Result<T> {
    parse_json(&replace_non_finite(&read_text(blob)?, |_| "null".into()))
}

/// The config's text after `edit`, with its `NaN` and `Infinity` as they were.
pub fn edit_config(blob: &Blob, edit: impl FnOnce(&mut serde_json::Value)) -> Result<String> {
    let disguise = |number: &str| format!(r#""\u0000{number}""#);
    let mut config = parse_json(&replace_non_finite(&read_text(blob)?, disguise))?;
    edit(&mut config);
    let mut text = format!("{config:#}\n");
    for number in ["NaN", "Infinity", "-Infinity"] {
        text = text.replace(&disguise(number), number);
    }
    Ok(text)
}

fn replace_non_finite(json: &str, replacement: impl Fn(&str) -> String) -> String {
    static STRING_OR_NON_FINITE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?<string>"(?:[^"\\]|\\.)*")|NaN|-?Infinity"#).expect("a valid pattern")
    });
    let replace = |found: &Captures<'_>| match found.name("string") {
        Some(string) => string.as_str().to_owned(),
        None => replacement(&found[0]),
    };
    STRING_OR_NON_FINITE.replace_all(json, replace).into()
}

fn parse_json<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| {
        let worded = if error.is_eof() {
            truncated(&error)
        } else {
            error!(Damaged, "invalid JSON: {error}")
        };
        worded.caused_by(error)
    })
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Entries<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for Entries<T> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map by key")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose())
            .collect::<Result<_, _>>()
            .map(Self)
    }
}
