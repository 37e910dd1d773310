//! What the names of a model's files say.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::Regex;

use crate::error::{Result, bail};
use crate::text;

pub const CONFIG: &str = "config.json";
pub const DCP_METADATA: &str = ".metadata";

const WEIGHT_EXTENSIONS: [&str; 9] = [
    "safetensors",
    "bin",
    "pt",
    "pth",
    "ckpt",
    "pt2",
    "nemo",
    "pkl",
    "tar",
];
const NOT_WEIGHTS: [&str; 10] = [
    "training_args",
    "optim_",
    "extra_state",
    "optimizer",
    "scheduler",
    "rng_state",
    "scaler",
    "random_states",
    "openvino_",
    "tokenizer",
];

static SHARD: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^(?<start>.*?)(?<number>[0-9]{1,9})-of-(?<total>[0-9]{1,9})(?<end>.*)$")
        .expect("a valid pattern")
});

/// Files named as `model-00001-of-00003.safetensors` is, which differ only in their number.
#[derive(Clone)]
pub struct ShardSet {
    pub folder: String,
    /// What a single file would be called, with its folder.
    pub joined_path: String,
    total: u32,
    files: BTreeMap<u32, String>,
}

pub fn folder_of(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(folder, _)| folder)
}

pub fn file_of(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, file)| file)
}

pub fn has_weight_extension(path: &str) -> bool {
    path.rsplit_once('.')
        .is_some_and(|(_, extension)| WEIGHT_EXTENSIONS.contains(&extension))
}

/// Whether a file is text or metadata, of which no reader wants just a part.
#[cfg(feature = "hub")]
pub fn is_read_whole(path: &str) -> bool {
    [
        ".json",
        ".txt",
        ".model",
        ".jinja",
        ".tiktoken",
        DCP_METADATA,
    ]
    .iter()
    .any(|ending| path.ends_with(ending))
}

/// Where a path goes on past what its name shows to be an archive, as in `agent.zip/policy.pth`.
pub fn split_at_archive(path: &str) -> Option<(&str, &str)> {
    let ends = [".zip/", ".tar/", ".gz/", ".tgz/", ".nemo/"]
        .map(|ending| Some(path.find(ending)? + ending.len()));
    let (archive, member) = path.split_at(ends.into_iter().flatten().min()?);
    Some((archive.trim_end_matches('/'), member)).filter(|_| !member.is_empty())
}

pub fn is_index(path: &str) -> bool {
    path.ends_with(".json") && path.contains(".index.")
}

pub fn is_shard(path: &str) -> bool {
    path.contains("-of-") && SHARD.is_match(file_of(path))
}

pub fn without_shard_number(name: &str) -> String {
    SHARD.captures(name).map_or(name.into(), |parts| {
        [parts["start"].trim_end_matches(['-', '_']), &parts["end"]].concat()
    })
}

pub fn is_training_state(path: &str) -> bool {
    NOT_WEIGHTS
        .iter()
        .any(|stem| file_of(path).starts_with(stem))
}

/// Whether a file may hold a model's weights, or list them.
pub fn is_weights(path: &str) -> bool {
    let name = file_of(path);
    let is_other = name.starts_with('.') || is_training_state(name);
    name == DCP_METADATA || (!is_other && (is_index(name) || has_weight_extension(name)))
}

/// The same for every format of one model: `pytorch_model.bin` and
/// `model.safetensors.index.json` give `model`, and `model.fp16.bin` gives `model.fp16`.
pub fn model_name(path: &str) -> String {
    let is_format =
        |part: &&str| WEIGHT_EXTENSIONS.contains(part) || ["index", "json"].contains(part);
    let parts = file_of(path).split('.').filter(|part| !is_format(part));
    let name = text::join(parts, ".");
    match name.strip_prefix("pytorch_model") {
        Some(variant) => format!("model{variant}"),
        None => name,
    }
}

impl ShardSet {
    pub fn gather<'a>(paths: impl IntoIterator<Item = &'a str>) -> Vec<Self> {
        let mut sets = BTreeMap::new();
        for path in paths {
            let (folder, file) = (folder_of(path), file_of(path));
            let Some(parts) = SHARD.captures(file) else {
                continue;
            };
            let [number, total] =
                ["number", "total"].map(|name| parts[name].parse().expect("nine digits at most"));
            let folder_prefix = &path[..path.len() - file.len()];
            let joined_path = folder_prefix.to_owned() + &without_shard_number(file);
            let set = sets
                .entry((joined_path.clone(), total))
                .or_insert_with(|| Self {
                    folder: folder.into(),
                    joined_path,
                    total,
                    files: BTreeMap::new(),
                });
            set.files.insert(number, file.into());
        }
        sets.into_values().collect()
    }

    /// The name of one of them, with its folder.
    pub fn example(&self) -> String {
        let first = self.files.values().next().expect("a set has a file");
        let folder_len = self.joined_path.len() - file_of(&self.joined_path).len();
        [&self.joined_path[..folder_len], first].concat()
    }

    /// The names within the set's folder, in order, unless one is missing. Some sets have a
    /// number 0 beside 1 to N.
    pub fn files(&self) -> Result<Vec<&str>> {
        if let Some(missing) = (1..=self.total).find(|number| !self.files.contains_key(number)) {
            bail!(
                Damaged,
                "the shards are incomplete: number {missing} of {} is missing beside {}; download it too",
                self.total,
                self.example()
            );
        }
        Ok(self.files.values().map(String::as_str).collect())
    }
}
