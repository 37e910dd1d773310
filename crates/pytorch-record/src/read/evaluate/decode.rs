//! Unpacks and dequantizes a piece. Its scales are read with it, so nothing large is kept.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::Piece;
use crate::error::{Result, bail};
use crate::read::Reader;
use crate::read::raw::simd::{self, vectorized};
use crate::tensor::decoding::{Decoding, Direction, Fields, Packing, Zeros};
use crate::tensor::expression::Derived;
use crate::tensor::{DType, Tensor};

/// What is small, and the same for every piece.
struct Shared {
    table: Option<Vec<f32>>,
    /// `None` where they follow each other, as they mostly do.
    groups: Option<Vec<u32>>,
    divisor: f32,
}

/// The zeros and factors of a run of blocks, in the C order of their grid.
struct Terms {
    first: usize,
    zeros: Vec<f32>,
    factors: Vec<f32>,
}

/// A part of one row.
struct Run {
    row: usize,
    columns: Range<usize>,
}

fn runs(positions: Range<usize>, row_len: usize) -> impl Iterator<Item = Run> {
    (positions.start / row_len..positions.end.div_ceil(row_len)).map(move |row| {
        let start = row * row_len;
        Run {
            row,
            columns: positions.start.saturating_sub(start)..row_len.min(positions.end - start),
        }
    })
}

impl Piece<'_> {
    pub(super) fn unpack(&mut self, packing: &Packing) -> Result<()> {
        match packing.direction {
            _ if self.out.is_empty() => Ok(()),
            Direction::DownColumns(fields) => self.unpack_columns(packing, fields),
            _ => self.unpack_rows(packing),
        }
    }

    fn unpack_rows(&mut self, packing: &Packing) -> Result<()> {
        let (context, words, per_word) = (self.context, &packing.words, packing.fields_per_word());
        let (first, lead) = (self.start / per_word, self.start % per_word);
        let count = (lead + self.out.len()).div_ceil(per_word);
        context.with_scratch(count * words.dtype.size(), |bytes| {
            context.read(words, first, words.dtype, bytes)?;
            if count * per_word == self.out.len() {
                split_bytes(bytes, packing, self.out);
            } else {
                context.with_scratch(count * per_word, |fields| {
                    split_bytes(bytes, packing, fields);
                    self.out.copy_from_slice(&fields[lead..][..self.out.len()]);
                });
            }
            Ok(())
        })
    }

    fn unpack_columns(&mut self, packing: &Packing, fields: Fields) -> Result<()> {
        let (context, per_word, row_len) = (
            self.context,
            packing.fields_per_word(),
            packing.words.shape()[1],
        );
        let runs: Vec<_> = runs(self.start..self.start + self.out.len(), row_len).collect();
        let wanted = match &runs[..] {
            [Run { row, columns }] => {
                row / per_word * row_len + columns.start..row / per_word * row_len + columns.end
            }
            _ => {
                runs[0].row / per_word * row_len
                    ..(runs[runs.len() - 1].row / per_word + 1) * row_len
            }
        };
        let mask = (1u32 << packing.bits) - 1;
        let ones = if fields == Fields::LessOne {
            u32::MAX / mask
        } else {
            0
        };
        context.with_scratch(wanted.len() * size_of::<u32>(), |bytes| {
            let own = (self.start + self.out.len()) / per_word - self.start / per_word;
            context.read_overlapping(
                &packing.words,
                wanted.start,
                packing.words.dtype,
                bytes,
                own,
            )?;
            let mut out = &mut *self.out;
            for Run { row, columns } in runs {
                let place = row % per_word;
                let field = if fields == Fields::EvensFirst {
                    place / 2 + place % 2 * (per_word / 2)
                } else {
                    place
                };
                let words: &[u32] =
                    &cast_slice(bytes)[row / per_word * row_len + columns.start - wanted.start..];
                let part = out
                    .split_off_mut(..columns.len())
                    .expect("the runs cover the piece");
                let shift = field * packing.bits;
                vectorized(|| {
                    for (code, word) in part.iter_mut().zip(words) {
                        *code = (word.wrapping_add(ones) >> shift & mask) as u8;
                    }
                });
            }
            Ok(())
        })
    }

    pub(super) fn decode(&mut self, derived: &Derived, decoding: &Decoding) -> Result<()> {
        if self.out.is_empty() {
            return Ok(());
        }
        let shared = derived.prepared(|| Shared::read(decoding))?;
        match &shared.table {
            Some(table) => self.look_up(&decoding.codes, table)?,
            None => self.read(&decoding.codes)?,
        }
        let ([height, width], row_len) = (decoding.block, derived.shape[1]);
        let blocks_in_row = row_len.div_ceil(width);
        let positions = self.start..self.start + self.count();
        let row_of_blocks = |position: usize| position / row_len / height * blocks_in_row;
        let blocks = match (height, &shared.groups) {
            (1, None) => {
                let block = |position| row_of_blocks(position) + position % row_len / width;
                block(positions.start)..block(positions.end - 1) + 1
            }
            _ => row_of_blocks(positions.start)..row_of_blocks(positions.end - 1) + blocks_in_row,
        };
        let terms = self.read_terms(decoding, blocks, shared.divisor)?;
        let mut out: &mut [f32] = cast_slice_mut(self.out);
        for Run { row, columns } in runs(positions, row_len) {
            let values = out
                .split_off_mut(..columns.len())
                .expect("the runs cover the piece");
            let first_of_row = row / height * blocks_in_row;
            match &shared.groups {
                Some(groups) => terms.apply_scattered(first_of_row, &groups[columns], values),
                None => terms.apply(
                    first_of_row + columns.start / width,
                    width - columns.start % width,
                    width,
                    values,
                ),
            }
        }
        Ok(())
    }

    fn look_up(&mut self, codes: &Tensor, table: &[f32]) -> Result<()> {
        let context = self.context;
        context.with_scratch(self.count(), |bytes| {
            context.read(codes, self.start, DType::U8, bytes)?;
            let out: &mut [f32] = cast_slice_mut(self.out);
            match table.try_into() {
                Ok(sixteen) => simd::look_up(bytes, sixteen, out),
                Err(_) => out
                    .iter_mut()
                    .zip(bytes)
                    .for_each(|(value, code)| *value = table[usize::from(*code)]),
            }
            Ok(())
        })
    }

    fn read_terms(&self, decoding: &Decoding, blocks: Range<usize>, divisor: f32) -> Result<Terms> {
        let read = |tensor: &Tensor| {
            let mut values = vec![0f32; blocks.len()];
            self.context
                .read(
                    tensor,
                    blocks.start,
                    DType::F32,
                    cast_slice_mut(&mut values),
                )
                .map(|()| values)
        };
        let mut factors = read(&decoding.factors)?;
        if decoding.divisor.is_some() {
            factors.iter_mut().for_each(|factor| *factor /= divisor);
        }
        let zeros = match &decoding.zeros {
            Zeros::All(zero) => vec![*zero; blocks.len()],
            Zeros::ByBlock(zeros) => read(zeros)?,
        };
        Ok(Terms {
            first: blocks.start,
            zeros,
            factors,
        })
    }
}

fn split_bytes(bytes: &[u8], packing: &Packing, out: &mut [u8]) {
    fn each<const N: usize>(bytes: &[u8], out: &mut [u8], split: impl Fn(u8) -> [u8; N]) {
        vectorized(|| {
            out.as_chunks_mut()
                .0
                .iter_mut()
                .zip(bytes)
                .for_each(|(fields, &byte)| *fields = split(byte))
        });
    }
    match (packing.bits, packing.direction) {
        (2, _) => each(bytes, out, |byte| {
            [byte & 3, byte >> 2 & 3, byte >> 4 & 3, byte >> 6]
        }),
        (4, Direction::HighHalfFirst) => each(bytes, out, |byte| [byte >> 4, byte & 15]),
        (4, _) => each(bytes, out, |byte| [byte & 15, byte >> 4]),
        _ => out.copy_from_slice(bytes),
    }
}

impl Shared {
    fn read(decoding: &Decoding) -> Result<Self> {
        let floats = |tensor: &Tensor| {
            Ok::<Vec<f32>, crate::Error>(Reader::read_serially(tensor, DType::F32)?.into_vec())
        };
        let groups = decoding
            .groups
            .as_ref()
            .map(|groups| Reader::read_serially(groups, DType::U32))
            .transpose()?;
        let groups: Option<Vec<u32>> = groups.map(|groups| groups.into_vec());
        let width = decoding.block[1];
        let count = decoding.codes.shape()[1].div_ceil(width);
        if let Some(group) = groups
            .iter()
            .flatten()
            .find(|&&group| group as usize >= count)
        {
            bail!(
                Damaged,
                "an input belongs to group {group}, but there are only {count}"
            );
        }
        let are_scattered = |groups: &Vec<u32>| {
            groups
                .iter()
                .enumerate()
                .any(|(column, &group)| group as usize != column / width)
        };
        Ok(Self {
            table: decoding.table.as_ref().map(floats).transpose()?,
            groups: groups.filter(are_scattered),
            divisor: decoding
                .divisor
                .as_ref()
                .map(floats)
                .transpose()?
                .map_or(1.0, |only| only[0]),
        })
    }
}

impl Terms {
    /// `values` start in `block`, with so many left in it.
    fn apply(&self, block: usize, left: usize, width: usize, values: &mut [f32]) {
        let (head, tail) = values.split_at_mut(left.min(values.len()));
        let mut terms = self.zeros[block - self.first..]
            .iter()
            .zip(&self.factors[block - self.first..]);
        vectorized(
            #[inline(always)]
            || {
                if let Some((&zero, &factor)) = terms.next() {
                    scale(head, zero, factor);
                }
                for (part, (&zero, &factor)) in tail.chunks_mut(width).zip(terms) {
                    scale(part, zero, factor);
                }
            },
        );
    }

    fn apply_scattered(&self, first_of_row: usize, groups: &[u32], values: &mut [f32]) {
        let (zeros, factors) = (
            &self.zeros[first_of_row - self.first..],
            &self.factors[first_of_row - self.first..],
        );
        for (value, &group) in values.iter_mut().zip(groups) {
            *value = (*value - zeros[group as usize]) * factors[group as usize];
        }
    }
}

/// In whole vectors, since a block may be too short for the compiler's unrolled loop.
#[inline(always)]
fn scale(values: &mut [f32], zero: f32, factor: f32) {
    let (vectors, rest) = values.as_chunks_mut::<16>();
    for vector in vectors {
        *vector = vector.map(|value| (value - zero) * factor);
    }
    for value in rest {
        *value = (*value - zero) * factor;
    }
}
