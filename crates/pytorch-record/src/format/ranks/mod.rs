//! Checkpoints with a file for each rank. They are joined without reading a value, and one rank's
//! part never passes for the whole.

mod consolidated;
pub mod counters;
mod dtensors;
mod files;
mod zero;

use std::sync::Arc;

use super::checkpoint::Checkpoint;
use super::folder::Folder;
use crate::error::Result;

pub use consolidated::check_is_whole;
pub use files::Numbered;

/// `None` if the folder holds no such set.
pub fn open_set(folder: &Arc<dyn Folder>, names: &[String]) -> Result<Option<Checkpoint>> {
    for open in [zero::open, consolidated::open, dtensors::open] {
        if let Some(joined) = open(folder, names)? {
            return Ok(Some(joined));
        }
    }
    Ok(None)
}

/// For a file on its own: a tensor of which it holds only a part becomes unreadable.
pub fn on_its_own(mut checkpoint: Checkpoint) -> Result<Checkpoint> {
    zero::mark_parts(&mut checkpoint)?;
    Ok(dtensors::on_its_own(checkpoint))
}
