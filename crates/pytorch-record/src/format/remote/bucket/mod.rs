//! `s3://`, `gs://` and `az://` sources: files and folders in an object store.

mod stores;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

use futures_util::StreamExt;
use object_store::path::Path;
use object_store::{GetOptions, ListResult, ObjectMeta, ObjectStoreExt};
use stores::Store;

use super::runtime::block_on;
use super::{Address, Work, companions};
use crate::error::{Result, bail, error};
use crate::format::folder::{Folder, Presence, has_standard_weights, names};
use crate::io::Blob;
use crate::io::remote::{self, CONNECTIONS, Origin, Ranges, RemoteFile, side_by_side};
use crate::limits;
use crate::progress::{Meter, Progress};
use crate::sync::lock;

struct BucketFolder {
    store: Arc<Store>,
    prefix: Path,
    progress: Option<Progress>,
    /// It gives each file's size and version, so that opening one takes no request.
    listing: OnceLock<Result<BTreeMap<String, ObjectMeta>>>,
    /// What was asked for by name.
    found: Mutex<BTreeMap<String, ObjectMeta>>,
}

struct Object {
    store: Arc<Store>,
    meta: ObjectMeta,
}

pub fn with_folder<T>(
    scheme: &str,
    address: Address<'_>,
    progress: Option<&Progress>,
    work: Work<'_, T>,
) -> Result<T> {
    let (bucket, path) = address.rest.split_once('/').unwrap_or((address.rest, ""));
    if address.after_login() != address.rest || (scheme == "az" && address.rest.contains('?')) {
        bail!(
            Usage,
            "credentials belong in the environment, not in the address; {}",
            stores::advice(scheme)
        );
    }
    let store = Arc::new(Store::connect(scheme, bucket)?);
    let folder_at = |prefix: &str| {
        Ok::<_, crate::Error>(Arc::new(BucketFolder {
            store: store.clone(),
            prefix: parse(prefix)?,
            progress: progress.cloned(),
            listing: OnceLock::new(),
            found: Mutex::default(),
        }))
    };
    let archive = names::split_at_archive(path).map(|(archive, _)| archive);
    for file in archive
        .into_iter()
        .chain([path])
        .filter(|file| !names::file_of(file).is_empty())
    {
        let (folder, name) = (folder_at(names::folder_of(file))?, names::file_of(file));
        // Azure keeps a folder as an empty file.
        if folder.find(name)?.is_some_and(|meta| meta.size > 0) {
            return work(folder, Some(&path[file.len() - name.len()..]));
        }
    }
    let folder = folder_at(path)?;
    if folder.listing()?.is_empty() {
        bail!(
            Network,
            "the bucket has no such file or folder, or it is empty; check the address"
        );
    }
    work(folder, None)
}

/// A key is taken as it is spelt, as the stores' own tools take it.
fn parse(path: &str) -> Result<Path> {
    Path::parse(path).map_err(|_| {
        error!(
            Usage,
            "a path in a bucket cannot have `//`, `.`, `..` or control characters"
        )
    })
}

impl BucketFolder {
    fn listing(&self) -> Result<&BTreeMap<String, ObjectMeta>> {
        self.listing
            .get_or_init(|| self.list())
            .as_ref()
            .map_err(Clone::clone)
    }

    fn list(&self) -> Result<BTreeMap<String, ObjectMeta>> {
        let list = |prefix: &Path| -> Result<ListResult> {
            block_on(self.store.client.list_with_delimiter(Some(prefix)))?
                .map_err(|cause| self.store.worded(&cause))
        };
        let named = |meta: ObjectMeta| {
            let name = meta
                .location
                .as_ref()
                .strip_prefix(self.prefix.as_ref())?
                .trim_start_matches('/');
            (!name.is_empty()).then(|| (name.to_owned(), meta.clone()))
        };
        let top = list(&self.prefix)?;
        let mut files: BTreeMap<_, _> = top.objects.into_iter().filter_map(named).collect();
        if has_standard_weights(&Vec::from_iter(files.keys().cloned())) {
            return Ok(files);
        }
        if top.common_prefixes.len() > limits::REMOTE_SUBFOLDERS {
            bail!(
                Limit,
                "its subfolders are over the limit of {}; add the checkpoint's own folder or file to the address",
                limits::REMOTE_SUBFOLDERS
            );
        }
        for inner in side_by_side(&top.common_prefixes, CONNECTIONS, list)? {
            files.extend(inner.objects.into_iter().filter_map(named));
        }
        Ok(files)
    }

    /// A store that hides what it holds refuses a missing file, so a refusal gives `None` too.
    fn find(&self, name: &str) -> Result<Option<ObjectMeta>> {
        let listed = self.listing.get().and_then(|listing| listing.as_ref().ok());
        if let Some(listing) =
            listed.filter(|listing| !name.contains('/') || listing.contains_key(name))
        {
            return Ok(listing.get(name).cloned());
        }
        if let Some(known) = lock(&self.found).get(name) {
            return Ok(Some(known.clone()));
        }
        let path = parse(&format!("{}/{name}", self.prefix))?;
        match block_on(self.store.client.head(&path))? {
            Ok(meta) => Ok(Some(
                lock(&self.found).entry(name.into()).or_insert(meta).clone(),
            )),
            Err(cause) if stores::is_refusal(&cause) => Ok(None),
            Err(cause) => Err(self.store.worded(&cause)),
        }
    }
}

impl Folder for BucketFolder {
    fn names(&self) -> Result<Vec<String>> {
        match self.listing() {
            Ok(listing) => Ok(listing.keys().cloned().collect()),
            // One may be allowed to read a bucket, and not to list it.
            Err(_) => companions::usual_names_in(self),
        }
    }

    fn open(&self, name: &str, _: bool) -> Result<Blob> {
        let Some(meta) = self.find(name)? else {
            bail!(
                Network,
                "missing from the bucket's folder, or access to it is denied"
            );
        };
        let (len, store) = (meta.size, self.store.clone());
        Ok(RemoteFile::new(name, len, Object { store, meta }, None)?.blob())
    }

    fn path(&self, name: &str) -> Result<PathBuf> {
        let address = format!("{}/{}", self.store.address, self.prefix);
        companions::copy_to_disk(
            &address,
            name,
            &self.open(name, true)?,
            self.progress.as_ref(),
        )
    }

    fn presence(&self, name: &str) -> Result<Presence> {
        Ok(self
            .find(name)?
            .map_or(Presence::Absent, |_| Presence::AtHand))
    }

    fn is_whole(&self) -> bool {
        self.listing().is_ok()
    }

    fn is_remote(&self) -> bool {
        true
    }
}

impl Object {
    /// The client retries, and goes on after a cut.
    async fn receive(&self, start: u64, mut out: &mut [u8]) -> Result<()> {
        let worded = |cause| match cause {
            object_store::Error::Precondition { .. } | object_store::Error::NotFound { .. } => {
                remote::replaced()
            }
            cause => self.store.worded(&cause),
        };
        let options = GetOptions {
            range: Some((start..start + out.len() as u64).into()),
            if_match: self.meta.e_tag.clone(),
            ..GetOptions::default()
        };
        let response = self
            .store
            .client
            .get_opts(&self.meta.location, options)
            .await
            .map_err(worded)?;
        if !self.is_version(&response.meta) {
            return Err(remote::replaced());
        }
        let mut chunks = response.into_stream();
        while !out.is_empty() {
            let chunk = chunks
                .next()
                .await
                .ok_or_else(|| error!(Network, "the store's answer ends early; try again later"))?;
            let chunk = chunk.map_err(worded)?;
            let part = out
                .split_off_mut(..chunk.len().min(out.len()))
                .expect("it is no longer than the rest");
            part.copy_from_slice(&chunk[..part.len()]);
        }
        Ok(())
    }

    /// Not every server honours `If-Match`, and a listing may leave out an ETag's quotes.
    fn is_version(&self, served: &ObjectMeta) -> bool {
        let is_same = match (&self.meta.e_tag, &served.e_tag) {
            (Some(ours), Some(theirs)) => ours.trim_matches('"') == theirs.trim_matches('"'),
            _ => self.meta.last_modified.timestamp() == served.last_modified.timestamp(),
        };
        is_same && served.size == self.meta.size
    }
}

impl Origin for Object {
    fn fetch(&self, start: u64, out: &mut [u8]) -> Result<Ranges> {
        block_on(self.receive(start, out))?.map(|()| Ranges::Served)
    }

    fn download(&self, _: &Meter) -> Result<Blob> {
        unreachable!("a store serves ranges, and has no cache")
    }
}
