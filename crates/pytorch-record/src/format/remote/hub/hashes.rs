//! The hashes that a server announces. They become names in the cache, so only hex digits pass.

use std::fmt;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;

// Its assembly is fast in an unoptimised build too.
use aws_lc_rs::digest::{self, Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use crate::io::read_exact_at;

const SHA1_DIGITS: usize = 40;
const SHA256_DIGITS: usize = 64;
const PIECE_BYTES: u64 = 256 << 10;

#[derive(Clone, PartialEq)]
pub struct Commit(String);

/// SHA-256 for a large file, and git's hash of a blob for a small one.
pub struct FileHash(String);

/// A file's hash in the making.
pub struct Hasher(Context);

pub fn sha256_of(text: &str) -> String {
    hex(digest::digest(&SHA256, text.as_bytes()).as_ref())
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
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
        if self.0.len() == SHA256_DIGITS {
            return Hasher(Context::new(&SHA256));
        }
        let mut hasher = Hasher(Context::new(&SHA1_FOR_LEGACY_USE_ONLY));
        hasher.update(format!("blob {len}\0").as_bytes());
        hasher
    }

    pub fn matches(&self, hasher: Hasher) -> bool {
        hex(hasher.0.finish().as_ref()) == self.0
    }

    pub fn matches_file(&self, path: &Path) -> io::Result<bool> {
        let file = File::open(path)?;
        let len = file.metadata()?.len();
        let mut hasher = self.hasher(len);
        hasher.read(&file, 0..len)?;
        Ok(self.matches(hasher))
    }
}

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn read(&mut self, file: &File, range: Range<u64>) -> io::Result<()> {
        let mut buffer = vec![0; PIECE_BYTES as usize];
        for start in range.clone().step_by(buffer.len()) {
            let piece = &mut buffer[..PIECE_BYTES.min(range.end - start) as usize];
            read_exact_at(file, start, piece)?;
            self.update(piece);
        }
        Ok(())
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
