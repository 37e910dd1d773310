//! The `unsafe` code of the read routine, behind safe functions.

pub mod pages;
pub mod simd;
pub mod transfer;
