//! From a path, an address or bytes to the checkpoint that it stands for.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::checkpoint::Checkpoint;
use super::folder::{self, Folder, LocalFolder, Subfolder, Weights, names};
use super::remote::{self, Address};
use super::sniff::{self, Content};
use super::torch::{dcp, unzipped};
use super::{container, ranks, shards, wrapper};
use crate::error::{ErrorKind, Result, bail};
use crate::io::{Blob, parent_folder};
use crate::progress::Progress;
use crate::text;

/// Where a checkpoint is.
#[derive(Clone)]
pub enum Location {
    Path(PathBuf),
    Bytes(Arc<dyn AsRef<[u8]> + Send + Sync>),
}

impl Location {
    /// `progress` follows any download.
    pub fn open(&self, progress: Option<&Progress>) -> Result<Checkpoint> {
        let open = |folder, file: Option<&str>| match file {
            Some(file) => open_in(folder, file),
            None => open_folder(folder),
        };
        match self {
            Self::Bytes(bytes) => container::open(&Blob::memory(bytes.clone())),
            Self::Path(path) => match Address::of(path) {
                Some(address) => remote::with_folder(address, progress, &open),
                None => open_path(path),
            },
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => f.write_str(&remote::shown(path)),
            Self::Bytes(_) => f.write_str("bytes in memory"),
        }
    }
}

/// The path of a file in the folder that `source` is, or that it lies in.
pub fn file_in_folder(source: &Path, name: &str) -> Result<PathBuf> {
    let find = |folder: &dyn Folder| folder.path(name).map_err(|error| error.within(name));
    match Address::of(source) {
        Some(address) => remote::with_folder(address, None, &|folder, _| find(&*folder)),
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
    if let Some((archive, member)) = split_at_archive(path) {
        return open_inside(&Blob::open(archive, true)?, &member);
    }
    if path.ends_with(unzipped::PICKLE) && unzipped::is_in(&*folder) {
        return open_unzipped(folder);
    }
    if ["huggingface.co", "hf.co"]
        .iter()
        .any(|host| path.starts_with(host))
        && !path.exists()
    {
        bail!(
            Io,
            "no such file or folder; for a page of the Hugging Face Hub, start with https://"
        );
    }
    let looks_like_a_repository = path.is_relative()
        && path.components().count() == 2
        && !names::has_weight_extension(&remote::shown(path));
    if looks_like_a_repository && !parent_folder(path).exists() {
        bail!(
            Io,
            "no such file or folder; for a model on the Hugging Face Hub, write hf://{}",
            remote::shown(path)
        );
    }
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    open_file(&Blob::open(path, true)?, &name, folder)
}

/// A path may go on past a file, as in `agent.zip/policy.pth`.
fn split_at_archive(path: &Path) -> Option<(&Path, String)> {
    let archive = path
        .ancestors()
        .skip(1)
        .find(|ancestor| ancestor.exists())
        .filter(|ancestor| ancestor.is_file())?;
    let member = path
        .strip_prefix(archive)
        .ok()?
        .iter()
        .map(|part| part.to_string_lossy());
    Some((archive, text::join(member, "/")))
}

/// A file or a folder inside an archive.
fn open_inside(archive: &Blob, member: &str) -> Result<Checkpoint> {
    let folder = wrapper::as_folder(archive, container::outermost(archive))?;
    let names = folder.names()?;
    let inner = if names.iter().any(|name| name == member) {
        open_in(folder, member)?
    } else if names
        .iter()
        .any(|name| name.starts_with(&format!("{member}/")))
    {
        open_folder(Arc::new(Subfolder::new(folder, member)))?
    } else {
        bail!(
            Usage,
            "the archive has no {member}, only: {}",
            text::list(names)
        );
    };
    Ok(Checkpoint {
        files: archive.path().into_iter().map(Into::into).collect(),
        ..inner
    })
}

fn open_unzipped(folder: Arc<dyn Folder>) -> Result<Checkpoint> {
    ranks::on_its_own(unzipped::open(folder)?)
}

fn open_folder(folder: Arc<dyn Folder>) -> Result<Checkpoint> {
    let names = folder.names()?;
    if let Some(joined) = open_ranks(&folder, &names)? {
        return Ok(joined);
    }
    if names.iter().any(|name| name == unzipped::PICKLE) && unzipped::is_in(&*folder) {
        return open_unzipped(folder);
    }
    match folder::choose(&*folder, &names)? {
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
    if let Some((archive, member)) = names::split_at_archive(path).filter(|_| folder.is_remote()) {
        return open_inside(&folder.open(archive, true)?, member);
    }
    let folder = Arc::new(Subfolder::new(folder, names::folder_of(path)));
    let opened = match names::file_of(path) {
        unzipped::PICKLE if unzipped::is_in(&*folder) => open_unzipped(folder),
        names::DCP_METADATA => dcp::open(folder),
        name => folder
            .open(name, true)
            .and_then(|file| open_file(&file, name, folder)),
    };
    opened.map_err(|error| error.within(path))
}

/// Opens a checkpoint or a shard index that lies in `folder`.
fn open_file(file: &Blob, name: &str, folder: Arc<dyn Folder>) -> Result<Checkpoint> {
    let checkpoint = match sniff::identify(file)? {
        Content::Json => shards::open_index(file, &*folder, &container::open)?,
        _ => match container::open(file) {
            // It holds several checkpoints.
            Err(error) if error.kind() == ErrorKind::Usage => {
                open_archived_ranks(file)?.ok_or(error)?
            }
            opened => opened?,
        },
    };
    ranks::check_is_whole(&checkpoint, name, &*folder)?;
    Ok(Checkpoint {
        folder: checkpoint.folder.clone().or(Some(folder)),
        ..checkpoint
    })
}

/// They may lie in the one folder that the archive was made of.
fn open_archived_ranks(archive: &Blob) -> Result<Option<Checkpoint>> {
    let Ok(mut folder) = wrapper::as_folder(archive, container::outermost(archive)) else {
        return Ok(None);
    };
    let names = folder.names()?;
    if let Some((top, _)) = names.first().and_then(|name| name.split_once('/'))
        && names
            .iter()
            .all(|name| name.starts_with(&format!("{top}/")))
    {
        folder = Arc::new(Subfolder::new(folder, top));
    }
    let names = folder.names()?;
    let joined = if names.iter().any(|name| name == names::DCP_METADATA) {
        Some(dcp::open(folder)?)
    } else {
        open_ranks(&folder, &names)?
    };
    Ok(joined.map(|joined| Checkpoint {
        files: archive.path().into_iter().map(Into::into).collect(),
        ..joined
    }))
}

/// A step in a subfolder does not hide the weights beside it.
fn open_ranks(folder: &Arc<dyn Folder>, names: &[String]) -> Result<Option<Checkpoint>> {
    if folder::has_standard_weights(names) {
        return Ok(None);
    }
    let at_top: Vec<_> = names
        .iter()
        .filter(|name| !name.contains('/'))
        .cloned()
        .collect();
    let has_weights_at_top = at_top.iter().any(|name| names::is_weights(name));
    match dcp::open_without_collectives(folder, names)? {
        None => ranks::open_set(folder, if has_weights_at_top { &at_top } else { names }),
        joined => Ok(joined),
    }
}
