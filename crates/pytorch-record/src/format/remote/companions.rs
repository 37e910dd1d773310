//! The files beside weights that lie on the web or in a bucket.

use std::path::PathBuf;

use super::hub::{caches, sha256_of};
use crate::error::Result;
use crate::format::folder::{Folder, Presence, check_name};
use crate::io::remote::{CONNECTIONS, side_by_side};
use crate::io::replace::{Replacement, write_error};
use crate::io::{Blob, parent_folder};
use crate::progress::{Meter, Progress};

const PIECE_BYTES: u64 = 1 << 20;

/// What a model's folder may hold, to ask for where nothing can be listed.
const USUAL_NAMES: [&str; 22] = [
    ".metadata",
    "adapter_model.safetensors",
    "added_tokens.json",
    "chat_template.jinja",
    "config.json",
    "diffusion_pytorch_model.safetensors",
    "generation_config.json",
    "merges.txt",
    "model.safetensors",
    "model.safetensors.index.json",
    "preprocessor_config.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "quant_config.json",
    "quantize_config.json",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
];

pub fn usual_names_in(folder: &dyn Folder) -> Result<Vec<String>> {
    let found = side_by_side(&USUAL_NAMES, CONNECTIONS, |name| {
        Ok((folder.presence(name)? == Presence::AtHand).then(|| name.to_string()))
    })?;
    Ok(found.into_iter().flatten().collect())
}

/// Copies a file for a caller who needs a path. Each call fetches it anew, so it is never stale.
pub fn copy_to_disk(
    folder_address: &str,
    name: &str,
    file: &Blob,
    progress: Option<&Progress>,
) -> Result<PathBuf> {
    check_name(name)?;
    let folder = caches()
        .join("pytorch-record")
        .join(sha256_of(folder_address));
    let path = folder.join(name);
    let mut folders = std::fs::DirBuilder::new();
    // The source may be private.
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut folders, 0o700);
    folders
        .recursive(true)
        .create(parent_folder(&path))
        .map_err(|cause| write_error(&path, cause))?;
    let copy = Replacement::begin(&path)?;
    let meter = Meter::for_download(progress, file.len);
    let _prefetch = file.prefetch_whole()?;
    for start in (0..file.len).step_by(PIECE_BYTES as usize) {
        let len = PIECE_BYTES.min(file.len - start);
        copy.append(&file.slice(start, len)?.head(len)?)?;
        meter.add(len)?;
    }
    copy.commit().map(|()| path)
}
