//! A strided copy that can be split among threads. Its parts write to interleaved places in one
//! buffer, which slices cannot express.

use std::marker::PhantomData;

use smallvec::SmallVec;

use super::simd;
use crate::tensor::Layout;

const CACHE_LINE: usize = 64;
/// A transposition into this many bytes would not stay in a core's cache, so it is written past it.
const LARGE_OUTPUT: usize = 1 << 20;

/// Elements of a flat source, and the places in an output that they go to.
///
/// Invariant: distinct indices along `axes` address distinct elements from `out` on, all of which
/// this transfer alone may write for `'a`.
pub struct Transfer<'a> {
    out: *mut u8,
    width: usize,
    start: usize,
    /// From the longest source stride to the shortest. None has length 1.
    axes: Axes,
    output: PhantomData<&'a mut [u8]>,
}

type Axes = SmallVec<[Axis; 4]>;

/// Strides count elements.
#[derive(Clone, Copy)]
struct Axis {
    len: usize,
    from: usize,
    to: usize,
}

// SAFETY: by the invariant, a transfer is an exclusive borrow of plain bytes.
unsafe impl Send for Transfer<'_> {}

impl<'a> Transfer<'a> {
    /// Copies `source` to all of `out`, in C order.
    pub fn whole(out: &'a mut [u8], width: usize, source: &Layout) -> Self {
        Self::new(
            out,
            width,
            &source.shape,
            &[0; crate::limits::RANK + 4][..source.shape.len()],
            source,
        )
    }

    /// Copies `source` to the box at `corner` of `out`, which holds `shape` in C order.
    pub fn new(
        out: &'a mut [u8],
        width: usize,
        shape: &[usize],
        corner: &[usize],
        source: &Layout,
    ) -> Self {
        assert_eq!(
            shape
                .iter()
                .try_fold(width, |bytes, &dim| bytes.checked_mul(dim)),
            Some(out.len())
        );
        let (mut axes, mut stride, mut first) = (Axes::new(), 1, 0);
        for dim in (0..shape.len()).rev() {
            let len = source.shape[dim];
            assert!(corner[dim] <= shape[dim] && len <= shape[dim] - corner[dim]);
            if len != 1 {
                axes.push(Axis {
                    len,
                    from: source.strides[dim],
                    to: stride,
                });
            }
            first += corner[dim] * stride;
            stride *= shape[dim];
        }
        axes.sort_unstable_by_key(|axis| std::cmp::Reverse((axis.from, axis.to)));
        axes.dedup_by(|inner, outer| {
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
        let out = out.as_mut_ptr().wrapping_add(first * width);
        Self {
            out,
            width,
            start: source.offset,
            axes,
            output: PhantomData,
        }
    }

    pub fn count(&self) -> usize {
        count(&self.axes)
    }

    /// Source elements from the first to the last, gaps included. The transfer must not be empty.
    pub fn span(&self) -> usize {
        span(&self.axes)
    }

    /// How many source elements it takes between two that are neighbours in the output.
    pub fn transposed_row_len(&self) -> usize {
        self.axes
            .iter()
            .position(|axis| axis.to == 1)
            .map_or(0, |i| count(&self.axes[i + 1..]))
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

    /// How many outer steps make a part that spans at most `limit` elements, with no gap over
    /// `gap`. `None` if the whole is such a part.
    pub fn steps_to_span(&self, limit: usize, gap: usize) -> Option<usize> {
        let (outer, inner) = self.axes.split_first()?;
        let has_gap = (0..self.axes.len())
            .any(|i| self.axes[i].from > span(&self.axes[i + 1..]).saturating_add(gap));
        let steps = if has_gap || span(inner) > limit {
            1
        } else {
            (limit / outer.from.max(count(inner))).max(1)
        };
        (steps < outer.len).then_some(steps)
    }

    /// How many outer steps make a part of at most `limit` elements. `None` if the whole is such a
    /// part.
    pub fn steps_to_count(&self, limit: usize) -> Option<usize> {
        let (outer, inner) = self.axes.split_first()?;
        let (steps, line) = ((limit / count(inner)).max(1), CACHE_LINE / self.width);
        // The parts of a transposition write whole cache lines if they start on one.
        let aligned = match self.out.addr() % CACHE_LINE / self.width {
            _ if outer.to != 1 || steps < line => steps,
            0 => steps / line * line,
            ahead => line - ahead,
        };
        (steps < outer.len).then_some(aligned)
    }

    /// Outer steps to about the middle. Where it can, that is on a multiple of `alignment` in a
    /// plain copy's output, and on a cache line in a transposition's.
    pub fn midpoint(&self, alignment: usize) -> usize {
        let (outer, alignment) = (
            self.axes[0],
            if self.axes.len() == 1 {
                alignment
            } else {
                CACHE_LINE
            },
        );
        let aligned =
            (self.out.addr() + outer.len / 2 * self.width + alignment / 2) / alignment * alignment;
        let steps = aligned.saturating_sub(self.out.addr()) / self.width;
        if outer.to == 1 && (1..outer.len).contains(&steps) {
            steps
        } else {
            outer.len / 2
        }
    }

    /// Takes the first `steps` of the outermost axis away.
    pub fn split_off_front(&mut self, steps: usize) -> Self {
        let outer = self.axes[0];
        assert!(0 < steps && steps < outer.len);
        let mut front = Self {
            axes: self.axes.clone(),
            ..*self
        };
        self.out = self.out.wrapping_add(steps * outer.to * self.width);
        self.start += steps * outer.from;
        for (part, len) in [(&mut front, steps), (self, outer.len - steps)] {
            part.axes[0].len = len;
            if len == 1 {
                part.axes.remove(0);
            }
        }
        front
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
        for i in 0..self.axes.len() {
            self.axes[i].from = count(&self.axes[i + 1..]);
        }
    }

    /// Writes the output from the source's span.
    pub fn scatter(&mut self, source: &[u8]) {
        let width = self.width;
        assert!(self.count() > 0 && self.span().checked_mul(width) == Some(source.len()));
        // The innermost loop follows the source, and the one around it the output.
        let mut axes = self.axes.clone();
        let unit = Axis {
            len: 1,
            from: 0,
            to: 0,
        };
        let along = axes.pop().unwrap_or(unit);
        let nearest = (0..axes.len()).min_by_key(|&i| axes[i].to);
        let across = nearest.map_or(unit, |i| axes.remove(i));
        let copy = match width {
            1 => copy_planes::<1>,
            2 => copy_planes::<2>,
            4 => copy_planes::<4>,
            8 => copy_planes::<8>,
            16 => copy_planes::<16>,
            _ => unreachable!("no dtype has {width} bytes"),
        };
        // SAFETY: the assertion puts every source element inside `source`, and the invariant covers
        // the output.
        unsafe { copy(source.as_ptr(), self.out, &axes, across, along) }
    }
}

fn count(axes: &[Axis]) -> usize {
    axes.iter().map(|axis| axis.len).product()
}

fn span(axes: &[Axis]) -> usize {
    axes.iter().fold(1, |span: usize, axis| {
        span.saturating_add(axis.from.saturating_mul(axis.len - 1))
    })
}

/// # Safety
///
/// Every element that the axes address must be readable from `source` and writable from `out`.
unsafe fn copy_planes<const WIDTH: usize>(
    source: *const u8,
    out: *mut u8,
    outer: &[Axis],
    across: Axis,
    along: Axis,
) {
    let (source, out) = (source.cast::<[u8; WIDTH]>(), out.cast::<[u8; WIDTH]>());
    // SAFETY: each offset below is an index within an axis times that axis's stride, which the
    // caller vouches for.
    unsafe {
        if let Some((axis, rest)) = outer.split_first() {
            for i in 0..axis.len {
                copy_planes::<WIDTH>(
                    source.add(i * axis.from).cast(),
                    out.add(i * axis.to).cast(),
                    rest,
                    across,
                    along,
                );
            }
        } else if (along.from, along.to) == (1, 1) {
            for row in 0..across.len {
                source
                    .add(row * across.from)
                    .copy_to_nonoverlapping(out.add(row * across.to), along.len);
            }
        } else {
            let (tile, strip) = (simd::tile_side(WIDTH), CACHE_LINE / WIDTH);
            let is_transposition = tile > 1 && (along.from, across.to) == (1, 1);
            let (rows, columns) = if is_transposition {
                (across.len / tile * tile, along.len / strip * strip)
            } else {
                (0, 0)
            };
            let is_large = along.len * along.to * WIDTH >= LARGE_OUTPUT;
            for column in (0..columns).step_by(strip) {
                let (from, to) = (source.add(column).cast(), out.add(column * along.to).cast());
                transpose_strip::<WIDTH>(
                    from,
                    across.from * WIDTH,
                    to,
                    along.to * WIDTH,
                    rows,
                    is_large,
                );
            }
            if is_large {
                simd::end_streams();
            }
            let first_column = if rows == across.len { columns } else { 0 };
            for column in first_column..along.len {
                for row in if column < columns { rows } else { 0 }..across.len {
                    *out.add(row * across.to + column * along.to) =
                        *source.add(row * across.from + column * along.from);
                }
            }
        }
    }
}

/// Transposes `rows` rows of one cache line each. Strides that are powers of two put all rows into
/// one set of the cache, so each line is read whole and written whole, through a small buffer.
/// Strides count bytes.
///
/// # Safety
///
/// The strip must be readable from `source`, and its transpose writable from `out`. `rows` must be
/// a multiple of the tile's side. With `is_large`, [`simd::end_streams`] must follow.
#[inline(always)]
unsafe fn transpose_strip<const WIDTH: usize>(
    source: *const u8,
    source_stride: usize,
    out: *mut u8,
    out_stride: usize,
    rows: usize,
    is_large: bool,
) {
    const RUN: usize = 512;
    let (tile, columns) = (simd::tile_side(WIDTH), CACHE_LINE / WIDTH);
    let mut stage = std::mem::MaybeUninit::<[[u8; RUN]; CACHE_LINE]>::uninit();
    let stage = stage.as_mut_ptr().cast::<u8>();
    for first in (0..rows).step_by(RUN / WIDTH) {
        let len = (rows - first).min(RUN / WIDTH);
        // SAFETY: the stage has a run for each column, and the tiles fill the part of it that is
        // then copied out.
        unsafe {
            for row in (0..len).step_by(tile) {
                for column in (0..columns).step_by(tile) {
                    let from = source.add((first + row) * source_stride + column * WIDTH);
                    simd::transpose_tile::<WIDTH>(
                        from,
                        source_stride,
                        stage.add(column * RUN + row * WIDTH),
                        RUN,
                    );
                }
            }
            for column in 0..columns {
                let (from, to) = (
                    stage.add(column * RUN),
                    out.add(column * out_stride + first * WIDTH),
                );
                if is_large {
                    simd::stream(from, to, len * WIDTH)
                } else {
                    from.copy_to_nonoverlapping(to, len * WIDTH)
                }
            }
        }
    }
}
