//! A torch zip that was unpacked into a folder: `data.pkl`, and a file in `data` for each storage.

use std::cell::RefCell;
use std::sync::Arc;

use super::rebuild::Rebuilder;
use super::stream::{Records, storage_ids};
use super::{walk, zipped};
use crate::error::{Result, bail};
use crate::format::checkpoint::Checkpoint;
use crate::format::container;
use crate::format::folder::{Folder, Presence};
use crate::io::Blob;
use crate::io::remote::{CONNECTIONS, side_by_side};
use crate::limits;
use crate::tensor::Storage;

pub const PICKLE: &str = "data.pkl";

pub fn is_in(folder: &dyn Folder) -> bool {
    [PICKLE, "data/0"].iter().all(|name| {
        folder
            .presence(name)
            .is_ok_and(|presence| presence == Presence::AtHand)
    }) || folder.names().is_ok_and(|names| {
        names.iter().any(|name| name == PICKLE) && names.iter().any(|name| name == "version")
    })
}

pub fn open(folder: Arc<dyn Folder>) -> Result<Checkpoint> {
    if folder.presence("constants.pkl")? == Presence::AtHand {
        bail!(
            Unsupported,
            "this is TorchScript that was unzipped; open the original file, or zip the folder again"
        );
    }
    let file = folder.open_named(PICKLE, false)?;
    let pickle = Records::new(&file)
        .pickle()
        .map_err(|error| error.within(PICKLE))?;
    if folder.is_remote() {
        // The folder remembers the answers, so that finding each storage takes no round trip.
        let names: Vec<_> = storage_ids(&pickle)
            .into_keys()
            .map(|key| format!("data/{key}"))
            .collect();
        side_by_side(&names, CONNECTIONS, |name| {
            Ok(folder.open_named(name, false).is_ok())
        })?;
    }
    let files = RefCell::new(vec![file.clone()]);
    let find = |key: &str| {
        let storage = folder.open_named(
            &format!("data/{key}"),
            files.borrow().len() < limits::OPEN_FILES,
        )?;
        files.borrow_mut().push(storage.clone());
        Ok(Storage::new(storage))
    };
    let mut rebuilder = Rebuilder::new(&pickle, &find);
    if folder.presence(zipped::BYTE_ORDER)? == Presence::AtHand {
        rebuilder.is_big_endian = zipped::says_big_endian(&folder.head(zipped::BYTE_ORDER)?)?;
    }
    let checkpoint = walk::name_tensors(
        rebuilder,
        None,
        "unzipped torch zip",
        container::outermost(&file),
    )?;
    let files = files.into_inner();
    Ok(Checkpoint {
        size: files.iter().map(|file| file.len).sum(),
        files: files
            .iter()
            .filter_map(Blob::path)
            .map(Into::into)
            .collect(),
        folder: Some(folder),
        ..checkpoint
    })
}
