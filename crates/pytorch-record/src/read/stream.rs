//! Passes over tensors in bounded memory, a window at a time.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use rayon::prelude::*;

use super::tiling::Tiling;
use super::{Context, Reader};
use crate::error::{Error, Result, bail};
use crate::io::input;
use crate::progress::Progress;
use crate::sync::lock;
use crate::tensor::layout::Block;
use crate::tensor::{DType, Tensor};

const WINDOW_BYTES: usize = 1 << 20;
/// Bounds memory on machines with many cores.
const MOST_WORKERS: usize = 8;
/// Small windows are handed out together, up to either of these.
const BATCH_ELEMENTS: u64 = 1 << 16;
const BATCH_WINDOWS: usize = 256;

/// Tensors of one size that are passed over side by side.
pub struct Lane<'a, const N: usize> {
    pub key: &'a str,
    /// Each with the dtype to read it as.
    pub tensors: [(&'a Tensor, DType); N],
}

/// What a pass does with the bytes.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Computing,
    /// Threads take turns with the many short runs of a box, where they would spin on the file's lock.
    Writing,
}

/// Calls `visit` with the lane's number, a range of positions and their bytes, until every lane is
/// covered. The lanes are taken in order, by several threads; a lane's ranges come in any order.
pub fn for_each_window<const N: usize>(
    lanes: &[Lane<'_, N>],
    purpose: Purpose,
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
    let turn = Mutex::new(());
    let tensors = lanes
        .iter()
        .flat_map(|lane| lane.tensors.map(|(tensor, _)| tensor));
    Reader::expecting(tensors).run(|reader| {
        let read = |window: Window| {
            let lane = &lanes[window.lane];
            let visit = &mut |bytes: [&[u8]; N]| {
                let takes_turns =
                    purpose == Purpose::Writing && matches!(window.part, Part::Box(..));
                let _turn = takes_turns.then(|| lock(&turn));
                window
                    .part
                    .for_each_run(bytes, |range, bytes| visit(window.lane, range, bytes))
            };
            lane.read(reader.context(lane.key), &window.part, [&[]; N], 0, visit)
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
    part: Part,
}

/// The elements of a lane that are in memory together.
enum Part {
    Run(Range<usize>),
    Box(Arc<Tiling>, Block),
}

impl Part {
    fn count(&self) -> usize {
        match self {
            Self::Run(range) => range.len(),
            Self::Box(_, block) => block.count(),
        }
    }

    fn for_each_run<const N: usize>(
        &self,
        bytes: [&[u8]; N],
        mut visit: impl FnMut(Range<usize>, [&[u8]; N]) -> Result<()>,
    ) -> Result<()> {
        match self {
            Self::Run(range) => visit(range.clone(), bytes),
            Self::Box(tiling, block) => {
                tiling
                    .runs(block)
                    .enumerate()
                    .try_for_each(|(number, run)| {
                        let runs = block.count() / run.len();
                        visit(
                            run,
                            bytes
                                .map(|all| &all[number * (all.len() / runs)..][..all.len() / runs]),
                        )
                    })
            }
        }
    }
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
            self.handed_out += window.part.count() as u64;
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
        let width = self
            .tensors
            .iter()
            .map(|(_, dtype)| dtype.size())
            .max()
            .unwrap_or(1);
        let (count, len) = (self.count(), WINDOW_BYTES / width);
        let tensors = self.tensors.map(|(tensor, _)| tensor);
        let is_in_runs = count <= len || tensors.iter().all(|tensor| tensor.is_in_runs());
        let tiling = (!is_in_runs).then(|| Arc::new(Tiling::new(&tensors, width)));
        let windows = tiling
            .as_deref()
            .map_or(count.div_ceil(len).max(1), Tiling::len);
        (0..windows).map(move |number| Window {
            lane,
            part: match &tiling {
                Some(tiling) => Part::Box(tiling.clone(), tiling.block(number)),
                None => Part::Run(number * len..count.min((number + 1) * len)),
            },
        })
    }

    /// Reads the tensors from number `next` on, each into scratch memory that lasts until `visit`
    /// returns.
    fn read(
        &self,
        context: Context<'_>,
        part: &Part,
        filled: [&[u8]; N],
        next: usize,
        visit: &mut dyn FnMut([&[u8]; N]) -> Result<()>,
    ) -> Result<()> {
        let Some(&(tensor, dtype)) = self.tensors.get(next) else {
            return visit(filled);
        };
        context.with_scratch(part.count() * dtype.size(), |bytes| {
            match part {
                Part::Run(range) => context.read(tensor, range.start, dtype, bytes)?,
                Part::Box(tiling, block) => tiling.read(context, tensor, block, dtype, bytes)?,
            }
            let mut filled = filled;
            filled[next] = bytes;
            self.read(context, part, filled, next + 1, visit)
        })
    }
}
