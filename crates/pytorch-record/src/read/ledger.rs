//! What a pass has read, for the checks at its end: each storage's CRC, and that no file changed.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use rayon::prelude::*;

use super::{Context, PIECE_BYTES, Reader, workers};
use crate::error::Result;
use crate::io::Input;
use crate::sync::lock;
use crate::tensor::Storage;
use crate::tensor::checksums::{Checksummed, Checksums};

/// Shorter scraps of a strided read are not worth remembering; the final check reads them again.
const SCRAP_BYTES: usize = 2 << 10;

#[derive(Default)]
pub struct Ledger {
    partly_read: Mutex<HashMap<usize, Account>>,
    inputs: Mutex<HashMap<usize, Arc<Input>>>,
    last_input: AtomicUsize,
}

/// What has been read of one storage.
struct Account {
    storage: Arc<Storage>,
    key: String,
    checksums: Checksums,
    /// Whether the rest must be read too, for its CRC.
    must_cover: bool,
}

impl Context<'_> {
    /// Reads stored bytes, and enters them in the ledger. A scrap is one of several with gaps
    /// between them.
    pub(super) fn read_stored(
        self,
        storage: &Arc<Storage>,
        start: u64,
        out: &mut [u8],
        is_scrap: bool,
    ) -> Result<()> {
        let ledger = &self.reader.ledger;
        let blob = storage.blob()?;
        ledger.note_input(&blob.input);
        blob.read_at(start, out)?;
        if storage.crc.is_none() {
            return Ok(());
        }
        if out.len() as u64 == storage.len {
            return storage.verify(crc32fast::hash(out));
        }
        let is_worth_noting = !is_scrap || out.len() >= SCRAP_BYTES || blob.remote().is_some();
        let piece = is_worth_noting.then(|| Checksummed::new(start, out));
        let open = || Account {
            storage: storage.clone(),
            key: self.key.into(),
            checksums: Checksums::default(),
            must_cover: false,
        };
        let mut accounts = lock(&ledger.partly_read);
        let account = accounts
            .entry(Arc::as_ptr(storage).addr())
            .or_insert_with(open);
        account.must_cover |= !self.is_share;
        if let Some(piece) = piece {
            account.checksums.add(piece);
        }
        Ok(())
    }
}

impl Ledger {
    pub fn settle(&self, reader: &Reader) -> Result<()> {
        let accounts = std::mem::take(&mut *lock(&self.partly_read));
        for mut account in accounts.into_values() {
            account
                .settle(reader)
                .map_err(|error| match &*account.key {
                    "" => error,
                    key => error.within(key),
                })?;
        }
        Ok(())
    }

    pub fn check_unchanged(&self) -> Result<()> {
        lock(&self.inputs)
            .values()
            .try_for_each(|input| input.check_unchanged())
    }

    fn note_input(&self, input: &Arc<Input>) {
        let address = Arc::as_ptr(input).addr();
        if matches!(**input, Input::File { .. } | Input::Remote(_))
            && self.last_input.load(Relaxed) != address
        {
            lock(&self.inputs)
                .entry(address)
                .or_insert_with(|| input.clone());
            self.last_input.store(address, Relaxed);
        }
    }
}

impl Account {
    fn settle(&mut self, reader: &Reader) -> Result<()> {
        let storage = &self.storage;
        let gaps = self.checksums.gaps(storage.len);
        let unread: u64 = gaps.iter().map(|gap| gap.end - gap.start).sum();
        // A check may double what is fetched, and no more.
        let is_too_dear = storage.remote().is_some() && unread > storage.len / 2;
        if unread > 0 && (!self.must_cover || is_too_dear || storage.is_verified()) {
            return Ok(());
        }
        let pieces_of = |gap: Range<u64>| {
            let end = gap.end;
            gap.step_by(PIECE_BYTES)
                .map(move |start| start..end.min(start + PIECE_BYTES as u64))
        };
        let unread: Vec<_> = gaps.into_iter().flat_map(pieces_of).collect();
        let checksum = |&Range { start, end }: &Range<u64>| {
            reader
                .context("")
                .with_scratch((end - start) as usize, |bytes| {
                    storage.blob()?.read_at(start, bytes)?;
                    Ok(Checksummed::new(start, bytes))
                })
        };
        let rest: Result<Vec<_>> = if reader.is_serial || unread.len() < 8 {
            unread.iter().map(checksum).collect()
        } else {
            workers::start();
            unread.par_iter().map(checksum).collect()
        };
        for piece in rest? {
            self.checksums.add(piece);
        }
        storage.verify(self.checksums.crc())
    }
}
