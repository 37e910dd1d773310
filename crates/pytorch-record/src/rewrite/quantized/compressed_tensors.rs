//! The integers of compressed-tensors: a byte each, or packed into words along `in`.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::Format;
use super::config::Config;
use super::layer::{Layer, Model, as_matrix, not_implemented};
use crate::error::{Result, bail};
use crate::read::Reader;
use crate::rewrite::table::Entry;
use crate::tensor::decoding::{Decoding, Direction, Fields, Packing, Zeros};
use crate::tensor::expression::block_grid;
use crate::tensor::layout::check_shape;
use crate::tensor::{DType, Tensor};

pub const METHOD: &str = "compressed-tensors";
pub const PACKED: &str = "_packed";

pub const INTEGERS: Format = Format {
    name: "compressed-tensors integers",
    claims: |entry, model| {
        let is_weight = entry.tensor.dtype == DType::I8
            && entry.key.ends_with("weight")
            && is_declared_or_scaled(model, &entry.key);
        is_weight.then(|| entry.key.to_string())
    },
    decode: decode_bytes,
};

pub const PACKED_INTEGERS: Format = Format {
    name: "compressed-tensors packed integers",
    claims: |entry, model| claims_packed(entry, model, DType::I32),
    decode: decode_words,
};

#[derive(Deserialize)]
struct Settings {
    format: Option<String>,
    config_groups: Option<BTreeMap<String, Group>>,
    transform_config: Option<Map<String, Value>>,
}

#[derive(Deserialize)]
struct Group {
    weights: Option<Weights>,
    format: Option<String>,
}

/// How the weights of one group of layers are quantized.
#[derive(Deserialize)]
pub struct Weights {
    pub num_bits: Option<usize>,
    pub r#type: Option<String>,
    symmetric: Option<bool>,
    strategy: Option<String>,
    block_structure: Option<[usize; 2]>,
    pub group_size: Option<usize>,
}

/// What a layer's shapes are to tell apart.
#[derive(Clone, Copy, PartialEq)]
struct Reading {
    bits: usize,
    block: [usize; 2],
    is_symmetric: bool,
}

pub fn claims_packed(entry: &Entry, model: &Model<'_>, dtype: DType) -> Option<String> {
    let key = entry
        .key
        .strip_suffix(PACKED)
        .filter(|key| key.ends_with("weight") && entry.tensor.dtype == dtype)?;
    is_declared_or_scaled(model, key).then(|| key.into())
}

/// Codes that have lost their config are taken too, in order to ask for that.
fn is_declared_or_scaled(model: &Model<'_>, weight: &str) -> bool {
    match model.method() {
        Some(method) => method == METHOD,
        None => model.find(weight, "_scale").is_some(),
    }
}

/// Each group's settings, if the model keeps its weights in their own order.
pub fn groups(config: &Config) -> Result<Vec<Weights>> {
    let settings: Settings = config.settings()?;
    if settings
        .transform_config
        .is_some_and(|transforms| !transforms.is_empty())
    {
        return Err(not_implemented(
            "compressed-tensors with a transform_config",
        ));
    }
    let groups = settings.config_groups.unwrap_or_default();
    let formats: Vec<_> = groups
        .values()
        .map(|group| &group.format)
        .chain([&settings.format])
        .flatten()
        .collect();
    if let Some(format) = formats.into_iter().find(|format| {
        !format.ends_with("-quantized") && !["dense", "mixed-precision"].contains(&format.as_str())
    }) {
        return Err(not_implemented(format_args!(
            "compressed-tensors in the format {format}"
        )));
    }
    Ok(groups
        .into_values()
        .filter_map(|group| group.weights)
        .collect())
}

impl Weights {
    fn reading(&self, [rows, columns]: [usize; 2]) -> Option<Reading> {
        let block = match (self.strategy.as_deref(), self.group_size) {
            (Some("tensor"), _) => [rows, columns],
            (Some("channel"), _) => [1, columns],
            (Some("block"), _) => self.block_structure?,
            (Some("group") | None, Some(size)) => [1, size],
            _ => return None,
        };
        let block = [block[0].min(rows), block[1].min(columns)];
        let reading = Reading {
            bits: self.num_bits.unwrap_or(8),
            block,
            is_symmetric: self.symmetric.unwrap_or(true),
        };
        self.r#type
            .as_deref()
            .is_none_or(|kind| kind == "int")
            .then_some(reading)
    }
}

/// The one group's settings that fit a layer. `bits_of` gives the bits that tell them apart, if they fit.
fn only_reading(
    layer: &Layer<'_>,
    shape: [usize; 2],
    scales: &Tensor,
    has_zeros: bool,
    bits_of: impl Fn(usize) -> Option<usize>,
) -> Result<Reading> {
    let fits = |reading: &Reading| {
        let grid = block_grid(&shape, &reading.block);
        (scales.shape() == &grid.shape[..]
            || (scales.shape().len() < 2 && scales.count() == grid.count()))
            && (has_zeros || reading.is_symmetric)
    };
    let groups = groups(layer.model.config()?)?;
    let readings = groups
        .iter()
        .filter_map(|weights| weights.reading(shape))
        .filter(fits);
    let readings: Vec<_> = readings
        .filter_map(|reading| {
            Some(Reading {
                bits: bits_of(reading.bits)?,
                is_symmetric: !has_zeros,
                ..reading
            })
        })
        .collect();
    match readings.split_first() {
        Some((first, others)) if others.iter().all(|other| other == first) => Ok(*first),
        Some(_) => Err(not_implemented(
            "compressed-tensors with several config_groups that fit this layer",
        )),
        None => bail!(
            Damaged,
            "none of the config_groups in config.json fits {shape:?} integers with {:?} scales and {} zero points",
            scales.shape(),
            if has_zeros { "with" } else { "without" }
        ),
    }
}

fn decode_bytes(layer: &mut Layer<'_>) -> Result<Option<Tensor>> {
    let (scales, zeros) = (layer.part("", "_scale")?, layer.optional("", "_zero_point"));
    let codes = &layer.codes.tensor;
    let reading = only_reading(layer, as_matrix(codes)?, scales, zeros.is_some(), |_| {
        Some(8)
    })?;
    let decoding = Decoding::new(codes.clone(), reading.block, scales.clone());
    let zeros = zeros.cloned().map_or(Zeros::All(0.0), Zeros::ByBlock);
    Decoding {
        zeros,
        groups: layer.optional("", "_g_idx").cloned(),
        ..decoding
    }
    .dense()
    .map(Some)
}

/// A field is the signed value plus half its range, and so is a packed zero point.
fn decode_words(layer: &mut Layer<'_>) -> Result<Option<Tensor>> {
    groups(layer.model.config()?)?;
    let (scales, zeros) = (
        layer.part(PACKED, "_scale")?,
        layer.optional(PACKED, "_zero_point"),
    );
    let shape = read_shape(layer.part(PACKED, "_shape")?)?;
    let words = layer.codes.tensor.clone();
    let [_, words_in_row] = as_matrix(&words)?;
    let fills_words =
        |bits: usize| (shape[1].saturating_mul(bits).div_ceil(32) == words_in_row).then_some(bits);
    let Reading { bits, block, .. } =
        only_reading(layer, shape, scales, zeros.is_some(), fills_words)?;
    if ![2, 4, 8].contains(&bits) {
        return Err(not_implemented(format_args!(
            "compressed-tensors with {bits} bits"
        )));
    }
    let middle = f32::from(1u8 << (bits - 1));
    let zeros = match zeros {
        None => Zeros::All(middle),
        Some(zeros) if zeros.dtype == DType::I8 => {
            Zeros::ByBlock(zeros.cast(DType::F32)?.affine(1.0, middle.into())?)
        }
        Some(zeros) => Zeros::ByBlock(
            Packing {
                words: zeros.clone(),
                bits,
                direction: Direction::DownColumns(Fields::InOrder),
            }
            .unpacked(as_matrix(scales)?)?,
        ),
    };
    let codes = Packing {
        words,
        bits,
        direction: Direction::AlongRows,
    }
    .unpacked(shape)?;
    Decoding {
        zeros,
        groups: layer.optional(PACKED, "_g_idx").cloned(),
        ..Decoding::new(codes, block, scales.clone())
    }
    .dense()
    .map(Some)
}

fn read_shape(stored: &Tensor) -> Result<[usize; 2]> {
    if stored.shape() != [2] {
        return Err(not_implemented(
            "compressed-tensors with weights that are no matrices",
        ));
    }
    let sizes: Vec<u32> = Reader::read_serially(stored, DType::U32)?.into_vec();
    let shape = [sizes[0] as usize, sizes[1] as usize];
    check_shape(&shape).map(|()| shape)
}
