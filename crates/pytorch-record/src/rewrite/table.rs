//! Tensors under their current keys, each with its trail.

use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};
use regex::Regex;
use smallvec::{SmallVec, smallvec};

use super::Scheme;
use super::history::History;
use crate::error::{Error, Result, bail, error};
use crate::format::{Stored, check_tensor_count};
use crate::read::Request;
use crate::tensor::{DType, Tensor};
use crate::text;

#[derive(Clone, Default)]
pub struct Table {
    pub entries: Vec<Entry>,
    /// Valid from [`index_keys`](Self::index_keys) until the next change.
    index: HashMap<Arc<str>, usize>,
    pub removed: Vec<Removed>,
    /// For each rule, the keys that it changed in each round.
    pub counts: Vec<Vec<usize>>,
}

/// A tensor under its current key, with its trail.
#[derive(Clone)]
pub struct Entry {
    pub key: Arc<str>,
    pub tensor: Tensor,
    /// The stored tensors that it is made of.
    pub origins: SmallVec<[usize; 2]>,
    pub steps: SmallVec<[Step; 2]>,
    pub marks: Marks,
    pub history: History,
}

/// A tensor that has left the table.
#[derive(Clone)]
pub struct Removed {
    pub entry: Entry,
    pub by: Step,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Step {
    /// A rule, by its position.
    Rule(u32),
    Decoded(Scheme),
    /// It went with a quantized weight, and is not needed for the dense one.
    Spent,
    Lora,
}

/// What rules have said about a tensor that its shape cannot show.
#[derive(Clone, Copy, Default)]
pub struct Marks {
    pub is_transposed: bool,
    pub has_stated_layout: bool,
    /// The order that a rotary rule has put its rows in.
    pub rotary: Option<Pairing>,
    pub has_fixed_dtype: bool,
    /// The codes of a quantized weight that is kept as stored.
    pub stored_as: Option<Scheme>,
    /// Such codes that are floats.
    pub lacks_scale: bool,
}

/// Which features a rotary encoding turns together.
#[derive(Debug, Clone, Copy, PartialEq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pairing {
    Interleaved,
    HalfSplit,
}

/// What takes the place of the entries at some positions.
pub type Replacements = HashMap<usize, Vec<Entry>>;

impl Table {
    pub fn new(entries: Vec<Entry>) -> Self {
        Self {
            entries,
            ..Self::default()
        }
    }

    pub fn position(&self, key: &str) -> Option<usize> {
        self.index.get(key).copied()
    }

    pub fn get(&self, key: &str) -> Option<&Entry> {
        Some(&self.entries[self.position(key)?])
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> + Clone {
        self.entries.iter().map(|entry| &*entry.key)
    }

    /// Where each key is now, for a pass that runs before the keys are indexed.
    pub fn positions(&self) -> HashMap<&str, usize> {
        self.keys().zip(0..).collect()
    }

    /// Removes the entries that match, and returns how many they were.
    pub fn remove(&mut self, by: Step, mut matches: impl FnMut(&Entry) -> bool) -> usize {
        let before = self.removed.len();
        let leaving = self.entries.extract_if(.., |entry| matches(entry));
        self.removed
            .extend(leaving.map(|entry| Removed { entry, by }));
        self.removed.len() - before
    }

    /// Puts what `change` makes of each match in its place, and returns how many matched. An error
    /// leaves the table as it was.
    pub fn replace_matches(
        &mut self,
        regex: &Regex,
        step: Step,
        change: impl Fn(&Entry) -> Result<Vec<Entry>>,
    ) -> Result<usize> {
        let mut replacements = Replacements::default();
        let mut total = self.entries.len();
        for (position, entry) in self.entries.iter().enumerate() {
            if regex.is_match(&entry.key) {
                let made = change(entry).map_err(|error| error.within(&entry.key))?;
                total = total + made.len() - 1;
                check_tensor_count(total)?;
                replacements.insert(position, made);
            }
        }
        let count = replacements.len();
        self.splice(step, replacements);
        Ok(count)
    }

    pub fn splice(&mut self, step: Step, mut replacements: Replacements) {
        replacements
            .values_mut()
            .flatten()
            .for_each(|entry| entry.took(step));
        for (position, entry) in std::mem::take(&mut self.entries).into_iter().enumerate() {
            match replacements.remove(&position) {
                Some(made) => self.entries.extend(made),
                None => self.entries.push(entry),
            }
        }
    }

    /// Makes the keys findable, and refuses those that collide.
    pub fn index_keys(&mut self, stored: &[Stored]) -> Result<()> {
        self.index = HashMap::with_capacity(self.entries.len());
        let mut collisions = Vec::new();
        for (position, entry) in self.entries.iter().enumerate() {
            let first = *self.index.entry(entry.key.clone()).or_insert(position);
            if first != position {
                collisions.push([&self.entries[first], entry]);
            }
        }
        if collisions.is_empty() {
            Ok(())
        } else {
            Err(collision_error(&collisions, stored))
        }
    }
}

fn collision_error(collisions: &[[&Entry; 2]], stored: &[Stored]) -> Error {
    let stored_key = |entry: &Entry| &stored[entry.origin()].key;
    let describe = |[first, second]: &[&Entry; 2]| {
        let origin = |entry: &Entry| format!("{} {:?}", stored_key(entry), entry.tensor.shape());
        format!(
            "  {} and {} both become `{}`",
            origin(first),
            origin(second),
            first.key
        )
    };
    let [first, second] = collisions[0];
    let fix = if stored_key(first) == stored_key(second) {
        "drop the key, or rename one of them in the source"
    } else {
        "narrow the rule, or drop one first"
    };
    let count = text::count(collisions.len(), "collision");
    error!(
        Usage,
        "different tensors would have one key ({count}); {fix}:"
    )
    .with_lines(collisions.iter().take(20).map(describe))
}

impl Entry {
    pub fn new(key: Arc<str>, tensor: Tensor, origin: usize) -> Self {
        Self {
            key,
            tensor,
            origins: smallvec![origin],
            steps: SmallVec::new(),
            marks: Marks::default(),
            history: History::Untouched,
        }
    }

    /// The first stored tensor that it is made of.
    pub fn origin(&self) -> usize {
        self.origins[0]
    }

    pub fn scheme(&self) -> Option<Scheme> {
        let decoded = |step: &Step| {
            if let Step::Decoded(scheme) = *step {
                Some(scheme)
            } else {
                None
            }
        };
        self.marks
            .stored_as
            .or_else(|| self.steps.iter().find_map(decoded))
    }

    pub fn took(&mut self, step: Step) {
        if !self.steps.contains(&step) {
            self.steps.push(step);
        }
    }

    /// Fails if the values cannot be had as `dtype`, whatever they are.
    pub fn check_cast(&self, dtype: DType) -> Result<()> {
        if self.marks.lacks_scale && dtype != self.tensor.dtype {
            bail!(
                Cast,
                "these quantized values mean nothing without their scale, which is kept apart; set a float dtype for the whole load (--dtype)"
            );
        }
        self.tensor.dtype.check_cast(dtype)
    }

    pub fn request(&self, dtype: DType) -> Result<Request> {
        self.check_cast(dtype)
            .map_err(|error| error.within(&self.key))?;
        Ok(Request {
            key: self.key.clone(),
            tensor: self.tensor.clone(),
            dtype,
            device: 0,
        })
    }

    /// The dtype it takes in a load whose floats become `float`.
    pub fn dtype_with_floats_as(&self, float: Option<DType>) -> DType {
        match float {
            Some(float) if self.tensor.dtype.is_float() && !self.marks.has_fixed_dtype => float,
            _ => self.tensor.dtype,
        }
    }
}
