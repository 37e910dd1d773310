//! Which of a folder's files hold the model, as `from_pretrained` decides it.

use serde::Deserialize;

use super::names::{self, CONFIG, DCP_METADATA, ShardSet};
use super::{Folder, Presence, check_name};
use crate::error::{Error, Result, bail, error};
use crate::io::read_config;
use crate::{limits, text};

const DIFFUSERS_MODEL: &str = "diffusion_pytorch_model";
const STANDARD_MODELS: [&str; 3] = ["model", "adapter_model", DIFFUSERS_MODEL];
const NAMED_WEIGHTS: &str = "transformers_weights";

pub enum Weights {
    /// A checkpoint or an index.
    File(String),
    /// Shards without an index.
    Shards(ShardSet),
}

struct Candidate {
    weights: Weights,
    /// What a user would add to the folder's path to name it.
    path: String,
    /// The same for each format of one model.
    model: String,
    standing: Standing,
    preference: Preference,
}

/// Only the models of the best standing count.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    /// What `from_pretrained` looks for.
    Standard,
    /// Such as `model.fp16.safetensors`, which `from_pretrained` reads only on request.
    Variant,
    Other,
}

/// Orders the formats of one model, the best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Preference {
    presence: Presence,
    is_unknown_to_transformers: bool,
    lacks_index: bool,
    format: Format,
    /// Transformers reads a single file before an index, and diffusers an index first.
    is_second_choice: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Format {
    Safetensors,
    Bin,
    Other,
}

/// Whether `from_pretrained` would find weights among these files.
pub fn has_standard_weights(names: &[String]) -> bool {
    let is_standard = |name: &String| {
        let model = names::model_name(&names::without_shard_number(name));
        !name.contains('/')
            && names::is_weights(name)
            && (STANDARD_MODELS.contains(&model.as_str()) || name == DCP_METADATA)
    };
    names.iter().any(is_standard)
}

pub fn choose(folder: &dyn Folder, names: &[String]) -> Result<Weights> {
    if let Some(named) = named_by_config(folder, names).map_err(|error| error.within(CONFIG))? {
        return Ok(Weights::File(named));
    }
    let mut best = best_of_each_model(candidates(folder, names)?);
    let paths = text::join(best.iter().map(|candidate| &candidate.path), ", ");
    match &best[..] {
        [] => Err(no_weights(names)),
        [only] if folder.is_whole() || only.standing == Standing::Standard => {
            Ok(best.remove(0).weights)
        }
        [_] => bail!(
            Hub,
            "the Hub is out of reach, and the cache holds only a part of the repository; to load that part, add it to the path: {paths}"
        ),
        _ => bail!(
            Usage,
            "it holds several sets of weights; add one of these to the path: {paths}"
        ),
    }
}

fn named_by_config(folder: &dyn Folder, names: &[String]) -> Result<Option<String>> {
    #[derive(Deserialize)]
    struct Config {
        transformers_weights: Option<String>,
    }
    let could_be_named = |name: &String| {
        name.contains(".safetensors")
            && !name.contains('/')
            && !name.starts_with("model.")
            && !names::is_shard(name)
    };
    let matters = match folder.presence(CONFIG)? {
        Presence::AtHand => true,
        Presence::OutOfReach => folder.is_whole() && names.iter().any(could_be_named),
        Presence::Absent => false,
    };
    if !matters {
        return Ok(None);
    }
    // Any tool may have written a file of this name, so it must parse only if it has the entry.
    let config = folder.open(CONFIG, true)?;
    if !String::from_utf8_lossy(&config.head(limits::TEXT_FILE)?).contains(NAMED_WEIGHTS) {
        return Ok(None);
    }
    let named = read_config::<Config>(&config)?.transformers_weights;
    if let Some(name) = &named {
        let checked = check_name(name).and_then(|()| folder.check_links(name));
        checked.map_err(|error| error.within(format_args!("{NAMED_WEIGHTS} = {name}")))?;
    }
    Ok(named)
}

fn candidates(folder: &dyn Folder, names: &[String]) -> Result<Vec<Candidate>> {
    let weights = names
        .iter()
        .map(String::as_str)
        .filter(|name| names::is_weights(name));
    let (shards, files): (Vec<_>, Vec<_>) = weights.partition(|path| names::is_shard(path));
    let mut candidates = Vec::new();
    for &path in &files {
        candidates.push(Candidate::new(
            Weights::File(path.into()),
            folder.presence(path)?,
        ));
    }
    for set in ShardSet::gather(shards) {
        let presence = folder.presence(&set.example())?;
        let neighbours = files
            .iter()
            .filter(|file| names::folder_of(file) == set.folder);
        let shards = Candidate::new(Weights::Shards(set.clone()), presence);
        // An index may call its shards anything, but only its own model's have a standard name.
        let stands_for_them = |file: &str| {
            let is_of_their_model = names::model_name(file) == names::model_name(&set.joined_path);
            names::is_index(file) && (is_of_their_model || shards.standing == Standing::Other)
        };
        if !neighbours.copied().any(stands_for_them) {
            candidates.push(shards);
        }
    }
    Ok(candidates)
}

/// Sorted by path. Formats that nothing tells apart are all kept.
fn best_of_each_model(mut candidates: Vec<Candidate>) -> Vec<Candidate> {
    let standing = candidates.iter().map(|candidate| candidate.standing).min();
    candidates.retain(|candidate| Some(candidate.standing) == standing);
    let mut best = Vec::new();
    for formats in text::group_by(candidates, |candidate| candidate.model.clone()) {
        let preference = formats.iter().map(|format| format.preference).min();
        best.extend(
            formats
                .into_iter()
                .filter(|format| Some(format.preference) == preference),
        );
    }
    best.sort_by(|a, b| a.path.cmp(&b.path));
    best
}

impl Candidate {
    fn new(weights: Weights, presence: Presence) -> Self {
        let (path, joined_path) = match &weights {
            Weights::File(path) => (path.clone(), path),
            Weights::Shards(set) if set.folder.is_empty() => (set.example(), &set.joined_path),
            Weights::Shards(set) => (set.folder.clone(), &set.joined_path),
        };
        let (folder, model) = (
            names::folder_of(joined_path),
            names::model_name(joined_path),
        );
        let stem = model.split('.').next().unwrap_or_default();
        let standing = match STANDARD_MODELS.contains(&stem) && folder.is_empty() {
            true if stem == model => Standing::Standard,
            true => Standing::Variant,
            false if path == DCP_METADATA => Standing::Standard,
            false => Standing::Other,
        };
        let format = match names::file_of(joined_path) {
            name if name.contains(".safetensors") => Format::Safetensors,
            name if name.contains("pytorch_model") || name.starts_with("adapter_model.bin") => {
                Format::Bin
            }
            _ => Format::Other,
        };
        let preference = Preference {
            presence,
            is_unknown_to_transformers: format == Format::Other,
            lacks_index: matches!(weights, Weights::Shards(_)),
            format,
            is_second_choice: names::is_index(&path) != (stem == DIFFUSERS_MODEL),
        };
        let model = format!("{folder}/{model}");
        Self {
            weights,
            path,
            model,
            standing,
            preference,
        }
    }
}

fn no_weights(names: &[String]) -> Error {
    if names.is_empty() {
        return error!(Unsupported, "the folder is empty");
    }
    if names.iter().any(|name| name.ends_with(".distcp")) {
        return error!(
            Damaged,
            "the distributed checkpoint's hidden file .metadata is missing; copy it too"
        );
    }
    error!(
        Unsupported,
        "no PyTorch or safetensors weights are among its files: {}",
        text::list(names)
    )
}
