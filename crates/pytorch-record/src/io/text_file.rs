//! Indexes, configurations and rules files, as people save them.

use std::fmt;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::Blob;
use crate::error::{Result, bail, error};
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

pub fn read_json<T: serde::de::DeserializeOwned>(blob: &Blob) -> Result<T> {
    serde_json::from_str(&read_text(blob)?).map_err(|error| match error.is_eof() {
        true => crate::error::truncated(error),
        false => error!(Damaged, "invalid JSON: {error}"),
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
