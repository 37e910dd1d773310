//! Writes a readable Burn crate from an exported PyTorch model.

mod archive;
mod clean;
mod error;
mod graph;
mod guards;

pub use error::{Error, Result};
