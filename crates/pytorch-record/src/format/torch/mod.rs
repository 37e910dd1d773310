//! The containers that torch writes, and the tensors in their pickles.

mod contents;
pub mod dcp;
pub mod dtensor;
mod graph;
pub mod labels;
pub mod legacy;
pub mod names;
pub mod numpy;
pub mod old_tar;
pub mod package;
mod packed_layers;
pub mod pt2;
pub mod rebuild;
mod script;
mod stream;
pub mod unzipped;
mod walk;
pub mod zipped;
