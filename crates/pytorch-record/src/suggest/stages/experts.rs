//! Experts that one side holds in one tensor, and the other in one tensor each.

use foldhash::HashSet;

use crate::key::{Key, is_index};
use crate::rewrite::cover::{ANY_NUMBER, cover};
use crate::rewrite::{Edit, INDEX, Rule};
use crate::suggest::draft::{Draft, Progress};
use crate::suggest::modules::Named;
use crate::text;

/// A key around its `experts.`, and around the index after that if there is one.
struct ExpertKey<'a> {
    /// Up to and with `experts.`.
    start: &'a str,
    index: Option<usize>,
    rest: &'a str,
}

impl<'a> ExpertKey<'a> {
    fn new(key: &'a str) -> Option<Self> {
        let list = Key(key)
            .ancestors()
            .rev()
            .find(|ancestor| ancestor.leaf() == "experts")?;
        let (start, after) = key.split_at(list.len() + 1);
        Some(match after.split_once('.') {
            Some((index, rest)) if is_index(index) => Self {
                start,
                index: index.parse().ok(),
                rest,
            },
            _ => Self {
                start,
                index: None,
                rest: after,
            },
        })
    }
}

/// The shapes of the target's stacked experts.
fn stacked_shapes(wanted: &[Named]) -> HashSet<&[usize]> {
    let is_stacked =
        |named: &&Named| ExpertKey::new(&named.key).is_some_and(|key| key.index.is_none());
    wanted
        .iter()
        .filter(is_stacked)
        .map(|named| &named.shape[..])
        .collect()
}

pub fn unstack(draft: &mut Draft<'_>, wanted: &[Named]) -> Progress {
    let Some(last) = wanted
        .iter()
        .filter_map(|named| ExpertKey::new(&named.key)?.index)
        .max()
    else {
        return Ok(());
    };
    let stays_stacked = stacked_shapes(wanted);
    let stacks = draft.table.entries.iter().filter(|entry| {
        let shape = entry.tensor.shape();
        let is_stack = matches!(shape, [count, _, ..] if count.checked_sub(1) == Some(last));
        is_stack
            && !stays_stacked.contains(shape)
            && ExpertKey::new(&entry.key).is_some_and(|key| key.index.is_none())
    });
    let keys: Vec<_> = stacks.map(|entry| &*entry.key).collect();
    let rules = cover(&keys, &draft.table).into_iter().filter_map(|cover| {
        let ExpertKey { start, rest, .. } = ExpertKey::new(&cover.replacement)?;
        let is_bare = !rest.ends_with("weight") && !rest.ends_with("bias");
        let to = format!(
            "{start}{INDEX}.{rest}{}",
            if is_bare { ".weight" } else { "" }
        );
        Some(Rule::new(
            format!("^{}$", cover.pattern),
            Edit::Unstack { to, dim: 0 },
        ))
    });
    draft.add(rules.collect())
}

pub fn stack(draft: &mut Draft<'_>, wanted: &[Named]) -> Progress {
    let stacked = stacked_shapes(wanted);
    if stacked.is_empty() {
        return Ok(());
    }
    let experts = draft.table.entries.iter().filter_map(|entry| {
        Some((
            ExpertKey::new(&entry.key).filter(|key| key.index.is_some())?,
            entry,
        ))
    });
    let mut stacked_keys = Vec::new();
    for layers in text::group_by(experts, |(key, _)| [key.start, key.rest]) {
        let (ExpertKey { start, rest, .. }, first) = &layers[0];
        if stacked.contains(&[&[layers.len()], first.tensor.shape()].concat()[..]) {
            stacked_keys.push([*start, rest].concat());
        }
    }
    let keys: Vec<_> = stacked_keys.iter().map(String::as_str).collect();
    // A number after the index, as in `w1`, is a name. The index is then the pattern's last group.
    let by_name = text::group_by(keys, |key| ExpertKey::new(key).map(|key| key.rest));
    let rules = by_name
        .iter()
        .flat_map(|keys| cover(keys, &draft.table))
        .filter_map(|cover| {
            let (start, rest) = cover.pattern.rsplit_once(r"experts\.")?;
            let pattern = format!(r"^{start}experts\.{ANY_NUMBER}\.{rest}$");
            Some(Rule::new(
                pattern,
                Edit::Stack {
                    to: cover.replacement,
                    dim: 0,
                },
            ))
        });
    draft.add(rules.collect())
}
