//! Tensors under their current keys, each with its trail.

use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::apply;
use super::pattern::Compiled;
use crate::error::{Result, error};
use crate::format::Stored;
use crate::tensor::{DType, Tensor};
use crate::text;

#[derive(Clone, Default)]
pub struct Table {
    pub entries: Vec<Entry>,
    pub(super) index: HashMap<Arc<str>, usize>,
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
    pub(super) fn new(key: Arc<str>, tensor: Tensor, origin: usize) -> Self {
        Self {
            key,
            tensor,
            origins: smallvec::smallvec![origin],
            steps: SmallVec::new(),
            marks: Marks::default(),
        }
    }

    pub(super) fn took(&mut self, step: Step) {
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
