//! Carries out a transfer from one array, in tasks for threads and pieces for their caches.

use super::raw::transfer::Transfer;
use super::{Context, PIECE_BYTES, TASK_BYTES, cast, evaluate};
use crate::error::Result;
use crate::io::input::GAP_BYTES;
use crate::tensor::{DType, Source, Tensor};

const MOST_TILE_BYTES: usize = 4 << 20;

impl Context<'_> {
    /// Runs `work` as one task on this thread.
    pub(super) fn as_task(
        self,
        elements: usize,
        work: impl FnOnce(Self) -> Result<()>,
    ) -> Result<()> {
        work(Self {
            is_shared: false,
            ..self
        })?;
        match &self.reader.meter {
            Some(meter) if self.is_shared => meter.add(elements as u64),
            _ => Ok(()),
        }
    }

    /// Does the same to two transfers, side by side if the work is shared.
    pub(super) fn both<'t>(
        self,
        front: Transfer<'t>,
        back: Transfer<'t>,
        work: impl Fn(Transfer<'t>) -> Result<()> + Sync,
    ) -> Result<()> {
        if !self.is_shared || front.byte_len() + back.byte_len() <= TASK_BYTES {
            return work(front).and_then(|()| work(back));
        }
        let (front, back) = rayon::join(|| work(front), || work(back));
        front.and(back)
    }

    /// Reads the array under `tensor` in its own order, whatever it is made from.
    pub(super) fn pour(
        self,
        tensor: &Tensor,
        dtype: DType,
        mut transfer: Transfer<'_>,
    ) -> Result<()> {
        // Halving less than two tiles cuts every row, and each run of a computed array costs several reads.
        let tiles = if tensor.derivation().is_some() { 2 } else { 1 };
        if self.is_shared
            && transfer.byte_len()
                > TASK_BYTES.max(tiles * tile_len(&transfer, dtype) * dtype.size())
        {
            let front = transfer.split_off(transfer.cut_in_half(TASK_BYTES));
            return self.both(front, transfer, |half| self.pour(tensor, dtype, half));
        }
        let is_scrap = transfer.count() < transfer.span();
        self.as_task(transfer.count(), |task| {
            task.cut(tensor, dtype, &mut transfer, is_scrap)
        })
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
            true => transfer.cut_to_span(PIECE_BYTES / width, GAP_BYTES / width),
            false => transfer.cut_to_count(tile_len(transfer, dtype)),
        };
        while let Some(cut) = next(transfer) {
            self.cut(tensor, dtype, &mut transfer.split_off(cut), is_scrap)?;
        }
        if transfer.is_in_order() {
            return self.piece(tensor, dtype, transfer, is_scrap);
        }
        // Read in the source's order first, and then move the elements while they are in the cache.
        self.with_scratch(transfer.byte_len(), |tile| {
            let mut in_order = Transfer::new(tile, dtype.size(), &transfer.source());
            self.cut(tensor, dtype, &mut in_order, is_scrap)?;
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
                Transfer::new(packed, from.size(), &source).scatter(span);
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
        match &tensor.source {
            Source::Stored(storage) => {
                self.read_stored(storage, (start * tensor.dtype.size()) as u64, out, is_scrap)
            }
            Source::Derived(derived) => evaluate::Piece {
                context: self,
                start,
                dtype,
                out,
            }
            .evaluate(derived),
            Source::Unreadable(error) => Err((**error).clone()),
        }
    }
}

/// How many elements to reorder at a time.
fn tile_len(transfer: &Transfer<'_>, dtype: DType) -> usize {
    transfer
        .least_tile()
        .clamp(PIECE_BYTES / dtype.size(), MOST_TILE_BYTES / dtype.size())
}
