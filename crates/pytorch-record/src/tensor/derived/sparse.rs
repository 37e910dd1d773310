//! Sparse tensors, as dense ones.

use super::Lazy;
use crate::error::{Error, Result, error};
use crate::read::{Buffer, Context, Reader, cast, zeroed};
use crate::tensor::layout::check_shape;
use crate::tensor::{DType, Dims, Kind, Layout, Tensor};

pub enum SparseIndices {
    /// `[sparse dimensions, entries]`.
    Coordinates(Tensor),
    /// CSR, CSC, and their forms with blocks. Leading dimensions are batches.
    Compressed {
        starts: Tensor,
        plain: Tensor,
        by_column: bool,
        has_blocks: bool,
    },
}

/// Where each run of `run_len` values goes.
struct Runs {
    run_len: usize,
    /// The run's dense position, and its number among the values; sorted.
    places: Vec<(usize, usize)>,
    values: Buffer,
}

pub fn densified(indices: SparseIndices, values: Tensor, shape: &[usize]) -> Result<Tensor> {
    check_shape(shape)?;
    let (dtype, dense) = (values.dtype, Layout::contiguous(shape));
    let runs = Lazy::new(move || {
        let (starts, run_len) = match &indices {
            SparseIndices::Coordinates(coordinates) => coordinate_runs(coordinates, &dense),
            SparseIndices::Compressed {
                starts,
                plain,
                by_column,
                has_blocks,
            } => compressed_runs([starts, plain, &values], &dense, *by_column, *has_blocks),
        }?;
        if starts.len().checked_mul(run_len) != Some(values.count()) {
            return Err(corrupt());
        }
        let mut places: Vec<_> = starts.into_iter().zip(0..).collect();
        places.sort_unstable();
        Ok(Runs {
            run_len,
            places,
            values: Reader::read_serially(stored(&values)?, dtype)?,
        })
    });
    Ok(Tensor::derived(
        dtype,
        shape,
        move |start: usize, out: &mut [u8], _: Context<'_>| runs.get()?.fill(dtype, start, out),
    ))
}

impl Runs {
    fn fill(&self, dtype: DType, start: usize, out: &mut [u8]) -> Result<()> {
        let (width, end) = (dtype.size(), start + out.len() / dtype.size());
        out.fill(0);
        let first = self
            .places
            .partition_point(|&(place, _)| place + self.run_len <= start);
        let mut previous = None;
        for &(place, number) in self.places[first..]
            .iter()
            .take_while(|&&(place, _)| place < end)
        {
            let (from, to) = (place.max(start), (place + self.run_len).min(end));
            let values = &self.values.bytes()[(number * self.run_len + from - place) * width..]
                [..(to - from) * width];
            let out = &mut out[(from - start) * width..(to - start) * width];
            if previous.replace(place) == Some(place) {
                add(dtype, out, values)?
            } else {
                out.copy_from_slice(values)
            }
        }
        // Torch adds the values to zeros, which turns -0 into 0.
        if dtype.is_float() && !dtype.is_float8() {
            let is_negative_zero = |number: &&mut [u8]| {
                number[width - 1] == 0x80 && number[..width - 1].iter().all(|&byte| byte == 0)
            };
            out.chunks_mut(width)
                .filter(is_negative_zero)
                .for_each(|number| number.fill(0));
        }
        Ok(())
    }
}

/// Entries with the same index add up.
fn add(dtype: DType, sums: &mut [u8], values: &[u8]) -> Result<()> {
    let number = dtype.component();
    for (sum, value) in sums
        .chunks_mut(number.size())
        .zip(values.chunks(number.size()))
    {
        if number.is_float() && !number.is_float8() {
            let (mut a, mut b) = ([0.0], [0.0]);
            cast::widen(number, sum, &mut a);
            cast::widen(number, value, &mut b);
            cast::narrow(&[a[0] + b[0]], number, sum)?;
        } else if number.kind() == Kind::Bool {
            sum[0] |= value[0];
        } else if number.is_integer() {
            let (mut a, mut b) = ([0], [0]);
            cast::widen_integers(number, sum, &mut a);
            cast::widen_integers(number, value, &mut b);
            sum.copy_from_slice(&(a[0] + b[0]).to_le_bytes()[..number.size()]);
        } else {
            return Err(error!(
                Unsupported,
                "repeated entries of a sparse {dtype} tensor cannot be added"
            ));
        }
    }
    Ok(())
}

fn corrupt() -> Error {
    error!(
        Damaged,
        "corrupt sparse tensor: its indices, values and shape disagree"
    )
}

/// The parts are held in memory, so they may not be broadcast far beyond what the file holds.
fn stored(part: &Tensor) -> Result<&Tensor> {
    let held = part.storage().map_or(u64::MAX, |storage| {
        crate::limits::inflated_record(storage.len)
    });
    if part.byte_len() as u64 > held {
        Err(corrupt())
    } else {
        Ok(part)
    }
}

fn read_indices(tensor: &Tensor) -> Result<Vec<usize>> {
    let indices = Reader::read_serially(stored(tensor)?, DType::I64)?.into_vec::<i64>();
    indices
        .into_iter()
        .map(|index| usize::try_from(index).map_err(|_| corrupt()))
        .collect()
}

fn coordinate_runs(coordinates: &Tensor, dense: &Layout) -> Result<(Vec<usize>, usize)> {
    let &[rank, entries] = coordinates.shape() else {
        return Err(corrupt());
    };
    let run_len = dense
        .shape
        .get(rank..)
        .ok_or_else(corrupt)?
        .iter()
        .product();
    let indices = read_indices(coordinates)?;
    let mut starts = zeroed::<usize>(if rank == 0 {
        entries.min(1 << 20)
    } else {
        entries
    })?;
    for (dim, indices) in indices.chunks(entries.max(1)).enumerate() {
        for (start, &index) in starts.iter_mut().zip(indices) {
            *start += Some(index)
                .filter(|&index| index < dense.shape[dim])
                .ok_or_else(corrupt)?
                * dense.strides[dim];
        }
    }
    Ok((starts, run_len))
}

/// Each row of each block is a run.
fn compressed_runs(
    parts: [&Tensor; 3],
    dense: &Layout,
    by_column: bool,
    has_blocks: bool,
) -> Result<(Vec<usize>, usize)> {
    let [starts, plain, values] = parts;
    let (&lines, batch) = starts.shape().split_last().ok_or_else(corrupt)?;
    let (&entries, plain_batch) = plain.shape().split_last().ok_or_else(corrupt)?;
    let Some((dense_batch, &[rows, columns, ref cell @ ..])) =
        dense.shape.split_at_checked(batch.len())
    else {
        return Err(corrupt());
    };
    let block: Dims = if has_blocks {
        stored(values)?
            .shape()
            .iter()
            .skip(batch.len() + 1)
            .take(2)
            .copied()
            .collect()
    } else {
        [1, 1][..].into()
    };
    let [height @ (1..), width @ (1..)] = block[..] else {
        return Err(corrupt());
    };
    if batch != plain_batch
        || batch != dense_batch
        || lines == 0
        || values.count() / height < plain.count()
    {
        return Err(corrupt());
    }
    let (cell, starts, plain) = (
        cell.iter().product::<usize>(),
        read_indices(starts)?,
        read_indices(plain)?,
    );
    let mut places = Vec::new();
    for (matrix, (starts, plain)) in starts
        .chunks(lines)
        .zip(plain.chunks(entries.max(1)))
        .enumerate()
    {
        if starts[0] != 0 || starts[lines - 1] != entries || !starts.is_sorted() {
            return Err(corrupt());
        }
        for (line, bounds) in starts.windows(2).enumerate() {
            for &index in &plain[bounds[0]..bounds[1]] {
                let (row, column) = if by_column {
                    (index, line)
                } else {
                    (line, index)
                };
                if row >= rows / height || column >= columns / width {
                    return Err(corrupt());
                }
                places.extend((0..height).map(|i| {
                    ((matrix * rows + row * height + i) * columns + column * width) * cell
                }));
            }
        }
    }
    Ok((places, width.saturating_mul(cell)))
}
