//! Makes a `config.json` true of the weights that are written beside it.

use serde_json::{Map, Value};

use crate::tensor::DType;
use crate::text;

const TIE: &str = "tie_word_embeddings";
/// What describes a model's head.
const ABOUT_THE_HEAD: [&str; 6] = [
    "architectures",
    "num_labels",
    "num_classes",
    "id2label",
    "label2id",
    "problem_type",
];

#[derive(Default)]
pub struct Changes {
    pub dtype: Option<DType>,
    pub is_dequantized: bool,
    pub is_untied: bool,
    pub has_fresh_module: bool,
    /// The old numbers of rows of the fresh weights that have others now.
    pub outdated_sizes: Vec<usize>,
}

impl Changes {
    /// Returns notes on what only the user can make true.
    pub fn apply(&self, config: &mut Value) -> Vec<String> {
        let Value::Object(config) = config else {
            return Vec::new();
        };
        self.apply_to_part(config);
        let mut notes = Vec::new();
        if self.is_untied {
            config.insert(TIE.into(), false.into());
            if config
                .get("model_type")
                .and_then(Value::as_str)
                .is_some_and(|name| name.ends_with("t5"))
            {
                config.entry("scale_decoder_outputs").or_insert(true.into());
                notes.push(format!(
                    "With {TIE} false, transformers 4 does not scale T5's decoder output."
                ));
            }
        }
        let vocabulary = config.get("vocab_size").and_then(Value::as_u64);
        if self
            .outdated_sizes
            .iter()
            .any(|&size| Some(size as u64) == vocabulary)
        {
            notes.push("config.json still has the old vocab_size. Edit that.".into());
            return notes;
        }
        let outdated: Vec<_> = ABOUT_THE_HEAD
            .into_iter()
            .filter(|name| config.contains_key(*name))
            .collect();
        if self.has_fresh_module && !outdated.is_empty() {
            notes.push(format!(
                "config.json still describes the old head in {}. Edit that, or pass the new head's num_labels to its class's from_pretrained.",
                text::list(outdated)
            ));
        }
        notes
    }

    /// A model of several parts has a config for each, such as `text_config`.
    fn apply_to_part(&self, config: &mut Map<String, Value>) {
        if self.is_dequantized {
            config.remove("quantization_config");
        }
        for (name, value) in config {
            match (name.as_str(), value, self.dtype) {
                ("dtype" | "torch_dtype", value @ Value::String(_), Some(dtype)) => {
                    *value = dtype.torch_name().into()
                }
                (TIE, value, _) if self.is_untied => *value = false.into(),
                (name, Value::Object(part), _)
                    if name.ends_with("_config") && name != "quantization_config" =>
                {
                    self.apply_to_part(part)
                }
                _ => {}
            }
        }
    }
}
