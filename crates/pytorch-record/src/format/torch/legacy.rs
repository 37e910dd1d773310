//! What `torch.save` wrote before torch 1.6, and plain pickles.

use super::rebuild::Rebuilder;
use super::stream::{self, Stream};
use super::walk;
use crate::error::Result;
use crate::format::checkpoint::{Checkpoint, Nesting};
use crate::io::Blob;

pub fn open(blob: &Blob, nesting: Nesting) -> Result<Checkpoint> {
    let Stream { object, storages } = stream::read(blob)?;
    let format = if storages.is_some() {
        "torch legacy"
    } else {
        "pickle"
    };
    let storages = storages.unwrap_or_default();
    let find = |key: &str| {
        storages
            .get(key)
            .cloned()
            .ok_or_else(|| stream::missing_storage(key))
    };
    walk::name_tensors(Rebuilder::new(&object, &find), None, format, nesting)
}
