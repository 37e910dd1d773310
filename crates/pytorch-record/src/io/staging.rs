//! Several files of a folder, replaced together or not at all. Its other files stay.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::replace::{Replacement, write_error};
use crate::error::Result;

/// Dropping it leaves the folder as it was.
pub struct Staging {
    folder: PathBuf,
    /// Within the folder, so that a rename moves a file out of it.
    stage: TempDir,
    names: Vec<String>,
    /// Last, so that the stage is gone before it is dropped.
    made: MadeFolder,
}

/// A folder that did not exist before. It is removed again if it stays empty.
struct MadeFolder(Option<PathBuf>);

struct Move {
    from: PathBuf,
    to: PathBuf,
}

impl Staging {
    pub fn begin(folder: &Path) -> Result<Self> {
        let failed = |cause| write_error(folder, cause);
        let made = MadeFolder((!folder.exists()).then(|| folder.into()));
        fs::create_dir_all(folder).map_err(failed)?;
        let stage = partial_folder(folder).map_err(failed)?;
        Ok(Self {
            folder: folder.into(),
            stage,
            names: Vec::new(),
            made,
        })
    }

    pub fn add(
        &mut self,
        name: &str,
        write: impl FnOnce(&Replacement) -> Result<()>,
    ) -> Result<()> {
        let mut file = Replacement::begin(&self.stage.path().join(name))?;
        file.stand_for(self.folder.join(name), self.made.0.is_none());
        write(&file)?;
        self.names.push(name.into());
        file.commit()
    }

    pub fn has(&self, name: &str) -> bool {
        self.names.iter().any(|known| known == name)
    }

    /// Whether the folder has such a file already.
    pub fn keeps(&self, name: &str) -> bool {
        self.folder.join(name).exists()
    }

    /// The files that the folder has now.
    pub fn old_names(&self) -> Result<Vec<String>> {
        let name =
            |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
        let names: io::Result<Vec<_>> =
            fs::read_dir(&self.folder).and_then(|entries| entries.map(name).collect());
        let mut names = names.map_err(|cause| write_error(&self.folder, cause))?;
        names.retain(|name| !self.folder.join(name).is_dir());
        names.sort();
        Ok(names)
    }

    /// Moves the new files in, and removes the `stale` ones.
    pub fn commit(self, stale: &[String]) -> Result<()> {
        let failed = |cause| write_error(&self.folder, cause);
        let aside = partial_folder(&self.folder).map_err(failed)?;
        let mut old = self.old_names()?;
        old.retain(|name| self.names.contains(name) || stale.contains(name));
        let between = |from: &Path, to: &Path, name: &String| Move {
            from: from.join(name),
            to: to.join(name),
        };
        let outgoing = old
            .iter()
            .map(|name| between(&self.folder, aside.path(), name));
        let incoming = self
            .names
            .iter()
            .map(|name| between(self.stage.path(), &self.folder, name));
        let moves: Vec<_> = outgoing.chain(incoming).collect();
        for (done, Move { from, to }) in moves.iter().enumerate() {
            if let Err(cause) = fs::rename(from, to) {
                if moves[..done]
                    .iter()
                    .rev()
                    .try_for_each(|Move { from, to }| fs::rename(to, from))
                    .is_err()
                {
                    // It holds the only copies of some old files.
                    _ = aside.keep();
                }
                return Err(failed(cause));
            }
        }
        Ok(())
    }
}

fn partial_folder(parent: &Path) -> io::Result<TempDir> {
    tempfile::Builder::new()
        .prefix(".pytorch-record-")
        .suffix(".partial")
        .tempdir_in(parent)
}

impl Drop for MadeFolder {
    fn drop(&mut self) {
        if let Some(folder) = &self.0 {
            fs::remove_dir(folder).ok();
        }
    }
}
