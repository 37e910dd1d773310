//! A model in several files, with or without the `*.index.json` that says which supplies each key.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
use serde::Deserialize;

use super::checkpoint::{Checkpoint, Values, check_tensor_count};
use super::folder::Folder;
use crate::error::{Result, bail};
use crate::io::{Blob, Entries, read_json};
use crate::text;

type Open<'a> = &'a (dyn Fn(&Blob) -> Result<Checkpoint> + Sync);

#[derive(Deserialize)]
struct Index {
    #[serde(default)]
    weight_map: Entries<String>,
}

/// A key that the index does not list counts too, as it does for `from_pretrained`.
pub fn open_index(index: &Blob, folder: &dyn Folder, open: Open<'_>) -> Result<Checkpoint> {
    let Entries(mut weight_map) = read_json::<Index>(index)?.weight_map;
    if weight_map.is_empty() {
        bail!(
            Unsupported,
            "JSON without a `weight_map`, so neither weights nor a shard index; open the model's folder"
        );
    }
    check_tensor_count(weight_map.len())?;
    for (_, file) in &mut weight_map {
        normalize(file);
    }
    let mut file_of_key = HashMap::default();
    let mut keys_of_file = BTreeMap::<&str, Vec<&str>>::new();
    for (key, file) in &weight_map {
        match file_of_key.insert(key.as_str(), file.as_str()) {
            Some(other) if other != file => bail!(
                Damaged,
                "the index lists {key} twice, in {other} and in {file}; remove one"
            ),
            _ => keys_of_file.entry(file).or_default().push(key),
        }
    }
    let files: Vec<_> = keys_of_file.keys().copied().collect();
    let mut whole = join(&files, folder, open, |file, shard| {
        let held: HashSet<&str> = shard.tensors.iter().map(|stored| &*stored.key).collect();
        if let Some(key) = keys_of_file[file].iter().find(|key| !held.contains(*key)) {
            bail!(
                Damaged,
                "the index puts {key} in {file}, which lacks it; the two are from different saves"
            );
        }
        shard.tensors.retain(|stored| {
            file_of_key
                .get(&*stored.key)
                .is_none_or(|&listed| listed == file)
        });
        Ok(())
    })?;
    whole.files.extend(index.path().map(Into::into));
    Ok(whole)
}

pub fn open_set(files: &[&str], folder: &dyn Folder, open: Open<'_>) -> Result<Checkpoint> {
    join(files, folder, open, |_, _| Ok(()))
}

/// `select` leaves in each shard what it is to supply.
fn join(
    files: &[&str],
    folder: &dyn Folder,
    open: Open<'_>,
    select: impl Fn(&str, &mut Checkpoint) -> Result<()>,
) -> Result<Checkpoint> {
    let mut whole = Checkpoint::default();
    let mut metadata = BTreeMap::new();
    folder.open_each(
        files,
        0,
        |file| open(&file),
        |file, mut shard| {
            select(file, &mut shard)?;
            whole.tensors.append(&mut shard.tensors);
            check_tensor_count(whole.tensors.len())?;
            whole.subclasses.append(&mut shard.subclasses);
            whole.files.append(&mut shard.files);
            whole.size += shard.size;
            whole.format = format!("{} in {}", shard.format, text::count(files.len(), "shard"));
            if let Values::Metadata(own) = shard.values {
                for (name, value) in own {
                    metadata.entry(name).or_insert(value);
                }
            }
            Ok(())
        },
    )?;
    whole.values = Values::Metadata(metadata);
    Ok(whole)
}

/// Gives `./a` and `.//a` one spelling, so that a shard is opened once.
fn normalize(path: &mut String) {
    if path.contains('/') && !path.starts_with('/') {
        *path = text::join(
            path.split('/').filter(|part| !["", "."].contains(part)),
            "/",
        );
    }
}
