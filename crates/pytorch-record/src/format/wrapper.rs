//! A checkpoint inside a zip, a tar or gzip.

use std::collections::BTreeMap;
use std::io::{BufReader, Read, Seek};
use std::sync::Arc;

use flate2::bufread::MultiGzDecoder;

use super::checkpoint::{Checkpoint, Nesting};
use super::folder::{Folder, Subfolder, names};
use super::shards;
use super::sniff::{self, Content};
use super::torch::{old_tar, pt2};
use super::zip::{self, Archive};
use crate::error::{Result, bail, error, io_error, truncated};
use crate::io::Blob;
use crate::io::Spool;
use crate::{limits, text};

struct Tar(BTreeMap<String, Blob>);

/// The files of a zip or a tar.
pub fn as_folder(blob: &Blob, nesting: Nesting) -> Result<Arc<dyn Folder>> {
    match sniff::identify(blob)? {
        Content::Zip => Ok(Arc::new(Archive::open(blob, nesting)?)),
        Content::Tar => Ok(Arc::new(Tar::list(blob)?)),
        Content::Gzip => as_folder(&inflate(blob, nesting)?, nesting.deeper()?),
        _ => bail!(Usage, "the path goes on past a file that is no zip or tar"),
    }
}

fn inflate(blob: &Blob, nesting: Nesting) -> Result<Blob> {
    let limit = limits::inflated(nesting.file_size);
    let _prefetch = blob.prefetch_whole()?;
    let decoder = MultiGzDecoder::new(BufReader::with_capacity(64 << 10, blob.cursor(0)));
    let inflated = Spool::new()?.fill_from(decoder.take(limit.saturating_add(1)), 0)?;
    if inflated.len > limit {
        return Err(zip::inflate_bomb(
            format_args!("more than {}", text::byte_size(limit)),
            blob.len,
        ));
    }
    Ok(inflated)
}

pub fn open_gzip(blob: &Blob, nesting: Nesting) -> Result<Checkpoint> {
    let inner_nesting = nesting.deeper()?;
    let inflated = inflate(blob, nesting)?;
    // A gzipped tar is one archive, not two.
    let inner = match sniff::identify(&inflated)? {
        Content::Tar => nesting.open(&inflated)?,
        _ => inner_nesting.open(&inflated)?,
    };
    Ok(Checkpoint {
        format: format!("{}, gzipped", inner.format),
        ..inner
    })
}

impl Tar {
    fn list(blob: &Blob) -> Result<Self> {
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
        Ok(Self(members))
    }
}

pub fn open_tar(blob: &Blob, nesting: Nesting) -> Result<Checkpoint> {
    let Tar(members) = Tar::list(blob)?;
    match ["storages", "tensors", "pickle"].map(|name| members.get(name)) {
        [Some(storages), Some(tensors), Some(pickle)] => {
            old_tar::open(storages, tensors, pickle, nesting)
        }
        _ => open_sole_member(Arc::new(Tar(members)), "tar", nesting),
    }
}

pub fn open_sole_member(
    archive: Arc<dyn Folder>,
    kind: &str,
    nesting: Nesting,
) -> Result<Checkpoint> {
    let names = archive.names()?;
    let name = match checkpoints_among(&names, &*archive)[..] {
        [only] => only,
        [] => bail!(
            Unsupported,
            "the {kind} holds no PyTorch checkpoint, only: {}",
            text::list(&names)
        ),
        ref several => bail!(
            Usage,
            "the {kind} holds several checkpoints; add one of them to the path: {}",
            text::list(several)
        ),
    };
    let open = |member: &Blob| nesting.deeper()?.open(member);
    let folder: Arc<dyn Folder> = Arc::new(Subfolder::new(archive.clone(), names::folder_of(name)));
    let inner = archive.open(name, true).and_then(|member| {
        if !names::is_index(name) {
            return open(&member);
        }
        shards::open_index(&member, &*folder, &open)
    });
    let inner = inner.map_err(|error| error.within(name))?;
    // Without a config of its own, the one beside the archive counts.
    let has_config = folder
        .names()?
        .iter()
        .any(|name| name.ends_with(names::CONFIG) && !name.contains('/'));
    Ok(Checkpoint {
        format: format!("{} in {kind}", inner.format),
        folder: inner.folder.clone().or(has_config.then_some(folder)),
        ..inner
    })
}

/// The members that are checkpoints or indexes. An index stands for the shards.
fn checkpoints_among<'a>(names: &'a [String], archive: &dyn Folder) -> Vec<&'a str> {
    if names.iter().any(|name| name == pt2::FIRST_STATE_DICT) {
        return vec![pt2::FIRST_STATE_DICT];
    }
    let has_index = names.iter().any(|name| names::is_index(name));
    let is_checkpoint = |name: &&str| {
        if names::is_index(name) {
            return true;
        }
        if names::is_training_state(name) || (has_index && names::is_shard(name)) {
            return false;
        }
        let content = archive
            .head(name)
            .and_then(|head| sniff::identify_head(&head));
        content.is_ok_and(|content| content != Content::Json)
    };
    names
        .iter()
        .map(String::as_str)
        .filter(is_checkpoint)
        .collect()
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
