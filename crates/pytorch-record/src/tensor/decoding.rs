//! Quantized weights: codes that are packed into words, and the numbers that they stand for.

use super::expression::{Operation, block_grid};
use super::layout::check_shape;
use super::{DType, Tensor};
use crate::error::{Result, bail};

/// Unsigned fields of 2, 4 or 8 bits in a matrix of little-endian words.
pub struct Packing {
    pub words: Tensor,
    pub bits: usize,
    pub direction: Direction,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    /// A word holds neighbours in a row, the first in its lowest bits.
    AlongRows,
    /// The same, but each byte starts with its high half.
    HighHalfFirst,
    /// A 32-bit word holds neighbours in a column.
    DownColumns(Fields),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fields {
    InOrder,
    /// The even rows come first.
    EvensFirst,
    /// One was taken from every field of the word, with borrowing between them.
    LessOne,
}

/// `(table[code] - zero) * factor / divisor`, for a matrix of codes.
pub struct Decoding {
    pub codes: Tensor,
    /// Without one, a code stands for its own value.
    pub table: Option<Tensor>,
    /// The rows and columns that share a zero and a factor.
    pub block: [usize; 2],
    /// For each column, the column of blocks that it belongs to, if those are scattered.
    pub groups: Option<Tensor>,
    pub zeros: Zeros,
    pub factors: Tensor,
    pub divisor: Option<Tensor>,
}

pub enum Zeros {
    All(f32),
    ByBlock(Tensor),
}

impl Packing {
    pub fn fields_per_word(&self) -> usize {
        self.words.dtype.size() * 8 / self.bits
    }

    /// The first rows and columns of the fields, as `u8`. Only the last word may be padded.
    pub fn unpacked(self, wanted: [usize; 2]) -> Result<Tensor> {
        let dim = usize::from(!matches!(self.direction, Direction::DownColumns(_)));
        let mut words = wanted;
        words[dim] = wanted[dim].div_ceil(self.fields_per_word());
        if self.words.shape() != words || (dim == 0 && self.words.dtype.size() != 4) {
            bail!(
                Damaged,
                "{:?} {} are not {wanted:?} packed values of {} bits",
                self.words.shape(),
                self.words.dtype,
                self.bits
            );
        }
        let mut fields = words;
        fields[dim] = words[dim].saturating_mul(self.fields_per_word());
        check_shape(&fields)?;
        Ok(
            Tensor::derived(DType::U8, &fields, Operation::Unpacked(self)).narrow(
                dim,
                0,
                wanted[dim],
            ),
        )
    }
}

impl Decoding {
    /// Codes that stand for themselves, with a factor for each block.
    pub fn new(codes: Tensor, block: [usize; 2], factors: Tensor) -> Self {
        Self {
            codes,
            table: None,
            block: block.map(|len| len.max(1)),
            groups: None,
            zeros: Zeros::All(0.0),
            factors,
            divisor: None,
        }
    }

    pub fn inputs(&self) -> Vec<&Tensor> {
        let zeros = match &self.zeros {
            Zeros::ByBlock(zeros) => Some(zeros),
            Zeros::All(_) => None,
        };
        [&self.codes, &self.factors]
            .into_iter()
            .chain(zeros)
            .chain(&self.table)
            .chain(&self.groups)
            .chain(&self.divisor)
            .collect()
    }

    /// The dense matrix, as f32.
    pub fn dense(self) -> Result<Tensor> {
        let &[rows, columns] = self.codes.shape() else {
            bail!(Damaged, "the codes {:?} are no matrix", self.codes.shape());
        };
        let grid = block_grid(&[rows, columns], &self.block).shape;
        let is_grid = |terms: &Tensor| {
            terms.count() == grid[0] * grid[1]
                && (terms.shape().len() != 2 || grid.contains(&1) || terms.shape() == &grid[..])
        };
        let zeros_fit = match &self.zeros {
            Zeros::ByBlock(zeros) => is_grid(zeros),
            Zeros::All(_) => true,
        };
        if !is_grid(&self.factors) || !self.factors.dtype.is_float() || !zeros_fit {
            bail!(
                Damaged,
                "{:?} values in blocks of {:?} need {grid:?} float scales and zero points, but the scales are {:?} {}",
                [rows, columns],
                self.block,
                self.factors.shape(),
                self.factors.dtype
            );
        }
        let table_fits =
            |table: &Tensor| self.codes.dtype == DType::U8 && [16, 256].contains(&table.count());
        if !self.table.iter().all(table_fits)
            || self.groups.iter().any(|groups| groups.shape() != [columns])
            || self.divisor.iter().any(|divisor| divisor.count() != 1)
        {
            bail!(
                Damaged,
                "a table, the groups or the global scale of {:?} values has the wrong size",
                [rows, columns]
            );
        }
        Ok(Tensor::derived(
            DType::F32,
            &[rows, columns],
            Operation::Decoded(Box::new(self)),
        ))
    }
}

/// The rows and columns of a block, if blocks stay so when all dimensions but the last are made one.
pub fn block_of_matrix(shape: &[usize], block: &[usize]) -> Option<[usize; 2]> {
    let ([outer @ .., rows, _], [outer_block @ .., height, width]) = (shape, block) else {
        return None;
    };
    let is_aligned = outer.is_empty()
        || (outer_block.iter().all(|&len| len == 1) && rows.is_multiple_of(*height));
    is_aligned.then_some([*height, *width])
}
