//! `hf://` sources: a repository on the Hugging Face Hub, through the cache that Python shares.
//!
//! A revision is resolved to a commit once. Every file then comes from that commit, and enters the
//! cache only if it has the hash that was announced for it.

mod address;
mod cache;
mod client;
mod hashes;
mod settings;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use address::Address;
use cache::Cache;
use client::{Client, Failure};
use hashes::Commit;
use settings::Settings;

use super::folder::{Folder, Presence, Subfolder, names};
use crate::error::{Error, Result, bail, error};
use crate::text;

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
}

/// Runs `work` on the folder that an address names or lies in, and on its file if it names one.
pub fn with_repository<T>(
    address: &str,
    work: impl Fn(Arc<dyn Folder>, Option<&str>) -> Result<T>,
) -> Result<T> {
    let address = Address::parse(address)?;
    let settings = Settings::from_environment();
    let cache = Cache::new(&settings.cache, &address);
    let from_cache = |reason: Error| Repository::cached(&address, &cache, reason)?.run(&work);
    if settings.is_offline {
        return from_cache(error!(
            Hub,
            "not in the cache, and HF_HUB_OFFLINE forbids downloads; unset it once"
        ));
    }
    let has_token = settings.token.is_some();
    let repository = match Repository::online(&address, &cache, Client::new(settings, &address)?) {
        Ok(repository) => repository,
        Err(Failure::Unreachable(reason) | Failure::Denied(reason)) => return from_cache(reason),
        Err(Failure::Final(error)) => return Err(error),
    };
    match repository.run(&work) {
        // Only now, so that a failed download leaves offline use with the last whole copy.
        Ok(result) => {
            cache.remember(&address.revision, &repository.commit, &repository.names);
            Ok(result)
        }
        // Anyone may list a gated repository, so the refusal comes with its first file.
        Err(denial) if !has_token && repository.was_denied.load(Relaxed) => {
            from_cache(denial.clone()).or(Err(denial))
        }
        Err(error) => Err(error),
    }
}

impl Repository {
    fn online(address: &Address, cache: &Cache, client: Client) -> Result<Arc<Self>, Failure> {
        let listing = client.listing()?;
        Ok(Arc::new(Self {
            address: address.clone(),
            commit: listing.commit,
            names: listing.names,
            is_listed: true,
            cache: cache.clone(),
            client: Ok(client),
            was_denied: false.into(),
        }))
    }

    fn cached(address: &Address, cache: &Cache, reason: Error) -> Result<Arc<Self>> {
        let Some(commit) = cache.commit_of(&address.revision) else {
            return Err(reason);
        };
        let listing = cache.listing(&commit);
        let is_listed = listing.is_some();
        let names = listing.unwrap_or_else(|| cache.cached_names(&commit));
        if !is_listed && !names.iter().any(|name| name.starts_with(&address.path)) {
            return Err(reason);
        }
        log::warn!(target: "pytorch_record::hub", "{}: without access to the Hub, the cached commit {commit} serves", address.id);
        Ok(Arc::new(Self {
            address: address.clone(),
            commit,
            names,
            is_listed,
            cache: cache.clone(),
            client: Err(reason),
            was_denied: false.into(),
        }))
    }

    fn run<T>(
        self: &Arc<Self>,
        work: impl Fn(Arc<dyn Folder>, Option<&str>) -> Result<T>,
    ) -> Result<T> {
        let path = &self.address.path;
        let as_folder = format!("{path}/");
        if path.is_empty() || self.names.iter().any(|name| name.starts_with(&as_folder)) {
            return work(Arc::new(Subfolder::new(self.clone(), path)), None);
        }
        let folder = Subfolder::new(self.clone(), names::folder_of(path));
        work(Arc::new(folder), Some(names::file_of(path)))
    }

    fn download(&self, client: &Client, name: &str) -> Result<(), Failure> {
        let announced = client.announcement(&self.commit, name)?;
        // The ranks of one job wait here for the first, however long its download takes.
        let _lock = self.cache.lock(&announced.hash)?;
        if self.cache.file(&self.commit, name).is_some() {
            return Ok(());
        }
        if !self.cache.holds_blob(&announced.hash) {
            let blob = self.cache.blob(&announced.hash)?;
            client.download(&self.commit, name, &announced, &blob)?;
        }
        Ok(self.cache.link(&self.commit, name, &announced.hash)?)
    }
}

impl Folder for Repository {
    fn names(&self) -> Result<Vec<String>> {
        Ok(self.names.clone())
    }

    fn path(&self, name: &str) -> Result<PathBuf> {
        if self.presence(name)? == Presence::Absent {
            let Address { id, revision, .. } = &self.address;
            let near = text::did_you_mean(name, self.names.iter().map(String::as_str));
            bail!(Hub, "{id} has no such file at `{revision}`{near}");
        }
        if let Some(path) = self.cache.file(&self.commit, name) {
            return Ok(path);
        }
        let client = self.client.as_ref().map_err(Error::clone)?;
        if let Err(failure) = self.download(client, name) {
            self.was_denied
                .store(matches!(failure, Failure::Denied(_)), Relaxed);
            return Err(failure.into_error());
        }
        Ok(self.cache.snapshot(&self.commit).join(name))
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
