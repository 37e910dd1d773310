//! torchao's tensor subclasses. A pickle names their class, and so does safetensors' metadata.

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

pub const FORMAT: Format = Format {
    name: "torchao",
    claims: |entry, model| {
        let Found { class, key } = find(entry, model)?;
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
            && metadata.contains_key("tensor_names")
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

fn decode(layer: &mut Layer<'_>) -> Result<Option<Tensor>> {
    let class = find(layer.codes, layer.model).map_or("", |found| found.class);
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
