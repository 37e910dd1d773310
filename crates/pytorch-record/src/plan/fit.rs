//! Finds each slot's tensor in a table, and lists every fault.

use foldhash::{HashMap, HashMapExt};

use super::{Choice, Slot, Target, hazards, unused};
use crate::key::Key;
use crate::read::with_room;
use crate::record::{Record, TensorInfo};
use crate::report::{Fault, FaultKind};
use crate::rewrite::{Action, Entry, Table};
use crate::tensor::expression::Twin;
use crate::tensor::{DType, Dims, Kind, Tensor};
use crate::text;

/// The keys of weight norm's gain and direction, around a parameter's name.
const WEIGHT_NORM: [(&str, &str, &str); 2] = [
    ("", "_g", "_v"),
    ("parametrizations.", ".original0", ".original1"),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    Whole,
    /// The target was cut short, so what it left unused says nothing.
    Partial,
}

#[derive(Default)]
pub struct Plan {
    /// For each slot, the key that was found for it, whether or not that fits.
    pub matches: Vec<Option<Match>>,
    pub fills: Vec<Option<Fill>>,
    pub faults: Vec<Fault>,
    /// Entries that go unused with good reason.
    pub ignored: Vec<(usize, &'static str)>,
    pub choices: Vec<Choice>,
    pub advice: Vec<String>,
}

#[derive(Clone, Copy)]
pub struct Match {
    pub entry: usize,
    pub spelling: usize,
    /// Weight norm's gain, if `entry` is its direction.
    pub gain: Option<usize>,
}

#[derive(Clone)]
pub struct Fill {
    /// In the slot's shape.
    pub tensor: Tensor,
    pub dtype: DType,
    pub entry: Option<usize>,
    pub steps: Vec<String>,
}

impl Plan {
    /// Whether names and shapes agree. Questions and unreadable tensors may remain.
    pub fn keys_fit(&self) -> bool {
        !self.faults.iter().any(|fault| {
            matches!(
                fault.kind,
                FaultKind::Missing
                    | FaultKind::Unused
                    | FaultKind::Shape
                    | FaultKind::NothingFilled
            )
        })
    }
}

pub fn fit(record: &Record, table: &Table, target: &Target, scope: Scope) -> Plan {
    let mut plan = Plan {
        matches: target
            .slots
            .iter()
            .map(|slot| find(table, slot, target.is_model))
            .collect(),
        ..Plan::default()
    };
    plan.fills = with_room(target.slots.len());
    for (slot, found) in target.slots.iter().zip(&plan.matches) {
        let fill = found
            .map(|found| fill(record, table, slot, found))
            .transpose();
        plan.fills.push(fill.unwrap_or_else(|fault| {
            plan.faults.push(*fault);
            None
        }));
    }
    share_by_id(record, table, target, &mut plan);
    fill_defaults(target, &mut plan);
    for (number, slot) in target.slots.iter().enumerate() {
        let is_allowed = || {
            record
                .rules_that(|action| *action == Action::AllowMissing)
                .any(|rule| slot.is_named_by(rule))
        };
        if plan.matches[number].is_none() && plan.fills[number].is_none() && !is_allowed() {
            plan.faults.push(Fault {
                expected: Some(slot.info(&slot.shape)),
                ..Fault::new(FaultKind::Missing)
            });
        }
    }
    if scope == Scope::Whole {
        unused::account_for_entries(record, table, target, &mut plan);
    }
    if plan.faults.is_empty() && plan.fills.iter().all(Option::is_none) {
        let note = if target.slots.is_empty() {
            "it has no parameters"
        } else {
            "every parameter is missing"
        };
        plan.faults.push(Fault {
            note: Some(note.into()),
            ..Fault::new(FaultKind::NothingFilled)
        });
    }
    hazards::find(record, table, target, &mut plan);
    plan
}

fn find(table: &Table, slot: &Slot, folds_weight_norm: bool) -> Option<Match> {
    let mut spellings = slot.spellings.iter().enumerate();
    let plain = spellings.clone().find_map(|(spelling, name)| {
        Some(Match {
            entry: table.position(&name.key)?,
            spelling,
            gain: None,
        })
    });
    plain.or_else(|| {
        spellings.find_map(|(spelling, name)| {
            let (module, leaf) = Some((Key(&name.key).parent().0, Key(&name.key).leaf()))
                .filter(|_| folds_weight_norm)?;
            WEIGHT_NORM.iter().find_map(|(before, gain, direction)| {
                let position = |after: &str| {
                    table.position(&Key(module).child(&[before, leaf, after].concat()))
                };
                Some(Match {
                    entry: position(direction)?,
                    spelling,
                    gain: Some(position(gain)?),
                })
            })
        })
    })
}

fn fill(record: &Record, table: &Table, slot: &Slot, found: Match) -> Result<Fill, Box<Fault>> {
    let entry = &table.entries[found.entry];
    let part = slot.spellings[found.spelling].part;
    let mut wanted: Dims = slot.shape.clone();
    if let Some((_, parts)) = part {
        wanted[0] *= parts;
    }
    let fault = |kind, note: Option<String>| {
        Box::new(Fault {
            expected: Some(slot.info(&wanted)),
            ..Fault::about(record, entry, kind).noting(note)
        })
    };
    let (mut tensor, mut steps) = (entry.tensor.clone(), Vec::new());
    let dtype = if entry.marks.has_fixed_dtype {
        tensor.dtype
    } else {
        slot.dtype
    };
    if let Some(problem) = tensor.problem() {
        return Err(fault(FaultKind::Unreadable, Some(problem.to_string())));
    }
    if !suits(tensor.dtype, slot.dtype) {
        return Err(fault(FaultKind::DType, None));
    }
    if let Err(error) = entry.check_cast(dtype) {
        return Err(fault(FaultKind::DType, Some(error.to_string())));
    }
    if slot.flattens && tensor.shape().len() > 1 && [tensor.count()] == wanted[..] {
        tensor = tensor.reshape(&wanted);
        steps.push("flattened".into());
    }
    if tensor.shape() != &wanted[..] {
        let is_transposed = slot.is_linear && tensor.transpose().shape() == &wanted[..];
        return Err(fault(
            FaultKind::Shape,
            is_transposed.then(|| "transposed".into()),
        ));
    }
    if let Some(gain) = found.gain.map(|gain| &table.entries[gain]) {
        let misfit = || {
            fault(
                FaultKind::Shape,
                Some(format!(
                    "{} {:?} is not its weight norm",
                    gain.key,
                    gain.tensor.shape()
                )),
            )
        };
        tensor = tensor
            .with_norm(&gain.tensor, tensor.dtype.at_least_f32())
            .ok_or_else(misfit)?;
        steps.push("weight norm folded".into());
    }
    if let Some((index, parts)) = part {
        tensor = tensor.narrow(0, index * slot.shape[0], slot.shape[0]);
        steps.push(format!("part {} of {parts}", index + 1));
    }
    if dtype != entry.tensor.dtype {
        steps.push(format!("cast from {}", entry.tensor.dtype));
    }
    Ok(Fill {
        tensor,
        dtype,
        entry: Some(found.entry),
        steps,
    })
}

/// Floats fill floats, and integers and booleans fill each other where their values allow.
fn suits(found: DType, wanted: DType) -> bool {
    let class = |dtype: DType| {
        if dtype.is_integer() {
            Kind::Bool
        } else {
            dtype.kind()
        }
    };
    class(found) == class(wanted)
}

/// Slots with one id take one tensor. Where the file has several for them, reading checks that they are equal.
fn share_by_id(record: &Record, table: &Table, target: &Target, plan: &mut Plan) {
    let mut counts = HashMap::<u64, usize>::with_capacity(target.slots.len());
    target
        .slots
        .iter()
        .filter_map(|slot| slot.id)
        .for_each(|id| *counts.entry(id).or_default() += 1);
    let shared = (0..target.slots.len())
        .filter(|&slot| target.slots[slot].id.is_some_and(|id| counts[&id] > 1));
    for group in text::group_by(shared, |&slot| target.slots[slot].id) {
        let mut filled = group
            .iter()
            .filter_map(|&slot| Some((slot, plan.fills[slot].clone()?)));
        let Some((first, mut common)) = filled.next() else {
            continue;
        };
        let path = |slot: usize| &target.slots[slot].path;
        for (slot, other) in filled {
            let claim = format!("{} and {} are one parameter", path(first), path(slot));
            match common.tensor.agreeing_with(vec![Twin {
                tensor: other.tensor.clone(),
                claim,
            }]) {
                Ok(tensor) => common.tensor = tensor,
                Err(error) => {
                    let entry: Option<&Entry> = other.entry.map(|entry| &table.entries[entry]);
                    plan.faults.extend(entry.map(|entry| {
                        Fault::about(record, entry, FaultKind::Shape)
                            .noting(Some(error.to_string()))
                    }));
                }
            }
        }
        for &slot in group
            .iter()
            .filter(|&&slot| target.slots[slot].shape[..] == *common.tensor.shape())
        {
            let own = plan.fills[slot].take().unwrap_or_else(|| Fill {
                steps: vec![format!("tied to {}", path(first))],
                ..common.clone()
            });
            plan.fills[slot] = Some(Fill {
                tensor: common.tensor.clone(),
                ..own
            });
        }
    }
}

/// A batch norm with statistics but neither scale nor shift was saved with `affine=False`.
fn fill_defaults(target: &Target, plan: &mut Plan) {
    if plan.matches.iter().all(Option::is_some) {
        return;
    }
    let numbered: Vec<_> = target.slots.iter().enumerate().collect();
    for module in numbered.chunk_by(|a, b| Key(&a.1.path).parent().0 == Key(&b.1.path).parent().0) {
        let is_as_saved = module
            .iter()
            .all(|(number, slot)| slot.default.is_some() == plan.matches[*number].is_none());
        if is_as_saved && module.iter().any(|(_, slot)| slot.default.is_none()) {
            for (number, slot, value) in module
                .iter()
                .filter_map(|&(number, slot)| Some((number, slot, slot.default?)))
            {
                let steps = vec![format!("all {value}, as for affine=False")];
                plan.fills[number] =
                    Some(Tensor::constant(value, &slot.shape)).map(|tensor| Fill {
                        tensor,
                        dtype: slot.dtype,
                        entry: None,
                        steps,
                    });
            }
        }
    }
}

impl Slot {
    /// Whether a slot without conventions takes an entry as `dtype`. [`fit`] says why not.
    #[cfg(feature = "candle")]
    pub fn accepts(&self, entry: &Entry, dtype: DType) -> bool {
        entry.tensor.shape() == &self.shape[..]
            && suits(entry.tensor.dtype, self.dtype)
            && entry.check_cast(dtype).is_ok()
    }

    pub fn info(&self, shape: &[usize]) -> TensorInfo {
        TensorInfo {
            key: self.path.clone(),
            shape: shape.into(),
            dtype: self.dtype,
        }
    }

    fn is_named_by(&self, rule: &crate::rewrite::Compiled) -> bool {
        rule.is_match(&self.path) || rule.is_match(&self.spellings[0].key)
    }
}
