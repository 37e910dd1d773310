//! Tensors into files. An output takes its place only once it is whole.

mod config;
mod folder;
mod guard;
mod safetensors;
mod stream;
mod torch;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use foldhash::HashSet;

pub use guard::Inputs;
pub use torch::Beside;

use self::stream::Stream;
use crate::error::{Result, bail};
use crate::format::Folder;
use crate::progress::Progress;

use crate::io::replace::Replacement;
use crate::report::page::{Cell, Page, Render, display_as_page};
use crate::tensor::{DType, Tensor};
use crate::text;

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Safetensors,
    Torch,
    Folder,
}

#[derive(Debug, Clone)]
pub struct Destination {
    pub path: PathBuf,
    pub shard_bytes: u64,
}

/// What is to be written. Each format takes what it has a place for.
#[derive(Default)]
pub struct Contents {
    pub items: Vec<Item>,
    pub metadata: BTreeMap<String, String>,
    pub beside: Option<Beside>,
    pub config: config::Changes,
    pub notes: Vec<String>,
}

pub struct Item {
    pub key: Arc<str>,
    pub tensor: Tensor,
    pub dtype: DType,
}

/// What a writer needs to know of the source, if there is one.
#[derive(Clone, Copy, Default)]
pub struct Surroundings<'a> {
    /// For errors in reading it.
    pub name: &'a str,
    pub inputs: Option<&'a Inputs>,
    pub folder: Option<&'a dyn Folder>,
    pub progress: Option<&'a Progress>,
}

/// What a save wrote.
#[derive(Debug, Clone, serde::Serialize)]
#[non_exhaustive]
pub struct Saved {
    /// The file or folder.
    pub path: PathBuf,
    /// How many tensors it holds.
    pub tensors: usize,
    /// What was left out or written otherwise than the source has it, and what is left to do.
    /// Each is logged as a warning too.
    pub notes: Vec<String>,
}

pub fn write(
    mut contents: Contents,
    format: Format,
    destination: &Destination,
    surroundings: Surroundings<'_>,
) -> Result<Saved> {
    let path = &destination.path;
    check_keys(&contents.items)?;
    guard::check(path, format, surroundings.inputs)?;
    let mut stream = Stream::new(&contents.items, surroundings);
    let mut notes = std::mem::take(&mut contents.notes);
    match format {
        Format::Safetensors => {
            let layout = safetensors::Layout::new(&contents.items, &contents.metadata)?;
            let file = Replacement::begin(path)?;
            layout.write(&file, &mut stream)?;
            file.commit()?;
        }
        Format::Torch => {
            let file = Replacement::begin(path)?;
            torch::write(&contents.items, contents.beside.take(), &file, &mut stream)?;
            file.commit()?;
            let lost: Vec<_> = contents
                .metadata
                .keys()
                .filter(|name| *name != "format")
                .collect();
            if !lost.is_empty() {
                notes.push(format!(
                    "Left out the metadata, which a state dict has no place for: {}.",
                    text::list(lost)
                ));
            }
        }
        Format::Folder => notes.extend(folder::write(
            &contents,
            destination,
            surroundings,
            &mut stream,
        )?),
    }
    for note in &notes {
        log::warn!(target: "pytorch_record::save", "{}", text::escape(note));
    }
    Ok(Saved {
        path: path.clone(),
        tensors: contents.items.len(),
        notes,
    })
}

fn check_keys(items: &[Item]) -> Result<()> {
    if items.is_empty() {
        bail!(Usage, "there is no tensor to write");
    }
    let mut keys = HashSet::default();
    if let Some(item) = items.iter().find(|item| !keys.insert(&item.key)) {
        bail!(
            Usage,
            "two tensors would be saved as {}; rename the model's",
            item.key
        );
    }
    Ok(())
}

impl Format {
    pub fn of(path: &Path) -> Result<Self> {
        guard::check_is_local(path)?;
        if path.is_dir() || path.to_string_lossy().ends_with(std::path::is_separator) {
            return Ok(Self::Folder);
        }
        match Self::of_extension(path) {
            Some(format) => Ok(format),
            None if path.exists() => Ok(Self::Safetensors),
            None if path.extension().is_none() => Ok(Self::Folder),
            None => bail!(
                Usage,
                "cannot write {}: end its name in .safetensors, in .pt, .pth or .bin, or in / for a folder",
                path.display()
            ),
        }
    }

    fn of_extension(path: &Path) -> Option<Self> {
        match &*path.extension()?.to_string_lossy().to_lowercase() {
            "safetensors" | "sft" => Some(Self::Safetensors),
            "pt" | "pth" | "bin" | "ckpt" => Some(Self::Torch),
            _ => None,
        }
    }
}

impl Item {
    /// In the tensor's own dtype.
    pub fn new(key: String, tensor: Tensor) -> Self {
        Self {
            key: key.into(),
            dtype: tensor.dtype,
            tensor,
        }
    }

    fn byte_len(&self) -> u64 {
        self.tensor.count() as u64 * self.dtype.size() as u64
    }
}

impl Render for Saved {
    fn page(&self) -> Page {
        let mut page = Page::default();
        page.line(Cell::strong(format!(
            "Saved {} to {}",
            text::count(self.tensors, "tensor"),
            self.path.display()
        )));
        for note in &self.notes {
            page.line(note);
        }
        page
    }
}
display_as_page!(Saved);
