//! A strided copy that can be split among threads. Its parts write to interleaved places in one
//! buffer, which slices cannot express.

use std::marker::PhantomData;

use smallvec::SmallVec;

use super::scatter::{CACHE_LINE, scatter};
use crate::tensor::{Dims, Layout};

/// A reordering writes the output in runs of this many elements, which are several cache lines.
const OUTPUT_RUN: usize = 128;

/// Elements of a flat source, and the places in an output that they go to.
///
/// Invariant: distinct indices along `axes` address distinct elements from `out` on, all of which
/// this transfer alone may write for `'a`.
pub struct Transfer<'a> {
    out: *mut u8,
    width: usize,
    start: usize,
    /// From the longest source stride to the shortest, unless one has been folded. None has length 1.
    axes: Axes,
    output: PhantomData<&'a mut [u8]>,
}

pub(super) type Axes = SmallVec<[Axis; 4]>;

/// Strides count elements.
#[derive(Clone, Copy)]
pub struct Axis {
    pub len: usize,
    pub from: usize,
    pub(super) to: usize,
}

/// The first `steps` along one of a transfer's axes.
#[derive(Clone, Copy)]
pub struct Cut {
    pub axis: usize,
    pub steps: usize,
}

// SAFETY: by the invariant, a transfer is an exclusive borrow of plain bytes.
unsafe impl Send for Transfer<'_> {}

impl<'a> Transfer<'a> {
    /// Copies `source` to all of `out`, in C order.
    pub fn new(out: &'a mut [u8], width: usize, source: &Layout) -> Self {
        let bytes = source
            .shape
            .iter()
            .try_fold(width, |bytes, &len| bytes.checked_mul(len));
        assert_eq!(bytes, Some(out.len()));
        let (mut axes, mut to) = (Axes::new(), 1);
        for (&len, &from) in source.shape.iter().zip(&source.strides).rev() {
            if len != 1 {
                axes.push(Axis { len, from, to });
            }
            to *= len;
        }
        let mut transfer = Self {
            out: out.as_mut_ptr(),
            width,
            start: source.offset,
            axes,
            output: PhantomData,
        };
        transfer.simplify();
        transfer
    }

    /// Sorts the axes, and joins those that adjoin on both sides.
    fn simplify(&mut self) {
        self.axes
            .sort_unstable_by_key(|axis| std::cmp::Reverse((axis.from, axis.to)));
        self.axes.dedup_by(|inner, outer| {
            let adjoin = inner.from.checked_mul(inner.len) == Some(outer.from)
                && inner.to * inner.len == outer.to;
            if adjoin {
                *outer = Axis {
                    len: outer.len * inner.len,
                    ..*inner
                };
            }
            adjoin
        });
    }

    pub fn axes(&self) -> &[Axis] {
        &self.axes
    }

    /// Where its first element lies in the source.
    pub fn start(&self) -> usize {
        self.start
    }

    pub fn byte_len(&self) -> usize {
        self.count() * self.width
    }

    pub fn count(&self) -> usize {
        count(&self.axes)
    }

    /// Source elements from the first to the last, gaps included. The transfer must not be empty.
    pub fn span(&self) -> usize {
        span(&self.axes)
    }

    /// The fewest elements that hold whole rows of the source, and enough rows to write in runs.
    pub fn least_tile(&self) -> usize {
        let kept = self.steps_for_output_run();
        let first = kept.iter().position(|&steps| steps > 1);
        first.map_or(1, |axis| kept[axis] * count(&self.axes[axis + 1..]))
    }

    /// For each axis, how many of its steps must stay together for the output to come in runs.
    fn steps_for_output_run(&self) -> Dims {
        let steps = |axis: &Axis| OUTPUT_RUN.div_ceil(axis.to).min(axis.len);
        self.axes.iter().map(steps).collect()
    }

    /// Whether the output is one run that follows the source's order.
    pub fn is_in_order(&self) -> bool {
        (0..self.axes.len()).all(|i| self.axes[i].to == count(&self.axes[i + 1..]))
    }

    /// The source's elements, in its own order.
    pub fn source(&self) -> Layout {
        let (shape, strides) = self.axes.iter().map(|axis| (axis.len, axis.from)).unzip();
        Layout {
            shape,
            strides,
            offset: self.start,
        }
    }

    /// The cut that leaves a front which spans at most `limit` elements, with no gap over `gap`.
    /// `None` if the whole is such a part.
    pub fn cut_to_span(&self, limit: usize, gap: usize) -> Option<Cut> {
        let (outer, inner) = self.axes.split_first()?;
        let has_gap = (0..self.axes.len())
            .any(|i| self.axes[i].from > span(&self.axes[i + 1..]).saturating_add(gap));
        let steps = if has_gap || span(inner) > limit {
            1
        } else {
            (limit / outer.from.max(count(inner))).max(1)
        };
        (steps < outer.len).then_some(Cut { axis: 0, steps })
    }

    /// A cut towards a front of at most `limit` elements that is written in runs. `None` if the
    /// whole is such a part.
    pub fn cut_to_count(&self, limit: usize) -> Option<Cut> {
        if self.count() <= limit {
            return None;
        }
        let kept = self.steps_for_output_run();
        let axis = (0..kept.len()).find(|&axis| kept[axis] < self.axes[axis].len)?;
        let Axis { len, to, .. } = self.axes[axis];
        let steps = (limit / (self.count() / len)).max(kept[axis]);
        let line = CACHE_LINE / self.width;
        // The parts of a transposition write whole cache lines if they start on one.
        let steps = match self.out.addr() % CACHE_LINE / self.width {
            _ if to != 1 || steps < line => steps,
            0 => steps / line * line,
            ahead => line - ahead,
        };
        Some(Cut { axis, steps })
    }

    /// A cut near the middle. Where it can be, that is on a multiple of `alignment` in a plain
    /// copy's output, and on a cache line in a transposition's. There must be two elements or more.
    pub fn cut_in_half(&self, alignment: usize) -> Cut {
        let kept = self.steps_for_output_run();
        let is_long = |&axis: &usize| 2 * kept[axis] <= self.axes[axis].len;
        let axis = (0..kept.len()).find(is_long).unwrap_or(0);
        let Axis { len, to, .. } = self.axes[axis];
        let alignment = if self.axes.len() == 1 {
            alignment
        } else {
            CACHE_LINE
        };
        let middle = self.out.addr() + len / 2 * self.width;
        let aligned = (middle + alignment / 2) / alignment * alignment;
        let steps = aligned.saturating_sub(self.out.addr()) / self.width;
        match to == 1 && (1..len).contains(&steps) {
            true => Cut { axis, steps },
            false => Cut {
                axis,
                steps: len / 2,
            },
        }
    }

    /// If the two sides of `cut` would share cache lines all over the output, a cut that does not.
    pub fn cut_across_interleaving(&self, cut: Cut) -> Option<Cut> {
        let axis = (0..self.axes.len()).max_by_key(|&axis| self.axes[axis].to)?;
        let interleaves = axis != cut.axis
            && self.axes[cut.axis].to * self.width < CACHE_LINE
            && self.count() > OUTPUT_RUN;
        interleaves.then_some(Cut {
            axis,
            steps: self.axes[axis].len / 2,
        })
    }

    /// The same elements at no bytes each, to try cuts on.
    pub fn without_output(&self) -> Transfer<'static> {
        Transfer {
            out: std::ptr::dangling_mut(),
            width: 0,
            start: self.start,
            axes: self.axes.clone(),
            output: PhantomData,
        }
    }

    /// Takes the front of a cut away.
    pub fn split_off(&mut self, Cut { axis, steps }: Cut) -> Self {
        let Axis { len, from, to } = self.axes[axis];
        assert!(0 < steps && steps < len);
        let mut front = Self {
            axes: self.axes.clone(),
            ..*self
        };
        self.out = self.out.wrapping_add(steps * to * self.width);
        self.start += steps * from;
        for (part, len) in [(&mut front, steps), (self, len - steps)] {
            part.axes[axis].len = len;
            if len == 1 {
                part.axes.remove(axis);
            }
        }
        front
    }

    /// Makes two axes of one, of which the inner has `period` steps.
    pub fn fold(&mut self, axis: usize, period: usize) {
        let Axis { len, from, to } = self.axes[axis];
        assert!(1 < period && period < len && len.is_multiple_of(period));
        self.axes[axis].len = period;
        self.axes.insert(
            axis,
            Axis {
                len: len / period,
                from: from * period,
                to: to * period,
            },
        );
    }

    /// Takes its elements from now on from another source, with a new stride for each old one.
    pub fn redirect(&mut self, start: usize, stride: impl Fn(usize) -> usize) {
        self.start = start;
        for axis in &mut self.axes {
            axis.from = stride(axis.from);
        }
        self.simplify();
    }

    /// The output as a slice, if the transfer is in order.
    pub fn output(&mut self) -> &mut [u8] {
        assert!(self.is_in_order());
        // SAFETY: in order, the transfer's elements are exactly these bytes, and the slice borrows
        // the transfer.
        unsafe { std::slice::from_raw_parts_mut(self.out, self.count() * self.width) }
    }

    /// Takes its elements from now on from a source that holds just them, in the order of
    /// [`Self::source`].
    pub fn pack_source(&mut self) {
        self.pack_source_by(&(0..self.axes.len()).collect::<Dims>());
    }

    /// The same, with the axes in another order.
    pub fn pack_source_by(&mut self, order: &[usize]) {
        let mut stride = 1;
        for &axis in order.iter().rev() {
            self.axes[axis].from = stride;
            stride *= self.axes[axis].len;
        }
        self.start = 0;
        self.simplify();
    }

    /// Writes the output from the source's span.
    pub fn scatter(&mut self, source: &[u8]) {
        let width = self.width;
        assert!(self.count() > 0 && self.span().checked_mul(width) == Some(source.len()));
        let scatter = match width {
            1 => scatter::<1>,
            2 => scatter::<2>,
            4 => scatter::<4>,
            8 => scatter::<8>,
            16 => scatter::<16>,
            _ => unreachable!("no dtype has {width} bytes"),
        };
        // SAFETY: the assertion puts every source element inside `source`, and the invariant covers
        // the output.
        unsafe { scatter(source.as_ptr(), self.out, &self.axes) }
    }
}

pub(super) fn count(axes: &[Axis]) -> usize {
    axes.iter().map(|axis| axis.len).product()
}

fn span(axes: &[Axis]) -> usize {
    axes.iter().fold(1, |span: usize, axis| {
        span.saturating_add(axis.from.saturating_mul(axis.len - 1))
    })
}
