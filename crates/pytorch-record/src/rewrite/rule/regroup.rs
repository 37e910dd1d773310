//! The edits that cut one tensor into several, or join several into one.

use std::sync::Arc;

use regex::Regex;

use crate::error::{Result, bail, error};
use crate::format::check_tensor_count;
use crate::rewrite::history::{Making, Run};
use crate::rewrite::pattern::{groups_used, replace};
use crate::rewrite::table::{Entry, Replacements, Step, Table};
use crate::tensor::layout::axis;
use crate::tensor::{Dims, Tensor};
use crate::text;

/// Stands for each tensor's number in the new keys of an unstacking.
pub const INDEX: &str = "${index}";

/// A tensor on its way into a concatenation or a stack.
struct Member {
    joined_key: Arc<str>,
    /// Among the members of that key.
    place: usize,
    /// In the table.
    position: usize,
}

pub fn cut(whole: &Arc<Entry>, run: Run, key: Arc<str>) -> Entry {
    let tensor = whole.tensor.narrow(run.dim, run.start, run.len);
    Entry::made(
        Making::Cut {
            whole: whole.clone(),
            run,
        },
        key,
        tensor,
    )
}

pub(super) fn split(
    shape: &[usize],
    dim: isize,
    parts: usize,
    sizes: Option<&[usize]>,
) -> Result<Vec<Run>> {
    let dim = axis(dim, shape)?;
    let equal = vec![shape[dim] / parts; parts];
    let lengths = sizes.unwrap_or(&equal);
    if lengths
        .iter()
        .try_fold(0usize, |sum, &len| sum.checked_add(len))
        != Some(shape[dim])
    {
        let wanted = match sizes {
            Some(sizes) => format!("parts of {sizes:?}"),
            None => format!("{parts} equal parts; give their sizes"),
        };
        bail!(
            Usage,
            "dimension {dim} of {shape:?} does not split into {wanted}"
        );
    }
    let mut runs = Vec::with_capacity(parts);
    let mut start = 0;
    for &len in lengths {
        runs.push(Run { dim, start, len });
        start += len;
    }
    Ok(runs)
}

pub(super) fn concat(
    regexes: &[Regex],
    to: &str,
    dim: isize,
    step: Step,
    table: &mut Table,
) -> Result<usize> {
    let mut members = Vec::new();
    for (position, key) in table.keys().enumerate() {
        if let Some(place) = regexes.iter().position(|regex| regex.is_match(key)) {
            members.push(Member {
                joined_key: replace(&regexes[place], key, to)?,
                place,
                position,
            });
        }
    }
    join(members, Some(regexes.len()), step, table, |parts| {
        let tensors: Vec<_> = parts.iter().map(|part| part.tensor.clone()).collect();
        let dim = axis(dim, tensors[0].shape())?;
        Ok((Tensor::concat(&tensors, dim)?, dim))
    })
}

pub(super) fn stack(
    regex: &Regex,
    to: &str,
    dim: isize,
    step: Step,
    table: &mut Table,
) -> Result<usize> {
    let group = index_group(regex, to)?;
    let mut members = Vec::new();
    for (position, key) in table.keys().enumerate() {
        if let Some(groups) = regex.captures(key) {
            let index = groups
                .get(group)
                .and_then(|index| index.as_str().parse().ok());
            let place =
                index.ok_or_else(|| error!(Usage, "the index group is no number in {key}"))?;
            members.push(Member {
                joined_key: replace(regex, key, to)?,
                place,
                position,
            });
        }
    }
    join(members, None, step, table, |parts| {
        let shape = parts[0].tensor.shape();
        if let Some(odd) = parts.iter().find(|part| part.tensor.shape() != shape) {
            bail!(
                Usage,
                "{} is {:?}, but {} is {shape:?}",
                odd.key,
                odd.tensor.shape(),
                parts[0].key
            );
        }
        let dim = axis(dim, &[shape, &[parts.len()]].concat())?;
        let mut layer_shape = Dims::from_slice(shape);
        layer_shape.insert(dim, 1);
        let layers: Vec<_> = parts
            .iter()
            .map(|part| part.tensor.reshape(&layer_shape))
            .collect();
        Ok((Tensor::concat(&layers, dim)?, dim))
    })
}

pub(super) fn unstack(regex: &Regex, to: &str, dim: isize, entry: &Entry) -> Result<Vec<Entry>> {
    let dim = axis(dim, entry.tensor.shape())?;
    let count = entry.tensor.shape()[dim];
    if count == 0 {
        bail!(Usage, "dimension {dim} is empty");
    }
    check_tensor_count(count)?;
    let whole = Arc::new(entry.clone());
    let layer = |(index, tensor)| {
        let key = replace(regex, &entry.key, &with_index(to, index))?;
        let layer = cut(
            &whole,
            Run {
                dim,
                start: index,
                len: 1,
            },
            key,
        );
        Ok(Entry { tensor, ..layer })
    };
    entry
        .tensor
        .unstack(dim)
        .into_iter()
        .enumerate()
        .map(layer)
        .collect()
}

/// An empty group keeps the digits apart from a `$1` before them.
pub(super) fn with_index(to: &str, index: usize) -> String {
    to.replace(INDEX, &format!("${{}}{index}"))
}

/// The group of a stack's pattern that holds each tensor's index.
pub(super) fn index_group(regex: &Regex, to: &str) -> Result<usize> {
    let used = groups_used(regex, to)?;
    let unused: Vec<_> = (1..regex.captures_len())
        .filter(|group| !used.contains(group))
        .collect();
    match unused[..] {
        [group] => Ok(group),
        _ => bail!(
            Usage,
            "the pattern needs exactly one group that the new key leaves out: the index, as in `experts\\.(\\d+)\\.`"
        ),
    }
}

/// Makes one entry of the members of each key. Their places must count from 0, up to `size` if
/// that is known. `combine` gives the tensor, and the dimension that the parts lie along.
fn join(
    members: Vec<Member>,
    size: Option<usize>,
    step: Step,
    table: &mut Table,
    combine: impl Fn(&[&Entry]) -> Result<(Tensor, usize)>,
) -> Result<usize> {
    let count = members.len();
    let mut replacements = Replacements::default();
    for mut group in text::group_by(members, |member| member.joined_key.clone()) {
        let key = group[0].joined_key.clone();
        let first_position = group[0].position;
        group.sort_by_key(|member| member.place);
        let parts: Vec<_> = group
            .iter()
            .map(|member| &table.entries[member.position])
            .collect();
        if !group
            .iter()
            .map(|member| member.place)
            .eq(0..size.unwrap_or(group.len()))
        {
            let needs = if size.is_some() {
                "one tensor for each pattern"
            } else {
                "each index from 0 on once"
            };
            bail!(
                Usage,
                "{key} needs {needs}, but has {}",
                text::list(parts.iter().map(|part| &part.key))
            );
        }
        let (tensor, dim) = combine(&parts).map_err(|error| error.within(&key))?;
        replacements.extend(group.iter().map(|member| (member.position, Vec::new())));
        let parts = parts.into_iter().cloned().collect();
        replacements.insert(
            first_position,
            vec![Entry::made(Making::Joined { parts, dim }, key, tensor)],
        );
    }
    table.splice(step, replacements);
    Ok(count)
}
