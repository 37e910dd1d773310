//! Torch's first container: a tar of `storages`, `tensors` and `pickle`.

use std::sync::Arc;

use foldhash::HashMap;

use super::rebuild::{Rebuilder, Rebuilt};
use super::stream::Records;
use super::walk;
use crate::error::{Error, Result, error};
use crate::format::checkpoint::{Checkpoint, Nesting};
use crate::format::pickle::{Pickle, Value};
use crate::io::Blob;
use crate::limits;
use crate::tensor::{DType, Dims, Layout, Storage, Tensor};

#[derive(Clone)]
struct TypedStorage {
    storage: Arc<Storage>,
    dtype: DType,
    device: Option<Arc<str>>,
    offset: usize,
}

pub fn open(
    storages: &Blob,
    tensors: &Blob,
    pickle: &Blob,
    nesting: Nesting,
) -> Result<Checkpoint> {
    let storages = read_storages(storages).map_err(|error| error.within("storages"))?;
    let pickle = Records::new(pickle).pickle()?;
    let find = |_: &str| Err(corrupt());
    let mut rebuilder = Rebuilder::new(&pickle, &find);
    rebuilder.persistent_tensors =
        read_tensors(tensors, &storages).map_err(|error| error.within("tensors"))?;
    walk::name_tensors(rebuilder, None, "torch tar", nesting)
}

fn corrupt() -> Error {
    error!(Damaged, "corrupt file: a record is not what torch writes")
}

fn label(pickle: &Pickle, key: Value) -> Result<String> {
    pickle.label(key).map(String::from).ok_or_else(corrupt)
}

fn read_storages(blob: &Blob) -> Result<HashMap<String, TypedStorage>> {
    let (mut records, mut storages) = (Records::new(blob), HashMap::default());
    for _ in 0..records.pickle()?.root.size().ok_or_else(corrupt)? {
        let header = records.pickle()?;
        let Some(&[key, device, class]) = header.sequence(header.root) else {
            return Err(corrupt());
        };
        let (dtype, data) = records.storage(header.global(class).ok_or_else(corrupt)?)?;
        let device = header.text(device).map(Arc::from);
        storages.insert(
            label(&header, key)?,
            TypedStorage {
                storage: Storage::new(data),
                dtype,
                device,
                offset: 0,
            },
        );
    }
    let views = records.pickle()?;
    for &view in views.sequence(views.root).ok_or_else(corrupt)? {
        let Some(&[key, root, offset, _]) = views.sequence(view) else {
            return Err(corrupt());
        };
        let root = storages
            .get(&label(&views, root)?)
            .ok_or_else(corrupt)?
            .clone();
        storages.insert(
            label(&views, key)?,
            TypedStorage {
                offset: offset.size().ok_or_else(corrupt)?,
                ..root
            },
        );
    }
    Ok(storages)
}

fn read_tensors(
    blob: &Blob,
    storages: &HashMap<String, TypedStorage>,
) -> Result<HashMap<String, Rebuilt>> {
    let (mut records, mut tensors) = (Records::new(blob), HashMap::default());
    for _ in 0..records.pickle()?.root.size().ok_or_else(corrupt)? {
        let header = records.pickle()?;
        let Some(&[key, storage, _]) = header.sequence(header.root) else {
            return Err(corrupt());
        };
        let TypedStorage {
            storage,
            dtype,
            device,
            offset,
        } = storages
            .get(&label(&header, storage)?)
            .ok_or_else(corrupt)?
            .clone();
        // The rank takes four of its eight bytes.
        let rank = Some(records.integer()? as u32 as usize)
            .filter(|&rank| rank <= limits::RANK)
            .ok_or_else(corrupt)?;
        let mut dims = || {
            (0..rank)
                .map(|_| Ok(records.integer()? as usize))
                .collect::<Result<Dims>>()
        };
        let (shape, strides) = (dims()?, dims()?);
        let offset = offset.saturating_add(records.integer()? as usize);
        // There were no scalars yet: a tensor without dimensions was empty.
        let layout = if rank == 0 {
            Layout::contiguous(&[0])
        } else {
            Layout {
                shape,
                strides,
                offset,
            }
        };
        tensors.insert(
            label(&header, key)?,
            Rebuilt {
                tensor: Tensor::stored(storage, dtype, layout)?,
                device,
            },
        );
    }
    Ok(tensors)
}
