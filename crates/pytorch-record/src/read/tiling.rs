//! Boxes in which to pass over tensors that are stored in another order than their own. Each box is
//! long along the stored order and along C order, so that it is both read and written in runs.

use std::cmp::Reverse;
use std::ops::Range;

use smallvec::smallvec;

use super::Context;
use crate::error::Result;
use crate::tensor::layout::{Block, coordinates};
use crate::tensor::{DType, Dims, Layout, Tensor};

/// For all tensors of a pass together.
const MOST_BYTES: usize = 32 << 20;
/// Longer runs gain nothing.
const STORED_RUN_BYTES: usize = 16 << 10;
/// A short write to a file costs several times a short read.
const OUTPUT_WEIGHT: usize = 8;

pub struct Tiling {
    /// The tensors' shape, with its dimensions split where their descriptions split them.
    shape: Dims,
    /// Of a box that meets no edge.
    extent: Dims,
    /// The dimensions from the outermost in which boxes follow each other.
    sweep: Dims,
}

/// An order of the dimensions, innermost first, in which runs should be long.
struct Order {
    dims: Dims,
    wanted_run: usize,
}

impl Tiling {
    /// For tensors of one size, read at up to `width` bytes an element.
    pub fn new(tensors: &[&Tensor], width: usize) -> Self {
        let mut shape = Dims::from_slice(tensors[0].shape());
        for tensor in tensors {
            shape = tensor
                .reshape(&shape)
                .stored_axes()
                .iter()
                .map(|axis| axis.len)
                .collect();
        }
        let wanted_run = STORED_RUN_BYTES / width;
        let stored_order = |tensor: &&Tensor| Order {
            dims: stored_order(tensor, &shape),
            // Boxes that share rows would each fetch all of them from a server.
            wanted_run: if tensor.is_remote() {
                usize::MAX
            } else {
                wanted_run
            },
        };
        let mut orders: Vec<_> = tensors.iter().map(stored_order).collect();
        orders.sort_by_key(|order| Reverse(order.wanted_run));
        let stored = &orders[0].dims;
        let between_storages = (0..shape.len()).filter(|dim| !stored.contains(dim));
        let sweep = between_storages
            .chain(stored.iter().rev().copied())
            .collect();
        orders.push(Order {
            dims: (0..shape.len()).rev().collect(),
            wanted_run: OUTPUT_WEIGHT * wanted_run,
        });
        let mut tiling = Self {
            extent: smallvec![1; shape.len()],
            shape,
            sweep,
        };
        tiling.grow(&orders, MOST_BYTES / width / tensors.len());
        tiling
    }

    /// Doubles the box along whichever order is furthest from its run, up to `most` elements.
    fn grow(&mut self, orders: &[Order], most: usize) {
        loop {
            let lacking = orders.iter().filter_map(|order| {
                let (run, next) = self.run_along(&order.dims);
                (run < order.wanted_run).then_some((order.wanted_run / run, next?))
            });
            let Some((_, dim)) = lacking.max() else {
                return;
            };
            let others = self.extent.iter().product::<usize>() / self.extent[dim];
            let longer = (2 * self.extent[dim])
                .min(self.shape[dim])
                .min(most / others);
            if longer <= self.extent[dim] {
                return;
            }
            self.extent[dim] = longer;
        }
    }

    /// How long a box's runs are in some order, and the dimension that ends them.
    fn run_along(&self, dims: &[usize]) -> (usize, Option<usize>) {
        let mut run = 1;
        for &dim in dims {
            run *= self.extent[dim];
            if self.extent[dim] < self.shape[dim] {
                return (run, Some(dim));
            }
        }
        (run, None)
    }

    fn grid(&self) -> Dims {
        self.sweep
            .iter()
            .map(|&dim| self.shape[dim].div_ceil(self.extent[dim]))
            .collect()
    }

    pub fn len(&self) -> usize {
        self.grid().iter().product()
    }

    pub fn block(&self, number: usize) -> Block {
        let mut block = Block::whole(&self.shape);
        for (&dim, at) in self.sweep.iter().zip(coordinates(&self.grid(), number)) {
            block.corner[dim] = at * self.extent[dim];
            block.shape[dim] = self.extent[dim].min(self.shape[dim] - block.corner[dim]);
        }
        block
    }

    /// Fills `out` with a box's elements in C order.
    pub fn read(
        &self,
        context: Context<'_>,
        tensor: &Tensor,
        block: &Block,
        dtype: DType,
        out: &mut [u8],
    ) -> Result<()> {
        let part = tensor.reshape(&self.shape).block(block);
        context.read_whole(
            &Tensor {
                is_share: tensor.is_share,
                ..part
            },
            dtype,
            out,
        )
    }

    /// The positions in the whole of what [`read`](Self::read) gives, one run after the other.
    pub fn runs(&self, block: &Block) -> impl Iterator<Item = Range<usize>> {
        let mut starts = Layout::contiguous(&self.shape).block(block).coalesced();
        let mut len = 1;
        if starts.strides.last() == Some(&1) {
            starts.strides.pop();
            len = starts.shape.pop().expect("a stride has a length");
        }
        (0..starts.count()).map(move |run| {
            let start = starts.offset + starts.distance(&coordinates(&starts.shape, run));
            start..start + len
        })
    }
}

/// The dimensions of `shape` that move within a storage, from the shortest stride on.
fn stored_order(tensor: &Tensor, shape: &[usize]) -> Dims {
    let mut axes = tensor.reshape(shape).stored_axes().into_iter();
    let mut strides = Vec::new();
    for (dim, &len) in shape.iter().enumerate() {
        // Where the description splits a dimension further, its shortest stride stands for it.
        let mut factors = axes.next().into_iter().collect::<Vec<_>>();
        while factors.iter().map(|factor| factor.len).product::<usize>() < len {
            factors.extend(axes.next());
        }
        let shortest = factors.iter().filter_map(|factor| factor.stride).min();
        strides.extend(
            shortest
                .filter(|&stride| stride > 0)
                .map(|stride| (stride, dim)),
        );
    }
    strides.sort_unstable();
    strides.into_iter().map(|(_, dim)| dim).collect()
}
