//! A zip's directory. Stored entries are read in place; deflated ones are inflated to a temporary
//! file on first use.

use std::io::{BufReader, Read};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use flate2::read::DeflateDecoder;
use zip::read::{ArchiveOffset, Config, ZipArchiveMetadata};
use zip::{CompressionMethod, ZipArchive};

use super::checkpoint::Nesting;
use crate::error::{Error, Result, bail, error, io_error, truncated};
use crate::io::{Blob, Cursor, Spool};
use crate::limits;
use crate::read::Reader;
use crate::tensor::{Frame, Framing, Storage, check_crc};
use crate::text::byte_size;

/// The end record and the longest comment.
const TAIL_BYTES: u64 = END_RECORD_BYTES + 0xffff;
const END_RECORD_BYTES: u64 = 22;
/// A guess at the name and padding in an entry's header, where the next entry does not tell.
const LONG_HEADER_BYTES: u64 = 1 << 10;
const LOCAL_HEADER_BYTES: u64 = 30;

pub struct Archive {
    directory: ZipArchive<BufReader<Cursor>>,
    data: Arc<Data>,
    /// Torch can be told to write a CRC of 0 for every entry.
    has_crcs: bool,
    /// Entries are mostly asked for in their order, which saves hashing their names.
    next: AtomicUsize,
}

/// What outlives the directory.
struct Data {
    blob: Blob,
    spool: OnceLock<Result<Spool>>,
    spooled: AtomicU64,
}

#[derive(Clone, Copy)]
pub struct Entry {
    index: usize,
    header_start: u64,
    compressed_len: u64,
    pub len: u64,
    crc: Option<u32>,
    is_deflated: bool,
}

impl Archive {
    pub fn open(blob: &Blob, nesting: Nesting) -> Result<Self> {
        // The zip crate would search a whole unfinished download for the end record.
        if !has_end_record(blob, END_RECORD_BYTES)? && !has_end_record(blob, TAIL_BYTES)? {
            return Err(truncated("the zip has no central directory at its end"));
        }
        let config = Config {
            archive_offset: ArchiveOffset::Known(0),
        };
        let directory =
            ZipArchive::with_config(config, BufReader::with_capacity(32 << 10, blob.cursor(0)))
                .map_err(corrupt)?;
        if directory.has_duplicate_names() {
            bail!(Damaged, "corrupt zip: two entries have one name");
        }
        let metadata: Arc<ZipArchiveMetadata> = directory.metadata();
        let entries = || (0..metadata.len()).filter_map(|index| metadata.entry(index).ok());
        let inflated = entries().fold(0u64, |total, entry| total.saturating_add(entry.size()));
        if inflated > limits::inflated(nesting.file_size) {
            return Err(inflate_bomb(byte_size(inflated), nesting.file_size));
        }
        let has_crcs = entries().any(|entry| entry.crc32() != 0);
        let data = Data {
            blob: blob.clone(),
            spool: OnceLock::new(),
            spooled: 0.into(),
        };
        Ok(Self {
            directory,
            data: Arc::new(data),
            has_crcs,
            next: 0.into(),
        })
    }

    /// Files, without the litter that macOS adds.
    pub fn names(&self) -> impl Iterator<Item = String> {
        self.directory
            .file_names()
            .flatten()
            .filter(|name| !is_litter(name))
            .map(String::from)
    }

    /// The top folder, with its slash, that holds a record.
    pub fn root_holding(&self, record: &str) -> Option<String> {
        let mut roots = self
            .directory
            .file_names_raw()
            .enumerate()
            .filter(|(_, name)| name.ends_with(record.as_bytes()));
        roots.find_map(|(index, _)| {
            let name = self.directory.name_for_index(index)?.ok()?;
            let root = name.strip_suffix(record)?;
            (root.is_empty() || root.find('/') == Some(root.len() - 1)).then(|| root.into())
        })
    }

    pub fn is_remote(&self) -> bool {
        self.data.blob.remote().is_some()
    }

    pub fn holds(&self, name: &str) -> bool {
        self.directory.index_for_name(name).is_some()
    }

    pub fn entry(&self, name: &str) -> Result<Entry> {
        let missing = || {
            error!(
                Damaged,
                "the zip's entry {name} is missing; download or save the file again"
            )
        };
        let is_named = |&index: &usize| {
            self.directory
                .by_index_data(index)
                .is_ok_and(|entry| entry.name_raw() == name.as_bytes())
        };
        let index = Some(self.next.load(Relaxed))
            .filter(is_named)
            .or_else(|| self.directory.index_for_name(name))
            .ok_or_else(missing)?;
        self.next.store(index + 1, Relaxed);
        let entry = self.directory.by_index_data(index).map_err(corrupt)?;
        let is_deflated = entry.compression() == CompressionMethod::DEFLATE;
        if entry.encrypted() || !(is_deflated || entry.compression() == CompressionMethod::STORE) {
            bail!(
                Unsupported,
                "{name} is encrypted or compressed with something other than deflate; unpack the zip first"
            );
        }
        if !is_deflated && entry.size() != entry.compressed_size() {
            return Err(corrupt(format_args!("{name} has two different sizes")));
        }
        self.data
            .blob
            .check_range(entry.header_start(), entry.compressed_size())?;
        Ok(Entry {
            index,
            header_start: entry.header_start(),
            compressed_len: entry.compressed_size(),
            len: entry.size(),
            crc: self.has_crcs.then(|| entry.crc32()),
            is_deflated,
        })
    }

    pub fn storage(&self, entry: Entry) -> Arc<Storage> {
        let data = self.data.clone();
        Storage::lazy(entry.len, entry.crc, self.frame(entry), move || {
            data.locate(entry)
        })
    }

    /// From an entry's header to the next one's, if the archive is on a server.
    fn frame(&self, entry: Entry) -> Option<Frame> {
        let blob = &self.data.blob;
        blob.remote()?;
        let least_end = entry.header_start + entry.compressed_len;
        let most_end = blob.len.min(least_end + LONG_HEADER_BYTES);
        let next = self.directory.by_index_data(entry.index + 1).ok();
        let end = next
            .map(|next| next.header_start())
            .filter(|end| (least_end..most_end).contains(end));
        Some(Frame {
            blob: blob
                .slice(
                    entry.header_start,
                    end.unwrap_or(most_end) - entry.header_start,
                )
                .ok()?,
            framing: if entry.is_deflated {
                Framing::Compressed
            } else {
                Framing::Header
            },
        })
    }

    /// An entry that another parser will read. It is checked first, unless it is a zip with checks
    /// of its own.
    pub fn member(&self, name: &str) -> Result<Blob> {
        let storage = self.storage(self.entry(name)?);
        let blob = storage.blob()?.clone();
        if blob.len > 0 && !blob.head(4)?.starts_with(b"PK") {
            Reader::verify(&storage)?;
        }
        Ok(blob)
    }

    /// A whole record, checked.
    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        let entry = self.entry(name)?;
        if entry.len > limits::inflated_record(entry.compressed_len) {
            return Err(inflate_bomb(byte_size(entry.len), entry.compressed_len).within(name));
        }
        let bytes = self.head(name, entry.len)?;
        check_crc(entry.crc, crc32fast::hash(&bytes)).map_err(|error| error.within(name))?;
        Ok(bytes)
    }

    /// Up to `limit` bytes from an entry's start.
    pub fn head(&self, name: &str, limit: u64) -> Result<Vec<u8>> {
        let entry = self.entry(name)?;
        let raw = self.data.raw(entry)?;
        if !entry.is_deflated {
            return raw.head(limit);
        }
        let mut bytes = crate::io::zeroed(entry.len.min(limit) as usize)?;
        DeflateDecoder::new(raw.cursor(0))
            .read_exact(&mut bytes)
            .map_err(io_error)?;
        Ok(bytes)
    }
}

impl Data {
    /// The data follows the local header, whose lengths differ from the directory's.
    fn raw(&self, entry: Entry) -> Result<Blob> {
        let [
            b'P',
            b'K',
            3,
            4,
            ..,
            name_low,
            name_high,
            extra_low,
            extra_high,
        ] = self
            .blob
            .array::<{ LOCAL_HEADER_BYTES as usize }>(entry.header_start)?
        else {
            return Err(corrupt("an entry's header is not where the directory says"));
        };
        let lengths = [[name_low, name_high], [extra_low, extra_high]]
            .map(|len| u64::from(u16::from_le_bytes(len)));
        self.blob.slice(
            entry.header_start + LOCAL_HEADER_BYTES + lengths[0] + lengths[1],
            entry.compressed_len,
        )
    }

    fn locate(&self, entry: Entry) -> Result<Blob> {
        let raw = self.raw(entry)?;
        if !entry.is_deflated {
            return Ok(raw);
        }
        let spool = self.spool.get_or_init(Spool::new).clone()?;
        let start = self.spooled.fetch_add(entry.len, Relaxed);
        let stream = DeflateDecoder::new(raw.cursor(0)).take(entry.len);
        let inflated = spool.fill_from(stream, start);
        self.blob.input.check_unchanged()?;
        inflated?.slice(0, entry.len)
    }
}

fn has_end_record(blob: &Blob, within: u64) -> Result<bool> {
    let len = blob.len.min(within);
    let tail = blob.slice(blob.len - len, len)?.head(len)?;
    let mut records = tail.windows(END_RECORD_BYTES as usize).rev();
    Ok(records.any(|record| record.starts_with(b"PK\x05\x06")))
}

pub fn is_litter(name: &str) -> bool {
    name.ends_with('/')
        || name
            .split('/')
            .any(|part| part == "__MACOSX" || part == ".DS_Store" || part.starts_with("._"))
}

pub fn inflate_bomb(inflated: impl std::fmt::Display, compressed: u64) -> Error {
    let compressed = byte_size(compressed);
    error!(
        Limit,
        "{compressed} would inflate to {inflated}, which is over the limit; if you trust the file, store it uncompressed"
    )
}

fn corrupt(cause: impl std::fmt::Display) -> Error {
    error!(
        Damaged,
        "corrupt zip: {cause}; download or copy the file again"
    )
}
