//! From a source's tensors to a table of keys. Everything here works on names and descriptions, and reads no weights.

mod apply;
mod file;
mod fp8;
mod lora;
mod pattern;
mod rule;

use std::sync::{Arc, OnceLock};

pub use file::RulesFile;
use foldhash::HashMap;
pub use fp8::Fp8;
pub use lora::Adapter;
pub use pattern::{Compiled, compile_regex, escape_pattern, escape_replacement};
pub use rule::{Action, Pairing, Rule, rust_string, toml_string};
use smallvec::SmallVec;

use crate::error::{Error, Result, error};
use crate::format::Stored;
use crate::read::with_room;
use crate::tensor::{DType, Tensor};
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

#[derive(Clone, Default)]
pub struct Table {
    pub entries: Vec<Entry>,
    index: HashMap<Arc<str>, usize>,
    /// Tensors that left the table, and the step that took them.
    pub removed: Vec<(Entry, Step)>,
    /// For each rule, the keys it changed in each round.
    pub counts: Vec<Vec<usize>>,
}

/// A tensor under its current key, with its trail.
#[derive(Clone)]
pub struct Entry {
    pub key: Arc<str>,
    pub tensor: Tensor,
    /// The stored tensors that it is made of.
    pub origins: SmallVec<[usize; 2]>,
    pub steps: SmallVec<[Step; 4]>,
    pub marks: Marks,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Step {
    /// A rule, by its position.
    Rule(u32),
    Scale,
    Lora,
}

/// What rules have said about a tensor that its shape cannot show.
#[derive(Clone, Copy, Default)]
pub struct Marks {
    pub is_transposed: bool,
    pub has_stated_layout: bool,
    pub has_rotary_layout: bool,
    pub has_fixed_dtype: bool,
    /// FP8 that is kept as stored although it has a scale.
    pub lacks_scale: bool,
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

impl Table {
    pub fn position(&self, key: &str) -> Option<usize> {
        self.index.get(key).copied()
    }

    pub fn get(&self, key: &str) -> Option<&Entry> {
        Some(&self.entries[self.position(key)?])
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> + Clone {
        self.entries.iter().map(|entry| &*entry.key)
    }

    /// Applies rules in order, and then refuses keys that collide.
    pub fn apply(&mut self, rules: &[Compiled], stored: &[Stored]) -> Result<()> {
        for rule in rules {
            let number = self.counts.len();
            let counts = apply::apply(rule, Step::Rule(number as u32), self);
            self.counts
                .push(counts.map_err(|error| error.within(rule.name(number)))?);
        }
        self.index = HashMap::with_capacity_and_hasher(self.entries.len(), Default::default());
        let mut clashes = Vec::new();
        for (position, entry) in self.entries.iter().enumerate() {
            let first = *self.index.entry(entry.key.clone()).or_insert(position);
            if first != position {
                clashes.push([&self.entries[first], entry]);
            }
        }
        let describe = |[first, second]: &[&Entry; 2]| {
            let origin = |entry: &Entry| {
                format!(
                    "{} {:?}",
                    stored[entry.origins[0]].key,
                    entry.tensor.shape()
                )
            };
            format!(
                "  {} and {} both become `{}`",
                origin(first),
                origin(second),
                first.key
            )
        };
        let fix = match clashes.first() {
            None => return Ok(()),
            Some([first, second])
                if stored[first.origins[0]].key != stored[second.origins[0]].key =>
            {
                "narrow the rule, or drop one first"
            }
            Some(_) => "drop the key, or rename one of them in the source",
        };
        let error = error!(
            Usage,
            "different tensors would have one key ({}); {fix}:",
            text::count(clashes.len(), "collision")
        );
        Err(error.with_lines(clashes.iter().take(20).map(describe)))
    }
}

impl Entry {
    fn new(key: Arc<str>, tensor: Tensor, origin: usize) -> Self {
        Self {
            key,
            tensor,
            origins: smallvec::smallvec![origin],
            steps: SmallVec::new(),
            marks: Marks::default(),
        }
    }

    fn took(&mut self, step: Step) {
        if !self.steps.contains(&step) {
            self.steps.push(step);
        }
    }

    /// Fails if the values cannot be had as `dtype`, whatever they are.
    pub fn check_cast(&self, dtype: DType) -> Result<()> {
        if self.marks.lacks_scale && dtype != self.tensor.dtype {
            return Err(error!(
                Cast,
                "these FP8 values mean nothing without their scale, which is kept apart; set a float dtype for the whole load (--dtype)"
            ));
        }
        self.tensor.dtype.check_cast(dtype)
    }

    /// The dtype it takes in a load whose floats become `float`.
    pub fn dtype_with_floats_as(&self, float: Option<DType>) -> DType {
        float
            .filter(|_| self.tensor.dtype.is_float() && !self.marks.has_fixed_dtype)
            .unwrap_or(self.tensor.dtype)
    }
}
