//! The rules that change which keys there are.

use std::sync::Arc;

use foldhash::HashMap;
use regex::Regex;

use super::Kind;
use super::regroup::{INDEX, concat, cut, index_group, split, stack, unstack, with_index};
use super::spelling::{Spelling, Value};
use crate::error::{Result, bail};
use crate::format::check_tensor_count;
use crate::limits;
use crate::rewrite::history::{Making, Run};
use crate::rewrite::parametrization::{Parametrization, Parts};
use crate::rewrite::pattern::{groups_used, replace};
use crate::rewrite::table::{Entry, Replacements, Step, Table};
use crate::tensor::expression::Twin;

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
