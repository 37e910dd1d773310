//! Writes a readable Burn crate from an exported PyTorch model.

mod archive;
mod clean;
mod code;
mod error;
mod graph;
mod guards;
mod model;
mod names;

pub use error::{Error, Result};
