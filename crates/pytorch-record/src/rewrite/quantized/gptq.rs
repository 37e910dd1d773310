//! GPTQ: `qweight` is `[in, out]` with words along `in`, and `g_idx` gives each input's group.

use serde::Deserialize;

use super::Format;
use super::layer::{Layer, as_matrix, not_implemented};
use crate::error::{Result, bail};
use crate::tensor::Tensor;
use crate::tensor::decoding::{Decoding, Direction, Fields, Packing, Zeros};

pub const CODES: &str = "qweight";

/// It also takes codes that have lost their config, in order to ask for that.
pub const FORMAT: Format = Format {
    name: "GPTQ",
    claims: |entry, model| {
        let stem = entry.key.strip_suffix(CODES)?;
        let is_gptq = model
            .method()
            .map_or(model.find(stem, "qzeros").is_some(), |method| {
                method == "gptq"
            });
        is_gptq.then(|| format!("{stem}weight"))
    },
    decode,
};

#[derive(Deserialize)]
struct Settings {
    bits: usize,
    /// -1 stands for a whole row.
    group_size: Option<i64>,
    #[serde(default)]
    desc_act: Option<bool>,
    checkpoint_format: Option<String>,
    format: Option<String>,
    #[serde(default)]
    is_marlin_format: Option<bool>,
    /// Other settings for some layers.
    dynamic: Option<serde_json::Map<String, serde_json::Value>>,
}

fn decode(layer: &mut Layer<'_>) -> Result<Option<Tensor>> {
    if layer.model.config()?.method.is_none() {
        bail!(
            Usage,
            "it is quantized with GPTQ or AWQ, and only a config says how; put the model's config.json beside the weights"
        );
    }
    let settings: Settings = layer.model.config()?.settings()?;
    let fields = match settings
        .checkpoint_format
        .as_ref()
        .or(settings.format.as_ref())
        .map(|format| format.to_lowercase())
        .as_deref()
    {
        _ if settings.is_marlin_format == Some(true) => {
            return Err(not_implemented("GPTQ in the format marlin"));
        }
        None | Some("gptq") => Fields::LessOne,
        Some("gptq_v2") => Fields::InOrder,
        Some(other) => return Err(not_implemented(format_args!("GPTQ in the format {other}"))),
    };
    let (scales, zeros, groups) = (
        layer.part(CODES, "scales")?,
        layer.part(CODES, "qzeros")?,
        layer.optional(CODES, "g_idx"),
    );
    if groups.is_none() && settings.desc_act == Some(true) {
        bail!(
            Damaged,
            "GPTQ with desc_act needs a g_idx beside {}",
            layer.codes.key
        );
    }
    let words = &layer.codes.tensor;
    let ([word_rows, outputs], [group_count, _]) = (as_matrix(words)?, as_matrix(scales)?);
    let word_bits = word_rows * words.dtype.size() * 8;
    let is_uniform = settings.dynamic.is_none_or(|layers| layers.is_empty());
    // Where layers differ, `g_idx` shows each one's bits and groups.
    let bits = groups
        .filter(|_| !is_uniform)
        .and_then(|groups| word_bits.checked_div(groups.count()))
        .unwrap_or(settings.bits);
    if ![2, 4, 8].contains(&bits) {
        return Err(not_implemented(format_args!("GPTQ with {bits} bits")));
    }
    let inputs = groups.map_or(word_bits / bits, Tensor::count);
    let group_size = match settings
        .group_size
        .and_then(|size| usize::try_from(size).ok())
    {
        _ if groups.is_some() && !is_uniform => inputs.div_ceil(group_count.max(1)),
        size => size.unwrap_or(inputs),
    };
    let codes = Packing {
        words: words.transpose(),
        bits,
        direction: Direction::AlongRows,
    }
    .unpacked([outputs, inputs])?;
    let zeros = Packing {
        words: zeros.transpose(),
        bits,
        direction: Direction::DownColumns(fields),
    }
    .unpacked([outputs, group_count])?;
    let decoding = Decoding::new(codes, [1, group_size], scales.transpose());
    Decoding {
        zeros: Zeros::ByBlock(zeros),
        groups: groups.cloned(),
        ..decoding
    }
    .dense()
    .map(Some)
}
