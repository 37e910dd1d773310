//! What `torch.save` writes since torch 1.6: a zip of `data.pkl` and one entry for each storage.

use std::sync::Arc;

use super::rebuild::Rebuilder;
use super::script::Classes;
use super::walk;
use crate::error::{Result, bail};
use crate::format::checkpoint::{Checkpoint, Nesting};
use crate::format::pickle::Pickle;
use crate::format::zip::Archive;

pub const BYTE_ORDER: &str = "byteorder";

/// An ordinary zip may hold a file called `data.pkl` too.
pub fn is_at(archive: &Archive, root: &str) -> bool {
    ["version", ".data/version", "data/0"]
        .iter()
        .any(|record| archive.holds(&format!("{root}{record}")))
}

pub fn open(archive: &Archive, root: &str, nesting: Nesting) -> Result<Checkpoint> {
    let bytes = archive.read(&format!("{root}data.pkl"))?;
    let pickle = Pickle::from_bytes(Arc::new(bytes)).map_err(|error| error.within("data.pkl"))?;
    let classes = archive
        .holds(&format!("{root}constants.pkl"))
        .then(|| Classes::read(archive, root, &pickle))
        .transpose()?;
    let find = |key: &str| Ok(archive.storage(archive.entry(&[root, "data/", key].concat())?));
    let mut rebuilder = Rebuilder::new(&pickle, &find);
    rebuilder.is_big_endian = is_big_endian(archive, root)?;
    let format = if classes.is_some() {
        "TorchScript"
    } else {
        "torch zip"
    };
    walk::name_tensors(rebuilder, classes.as_ref(), format, nesting)
}

pub fn is_big_endian(archive: &Archive, root: &str) -> Result<bool> {
    let record = format!("{root}{BYTE_ORDER}");
    Ok(archive.holds(&record) && says_big_endian(&archive.read(&record)?)?)
}

pub fn says_big_endian(record: &[u8]) -> Result<bool> {
    match record.trim_ascii() {
        b"little" => Ok(false),
        b"big" => Ok(true),
        _ => bail!(
            Damaged,
            "corrupt checkpoint: its {BYTE_ORDER} is neither `little` nor `big`"
        ),
    }
}
