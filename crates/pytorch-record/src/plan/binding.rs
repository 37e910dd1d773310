//! Finds each slot's tensor in a table, and the steps that make it fit.

use foldhash::{HashMap, HashMapExt};
use smallvec::{SmallVec, smallvec};

use super::fault::{Fault, FaultKind};
use super::target::{Part, Slot, TargetKind};
use super::{Fitting, Plan};
use crate::key::Key;
use crate::read::with_room;
use crate::rewrite::parametrization::{Parametrization, Parts};
use crate::rewrite::{Rewriter, Table};
use crate::tensor::expression::Twin;
use crate::tensor::{DType, Kind, Tensor};
use crate::text;

/// The key that names a slot.
#[derive(Clone, Copy)]
pub struct Match {
    pub entry: usize,
    /// Which of the slot's spellings it is.
    pub spelling: usize,
    /// Weight norm's gain, if `entry` is its direction.
    pub gain: Option<usize>,
}

/// What fills a slot.
#[derive(Clone)]
pub struct Binding {
    /// `None` for a constant.
    pub entry: Option<usize>,
    /// In order.
    pub steps: SmallVec<[Step; 2]>,
    /// The result of the steps, in the slot's shape.
    pub tensor: Tensor,
    pub dtype: DType,
}

/// Something that is done to an entry on its way into a slot.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Step {
    /// The values of a norm that was saved with `affine=False`.
    Constant(f32),
    /// The slot of this number is the same parameter, and has a key.
    TiedTo(usize),
    FoldWeightNorm,
    Flatten,
    TakePart(Part),
    Cast {
        from: DType,
    },
    Transpose,
}

/// A plain key under any spelling comes before weight norm's two.
pub fn find(table: &Table, slot: &Slot, kind: TargetKind) -> Option<Match> {
    let keys = || {
        slot.spellings
            .iter()
            .map(|spelling| spelling.key.as_str())
            .enumerate()
    };
    let plain = |(spelling, key)| {
        Some(Match {
            entry: table.position(key)?,
            spelling,
            gain: None,
        })
    };
    let normed = |(spelling, key)| {
        let parts = Parts::of_weight_norm(key, &|key| table.position(key))?;
        Some(Match {
            entry: parts.positions[0],
            spelling,
            gain: Some(parts.positions[1]),
        })
    };
    match keys().find_map(plain) {
        None if kind == TargetKind::Model => keys().find_map(normed),
        found => found,
    }
}

/// `is_reversed` says that the entry is the transpose of the slot's shape, and rightly so.
pub fn bind(
    rewriter: &Rewriter,
    table: &Table,
    slot: &Slot,
    found: Match,
    is_reversed: bool,
) -> Result<Binding, Box<Fault>> {
    let entry = &table.entries[found.entry];
    let spelling = &slot.spellings[found.spelling];
    let wanted = slot.shape_under(spelling);
    let fault = |kind| Fault::about(rewriter, entry, kind).expecting(slot, &wanted);
    let dtype = if entry.marks.has_fixed_dtype {
        entry.tensor.dtype
    } else {
        slot.dtype
    };
    if let Some(problem) = entry.tensor.problem() {
        return Err(fault(FaultKind::Unreadable).noting(problem).into());
    }
    if !suits(entry.tensor.dtype, slot.dtype) {
        return Err(fault(FaultKind::DType).into());
    }
    entry
        .check_cast(dtype)
        .map_err(|error| fault(FaultKind::DType).noting(error))?;

    let mut tensor = entry.tensor.clone();
    let mut steps = SmallVec::new();
    if let Some(gain) = found.gain {
        let folded = Parametrization::WeightNorm.fold(&[entry, &table.entries[gain]]);
        tensor = folded.map_err(|error| fault(FaultKind::Shape).noting(error))?;
        steps.push(Step::FoldWeightNorm);
    }
    if slot.flattens && tensor.shape().len() > 1 && [tensor.count()] == wanted[..] {
        tensor = tensor.reshape(&wanted);
        steps.push(Step::Flatten);
    }
    if is_reversed {
        tensor = tensor.transpose();
    }
    if tensor.shape() != &wanted[..] && !slot.takes_any_shape {
        let is_transposed = slot.matrix.is_some() && tensor.transpose().shape() == &wanted[..];
        let fault = fault(FaultKind::Shape);
        return Err(if is_transposed {
            fault.noting("transposed")
        } else {
            fault
        }
        .into());
    }
    if let Some(part) = spelling.part {
        tensor = tensor.narrow(0, part.index * slot.shape[0], slot.shape[0]);
        steps.push(Step::TakePart(part));
    }
    if dtype != entry.tensor.dtype {
        steps.push(Step::Cast {
            from: entry.tensor.dtype,
        });
    }
    if slot.is_inputs_first() != is_reversed {
        steps.push(Step::Transpose);
    }
    Ok(Binding {
        entry: Some(found.entry),
        steps,
        tensor,
        dtype,
    })
}

impl Binding {
    /// The values as the slot's parameter holds them.
    pub fn values_for(&self, slot: &Slot) -> Tensor {
        slot.reorient(&self.tensor)
    }
}

/// Floats fill floats, and integers and booleans fill each other where their values allow.
fn suits(found: DType, wanted: DType) -> bool {
    let is_whole = |dtype: DType| dtype.is_integer() || dtype.kind() == Kind::Bool;
    found.kind() == wanted.kind() || (is_whole(found) && is_whole(wanted))
}

pub(super) fn bind_all(fitting: Fitting<'_>, is_reversed: &[bool], plan: &mut Plan) {
    let Fitting {
        rewriter,
        table,
        target,
    } = fitting;
    plan.bindings = with_room(target.slots.len());
    for (number, slot) in target.slots.iter().enumerate() {
        let bound = plan.matches[number]
            .map(|found| bind(rewriter, table, slot, found, is_reversed[number]));
        plan.bindings
            .push(bound.transpose().unwrap_or_else(|fault| {
                plan.faults.push(*fault);
                None
            }));
    }
    for group in shared_parameters(&target.slots) {
        share(fitting, &group, plan);
    }
    if plan.matches.iter().any(Option::is_none) {
        bind_defaults(&target.slots, plan);
    }
}

/// Each set of slots that have one id.
fn shared_parameters(slots: &[Slot]) -> Vec<Vec<usize>> {
    let mut uses = HashMap::<u64, usize>::with_capacity(slots.len());
    for id in slots.iter().filter_map(|slot| slot.id) {
        *uses.entry(id).or_default() += 1;
    }
    let shared =
        (0..slots.len()).filter(|&number| slots[number].id.is_some_and(|id| uses[&id] > 1));
    text::group_by(shared, |&number| slots[number].id)
}

/// Gives the slots one tensor. Where the file has several, reading checks that they are equal.
fn share(
    Fitting {
        rewriter,
        table,
        target,
    }: Fitting<'_>,
    group: &[usize],
    plan: &mut Plan,
) {
    let mut bound = group
        .iter()
        .filter_map(|&number| Some((number, plan.bindings[number].as_ref()?)));
    let Some((first, binding)) = bound.next() else {
        return;
    };
    let twin = |(number, other): (usize, &Binding)| Twin {
        tensor: other.tensor.clone(),
        claim: format!(
            "{} and {} are one parameter",
            target.slots[first].path, target.slots[number].path
        ),
    };
    let tensor = match binding.tensor.agreeing_with(bound.map(twin).collect()) {
        Ok(tensor) => tensor,
        Err(error) => {
            let entry = &table.entries[binding.entry.expect("constants are bound later")];
            return plan
                .faults
                .push(Fault::about(rewriter, entry, FaultKind::Shape).noting(error));
        }
    };
    let tied = Binding {
        steps: smallvec![Step::TiedTo(first)],
        tensor,
        ..binding.clone()
    };
    for &number in group {
        let slot = &target.slots[number];
        match &mut plan.bindings[number] {
            Some(own) => own.tensor = tied.tensor.clone(),
            None if *slot.shape == *tied.tensor.shape() => {
                let own = plan.bindings[number].insert(tied.clone());
                own.steps
                    .extend(slot.is_inputs_first().then_some(Step::Transpose));
            }
            None => {}
        }
    }
}

/// A batch norm with statistics but neither scale nor shift was saved with `affine=False`.
fn bind_defaults(slots: &[Slot], plan: &mut Plan) {
    let numbers: Vec<_> = (0..slots.len()).collect();
    let module_of = |number: usize| Key(&slots[number].path).parent();
    for module in numbers.chunk_by(|&a, &b| module_of(a) == module_of(b)) {
        let has_default = |&number: &usize| slots[number].default.is_some();
        let lacks_just_those = module
            .iter()
            .all(|number| has_default(number) == plan.matches[*number].is_none());
        if !lacks_just_those || module.iter().all(has_default) {
            continue;
        }
        for &number in module {
            let slot = &slots[number];
            if let Some(value) = slot.default {
                plan.bindings[number] = Some(Binding {
                    entry: None,
                    steps: smallvec![Step::Constant(value)],
                    tensor: Tensor::constant(value, &slot.shape),
                    dtype: slot.dtype,
                });
            }
        }
    }
}
