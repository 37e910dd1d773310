//! The rules that change which keys there are.

use std::sync::Arc;

use foldhash::HashMap;
use regex::Regex;

use super::Kind;
use super::spelling::{Spelling, Value};
use crate::error::{Result, bail, error};
use crate::format::check_tensor_count;
use crate::rewrite::history::{Making, Run};
use crate::rewrite::parametrization::{Parametrization, Parts};
use crate::rewrite::pattern::{groups_used, replace};
use crate::rewrite::table::{Entry, Replacements, Step, Table};
use crate::tensor::expression::Twin;
use crate::tensor::layout::axis;
use crate::tensor::{Dims, Tensor};
use crate::{limits, text};

/// Stands for each tensor's number in the new keys of an unstacking.
pub const INDEX: &str = "${index}";

#[derive(Debug, Clone, PartialEq)]
pub enum Edit {
    Rename {
        to: String,
        repeat: bool,
    },
    Drop,
    Split {
        into: Vec<String>,
        dim: isize,
        sizes: Option<Vec<usize>>,
    },
    Concat {
        to: String,
        dim: isize,
    },
    Stack {
        to: String,
        dim: isize,
    },
    /// `to` holds [`INDEX`].
    Unstack {
        to: String,
        dim: isize,
    },
    Tie {
        to: String,
    },
    /// The pattern matches the key of the weight that comes out.
    Fold(Parametrization),
}

/// A tensor on its way into a concatenation or a stack.
struct Member {
    joined_key: Arc<str>,
    /// Among the members of that key.
    place: usize,
    /// In the table.
    position: usize,
}

pub const KINDS: &[Kind] = &[
    ("rename", |fields| {
        let to = fields.required("to")?;
        let repeat = fields.or_default("repeat")?;
        Ok(Edit::Rename { to, repeat }.into())
    }),
    ("drop", |_| Ok(Edit::Drop.into())),
    ("split", |fields| {
        let into = fields.required("into")?;
        let dim = fields.or_default("dim")?;
        let sizes = fields.or_default("sizes")?;
        Ok(Edit::Split { into, dim, sizes }.into())
    }),
    ("concat", |fields| {
        let to = fields.required("to")?;
        let dim = fields.or_default("dim")?;
        Ok(Edit::Concat { to, dim }.into())
    }),
    ("stack", |fields| {
        let to = fields.required("to")?;
        let dim = fields.or_default("dim")?;
        Ok(Edit::Stack { to, dim }.into())
    }),
    ("unstack", |fields| {
        let to = fields.required("to")?;
        let dim = fields.or_default("dim")?;
        Ok(Edit::Unstack { to, dim }.into())
    }),
    ("tie", |fields| {
        let to = fields.required("to")?;
        Ok(Edit::Tie { to }.into())
    }),
    ("fold_weight_norm", |_| {
        Ok(Edit::Fold(Parametrization::WeightNorm).into())
    }),
    ("fold_spectral_norm", |fields| {
        let dim = fields.or_default("dim")?;
        Ok(Edit::Fold(Parametrization::SpectralNorm { dim }).into())
    }),
    ("fold_pruning", |_| {
        Ok(Edit::Fold(Parametrization::Pruning).into())
    }),
];

impl Edit {
    pub(super) fn spelling(&self) -> Spelling<'_> {
        match self {
            Self::Rename { to, repeat } => {
                let rename = Spelling::of("rename").field("to", Value::Text(to));
                match repeat {
                    true => rename
                        .method("repeated_key_remap")
                        .field("repeat", Value::Mode("true")),
                    false => rename.method("key_remap"),
                }
            }
            Self::Drop => Spelling::of("drop"),
            Self::Split { into, dim, sizes } => {
                let split = Spelling::of("split")
                    .field("into", Value::Texts(into))
                    .literal("dim", dim);
                match sizes {
                    Some(sizes) => split.method("split_sizes").literal("sizes", sizes),
                    None => split,
                }
            }
            Self::Concat { to, dim } => Spelling::of("concat")
                .field("to", Value::Text(to))
                .literal("dim", dim),
            Self::Stack { to, dim } => Spelling::of("stack")
                .field("to", Value::Text(to))
                .literal("dim", dim),
            Self::Unstack { to, dim } => Spelling::of("unstack")
                .field("to", Value::Text(to))
                .literal("dim", dim),
            Self::Tie { to } => Spelling::of("tie").field("to", Value::Text(to)),
            Self::Fold(Parametrization::WeightNorm) => Spelling::of("fold_weight_norm"),
            Self::Fold(Parametrization::SpectralNorm { dim }) => {
                Spelling::of("fold_spectral_norm").literal("dim", dim)
            }
            Self::Fold(Parametrization::Pruning) => Spelling::of("fold_pruning"),
        }
    }

    pub(super) fn check(&self, regexes: &[Regex]) -> Result<()> {
        let replacements = match self {
            Self::Rename { to, .. }
            | Self::Concat { to, .. }
            | Self::Stack { to, .. }
            | Self::Tie { to } => std::slice::from_ref(to),
            Self::Split { into, .. } => into,
            Self::Unstack { to, .. } => &[with_index(to, 0)],
            Self::Drop | Self::Fold(_) => &[],
        };
        for regex in regexes {
            for replacement in replacements {
                groups_used(regex, replacement)?;
            }
        }
        match self {
            Self::Stack { to, .. } => index_group(&regexes[0], to).map(drop),
            Self::Unstack { to, .. } if !to.contains(INDEX) => {
                bail!(Usage, "the new key needs {INDEX}, for each tensor's number")
            }
            Self::Concat { .. } if regexes.len() < 2 => bail!(
                Usage,
                "a concatenation needs a pattern for each of two or more parts"
            ),
            Self::Split { into, sizes, .. }
                if into.is_empty()
                    || sizes
                        .as_ref()
                        .is_some_and(|sizes| sizes.len() != into.len()) =>
            {
                bail!(
                    Usage,
                    "a split needs a new key for each part, and as many sizes if it has any"
                )
            }
            _ => Ok(()),
        }
    }

    /// Returns the number of keys changed in each round.
    pub(super) fn apply(
        &self,
        regexes: &[Regex],
        step: Step,
        table: &mut Table,
    ) -> Result<Vec<usize>> {
        let regex = &regexes[0];
        let count = match self {
            Self::Rename { to, repeat } => return rename(regex, to, *repeat, step, table),
            Self::Drop => table.remove(step, |entry| regex.is_match(&entry.key)),
            Self::Split { into, dim, sizes } => table.replace_matches(regex, step, |entry| {
                let whole = Arc::new(entry.clone());
                let runs = split(entry.tensor.shape(), *dim, into.len(), sizes.as_deref())?;
                let part = |(run, to): (Run, &String)| {
                    Ok(cut(&whole, run, replace(regex, &entry.key, to)?))
                };
                runs.into_iter().zip(into).map(part).collect()
            })?,
            Self::Concat { to, dim } => concat(regexes, to, *dim, step, table)?,
            Self::Stack { to, dim } => stack(regex, to, *dim, step, table)?,
            Self::Unstack { to, dim } => {
                table.replace_matches(regex, step, |entry| unstack(regex, to, *dim, entry))?
            }
            Self::Tie { to } => tie(regex, to, step, table)?,
            Self::Fold(parametrization) => fold(regex, *parametrization, step, table)?,
        };
        Ok(vec![count])
    }
}

fn rename(
    regex: &Regex,
    to: &str,
    repeat: bool,
    step: Step,
    table: &mut Table,
) -> Result<Vec<usize>> {
    let most_rounds = if repeat { usize::MAX } else { 1 };
    let mut counts = vec![0];
    // Each key settles before the next starts, so that a runaway rule fails on its first key.
    for entry in &mut table.entries {
        for round in 0..most_rounds {
            if !regex.is_match(&entry.key) {
                break;
            }
            let key = replace(regex, &entry.key, to)?;
            if key == entry.key {
                break;
            }
            if round == limits::ROUNDS {
                bail!(
                    Usage,
                    "it never settles: after {round} rounds it still changes a key to `{key:.80}`"
                );
            }
            counts.resize(counts.len().max(round + 1), 0);
            counts[round] += 1;
            entry.rename(key);
            entry.took(step);
        }
    }
    Ok(counts)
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

fn split(shape: &[usize], dim: isize, parts: usize, sizes: Option<&[usize]>) -> Result<Vec<Run>> {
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

fn concat(regexes: &[Regex], to: &str, dim: isize, step: Step, table: &mut Table) -> Result<usize> {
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

fn stack(regex: &Regex, to: &str, dim: isize, step: Step, table: &mut Table) -> Result<usize> {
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

fn unstack(regex: &Regex, to: &str, dim: isize, entry: &Entry) -> Result<Vec<Entry>> {
    let mut shape = Dims::from_slice(entry.tensor.shape());
    let dim = axis(dim, &shape)?;
    let count = shape.remove(dim);
    if count == 0 {
        bail!(Usage, "dimension {dim} is empty");
    }
    check_tensor_count(count)?;
    let whole = Arc::new(entry.clone());
    let layer = |index| {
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
        Ok(Entry {
            tensor: layer.tensor.reshape(&shape),
            ..layer
        })
    };
    (0..count).map(layer).collect()
}

/// An empty group keeps the digits apart from a `$1` before them.
fn with_index(to: &str, index: usize) -> String {
    to.replace(INDEX, &format!("${{}}{index}"))
}

/// The group of a stack's pattern that holds each tensor's index.
fn index_group(regex: &Regex, to: &str) -> Result<usize> {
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

fn tie(regex: &Regex, to: &str, step: Step, table: &mut Table) -> Result<usize> {
    let positions = table.positions();
    let mut replacements = Replacements::default();
    let mut added = Vec::new();
    for entry in table
        .entries
        .iter()
        .filter(|entry| regex.is_match(&entry.key))
    {
        let key = replace(regex, &entry.key, to)?;
        let Some(&position) = positions.get(&*key) else {
            let tied = Making::Tied {
                original: entry.clone(),
                key: key.clone(),
            };
            added.push(Entry::made(tied, key, entry.tensor.clone()));
            check_tensor_count(table.entries.len() + added.len())?;
            continue;
        };
        let stored = &table.entries[position];
        let twin = Twin {
            tensor: stored.tensor.clone(),
            claim: format!("{key} is tied to {}", entry.key),
        };
        let tied = Entry {
            tensor: entry.tensor.agreeing_with(vec![twin])?,
            ..stored.clone()
        };
        if replacements.insert(position, vec![tied]).is_some() {
            bail!(
                Usage,
                "several tensors would be tied to {key}; narrow the pattern"
            );
        }
    }
    let count = replacements.len() + added.len();
    table.splice(step, replacements);
    for mut entry in added {
        entry.took(step);
        table.entries.push(entry);
    }
    Ok(count)
}

fn fold(
    regex: &Regex,
    parametrization: Parametrization,
    step: Step,
    table: &mut Table,
) -> Result<usize> {
    let positions: HashMap<_, _> = table.positions();
    let mut replacements = Replacements::default();
    let mut count = 0;
    for found in table
        .keys()
        .filter_map(|key| Parts::around(key, &|key| positions.get(key).copied()))
    {
        if !found.is_of(parametrization) || !regex.is_match(&found.weight_key) {
            continue;
        }
        let parts: Vec<_> = found
            .positions
            .iter()
            .map(|&position| &table.entries[position])
            .collect();
        let weight = parametrization
            .folded(&parts, &found.weight_key)
            .map_err(|error| error.within(&found.weight_key))?;
        replacements.extend(
            found
                .positions
                .iter()
                .map(|&position| (position, Vec::new())),
        );
        replacements.insert(found.positions[0], vec![weight]);
        count += 1;
    }
    table.splice(step, replacements);
    Ok(count)
}
