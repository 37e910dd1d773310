//! [`TinyGpt`] on Burn, ported from PyTorch by pytorch-record.

mod model;
mod ops;
mod sizes;

use std::path::Path;

use burn::prelude::*;
use pytorch_record::{LoadArgs, PyTorchFileRecorder};

pub use model::*;

/// The checkpoint that the port was generated for. A relative path starts at the crate's folder.
pub const WEIGHTS: &str = "../../tests/fixtures/exports/tiny_gpt.safetensors";

/// Loads [`WEIGHTS`], or any checkpoint with the same keys and shapes.
pub fn load(source: impl AsRef<Path>, device: &Device) -> pytorch_record::Result<TinyGpt> {
    PyTorchFileRecorder::load(args(source))?.load_into(TinyGpt::init(device))
}

/// Writes the model's weights under the keys of `source`, so that PyTorch loads them.
pub fn save(
    model: &TinyGpt,
    source: impl AsRef<Path>,
    path: impl AsRef<Path>,
) -> pytorch_record::Result<pytorch_record::Saved> {
    PyTorchFileRecorder::load(args(source))?.save_from(model, path.as_ref())
}

/// A checkpoint, with the rules that take its keys to the model's fields.
pub fn args(source: impl AsRef<Path>) -> LoadArgs {
    LoadArgs::new(source.as_ref())
        .with_key_remap(r"(^blocks\.\d+\.mlp\.)0\.", "${1}linear_0.")
        .with_key_remap(r"(^blocks\.\d+\.mlp\.)3\.", "${1}linear_3.")
}
