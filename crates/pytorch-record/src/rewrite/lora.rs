//! A PEFT LoRA adapter, merged into the weights that it adapts.

use std::collections::BTreeMap;

use foldhash::HashMap;
use regex::Regex;
use serde_json::{Map, Value};

use super::{Entry, Step, Table, compile_regex};
use crate::error::{Result, bail, error};
use crate::format::{Checkpoint, Stored};
use crate::io::{Entries, read_json};
use crate::tensor::{DType, Tensor};
use crate::text;

const CONFIG: &str = "adapter_config.json";

/// Settings that do not change how an adapter's tensors merge, or that are honoured here. Any other setting that is
/// switched on names a variant.
const UNDERSTOOD: [&str; 27] = [
    "peft_type",
    "r",
    "lora_alpha",
    "use_rslora",
    "fan_in_fan_out",
    "rank_pattern",
    "alpha_pattern",
    "init_lora_weights",
    "task_type",
    "auto_mapping",
    "peft_version",
    "base_model_name_or_path",
    "revision",
    "inference_mode",
    "bias",
    "target_modules",
    "exclude_modules",
    "lora_dropout",
    "modules_to_save",
    "layers_to_transform",
    "layers_pattern",
    "megatron_core",
    "qalora_group_size",
    "eva_config",
    "runtime_config",
    "merge_weights",
    "base_model_class",
];

pub struct Adapter {
    /// Where its tensors start among the stored ones.
    pub first: usize,
    rank: f64,
    alpha: f64,
    ranks: Vec<(Regex, f64)>,
    alphas: Vec<(Regex, f64)>,
    is_rank_stabilized: bool,
    is_fan_in_fan_out: bool,
}

/// The first pattern that matches wins, so their order counts.
#[derive(serde::Deserialize)]
struct Patterns {
    rank_pattern: Option<Entries<f64>>,
    alpha_pattern: Option<Entries<f64>>,
}

/// The two factors of one module, as positions among the stored tensors.
#[derive(Default)]
struct Factors {
    a: Option<usize>,
    b: Option<usize>,
    is_embedding: bool,
}

impl Adapter {
    pub fn new(checkpoint: &Checkpoint, first: usize) -> Result<Self> {
        let folder = checkpoint
            .folder
            .as_ref()
            .ok_or_else(|| error!(Usage, "an adapter needs its {CONFIG}"))?;
        let read = |blob| Self::from_config(&read_json(&blob)?, read_json(&blob)?, first);
        folder
            .open(CONFIG, true)
            .and_then(read)
            .map_err(|error| error.within(CONFIG))
    }

    fn from_config(config: &Map<String, Value>, patterns: Patterns, first: usize) -> Result<Self> {
        let get = |name: &str| config.get(name).unwrap_or(&Value::Null);
        let is_on = |value: &Value| match value {
            Value::Null | Value::Bool(false) => false,
            Value::Array(list) => !list.is_empty(),
            Value::Object(map) => !map.is_empty(),
            _ => true,
        };
        let is_variant = |(name, value): &(&String, &Value)| match name.as_str() {
            "peft_type" => *value != "LORA",
            // The other initialisations change the base weights too.
            "init_lora_weights" => value
                .as_str()
                .is_some_and(|method| !["gaussian", "eva", "orthogonal"].contains(&method)),
            name => !UNDERSTOOD.contains(&name) && is_on(value),
        };
        if let Some((name, value)) = config.iter().find(is_variant) {
            bail!(
                Unsupported,
                "{name} = {value} is a variant that is not implemented; merge it with PEFT's merge_and_unload()"
            );
        }
        let number = |name: &str| {
            get(name)
                .as_f64()
                .ok_or_else(|| error!(Damaged, "`{name}` must be a number"))
        };
        let compile = |entries: Option<Entries<f64>>| {
            let entry = |(pattern, value)| {
                Ok((compile_regex(&format!(r"^(?:.*\.)?(?:{pattern})$"))?, value))
            };
            entries
                .unwrap_or_default()
                .0
                .into_iter()
                .map(entry)
                .collect::<Result<_>>()
        };
        Ok(Self {
            first,
            rank: number("r")?,
            alpha: number("lora_alpha")?,
            ranks: compile(patterns.rank_pattern)?,
            alphas: compile(patterns.alpha_pattern)?,
            is_rank_stabilized: is_on(get("use_rslora")),
            is_fan_in_fan_out: is_on(get("fan_in_fan_out")),
        })
    }

    pub fn merge(&self, stored: &[Stored], table: &mut Table) -> Result<()> {
        let mut modules = BTreeMap::<&str, Factors>::new();
        let mut whole = Vec::new();
        for (origin, Stored { key, .. }) in stored.iter().enumerate().skip(self.first) {
            let key = key.strip_prefix("base_model.model.").unwrap_or(key);
            let Some((module, part)) = key.split_once(".lora_") else {
                whole.push((key.replace(".base_layer.", "."), origin));
                continue;
            };
            let factors = modules.entry(module).or_default();
            factors.is_embedding = part.starts_with("embedding_");
            match part {
                "A.weight" | "embedding_A" => factors.a = Some(origin),
                "B.weight" | "embedding_B" => factors.b = Some(origin),
                _ => bail!(
                    Unsupported,
                    "the adapter's {key} belongs to a variant of LoRA that is not implemented"
                ),
            }
        }
        let mut positions: HashMap<String, usize> =
            table.keys().map(String::from).zip(0..).collect();
        let prefix = surplus_prefix(modules.keys().copied(), &positions)?;
        // Modules that were trained in full, and biases, replace the base's.
        for (key, origin) in whole {
            let key = key.strip_prefix(prefix).unwrap_or(&key);
            let mut entry = Entry::new(key.into(), stored[origin].tensor.clone(), origin);
            entry.took(Step::Lora);
            match positions.get(key) {
                Some(&position) => table.removed.push((
                    std::mem::replace(&mut table.entries[position], entry),
                    Step::Lora,
                )),
                None => {
                    positions.insert(key.into(), table.entries.len());
                    table.entries.push(entry);
                }
            }
        }
        let layouts = Layouts::observe(&modules, prefix, stored, table, &positions);
        for (module, factors) in modules {
            let square_layout = if factors.is_embedding {
                Some(true)
            } else {
                layouts.of(&module[prefix.len()..], self.is_fan_in_fan_out)
            };
            let (Some(a), Some(b)) = (factors.a, factors.b) else {
                bail!(
                    Damaged,
                    "the adapter has only one of the two factors of {module}"
                )
            };
            let entry =
                &mut table.entries[positions[&format!("{}.weight", &module[prefix.len()..])]];
            let merged = entry.check_cast(DType::F32).and_then(|()| {
                self.merged(
                    module,
                    &entry.tensor,
                    [&stored[a].tensor, &stored[b].tensor],
                    square_layout,
                )
            });
            entry.tensor = merged.map_err(|error| error.within(&entry.key))?;
            entry.origins.extend([a, b]);
            entry.took(Step::Lora);
        }
        Ok(())
    }

    /// `square_layout` says whether a square weight is `[in, out]`, if that is known.
    fn merged(
        &self,
        module: &str,
        base: &Tensor,
        [a, b]: [&Tensor; 2],
        square_layout: Option<bool>,
    ) -> Result<Tensor> {
        let setting = |patterns: &[(Regex, f64)], default| {
            patterns
                .iter()
                .find(|(regex, _)| regex.is_match(module))
                .map_or(default, |found| found.1)
        };
        let (stated_rank, alpha) = (
            setting(&self.ranks, self.rank),
            setting(&self.alphas, self.alpha),
        );
        let misfit = || {
            error!(
                Misfit,
                "the adapter's factors {:?} and {:?} do not fit {:?}; is this its base model?",
                a.shape(),
                b.shape(),
                base.shape()
            )
        };
        let (&[rank @ (1..), ..], &[outputs, ..]) = (a.shape(), b.shape()) else {
            return Err(misfit());
        };
        if rank as f64 != stated_rank {
            bail!(
                Misfit,
                "the adapter's factors have rank {rank}, but its {CONFIG} says {stated_rank}"
            );
        }
        if !base.dtype.is_float() {
            bail!(
                Unsupported,
                "an adapter cannot be merged into {} weights; use the unquantized base model",
                base.dtype
            );
        }
        let inputs = a.count() / rank;
        if outputs.checked_mul(rank) != Some(b.count())
            || outputs.checked_mul(inputs) != Some(base.count())
            || base.count() == 0
        {
            return Err(misfit());
        }
        let (a, b) = (a.reshape(&[rank, inputs]), b.reshape(&[outputs, rank]));
        let unclear = || {
            error!(
                Usage,
                "the base has both Linear and Conv1D layers, and this square weight could be either; merge the adapter in Python"
            )
        };
        let is_transposed = base.shape() == [inputs, outputs]
            && (inputs != outputs || square_layout.ok_or_else(unclear)?);
        let (left, right) = if is_transposed {
            (a.transpose(), b.transpose())
        } else {
            (b, a)
        };
        if base.shape().first() != left.shape().first() {
            return Err(misfit());
        }
        Ok(base.plus_product(
            left,
            right,
            alpha
                / if self.is_rank_stabilized {
                    stated_rank.sqrt()
                } else {
                    stated_rank
                },
        ))
    }
}

/// Which parents hold weights that show themselves to be `[out, in]`, and which `[in, out]`. PEFT corrects
/// `fan_in_fan_out` for each layer and saves the last value, so that setting alone cannot be trusted.
struct Layouts(HashMap<String, [bool; 2]>);

impl Layouts {
    fn observe(
        modules: &BTreeMap<&str, Factors>,
        prefix: &str,
        stored: &[Stored],
        table: &Table,
        positions: &HashMap<String, usize>,
    ) -> Self {
        let shape = |key: String| {
            positions
                .get(&key)
                .map(|&position| table.entries[position].tensor.shape())
        };
        let biased = table
            .keys()
            .filter_map(|key| Some((key.strip_suffix(".bias")?, *shape(key.into())?.first()?)));
        let linear = modules.iter().filter(|(_, factors)| !factors.is_embedding);
        let adapted = linear.filter_map(|(module, factors)| {
            Some((
                &module[prefix.len()..],
                *stored[factors.b?].tensor.shape().first()?,
            ))
        });
        let mut seen = HashMap::<String, [bool; 2]>::default();
        for (module, outputs) in biased.chain(adapted) {
            if let Some(&[rows, columns]) = shape(format!("{module}.weight"))
                && rows != columns
            {
                seen.entry(text::split_leaf(module).0.into()).or_default()
                    [usize::from(columns == outputs)] = true;
            }
        }
        Self(seen)
    }

    /// Whether a square weight is `[in, out]`: as its siblings are, or else as `stated` in a base of one kind.
    fn of(&self, module: &str, stated: bool) -> Option<bool> {
        match self.0.get(text::split_leaf(module).0) {
            Some(&[plain, transposed]) if plain != transposed && (transposed || !stated) => {
                Some(transposed)
            }
            // With no other sign of a Conv1D, the setting is all that there is to go by.
            _ => self.0.values().all(|seen| !seen[1]).then_some(stated),
        }
    }
}

/// What the adapter's module names have in front of the base's, as `transformer.` when the base was saved without a
/// head.
fn surplus_prefix<'a>(
    modules: impl Iterator<Item = &'a str> + Clone,
    base: &HashMap<String, usize>,
) -> Result<&'a str> {
    let first = modules
        .clone()
        .next()
        .ok_or_else(|| error!(Unsupported, "the adapter holds no LoRA factors"))?;
    let missing = |prefix: &str| {
        modules.clone().find(|module| {
            !module
                .strip_prefix(prefix)
                .is_some_and(|name| base.contains_key(&format!("{name}.weight")))
        })
    };
    let head = first.split_inclusive('.').next().unwrap_or_default();
    ["", head].into_iter().find(|prefix| missing(prefix).is_none()).ok_or_else(|| {
        let key = format!("{}.weight", missing("").unwrap_or_default());
        let near = text::did_you_mean(&key, base.keys().map(String::as_str));
        let tied = "; a head that is tied to the embedding cannot be adapted apart from it, so save the base untied";
        error!(
            Misfit,
            "the adapter changes {key}, which the base model lacks{}",
            if key.ends_with("head.weight") { tied } else { &near }
        )
    })
}
