//! Distributed checkpoints: `.metadata` says which boxes of each tensor lie in which rank's file.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;

use super::names;
use super::stream::Records;
use crate::error::{Error, Result, bail, error};
use crate::format::checkpoint::{Checkpoint, Stored, Values, check_tensor_count};
use crate::format::container;
use crate::format::folder::Folder;
use crate::format::folder::names::DCP_METADATA;
use crate::format::pickle::{Pickle, Value};
use crate::io::Blob;
use crate::key::Key;
use crate::tensor::layout::{Block, check_shape};
use crate::tensor::{Dims, Tensor, Tile, covers_once};
use crate::{limits, text};

/// The bytes of each chunk.
type Chunks = HashMap<ChunkId, Blob>;

#[derive(PartialEq, Eq, Hash)]
struct ChunkId {
    key: String,
    /// Items that are not tensors have none.
    corner: Option<Dims>,
}

pub fn open(folder: Arc<dyn Folder>) -> Result<Checkpoint> {
    let metadata = folder.open(DCP_METADATA, false)?;
    let pickle = Records::new(&metadata).pickle()?;
    let section = |name| {
        pickle
            .attribute(pickle.root, name)
            .and_then(|dict| pickle.items(dict))
    };
    let (items, places) = section("state_dict_metadata")
        .zip(section("storage_data"))
        .ok_or_else(corrupt)?;
    check_tensor_count(items.len())?;
    let (mut chunks, files) = locate_chunks(&pickle, &places, &*folder)?;
    let format = format!(
        "distributed checkpoint in {}",
        text::count(files.len(), "file")
    );
    let mut checkpoint = Checkpoint {
        format,
        size: files.iter().map(|file| file.len).sum(),
        files: files
            .iter()
            .chain([&metadata])
            .filter_map(Blob::path)
            .map(Into::into)
            .collect(),
        folder: Some(folder),
        ..Checkpoint::default()
    };
    let mut others = Vec::new();
    for &(key, item) in &*items {
        let key = pickle.text(key).ok_or_else(corrupt)?;
        if pickle.attribute(item, "chunks").is_some() {
            let tensor =
                assemble(&pickle, &key, item, &mut chunks).map_err(|error| error.within(&key))?;
            checkpoint.tensors.push(Stored {
                key: key.into(),
                tensor,
                device: None,
            });
        } else if let Some(blob) = chunks.remove(&ChunkId {
            key: key.to_string(),
            corner: None,
        }) {
            others.push((key.into(), blob));
        }
    }
    checkpoint.values = Values::Saved(others);
    checkpoint.branches = branches(&pickle, &section("planner_data").unwrap_or_default());
    Ok(checkpoint)
}

fn corrupt() -> Error {
    error!(
        Damaged,
        "corrupt distributed checkpoint: its metadata is not what torch writes"
    )
}

/// Also gives the files that they lie in.
fn locate_chunks(
    pickle: &Pickle,
    places: &[(Value, Value)],
    folder: &dyn Folder,
) -> Result<(Chunks, Vec<Blob>)> {
    let (mut chunks, mut files) = (Chunks::default(), HashMap::<Cow<'_, str>, Blob>::default());
    for &(index, place) in places {
        let text = |object, name| {
            pickle
                .attribute(object, name)
                .and_then(|text| pickle.text(text))
                .filter(|text| text.len() <= limits::RENAMED_KEY_BYTES)
                .ok_or_else(corrupt)
        };
        let size = |name| {
            pickle
                .attribute(place, name)
                .and_then(Value::size)
                .ok_or_else(corrupt)
        };
        let transforms = pickle
            .attribute(place, "transform_descriptors")
            .and_then(|list| pickle.sequence(list));
        if transforms.is_some_and(|list| !list.is_empty()) {
            bail!(
                Unsupported,
                "its chunks are compressed or encoded by an extension; save it without one"
            );
        }
        let file = text(place, "relative_path")?;
        if !files.contains_key(&file) {
            files.insert(
                file.clone(),
                folder.open_named(&file, files.len() < limits::OPEN_FILES)?,
            );
        }
        let blob = files[&file]
            .slice(size("offset")? as u64, size("length")? as u64)
            .map_err(|error| error.within(&file))?;
        let corner = pickle
            .attribute(index, "offset")
            .and_then(|corner| names::dims(pickle, corner));
        let key = text(index, "fqn")?.into();
        chunks.insert(ChunkId { key, corner }, blob);
    }
    Ok((chunks, files.into_values().collect()))
}

fn assemble(pickle: &Pickle, key: &str, item: Value, chunks: &mut Chunks) -> Result<Tensor> {
    let dims = |object, name| {
        pickle
            .attribute(object, name)
            .and_then(|dims| names::dims(pickle, dims))
            .ok_or_else(corrupt)
    };
    let shape = dims(item, "size")?;
    check_shape(&shape)?;
    let properties = pickle.attribute(item, "properties").ok_or_else(corrupt)?;
    let first_field = || pickle.sequence(pickle.state(properties)?)?.first().copied();
    let dtype = names::dtype(
        pickle,
        first_field()
            .or_else(|| pickle.attribute(properties, "dtype"))
            .ok_or_else(corrupt)?,
    )?;
    let mut tiles = Vec::new();
    let listed = pickle
        .attribute(item, "chunks")
        .and_then(|chunks| pickle.sequence(chunks));
    for &chunk in listed.ok_or_else(corrupt)? {
        let block = Block {
            corner: dims(chunk, "offsets")?,
            shape: dims(chunk, "sizes")?,
        };
        if block.shape.contains(&0) {
            continue;
        }
        let is_inside = |dim: usize| {
            block.corner[dim]
                .checked_add(block.shape[dim])
                .is_some_and(|end| end <= shape[dim])
        };
        if [block.corner.len(), block.shape.len()] != [shape.len(); 2]
            || !(0..shape.len()).all(is_inside)
        {
            return Err(corrupt());
        }
        let blob = chunks
            .remove(&ChunkId {
                key: key.into(),
                corner: Some(block.corner.clone()),
            })
            .ok_or_else(corrupt)?;
        let tensor = Tensor::unopened(dtype, &block.shape, blob, open_chunk);
        tiles.push(Tile {
            place: block,
            tensor,
        });
    }
    if !covers_once(&shape, &tiles) {
        let error = error!(
            Damaged,
            "its chunks overlap or leave gaps in {shape:?}, as when a rank's save did not finish"
        );
        return Ok(Tensor::unreadable(dtype, &shape, error));
    }
    Ok(Tensor::tiled(dtype, &shape, tiles))
}

/// A chunk is a whole `torch.save` file. It is opened only if it is needed, so a rank leaves other
/// ranks' alone.
fn open_chunk(file: &Blob) -> Result<Tensor> {
    let opened = container::open(file);
    file.input.check_unchanged()?;
    match &opened?.tensors[..] {
        [only] => Ok(only.tensor.clone()),
        _ => Err(corrupt()),
    }
}

/// The planner remembers each key's path through the nested dicts that were saved.
fn branches(pickle: &Pickle, paths: &[(Value, Value)]) -> Vec<String> {
    const MOST_LEVELS: usize = 4;
    const MOST_LABEL_BYTES: usize = 256;
    let mut branches = BTreeSet::new();
    for &(_, path) in paths {
        let Some([parents @ .., _]) = pickle.sequence(path) else {
            continue;
        };
        let labels = parents
            .iter()
            .take(MOST_LEVELS)
            .filter_map(|&parent| pickle.label(parent));
        let mut key = String::new();
        for label in labels.take_while(|label| label.len() < MOST_LABEL_BYTES) {
            key = Key(&key).child(&label);
            branches.insert(key.clone());
        }
    }
    branches.into_iter().collect()
}
