//! Tensors that are computed from others, as data that can be inspected. `read` evaluates them.

use std::any::Any;
use std::sync::OnceLock;

use super::decoding::{Decoding, Packing, Zeros, block_of_matrix};
use super::held::Held;
use super::layout::check_shape;
use super::{DType, Dims, Layout, Tensor, Tiles};
use crate::error::{Result, bail};
use crate::io::Blob;
use crate::limits;

/// How a flat array is made from other tensors.
pub enum Operation {
    /// A view's elements in C order.
    Packed(Tensor),
    /// The same, for many readers of runs, who share one copy of it if it is stored in another order.
    Shared(Tensor),
    /// The values, rounded to another dtype.
    Cast(Tensor),
    Fixed {
        input: Tensor,
        fixup: Fixup,
    },
    /// Boxes that cover the array once: a concatenation, a stack, or the chunks of ranks.
    Tiled(Tiles),
    /// `(value - zero point) * factor`, block by block.
    Scaled {
        values: Tensor,
        scales: Scales,
    },
    Unpacked(Packing),
    Decoded(Box<Decoding>),
    /// `gain * direction / ‖direction‖`, with one gain and one norm for each block.
    WeightNorm {
        gain: Tensor,
        direction: Tensor,
        block: Dims,
    },
    SpectralNorm(SpectralNorm),
    /// `value * factor + offset`.
    Affine {
        input: Tensor,
        factor: f64,
        offset: f64,
    },
    /// The product of two tensors of one shape.
    Masked {
        values: Tensor,
        mask: Tensor,
    },
    LowRank(LowRank),
    Densified {
        indices: SparseIndices,
        values: Tensor,
    },
    /// The values of `first`. Reading fails where a twin differs from it.
    Agreed {
        first: Tensor,
        twins: Vec<Twin>,
    },
    Held(Held),
    /// The one tensor of a file that is parsed only if it is needed.
    Unopened {
        file: Blob,
        open: fn(&Blob) -> Result<Tensor>,
    },
}

/// An operation's result.
pub struct Derived {
    pub operation: Operation,
    pub dtype: DType,
    pub shape: Dims,
    /// Whether it can give more digits than its dtype holds.
    pub is_unrounded: bool,
    /// Whether a run of its elements comes from long runs of stored ones.
    pub is_in_runs: bool,
    /// Whether any of its bytes lay on a server when it was made.
    pub(super) was_remote: bool,
    /// Operations on the longest way down to a storage, which evaluation follows by recursion.
    depth: usize,
    /// How many stored elements one element takes, at most.
    reads: usize,
    prepared: OnceLock<Result<Box<dyn Any + Send + Sync>>>,
}

/// A change to the stored bits of each element.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Fixup {
    SwapBytes,
    Negate,
    Conjugate,
}

/// One scale for each block of a tensor, in C order.
pub struct Scales {
    /// The size of a block along each dimension.
    pub block: Dims,
    pub factors: Tensor,
    pub zero_points: Option<Tensor>,
    /// Whether to round to f32 before multiplying, as torch does for a tensor with one scale.
    pub in_f32: bool,
}

/// `base + scale * left @ right`, for `[rows, columns]`, `[rows, rank]` and `[rank, columns]`.
pub struct LowRank {
    pub base: Tensor,
    pub left: Tensor,
    pub right: Tensor,
    pub scale: f64,
}

/// `weight / (left · matrix · right)`: the two vectors estimate its largest singular value.
pub struct SpectralNorm {
    pub weight: Tensor,
    /// The weight with a row for each output.
    pub matrix: Tensor,
    pub left: Tensor,
    pub right: Tensor,
}

pub enum SparseIndices {
    /// `[sparse dimensions, entries]`.
    Coordinates(Tensor),
    Compressed(CompressedIndices),
}

/// CSR, CSC, and their forms with blocks. Leading dimensions are batches.
pub struct CompressedIndices {
    pub starts: Tensor,
    pub plain: Tensor,
    pub by_column: bool,
    pub has_blocks: bool,
}

/// A tensor that must equal another.
#[derive(Clone)]
pub struct Twin {
    pub tensor: Tensor,
    /// Why they must be equal, for the error if they are not.
    pub claim: String,
}

impl Operation {
    pub(super) fn inputs(&self) -> Vec<&Tensor> {
        match self {
            Self::Packed(input)
            | Self::Shared(input)
            | Self::Cast(input)
            | Self::Fixed { input, .. } => vec![input],
            Self::Tiled(tiles) => tiles.all().iter().map(|tile| &tile.tensor).collect(),
            Self::Scaled { values, scales } => [values, &scales.factors]
                .into_iter()
                .chain(&scales.zero_points)
                .collect(),
            Self::Unpacked(packing) => vec![&packing.words],
            Self::Decoded(decoding) => decoding.inputs(),
            Self::WeightNorm {
                gain, direction, ..
            } => vec![gain, direction],
            Self::SpectralNorm(norm) => vec![&norm.matrix, &norm.left, &norm.right],
            Self::Affine { input, .. } => vec![input],
            Self::Masked { values, mask } => vec![values, mask],
            Self::LowRank(update) => vec![&update.base, &update.left, &update.right],
            Self::Densified { indices, values } => match indices {
                SparseIndices::Coordinates(coordinates) => vec![coordinates, values],
                SparseIndices::Compressed(indices) => vec![&indices.starts, &indices.plain, values],
            },
            Self::Agreed { first, twins } => twins
                .iter()
                .map(|twin| &twin.tensor)
                .chain([first])
                .collect(),
            Self::Held(_) | Self::Unopened { .. } => Vec::new(),
        }
    }

    /// The input of an operation that does the same to every element, wherever it stands. Such an
    /// operation gives the same before and after any rearrangement.
    pub fn uniform_input(&self) -> Option<&Tensor> {
        match self {
            Self::Packed(input)
            | Self::Cast(input)
            | Self::Fixed { input, .. }
            | Self::Affine { input, .. } => Some(input),
            _ => None,
        }
    }
}

impl SpectralNorm {
    pub fn new(weight: &Tensor, dim: usize, left: &Tensor, right: &Tensor) -> Option<Self> {
        let outputs = weight.shape()[dim];
        let inputs = weight.count().checked_div(outputs)?;
        if left.shape() != [outputs] || right.shape() != [inputs] || !weight.dtype.is_float() {
            return None;
        }
        let others = (0..weight.shape().len()).filter(|&other| other != dim);
        let order: Dims = [dim].into_iter().chain(others).collect();
        Some(Self {
            weight: weight.clone(),
            matrix: weight.permute(&order).reshape(&[outputs, inputs]),
            left: left.clone(),
            right: right.clone(),
        })
    }
}

impl Derived {
    pub(super) fn new(operation: Operation, dtype: DType, shape: &[usize]) -> Result<Self> {
        let inputs = operation.inputs();
        if let Some(problem) = inputs.iter().find_map(|input| input.problem()) {
            return Err(problem.clone());
        }
        let below = || inputs.iter().filter_map(|input| input.derivation());
        let depth = 1 + below().map(|input| input.depth).max().unwrap_or(0);
        let input_reads = inputs
            .iter()
            .map(|input| input.derivation().map_or(1, |input| input.reads));
        let reads = match operation {
            Operation::Tiled(_) => input_reads.max().unwrap_or(1),
            _ => input_reads.sum(),
        };
        if depth > limits::OPERATION_DEPTH {
            bail!(
                Limit,
                "it is computed in a chain of steps that is over the limit of {}",
                limits::OPERATION_DEPTH
            );
        }
        if reads > limits::OPERATION_READS {
            bail!(
                Limit,
                "each of its values is computed from over the limit of {} others",
                limits::OPERATION_READS
            );
        }
        let is_unrounded = match operation {
            Operation::LowRank(_)
            | Operation::WeightNorm { .. }
            | Operation::SpectralNorm(_)
            | Operation::Affine { .. } => true,
            Operation::Packed(_)
            | Operation::Shared(_)
            | Operation::Tiled(_)
            | Operation::Agreed { .. } => below().any(|input| input.is_unrounded),
            _ => false,
        };
        let was_remote = match &operation {
            Operation::Unopened { file, .. } => file.remote().is_some(),
            _ => {
                let is_stored_there = |input: &&Tensor| {
                    input
                        .storage()
                        .is_some_and(|storage| storage.remote().is_some())
                };
                inputs.iter().any(is_stored_there) || below().any(|input| input.was_remote)
            }
        };
        Ok(Self {
            was_remote,
            is_in_runs: operation.is_in_runs(shape),
            operation,
            dtype,
            shape: shape.into(),
            is_unrounded,
            depth,
            reads,
            prepared: OnceLock::new(),
        })
    }

    /// Does to `input` what it does to its [uniform input](Operation::uniform_input).
    pub fn applied_to(&self, input: Tensor) -> Tensor {
        let shape = input.layout.shape.clone();
        let operation = match self.operation {
            Operation::Cast(_) => Operation::Cast(input),
            Operation::Fixed { fixup, .. } => Operation::Fixed { input, fixup },
            Operation::Affine { factor, offset, .. } => Operation::Affine {
                input,
                factor,
                offset,
            },
            _ => Operation::Packed(input),
        };
        Tensor::derived(self.dtype, &shape, operation)
    }

    /// Something small that every piece needs, such as the scales. It is made on first use.
    pub fn prepared<T: Any + Send + Sync>(&self, make: impl FnOnce() -> Result<T>) -> Result<&T> {
        match self.prepared.get_or_init(|| Ok(Box::new(make()?))) {
            Ok(made) => Ok(made.downcast_ref().expect("an operation prepares one type")),
            Err(error) => Err(error.clone()),
        }
    }
}

impl Tensor {
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        self.dtype.check_cast(dtype)?;
        if dtype == self.dtype {
            return Ok(self.clone());
        }
        Ok(Self::derived(
            dtype,
            self.shape(),
            Operation::Cast(self.clone()),
        ))
    }

    /// `torch.unbind`.
    pub fn unstack(&self, dim: usize) -> Vec<Self> {
        /// So few slices may as well each read the whole.
        const FEW: usize = 3;
        let others = (0..self.shape().len()).filter(|&other| other != dim);
        let order: Dims = [dim].into_iter().chain(others).collect();
        let mut slices = self.permute(&order);
        let shape = slices.layout.shape.clone();
        if shape[0] > FEW && !slices.is_in_runs() {
            slices = Self {
                is_share: self.is_share,
                ..Self::derived(self.dtype, &shape, Operation::Shared(slices))
            };
        }
        (0..shape[0])
            .map(|index| slices.narrow(0, index, 1).reshape(&shape[1..]))
            .collect()
    }

    pub fn fixed_up(&self, fixup: Fixup) -> Self {
        let input = self.clone();
        Self::derived(self.dtype, self.shape(), Operation::Fixed { input, fixup })
    }

    /// Quantized values as f32.
    pub fn scaled(&self, scales: Scales) -> Result<Self> {
        let blocks = block_grid(self.shape(), &scales.block).count();
        let has_one_for_each = |terms: &Self| terms.count() == blocks;
        if !has_one_for_each(&scales.factors) || !scales.zero_points.iter().all(has_one_for_each) {
            bail!(
                Damaged,
                "corrupt tensor: {:?} values have {} scales",
                self.shape(),
                scales.factors.count()
            );
        }
        // In f32, the product of two such numbers is rounded only once too.
        let is_narrow = self.dtype.size() == 1
            && scales.factors.dtype.is_float()
            && scales.factors.dtype.size() <= 4;
        if let Some(block) =
            block_of_matrix(self.shape(), &scales.block).filter(|_| is_narrow && self.count() > 0)
        {
            let columns = self.shape()[self.shape().len() - 1];
            let flat = |terms: &Self| terms.reshape(&[blocks]);
            let decoding = Decoding::new(
                self.reshape(&[self.count() / columns, columns]),
                block,
                flat(&scales.factors),
            );
            let zeros = scales
                .zero_points
                .as_ref()
                .map_or(Zeros::All(0.0), |zeros| Zeros::ByBlock(flat(zeros)));
            return Ok(Decoding { zeros, ..decoding }
                .dense()?
                .reshape(self.shape()));
        }
        let values = self.clone();
        Ok(Self::derived(
            DType::F32,
            self.shape(),
            Operation::Scaled { values, scales },
        ))
    }

    /// This direction at the lengths in `gain`. The norm is taken over each dimension in which
    /// `gain` has size 1. `None` if the two do not belong together.
    pub fn with_norm(&self, gain: &Self, dtype: DType) -> Option<Self> {
        if !(gain.dtype.is_float() && self.dtype.is_float()) {
            return None;
        }
        let block = norm_block(self.shape(), gain.shape())?;
        let operation = Operation::WeightNorm {
            gain: gain.clone(),
            direction: self.clone(),
            block,
        };
        Some(Self::derived(dtype, self.shape(), operation))
    }

    /// `None` unless the vectors fit this weight, whose outputs lie along `dim`.
    pub fn over_spectral_norm(&self, dim: usize, left: &Self, right: &Self) -> Option<Self> {
        let norm = SpectralNorm::new(self, dim, left, right)?;
        Some(Self::derived(
            self.dtype.at_least_f32(),
            self.shape(),
            Operation::SpectralNorm(norm),
        ))
    }

    /// The result is at least f32, since 16 bits would lose most of `w` in `1 + w`.
    pub fn affine(&self, factor: f64, offset: f64) -> Result<Self> {
        if !self.dtype.is_float() {
            bail!(
                Usage,
                "{} holds no floats; cast it first, or narrow the pattern",
                self.dtype
            );
        }
        let operation = Operation::Affine {
            input: self.clone(),
            factor,
            offset,
        };
        Ok(Self::derived(
            self.dtype.at_least_f32(),
            self.shape(),
            operation,
        ))
    }

    /// `None` unless the mask has this tensor's shape.
    pub fn masked(&self, mask: &Self) -> Option<Self> {
        if mask.shape() != self.shape() || !self.dtype.is_wide_float() {
            return None;
        }
        let operation = Operation::Masked {
            values: self.clone(),
            mask: mask.clone(),
        };
        Some(Self::derived(self.dtype, self.shape(), operation))
    }

    /// This float tensor, seen as a matrix, plus `scale * left @ right`.
    pub fn plus_product(&self, left: Self, right: Self, scale: f64) -> Self {
        let dtype = if self.dtype.is_float8() {
            DType::F32
        } else {
            self.dtype
        };
        let base = self.reshape(&[left.shape()[0], right.shape()[1]]);
        Self::derived(
            dtype,
            self.shape(),
            Operation::LowRank(LowRank {
                base,
                left,
                right,
                scale,
            }),
        )
    }

    pub fn densified(indices: SparseIndices, values: Self, shape: &[usize]) -> Result<Self> {
        check_shape(shape)?;
        Ok(Self::derived(
            values.dtype,
            shape,
            Operation::Densified { indices, values },
        ))
    }

    /// These values, which each twin must have too.
    pub fn agreeing_with(&self, mut twins: Vec<Twin>) -> Result<Self> {
        twins.retain(|twin| twin.tensor.identity() != self.identity());
        let (dtype, shape) = (self.dtype, self.shape());
        for Twin { tensor, claim } in &twins {
            if tensor.dtype != dtype || tensor.shape() != shape {
                bail!(
                    Misfit,
                    "{claim}, but one is {shape:?} {dtype} and the other {:?} {}",
                    tensor.shape(),
                    tensor.dtype
                );
            }
        }
        if twins.is_empty() {
            return Ok(self.clone());
        }
        let first = self.clone();
        Ok(Self::derived(
            dtype,
            shape,
            Operation::Agreed { first, twins },
        ))
    }

    /// The tensor that `open` finds in `file`, which must have this dtype and shape.
    pub fn unopened(
        dtype: DType,
        shape: &[usize],
        file: Blob,
        open: fn(&Blob) -> Result<Self>,
    ) -> Self {
        Self::derived(dtype, shape, Operation::Unopened { file, open })
    }
}

/// Where each block's scale lies, for blocks of the given size in a tensor of `shape`.
pub fn block_grid(shape: &[usize], block: &[usize]) -> Layout {
    let blocks_along = |(&len, &block): (&usize, &usize)| len.div_ceil(block.max(1)).max(1);
    let counts: Dims = shape.iter().zip(block).map(blocks_along).collect();
    Layout::contiguous(&counts)
}

/// The elements of a direction that share one gain.
pub fn norm_block(direction: &[usize], gain: &[usize]) -> Option<Dims> {
    if gain.iter().all(|&len| len == 1) {
        return Some(direction.into());
    }
    if gain.len() != direction.len() {
        return None;
    }
    let block_len = |(&gains, &len): (&usize, &usize)| match gains {
        _ if gains == len => Some(1),
        1 => Some(len),
        _ => None,
    };
    gain.iter().zip(direction).map(block_len).collect()
}
