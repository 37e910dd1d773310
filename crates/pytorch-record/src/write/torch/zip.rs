//! A zip whose every offset is known beforehand, so that threads can fill it in any order. The zip
//! crate writes one entry after the other.

use crate::error::Result;
use crate::io::replace::Replacement;

/// torch maps a storage only where it starts on such a boundary.
const ALIGNMENT: u64 = 64;
const LOCAL_HEADER: u32 = 0x0403_4b50;
const CENTRAL_HEADER: u32 = 0x0201_4b50;
const END_64: u32 = 0x0606_4b50;
const END_64_LOCATOR: u32 = 0x0706_4b50;
const END: u32 = 0x0605_4b50;
const LOCAL_HEADER_BYTES: u64 = 30;
/// Of the record, after its signature and this length.
const END_64_BYTES: u64 = 44;
const VERSION_WITH_ZIP64: u16 = 45;
const ZIP64_FIELD: u16 = 1;
const PADDING_FIELD: u16 = u16::from_le_bytes(*b"FB");
const FIELD_HEADER_BYTES: u64 = 4;
/// 1980-01-01, so that equal contents give equal files.
const DATE: u16 = 0x21;

#[derive(Default)]
pub struct Zip {
    pub entries: Vec<Entry>,
    pub end: u64,
}

pub struct Entry {
    name: String,
    len: u64,
    header_start: u64,
    pub data_start: u64,
    pub crc: u32,
}

/// Little-endian fields.
#[derive(Default)]
struct Fields(Vec<u8>);

impl Zip {
    /// Returns the new entry's number.
    pub fn reserve(&mut self, name: String, len: u64) -> usize {
        let fields = zip64_field(&[len, len]).len() as u64 + FIELD_HEADER_BYTES;
        let header_len = LOCAL_HEADER_BYTES + name.len() as u64 + fields;
        let data_start = (self.end + header_len).next_multiple_of(ALIGNMENT);
        self.entries.push(Entry {
            name,
            len,
            header_start: self.end,
            data_start,
            crc: 0,
        });
        self.end = data_start + len;
        self.entries.len() - 1
    }

    pub fn add(&mut self, name: String, bytes: &[u8], file: &Replacement) -> Result<()> {
        let number = self.reserve(name, bytes.len() as u64);
        self.entries[number].crc = crc32fast::hash(bytes);
        file.write_at(self.entries[number].data_start, bytes)
    }

    /// Writes all but the entries' data, once their CRCs are known.
    pub fn finish(self, file: &Replacement) -> Result<()> {
        let mut directory = Fields::default();
        for entry in &self.entries {
            file.write_at(entry.header_start, &entry.local_header())?;
            entry.add_central_header(&mut directory);
        }
        let (count, len, start) = (
            self.entries.len() as u64,
            directory.0.len() as u64,
            self.end,
        );
        let short_count = u16::try_from(count).unwrap_or(u16::MAX);
        // The zeros are disk numbers, and last the length of a comment.
        directory
            .u32(END_64)
            .u64(END_64_BYTES)
            .u16(VERSION_WITH_ZIP64)
            .u16(VERSION_WITH_ZIP64)
            .u32(0)
            .u32(0);
        directory.u64(count).u64(count).u64(len).u64(start);
        directory.u32(END_64_LOCATOR).u32(0).u64(start + len).u32(1);
        directory
            .u32(END)
            .u16(0)
            .u16(0)
            .u16(short_count)
            .u16(short_count)
            .short(len)
            .short(start)
            .u16(0);
        file.write_at(start, &directory.0)
    }
}

impl Entry {
    fn local_header(&self) -> Vec<u8> {
        let zip64 = zip64_field(&[self.len, self.len]);
        let extra_len =
            self.data_start - self.header_start - LOCAL_HEADER_BYTES - self.name.len() as u64;
        let padding = extra_len - zip64.len() as u64 - FIELD_HEADER_BYTES;
        let mut header = Fields::default();
        self.add_common_fields(header.u32(LOCAL_HEADER));
        header
            .u16(extra_len as u16)
            .bytes(self.name.as_bytes())
            .bytes(&zip64);
        header
            .u16(PADDING_FIELD)
            .u16(padding as u16)
            .bytes(&[0; ALIGNMENT as usize][..padding as usize]);
        header.0
    }

    fn add_central_header(&self, directory: &mut Fields) {
        let zip64 = zip64_field(&[self.len, self.len, self.header_start]);
        self.add_common_fields(directory.u32(CENTRAL_HEADER).u16(VERSION_WITH_ZIP64));
        let (comment_len, disk, internal_attributes, external_attributes) = (0, 0, 0, 0);
        directory
            .u16(zip64.len() as u16)
            .u16(comment_len)
            .u16(disk)
            .u16(internal_attributes)
            .u32(external_attributes);
        directory
            .short(self.header_start)
            .bytes(self.name.as_bytes())
            .bytes(&zip64);
    }

    fn add_common_fields(&self, header: &mut Fields) {
        let (flags, stored, time) = (0, 0, 0);
        header
            .u16(VERSION_WITH_ZIP64)
            .u16(flags)
            .u16(stored)
            .u16(time)
            .u16(DATE);
        header
            .u32(self.crc)
            .short(self.len)
            .short(self.len)
            .u16(self.name.len() as u16);
    }
}

/// Holds those of the values that are too large for their own fields.
fn zip64_field(values: &[u64]) -> Vec<u8> {
    let large = || values.iter().filter(|&&value| value >= u64::from(u32::MAX));
    let mut field = Fields::default();
    if large().count() > 0 {
        field
            .u16(ZIP64_FIELD)
            .u16((large().count() * size_of::<u64>()) as u16);
        large().for_each(|&value| _ = field.u64(value));
    }
    field.0
}

impl Fields {
    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    fn u16(&mut self, value: u16) -> &mut Self {
        self.bytes(&value.to_le_bytes())
    }

    fn u32(&mut self, value: u32) -> &mut Self {
        self.bytes(&value.to_le_bytes())
    }

    fn u64(&mut self, value: u64) -> &mut Self {
        self.bytes(&value.to_le_bytes())
    }

    /// In 32 bits, or as the mark that points to a zip64 field.
    fn short(&mut self, value: u64) -> &mut Self {
        self.u32(u32::try_from(value).unwrap_or(u32::MAX))
    }
}
