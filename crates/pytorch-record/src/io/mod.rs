//! Bytes in and out: reading by position from a file or memory, and replacing a file safely.

pub mod input;
mod text_file;

pub use input::{Blob, Cursor, Input, write_all_at};
pub use text_file::{Entries, read_json, read_text};
