//! Reading for a framework. The next batch is read while the last is uploaded, so the host holds
//! only what is in flight.

use std::sync::mpsc::sync_channel;
use std::thread;

use foldhash::{HashMap, HashMapExt};

use super::{Buffer, Reader, Request};
use crate::error::Result;

/// Large enough to keep all cores busy.
const BATCH_BYTES: usize = 128 << 20;

/// Where buffers become a framework's tensors.
pub trait Sink {
    type Tensor: Clone;

    fn upload(&self, request: &Request, buffer: Buffer) -> Result<Self::Tensor>;

    /// Ends a batch.
    fn flush(&self) -> Result<()> {
        Ok(())
    }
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
    pub fn run<S: Sink>(&self, sink: &S) -> Result<Vec<S::Tensor>> {
        let requests: Vec<_> = self.requests.iter().collect();
        let tensors = Reader::default().run(|reader| deliver(reader, &requests, sink))?;
        Ok(self
            .numbers
            .iter()
            .map(|&number| tensors[number].clone())
            .collect())
    }
}

/// Reads on all cores, and uploads on this thread.
pub fn deliver<S: Sink>(
    reader: &Reader,
    requests: &[&Request],
    sink: &S,
) -> Result<Vec<S::Tensor>> {
    let batches = batches(requests);
    let mut tensors = Vec::with_capacity(requests.len());
    let mut upload = |batch: &[&Request], buffers: Result<Vec<Buffer>>| {
        for (request, buffer) in batch.iter().zip(buffers?) {
            tensors.push(
                sink.upload(request, buffer)
                    .map_err(|error| error.within(&request.key))?,
            );
        }
        sink.flush()
    };
    // On one of rayon's threads, waiting for a reader that needs the pool could deadlock.
    let may_overlap = batches.len() > 1 && rayon::current_thread_index().is_none();
    thread::scope(|scope| {
        let (sender, receiver) = sync_channel(0);
        let batches = &batches;
        let read_ahead = move || {
            batches
                .iter()
                .all(|batch| sender.send(reader.read_all(batch)).is_ok())
        };
        if may_overlap
            && thread::Builder::new()
                .spawn_scoped(scope, read_ahead)
                .is_ok()
        {
            batches
                .iter()
                .zip(receiver)
                .try_for_each(|(batch, buffers)| upload(batch, buffers))
        } else {
            batches
                .iter()
                .try_for_each(|batch| upload(batch, reader.read_all(batch)))
        }
    })?;
    Ok(tensors)
}

/// How many of the requests make the first batch, which ends with the one that fills it.
pub fn batch_len<'a>(requests: impl IntoIterator<Item = &'a Request>) -> usize {
    let (mut len, mut bytes) = (0, 0);
    for request in requests {
        len += 1;
        bytes += request.byte_len();
        if bytes >= BATCH_BYTES {
            break;
        }
    }
    len
}

fn batches<'a>(mut requests: &'a [&'a Request]) -> Vec<&'a [&'a Request]> {
    let mut batches = Vec::new();
    while !requests.is_empty() {
        let (batch, rest) = requests.split_at(batch_len(requests.iter().copied()));
        batches.push(batch);
        requests = rest;
    }
    batches
}
