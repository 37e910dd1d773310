//! Computes one piece of a derived tensor.

pub mod arithmetic;
mod decode;
mod sparse;

use super::raw::transfer::Transfer;
use super::{Context, cast};
use crate::error::{Result, bail};
use crate::tensor::expression::{Derived, Fixup, Operation, Twin};
use crate::tensor::layout::coordinates;
use crate::tensor::{DType, Kind, Layout, Tensor, Tiles};

/// A run of a derived array's elements, to be filled.
pub struct Piece<'a> {
    pub context: Context<'a>,
    /// The position of its first element.
    pub start: usize,
    /// The array's own, unless the array is unrounded.
    pub dtype: DType,
    pub out: &'a mut [u8],
}

impl Piece<'_> {
    pub fn evaluate(&mut self, derived: &Derived) -> Result<()> {
        match &derived.operation {
            Operation::Packed(input) | Operation::Shared(input) | Operation::Cast(input) => {
                self.read(input)
            }
            Operation::Fixed { input, fixup } => {
                self.read(input)?;
                fix_up(*fixup, self.dtype, self.out);
                Ok(())
            }
            Operation::Tiled(tiles) => self.assemble(&derived.shape, tiles),
            Operation::Scaled { values, scales } => self.scale(derived, values, scales),
            Operation::Unpacked(packing) => self.unpack(packing),
            Operation::Decoded(decoding) => self.decode(derived, decoding),
            Operation::WeightNorm {
                gain,
                direction,
                block,
            } => self.normalize(derived, gain, direction, block),
            Operation::SpectralNorm(norm) => self.divide_by_spectral_norm(derived, norm),
            Operation::Affine {
                input,
                factor,
                offset,
            } => self.map_values(input, |value| value * factor + offset),
            Operation::Masked { values, mask } => self.mask(values, mask),
            Operation::LowRank(update) => self.add_product(derived, update),
            Operation::Densified { indices, values } => {
                let runs =
                    derived.prepared(|| sparse::Runs::locate(indices, values, &derived.shape))?;
                runs.fill(self.dtype, self.start, self.out)
            }
            Operation::Agreed { first, twins } => {
                self.read(first)?;
                twins.iter().try_for_each(|twin| self.compare_with(twin))
            }
            Operation::Held(held) => held.on_host()?.read(self.start, self.out),
            Operation::Unopened { file, open } => {
                self.read(derived.prepared(|| as_described(open(file)?, derived))?)
            }
        }
    }

    fn count(&self) -> usize {
        self.out.len() / self.dtype.size()
    }

    fn read(&mut self, tensor: &Tensor) -> Result<()> {
        self.context.read(tensor, self.start, self.dtype, self.out)
    }

    fn assemble(&mut self, shape: &[usize], tiles: &Tiles) -> Result<()> {
        let run = Layout {
            offset: self.start,
            ..Layout::contiguous(&[self.count()])
        };
        let run = Transfer::new(self.out, self.dtype.size(), &run);
        self.context.copy_run(tiles, shape, self.dtype, run)
    }

    fn compare_with(&self, Twin { tensor, claim }: &Twin) -> Result<()> {
        self.context.with_scratch(self.out.len(), |theirs| {
            self.context.read(tensor, self.start, self.dtype, theirs)?;
            if self.out == theirs {
                return Ok(());
            }
            let equal_bytes = self
                .out
                .iter()
                .zip(theirs)
                .take_while(|(a, b)| a == b)
                .count();
            let index = coordinates(tensor.shape(), self.start + equal_bytes / self.dtype.size());
            bail!(
                Misfit,
                "{claim}, but their stored values differ at {index:?}"
            )
        })
    }

    /// Reads the piece from `source` as `f64`, lets `change` work on each run within a row, and
    /// rounds the result. `change` also gets the position of its run.
    fn map_rows(
        &mut self,
        source: &Tensor,
        mut change: impl FnMut(usize, &mut [f64]),
    ) -> Result<()> {
        let (context, start, count) = (self.context, self.start, self.count());
        let from = source.fetched_as(DType::F64);
        let row_len = source.shape().last().copied().unwrap_or(1);
        context.with_scratch(count * from.size(), |stored| {
            context.read(source, start, from, stored)?;
            let mut stage = vec![0f64; cast::STAGE];
            let mut done = 0;
            while done < count {
                let left_in_row = row_len - (start + done) % row_len;
                let len = (count - done).min(cast::STAGE).min(left_in_row);
                let bytes_of = |dtype: DType| done * dtype.size()..(done + len) * dtype.size();
                let run = &mut stage[..len];
                cast::widen(from, &stored[bytes_of(from)], run);
                change(start + done, run);
                cast::narrow(run, self.dtype, &mut self.out[bytes_of(self.dtype)])?;
                done += len;
            }
            Ok(())
        })
    }
}

fn as_described(tensor: Tensor, Derived { dtype, shape, .. }: &Derived) -> Result<Tensor> {
    if tensor.dtype != *dtype || tensor.shape() != &shape[..] {
        bail!(
            Damaged,
            "corrupt checkpoint: a chunk is not the {shape:?} {dtype} that its metadata says"
        );
    }
    Ok(tensor)
}

fn fix_up(fixup: Fixup, dtype: DType, elements: &mut [u8]) {
    let width = dtype.component().size();
    let numbers = elements.chunks_exact_mut(width);
    let flip_sign = |number: &mut [u8]| number[width - 1] ^= 0x80;
    let negate_integer = |number: &mut [u8]| {
        let mut wide = [0; 8];
        wide[..width].copy_from_slice(number);
        let negated = u64::from_le_bytes(wide).wrapping_neg();
        number.copy_from_slice(&negated.to_le_bytes()[..width]);
    };
    match (fixup, dtype.kind()) {
        (Fixup::SwapBytes, _) => numbers.for_each(<[u8]>::reverse),
        (Fixup::Conjugate, Kind::Complex) => numbers.skip(1).step_by(2).for_each(flip_sign),
        (Fixup::Conjugate, _) => {}
        (Fixup::Negate, Kind::Float | Kind::Complex) => numbers.for_each(flip_sign),
        (Fixup::Negate, _) => numbers.for_each(negate_integer),
    }
}
