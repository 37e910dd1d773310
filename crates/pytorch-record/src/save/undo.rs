//! Carries new values back through the rules, to the keys that those started from.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;

use super::have_same_values;
use super::unfold::unfold;
use crate::error::{Result, bail};
use crate::limits;
use crate::rewrite::history::{History, Making, Run};
use crate::rewrite::{Entry, Transform};
use crate::tensor::{Dims, Tensor};

#[derive(Default)]
pub struct Undone {
    /// By their keys before the rules.
    pub values: HashMap<Arc<str>, Tensor>,
    /// Copies that a tie added, and that have come to differ from their originals.
    pub untied: Vec<Untied>,
}

pub struct Untied {
    pub key: Arc<str>,
    pub tensor: Tensor,
}

#[derive(Default)]
pub struct Undo {
    undone: Undone,
    /// The values of the entries that rules made, by the address of their history.
    passed: HashMap<usize, Tensor>,
    /// By depth: what must wait until all that is deeper has been undone.
    waiting: BTreeMap<usize, Waiting>,
}

#[derive(Default)]
struct Waiting {
    /// By the address of the whole.
    wholes: HashMap<usize, Pieces>,
    copies: Vec<TiedCopy>,
}

/// The runs of one tensor that have new values, by where they start.
struct Pieces {
    whole: Arc<Entry>,
    dim: usize,
    runs: BTreeMap<usize, Tensor>,
}

struct TiedCopy {
    key: Arc<str>,
    original: Entry,
    values: Tensor,
}

impl Undo {
    /// Gives an entry new values.
    pub fn add(&mut self, entry: &Entry, values: Tensor) -> Result<()> {
        self.follow(entry, values)
            .map_err(|error| error.within(&entry.key))
    }

    pub fn finish(mut self) -> Result<Undone> {
        while let Some((_, Waiting { wholes, copies })) = self.waiting.pop_last() {
            for pieces in wholes.into_values() {
                self.add(&pieces.whole, pieces.join()?)?;
            }
            for copy in copies {
                self.settle(copy)?;
            }
        }
        Ok(self.undone)
    }

    fn follow(&mut self, entry: &Entry, values: Tensor) -> Result<()> {
        let History::Made(made) = &entry.history else {
            let Some(key) = entry.first_key() else {
                bail!(
                    Limit,
                    "it went through over the limit of {} rules that can be undone",
                    limits::REMEMBERED_RULES
                );
            };
            self.undone.values.insert(key.clone(), values);
            return Ok(());
        };
        self.passed.insert(Arc::as_ptr(made).addr(), values.clone());
        let inputs = made.making.inputs();
        let new_inputs = match &made.making {
            making if is_kept_exactly(making, entry, &values) => {
                inputs.iter().map(|input| input.tensor.clone()).collect()
            }
            Making::Transformed { input, transform } => {
                vec![transform.undo(&values, &input.tensor)?]
            }
            Making::Folded {
                parts,
                parametrization,
            } => unfold(*parametrization, &values, parts)?,
            Making::Joined { parts, dim } => take_apart(same_shape(&values, entry)?, parts, *dim),
            Making::Cut { whole, run } => {
                self.add_piece(whole, *run, same_shape(&values, entry)?);
                return Ok(());
            }
            Making::Tied { original, key } => {
                let copy = TiedCopy {
                    key: key.clone(),
                    original: original.clone(),
                    values,
                };
                self.waiting
                    .entry(original.depth())
                    .or_default()
                    .copies
                    .push(copy);
                return Ok(());
            }
        };
        inputs
            .iter()
            .zip(new_inputs)
            .try_for_each(|(input, values)| self.follow(input, values))
    }

    fn add_piece(&mut self, whole: &Arc<Entry>, Run { dim, start, len }: Run, values: &Tensor) {
        let mut shape = Dims::from_slice(whole.tensor.shape());
        shape[dim] = len;
        let wholes = &mut self.waiting.entry(whole.depth()).or_default().wholes;
        let pieces = wholes
            .entry(Arc::as_ptr(whole).addr())
            .or_insert_with(|| Pieces {
                whole: whole.clone(),
                dim,
                runs: BTreeMap::new(),
            });
        if len > 0 {
            pieces.runs.insert(start, reshaped(values, &shape));
        }
    }

    fn settle(
        &mut self,
        TiedCopy {
            key,
            original,
            values,
        }: TiedCopy,
    ) -> Result<()> {
        let of_original = match &original.history {
            History::Made(made) => self.passed.get(&Arc::as_ptr(made).addr()),
            _ => original
                .first_key()
                .and_then(|key| self.undone.values.get(key)),
        };
        let Some(of_original) = of_original else {
            return self.add(&original, values);
        };
        if have_same_values(of_original, &values) {
            return Ok(());
        }
        let mut apart = Self::default();
        apart.add(&original, values)?;
        let Ok([tensor]) =
            <[Tensor; 1]>::try_from(Vec::from_iter(apart.finish()?.values.into_values()))
        else {
            bail!(
                Usage,
                "{key} has come to differ from {}, and the file has no place for both; let them share one parameter",
                original.key
            );
        };
        self.undone.untied.push(Untied { key, tensor });
        Ok(())
    }
}

/// Arithmetic has no exact inverse, so values that have not changed get their old inputs back.
fn is_kept_exactly(making: &Making, entry: &Entry, values: &Tensor) -> bool {
    let rounds = match making {
        Making::Transformed {
            transform: Transform::Shard { .. },
            ..
        }
        | Making::Cut { .. }
        | Making::Tied { .. } => return false,
        Making::Transformed { transform, .. } => transform.rounds(),
        Making::Folded { .. } => true,
        Making::Joined { .. } => false,
    };
    values.identity() == entry.tensor.identity()
        || (rounds
            && entry
                .tensor
                .cast(values.dtype)
                .is_ok_and(|old| have_same_values(&old, values)))
}

fn same_shape<'a>(values: &'a Tensor, entry: &Entry) -> Result<&'a Tensor> {
    if values.shape() != entry.tensor.shape() {
        bail!(
            Usage,
            "it is {:?} now, and the file holds it as {:?} in one tensor with others, or in parts",
            values.shape(),
            entry.tensor.shape()
        );
    }
    Ok(values)
}

fn take_apart(values: &Tensor, parts: &[Entry], dim: usize) -> Vec<Tensor> {
    let is_stack = parts[0].tensor.shape().len() < values.shape().len();
    let lengths: Vec<_> = parts
        .iter()
        .map(|part| {
            if is_stack {
                1
            } else {
                part.tensor.shape()[dim]
            }
        })
        .collect();
    let runs = values.split(dim, &lengths);
    runs.iter()
        .zip(parts)
        .map(|(run, part)| reshaped(run, part.tensor.shape()))
        .collect()
}

fn reshaped(tensor: &Tensor, shape: &[usize]) -> Tensor {
    if tensor.shape() == shape {
        tensor.clone()
    } else {
        tensor.reshape(shape)
    }
}

impl Pieces {
    /// What has no new values keeps its old ones.
    fn join(&self) -> Result<Tensor> {
        let (old, dim) = (&self.whole.tensor, self.dim);
        let mut runs = Vec::new();
        let mut end = 0;
        for (&start, run) in &self.runs {
            runs.extend([old.narrow(dim, end, start - end), run.clone()]);
            end = start + run.shape()[dim];
        }
        runs.push(old.narrow(dim, end, old.shape()[dim] - end));
        runs.retain(|run| run.shape()[dim] > 0);
        let Some(first) = runs.first().map(|run| run.dtype) else {
            return Ok(old.clone());
        };
        let dtype = match runs.iter().all(|run| run.dtype == first) {
            true => first,
            false if first.is_float() => old.dtype.at_least_f32(),
            false => old.dtype,
        };
        Tensor::concat(
            &runs
                .iter()
                .map(|run| run.cast(dtype))
                .collect::<Result<Vec<_>>>()?,
            dim,
        )
    }
}
