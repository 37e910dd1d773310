//! Passes over tensors in bounded memory, a window at a time.

use std::ops::{ControlFlow, Range};
use std::sync::{Arc, Mutex};

use rayon::prelude::*;

use super::{Context, Reader, lock};
use crate::error::{Error, Result, bail};
use crate::io::input;
use crate::tensor::{DType, Tensor};

const WINDOW_BYTES: usize = 1 << 20;
/// A window on a transposed tensor takes a little of every row, so it must be large to read in
/// useful runs.
const STRIDED_WINDOW_BYTES: usize = 8 << 20;
/// Bounds memory on machines with many cores.
const MOST_WORKERS: usize = 8;
/// Small windows are handed out together, up to either of these.
const BATCH_ELEMENTS: u64 = 1 << 16;
const BATCH_WINDOWS: usize = 256;

/// Is told the elements done and the total, and may ask to stop.
pub type Progress = Arc<dyn Fn(u64, u64) -> ControlFlow<()> + Send + Sync>;

/// Tensors of one size that are passed over side by side.
pub struct Lane<'a, const N: usize> {
    pub key: &'a str,
    /// Each with the dtype to read it as.
    pub tensors: [(&'a Tensor, DType); N],
}

/// Calls `visit` with the lane's number, a range of positions and their bytes, for every window of
/// every lane. Windows are handed out in order, to several threads.
pub fn for_each_window<const N: usize>(
    lanes: &[Lane<'_, N>],
    progress: Option<&Progress>,
    visit: impl Fn(usize, Range<usize>, [&[u8]; N]) -> Result<()> + Sync,
) -> Result<()> {
    let total: u64 = lanes.iter().map(|lane| lane.count() as u64).sum();
    let windows = lanes
        .iter()
        .enumerate()
        .flat_map(|(number, lane)| lane.windows(number));
    let queue = Mutex::new(Queue {
        windows,
        handed_out: 0,
        outcome: Ok(()),
    });
    Reader::run(|reader| {
        let read = |Window {
                        lane: number,
                        range,
                    }| {
            let lane = &lanes[number];
            let visit = &mut |bytes: [&[u8]; N]| visit(number, range.clone(), bytes);
            lane.read(reader.context(lane.key), &range, [&[]; N], 0, visit)
                .map_err(|error| error.within(lane.key))
        };
        let pass = |Batch {
                        windows,
                        elements_before,
                    }| {
            if progress.is_some_and(|progress| progress(elements_before, total).is_break()) {
                bail!(Interrupted, "interrupted");
            }
            // With several sources, they would take turns to push each other out of the read-ahead.
            let are_small = N == 1
                && windows
                    .iter()
                    .all(|window| lanes[window.lane].tensors[0].0.is_small());
            input::reading_ahead(are_small, || windows.into_iter().try_for_each(read))
        };
        let work = || {
            for batch in std::iter::from_fn(|| lock(&queue).next_batch()) {
                if let Err(error) = pass(batch) {
                    lock(&queue).fail(error);
                }
            }
        };
        if total < 4 * BATCH_ELEMENTS && lanes.len() < BATCH_WINDOWS {
            work();
        } else {
            super::workers::start();
            let workers = rayon::current_num_threads().min(MOST_WORKERS);
            (0..workers).into_par_iter().for_each(|_| work());
        }
        lock(&queue).outcome.clone()
    })
}

struct Window {
    lane: usize,
    range: Range<usize>,
}

/// What one thread takes at a time.
struct Batch {
    windows: Vec<Window>,
    elements_before: u64,
}

struct Queue<I> {
    windows: I,
    /// In elements.
    handed_out: u64,
    /// The first error ends the pass.
    outcome: Result<()>,
}

impl<I: Iterator<Item = Window>> Queue<I> {
    fn next_batch(&mut self) -> Option<Batch> {
        self.outcome.as_ref().ok()?;
        let mut batch = Batch {
            windows: Vec::new(),
            elements_before: self.handed_out,
        };
        while self.handed_out - batch.elements_before < BATCH_ELEMENTS
            && batch.windows.len() < BATCH_WINDOWS
        {
            let Some(window) = self.windows.next() else {
                break;
            };
            self.handed_out += window.range.len() as u64;
            batch.windows.push(window);
        }
        (!batch.windows.is_empty()).then_some(batch)
    }

    fn fail(&mut self, error: Error) {
        if self.outcome.is_ok() {
            self.outcome = Err(error);
        }
    }
}

impl<const N: usize> Lane<'_, N> {
    fn count(&self) -> usize {
        self.tensors[0].0.count()
    }

    /// An empty tensor has one too, so that its faults show.
    fn windows(&self, lane: usize) -> impl Iterator<Item = Window> {
        let is_contiguous = self
            .tensors
            .iter()
            .all(|(tensor, _)| tensor.layout.is_contiguous());
        let bytes = if is_contiguous {
            WINDOW_BYTES
        } else {
            STRIDED_WINDOW_BYTES
        };
        let width = self
            .tensors
            .iter()
            .map(|(_, dtype)| dtype.size())
            .max()
            .unwrap_or(1);
        let (count, len) = (self.count(), bytes / width);
        (0..count.max(1)).step_by(len).map(move |start| Window {
            lane,
            range: start..count.min(start + len),
        })
    }

    /// Reads the tensors from number `next` on, each into scratch memory that lasts until `visit`
    /// returns.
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
