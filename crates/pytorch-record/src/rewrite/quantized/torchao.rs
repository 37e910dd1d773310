//! torchao's tensor subclasses. A pickle names their class, and so does safetensors' metadata.

use std::collections::BTreeMap;

use foldhash::HashMap;
use serde::Deserialize;

use super::Format;
use super::layer::{Layer, Model, not_implemented};
use crate::error::{Result, bail};
use crate::format::{Checkpoint, Values};
use crate::key::Key;
use crate::rewrite::table::Entry;
use crate::tensor::expression::Scales;
use crate::tensor::{Dims, Tensor};

const CODES: &str = "qdata";
const LIST_OF_WEIGHTS: &str = "tensor_names";

pub const FORMAT: Format = Format {
    name: "torchao",
    claims: |entry, model| {
        let Some(Found { class, key }) = find(entry, model) else {
            return weight_without_class(entry, model);
        };
        (entry.key.ends_with(CODES) || !is_implemented(class)).then_some(key)
    },
    decode,
};

/// By the key of each quantized weight, as the file spells it.
pub struct Classes(HashMap<String, String>);

#[derive(Deserialize)]
struct Description {
    #[serde(rename = "_type")]
    class: String,
}

struct Found<'a> {
    class: &'a str,
    /// The weight's, in the table.
    key: String,
}

impl Classes {
    pub fn of(checkpoint: &Checkpoint) -> Self {
        let pickled = checkpoint
            .subclasses
            .iter()
            .filter(|subclass| subclass.class.starts_with("torchao."));
        let mut classes: HashMap<_, _> = pickled
            .map(|subclass| (subclass.key.clone(), Key(&subclass.class).leaf().into()))
            .collect();
        if let Values::Metadata(metadata) = &checkpoint.values
            && metadata.contains_key(LIST_OF_WEIGHTS)
        {
            let described = metadata.iter().filter_map(|(key, json)| {
                Some((
                    key.clone(),
                    serde_json::from_str::<Description>(json).ok()?.class,
                ))
            });
            classes.extend(described.filter(|(_, class)| class != "Tensor"));
        }
        Self(classes)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// It describes the codes, and is untrue of dense weights.
pub fn remove_metadata(metadata: &mut BTreeMap<String, String>) {
    if metadata.remove(LIST_OF_WEIGHTS).is_some() {
        metadata.retain(|_, json| serde_json::from_str::<Description>(json).is_err());
    }
}

fn is_implemented(class: &str) -> bool {
    ["Int8Tensor", "Float8Tensor"].contains(&class)
}

/// The part `qdata` of `a.weight` is `a.weight.qdata` in a pickle, and `a._weight_qdata` in safetensors.
fn find<'a>(entry: &Entry, model: &Model<'a>) -> Option<Found<'a>> {
    let classes = Some(&model.quantization.classes).filter(|classes| !classes.is_empty())?;
    let stored = Key(&model.stored[entry.origin()].key);
    let pickled = stored.ancestors().map(|ancestor| ancestor.to_string());
    let flattened = stored
        .leaf()
        .strip_prefix('_')
        .into_iter()
        .flat_map(|leaf| {
            leaf.match_indices('_')
                .map(move |(end, _)| stored.parent().child(&leaf[..end]))
        });
    let (weight, class) = pickled
        .chain(flattened)
        .find_map(|weight| classes.0.get_key_value(&weight))?;
    Some(Found {
        class,
        key: weight.get(stored.len() - entry.key.len()..)?.into(),
    })
}

/// A copy of the stored tensors may have lost the class, and its codes must not pass for a weight.
fn weight_without_class(entry: &Entry, model: &Model<'_>) -> Option<String> {
    let stem = entry.key.strip_suffix(CODES)?;
    model.find(stem, "scale")?;
    let module = stem
        .strip_suffix("_weight_")
        .or_else(|| stem.strip_suffix("weight."))?;
    Some(format!("{module}weight"))
}

fn decode(layer: &mut Layer<'_>) -> Result<Option<Tensor>> {
    let Some(Found { class, .. }) = find(layer.codes, layer.model) else {
        bail!(
            Usage,
            "it is quantized with torchao, but this file does not name its class; open the file that torchao wrote"
        );
    };
    if !is_implemented(class) {
        return Err(not_implemented(format_args!("torchao's {class}")));
    }
    let (codes, factors) = (&layer.codes.tensor, layer.part(CODES, "scale")?.clone());
    for of_activations in ["act_quant_scale", "act_quant_zero_point"] {
        layer.optional(CODES, of_activations);
    }
    // Its blocks divide the weight evenly.
    let block: Option<Dims> = match factors.count() {
        1 => Some(codes.shape().into()),
        _ if factors.shape().len() != codes.shape().len() => None,
        _ => codes
            .shape()
            .iter()
            .zip(factors.shape())
            .map(|(len, &count)| len.checked_div(count).filter(|block| block * count == *len))
            .collect(),
    };
    let Some(block) = block else {
        bail!(
            Damaged,
            "torchao's {:?} scales do not fit {:?} values",
            factors.shape(),
            codes.shape()
        );
    };
    codes
        .scaled(Scales {
            block,
            factors,
            zero_points: layer.optional(CODES, "zero_point").cloned(),
            in_f32: false,
        })
        .map(Some)
}
