//! What each rule does to a table.

use std::sync::Arc;

use foldhash::HashMap;

use super::pattern::replace;
use super::{Action, Compiled, Entry, Pairing, Step, Table};
use crate::error::{Result, bail, error};
use crate::tensor::expression::Twin;
use crate::tensor::layout::{check_shape, is_permutation};
use crate::tensor::{Dims, Tensor};
use crate::{limits, text};

/// Returns the number of keys changed in each round.
pub fn apply(rule: &Compiled, step: Step, table: &mut Table) -> Result<Vec<usize>> {
    let regex = &rule.regexes[0];
    let count = match &rule.rule.action {
        _ if rule.rule.is_about_model() => return Ok(Vec::new()),
        Action::Rename { to, repeat } => return rename(rule, to, *repeat, step, table),
        Action::AllowUnused => table.keys().filter(|key| regex.is_match(key)).count(),
        Action::Drop => {
            let before = table.removed.len();
            table.removed.extend(
                table
                    .entries
                    .extract_if(.., |entry| regex.is_match(&entry.key))
                    .map(|entry| (entry, step)),
            );
            table.removed.len() - before
        }
        Action::Split { into, dim, sizes } => replace_each(rule, step, table, |entry| {
            let parts = split(&entry.tensor, *dim, into.len(), sizes.as_deref())?;
            let part = |(tensor, to): (Tensor, &String)| {
                Ok(Entry {
                    key: replace(regex, &entry.key, to)?,
                    tensor,
                    ..entry.clone()
                })
            };
            parts.into_iter().zip(into).map(part).collect()
        })?,
        Action::Concat { to, dim, .. } | Action::Stack { to, dim } => {
            join(rule, to, *dim, step, table)?
        }
        Action::Tie { to } => tie(rule, to, step, table)?,
        action => replace_each(rule, step, table, |entry| {
            Ok(vec![transform(action, entry.clone())?])
        })?,
    };
    Ok(vec![count])
}

fn rename(
    rule: &Compiled,
    to: &str,
    repeat: bool,
    step: Step,
    table: &mut Table,
) -> Result<Vec<usize>> {
    let mut counts = Vec::new();
    // Each key settles before the next starts, so that a runaway rule fails on its first key.
    for entry in &mut table.entries {
        for round in 0..if repeat { usize::MAX } else { 1 } {
            if !rule.is_match(&entry.key) {
                break;
            }
            let key = replace(&rule.regexes[0], &entry.key, to)?;
            if key == entry.key {
                break;
            }
            if round == limits::ROUNDS {
                bail!(
                    Usage,
                    "it never settles: after {round} rounds it still changes a key to `{:.80}`",
                    key
                );
            }
            counts.resize(counts.len().max(round + 1), 0);
            counts[round] += 1;
            entry.key = key;
            entry.took(step);
        }
    }
    Ok(if counts.is_empty() { vec![0] } else { counts })
}

/// Puts what `change` makes of each matching entry in its place. An error leaves the table as it was.
fn replace_each(
    rule: &Compiled,
    step: Step,
    table: &mut Table,
    change: impl Fn(&Entry) -> Result<Vec<Entry>>,
) -> Result<usize> {
    let mut changes = HashMap::default();
    for (position, entry) in table
        .entries
        .iter()
        .enumerate()
        .filter(|(_, entry)| rule.is_match(&entry.key))
    {
        changes.insert(
            position,
            change(entry).map_err(|error| error.within(&entry.key))?,
        );
    }
    let count = changes.len();
    splice(table, step, changes);
    Ok(count)
}

fn splice(table: &mut Table, step: Step, mut changes: HashMap<usize, Vec<Entry>>) {
    changes
        .values_mut()
        .flatten()
        .for_each(|entry| entry.took(step));
    for (position, entry) in std::mem::take(&mut table.entries).into_iter().enumerate() {
        match changes.remove(&position) {
            Some(replacements) => table.entries.extend(replacements),
            None => table.entries.push(entry),
        }
    }
}

/// The rules that change one tensor and keep its key.
fn transform(action: &Action, mut entry: Entry) -> Result<Entry> {
    let (tensor, marks) = (entry.tensor.clone(), &mut entry.marks);
    let shape = tensor.shape();
    entry.tensor = match action {
        Action::KeepLayout => {
            marks.has_stated_layout = true;
            tensor
        }
        // As `torch.t` does, this leaves a bias alone, so that a pattern can name a whole layer.
        Action::Transpose if shape.len() < 2 => tensor,
        Action::Transpose if shape.len() > 2 => {
            bail!(Usage, "{shape:?} is no matrix; use a permute rule")
        }
        Action::Transpose => return transform(&Action::Permute { dims: vec![1, 0] }, entry),
        Action::Permute { dims } => {
            let order = dims
                .iter()
                .map(|&dim| axis(dim, shape))
                .collect::<Result<Dims>>()?;
            if !is_permutation(&order, shape.len()) {
                bail!(Usage, "{dims:?} is no order of the dimensions of {shape:?}");
            }
            marks.is_transposed ^= order[..] == [1, 0];
            marks.has_stated_layout = true;
            tensor.permute(&order)
        }
        Action::Reshape { shape: wanted } => tensor.reshape(&resolve_shape(wanted, &tensor)?),
        &Action::Rotary {
            to,
            head_dim,
            rotary_dim,
        } => {
            marks.has_rotary_layout = true;
            rotate(&tensor, to, head_dim, rotary_dim.unwrap_or(head_dim))?
        }
        &Action::Cast { dtype } => {
            marks.has_fixed_dtype = true;
            entry.check_cast(dtype)?;
            tensor.cast(dtype)?
        }
        &Action::Shard {
            dim,
            rank,
            world_size,
        } => {
            let dim = axis(dim, shape)?;
            let len = shape[dim].div_ceil(world_size);
            let start = len.saturating_mul(rank).min(shape[dim]);
            let mut share = tensor.narrow(dim, start, len.min(shape[dim] - start));
            share.is_share = true;
            share
        }
        _ => unreachable!("`apply` handles the rules that change keys"),
    };
    Ok(entry)
}

/// A dimension, counted from the end if negative.
fn axis(dim: isize, shape: &[usize]) -> Result<usize> {
    let index = if dim < 0 {
        shape.len().checked_add_signed(dim)
    } else {
        Some(dim as usize)
    };
    index.filter(|&index| index < shape.len()).ok_or_else(|| {
        error!(
            Usage,
            "{shape:?} has no dimension {dim}; narrow the pattern"
        )
    })
}

fn resolve_shape(wanted: &[isize], tensor: &Tensor) -> Result<Dims> {
    let mut shape: Dims = wanted.iter().map(|dim| dim.unsigned_abs()).collect();
    check_shape(&shape)?;
    let free: Vec<_> = (0..wanted.len()).filter(|&dim| wanted[dim] < 0).collect();
    if let [dim] = free[..] {
        shape[dim] = tensor.count() / shape.iter().product::<usize>().max(1);
    }
    if free.len() > 1
        || wanted.iter().any(|&dim| dim < -1)
        || shape.iter().product::<usize>() != tensor.count()
    {
        bail!(
            Usage,
            "{:?} cannot be reshaped to {wanted:?}",
            tensor.shape()
        );
    }
    Ok(shape)
}

fn split(
    tensor: &Tensor,
    dim: isize,
    parts: usize,
    sizes: Option<&[usize]>,
) -> Result<Vec<Tensor>> {
    let (shape, dim) = (tensor.shape(), axis(dim, tensor.shape())?);
    let equal = vec![shape[dim] / parts; parts];
    let lengths = sizes.unwrap_or(&equal);
    if lengths
        .iter()
        .try_fold(0usize, |sum, &len| sum.checked_add(len))
        != Some(shape[dim])
    {
        let wanted = sizes.map_or(format!("{parts} equal parts; give their sizes"), |sizes| {
            format!("parts of {sizes:?}")
        });
        bail!(
            Usage,
            "dimension {dim} of {shape:?} does not split into {wanted}"
        );
    }
    let mut end = 0;
    let part = |&len| {
        end += len;
        tensor.narrow(dim, end - len, len)
    };
    Ok(lengths.iter().map(part).collect())
}

/// Reorders the first `rotated` rows of each head.
fn rotate(tensor: &Tensor, to: Pairing, head_dim: usize, rotated: usize) -> Result<Tensor> {
    let Some(&rows) = tensor.shape().first().filter(|&rows| rows % head_dim == 0) else {
        bail!(
            Usage,
            "the first dimension of {:?} is no multiple of a head's {head_dim}",
            tensor.shape()
        );
    };
    if tensor.count() == 0 {
        return Ok(tensor.clone());
    }
    let (heads, width) = (rows / head_dim, tensor.count() / rows);
    let by_head = tensor.reshape(&[heads, head_dim, width]);
    let pairs = if to == Pairing::Interleaved {
        [heads, 2, rotated / 2, width]
    } else {
        [heads, rotated / 2, 2, width]
    };
    let turned = by_head
        .narrow(1, 0, rotated)
        .reshape(&pairs)
        .permute(&[0, 2, 1, 3])
        .reshape(&[heads, rotated, width]);
    Ok(
        Tensor::concat(&[turned, by_head.narrow(1, rotated, head_dim - rotated)], 1)?
            .reshape(tensor.shape()),
    )
}

/// Concatenates or stacks the tensors that the rule gives one key.
fn join(rule: &Compiled, to: &str, dim: isize, step: Step, table: &mut Table) -> Result<usize> {
    let is_stack = matches!(rule.rule.action, Action::Stack { .. });
    let mut parts: Vec<(Arc<str>, usize, usize)> = Vec::new();
    for (position, entry) in table.entries.iter().enumerate() {
        let Some(pattern) = rule
            .regexes
            .iter()
            .position(|regex| regex.is_match(&entry.key))
        else {
            continue;
        };
        let index = || {
            rule.regexes[0]
                .captures(&entry.key)?
                .get(rule.index_group)?
                .as_str()
                .parse()
                .ok()
        };
        let place = if is_stack {
            index().ok_or_else(|| error!(Usage, "the index group is no number in {}", entry.key))?
        } else {
            pattern
        };
        parts.push((
            replace(&rule.regexes[pattern], &entry.key, to)?,
            place,
            position,
        ));
    }
    let (count, mut changes) = (parts.len(), HashMap::default());
    for mut group in text::group_by(parts, |part| part.0.clone()) {
        let (key, first_position) = (group[0].0.clone(), group[0].2);
        group.sort_by_key(|part| part.1);
        let entries: Vec<_> = group.iter().map(|part| &table.entries[part.2]).collect();
        let expected = if is_stack {
            group.len()
        } else {
            rule.regexes.len()
        };
        if !group.iter().map(|part| part.1).eq(0..expected) {
            let needs = if is_stack {
                "each index from 0 on once"
            } else {
                "one tensor for each pattern"
            };
            bail!(
                Usage,
                "{key} needs {needs}, but has {}",
                text::list(entries.iter().map(|entry| &entry.key))
            );
        }
        let mut joined = Entry {
            tensor: joined_tensor(&entries, dim, is_stack).map_err(|error| error.within(&key))?,
            key,
            ..entries[0].clone()
        };
        for entry in &entries[1..] {
            joined.origins.extend(entry.origins.iter().copied());
            joined.marks.lacks_scale |= entry.marks.lacks_scale;
            entry.steps.iter().for_each(|&step| joined.took(step));
        }
        changes.extend(group.iter().map(|part| (part.2, Vec::new())));
        changes.insert(first_position, vec![joined]);
    }
    splice(table, step, changes);
    Ok(count)
}

fn joined_tensor(entries: &[&Entry], dim: isize, is_stack: bool) -> Result<Tensor> {
    let first = entries[0].tensor.shape();
    if !is_stack {
        return Tensor::concat(
            &entries
                .iter()
                .map(|entry| entry.tensor.clone())
                .collect::<Vec<_>>(),
            axis(dim, first)?,
        );
    }
    if let Some(odd) = entries.iter().find(|entry| entry.tensor.shape() != first) {
        bail!(
            Usage,
            "{} is {:?}, but {} is {first:?}",
            odd.key,
            odd.tensor.shape(),
            entries[0].key
        );
    }
    let mut shape = Dims::from_slice(first);
    let dim = axis(dim, &[first, &[entries.len()]].concat())?;
    shape.insert(dim, 1);
    Tensor::concat(
        &entries
            .iter()
            .map(|entry| entry.tensor.reshape(&shape))
            .collect::<Vec<_>>(),
        dim,
    )
}

fn tie(rule: &Compiled, to: &str, step: Step, table: &mut Table) -> Result<usize> {
    let positions: HashMap<&str, usize> = table.keys().zip(0..).collect();
    let (mut changes, mut added) = (HashMap::default(), Vec::new());
    for entry in table
        .entries
        .iter()
        .filter(|entry| rule.is_match(&entry.key))
    {
        let key = replace(&rule.regexes[0], &entry.key, to)?;
        match positions.get(&*key) {
            Some(&position) => {
                let stored = &table.entries[position];
                let claim = format!("{key} is tied to {}", entry.key);
                let tensor = entry.tensor.agreeing_with(vec![Twin {
                    tensor: stored.tensor.clone(),
                    claim,
                }])?;
                if changes
                    .insert(
                        position,
                        vec![Entry {
                            tensor,
                            ..stored.clone()
                        }],
                    )
                    .is_some()
                {
                    bail!(
                        Usage,
                        "several tensors would be tied to {key}; narrow the pattern"
                    );
                }
            }
            None => added.push(Entry {
                key,
                ..entry.clone()
            }),
        }
    }
    crate::format::check_tensor_count(table.entries.len() + added.len())?;
    let count = changes.len() + added.len();
    splice(table, step, changes);
    added.iter_mut().for_each(|entry| entry.took(step));
    table.entries.extend(added);
    Ok(count)
}
