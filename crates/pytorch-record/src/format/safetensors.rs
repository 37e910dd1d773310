//! Safetensors: a length, a JSON header, then the data.

use std::collections::BTreeMap;
use std::fmt;

use safetensors::tensor::TensorInfo;
use serde::Deserializer;
use serde::de::{MapAccess, Visitor};

use super::checkpoint::{Checkpoint, Stored, Values, check_tensor_count};
use crate::error::{Result, bail, error};
use crate::io::Blob;
use crate::limits;
use crate::tensor::layout::check_shape;
use crate::tensor::{DType, Tensor};

/// Unlike the safetensors crate's `Metadata`, this keeps repeated keys, so that they can be
/// refused.
#[derive(Default)]
struct Header {
    metadata: Option<BTreeMap<String, String>>,
    tensors: Vec<(String, TensorInfo)>,
}

pub fn open(blob: &Blob) -> Result<Checkpoint> {
    let header_len = u64::from_le_bytes(blob.array(0)?);
    let text = blob.slice(8, header_len)?;
    if header_len > limits::SAFETENSORS_HEADER {
        bail!(
            Limit,
            "the safetensors header is over the format's limit of 100 MB"
        );
    }
    let text = text.head(header_len)?;
    let mut json = serde_json::Deserializer::from_slice(&text);
    let header = json
        .deserialize_map(Header::default())
        .and_then(|header| json.end().map(|()| header));
    let Header {
        metadata,
        mut tensors,
    } = header.map_err(|error| error!(Damaged, "corrupt safetensors header: {error}"))?;
    check_tensor_count(tensors.len())?;
    tensors.sort_by_key(|(_, info)| info.data_offsets);
    let mut end = 8 + header_len;
    let mut stored = Vec::with_capacity(tensors.len());
    for (key, info) in tensors {
        let (first, last) = info.data_offsets;
        let mut next = || {
            check_shape(&info.shape)?;
            let bits = info.shape.iter().product::<usize>() * info.dtype.bitsize();
            if first as u64 != end - 8 - header_len
                || bits % 8 != 0
                || last.checked_sub(first) != Some(bits / 8)
            {
                bail!(
                    Damaged,
                    "corrupt safetensors header: bytes {first} to {last} do not fit {:?} {}, or its neighbours",
                    info.shape,
                    info.dtype
                );
            }
            let data = blob.slice(end, (bits / 8) as u64)?;
            end += data.len;
            describe(data, &info)
        };
        stored.push(Stored {
            tensor: next().map_err(|error| error.within(&key))?,
            key: key.into(),
            device: None,
        });
    }
    if end != blob.len {
        log::warn!(target: "pytorch_record::open", "{} follow the last tensor of a safetensors file, and are ignored", crate::text::byte_size(blob.len - end));
    }
    let values = metadata.map(Values::Metadata).unwrap_or_default();
    Ok(Checkpoint {
        format: "safetensors".into(),
        tensors: stored,
        values,
        ..Checkpoint::default()
    })
}

fn describe(data: Blob, info: &TensorInfo) -> Result<Tensor> {
    match (DType::from_safetensors(info.dtype), info.shape.split_last()) {
        // Torch counts pairs of 4-bit values.
        (Some(DType::F4x2), Some((last, rest))) if last % 2 == 0 => {
            Tensor::from_blob(data, DType::F4x2, &[rest, &[last / 2]].concat())
        }
        (Some(dtype), _) if dtype != DType::F4x2 => Tensor::from_blob(data, dtype, &info.shape),
        _ => Ok(Tensor::unreadable(
            DType::Bits8,
            &info.shape,
            error!(Unsupported, "torch has no {} of this shape", info.dtype),
        )),
    }
}

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            if key == "__metadata__" {
                self.metadata = map.next_value()?;
            } else {
                self.tensors.push((key, map.next_value()?));
            }
        }
        Ok(self)
    }
}
