//! Builds up a suggestion step by step, applying each rule before the next is worked out.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use rayon::prelude::*;

use super::modules::{self, Module, Named};
use super::rewrite::{self, Move, Renames, key_patterns};
use super::{MOST_CHOICES, fused, pairing, words};
use crate::key::is_index;
use crate::plan::Choice;
use crate::plan::hazards::{block_of, stored_in_parts};
use crate::record::Record;
use crate::rewrite::{Action, Compiled, Rule, Step, Table, escape_pattern, escape_replacement};

const FEW_RULES: usize = 14;

/// A table with the rules that have been applied to it so far.
#[derive(Clone)]
pub struct Draft<'a> {
    pub record: &'a Record,
    pub table: Table,
    pub rules: Vec<Rule>,
}

impl Draft<'_> {
    fn add(&mut self, rules: Vec<Rule>) -> Option<()> {
        if !rules.is_empty() {
            self.table
                .apply(
                    &Compiled::all(rules.clone()).ok()?,
                    &self.record.remapper.stored,
                )
                .ok()?;
            self.rules.extend(rules);
        }
        Some(())
    }

    fn add_for_keys(&mut self, keys: &[&str], action: Action) -> Option<()> {
        self.add(
            key_patterns(keys, &self.table)
                .into_iter()
                .map(|pattern| Rule::new(pattern, action.clone()))
                .collect(),
        )
    }

    fn modules(&self) -> Vec<Module> {
        let named = |entry: &crate::rewrite::Entry| Named {
            key: entry.key.to_string(),
            shape: entry.tensor.shape().into(),
            meaning: None,
            is_linear: true,
        };
        let is_allowed = |entry: &&crate::rewrite::Entry| {
            self.record
                .rules_that(|action| *action == Action::AllowUnused)
                .any(|rule| rule.is_match(&entry.key))
        };
        let in_parts: HashSet<_> = self
            .table
            .keys()
            .filter_map(stored_in_parts)
            .filter(|part| !part.is_weight_norm)
            .map(|part| part.module)
            .collect();
        let is_in_parts = |entry: &&crate::rewrite::Entry| {
            !in_parts.is_empty()
                && entry
                    .key
                    .match_indices('.')
                    .any(|(dot, _)| in_parts.contains(&entry.key[..dot]))
        };
        modules::gather(
            &self
                .table
                .entries
                .iter()
                .filter(|entry| !is_allowed(entry) && !is_in_parts(entry))
                .map(named)
                .collect::<Vec<_>>(),
        )
    }

    /// Splits, renames, transposes and ties, in that order. `None` if the rules cannot be written.
    pub fn work_out(&mut self, wanted: &[Named]) -> Option<Vec<Choice>> {
        let (mut sources, mut targets) = rayon::join(|| self.modules(), || modules::gather(wanted));
        modules::read_burn_norms(&sources, &mut targets);
        let (splits, mut choices) = fused::splits(&sources, &targets, &self.table);
        if !splits.is_empty() {
            self.add(splits)?;
            sources = self.modules();
        }
        let pairing = pairing::pair(&sources, &targets);
        let pairs: Vec<_> = pairing
            .pairs
            .iter()
            .map(|&(source, target)| (&sources[source], &targets[target]))
            .collect();
        let moves: Vec<_> = pairs
            .iter()
            .flat_map(|(source, target)| source.moves_to(target))
            .collect();
        let wanted_keys: HashSet<&str> = wanted.iter().map(|named| &*named.key).collect();
        let before = self.keys();
        self.rename_in_fewest_rules(&moves, &wanted_keys)?;
        let renamed: HashMap<&str, &str> = before
            .iter()
            .map(|key| &**key)
            .zip(self.table.keys())
            .filter(|_| !pairing.doubts.is_empty())
            .collect();
        for doubt in pairing.doubts.iter().take(MOST_CHOICES) {
            let answer = |candidate: &Vec<usize>| {
                let moves = candidate
                    .iter()
                    .zip(&doubt.targets)
                    .flat_map(|(&source, &target)| sources[source].moves_to(&targets[target]));
                rewrite::exact_renames(
                    &moves
                        .map(|(from, to)| (renamed[from], to))
                        .collect::<Vec<_>>(),
                )
            };
            let question = format!(
                "which of these fills {}?",
                targets[doubt.targets[0]].family_name(doubt.targets.len())
            );
            choices.push(Choice {
                question,
                answers: doubt
                    .candidates
                    .iter()
                    .map(answer)
                    .filter(|rules| rules.len() <= 8)
                    .collect(),
            });
        }
        choices.retain(|choice| !choice.answers.is_empty());
        self.transpose(&pairs)?;
        choices.extend(self.tie(&sources, &targets, &pairing.pairs)?);
        Some(choices)
    }

    /// Where blocks are renumbered and their fields renamed, doing one after the other adds the two counts of rules rather
    /// than multiplying them.
    fn rename_in_fewest_rules(&mut self, moves: &[Move<'_>], wanted: &HashSet<&str>) -> Option<()> {
        let keys = self.keys();
        let direct = rewrite::renames(moves, &keys, wanted);
        let count = direct
            .as_ref()
            .map_or(usize::MAX, |direct| direct.rules.len());
        let stepwise = (count > FEW_RULES)
            .then(|| self.clone().rename_in_two_steps(moves, wanted))
            .flatten();
        match stepwise.filter(|stepwise| stepwise.rules.len() - self.rules.len() < count) {
            Some(shorter) => *self = shorter,
            None => self.rename(&direct?, &keys)?,
        }
        Some(())
    }

    fn rename_in_two_steps(mut self, moves: &[Move<'_>], wanted: &HashSet<&str>) -> Option<Self> {
        let halfway = |(from, to): &Move<'_>| match [from, to.as_str()].map(block_of) {
            ["", _] | [_, ""] => (*from).to_owned(),
            [old, new] => [new, &from[old.len()..]].concat(),
        };
        let first: Vec<_> = moves.iter().map(|step| (step.0, halfway(step))).collect();
        let second: Vec<_> = first
            .iter()
            .zip(moves)
            .map(|((_, halfway), (_, to))| (halfway.as_str(), to.clone()))
            .collect();
        for moves in [&first, &second] {
            let keys = self.keys();
            // After a move that was left out, the second step would take another tensor.
            let renames = rewrite::renames(moves, &keys, wanted)
                .filter(|renames| renames.count() == moves.len())?;
            self.rename(&renames, &keys)?;
        }
        Some(self)
    }

    fn keys(&self) -> Vec<Arc<str>> {
        self.table
            .entries
            .iter()
            .map(|entry| entry.key.clone())
            .collect()
    }

    /// Applies the rules to the table, whose keys are `keys`, and checks where every one ends.
    fn rename(&mut self, renames: &Renames<'_>, keys: &[Arc<str>]) -> Option<()> {
        self.add(renames.rules.clone())?;
        keys.par_iter()
            .zip(&self.table.entries)
            .all(|(key, entry)| renames.accepts(key, &entry.key))
            .then_some(())
    }

    fn transpose(&mut self, pairs: &[(&Module, &Module)]) -> Option<()> {
        let is_transposed = |(source, target): &(&Module, &Module)| source.shape != target.shape;
        let classes: HashSet<_> = pairs
            .iter()
            .filter(|pair| is_transposed(pair))
            .map(|(source, _)| source.last_name())
            .collect();
        // A square weight shows nothing, unless layers of its own name elsewhere are transposed.
        let follows = |(source, target): &(&Module, &Module)| {
            target.is_linear
                && source.is_square()
                && !is_index(source.last_name())
                && classes.contains(source.last_name())
        };
        let is_open = |key: &&str| {
            self.table
                .get(key)
                .is_some_and(|entry| !entry.marks.has_stated_layout)
        };
        let certain = pairs
            .iter()
            .filter(|pair| is_transposed(pair))
            .map(|(_, target)| target.weight_key());
        let keys: Vec<_> = certain
            .chain(
                pairs
                    .iter()
                    .filter(|pair| follows(pair))
                    .map(|(_, target)| target.weight_key())
                    .filter(is_open),
            )
            .collect();
        self.add_for_keys(&keys, Action::Transpose)
    }

    /// An output head that the file lacks shares the token embedding.
    fn tie(
        &mut self,
        sources: &[Module],
        targets: &[Module],
        pairs: &[(usize, usize)],
    ) -> Option<Vec<Choice>> {
        let mut choices = Vec::new();
        let (paired_sources, paired_targets): (HashSet<usize>, HashSet<usize>) =
            pairs.iter().copied().unzip();
        let unpaired = |modules: &'_ [Module], paired: &HashSet<usize>| {
            (0..modules.len())
                .filter(|number| !paired.contains(number))
                .collect::<Vec<_>>()
        };
        let spare: HashSet<_> = unpaired(sources, &paired_sources)
            .into_iter()
            .map(|source| sources[source].signature)
            .collect();
        let is_head = |head: &&Module| {
            head.shape.len() == 2
                && !head.is_square()
                && !spare.contains(&head.signature)
                && head.name.numbers.is_empty()
                && words::is_head(&head.path)
        };
        for head in unpaired(targets, &paired_targets)
            .into_iter()
            .map(|target| &targets[target])
            .filter(is_head)
            .take(MOST_CHOICES)
        {
            let is_embedding = |&&(source, target): &&(usize, usize)| {
                targets[target].shape == head.shape
                    && [&sources[source], &targets[target]]
                        .iter()
                        .any(|module| words::is_token_embedding(&module.path))
            };
            let embeddings: Vec<_> = pairs
                .iter()
                .filter(is_embedding)
                .map(|&(_, target)| targets[target].weight_key())
                .take(MOST_CHOICES)
                .collect();
            let tie = |key: &&str| {
                vec![Rule::new(
                    format!("^{}$", escape_pattern(key)),
                    Action::Tie {
                        to: escape_replacement(head.weight_key()),
                    },
                )]
            };
            // An adapter may have trained the embedding apart from the head.
            let is_adapted = |key: &str| {
                self.table
                    .get(key)
                    .is_some_and(|entry| entry.steps.contains(&Step::Lora))
            };
            match &embeddings[..] {
                [] => {}
                [only] if !is_adapted(only) => self.add(tie(only))?,
                _ => choices.push(Choice {
                    question: format!("does {} share one of these embeddings?", head.path),
                    answers: embeddings.iter().map(tie).collect(),
                }),
            }
        }
        Some(choices)
    }
}
