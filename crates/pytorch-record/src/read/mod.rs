//! The read routine. A read is cut into cache-sized pieces in the order of the source; each piece
//! is fetched by position, checksummed, cast, and written to its place in the final buffer.

pub mod cast;
pub mod compare;
#[cfg(any(feature = "burn", feature = "candle"))]
pub mod deliver;
mod evaluate;
#[allow(unsafe_code)]
pub mod raw;
pub mod stats;
pub mod stream;
pub mod workers;

pub use evaluate::arithmetic::{block_norms, read_f64, singular_value};
pub use raw::pages::{Buffer, with_room};

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;
use rayon::prelude::*;

use crate::error::Result;
use crate::io::{Input, input};
use crate::read::raw::transfer::Transfer;
use crate::tensor::layout::{Block, blocks};
use crate::tensor::storage::Checksummed;
use crate::tensor::{DType, Layout, Source, Storage, Tensor};

/// Fits a core's cache together with its cast.
const PIECE_BYTES: usize = 256 << 10;
/// A transposition moves this many rows at a time, to write the output in runs of several cache
/// lines.
const TILE_ROWS: usize = 128;
const MOST_TILE_BYTES: usize = 4 << 20;
/// One thread's share of a tensor: a huge page, which two threads should not fault at once.
const TASK_BYTES: usize = 2 << 20;
/// Reading through a shorter gap is cheaper than another system call.
const GAP_BYTES: usize = 512;
/// Shorter scraps of a strided read are not worth remembering; the final check reads them again.
const SCRAP_BYTES: usize = 16 << 10;
/// What starting on a tensor costs, in bytes that could be read instead.
const TENSOR_OVERHEAD_BYTES: usize = 4 << 10;

/// One pass over a source. Nothing that it reads may reach a user before [`Reader::finish`]
/// succeeds.
#[derive(Default)]
pub struct Reader {
    partly_read: Mutex<HashMap<usize, Account>>,
    inputs: Mutex<HashMap<usize, Arc<Input>>>,
    last_input: AtomicUsize,
    spare_buffers: Mutex<Vec<Vec<u64>>>,
    is_serial: bool,
}

/// The checksums of what has been read of a storage.
struct Account {
    storage: Arc<Storage>,
    key: String,
    pieces: Vec<Checksummed>,
    must_cover: bool,
}

/// A whole tensor that is wanted in memory.
#[derive(Clone)]
pub struct Request {
    /// For errors.
    pub key: Arc<str>,
    pub tensor: Tensor,
    pub dtype: DType,
    /// Which of the caller's devices it is for.
    pub device: usize,
}

/// A reader at work on one key.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    reader: &'a Reader,
    key: &'a str,
    is_share: bool,
}

impl Reader {
    /// Runs `work` and then the final checks.
    pub fn run<T>(work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let reader = Self::default();
        reader.finish(work(&reader))
    }

    /// The same on this thread alone, so that it can be called under a lock.
    pub fn run_serially<T>(work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let reader = Self {
            is_serial: true,
            ..Self::default()
        };
        reader.finish(work(&reader))
    }

    /// Reads one whole tensor on this thread.
    pub fn read_serially(tensor: &Tensor, dtype: DType) -> Result<Buffer> {
        let mut buffer = Buffer::new(dtype, tensor.count())?;
        Self::run_serially(|reader| {
            reader
                .context("")
                .read(tensor, 0, dtype, buffer.bytes_mut())
        })?;
        Ok(buffer)
    }

    /// Reads each tensor into a buffer of its own, on all cores.
    pub fn read_all(&self, requests: &[&Request]) -> Result<Vec<Buffer>> {
        let allocate = |request: &&Request| {
            request.check()?;
            Buffer::new(request.dtype, request.tensor.count())
                .map_err(|error| error.within(&request.key))
        };
        let mut buffers = requests.iter().map(allocate).collect::<Result<Vec<_>>>()?;
        let work: usize = buffers
            .iter()
            .map(|buffer| buffer.bytes().len() + TENSOR_OVERHEAD_BYTES)
            .sum();
        let read = |(
            Request {
                key, tensor, dtype, ..
            },
            buffer,
        ): (&&Request, &mut Buffer)| {
            raw::pages::prepare(buffer.bytes_mut());
            let transfer = Transfer::whole(buffer.bytes_mut(), dtype.size(), &tensor.layout);
            self.context(key)
                .spread(tensor, *dtype, transfer)
                .map_err(|error| error.within(key))
        };
        let read_batch = |(requests, buffers): (&[&Request], &mut [Buffer])| {
            let are_small = requests.iter().all(|request| request.tensor.is_small());
            input::reading_ahead(are_small, || {
                requests.iter().zip(buffers).try_for_each(read)
            })
        };
        if work <= TASK_BYTES {
            read_batch((requests, &mut buffers))?;
        } else {
            workers::start();
            // Rayon would otherwise hand out runs of large tensors that no idle thread can share.
            let batch = (TASK_BYTES * requests.len() / work).max(1);
            requests
                .par_chunks(batch)
                .zip(buffers.par_chunks_mut(batch))
                .with_max_len(1)
                .try_for_each(read_batch)?;
        }
        Ok(buffers)
    }

    pub fn context<'a>(&'a self, key: &'a str) -> Context<'a> {
        Context {
            reader: self,
            key,
            is_share: false,
        }
    }

    /// Checks the CRCs of storages read in pieces, and that no file has changed. A change explains
    /// any other error.
    pub fn finish<T>(&self, outcome: Result<T>) -> Result<T> {
        let accounts: Vec<_> = lock(&self.partly_read)
            .drain()
            .map(|(_, account)| account)
            .collect();
        let outcome = outcome.and_then(|value| {
            accounts
                .into_iter()
                .try_for_each(|account| self.settle(account))?;
            Ok(value)
        });
        lock(&self.inputs)
            .values()
            .try_for_each(|input| input.check_unchanged())?;
        outcome
    }

    fn settle(
        &self,
        Account {
            storage,
            key,
            mut pieces,
            must_cover,
        }: Account,
    ) -> Result<()> {
        pieces.sort_by_key(|piece| (piece.start, std::cmp::Reverse(piece.len)));
        let mut end = 0;
        let mut gaps = Vec::new();
        pieces.retain(|piece| {
            let follows = piece.start >= end;
            if follows {
                gaps.push(end..piece.start);
                end = piece.start + piece.len;
            }
            follows
        });
        gaps.push(end..storage.len);
        gaps.retain(|gap| !gap.is_empty());
        if !gaps.is_empty() && (!must_cover || storage.is_verified()) {
            return Ok(());
        }
        let cut = |gap: std::ops::Range<u64>| {
            gap.clone()
                .step_by(PIECE_BYTES)
                .map(move |start| (start, (gap.end - start).min(PIECE_BYTES as u64)))
        };
        let unread: Vec<_> = gaps.into_iter().flat_map(cut).collect();
        let checksum = |&(start, len): &(u64, u64)| {
            self.context(&key).with_scratch(len as usize, |bytes| {
                storage
                    .blob()?
                    .read_at(start, bytes)
                    .map(|()| Checksummed::new(start, bytes))
            })
        };
        let rest: Result<Vec<_>> = if self.is_serial || unread.len() < 8 {
            unread.iter().map(checksum).collect()
        } else {
            workers::start();
            unread.par_iter().map(checksum).collect()
        };
        let verdict = rest.and_then(|rest| {
            pieces.extend(rest);
            pieces.sort_by_key(|piece| piece.start);
            storage.verify(&pieces)
        });
        verdict.map_err(|error| {
            if key.is_empty() {
                error
            } else {
                error.within(key)
            }
        })
    }
}

impl Request {
    pub fn byte_len(&self) -> usize {
        self.tensor.count() * self.dtype.size()
    }

    /// The faults that show without reading.
    fn check(&self) -> Result<()> {
        let problem = self
            .tensor
            .problem()
            .cloned()
            .or_else(|| self.tensor.dtype.check_cast(self.dtype).err());
        problem.map_or(Ok(()), |error| Err(error.within(&self.key)))
    }
}

impl Context<'_> {
    /// Fills `out` with the tensor's elements in C order, from position `start` on.
    pub fn read(
        self,
        tensor: &Tensor,
        start: usize,
        dtype: DType,
        mut out: &mut [u8],
    ) -> Result<()> {
        let count = out.len() / dtype.size();
        if tensor.layout.is_contiguous() {
            let mut flat = Layout::contiguous(&[count]);
            flat.offset = tensor.layout.offset + if count == 0 { 0 } else { start };
            return self.copy(tensor, dtype, Transfer::whole(out, dtype.size(), &flat));
        }
        for block in blocks(tensor.shape(), start..start + count) {
            let part = out
                .split_off_mut(..block.count() * dtype.size())
                .expect("the blocks cover the range exactly");
            self.copy(
                tensor,
                dtype,
                Transfer::whole(part, dtype.size(), &tensor.layout.block(&block)),
            )?;
        }
        Ok(())
    }

    /// Writes a whole tensor to `place` in `out`, which has the given shape.
    pub fn read_into(
        self,
        tensor: &Tensor,
        dtype: DType,
        out: &mut [u8],
        shape: &[usize],
        place: &Block,
    ) -> Result<()> {
        let transfer = Transfer::new(out, dtype.size(), shape, &place.corner, &tensor.layout);
        self.copy(tensor, dtype, transfer)
    }

    /// Lends out `len` bytes of any content, on a cache line.
    pub fn with_scratch<T>(self, len: usize, work: impl FnOnce(&mut [u8]) -> T) -> T {
        let mut words = lock(&self.reader.spare_buffers).pop().unwrap_or_default();
        if words.len() * 8 < len + 64 {
            words = vec![0; len.div_ceil(8) + 8];
        }
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
        let lead = bytes.as_ptr().addr().wrapping_neg() % 64;
        let outcome = work(&mut bytes[lead..][..len]);
        lock(&self.reader.spare_buffers).push(words);
        outcome
    }

    /// Shares a transfer among threads.
    fn spread(self, tensor: &Tensor, dtype: DType, mut transfer: Transfer<'_>) -> Result<()> {
        let bytes = transfer.count() * dtype.size();
        if bytes <= TASK_BYTES.max(tile_len(&transfer, dtype) * dtype.size()) {
            return self.copy(tensor, dtype, transfer);
        }
        let front = transfer.split_off_front(transfer.midpoint(TASK_BYTES));
        let (front, back) = rayon::join(
            || self.spread(tensor, dtype, front),
            || self.spread(tensor, dtype, transfer),
        );
        front.and(back)
    }

    /// Cuts a transfer into pieces.
    fn copy(mut self, tensor: &Tensor, dtype: DType, mut transfer: Transfer<'_>) -> Result<()> {
        self.is_share |= tensor.is_share;
        if transfer.count() == 0 {
            return tensor.problem().map_or(Ok(()), |error| Err(error.clone()));
        }
        let is_scrap = transfer.count() < transfer.span();
        self.cut(tensor, dtype, &mut transfer, is_scrap)
    }

    fn cut(
        self,
        tensor: &Tensor,
        dtype: DType,
        transfer: &mut Transfer<'_>,
        is_scrap: bool,
    ) -> Result<()> {
        let width = tensor.fetched_as(dtype).size();
        let next = |transfer: &Transfer<'_>| match transfer.is_in_order() {
            true => transfer.steps_to_span(PIECE_BYTES / width, GAP_BYTES / width),
            false => transfer.steps_to_count(tile_len(transfer, dtype)),
        };
        while let Some(steps) = next(transfer) {
            self.cut(
                tensor,
                dtype,
                &mut transfer.split_off_front(steps),
                is_scrap,
            )?;
        }
        if transfer.is_in_order() {
            return self.piece(tensor, dtype, transfer, is_scrap);
        }
        // Read in the source's order first, and then move the elements while they are in the cache.
        self.with_scratch(transfer.count() * dtype.size(), |tile| {
            self.cut(
                tensor,
                dtype,
                &mut Transfer::whole(tile, dtype.size(), &transfer.source()),
                is_scrap,
            )?;
            transfer.pack_source();
            transfer.scatter(tile);
            Ok(())
        })
    }

    fn piece(
        self,
        tensor: &Tensor,
        dtype: DType,
        transfer: &mut Transfer<'_>,
        is_scrap: bool,
    ) -> Result<()> {
        let source = transfer.source();
        let from = tensor.fetched_as(dtype);
        if from == dtype && source.is_contiguous() {
            return self.fetch(tensor, from, source.offset, transfer.output(), is_scrap);
        }
        self.with_scratch(transfer.span() * from.size(), |span| {
            self.fetch(tensor, from, source.offset, span, is_scrap)?;
            if source.is_contiguous() {
                return cast::cast(from, span, dtype, transfer.output());
            }
            if from == dtype {
                transfer.scatter(span);
                return Ok(());
            }
            // Packing first keeps values between the view's own out of the cast's range checks.
            self.with_scratch(source.count() * from.size(), |packed| {
                Transfer::whole(packed, from.size(), &source).scatter(span);
                cast::cast(from, packed, dtype, transfer.output())
            })
        })
    }

    /// Fills `out` from the flat array under a tensor.
    fn fetch(
        self,
        tensor: &Tensor,
        dtype: DType,
        start: usize,
        out: &mut [u8],
        is_scrap: bool,
    ) -> Result<()> {
        let storage = match &tensor.source {
            Source::Stored(storage) => storage,
            Source::Derived(derived) => {
                return evaluate::Piece {
                    context: self,
                    start,
                    dtype,
                    out,
                }
                .evaluate(derived);
            }
            Source::Unreadable(error) => return Err((**error).clone()),
        };
        let (blob, start) = (storage.blob()?, (start * tensor.dtype.size()) as u64);
        self.note_input(&blob.input);
        blob.read_at(start, out)?;
        if storage.crc.is_none() {
            return Ok(());
        }
        let piece = (!is_scrap || out.len() >= SCRAP_BYTES).then(|| Checksummed::new(start, out));
        if let Some(whole) = piece.as_ref().filter(|piece| piece.len == storage.len) {
            return storage.verify(std::slice::from_ref(whole));
        }
        let open = || Account {
            storage: storage.clone(),
            key: self.key.into(),
            pieces: Vec::new(),
            must_cover: false,
        };
        let mut accounts = lock(&self.reader.partly_read);
        let account = accounts
            .entry(Arc::as_ptr(storage).addr())
            .or_insert_with(open);
        account.must_cover |= !self.is_share;
        account.pieces.extend(piece);
        Ok(())
    }

    fn note_input(self, input: &Arc<Input>) {
        let address = Arc::as_ptr(input).addr();
        if self.reader.last_input.load(Relaxed) != address {
            lock(&self.reader.inputs)
                .entry(address)
                .or_insert_with(|| input.clone());
            self.reader.last_input.store(address, Relaxed);
        }
    }
}

/// How many elements to reorder at a time.
fn tile_len(transfer: &Transfer<'_>, dtype: DType) -> usize {
    let rows = transfer
        .transposed_row_len()
        .saturating_mul(TILE_ROWS * dtype.size());
    rows.clamp(PIECE_BYTES, MOST_TILE_BYTES) / dtype.size()
}

/// No lock in this crate guards an invariant that a panic could break.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
