//! The `unsafe` code of the read routine, behind safe functions.

pub mod pages;
#[cfg(feature = "cuda")]
pub mod pinned;
mod scatter;
pub mod simd;
pub mod transfer;
