//! Tries every reading of a wrapped checkpoint, and looks at what the best one leaves out.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::copies::{self, Original, is_optimizer_state};
use super::fault::{Fault, FaultKind};
use super::reading::{Reading, Readings, branches};
use super::target::Target;
use super::{Plan, strays, unused};
use crate::key::Key;
use crate::rewrite::{Entry, Rewriter, Statement, Table, rust_string};
use crate::tensor::Dims;
use crate::{limits, text};

/// A fused tensor fills at most four slots, and ties and splits a few more.
const MOST_SLOTS_PER_TENSOR: usize = 16;
/// From here on, trying a prefix in full costs enough to look up a sample of keys first.
const MANY_SLOTS: usize = 2000;
const SAMPLED_SLOTS: usize = 31;
/// A tensor that the target wants outweighs this many that it does not.
const WORTH_OF_A_WANTED_TENSOR: isize = 4;

/// How well a reading does. Greater is closer.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Closeness {
    keys_fit: bool,
    /// How alike its shapes are to the target's.
    likeness: isize,
    keys_found: usize,
    is_weights: bool,
}

struct Search<'a> {
    rewriter: &'a Rewriter,
    target: &'a Target,
    /// How many slots have each shape, whatever the order of its dimensions.
    wanted_shapes: HashMap<Dims, usize>,
    best: Plan,
    closeness: Closeness,
    /// Slots that were looked up in readings far smaller than the target.
    spent_on_small: usize,
    /// The first segments of the keys that the target knows.
    first_segments: HashSet<&'a str>,
    /// Whether a branch that might fit was left untried.
    is_incomplete: bool,
}

/// `as_it_is` stays unless another reading comes closer.
pub fn closest(rewriter: &Rewriter, target: &Target, as_it_is: Plan) -> Plan {
    let whole = as_it_is.reading.table.clone();
    let mut search = Search::new(rewriter, target, as_it_is);
    search.try_branches();
    if !search.best.keys_fit() && !rewriter.prefix.is_empty() {
        search.try_completion();
    }
    let mut plan = search.best;
    if search.is_incomplete && plan.rivals.is_empty() {
        plan.faults.push(
            Fault::new(FaultKind::Unclear).noting("it has too many branches to try them all"),
        );
        plan.advice
            .push("Choose the branch with .with_top_level_key (--top-level-key).".into());
    }
    if !Arc::ptr_eq(&plan.reading.table, &whole) && plan.reading.completed_from.is_none() {
        let left_out = left_out(rewriter, &whole, &plan.reading.table);
        find_copies(rewriter, &left_out, &mut plan);
        strays::find(rewriter, target, &left_out, &mut plan);
    }
    refuse_rivals(&mut plan);
    plan
}

impl<'a> Search<'a> {
    fn new(rewriter: &'a Rewriter, target: &'a Target, as_it_is: Plan) -> Self {
        let mut wanted_shapes = HashMap::default();
        for slot in &target.slots {
            *wanted_shapes.entry(unordered(&slot.shape)).or_default() += 1;
        }
        let spellings = target.slots.iter().flat_map(|slot| &slot.spellings);
        let mut search = Self {
            first_segments: spellings
                .map(|spelling| Key(&spelling.key).first())
                .collect(),
            spent_on_small: 0,
            is_incomplete: false,
            rewriter,
            target,
            wanted_shapes,
            best: as_it_is,
            closeness: Closeness::default(),
        };
        search.closeness = search.judge(&search.best);
        search
    }

    fn try_branches(&mut self) {
        let (rewriter, slots) = (self.rewriter, &self.target.slots);
        let may_miss =
            rewriter.states(Statement::AllowMissing) || rewriter.states(Statement::FreshModule);
        let fewest_tensors = if may_miss {
            1
        } else {
            slots.len().div_ceil(MOST_SLOTS_PER_TENSOR).max(1)
        };
        let mut probes = Vec::new();
        if slots.len() > MANY_SLOTS && !may_miss {
            let sample = slots.iter().step_by(slots.len() / SAMPLED_SLOTS + 1);
            probes.extend(
                sample
                    .flat_map(|slot| &slot.spellings)
                    .map(|spelling| spelling.key.as_str()),
            );
        }
        let readings = Readings {
            rewriter,
            probes,
            overlay: HashMap::default(),
        };
        for branch in branches(rewriter, &rewriter.prefix) {
            if rewriter.under(&branch).len() >= fewest_tensors {
                self.try_readings(readings.of(&branch), &branch);
            }
        }
    }

    fn try_completion(&mut self) {
        let Some(completion) = copies::completion(self.rewriter) else {
            return;
        };
        let readings = Readings {
            rewriter: self.rewriter,
            probes: Vec::new(),
            overlay: completion.counterparts,
        };
        let completed = |reading: Reading| Reading {
            top_level_key: None,
            completed_from: Some(completion.branch.trim_end_matches('.').into()),
            ..reading
        };
        self.try_readings(
            readings
                .of(&completion.branch)
                .into_iter()
                .map(completed)
                .collect(),
            &completion.branch,
        );
    }

    /// The readings of one branch, up to the first that fits.
    fn try_readings(&mut self, readings: Vec<Reading>, branch: &str) {
        for reading in readings {
            if !self.may_try(&reading.table) {
                continue;
            }
            let plan = Plan::for_reading(self.rewriter, reading, self.target);
            let closeness = self.judge(&plan);
            // No option selects a branch and keeps its prefix, so rules could not mend a misfit
            // there.
            if plan.reading.unstripped.is_some() && !closeness.keys_fit {
                continue;
            }
            if closeness > self.closeness {
                (self.best, self.closeness) = (plan, closeness);
            } else if closeness == self.closeness
                && !self.has_same_tensors_as_best(&plan.reading.table)
            {
                let name = if closeness.keys_fit {
                    plan.reading.prefix()
                } else {
                    branch.trim_end_matches('.').into()
                };
                self.best.rivals.push(name);
            }
            if closeness.keys_fit {
                return;
            }
        }
    }

    /// A trial takes time for each slot, however few tensors it tries.
    fn may_try(&mut self, table: &Table) -> bool {
        let slots = self.target.slots.len();
        if table.entries.len() * MOST_SLOTS_PER_TENSOR >= slots {
            return true;
        }
        self.spent_on_small += slots;
        // The parts of a weight norm fill a slot of another name.
        let may_fill = |segment: &str| {
            self.first_segments.contains(segment)
                || segment.starts_with("weight")
                || segment == "parametrizations"
        };
        if !table.keys().any(|key| may_fill(Key(key).first())) {
            // It could only be the closest misfit, so it gets a small share and counts for no more.
            let has_share = self.spent_on_small <= limits::BRANCH_TRIALS / 16;
            self.spent_on_small -= if has_share { 0 } else { slots };
            return has_share;
        }
        self.is_incomplete |= self.spent_on_small > limits::BRANCH_TRIALS;
        !self.is_incomplete
    }

    fn has_same_tensors_as_best(&self, table: &Table) -> bool {
        let identity = |entry| self.rewriter.origin(entry).tensor.identity();
        table
            .entries
            .iter()
            .map(identity)
            .eq(self.best.reading.table.entries.iter().map(identity))
    }

    fn judge(&self, plan: &Plan) -> Closeness {
        let is_weights = !is_optimizer_state(&plan.reading.prefix());
        if plan.keys_fit() {
            return Closeness {
                keys_fit: true,
                is_weights,
                ..Closeness::default()
            };
        }
        let entries = &plan.reading.table.entries;
        let mut taken = HashMap::<Dims, usize>::default();
        for entry in entries {
            *taken.entry(unordered(entry.tensor.shape())).or_default() += 1;
        }
        let wanted = |shape| self.wanted_shapes.get(shape).copied().unwrap_or(0);
        let alike: usize = taken
            .iter()
            .map(|(shape, &count)| count.min(wanted(shape)))
            .sum();
        // A few keys match under many a prefix by chance.
        let matched = plan.matches.iter().flatten().count();
        let keys_found = if 2 * matched >= self.target.slots.len() {
            matched
        } else {
            0
        };
        let likeness =
            WORTH_OF_A_WANTED_TENSOR * alike.max(keys_found) as isize - entries.len() as isize;
        Closeness {
            keys_fit: false,
            likeness,
            keys_found,
            is_weights,
        }
    }
}

fn unordered(shape: &[usize]) -> Dims {
    let mut dims = Dims::from_slice(shape);
    dims.sort_unstable();
    dims
}

/// The stored tensors outside a reading that the user has neither dropped nor allowed to go unused.
fn left_out(rewriter: &Rewriter, whole: &Table, reading: &Table) -> HashSet<usize> {
    let origins = |entry: &Entry| entry.origins.clone();
    let kept = whole
        .entries
        .iter()
        .filter(|entry| !unused::is_allowed(rewriter, entry));
    let mut left_out: HashSet<_> = kept.flat_map(origins).collect();
    let removed = reading.removed.iter().map(|removed| &removed.entry);
    for origin in reading.entries.iter().chain(removed).flat_map(origins) {
        left_out.remove(&origin);
    }
    left_out
}

fn find_copies(rewriter: &Rewriter, left_out: &HashSet<usize>, plan: &mut Plan) {
    let origins = || {
        plan.reading
            .table
            .entries
            .iter()
            .flat_map(|entry| entry.origins.iter().copied())
    };
    // What was dropped after the rules need not be a prefix of the stored keys.
    let unwrapped = Key(&plan.reading.prefix()).as_prefix();
    let is_stored =
        |prefix: &String| origins().any(|origin| rewriter.stored[origin].key.starts_with(prefix));
    let Some(prefix) = Key(&unwrapped)
        .ancestors()
        .rev()
        .map(Key::as_prefix)
        .find(is_stored)
    else {
        return;
    };
    let copies = Original::new(rewriter, origins(), prefix).copies(left_out);
    // A branch that ties with the best one may be the wrapper of a copy.
    plan.rivals
        .retain(|rival| !copies.iter().any(|copy| Key(copy).is_within(rival)));
    plan.rivals.extend(copies);
}

fn refuse_rivals(plan: &mut Plan) {
    if plan.rivals.is_empty() {
        return;
    }
    let branches = text::distinct(
        [plan.reading.prefix()]
            .into_iter()
            .chain(plan.rivals.iter().cloned()),
    );
    let names = text::list(branches.iter().map(|branch| format!("`{branch}`")));
    plan.faults.push(
        Fault::new(FaultKind::Unclear)
            .noting(format_args!("{names} each hold a set of these weights")),
    );
    let calls = branches
        .iter()
        .take(20)
        .map(|branch| format!(".with_top_level_key({})", rust_string(branch)));
    plan.advice.push(format!(
        "Choose the branch with {} (--top-level-key).",
        text::join(calls, " or ")
    ));
}
