//! The stages of a suggestion, in the order that their rules must run.

mod experts;
mod folds;
mod fused;
mod prefix;
mod shapes;
mod ties;
mod values;

use foldhash::{HashMap, HashSet};

use super::draft::{Draft, Progress};
use super::modules::{self, Module, Named};
use super::pairing::{self, Doubt};
use super::renames::{self, Move};
use super::sides::Both;
use super::{MOST_CHOICES, burn_norms};
use crate::plan::{Choice, TargetKind};
use crate::rewrite::{Rule, Table};

/// An answer of more rules than this is no help.
const MOST_RULES_IN_AN_ANSWER: usize = 8;

/// What a draft is to arrive at.
pub struct Aim<'a> {
    pub tensors: &'a [Named],
    pub kind: TargetKind,
    /// The target's own tensors, if it is a file.
    pub twin: Option<&'a Table>,
}

pub fn run(draft: &mut Draft<'_>, aim: &Aim<'_>) -> Progress {
    if aim.twin.is_none() && prefix::unwrap(draft, aim.tensors)? {
        return Ok(());
    }
    let wanted: HashSet<&str> = aim.tensors.iter().map(|named| &*named.key).collect();
    let first_rule = draft.table.counts.len();
    let mut targets = modules::gather(aim.tensors);

    folds::of_kinds_that_the_target_lacks(draft, &wanted, aim.kind)?;
    experts::unstack(draft, aim.tensors)?;
    fused::split_or_join(draft, &targets)?;
    experts::stack(draft, aim.tensors)?;

    let sources = draft.modules();
    burn_norms::reinterpret(&sources, &mut targets);
    let modules = Both {
        source: &sources[..],
        target: &targets[..],
    };
    let proofs = aim
        .twin
        .map(|twin| {
            values::pair(
                modules,
                Both {
                    source: &draft.table,
                    target: twin,
                },
            )
        })
        .unwrap_or_default();
    let proven: Vec<_> = proofs.iter().map(|proof| proof.pair).collect();
    let pairing = pairing::pair(modules, &proven);

    let moves = pairing
        .pairs
        .iter()
        .flat_map(|pair| sources[pair.source].moves_to(&targets[pair.target]));
    let old_keys: Vec<_> = draft
        .table
        .entries
        .iter()
        .map(|entry| entry.key.clone())
        .collect();
    draft.rename(&moves.collect::<Vec<_>>(), &wanted)?;
    if !pairing.doubts.is_empty() {
        let renamed = old_keys
            .iter()
            .map(|key| &**key)
            .zip(draft.table.keys())
            .collect();
        let choices = pairing
            .doubts
            .iter()
            .take(MOST_CHOICES)
            .filter_map(|doubt| ask(doubt, modules, &renamed));
        draft.choices.extend(choices);
    }

    folds::of_wanted_weights(draft, &wanted, aim.kind)?;
    shapes::transpose(draft, modules, &pairing.pairs, &proofs)?;
    shapes::reshape(draft, aim.tensors)?;
    ties::tie_heads(draft, modules, &pairing)?;
    if let Some(twin) = aim.twin {
        values::confirm_presumptions(draft, first_rule, twin);
        if !proofs.is_empty() {
            let proven_keys = proofs
                .iter()
                .map(|proof| targets[proof.pair.target].weight_key())
                .collect();
            draft.unequal = Some(values::unequal(&draft.table, twin, &proven_keys));
        }
    }
    Ok(())
}

/// `renamed` says what each source key has become.
fn ask(doubt: &Doubt, modules: Both<&[Module]>, renamed: &HashMap<&str, &str>) -> Option<Choice> {
    let answer = |sources: &Vec<usize>| {
        let pairs = Both {
            source: &sources[..],
            target: &doubt.targets[..],
        }
        .pairs();
        let moves = pairs
            .flat_map(|pair| modules.source[pair.source].moves_to(&modules.target[pair.target]));
        let moves: Vec<_> = moves
            .map(|step| Move {
                from: renamed[step.from],
                ..step
            })
            .collect();
        renames::exact(&moves)
            .into_iter()
            .map(Rule::from)
            .collect::<Vec<_>>()
    };
    let answers: Vec<_> = doubt
        .candidates
        .iter()
        .map(answer)
        .filter(|rules| rules.len() <= MOST_RULES_IN_AN_ANSWER)
        .collect();
    let targets = modules.target[doubt.targets[0]].family_name(doubt.targets.len());
    (!answers.is_empty()).then(|| Choice {
        question: format!("which of these fills {targets}?"),
        answers,
    })
}
