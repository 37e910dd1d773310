//! Files that each rank wrote with `torch.save` of its `DTensor`s, as with FSDP2.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;
use std::sync::{Arc, LazyLock};

use foldhash::{HashMap, HashSet};
use regex::Regex;

use super::counters;
use super::files::{Numbered, agreed, joined, open_part};
use crate::error::{Error, Result, bail, error};
use crate::format::checkpoint::{Checkpoint, Stored};
use crate::format::folder::{Folder, Subfolder, names};
use crate::format::torch::dtensor::Share;
use crate::key::Key;
use crate::tensor::{Tensor, Tile, covers_once};
use crate::text;

/// A tensor as the ranks have it.
struct Gathered {
    /// Of the first rank that has it.
    first: Stored,
    /// Empty for a plain tensor, which every rank has whole.
    shares: Vec<(Result<Share>, Tensor)>,
    /// Each rank's plain tensor.
    copies: Vec<Tensor>,
}

pub fn open(folder: &Arc<dyn Folder>, names: &[String]) -> Result<Option<Checkpoint>> {
    static NAMED: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?i)(?:rank|shard)[-_.]?(?<rank>[0-9]+)").expect("a valid pattern")
    });
    static LAST_NUMBER: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?<rank>[0-9]+)[^0-9/]*$").expect("a valid pattern"));
    let is_model = |name: &&String| {
        names::is_weights(name) && !names::is_index(name) && !name.ends_with(".safetensors")
    };
    let mut sets = Numbered::gather(names.iter().filter(is_model), &NAMED);
    let says_so = !sets.is_empty();
    if !says_so {
        sets = Numbered::gather(names.iter().filter(is_model), &LAST_NUMBER);
    }
    let set = match &sets[..] {
        [only] if says_so || only.0.len() > 1 => only,
        several if says_so => return refuse_several_saves(several).map(|()| None),
        _ => return Ok(None),
    };
    match open_part(&**folder, set.first(), false).map(|part| mesh_size(&part)) {
        // More files than ranks are numbered by something else, such as epochs.
        Ok(Some(ranks)) if says_so || set.0.len() <= ranks => {}
        Err(error) if says_so => return Err(error),
        _ if says_so && set.0.len() > 1 && set.first().to_lowercase().contains("rank") => bail!(
            Usage,
            "it holds a file for each of {} ranks, which do not say how they are cut. If they are slices, merge them with the tool that wrote them. Only if each is the whole model, add one to the path: {}",
            set.0.len(),
            set.first()
        ),
        _ => return Ok(None),
    }
    let mut parts = set.open(&**folder)?;
    set.check_complete(parts.iter().filter_map(mesh_size).max().unwrap_or(0))?;
    counters::check_one_save(&parts)?;
    let whole = joined("DTensors", parts.len(), &parts);
    let tensors = join(&mut parts, "the files are not from one save");
    let first = parts.swap_remove(0);
    let folder = Arc::new(Subfolder::new(
        folder.clone(),
        names::folder_of(set.first()),
    ));
    Ok(Some(Checkpoint {
        tensors,
        branches: first.branches,
        values: first.values,
        folder: Some(folder),
        ..whole
    }))
}

/// `None` without a `DTensor`.
fn mesh_size(part: &Checkpoint) -> Option<usize> {
    let shares = part
        .subclasses
        .iter()
        .filter_map(|subclass| subclass.share.as_ref());
    shares
        .map(|share| share.as_ref().map_or(1, |share| share.ranks))
        .max()
}

fn refuse_several_saves(sets: &[Numbered<'_>]) -> Result<()> {
    let folders: BTreeSet<_> = sets
        .iter()
        .map(|set| names::folder_of(set.first()))
        .collect();
    if folders.len() > 1 {
        bail!(
            Usage,
            "it holds the ranks' files of several saves; add one of these to the path: {}",
            text::list(folders)
        );
    }
    Ok(())
}

pub fn on_its_own(mut checkpoint: Checkpoint) -> Checkpoint {
    if checkpoint
        .subclasses
        .iter()
        .any(|subclass| subclass.share.is_some())
    {
        checkpoint.tensors = join(
            std::slice::from_mut(&mut checkpoint),
            "open the folder that holds the other ranks' files too",
        );
    }
    checkpoint
}

fn join(parts: &mut [Checkpoint], fix: &str) -> Vec<Stored> {
    let (mut all, mut positions) = (Vec::<Gathered>::new(), HashMap::default());
    for part in parts {
        let shares: HashMap<_, _> = part
            .subclasses
            .iter()
            .filter_map(|subclass| Some((subclass.key.as_str(), subclass.share.as_ref()?)))
            .collect();
        // A mesh has tensors of its own.
        let is_of_spec = |key: &str| {
            key.split_once("._spec.")
                .is_some_and(|(owner, _)| shares.contains_key(owner))
        };
        for mut stored in part
            .tensors
            .drain(..)
            .filter(|stored| !is_of_spec(&stored.key))
        {
            let share = stored
                .key
                .strip_suffix("._local_tensor")
                .and_then(|key| shares.get_key_value(key));
            if let Some((&key, _)) = share {
                stored.key = key.into();
            }
            let position = match positions.entry(stored.key.clone()) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(new) => {
                    all.push(Gathered {
                        first: stored.clone(),
                        shares: Vec::new(),
                        copies: Vec::new(),
                    });
                    *new.insert(all.len() - 1)
                }
            };
            match share {
                Some((_, &share)) => all[position].shares.push((share.clone(), stored.tensor)),
                None => all[position].copies.push(stored.tensor),
            }
        }
    }
    // Tied weights stay one tensor.
    let mut known = HashMap::default();
    let whole = |gathered: &'_ Gathered| {
        let tensor = if gathered.shares.is_empty() {
            gathered.plain()
        } else {
            gathered.assemble(fix)
        };
        Stored {
            tensor,
            ..gathered.first.clone()
        }
    };
    let mut tensors: Vec<Stored> = Vec::with_capacity(all.len());
    for gathered in &all {
        let identities: Vec<_> = gathered
            .shares
            .iter()
            .map(|(_, tensor)| tensor.identity())
            .collect();
        let first = *known.entry(identities).or_insert(tensors.len());
        tensors.push(
            match tensors
                .get(first)
                .filter(|_| gathered.shares.iter().any(|(_, tensor)| tensor.count() > 0))
            {
                Some(tied) => Stored {
                    key: gathered.first.key.clone(),
                    ..tied.clone()
                },
                None => whole(gathered),
            },
        );
    }
    tensors
}

impl Gathered {
    /// Ranks may differ in their statistics, counters and random states, but not in a weight.
    fn plain(&self) -> Tensor {
        let Stored { key, tensor, .. } = &self.first;
        let is_statistic = Key(key).leaf().starts_with("running_");
        if is_statistic || tensor.count() <= 1 || !tensor.dtype.is_float() {
            return tensor.clone();
        }
        agreed(
            &self.copies,
            "it is no DTensor, so every rank should hold the same values",
        )
        .unwrap_or_else(|error| Tensor::unreadable(tensor.dtype, tensor.shape(), error))
    }

    fn assemble(&self, fix: &str) -> Tensor {
        let (dtype, first) = (self.first.tensor.dtype, &self.shares[0].0);
        let shape = first
            .as_ref()
            .map_or(self.first.tensor.shape(), |share| &share.whole);
        match self.tiles(shape, fix) {
            Ok(tiles) => Tensor::tiled(dtype, shape, tiles),
            Err(error) => Tensor::unreadable(dtype, shape, error),
        }
    }

    /// Of replicas, the first counts.
    fn tiles(&self, shape: &[usize], fix: &str) -> Result<Vec<Tile>> {
        let (mut tiles, mut corners, mut ranks) = (Vec::new(), HashSet::default(), 0);
        for (share, tensor) in &self.shares {
            let share = share.as_ref().map_err(Error::clone)?;
            ranks = share.ranks;
            if share.place.count() == 0 {
                continue;
            }
            if share.whole[..] != *shape
                || tensor.shape() != &share.place.shape[..]
                || tensor.dtype != self.first.tensor.dtype
            {
                bail!(
                    Damaged,
                    "a rank holds {:?} {} of it, which is not its share of {shape:?}; {fix}",
                    tensor.shape(),
                    tensor.dtype
                );
            }
            if corners.insert(&share.place.corner) {
                tiles.push(Tile {
                    place: share.place.clone(),
                    tensor: tensor.clone(),
                });
            }
        }
        let missing = || {
            error!(
                Usage,
                "only the shard of {} out of {ranks} is here; {fix}",
                text::count(self.shares.len(), "rank")
            )
        };
        covers_once(shape, &tiles)
            .then_some(tiles)
            .ok_or_else(missing)
    }
}
