//! Folds for weights that the source holds in parts and the target takes whole.

use foldhash::HashSet;

use crate::plan::{Choice, TargetKind};
use crate::rewrite::cover::rules_for;
use crate::rewrite::parametrization::{Parametrization, Parts};
use crate::rewrite::{Edit, Entry, Rule, Table};
use crate::suggest::draft::{Draft, Progress};
use crate::tensor::Tensor;
use crate::text;

/// The ways in which one weight's parts can be put together.
struct Fold {
    weight_key: String,
    ways: Vec<Parametrization>,
}

/// Before the renames, so that those can pair whole weights.
pub fn of_kinds_that_the_target_lacks(
    draft: &mut Draft<'_>,
    wanted: &HashSet<&str>,
    kind: TargetKind,
) -> Progress {
    let in_target = wanted
        .iter()
        .filter_map(|key| Parts::around(key, &|key| wanted.contains(key).then_some(0)));
    let kept = text::distinct(in_target.map(|parts| parts.naming.parametrization));
    let mut folds = find(&draft.table, kind, |parts| {
        !kept.contains(&parts.naming.parametrization)
    });
    // A question's answers go after the renames, so it is asked then.
    folds.retain(|fold| fold.ways.len() == 1);
    add(draft, folds)
}

pub fn of_wanted_weights(
    draft: &mut Draft<'_>,
    wanted: &HashSet<&str>,
    kind: TargetKind,
) -> Progress {
    let folds = find(&draft.table, kind, |parts| {
        wanted.contains(&*parts.weight_key)
    });
    add(draft, folds)
}

fn find(table: &Table, kind: TargetKind, is_wanted_whole: impl Fn(&Parts) -> bool) -> Vec<Fold> {
    let is_folded_by_the_load =
        |parts: &Parts| kind == TargetKind::Model && parts.is_of(Parametrization::WeightNorm);

    let fold = |parts: Parts| {
        let entries: Vec<_> = parts
            .positions
            .iter()
            .map(|&position| &table.entries[position])
            .collect();
        let mut ways = vec![parts.naming.parametrization];
        // A transposed convolution counts its outputs along dimension 1.
        if matches!(ways[0], Parametrization::SpectralNorm { .. })
            && entries[0].tensor.shape().len() > 2
        {
            ways.push(Parametrization::SpectralNorm { dim: 1 });
        }
        ways.retain(|way| way.fold(&entries).is_ok());
        Fold {
            weight_key: parts.weight_key,
            ways,
        }
    };
    Parts::all_in(table)
        .filter(|parts| is_wanted_whole(parts) && !is_folded_by_the_load(parts))
        .map(fold)
        .collect()
}

fn add(draft: &mut Draft<'_>, folds: Vec<Fold>) -> Progress {
    if folds.is_empty() {
        return Ok(());
    }
    // A fold's pattern matches the keys of weights, which the table does not have yet.
    let weights = Parts::all_in(&draft.table);
    let weights = Table::new(
        weights
            .map(|parts| Entry::new(parts.weight_key.into(), Tensor::constant(0.0, &[]), 0))
            .collect(),
    );
    let is_all_of_them = |group: &[Fold]| group.len() == weights.entries.len();
    for group in text::group_by(folds, |fold| fold.ways.clone()) {
        let keys: Vec<_> = group.iter().map(|fold| &*fold.weight_key).collect();
        let rules = |&way: &Parametrization| match is_all_of_them(&group) {
            true => vec![Rule::new(".*", Edit::Fold(way))],
            false => rules_for(&keys, &weights, Edit::Fold(way)),
        };
        match &group[0].ways[..] {
            [] => {}
            [only] => draft.add(rules(only))?,
            ways => draft.choices.push(Choice {
                question: format!(
                    "is {} a convolution's (dimension 0) or a transposed one's (1)?",
                    keys[0]
                ),
                answers: ways.iter().map(rules).collect(),
            }),
        }
    }
    Ok(())
}
