//! The bytes that tensors are views of.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::check_crc;
use crate::error::Result;
use crate::io::Blob;

pub struct Storage {
    pub len: u64,
    pub crc: Option<u32>,
    place: OnceLock<Result<Blob>>,
    locate: Option<Box<dyn Fn() -> Result<Blob> + Send + Sync>>,
    verified: AtomicBool,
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

    /// Compares the CRC of all its bytes with the recorded one.
    pub fn verify(&self, crc: u32) -> Result<()> {
        check_crc(self.crc, crc)?;
        self.verified.store(true, Relaxed);
        Ok(())
    }
}
