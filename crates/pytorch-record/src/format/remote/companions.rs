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
const USUAL_NAMES: &str = "
    .metadata adapter_model.safetensors diffusion_pytorch_model.safetensors
    model.safetensors model.safetensors.index.json pytorch_model.bin pytorch_model.bin.index.json
    consolidated.00.pth consolidated.01.pth consolidated.02.pth consolidated.03.pth
    consolidated.04.pth consolidated.05.pth consolidated.06.pth consolidated.07.pth
    config.json generation_config.json quant_config.json quantize_config.json
    preprocessor_config.json processor_config.json video_preprocessor_config.json normalizer.json
    tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json
    tokenizer.model spiece.model sentencepiece.bpe.model vocab.json vocab.txt merges.txt
    chat_template.jinja chat_template.json";

pub fn usual_names_in(folder: &dyn Folder) -> Result<Vec<String>> {
    let names: Vec<_> = USUAL_NAMES.split_whitespace().collect();
    let found = side_by_side(&names, CONNECTIONS, |name| {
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
