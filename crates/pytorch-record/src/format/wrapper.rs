//! A checkpoint inside a zip, a tar or gzip.

use std::collections::BTreeMap;
use std::io::{BufReader, Seek};
use std::sync::Arc;

use flate2::bufread::MultiGzDecoder;

use super::folder::{self, Folder, Subfolder};
use super::sniff::{self, Content};
use super::torch::{old_tar, pt2};
use super::zip::{self, Archive};
use super::{Checkpoint, Nesting, open_blob, shards};
use crate::error::{Result, bail, error, io_error, truncated};
use crate::io::{Blob, Cursor};
use crate::{limits, text};

struct Tar(BTreeMap<String, Blob>);

pub fn open_gzip(blob: &Blob, nesting: Nesting) -> Result<Checkpoint> {
    let inner_nesting = nesting.deeper()?;
    let check = |decoder: &MultiGzDecoder<BufReader<Cursor>>, inflated| {
        let consumed = decoder
            .get_ref()
            .get_ref()
            .position()
            .min(nesting.file_size);
        if inflated > limits::inflated(consumed) {
            Err(zip::inflate_bomb(inflated, consumed))
        } else {
            Ok(())
        }
    };
    let mut decoder = MultiGzDecoder::new(BufReader::with_capacity(64 << 10, blob.cursor(0)));
    let inflated = zip::spool_from(&mut decoder, zip::new_spool()?, 0, check)?;
    let is_tar = matches!(sniff::identify(&inflated), Ok(Content::Tar));
    let inner = open_blob(&inflated, if is_tar { nesting } else { inner_nesting })?;
    Ok(Checkpoint {
        format: format!("{}, gzipped", inner.format),
        ..inner
    })
}

pub fn open_tar(blob: &Blob, nesting: Nesting) -> Result<Checkpoint> {
    let mut archive = tar::Archive::new(blob.cursor(0));
    let mut members = BTreeMap::new();
    let unreadable = |error| {
        error!(
            Damaged,
            "corrupt or truncated tar: {error}; download or copy the file again"
        )
    };
    for entry in archive.entries_with_seek().map_err(unreadable)? {
        let entry = entry.map_err(unreadable)?;
        let name = String::from_utf8_lossy(&entry.path_bytes())
            .trim_start_matches("./")
            .to_owned();
        if entry.header().entry_type().is_file() && !zip::is_litter(&name) {
            members.insert(name, blob.slice(entry.raw_file_position(), entry.size())?);
        }
    }
    // A tar ends in blocks of zeros. One that is cut between two members would pass for whole.
    if archive.into_inner().stream_position().map_err(io_error)? >= blob.len {
        return Err(truncated("the tar has no end marker"));
    }
    match ["storages", "tensors", "pickle"].map(|name| members.get(name)) {
        [Some(storages), Some(tensors), Some(pickle)] => old_tar::open(storages, tensors, pickle),
        _ => open_sole_member(Arc::new(Tar(members)), "tar", nesting),
    }
}

pub fn open_zip(archive: Arc<Archive>, nesting: Nesting) -> Result<Checkpoint> {
    open_sole_member(archive, "zip", nesting)
}

fn open_sole_member(archive: Arc<dyn Folder>, kind: &str, nesting: Nesting) -> Result<Checkpoint> {
    let names = archive.names()?;
    let indexes: Vec<_> = names.iter().filter(|name| folder::is_index(name)).collect();
    let content = |name: &String| sniff::identify_head(&archive.head(name).ok()?).ok();
    let mut candidates: Vec<_> = names
        .iter()
        .filter(|name| !folder::is_training_state(name))
        .filter_map(|name| Some((name, content(name)?)))
        .collect();
    candidates.retain(|candidate| {
        candidate.1 != Content::Json && (indexes.is_empty() || !folder::is_shard(candidate.0))
    });
    candidates.extend(indexes.iter().map(|&index| (index, Content::Json)));
    if let Some(&state) = candidates
        .iter()
        .find(|candidate| candidate.0 == pt2::FIRST_STATE_DICT)
    {
        candidates = vec![state];
    }
    let inner = match candidates[..] {
        [(index, Content::Json)] => {
            let parent = index.rsplit_once('/').map_or("", |(parent, _)| parent);
            shards::open(
                &archive.open(index, true)?,
                &Subfolder::new(archive.clone(), parent),
            )
        }
        [(name, _)] => archive
            .open(name, true)
            .and_then(|member| open_blob(&member, nesting.deeper()?)),
        [] => bail!(
            Unsupported,
            "the {kind} holds no PyTorch checkpoint, only: {}",
            text::list(&names)
        ),
        _ => {
            let names = text::list(candidates.iter().map(|candidate| candidate.0));
            bail!(
                Usage,
                "the {kind} holds several checkpoints; unpack it and open one of them: {names}"
            )
        }
    };
    let inner = inner.map_err(|error| error.within(candidates[0].0))?;
    Ok(Checkpoint {
        format: format!("{} in {kind}", inner.format),
        ..inner
    })
}

impl Folder for Tar {
    fn names(&self) -> Result<Vec<String>> {
        Ok(self.0.keys().cloned().collect())
    }

    fn open(&self, name: &str, _: bool) -> Result<Blob> {
        self.0
            .get(name)
            .cloned()
            .ok_or_else(|| error!(Damaged, "missing from the tar"))
    }
}

impl Folder for Archive {
    fn names(&self) -> Result<Vec<String>> {
        Ok(Archive::names(self).collect())
    }

    fn open(&self, name: &str, _: bool) -> Result<Blob> {
        self.member(name)
    }

    fn head(&self, name: &str) -> Result<Vec<u8>> {
        Archive::head(self, name, sniff::HEAD_BYTES)
    }
}
