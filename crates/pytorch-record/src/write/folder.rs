//! A folder as `save_pretrained` leaves it: safetensors, an index if they are several, and the
//! source's config and tokenizer.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::json;

use super::safetensors::Layout;
use super::stream::Stream;
use super::{Contents, Destination, Item, Surroundings};
use crate::error::Result;
use crate::format::folder::names::{self, CONFIG};
use crate::io::edit_config;
use crate::io::staging::Staging;
use crate::rewrite::quantized::is_older_config;
use crate::text;

const DIFFUSERS_STEM: &str = "diffusion_pytorch_model";

/// The files that `from_pretrained` reads beside the weights.
static COMPANION: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?x)^(
        (generation_|preprocessor_|processor_|video_preprocessor_)?config\.json
        | (tokenizer|vocab|entity_vocab|merges|special_tokens_map|added_tokens|normalizer|chat_template)[\w.-]*
        | [\w.-]+\.(model|spm|codes|tiktoken)
        | (configuration|modeling|tokenization|processing|image_processing)_\w+\.py
    )$";
    Regex::new(pattern).expect("a valid pattern")
});

/// Returns its notes.
pub fn write(
    contents: &Contents,
    destination: &Destination,
    surroundings: Surroundings<'_>,
    stream: &mut Stream<'_>,
) -> Result<Vec<String>> {
    let mut source_files = surroundings
        .inputs
        .into_iter()
        .flat_map(|inputs| &inputs.source);
    let is_diffusers = source_files
        .any(|path| names::file_of(&path.to_string_lossy()).starts_with(DIFFUSERS_STEM));
    let stem = if is_diffusers {
        DIFFUSERS_STEM
    } else {
        "model"
    };
    let shards = shards(&contents.items, destination.shard_bytes);
    let layouts = shards
        .iter()
        .map(|items| Layout::new(items, &contents.metadata))
        .collect::<Result<Vec<_>>>()?;
    let name = |number: usize| match shards.len() {
        1 => format!("{stem}.safetensors"),
        count => format!("{stem}-{:05}-of-{count:05}.safetensors", number + 1),
    };

    let mut staging = Staging::begin(&destination.path)?;
    let mut notes = copy_companions(contents, surroundings, &mut staging)?;
    for (number, layout) in layouts.iter().enumerate() {
        staging.add(&name(number), |file| layout.write(file, stream))?;
    }
    let index_name = format!("{stem}.safetensors.index.json");
    if shards.len() > 1 {
        let places = shards
            .iter()
            .enumerate()
            .flat_map(|(number, items)| items.iter().map(move |item| (item, number)));
        let index = json!({
            "metadata": { "total_size": contents.items.iter().map(Item::byte_len).sum::<u64>() },
            "weight_map": serde_json::Map::from_iter(places.map(|(item, number)| (item.key.to_string(), name(number).into()))),
        });
        staging.add(&index_name, |file| {
            file.append(format!("{index:#}\n").as_bytes())
        })?;
    }

    // Loaders would take an older save's single file or index before the new one.
    let ours =
        Regex::new(&format!(r"^{stem}(-\d+-of-\d+)?\.safetensors$")).expect("a valid pattern");
    let mut old_weights = staging.old_names()?;
    let foreign: Vec<_> = old_weights
        .iter()
        .filter(|name| COMPANION.is_match(name) && !staging.has(name))
        .collect();
    if !foreign.is_empty() {
        notes.push(format!(
            "These files were there before, and may be another model's: {}.",
            text::list(foreign)
        ));
    }
    old_weights.retain(|name| names::is_weights(name));
    let (stale, others): (Vec<_>, Vec<_>) = old_weights
        .into_iter()
        .partition(|name| ours.is_match(name) || *name == index_name);
    staging.commit(&stale)?;
    if !others.is_empty() {
        notes.push(format!(
            "The folder also holds other weights, which are unchanged: {}.",
            text::list(others)
        ));
    }
    Ok(notes)
}

/// A tensor over the limit has a shard to itself.
fn shards(mut items: &[Item], limit: u64) -> Vec<&[Item]> {
    let mut shards = Vec::new();
    while !items.is_empty() {
        let mut bytes = items[0].byte_len();
        let mut count = 1;
        while let Some(next) = items
            .get(count)
            .filter(|next| bytes + next.byte_len() <= limit)
        {
            bytes += next.byte_len();
            count += 1;
        }
        shards.extend(items.split_off(..count));
    }
    shards
}

fn copy_companions(
    contents: &Contents,
    surroundings: Surroundings<'_>,
    staging: &mut Staging,
) -> Result<Vec<String>> {
    let Some(folder) = surroundings.folder else {
        return Ok(Vec::new());
    };
    let mut notes = Vec::new();
    let (companions, mut others): (Vec<_>, Vec<_>) =
        folder.names()?.into_iter().partition(|name| {
            COMPANION.is_match(name) || (is_older_config(name) && !contents.config.is_dequantized)
        });
    for name in &companions {
        let original = folder.open_named(name, true)?;
        if name == CONFIG {
            let text = edit_config(&original, |config| notes = contents.config.apply(config));
            let text = text.map_err(|error| error.within(CONFIG))?;
            staging.add(name, |file| file.append(text.as_bytes()))?;
        } else {
            staging.add(name, |file| file.append(&original.head(original.len)?))?;
        }
    }
    if !folder.is_whole() {
        notes.push("The source's folder cannot be listed, so only configs and tokenizer files of the usual names were copied.".into());
    }
    others.retain(|name| {
        (name.ends_with(".json") || name.ends_with(".py"))
            && !names::is_index(name)
            && !is_older_config(name)
            && !staging.keeps(name)
    });
    if staging.has(CONFIG) && !others.is_empty() {
        notes.push(format!(
            "Not copied from the source: {}.",
            text::list(others)
        ));
    }
    Ok(notes)
}
