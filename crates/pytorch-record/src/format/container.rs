//! Hands a self-contained file to the parser of its format.

use std::sync::Arc;

use super::checkpoint::{Checkpoint, Nesting};
use super::sniff::{self, Content};
use super::torch::{legacy, package, pt2, zipped};
use super::zip::Archive;
use super::{npz, ranks, safetensors, wrapper};
use crate::error::{Result, bail};
use crate::io::Blob;

pub fn open(file: &Blob) -> Result<Checkpoint> {
    ranks::on_its_own(open_as_it_is(file)?)
}

/// Also where it is only one rank's part.
pub fn open_as_it_is(file: &Blob) -> Result<Checkpoint> {
    // A change, or a failed request, explains any other error.
    open_nested(file, outermost(file)).or_else(|error| file.input.check_unchanged().and(Err(error)))
}

pub fn outermost(file: &Blob) -> Nesting {
    Nesting::outermost(file, open_nested)
}

fn open_nested(file: &Blob, nesting: Nesting) -> Result<Checkpoint> {
    let checkpoint = match sniff::identify(file)? {
        Content::Safetensors => safetensors::open(file)?,
        Content::Pickle => legacy::open(file, nesting)?,
        Content::Gzip => wrapper::open_gzip(file, nesting)?,
        Content::Tar => wrapper::open_tar(file, nesting)?,
        Content::Zip => open_zip(file, nesting)?,
        Content::Json => bail!(
            Unsupported,
            "JSON, not weights; a shard index must be opened by its path"
        ),
    };
    Ok(Checkpoint {
        size: file.len,
        files: file.path().into_iter().map(Into::into).collect(),
        ..checkpoint
    })
}

fn open_zip(file: &Blob, nesting: Nesting) -> Result<Checkpoint> {
    let archive = Archive::open(file, nesting)?;
    if let Some(root) = archive.root_holding("archive_format") {
        return pt2::open(&archive, &root, nesting);
    }
    if let Some(root) = archive.root_holding(package::MARK) {
        return package::open(&archive, &root, nesting);
    }
    match archive.root_holding("data.pkl") {
        Some(root) if zipped::is_at(&archive, &root) => zipped::open(&archive, &root, nesting),
        _ if npz::is_npz(&archive) => npz::open(&archive),
        _ => wrapper::open_sole_member(Arc::new(archive), "zip", nesting),
    }
}
