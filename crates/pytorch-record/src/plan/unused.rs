//! The tensors that no slot took: harmless, or a fault.

use foldhash::{HashMap, HashSet};

use super::{Plan, Target};
use crate::key::Key;
use crate::record::Record;
use crate::report::{Fault, FaultKind};
use crate::rewrite::{Action, Entry, Table};

/// Buffers that a model works out for itself.
const INERT: [&str; 4] = [
    "num_batches_tracked",
    "position_ids",
    "inv_freq",
    "masked_bias",
];

pub fn is_inert(key: &str, shape: &[usize]) -> bool {
    let (module, leaf) = (Key(key).parent().0, Key(key).leaf());
    let is_square = matches!(shape, [ones @ .., rows, columns] if rows == columns && ones.iter().all(|&dim| dim == 1));
    let in_attention = || {
        ["attn", "attention"]
            .iter()
            .any(|word| Key(module).leaf().contains(word))
    };
    match leaf {
        "causal_mask" | "tril" => is_square,
        "bias" => is_square && shape.len() == 4 && in_attention(),
        "mask" | "attn_mask" => is_square && in_attention(),
        _ => INERT.contains(&leaf),
    }
}

/// Why an entry may go unused whatever else is used.
pub fn is_exempt(record: &Record, entry: &Entry) -> Option<&'static str> {
    let stored = &record.origin(entry).key;
    let mut allowances = record.rules_that(|action| *action == Action::AllowUnused);
    if allowances.any(|rule| rule.is_match(&entry.key) || rule.is_match(stored)) {
        return Some("allowed to go unused");
    }
    is_inert(&entry.key, entry.tensor.shape()).then_some("an inert buffer")
}

pub fn account_for_entries(record: &Record, table: &Table, target: &Target, plan: &mut Plan) {
    let mut is_used = vec![false; table.entries.len()];
    // For each fused tensor, a bit for each part that no slot has taken.
    let mut parts_left = HashMap::<usize, u32>::default();
    for (slot, found) in target
        .slots
        .iter()
        .zip(&plan.matches)
        .filter_map(|(slot, found)| Some((slot, (*found)?)))
    {
        found
            .gain
            .into_iter()
            .chain([found.entry])
            .for_each(|entry| is_used[entry] = true);
        if let Some((index, parts)) = slot.spellings[found.spelling].part {
            *parts_left.entry(found.entry).or_insert((1 << parts) - 1) &= !(1 << index);
        }
    }
    let is_leftover = |position: &usize| {
        !is_used[*position] || parts_left.get(position).is_some_and(|&left| left != 0)
    };
    let leftovers: Vec<_> = (0..table.entries.len()).filter(is_leftover).collect();
    if leftovers.is_empty() {
        return;
    }
    let used = table
        .entries
        .iter()
        .enumerate()
        .filter(|(position, _)| !is_leftover(position))
        .map(|(_, entry)| entry);
    let mut aliases = HashSet::default();
    for entry in used {
        let stored = &record.origin(entry).tensor;
        aliases.insert(entry.tensor.identity());
        // A transposed or cast tensor was still used whole, and a rank's share stands for the whole.
        aliases.extend(
            (stored.count() == entry.tensor.count() || entry.tensor.is_share)
                .then(|| stored.identity()),
        );
    }
    let absent: HashSet<&str> = target.absent.iter().map(String::as_str).collect();
    for position in leftovers {
        let entry = &table.entries[position];
        let alias = aliases
            .contains(&entry.tensor.identity())
            .then_some("an alias of a tensor that was used");
        let note = match is_exempt(record, entry).or(alias) {
            Some(reason) => {
                plan.ignored.push((position, reason));
                continue;
            }
            None if is_used[position] => Some("the model takes only some of its parts"),
            None => absent
                .contains(&*entry.key)
                .then_some("the model's is None; enable it in the layer's config"),
        };
        plan.faults
            .push(Fault::about(record, entry, FaultKind::Unused).noting(note.map(String::from)));
    }
}
