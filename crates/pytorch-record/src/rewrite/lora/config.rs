//! `adapter_config.json`.

use regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::error::{Result, bail, error};
use crate::io::{Blob, Entries, read_config};
use crate::rewrite::pattern::compile_regex;

pub const FILE: &str = "adapter_config.json";

/// Settings that do not change how an adapter's tensors merge, or that are honoured here. Any
/// other setting that is switched on names a variant.
const UNDERSTOOD: [&str; 28] = [
    "peft_type",
    "r",
    "lora_alpha",
    "use_rslora",
    "use_dora",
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
/// The other initialisations change the base weights too.
const PLAIN_INITIALISATIONS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

pub struct Config {
    rank: Setting,
    alpha: Setting,
    is_rank_stabilized: bool,
    pub is_fan_in_fan_out: bool,
    pub uses_dora: bool,
    modules_to_save: Vec<String>,
}

/// A number that patterns may override for some modules.
struct Setting {
    default: f64,
    /// The first that matches wins.
    overrides: Vec<(Regex, f64)>,
}

#[derive(Deserialize)]
struct Fields {
    r: f64,
    lora_alpha: f64,
    rank_pattern: Option<Entries<f64>>,
    alpha_pattern: Option<Entries<f64>>,
    use_rslora: Option<bool>,
    use_dora: Option<bool>,
    fan_in_fan_out: Option<bool>,
    modules_to_save: Option<Vec<String>>,
}

impl Config {
    pub fn read(file: &Blob) -> Result<Self> {
        let settings: Map<String, Value> = read_config(file)?;
        if let Some((name, value)) = settings
            .iter()
            .find(|(name, value)| names_a_variant(name, value))
        {
            bail!(
                Unsupported,
                "{name} = {value} is a variant that is not implemented; merge it with PEFT's merge_and_unload()"
            );
        }
        let fields: Fields = read_config(file)?;
        Ok(Self {
            rank: Setting::new(fields.r, fields.rank_pattern)?,
            alpha: Setting::new(fields.lora_alpha, fields.alpha_pattern)?,
            is_rank_stabilized: fields.use_rslora.unwrap_or(false),
            is_fan_in_fan_out: fields.fan_in_fan_out.unwrap_or(false),
            uses_dora: fields.use_dora.unwrap_or(false),
            modules_to_save: fields.modules_to_save.unwrap_or_default(),
        })
    }

    /// What multiplies the product of a module's factors, which have the given rank.
    pub fn scale(&self, module: &str, rank: usize) -> Result<f64> {
        let stated = self.rank.of(module);
        if rank as f64 != stated {
            return Err(error!(
                Misfit,
                "the adapter's factors have rank {rank}, but its {FILE} says {stated}"
            ));
        }
        let divisor = if self.is_rank_stabilized {
            stated.sqrt()
        } else {
            stated
        };
        Ok(self.alpha.of(module) / divisor)
    }

    /// Whether a key lies in a module that was copied and trained in full.
    pub fn is_in_saved_module(&self, key: &str) -> bool {
        self.modules_to_save
            .iter()
            .any(|module| key.contains(&format!("{module}.")))
    }
}

impl Setting {
    fn new(default: f64, patterns: Option<Entries<f64>>) -> Result<Self> {
        let mut overrides = Vec::new();
        for (pattern, value) in patterns.unwrap_or_default().0 {
            overrides.push((compile_regex(&format!(r"^(?:.*\.)?(?:{pattern})$"))?, value));
        }
        Ok(Self { default, overrides })
    }

    fn of(&self, module: &str) -> f64 {
        let found = self
            .overrides
            .iter()
            .find(|(regex, _)| regex.is_match(module));
        found.map_or(self.default, |&(_, value)| value)
    }
}

fn names_a_variant(name: &str, value: &Value) -> bool {
    let is_on = match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(list) => !list.is_empty(),
        Value::Object(map) => !map.is_empty(),
        _ => true,
    };
    match name {
        "peft_type" => *value != "LORA",
        "init_lora_weights" => value
            .as_str()
            .is_some_and(|method| !PLAIN_INITIALISATIONS.contains(&method)),
        _ => is_on && !UNDERSTOOD.contains(&name),
    }
}
