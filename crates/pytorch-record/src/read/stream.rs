//! Passes over tensors in bounded memory, a window at a time.

use std::ops::{ControlFlow, Range};
use std::sync::{Arc, Mutex};

use rayon::prelude::*;

use super::{Context, Reader, lock};
use crate::error::{Result, bail};
use crate::io::input;
use crate::tensor::{DType, Tensor};

const WINDOW_BYTES: usize = 1 << 20;
/// A window on a transposed tensor takes a little of every row, so it must be large to read in useful runs.
const STRIDED_WINDOW_BYTES: usize = 8 << 20;
/// Bounds memory on machines with many cores.
const MOST_WORKERS: usize = 8;

/// Is told the elements done and the total, and may ask to stop.
pub type Progress = Arc<dyn Fn(u64, u64) -> ControlFlow<()> + Send + Sync>;

/// Tensors of one size that are passed over side by side.
pub struct Lane<'a, const N: usize> {
    pub key: &'a str,
    /// Each with the dtype to read it as.
    pub tensors: [(&'a Tensor, DType); N],
}

/// Calls `visit` with the lane's number, a range of positions and their bytes, for every window of every lane. Windows
/// are handed out in order, to several threads.
pub fn for_each_window<const N: usize>(
    lanes: &[Lane<'_, N>],
    progress: Option<&Progress>,
    visit: impl Fn(usize, Range<usize>, [&[u8]; N]) -> Result<()> + Sync,
) -> Result<()> {
    let total: u64 = lanes
        .iter()
        .map(|lane| lane.tensors[0].0.count() as u64)
        .sum();
    let windows = lanes.iter().enumerate().flat_map(|(number, lane)| {
        let (count, step) = (lane.tensors[0].0.count(), lane.window_len());
        (0..count.max(1))
            .step_by(step)
            .map(move |start| (number, start..count.min(start + step)))
    });
    let queue = Mutex::new((windows, 0, Ok(())));
    Reader::run(|reader| {
        let pass = |batch: Vec<(usize, Range<usize>)>, done| {
            if progress.is_some_and(|progress| progress(done, total).is_break()) {
                bail!(Interrupted, "interrupted");
            }
            // With several sources, they would take turns to push each other out.
            let are_small = N == 1
                && batch
                    .iter()
                    .all(|(number, _)| lanes[*number].tensors[0].0.is_small());
            let read = |(number, range): (usize, Range<usize>)| {
                let lane = &lanes[number];
                let visit = &mut |bytes: [&[u8]; N]| visit(number, range.clone(), bytes);
                lane.read(reader.context(lane.key), &range, [&[]; N], 0, visit)
                    .map_err(|error| error.within(lane.key))
            };
            input::reading_ahead(are_small, || batch.into_iter().try_for_each(read))
        };
        let work = || {
            let mut outcome = Ok(());
            loop {
                let mut guard = lock(&queue);
                let (windows, done, first_outcome) = &mut *guard;
                if first_outcome.is_ok() {
                    *first_outcome = outcome;
                }
                let (mut batch, before) = (Vec::new(), *done);
                while first_outcome.is_ok() && *done - before < 1 << 16 && batch.len() < 256 {
                    let Some(window) = windows.next() else { break };
                    *done += window.1.len() as u64;
                    batch.push(window);
                }
                drop(guard);
                if batch.is_empty() {
                    return;
                }
                outcome = pass(batch, before);
            }
        };
        if total < 1 << 18 && lanes.len() < 256 {
            work();
        } else {
            super::workers::start();
            (0..rayon::current_num_threads().min(MOST_WORKERS))
                .into_par_iter()
                .for_each(|_| work());
        }
        lock(&queue).2.clone()
    })
}

impl<const N: usize> Lane<'_, N> {
    fn window_len(&self) -> usize {
        let is_plain = self
            .tensors
            .iter()
            .all(|(tensor, _)| tensor.layout.is_contiguous());
        let width = self
            .tensors
            .iter()
            .map(|(_, dtype)| dtype.size())
            .max()
            .unwrap_or(1);
        (if is_plain {
            WINDOW_BYTES
        } else {
            STRIDED_WINDOW_BYTES
        }) / width
    }

    /// Reads the tensors from number `next` on, each into scratch memory that lasts until `visit` returns.
    fn read(
        &self,
        context: Context<'_>,
        range: &Range<usize>,
        filled: [&[u8]; N],
        next: usize,
        visit: &mut dyn FnMut([&[u8]; N]) -> Result<()>,
    ) -> Result<()> {
        let Some(&(tensor, dtype)) = self.tensors.get(next) else {
            return visit(filled);
        };
        context.with_scratch(range.len() * dtype.size(), |bytes| {
            context.read(tensor, range.start, dtype, bytes)?;
            let mut filled = filled;
            filled[next] = bytes;
            self.read(context, range, filled, next + 1, visit)
        })
    }
}
