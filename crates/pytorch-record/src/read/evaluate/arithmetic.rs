//! The operations that compute with values: scales, norms and low-rank updates.

use super::Piece;
use crate::error::Result;
use crate::read::raw::simd::vectorized;
use crate::read::{Reader, cast};
use crate::tensor::expression::{Derived, LowRank, Scales, SpectralNorm, block_grid};
use crate::tensor::layout::coordinates;
use crate::tensor::{DType, Layout, Tensor};

/// What is done to one block's values.
#[derive(Clone, Copy)]
struct Term {
    factor: f64,
    zero_point: f64,
}

/// A tensor cut into blocks of one size.
struct Blocks<'a> {
    shape: &'a [usize],
    size: &'a [usize],
    grid: Layout,
}

/// The two matrices of a low-rank update, in C order.
struct Factors {
    left: Vec<f32>,
    right: Vec<f32>,
}

impl Piece<'_> {
    pub(super) fn scale(
        &mut self,
        derived: &Derived,
        values: &Tensor,
        scales: &Scales,
    ) -> Result<()> {
        let terms = derived.prepared(|| read_terms(scales))?;
        let blocks = Blocks::new(values.shape(), &scales.block);
        self.map_rows(values, |position, run| {
            blocks.for_each_part(position, run, |block, part| match scales.in_f32 {
                true => terms[block].apply_in_f32(part),
                false => terms[block].apply(part),
            });
        })
    }

    pub(super) fn normalize(
        &mut self,
        derived: &Derived,
        gain: &Tensor,
        direction: &Tensor,
        block: &[usize],
    ) -> Result<()> {
        let blocks = Blocks::new(direction.shape(), block);
        let terms = derived.prepared(|| {
            let term = |(gain, norm): (f64, f64)| Term::times(gain / norm);
            let gains = read_f64(gain)?.into_iter();
            Ok(gains
                .zip(blocks.norms(direction)?)
                .map(term)
                .collect::<Vec<_>>())
        })?;
        self.map_rows(direction, |position, run| {
            blocks.for_each_part(position, run, |block, part| terms[block].apply(part));
        })
    }

    pub(super) fn divide_by_spectral_norm(
        &mut self,
        derived: &Derived,
        norm: &SpectralNorm,
    ) -> Result<()> {
        let &singular_value = derived.prepared(|| singular_value(norm))?;
        self.map_values(&norm.weight, |value| value / singular_value)
    }

    pub(super) fn map_values(&mut self, input: &Tensor, change: impl Fn(f64) -> f64) -> Result<()> {
        self.map_rows(input, |_, run| {
            for value in run {
                *value = change(*value);
            }
        })
    }

    pub(super) fn mask(&mut self, values: &Tensor, mask: &Tensor) -> Result<()> {
        let (context, start) = (self.context, self.start);
        context.with_scratch(self.count() * size_of::<f32>(), |bytes| {
            context.read(mask, start, DType::F32, bytes)?;
            let factors: &[f32] = bytemuck::cast_slice(bytes);
            self.map_rows(values, |position, run| {
                for (value, &factor) in run.iter_mut().zip(&factors[position - start..]) {
                    *value *= f64::from(factor);
                }
            })
        })
    }

    pub(super) fn add_product(&mut self, derived: &Derived, update: &LowRank) -> Result<()> {
        let read = |matrix| Reader::read_serially(matrix, DType::F32);
        let Factors { left, right } = derived.prepared(|| {
            Ok(Factors {
                left: read(&update.left)?.into_vec(),
                right: read(&update.right)?.into_vec(),
            })
        })?;
        let (rank, columns) = (update.right.shape()[0], update.right.shape()[1]);
        let scale = update.scale as f32;
        let mut product = vec![0f32; cast::STAGE];
        self.map_rows(&update.base, |position, run| {
            let (row, column) = (position / columns, position % columns);
            let weights = &left[row * rank..][..rank];
            let product = &mut product[..run.len()];
            product.fill(0.0);
            vectorized(|| {
                for (&weight, basis) in weights.iter().zip(right.chunks_exact(columns)) {
                    for (sum, x) in product.iter_mut().zip(&basis[column..]) {
                        *sum += weight * x;
                    }
                }
                for (value, sum) in run.iter_mut().zip(product) {
                    *value += f64::from(*sum * scale);
                }
            });
        })
    }
}

/// As the two vectors estimate it.
pub fn singular_value(norm: &SpectralNorm) -> Result<f64> {
    let (left, right) = (read_f64(&norm.left)?, read_f64(&norm.right)?);
    let mut sum = 0.0;
    for_each_row(&norm.matrix, |position, row| {
        let product: f64 = row.iter().zip(&right).map(|(a, b)| a * b).sum();
        sum += left[position / right.len()] * product;
    })?;
    Ok(sum)
}

/// The Euclidean norm of each block of the given size.
pub fn block_norms(tensor: &Tensor, block: &[usize]) -> Result<Vec<f64>> {
    Blocks::new(tensor.shape(), block).norms(tensor)
}

pub fn read_f64(tensor: &Tensor) -> Result<Vec<f64>> {
    Ok(Reader::read_serially(tensor, DType::F64)?.into_vec())
}

fn read_terms(scales: &Scales) -> Result<Vec<Term>> {
    let mut terms: Vec<_> = read_f64(&scales.factors)?
        .into_iter()
        .map(Term::times)
        .collect();
    if let Some(zero_points) = &scales.zero_points {
        for (term, zero_point) in terms.iter_mut().zip(read_f64(zero_points)?) {
            term.zero_point = zero_point;
        }
    }
    Ok(terms)
}

impl Term {
    fn times(factor: f64) -> Self {
        Self {
            factor,
            zero_point: 0.0,
        }
    }

    fn apply(self, values: &mut [f64]) {
        vectorized(|| {
            for value in values {
                *value = (*value - self.zero_point) * self.factor;
            }
        });
    }

    fn apply_in_f32(self, values: &mut [f64]) {
        for value in values {
            *value = f64::from((*value - self.zero_point) as f32 * self.factor as f32);
        }
    }
}

impl<'a> Blocks<'a> {
    fn new(shape: &'a [usize], size: &'a [usize]) -> Self {
        Self {
            shape,
            size,
            grid: block_grid(shape, size),
        }
    }

    /// The Euclidean norm of each block.
    fn norms(&self, tensor: &Tensor) -> Result<Vec<f64>> {
        let mut squares = vec![0.0; self.grid.count()];
        for_each_row(tensor, |position, row| {
            self.for_each_part(position, row, |block, part| {
                squares[block] += part.iter().map(|x| x * x).sum::<f64>();
            });
        })?;
        Ok(squares.into_iter().map(f64::sqrt).collect())
    }

    /// Cuts a run within one row at the blocks' edges, and gives `visit` each part with its
    /// block's number.
    fn for_each_part(
        &self,
        position: usize,
        run: &mut [f64],
        mut visit: impl FnMut(usize, &mut [f64]),
    ) {
        let index = coordinates(self.shape, position);
        let first_block: usize = (0..index.len())
            .map(|dim| index[dim] / self.size[dim] * self.grid.strides[dim])
            .sum();
        let column = index.last().copied().unwrap_or(0);
        let width = self.size.last().copied().unwrap_or(1);
        let left_in_block = width - column % width;
        let (head, tail) = run.split_at_mut(left_in_block.min(run.len()));
        for (step, part) in std::iter::once(head)
            .chain(tail.chunks_mut(width))
            .enumerate()
        {
            visit(first_block + step, part);
        }
    }
}

/// Passes over a tensor on this thread, a few rows at a time. `visit` gets each row's position.
fn for_each_row(tensor: &Tensor, mut visit: impl FnMut(usize, &mut [f64])) -> Result<()> {
    const BATCH_ELEMENTS: usize = 1 << 16;
    let row_len = tensor.shape().last().copied().unwrap_or(1).max(1);
    let batch_len = BATCH_ELEMENTS.next_multiple_of(row_len).min(tensor.count());
    let mut batch: Vec<f64> = crate::io::zeroed(batch_len)?;
    Reader::run_serially(|reader| {
        for start in (0..tensor.count()).step_by(batch_len.max(1)) {
            let rows = &mut batch[..batch_len.min(tensor.count() - start)];
            let bytes = bytemuck::cast_slice_mut(rows);
            reader.context("").read(tensor, start, DType::F64, bytes)?;
            for (number, row) in rows.chunks_mut(row_len).enumerate() {
                visit(start + number * row_len, row);
            }
        }
        Ok(())
    })
}
