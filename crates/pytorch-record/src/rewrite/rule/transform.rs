//! The rules that change one tensor and keep its key.

use super::Kind;
use super::spelling::{Spelling, Value};
use crate::error::{Result, bail};
use crate::rewrite::history::Making;
use crate::rewrite::table::{Entry, Marks, Pairing};
use crate::tensor::layout::{axis, check_shape, is_permutation};
use crate::tensor::{DType, Dims, Tensor};

#[derive(Debug, Clone, PartialEq)]
pub enum Transform {
    Transpose,
    KeepLayout,
    Permute(Vec<isize>),
    Reshape(Vec<isize>),
    /// A suggested rule has a `head_dim` of 0, for the user to fill in.
    Rotary {
        to: Pairing,
        head_dim: usize,
        rotary_dim: Option<usize>,
    },
    Cast(DType),
    Add(f64),
    Multiply(f64),
    Shard {
        dim: isize,
        rank: usize,
        world_size: usize,
    },
}

pub const KINDS: &[Kind] = &[
    ("transpose", |_| Ok(Transform::Transpose.into())),
    ("keep_layout", |_| Ok(Transform::KeepLayout.into())),
    ("permute", |fields| {
        Ok(Transform::Permute(fields.required("dims")?).into())
    }),
    ("reshape", |fields| {
        Ok(Transform::Reshape(fields.required("shape")?).into())
    }),
    ("rotary", |fields| {
        let rotary = Transform::Rotary {
            to: fields.required("to")?,
            head_dim: fields.required("head_dim")?,
            rotary_dim: fields.or_default("rotary_dim")?,
        };
        Ok(rotary.into())
    }),
    ("cast", |fields| {
        Ok(Transform::Cast(fields.required("dtype")?).into())
    }),
    ("add", |fields| {
        Ok(Transform::Add(fields.required("value")?).into())
    }),
    ("multiply", |fields| {
        Ok(Transform::Multiply(fields.required("value")?).into())
    }),
    ("shard", |fields| {
        let shard = Transform::Shard {
            dim: fields.required("dim")?,
            rank: fields.required("rank")?,
            world_size: fields.required("world_size")?,
        };
        Ok(shard.into())
    }),
];

impl Transform {
    pub(super) fn spelling(&self) -> Spelling<'_> {
        match *self {
            Self::Transpose => Spelling::of("transpose"),
            Self::KeepLayout => Spelling::of("keep_layout"),
            Self::Permute(ref dims) => Spelling::of("permute").literal("dims", dims),
            Self::Reshape(ref shape) => Spelling::of("reshape").literal("shape", shape),
            Self::Rotary {
                to,
                head_dim,
                rotary_dim,
            } => {
                let (method, to) = match to {
                    Pairing::Interleaved => ("rotary_to_interleaved", "'interleaved'"),
                    Pairing::HalfSplit => ("rotary_to_half_split", "'half_split'"),
                };
                let head_dim = if head_dim == 0 {
                    "HEAD_DIM".into()
                } else {
                    head_dim.to_string()
                };
                let spelling = Spelling::of("rotary")
                    .field("to", Value::Mode(to))
                    .field("head_dim", Value::Literal(head_dim));
                match rotary_dim {
                    Some(dim) => spelling
                        .method("partial_rotary_to_interleaved")
                        .literal("rotary_dim", dim),
                    None => spelling.method(method),
                }
            }
            Self::Cast(dtype) => Spelling::of("cast").field("dtype", Value::DType(dtype)),
            Self::Add(value) => Spelling::of("add").literal("value", value),
            Self::Multiply(value) => Spelling::of("multiply").literal("value", value),
            Self::Shard {
                dim,
                rank,
                world_size,
            } => Spelling::of("shard")
                .literal("dim", dim)
                .literal("rank", rank)
                .literal("world_size", world_size),
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        match *self {
            Self::Shard {
                rank, world_size, ..
            } if rank >= world_size => bail!(Usage, "the rank must be below the world size"),
            Self::Add(value) | Self::Multiply(value) if !value.is_finite() => {
                bail!(Usage, "the value must be finite")
            }
            Self::Rotary {
                head_dim,
                rotary_dim,
                ..
            } => {
                let rotated = rotary_dim.unwrap_or(head_dim);
                if rotated % 2 == 1 || !(2..=head_dim).contains(&rotated) {
                    bail!(
                        Usage,
                        "the number of rotated features must be even, and between 2 and the size of a head"
                    );
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }

    pub fn apply(&self, input: &Entry) -> Result<Entry> {
        match *self {
            Self::Cast(dtype) => input.check_cast(dtype)?,
            Self::Add(_) | Self::Multiply(_) => input.check_cast(DType::F64)?,
            Self::Rotary { to, .. } if input.marks.rotary == Some(to) => bail!(
                Usage,
                "an earlier rule has put it in this order; narrow one of the patterns"
            ),
            _ => {}
        }
        let making = Making::Transformed {
            input: input.clone(),
            transform: self.clone(),
        };
        let mut entry = Entry::made(making, input.key.clone(), self.change(&input.tensor)?);
        self.mark(input.tensor.shape(), &mut entry.marks);
        Ok(entry)
    }

    /// Whether undoing it may not give back the very bits that it started from.
    pub fn rounds(&self) -> bool {
        matches!(self, Self::Cast(_) | Self::Add(_) | Self::Multiply(_))
    }

    /// What `input` would have to hold for this to give `values`.
    pub fn undo(&self, values: &Tensor, input: &Tensor) -> Result<Tensor> {
        let inverse = match *self {
            Self::Transpose | Self::KeepLayout => self.clone(),
            Self::Cast(_) | Self::Shard { world_size: 1, .. } => Self::KeepLayout,
            Self::Permute(ref dims) => {
                let order = order(dims, values.shape())?;
                let mut back: Vec<_> = (0..order.len() as isize).collect();
                back.sort_by_key(|&dim| order[dim as usize]);
                Self::Permute(back)
            }
            Self::Reshape(_) => {
                Self::Reshape(input.shape().iter().map(|&dim| dim as isize).collect())
            }
            Self::Rotary {
                to,
                head_dim,
                rotary_dim,
            } => {
                let to = match to {
                    Pairing::Interleaved => Pairing::HalfSplit,
                    Pairing::HalfSplit => Pairing::Interleaved,
                };
                Self::Rotary {
                    to,
                    head_dim,
                    rotary_dim,
                }
            }
            Self::Add(offset) => Self::Add(-offset),
            Self::Multiply(0.0) => bail!(Usage, "a multiplication by 0 cannot be undone"),
            Self::Multiply(factor) => Self::Multiply(1.0 / factor),
            Self::Shard { .. } => bail!(
                Usage,
                "the model holds one rank's share of it; gather the ranks, and save through a record without with_shard"
            ),
        };
        inverse.change(values)
    }

    fn change(&self, tensor: &Tensor) -> Result<Tensor> {
        let shape = tensor.shape();
        Ok(match *self {
            Self::KeepLayout => tensor.clone(),
            // As `torch.t` does, this leaves a bias alone, so that a pattern can name a whole
            // layer.
            Self::Transpose if shape.len() <= 2 => tensor.transpose(),
            Self::Transpose => bail!(Usage, "{shape:?} is no matrix; use a permute rule"),
            Self::Permute(ref dims) => tensor.permute(&order(dims, shape)?),
            Self::Reshape(ref wanted) => tensor.reshape(&resolve_shape(wanted, tensor)?),
            Self::Rotary {
                to,
                head_dim,
                rotary_dim,
            } => rotate(tensor, to, head_dim, rotary_dim.unwrap_or(head_dim))?,
            Self::Cast(dtype) => tensor.cast(dtype)?,
            Self::Add(offset) => tensor.affine(1.0, offset)?,
            Self::Multiply(factor) => tensor.affine(factor, 0.0)?,
            Self::Shard {
                dim,
                rank,
                world_size,
            } => {
                let dim = axis(dim, shape)?;
                let len = shape[dim].div_ceil(world_size);
                let start = len.saturating_mul(rank).min(shape[dim]);
                Tensor {
                    is_share: true,
                    ..tensor.narrow(dim, start, len.min(shape[dim] - start))
                }
            }
        })
    }

    /// Notes what the new shape will not show.
    fn mark(&self, old_shape: &[usize], marks: &mut Marks) {
        match *self {
            Self::KeepLayout => marks.has_stated_layout = true,
            Self::Transpose if old_shape.len() == 2 => {
                marks.has_stated_layout = true;
                marks.is_transposed ^= true;
            }
            Self::Permute(ref dims) => {
                marks.has_stated_layout = true;
                marks.is_transposed ^=
                    order(dims, old_shape).is_ok_and(|order| order[..] == [1, 0]);
            }
            Self::Rotary { to, .. } => marks.rotary = Some(to),
            Self::Cast(_) => marks.has_fixed_dtype = true,
            _ => {}
        }
    }
}

fn order(dims: &[isize], shape: &[usize]) -> Result<Dims> {
    let order = dims
        .iter()
        .map(|&dim| axis(dim, shape))
        .collect::<Result<Dims>>()?;
    if !is_permutation(&order, shape.len()) {
        bail!(Usage, "{dims:?} is no order of the dimensions of {shape:?}");
    }
    Ok(order)
}

/// Fills in a dimension of `-1`.
fn resolve_shape(wanted: &[isize], tensor: &Tensor) -> Result<Dims> {
    let mut shape: Dims = wanted.iter().map(|dim| dim.unsigned_abs()).collect();
    check_shape(&shape)?;
    let count = |shape: &[usize]| shape.iter().product::<usize>();
    let free: Vec<_> = (0..wanted.len()).filter(|&dim| wanted[dim] < 0).collect();
    if let [dim] = free[..] {
        shape[dim] = tensor.count() / count(&shape).max(1);
    }
    if free.len() > 1 || wanted.iter().any(|&dim| dim < -1) || count(&shape) != tensor.count() {
        bail!(
            Usage,
            "{:?} cannot be reshaped to {wanted:?}",
            tensor.shape()
        );
    }
    Ok(shape)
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
    let old_pairs = match to {
        Pairing::Interleaved => [heads, 2, rotated / 2, width],
        Pairing::HalfSplit => [heads, rotated / 2, 2, width],
    };
    let new_pairs = by_head
        .narrow(1, 0, rotated)
        .reshape(&old_pairs)
        .permute(&[0, 2, 1, 3]);
    let turned = new_pairs.reshape(&[heads, rotated, width]);
    let unturned = by_head.narrow(1, rotated, head_dim - rotated);
    Ok(Tensor::concat(&[turned, unturned], 1)?.reshape(tensor.shape()))
}
