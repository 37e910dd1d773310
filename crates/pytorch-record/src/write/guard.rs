//! What an output may replace: an older one of its own kind, or the file that it was read from.

use std::path::{Path, PathBuf};

use super::Format;
use crate::error::{Result, bail, error};
use crate::format::folder::{is_in_hub_cache, names};
use crate::format::sniff::{self, Content};
use crate::format::{Address, shown};
use crate::io::replace::{follow_links, write_error};
use crate::io::{Blob, parent_folder};

/// The files that a source is read from.
#[derive(Default)]
pub struct Inputs {
    pub source: Vec<PathBuf>,
    /// An adapter's.
    pub others: Vec<PathBuf>,
}

impl Inputs {
    /// Whether an output at `path` takes the place of the source's files.
    pub fn is_replaced_by(&self, path: &Path) -> bool {
        let Ok(output) = path.canonicalize() else {
            return false;
        };
        let is_output = |path: &Path| path.canonicalize().is_ok_and(|path| path == output);
        let is_in_output = |file: &Path| {
            Format::of_extension(file) == Some(Format::Safetensors)
                && is_output(parent_folder(file))
        };
        self.source
            .iter()
            .any(|file| is_output(file) || is_in_output(file))
    }
}

pub fn check_is_local(path: &Path) -> Result<()> {
    if Address::of(path).is_some() {
        bail!(
            Usage,
            "cannot write {}: an output is a path on this machine; write it there, and upload that",
            shown(path)
        );
    }
    Ok(())
}

pub fn check(path: &Path, format: Format, inputs: Option<&Inputs>) -> Result<()> {
    check_is_local(path)?;
    let objection = match format {
        _ if is_in_hub_cache(path) => {
            Some("it lies in the Hugging Face cache, whose files must stay as they were downloaded")
        }
        Format::Folder => objection_to_folder(path),
        _ => objection_to_file(path, format, inputs.unwrap_or(&Inputs::default()))?,
    };
    objection.map_or(Ok(()), |reason| {
        Err(error!(Usage, "cannot write {}: {reason}", path.display()))
    })
}

fn objection_to_folder(path: &Path) -> Option<&'static str> {
    if path.exists() && !path.is_dir() {
        Some("it is not a regular file or a folder that can be replaced; choose another name")
    } else if path.join("adapter_config.json").exists() {
        Some(
            "it holds an adapter, which transformers would load in place of these weights; choose another folder",
        )
    } else {
        None
    }
}

fn objection_to_file(path: &Path, format: Format, inputs: &Inputs) -> Result<Option<&'static str>> {
    let target = follow_links(path).map_err(|cause| write_error(path, cause))?;
    let has_own_extension = |path: &Path| Format::of_extension(path) == Some(format);
    let has_other_extension = |path: &Path| {
        names::has_weight_extension(&path.to_string_lossy()) && !has_own_extension(path)
    };
    if has_other_extension(path) || has_other_extension(&target) {
        return Ok(Some(match format {
            Format::Torch => "it leads to a file of another format; choose another name",
            _ => "the output is safetensors, so end its name in .safetensors",
        }));
    }
    let Some(old) = path.canonicalize().ok().filter(|old| old.is_file()) else {
        return Ok(None);
    };
    let is_old = |input: &PathBuf| input.canonicalize().is_ok_and(|input| input == old);
    let is_sole_source = matches!(&inputs.source[..], [only] if is_old(only));
    if !is_sole_source && inputs.source.iter().chain(&inputs.others).any(is_old) {
        return Ok(Some(
            "it is one of several files that are being read; choose another name",
        ));
    }
    if !is_sole_source && names::is_shard(&target.to_string_lossy()) {
        return Ok(Some(
            "it is a shard of another model; remove it, or choose another name",
        ));
    }
    let old = Blob::open(&old, true)?;
    let may_be_replaced = match (sniff::identify(&old), format) {
        (Ok(Content::Safetensors), Format::Safetensors) => true,
        (Ok(_), Format::Torch) => crate::format::is_torch_save(&old),
        (Ok(_), _) => is_sole_source && crate::format::is_torch_save(&old),
        // Such as what an interrupted writer left. Any kind of file may end in `.bin`.
        (Err(_), _) => {
            old.len == 0
                || (has_own_extension(&target)
                    && target
                        .extension()
                        .is_some_and(|extension| extension != "bin"))
        }
    };
    Ok((!may_be_replaced).then_some(match format {
        Format::Torch => {
            "it exists and is not a file of torch.save; remove it, or choose another name"
        }
        _ => "it exists and is not a safetensors file; remove it, or choose another name",
    }))
}
