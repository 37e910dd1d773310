//! Checkpoint formats. Opening a source reads its headers, and gives named tensor descriptions.
//!
//! `source` finds the files, `container` hands each to its parser, and all give a `Checkpoint`.

mod checkpoint;
mod container;
pub mod folder;
#[cfg(feature = "hub")]
mod hub;
mod pickle;
mod safetensors;
mod shards;
pub mod sniff;
mod source;
mod torch;
pub mod values;
mod wrapper;
mod zip;

pub use checkpoint::{Checkpoint, Stored, Values, check_tensor_count};
pub use folder::Folder;
pub use source::{Location, file_in_folder};
