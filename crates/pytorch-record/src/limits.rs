//! Bounds on what a file may ask of us. `docs/security.md` lists them.

/// Named tensors in one source.
pub const TENSORS: usize = 2_000_000;
/// Bytes of all keys together.
pub const KEY_BYTES: usize = 1 << 29;
/// Bytes of one key after a rename.
pub const RENAMED_KEY_BYTES: usize = 1 << 16;
/// Rounds of a repeating rename.
pub const ROUNDS: usize = 100;
/// Dimensions of one tensor.
pub const RANK: usize = 64;
/// Containers around a tensor.
pub const DEPTH: usize = 256;
/// Repeat visits to a pickle's objects through shared references.
pub const REVISITS: usize = 16_000_000;
/// Tuples, lists and dicts that a pickle has begun and not ended.
pub const OPEN_MARKS: usize = 1 << 21;
/// Casts, reshapes, joins and the like, one on top of the other.
pub const OPERATION_DEPTH: usize = 48;
/// Tensors that are read for each value of a computed one.
pub const OPERATION_READS: usize = 4096;
/// Small branches of a source times the parameters of a model that may miss some.
pub const BRANCH_TRIALS: usize = 1_000_000;
/// Archives around a checkpoint.
pub const WRAPPERS: usize = 2;
/// Bytes of a safetensors header: the safetensors crate's own limit.
pub const SAFETENSORS_HEADER: u64 = 100_000_000;
/// Bytes of a shard index, a configuration or a rules file.
pub const TEXT_FILE: u64 = 1 << 28;
/// Bytes of a file on a server, which may claim any size.
pub const REMOTE_FILE: u64 = 4_000_000_000_000;
/// Subfolders of a folder in a bucket, each of which takes a request to list.
#[cfg(feature = "object-store")]
pub const REMOTE_SUBFOLDERS: usize = 1000;
/// Files of one source that stay open; the rest are opened for each read.
pub const OPEN_FILES: usize = 128;

/// Bytes that one load may produce from a source of `size` bytes, through broadcast views, aliases
/// and sparsity.
pub fn expanded(size: u64) -> u64 {
    size.saturating_mul(64).saturating_add(4 << 30)
}

/// Bytes that an archive of `size` bytes may inflate to on disk.
pub fn inflated(size: u64) -> u64 {
    size.saturating_mul(100).saturating_add(256 << 20)
}

/// Bytes that a pickle or other record of `size` compressed bytes may inflate to in memory.
pub fn inflated_record(size: u64) -> u64 {
    size.saturating_mul(64).saturating_add(4 << 20)
}

/// Rules on one tensor, renames aside, that saving can undo.
pub const REMEMBERED_RULES: usize = 256;
