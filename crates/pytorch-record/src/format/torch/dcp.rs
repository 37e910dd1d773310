//! Distributed checkpoints: `.metadata` says which boxes of each tensor lie in which rank's file.

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};

use foldhash::{HashMap, HashSet};
use regex::Regex;

use super::names;
use super::stream::Records;
use crate::error::{Error, Result, bail, error};
use crate::format::checkpoint::{Checkpoint, Stored, Values, check_tensor_count};
use crate::format::container;
use crate::format::folder::Folder;
use crate::format::folder::names::DCP_METADATA;
use crate::format::pickle::{Pickle, Value};
use crate::format::ranks::Numbered;
use crate::format::ranks::counters::{COUNTERS, check_one_counter};
use crate::io::Blob;
use crate::key::Key;
use crate::tensor::layout::{Block, check_shape};
use crate::tensor::{DType, Dims, Tensor, Tile, covers_once};
use crate::{limits, text};

/// The bytes of each chunk.
type Chunks = HashMap<ChunkId, Blob>;

#[derive(PartialEq, Eq, Hash)]
struct ChunkId {
    key: String,
    /// Items that are not tensors have none.
    corner: Option<Dims>,
}

/// A tensor as all metadata files together describe it.
struct Described {
    dtype: DType,
    shape: Dims,
    /// Of replicas, only the first.
    tiles: Vec<Tile>,
    corners: HashSet<Dims>,
}

#[derive(Default)]
struct Gathered {
    tensors: Vec<(String, Described)>,
    positions: HashMap<String, usize>,
    others: Vec<(String, Blob)>,
    branches: BTreeSet<String>,
    data_files: Vec<Blob>,
}

pub fn open(folder: Arc<dyn Folder>) -> Result<Checkpoint> {
    open_with(folder, &[DCP_METADATA])
}

/// Without collectives, each rank writes a metadata file that lists only its own chunks.
pub fn open_without_collectives(
    folder: &Arc<dyn Folder>,
    names: &[String],
) -> Result<Option<Checkpoint>> {
    static METADATA: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"^__(?<rank>[0-9]+)\.metadata$").expect("a valid pattern"));
    static DATA: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"^__(?<rank>[0-9]+)_0\.distcp$").expect("a valid pattern"));
    let Some(set) = Numbered::gather(names, &METADATA).pop() else {
        return Ok(None);
    };
    set.check_complete(
        Numbered::gather(names, &DATA)
            .pop()
            .map_or(0, |data| data.0.len()),
    )?;
    open_with(folder.clone(), &Vec::from_iter(set.0.into_values())).map(Some)
}

fn open_with(folder: Arc<dyn Folder>, metadata: &[&str]) -> Result<Checkpoint> {
    let (mut gathered, mut files) = (Gathered::default(), Vec::new());
    let read = |file: Blob| Ok((Records::new(&file).pickle()?, file));
    folder.open_each(metadata, limits::OPEN_FILES, read, |_, (pickle, file)| {
        files.extend(file.path().map(Into::into));
        gathered.add(&pickle, &*folder)
    })?;
    let Gathered {
        tensors,
        others,
        branches,
        data_files,
        ..
    } = gathered;
    files.extend(data_files.iter().filter_map(Blob::path).map(Into::into));
    let gap = match metadata {
        [DCP_METADATA] => "as when a rank's save did not finish".into(),
        _ => format!(
            "so the files of rank {} and any later ones are missing, or some are left from a save by more ranks",
            metadata.len()
        ),
    };
    let stored = |(key, described): (String, Described)| Stored {
        key: key.into(),
        tensor: described.assembled(&gap),
        device: None,
    };
    Ok(Checkpoint {
        format: format!(
            "distributed checkpoint in {}",
            text::count(data_files.len(), "file")
        ),
        size: data_files.iter().map(|file| file.len).sum(),
        tensors: tensors.into_iter().map(stored).collect(),
        branches: branches.into_iter().collect(),
        values: Values::Saved(others),
        folder: Some(folder),
        files,
        ..Checkpoint::default()
    })
}

impl Gathered {
    fn add(&mut self, pickle: &Pickle, folder: &dyn Folder) -> Result<()> {
        let section = |name| {
            pickle
                .attribute(pickle.root, name)
                .and_then(|dict| pickle.items(dict))
        };
        let (items, places) = section("state_dict_metadata")
            .zip(section("storage_data"))
            .ok_or_else(corrupt)?;
        check_tensor_count(items.len())?;
        let (mut chunks, mut files) =
            locate_chunks(pickle, &places, folder, self.data_files.len())?;
        self.data_files.append(&mut files);
        for &(key, item) in &*items {
            let key = pickle.text(key).ok_or_else(corrupt)?.into_owned();
            let known = self.positions.get(&key).copied();
            if pickle.attribute(item, "chunks").is_some() {
                let described = describe(pickle, &key, item, &mut chunks)
                    .map_err(|error| error.within(&key))?;
                match known.and_then(|position| self.tensors.get_mut(position)) {
                    Some((_, earlier)) => {
                        earlier.add(described).map_err(|error| error.within(&key))?
                    }
                    None => {
                        self.positions.insert(key.clone(), self.tensors.len());
                        self.tensors.push((key, described));
                    }
                }
            } else if let Some(blob) = chunks.remove(&ChunkId {
                key: key.clone(),
                corner: None,
            }) {
                if known.is_none() {
                    self.positions.insert(key.clone(), usize::MAX);
                    self.others.push((key, blob));
                } else if COUNTERS.contains(&key.as_str())
                    && let Some((_, first)) = self.others.iter().find(|(other, _)| *other == key)
                {
                    check_one_counter(&key, &container::open(first)?, &container::open(&blob)?)?;
                }
            }
        }
        self.branches.extend(branches(
            pickle,
            &section("planner_data").unwrap_or_default(),
        ));
        check_tensor_count(self.tensors.len())
    }
}

impl Described {
    fn add(&mut self, other: Self) -> Result<()> {
        if (other.dtype, &other.shape) != (self.dtype, &self.shape) {
            bail!(
                Damaged,
                "the ranks disagree on its shape or dtype, so their files are not from one save"
            );
        }
        self.tiles.extend(
            other
                .tiles
                .into_iter()
                .filter(|tile| self.corners.insert(tile.place.corner.clone())),
        );
        Ok(())
    }

    fn assembled(self, cause_of_gaps: &str) -> Tensor {
        let Self {
            dtype,
            shape,
            tiles,
            ..
        } = self;
        if !covers_once(&shape, &tiles) {
            let error = error!(
                Damaged,
                "its chunks overlap or leave gaps in {shape:?}, {cause_of_gaps}"
            );
            return Tensor::unreadable(dtype, &shape, error);
        }
        Tensor::tiled(dtype, &shape, tiles)
    }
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
    already_open: usize,
) -> Result<(Chunks, Vec<Blob>)> {
    let text = |object, name| {
        pickle
            .attribute(object, name)
            .and_then(|text| pickle.text(text))
            .filter(|text| text.len() <= limits::RENAMED_KEY_BYTES)
            .ok_or_else(corrupt)
    };
    let names = places
        .iter()
        .map(|&(_, place)| text(place, "relative_path"));
    let names = names.collect::<Result<BTreeSet<_>>>()?;
    let mut files = HashMap::default();
    folder.open_each(
        &Vec::from_iter(names.iter().map(|name| &**name)),
        already_open,
        Ok,
        |name, file| {
            files.insert(name.to_owned(), file);
            Ok(())
        },
    )?;
    let mut chunks = Chunks::default();
    for &(index, place) in places {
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
        let blob = files[&*file]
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

fn describe(pickle: &Pickle, key: &str, item: Value, chunks: &mut Chunks) -> Result<Described> {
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
    let corners = tiles.iter().map(|tile| tile.place.corner.clone()).collect();
    Ok(Described {
        dtype,
        shape,
        tiles,
        corners,
    })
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
