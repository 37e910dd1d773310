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

/// Two or more tiles that cover an array once, sorted so that those near a place can be found.
pub struct Tiles {
    tiles: Vec<Tile>,
    /// The dimension that is cut most finely.
    sorted_along: usize,
    /// Along that dimension.
    longest: usize,
}

impl Tiles {
    fn new(shape: &[usize], mut tiles: Vec<Tile>) -> Self {
        let longest_along = |dim: usize| {
            let lengths = tiles.iter().map(|tile| tile.place.shape[dim]);
            lengths.max().unwrap_or(1)
        };
        let sorted_along = (0..shape.len())
            .max_by_key(|&dim| shape[dim].div_ceil(longest_along(dim)))
            .unwrap_or(0);
        let longest = longest_along(sorted_along);
        tiles.sort_by_key(|tile| tile.place.corner[sorted_along]);
        Self {
            tiles,
            sorted_along,
            longest,
        }
    }

    pub fn all(&self) -> &[Tile] {
        &self.tiles
    }

    pub fn overlapping(&self, block: &Block) -> Vec<&Tile> {
        let dim = self.sorted_along;
        let first = self
            .tiles
            .partition_point(|tile| tile.place.corner[dim] + self.longest <= block.corner[dim]);
        let end = self
            .tiles
            .partition_point(|tile| tile.place.corner[dim] < block.end(dim));
        self.tiles[first..end]
            .iter()
            .filter(|tile| tile.place.overlaps(block))
            .collect()
    }
}

impl Tensor {
    /// The tiles must be of `dtype`, and cover `shape` exactly once.
    pub fn tiled(dtype: DType, shape: &[usize], mut tiles: Vec<Tile>) -> Self {
        tiles.retain(|tile| tile.place.count() > 0);
        match &tiles[..] {
            [only] => only.tensor.clone(),
            _ => Self::derived(dtype, shape, Operation::Tiled(Tiles::new(shape, tiles))),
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
