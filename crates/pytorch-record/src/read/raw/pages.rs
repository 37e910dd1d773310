//! Output buffers. Faulting in fresh memory costs more than reading into it, so they ask for huge
//! pages.

use std::ops::Range;
use std::sync::OnceLock;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use foldhash::HashMap;

use crate::error::Result;
use crate::io::zeroed;
use crate::tensor::DType;

pub const HUGE_PAGE: usize = 2 << 20;
const PAGE: usize = 4 << 10;
const WORTH_A_CALL: usize = 8 * PAGE;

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
    let [_, middle, _] = parts(addresses(vec.spare_capacity_mut()));
    system::advise(middle, Advice::UseHugePages);
    vec
}

/// Readies memory that is about to be filled.
pub fn prepare(bytes: &mut [u8]) {
    Seams::default().prepare(bytes);
}

/// The huge pages that several buffers fill between them. An allocator's header splits each of them
/// into small pages, which take four times as long to fault in; that is half of a 4 MB tensor.
#[derive(Default)]
pub struct Seams {
    /// By their numbers, with whether they could be joined.
    pages: HashMap<usize, OnceLock<bool>>,
}

#[derive(Clone, Copy)]
enum Advice {
    UseHugePages,
    /// One call in place of a fault for each page.
    Populate,
    /// Makes one huge page of small ones.
    Collapse,
}

impl Seams {
    pub fn between(buffers: &[Buffer]) -> Self {
        let mut filled = HashMap::<usize, usize>::default();
        for buffer in buffers
            .iter()
            .filter(|buffer| buffer.bytes().len() >= WORTH_A_CALL)
        {
            let [head, _, tail] = parts(addresses(buffer.bytes()));
            for end in [head, tail] {
                *filled.entry(end.start / HUGE_PAGE).or_default() += end.len();
            }
        }
        let mostly_filled = filled
            .into_iter()
            .filter(|&(_, bytes)| bytes >= HUGE_PAGE / 8 * 7);
        Self {
            pages: mostly_filled
                .map(|(page, _)| (page, OnceLock::new()))
                .collect(),
        }
    }

    /// Readies memory that is about to be filled.
    pub fn prepare(&self, bytes: &mut [u8]) {
        if bytes.len() < WORTH_A_CALL {
            return;
        }
        let [head, middle, tail] = parts(addresses(bytes));
        system::advise(middle, Advice::UseHugePages);
        for end in [head, tail] {
            if !self.join(end.start / HUGE_PAGE) {
                system::advise(end, Advice::Populate);
            }
        }
    }

    /// Whether the page needs no more faults.
    fn join(&self, page: usize) -> bool {
        let range = page * HUGE_PAGE..(page + 1) * HUGE_PAGE;
        let collapse =
            || !system::is_mostly_resident(page) && system::advise(range, Advice::Collapse);
        self.pages
            .get(&page)
            .is_some_and(|joined| *joined.get_or_init(collapse))
    }
}

fn addresses<T>(memory: &[T]) -> Range<usize> {
    let Range { start, end } = memory.as_ptr_range();
    start.addr()..end.addr()
}

/// The whole huge pages in a range, and what comes before and after them.
fn parts(Range { start, end }: Range<usize>) -> [Range<usize>; 3] {
    let huge_start = start.next_multiple_of(HUGE_PAGE).min(end);
    let huge_end = (end / HUGE_PAGE * HUGE_PAGE).max(huge_start);
    [start..huge_start, huge_start..huge_end, huge_end..end]
}

#[cfg(not(target_os = "linux"))]
mod system {
    pub fn advise(_: super::Range<usize>, _: super::Advice) -> bool {
        false
    }

    pub fn is_mostly_resident(_: usize) -> bool {
        false
    }
}

#[cfg(target_os = "linux")]
mod system {
    use std::ops::Range;
    use std::ptr::without_provenance_mut;

    use super::{Advice, HUGE_PAGE, PAGE, WORTH_A_CALL};

    /// Whether the advice was taken, for the whole pages in the range.
    pub fn advise(range: Range<usize>, advice: Advice) -> bool {
        /// The libc crate has it for glibc only.
        const MADV_COLLAPSE: i32 = 25;
        let (start, end) = (range.start.next_multiple_of(PAGE), range.end / PAGE * PAGE);
        let advice = match advice {
            Advice::UseHugePages => libc::MADV_HUGEPAGE,
            Advice::Populate => libc::MADV_POPULATE_WRITE,
            Advice::Collapse => MADV_COLLAPSE,
        };
        // SAFETY: none of the three changes any contents or frees anything, whoever owns the range.
        // Failure costs only time.
        end >= start + WORTH_A_CALL
            && unsafe { libc::madvise(without_provenance_mut(start), end - start, advice) } == 0
    }

    pub fn is_mostly_resident(huge_page: usize) -> bool {
        let mut flags = [0u8; HUGE_PAGE / PAGE];
        // SAFETY: it writes a byte for each page, and no system has smaller pages than `PAGE`.
        unsafe {
            libc::mincore(
                without_provenance_mut(huge_page * HUGE_PAGE),
                HUGE_PAGE,
                flags.as_mut_ptr(),
            )
        };
        2 * flags.iter().filter(|&flag| flag & 1 == 1).count() > flags.len()
    }
}
