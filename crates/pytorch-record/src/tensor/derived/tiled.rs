//! A tensor put together from boxes: concatenations, stacks and the chunks of a distributed checkpoint.

use crate::error::{Result, bail};
use crate::read::Context;
use crate::tensor::layout::{Block, blocks, check_shape};
use crate::tensor::{DType, Derive, Dims, Tensor};

struct Tiled {
    dtype: DType,
    shape: Dims,
    tiles: Vec<(Block, Tensor)>,
}

/// The tiles must be of `dtype`, and cover `shape` exactly once.
pub fn tiled(dtype: DType, shape: &[usize], mut tiles: Vec<(Block, Tensor)>) -> Tensor {
    tiles.retain(|(block, _)| block.count() > 0);
    if let Some(error) = tiles.iter().find_map(|(_, tensor)| tensor.problem()) {
        return Tensor::unreadable(dtype, shape, error.clone());
    }
    match &tiles[..] {
        [(_, only)] => only.clone(),
        _ => Tensor::derived(
            dtype,
            shape,
            Tiled {
                dtype,
                shape: shape.into(),
                tiles,
            },
        ),
    }
}

/// Joins tensors along a dimension that the first of them has.
pub fn concat(parts: &[Tensor], dim: usize) -> Result<Tensor> {
    let first = &parts[0];
    let mut shape = first.layout.shape.clone();
    let mut corner: Dims = smallvec::smallvec![0; shape.len()];
    let mut tiles = Vec::with_capacity(parts.len());
    for part in parts {
        let agrees = |i| i == dim || part.shape()[i] == shape[i];
        if part.dtype != first.dtype
            || part.shape().len() != shape.len()
            || !(0..shape.len()).all(agrees)
        {
            let (a, b) = (first.shape(), part.shape());
            bail!(
                Usage,
                "{a:?} {} and {b:?} {} cannot be joined along dimension {dim}",
                first.dtype,
                part.dtype
            );
        }
        tiles.push((
            Block {
                corner: corner.clone(),
                shape: part.layout.shape.clone(),
            },
            part.clone(),
        ));
        corner[dim] = corner[dim].saturating_add(part.shape()[dim]);
    }
    shape[dim] = corner[dim];
    check_shape(&shape)?;
    Ok(tiled(first.dtype, &shape, tiles))
}

impl Derive for Tiled {
    fn fill(&self, start: usize, mut out: &mut [u8], context: Context<'_>) -> Result<()> {
        let width = self.dtype.size();
        for wanted in blocks(&self.shape, start..start + out.len() / width) {
            let part = out
                .split_off_mut(..wanted.count() * width)
                .expect("the blocks cover the range exactly");
            for (place, tile) in &self.tiles {
                if let Some(common) = wanted.intersect(place) {
                    let piece = tile.block(&common.relative_to(place));
                    context.read_into(&piece, part, &wanted.shape, &common.relative_to(&wanted))?;
                }
            }
        }
        Ok(())
    }
}

/// Whether non-empty blocks inside `shape` cover each of its elements exactly once.
///
/// Give every element the weight `Π (h(i + 1) - h(i))` over its coordinates, for a random `h` per dimension. A block's
/// weight telescopes to its corners, and the blocks' weights add up to the whole's only if they tile it, but for a
/// negligible chance. That takes linear time, where comparing blocks pairwise would not.
pub fn covers_once<'a>(shape: &[usize], blocks: impl Iterator<Item = &'a Block>) -> bool {
    use std::hash::{BuildHasher, RandomState};
    let random = RandomState::new();
    let h = |dim: usize, at: usize| {
        u128::from(random.hash_one((dim, at, 0))) << 64 | u128::from(random.hash_one((dim, at, 1)))
    };
    let weight = |corner: &[usize], shape: &[usize]| {
        let sides = (0..shape.len())
            .map(|dim| h(dim, corner[dim] + shape[dim]).wrapping_sub(h(dim, corner[dim])));
        sides.fold(1, u128::wrapping_mul)
    };
    blocks
        .map(|block| weight(&block.corner, &block.shape))
        .fold(0, u128::wrapping_add)
        == weight(&vec![0; shape.len()], shape)
}
