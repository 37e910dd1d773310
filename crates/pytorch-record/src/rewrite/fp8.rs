//! FP8 weights that have a scale beside them.

use foldhash::{HashMap, HashSet};
use serde::Deserialize;

use super::{Entry, Step, Table};
use crate::error::{Result, bail};
use crate::format::Checkpoint;
use crate::io::read_json;
use crate::tensor::expression::Scales;
use crate::tensor::{DType, Dims, Tensor};
use crate::text;

/// The block size of every published block-scaled model.
const USUAL_BLOCK: usize = 128;
/// Scales of activations and caches, which say nothing about the weights.
const UNRELATED: [&str; 11] = [
    "input",
    "output",
    "act",
    "activation",
    "k",
    "v",
    "q",
    "kv",
    "prob",
    "kv_cache",
    "logit",
];

pub struct Fp8 {
    keeps_stored: bool,
    /// From the `config.json` beside the weights.
    block: Option<Dims>,
}

#[derive(Deserialize)]
struct Config {
    quantization_config: Quantization,
}

#[derive(Deserialize)]
struct Quantization {
    weight_block_size: Dims,
}

impl Fp8 {
    pub fn new(checkpoint: &Checkpoint, keeps_stored: bool) -> Self {
        let is_needed = !keeps_stored
            && checkpoint
                .tensors
                .iter()
                .any(|stored| stored.tensor.dtype.is_float8());
        let config = checkpoint
            .folder
            .as_ref()
            .filter(|_| is_needed)
            .and_then(|folder| folder.open("config.json", true).ok());
        let config = config.and_then(|blob| read_json::<Config>(&blob).ok());
        Self {
            keeps_stored,
            block: config.map(|config| config.quantization_config.weight_block_size),
        }
    }

    /// Multiplies each scaled weight by its scale, which leaves the table. An unclear pair makes the weight unreadable.
    pub fn apply(&self, table: &mut Table) {
        let is_weight = |entry: &Entry| {
            entry.tensor.dtype.is_float8() && !is_scale(text::split_leaf(&entry.key).1)
        };
        if !table.entries.iter().any(is_weight) {
            return;
        }
        let entries = table.entries.clone();
        let mut weights = HashMap::<&str, HashSet<&str>>::default();
        for (module, leaf) in entries
            .iter()
            .filter(|entry| is_weight(entry))
            .map(|entry| text::split_leaf(&entry.key))
        {
            weights.entry(module).or_default().insert(leaf);
        }
        // A scale whose name holds no weight's name could belong to any weight of its module.
        let mut owned = HashMap::<(&str, Option<&str>), Vec<&Entry>>::default();
        for scale in entries
            .iter()
            .filter(|entry| is_scale(text::split_leaf(&entry.key).1))
        {
            let (module, leaf) = text::split_leaf(&scale.key);
            let owner = owner(leaf).filter(|owner| {
                weights
                    .get(module)
                    .is_some_and(|names| names.contains(owner))
            });
            owned.entry((module, owner)).or_default().push(scale);
        }
        let mut consumed = HashSet::default();
        for entry in table.entries.iter_mut().filter(|entry| is_weight(entry)) {
            let key = entry.key.clone();
            let (module, leaf) = text::split_leaf(&key);
            let stray = || owned.get(&(module, None)).filter(|_| leaf != "bias");
            let Some(candidates) = owned.get(&(module, Some(leaf))).or_else(stray) else {
                continue;
            };
            if self.keeps_stored {
                entry.marks.lacks_scale = true;
                continue;
            }
            match self.widen(&entry.tensor, leaf, candidates) {
                Ok(widened) => {
                    entry.tensor = widened;
                    entry.origins.push(candidates[0].origins[0]);
                    entry.took(Step::Scale);
                    consumed.insert(candidates[0].origins[0]);
                }
                Err(error) => {
                    entry.tensor =
                        Tensor::unreadable(entry.tensor.dtype, entry.tensor.shape(), error)
                }
            }
        }
        table
            .entries
            .retain(|entry| !consumed.contains(&entry.origins[0]));
    }

    fn widen(&self, weight: &Tensor, leaf: &str, candidates: &[&Entry]) -> Result<Tensor> {
        let known = [
            format!("{leaf}_scale"),
            format!("{leaf}_scale_inv"),
            format!("scale_{leaf}"),
        ];
        let scale = match candidates {
            [scale]
                if known
                    .iter()
                    .any(|name| name == text::split_leaf(&scale.key).1)
                    && scale.tensor.dtype.is_float() =>
            {
                scale
            }
            _ => bail!(
                Cast,
                "these FP8 values need a scale, and it is unclear how {} applies; dequantize the checkpoint in Python",
                text::list(
                    candidates
                        .iter()
                        .take(20)
                        .map(|scale| format!("{} ({})", scale.key, scale.tensor.dtype))
                )
            ),
        };
        let Some(block) = self.block_for(weight.shape(), scale.tensor.shape()) else {
            bail!(
                Cast,
                "it is unclear which of these {:?} FP8 values each of the {:?} in {} scales; for blocks, put \
                 quantization_config.weight_block_size in the config.json beside the weights",
                weight.shape(),
                scale.tensor.shape(),
                scale.key
            );
        };
        let factors = if scale.tensor.dtype == DType::F64 {
            scale.tensor.cast(DType::F32)?
        } else {
            scale.tensor.clone()
        };
        weight.scaled(Scales {
            block,
            factors,
            zero_points: None,
            in_f32: false,
        })
    }

    fn block_for(&self, weight: &[usize], scale: &[usize]) -> Option<Dims> {
        match (weight, scale) {
            _ if scale.iter().all(|&dim| dim == 1) => return Some(weight.into()),
            // One scale for each output, unless it could as well be one for each input.
            ([rows, rest @ ..], [count]) if count == rows && !rest.contains(count) => {
                return Some([&[1], rest].concat().into());
            }
            _ if weight.len() != scale.len() => return None,
            _ => {}
        }
        let block = |dim: usize| {
            let (len, count) = (weight[dim], scale[dim]);
            let fits = |block: &usize| *block > 0 && len.div_ceil(*block) == count;
            let stated = self
                .block
                .as_ref()
                .and_then(|block| block.iter().rev().nth(weight.len() - 1 - dim).copied());
            let even = len.checked_div(count).filter(|block| block * count == len);
            match (stated.filter(fits), even, Some(USUAL_BLOCK).filter(fits)) {
                (Some(block), ..) | (None, Some(block), None) | (None, None, Some(block)) => {
                    Some(block)
                }
                (None, Some(even), Some(usual)) => (even == usual || count == 1).then_some(even),
                (None, None, None) => None,
            }
        };
        (0..weight.len()).map(block).collect()
    }
}

/// Whether a tensor may be a term in a weight's dequantization.
fn is_scale(leaf: &str) -> bool {
    let is_term = leaf.contains("scale") && leaf != "scaled_fp8" || leaf.ends_with("zero_point");
    is_term && !owner(leaf).is_some_and(|owner| UNRELATED.contains(&owner))
}

/// The weight that a scale's name points to.
fn owner(leaf: &str) -> Option<&str> {
    leaf.strip_prefix("scale_").or_else(|| {
        ["_global_scale", "_scale", "_zero_point"]
            .iter()
            .find_map(|mark| Some(leaf.split_once(mark)?.0))
    })
}
