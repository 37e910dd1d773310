//! The bytes that tensors are views of, and the checksums over them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use crc32fast::Hasher;

use crate::error::{Result, bail};
use crate::io::Blob;

pub struct Storage {
    pub len: u64,
    pub crc: Option<u32>,
    place: OnceLock<Result<Blob>>,
    locate: Option<Box<dyn Fn() -> Result<Blob> + Send + Sync>>,
    verified: AtomicBool,
}

/// The checksum of some of a storage's bytes.
pub struct Checksummed {
    pub start: u64,
    pub len: u64,
    pub crc: u32,
}

impl Storage {
    pub fn new(blob: Blob) -> Arc<Self> {
        Arc::new(Self {
            len: blob.len,
            crc: None,
            place: Ok(blob).into(),
            locate: None,
            verified: false.into(),
        })
    }

    /// A storage that is found, or inflated, when it is first read.
    pub fn lazy(
        len: u64,
        crc: Option<u32>,
        locate: impl Fn() -> Result<Blob> + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            len,
            crc,
            place: OnceLock::new(),
            locate: Some(Box::new(locate)),
            verified: false.into(),
        })
    }

    pub fn blob(&self) -> Result<&Blob> {
        let locate = || {
            self.locate
                .as_ref()
                .expect("a storage has a place or a way to find it")()
        };
        self.place
            .get_or_init(locate)
            .as_ref()
            .map_err(Clone::clone)
    }

    /// Whether an earlier read has checked every byte.
    pub fn is_verified(&self) -> bool {
        self.verified.load(Relaxed)
    }

    /// Compares pieces that cover the storage, in order, with its recorded CRC.
    pub fn verify(&self, pieces: &[Checksummed]) -> Result<()> {
        check_crc(self.crc, combined_crc(pieces))?;
        self.verified.store(true, Relaxed);
        Ok(())
    }
}

impl Checksummed {
    pub fn new(start: u64, bytes: &[u8]) -> Self {
        Self {
            start,
            len: bytes.len() as u64,
            crc: crc32fast::hash(bytes),
        }
    }
}

/// Of pieces that follow each other.
pub fn combined_crc(pieces: &[Checksummed]) -> u32 {
    let crcs = pieces
        .iter()
        .map(|piece| Hasher::new_with_initial_len(piece.crc, piece.len));
    let whole = crcs.reduce(|mut whole, piece| {
        whole.combine(&piece);
        whole
    });
    whole.map_or(0, Hasher::finalize)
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
