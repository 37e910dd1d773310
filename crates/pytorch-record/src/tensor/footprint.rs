//! The ranges of files on a server that reading a tensor will touch, worked out without a request.
//! It is a forecast for fetching ahead: too little or too much costs time, and never a value.

use std::ops::Range;
use std::sync::Arc;

use super::decoding::{Direction, Packing};
use super::expression::{Derived, Operation};
use super::layout::{Block, blocks, coordinates};
use super::storage::{Frame, Framing};
use super::{Dims, Layout, Source, Tensor};
use crate::io::input::GAP_BYTES;
use crate::io::remote::{RemoteFile, Span};

/// A request for each row of a share of columns would take far longer than the bytes between them.
const ROW_GAP_BYTES: usize = 256 << 10;
/// So few rows are worth a request each.
const FEW_ROWS: usize = 8;

/// Bytes of a storage, of which `wanted` are read.
struct Run {
    range: Range<u64>,
    wanted: u64,
}

/// In the order in which the tensors read them.
pub fn spans<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Vec<Span> {
    let mut spans = Vec::new();
    for tensor in tensors {
        add(tensor, &mut spans);
    }
    spans
}

impl Tensor {
    /// Whether reading it may take a request.
    pub fn is_remote(&self) -> bool {
        let mut is_remote = false;
        self.for_each_remote_file(&mut |_| is_remote = true);
        is_remote
    }

    /// A file may come up many times. One that has been downloaded does not.
    pub fn for_each_remote_file(&self, visit: &mut dyn FnMut(&Arc<RemoteFile>)) {
        match &self.source {
            Source::Stored(storage) => storage.remote().into_iter().for_each(visit),
            Source::Derived(derived) if derived.was_remote => match &derived.operation {
                Operation::Unopened { file, .. } => file.remote().into_iter().for_each(visit),
                operation => {
                    for input in operation.inputs() {
                        input.for_each_remote_file(visit);
                    }
                }
            },
            _ => {}
        }
    }

    /// Whether it is a rank's share, or made from one.
    pub fn holds_share(&self) -> bool {
        let inputs = self.derivation().map(|derived| derived.operation.inputs());
        self.is_share
            || inputs
                .unwrap_or_default()
                .into_iter()
                .any(Self::holds_share)
    }

    /// A few neighbours in the storage, from the middle, where an embedding has no padding.
    pub fn sample_block(&self) -> Block {
        const MOST: usize = 64;
        let Layout { shape, strides, .. } = &self.layout;
        let innermost = (0..shape.len())
            .filter(|&dim| shape[dim] > 1)
            .min_by_key(|&dim| strides[dim]);
        let mut block = Block::whole(shape);
        for (dim, &len) in shape.iter().enumerate() {
            block.shape[dim] = len.min(if Some(dim) == innermost { MOST } else { 1 });
            block.corner[dim] = (len - block.shape[dim]) / 2;
        }
        block
    }
}

fn add(tensor: &Tensor, spans: &mut Vec<Span>) {
    match &tensor.source {
        _ if tensor.count() == 0 => {}
        Source::Stored(storage) if storage.remote().is_some() => {
            let runs = runs(&tensor.layout, tensor.dtype.size());
            add_runs(&storage.frame(), storage.len, runs, spans);
        }
        Source::Derived(derived) if derived.was_remote => {
            add_derived(derived, &tensor.layout, spans)
        }
        _ => {}
    }
}

/// `view` is a layout over the derived array.
fn add_derived(derived: &Derived, view: &Layout, spans: &mut Vec<Span>) {
    let in_step: Vec<&Tensor> = match &derived.operation {
        Operation::Unopened { file, .. } => {
            let width = derived.dtype.size();
            let len = (derived.shape.iter().product::<usize>() * width) as u64;
            let frame = Frame {
                blob: file.clone(),
                framing: Framing::Archive,
            };
            return add_runs(&frame, len, runs(view, width), spans);
        }
        Operation::Tiled(tiles) => {
            for bounds in bounds(view, &derived.shape) {
                for tile in tiles.overlapping(&bounds) {
                    add(
                        &tile.tensor.block(&part_within(&bounds, &tile.place)),
                        spans,
                    );
                }
            }
            return;
        }
        Operation::Unpacked(packing) => {
            for bounds in bounds(view, &derived.shape) {
                add(&packing.words.block(&words_of(bounds, packing)), spans);
            }
            return;
        }
        Operation::Masked { .. } | Operation::Agreed { .. } => derived.operation.inputs(),
        Operation::Scaled { values, .. } => vec![values],
        Operation::Decoded(decoding) => vec![&decoding.codes],
        Operation::LowRank(update) => vec![&update.base],
        other => other.uniform_input().into_iter().collect(),
    };
    // Scales, and the like that every element needs, come first and whole.
    for input in derived.operation.inputs() {
        if !in_step.iter().any(|other| std::ptr::eq(*other, input)) {
            add(input, spans);
        }
    }
    for input in in_step {
        add_same_positions(input, view, spans);
    }
}

/// The elements of `input` whose positions in C order `view` names.
fn add_same_positions(input: &Tensor, view: &Layout, spans: &mut Vec<Span>) {
    if input.layout.is_contiguous() {
        let offset = input.layout.offset + view.offset;
        return add(
            &input.with_layout(Layout {
                offset,
                ..view.clone()
            }),
            spans,
        );
    }
    for bounds in bounds(view, input.shape()) {
        add(&input.block(&bounds), spans);
    }
}

/// Boxes of an array of `shape` that hold all of a view.
fn bounds(view: &Layout, shape: &[usize]) -> Vec<Block> {
    let mut bounds = Block {
        corner: coordinates(shape, view.offset),
        shape: Dims::from_elem(1, shape.len()),
    };
    for (&len, &stride) in view.shape.iter().zip(&view.strides) {
        for (extent, step) in bounds.shape.iter_mut().zip(coordinates(shape, stride)) {
            *extent += (len - 1) * step;
        }
    }
    if (0..shape.len()).all(|dim| bounds.end(dim) <= shape[dim]) {
        return vec![bounds];
    }
    // The view runs over the ends of rows.
    blocks(shape, view.offset..view.end().unwrap_or(view.offset)).collect()
}

/// What two boxes share, counted from the corner of `place`.
fn part_within(bounds: &Block, place: &Block) -> Block {
    let mut part = place.clone();
    for dim in 0..place.shape.len() {
        let start = bounds.corner[dim].max(place.corner[dim]);
        part.corner[dim] = start - place.corner[dim];
        part.shape[dim] = bounds.end(dim).min(place.end(dim)) - start;
    }
    part
}

fn words_of(mut fields: Block, packing: &Packing) -> Block {
    let dim = usize::from(!matches!(packing.direction, Direction::DownColumns(_)));
    let end = fields.end(dim).div_ceil(packing.fields_per_word());
    fields.corner[dim] /= packing.fields_per_word();
    fields.shape[dim] = end - fields.corner[dim];
    fields
}

/// A view's bytes in the order of the storage, with rows joined where they lie close.
fn runs(view: &Layout, width: usize) -> impl Iterator<Item = Run> {
    let mut order: Dims = (0..view.shape.len())
        .filter(|&dim| view.shape[dim] > 1)
        .collect();
    order.sort_by_key(|&dim| std::cmp::Reverse(view.strides[dim]));
    let mut starts = view.permute(&order);
    let (mut span, mut wanted) = (width, width);
    while let Some((&len, &stride)) = starts.shape.last().zip(starts.strides.last()) {
        let gap = (stride * width).saturating_sub(span);
        if gap > ROW_GAP_BYTES || (gap > GAP_BYTES && starts.count() <= FEW_ROWS) {
            break;
        }
        span += (len - 1) * stride * width;
        wanted = if gap <= GAP_BYTES { span } else { wanted * len };
        starts.shape.pop();
        starts.strides.pop();
    }
    (0..starts.count()).map(move |number| {
        let start = (starts.offset + starts.distance(&coordinates(&starts.shape, number))) * width;
        Run {
            range: start as u64..(start + span) as u64,
            wanted: wanted as u64,
        }
    })
}

/// The `len` bytes of a storage lie somewhere in their frame, so each run may lie a little later.
fn add_runs(frame: &Frame, len: u64, runs: impl Iterator<Item = Run>, spans: &mut Vec<Span>) {
    let Frame { blob, framing } = frame;
    let Some(file) = blob.remote() else { return };
    let mut add = |Range { start, end }: Range<u64>, wanted| {
        let range = blob.start + start..blob.start + end.min(blob.len);
        if !range.is_empty() {
            let file = file.clone();
            spans.push(Span {
                file,
                range,
                wanted,
            });
        }
    };
    if *framing == Framing::Compressed || blob.len < len {
        return add(0..blob.len, blob.len);
    }
    let slack = blob.len - len;
    add(0..slack, 0);
    for Run { range, wanted } in runs {
        add(range.start..range.end + slack, wanted);
    }
    if *framing == Framing::Archive {
        add(len..blob.len, 0);
    }
}
