//! Reading for a device: the next batch is read while the last is uploaded, so the host holds only what is in flight.

use std::sync::mpsc::sync_channel;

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
    let size = |&number: &usize| requests[number].tensor.count() * requests[number].dtype.size();
    let mut bytes = 0;
    let is_same_batch = |last: &usize, _: &usize| {
        bytes = if bytes + size(last) < BATCH_BYTES {
            bytes + size(last) + 1
        } else {
            0
        };
        bytes > 0
    };
    let batches: Vec<_> = chosen.chunk_by(is_same_batch).collect();
    let read = |batch: &[usize]| {
        let buffers = reader.read_all(
            &batch
                .iter()
                .map(|&number| &requests[number])
                .collect::<Vec<_>>(),
        )?;
        Ok(batch.iter().copied().zip(buffers).collect())
    };
    // On one of rayon's threads, waiting for a reader that needs the pool could deadlock.
    if batches.len() < 2 || rayon::current_thread_index().is_some() {
        return batches
            .into_iter()
            .try_for_each(|batch| upload(read(batch)?));
    }
    std::thread::scope(|scope| {
        let (sender, receiver) = sync_channel::<Result<_>>(0);
        scope.spawn(move || {
            batches
                .into_iter()
                .try_for_each(|batch| sender.send(read(batch)))
                .is_ok()
        });
        receiver.into_iter().try_for_each(|batch| upload(batch?))
    })
}
