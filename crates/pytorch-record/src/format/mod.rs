//! Containers, one to a file. Opening one reads its headers and gives named tensor descriptions.

mod folder;
#[cfg(feature = "hub")]
mod hub;
mod pickle;
mod safetensors;
mod shards;
mod sniff;
mod torch;
mod wrapper;
mod zip;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use folder::Folder;
use folder::LocalFolder;
use sniff::Content;
pub use torch::values::{Values, children};
use torch::{dcp, legacy, pt2, zipped};

use crate::error::{Result, bail};
use crate::io::Blob;
use crate::limits;
use crate::tensor::Tensor;

/// Where a checkpoint is.
#[derive(Clone)]
pub enum Location {
    Path(PathBuf),
    Bytes(Arc<dyn AsRef<[u8]> + Send + Sync>),
}

/// A tensor as the source names it.
#[derive(Clone)]
pub struct Stored {
    pub key: Arc<str>,
    pub tensor: Tensor,
    /// Where torch had it, if the source says.
    pub device: Option<Arc<str>>,
}

#[derive(Default)]
pub struct Checkpoint {
    pub format: String,
    /// Bytes on disk.
    pub size: u64,
    pub tensors: Vec<Stored>,
    /// The keys of the nested dicts, lists and modules that hold tensors.
    pub branches: Vec<String>,
    pub values: Values,
    /// Where the files beside the weights are.
    pub folder: Option<Arc<dyn Folder>>,
}

/// What a parser needs to know of the archives around its bytes.
#[derive(Clone, Copy)]
struct Nesting {
    depth: usize,
    /// The size of the outermost file, which bounds what may be inflated.
    file_size: u64,
}

impl Location {
    pub fn open(&self) -> Result<Checkpoint> {
        let path = match self {
            Self::Bytes(bytes) => return open_file(&Blob::memory(bytes.clone()), None),
            Self::Path(path) => path,
        };
        if let Some(address) = hub_address(path) {
            return match connect(address)? {
                (folder, None) => folder::open(folder),
                (folder, Some(file)) => folder::open_at(folder, file),
            };
        }
        let parent = parent_folder(path);
        if path.is_dir() || path.ends_with(dcp::METADATA) && path.exists() {
            return folder::open(open_folder(path)?);
        }
        let is_like_a_repo = path.is_relative()
            && path.components().count() == 2
            && !folder::has_weight_extension(&path.to_string_lossy());
        if is_like_a_repo && !parent.exists() {
            bail!(
                Io,
                "no such file or folder; for a model on the Hugging Face Hub, write hf://{}",
                path.display()
            );
        }
        open_file(
            &Blob::open(path, true)?,
            Some(Arc::new(LocalFolder(parent.into()))),
        )
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => path.display().fmt(f),
            Self::Bytes(_) => f.write_str("bytes in memory"),
        }
    }
}

/// The folder that a source is, or that it lies in.
pub fn open_folder(path: &Path) -> Result<Arc<dyn Folder>> {
    match hub_address(path) {
        Some(address) => Ok(connect(address)?.0),
        None => Ok(Arc::new(LocalFolder(
            if path.is_file() {
                parent_folder(path)
            } else {
                path
            }
            .into(),
        ))),
    }
}

pub fn parent_folder(path: &Path) -> &Path {
    path.parent()
        .filter(|parent| !parent.as_os_str().is_empty())
        .unwrap_or(Path::new("."))
}

fn hub_address(path: &Path) -> Option<&str> {
    path.to_str()?.strip_prefix("hf://")
}

#[cfg(feature = "hub")]
use hub::connect;

#[cfg(not(feature = "hub"))]
fn connect(_: &str) -> Result<(Arc<dyn Folder>, Option<&str>)> {
    bail!(
        Usage,
        "an hf:// source needs the `hub` feature: cargo add pytorch-record --features hub"
    )
}

/// Opens a checkpoint or a shard index that lies in `folder`.
fn open_file(blob: &Blob, folder: Option<Arc<dyn Folder>>) -> Result<Checkpoint> {
    let checkpoint = match (sniff::identify(blob)?, &folder) {
        (Content::Json, Some(folder)) => shards::open(blob, &**folder)?,
        _ => open_blob(blob, Nesting::outermost(blob))?,
    };
    Ok(Checkpoint {
        folder,
        ..checkpoint
    })
}

/// Opens a self-contained checkpoint.
fn open_blob(blob: &Blob, nesting: Nesting) -> Result<Checkpoint> {
    let checkpoint = match sniff::identify(blob)? {
        Content::Safetensors => safetensors::open(blob)?,
        Content::Pickle => legacy::open(blob)?,
        Content::Gzip => wrapper::open_gzip(blob, nesting)?,
        Content::Tar => wrapper::open_tar(blob, nesting)?,
        Content::Zip => {
            let archive = Arc::new(zip::Archive::open(blob, nesting)?);
            if let Some(root) = archive.root_holding("archive_format") {
                pt2::open(&archive, &root, nesting)?
            } else if let Some(root) = archive
                .root_holding("data.pkl")
                .filter(|root| zipped::is_at(&archive, root))
            {
                zipped::open(&archive, &root)?
            } else {
                wrapper::open_zip(archive, nesting)?
            }
        }
        Content::Json => bail!(
            Unsupported,
            "JSON, not weights; a shard index must be opened by its path"
        ),
    };
    Ok(Checkpoint {
        size: blob.len,
        ..checkpoint
    })
}

impl Nesting {
    fn outermost(blob: &Blob) -> Self {
        Self {
            depth: 0,
            file_size: blob.len,
        }
    }

    fn deeper(self) -> Result<Self> {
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
}

pub fn check_tensor_count(count: usize) -> Result<()> {
    if count > limits::TENSORS {
        bail!(
            Limit,
            "over the limit of {}",
            crate::text::count(limits::TENSORS, "tensor")
        );
    }
    Ok(())
}
