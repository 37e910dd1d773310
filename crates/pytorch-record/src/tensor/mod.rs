//! A tensor is a description: a dtype, a layout, and a flat array that is either stored or derived from other tensors.
//! Views change only the layout. [`Reader`] is the one routine that turns a description into bytes.

pub mod derived;
mod dtype;
pub mod layout;
pub mod storage;

use std::sync::Arc;

pub use dtype::DType;
pub(crate) use dtype::Kind;

use layout::Block;
pub use layout::{Dims, Layout};
pub use storage::{Storage, check_crc};

use crate::error::{Error, Result, bail};
use crate::io::{Blob, input};
use crate::read::Context;

#[derive(Clone)]
pub struct Tensor {
    pub dtype: DType,
    pub layout: Layout,
    pub source: Source,
    /// A rank's share of a tensor: reading it never reads the rest of the storage just to check a CRC.
    pub is_share: bool,
}

#[derive(Clone)]
pub enum Source {
    Stored(Arc<Storage>),
    Derived(Arc<dyn Derive>),
    Unreadable(Arc<Error>),
}

/// A flat array computed from other tensors, piece by piece.
pub trait Derive: Send + Sync {
    /// Writes the elements from position `start` on.
    fn fill(&self, start: usize, out: &mut [u8], context: Context<'_>) -> Result<()>;
}

/// Equal for exact aliases: the same view of the same storage.
pub type Identity<'a> = (usize, DType, &'a Layout);

impl Tensor {
    /// A view of a storage. One that reaches outside is unreadable.
    pub fn stored(storage: Arc<Storage>, dtype: DType, layout: Layout) -> Result<Self> {
        layout::check_shape(&layout.shape)?;
        if layout.shape.len() != layout.strides.len() {
            bail!(
                Damaged,
                "corrupt tensor: the shape {:?} has the strides {:?}",
                layout.shape,
                layout.strides
            );
        }
        let available = storage.len / dtype.size() as u64;
        if layout.end().is_none_or(|end| end as u64 > available) {
            let Layout {
                shape,
                strides,
                offset,
            } = &layout;
            let error = crate::error::error!(
                Damaged,
                "corrupt tensor: shape {shape:?}, strides {strides:?} and offset {offset} reach outside \
                 its storage of {available} elements"
            );
            return Ok(Self::unreadable(dtype, shape, error));
        }
        Ok(Self {
            dtype,
            layout,
            source: Source::Stored(storage),
            is_share: false,
        })
    }

    /// Elements in C order.
    pub fn from_blob(blob: Blob, dtype: DType, shape: &[usize]) -> Result<Self> {
        layout::check_shape(shape)?;
        Self::stored(Storage::new(blob), dtype, Layout::contiguous(shape))
    }

    pub fn derived(dtype: DType, shape: &[usize], derive: impl Derive + 'static) -> Self {
        Self {
            dtype,
            layout: Layout::contiguous(shape),
            source: Source::Derived(Arc::new(derive)),
            is_share: false,
        }
    }

    /// A tensor that fails only a caller who reads it.
    pub fn unreadable(dtype: DType, shape: &[usize], error: Error) -> Self {
        Self {
            dtype,
            layout: Layout::contiguous(shape),
            source: Source::Unreadable(Arc::new(error)),
            is_share: false,
        }
    }

    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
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

    /// Why the tensor cannot be read, if that is known without trying.
    pub fn problem(&self) -> Option<&Error> {
        if let Source::Unreadable(error) = &self.source {
            Some(error)
        } else {
            None
        }
    }

    pub fn storage(&self) -> Option<&Arc<Storage>> {
        if let Source::Stored(storage) = &self.source {
            Some(storage)
        } else {
            None
        }
    }

    pub fn identity(&self) -> Identity<'_> {
        let address = match &self.source {
            Source::Stored(storage) => Arc::as_ptr(storage).addr(),
            Source::Derived(derive) => Arc::as_ptr(derive).addr(),
            Source::Unreadable(error) => Arc::as_ptr(error).addr(),
        };
        (address, self.dtype, &self.layout)
    }

    pub fn block(&self, block: &Block) -> Self {
        self.with_layout(self.layout.block(block))
    }

    pub fn narrow(&self, dim: usize, start: usize, len: usize) -> Self {
        let mut block = Block {
            corner: smallvec::smallvec![0; self.shape().len()],
            shape: self.layout.shape.clone(),
        };
        (block.corner[dim], block.shape[dim]) = (start, len);
        self.block(&block)
    }

    pub fn permute(&self, order: &[usize]) -> Self {
        self.with_layout(self.layout.permute(order))
    }

    /// Reverses the dimensions.
    pub fn transpose(&self) -> Self {
        self.permute(&(0..self.shape().len()).rev().collect::<Dims>())
    }

    /// The same elements in C order under a shape of the same size.
    pub fn reshape(&self, shape: &[usize]) -> Self {
        if self.layout.is_contiguous() {
            self.with_layout(Layout {
                offset: self.layout.offset,
                ..Layout::contiguous(shape)
            })
        } else {
            derived::copied(self, self.dtype).reshape(shape)
        }
    }

    fn with_layout(&self, layout: Layout) -> Self {
        Self {
            dtype: self.dtype,
            layout,
            source: self.source.clone(),
            is_share: self.is_share,
        }
    }
}
