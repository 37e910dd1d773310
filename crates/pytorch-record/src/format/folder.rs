//! Folders: which file holds the weights, and that a name from a file never leads outside.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use super::torch::dcp;
use super::{Checkpoint, open_file, sniff};
use crate::error::{Result, bail, error, io_error};
use crate::io::Blob;
use crate::text;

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
const STANDARD_STEMS: [&str; 3] = ["model", "adapter_model", "diffusion_pytorch_model"];
const NOT_WEIGHTS: [&str; 8] = [
    "training_args",
    "optimizer",
    "scheduler",
    "rng_state",
    "scaler",
    "random_states",
    "openvino_",
    "tokenizer",
];

/// Named files, on disk, in an archive or on the Hub. Names use `/`.
pub trait Folder: Send + Sync {
    /// The files in the folder and, at least, in its direct subfolders.
    fn names(&self) -> Result<Vec<String>>;

    fn open(&self, name: &str, keep_open: bool) -> Result<Blob> {
        Blob::open(&self.path(name)?, keep_open)
    }

    fn head(&self, name: &str) -> Result<Vec<u8>> {
        self.open(name, false)?.head(sniff::HEAD_BYTES)
    }

    /// Where the file is on disk, after downloading it if need be.
    fn path(&self, _name: &str) -> Result<PathBuf> {
        bail!(Usage, "it is inside an archive; unpack that first")
    }

    /// Fails if a link leads from `name` out of the folder.
    fn check_links(&self, _name: &str) -> Result<()> {
        Ok(())
    }
}

pub struct LocalFolder(pub PathBuf);

pub struct Subfolder {
    parent: Arc<dyn Folder>,
    prefix: String,
}

/// Opens a file whose name comes from an index or other metadata.
pub fn open_named(folder: &dyn Folder, name: &str, keep_open: bool) -> Result<Blob> {
    let open = || {
        check_name(name)?;
        folder.check_links(name)?;
        folder.open(name, keep_open)
    };
    open().map_err(|error| error.within(name))
}

pub fn check_name(name: &str) -> Result<()> {
    let stays_inside = Path::new(name)
        .components()
        .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    if !stays_inside || name.contains(['\\', ':', '\0']) {
        bail!(
            Unsupported,
            "this name leads outside the checkpoint's folder, which is not allowed"
        );
    }
    Ok(())
}

pub fn open(folder: Arc<dyn Folder>) -> Result<Checkpoint> {
    let names = folder.names()?;
    let chosen = choose(&names)?;
    open_at(folder, chosen)
}

/// Opens one file of a folder, whose neighbours are then the files beside the weights.
pub fn open_at(folder: Arc<dyn Folder>, path: &str) -> Result<Checkpoint> {
    let (parent, name) = split(path);
    let folder: Arc<dyn Folder> = Arc::new(Subfolder::new(folder, parent));
    let opened = if name == dcp::METADATA {
        dcp::open(&*folder)
    } else {
        folder
            .open(name, true)
            .and_then(|blob| open_file(&blob, Some(folder.clone())))
    };
    Ok(Checkpoint {
        folder: Some(folder),
        ..opened.map_err(|error| error.within(path))?
    })
}

fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

pub fn has_weight_extension(path: &str) -> bool {
    path.rsplit_once('.')
        .is_some_and(|(_, extension)| WEIGHT_EXTENSIONS.contains(&extension))
}

pub fn is_index(path: &str) -> bool {
    path.ends_with(".json") && path.contains(".index.")
}

pub fn is_shard(path: &str) -> bool {
    split(path)
        .1
        .split_once("-of-")
        .is_some_and(|(before, _)| before.ends_with(|c: char| c.is_ascii_digit()))
}

pub fn is_training_state(path: &str) -> bool {
    NOT_WEIGHTS
        .iter()
        .any(|stem| split(path).1.starts_with(stem))
}

/// The same for every format of one model: `pytorch_model.bin` and `model.safetensors.index.json` give `model`.
fn model_name(path: &str) -> String {
    let (parent, name) = split(path);
    let is_format =
        |part: &&str| WEIGHT_EXTENSIONS.contains(part) || matches!(*part, "index" | "json");
    let name = if name.starts_with("pytorch_model") {
        &name["pytorch_".len()..]
    } else {
        name
    };
    format!(
        "{parent}/{}",
        text::join(name.split('.').filter(|part| !is_format(part)), ".")
    )
}

fn choose(names: &[String]) -> Result<&str> {
    let is_weights = |path: &&str| {
        let name = split(path).1;
        name == dcp::METADATA
            || !name.starts_with('.')
                && !is_training_state(name)
                && (is_index(name) || has_weight_extension(name))
    };
    let is_standard = |path: &&str| {
        let model = model_name(path);
        *path == dcp::METADATA
            || model
                .strip_prefix('/')
                .and_then(|name| name.split('.').next())
                .is_some_and(|stem| STANDARD_STEMS.contains(&stem))
    };
    let (shards, mut files): (Vec<_>, Vec<_>) = names
        .iter()
        .map(String::as_str)
        .filter(is_weights)
        .partition(|path| is_shard(path));
    if names.iter().any(|name| name == "data.pkl")
        && names.iter().any(|name| name.starts_with("data/"))
    {
        bail!(
            Unsupported,
            "this is a checkpoint that was unzipped; open the original file, or zip the folder again"
        );
    }
    if files.iter().any(is_standard) {
        files.retain(is_standard);
    } else if let Some(shard) = shards.iter().find(|shard| {
        !files
            .iter()
            .any(|file| is_index(file) && split(file).0 == split(shard).0)
    }) {
        bail!(
            Damaged,
            "{shard} is a shard, but the *.index.json that lists the shards is missing; download it too"
        );
    }
    // Among the formats of one model: an index before a single file, and safetensors before pickle.
    files.sort_by_key(|path| (!is_index(path), !path.contains(".safetensors"), *path));
    let mut choices = Vec::new();
    for formats in text::group_by(files, |path| model_name(path)) {
        let rank = |path: &str| (is_index(path), path.contains(".safetensors"));
        choices.extend(formats.iter().filter(|path| rank(path) == rank(formats[0])));
    }
    choices.sort_unstable();
    match choices[..] {
        [only] => Ok(only),
        [] if names.is_empty() => bail!(Unsupported, "the folder is empty"),
        [] if names.iter().any(|name| name.ends_with(".distcp")) => {
            bail!(
                Damaged,
                "the distributed checkpoint's hidden file .metadata is missing; copy it too"
            )
        }
        [] => bail!(
            Unsupported,
            "no PyTorch or safetensors weights are among its files: {}",
            text::list(names)
        ),
        _ => bail!(
            Usage,
            "it holds several sets of weights; add one of these to the path: {}",
            text::join(choices, ", ")
        ),
    }
}

impl Folder for LocalFolder {
    fn names(&self) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in self.0.read_dir().map_err(io_error)?.flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            if !entry.path().is_dir() {
                names.push(name);
            } else if !name.starts_with('.') {
                let files = entry
                    .path()
                    .read_dir()
                    .into_iter()
                    .flatten()
                    .flatten()
                    .filter(|inner| inner.path().is_file());
                names.extend(
                    files.map(|inner| format!("{name}/{}", inner.file_name().to_string_lossy())),
                );
            }
        }
        names.sort_unstable();
        Ok(names)
    }

    fn path(&self, name: &str) -> Result<PathBuf> {
        let path = self.0.join(name);
        path.exists().then_some(path).ok_or_else(|| {
            error!(
                Io,
                "missing from {}; download or copy it there",
                self.0.display()
            )
        })
    }

    fn check_links(&self, name: &str) -> Result<()> {
        let (root, target) = (
            self.0.canonicalize().map_err(io_error)?,
            self.path(name)?.canonicalize().map_err(io_error)?,
        );
        // The Hugging Face cache links each file of `snapshots/<commit>` to one in `blobs`.
        let cache = root
            .ancestors()
            .find(|folder| folder.ends_with("snapshots"))
            .and_then(Path::parent);
        let is_blob = |cache: &Path| {
            let link = self
                .0
                .join(name)
                .read_link()
                .map(|link| self.0.join(name).with_file_name(link));
            let folder = link
                .ok()
                .and_then(|link| link.parent()?.canonicalize().ok());
            folder.is_some() && folder == cache.join("blobs").canonicalize().ok()
        };
        if !target.starts_with(&root) && !cache.is_some_and(is_blob) {
            bail!(
                Unsupported,
                "a link leads outside the checkpoint's folder, which is not allowed; copy the file in"
            );
        }
        Ok(())
    }
}

impl Subfolder {
    pub fn new(parent: Arc<dyn Folder>, name: &str) -> Self {
        Self {
            parent,
            prefix: if name.is_empty() {
                String::new()
            } else {
                format!("{name}/")
            },
        }
    }

    fn full(&self, name: &str) -> String {
        [&self.prefix, name.trim_start_matches("./")].concat()
    }
}

impl Folder for Subfolder {
    fn names(&self) -> Result<Vec<String>> {
        Ok(self
            .parent
            .names()?
            .iter()
            .filter_map(|name| name.strip_prefix(&self.prefix))
            .map(String::from)
            .collect())
    }

    fn open(&self, name: &str, keep_open: bool) -> Result<Blob> {
        self.parent.open(&self.full(name), keep_open)
    }

    fn path(&self, name: &str) -> Result<PathBuf> {
        self.parent.path(&self.full(name))
    }

    fn check_links(&self, name: &str) -> Result<()> {
        self.parent.check_links(&self.full(name))
    }
}
