//! The stream that `torch.save` wrote before torch 1.6: five pickles, then the storages.

use std::sync::Arc;

use foldhash::HashMap;

use super::names::{StorageId, storage_dtype};
use crate::error::{Error, Result, error};
use crate::format::pickle::{Object, Pickle, Value};
use crate::io::Blob;
use crate::tensor::{DType, Frame, Framing, Storage};

const MAGIC: u128 = 0x1950a86a20f9469cfc6c;
const MAGIC_BYTES: usize = 10;

pub struct Stream {
    pub object: Pickle,
    /// By key. `None` for a plain pickle.
    pub storages: Option<HashMap<String, Arc<Storage>>>,
}

/// A storage that was saved on its own.
pub struct LoneStorage {
    pub storage: Arc<Storage>,
    pub dtype: DType,
    pub device: Arc<str>,
}

/// Pickles and raw data that follow each other.
pub struct Records<'a> {
    blob: &'a Blob,
    position: u64,
}

pub fn read(blob: &Blob) -> Result<Stream> {
    let mut records = Records::new(blob);
    let first = records.pickle()?;
    if !is_magic_number(&first) {
        return Ok(Stream {
            object: first,
            storages: None,
        });
    }
    let _version = records.pickle()?;
    let _system = records.pickle()?;
    let object = records.pickle()?;
    let keys = records.pickle()?;
    let ids = storage_ids(&object);
    let mut storages = HashMap::default();
    for &key in keys.sequence(keys.root).ok_or_else(mismatch)? {
        let key = keys.label(key).ok_or_else(mismatch)?;
        let id = ids.get(&*key).ok_or_else(mismatch)?;
        let storage = match id.count.filter(|_| blob.remote().is_some()) {
            Some(count) => records.storage_of_count(id.class, count as u64)?,
            None => Storage::new(records.storage(id.class)?.1),
        };
        storages.insert(key.into(), storage);
    }
    Ok(Stream {
        object,
        storages: Some(storages),
    })
}

/// A plain pickle holds each storage as a stream of its own.
pub fn open_storage(blob: &Blob) -> Result<LoneStorage> {
    let Stream { object, storages } = read(blob)?;
    let found = StorageId::parse(&object, object.root).and_then(|id| {
        Some(LoneStorage {
            storage: storages?.remove(&*id.key)?,
            dtype: storage_dtype(id.class)?,
            device: id.device.into(),
        })
    });
    found.ok_or_else(|| missing_storage("of a tensor"))
}

pub fn missing_storage(key: &str) -> Error {
    error!(
        Damaged,
        "the storage {key} is missing; if this is a data.pkl, open the checkpoint that it came from"
    )
}

fn is_magic_number(pickle: &Pickle) -> bool {
    match pickle.object(pickle.root) {
        Some(Object::BigInt(span)) => pickle.slice(*span) == &MAGIC.to_le_bytes()[..MAGIC_BYTES],
        Some(Object::BigDecimal(span)) => pickle.slice(*span) == MAGIC.to_string().as_bytes(),
        _ => false,
    }
}

/// The stream counts a storage's elements, so only its class gives its length.
pub fn storage_ids(pickle: &Pickle) -> HashMap<String, StorageId<'_>> {
    let objects = (0..pickle.objects().len()).map(|id| Value::Object(id as u32));
    let ids = objects.filter_map(|object| StorageId::parse(pickle, object));
    ids.map(|id| (id.key.to_string(), id)).collect()
}

impl<'a> Records<'a> {
    pub fn new(blob: &'a Blob) -> Self {
        Self { blob, position: 0 }
    }

    pub fn pickle(&mut self) -> Result<Pickle> {
        let pickle = Pickle::read(
            &mut self.blob.cursor(self.position),
            self.blob.len - self.position,
        );
        let start = self.position;
        let pickle = pickle.map_err(|error| {
            if start == 0 {
                error
            } else {
                error.within(format_args!("after byte {start}"))
            }
        })?;
        self.position += pickle.len as u64;
        Ok(pickle)
    }

    pub fn integer(&mut self) -> Result<u64> {
        let bytes = self.blob.array(self.position)?;
        self.position += 8;
        Ok(u64::from_le_bytes(bytes))
    }

    /// A count of elements, then the elements.
    pub fn storage(&mut self, class: &str) -> Result<(DType, Blob)> {
        let dtype = supported_dtype(class)?;
        let len = self.integer()?.saturating_mul(dtype.size() as u64);
        Ok((dtype, self.take(len)?))
    }

    /// The same, for a server, where each count would take a round trip: it is checked when the
    /// elements are read.
    fn storage_of_count(&mut self, class: &str, count: u64) -> Result<Arc<Storage>> {
        const COUNT_BYTES: u64 = 8;
        let len = count.saturating_mul(supported_dtype(class)?.size() as u64);
        let record = self.take(len.saturating_add(COUNT_BYTES))?;
        let frame = Frame {
            blob: record.clone(),
            framing: Framing::Header,
        };
        let locate = move || match u64::from_le_bytes(record.array(0)?) == count {
            true => record.slice(COUNT_BYTES, len),
            false => Err(mismatch()),
        };
        Ok(Storage::lazy(len, None, Some(frame), locate))
    }

    fn take(&mut self, len: u64) -> Result<Blob> {
        let data = self.blob.slice(self.position, len)?;
        self.position += len;
        Ok(data)
    }
}

fn supported_dtype(class: &str) -> Result<DType> {
    storage_dtype(class).ok_or_else(|| error!(Unsupported, "{class} is not supported"))
}

fn mismatch() -> Error {
    error!(
        Damaged,
        "corrupt file: its list of storages does not match its tensors"
    )
}
