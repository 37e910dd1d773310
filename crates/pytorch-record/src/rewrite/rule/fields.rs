//! One entry of a rules file, while it is read.

use serde::de::DeserializeOwned;

use crate::error::{Result, bail, error};
use crate::text;

/// The fields that have not been taken yet.
pub struct Fields(pub toml::Table);

impl Fields {
    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn names(&self) -> String {
        text::list(self.0.keys())
    }

    pub fn required<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        match self.0.remove(name) {
            Some(value) => value
                .try_into()
                .map_err(|error: toml::de::Error| error!(Usage, "`{name}`: {}", error.message())),
            None if self.0.is_empty() => bail!(Usage, "the rule lacks `{name}`"),
            None => bail!(Usage, "the rule lacks `{name}`; it has: {}", self.names()),
        }
    }

    pub fn or_default<T: DeserializeOwned + Default>(&mut self, name: &str) -> Result<T> {
        if self.has(name) {
            self.required(name)
        } else {
            Ok(T::default())
        }
    }

    /// Fails if a field is left.
    pub fn finish(self, kind: &str) -> Result<()> {
        match self.0.keys().next().map(String::as_str) {
            Some(name @ ("top_level_key" | "version")) => {
                bail!(Usage, "`{name}` belongs above the first [[rule]]")
            }
            Some(name) => bail!(Usage, "a {kind} rule has no field `{name}`"),
            None => Ok(()),
        }
    }
}
