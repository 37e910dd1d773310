//! The last resort for a tensor that is wanted in runs, and is stored in another order: a copy in
//! its own order, made in one pass. Without it, each run would read a little of every stored row.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use foldhash::HashMap;

use super::Context;
use super::tiling::Tiling;
use crate::error::Result;
use crate::io::{Spool, zeroed};
use crate::sync::lock;
use crate::tensor::{DType, Layout, Tensor};

/// Until it has been asked for one in this many of its elements, a tensor is read where it lies.
const GLIMPSE: usize = 256;
/// Of all copies that are in memory at one time. Further ones go to a temporary file.
const MOST_MEMORY: usize = 128 << 20;

#[derive(Default)]
pub struct Copies {
    in_use: Mutex<HashMap<Key, InUse>>,
    spool: Mutex<Option<Spool>>,
    spool_len: AtomicU64,
    bytes_in_memory: Arc<AtomicUsize>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    array: usize,
    layout: Layout,
    dtypes: [DType; 2],
}

/// A copy is forgotten once as many elements have been read from it as it holds.
struct InUse {
    /// Keeps the array's address from being used again.
    _original: Tensor,
    copy: Option<Arc<Reordered>>,
    elements_left: usize,
}

struct Reordered {
    tensor: OnceLock<Result<Tensor>>,
    /// Or 0, if it is in the file.
    bytes_in_memory: usize,
    all_in_memory: Arc<AtomicUsize>,
}

impl Drop for Reordered {
    fn drop(&mut self) {
        self.all_in_memory.fetch_sub(self.bytes_in_memory, Relaxed);
    }
}

impl Context<'_> {
    /// A contiguous tensor with the same values, for a caller who will read `elements` as `wanted`.
    /// `None` if so little is wanted that a copy would not pay.
    pub(super) fn reordered(
        self,
        tensor: &Tensor,
        wanted: DType,
        elements: usize,
    ) -> Result<Option<Tensor>> {
        let dtype = tensor.fetched_as(wanted);
        let key = Key {
            array: tensor.identity().array,
            layout: tensor.layout.clone(),
            dtypes: [tensor.dtype, dtype],
        };
        let mut in_use = lock(&self.reader.copies.in_use);
        let entry = in_use.entry(key.clone()).or_insert_with(|| InUse {
            _original: tensor.clone(),
            copy: None,
            elements_left: tensor.count(),
        });
        entry.elements_left = entry.elements_left.saturating_sub(elements);
        let is_glimpse = tensor.count() - entry.elements_left < tensor.count() / GLIMPSE;
        let bytes = tensor.count() * dtype.size();
        let copy = (!is_glimpse).then(|| {
            entry
                .copy
                .get_or_insert_with(|| self.reader.copies.plan(bytes))
                .clone()
        });
        if entry.elements_left == 0 {
            in_use.remove(&key);
        }
        drop(in_use);
        let Some(copy) = copy else {
            return Ok(None);
        };
        // Alone, since a thread that waited for others could take up a task that waits for this one.
        let alone = Self {
            is_shared: false,
            ..self
        };
        let make = || match copy.bytes_in_memory > 0 {
            true => alone.copy_in_memory(tensor, dtype),
            false => alone.copy_in_file(tensor, dtype),
        };
        copy.tensor.get_or_init(make).clone().map(Some)
    }

    fn copy_in_memory(self, tensor: &Tensor, dtype: DType) -> Result<Tensor> {
        let mut bytes = zeroed(tensor.count() * dtype.size())?;
        super::raw::pages::prepare(&mut bytes);
        self.for_each_run(tensor, dtype, |position, run| {
            bytes[position..][..run.len()].copy_from_slice(run);
            Ok(())
        })?;
        Tensor::from_bytes(bytes, dtype, tensor.shape())
    }

    fn copy_in_file(self, tensor: &Tensor, dtype: DType) -> Result<Tensor> {
        let copies = &self.reader.copies;
        let spool = copies.spool()?;
        let len = (tensor.count() * dtype.size()) as u64;
        let start = copies.spool_len.fetch_add(len, Relaxed);
        self.for_each_run(tensor, dtype, |position, run| {
            spool.write_at(start + position as u64, run)
        })?;
        Tensor::from_blob(spool.range(start, len), dtype, tensor.shape())
    }

    /// `write` gets a position in bytes, and the bytes.
    fn for_each_run(
        self,
        tensor: &Tensor,
        dtype: DType,
        mut write: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let tiling = Tiling::new(&[tensor], dtype.size());
        for block in (0..tiling.len()).map(|number| tiling.block(number)) {
            self.with_scratch(block.count() * dtype.size(), |bytes| {
                tiling.read(self, tensor, &block, dtype, bytes)?;
                let mut rest = &*bytes;
                tiling.runs(&block).try_for_each(|run| {
                    let bytes = rest.split_off(..run.len() * dtype.size());
                    write(
                        run.start * dtype.size(),
                        bytes.expect("the runs cover the box"),
                    )
                })
            })?;
        }
        Ok(())
    }
}

impl Copies {
    pub fn clear(&self) {
        lock(&self.in_use).clear();
        *lock(&self.spool) = None;
    }

    fn plan(&self, bytes: usize) -> Arc<Reordered> {
        let has_room = self.bytes_in_memory.load(Relaxed) + bytes <= MOST_MEMORY;
        let bytes_in_memory = if has_room { bytes } else { 0 };
        self.bytes_in_memory.fetch_add(bytes_in_memory, Relaxed);
        Arc::new(Reordered {
            tensor: OnceLock::new(),
            bytes_in_memory,
            all_in_memory: self.bytes_in_memory.clone(),
        })
    }

    fn spool(&self) -> Result<Spool> {
        let mut spool = lock(&self.spool);
        match &*spool {
            Some(spool) => Ok(spool.clone()),
            None => Ok(spool.insert(Spool::new()?).clone()),
        }
    }
}
