//! The `unsafe` code of the read routine, behind safe functions.

pub mod pages;
mod scatter;
pub mod simd;
pub mod transfer;
