//! Checkpoint formats. Opening a source reads its headers, and gives named tensor descriptions.
//!
//! `source` finds the files, `container` hands each to its parser, and all give a `Checkpoint`.

mod checkpoint;
mod container;
pub mod folder;
pub mod modules;
mod npz;
pub mod pickle;
mod ranks;
mod remote;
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
pub use remote::{Address, shown};
pub use source::{Location, file_in_folder};

/// Whether a file is a plain `torch.save`, and no archive, script or other format.
pub fn is_torch_save(file: &crate::io::Blob) -> bool {
    let opened = container::open(file);
    opened.is_ok_and(|checkpoint| ["torch zip", "torch legacy"].contains(&&*checkpoint.format))
}
pub use modules::RecordedModule;
