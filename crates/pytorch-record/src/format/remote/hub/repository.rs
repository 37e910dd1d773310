//! One commit of a repository, as a folder.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use super::address::Address;
use super::cache::Cache;
use super::client::{Announcement, Client, Failure};
use super::download::Download;
use super::hashes::Commit;
use super::uncached::{Uncached, UncachedFiles};
use crate::error::{Error, Result, bail};
use crate::format::folder::{Folder, Presence, Subfolder, names};
use crate::format::remote::Work;
use crate::format::remote::http::Trouble;
use crate::io::Blob;
use crate::progress::{self, Meter, Progress};
use crate::text;

/// A file of up to this size is cached when it is opened, since its header would take as long.
const SMALL_FILE_BYTES: u64 = 256 << 10;

/// The files of one commit.
pub struct Repository {
    address: Address,
    commit: Commit,
    names: Vec<String>,
    /// Whether `names` is the Hub's listing, rather than what happens to be cached.
    is_listed: bool,
    cache: Cache,
    /// The way to the Hub, or why only the cache is used.
    client: Result<Client>,
    was_denied: AtomicBool,
    pub progress: Option<Progress>,
    pub uncached: UncachedFiles,
    this: Weak<Self>,
}

/// A commit, and what is known of its files.
pub struct Contents {
    pub commit: Commit,
    pub names: Vec<String>,
    pub is_listed: bool,
}

enum Place {
    Cache(PathBuf),
    Hub(Box<Announcement>),
}

impl Contents {
    pub fn cached(address: &Address, cache: &Cache) -> Option<Self> {
        let commit = cache.commit_of(&address.revision)?;
        let listing = cache.listing(&commit);
        let is_listed = listing.is_some();
        let names = listing.unwrap_or_else(|| cache.cached_names(&commit));
        if !is_listed && !names.iter().any(|name| name.starts_with(&address.path)) {
            return None;
        }
        log::warn!(target: "pytorch_record::hub", "{}: without access to the Hub, the cached commit {commit} serves", address.id);
        Some(Self {
            commit,
            names,
            is_listed,
        })
    }
}

impl Repository {
    pub fn new(
        address: &Address,
        cache: &Cache,
        contents: Contents,
        client: Result<Client>,
        progress: Option<&Progress>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            address: address.clone(),
            commit: contents.commit,
            names: contents.names,
            is_listed: contents.is_listed,
            cache: cache.clone(),
            client,
            was_denied: false.into(),
            progress: progress.cloned(),
            uncached: UncachedFiles::default(),
            this: this.clone(),
        })
    }

    pub fn was_denied(&self) -> bool {
        self.was_denied.load(Relaxed)
    }

    pub fn run<T>(self: &Arc<Self>, work: Work<'_, T>) -> Result<T> {
        let path = &self.address.path;
        let as_folder = format!("{path}/");
        if path.is_empty() || self.names.iter().any(|name| name.starts_with(&as_folder)) {
            return work(Arc::new(Subfolder::new(self.clone(), path)), None);
        }
        let archive = names::split_at_archive(path).map(|(archive, _)| archive);
        let file = archive
            .filter(|archive| self.names.iter().any(|name| name == archive))
            .unwrap_or(path);
        let folder = Subfolder::new(self.clone(), names::folder_of(file));
        work(
            Arc::new(folder),
            Some(&path[file.len() - names::file_of(file).len()..]),
        )
    }

    /// Until all that was opened is cached, offline use must stay with the last whole copy.
    pub fn remember_if_cached(&self) {
        let is_cached = |file: &Arc<Uncached>| self.cache.file(&self.commit, &file.name).is_some();
        if self.uncached.all().iter().all(is_cached) {
            self.cache
                .remember(&self.address.revision, &self.commit, &self.names);
        }
    }

    fn find(&self, name: &str) -> Result<Place> {
        if self.presence(name)? == Presence::Absent {
            let Address { id, revision, .. } = &self.address;
            let near = text::did_you_mean(name, self.names.iter().map(String::as_str));
            bail!(Hub, "{id} has no such file at `{revision}`{near}");
        }
        Ok(match self.cache.file(&self.commit, name) {
            Some(path) => Place::Cache(path),
            None => {
                let announced = self.client()?.announcement(&self.commit, name);
                Place::Hub(Box::new(announced.map_err(|failure| self.noted(failure))?))
            }
        })
    }

    pub fn download(
        &self,
        name: &str,
        Announcement { hash, file }: &Announcement,
        meter: &Meter,
    ) -> Result<PathBuf> {
        // The ranks of one job wait here for the first, however long its download takes.
        let _lock = self.cache.lock(hash, meter)?;
        let is_linked = self.cache.file(&self.commit, name).is_some();
        if is_linked || self.cache.holds_blob(hash) {
            meter.add(file.len)?;
        } else {
            let file = &file.of_any_stamp();
            let downloaded = Download { file, hash, meter }.run(&self.cache.partial(hash)?);
            downloaded.map_err(|trouble| self.worded(trouble))?;
            self.cache.admit(hash)?;
        }
        if !is_linked {
            self.cache.link(&self.commit, name, hash)?;
        }
        Ok(self.cache.snapshot(&self.commit).join(name))
    }

    fn client(&self) -> Result<&Client> {
        self.client.as_ref().map_err(Error::clone)
    }

    pub fn worded(&self, trouble: Trouble) -> Error {
        self.client().map_or_else(
            |reason| reason,
            |client| self.noted(client.failure(trouble)),
        )
    }

    fn noted(&self, failure: Failure) -> Error {
        self.was_denied
            .fetch_or(matches!(failure, Failure::Denied(_)), Relaxed);
        failure.into_error()
    }
}

impl Folder for Repository {
    fn names(&self) -> Result<Vec<String>> {
        Ok(self.names.clone())
    }

    fn open(&self, name: &str, keep_open: bool) -> Result<Blob> {
        let announced = match self.find(name)? {
            Place::Cache(path) => return Blob::open(&path, keep_open),
            Place::Hub(announced) => *announced,
        };
        let len = announced.file.len;
        // Another commit may have had the same file.
        if self.cache.holds_blob(&announced.hash) {
            self.cache.link(&self.commit, name, &announced.hash)?;
            return Blob::open(&self.cache.snapshot(&self.commit).join(name), keep_open);
        }
        if len <= SMALL_FILE_BYTES || names::is_read_whole(name) {
            let meter = Meter::new(&progress::unheard(), len);
            return Blob::open(&self.download(name, &announced, &meter)?, keep_open);
        }
        let uncached = Uncached {
            name: name.into(),
            announced,
            keeps_open: keep_open,
        };
        let this = self.this.upgrade().expect("a caller holds it");
        Ok(self.uncached.open(&this, Arc::new(uncached))?.blob())
    }

    fn path(&self, name: &str) -> Result<PathBuf> {
        match self.find(name)? {
            Place::Cache(path) => Ok(path),
            Place::Hub(announced) => {
                let meter = Meter::for_download(self.progress.as_ref(), announced.file.len);
                self.download(name, &announced, &meter)
            }
        }
    }

    fn presence(&self, name: &str) -> Result<Presence> {
        if !self.names.iter().any(|known| known == name) {
            let is_known_absent = self.is_listed || self.cache.is_marked_absent(&self.commit, name);
            return Ok(if is_known_absent {
                Presence::Absent
            } else {
                Presence::OutOfReach
            });
        }
        let is_at_hand = self.client.is_ok() || self.cache.file(&self.commit, name).is_some();
        Ok(if is_at_hand {
            Presence::AtHand
        } else {
            Presence::OutOfReach
        })
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn is_whole(&self) -> bool {
        self.is_listed
    }
}
