//! The ties of a transformers model that its safetensors file does not show: it holds a tied
//! tensor under one name only, or as two equal copies.

use serde::Deserialize;

use crate::error::Result;
use crate::format::Folder;
use crate::format::folder::names::CONFIG;
use crate::key::Key;
use crate::read::compare::are_equal;
use crate::rewrite::table::{Entry, Table};

const TASKS_WITH_HEADS: [&str; 5] = [
    "ForCausalLM",
    "LMHeadModel",
    "ForMaskedLM",
    "ForConditionalGeneration",
    "ForPreTraining",
];
const TOKEN_EMBEDDINGS: [&str; 7] = [
    "shared",
    "embed_tokens",
    "wte",
    "word_embeddings",
    "embed_in",
    "tok_embeddings",
    "embeddings",
];
const USUAL_HEAD: &str = "lm_head";
/// By `model_type`, where it is not the usual one.
const HEADS: [(&str, &str); 14] = [
    ("albert", "predictions.decoder"),
    ("bert", "cls.predictions.decoder"),
    ("biogpt", "output_projection"),
    ("camembert", "lm_head.decoder"),
    ("deberta", "cls.predictions.decoder"),
    ("deberta-v2", "cls.predictions.decoder"),
    ("distilbert", "vocab_projector"),
    ("electra", "generator_lm_head"),
    ("gpt_neox", "embed_out"),
    ("modernbert", "decoder"),
    ("mpnet", "lm_head.decoder"),
    ("roberta", "lm_head.decoder"),
    ("whisper", "proj_out"),
    ("xlm-roberta", "lm_head.decoder"),
];

#[derive(Clone, Default, Deserialize)]
pub struct Ties {
    model_type: Option<String>,
    architectures: Option<Vec<String>>,
    /// Transformers 4 leaves it out where it is true.
    tie_word_embeddings: Option<bool>,
}

/// Whether a key is of a tensor that may be tied.
pub fn may_be_tied(key: &str) -> bool {
    let module = Key(key).parent();
    TOKEN_EMBEDDINGS.contains(&module.leaf()) || is_head(module)
}

pub fn is_head(module: Key<'_>) -> bool {
    module.leaf() == USUAL_HEAD || HEADS.iter().any(|(_, head)| module.0 == *head)
}

impl Ties {
    pub fn read(folder: &dyn Folder) -> Result<Self> {
        Ok(folder.config(CONFIG)?.unwrap_or_default())
    }

    /// Makes each tied tensor an alias under all its names. New entries go at the end.
    pub fn restore(&self, table: &mut Table) {
        let Some(embedding) = token_embedding(table) else {
            return;
        };
        let module = Key(&embedding.key).parent();
        if module.leaf() == "shared" {
            for half in ["encoder", "decoder"] {
                add_alias(
                    table,
                    &embedding,
                    &module
                        .parent()
                        .child(&format!("{half}.embed_tokens.weight")),
                );
            }
        }
        if !self.has_tied_head() {
            return;
        }
        let head = self.head();
        let ending = format!("{head}.weight");
        match table
            .entries
            .iter_mut()
            .find(|entry| entry.key.ends_with(&ending))
        {
            Some(stored) if are_equal(&stored.tensor, &embedding.tensor) => {
                stored.tensor = embedding.tensor
            }
            Some(_) => {}
            // A multimodal model's file keeps the head beside its language model.
            None if module.is_within("language_model") => {
                add_alias(table, &embedding, &format!("language_model.{ending}"))
            }
            None => add_alias(table, &embedding, &ending),
        }
        // A masked language model keeps the head's bias in the module around it.
        let outer_bias = Key(head).parent().child("bias");
        if let Some(bias) = table
            .entries
            .iter()
            .find(|entry| *entry.key == outer_bias)
            .cloned()
        {
            add_alias(table, &bias, &format!("{head}.bias"));
        }
    }

    /// The module that the token embedding would be tied to.
    pub fn head(&self) -> &'static str {
        let special = HEADS
            .iter()
            .find(|(model_type, _)| self.model_type.as_deref() == Some(model_type));
        special.map_or(USUAL_HEAD, |(_, head)| head)
    }

    /// As it was before a save untied it.
    pub fn tied(self) -> Self {
        Self {
            tie_word_embeddings: Some(true),
            ..self
        }
    }

    pub fn is_declared_untied(&self) -> bool {
        self.tie_word_embeddings == Some(false)
    }

    pub fn has_tied_head(&self) -> bool {
        let has_head = |class: &String| TASKS_WITH_HEADS.iter().any(|task| class.ends_with(task));
        match (&self.architectures, self.tie_word_embeddings) {
            (Some(classes), is_tied) => is_tied != Some(false) && classes.iter().any(has_head),
            (None, is_tied) => is_tied == Some(true),
        }
    }
}

fn token_embedding(table: &Table) -> Option<Entry> {
    let named = |name: &&str| {
        let is_named = |entry: &&Entry| {
            Key(&entry.key).leaf() == "weight" && Key(&entry.key).parent().leaf() == *name
        };
        table.entries.iter().find(is_named)
    };
    TOKEN_EMBEDDINGS.iter().find_map(named).cloned()
}

fn add_alias(table: &mut Table, original: &Entry, key: &str) {
    if table.keys().all(|known| known != key) {
        table.entries.push(Entry {
            key: key.into(),
            ..original.clone()
        });
    }
}
