//! A suggestion in the making. Each rule is applied before the next is worked out.

use std::ops::Range;

use foldhash::HashSet;

use super::modules::{self, Module, Named};
use super::renames::{Goal, Move, Rename};
use crate::key::Key;
use crate::plan::{Choice, unused};
use crate::rewrite::cover::rules_for;
use crate::rewrite::parametrization::{Parametrization, Parts, unfoldable_module};
use crate::rewrite::{Action, Compiled, Entry, Rewriter, Rule, Table};

/// Beyond this many renames, it is worth trying to get by with fewer.
const FEW_RENAMES: usize = 14;

#[derive(Clone)]
pub struct Draft<'a> {
    rewriter: &'a Rewriter,
    pub table: Table,
    pub rules: Vec<Rule>,
    pub presumptions: Vec<Presumption>,
    /// Questions whose answers go after the rules.
    pub choices: Vec<Choice>,
    /// Where the target is a file with some of the same values: the keys whose values differ.
    pub unequal: Option<Vec<String>>,
}

/// Rules that the later ones build on, but that the user must confirm.
#[derive(Clone)]
pub struct Presumption {
    pub question: String,
    pub rules: Range<usize>,
}

/// The rules that a draft needs cannot be written, or do not do what they were meant to.
pub struct Stuck;

pub type Progress = Result<(), Stuck>;

impl<'a> Draft<'a> {
    pub fn new(rewriter: &'a Rewriter, table: &Table) -> Self {
        Self {
            rewriter,
            table: table.clone(),
            rules: Vec::new(),
            presumptions: Vec::new(),
            choices: Vec::new(),
            unequal: None,
        }
    }

    pub fn add(&mut self, rules: Vec<Rule>) -> Progress {
        if !rules.is_empty() {
            let compiled = Compiled::all(rules.clone()).map_err(|_| Stuck)?;
            self.rewriter
                .apply(&compiled, &mut self.table)
                .map_err(|_| Stuck)?;
            self.rules.extend(rules);
        }
        Ok(())
    }

    pub fn add_for_keys(&mut self, keys: &[&str], action: impl Into<Action>) -> Progress {
        self.add(rules_for(keys, &self.table, action))
    }

    pub fn presume(&mut self, question: String, rules: Vec<Rule>) -> Progress {
        let first = self.rules.len();
        self.add(rules)?;
        self.presumptions.push(Presumption {
            question,
            rules: first..self.rules.len(),
        });
        Ok(())
    }

    /// The table's modules, but for those that may go unused or whose weight cannot be had.
    pub fn modules(&self) -> Vec<Module> {
        let in_parts: HashSet<_> = self
            .table
            .keys()
            .filter_map(|key| self.module_in_parts(key))
            .collect();
        let is_in_parts = |entry: &Entry| {
            !in_parts.is_empty()
                && Key(&entry.key)
                    .ancestors()
                    .any(|module| in_parts.contains(module.0))
        };
        let entries = self
            .table
            .entries
            .iter()
            .filter(|entry| !unused::is_allowed(self.rewriter, entry) && !is_in_parts(entry));
        modules::gather(&entries.map(Named::of_entry).collect::<Vec<_>>())
    }

    fn module_in_parts(&self, key: &str) -> Option<String> {
        match Parts::in_table(&self.table, key) {
            Some(parts) if parts.is_of(Parametrization::WeightNorm) => None,
            Some(parts) => Some(Key(&parts.weight_key).parent().to_string()),
            None => unfoldable_module(&self.table, key).map(String::from),
        }
    }

    /// Makes the moves in as few rules as it can. `wanted` are the keys that the target reads.
    pub fn rename(&mut self, moves: &[Move<'_>], wanted: &HashSet<&str>) -> Progress {
        let before = self.clone();
        let keys: Vec<_> = before.table.keys().collect();
        let goal = Goal::new(moves, &keys, wanted);
        let direct = goal.renames();
        let count = direct.as_ref().map_or(usize::MAX, Vec::len);
        if count > FEW_RENAMES
            && let Ok(stepwise) = before.renamed_in_two_steps(moves, wanted)
            && stepwise.rules.len() - before.rules.len() < count
        {
            *self = stepwise;
            return Ok(());
        }
        self.reach(&goal, &keys, direct.ok_or(Stuck)?)
    }

    /// Where blocks are renumbered and their fields renamed, doing one after the other adds the
    /// two counts of rules rather than multiplying them.
    fn renamed_in_two_steps(
        &self,
        moves: &[Move<'_>],
        wanted: &HashSet<&str>,
    ) -> Result<Self, Stuck> {
        let in_new_block =
            |step: &Move<'_>| match (Key(step.from).block().0, Key(&step.to).block().0) {
                ("", _) | (_, "") => step.from.to_owned(),
                (old, new) => [new, &step.from[old.len()..]].concat(),
            };
        let of_blocks: Vec<_> = moves
            .iter()
            .map(|step| Move {
                from: step.from,
                to: in_new_block(step),
            })
            .collect();
        let of_fields: Vec<_> = of_blocks
            .iter()
            .zip(moves)
            .map(|(halfway, step)| Move {
                from: &halfway.to,
                to: step.to.clone(),
            })
            .collect();
        self.with_every_move(&of_blocks, wanted)?
            .with_every_move(&of_fields, wanted)
    }

    /// After a move that was left out, a second step would take another tensor.
    fn with_every_move(&self, moves: &[Move<'_>], wanted: &HashSet<&str>) -> Result<Self, Stuck> {
        let keys: Vec<_> = self.table.keys().collect();
        let goal = Goal::new(moves, &keys, wanted);
        let renames = goal.renames().filter(|_| goal.move_count() == moves.len());
        let mut after = self.clone();
        after.reach(&goal, &keys, renames.ok_or(Stuck)?)?;
        Ok(after)
    }

    /// Applies the renames, and checks where every one of the old `keys` ends.
    fn reach(&mut self, goal: &Goal<'_>, keys: &[&str], renames: Vec<Rename>) -> Progress {
        self.add(renames.into_iter().map(Rule::from).collect())?;
        let mut ends = keys.iter().zip(self.table.keys());
        if ends.all(|(key, renamed)| goal.accepts(key, renamed)) {
            Ok(())
        } else {
            Err(Stuck)
        }
    }
}
