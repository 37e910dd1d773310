//! The one way that a file is written: beside its place, and renamed once it is whole.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::parent_folder;
use crate::error::{Error, Result, error};

/// Linux gives up on a chain of links here too.
const MOST_LINKS: usize = 40;

/// A file in the making. Dropping it leaves the old file as it was, and nothing else behind.
pub struct Replacement {
    /// As the caller spelt it, for messages.
    path: PathBuf,
    /// Where `path` leads, so that a link stays a link.
    target: PathBuf,
    sibling: NamedTempFile,
    has_old_file: bool,
}

impl Replacement {
    pub fn begin(path: &Path) -> Result<Self> {
        Self::create(path).map_err(|cause| write_error(path, cause))
    }

    fn create(path: &Path) -> io::Result<Self> {
        let target = follow_links(path)?;
        let old = target.metadata().ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            return Err(io::Error::other("it is not a regular file"));
        }
        let folder = parent_folder(&target);
        // A missing folder would otherwise be reported under the sibling's random name.
        folder.metadata()?;
        let sibling = tempfile::Builder::new()
            .prefix("pytorch-record-")
            .suffix(".partial")
            .make_in(folder, |path| File::create_new(path))?;
        if let Some(old) = &old {
            sibling.as_file().set_permissions(old.permissions())?;
        }
        Ok(Self {
            path: path.into(),
            target,
            sibling,
            has_old_file: old.is_some(),
        })
    }

    /// For a file that will be moved on to `path`, where it may replace an old one.
    pub fn stand_for(&mut self, path: PathBuf, has_old_file: bool) {
        (self.path, self.has_old_file) = (path, has_old_file);
    }

    pub fn append(&self, bytes: &[u8]) -> Result<()> {
        let written = self.sibling.as_file().write_all(bytes);
        written.map_err(|cause| write_error(&self.path, cause))
    }

    /// Sets the length, or does nothing. Writing into reserved blocks takes a third less time.
    pub fn reserve(&self, _len: u64) {
        #[cfg(target_os = "linux")]
        rustix::fs::fallocate(
            self.sibling.as_file(),
            rustix::fs::FallocateFlags::empty(),
            0,
            _len,
        )
        .ok();
    }

    /// Any number of threads may write at once.
    pub fn write_at(&self, position: u64, bytes: &[u8]) -> Result<()> {
        super::write_all_at(self.sibling.as_file(), position, bytes)
            .map_err(|cause| write_error(&self.path, cause))
    }

    pub fn commit(self) -> Result<()> {
        let failed = |cause| write_error(&self.path, cause);
        // Waiting for the disk is worth it only where a power cut could lose the old file too.
        if self.has_old_file {
            self.sibling.as_file().sync_data().map_err(failed)?;
        }
        self.sibling
            .persist(&self.target)
            .map_err(|refusal| failed(refusal.error))?;
        Ok(())
    }
}

/// Writes a small file whole or not at all.
pub fn write_file(path: &Path, bytes: &[u8]) -> Result<()> {
    let replacement = Replacement::begin(path)?;
    replacement.append(bytes)?;
    replacement.commit()
}

pub fn write_error(path: &Path, cause: io::Error) -> Error {
    error!(Io, "cannot write {}: {cause}", path.display()).caused_by(cause)
}

/// Unlike `canonicalize`, this also follows a link whose target does not exist yet.
pub fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MOST_LINKS {
        if !path.is_symlink() {
            return Ok(path);
        }
        path = parent_folder(&path).join(fs::read_link(&path)?);
    }
    Err(io::Error::other("its links form a circle"))
}
