//! Burn numbers a transformer layer's norms as if each came after its sublayer, so a pre-norm
//! layer's numbers mislead. A model says which it is. A saved one does not, and then only the
//! source's names can.

use foldhash::HashMap;

use super::modules::Module;
use crate::key::Numbered;

#[derive(PartialEq)]
enum NormOrder {
    Pre,
    Post,
    Unknown,
}

/// Gives the targets' norms names that can be paired by.
pub fn reinterpret(sources: &[Module], targets: &mut [Module]) {
    let has_burns_names = sources.iter().any(|module| module.path.contains("pwff."));
    if has_burns_names {
        for norm in targets
            .iter_mut()
            .filter(|module| module.last_name().starts_with("norm_"))
        {
            norm.name = Numbered::new(&norm.path);
        }
        return;
    }
    let order = norm_order(sources);
    if order == NormOrder::Post {
        return;
    }
    let counts = norms_by_layer(targets);
    let has_burns_number = |module: &&mut Module| {
        module
            .name
            .template
            .strip_suffix(Numbered::HOLE)
            .is_some_and(|name| name.ends_with("norm_"))
    };
    for norm in targets.iter_mut().filter(has_burns_number) {
        let Some((layer, _)) = norm.path.rsplit_once("norm_") else {
            continue;
        };
        let (Some(count), Some(&number)) = (counts.get(layer), norm.name.numbers.last()) else {
            continue;
        };
        if order == NormOrder::Pre {
            norm.name = Numbered::new(&format!("{layer}norm{}", number % count + 1));
        } else {
            norm.name = Numbered::new(&format!("{layer}norm"));
            norm.unranked = Some(number);
        }
    }
}

fn norm_order(sources: &[Module]) -> NormOrder {
    let norms = sources
        .iter()
        .filter(|module| module.shape.len() == 1 && !module.name.numbers.is_empty());
    let names_in_block =
        norms.filter_map(|module| module.name.template.rsplit(Numbered::HOLE).next());
    let mentions = |word: &str| names_in_block.clone().any(|name| name.contains(word));
    match (
        mentions("input_") || mentions("before") || mentions("pre_"),
        mentions("output"),
    ) {
        (true, false) => NormOrder::Pre,
        (false, true) => NormOrder::Post,
        _ => NormOrder::Unknown,
    }
}

/// An encoder's layer has two norms, and a decoder's three.
fn norms_by_layer(targets: &[Module]) -> HashMap<String, u32> {
    let layers_with = |field| {
        targets
            .iter()
            .filter_map(move |module| module.path.strip_suffix::<&str>(field))
    };
    let mut counts: HashMap<_, _> = layers_with("pwff.linear_inner")
        .map(|layer| (layer.to_owned(), 2))
        .collect();
    for layer in layers_with("norm_3") {
        if let Some(count) = counts.get_mut(layer) {
            *count = 3;
        }
    }
    counts
}
