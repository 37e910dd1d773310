//! `hf://` sources: a repository on the Hugging Face Hub, through the cache that Python shares.
//!
//! A revision is resolved to a commit once. Every file then comes from that commit, and enters the
//! cache only if it has the hash that was announced for it. A large file that is not cached is read
//! by range, until a load wants a large part of its source.

mod address;
mod cache;
mod client;
mod download;
mod hashes;
mod partial;
mod repository;
mod settings;
mod uncached;

pub use address::Address;
use cache::Cache;
use client::{Client, Failure};
pub use hashes::sha256_of;
use repository::{Contents, Repository};
use settings::Settings;
pub use settings::caches;

use super::Work;
use crate::error::{Error, Result, error};
use crate::progress::Progress;

pub fn with_repository<T>(
    address: Address,
    progress: Option<&Progress>,
    work: Work<'_, T>,
) -> Result<T> {
    let settings = Settings::from_environment();
    let cache = Cache::new(&settings.cache, &address);
    let repository =
        |contents, client| Repository::new(&address, &cache, contents, client, progress);
    let from_cache = |reason: Error| match Contents::cached(&address, &cache) {
        Some(contents) => repository(contents, Err(reason)).run(work),
        None => Err(reason),
    };
    if settings.is_offline {
        return from_cache(error!(
            Hub,
            "not in the cache, and HF_HUB_OFFLINE forbids downloads; unset it once, and fetch all of it with `pytorch-record inspect SOURCE --stats` and no rules"
        ));
    }
    let has_token = settings.token.is_some();
    let client = Client::new(settings, &address)?;
    let contents = match client.listing() {
        Ok(contents) => contents,
        Err(Failure::Unreachable(reason) | Failure::Denied(reason)) => return from_cache(reason),
        Err(Failure::Final(error)) => return Err(error),
    };
    let repository = repository(contents, Ok(client));
    match repository.run(work) {
        Ok(result) => {
            repository.remember_if_cached();
            Ok(result)
        }
        // Anyone may list a gated repository, so the refusal comes with its first file.
        Err(denial) if !has_token && repository.was_denied() => {
            from_cache(denial.clone()).or(Err(denial))
        }
        Err(error) => Err(error),
    }
}
