//! Loading without a copy, by mapping the file into memory.

use std::collections::hash_map::Entry;
use std::fs::File;
use std::sync::Arc;

use burn::module::Module;
use burn::tensor::{AllocationProperty, Bytes};
use foldhash::HashMap;
use memmap2::Mmap;

use crate::error::{Result, io_error};
use crate::io::Input;
use crate::read::Request;
use crate::record::Record;
use crate::tensor::{DType, Tensor};

/// The mappings of a load's files. Only the `unsafe` entry point makes one.
pub struct Mappings(HashMap<usize, bytes::Bytes>);

impl Record {
    /// Like [`load_into`](Self::load_into), but parameters on a CPU device point into a mapping of
    /// the file, and the system reads each page when it is first used.
    ///
    /// That holds for floats that the file stores in the parameter's dtype; the others are read as
    /// usual. The CRCs of mapped tensors are not checked.
    ///
    /// A mapped `Linear` weight is a transposed view. Flex copies such a view in every forward pass
    /// in bf16, and in f32 over a `[1, length, width]` input, so give those layers two-dimensional
    /// f32 inputs.
    ///
    /// # Safety
    ///
    /// Nothing may write to or truncate the file while the module or any tensor made from it lives.
    /// Otherwise the weights change under the model, which is undefined behaviour, or the process
    /// dies of `SIGBUS`. `torch.save` to the same path does exactly that; replacing the file by a
    /// rename is safe.
    pub unsafe fn load_into_mapped<M: Module>(&self, module: M) -> Result<M> {
        super::load(&self.0, module, Some(Mappings(HashMap::default())))
    }
}

/// The file and offset of a tensor whose bytes can be used where they lie.
fn locate(tensor: &Tensor, dtype: DType) -> Option<(&Arc<Input>, &File, usize)> {
    let is_as_stored = tensor.dtype == dtype
        && dtype.is_float()
        && tensor.layout.is_contiguous()
        && tensor.count() > 0
        && !tensor.is_remote();
    let blob = tensor.storage().filter(|_| is_as_stored)?.blob().ok()?;
    let start = blob.start as usize + tensor.layout.offset * dtype.size();
    let input = blob.nearest_input();
    let Input::File {
        handle: Some(file), ..
    } = &**input
    else {
        return None;
    };
    start
        .is_multiple_of(dtype.size())
        .then_some((input, file, start))
}

/// Turns a request for a stored matrix's transpose into one for the matrix, and tells if it did.
pub fn swap_to_map(request: &mut Request) -> bool {
    let transposed = request.tensor.transpose();
    let is_worth_it = transposed.shape().len() == 2
        && !request.tensor.layout.is_contiguous()
        && locate(&transposed, request.dtype).is_some();
    if is_worth_it {
        request.tensor = transposed;
    }
    is_worth_it
}

impl Mappings {
    pub fn bytes(&mut self, Request { tensor, dtype, .. }: &Request) -> Result<Option<Bytes>> {
        let Some((input, file, start)) = locate(tensor, *dtype) else {
            return Ok(None);
        };
        let mapping = match self.0.entry(Arc::as_ptr(input).addr()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                // SAFETY: the caller of `load_into_mapped` promises that the file does not change
                // while this lives.
                let mapping = unsafe { Mmap::map(file) }.map_err(io_error)?;
                input.check_unchanged()?;
                place.insert(bytes::Bytes::from_owner(mapping))
            }
        };
        Ok(Some(Bytes::from_shared(
            mapping.slice(start..start + tensor.byte_len()),
            AllocationProperty::Other,
        )))
    }
}
