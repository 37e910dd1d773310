//! `hf://` sources: a repository on the Hugging Face Hub, through the cache that Python shares.
//!
//! A revision is resolved to a commit once. Every file then comes from that commit, and enters the
//! cache only if it has the hash that was announced for it. A large file that is not cached is read
//! by range, until a load wants most of its source.

mod address;
mod cache;
mod client;
mod download;
mod hashes;
mod settings;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

pub use address::Address;
use cache::Cache;
use client::{Announcement, Client, Failure, Listing};
use download::Download;
use hashes::Commit;
pub use hashes::sha256_of;
use settings::Settings;
pub use settings::caches;

use super::Work;
use super::http::Trouble;
use crate::error::{Error, Result, bail, error};
use crate::format::folder::{Folder, Presence, Subfolder, names};
use crate::io::Blob;
use crate::io::remote::{Origin, Ranges, RemoteFile};
use crate::progress::{self, Meter, Progress};
use crate::sync::lock;
use crate::text;

/// A file of up to this size is cached when it is opened, since its header would take as long.
const SMALL_FILE_BYTES: u64 = 256 << 10;

/// The files of one commit.
struct Repository {
    address: Address,
    commit: Commit,
    names: Vec<String>,
    /// Whether `names` is the Hub's listing, rather than what happens to be cached.
    is_listed: bool,
    cache: Cache,
    /// The way to the Hub, or why only the cache is used.
    client: Result<Client>,
    was_denied: AtomicBool,
    progress: Option<Progress>,
    /// The files that are read by range.
    opened: Mutex<BTreeMap<String, Opened>>,
    this: Weak<Self>,
}

/// A file that was not cached when it was opened.
struct Opened {
    uncached: Arc<Uncached>,
    /// It is gone if no tensor lies in it.
    file: Weak<RemoteFile>,
}

struct Uncached {
    name: String,
    announced: Announcement,
    keeps_open: bool,
}

struct HubFile {
    repository: Arc<Repository>,
    uncached: Arc<Uncached>,
}

/// A commit, and what is known of its files.
struct Contents {
    commit: Commit,
    names: Vec<String>,
    is_listed: bool,
}

pub fn with_repository<T>(
    address: Address,
    progress: Option<&Progress>,
    work: Work<'_, T>,
) -> Result<T> {
    let settings = Settings::from_environment();
    let cache = Cache::new(&settings.cache, &address);
    let repository = |contents: Contents, client| {
        Arc::new_cyclic(|this| Repository {
            address: address.clone(),
            commit: contents.commit,
            names: contents.names,
            is_listed: contents.is_listed,
            cache: cache.clone(),
            client,
            was_denied: false.into(),
            progress: progress.cloned(),
            opened: Mutex::default(),
            this: this.clone(),
        })
    };
    let from_cache = |reason: Error| match Contents::cached(&address, &cache) {
        Some(contents) => repository(contents, Err(reason)).run(work),
        None => Err(reason),
    };
    if settings.is_offline {
        return from_cache(error!(
            Hub,
            "not in the cache, and HF_HUB_OFFLINE forbids downloads; unset it once"
        ));
    }
    let has_token = settings.token.is_some();
    let client = Client::new(settings, &address)?;
    let Listing { commit, names } = match client.listing() {
        Ok(listing) => listing,
        Err(Failure::Unreachable(reason) | Failure::Denied(reason)) => return from_cache(reason),
        Err(Failure::Final(error)) => return Err(error),
    };
    let repository = repository(
        Contents {
            commit,
            names,
            is_listed: true,
        },
        Ok(client),
    );
    match repository.run(work) {
        Ok(result) => {
            repository.remember_if_cached();
            Ok(result)
        }
        // Anyone may list a gated repository, so the refusal comes with its first file.
        Err(denial) if !has_token && repository.was_denied.load(Relaxed) => {
            from_cache(denial.clone()).or(Err(denial))
        }
        Err(error) => Err(error),
    }
}

impl Contents {
    fn cached(address: &Address, cache: &Cache) -> Option<Self> {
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
    fn run<T>(self: &Arc<Self>, work: Work<'_, T>) -> Result<T> {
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
    fn remember_if_cached(&self) {
        let is_cached = |name: &String| self.cache.file(&self.commit, name).is_some();
        if lock(&self.opened).keys().all(is_cached) {
            self.cache
                .remember(&self.address.revision, &self.commit, &self.names);
        }
    }

    fn remote_file(&self, uncached: &Arc<Uncached>) -> Result<Arc<RemoteFile>> {
        let mut opened = lock(&self.opened);
        let Uncached {
            name, announced, ..
        } = &**uncached;
        if let Some(file) = opened.get(name).and_then(|opened| opened.file.upgrade()) {
            return Ok(file);
        }
        let origin = HubFile {
            repository: self.this.upgrade().expect("a caller holds it"),
            uncached: uncached.clone(),
        };
        let file = RemoteFile::new(name, announced.file.len, origin, self.progress.clone())?;
        let entry = Opened {
            uncached: uncached.clone(),
            file: Arc::downgrade(&file),
        };
        opened.insert(name.clone(), entry);
        Ok(file)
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

    fn download(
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

    fn worded(&self, trouble: Trouble) -> Error {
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

enum Place {
    Cache(PathBuf),
    Hub(Box<Announcement>),
}

impl Origin for HubFile {
    fn fetch(&self, start: u64, out: &mut [u8]) -> Result<Ranges> {
        let fetched = self.uncached.announced.file.fetch(start, out);
        fetched.map_err(|trouble| self.repository.worded(trouble))
    }

    fn download(&self, meter: &Meter) -> Result<Blob> {
        let Uncached {
            name,
            announced,
            keeps_open,
        } = &*self.uncached;
        let path = self.repository.download(name, announced, meter)?;
        self.repository.remember_if_cached();
        Blob::open(&path, *keeps_open)
    }

    fn has_cache(&self) -> bool {
        true
    }

    fn cached_together(&self) -> Vec<Arc<RemoteFile>> {
        let all: Vec<_> = lock(&self.repository.opened)
            .values()
            .map(|opened| opened.uncached.clone())
            .collect();
        all.iter()
            .flat_map(|uncached| self.repository.remote_file(uncached))
            .collect()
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
        Ok(self.remote_file(&Arc::new(uncached))?.blob())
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
