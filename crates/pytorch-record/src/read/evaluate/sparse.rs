//! Sparse tensors, as dense ones.

use crate::error::{Error, Result, error};
use crate::io::zeroed;
use crate::read::{Buffer, Reader, cast};
use crate::tensor::expression::{CompressedIndices, SparseIndices};
use crate::tensor::{DType, Dims, Kind, Layout, Tensor};

/// A sparse tensor's values, and where each run of `run_len` of them goes.
pub struct Runs {
    run_len: usize,
    /// Sorted.
    runs: Vec<Run>,
    values: Buffer,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Run {
    /// Its position in the dense tensor.
    place: usize,
    /// Its rank among the runs of the values.
    number: usize,
}

/// The dense position of each run, in the order of the values.
struct Places {
    starts: Vec<usize>,
    run_len: usize,
}

impl Runs {
    pub fn locate(indices: &SparseIndices, values: &Tensor, shape: &[usize]) -> Result<Self> {
        let dense = Layout::contiguous(shape);
        let Places { starts, run_len } = match indices {
            SparseIndices::Coordinates(coordinates) => coordinate_places(coordinates, &dense)?,
            SparseIndices::Compressed(indices) => compressed_places(indices, values, &dense)?,
        };
        if starts.len().checked_mul(run_len) != Some(values.count()) {
            return Err(corrupt());
        }
        let numbered = starts.into_iter().enumerate();
        let mut runs: Vec<_> = numbered
            .map(|(number, place)| Run { place, number })
            .collect();
        runs.sort_unstable();
        let values = Reader::read_serially(stored(values)?, values.dtype)?;
        Ok(Self {
            run_len,
            runs,
            values,
        })
    }

    pub fn fill(&self, dtype: DType, start: usize, out: &mut [u8]) -> Result<()> {
        let width = dtype.size();
        let end = start + out.len() / width;
        out.fill(0);
        let first = self
            .runs
            .partition_point(|run| run.place + self.run_len <= start);
        let mut previous_place = None;
        for run in self.runs[first..].iter().take_while(|run| run.place < end) {
            let from = run.place.max(start);
            let len = (run.place + self.run_len).min(end) - from;
            let first_value = run.number * self.run_len + from - run.place;
            let values = &self.values.bytes()[first_value * width..][..len * width];
            let out = &mut out[(from - start) * width..][..len * width];
            if previous_place == Some(run.place) {
                add(dtype, out, values)?;
            } else {
                out.copy_from_slice(values);
            }
            previous_place = Some(run.place);
        }
        // Torch adds the values to zeros, which turns -0 into 0.
        if dtype.is_wide_float() {
            for number in out.chunks_mut(width) {
                if number[width - 1] == 0x80 && number[..width - 1].iter().all(|&byte| byte == 0) {
                    number.fill(0);
                }
            }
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
        if number.is_wide_float() {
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

fn coordinate_places(coordinates: &Tensor, dense: &Layout) -> Result<Places> {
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
            if index >= dense.shape[dim] {
                return Err(corrupt());
            }
            *start += index * dense.strides[dim];
        }
    }
    Ok(Places { starts, run_len })
}

/// Each row of each block is a run.
fn compressed_places(
    indices: &CompressedIndices,
    values: &Tensor,
    dense: &Layout,
) -> Result<Places> {
    let &CompressedIndices {
        ref starts,
        ref plain,
        by_column,
        has_blocks,
    } = indices;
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
    let cell: usize = cell.iter().product();
    let starts = read_indices(starts)?;
    let plain = read_indices(plain)?;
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
    Ok(Places {
        starts: places,
        run_len: width.saturating_mul(cell),
    })
}
