//! Where a tensor's elements lie in a flat array.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use crate::error::{Result, bail};
use crate::limits;

/// Every description holds several, and a source of very many tensors has vectors and matrices.
pub type Dims = SmallVec<[usize; 2]>;

/// Offset and strides count elements.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Layout {
    pub shape: Dims,
    pub strides: Dims,
    pub offset: usize,
}

/// A box of indices in a tensor.
#[derive(Debug, Clone)]
pub struct Block {
    pub corner: Dims,
    pub shape: Dims,
}

/// Refuses shapes whose strides or size in bytes, at any dtype, could overflow.
pub fn check_shape(shape: &[usize]) -> Result<()> {
    if shape.len() > limits::RANK {
        bail!(
            Limit,
            "{} dimensions are over the limit of {}",
            shape.len(),
            limits::RANK
        );
    }
    if shape
        .iter()
        .try_fold(64usize, |product, &dim| product.checked_mul(dim.max(1)))
        .is_none()
    {
        bail!(
            Limit,
            "the shape {shape:?} is too large: its size overflows"
        );
    }
    Ok(())
}

/// The coordinates of a position in C order.
pub fn coordinates(shape: &[usize], mut position: usize) -> Dims {
    let mut index: Dims = smallvec![0; shape.len()];
    for (coordinate, &dim) in index.iter_mut().zip(shape).rev() {
        (*coordinate, position) = (position % dim.max(1), position / dim.max(1));
    }
    index
}

/// The fewest blocks that cover a range of positions in C order. Each is itself such a range.
pub fn blocks(shape: &[usize], mut range: Range<usize>) -> impl Iterator<Item = Block> {
    std::iter::from_fn(move || {
        if range.is_empty() {
            return None;
        }
        let mut block = Block {
            corner: coordinates(shape, range.start),
            shape: smallvec![1; shape.len()],
        };
        let mut count = 1;
        for dim in (0..shape.len()).rev() {
            block.shape[dim] = (shape[dim] - block.corner[dim]).min(range.len() / count);
            count *= block.shape[dim];
            if block.shape[dim] < shape[dim] {
                break;
            }
        }
        range.start += count;
        Some(block)
    })
}

impl Layout {
    pub fn contiguous(shape: &[usize]) -> Self {
        let mut strides = Dims::from_slice(shape);
        let mut stride = 1;
        for (slot, &dim) in strides.iter_mut().zip(shape).rev() {
            (*slot, stride) = (stride, stride * dim);
        }
        Self {
            shape: Dims::from_slice(shape),
            strides,
            offset: 0,
        }
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// One past the last element that the layout touches, unless that overflows.
    pub fn end(&self) -> Option<usize> {
        if self.count() == 0 {
            return Some(0);
        }
        let mut axes = self.shape.iter().zip(&self.strides);
        axes.try_fold(self.offset.checked_add(1)?, |end, (dim, stride)| {
            end.checked_add(stride.checked_mul(dim - 1)?)
        })
    }

    pub fn is_contiguous(&self) -> bool {
        let mut expected = 1;
        let mut axes = self.shape.iter().zip(&self.strides).rev();
        axes.all(|(&dim, &stride)| {
            let fits = dim == 1 || stride == expected;
            expected *= dim;
            fits
        })
    }

    /// The same elements in the same order, under the fewest dimensions.
    pub fn coalesced(&self) -> Self {
        let mut simple = Self {
            shape: Dims::new(),
            strides: Dims::new(),
            offset: self.offset,
        };
        for (&len, &stride) in self
            .shape
            .iter()
            .zip(&self.strides)
            .filter(|(len, _)| **len != 1)
        {
            match (simple.shape.last_mut(), simple.strides.last_mut()) {
                (Some(outer_len), Some(outer_stride))
                    if stride.checked_mul(len) == Some(*outer_stride) =>
                {
                    *outer_len *= len;
                    *outer_stride = stride;
                }
                _ => {
                    simple.shape.push(len);
                    simple.strides.push(stride);
                }
            }
        }
        simple
    }

    /// How far apart two elements lie whose coordinates differ by `step`.
    pub fn distance(&self, step: &[usize]) -> usize {
        step.iter()
            .zip(&self.strides)
            .map(|(steps, stride)| steps * stride)
            .sum()
    }

    pub fn block(&self, block: &Block) -> Self {
        let mut layout = Self {
            shape: block.shape.clone(),
            ..self.clone()
        };
        // An empty block may start past the end, where nothing has been checked.
        if layout.count() > 0 {
            layout.offset += self.distance(&block.corner);
        }
        layout
    }

    pub fn permute(&self, order: &[usize]) -> Self {
        let pick = |dims: &Dims| order.iter().map(|&dim| dims[dim]).collect();
        Self {
            shape: pick(&self.shape),
            strides: pick(&self.strides),
            offset: self.offset,
        }
    }
}

impl Block {
    pub fn whole(shape: &[usize]) -> Self {
        Self {
            corner: smallvec![0; shape.len()],
            shape: shape.into(),
        }
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether two blocks that are not empty have an element in common.
    pub fn overlaps(&self, other: &Self) -> bool {
        (0..self.shape.len())
            .all(|dim| self.corner[dim] < other.end(dim) && other.corner[dim] < self.end(dim))
    }

    pub fn end(&self, dim: usize) -> usize {
        self.corner[dim] + self.shape[dim]
    }
}

pub fn is_permutation(order: &[usize], rank: usize) -> bool {
    order.len() == rank && (0..rank).all(|dim| order.contains(&dim))
}

/// A dimension, counted from the end if negative.
pub fn axis(dim: isize, shape: &[usize]) -> Result<usize> {
    let index = if dim < 0 {
        shape.len().checked_add_signed(dim)
    } else {
        Some(dim as usize)
    };
    match index {
        Some(index) if index < shape.len() => Ok(index),
        _ => bail!(
            Usage,
            "{shape:?} has no dimension {dim}; narrow the pattern"
        ),
    }
}

/// Whether it is a matrix that looks the same when transposed, and is not.
pub fn is_square(shape: &[usize]) -> bool {
    matches!(shape, [rows, columns] if rows == columns && *rows > 1)
}

pub fn reversed(shape: &[usize]) -> Dims {
    shape.iter().rev().copied().collect()
}
