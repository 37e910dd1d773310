//! A model's values as a state dict: a plan, run backwards.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::branch::Branch;
use super::slots::{self, Newcomer, Spelt, in_torchs_layout};
use super::undo::Untied;
use super::{SaveArgs, Saved, is_dequantized, ties};
use crate::error::Result;
use crate::format::folder::{Presence, names};
use crate::key::Key;
use crate::opened::Opened;
use crate::plan::unused::{Reason, is_named_inert};
use crate::plan::{Plan, Target};
use crate::rewrite::Entry;
use crate::rewrite::history::roots;
use crate::tensor::{DType, Tensor};
use crate::text;
use crate::write::{self, Contents, Item, Surroundings};

/// `values` has each slot's, as the model holds them.
pub fn from_source(
    source: &Opened,
    target: &Target,
    values: &[Tensor],
    args: &SaveArgs,
) -> Result<Saved> {
    let format = args.format()?;
    let plan = source.approve(target, source.plan(target))?;
    let mut contents =
        state_dict(source, target, &plan, values, args).map_err(|error| source.error(error))?;
    contents.metadata = source.values.all_metadata();
    super::write_beside(source, contents, format, args)
}

pub fn without_source(target: &Target, values: &[Tensor], args: &SaveArgs) -> Result<Saved> {
    let format = args.format()?;
    let newcomer = |(slot, values)| Newcomer {
        slot,
        values: in_torchs_layout(slot, values),
        beside: None,
    };
    let newcomers: Vec<_> = target.slots.iter().zip(values).map(newcomer).collect();
    let item = |Spelt { key, tensor, .. }| new_item(key, tensor, None);
    let contents = Contents {
        items: slots::spell(&newcomers)?.into_iter().map(item).collect(),
        ..Contents::default()
    };
    write::write(contents, format, &args.destination, Surroundings::default())
}

fn state_dict(
    source: &Opened,
    target: &Target,
    plan: &Plan,
    values: &[Tensor],
    args: &SaveArgs,
) -> Result<Contents> {
    let (mut undone, newcomers) = slots::undo(target, plan, values)?;
    let branch = Branch::of(&source.rewriter, plan);
    let superseded = superseded(plan);
    let mut roots = plan.reading.table.before_rules();
    roots.retain(|root| {
        root.first_key()
            .is_some_and(|key| undone.values.contains_key(key) || !superseded.contains(key))
    });
    let parted = ties::settle(&roots, plan, &mut undone.values);

    let mut contents = Contents::default();
    let mut saved_keys = HashMap::default();
    for &root in &roots {
        let (Some(first_key), Some(key)) = (root.first_key(), branch.key_of(root)) else {
            continue;
        };
        saved_keys.insert(first_key, key.clone());
        match undone.values.get(first_key) {
            Some(values) => contents.items.push(changed_item(key, values, root, args)),
            None => match source.admit([(&*key, &root.tensor)]) {
                Ok(()) => contents.items.push(Item::new(key, root.tensor.clone())),
                Err(error) => contents.notes.push(format!("Left out: {error}")),
            },
        }
    }

    let source_float =
        commonest_float(roots.iter().map(|root| &root.tensor)).filter(|_| args.keeps_source_dtypes);
    for Spelt {
        key,
        beside,
        tensor,
    } in slots::spell(&newcomers)?
    {
        let module = beside
            .and_then(|beside| saved_keys.get(&beside))
            .map(|beside| Key(beside).parent());
        let key = module
            .map(|module| module.child(Key(&key).leaf()))
            .unwrap_or(key);
        contents.items.push(new_item(key, tensor, source_float));
    }
    let mut apart: Vec<String> = parted
        .iter()
        .filter_map(|key| saved_keys.get(key).cloned())
        .collect();
    for Untied { key, tensor } in undone.untied {
        let key = key_for_untied(source, &key, &mut contents)?;
        apart.push(key.clone());
        contents.items.push(new_item(key, tensor, source_float));
    }
    if !apart.is_empty() {
        contents.notes.push(format!(
            "Written apart, since training has undone their ties: {}.",
            text::list(&apart)
        ));
    }

    contents.config.is_untied = !apart.is_empty();
    contents.config.is_dequantized = roots.iter().any(|root| is_dequantized(root));
    contents.config.has_fresh_module = !plan.fresh.is_empty();
    contents.config.dtype = commonest_float(values.iter()).filter(|_| !args.keeps_source_dtypes);
    Ok(contents)
}

/// The keys, before the rules, of a fresh module's old tensors. Its counters stay.
fn superseded(plan: &Plan) -> HashSet<&Arc<str>> {
    let replaced = plan
        .ignored
        .iter()
        .filter(|ignored| ignored.reason == Reason::Replaced);
    let entries = replaced.map(|ignored| &plan.reading.table.entries[ignored.entry]);
    let weights = entries.filter(|entry| !is_named_inert(&entry.key, entry.tensor.shape()));
    roots(weights)
        .into_iter()
        .filter_map(Entry::first_key)
        .collect()
}

/// A framework's integers are of its own choosing, so they always take the source's type.
fn changed_item(key: String, values: &Tensor, old: &Entry, args: &SaveArgs) -> Item {
    let old_dtype = old.tensor.dtype;
    let takes_old_dtype = match values.dtype.is_float() {
        true => args.keeps_source_dtypes && old_dtype.is_wide_float(),
        false => !old_dtype.is_float(),
    };
    Item {
        dtype: if takes_old_dtype {
            old_dtype
        } else {
            values.dtype
        },
        ..Item::new(key, values.clone())
    }
}

fn new_item(key: String, tensor: Tensor, float: Option<DType>) -> Item {
    let dtype = match tensor.dtype {
        own if own.is_float() => float.unwrap_or(own),
        DType::I32 | DType::U32 => DType::I64,
        own => own,
    };
    Item {
        dtype,
        ..Item::new(key, tensor)
    }
}

fn commonest_float<'a>(tensors: impl Iterator<Item = &'a Tensor>) -> Option<DType> {
    let by_dtype = text::group_by(
        tensors.filter(|tensor| tensor.dtype.is_wide_float()),
        |tensor| tensor.dtype,
    );
    let elements = |group: &&Vec<&Tensor>| {
        group
            .iter()
            .map(|tensor| tensor.count() as u128)
            .sum::<u128>()
    };
    Some(by_dtype.iter().max_by_key(elements)?[0].dtype)
}

/// transformers would pass over a head under the port's name, and initialise its own at random.
fn key_for_untied(source: &Opened, key: &str, contents: &mut Contents) -> Result<String> {
    const USUAL: &str = "lm_head.weight";
    let config = source
        .folder
        .as_ref()
        .map(|folder| folder.presence(names::CONFIG))
        .transpose()?;
    let is_for_transformers = config.is_some_and(|config| config != Presence::Absent);
    if !is_for_transformers
        || ties::is_head(key)
        || contents.items.iter().any(|item| &*item.key == USUAL)
    {
        return Ok(key.into());
    }
    contents.notes.push(format!(
        "{key} is written as {USUAL}. For another key, tie to that one and rename it afterwards."
    ));
    Ok(USUAL.into())
}
