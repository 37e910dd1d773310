//! How the order of a tensor's elements relates to the order in which they are stored. It decides
//! how to read, and never what is read.

use super::expression::Operation;
use super::layout::coordinates;
use super::{Dims, Layout, Tensor, Tile};

/// A run of this many elements is worth a read of its own.
const LONG_RUN: usize = 512;
/// Any order will do among this many elements, since one piece of a read holds them all.
const FEW_ELEMENTS: usize = 16 << 10;
/// A piece of a read can be shared among this many tiles and still give each a long run.
const FEW_TILES: usize = 32;

/// A dimension of a tensor, or a factor of one.
#[derive(Clone, Copy)]
pub struct StoredAxis {
    pub len: usize,
    /// Stored elements from one step to the next, unless a step leads to another storage.
    pub stride: Option<usize>,
}

impl Tensor {
    /// Whether a run of its elements comes from long runs of stored ones.
    pub fn is_in_runs(&self) -> bool {
        self.layout.is_in_runs() && self.derivation().is_none_or(|derived| derived.is_in_runs)
    }

    /// Its dimensions in C order, split where the operations below it split them.
    pub fn stored_axes(&self) -> Vec<StoredAxis> {
        let axis = |(&len, &stride)| StoredAxis {
            len,
            stride: Some(stride),
        };
        let mut axes: Vec<_> = self
            .shape()
            .iter()
            .zip(&self.layout.strides)
            .map(axis)
            .collect();
        let mut tensor = self;
        while let Some(derived) = tensor.derivation() {
            let (input, shape) = match (&derived.operation, derived.operation.uniform_input()) {
                (_, Some(input)) => (input, input.shape()),
                (Operation::Tiled(tiles), _) if !tiles.all().is_empty() => {
                    (&tiles.all()[0].tensor, &derived.shape[..])
                }
                _ => break,
            };
            // Such an array is read through a copy in its own order.
            if axes.iter().any(|axis| axis.straddles_rows(shape)) {
                break;
            }
            let factors = axes.into_iter().flat_map(|axis| axis.split_at_rows(shape));
            axes = factors
                .map(|axis| axis.followed_into(input, shape))
                .collect();
            tensor = input;
        }
        axes
    }
}

impl StoredAxis {
    /// Whether its steps fall elsewhere in each long row of `shape`.
    fn straddles_rows(self, shape: &[usize]) -> bool {
        let Some(stride) = self.stride.filter(|&stride| stride > 0) else {
            return false;
        };
        let row = shape.last().copied().unwrap_or(1);
        row >= LONG_RUN
            && stride.saturating_mul(self.len) > row
            && !row.is_multiple_of(stride)
            && !stride.is_multiple_of(row)
    }

    /// Its factors, outermost first, so that each moves along one dimension of `shape`.
    fn split_at_rows(self, shape: &[usize]) -> Vec<Self> {
        let Some(mut stride) = self.stride.filter(|&stride| stride > 0) else {
            return vec![self];
        };
        let mut len = self.len;
        let mut factors = Vec::new();
        for &row in Layout::contiguous(shape).strides.iter().rev() {
            let period = row / stride;
            if row.is_multiple_of(stride)
                && (2..len).contains(&period)
                && len.is_multiple_of(period)
            {
                factors.push(Self {
                    len: period,
                    stride: Some(stride),
                });
                (len, stride) = (len / period, row);
            }
        }
        factors.push(Self {
            len,
            stride: Some(stride),
        });
        factors.reverse();
        factors
    }

    /// `input` fills all or a corner of the array of `shape` that this axis moves in.
    fn followed_into(self, input: &Tensor, shape: &[usize]) -> Self {
        let stays_inside = |step: &Dims| {
            step.iter()
                .zip(input.shape())
                .all(|(steps, len)| steps < len)
        };
        let step = self
            .stride
            .map(|stride| coordinates(shape, stride))
            .filter(stays_inside);
        Self {
            len: self.len,
            stride: step.map(|step| input.layout.distance(&step)),
        }
    }
}

impl Layout {
    fn has_long_rows(&self) -> bool {
        self.is_contiguous() || {
            let Self { shape, strides, .. } = self.coalesced();
            strides.last() == Some(&1) && shape.last() >= Some(&LONG_RUN)
        }
    }

    fn is_in_runs(&self) -> bool {
        if self.has_long_rows() {
            return true;
        }
        let Self { shape, strides, .. } = self.coalesced();
        let is_outermost = |dim: usize| {
            strides[dim] == 0 || strides[dim..].iter().all(|&inner| inner <= strides[dim])
        };
        let in_order = (0..shape.len())
            .take_while(|&dim| is_outermost(dim))
            .count();
        shape[in_order..].iter().product::<usize>() <= FEW_ELEMENTS
    }
}

impl Operation {
    pub(super) fn is_in_runs(&self, shape: &[usize]) -> bool {
        match self {
            Self::Tiled(tiles) => {
                let whole = Layout::contiguous(shape);
                let fills_runs = |tile: &Tile| whole.block(&tile.place).has_long_rows();
                let tiles = tiles.all();
                tiles.iter().all(|tile| tile.tensor.is_in_runs())
                    && (tiles.len() <= FEW_TILES || tiles.iter().all(fills_runs))
            }
            // The others see to it that their inputs are.
            _ => self.uniform_input().is_none_or(Tensor::is_in_runs),
        }
    }
}
