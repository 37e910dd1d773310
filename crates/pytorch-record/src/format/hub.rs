//! `hf://org/name[@revision][/path]`: a repository on the Hugging Face Hub, through the cache that Python shares.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepositorySync, RepoTypeModel};
use indicatif::{ProgressBar, ProgressStyle};

use super::folder::{self, Folder, LocalFolder, Subfolder};
use crate::error::{Error, Result, bail, error, io_error};
use crate::text;

struct Repo {
    id: String,
    revision: String,
    client: HFRepositorySync<RepoTypeModel>,
    /// Set by the first download, so that every later file comes from the same commit.
    commit: OnceLock<String>,
    names: Vec<String>,
    /// Why only the cache is used, if it is.
    offline: Option<Error>,
}

struct Bar {
    bar: ProgressBar,
    announced_len: AtomicU64,
}

/// The folder that an address names or lies in, and its file if it names one.
pub fn connect(address: &str) -> Result<(Arc<dyn Folder>, Option<&str>)> {
    let mut parts = address.trim_end_matches('/').splitn(3, '/');
    let (owner, name, path) = (
        parts.next().unwrap_or_default(),
        parts.next().unwrap_or_default(),
        parts.next().unwrap_or_default(),
    );
    let (name, revision) = name.split_once('@').unwrap_or((name, "main"));
    let revision = revision.replace("%2F", "/").replace("%2f", "/");
    let is_plain = |part: &str| {
        !part.is_empty()
            && !part.contains("..")
            && part
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    if !(is_plain(owner) && is_plain(name) && revision.split('/').all(is_plain)) {
        bail!(
            Usage,
            "write a Hub source as hf://org/name, hf://org/name@revision or hf://org/name@revision/file"
        );
    }
    let repo = Arc::new(Repo::connect(owner, name, revision)?);
    let subfolder = format!("{path}/");
    let is_folder = path.is_empty() || repo.names.iter().any(|name| name.starts_with(&subfolder));
    let (folder, file) = if is_folder {
        (path, None)
    } else {
        path.rsplit_once('/')
            .map_or(("", Some(path)), |(folder, file)| (folder, Some(file)))
    };
    Ok((Arc::new(Subfolder::new(repo, folder)), file))
}

impl Repo {
    fn connect(owner: &str, name: &str, revision: String) -> Result<Self> {
        let unusable = |_| error!(Hub, "cannot set up the Hub client; check HF_ENDPOINT");
        let client = HFClient::builder()
            .retry_max_attempts(2)
            .build()
            .map_err(unusable)?;
        let cache = client.cache_dir().join(format!("models--{owner}--{name}"));
        let client = hf_hub::HFClientSync::from_inner(client)
            .map_err(unusable)?
            .model(owner, name);
        let mut repo = Self {
            id: format!("{owner}/{name}"),
            revision,
            client,
            commit: OnceLock::new(),
            names: Vec::new(),
            offline: None,
        };
        let is_offline = env::var("HF_HUB_OFFLINE")
            .is_ok_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()));
        let offline = if is_offline {
            error!(
                Hub,
                "not in the cache, and HF_HUB_OFFLINE forbids downloads; unset it once"
            )
        } else {
            match repo.client.info().revision(&repo.revision).send() {
                Ok(info) => {
                    repo.names = info
                        .siblings
                        .into_iter()
                        .flatten()
                        .map(|file| file.rfilename)
                        .collect();
                    repo.names.retain(|name| folder::check_name(name).is_ok());
                    return Ok(repo);
                }
                Err(error) if is_unreachable(&error) => repo.explain(&error),
                Err(error) => return Err(repo.explain(&error)),
            }
        };
        let commit = std::fs::read_to_string(cache.join("refs").join(&repo.revision))
            .unwrap_or(repo.revision.clone());
        repo.names = LocalFolder(cache.join("snapshots").join(commit.trim()))
            .names()
            .map_err(|_| offline.clone())?;
        Ok(Self {
            offline: Some(offline),
            ..repo
        })
    }

    /// The server's own words are left out: they, and addresses, can carry a token.
    fn explain(&self, error: &HFError) -> Error {
        let Self { id, revision, .. } = self;
        let context = match error {
            HFError::AuthRequired { context }
            | HFError::Forbidden { context }
            | HFError::Http { context } => Some(context),
            HFError::RepoNotFound { context, .. } | HFError::EntryNotFound { context, .. } => {
                context.as_ref()
            }
            _ => None,
        };
        let code = context
            .and_then(|context| context.error_code.as_deref())
            .unwrap_or_default();
        match (error, code) {
            (_, "GatedRepo") => {
                error!(
                    Hub,
                    "{id} is gated; accept its terms at https://huggingface.co/{id}, then set HF_TOKEN to a token of that account"
                )
            }
            (HFError::RevisionNotFound { .. }, _) | (_, "RevisionNotFound") => {
                error!(
                    Hub,
                    "{id} has no revision `{revision}`; name a branch, tag or commit that exists"
                )
            }
            (HFError::RepoNotFound { .. }, _) | (_, "RepoNotFound") => {
                error!(
                    Hub,
                    "{id} does not exist or is private; check its spelling, or set HF_TOKEN to a token with access"
                )
            }
            (HFError::AuthRequired { .. } | HFError::Forbidden { .. }, _) => {
                error!(
                    Hub,
                    "access to {id} is denied: it is private, gated or does not exist; check its spelling and HF_TOKEN"
                )
            }
            (HFError::EntryNotFound { .. }, _) => {
                error!(Hub, "{id} has no such file at `{revision}`")
            }
            (HFError::RateLimited { .. }, _) => {
                error!(
                    Hub,
                    "the Hub limits the rate of requests; wait, or set HF_TOKEN"
                )
            }
            (HFError::Io(error), _) => {
                error!(
                    Io,
                    "cannot write to the Hub's cache: {error}; free some space, or set HF_HOME"
                )
            }
            (HFError::CacheLockTimeout { .. }, _) => {
                error!(
                    Hub,
                    "another process is downloading this file; run again when it is done"
                )
            }
            (HFError::Http { context }, _) => {
                error!(
                    Hub,
                    "the Hub is unreachable (HTTP {}); try again later", context.status
                )
            }
            (HFError::Request { source, .. }, _) if !source.is_connect() => interrupted(),
            (HFError::Xet { .. }, _) => interrupted(),
            (HFError::Request { .. }, _) => {
                error!(
                    Hub,
                    "the Hub is unreachable; check the network, the proxy, certificates and HF_ENDPOINT"
                )
            }
            _ => error!(
                Hub,
                "the server's answer is not the Hub's; check HF_ENDPOINT"
            ),
        }
    }
}

fn interrupted() -> Error {
    error!(Hub, "the download was interrupted; run again to retry")
}

fn is_unreachable(error: &HFError) -> bool {
    match error {
        HFError::Http { context } => context.status.is_server_error(),
        _ => matches!(error, HFError::Request { .. } | HFError::RateLimited { .. }),
    }
}

impl Folder for Repo {
    fn names(&self) -> Result<Vec<String>> {
        Ok(self.names.clone())
    }

    fn path(&self, name: &str) -> Result<PathBuf> {
        if !self.names.iter().any(|known| known == name) {
            let near = text::did_you_mean(name, self.names.iter().map(String::as_str));
            return Err(self.offline.clone().unwrap_or_else(|| {
                error!(
                    Hub,
                    "{} has no such file at `{}`{near}", self.id, self.revision
                )
            }));
        }
        let bar = Arc::new(Bar::new(name));
        let revision = self.commit.get().unwrap_or(&self.revision);
        let request = self
            .client
            .download_file()
            .filename(name)
            .revision(revision)
            .local_files_only(self.offline.is_some());
        let outcome = request.progress(Progress::from(bar.clone())).send();
        bar.bar.finish_and_clear();
        let path = outcome
            .map_err(|error| self.offline.clone().unwrap_or_else(|| self.explain(&error)))?;
        // A body that ends when the connection closes looks whole to the client.
        if path.metadata().map_err(io_error)?.len() < bar.announced_len.load(Relaxed) {
            for file in [path.canonicalize().map_err(io_error)?, path] {
                std::fs::remove_file(file).ok();
            }
            return Err(interrupted());
        }
        if let Some(commit) = path
            .ancestors()
            .nth(Path::new(name).components().count())
            .and_then(Path::file_name)
        {
            self.commit.get_or_init(|| commit.to_string_lossy().into());
        }
        Ok(path)
    }
}

impl Bar {
    /// It draws only on a terminal, and only once bytes arrive.
    fn new(name: &str) -> Self {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")
            .expect("a valid template");
        let bar = ProgressBar::no_length()
            .with_style(style)
            .with_message(text::escape(name).into_owned());
        Self {
            bar,
            announced_len: 0.into(),
        }
    }
}

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let (done, total) = match event {
            ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) => {
                return self.announced_len.store(*total_bytes, Relaxed);
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed,
                total_bytes,
                ..
            }) => (*bytes_completed, *total_bytes),
            ProgressEvent::Download(DownloadEvent::Progress { files })
                if let [file] = &files[..] =>
            {
                (file.bytes_completed, file.total_bytes)
            }
            _ => return,
        };
        if done < total {
            self.bar.update(|state| {
                state.set_len(total);
                state.set_pos(done);
            });
        }
    }
}
