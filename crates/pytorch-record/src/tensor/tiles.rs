//! A tensor put together from boxes: concatenations, stacks and the chunks of ranks.

use std::hash::{BuildHasher, RandomState};

use super::expression::Operation;
use super::layout::{Block, check_shape};
use super::{DType, Tensor};
use crate::error::{Result, bail};

/// A tensor and its place in a larger one.
pub struct Tile {
    pub place: Block,
    pub tensor: Tensor,
}

impl Tensor {
    /// The tiles must be of `dtype`, and cover `shape` exactly once.
    pub fn tiled(dtype: DType, shape: &[usize], mut tiles: Vec<Tile>) -> Self {
        tiles.retain(|tile| tile.place.count() > 0);
        match &tiles[..] {
            [only] => only.tensor.clone(),
            _ => Self::derived(dtype, shape, Operation::Tiled(tiles)),
        }
    }

    /// Joins tensors along a dimension that the first of them has.
    pub fn concat(parts: &[Self], dim: usize) -> Result<Self> {
        let first = &parts[0];
        let mut shape = first.layout.shape.clone();
        let mut tiles = Vec::with_capacity(parts.len());
        let mut end = 0;
        for part in parts {
            let agrees = |other| other == dim || part.shape()[other] == shape[other];
            let has_same_rank = part.shape().len() == shape.len();
            if part.dtype != first.dtype || !has_same_rank || !(0..shape.len()).all(agrees) {
                bail!(
                    Usage,
                    "{:?} {} and {:?} {} cannot be joined along dimension {dim}",
                    first.shape(),
                    first.dtype,
                    part.shape(),
                    part.dtype
                );
            }
            let mut place = Block::whole(part.shape());
            place.corner[dim] = end;
            end = end.saturating_add(part.shape()[dim]);
            tiles.push(Tile {
                place,
                tensor: part.clone(),
            });
        }
        shape[dim] = end;
        check_shape(&shape)?;
        Ok(Self::tiled(first.dtype, &shape, tiles))
    }
}

/// Whether non-empty tiles inside `shape` cover each of its elements exactly once.
///
/// Give every element the weight `Π (h(i + 1) - h(i))` over its coordinates, for a random `h` per
/// dimension. A block's weight telescopes to its corners, and the blocks' weights add up to the
/// whole's only if they tile it, but for a negligible chance. That takes linear time, where
/// comparing blocks pairwise would not.
pub fn covers_once(shape: &[usize], tiles: &[Tile]) -> bool {
    let random = RandomState::new();
    let h = |dim: usize, at: usize| {
        let [high, low] = [0, 1].map(|half| u128::from(random.hash_one((dim, at, half))));
        high << 64 | low
    };
    let weight = |Block { corner, shape }: &Block| {
        let side = |dim| h(dim, corner[dim] + shape[dim]).wrapping_sub(h(dim, corner[dim]));
        (0..shape.len()).map(side).fold(1, u128::wrapping_mul)
    };
    let total = tiles
        .iter()
        .map(|tile| weight(&tile.place))
        .fold(0, u128::wrapping_add);
    total == weight(&Block::whole(shape))
}
