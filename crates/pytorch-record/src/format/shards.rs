//! A Hugging Face `*.index.json`, which says which file supplies each key.

use foldhash::{HashMap, HashSet};
use serde::Deserialize;

use super::folder::{Folder, open_named};
use super::{Checkpoint, Nesting, check_tensor_count, open_blob};
use crate::error::{Result, bail};
use crate::io::{Blob, Entries, read_json};
use crate::{limits, text};

#[derive(Deserialize)]
struct Index {
    #[serde(default)]
    weight_map: Entries<String>,
}

pub fn open(index: &Blob, folder: &dyn Folder) -> Result<Checkpoint> {
    let Index {
        weight_map: Entries(weight_map),
    } = read_json(index)?;
    if weight_map.is_empty() {
        bail!(
            Unsupported,
            "JSON without a `weight_map`, so neither weights nor a shard index; open the model's folder"
        );
    }
    check_tensor_count(weight_map.len())?;
    let mut files = HashMap::default();
    for (key, file) in &weight_map {
        if let Some(other) = files.insert(key, file).filter(|&other| other != file) {
            bail!(
                Damaged,
                "the index lists {key} twice, in {other} and in {file}; remove one"
            );
        }
    }
    let mut shards = text::group_by(&weight_map, |(_, file)| file.as_str());
    shards.sort_by_key(|entries| &entries[0].1);
    let mut whole = Checkpoint::default();
    for (number, entries) in shards.iter().enumerate() {
        let file = &entries[0].1;
        let blob = open_named(folder, file, number < limits::OPEN_FILES)?;
        let shard =
            open_blob(&blob, Nesting::outermost(&blob)).map_err(|error| error.within(file))?;
        let held: HashSet<&str> = shard.tensors.iter().map(|stored| &*stored.key).collect();
        if let Some((key, _)) = entries.iter().find(|(key, _)| !held.contains(key.as_str())) {
            bail!(
                Damaged,
                "the index puts {key} in {file}, which lacks it; the two are from different saves"
            );
        }
        let listed: HashSet<&str> = entries.iter().map(|(key, _)| key.as_str()).collect();
        whole.tensors.extend(
            shard
                .tensors
                .iter()
                .filter(|stored| listed.contains(&*stored.key))
                .cloned(),
        );
        whole.size += blob.len;
        whole.format = format!("{} in {}", shard.format, text::count(shards.len(), "shard"));
    }
    Ok(whole)
}
