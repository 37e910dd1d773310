//! A file on its way into the cache: in pieces side by side, hashed as they join up, and taken up
//! again where an earlier run stopped.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, mpsc};
use std::thread;

use super::cache::unwritable;
use super::hashes::{FileHash, Hasher};
use crate::error::error;
use crate::format::remote::http::{HttpFile, Trouble};
use crate::io::remote::{CONNECTIONS, Ranges, side_by_side};
use crate::io::{read_exact_at, write_all_at};
use crate::progress::Meter;
use crate::sync::lock;

const LEAST_PIECE_BYTES: u64 = 1 << 20;
const MOST_PIECE_BYTES: u64 = 16 << 20;
const COUNT_BYTES: u64 = 8;

pub struct Download<'a> {
    pub file: &'a HttpFile,
    pub hash: &'a FileHash,
    pub meter: &'a Meter,
}

/// The bytes so far, and beside them a count of those received for each piece.
struct Partial {
    path: PathBuf,
    bytes: File,
    counts: File,
}

struct Piece {
    number: usize,
    range: Range<u64>,
    received: u64,
}

impl Download<'_> {
    /// Works at `path`, and leaves the file there if it has its hash.
    pub fn run(&self, path: &Path) -> Result<(), Trouble> {
        let partial = Partial::open(path).map_err(unwritable)?;
        let pieces = partial.pieces(self.file.len);
        let is_resumed = pieces.iter().any(|piece| piece.received > 0);
        let hasher = self
            .fill(&partial, &pieces)
            .inspect_err(|_| partial.remove_if_empty())?;
        let is_right = self.hash.matches(hasher);
        partial.finish(is_right).map_err(unwritable)?;
        match (is_right, is_resumed) {
            (true, _) => Ok(()),
            // A crash may have lost bytes that were counted.
            (false, true) => self.run(path),
            (false, false) => Err(error!(
                Hub,
                "the download does not match its announced hash, so it was not kept; run again to retry"
            )
            .into()),
        }
    }

    fn fill(&self, partial: &Partial, pieces: &[Piece]) -> Result<Hasher, Trouble> {
        self.meter
            .add(pieces.iter().map(|piece| piece.received).sum())?;
        let mut hasher = self.hash.hasher(self.file.len);
        if self.fill_side_by_side(partial, pieces, &mut hasher)? == Ranges::Served {
            return Ok(hasher);
        }
        let mut hasher = self.hash.hasher(self.file.len);
        self.file.receive_all(&mut |position, bytes| {
            write_all_at(&partial.bytes, position, bytes).map_err(unwritable)?;
            hasher.update(bytes);
            self.meter.add(bytes.len() as u64)
        })?;
        Ok(hasher)
    }

    fn fill_side_by_side(
        &self,
        partial: &Partial,
        pieces: &[Piece],
        hasher: &mut Hasher,
    ) -> Result<Ranges, Trouble> {
        let (finished, arrivals) = mpsc::channel();
        let (must_stop, ending) = (AtomicBool::new(false), Mutex::new(None));
        let fetch = |piece: &Piece| match self.fill_piece(partial, piece, &must_stop) {
            Ok(Ranges::Served) => finished.send(piece.number).map_err(|_| stopped()),
            // The first to end otherwise tells why, and stops the rest.
            other => {
                if !must_stop.swap(true, Relaxed) {
                    *lock(&ending) = Some(other);
                }
                Err(stopped())
            }
        };
        let hashed = thread::scope(|scope| {
            let hashing = thread::Builder::new()
                .spawn_scoped(scope, move || partial.hash(pieces, &arrivals, hasher))?;
            side_by_side(pieces, CONNECTIONS, fetch).ok();
            finished.send(usize::MAX).ok();
            hashing
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        hashed.map_err(unwritable)?;
        lock(&ending).take().unwrap_or(Ok(Ranges::Served))
    }

    fn fill_piece(
        &self,
        partial: &Partial,
        piece: &Piece,
        must_stop: &AtomicBool,
    ) -> Result<Ranges, Trouble> {
        let Range { start, end } = piece.range;
        let sink = &mut |position, bytes: &[u8]| {
            if must_stop.load(Relaxed) {
                return Err(stopped());
            }
            let received = position + bytes.len() as u64 - start;
            write_all_at(&partial.bytes, position, bytes)
                .and_then(|()| {
                    write_all_at(
                        &partial.counts,
                        piece.number as u64 * COUNT_BYTES,
                        &received.to_le_bytes(),
                    )
                })
                .map_err(unwritable)?;
            self.meter.add(bytes.len() as u64)
        };
        self.file.receive(start + piece.received..end, sink)
    }
}

impl Partial {
    fn open(path: &Path) -> io::Result<Self> {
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
    fn pieces(&self, len: u64) -> Vec<Piece> {
        let piece_bytes = len
            .div_ceil(CONNECTIONS as u64)
            .clamp(LEAST_PIECE_BYTES, MOST_PIECE_BYTES);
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

    /// Hashes each piece once all before it have arrived. A number that is no piece's ends it.
    fn hash(
        &self,
        pieces: &[Piece],
        arrivals: &mpsc::Receiver<usize>,
        hasher: &mut Hasher,
    ) -> io::Result<()> {
        let mut has_arrived = vec![false; pieces.len()];
        for piece in pieces {
            while !has_arrived[piece.number] {
                match arrivals
                    .recv()
                    .ok()
                    .and_then(|number| has_arrived.get_mut(number))
                {
                    Some(mark) => *mark = true,
                    None => return Ok(()),
                }
            }
            hasher.read(&self.bytes, piece.range.clone())?;
        }
        Ok(())
    }

    fn finish(self, is_kept: bool) -> io::Result<()> {
        let Self {
            path,
            bytes,
            counts,
        } = self;
        drop((bytes, counts));
        fs::remove_file(counts_path(&path)).ok();
        if is_kept {
            Ok(())
        } else {
            fs::remove_file(path)
        }
    }

    fn remove_if_empty(&self) {
        if self
            .bytes
            .metadata()
            .is_ok_and(|metadata| metadata.len() == 0)
        {
            fs::remove_file(&self.path).ok();
            fs::remove_file(counts_path(&self.path)).ok();
        }
    }
}

fn counts_path(path: &Path) -> PathBuf {
    path.with_extension("counts")
}

fn stopped() -> crate::Error {
    error!(Interrupted, "interrupted")
}
