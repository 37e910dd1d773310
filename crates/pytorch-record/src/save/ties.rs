//! Tensors that the source holds as one weight. They stay so unless training has parted them.

use std::sync::Arc;

use foldhash::HashMap;

use super::have_same_values;
use crate::key::Key;
use crate::plan::Plan;
use crate::plan::unused::Reason;
use crate::read::compare::are_equal;
use crate::rewrite::ties::{self, Ties};
use crate::rewrite::{Entry, Table};
use crate::tensor::Tensor;
use crate::text;
use crate::write::Item;

const MOST_HEADS: usize = 4;

pub fn is_head(key: &str) -> bool {
    Key(key).leaf() == "weight" && ties::is_head(Key(key).parent())
}

/// Adds the names that transformers leaves out of safetensors, and ties again on loading. A strict
/// load needs them, and so does a model whose config no longer ties anything.
pub fn add_implied(items: &mut Vec<Item>, declared: &Ties) {
    let entry =
        |(number, item): (usize, &Item)| Entry::new(item.key.clone(), item.tensor.clone(), number);
    let mut table = Table::new(items.iter().enumerate().map(entry).collect());
    declared.restore(&mut table);
    for implied in table.entries.split_off(items.len()) {
        let Item { key, dtype, .. } = &items[implied.origin()];
        // Keys without the base model's prefix are that model's, and it has no head.
        let is_base_model = Key(key).parent().parent().is_empty() && !key.starts_with("shared.");
        if is_base_model && is_head(&implied.key) {
            continue;
        }
        let dtype = *dtype;
        items.push(Item {
            key: implied.key,
            tensor: implied.tensor,
            dtype,
        });
    }
}

/// Gives a tied tensor that the model did not use its twin's new values, and makes equal ones one
/// tensor. Returns the keys of those that have come to differ.
pub fn settle(
    roots: &[&Entry],
    plan: &Plan,
    declared: &Ties,
    values: &mut HashMap<Arc<str>, Tensor>,
) -> Vec<Arc<str>> {
    let mut parted = Vec::new();
    for keys in tied_keys(roots, plan, declared) {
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
fn tied_keys<'a>(roots: &[&'a Entry], plan: &'a Plan, declared: &Ties) -> Vec<Vec<&'a Arc<str>>> {
    let originals = if declared.is_declared_untied() {
        HashMap::default()
    } else {
        originals_of_copies(roots, plan)
    };
    let groups = text::group_by(with_keys(roots), |&(key, root)| {
        originals.get(key).unwrap_or(&root).tensor.identity()
    });
    let ties = groups.into_iter().filter(|group| group.len() > 1);
    ties.map(|group| group.into_iter().map(|(key, _)| key).collect())
        .collect()
}

/// By the copies' keys.
fn originals_of_copies<'a>(
    roots: &[&'a Entry],
    plan: &'a Plan,
) -> HashMap<&'a Arc<str>, &'a Entry> {
    let entries = &plan.reading.table.entries;
    let mut originals = HashMap::default();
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
    for (key, head) in with_keys(roots)
        .filter(|(key, _)| is_head(key))
        .take(MOST_HEADS)
    {
        let is_original = |(other, root): &(&Arc<str>, &Entry)| {
            !is_head(other) && are_equal(&head.tensor, &root.tensor)
        };
        originals.extend(
            with_keys(roots)
                .find(is_original)
                .map(|(_, original)| (key, original)),
        );
    }
    originals
}

fn with_keys<'a>(roots: &[&'a Entry]) -> impl Iterator<Item = (&'a Arc<str>, &'a Entry)> {
    roots
        .iter()
        .filter_map(|&root| Some((root.first_key()?, root)))
}
