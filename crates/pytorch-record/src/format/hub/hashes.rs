//! The hashes that a server announces. They become names in the cache, so only hex digits pass.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use sha1::Sha1;
use sha2::{Digest, Sha256};

const SHA1_DIGITS: usize = 40;
const SHA256_DIGITS: usize = 64;
pub const PIECE_BYTES: usize = 256 << 10;

#[derive(Clone, PartialEq)]
pub struct Commit(String);

/// SHA-256 for a large file, and git's hash of a blob for a small one.
pub struct FileHash(String);

/// A file's hash in the making.
pub enum Hasher {
    GitBlob(Sha1),
    Plain(Sha256),
}

fn hex_of_length(text: &str, lengths: &[usize]) -> Option<String> {
    let is_hex = text.bytes().all(|byte| byte.is_ascii_hexdigit());
    (is_hex && lengths.contains(&text.len())).then(|| text.to_lowercase())
}

impl Commit {
    pub fn parse(text: &str) -> Option<Self> {
        hex_of_length(text.trim(), &[SHA1_DIGITS]).map(Self)
    }
}

impl FileHash {
    pub fn from_etag(etag: &str) -> Option<Self> {
        let digits = etag.trim_start_matches("W/").trim_matches('"');
        hex_of_length(digits, &[SHA1_DIGITS, SHA256_DIGITS]).map(Self)
    }

    /// A hasher of its kind, for a file of `len` bytes.
    pub fn hasher(&self, len: u64) -> Hasher {
        match self.0.len() {
            SHA1_DIGITS => Hasher::GitBlob(Sha1::new_with_prefix(format!("blob {len}\0"))),
            _ => Hasher::Plain(Sha256::new()),
        }
    }

    pub fn matches(&self, hasher: Hasher) -> bool {
        let digest = match hasher {
            Hasher::GitBlob(hasher) => hasher.finalize().to_vec(),
            Hasher::Plain(hasher) => hasher.finalize().to_vec(),
        };
        let digits: String = digest.iter().map(|byte| format!("{byte:02x}")).collect();
        digits == self.0
    }

    pub fn matches_file(&self, path: &Path) -> std::io::Result<bool> {
        let mut file = File::open(path)?;
        let mut hasher = self.hasher(file.metadata()?.len());
        let mut piece = vec![0; PIECE_BYTES];
        while let len @ 1.. = file.read(&mut piece)? {
            hasher.update(&piece[..len]);
        }
        Ok(self.matches(hasher))
    }
}

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::GitBlob(hasher) => hasher.update(bytes),
            Self::Plain(hasher) => hasher.update(bytes),
        }
    }
}

impl fmt::Display for Commit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for FileHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
