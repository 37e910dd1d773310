//! The read routine. A read is routed past the rearrangements in a tensor's description, and cut into
//! cache-sized pieces in the order of the source. Each piece is fetched by position, checksummed,
//! cast, and written to its place in the final buffer.

pub mod cast;
pub mod compare;
#[cfg(any(feature = "burn", feature = "candle"))]
pub mod deliver;
mod evaluate;
mod ledger;
mod pieces;
#[allow(unsafe_code)]
pub mod raw;
mod reordered;
#[cfg(any(feature = "burn", feature = "candle"))]
pub mod ring;
mod route;
pub mod stats;
pub mod stream;
mod tiling;
#[cfg(any(feature = "burn", feature = "cuda"))]
pub mod widening;
pub mod workers;

pub use evaluate::arithmetic::{block_norms, read_f64, singular_value};
pub use raw::pages::{Buffer, with_room};

use std::sync::{Arc, Mutex};

use rayon::prelude::*;

use self::ledger::Ledger;
use self::raw::pages::Seams;
use self::raw::transfer::Transfer;
use self::reordered::Copies;
use crate::error::Result;
use crate::io::input;
use crate::io::remote::Prefetch;
use crate::progress::{Meter, Progress};
use crate::sync::lock;
use crate::tensor::layout::blocks;
use crate::tensor::{DType, Layout, Storage, Tensor, footprint};

/// Fits a core's cache together with its cast.
const PIECE_BYTES: usize = 256 << 10;
/// One thread's share of a tensor: a huge page, which two threads should not fault at once.
const TASK_BYTES: usize = 2 << 20;
/// What starting on a tensor costs, in bytes that could be read instead.
const TENSOR_OVERHEAD_BYTES: usize = 4 << 10;

/// One pass over a source. Nothing that it reads may reach a user before [`Reader::finish`]
/// succeeds.
#[derive(Default)]
pub struct Reader {
    ledger: Ledger,
    copies: Copies,
    meter: Option<Meter>,
    prefetch: Mutex<Option<Prefetch>>,
    spare_buffers: Mutex<Vec<Vec<u64>>>,
    is_serial: bool,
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

/// A run of a request's elements in C order, and the memory that it fills.
pub struct Order<'a> {
    pub request: &'a Request,
    pub start: usize,
    pub out: &'a mut [u8],
}

/// A reader at work on one key.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    reader: &'a Reader,
    key: &'a str,
    is_share: bool,
    /// Whether the work is still to be cut into tasks, for any thread to take.
    is_shared: bool,
}

impl Reader {
    /// A reader that reports its way through `requests`, and fetches ahead those on a server.
    pub fn following<'a>(
        progress: Option<&Progress>,
        requests: impl IntoIterator<Item = &'a Request>,
    ) -> Self {
        let (mut elements, mut remote) = (0, Vec::new());
        for request in requests {
            elements += request.tensor.count() as u64;
            if request.tensor.is_remote() {
                remote.push(request);
            }
        }
        // Devices are filled one after the other.
        remote.sort_by_key(|request| request.device);
        Self {
            meter: progress.map(|progress| Meter::new(progress, elements)),
            ..Self::expecting(remote.iter().map(|request| &request.tensor))
        }
    }

    /// A reader that fetches ahead, in this order, the tensors that lie on a server.
    pub fn expecting<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Self {
        Self {
            prefetch: Prefetch::start(footprint::spans(tensors)).into(),
            ..Self::default()
        }
    }

    /// Runs `work` and then the final checks.
    pub fn run<T>(self, work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        self.finish(work(&self))
    }

    /// The same on this thread alone, so that it can be called under a lock.
    pub fn run_serially<T>(work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        Self {
            is_serial: true,
            ..Self::default()
        }
        .run(work)
    }

    /// Reads one whole tensor on this thread.
    pub fn read_serially(tensor: &Tensor, dtype: DType) -> Result<Buffer> {
        let mut buffer = Buffer::new(dtype, tensor.count())?;
        let _prefetch = Prefetch::unless_provided(footprint::spans([tensor]));
        Self::run_serially(|reader| {
            reader
                .context("")
                .read_whole(tensor, dtype, buffer.bytes_mut())
        })?;
        Ok(buffer)
    }

    /// Checks a storage's CRC on this thread.
    pub fn verify(storage: &Arc<Storage>) -> Result<()> {
        if storage.crc.is_none() {
            return Ok(());
        }
        let layout = Layout::contiguous(&[storage.len as usize]);
        let bytes = Tensor::stored(storage.clone(), DType::U8, layout)?;
        let _prefetch = storage.blob()?.prefetch_whole()?;
        Self::run_serially(|reader| {
            let context = reader.context("");
            (0..bytes.count())
                .step_by(PIECE_BYTES)
                .try_for_each(|start| {
                    let len = PIECE_BYTES.min(bytes.count() - start);
                    context.with_scratch(len, |piece| context.read(&bytes, start, DType::U8, piece))
                })
        })
    }

    /// Reads each tensor into a buffer of its own, on all cores.
    pub fn read_all(&self, requests: &[&Request]) -> Result<Vec<Buffer>> {
        let allocate = |request: &&Request| {
            request.check()?;
            Buffer::new(request.dtype, request.tensor.count())
                .map_err(|error| error.within(&request.key))
        };
        let mut buffers = requests.iter().map(allocate).collect::<Result<Vec<_>>>()?;
        let seams = Seams::between(&buffers);
        let pairs = requests.iter().zip(&mut buffers);
        let orders = pairs.map(|(request, buffer)| Order {
            request,
            start: 0,
            out: buffer.bytes_mut(),
        });
        self.fill(&mut orders.collect::<Vec<_>>(), |memory| {
            seams.prepare(memory)
        })?;
        Ok(buffers)
    }

    /// Fills orders on all cores, each after a call of `prepare` with its memory.
    pub fn fill(&self, orders: &mut [Order<'_>], prepare: impl Fn(&mut [u8]) + Sync) -> Result<()> {
        let fill_one = |Order {
                            request,
                            start,
                            out,
                        }: &mut Order<'_>| {
            prepare(out);
            let context = Context {
                is_shared: true,
                ..self.context(&request.key)
            };
            context
                .read(&request.tensor, *start, request.dtype, out)
                .map_err(|error| error.within(&request.key))
        };
        let fill_batch = |orders: &mut [Order<'_>]| {
            let are_small = orders.iter().all(|order| order.request.tensor.is_small());
            input::reading_ahead(are_small, || orders.iter_mut().try_for_each(fill_one))
        };
        let work: usize = orders
            .iter()
            .map(|order| order.out.len() + TENSOR_OVERHEAD_BYTES)
            .sum();
        if work <= TASK_BYTES {
            return fill_batch(orders);
        }
        workers::start();
        // Rayon would otherwise hand out runs of large tensors that no idle thread can share.
        let batch = (TASK_BYTES * orders.len() / work).max(1);
        orders
            .par_chunks_mut(batch)
            .with_max_len(1)
            .try_for_each(fill_batch)
    }

    pub fn context<'a>(&'a self, key: &'a str) -> Context<'a> {
        Context {
            reader: self,
            key,
            is_share: false,
            is_shared: false,
        }
    }

    /// Checks the CRCs of storages read in pieces, and that no file has changed. A change explains
    /// any other error.
    pub fn finish<T>(&self, outcome: Result<T>) -> Result<T> {
        let outcome = outcome.and_then(|value| self.ledger.settle(self).map(|()| value));
        self.copies.clear();
        lock(&self.prefetch).take();
        self.ledger.check_unchanged()?;
        outcome
    }
}

/// Where small tensors on a server will be read one after the other, saves all but one round trip.
pub fn fetch_together<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) {
    Prefetch::into_scraps(footprint::spans(tensors));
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
    /// Fills `out` with all the tensor's elements in C order.
    pub fn read_whole(self, tensor: &Tensor, dtype: DType, out: &mut [u8]) -> Result<()> {
        self.copy(
            tensor,
            dtype,
            Transfer::new(out, dtype.size(), &tensor.layout),
        )
    }

    /// Fills `out` with the tensor's elements in C order, from position `start` on.
    pub fn read(self, tensor: &Tensor, start: usize, dtype: DType, out: &mut [u8]) -> Result<()> {
        let count = out.len() / dtype.size();
        self.read_overlapping(tensor, start, dtype, out, count)
    }

    /// The same, where other calls read these elements too. Only `own` of them count as done with.
    fn read_overlapping(
        self,
        tensor: &Tensor,
        start: usize,
        dtype: DType,
        mut out: &mut [u8],
        own: usize,
    ) -> Result<()> {
        let count = out.len() / dtype.size();
        if count == tensor.count() {
            return self.read_whole(tensor, dtype, out);
        }
        if !tensor.is_in_runs()
            && let Some(copy) = self.reordered(tensor, dtype, own)?
        {
            return self.read(&copy, start, dtype, out);
        }
        if tensor.layout.is_contiguous() {
            let mut flat = Layout::contiguous(&[count]);
            flat.offset = tensor.layout.offset + if count == 0 { 0 } else { start };
            return self.copy(tensor, dtype, Transfer::new(out, dtype.size(), &flat));
        }
        for block in blocks(tensor.shape(), start..start + count) {
            let part = out
                .split_off_mut(..block.count() * dtype.size())
                .expect("the blocks cover the range exactly");
            let layout = tensor.layout.block(&block);
            self.copy(tensor, dtype, Transfer::new(part, dtype.size(), &layout))?;
        }
        Ok(())
    }

    /// Lends out `len` bytes of any content, on a cache line.
    pub fn with_scratch<T>(self, len: usize, work: impl FnOnce(&mut [u8]) -> T) -> T {
        let mut words = take_spare(&mut lock(&self.reader.spare_buffers), len + 64);
        if words.len() * 8 < len + 64 {
            words = vec![0; len.div_ceil(8) + 8];
            raw::pages::prepare(bytemuck::cast_slice_mut(&mut words));
        }
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
        let lead = bytes.as_ptr().addr().wrapping_neg() % 64;
        let outcome = work(&mut bytes[lead..][..len]);
        lock(&self.reader.spare_buffers).push(words);
        outcome
    }
}

/// The latest buffer that suits, which may be too short. A large one is kept for large needs, or
/// nested calls would each grow one.
fn take_spare(spare: &mut Vec<Vec<u64>>, bytes: usize) -> Vec<u64> {
    const FOR_ANY_NEED: usize = 2 << 20;
    let most_bytes = bytes.saturating_mul(4).max(FOR_ANY_NEED);
    let latest_from = |least_bytes| {
        spare
            .iter()
            .rposition(|words| (least_bytes..=most_bytes).contains(&(words.len() * 8)))
    };
    let place = latest_from(bytes).or_else(|| latest_from(0));
    place.map(|place| spare.remove(place)).unwrap_or_default()
}
