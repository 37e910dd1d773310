//! What the files beside a model say of its quantization.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::{Result, error};
use crate::format::Folder;
use crate::format::folder::names::CONFIG;

/// The files in which two tools kept their settings before transformers took them over.
const OLDER_FILES: [(&str, &str); 2] = [
    ("quantize_config.json", "gptq"),
    ("quant_config.json", "awq"),
];

const GPTQ_FORMAT: &str = "checkpoint_format";

#[derive(Default)]
pub struct Config {
    /// `quant_method`, if anything is declared.
    pub method: Option<String>,
    settings: Value,
}

#[derive(Deserialize)]
struct ModelConfig {
    quantization_config: Option<Value>,
    compression_config: Option<Value>,
    text_config: Option<Box<ModelConfig>>,
}

pub fn is_older_config(name: &str) -> bool {
    OLDER_FILES.iter().any(|(file, _)| *file == name)
}

impl Config {
    pub fn read(folder: &dyn Folder) -> Result<Self> {
        let Some(settings) = folder
            .config::<ModelConfig>(CONFIG)?
            .and_then(ModelConfig::quantization)
        else {
            return Self::read_older(folder);
        };
        // Early configs of bitsandbytes name no method.
        let is_bitsandbytes = ["load_in_8bit", "load_in_4bit"]
            .iter()
            .any(|flag| settings[flag] == true);
        let mut config = Self::new(
            settings,
            if is_bitsandbytes {
                "bitsandbytes"
            } else {
                "fp8"
            },
        );
        // GPTQ's zero points depend on a setting that only its own file may have.
        if config.method.as_deref() == Some("gptq")
            && let Value::Object(settings) = &mut config.settings
            && !settings.contains_key("format")
            && let Some(format) = Self::read_older(folder)?.settings.get(GPTQ_FORMAT)
        {
            settings.entry(GPTQ_FORMAT).or_insert(format.clone());
        }
        Ok(config)
    }

    fn read_older(folder: &dyn Folder) -> Result<Self> {
        let names = folder.names()?;
        for (file, method) in OLDER_FILES
            .into_iter()
            .filter(|(file, _)| names.iter().any(|name| name == file))
        {
            if let Some(settings) = folder.config(file)? {
                return Ok(Self::new(settings, method));
            }
        }
        Ok(Self::default())
    }

    fn new(settings: Value, usual_method: &str) -> Self {
        Self {
            method: Some(
                settings["quant_method"]
                    .as_str()
                    .unwrap_or(usual_method)
                    .to_lowercase(),
            ),
            settings,
        }
    }

    pub fn settings<T: DeserializeOwned>(&self) -> Result<T> {
        if self.method.is_none() {
            return Err(error!(
                Usage,
                "it is quantized, and only a config says how; put the model's {CONFIG}, with its quantization_config, beside the weights"
            ));
        }
        T::deserialize(&self.settings).map_err(|cause| {
            error!(
                Damaged,
                "the quantization_config of {CONFIG} cannot be read: {cause}"
            )
        })
    }
}

impl ModelConfig {
    fn quantization(self) -> Option<Value> {
        let of_text_model = || self.text_config?.quantization();
        self.quantization_config
            .or(self.compression_config)
            .or_else(of_text_model)
    }
}
