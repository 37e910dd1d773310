//! A file on its way into the cache: in pieces side by side, hashed as they join up, and taken up
//! again where an earlier run stopped.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, mpsc};
use std::thread;

use super::cache::unwritable;
use super::hashes::{FileHash, Hasher};
use super::partial::{Partial, Piece};
use crate::error::error;
use crate::format::remote::http::{HttpFile, Trouble};
use crate::io::remote::{CONNECTIONS, Ranges, side_by_side};
use crate::progress::Meter;
use crate::sync::lock;

pub struct Download<'a> {
    pub file: &'a HttpFile,
    pub hash: &'a FileHash,
    pub meter: &'a Meter,
}

impl Download<'_> {
    /// Works at `path`, and leaves the file there if it has its hash.
    pub fn run(&self, path: &Path) -> Result<(), Trouble> {
        let partial = Partial::open(path).map_err(unwritable)?;
        let pieces = partial.pieces(self.file.len);
        let is_resumed = pieces.iter().any(|piece| piece.received > 0);
        let filled = self.fill(&partial, &pieces);
        if filled.is_err() && partial.is_empty() {
            partial.remove().ok();
        }
        if self.hash.matches(filled?) {
            return Ok(partial.keep(self.file.len).map_err(unwritable)?);
        }
        partial.remove().map_err(unwritable)?;
        drop(partial);
        // A crash may have lost bytes that were counted.
        if is_resumed {
            return self.run(path);
        }
        Err(error!(
            Hub,
            "the download does not match its announced hash, so it was not kept; run again to retry"
        )
        .into())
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
            partial.write(position, bytes).map_err(unwritable)?;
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
        let (must_stop, ending) = (&AtomicBool::new(false), &Mutex::new(None));
        let fetch = move |piece: &Piece| match self.fill_piece(partial, piece, must_stop) {
            Ok(Ranges::Served) => finished.send(piece.number).map_err(|_| stopped()),
            // The first to end otherwise tells why, and stops the rest.
            other => {
                if !must_stop.swap(true, Relaxed) {
                    *lock(ending) = Some(other);
                }
                Err(stopped())
            }
        };
        let hashed = thread::scope(|scope| {
            let hashing = thread::Builder::new()
                .spawn_scoped(scope, move || partial.hash(pieces, &arrivals, hasher))?;
            side_by_side(pieces, CONNECTIONS, fetch).ok();
            hashing
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        hashed.map_err(unwritable)?;
        lock(ending).take().unwrap_or(Ok(Ranges::Served))
    }

    fn fill_piece(
        &self,
        partial: &Partial,
        piece: &Piece,
        must_stop: &AtomicBool,
    ) -> Result<Ranges, Trouble> {
        let sink = &mut |position, bytes: &[u8]| {
            if must_stop.load(Relaxed) {
                return Err(stopped());
            }
            let written = partial.write(position, bytes);
            written
                .and_then(|()| partial.count(piece, position + bytes.len() as u64))
                .map_err(unwritable)?;
            self.meter.add(bytes.len() as u64)
        };
        self.file
            .receive(piece.range.start + piece.received..piece.range.end, sink)
    }
}

fn stopped() -> crate::Error {
    error!(Interrupted, "interrupted")
}
