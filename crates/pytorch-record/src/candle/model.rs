//! `candle_model`: survey the builder, plan, and call it once more with the weights.

use std::sync::Arc;

use candle_nn::VarBuilder;

use super::builder::{Builder, Outcome};
use super::loader::Loader;
use super::survey::Surveyor;
use super::tensors::{self, builder_error};
use super::wants::Wants;
use crate::error::{Result, error};
use crate::opened::Opened;
use crate::plan::{Plan, Slot, Target};
use crate::tensor::DType;

/// What a builder wants, and how the source serves it.
struct Planned {
    wants: Wants,
    target: Target,
    plan: Plan,
}

pub fn build<T, F>(source: &Arc<Opened>, mut builder: Builder<F>) -> Result<T>
where
    F: FnMut(VarBuilder<'static>) -> candle_core::Result<T>,
{
    let Planned {
        wants,
        mut target,
        mut plan,
    } = survey(source, &mut builder)?;
    // A builder may have failed because it looks at the values. Only the real ones can tell.
    if !wants.is_cut_short || plan.bound().count() + plan.left_alone.len() < target.slots.len() {
        plan = source.approve(&target, plan)?;
    }
    let mut devices = device_names(source, &wants);
    let loader =
        Arc::new(Loader::new(source, wants, &target, &plan).map_err(|error| source.error(error))?);
    let outcome = builder.run(&loader);
    let changed = loader
        .finish(matches!(outcome, Outcome::Built(_)))
        .map_err(|error| source.error(error))?;
    let model = match outcome {
        Outcome::Built(model) => Some(model),
        Outcome::Refused(_) => None,
        Outcome::Failed(cause) => return Err(source.error(builder_error(cause))),
        Outcome::Panicked(payload) => std::panic::resume_unwind(payload),
    };
    if let Some(wants) = changed {
        target = wants.target()?;
        devices = device_names(source, &wants);
        let replanned = source.plan(&target);
        if replanned.fits() && replanned.reading.prefix() != plan.reading.prefix() {
            return Err(source.error(error!(
                Usage,
                "the branch that fits depends on its values; choose one with with_top_level_key"
            )));
        }
        plan = source.approve(&target, replanned)?;
    }
    let model = model.ok_or_else(|| {
        source.error(error!(
            Model,
            "the model's builder failed on a request that it made earlier"
        ))
    })?;
    source.print_plan(&target, &plan, |slot| devices[slot].clone());
    source.note_load(&plan);
    Ok(model)
}

fn survey<T, F>(source: &Arc<Opened>, builder: &mut Builder<F>) -> Result<Planned>
where
    F: FnMut(VarBuilder<'static>) -> candle_core::Result<T>,
{
    let mut surveyor = Surveyor {
        builder,
        source,
        table: source.table.clone(),
        explanation: "".into(),
    };
    let generous = surveyor.generously();
    let first = Planned::new(source, generous.wants)?;
    if generous.granted == 0 && (first.plan.fits() || first.wants.absent.is_empty()) {
        return Ok(first);
    }
    // Where an unwrapped refusal cannot be caught, its message is all that the user gets.
    if cfg!(panic = "abort") {
        surveyor.explanation =
            format!("\n{}", source.report(&first.target, &first.plan, None)).into();
    }
    surveyor.table = first.plan.reading.table;
    let mut wants = surveyor.strictly().wants;
    if wants.wanted.is_empty() && !wants.absent.is_empty() {
        // All that it did was to probe in vain, so its probes must find the branch.
        let slot = |key: &String| Slot {
            takes_any_shape: true,
            ..Slot::new(key, &[], DType::F32)
        };
        let probes = Target {
            slots: wants.absent.iter().map(slot).collect(),
            ..Target::default()
        };
        surveyor.table = source.plan(&probes).reading.table;
        wants = surveyor.strictly().wants;
    }
    Planned::new(source, wants)
}

impl Planned {
    fn new(source: &Opened, wants: Wants) -> Result<Self> {
        let target = wants.target()?;
        let plan = source.plan(&target);
        Ok(Self {
            wants,
            target,
            plan,
        })
    }
}

/// For each slot, if there is a debug print to show them.
fn device_names(source: &Opened, wants: &Wants) -> Vec<String> {
    let printed = wants
        .wanted
        .iter()
        .filter(|_| source.options.debug.is_some());
    printed
        .map(|wanted| tensors::device_name(wants.devices.get(wanted.device)))
        .collect()
}
