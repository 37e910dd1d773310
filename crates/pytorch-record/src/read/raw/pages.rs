//! Output buffers. Faulting in fresh memory costs more than reading into it, so they ask for huge
//! pages.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::error::Result;
use crate::io::zeroed;
use crate::tensor::DType;

pub const HUGE_PAGE: usize = 2 << 20;

/// An ordinary `Vec` of the elements' width, so that a framework can take it over without a copy.
pub enum Buffer {
    One(Vec<u8>),
    Two(Vec<u16>),
    Four(Vec<u32>),
    Eight(Vec<u64>),
}

macro_rules! any_width {
    ($buffer:expr, $vec:ident => $body:expr) => {
        match $buffer {
            Buffer::One($vec) => $body,
            Buffer::Two($vec) => $body,
            Buffer::Four($vec) => $body,
            Buffer::Eight($vec) => $body,
        }
    };
}

impl Buffer {
    pub fn new(dtype: DType, count: usize) -> Result<Self> {
        Ok(match dtype.size() {
            1 => Self::One(zeroed(count)?),
            2 => Self::Two(zeroed(count)?),
            4 => Self::Four(zeroed(count)?),
            size => Self::Eight(zeroed(count * (size / 8))?),
        })
    }

    /// About to be filled with `len` bytes of any dtypes.
    pub fn for_bytes(len: usize) -> Result<Self> {
        let mut buffer = Self::Eight(zeroed(len.div_ceil(8))?);
        prepare(buffer.bytes_mut());
        Ok(buffer)
    }

    pub fn bytes(&self) -> &[u8] {
        any_width!(self, vec => cast_slice(vec))
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        any_width!(self, vec => cast_slice_mut(vec))
    }

    /// `T` must have the width of the buffer's dtype.
    pub fn into_vec<T: Pod>(self) -> Vec<T> {
        any_width!(self, vec => bytemuck::cast_vec(vec))
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self.bytes_mut()
    }
}

/// An empty vector with room for about `len` elements, on huge pages if it is large.
pub fn with_room<T>(len: usize) -> Vec<T> {
    let mut vec = Vec::new();
    vec.try_reserve_exact(len).ok();
    advise(vec.spare_capacity_mut(), false);
    vec
}

/// Asks for huge pages where they fit, and for the small pages at both ends in one call each rather
/// than a fault each.
pub fn prepare(bytes: &mut [u8]) {
    advise(bytes, true);
}

#[cfg(not(target_os = "linux"))]
fn advise<T>(_: &mut [T], _: bool) {}

#[cfg(target_os = "linux")]
fn advise<T>(memory: &mut [T], will_be_filled: bool) {
    const PAGE: usize = 4 << 10;

    const WORTH_A_CALL: usize = 8 * PAGE;
    let range = memory.as_mut_ptr_range();
    let (start, end) = (
        range.start.addr().next_multiple_of(PAGE),
        range.end.addr() / PAGE * PAGE,
    );
    let huge_start = start.next_multiple_of(HUGE_PAGE).min(end);
    let huge_end = (end / HUGE_PAGE * HUGE_PAGE).max(huge_start);
    let populate = libc::MADV_POPULATE_WRITE;
    let parts = [
        (huge_start, huge_end, libc::MADV_HUGEPAGE),
        (huge_end, end, populate),
        (start, huge_start, populate),
    ];
    for &(from, to, advice) in &parts[..if will_be_filled { 3 } else { 1 }] {
        if to >= from + WORTH_A_CALL {
            // SAFETY: the range lies within `memory`, and neither advice changes any contents.
            // Failure costs only time.
            unsafe { libc::madvise(range.start.with_addr(from).cast(), to - from, advice) };
        }
    }
}
