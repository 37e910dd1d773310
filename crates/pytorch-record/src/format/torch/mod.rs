//! The containers that torch writes, and the tensors and values in their pickles.

pub mod dcp;
pub mod legacy;
mod numpy;
pub mod old_tar;
pub mod pt2;
mod rebuild;
mod script;
pub mod values;
mod walk;
pub mod zipped;
