//! An unfinished download on disk.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::mpsc::Receiver;

use super::hashes::Hasher;
use crate::io::remote::{CONNECTIONS, ONE_CONNECTION_BYTES};
use crate::io::{read_exact_at, write_all_at};

const LEAST_PIECE_BYTES: u64 = 1 << 20;
const MOST_PIECE_BYTES: u64 = 16 << 20;
const COUNT_BYTES: u64 = 8;

/// The bytes so far, and beside them a count of those received for each piece.
pub struct Partial {
    path: PathBuf,
    bytes: File,
    counts: File,
}

pub struct Piece {
    pub number: usize,
    pub range: Range<u64>,
    pub received: u64,
}

impl Partial {
    pub fn open(path: &Path) -> io::Result<Self> {
        let open = |path: &Path| {
            File::options()
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .open(path)
        };
        let (bytes, counts) = (open(path)?, open(&counts_path(path))?);
        if bytes.metadata()?.len() == 0 {
            counts.set_len(0)?;
        }
        Ok(Self {
            path: path.into(),
            bytes,
            counts,
        })
    }

    /// A file of one length is always cut in the same places.
    pub fn pieces(&self, len: u64) -> Vec<Piece> {
        let piece_bytes = match len {
            ..=ONE_CONNECTION_BYTES => MOST_PIECE_BYTES,
            _ => len
                .div_ceil(CONNECTIONS as u64)
                .clamp(LEAST_PIECE_BYTES, MOST_PIECE_BYTES),
        };
        let written = self.bytes.metadata().map_or(0, |metadata| metadata.len());
        let piece = |(number, start): (usize, u64)| {
            let range = start..len.min(start + piece_bytes);
            let mut count = [0; COUNT_BYTES as usize];
            let counted = read_exact_at(&self.counts, number as u64 * COUNT_BYTES, &mut count);
            let received = counted.map_or(0, |()| u64::from_le_bytes(count));
            Piece {
                number,
                received: received.min(range.end.min(written).saturating_sub(start)),
                range,
            }
        };
        (0..len)
            .step_by(piece_bytes as usize)
            .enumerate()
            .map(piece)
            .collect()
    }

    pub fn write(&self, position: u64, bytes: &[u8]) -> io::Result<()> {
        write_all_at(&self.bytes, position, bytes)
    }

    /// Notes that a piece has been written up to `end`.
    pub fn count(&self, piece: &Piece, end: u64) -> io::Result<()> {
        let received = end - piece.range.start;
        write_all_at(
            &self.counts,
            piece.number as u64 * COUNT_BYTES,
            &received.to_le_bytes(),
        )
    }

    /// Hashes each piece once all before it have arrived, until no more can.
    pub fn hash(
        &self,
        pieces: &[Piece],
        arrivals: &Receiver<usize>,
        hasher: &mut Hasher,
    ) -> io::Result<()> {
        let mut has_arrived = vec![false; pieces.len()];
        for piece in pieces {
            while !has_arrived[piece.number] {
                match arrivals.recv() {
                    Ok(number) => has_arrived[number] = true,
                    Err(_) => return Ok(()),
                }
            }
            hasher.read(&self.bytes, piece.range.clone())?;
        }
        Ok(())
    }

    /// Leaves the first `len` bytes, which are all that a hash has covered.
    pub fn keep(self, len: u64) -> io::Result<()> {
        fs::remove_file(counts_path(&self.path)).ok();
        self.bytes.set_len(len)
    }

    pub fn remove(&self) -> io::Result<()> {
        fs::remove_file(counts_path(&self.path)).ok();
        fs::remove_file(&self.path)
    }

    pub fn is_empty(&self) -> bool {
        self.bytes
            .metadata()
            .is_ok_and(|metadata| metadata.len() == 0)
    }
}

fn counts_path(path: &Path) -> PathBuf {
    path.with_extension("counts")
}
