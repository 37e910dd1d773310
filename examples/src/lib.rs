//! Five Hugging Face models, ported. Each module is one model with its loading code; `src/bin` puts
//! them to work.

pub mod gpt2;
pub mod minilm;
pub mod resnet;
pub mod smollm;
pub mod whisper;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use burn::prelude::*;
use pytorch_record::Record;
use tokenizers::Tokenizer;

/// A file of `examples/assets`.
pub fn asset(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("assets")
        .join(name)
}

/// A JSON file beside the weights.
pub fn json<T: serde::de::DeserializeOwned>(record: &Record, name: &str) -> Result<T> {
    serde_json::from_slice(&std::fs::read(record.file(name)?)?).with_context(|| name.to_owned())
}

pub fn tokenizer(record: &Record) -> Result<Tokenizer> {
    Tokenizer::from_file(record.file("tokenizer.json")?).map_err(anyhow::Error::msg)
}

pub fn encode(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
    Ok(tokenizer
        .encode(text, true)
        .map_err(anyhow::Error::msg)?
        .get_ids()
        .to_vec())
}

/// A batch of one sequence.
pub fn batch(ids: &[u32], device: &Device) -> Tensor<2, Int> {
    Tensor::<1, Int>::from_data(ids, device).unsqueeze()
}

/// Appends the likeliest token until `end` comes or `most` are added, and decodes the added ones.
pub fn continue_greedily(
    tokenizer: &Tokenizer,
    mut ids: Vec<u32>,
    end: u32,
    most: usize,
    mut logits: impl FnMut(&[u32]) -> Result<Vec<f32>>,
) -> Result<String> {
    let start = ids.len();
    while ids.len() < start + most && (ids.len() == start || ids.last() != Some(&end)) {
        let best = (0..)
            .zip(logits(&ids)?)
            .max_by(|a, b| a.1.total_cmp(&b.1))
            .context("no logits")?;
        ids.push(best.0);
    }
    tokenizer
        .decode(&ids[start..], true)
        .map_err(anyhow::Error::msg)
}

/// An example's command line: `[--source PATH] [WORD...]`.
pub struct Invocation {
    pub source: String,
    pub words: Vec<String>,
    pub defaults: Inputs,
}

/// What the examples work on unless they are given something else.
#[derive(serde::Deserialize)]
pub struct Inputs {
    pub sentences: Vec<String>,
    pub prompt: String,
    pub question: String,
}

impl Invocation {
    pub fn read(default_source: &str) -> Result<Self> {
        let mut words = std::env::args().skip(1).peekable();
        let source = match words.next_if_eq("--source") {
            Some(_) => words.next().context("--source needs a path")?,
            None => default_source.into(),
        };
        Ok(Self {
            source,
            words: words.collect(),
            defaults: serde_json::from_str(include_str!("../assets/inputs.json"))?,
        })
    }
}
