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

impl Config {
    pub fn read(folder: &dyn Folder) -> Result<Self> {
        if let Some(settings) = folder
            .config::<ModelConfig>(CONFIG)?
            .and_then(ModelConfig::quantization)
        {
            // Early configs of bitsandbytes name no method.
            let is_bitsandbytes = ["load_in_8bit", "load_in_4bit"]
                .iter()
                .any(|flag| settings[flag] == true);
            return Ok(Self::new(
                settings,
                if is_bitsandbytes {
                    "bitsandbytes"
                } else {
                    "fp8"
                },
            ));
        }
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
