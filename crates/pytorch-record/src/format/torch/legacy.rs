//! The stream that `torch.save` wrote before torch 1.6, and plain pickles, whose storages are such streams.

use std::sync::Arc;

use foldhash::HashMap;

use super::rebuild::{Rebuilder, StorageId, storage_dtype};
use super::walk;
use crate::error::{Error, Result, error};
use crate::format::Checkpoint;
use crate::format::pickle::{Object, Pickle, Value};
use crate::io::Blob;
use crate::tensor::{DType, Storage};

const MAGIC: u128 = 0x1950a86a20f9469cfc6c;

type Storages = HashMap<String, Arc<Storage>>;

/// Pickles and raw data that follow each other.
pub struct Records<'a> {
    blob: &'a Blob,
    position: u64,
}

pub fn open(blob: &Blob) -> Result<Checkpoint> {
    let (pickle, storages) = read(blob)?;
    let format = if storages.is_some() {
        "torch legacy"
    } else {
        "pickle"
    };
    let storages = storages.unwrap_or_default();
    let find = |id: &StorageId<'_>| {
        storages
            .get(&*id.key)
            .cloned()
            .ok_or_else(|| missing(&id.key))
    };
    walk::flatten(Rebuilder::new(&pickle, &find), None, format)
}

/// A stream whose object is one storage. Gives its dtype and device too.
pub fn open_storage(blob: &Blob) -> Result<(Arc<Storage>, DType, Arc<str>)> {
    let (pickle, storages) = read(blob)?;
    let found = StorageId::parse(&pickle, pickle.root).and_then(|id| {
        Some((
            storages?.remove(&*id.key)?,
            storage_dtype(id.class)?,
            id.device.into(),
        ))
    });
    found.ok_or_else(|| missing("of a tensor"))
}

fn missing(key: &str) -> Error {
    error!(
        Damaged,
        "the storage {key} is missing; if this is a data.pkl, open the checkpoint that it came from"
    )
}

/// The object, and its storages unless the blob is a plain pickle.
fn read(blob: &Blob) -> Result<(Pickle, Option<Storages>)> {
    let mut records = Records::new(blob);
    let first = records.pickle()?;
    let is_magic = match first.object(first.root) {
        Some(Object::BigInt(span)) => first.slice(*span) == &MAGIC.to_le_bytes()[..10],
        Some(Object::BigDecimal(span)) => first.slice(*span) == MAGIC.to_string().as_bytes(),
        _ => false,
    };
    if !is_magic {
        return Ok((first, None));
    }
    let (_version, _system, object, keys) = (
        records.pickle()?,
        records.pickle()?,
        records.pickle()?,
        records.pickle()?,
    );
    let ids = (0..object.objects().len())
        .filter_map(|id| StorageId::parse(&object, Value::Object(id as u32)));
    let classes: HashMap<_, _> = ids.map(|id| (id.key, id.class)).collect();
    let corrupt = || {
        error!(
            Damaged,
            "corrupt file: its list of storages does not match its tensors"
        )
    };
    let mut storages = Storages::default();
    for &key in keys.sequence(keys.root).ok_or_else(corrupt)? {
        let key = keys.label(key).ok_or_else(corrupt)?;
        let (_, data) = records.storage(classes.get(&key).ok_or_else(corrupt)?)?;
        storages.insert(key.into(), Storage::new(data));
    }
    drop(classes);
    Ok((object, Some(storages)))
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
        let dtype =
            storage_dtype(class).ok_or_else(|| error!(Unsupported, "{class} is not supported"))?;
        let len = self.integer()?.saturating_mul(dtype.size() as u64);
        let data = self.blob.slice(self.position, len)?;
        self.position += len;
        Ok((dtype, data))
    }
}
