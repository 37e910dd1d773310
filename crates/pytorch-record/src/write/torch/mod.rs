//! What `torch.save` writes: a zip of `data.pkl` and one entry for each storage.

mod nest;
mod pickle;
mod zip;

use std::sync::Mutex;

use foldhash::HashMap;

pub use nest::Beside;

use self::zip::Zip;
use super::Item;
use super::stream::Stream;
use crate::error::Result;
use crate::io::replace::Replacement;
use crate::sync::lock;
use crate::tensor::checksums::{Checksummed, Checksums};

const ROOT: &str = "archive";

pub fn write(
    items: &[Item],
    beside: Option<Beside>,
    file: &Replacement,
    stream: &mut Stream<'_>,
) -> Result<()> {
    // Tied tensors share a storage, which is how torch knows that they are tied.
    let mut stored = Vec::new();
    let mut numbers = HashMap::default();
    let mut storages = Vec::with_capacity(items.len());
    for item in items {
        let number = *numbers
            .entry((item.tensor.identity(), item.dtype))
            .or_insert(stored.len());
        if number == stored.len() {
            stored.push(item);
        }
        storages.push(number);
    }

    let mut zip = Zip::default();
    let root = nest::nest(items.iter().map(|item| &*item.key), beside);
    zip.add(
        format!("{ROOT}/data.pkl"),
        &pickle::pickle(root, items, &storages),
        file,
    )?;
    zip.add(format!("{ROOT}/byteorder"), b"little", file)?;
    zip.add(format!("{ROOT}/version"), b"3\n", file)?;
    let reserve = |(number, item): (usize, &&Item)| {
        zip.reserve(format!("{ROOT}/data/{number}"), item.byte_len())
    };
    let entries: Vec<_> = stored.iter().enumerate().map(reserve).collect();

    file.reserve(zip.end);
    let checksums: Vec<Mutex<Checksums>> = stored.iter().map(|_| Mutex::default()).collect();
    stream.run(&stored, |window| {
        let checksum = Checksummed::new(window.offset, window.bytes);
        lock(&checksums[window.item]).add(checksum);
        file.write_at(
            zip.entries[entries[window.item]].data_start + window.offset,
            window.bytes,
        )
    })?;
    for (entry, pieces) in entries.into_iter().zip(checksums) {
        zip.entries[entry].crc = lock(&pieces).crc();
    }
    zip.finish(file)
}
