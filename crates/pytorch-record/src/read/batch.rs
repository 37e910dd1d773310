//! Reading for a device: the next batch is read while the last is uploaded, so the host holds only
//! what is in flight.

use std::ops::Range;
use std::sync::mpsc::sync_channel;
use std::thread;

use super::{Buffer, Reader, Request};
use crate::error::Result;

/// Large enough to keep all cores busy.
pub const BATCH_BYTES: usize = 128 << 20;

/// Reads the `chosen` requests, and gives `upload` each batch of buffers with their requests' numbers, on this thread.
pub fn read_overlapped(
    reader: &Reader,
    requests: &[Request<'_>],
    chosen: &[usize],
    mut upload: impl FnMut(Vec<(usize, Buffer)>) -> Result<()>,
) -> Result<()> {
    let wanted: Vec<_> = chosen.iter().map(|&number| &requests[number]).collect();
    let batches = cut_into_batches(&wanted);
    let read = |batch: &Range<usize>| {
        let buffers = reader.read_all(&wanted[batch.clone()])?;
        Ok(chosen[batch.clone()].iter().copied().zip(buffers).collect())
    };
    // On one of rayon's threads, waiting for a reader that needs the pool could deadlock.
    let may_overlap = batches.len() > 1 && rayon::current_thread_index().is_none();
    thread::scope(|scope| {
        let (sender, receiver) = sync_channel::<Result<_>>(0);
        let (batches, read) = (&batches, &read);
        let read_ahead = move || batches.iter().all(|batch| sender.send(read(batch)).is_ok());
        if may_overlap
            && thread::Builder::new()
                .spawn_scoped(scope, read_ahead)
                .is_ok()
        {
            receiver.into_iter().try_for_each(|batch| upload(batch?))
        } else {
            batches.iter().try_for_each(|batch| upload(read(batch)?))
        }
    })
}

/// Runs of requests, each of which ends with the one that fills it.
fn cut_into_batches(requests: &[&Request<'_>]) -> Vec<Range<usize>> {
    let mut batches = Vec::new();
    let (mut start, mut bytes) = (0, 0);
    for (number, request) in requests.iter().enumerate() {
        bytes += request.tensor.count() * request.dtype.size();
        if bytes >= BATCH_BYTES || number + 1 == requests.len() {
            batches.push(start..number + 1);
            (start, bytes) = (number + 1, 0);
        }
    }
    batches
}
