//! The CRC of a storage that is read or written in pieces, in any order.

use std::cmp::Reverse;
use std::ops::Range;

use crc32fast::Hasher;

use crate::error::{Result, bail};

/// Fewer pieces are not worth joining yet.
const FEW_PIECES: usize = 1024;

/// The checksum of some of a storage's bytes.
pub struct Checksummed {
    start: u64,
    len: u64,
    crc: u32,
}

/// Pieces are joined where they meet, so that there are never many more than there are gaps.
#[derive(Default)]
pub struct Checksums {
    pieces: Vec<Checksummed>,
    len_after_joining: usize,
}

impl Checksummed {
    pub fn new(start: u64, bytes: &[u8]) -> Self {
        Self {
            start,
            len: bytes.len() as u64,
            crc: crc32fast::hash(bytes),
        }
    }

    fn end(&self) -> u64 {
        self.start + self.len
    }

    fn append(&mut self, next: &Self) {
        let mut both = Hasher::new_with_initial_len(self.crc, self.len);
        both.combine(&Hasher::new_with_initial_len(next.crc, next.len));
        self.crc = both.finalize();
        self.len += next.len;
    }
}

impl Checksums {
    pub fn add(&mut self, piece: Checksummed) {
        self.pieces.push(piece);
        if self.pieces.len() > 2 * self.len_after_joining + FEW_PIECES {
            self.join();
        }
    }

    /// What is still to be added of a storage of `len` bytes.
    pub fn gaps(&mut self, len: u64) -> Vec<Range<u64>> {
        self.join();
        let starts = [0]
            .into_iter()
            .chain(self.pieces.iter().map(Checksummed::end));
        let ends = self.pieces.iter().map(|piece| piece.start).chain([len]);
        let gaps = starts.zip(ends).map(|(start, end)| start..end);
        gaps.filter(|gap| !gap.is_empty()).collect()
    }

    /// The whole storage's, once there are no gaps.
    pub fn crc(&mut self) -> u32 {
        self.join();
        self.pieces.first().map_or(0, |whole| whole.crc)
    }

    /// Of two pieces that overlap, the later one is forgotten.
    fn join(&mut self) {
        self.pieces
            .sort_by_key(|piece| (piece.start, Reverse(piece.len)));
        self.pieces.dedup_by(|next, kept| {
            let is_used_up = next.start <= kept.end();
            if next.start == kept.end() {
                kept.append(next);
            }
            is_used_up
        });
        self.len_after_joining = self.pieces.len();
    }
}

pub fn check_crc(recorded: Option<u32>, actual: u32) -> Result<()> {
    match recorded {
        Some(recorded) if recorded != actual => bail!(
            Damaged,
            "corrupt data: its CRC is {actual:08x} but the zip records {recorded:08x}; download or copy the file again"
        ),
        _ => Ok(()),
    }
}
