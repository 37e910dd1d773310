//! Tensors that the source holds as one weight. They stay so unless training has parted them.

use std::sync::Arc;

use foldhash::HashMap;

use super::have_same_values;
use crate::key::Key;
use crate::plan::Plan;
use crate::plan::unused::Reason;
use crate::read::compare::are_equal;
use crate::rewrite::Entry;
use crate::tensor::Tensor;
use crate::text;

/// What transformers calls the heads that it ties to an embedding.
const HEADS: [&str; 6] = [
    "lm_head",
    "decoder",
    "proj_out",
    "embed_out",
    "vocab_projector",
    "output_projection",
];

pub fn is_head(key: &str) -> bool {
    Key(key).leaf() == "weight" && HEADS.contains(&Key(key).parent().leaf())
}

/// Gives a tied tensor that the model did not use its twin's new values, and makes equal ones one
/// tensor. Returns the keys of those that have come to differ.
pub fn settle(
    roots: &[&Entry],
    plan: &Plan,
    values: &mut HashMap<Arc<str>, Tensor>,
) -> Vec<Arc<str>> {
    let mut parted = Vec::new();
    for keys in tied_keys(roots, plan) {
        let Some(leader) = keys.iter().find_map(|&key| values.get(key)).cloned() else {
            continue;
        };
        for key in keys {
            match values.get(key) {
                Some(own) if !have_same_values(own, &leader) => parted.push(key.clone()),
                _ => _ = values.insert(key.clone(), leader.clone()),
            }
        }
    }
    parted
}

/// Aliases, and the equal copies that a format without aliases makes of them.
fn tied_keys<'a>(roots: &[&'a Entry], plan: &'a Plan) -> Vec<Vec<&'a Arc<str>>> {
    let entries = &plan.reading.table.entries;
    let mut originals = HashMap::<&Arc<str>, &Entry>::default();
    for ignored in &plan.ignored {
        if let Reason::CopyOf(original) = ignored.reason
            && let (Some(copy), Some(_)) = (
                entries[ignored.entry].first_key(),
                entries[original].first_key(),
            )
        {
            originals.insert(copy, &entries[original]);
        }
    }
    let with_keys = || {
        roots
            .iter()
            .filter_map(|&root| Some((root.first_key()?, root)))
    };
    for (key, head) in with_keys()
        .filter(|(key, _)| is_head(key))
        .take(HEADS.len())
    {
        let is_original = |(other, root): &(&Arc<str>, &Entry)| {
            !is_head(other) && are_equal(&head.tensor, &root.tensor)
        };
        originals.extend(
            with_keys()
                .find(is_original)
                .map(|(_, original)| (key, original)),
        );
    }
    let groups = text::group_by(with_keys(), |&(key, root)| {
        originals.get(key).unwrap_or(&root).tensor.identity()
    });
    let ties = groups.into_iter().filter(|group| group.len() > 1);
    ties.map(|group| group.into_iter().map(|(key, _)| key).collect())
        .collect()
}
