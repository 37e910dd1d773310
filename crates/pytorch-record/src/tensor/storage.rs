//! The bytes that tensors are views of.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::check_crc;
use crate::error::Result;
use crate::io::Blob;
use crate::io::remote::RemoteFile;

pub struct Storage {
    pub len: u64,
    pub crc: Option<u32>,
    place: OnceLock<Result<Blob>>,
    locate: Option<Box<dyn Fn() -> Result<Blob> + Send + Sync>>,
    /// Until it is found, for a storage on a server.
    frame: Option<Box<Frame>>,
    verified: AtomicBool,
}

/// A range that holds a storage's bytes, and what must be read to find them.
#[derive(Clone)]
pub struct Frame {
    pub blob: Blob,
    pub framing: Framing,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Framing {
    /// A header at most.
    Header,
    /// A header and a directory at the end.
    Archive,
    /// All of it.
    Compressed,
}

impl Storage {
    pub fn new(blob: Blob) -> Arc<Self> {
        Arc::new(Self {
            len: blob.len,
            crc: None,
            place: Ok(blob).into(),
            locate: None,
            frame: None,
            verified: false.into(),
        })
    }

    /// A storage that is found, or inflated, when it is first read.
    pub fn lazy(
        len: u64,
        crc: Option<u32>,
        frame: Option<Frame>,
        locate: impl Fn() -> Result<Blob> + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            len,
            crc,
            place: OnceLock::new(),
            locate: Some(Box::new(locate)),
            frame: frame.map(Box::new),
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

    /// The file on a server that it lies in, as far as is known without reading.
    pub fn remote(&self) -> Option<&Arc<RemoteFile>> {
        match self.place.get() {
            Some(Ok(blob)) => blob.remote(),
            _ => self.frame.as_ref()?.blob.remote(),
        }
    }

    /// For a [remote](Self::remote) storage.
    pub(super) fn frame(&self) -> Frame {
        match (self.place.get(), &self.frame) {
            (Some(Ok(blob)), _) => Frame {
                blob: blob.clone(),
                framing: Framing::Header,
            },
            (_, frame) => (**frame
                .as_ref()
                .expect("a remote storage has a place or a frame"))
            .clone(),
        }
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
