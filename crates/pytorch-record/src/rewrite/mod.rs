//! From a source's tensors to a table of keys. Everything here works on names and descriptions, and reads no weights.

mod apply;
mod file;
mod fp8;
mod lora;
mod pattern;
mod rule;
mod table;

use std::sync::OnceLock;

pub use file::RulesFile;

pub use fp8::Fp8;
pub use lora::Adapter;
pub use pattern::{Compiled, compile_regex, escape_pattern, escape_replacement};
pub use rule::{Action, Pairing, Rule, rust_string, toml_string};
pub use table::{Entry, Step, Table};

use crate::error::{Error, Result, error};
use crate::format::Stored;
use crate::read::with_room;

use crate::text;

/// A source's tensors and what is to be done to them.
pub struct Remapper {
    /// The source's tensors, then the adapter's.
    pub stored: Vec<Stored>,
    pub branches: Vec<String>,
    /// The top-level key with its dot, or nothing.
    pub prefix: String,
    pub rules: Vec<Compiled>,
    pub fp8: Fp8,
    pub adapter: Option<Adapter>,
    pub by_key: OnceLock<Vec<usize>>,
}

impl Remapper {
    /// The tensors of the source itself, without the adapter's.
    pub fn own(&self) -> &[Stored] {
        &self.stored[..self
            .adapter
            .as_ref()
            .map_or(self.stored.len(), |adapter| adapter.first)]
    }

    /// The tensors whose keys start with `prefix`, in no particular order.
    pub fn under(&self, prefix: &str) -> &[usize] {
        let key = |&origin: &usize| &*self.stored[origin].key;
        let sorted = self.by_key.get_or_init(|| {
            let mut origins: Vec<_> = (0..self.own().len()).collect();
            origins.sort_unstable_by_key(key);
            origins
        });
        let rest = &sorted[sorted.partition_point(|origin| key(origin) < prefix)..];
        &rest[..rest.partition_point(|origin| key(origin).starts_with(prefix))]
    }

    /// Runs every step on the tensors under `branch`, less the first `strip` bytes of their keys. After an error, the
    /// table shows how far that got.
    pub fn run(&self, branch: &str, strip: usize) -> (Table, Result<()>) {
        let mut origins: Vec<_> = if branch.is_empty() {
            (0..self.own().len()).collect()
        } else {
            self.under(branch).into()
        };
        origins.sort_unstable();
        let entry = |origin: usize| {
            let Stored { key, tensor, .. } = &self.stored[origin];
            Entry::new(
                if strip == 0 {
                    key.clone()
                } else {
                    key[strip..].into()
                },
                tensor.clone(),
                origin,
            )
        };
        let mut table = Table {
            entries: with_room(origins.len()),
            ..Table::default()
        };
        table.entries.extend(origins.into_iter().map(entry));
        let mut steps = || {
            self.fp8.apply(&mut table);
            self.adapter
                .iter()
                .try_for_each(|adapter| adapter.merge(&self.stored, &mut table))?;
            table.apply(&self.rules, &self.stored)
        };
        let outcome = steps();
        (table, outcome)
    }

    /// The error for a top-level key that selects nothing.
    pub fn absent_branch(&self) -> Error {
        let wanted = self.prefix.trim_end_matches('.');
        if self.own().iter().any(|stored| &*stored.key == wanted) {
            return error!(
                Usage,
                "the top-level key `{wanted}` is a tensor, not a branch that holds tensors"
            );
        }
        let parents = wanted.rmatch_indices('.').map(|(dot, _)| &wanted[..=dot]);
        let parent = parents
            .chain([""])
            .find(|parent| !self.under(parent).is_empty())
            .unwrap_or_default();
        let children = self.own().iter().filter_map(|stored| {
            Some(&stored.key[..parent.len() + stored.key.strip_prefix(parent)?.find('.')?])
        });
        let groups = text::group_by(children, |child| *child);
        let branches = text::list(
            groups
                .iter()
                .map(|group| format!("{} ({})", group[0], text::count(group.len(), "tensor"))),
        );
        match (&*branches, parent) {
            ("", "") => {
                error!(
                    Usage,
                    "there is no top-level key `{wanted}`; the tensors are not nested, so leave it out"
                )
            }
            ("", _) => error!(
                Usage,
                "there is no top-level key `{wanted}`; use `{}`",
                parent.trim_end_matches('.')
            ),
            _ => {
                error!(
                    Usage,
                    "there is no top-level key `{wanted}` that holds tensors; these branches do: {branches}"
                )
            }
        }
    }
}
