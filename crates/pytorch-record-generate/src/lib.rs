//! Writes a readable Burn crate from an exported PyTorch model.

mod archive;
mod body;
mod clean;
mod code;
mod constants;
mod error;
mod graph;
mod guards;
mod interface;
mod lower;
mod model;
mod names;
mod print;
mod settings;

pub use error::{Error, Result};
