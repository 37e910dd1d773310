//! Takes each parameter's values back through its binding, or finds it a key of its own.

use std::sync::Arc;

use foldhash::HashMap;

use super::have_same_values;
use super::undo::{Undo, Undone};
use crate::error::{Result, bail};
use crate::key::Key;
use crate::plan::{Caveat, Match, Orientation, Plan, Slot, Spelling, Step, Target};
use crate::rewrite::history::Run;
use crate::rewrite::parametrization::Parametrization;
use crate::rewrite::{Entry, Table, Transform, cut};
use crate::tensor::Tensor;
use crate::text;

/// A parameter that the source has no key for, with its values in PyTorch's layout.
pub struct Newcomer<'a> {
    pub slot: &'a Slot,
    pub values: Tensor,
    /// A key of the source, before the rules, that a parameter of the same module replaces.
    pub beside: Option<Arc<str>>,
}

/// A tensor under PyTorch's spelling of its parameters' paths.
pub struct Spelt {
    pub key: String,
    pub beside: Option<Arc<str>>,
    pub tensor: Tensor,
}

/// `values` has each slot's, as the model holds them.
pub fn undo<'a>(
    target: &'a Target,
    plan: &Plan,
    values: &[Tensor],
) -> Result<(Undone, Vec<Newcomer<'a>>)> {
    let table = &plan.reading.table;
    let mut matches = plan.matches.clone();
    for fresh in plan
        .fresh
        .iter()
        .filter(|fresh| plan.bindings[fresh.slot].is_none())
    {
        matches[fresh.slot] = fresh.replaces;
    }
    let mut undo = Undo::default();
    let mut wholes = HashMap::default();
    let mut keys_by_module = HashMap::default();
    let mut newcomers = Vec::new();
    for (number, slot) in target.slots.iter().enumerate() {
        let values = slot.reorient(&values[number]);
        let steps = plan.bindings[number]
            .as_ref()
            .map(|binding| &binding.steps[..]);
        match (matches[number], steps) {
            (_, Some([Step::TiedTo(_), ..])) => {}
            (_, Some(&[Step::Constant(value)])) => check_constant(slot, &values, value)?,
            (Some(found), _) => {
                let is_reversed = steps.is_some_and(|steps| {
                    steps.contains(&Step::Transpose) != slot.is_inputs_first()
                });
                undo.add(
                    &as_bound(table, slot, found, is_reversed, &mut wholes)?,
                    values,
                )?;
                keys_by_module.insert(
                    Key(&slot.path).parent(),
                    table.entries[found.entry].first_key(),
                );
            }
            (None, _) => newcomers.push(Newcomer {
                slot,
                values,
                beside: None,
            }),
        }
    }
    for newcomer in &mut newcomers {
        newcomer.beside = keys_by_module
            .get(&Key(&newcomer.slot.path).parent())
            .copied()
            .flatten()
            .cloned();
    }
    Ok((undo.finish()?, newcomers))
}

/// A binding's steps as the rules that would do the same. The parts of one entry share a whole.
fn as_bound(
    table: &Table,
    slot: &Slot,
    found: Match,
    is_reversed: bool,
    wholes: &mut HashMap<usize, Arc<Entry>>,
) -> Result<Entry> {
    let mut entry = table.entries[found.entry].clone();
    if let Some(gain) = found.gain {
        entry = Parametrization::WeightNorm.folded(&[&entry, &table.entries[gain]], &entry.key)?;
    }
    if slot.flattens && entry.tensor.shape().len() > 1 {
        entry = Transform::Reshape(vec![-1]).apply(&entry)?;
    }
    if is_reversed {
        entry = Transform::Transpose.apply(&entry)?;
    }
    let Some(part) = slot.spellings[found.spelling]
        .part
        .filter(|_| !entry.tensor.shape().is_empty())
    else {
        return Ok(entry);
    };
    let whole = wholes.entry(found.entry).or_insert_with(|| Arc::new(entry));
    let len = whole.tensor.shape()[0] / part.count;
    Ok(cut(
        whole,
        Run {
            dim: 0,
            start: part.index * len,
            len,
        },
        whole.key.clone(),
    ))
}

fn check_constant(slot: &Slot, values: &Tensor, constant: f32) -> Result<()> {
    if !have_same_values(values, &Tensor::constant(constant, values.shape())) {
        bail!(
            Usage,
            "{} has been trained, but the source's norm has affine=False and so no place for it; freeze it, or make its module fresh",
            slot.path
        );
    }
    Ok(())
}

/// By torch.nn's conventions, which fuse some of Burn's parameters.
pub fn spell(newcomers: &[Newcomer<'_>]) -> Result<Vec<Spelt>> {
    let mut fused = HashMap::<&str, Vec<&Newcomer<'_>>>::default();
    for newcomer in newcomers {
        check_is_clear(newcomer.slot)?;
        for spelling in newcomer
            .slot
            .spellings
            .iter()
            .filter(|spelling| spelling.part.is_some())
        {
            fused.entry(&spelling.key).or_default().push(newcomer);
        }
    }
    let is_possible = |spelling: &&Spelling| {
        spelling.part.is_none_or(|part| {
            let parts = &fused[&*spelling.key];
            parts.len() == part.count
                && parts
                    .iter()
                    .all(|other| other.values.shape() == parts[0].values.shape())
        })
    };
    let spellings = newcomers.iter().map(|newcomer| {
        let possible = || newcomer.slot.spellings.iter().filter(is_possible);
        let torchs = possible().rfind(|spelling| !spelling.has_own_names);
        Some((torchs.or_else(|| possible().next())?, newcomer))
    });
    let Some(spellings) = spellings.collect::<Option<Vec<_>>>() else {
        bail!(
            Usage,
            "a new layer is a part of one that PyTorch holds fused; make the whole layer fresh"
        );
    };
    let join = |mut parts: Vec<(&Spelling, &Newcomer<'_>)>| {
        parts.sort_by_key(|(spelling, _)| spelling.part.map(|part| part.index));
        let (spelling, first) = parts[0];
        let tensors: Vec<_> = parts
            .iter()
            .map(|(_, newcomer)| newcomer.values.clone())
            .collect();
        let tensor = match spelling.part {
            Some(_) => Tensor::concat(&tensors, 0)?,
            None if parts.len() == 1 => first.values.clone(),
            None => bail!(
                Usage,
                "{} and {} would both be saved as {}; rename one",
                first.slot.path,
                parts[1].1.slot.path,
                spelling.key
            ),
        };
        Ok(Spelt {
            key: spelling.key.clone(),
            beside: first.beside.clone(),
            tensor,
        })
    };
    text::group_by(spellings, |(spelling, _)| &spelling.key)
        .into_iter()
        .map(join)
        .collect()
}

fn check_is_clear(slot: &Slot) -> Result<()> {
    if slot
        .spellings
        .iter()
        .any(|spelling| spelling.caveat == Caveat::UnknownNormOrder)
    {
        bail!(
            Usage,
            "{}: its key depends on norm_first, which the model's Debug text hides; derive Debug",
            slot.path
        );
    }
    if slot.orientation() == Some(Orientation::Unknown) {
        bail!(
            Usage,
            "{}: nothing shows whether this Linear holds [in, out] or [out, in]; give your type another name, and it is saved as it lies",
            slot.path
        );
    }
    Ok(())
}
