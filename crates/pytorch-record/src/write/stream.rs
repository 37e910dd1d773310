//! Reads the items for a writer, so that few of a model's tensors are on the host at once.

use std::ops::Range;

use foldhash::HashMap;

use super::{Item, Surroundings};
use crate::error::Result;
use crate::progress;
use crate::read::stream::{Lane, Purpose, for_each_window};
use crate::tensor::held::Held;

/// Small tensors are fetched together, up to this size.
const BATCH_BYTES: u64 = 32 << 20;

/// One save's way through its items, which may go to several files.
pub struct Stream<'a> {
    surroundings: Surroundings<'a>,
    /// In elements.
    done: u64,
    total: u64,
}

/// Some bytes of an item.
pub struct Window<'a> {
    pub item: usize,
    /// From the item's first byte.
    pub offset: u64,
    pub bytes: &'a [u8],
}

impl<'a> Stream<'a> {
    pub fn new(items: &[Item], surroundings: Surroundings<'a>) -> Self {
        Self {
            surroundings,
            done: 0,
            total: items.iter().map(|item| item.tensor.count() as u64).sum(),
        }
    }

    /// Calls `write` from several threads.
    pub fn run(
        &mut self,
        items: &[&Item],
        write: impl Fn(Window<'_>) -> Result<()> + Sync,
    ) -> Result<()> {
        let held: Vec<_> = items.iter().map(|item| item.tensor.held_inputs()).collect();
        let address = |held: &Held| std::ptr::from_ref(held).addr();
        let mut last_use = HashMap::default();
        for (number, inputs) in held.iter().enumerate() {
            last_use.extend(inputs.iter().map(|input| (address(input), number)));
        }
        for batch in batches(items, &held) {
            let inputs = || held[batch.clone()].iter().flatten();
            // Devices are asked from the caller's thread, whose queue holds the last training step.
            inputs().try_for_each(|input| input.on_host().map(drop))?;
            self.run_batch(items, batch.clone(), &write)?;
            inputs()
                .filter(|input| last_use[&address(input)] < batch.end)
                .for_each(|input| input.release());
        }
        Ok(())
    }

    fn run_batch(
        &mut self,
        items: &[&Item],
        batch: Range<usize>,
        write: &(impl Fn(Window<'_>) -> Result<()> + Sync),
    ) -> Result<()> {
        let first = batch.start;
        let items = &items[batch];
        let lanes: Vec<_> = items
            .iter()
            .map(|item| Lane {
                key: &item.key,
                tensors: [(&item.tensor, item.dtype)],
            })
            .collect();
        let elements: u64 = items.iter().map(|item| item.tensor.count() as u64).sum();
        let after = self.total - self.done - elements;
        let overall = self.surroundings.progress;
        let progress = overall.map(|overall| progress::between(overall, self.done, after));
        let written = for_each_window(
            &lanes,
            Purpose::Writing,
            progress.as_ref(),
            |number, range, [bytes]| {
                let offset = range.start as u64 * items[number].dtype.size() as u64;
                write(Window {
                    item: first + number,
                    offset,
                    bytes,
                })
            },
        );
        self.done += elements;
        match self.surroundings.name {
            "" => written,
            name => written.map_err(|error| error.within(name)),
        }
    }
}

/// Items that come from a file need no memory, so any number of them join a batch.
fn batches(items: &[&Item], held: &[Vec<&Held>]) -> Vec<Range<usize>> {
    let mut batches = Vec::new();
    let mut start = 0;
    let mut bytes = 0;
    for (number, item) in items
        .iter()
        .enumerate()
        .filter(|&(number, _)| !held[number].is_empty())
    {
        if bytes > 0 && bytes + item.byte_len() > BATCH_BYTES {
            batches.push(start..number);
            (start, bytes) = (number, 0);
        }
        bytes += item.byte_len();
    }
    batches.push(start..items.len());
    batches
}
