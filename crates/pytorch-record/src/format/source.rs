//! From a path, an address or bytes to the checkpoint that it stands for.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::checkpoint::Checkpoint;
use super::folder::{self, Folder, LocalFolder, Subfolder, Weights, names};
use super::sniff::{self, Content};
use super::torch::dcp;
use super::{container, shards};
use crate::error::{Result, bail};
use crate::io::{Blob, parent_folder};

/// Where a checkpoint is.
#[derive(Clone)]
pub enum Location {
    Path(PathBuf),
    Bytes(Arc<dyn AsRef<[u8]> + Send + Sync>),
}

impl Location {
    pub fn open(&self) -> Result<Checkpoint> {
        match self {
            Self::Bytes(bytes) => container::open(&Blob::memory(bytes.clone())),
            Self::Path(path) => match hub_address(path) {
                Some(address) => with_repository(address, |folder, file| match file {
                    Some(file) => open_in(folder, file),
                    None => open_folder(folder),
                }),
                None => open_path(path),
            },
        }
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

/// The path of a file in the folder that `source` is, or that it lies in.
pub fn file_in_folder(source: &Path, name: &str) -> Result<PathBuf> {
    let find = |folder: &dyn Folder| folder.path(name).map_err(|error| error.within(name));
    match hub_address(source) {
        Some(address) => with_repository(address, |folder, _| find(&*folder)),
        None => find(&local_folder(source)),
    }
}

fn local_folder(path: &Path) -> LocalFolder {
    let folder = if path.is_file() {
        parent_folder(path)
    } else {
        path
    };
    LocalFolder(folder.into())
}

fn open_path(path: &Path) -> Result<Checkpoint> {
    let folder = Arc::new(local_folder(path));
    if path.is_dir() || (path.ends_with(names::DCP_METADATA) && path.exists()) {
        return open_folder(folder);
    }
    let looks_like_a_repository = path.is_relative()
        && path.components().count() == 2
        && !names::has_weight_extension(&path.to_string_lossy());
    if looks_like_a_repository && !parent_folder(path).exists() {
        bail!(
            Io,
            "no such file or folder; for a model on the Hugging Face Hub, write hf://{}",
            path.display()
        );
    }
    open_file(&Blob::open(path, true)?, folder)
}

fn open_folder(folder: Arc<dyn Folder>) -> Result<Checkpoint> {
    match folder::choose(&*folder)? {
        Weights::File(path) => open_in(folder, &path),
        Weights::Shards(set) => {
            let files = set.files()?;
            let folder = Arc::new(Subfolder::new(folder, &set.folder));
            let checkpoint = shards::open_set(&files, &*folder, &container::open)?;
            Ok(Checkpoint {
                folder: Some(folder),
                ..checkpoint
            })
        }
    }
}

/// Opens one file of a folder, whose neighbours are then the files beside the weights.
fn open_in(folder: Arc<dyn Folder>, path: &str) -> Result<Checkpoint> {
    let folder = Arc::new(Subfolder::new(folder, names::folder_of(path)));
    let opened = match names::file_of(path) {
        names::DCP_METADATA => dcp::open(folder),
        name => folder
            .open(name, true)
            .and_then(|file| open_file(&file, folder)),
    };
    opened.map_err(|error| error.within(path))
}

/// Opens a checkpoint or a shard index that lies in `folder`.
fn open_file(file: &Blob, folder: Arc<dyn Folder>) -> Result<Checkpoint> {
    let checkpoint = match sniff::identify(file)? {
        Content::Json => shards::open_index(file, &*folder, &container::open)?,
        _ => container::open(file)?,
    };
    Ok(Checkpoint {
        folder: Some(folder),
        ..checkpoint
    })
}

fn hub_address(path: &Path) -> Option<&str> {
    path.to_str()?.strip_prefix("hf://")
}

#[cfg(feature = "hub")]
use super::hub::with_repository;

#[cfg(not(feature = "hub"))]
fn with_repository<T>(
    _: &str,
    _: impl Fn(Arc<dyn Folder>, Option<&str>) -> Result<T>,
) -> Result<T> {
    bail!(
        Usage,
        "an hf:// source needs the `hub` feature: cargo add pytorch-record --features hub"
    )
}
