//! The output head that a safetensors file leaves out, because it is the token embedding.

use serde::Deserialize;

use crate::error::Result;
use crate::format::Folder;
use crate::format::folder::Presence;
use crate::format::folder::names::CONFIG;
use crate::key::Key;
use crate::rewrite::table::Entry;

const TASKS_WITH_HEADS: [&str; 4] = [
    "ForCausalLM",
    "LMHeadModel",
    "ForMaskedLM",
    "ForConditionalGeneration",
];
const TOKEN_EMBEDDINGS: [&str; 6] = [
    "embed_tokens",
    "shared",
    "wte",
    "word_embeddings",
    "embed_in",
    "tok_embeddings",
];
/// By `model_type`, where it is not `lm_head`.
const HEADS: [(&str, &str); 8] = [
    ("whisper", "proj_out"),
    ("gpt_neox", "embed_out"),
    ("bert", "cls.predictions.decoder"),
    ("distilbert", "vocab_projector"),
    ("modernbert", "decoder"),
    ("roberta", "lm_head.decoder"),
    ("xlm-roberta", "lm_head.decoder"),
    ("camembert", "lm_head.decoder"),
];

pub struct TiedHead {
    module: &'static str,
}

#[derive(Deserialize)]
struct Config {
    model_type: Option<String>,
    architectures: Option<Vec<String>>,
    /// Transformers 4 leaves it out where it is true.
    tie_word_embeddings: Option<bool>,
}

impl TiedHead {
    /// `None` if the base's config declares no such head.
    pub fn read(folder: &dyn Folder) -> Result<Option<Self>> {
        if !folder.is_whole() && folder.presence(CONFIG)? != Presence::AtHand {
            return Ok(None);
        }
        let Some(config) = folder.config::<Config>(CONFIG)? else {
            return Ok(None);
        };
        let has_head = |class: &String| TASKS_WITH_HEADS.iter().any(|task| class.ends_with(task));
        if config.tie_word_embeddings == Some(false)
            || !config.architectures.iter().flatten().any(has_head)
        {
            return Ok(None);
        }
        let special = HEADS
            .iter()
            .find(|(model_type, _)| config.model_type.as_deref() == Some(model_type));
        Ok(Some(Self {
            module: special.map_or("lm_head", |(_, module)| module),
        }))
    }

    /// The embedding under the head's key, unless the entries have a head.
    pub fn entry(&self, entries: &[Entry]) -> Option<Entry> {
        let head = format!("{}.weight", self.module);
        if entries.iter().any(|entry| entry.key.ends_with(&head)) {
            return None;
        }
        let is_embedding = |entry: &&Entry| {
            let module = entry.key.strip_suffix(".weight").unwrap_or_default();
            TOKEN_EMBEDDINGS.contains(&Key(module).leaf())
        };
        let embedding = entries.iter().find(is_embedding)?;
        // A multimodal model's file keeps the head beside its language model.
        let owner = if embedding.key.starts_with("language_model.") {
            "language_model"
        } else {
            ""
        };
        Some(Entry {
            key: Key(owner).child(&head).into(),
            ..embedding.clone()
        })
    }
}
