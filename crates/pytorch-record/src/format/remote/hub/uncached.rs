//! The large files of a repository that are read by range, until a load downloads them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use super::client::Announcement;
use super::repository::Repository;
use crate::error::Result;
use crate::io::Blob;
use crate::io::remote::{Origin, Ranges, RemoteFile};
use crate::progress::Meter;
use crate::sync::lock;

/// A file that was not cached when it was opened.
pub struct Uncached {
    pub name: String,
    pub announced: Announcement,
    pub keeps_open: bool,
}

/// By name.
#[derive(Default)]
pub struct UncachedFiles(Mutex<BTreeMap<String, Member>>);

struct Member {
    uncached: Arc<Uncached>,
    /// It is gone if no tensor lies in it. Offline use needs its header all the same.
    file: Weak<RemoteFile>,
}

struct HubFile {
    repository: Arc<Repository>,
    uncached: Arc<Uncached>,
}

impl UncachedFiles {
    /// A name that is open already gives the same file.
    pub fn open(
        &self,
        repository: &Arc<Repository>,
        uncached: Arc<Uncached>,
    ) -> Result<Arc<RemoteFile>> {
        let mut members = lock(&self.0);
        let name = uncached.name.clone();
        if let Some(file) = members.get(&name).and_then(|member| member.file.upgrade()) {
            return Ok(file);
        }
        let origin = HubFile {
            repository: repository.clone(),
            uncached: uncached.clone(),
        };
        let file = RemoteFile::new(
            &name,
            uncached.announced.file.len,
            origin,
            repository.progress.clone(),
        )?;
        members.insert(
            name,
            Member {
                uncached,
                file: Arc::downgrade(&file),
            },
        );
        Ok(file)
    }

    pub fn all(&self) -> Vec<Arc<Uncached>> {
        lock(&self.0)
            .values()
            .map(|member| member.uncached.clone())
            .collect()
    }
}

impl Origin for HubFile {
    fn fetch(&self, start: u64, out: &mut [u8]) -> Result<Ranges> {
        let fetched = self.uncached.announced.file.fetch(start, out);
        fetched.map_err(|trouble| self.repository.worded(trouble))
    }

    fn download(&self, meter: &Meter) -> Result<Blob> {
        let file = &self.uncached;
        let path = self
            .repository
            .download(&file.name, &file.announced, meter)?;
        self.repository.remember_if_cached();
        Blob::open(&path, file.keeps_open)
    }

    fn has_cache(&self) -> bool {
        true
    }

    fn cached_together(&self) -> Vec<Arc<RemoteFile>> {
        let files = &self.repository.uncached;
        files
            .all()
            .into_iter()
            .flat_map(|file| files.open(&self.repository, file))
            .collect()
    }
}
