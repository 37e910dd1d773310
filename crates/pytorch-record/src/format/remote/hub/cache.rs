//! One repository's folder in huggingface_hub's cache.
//!
//! `blobs/<hash>` holds the files, `snapshots/<commit>/<name>` links to them, and
//! `refs/<revision>` names a commit. We add `listings/<commit>.json`, the names of all the
//! commit's files, so that offline a part of a repository is never taken for the whole, and
//! `partial/<hash>`, an unfinished download.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::address::Address;
use super::hashes::{Commit, FileHash};
use crate::error::{Error, Result, error};
use crate::format::folder::{LocalFolder, check_name};
use crate::io::replace::write_file;
use crate::io::{Blob, parent_folder, read_json};
use crate::progress::Meter;

/// Ends the walk of a snapshot whose links form a circle.
const MOST_LEVELS: usize = 32;
const LOCK_PAUSE: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

/// The listing that `snapshot_download` leaves.
#[derive(Deserialize)]
struct Tree {
    files: BTreeMap<String, IgnoredAny>,
}

impl Cache {
    pub fn new(root: &Path, address: &Address) -> Self {
        let name = format!("{}--{}", address.kind, address.id.replace('/', "--"));
        Self {
            folder: root.join(&name),
            locks: root.join(".locks").join(&name),
        }
    }

    pub fn commit_of(&self, revision: &str) -> Option<Commit> {
        let named = || Commit::parse(&fs::read_to_string(self.reference(revision)).ok()?);
        Commit::parse(revision).or_else(named)
    }

    /// All files of a commit, cached or not, if a listing was kept.
    pub fn listing(&self, commit: &Commit) -> Option<Vec<String>> {
        let open = |kind| Blob::open(&self.listing_path(kind, commit), true);
        let own = open("listings").and_then(|file| read_json(&file));
        let pythons = |_| {
            Ok::<_, Error>(
                read_json::<Tree>(&open("trees")?)?
                    .files
                    .into_keys()
                    .collect(),
            )
        };
        let mut names: Vec<String> = own.or_else(pythons).ok()?;
        names.retain(|name| check_name(name).is_ok());
        Some(names)
    }

    pub fn cached_names(&self, commit: &Commit) -> Vec<String> {
        LocalFolder(self.snapshot(commit))
            .list(MOST_LEVELS)
            .unwrap_or_default()
    }

    /// Whether Python has asked for the file, and noted that there is none.
    pub fn is_marked_absent(&self, commit: &Commit, name: &str) -> bool {
        self.folder
            .join(".no_exist")
            .join(commit.to_string())
            .join(name)
            .is_file()
    }

    /// Notes what a revision stands for. A cache that cannot be written to still serves.
    pub fn remember(&self, revision: &str, commit: &Commit, names: &[String]) {
        let write = |path: &Path, content: &[u8]| {
            if fs::read(path).is_ok_and(|old| old == content) {
                return;
            }
            if let Err(error) = make_parent(path).and_then(|()| write_file(path, content)) {
                log::warn!(target: "pytorch_record::hub", "{error}");
            }
        };
        let listing = serde_json::Value::from(names).to_string();
        write(&self.listing_path("listings", commit), listing.as_bytes());
        if Commit::parse(revision).is_none() {
            write(&self.reference(revision), commit.to_string().as_bytes());
        }
    }

    pub fn snapshot(&self, commit: &Commit) -> PathBuf {
        self.folder.join("snapshots").join(commit.to_string())
    }

    pub fn file(&self, commit: &Commit, name: &str) -> Option<PathBuf> {
        check_name(name).ok()?;
        Some(self.snapshot(commit).join(name)).filter(|path| path.is_file())
    }

    /// Waits for the lock that Python takes too. It is held until the file is dropped.
    pub fn lock(&self, hash: &FileHash, meter: &Meter) -> Result<File> {
        let path = self.locks.join(format!("{hash}.lock"));
        make_parent(&path)?;
        let file = File::options()
            .create(true)
            .append(true)
            .open(path)
            .map_err(unwritable)?;
        // Without locks, as on some network file systems, each process fetches the same bytes.
        while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            meter.add(0)?;
            std::thread::sleep(LOCK_PAUSE);
        }
        Ok(file)
    }

    pub fn holds_blob(&self, hash: &FileHash) -> bool {
        hash.matches_file(&self.blob_path(hash)).unwrap_or(false)
    }

    /// Where to download a blob.
    pub fn partial(&self, hash: &FileHash) -> Result<PathBuf> {
        let path = self.folder.join("partial").join(hash.to_string());
        make_parent(&path).map(|()| path)
    }

    /// Makes a blob of a finished download.
    pub fn admit(&self, hash: &FileHash) -> Result<()> {
        let blob = self.blob_path(hash);
        make_parent(&blob)?;
        match fs::rename(self.partial(hash)?, &blob) {
            // Without locks, another process may have been first.
            Err(cause) if !self.holds_blob(hash) => Err(unwritable(cause)),
            _ => Ok(()),
        }
    }

    pub fn link(&self, commit: &Commit, name: &str, hash: &FileHash) -> Result<()> {
        let link = self.snapshot(commit).join(name);
        make_parent(&link)?;
        if link.is_symlink() && !link.exists() {
            fs::remove_file(&link).map_err(unwritable)?;
        }
        let up = "../".repeat(name.matches('/').count() + 2);
        let linked = symlink(Path::new(&format!("{up}blobs/{hash}")), &link);
        // Where there are no links, Python moves the blob too.
        match linked {
            Err(_) if !link.exists() => fs::rename(self.blob_path(hash), &link).map_err(unwritable),
            _ => Ok(()),
        }
    }

    fn blob_path(&self, hash: &FileHash) -> PathBuf {
        self.folder.join("blobs").join(hash.to_string())
    }

    fn reference(&self, revision: &str) -> PathBuf {
        self.folder.join("refs").join(revision)
    }

    fn listing_path(&self, kind: &str, commit: &Commit) -> PathBuf {
        self.folder.join(kind).join(format!("{commit}.json"))
    }
}

#[cfg(unix)]
fn symlink(target: &Path, link: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, link)
}

#[cfg(not(unix))]
fn symlink(_: &Path, _: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

fn make_parent(path: &Path) -> Result<()> {
    fs::create_dir_all(parent_folder(path)).map_err(unwritable)
}

pub fn unwritable(cause: io::Error) -> Error {
    error!(
        Io,
        "cannot write to the Hub's cache: {cause}; free some space, or set HF_HOME"
    )
    .caused_by(cause)
}
