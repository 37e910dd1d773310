//! Values times a grid of scales: quantized tensors, FP8 weights and weight norm.

use super::{Lazy, derive, map_rows, read_f64};
use crate::error::{Result, bail};
use crate::read::Reader;
use crate::read::raw::simd::vectorized;
use crate::tensor::layout::coordinates;
use crate::tensor::{DType, Dims, Layout, Tensor};

/// One scale for each block of a tensor, in C order.
pub struct Scales {
    /// The size of a block along each dimension.
    pub block: Dims,
    pub factors: Tensor,
    pub zero_points: Option<Tensor>,
    /// Whether to round to f32 before multiplying, as torch does for a tensor with one scale.
    pub in_f32: bool,
}

/// `(value - zero point) * factor` as f32.
pub fn scaled(
    values: &Tensor,
    Scales {
        block,
        factors,
        zero_points,
        in_f32,
    }: Scales,
) -> Result<Tensor> {
    let blocks = grid(values, &block).count();
    if factors.count() != blocks
        || zero_points
            .as_ref()
            .is_some_and(|zeros| zeros.count() != blocks)
    {
        bail!(
            Damaged,
            "corrupt tensor: {:?} values have {} scales",
            values.shape(),
            factors.count()
        );
    }
    let terms = Lazy::new(move || {
        let zeros = zero_points
            .as_ref()
            .map_or(Ok(vec![0.0; blocks]), read_f64)?;
        Ok(read_f64(&factors)?.into_iter().zip(zeros).collect())
    });
    Ok(multiplied(values, DType::F32, block, terms, in_f32))
}

/// `g * v / ‖v‖`, with the norm taken over each dimension in which `g` has size 1.
pub fn weight_norm(g: &Tensor, v: &Tensor) -> Option<Tensor> {
    let block: Dims = if g.count() == 1 {
        v.shape().into()
    } else if g.shape().len() == v.shape().len() {
        let block_len = |(&g, &v): (&usize, &usize)| {
            if g == v {
                Some(1)
            } else {
                (g == 1).then_some(v)
            }
        };
        g.shape()
            .iter()
            .zip(v.shape())
            .map(block_len)
            .collect::<Option<_>>()?
    } else {
        return None;
    };
    if !(g.dtype.is_float() && v.dtype.is_float()) {
        return None;
    }
    let (gains, direction, norm_block) = (g.clone(), v.clone(), block.clone());
    let terms = Lazy::new(move || {
        let mut squares = vec![0.0; gains.count()];
        let mut values = Reader::read_serially(&direction, DType::F64)?.into_vec::<f64>();
        let (grid, row_len) = (
            grid(&direction, &norm_block),
            direction.shape().last().copied().unwrap_or(1),
        );
        for (row, values) in values.chunks_mut(row_len).enumerate() {
            for_each_block(
                &direction,
                &norm_block,
                &grid,
                row * row_len,
                values,
                |index, values| {
                    squares[index] += values.iter().map(|x| x * x).sum::<f64>();
                },
            );
        }
        Ok(read_f64(&gains)?
            .into_iter()
            .zip(squares)
            .map(|(gain, square)| (gain / square.sqrt(), 0.0))
            .collect())
    });
    Some(multiplied(
        v,
        if v.dtype == DType::F64 {
            DType::F64
        } else {
            DType::F32
        },
        block,
        terms,
        false,
    ))
}

/// `terms` holds each block's factor and zero point.
fn multiplied(
    values: &Tensor,
    dtype: DType,
    block: Dims,
    terms: Lazy<Vec<(f64, f64)>>,
    in_f32: bool,
) -> Tensor {
    let (inner, grid) = (values.clone(), grid(values, &block));
    derive(values, dtype, move |start, out, context| {
        let terms = terms.get()?;
        map_rows(&inner, (start, out, dtype), context, |position, run| {
            for_each_block(
                &inner,
                &block,
                &grid,
                position,
                run,
                |index, run| match terms[index] {
                    (factor, zero) if in_f32 => run
                        .iter_mut()
                        .for_each(|x| *x = ((*x - zero) as f32 * factor as f32).into()),
                    (factor, zero) => {
                        vectorized(|| run.iter_mut().for_each(|x| *x = (*x - zero) * factor))
                    }
                },
            );
        })
    })
}

fn grid(values: &Tensor, block: &[usize]) -> Layout {
    let counts = values
        .shape()
        .iter()
        .zip(block)
        .map(|(&dim, &block)| dim.div_ceil(block.max(1)).max(1));
    Layout::contiguous(&counts.collect::<Dims>())
}

/// Cuts a run within one row at the blocks' edges, and gives `visit` each part with its block's index.
fn for_each_block(
    values: &Tensor,
    block: &[usize],
    grid: &Layout,
    position: usize,
    run: &mut [f64],
    mut visit: impl FnMut(usize, &mut [f64]),
) {
    let at = coordinates(values.shape(), position);
    let first: usize = at
        .iter()
        .zip(block)
        .zip(&grid.strides)
        .map(|((at, block), stride)| at / block * stride)
        .sum();
    let (column, width) = at
        .last()
        .copied()
        .zip(block.last().copied())
        .unwrap_or((0, 1));
    let (head, tail) = run.split_at_mut((width - column % width).min(run.len()));
    for (step, part) in std::iter::once(head)
        .chain(tail.chunks_mut(width))
        .enumerate()
    {
        visit(first + step, part);
    }
}
