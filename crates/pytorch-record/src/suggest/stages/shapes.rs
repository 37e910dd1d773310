//! Transposes and reshapes for tensors that have their final keys.

use foldhash::{HashMap, HashSet};

use super::values::Proof;
use crate::key::is_index;
use crate::rewrite::Transform;
use crate::suggest::draft::{Draft, Progress};
use crate::suggest::modules::{Module, Named, without_unit_axes};
use crate::suggest::sides::{Both, Pair};
use crate::tensor::layout::{is_square, reversed};
use crate::text;

pub fn transpose(
    draft: &mut Draft<'_>,
    modules: Both<&[Module]>,
    pairs: &[Pair],
    proofs: &[Proof],
) -> Progress {
    let source = |pair: &Pair| &modules.source[pair.source];
    let target = |pair: &Pair| &modules.target[pair.target];
    let shapes_show_it = |pair: &&Pair| {
        let (from, to) = (&source(pair).shape, &target(pair).shape);
        from.len() == 2 && from != to && reversed(from) == *to
    };
    let transposed_names: HashSet<_> = pairs
        .iter()
        .filter(shapes_show_it)
        .map(|pair| source(pair).last_name())
        .collect();
    let proven: HashMap<_, _> = proofs
        .iter()
        .map(|proof| (proof.pair, proof.is_transposed))
        .collect();
    // A square weight shows nothing, unless layers of its own name elsewhere are transposed.
    let namesakes_show_it = |pair: &Pair| {
        let name = source(pair).last_name();
        let is_open = draft
            .table
            .get(target(pair).weight_key())
            .is_some_and(|entry| !entry.marks.has_stated_layout);
        is_open
            && target(pair).may_be_transposed
            && !is_index(name)
            && transposed_names.contains(name)
    };
    let is_transposed_square = |pair: &&Pair| {
        is_square(&source(pair).shape)
            && proven
                .get(*pair)
                .copied()
                .unwrap_or_else(|| namesakes_show_it(pair))
    };
    let transposed = pairs
        .iter()
        .filter(shapes_show_it)
        .chain(pairs.iter().filter(is_transposed_square));
    let keys: Vec<_> = transposed.map(|pair| target(pair).weight_key()).collect();
    draft.add_for_keys(&keys, Transform::Transpose)
}

/// Adds or removes axes of size 1, which also makes a Linear of a 1×1 convolution.
pub fn reshape(draft: &mut Draft<'_>, wanted: &[Named]) -> Progress {
    let differs_in_unit_axes = |named: &&Named| {
        let found = draft
            .table
            .get(&named.key)
            .map(|entry| entry.tensor.shape());
        found.is_some_and(|found| {
            *found != *named.shape && without_unit_axes(found) == without_unit_axes(&named.shape)
        })
    };
    for group in text::group_by(wanted.iter().filter(differs_in_unit_axes), |named| {
        &named.shape
    }) {
        let keys: Vec<_> = group.iter().map(|named| &*named.key).collect();
        let shape = group[0].shape.iter().map(|&dim| dim as isize).collect();
        draft.add_for_keys(&keys, Transform::Reshape(shape))?;
    }
    Ok(())
}
