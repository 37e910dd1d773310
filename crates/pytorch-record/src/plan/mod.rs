//! A record against the names and shapes that a target wants. Nothing here reads tensor data or names a framework.

mod fit;
pub mod hazards;
mod readings;
mod unused;

use std::borrow::Cow;

use crate::report::Report;
pub use fit::{Fill, Plan, Scope, fit};
pub use readings::Reading;
pub use unused::is_exempt;

use crate::record::Record;
use crate::rewrite::{Action, Compiled, Rule};
use crate::tensor::{DType, Dims};

/// What is to be filled.
#[derive(Default)]
pub struct Target {
    /// `the model`, or a file's name.
    pub name: String,
    pub slots: Vec<Slot>,
    /// Keys that an optional parameter would take if the model had it.
    pub absent: Vec<String>,
    /// The path of a rotary encoding that pairs neighbours, if it holds one.
    pub rotary: Option<String>,
    /// Whether it computes with its parameters, so that weight norm can be folded.
    pub is_model: bool,
}

/// One parameter.
#[derive(Clone)]
pub struct Slot {
    pub path: String,
    /// The keys that can fill it. Suggestions aim for the first, or for the last that is PyTorch's throughout.
    pub spellings: Vec<Spelling>,
    /// In PyTorch's layout.
    pub shape: Dims,
    pub dtype: DType,
    pub is_linear: bool,
    /// Whether any shape with as many elements will do.
    pub flattens: bool,
    /// Its value in a norm that was saved without scale and shift.
    pub default: Option<f32>,
    /// Slots with one id hold one tensor.
    pub id: Option<u64>,
    /// The key that names its role as PyTorch would, where its own name misleads.
    pub meaning: Option<String>,
}

#[derive(Clone, Default)]
pub struct Spelling {
    pub key: String,
    /// Which of how many equal parts along dimension 0.
    pub part: Option<(usize, usize)>,
    pub caveat: Caveat,
    /// Whether it has the model's name for something that PyTorch names otherwise.
    pub has_own_names: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Caveat {
    #[default]
    None,
    /// Right only if the layer is post-norm, which is not known.
    UnknownNormOrder,
    /// The number in this name is not the one that PyTorch gives the same role.
    MisleadingNumber,
}

/// A question that only the user can answer, with the rules for each answer.
#[derive(Clone)]
pub struct Choice {
    pub question: String,
    pub answers: Vec<Vec<Rule>>,
}

/// The reading of a record that fits a target, or else the one that comes closest.
pub struct Checked<'a> {
    pub reading: Reading<'a>,
    pub plan: Plan,
    /// Other branches that do as well.
    pub rivals: Vec<String>,
}

impl Slot {
    pub fn new(key: &str, shape: &[usize], dtype: DType) -> Self {
        let spellings = vec![Spelling {
            key: key.into(),
            ..Spelling::default()
        }];
        Self {
            path: key.into(),
            spellings,
            shape: shape.into(),
            dtype,
            is_linear: false,
            flattens: false,
            default: None,
            id: None,
            meaning: None,
        }
    }
}

impl Record {
    /// Checks the record against another checkpoint's keys and shapes, as if that were the model. No values are read.
    pub fn check_against(&self, other: &Record) -> Report {
        let slot = |entry: &crate::rewrite::Entry| Slot {
            is_linear: entry.tensor.shape().len() == 2 && entry.key.ends_with("weight"),
            ..Slot::new(&entry.key, entry.tensor.shape(), entry.tensor.dtype)
        };
        let is_needed = |entry: &&crate::rewrite::Entry| {
            self.table.get(&entry.key).is_some()
                || !unused::is_inert(&entry.key, entry.tensor.shape())
        };
        let target = Target {
            name: other.name.clone(),
            slots: other
                .table
                .entries
                .iter()
                .filter(is_needed)
                .map(slot)
                .collect(),
            ..Target::default()
        };
        Report::new(self, &target, &self.check_target(&target))
    }

    pub(crate) fn check_target(&self, target: &Target) -> Checked<'_> {
        let as_it_is = Reading {
            table: Cow::Borrowed(&self.table),
            ..Reading::default()
        };
        let plan = fit(self, &self.table, target, Scope::Whole);
        let checked = Checked {
            reading: as_it_is,
            plan,
            rivals: Vec::new(),
        };
        if checked.plan.keys_fit() {
            checked
        } else {
            readings::search(self, target, checked)
        }
    }

    /// The rules of one kind.
    pub(crate) fn rules_that(
        &self,
        is_kind: impl Fn(&Action) -> bool,
    ) -> impl Iterator<Item = &Compiled> {
        self.remapper
            .rules
            .iter()
            .filter(move |compiled| is_kind(&compiled.rule.action))
    }
}
