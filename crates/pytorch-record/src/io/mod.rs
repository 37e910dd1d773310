//! Bytes in and out: reading by position from a file, memory or a server, and replacing a file safely.

pub mod input;
#[cfg_attr(not(feature = "hub"), allow(dead_code))]
pub mod remote;
pub mod replace;
mod spool;
pub mod staging;
mod text_file;

#[cfg(feature = "hub")]
pub use input::read_exact_at;
pub use input::{Blob, Cursor, Input, write_all_at};
pub use spool::Spool;
pub use text_file::{Entries, edit_config, read_config, read_json, read_text};

use std::path::Path;

use crate::error::{Result, error};
use crate::text::byte_size;

/// Untouched memory, or an error where `vec![0; len]` would abort.
pub fn zeroed<T: bytemuck::Pod>(len: usize) -> Result<Vec<T>> {
    let bytes = (len as u64).saturating_mul(size_of::<T>() as u64);
    bytemuck::try_zeroed_vec(len)
        .map_err(|()| error!(Limit, "out of memory: cannot allocate {}", byte_size(bytes)))
}

/// The folder that a file lies in, which is `.` for a bare name.
pub fn parent_folder(path: &Path) -> &Path {
    let parent = path
        .parent()
        .filter(|parent| !parent.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}
