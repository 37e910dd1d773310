//! Decides what to write: a record's own tensors, or a model's values under its source's keys.

mod beside;
mod branch;
pub mod model;
pub mod record;
mod slots;
mod ties;
mod undo;
mod unfold;

use std::path::Path;

pub use crate::write::Saved;

use crate::error::Result;
use crate::opened::Opened;
use crate::read::compare::are_equal;
use crate::report::page::Render;
use crate::rewrite::{Entry, Step, quantized};
use crate::tensor::Tensor;
use crate::tensor::held::with_values;
use crate::write::{self, Contents, Destination, Format, Surroundings};

const DEFAULT_SHARD_BYTES: u64 = 5_000_000_000;

/// Where to save, and how. A bare path converts into one.
///
/// | Path | Output |
/// |---|---|
/// | `*.safetensors` | A safetensors file. |
/// | `*.pt`, `*.pth`, `*.bin`, `*.ckpt` | What `torch.save` writes. |
/// | `name/`, `name`, or a folder that exists | Safetensors, with the source's config and tokenizer. |
#[derive(Debug, Clone)]
#[must_use]
pub struct SaveArgs {
    destination: Destination,
    keeps_source_dtypes: bool,
}

impl SaveArgs {
    /// The path chooses the format.
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self {
            destination: Destination {
                path: path.as_ref().into(),
                shard_bytes: DEFAULT_SHARD_BYTES,
            },
            keeps_source_dtypes: false,
        }
    }

    /// Rounds each float to its dtype in the source. That may erase a small fine-tune.
    pub fn with_source_dtypes(self) -> Self {
        Self {
            keeps_source_dtypes: true,
            ..self
        }
    }

    /// The size above which a folder's weights are cut into shards. It is 5 GB unless set.
    pub fn with_max_shard_bytes(mut self, bytes: u64) -> Self {
        self.destination.shard_bytes = bytes;
        self
    }

    pub(crate) fn format(&self) -> Result<Format> {
        Format::of(&self.destination.path)
    }
}

impl<P: AsRef<Path>> From<P> for SaveArgs {
    fn from(path: P) -> Self {
        Self::new(path)
    }
}

fn write_beside(
    source: &Opened,
    mut contents: Contents,
    format: Format,
    args: &SaveArgs,
) -> Result<Saved> {
    if contents.config.is_dequantized {
        quantized::remove_metadata(&mut contents.metadata);
    }
    let progress = source.prepare(contents.items.iter().map(|item| &item.tensor));
    let progress = progress.map_err(|error| source.error(error))?;
    let surroundings = Surroundings {
        name: &source.name,
        inputs: Some(&source.inputs),
        folder: source.folder.as_deref(),
        progress: progress.as_ref(),
    };
    let saved = write::write(contents, format, &args.destination, surroundings)?;
    source.debug_print(|| saved.page());
    Ok(saved)
}

fn is_dequantized(entry: &Entry) -> bool {
    entry
        .steps
        .iter()
        .any(|step| matches!(step, Step::Decoded(_)))
}

fn have_same_values(a: &Tensor, b: &Tensor) -> bool {
    a.identity() == b.identity()
        || (a.shape() == b.shape() && with_values(&[a, b], || Ok(are_equal(a, b))).unwrap_or(false))
}
