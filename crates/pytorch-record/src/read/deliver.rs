//! Reading for a framework, device by device.

use foldhash::{HashMap, HashMapExt};

use super::{Buffer, Reader, Request};
use crate::error::Result;
use crate::progress::Progress;

/// Large enough to keep all cores busy.
pub const BATCH_BYTES: usize = 128 << 20;

/// A framework's devices.
pub trait Sink {
    type Tensor: Clone;

    /// A tensor on that device for each request.
    fn fill(
        &self,
        device: usize,
        reader: &Reader,
        requests: &[&Request],
    ) -> Result<Vec<Self::Tensor>>;
}

/// Requests, of which aliases are read once and share one tensor.
pub struct Delivery {
    /// The distinct ones.
    pub requests: Vec<Request>,
    /// For each request that was made, its number among those.
    pub numbers: Vec<usize>,
}

impl Delivery {
    pub fn new(mut requests: Vec<Request>) -> Self {
        let mut known = HashMap::with_capacity(requests.len());
        let mut numbers = Vec::with_capacity(requests.len());
        for request in &requests {
            let next = known.len();
            let alias = (request.tensor.identity(), request.dtype, request.device);
            numbers.push(*known.entry(alias).or_insert(next));
        }
        drop(known);
        // A request is the first of its kind if it has the next number.
        let mut numbers_left = numbers.iter();
        let mut kept = 0;
        requests.retain(|_| {
            let is_first = numbers_left.next() == Some(&kept);
            kept += usize::from(is_first);
            is_first
        });
        Self { requests, numbers }
    }

    /// One tensor for each request that was made.
    pub fn run<S: Sink>(&self, sink: &S, progress: Option<&Progress>) -> Result<Vec<S::Tensor>> {
        let requests: Vec<_> = self.requests.iter().collect();
        let tensors = Reader::following(progress, &self.requests)
            .run(|reader| deliver(reader, &requests, sink))?;
        Ok(self
            .numbers
            .iter()
            .map(|&number| tensors[number].clone())
            .collect())
    }
}

pub fn deliver<S: Sink>(
    reader: &Reader,
    requests: &[&Request],
    sink: &S,
) -> Result<Vec<S::Tensor>> {
    let devices = requests
        .iter()
        .map(|request| request.device + 1)
        .max()
        .unwrap_or(0);
    let mut by_device = Vec::with_capacity(devices);
    for device in 0..devices {
        let own: Vec<_> = requests
            .iter()
            .copied()
            .filter(|request| request.device == device)
            .collect();
        by_device.push(sink.fill(device, reader, &own)?.into_iter());
    }
    Ok(requests
        .iter()
        .filter_map(|request| by_device[request.device].next())
        .collect())
}

/// For a device in this process's memory, whose tensors take over the buffers that they are read
/// into. One that copies them instead holds only a batch twice.
pub fn in_place<T>(
    reader: &Reader,
    mut requests: &[&Request],
    take_over: impl Fn(&Request, Buffer) -> Result<T>,
) -> Result<Vec<T>> {
    let mut tensors = Vec::with_capacity(requests.len());
    while !requests.is_empty() {
        let (batch, rest) = requests.split_at(batch_len(requests.iter().copied(), BATCH_BYTES));
        for (request, buffer) in batch.iter().zip(reader.read_all(batch)?) {
            tensors.push(take_over(request, buffer).map_err(|error| error.within(&request.key))?);
        }
        requests = rest;
    }
    Ok(tensors)
}

/// How many of the requests make the first batch, which ends with the one that fills it.
pub fn batch_len<'a>(requests: impl IntoIterator<Item = &'a Request>, batch_bytes: usize) -> usize {
    let (mut len, mut bytes) = (0, 0);
    for request in requests {
        len += 1;
        bytes += request.byte_len();
        if bytes >= batch_bytes {
            break;
        }
    }
    len
}
