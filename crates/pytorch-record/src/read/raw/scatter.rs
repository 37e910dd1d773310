//! The loops that move elements along any axes, while the source is in the cache.

use super::simd;
use super::transfer::{Axes, Axis, count};

pub const CACHE_LINE: usize = 64;
/// A transposition into this many bytes would not stay in a core's cache, so it is written past it.
const LARGE_OUTPUT: usize = 1 << 20;
/// Axes are gathered into a run until it has this many elements.
const WANTED_RUN: usize = 128;
/// The most elements whose places are listed one by one.
const MOST_LISTED: usize = 8 << 10;

/// Two runs of different axes: one that is contiguous in the source, and one in the output.
struct Transposition {
    /// For each element of the output's run, where its row starts in the source.
    source_rows: Vec<usize>,
    /// For each element of the source's run, where its row starts in the output.
    output_rows: Vec<usize>,
    is_output_one_run: bool,
    outer: Axes,
}

/// Axes that are contiguous on one side, innermost first.
struct Run {
    axes: Axes,
    stride: fn(&Axis) -> usize,
}

/// # Safety
///
/// Every element that the axes address must be readable from `source` and writable from `out`.
pub unsafe fn scatter<const WIDTH: usize>(source: *const u8, out: *mut u8, axes: &[Axis]) {
    let (source, out) = (source.cast::<[u8; WIDTH]>(), out.cast::<[u8; WIDTH]>());
    if let Some((row, outer)) = axes.split_last()
        && (row.from, row.to) == (1, 1)
        && (row.len * WIDTH >= CACHE_LINE / 2 || outer.is_empty())
    {
        // SAFETY: the outer axes and the row are the caller's axes.
        for_each_place(outer, 0, 0, &mut |from, to| unsafe {
            source
                .add(from)
                .copy_to_nonoverlapping(out.add(to), row.len);
        });
    } else if let Some(plane) = Transposition::of(axes, WIDTH) {
        // SAFETY: the outer axes and those of the plane are the caller's axes.
        for_each_place(&plane.outer, 0, 0, &mut |from, to| unsafe {
            plane.run(source.add(from), out.add(to));
        });
    } else {
        // SAFETY: the caller vouches for the same.
        unsafe { move_singly(source, out, axes) }
    }
}

fn for_each_place(axes: &[Axis], from: usize, to: usize, visit: &mut impl FnMut(usize, usize)) {
    let Some((axis, inner)) = axes.split_first() else {
        return visit(from, to);
    };
    for step in 0..axis.len {
        for_each_place(inner, from + step * axis.from, to + step * axis.to, visit);
    }
}

/// Where the elements along some axes, innermost first, lie on one side.
fn places(axes: &[Axis], stride: fn(&Axis) -> usize) -> Vec<usize> {
    let mut places = Vec::with_capacity(count(axes));
    places.push(0);
    for axis in axes {
        let (inner, stride) = (places.len(), stride(axis));
        for earlier in 0..inner * (axis.len - 1) {
            places.push(places[earlier] + stride);
        }
    }
    places
}

/// Lists the places along the axes with the shortest strides, so that short axes cost no loops.
///
/// # Safety
///
/// As for [`scatter`].
unsafe fn move_singly<T: Copy>(source: *const T, out: *mut T, axes: &[Axis]) {
    let mut outer = Axes::from_slice(axes);
    outer.sort_unstable_by_key(|axis| std::cmp::Reverse(axis.from.min(axis.to)));
    let mut listed = Axes::new();
    while let Some(next) = outer
        .last()
        .filter(|next| count(&listed) * next.len <= MOST_LISTED)
    {
        listed.push(*next);
        outer.pop();
        if count(&listed) >= WANTED_RUN {
            break;
        }
    }
    listed.sort_unstable_by_key(|axis| axis.to);
    let (reads, writes) = (
        places(&listed, |axis| axis.from),
        places(&listed, |axis| axis.to),
    );
    let along = outer.pop().unwrap_or(Axis {
        len: 1,
        from: 0,
        to: 0,
    });
    let move_one = |from: usize, to: usize| {
        // SAFETY: both are sums of an index along each of the caller's axes times its stride.
        unsafe { *out.add(to) = *source.add(from) }
    };
    for_each_place(&outer, 0, 0, &mut |from, to| {
        if reads.len() < along.len.min(8) {
            for (read, write) in reads.iter().zip(&writes) {
                for step in 0..along.len {
                    move_one(
                        from + read + step * along.from,
                        to + write + step * along.to,
                    );
                }
            }
        } else {
            for step in 0..along.len {
                for (read, write) in reads.iter().zip(&writes) {
                    move_one(
                        from + read + step * along.from,
                        to + write + step * along.to,
                    );
                }
            }
        }
    });
}

impl Run {
    fn len(&self) -> usize {
        count(&self.axes)
    }

    /// Takes the axis that continues it, if that is wanted and among `free`.
    fn extend(&mut self, free: &mut Axes) -> bool {
        let next = free
            .iter()
            .position(|axis| (self.stride)(axis) == self.len());
        let next = next.filter(|_| self.len() < WANTED_RUN);
        self.axes.extend(next.map(|next| free.remove(next)));
        next.is_some()
    }
}

impl Transposition {
    /// `None` unless both runs are long enough for vectors.
    fn of(axes: &[Axis], width: usize) -> Option<Self> {
        let mut outer = Axes::from_slice(axes);
        let mut read = Run {
            axes: Axes::new(),
            stride: |axis| axis.from,
        };
        let mut written = Run {
            axes: Axes::new(),
            stride: |axis| axis.to,
        };
        loop {
            let (shorter, longer) = match read.len() <= written.len() {
                true => (&mut read, &mut written),
                false => (&mut written, &mut read),
            };
            if !shorter.extend(&mut outer) && !longer.extend(&mut outer) {
                break;
            }
        }
        let side = simd::tile_side(width);
        let suits_vectors = side > 1 && written.len() >= side && read.len() >= CACHE_LINE / width;
        suits_vectors.then(|| Self {
            is_output_one_run: matches!(read.axes[..], [only] if only.to == written.len()),
            source_rows: places(&written.axes, |axis| axis.from),
            output_rows: places(&read.axes, |axis| axis.to),
            outer,
        })
    }

    /// # Safety
    ///
    /// The plane must be readable from `source` and writable from `out`.
    unsafe fn run<const WIDTH: usize>(&self, source: *const [u8; WIDTH], out: *mut [u8; WIDTH]) {
        let (rows, columns) = (self.source_rows.len(), self.output_rows.len());
        let strip = CACHE_LINE / WIDTH;
        let is_large = self.output_rows[columns - 1] * WIDTH >= LARGE_OUTPUT && rows >= strip;
        if rows < strip && self.is_output_one_run {
            // SAFETY: the caller vouches for the same.
            return unsafe { self.run_into_short_rows(source, out) };
        }
        // The last strip overlaps the one before it, where the columns do not divide.
        for column in (0..columns)
            .step_by(strip)
            .map(|column| column.min(columns - strip))
        {
            // SAFETY: the strip lies in the plane, and the streams end below.
            unsafe {
                let output_rows = &self.output_rows[column..][..strip];
                transpose_strip(
                    source.add(column),
                    &self.source_rows,
                    out,
                    output_rows,
                    is_large,
                );
            }
        }
        if is_large {
            simd::end_streams();
        }
    }

    /// As for a kernel's window in a channels-last weight. Such rows are not worth staging.
    ///
    /// # Safety
    ///
    /// As for [`run`](Self::run), and the output's rows must follow each other.
    unsafe fn run_into_short_rows<const WIDTH: usize>(
        &self,
        source: *const [u8; WIDTH],
        out: *mut [u8; WIDTH],
    ) {
        let (rows, columns, side) = (
            self.source_rows.len(),
            self.output_rows.len(),
            simd::tile_side(WIDTH),
        );
        for row in (0..rows).step_by(side).map(|row| row.min(rows - side)) {
            for column in (0..columns)
                .step_by(side)
                .map(|column| column.min(columns - side))
            {
                // SAFETY: the tile lies in the plane, since the last ones overlap those before them.
                unsafe {
                    let (from, to) = (
                        source.add(column).cast(),
                        out.add(column * rows + row).cast(),
                    );
                    simd::transpose_tile::<WIDTH>(
                        from,
                        self.source_rows.as_ptr().add(row),
                        to,
                        rows * WIDTH,
                    );
                }
            }
        }
    }
}

/// Transposes rows of one cache line each. Strides that are powers of two put all rows into one set
/// of the cache, so each line is read whole and written whole, through a small buffer.
///
/// # Safety
///
/// There must be a tile's side of source rows or more, each with a cache line to read. There must
/// be an output row for each element of a line, with room for an element of each source row. With
/// `is_large`, [`simd::end_streams`] must follow.
#[inline(always)]
unsafe fn transpose_strip<const WIDTH: usize>(
    source: *const [u8; WIDTH],
    source_rows: &[usize],
    out: *mut [u8; WIDTH],
    output_rows: &[usize],
    is_large: bool,
) {
    const RUN: usize = 512;
    let (side, rows) = (simd::tile_side(WIDTH), source_rows.len());
    let mut stage = std::mem::MaybeUninit::<[[u8; RUN]; CACHE_LINE]>::uninit();
    let stage = stage.as_mut_ptr().cast::<u8>();
    for first in (0..rows)
        .step_by(RUN / WIDTH)
        .map(|first| first.min(rows - side))
    {
        let len = (rows - first).min(RUN / WIDTH);
        // SAFETY: the stage has a run for each output row, and the tiles fill the part of it that is
        // then copied out. The last tile overlaps the one before it, so none reaches past `len`.
        unsafe {
            for row in (0..len).step_by(side).map(|row| row.min(len - side)) {
                let tile_rows = source_rows.as_ptr().add(first + row);
                for column in (0..CACHE_LINE / WIDTH).step_by(side) {
                    let to = stage.add(column * RUN + row * WIDTH);
                    simd::transpose_tile::<WIDTH>(source.add(column).cast(), tile_rows, to, RUN);
                }
            }
            for (column, &start) in output_rows.iter().enumerate() {
                let (from, to) = (stage.add(column * RUN), out.add(start + first).cast());
                if is_large {
                    simd::stream(from, to, len * WIDTH)
                } else {
                    from.copy_to_nonoverlapping(to, len * WIDTH)
                }
            }
        }
    }
}
