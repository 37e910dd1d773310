//! Wrapped checkpoints: the branch, or the shared prefix, under which the keys fit.

use std::borrow::Cow;

use foldhash::HashMap;

use super::{Checked, Scope, Target, fit};
use crate::key::Key;
use crate::record::Record;
use crate::rewrite::{Action, Compiled, Rule, Table, escape_pattern};
use crate::tensor::Dims;

/// Wrappers are shallow; deeper branches are a model's or an optimizer's own structure.
const MOST_LEVELS: usize = 4;
/// A fused tensor fills at most four slots, and ties and splits a few more.
const MOST_SLOTS_PER_TENSOR: usize = 16;

/// From here on, trying a prefix in full costs enough to look up a sample of keys first.
const MANY_SLOTS: usize = 2000;

/// One way to read a record's keys.
#[derive(Clone, Default)]
pub struct Reading<'a> {
    pub table: Cow<'a, Table>,
    /// A longer top-level key than the record's, which goes before the rules.
    pub top_level_key: Option<String>,
    /// A branch that was selected with its prefix left on, for rules that name it.
    pub unstripped: Option<String>,
    /// A prefix that is dropped after the rules, with its dot.
    pub dropped: String,
}

impl Reading<'_> {
    /// The rule that makes the dropped prefix explicit.
    pub fn rule(&self) -> Option<Rule> {
        (!self.dropped.is_empty())
            .then(|| Rule::rename(format!("^{}", escape_pattern(&self.dropped)), ""))
    }

    /// What was unwrapped, in all.
    pub fn prefix(&self) -> String {
        let stripped = || {
            Key(self.top_level_key.as_deref().unwrap_or_default())
                .child(self.dropped.trim_end_matches('.'))
        };
        self.unstripped.clone().unwrap_or_else(stripped)
    }
}

impl Record {
    /// The selected part of the file, then each nested branch of it, as prefixes with their dots.
    pub(crate) fn branches(&self) -> impl Iterator<Item = String> {
        let top = &self.remapper.prefix;
        let is_near = move |branch: &&String| {
            branch
                .strip_prefix(top.as_str())
                .is_some_and(|rest| rest.matches('.').count() < MOST_LEVELS)
        };
        [top.clone()].into_iter().chain(
            self.remapper
                .branches
                .iter()
                .filter(is_near)
                .map(|branch| format!("{branch}.")),
        )
    }

    /// The ways to read one branch: less its own prefix and any more that all its keys share, before or after the rules.
    ///
    /// The record as it is, is left out. So is a shared prefix under which none of `probes` is found, if there are any.
    pub(crate) fn readings(&self, branch: &str, probes: &[&str]) -> Vec<Reading<'static>> {
        let remapper = &self.remapper;
        let origins = remapper.under(branch);
        let ends = origins
            .first()
            .into_iter()
            .chain(origins.last())
            .map(|&origin| &*remapper.stored[origin].key);
        let mut strips = shared_prefixes(ends, branch.len());
        let is_promising = |prefix: &str, exists: &dyn Fn(&str) -> bool| {
            probes.is_empty() || probes.iter().any(|probe| exists(&[prefix, probe].concat()))
        };
        let has_rules = remapper
            .rules
            .iter()
            .any(|compiled| !compiled.rule.is_about_model());
        if !has_rules {
            let exists = |key: &str| !remapper.under(key).is_empty();
            strips.retain(|strip| {
                *strip != remapper.prefix && (strip == branch || is_promising(strip, &exists))
            });
        } else if branch != remapper.prefix {
            // The rules may be written for the keys as the file has them.
            strips.push(remapper.prefix.clone());
        }
        let mut runs: Vec<_> = strips
            .into_iter()
            .map(|strip| (remapper.run(branch, strip.len()), strip))
            .collect();
        // An anchored rule matches under only one of these, and a reading that skips it could fit with wrong values.
        let reach = |table: &Table, rule: usize| {
            table
                .counts
                .get(rule)
                .and_then(|rounds| rounds.first())
                .copied()
        };
        let widest = |rule| {
            runs.iter()
                .filter_map(|((table, _), _)| reach(table, rule))
                .max()
        };
        let widest: Vec<_> = (0..remapper.rules.len()).map(widest).collect();
        runs.retain(|((table, outcome), _)| {
            outcome.is_ok()
                && (0..)
                    .zip(&widest)
                    .all(|(rule, widest)| reach(table, rule) == *widest)
        });
        let mut readings = Vec::new();
        for ((table, _), strip) in runs {
            let mut prefixes = if has_rules {
                shared_prefixes(table.keys(), 1)
            } else {
                Vec::new()
            };
            prefixes.retain(|prefix| is_promising(prefix, &|key| table.get(key).is_some()));
            let whole = Reading {
                table: Cow::Owned(table),
                top_level_key: (strip != remapper.prefix)
                    .then(|| strip.trim_end_matches('.').into()),
                unstripped: (strip.len() < branch.len())
                    .then(|| branch.trim_end_matches('.').into()),
                dropped: String::new(),
            };
            let without = |dropped| {
                let mut reading = Reading {
                    dropped,
                    ..whole.clone()
                };
                let rules = Compiled::all(reading.rule()).ok()?;
                reading
                    .table
                    .to_mut()
                    .apply(&rules, &remapper.stored)
                    .ok()
                    .map(|()| reading)
            };
            let shortened: Vec<_> = prefixes.into_iter().filter_map(without).collect();
            readings.extend(
                Some(whole)
                    .filter(|whole| !whole.prefix().is_empty())
                    .into_iter()
                    .chain(shortened),
            );
        }
        readings
    }
}

/// The prefixes, of `from` bytes or more and ending in a dot, that all keys share.
fn shared_prefixes<'a>(mut keys: impl Iterator<Item = &'a str>, from: usize) -> Vec<String> {
    let Some(first) = keys.next() else {
        return Vec::new();
    };
    let shared = keys.fold(first.len(), |len, key| {
        first
            .bytes()
            .zip(key.bytes())
            .take(len)
            .take_while(|(a, b)| a == b)
            .count()
    });
    let ends = [0]
        .into_iter()
        .chain(first.match_indices('.').map(|(dot, _)| dot + 1));
    ends.filter(|end| (from..=shared).contains(end))
        .take(2 * MOST_LEVELS)
        .map(|end| first[..end].into())
        .collect()
}

/// Tries every branch. `as_it_is` stays unless one comes closer.
pub fn search<'a>(record: &'a Record, target: &Target, as_it_is: Checked<'a>) -> Checked<'a> {
    let may_miss = record
        .rules_that(|action| *action == Action::AllowMissing)
        .next()
        .is_some();
    let fewest = if may_miss {
        1
    } else {
        target.slots.len().div_ceil(MOST_SLOTS_PER_TENSOR).max(1)
    };
    let is_large = target.slots.len() > MANY_SLOTS && !may_miss;
    let sample = target
        .slots
        .iter()
        .step_by(target.slots.len() / 31 + 1)
        .filter(|_| is_large);
    let probes: Vec<_> = sample
        .flat_map(|slot| &slot.spellings)
        .map(|spelling| spelling.key.as_str())
        .collect();
    let unordered = |shape: &[usize]| {
        let mut dims = Dims::from_slice(shape);
        dims.sort_unstable();
        dims
    };
    let mut wanted = HashMap::<Dims, usize>::default();
    target
        .slots
        .iter()
        .for_each(|slot| *wanted.entry(unordered(&slot.shape)).or_default() += 1);
    // Whether it fits, then how alike its shapes are to the target's, then how many keys are found.
    let closeness = |checked: &Checked<'_>| {
        let (mut left, entries) = (wanted.clone(), &checked.reading.table.entries);
        let mut take = |shape: &[usize]| {
            left.get_mut(&unordered(shape))
                .filter(|count| **count > 0)
                .map(|count| *count -= 1)
                .is_some()
        };
        let alike = entries
            .iter()
            .filter(|entry| take(entry.tensor.shape()))
            .count();
        // A few keys match under many a prefix by chance.
        let found = Some(checked.plan.matches.iter().flatten().count())
            .filter(|found| 2 * found >= target.slots.len())
            .unwrap_or(0);
        if checked.plan.keys_fit() {
            (true, 0, 0)
        } else {
            (
                false,
                (4 * alike.max(found)) as isize - entries.len() as isize,
                found,
            )
        }
    };
    let (mut best_closeness, mut best) = (closeness(&as_it_is), as_it_is);
    let mut best_origins = record.remapper.under(&record.remapper.prefix);
    for branch in record
        .branches()
        .filter(|branch| record.remapper.under(branch).len() >= fewest)
    {
        let origins = record.remapper.under(&branch);
        for reading in record.readings(&branch, &probes) {
            let checked = Checked {
                plan: fit(record, &reading.table, target, Scope::Whole),
                reading,
                rivals: Vec::new(),
            };
            let closeness = closeness(&checked);
            // No option selects a branch and keeps its prefix, so a misfit there could not be fixed by rules.
            if checked.reading.unstripped.is_some() && !closeness.0 {
                continue;
            }
            if closeness > best_closeness {
                (best_closeness, best, best_origins) = (closeness, checked, origins);
            } else if closeness == best_closeness && origins != best_origins {
                best.rivals.push(if closeness.0 {
                    checked.reading.prefix()
                } else {
                    branch.trim_end_matches('.').into()
                });
            }
            if closeness.0 {
                break;
            }
        }
    }
    best.rivals.dedup();
    best
}
