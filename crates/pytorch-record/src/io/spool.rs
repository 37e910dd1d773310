//! Unnamed temporary files, for data that may not fit in memory.

use std::io::Read;
use std::sync::Arc;

use super::{Blob, Input, write_all_at};
use crate::error::{Error, Result, error, io_error};

#[derive(Clone)]
pub struct Spool(Arc<Input>);

impl Spool {
    pub fn new() -> Result<Self> {
        let file = tempfile::tempfile().map_err(spool_error)?;
        Ok(Self(Arc::new(Input::Spool(file))))
    }

    pub fn write_at(&self, position: u64, bytes: &[u8]) -> Result<()> {
        let Input::Spool(file) = &*self.0 else {
            unreachable!("a spool is made with its own kind of input")
        };
        write_all_at(file, position, bytes).map_err(spool_error)
    }

    pub fn range(&self, start: u64, len: u64) -> Blob {
        Blob {
            input: self.0.clone(),
            start,
            len,
        }
    }

    /// Copies a stream to `start`.
    pub fn fill_from(&self, mut stream: impl Read, start: u64) -> Result<Blob> {
        let (mut piece, mut len) = (Vec::new(), 0);
        while stream
            .by_ref()
            .take(256 << 10)
            .read_to_end(&mut piece)
            .map_err(io_error)?
            > 0
        {
            self.write_at(start + len, &piece)?;
            len += piece.len() as u64;
            piece.clear();
        }
        Ok(self.range(start, len))
    }
}

fn spool_error(cause: std::io::Error) -> Error {
    error!(
        Io,
        "cannot write a temporary file into {}: {cause}; point TMPDIR at a folder with room",
        std::env::temp_dir().display()
    )
    .caused_by(cause)
}
