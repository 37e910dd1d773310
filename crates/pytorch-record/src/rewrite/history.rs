//! How the rules made each entry, which is what saving runs backwards.

use std::sync::Arc;

use foldhash::HashSet;

use super::parametrization::Parametrization;
use super::rule::Transform;
use super::table::{Entry, Step, Table};
use crate::limits;
use crate::tensor::Tensor;

#[derive(Clone, Default)]
pub enum History {
    /// As the rules found it: stored, or dequantized, or merged with an adapter.
    #[default]
    Untouched,
    RenamedFrom(Arc<str>),
    Made(Arc<Made>),
    /// It took more steps than are remembered.
    Lost,
}

pub struct Made {
    pub making: Making,
    /// One more than that of its deepest input.
    depth: usize,
}

pub enum Making {
    Transformed {
        input: Entry,
        transform: Transform,
    },
    /// A run of `whole` along a dimension, which it may have lost.
    Cut {
        whole: Arc<Entry>,
        run: Run,
    },
    /// A concatenation, or a stack if the parts lack the dimension.
    Joined {
        parts: Vec<Entry>,
        dim: usize,
    },
    Folded {
        parts: Vec<Entry>,
        parametrization: Parametrization,
    },
    /// A copy that a tie added under `key`.
    Tied {
        original: Entry,
        key: Arc<str>,
    },
}

#[derive(Clone, Copy)]
pub struct Run {
    pub dim: usize,
    pub start: usize,
    pub len: usize,
}

impl Making {
    pub fn inputs(&self) -> &[Entry] {
        match self {
            Self::Transformed { input, .. }
            | Self::Tied {
                original: input, ..
            } => std::slice::from_ref(input),
            Self::Cut { whole, .. } => std::slice::from_ref(whole),
            Self::Joined { parts, .. } | Self::Folded { parts, .. } => parts,
        }
    }
}

impl Entry {
    /// An entry with the trails of all its inputs.
    pub fn made(making: Making, key: Arc<str>, tensor: Tensor) -> Self {
        let inputs = making.inputs();
        let mut entry = Self {
            key,
            tensor,
            ..inputs[0].clone()
        };
        for input in &inputs[1..] {
            entry.origins.extend_from_slice(&input.origins);
            entry.marks.lacks_scale |= input.marks.lacks_scale;
            input.steps.iter().for_each(|&step| entry.took(step));
        }
        let depth = inputs
            .iter()
            .map(Self::depth)
            .max()
            .unwrap_or(0)
            .saturating_add(1);
        entry.history = match depth <= limits::REMEMBERED_RULES {
            true => History::Made(Arc::new(Made { making, depth })),
            false => History::Lost,
        };
        entry
    }

    pub fn rename(&mut self, key: Arc<str>) {
        let old = std::mem::replace(&mut self.key, key);
        if matches!(self.history, History::Untouched) {
            self.history = History::RenamedFrom(old);
        }
    }

    /// Its key before the rules, unless they made it.
    pub fn first_key(&self) -> Option<&Arc<str>> {
        match &self.history {
            History::Untouched => Some(&self.key),
            History::RenamedFrom(key) => Some(key),
            History::Made(_) | History::Lost => None,
        }
    }

    pub fn depth(&self) -> usize {
        match &self.history {
            History::Untouched | History::RenamedFrom(_) => 0,
            History::Made(made) => made.depth,
            History::Lost => usize::MAX,
        }
    }
}

impl Table {
    /// The entries that the rules started from, dropped ones too, in the file's order.
    pub fn before_rules(&self) -> Vec<&Entry> {
        let dropped = self
            .removed
            .iter()
            .filter(|removed| matches!(removed.by, Step::Rule(_)));
        roots(
            self.entries
                .iter()
                .chain(dropped.map(|removed| &removed.entry)),
        )
    }
}

/// The distinct entries with a [`first_key`](Entry::first_key) that these are made of.
pub fn roots<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> Vec<&'a Entry> {
    let mut pending: Vec<_> = entries.into_iter().collect();
    let mut opened = HashSet::default();
    let mut keys = HashSet::default();
    let mut roots = Vec::new();
    while let Some(entry) = pending.pop() {
        match (&entry.history, entry.first_key()) {
            (History::Made(made), _) if opened.insert(Arc::as_ptr(made)) => {
                pending.extend(made.making.inputs())
            }
            (_, Some(key)) if keys.insert(key) => roots.push(entry),
            _ => {}
        }
    }
    roots.sort_by_key(|entry| (entry.origin(), entry.first_key()));
    roots
}
