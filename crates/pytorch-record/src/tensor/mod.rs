//! A tensor is a description: a dtype, a layout, and a flat array that is either stored or
//! derived from other tensors. Views change only the layout. Nothing here reads a value.

pub mod checksums;
pub mod decoding;
mod dtype;
pub mod expression;
pub mod footprint;
pub mod held;
pub mod layout;
pub mod order;
mod storage;
mod tiles;

use std::sync::Arc;

pub use checksums::check_crc;
pub use dtype::DType;
pub(crate) use dtype::Kind;
use expression::{Derived, Operation};
use layout::Block;
pub use layout::{Dims, Layout};
pub use storage::{Frame, Framing, Storage};
pub use tiles::{Tile, Tiles, covers_once};

use crate::error::{Error, Result, bail, error};
use crate::io::{Blob, input};

#[derive(Clone)]
pub struct Tensor {
    pub dtype: DType,
    pub layout: Layout,
    pub source: Source,
    /// A rank's share of a tensor: reading it never reads the rest of the storage just to check
    /// a CRC.
    pub is_share: bool,
}

/// The flat array that a tensor is a view of.
#[derive(Clone)]
pub enum Source {
    Stored(Arc<Storage>),
    Derived(Arc<Derived>),
    Unreadable(Arc<Error>),
}

/// Equal for exact aliases: the same view of the same array.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Identity<'a> {
    /// The array's address.
    pub array: usize,
    dtype: DType,
    layout: &'a Layout,
}

/// A key with its shape and dtype.
#[derive(Debug, Clone, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct TensorInfo {
    /// The tensor's key, or a parameter's path.
    pub key: String,
    /// Its shape.
    pub shape: Vec<usize>,
    /// Its dtype.
    pub dtype: DType,
}

impl Tensor {
    /// A view of a storage. One that reaches outside is unreadable.
    pub fn stored(storage: Arc<Storage>, dtype: DType, layout: Layout) -> Result<Self> {
        let Layout {
            shape,
            strides,
            offset,
        } = &layout;
        layout::check_shape(shape)?;
        if shape.len() != strides.len() {
            bail!(
                Damaged,
                "corrupt tensor: the shape {shape:?} has the strides {strides:?}"
            );
        }
        let available = storage.len / dtype.size() as u64;
        if layout.end().is_none_or(|end| end as u64 > available) {
            let error = error!(
                Damaged,
                "corrupt tensor: shape {shape:?}, strides {strides:?} and offset {offset} reach \
                 outside its storage of {available} elements"
            );
            return Ok(Self::unreadable(dtype, shape, error));
        }
        Ok(Self::new(dtype, layout, Source::Stored(storage)))
    }

    /// Elements in C order.
    pub fn from_blob(blob: Blob, dtype: DType, shape: &[usize]) -> Result<Self> {
        layout::check_shape(shape)?;
        Self::stored(Storage::new(blob), dtype, Layout::contiguous(shape))
    }

    /// Little-endian elements in C order.
    pub fn from_bytes(bytes: Vec<u8>, dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::from_blob(Blob::memory(Arc::new(bytes)), dtype, shape)
    }

    /// One value everywhere.
    pub fn constant(value: f32, shape: &[usize]) -> Self {
        let storage = Storage::new(Blob::memory(Arc::new(value.to_le_bytes())));
        let layout = Layout {
            shape: shape.into(),
            strides: smallvec::smallvec![0; shape.len()],
            offset: 0,
        };
        Self::new(DType::F32, layout, Source::Stored(storage))
    }

    /// A tensor that fails only a caller who reads it.
    pub fn unreadable(dtype: DType, shape: &[usize], error: Error) -> Self {
        Self::new(
            dtype,
            Layout::contiguous(shape),
            Source::Unreadable(Arc::new(error)),
        )
    }

    /// What an operation gives. It is unreadable if an input is, or if it lies too deep.
    fn derived(dtype: DType, shape: &[usize], operation: Operation) -> Self {
        match Derived::new(operation, dtype, shape) {
            Ok(derived) => Self::new(
                dtype,
                Layout::contiguous(shape),
                Source::Derived(Arc::new(derived)),
            ),
            Err(error) => Self::unreadable(dtype, shape, error),
        }
    }

    fn new(dtype: DType, layout: Layout, source: Source) -> Self {
        Self {
            dtype,
            layout,
            source,
            is_share: false,
        }
    }

    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    pub fn info(&self, key: &str) -> TensorInfo {
        TensorInfo {
            key: key.into(),
            shape: self.shape().into(),
            dtype: self.dtype,
        }
    }

    pub fn count(&self) -> usize {
        self.layout.count()
    }

    pub fn byte_len(&self) -> usize {
        self.count() * self.dtype.size()
    }

    /// Whether reading it is worth fetching its neighbours too.
    pub fn is_small(&self) -> bool {
        self.byte_len() < input::SMALL_READ && self.storage().is_some() && !self.is_share
    }

    /// Fails with its [`problem`](Self::problem), under `key`.
    pub fn check_readable(&self, key: &str) -> Result<()> {
        self.problem()
            .map_or(Ok(()), |problem| Err(problem.clone().within(key)))
    }

    /// Why the tensor cannot be read, if that is known without trying.
    pub fn problem(&self) -> Option<&Error> {
        match &self.source {
            Source::Unreadable(error) => Some(error),
            _ => None,
        }
    }

    pub fn storage(&self) -> Option<&Arc<Storage>> {
        match &self.source {
            Source::Stored(storage) => Some(storage),
            _ => None,
        }
    }

    pub fn derivation(&self) -> Option<&Derived> {
        match &self.source {
            Source::Derived(derived) => Some(derived),
            _ => None,
        }
    }

    /// The dtype in which to fetch the array for a caller who wants `wanted`. Arithmetic rounds
    /// once, to the caller's floats, so that a small update to bf16 weights survives in f32.
    pub fn fetched_as(&self, wanted: DType) -> DType {
        let is_unrounded = self
            .derivation()
            .is_some_and(|derived| derived.is_unrounded);
        if is_unrounded && wanted.is_wide_float() {
            wanted
        } else {
            self.dtype
        }
    }

    pub fn identity(&self) -> Identity<'_> {
        let array = match &self.source {
            Source::Stored(storage) => Arc::as_ptr(storage).addr(),
            Source::Derived(derived) => Arc::as_ptr(derived).addr(),
            Source::Unreadable(error) => Arc::as_ptr(error).addr(),
        };
        Identity {
            array,
            dtype: self.dtype,
            layout: &self.layout,
        }
    }

    pub fn block(&self, block: &Block) -> Self {
        self.with_layout(self.layout.block(block))
    }

    pub fn narrow(&self, dim: usize, start: usize, len: usize) -> Self {
        let mut block = Block::whole(self.shape());
        block.corner[dim] = start;
        block.shape[dim] = len;
        self.block(&block)
    }

    /// Parts of the given lengths along a dimension, one after the other.
    pub fn split(&self, dim: usize, lengths: &[usize]) -> Vec<Self> {
        let mut parts = Vec::with_capacity(lengths.len());
        let mut start = 0;
        for &len in lengths {
            parts.push(self.narrow(dim, start, len));
            start += len;
        }
        parts
    }

    pub fn permute(&self, order: &[usize]) -> Self {
        self.with_layout(self.layout.permute(order))
    }

    /// Reverses the dimensions.
    pub fn transpose(&self) -> Self {
        let reversed: Dims = (0..self.shape().len()).rev().collect();
        self.permute(&reversed)
    }

    /// The same elements in C order under a shape of the same size.
    pub fn reshape(&self, shape: &[usize]) -> Self {
        if !self.layout.is_contiguous() {
            return Self::derived(self.dtype, shape, Operation::Packed(self.clone()));
        }
        self.with_layout(Layout {
            offset: self.layout.offset,
            ..Layout::contiguous(shape)
        })
    }

    /// A stored tensor's bits as another dtype of the same width.
    pub fn reinterpret(&self, dtype: DType) -> Option<Self> {
        let is_possible = self.storage().is_some() && dtype.size() == self.dtype.size();
        is_possible.then(|| Self {
            dtype,
            ..self.clone()
        })
    }

    /// Another view of the same array.
    pub fn with_layout(&self, layout: Layout) -> Self {
        Self {
            dtype: self.dtype,
            layout,
            source: self.source.clone(),
            is_share: self.is_share,
        }
    }
}
