//! A folder on disk.

use std::path::{Path, PathBuf};

use super::{Folder, Presence};
use crate::error::{Result, bail, io_error};
use crate::io::parent_folder;

pub struct LocalFolder(pub PathBuf);

impl LocalFolder {
    /// The files down to `levels` subfolders, sorted. Hidden subfolders are left out.
    pub fn list(&self, levels: usize) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in self.0.read_dir().map_err(io_error)?.flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            if !entry.path().is_dir() {
                names.push(name);
            } else if levels > 0 && !name.starts_with('.') {
                let inner = Self(entry.path()).list(levels - 1).unwrap_or_default();
                names.extend(inner.iter().map(|file| format!("{name}/{file}")));
            }
        }
        names.sort_unstable();
        Ok(names)
    }
}

impl Folder for LocalFolder {
    fn names(&self) -> Result<Vec<String>> {
        self.list(1)
    }

    fn path(&self, name: &str) -> Result<PathBuf> {
        let path = self.0.join(name);
        if !path.exists() {
            bail!(
                Io,
                "missing from {}; download or copy it there",
                self.0.display()
            );
        }
        Ok(path)
    }

    /// A broken link is at hand, so that opening it says what is wrong.
    fn presence(&self, name: &str) -> Result<Presence> {
        match self.0.join(name).symlink_metadata() {
            Ok(_) => Ok(Presence::AtHand),
            Err(_) => Ok(Presence::Absent),
        }
    }

    fn check_links(&self, name: &str) -> Result<()> {
        let root = self.0.canonicalize().map_err(io_error)?;
        let path = self.path(name)?;
        let target = path.canonicalize().map_err(io_error)?;
        if !target.starts_with(&root) && !links_to_own_blob(&root, &path) {
            bail!(
                Unsupported,
                "a link leads outside the checkpoint's folder, which is not allowed; copy the file in"
            );
        }
        Ok(())
    }
}

/// The Hugging Face cache links each file of `snapshots/<commit>` to one in `blobs`.
fn links_to_own_blob(root: &Path, link: &Path) -> bool {
    let Some(snapshots) = root
        .ancestors()
        .find(|folder| folder.ends_with("snapshots"))
    else {
        return false;
    };
    let Ok(target) = link.read_link() else {
        return false;
    };
    let target_folder = parent_folder(&link.with_file_name(target)).canonicalize();
    let blobs = snapshots.with_file_name("blobs").canonicalize();
    matches!((target_folder, blobs), (Ok(folder), Ok(blobs)) if folder == blobs)
}

/// Whether a path lies in a repository of the Hugging Face cache, whose files must stay what their
/// hashes say.
pub fn is_in_hub_cache(path: &Path) -> bool {
    let is_cached_repository = |folder: &Path| {
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        name.contains("--") && folder.join("snapshots").is_dir()
    };
    let existing = path
        .ancestors()
        .find_map(|folder| folder.canonicalize().ok());
    let link_folder = parent_folder(path).canonicalize().ok();
    existing
        .into_iter()
        .chain(link_folder)
        .any(|place| place.ancestors().any(is_cached_repository))
}
