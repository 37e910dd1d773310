//! A record's own tensors, with the plain values beside them.

use serde_pickle::Value as Plain;

use super::beside::values_under;
use super::{SaveArgs, Saved, is_dequantized};
use crate::error::{ErrorKind, Result};
use crate::format::Values;
use crate::format::values::{Query, key_name, to_json};
use crate::opened::Opened;
use crate::plan::is_optimizer_state;
use crate::rewrite::Entry;
use crate::text;
use crate::write::{Contents, Format, Item};

/// What safetensors' metadata takes of each top-level value.
const MOST_ENTRIES: usize = 256;
const MOST_VALUES: usize = 100_000;
const MOST_JSON_BYTES: usize = 16 << 10;
/// Entries that say how to read the tensors.
const RESERVED: [&str; 2] = ["format", "producer"];

pub fn save(source: &Opened, format: Format, args: &SaveArgs) -> Result<Saved> {
    let entries = &source.table.entries;
    let float_dtype = source
        .options
        .float_dtype
        .filter(|_| !args.keeps_source_dtypes);
    let item = |entry: &Entry| {
        // Training can resume from a torch file, and 16 bits would round an optimizer's step count.
        let is_resumable = format == Format::Torch && is_optimizer_state(&entry.key);
        let dtype = entry.dtype_with_floats_as(float_dtype.filter(|_| !is_resumable));
        entry
            .check_cast(dtype)
            .map_err(|error| error.within(&entry.key))?;
        Ok(Item {
            key: entry.key.clone(),
            tensor: entry.tensor.clone(),
            dtype,
        })
    };
    let admitted = source.admit(entries.iter().map(|entry| (&*entry.key, &entry.tensor)));
    let items = admitted.and_then(|()| entries.iter().map(item).collect());
    let mut contents = Contents {
        items: items.map_err(|error| source.error(error))?,
        metadata: source.values.all_metadata(),
        ..Contents::default()
    };
    contents.config.dtype = float_dtype;
    contents.config.is_dequantized = entries.iter().any(is_dequantized);
    contents
        .notes
        .extend(note_on_stored_codes(source, format).map(String::from));
    // It would claim Burn's layout for matrices that no longer have it.
    if entries.iter().any(|entry| entry.marks.is_transposed) {
        contents.metadata.remove("producer");
    }
    if matches!(source.values, Values::Pickle(_) | Values::Saved(_)) {
        let added = match format {
            Format::Torch => add_beside(source, &mut contents),
            Format::Safetensors | Format::Folder => add_as_metadata(source, &mut contents),
        };
        if let Err(error) = added {
            contents
                .notes
                .push(format!("Left out the values beside the weights: {error}"));
        }
    }
    super::write_beside(source, contents, format, args)
}

/// What a copy of quantized weights lacks in order to be decoded.
fn note_on_stored_codes(source: &Opened, format: Format) -> Option<&'static str> {
    let quantization = source.rewriter.quantization.as_ref()?;
    let mut codes = source
        .table
        .entries
        .iter()
        .filter(|entry| entry.marks.stored_as.is_some())
        .peekable();
    codes.peek()?;
    if quantization.needs_config() && format != Format::Folder {
        return Some(
            "The weights are still quantized, so keep the source's config beside them. A folder as the output gets a copy, and a float dtype (--dtype) gives dense weights.",
        );
    }
    let keeps_classes = format != Format::Torch
        && matches!(source.values, Values::Metadata(_))
        && codes.all(|entry| entry.key == source.rewriter.stored[entry.origin()].key);
    (quantization.needs_classes() && !keeps_classes).then_some("Left out torchao's classes, without which the weights cannot be decoded. A float dtype (--dtype) gives dense weights.")
}

/// With a top-level key, the output is that branch alone, so that it loads as a state dict.
fn add_beside(source: &Opened, contents: &mut Contents) -> Result<()> {
    let prefix = &source.rewriter.prefix;
    if !prefix.is_empty() {
        contents.notes.push(format!(
            "Left out all that lies outside `{}`.",
            prefix.trim_end_matches('.')
        ));
    }
    match values_under(source, prefix) {
        Ok(beside) => contents.beside = Some(beside),
        // The key is a prefix of flat keys, and no dict.
        Err(error) if error.kind() == ErrorKind::Usage => {}
        Err(error) => return Err(error),
    }
    Ok(())
}

fn add_as_metadata(source: &Opened, contents: &mut Contents) -> Result<()> {
    let Plain::Dict(values) = source.values.get(Query {
        most_entries: MOST_ENTRIES + 1,
        most_values: MOST_VALUES,
        path: "",
        find_tensor: &|_| None,
    })?
    else {
        return Ok(());
    };
    let mut left_out = Vec::new();
    for (name, value) in values {
        let name = key_name(name);
        let is_whole = is_whole_as_json(&value);
        let text = match to_json(value) {
            None => continue,
            Some(serde_json::Value::String(text)) => text,
            Some(json) => json.to_string(),
        };
        if is_whole && text.len() <= MOST_JSON_BYTES && !RESERVED.contains(&&*name) {
            contents.metadata.insert(name, text);
        } else {
            left_out.push(name);
        }
    }
    if !left_out.is_empty() {
        contents.notes.push(format!(
            "Left out, as no small plain values (a .pt keeps them): {}.",
            text::list(left_out)
        ));
    }
    Ok(())
}

fn is_whole_as_json(value: &Plain) -> bool {
    match value {
        Plain::Dict(items) => items.len() <= MOST_ENTRIES && items.values().all(is_whole_as_json),
        Plain::List(elements) | Plain::Tuple(elements) => {
            elements.len() <= MOST_ENTRIES && elements.iter().all(is_whole_as_json)
        }
        Plain::Bytes(_) => false,
        _ => true,
    }
}
