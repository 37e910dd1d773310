//! A pickle's bytes, fetched as the machine advances, since its length is known only at its end.

use std::io::Read;
use std::sync::Arc;

use super::Span;
use crate::error::{Result, io_error, truncated};

pub struct Stream<'a> {
    pub bytes: Arc<Vec<u8>>,
    pub position: usize,
    input: &'a mut dyn Read,
    unread: u64,
}

impl<'a> Stream<'a> {
    pub fn new(bytes: Arc<Vec<u8>>, input: &'a mut dyn Read, unread: u64) -> Self {
        Self {
            bytes,
            position: 0,
            input,
            unread,
        }
    }

    #[inline]
    pub fn take(&mut self, len: u64) -> Result<Span> {
        let buffered = (self.bytes.len() - self.position) as u64;
        if len > buffered {
            self.fetch(len - buffered)?;
        }
        let span = Span {
            start: self.position,
            len: len as usize,
        };
        self.position += span.len;
        Ok(span)
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let span = self.take(N as u64)?;
        Ok(std::array::from_fn(|i| self.bytes[span.start + i]))
    }

    /// An unsigned little-endian integer of `N` bytes.
    #[inline]
    pub fn uint<const N: usize>(&mut self) -> Result<u64> {
        Ok(self
            .array::<N>()?
            .iter()
            .rev()
            .fold(0, |sum, &byte| sum << 8 | u64::from(byte)))
    }

    /// Bytes after a length of `N` bytes.
    pub fn counted<const N: usize>(&mut self) -> Result<Span> {
        let len = self.uint::<N>()?;
        self.take(len)
    }

    /// Bytes up to a newline, which is skipped.
    pub fn line(&mut self) -> Result<Span> {
        let start = self.position;
        while self.array()? != *b"\n" {}
        Ok(Span {
            start,
            len: self.position - 1 - start,
        })
    }

    pub fn slice(&self, span: Span) -> &[u8] {
        &self.bytes[span.start..][..span.len]
    }

    #[cold]
    fn fetch(&mut self, missing: u64) -> Result<()> {
        if missing > self.unread {
            return Err(truncated(format_args!(
                "{} more bytes are needed",
                missing - self.unread
            )));
        }
        let ahead = self.bytes.len().clamp(512, 1 << 20) as u64;
        let len = missing.max(ahead).min(self.unread);
        let bytes = Arc::make_mut(&mut self.bytes);
        bytes
            .try_reserve(len as usize)
            .map_err(|error| io_error(error.into()))?;
        let start = bytes.len();
        bytes.resize(start + len as usize, 0);
        self.unread -= len;
        self.input.read_exact(&mut bytes[start..]).map_err(io_error)
    }
}
