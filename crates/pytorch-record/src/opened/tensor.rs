//! One tensor of a record.

use std::fmt;

use super::Opened;
use crate::error::Result;
use crate::read::stats::Stats;
use crate::read::{Buffer, Reader};
use crate::rewrite::Entry;
use crate::tensor::DType;

/// One tensor of a [`Record`](crate::Record).
#[derive(Clone, Copy)]
pub struct RecordTensor<'a> {
    pub(crate) source: &'a Opened,
    pub(crate) entry: &'a Entry,
}

impl<'a> RecordTensor<'a> {
    /// Its key after the rules.
    pub fn key(&self) -> &'a str {
        &self.entry.key
    }

    /// Its shape after the rules.
    pub fn shape(&self) -> &'a [usize] {
        self.entry.tensor.shape()
    }

    /// Its dtype after the rules.
    pub fn dtype(&self) -> DType {
        self.entry.tensor.dtype
    }

    /// The device that it was saved from, such as `cuda:0`, if the format records one.
    pub fn device(&self) -> Option<&'a str> {
        self.source.rewriter.origin(self.entry).device.as_deref()
    }

    /// Reads its elements as they are: little-endian, in C order.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        Ok(self.read(self.dtype())?.bytes().into())
    }

    /// Reads its elements as `f32`, in C order.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        Ok(self.read(DType::F32)?.into_vec())
    }

    /// Reads a summary of its values, in bounded memory.
    pub fn stats(&self) -> Result<Stats> {
        Ok(self.source.stats(&[self.entry])?.remove(0))
    }

    pub(crate) fn read(&self, dtype: DType) -> Result<Buffer> {
        let Entry { key, tensor, .. } = self.entry;
        let read = || {
            self.source.admit([(&**key, tensor)])?;
            let request = self.entry.request(dtype)?;
            Reader::expecting([tensor]).run(|reader| reader.read_all(&[&request]))
        };
        let mut buffers = read().map_err(|error| self.source.error(error))?;
        Ok(buffers.remove(0))
    }
}

impl fmt::Debug for RecordTensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {:?} {}", self.key(), self.shape(), self.dtype())
    }
}
