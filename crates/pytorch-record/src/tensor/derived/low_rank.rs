//! A weight plus a low-rank update.

use super::{Lazy, derive, map_rows};
use crate::read::raw::simd::vectorized;
use crate::read::{Reader, cast};
use crate::tensor::{DType, Tensor};

/// `base + scale * left @ right`, for a float `base` of `[rows, ...]`, `[rows, rank]` and `[rank, columns]`.
pub fn plus_product(base: &Tensor, left: &Tensor, right: &Tensor, scale: f64) -> Tensor {
    let (rank, columns) = (right.shape()[0], right.shape()[1]);
    let dtype = if base.dtype.is_float8() {
        DType::F32
    } else {
        base.dtype
    };
    let (matrix, left, right) = (
        base.reshape(&[left.shape()[0], columns]),
        left.clone(),
        right.clone(),
    );
    let read = |tensor: &Tensor| {
        Reader::read_serially(tensor, DType::F32).map(|buffer| buffer.into_vec::<f32>())
    };
    let factors = Lazy::new(move || Ok((read(&left)?, read(&right)?)));
    derive(base, dtype, move |start, out, context| {
        let (left, right) = factors.get()?;
        let mut update = [0f32; cast::STAGE];
        map_rows(&matrix, (start, out, dtype), context, |position, run| {
            let (row, column, update) = (
                position / columns,
                position % columns,
                &mut update[..run.len()],
            );
            update.fill(0.0);
            vectorized(|| {
                for (&weight, basis) in left[row * rank..][..rank]
                    .iter()
                    .zip(right.chunks_exact(columns))
                {
                    update
                        .iter_mut()
                        .zip(&basis[column..])
                        .for_each(|(sum, x)| *sum += weight * x);
                }
                run.iter_mut()
                    .zip(update)
                    .for_each(|(x, update)| *x += f64::from(*update * scale as f32));
            });
        })
    })
}
