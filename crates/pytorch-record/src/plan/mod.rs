//! A table of keys against what a target wants. The result is a [`Plan`]: typed data that a report
//! renders and a load runs. Nothing here names a framework, and only the search for copies looks at values.

mod binding;
mod copies;
mod fault;
mod fresh;
mod hazards;
mod orientation;
mod presumed;
mod reading;
mod search;
mod strays;
mod target;
pub mod unused;

use std::sync::Arc;

pub use binding::{Binding, Match, Step, bind, find};
pub use copies::is_optimizer_state;
pub use fault::{Choice, Fault, FaultKind};
pub use reading::Reading;
pub use strays::is_optional_head;
pub use target::{Caveat, Dialect, Matrix, Orientation, Part, Slot, Spelling, Target, TargetKind};

use crate::rewrite::{Entry, Rewriter, Statement, Table};

#[derive(Default)]
pub struct Plan {
    pub reading: Reading,
    /// For each slot, the key that was found for it, whether or not that fits.
    pub matches: Vec<Option<Match>>,
    /// For each slot, what fills it.
    pub bindings: Vec<Option<Binding>>,
    pub faults: Vec<Fault>,
    /// The slots and the entries behind the faults of these two kinds.
    pub missing: Vec<usize>,
    pub unused: Vec<usize>,
    /// Slots that may keep their initial values.
    pub left_alone: Vec<usize>,
    /// Those of them that must.
    pub fresh: Vec<fresh::Fresh>,
    pub ignored: Vec<unused::Ignored>,
    pub presumed_copies: Vec<presumed::PresumedCopy>,
    /// Other branches that hold a set of the same weights.
    pub rivals: Vec<String>,
    /// Whether something that the model would take lies outside the branch.
    pub has_strays: bool,
    pub choices: Vec<Choice>,
    pub advice: Vec<String>,
}

/// What is fitted to what.
#[derive(Clone, Copy)]
pub struct Fitting<'a> {
    pub rewriter: &'a Rewriter,
    pub table: &'a Table,
    pub target: &'a Target,
}

/// A slot with the entry that was found for it.
#[derive(Clone, Copy)]
struct Found<'a> {
    /// The slot's.
    number: usize,
    slot: &'a Slot,
    spelling: &'a Spelling,
    entry: &'a Entry,
}

impl Plan {
    /// The plan for the reading of a source that fits, or else for the one that comes closest.
    /// `table` is the source as it is.
    pub fn new(rewriter: &Rewriter, table: &Arc<Table>, target: &Target) -> Self {
        let as_it_is = Self::for_reading(rewriter, Reading::of(table.clone()), target);
        if as_it_is.keys_fit() {
            return as_it_is;
        }
        search::closest(rewriter, target, as_it_is)
    }

    pub fn for_reading(rewriter: &Rewriter, reading: Reading, target: &Target) -> Self {
        let table = reading.table.clone();
        let fitting = Fitting {
            rewriter,
            table: &table,
            target,
        };
        let mut plan = Self {
            reading,
            matches: target
                .slots
                .iter()
                .map(|slot| find(&table, slot, target.kind))
                .collect(),
            ..Self::default()
        };
        fresh::set_aside(fitting, &mut plan);
        let is_reversed = orientation::settle(fitting, &mut plan);
        binding::bind_all(fitting, &is_reversed, &mut plan);
        plan.account_for_slots(fitting);
        if !target.is_cut_short {
            unused::account_for_entries(fitting, &mut plan);
        }
        if plan.faults.is_empty() && plan.bindings.iter().all(Option::is_none) {
            let note = if target.slots.is_empty() {
                "it has no parameters"
            } else {
                "every parameter is missing"
            };
            plan.faults
                .push(Fault::new(FaultKind::NothingFilled).noting(note));
        }
        hazards::find(fitting, &mut plan);
        plan
    }

    /// Whether a load may go ahead.
    pub fn fits(&self) -> bool {
        self.faults.is_empty()
    }

    /// Whether names and shapes agree. Questions and unreadable tensors may remain.
    pub fn keys_fit(&self) -> bool {
        use FaultKind::{Missing, NothingFilled, Shape, Unused};
        self.count(&[Missing, Unused, Shape, NothingFilled]) == 0
    }

    /// The slots that have a tensor, by their numbers.
    pub fn bound(&self) -> impl Iterator<Item = (usize, &Binding)> {
        let numbered = self.bindings.iter().enumerate();
        numbered.filter_map(|(number, binding)| Some((number, binding.as_ref()?)))
    }

    pub fn count(&self, kinds: &[FaultKind]) -> usize {
        self.faults
            .iter()
            .filter(|fault| kinds.contains(&fault.kind))
            .count()
    }

    fn account_for_slots(
        &mut self,
        Fitting {
            rewriter, target, ..
        }: Fitting<'_>,
    ) {
        for (number, slot) in target.slots.iter().enumerate() {
            if self.matches[number].is_some() || self.bindings[number].is_some() {
                continue;
            }
            let is_allowed = |name: &str| rewriter.states_of(name, Statement::AllowMissing);
            let is_fresh = rewriter.is_fresh(&slot.path);
            if is_fresh || is_allowed(&slot.path) || is_allowed(&slot.spellings[0].key) {
                self.left_alone.push(number);
            } else {
                self.missing.push(number);
                self.faults
                    .push(Fault::new(FaultKind::Missing).expecting(slot, &slot.shape));
            }
        }
    }
}

impl<'a> Fitting<'a> {
    fn found(self, matches: &[Option<Match>]) -> Vec<Found<'a>> {
        let found = |(number, found): (usize, &Option<Match>)| {
            let (slot, found) = (&self.target.slots[number], (*found)?);
            Some(Found {
                number,
                slot,
                spelling: &slot.spellings[found.spelling],
                entry: &self.table.entries[found.entry],
            })
        };
        matches.iter().enumerate().filter_map(found).collect()
    }

    /// A fault for each slot, which the user must clear up.
    fn unclear(self, doubtful: &[Found<'_>], note: &str) -> Vec<Fault> {
        let fault = |found: &Found<'_>| {
            let fault = Fault::about(self.rewriter, found.entry, FaultKind::Unclear);
            fault
                .expecting(found.slot, found.entry.tensor.shape())
                .noting(note)
        };
        doubtful.iter().map(fault).collect()
    }
}
