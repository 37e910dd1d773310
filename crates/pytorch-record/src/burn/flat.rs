//! A tensor on its device, as a vector of any kind, since ranks are known only while mapping.

use std::any::Any;

use burn::tensor::kind::Basic;
use burn::tensor::{Bool, Bytes, DType, Device, Int, Tensor, Transaction};

use super::tensors::upload;

#[derive(Clone)]
pub enum Flat {
    Float(Tensor<1>),
    Int(Tensor<1, Int>),
    Bool(Tensor<1, Bool>),
}

impl Flat {
    pub fn new(bytes: Bytes, dtype: DType, device: &Device) -> Self {
        let shape = &[bytes.len() / dtype.size()];
        match dtype {
            _ if dtype.is_float() => Self::Float(upload(bytes, shape, dtype, device)),
            _ if dtype.is_bool() => Self::Bool(upload(bytes, shape, dtype, device)),
            _ => Self::Int(upload(bytes, shape, dtype, device)),
        }
    }

    /// Of any content.
    pub fn empty(len: usize, dtype: DType, device: &Device) -> Self {
        match dtype {
            _ if dtype.is_float() => Self::Float(Tensor::empty([len], (device, dtype))),
            _ if dtype.is_bool() => Self::Bool(Tensor::empty([len], device)),
            _ => Self::Int(Tensor::empty([len], (device, dtype))),
        }
    }

    /// Writes `piece`, in this one's dtype, from `start` on. That is in place if nothing else holds
    /// this tensor.
    pub fn with_piece(self, start: usize, piece: Self) -> Self {
        fn assign<K: Basic>(
            whole: Tensor<1, K>,
            start: usize,
            piece: Tensor<1, K>,
        ) -> Tensor<1, K> {
            let [len] = piece.dims();
            whole.slice_assign(start..start + len, piece)
        }
        match (self, piece) {
            (Self::Float(whole), Self::Float(piece)) => {
                let piece = piece.cast(whole.dtype());
                Self::Float(assign(whole, start, piece))
            }
            (Self::Int(whole), Self::Int(piece)) => Self::Int(assign(whole, start, piece)),
            (Self::Bool(whole), Self::Bool(piece)) => Self::Bool(assign(whole, start, piece)),
            _ => unreachable!("a piece has the kind of its tensor"),
        }
    }

    /// Adds a few of its elements to what is read back.
    pub fn add_sample(&self, samples: Transaction) -> Transaction {
        /// A slice that leaves out a multiple of this many elements needs no kernel.
        const ALIGNMENT: usize = 512;
        fn sample<K: Basic>(tensor: &Tensor<1, K>) -> Tensor<1, K> {
            let [len] = tensor.dims();
            tensor.clone().narrow(0, 0, (len - 1) % ALIGNMENT + 1)
        }
        match self {
            Self::Float(tensor) => samples.register(sample(tensor)),
            Self::Int(tensor) => samples.register(sample(tensor)),
            Self::Bool(tensor) => samples.register(sample(tensor)),
        }
    }

    /// `None` if it is of another kind.
    pub fn of_kind<K: Basic + 'static>(&self) -> Option<&Tensor<1, K>> {
        let tensor: &dyn Any = match self {
            Self::Float(tensor) => tensor,
            Self::Int(tensor) => tensor,
            Self::Bool(tensor) => tensor,
        };
        tensor.downcast_ref()
    }
}
