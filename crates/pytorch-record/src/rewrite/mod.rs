//! From a source's tensors to a table of keys, in ordered passes: dequantization, a LoRA adapter, and
//! the rules. Everything here works on names and descriptions, and reads no weights.

pub mod cover;
mod file;
pub mod history;
mod lora;
pub mod parametrization;
mod pattern;
pub mod quantized;
mod rule;
mod table;
pub mod ties;

use std::sync::OnceLock;

pub use file::RulesFile;
pub use lora::{Adapter, Unplaced};
pub use pattern::{compile_regex, escape_pattern, escape_replacement};
pub use quantized::{AsStored, Quantization, Scheme};
pub use rule::{Action, Compiled, Edit, INDEX, Rule, Statement, Transform, cut, rust_string};
pub use table::{Entry, Pairing, Step, Table};

use crate::error::{Error, Result, bail, error};
use crate::format::Stored;
use crate::key::Key;
use crate::read::with_room;
use crate::text;

/// A source's tensors and what is to be done to them.
#[derive(Default)]
pub struct Rewriter {
    /// The source's tensors, then the adapter's.
    pub stored: Vec<Stored>,
    pub branches: Vec<String>,
    /// Whether burn-store wrote the source, whose matrices may then lie as Burn holds them.
    pub is_from_burn: bool,
    /// The top-level key with its dot, or nothing.
    pub prefix: String,
    pub quantization: Option<Quantization>,
    pub adapter: Option<Adapter>,
    pub rules: Vec<Compiled>,
    /// The source's own tensors in the order of their keys.
    pub by_key: OnceLock<Vec<usize>>,
}

impl Rewriter {
    /// The tensors of the source itself, without the adapter's.
    pub fn own(&self) -> &[Stored] {
        match &self.adapter {
            Some(adapter) => &self.stored[..adapter.first],
            None => &self.stored,
        }
    }

    /// The first stored tensor that an entry is made of.
    pub fn origin(&self, entry: &Entry) -> &Stored {
        &self.stored[entry.origin()]
    }

    /// The tensors whose keys start with `prefix`, in the order of their keys.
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

    /// The source's tensor of this key.
    pub fn find(&self, key: &str) -> Option<usize> {
        let first = self.under(key).first().copied();
        first.filter(|&origin| *self.stored[origin].key == *key)
    }

    /// The tensors under `branch` in the file's order, less `strip` where their keys start so.
    pub fn select(&self, branch: &str, strip: &str) -> Table {
        let mut origins: Vec<_> = if branch.is_empty() {
            (0..self.own().len()).collect()
        } else {
            self.under(branch).into()
        };
        origins.sort_unstable();
        let mut entries = with_room(origins.len());
        for origin in origins {
            let Stored { key, tensor, .. } = &self.stored[origin];
            let stripped = key.strip_prefix(strip).filter(|_| !strip.is_empty());
            entries.push(Entry::new(
                stripped.map_or_else(|| key.clone(), Into::into),
                tensor.clone(),
                origin,
            ));
        }
        Table::new(entries)
    }

    /// Runs every pass. After an error, the table shows how far that got.
    pub fn run(&self, table: &mut Table) -> Result<()> {
        if let Some(quantization) = &self.quantization {
            quantization.apply(&self.stored, table);
        }
        if let Some(adapter) = &self.adapter {
            let packed = table
                .entries
                .iter()
                .filter(|entry| !entry.tensor.dtype.is_float8())
                .find_map(|entry| entry.marks.stored_as);
            if let Some(scheme) = packed {
                bail!(
                    Usage,
                    "an adapter cannot be merged into {scheme} weights that are kept as stored; set a float dtype (--dtype)"
                );
            }
            adapter.merge(&self.stored, table)?;
        }
        self.apply(&self.rules, table)
    }

    /// Applies rules in order, and then refuses keys that collide.
    pub fn apply(&self, rules: &[Compiled], table: &mut Table) -> Result<()> {
        rules.iter().try_for_each(|rule| rule.apply(table))?;
        table.index_keys(&self.stored)
    }

    pub fn states(&self, statement: Statement) -> bool {
        self.rules
            .iter()
            .any(|rule| rule.statement() == Some(statement))
    }

    /// What the rules say of a key or path, the last word first.
    pub fn statements_on(&self, key: &str) -> impl Iterator<Item = Statement> {
        let last_first = self.rules.iter().rev();
        last_first.filter_map(move |rule| rule.statement().filter(|_| rule.is_match(key)))
    }

    /// Whether a path or key lies in a module that keeps its initial values.
    pub fn is_fresh(&self, path: &str) -> bool {
        self.states_of(path, Statement::FreshModule)
    }

    pub fn states_of(&self, key: &str, statement: Statement) -> bool {
        self.rules
            .iter()
            .any(|rule| rule.statement() == Some(statement) && rule.is_match(key))
    }

    /// Fails if the source, or the branch that the top-level key selects, has no values.
    pub fn check_has_tensors(&self) -> Result<()> {
        let own = self.own();
        if own.is_empty() {
            bail!(Unsupported, "it holds no tensors");
        }
        if own
            .iter()
            .all(|stored| stored.device.as_deref() == Some("meta"))
        {
            bail!(
                Unsupported,
                "it holds no tensor values, only shapes: it was saved from the meta device; load the weights before saving"
            );
        }
        if !self.prefix.is_empty() && self.under(&self.prefix).is_empty() {
            return Err(self.absent_branch());
        }
        Ok(())
    }

    fn absent_branch(&self) -> Error {
        let wanted = Key(self.prefix.trim_end_matches('.'));
        if self.own().iter().any(|stored| *stored.key == *wanted) {
            return error!(
                Usage,
                "the top-level key `{wanted}` is a tensor, not a branch that holds tensors"
            );
        }
        let exists = |ancestor: &Key<'_>| !self.under(&ancestor.as_prefix()).is_empty();
        let nearest = wanted.ancestors().rev().find(exists).unwrap_or(Key(""));
        let inside = self
            .own()
            .iter()
            .map(|stored| Key(&stored.key))
            .filter(|key| key.is_within(&nearest));
        let children = inside.filter_map(|key| {
            key.ancestors()
                .find(|ancestor| ancestor.len() > nearest.len())
        });
        let describe =
            |keys: Vec<Key<'_>>| format!("{} ({})", keys[0], text::count(keys.len(), "tensor"));
        let branches = text::list(
            text::group_by(children, |child| *child)
                .into_iter()
                .map(describe),
        );
        if !branches.is_empty() {
            error!(
                Usage,
                "there is no top-level key `{wanted}` that holds tensors; these branches do: {branches}"
            )
        } else if nearest.is_empty() {
            error!(
                Usage,
                "there is no top-level key `{wanted}`; the tensors are not nested, so leave it out"
            )
        } else {
            error!(
                Usage,
                "there is no top-level key `{wanted}`; use `{nearest}`"
            )
        }
    }
}
