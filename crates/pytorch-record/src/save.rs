//! Writing a record as a safetensors file.

use std::collections::BTreeMap;

use std::path::{Path, PathBuf};

use safetensors::tensor::TensorInfo;
use serde::ser::{SerializeMap, Serializer};

use crate::error::{Result, bail, error};
use crate::format::Values;
use crate::format::folder::{is_in_hub_cache, names};
use crate::format::sniff::{self, Content};
use crate::io::Blob;
use crate::io::replace::{Replacement, follow_links, write_error};

use crate::limits;
use crate::opened::{Inputs, Opened};
use crate::read::stream::{Lane, for_each_window};
use crate::tensor::DType;

impl Inputs {
    /// An output replaces only an older one of its own kind, or a source that is a single file.
    fn check_output(&self, path: &Path) -> Result<()> {
        let refusal =
            |reason: &str| Err(error!(Usage, "cannot write {}: {reason}", path.display()));
        let target = follow_links(path).map_err(|cause| write_error(path, cause))?;
        let has_other_kinds_name = |path: &Path| {
            let name = path.to_string_lossy();
            names::has_weight_extension(&name) && !name.ends_with(".safetensors")
        };
        let is_named_safetensors = target
            .extension()
            .is_some_and(|extension| extension == "safetensors");
        if has_other_kinds_name(path) || has_other_kinds_name(&target) {
            return refusal("the output is safetensors, so end its name in .safetensors");
        }
        if is_in_hub_cache(path) {
            return refusal(
                "it lies in the Hugging Face cache, whose files must stay as they were downloaded",
            );
        }
        let Ok(old) = path.canonicalize() else {
            return Ok(());
        };
        let is_old = |input: &PathBuf| input.canonicalize().is_ok_and(|input| input == old);
        match &self.source[..] {
            [only] if is_old(only) => return Ok(()),
            files if files.iter().chain(&self.others).any(is_old) => {
                return refusal(
                    "it is one of several files that are being read; choose another name",
                );
            }
            _ if !old.is_file() => return Ok(()),
            _ => {}
        }
        let old = Blob::open(&old, true)?;
        match sniff::identify(&old) {
            Ok(Content::Safetensors) => Ok(()),
            Err(_) if old.len == 0 || is_named_safetensors => Ok(()),
            _ => refusal(
                "it exists and is not a safetensors file; remove it, or choose another name",
            ),
        }
    }
}

pub fn safetensors(source: &Opened, path: &Path) -> Result<()> {
    source.save_safetensors(path)
}

impl Opened {
    fn save_safetensors(&self, path: &Path) -> Result<()> {
        let (lanes, header, offsets) = self.lay_out().map_err(|error| self.error(error))?;
        self.inputs.check_output(path)?;
        let file = Replacement::begin(path)?;
        file.append(&header)?;
        let written = for_each_window(
            &lanes,
            self.options.progress.as_ref(),
            |number, range, [bytes]| {
                let position = header.len()
                    + offsets[number]
                    + range.start * lanes[number].tensors[0].1.size();
                file.write_at(position as u64, bytes)
            },
        );
        written.map_err(|error| self.error(error))?;
        file.commit()
    }

    /// The tensors in the file's order, its header, and each tensor's offset after that.
    fn lay_out(&self) -> Result<(Vec<Lane<'_, 1>>, Vec<u8>, Vec<usize>)> {
        if self.table.entries.is_empty() {
            bail!(Usage, "the rules leave no tensor to write");
        }
        self.admit(
            self.table
                .entries
                .iter()
                .map(|entry| (&*entry.key, &entry.tensor)),
        )?;
        let mut lanes = Vec::with_capacity(self.table.entries.len());
        for entry in &self.table.entries {
            let dtype = entry.dtype_with_floats_as(self.options.float_dtype);
            entry
                .check_cast(dtype)
                .map_err(|error| error.within(&entry.key))?;
            lanes.push(Lane {
                key: &entry.key,
                tensors: [(&entry.tensor, dtype)],
            });
        }
        // The widest first keeps every tensor aligned.
        lanes.sort_by_key(|lane| std::cmp::Reverse(lane.tensors[0].1.size()));
        let mut metadata = if let Values::Metadata(metadata) = &self.values {
            metadata.clone()
        } else {
            BTreeMap::new()
        };
        metadata.entry("format".into()).or_insert("pt".into());
        let (mut header, mut offsets) = (vec![0; 8], vec![0]);
        let mut json = serde_json::Serializer::new(&mut header);
        let unwritable = |error: serde_json::Error| error!(Io, "cannot write the header: {error}");
        let mut map = json.serialize_map(None).map_err(unwritable)?;
        map.serialize_entry("__metadata__", &metadata)
            .map_err(unwritable)?;
        for lane in &lanes {
            let info = describe(lane, offsets[offsets.len() - 1])
                .map_err(|error| error.within(lane.key))?;
            offsets.push(info.data_offsets.1);
            map.serialize_entry(lane.key, &info).map_err(unwritable)?;
        }
        map.end().map_err(unwritable)?;
        header.resize(header.len().next_multiple_of(8), b' ');
        let len = header.len() as u64 - 8;
        if len > limits::SAFETENSORS_HEADER {
            bail!(
                Limit,
                "its keys need a header of {}, over safetensors' limit of 100 MB; convert it in parts",
                crate::text::byte_size(len)
            );
        }
        header[..8].copy_from_slice(&len.to_le_bytes());
        Ok((lanes, header, offsets))
    }
}

fn describe(
    &Lane {
        key,
        tensors: [(tensor, dtype)],
    }: &Lane<'_, 1>,
    offset: usize,
) -> Result<TensorInfo> {
    let mut shape = tensor.shape().to_vec();
    if key == "__metadata__" {
        bail!(Usage, "safetensors reserves this key; rename it");
    }
    if dtype == DType::F4x2 {
        // Safetensors counts 4-bit values, not pairs.
        let pairs = shape.pop().unwrap_or(1);
        shape.push(2 * pairs);
    }
    let name = dtype.to_safetensors().ok_or_else(|| {
        error!(
            Unsupported,
            "safetensors has no {dtype}; drop or cast the tensor"
        )
    })?;
    Ok(TensorInfo {
        dtype: name,
        shape,
        data_offsets: (offset, offset + tensor.count() * dtype.size()),
    })
}
