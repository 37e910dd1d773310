//! Loading without a copy, by mapping the file into memory.

use std::sync::Arc;

use burn::module::Module;
use burn::tensor::{AllocationProperty, Bytes};
use foldhash::HashMap;
use memmap2::Mmap;

use crate::error::{Result, io_error};
use crate::record::Record;
use crate::tensor::{Input, Request};

impl Record {
    /// Like [`load_into`](Self::load_into), but parameters on a CPU device point into a mapping of the file, and the
    /// system reads each page when it is first used.
    ///
    /// That holds for tensors that the file stores in the parameter's dtype and order; the others are read as usual. The
    /// CRCs of mapped tensors are not checked.
    ///
    /// # Safety
    ///
    /// Nothing may write to or truncate the file while the module or any tensor made from it lives. Otherwise the
    /// weights change under the model, which is undefined behaviour, or the process dies of `SIGBUS`. `torch.save` to the
    /// same path does exactly that; replacing the file by a rename is safe.
    pub unsafe fn load_into_mapped<M: Module>(&self, module: M) -> Result<M> {
        let mut mappings = HashMap::<usize, bytes::Bytes>::default();
        self.load(module, &mut |Request { tensor, dtype, .. }| {
            let is_as_stored =
                tensor.dtype == *dtype && dtype.is_float() && tensor.layout.is_contiguous() && tensor.count() > 0;
            let Some(storage) = tensor.storage().filter(|_| is_as_stored) else { return Ok(None) };
            let blob = storage.blob()?;
            let start = blob.start as usize + tensor.layout.offset * dtype.size();
            let (Input::File { handle: Some(file), .. }, 0) = (&*blob.input, start % dtype.size()) else {
                return Ok(None);
            };
            let mapping = match mappings.entry(Arc::as_ptr(&blob.input).addr()) {
                std::collections::hash_map::Entry::Occupied(known) => known.into_mut(),
                std::collections::hash_map::Entry::Vacant(place) => {
                    // SAFETY: the caller promises that the file does not change while the mapping lives.
                    let mapping = unsafe { Mmap::map(file) }.map_err(io_error)?;
                    blob.input.check_unchanged()?;
                    place.insert(bytes::Bytes::from_owner(mapping))
                }
            };
            Ok(Some(Bytes::from_shared(mapping.slice(start..start + tensor.byte_len()), AllocationProperty::Other)))
        })
    }
}
