//! Ways to read a wrapped checkpoint's keys: under a branch, or without a prefix that all share.

use std::sync::Arc;

use foldhash::HashMap;

use super::unused;
use crate::key::Key;
use crate::rewrite::{Compiled, Rewriter, Rule, Table, escape_pattern};

/// Wrappers are shallow; deeper branches are a model's or an optimizer's own structure.
const MOST_LEVELS: usize = 4;

/// One way to read a source's keys.
#[derive(Clone, Default)]
pub struct Reading {
    pub table: Arc<Table>,
    /// A longer top-level key than the record's, which goes before the rules.
    pub top_level_key: Option<String>,
    /// A branch that was selected with its prefix left on, for rules that name it.
    pub unstripped: Option<String>,
    /// A prefix that is dropped after the rules, with its dot.
    pub dropped: String,
    /// The branch that names the selected tensors and adds its buffers, where they are a copy of
    /// its parameters alone.
    pub completed_from: Option<String>,
}

/// Makes the readings of a source's branches.
pub struct Readings<'a> {
    pub rewriter: &'a Rewriter,
    /// A shared prefix under which none of these is found is not worth trying, if there are any.
    pub probes: Vec<&'a str>,
    /// Stored tensors, and those that take their place.
    pub overlay: HashMap<usize, usize>,
}

/// A branch after the passes.
struct Run {
    stripped: String,
    table: Table,
    has_failed: bool,
}

impl Reading {
    pub fn of(table: Arc<Table>) -> Self {
        Self {
            table,
            ..Self::default()
        }
    }

    /// The rule that makes the dropped prefix explicit.
    pub fn rule(&self) -> Option<Rule> {
        let pattern = format!("^{}", escape_pattern(&self.dropped));
        (!self.dropped.is_empty()).then(|| Rule::rename(pattern, ""))
    }

    /// What was unwrapped, in all.
    pub fn prefix(&self) -> String {
        if let Some(branch) = &self.unstripped {
            return branch.clone();
        }
        let before_rules = Key(self.top_level_key.as_deref().unwrap_or_default());
        before_rules.child(self.dropped.trim_end_matches('.'))
    }
}

/// `top`, then each nested branch of it, as prefixes with their dots.
pub fn branches<'a>(rewriter: &'a Rewriter, top: &'a str) -> impl Iterator<Item = String> {
    let is_near = move |branch: &&String| {
        branch
            .strip_prefix(top)
            .is_some_and(|rest| rest.matches('.').count() < MOST_LEVELS)
    };
    let nested = rewriter
        .branches
        .iter()
        .filter(is_near)
        .map(|branch| format!("{branch}."));
    [top.to_owned()].into_iter().chain(nested)
}

/// The branch itself, and each longer prefix that all its keys share but for inert ones, such as
/// the counter beside an `AveragedModel`'s module.
pub fn prefixes_of(rewriter: &Rewriter, branch: &str) -> Vec<String> {
    let stored = rewriter
        .under(branch)
        .iter()
        .map(|&origin| &rewriter.stored[origin]);
    let mut keys = stored
        .filter(|stored| !unused::is_named_inert(&stored.key, stored.tensor.shape()))
        .map(|stored| &*stored.key);
    // They are sorted, so the first and the last say what all share.
    shared_prefixes(
        keys.next().into_iter().chain(keys.next_back()),
        branch.len(),
    )
}

impl Readings<'_> {
    /// The ways to read one branch: less its own prefix and any more that all its keys share,
    /// before or after the rules. The source as it is, is left out.
    pub fn of(&self, branch: &str) -> Vec<Reading> {
        let own_prefix = &self.rewriter.prefix;
        let has_rules = self.rewriter.rules.iter().any(Compiled::is_about_keys);
        let mut prefixes = prefixes_of(self.rewriter, branch);
        if !has_rules {
            let exists = |key: &str| self.rewriter.find(key).is_some();
            prefixes.retain(|prefix| {
                prefix != own_prefix && (prefix == branch || self.is_promising(prefix, &exists))
            });
        } else if branch != own_prefix && branch.starts_with(own_prefix) {
            // The rules may be written for the keys as the file has them.
            prefixes.push(own_prefix.clone());
        }
        let runs = prefixes
            .into_iter()
            .map(|prefix| self.run(branch, prefix))
            .collect();
        let mut readings = Vec::new();
        for Run {
            stripped, table, ..
        } in self.those_that_skip_no_rule(runs)
        {
            let mut after_rules = if has_rules {
                shared_prefixes(table.keys(), 1)
            } else {
                Vec::new()
            };
            after_rules.retain(|prefix| self.is_promising(prefix, &|key| table.get(key).is_some()));
            let whole = Reading {
                table: Arc::new(table),
                top_level_key: (stripped != *own_prefix)
                    .then(|| stripped.trim_end_matches('.').into()),
                unstripped: (stripped.len() < branch.len())
                    .then(|| branch.trim_end_matches('.').into()),
                ..Reading::default()
            };
            if !whole.prefix().is_empty() || !self.overlay.is_empty() {
                readings.push(whole.clone());
            }
            readings.extend(
                after_rules
                    .into_iter()
                    .filter_map(|prefix| self.without(prefix, &whole)),
            );
        }
        readings
    }

    fn is_promising(&self, prefix: &str, exists: &dyn Fn(&str) -> bool) -> bool {
        self.probes.is_empty()
            || self
                .probes
                .iter()
                .any(|probe| exists(&[prefix, probe].concat()))
    }

    fn run(&self, branch: &str, stripped: String) -> Run {
        let mut table = self.rewriter.select(branch, &stripped);
        if !self.overlay.is_empty() {
            let selected = &self.rewriter.prefix;
            table
                .entries
                .retain(|entry| !self.rewriter.origin(entry).key.starts_with(selected));
            for entry in &mut table.entries {
                if let Some(&substitute) = self.overlay.get(&entry.origin()) {
                    entry.tensor = self.rewriter.stored[substitute].tensor.clone();
                    entry.origins[0] = substitute;
                }
            }
        }
        let has_failed = self.rewriter.run(&mut table).is_err();
        Run {
            stripped,
            table,
            has_failed,
        }
    }

    /// An anchored rule matches under only one of the prefixes, and a reading that skips it could
    /// fit with wrong values.
    fn those_that_skip_no_rule(&self, mut runs: Vec<Run>) -> Vec<Run> {
        let reach = |run: &Run, rule: usize| run.table.counts.get(rule)?.first().copied();
        let rules = 0..self.rewriter.rules.len();
        let widest: Vec<_> = rules
            .clone()
            .map(|rule| runs.iter().filter_map(|run| reach(run, rule)).max())
            .collect();
        runs.retain(|run| {
            !run.has_failed && rules.clone().all(|rule| reach(run, rule) == widest[rule])
        });
        runs
    }

    fn without(&self, dropped: String, whole: &Reading) -> Option<Reading> {
        let mut reading = Reading {
            dropped,
            ..whole.clone()
        };
        let rules = Compiled::all(reading.rule()).ok()?;
        self.rewriter
            .apply(&rules, Arc::make_mut(&mut reading.table))
            .ok()?;
        Some(reading)
    }
}

/// The prefixes, of `shortest` bytes or more and ending in a dot, that all keys share.
fn shared_prefixes<'a>(mut keys: impl Iterator<Item = &'a str>, shortest: usize) -> Vec<String> {
    let Some(first) = keys.next() else {
        return Vec::new();
    };
    let mut shared = first.len();
    for key in keys {
        shared = first
            .bytes()
            .zip(key.bytes())
            .take(shared)
            .take_while(|(a, b)| a == b)
            .count();
    }
    let ends = [0]
        .into_iter()
        .chain(first.match_indices('.').map(|(dot, _)| dot + 1));
    let fitting = ends.filter(|end| (shortest..=shared).contains(end));
    fitting
        .take(2 * MOST_LEVELS)
        .map(|end| first[..end].into())
        .collect()
}
