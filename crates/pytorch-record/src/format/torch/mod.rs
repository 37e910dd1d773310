//! The containers that torch writes, and the tensors in their pickles.

mod contents;
pub mod dcp;
mod graph;
pub mod labels;
pub mod legacy;
mod names;
pub mod numpy;
pub mod old_tar;
pub mod pt2;
pub mod rebuild;
mod script;
mod stream;
mod walk;
pub mod zipped;
