//! What every format gives: named tensor descriptions, and what lies beside them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use super::folder::Folder;
use super::torch::dtensor::Share;
use crate::error::{Result, bail};
use crate::io::Blob;
use crate::key::Key;
use crate::tensor::Tensor;
use crate::{limits, text};

#[derive(Default)]
pub struct Checkpoint {
    pub format: String,
    /// Bytes on disk.
    pub size: u64,
    pub tensors: Vec<Stored>,
    /// The keys of the nested dicts, lists and modules that hold tensors.
    pub branches: Vec<String>,
    pub subclasses: Vec<Subclass>,
    pub values: Values,
    /// Where the files beside the weights are.
    pub folder: Option<Arc<dyn Folder>>,
    /// The files that it is read from.
    pub files: Vec<PathBuf>,
}

/// A tensor as the source names it.
#[derive(Clone)]
pub struct Stored {
    pub key: Arc<str>,
    pub tensor: Tensor,
    /// Where torch had it, if the source says.
    pub device: Option<Arc<str>>,
}

/// A tensor subclass that wraps other tensors. Those lie under its key.
pub struct Subclass {
    pub key: String,
    pub class: String,
    /// For a `DTensor`.
    pub share: Option<Result<Share>>,
}

/// The plain values beside the weights, which are worked out on request.
#[derive(Default)]
pub enum Values {
    #[default]
    None,
    Pickle(Arc<Vec<u8>>),
    /// A safetensors file's `__metadata__`.
    Metadata(BTreeMap<String, String>),
    /// One `torch.save` file for each key.
    Saved(Vec<(String, Blob)>),
}

/// What a parser needs to know of the containers around its bytes, and its way to open one inside.
#[derive(Clone, Copy)]
pub struct Nesting {
    depth: usize,
    /// The size of the outermost file, which bounds what may be inflated.
    pub file_size: u64,
    open: fn(&Blob, Self) -> Result<Checkpoint>,
}

impl Values {
    pub fn all_metadata(&self) -> BTreeMap<String, String> {
        match self {
            Self::Metadata(metadata) => metadata.clone(),
            _ => BTreeMap::new(),
        }
    }

    /// An entry of a safetensors file's metadata.
    pub fn metadata(&self, name: &str) -> Option<&str> {
        match self {
            Self::Metadata(metadata) => metadata.get(name).map(String::as_str),
            _ => None,
        }
    }
}

impl Stored {
    /// The key of a tensor that is a file's whole content.
    pub const ROOT: &str = "tensor";

    /// As a tensor of an outer file, which holds its own file under `key`.
    pub fn under(self, key: &str) -> Self {
        let inner = if &*self.key == Self::ROOT {
            ""
        } else {
            &self.key
        };
        Self {
            key: Key(key).child(inner).into(),
            ..self
        }
    }
}

impl Nesting {
    pub fn outermost(file: &Blob, open: fn(&Blob, Self) -> Result<Checkpoint>) -> Self {
        Self {
            depth: 0,
            file_size: file.len,
            open,
        }
    }

    pub fn deeper(self) -> Result<Self> {
        if self.depth == limits::WRAPPERS {
            bail!(
                Limit,
                "archives are nested over the limit of {} deep; unpack them",
                limits::WRAPPERS
            );
        }
        Ok(Self {
            depth: self.depth + 1,
            ..self
        })
    }

    /// Opens a checkpoint of any format at this level.
    pub fn open(self, file: &Blob) -> Result<Checkpoint> {
        (self.open)(file, self)
    }
}

pub fn check_tensor_count(count: usize) -> Result<()> {
    if count > limits::TENSORS {
        bail!(
            Limit,
            "over the limit of {}",
            text::count(limits::TENSORS, "tensor")
        );
    }
    Ok(())
}
