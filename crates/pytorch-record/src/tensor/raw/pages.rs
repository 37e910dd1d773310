//! Output buffers. Faulting in fresh memory costs more than reading into it, so they ask for huge pages.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::error::{Result, error};
use crate::tensor::DType;
use crate::text::byte_size;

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

/// Untouched memory, or an error where `vec![0; len]` would abort.
pub fn zeroed<T: Pod>(len: usize) -> Result<Vec<T>> {
    let bytes = (len as u64).saturating_mul(size_of::<T>() as u64);
    bytemuck::try_zeroed_vec(len).map_err(|()| error!(Limit, "out of memory: cannot allocate {}", byte_size(bytes)))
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

#[cfg(not(target_os = "linux"))]
pub fn prefer_huge_pages(_: &[Buffer]) {}

#[cfg(target_os = "linux")]
pub fn prefer_huge_pages(buffers: &[Buffer]) {
    const PAGE: usize = 4 << 10;
    const HUGE_PAGE: usize = 2 << 20;
    for bytes in buffers.iter().map(Buffer::bytes).filter(|bytes| bytes.len() >= HUGE_PAGE) {
        let lead = bytes.as_ptr().addr() % PAGE;
        // SAFETY: the range covers only pages that the buffer lies in, and this advice changes no contents.
        unsafe {
            libc::madvise(bytes.as_ptr().wrapping_sub(lead).cast_mut().cast(), lead + bytes.len(), libc::MADV_HUGEPAGE)
        };
    }
}
