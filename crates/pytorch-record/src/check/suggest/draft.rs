//! Builds up a suggestion step by step, applying each rule before the next is worked out.

use foldhash::{HashMap, HashSet};

use super::modules::{self, Module, Named};
use super::rewrite::{self, Move, key_patterns};
use super::{MOST_CHOICES, fused, pairing, words};
use crate::check::Choice;
use crate::check::hazards::block_of;
use crate::record::Record;
use crate::remap::{Action, Compiled, Rule, Table, escape_pattern, escape_replacement};
use crate::text;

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
            self.table.apply(&Compiled::all(rules.clone()).ok()?, &self.record.remapper.stored).ok()?;
            self.rules.extend(rules);
        }
        Some(())
    }

    fn add_for_keys(&mut self, keys: &[&str], action: Action) -> Option<()> {
        self.add(
            key_patterns(keys, &self.table).into_iter().map(|pattern| Rule::new(pattern, action.clone())).collect(),
        )
    }

    fn modules(&self) -> Vec<Module> {
        let named = |entry: &crate::remap::Entry| Named {
            key: entry.key.to_string(),
            shape: entry.tensor.shape().into(),
            meaning: None,
            is_linear: true,
        };
        let is_allowed = |entry: &&crate::remap::Entry| {
            self.record.rules_that(|action| *action == Action::AllowUnused).any(|rule| rule.is_match(&entry.key))
        };
        modules::gather(self.table.entries.iter().filter(|entry| !is_allowed(entry)).map(named))
    }

    /// Splits, renames, transposes and ties, in that order. `None` if the rules cannot be written.
    pub fn work_out(&mut self, wanted: &[Named]) -> Option<Vec<Choice>> {
        let mut sources = self.modules();
        let mut targets = modules::gather(wanted.iter().cloned());
        modules::read_burn_norms(&sources, &mut targets);
        let (splits, mut choices) = fused::splits(&sources, &targets, &self.table);
        if !splits.is_empty() {
            self.add(splits)?;
            sources = self.modules();
        }
        let pairing = pairing::pair(&sources, &targets);
        let pairs: Vec<_> =
            pairing.pairs.iter().map(|&(source, target)| (&sources[source], &targets[target])).collect();
        let moves: Vec<_> = pairs.iter().flat_map(|(source, target)| source.moves_to(target)).collect();
        let wanted_keys: HashSet<&str> = wanted.iter().map(|named| &*named.key).collect();
        let before: Vec<_> = self.table.entries.iter().map(|entry| entry.key.clone()).collect();
        self.rename_in_fewest_rules(&moves, &wanted_keys)?;
        let renamed: HashMap<&str, &str> = before.iter().map(|key| &**key).zip(self.table.keys()).collect();
        for doubt in pairing.doubts.iter().take(MOST_CHOICES) {
            let answer = |candidate: &Vec<usize>| {
                let moves = candidate
                    .iter()
                    .zip(&doubt.targets)
                    .flat_map(|(&source, &target)| sources[source].moves_to(&targets[target]));
                rewrite::exact_renames(&moves.map(|(from, to)| (renamed[from], to)).collect::<Vec<_>>())
            };
            let question =
                format!("which of these fills {}?", targets[doubt.targets[0]].family_name(doubt.targets.len()));
            choices.push(Choice {
                question,
                answers: doubt.candidates.iter().map(answer).filter(|rules| rules.len() <= 8).collect(),
            });
        }
        choices.retain(|choice| !choice.answers.is_empty());
        self.transpose(&pairs)?;
        self.tie(&sources, &targets, &pairing.pairs)?;
        Some(choices)
    }

    /// Where blocks are renumbered and their fields renamed, doing one after the other adds the two counts of rules rather
    /// than multiplying them.
    fn rename_in_fewest_rules(&mut self, moves: &[Move<'_>], wanted: &HashSet<&str>) -> Option<()> {
        let in_two_steps = |mut draft: Self| {
            let halfway = |(from, to): &Move<'_>| match [from, to.as_str()].map(block_of) {
                ["", _] | [_, ""] => (*from).to_owned(),
                [old, new] => [new, &from[old.len()..]].concat(),
            };
            let first: Vec<_> = moves.iter().map(|step| (step.0, halfway(step))).collect();
            let destinations: HashMap<&str, &str> = first.iter().map(|(from, to)| (*from, to.as_str())).collect();
            let before = draft.table.clone();
            draft.rename(&first, wanted)?;
            before
                .keys()
                .zip(draft.table.keys())
                .all(|(key, now)| destinations.get(key).is_none_or(|to| *to == now))
                .then_some(())?;
            draft.rename(
                &first
                    .iter()
                    .zip(moves)
                    .map(|((_, halfway), (_, to))| (halfway.as_str(), to.clone()))
                    .collect::<Vec<_>>(),
                wanted,
            )?;
            Some(draft)
        };
        let start = self.clone();
        let is_direct = self.rename(moves, wanted).is_some();
        if !is_direct || self.rules.len() - start.rules.len() > FEW_RULES {
            match in_two_steps(start).filter(|draft| !is_direct || draft.rules.len() < self.rules.len()) {
                Some(shorter) => *self = shorter,
                None => is_direct.then_some(())?,
            }
        }
        Some(())
    }

    fn rename(&mut self, moves: &[Move<'_>], wanted: &HashSet<&str>) -> Option<()> {
        let before: Vec<_> = self.table.entries.iter().map(|entry| entry.key.clone()).collect();
        let before: Vec<&str> = before.iter().map(|key| &**key).collect();
        let renames = rewrite::renames(moves, &before, wanted)?;
        self.add(renames.rules.clone())?;
        before.iter().zip(self.table.keys()).all(|(key, renamed)| renames.accepts(key, renamed)).then_some(())
    }

    fn transpose(&mut self, pairs: &[(&Module, &Module)]) -> Option<()> {
        let is_transposed = |(source, target): &(&Module, &Module)| source.shape != target.shape;
        let classes: HashSet<_> =
            pairs.iter().filter(|pair| is_transposed(pair)).map(|(source, _)| source.last_name()).collect();
        // A square weight shows nothing, unless layers of its own name elsewhere are transposed.
        let follows = |(source, target): &(&Module, &Module)| {
            target.is_linear
                && source.is_square()
                && !text::is_index(source.last_name())
                && classes.contains(source.last_name())
        };
        let is_open = |key: &&str| self.table.get(key).is_some_and(|entry| !entry.marks.has_stated_layout);
        let certain = pairs.iter().filter(|pair| is_transposed(pair)).map(|(_, target)| target.weight_key());
        let keys: Vec<_> = certain
            .chain(pairs.iter().filter(|pair| follows(pair)).map(|(_, target)| target.weight_key()).filter(is_open))
            .collect();
        self.add_for_keys(&keys, Action::Transpose)
    }

    /// An output head that the file lacks shares the token embedding.
    fn tie(&mut self, sources: &[Module], targets: &[Module], pairs: &[(usize, usize)]) -> Option<()> {
        let (paired_sources, paired_targets): (HashSet<usize>, HashSet<usize>) = pairs.iter().copied().unzip();
        let unpaired = |modules: &'_ [Module], paired: &HashSet<usize>| {
            (0..modules.len()).filter(|number| !paired.contains(number)).collect::<Vec<_>>()
        };
        let spare: HashSet<_> =
            unpaired(sources, &paired_sources).into_iter().map(|source| sources[source].signature).collect();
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
                    && [&sources[source], &targets[target]].iter().any(|module| words::is_token_embedding(&module.path))
            };
            if let [(_, embedding)] = pairs.iter().filter(is_embedding).collect::<Vec<_>>()[..] {
                let pattern = format!("^{}$", escape_pattern(targets[*embedding].weight_key()));
                self.add(vec![Rule::new(pattern, Action::Tie { to: escape_replacement(head.weight_key()) })])?;
            }
        }
        Some(())
    }
}
