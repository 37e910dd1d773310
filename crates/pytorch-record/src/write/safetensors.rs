//! A safetensors file: a JSON header, and then the tensors without gaps.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use safetensors::tensor::TensorInfo;
use serde::ser::{SerializeMap, Serializer};

use super::Item;
use super::stream::Stream;
use crate::error::{Result, bail, error};
use crate::io::replace::Replacement;
use crate::tensor::DType;
use crate::{limits, text};

const METADATA: &str = "__metadata__";
const LENGTH_BYTES: usize = size_of::<u64>();

pub struct Layout<'a> {
    header: Vec<u8>,
    /// In the file's order.
    items: Vec<&'a Item>,
    /// From the end of the header.
    offsets: Vec<usize>,
}

impl<'a> Layout<'a> {
    pub fn new(items: &'a [Item], metadata: &BTreeMap<String, String>) -> Result<Self> {
        let mut items: Vec<_> = items.iter().collect();
        // The widest first keeps every tensor aligned.
        items.sort_by_key(|item| Reverse(item.dtype.size()));
        let mut infos = Vec::<TensorInfo>::with_capacity(items.len());
        for item in &items {
            let offset = infos.last().map_or(0, |info| info.data_offsets.1);
            infos.push(describe(item, offset).map_err(|error| error.within(&item.key))?);
        }
        let mut metadata = metadata.clone();
        metadata.entry("format".into()).or_insert("pt".into());

        let mut header = vec![0; LENGTH_BYTES];
        write_json(&mut header, &metadata, &items, &infos)
            .expect("text and numbers always serialize");
        header.resize(header.len().next_multiple_of(LENGTH_BYTES), b' ');
        let len = (header.len() - LENGTH_BYTES) as u64;
        if len > limits::SAFETENSORS_HEADER {
            bail!(
                Limit,
                "its keys need a header of {}, over safetensors' limit of 100 MB; convert it in parts",
                text::byte_size(len)
            );
        }
        header[..LENGTH_BYTES].copy_from_slice(&len.to_le_bytes());
        Ok(Self {
            header,
            items,
            offsets: infos.iter().map(|info| info.data_offsets.0).collect(),
        })
    }

    pub fn write(&self, file: &Replacement, stream: &mut Stream<'_>) -> Result<()> {
        file.reserve(
            self.header.len() as u64 + self.items.iter().map(|item| item.byte_len()).sum::<u64>(),
        );
        file.write_at(0, &self.header)?;
        stream.run(&self.items, |window| {
            let start = (self.header.len() + self.offsets[window.item]) as u64;
            file.write_at(start + window.offset, window.bytes)
        })
    }
}

fn write_json(
    out: &mut Vec<u8>,
    metadata: &BTreeMap<String, String>,
    items: &[&Item],
    infos: &[TensorInfo],
) -> serde_json::Result<()> {
    let mut json = serde_json::Serializer::new(out);
    let mut map = json.serialize_map(None)?;
    map.serialize_entry(METADATA, metadata)?;
    for (item, info) in items.iter().zip(infos) {
        map.serialize_entry(&item.key, info)?;
    }
    map.end()
}

fn describe(item: &Item, offset: usize) -> Result<TensorInfo> {
    if &*item.key == METADATA {
        bail!(Usage, "safetensors reserves this key; rename it");
    }
    let mut shape = item.tensor.shape().to_vec();
    if item.dtype == DType::F4x2 {
        // Safetensors counts 4-bit values, not pairs.
        let pairs = shape.pop().unwrap_or(1);
        shape.push(2 * pairs);
    }
    let unknown = || {
        error!(
            Unsupported,
            "safetensors has no {}; drop or cast the tensor, or write a .pt", item.dtype
        )
    };
    Ok(TensorInfo {
        dtype: item.dtype.to_safetensors().ok_or_else(unknown)?,
        shape,
        data_offsets: (offset, offset + item.byte_len() as usize),
    })
}
