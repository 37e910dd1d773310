//! Named files: on disk, in an archive or on a server.

mod choice;
mod local;
pub mod names;

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

pub use choice::{Weights, choose, has_standard_weights};
pub use local::{LocalFolder, is_in_hub_cache};

use super::sniff;
use crate::error::{Result, bail};
use crate::io::Blob;
use crate::io::remote::{CONNECTIONS, side_by_side};
use crate::limits;

/// Names use `/`.
pub trait Folder: Send + Sync {
    /// The files in the folder and, at least, in its direct subfolders.
    fn names(&self) -> Result<Vec<String>>;

    fn open(&self, name: &str, keep_open: bool) -> Result<Blob> {
        Blob::open(&self.path(name)?, keep_open)
    }

    fn head(&self, name: &str) -> Result<Vec<u8>> {
        self.open(name, false)?.head(sniff::HEAD_BYTES)
    }

    /// Where the file is on disk, after downloading it if need be.
    fn path(&self, _name: &str) -> Result<PathBuf> {
        bail!(Usage, "it is inside an archive; unpack that first")
    }

    fn presence(&self, name: &str) -> Result<Presence> {
        let is_listed = self.names()?.iter().any(|known| known == name);
        Ok(if is_listed {
            Presence::AtHand
        } else {
            Presence::Absent
        })
    }

    /// Whether [`names`](Self::names) are all that there are.
    fn is_whole(&self) -> bool {
        true
    }

    /// Whether opening a file may take a request.
    fn is_remote(&self) -> bool {
        false
    }

    /// Fails if a link leads from `name` out of the folder.
    fn check_links(&self, _name: &str) -> Result<()> {
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(not(feature = "hub"), allow(dead_code))]
pub enum Presence {
    AtHand,
    /// It exists, or may, on a Hub that cannot be reached.
    OutOfReach,
    Absent,
}

pub struct Subfolder {
    parent: Arc<dyn Folder>,
    prefix: String,
}

impl dyn Folder + '_ {
    /// Opens a file whose name comes from an index or other metadata.
    pub fn open_named(&self, name: &str, keep_open: bool) -> Result<Blob> {
        let open = || {
            check_name(name)?;
            self.check_links(name)?;
            self.open(name, keep_open)
        };
        open().map_err(|error| error.within(name))
    }

    /// Gives `open` each named file, and `take` the results in order. On a server, many files are
    /// opened side by side. `already_open` files of the same source count towards the limit.
    pub fn open_each<T: Send>(
        &self,
        names: &[&str],
        already_open: usize,
        open: impl Fn(Blob) -> Result<T> + Sync,
        mut take: impl FnMut(&str, T) -> Result<()>,
    ) -> Result<()> {
        let open = |&(number, name): &(usize, &str)| {
            let file = self.open_named(name, already_open + number < limits::OPEN_FILES)?;
            open(file).map_err(|error| error.within(name))
        };
        let numbered: Vec<_> = names.iter().copied().enumerate().collect();
        // In batches, so that `take` can refuse too much before all is in memory.
        for batch in numbered.chunks(if self.is_remote() { 4 * CONNECTIONS } else { 1 }) {
            for (&(_, name), opened) in batch.iter().zip(side_by_side(batch, CONNECTIONS, open)?) {
                take(name, opened)?;
            }
        }
        Ok(())
    }

    /// Parses a JSON file that need not exist. One that exists and cannot be read is an error.
    pub fn config<T: serde::de::DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        if self.presence(name)? == Presence::Absent {
            return Ok(None);
        }
        let parsed = self
            .open(name, true)
            .and_then(|file| crate::io::read_config(&file));
        parsed.map(Some).map_err(|error| error.within(name))
    }
}

pub fn check_name(name: &str) -> Result<()> {
    let stays_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if !Path::new(name).components().all(stays_inside) || name.contains(['\\', ':', '\0']) {
        bail!(
            Unsupported,
            "this name leads outside the checkpoint's folder, which is not allowed"
        );
    }
    Ok(())
}

impl Subfolder {
    pub fn new(parent: Arc<dyn Folder>, name: &str) -> Self {
        let prefix = if name.is_empty() {
            String::new()
        } else {
            format!("{name}/")
        };
        Self { parent, prefix }
    }

    fn full(&self, name: &str) -> String {
        [&self.prefix, name.trim_start_matches("./")].concat()
    }
}

impl Folder for Subfolder {
    fn names(&self) -> Result<Vec<String>> {
        let all = self.parent.names()?;
        let inside = all
            .iter()
            .filter_map(|name| name.strip_prefix(&self.prefix));
        Ok(inside.map(String::from).collect())
    }

    fn open(&self, name: &str, keep_open: bool) -> Result<Blob> {
        self.parent.open(&self.full(name), keep_open)
    }

    fn path(&self, name: &str) -> Result<PathBuf> {
        self.parent.path(&self.full(name))
    }

    fn presence(&self, name: &str) -> Result<Presence> {
        self.parent.presence(&self.full(name))
    }

    fn is_whole(&self) -> bool {
        self.parent.is_whole()
    }

    fn is_remote(&self) -> bool {
        self.parent.is_remote()
    }

    fn check_links(&self, name: &str) -> Result<()> {
        self.parent.check_links(&self.full(name))
    }
}
