//! Writes a readable Burn crate from an exported PyTorch model.

mod archive;
mod clean;
mod error;
mod graph;

pub use error::{Error, Result};
