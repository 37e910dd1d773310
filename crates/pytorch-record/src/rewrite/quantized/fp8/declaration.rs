//! What a model's `config.json` says of its FP8 weights.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::error::{Result, bail};
use crate::format::folder::names::CONFIG;
use crate::rewrite::quantized::config::Config;

#[derive(Default)]
pub struct Declaration {
    /// `quant_method`, if anything is declared.
    pub method: Option<String>,
    /// What one scale covers. A model may mix several; none means that the config does not say.
    pub extents: Vec<Extent>,
    /// Whether scales in `u8` are powers of two.
    pub has_exponent_scales: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Extent {
    Tensor,
    /// All weights of one output.
    Channel,
    Block {
        rows: usize,
        columns: usize,
    },
}

#[derive(Deserialize)]
struct Quantization {
    weight_block_size: Option<[usize; 2]>,
    scale_fmt: Option<String>,
    format: Option<String>,
    config_groups: Option<BTreeMap<String, Value>>,
    transform_config: Option<Map<String, Value>>,
}

/// How compressed-tensors quantizes the weights of one group of layers.
#[derive(Deserialize)]
struct Weights {
    strategy: Option<String>,
    block_structure: Option<[usize; 2]>,
    group_size: Option<usize>,
}

impl Declaration {
    pub fn of(config: &Config) -> Result<Self> {
        let Some(method) = config.method.clone() else {
            return Ok(Self::default());
        };
        let declared: Quantization = config.settings()?;
        if declared
            .transform_config
            .is_some_and(|transforms| !transforms.is_empty())
        {
            bail!(
                Unsupported,
                "{CONFIG} declares a transform_config, which is not implemented; dequantize the checkpoint in Python"
            );
        }
        let mut extents = Vec::new();
        if let Some([rows, columns]) = declared.weight_block_size {
            extents.push(Extent::Block { rows, columns });
        }
        for group in declared.config_groups.unwrap_or_default().values() {
            extents.extend(group_extent(group)?);
        }
        if method == "fbgemm_fp8" {
            extents.push(Extent::Channel);
        }
        let has_exponent_scales = method == "mxfp8"
            || declared.scale_fmt.is_some_and(|format| format == "ue8m0")
            || declared
                .format
                .is_some_and(|format| format.starts_with("mxfp8"));
        Ok(Self {
            method: Some(method),
            extents,
            has_exponent_scales,
        })
    }
}

fn group_extent(group: &Value) -> Result<Option<Extent>> {
    if group["weights"].is_null() {
        return Ok(None);
    }
    if let Ok(weights) = Weights::deserialize(&group["weights"]) {
        match (
            weights.strategy.as_deref(),
            weights.block_structure,
            weights.group_size,
        ) {
            (None, None, None) => return Ok(None),
            (Some("tensor"), ..) => return Ok(Some(Extent::Tensor)),
            (Some("channel"), ..) => return Ok(Some(Extent::Channel)),
            (Some("block"), Some([rows, columns]), _) => {
                return Ok(Some(Extent::Block { rows, columns }));
            }
            (Some("group" | "tensor_group") | None, _, Some(columns)) => {
                return Ok(Some(Extent::Block { rows: 1, columns }));
            }
            _ => {}
        }
    }
    bail!(
        Unsupported,
        "{CONFIG} declares weights as {}, which is not implemented; dequantize the checkpoint in Python",
        group["weights"]
    )
}
