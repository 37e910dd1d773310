//! `torch.export` archives. Their state is listed in JSON; earlier ones hold a `torch.save` file
//! instead.

use std::sync::Arc;

use foldhash::HashMap;
use serde::Deserialize;

use super::zipped;
use crate::error::{Result, bail, error};
use crate::format::checkpoint::{Checkpoint, Nesting, Stored, check_tensor_count};
use crate::format::zip::Archive;
use crate::io::{Blob, Entries, read_json};
use crate::tensor::expression::Fixup;
use crate::tensor::{DType, Layout, Storage, Tensor};
use crate::text;

#[derive(Deserialize)]
struct WeightsConfig {
    config: Entries<Weight>,
}

#[derive(Deserialize)]
struct Weight {
    path_name: String,
    use_pickle: bool,
    tensor_meta: Option<Meta>,
}

#[derive(Deserialize)]
struct Meta {
    dtype: u32,
    sizes: Vec<Integer>,
    strides: Vec<Integer>,
    storage_offset: Integer,
    device: Option<Device>,
}

#[derive(Deserialize)]
struct Integer {
    as_int: usize,
}

#[derive(Deserialize)]
struct Device {
    r#type: String,
    index: Option<u32>,
}

/// The earliest archives have no `archive_format`, and open as a zip around this file.
pub const FIRST_STATE_DICT: &str = "serialized_state_dict.pt";

pub fn open(archive: &Archive, root: &str, nesting: Nesting) -> Result<Checkpoint> {
    let folder = format!("{root}data/weights/");
    let is_model = |name: &String| {
        name.starts_with(&folder)
            && (name.ends_with("_weights_config.json") || name.ends_with(".pt"))
    };
    let models: Vec<_> = archive.names().filter(is_model).collect();
    let model = match &models[..] {
        [model] => model,
        [] => bail!(
            Unsupported,
            "the .pt2 archive holds no weights; save the module's state_dict() with torch.save"
        ),
        _ => bail!(
            Usage,
            "the .pt2 archive holds several programs ({}); export one at a time",
            text::list(&models)
        ),
    };
    let checkpoint = if model.ends_with(".pt") {
        nesting.deeper()?.open(&archive.member(model)?)?
    } else {
        let config = Blob::memory(Arc::new(archive.read(model)?));
        let config = read_json(&config).map_err(|error| error.within(model))?;
        let is_big_endian = zipped::is_big_endian(archive, root)?;
        let tensors = listed_tensors(archive, &folder, config, is_big_endian, nesting)?;
        Checkpoint {
            tensors,
            ..Checkpoint::default()
        }
    };
    Ok(Checkpoint {
        format: "torch.export".into(),
        ..checkpoint
    })
}

fn listed_tensors(
    archive: &Archive,
    folder: &str,
    weights: WeightsConfig,
    is_big_endian: bool,
    nesting: Nesting,
) -> Result<Vec<Stored>> {
    let mut tensors = Vec::new();
    let mut storages = HashMap::default();
    for (key, weight) in weights.config.0 {
        let entry = [folder, &weight.path_name].concat();
        if let Some(meta) = weight.tensor_meta.filter(|_| !weight.use_pickle) {
            if !storages.contains_key(&entry) {
                storages.insert(entry.clone(), archive.storage(archive.entry(&entry)?));
            }
            let mut tensor = meta
                .view(storages[&entry].clone())
                .map_err(|error| error.within(&key))?;
            if is_big_endian {
                tensor = tensor.fixed_up(Fixup::SwapBytes);
            }
            tensors.push(Stored {
                key: key.into(),
                tensor,
                device: meta.device.map(Device::name),
            });
        } else {
            let saved = nesting.deeper()?.open(&archive.member(&entry)?)?;
            tensors.extend(saved.tensors.into_iter().map(|stored| stored.under(&key)));
        }
        check_tensor_count(tensors.len())?;
    }
    Ok(tensors)
}

impl Meta {
    fn view(&self, storage: Arc<Storage>) -> Result<Tensor> {
        use DType::*;
        const FROM_CODE_1: [DType; 13] = [
            U8, I8, I16, I32, I64, F16, F32, F64, C32, C64, C128, Bool, BF16,
        ];
        const FROM_CODE_28: [DType; 8] = [
            U16, F8E4M3, F8E5M2, F8E4M3Fnuz, F8E5M2Fnuz, F8E8M0, U32, U64,
        ];
        let dtype = match self.dtype {
            code @ 1..=13 => FROM_CODE_1[code as usize - 1],
            code @ 28..=35 => FROM_CODE_28[code as usize - 28],
            code => {
                return Err(error!(
                    Unsupported,
                    "the dtype code {code} is not supported"
                ));
            }
        };
        let dims = |dims: &[Integer]| dims.iter().map(|dim| dim.as_int).collect();
        let layout = Layout {
            shape: dims(&self.sizes),
            strides: dims(&self.strides),
            offset: self.storage_offset.as_int,
        };
        Tensor::stored(storage, dtype, layout)
    }
}

impl Device {
    fn name(self) -> Arc<str> {
        self.index
            .map_or(self.r#type.clone(), |index| {
                format!("{}:{index}", self.r#type)
            })
            .into()
    }
}
