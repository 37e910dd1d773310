//! A `VarMap` as a target.

use candle_core::Var;
use candle_nn::VarMap;
use foldhash::HashMap;

use super::devices::Devices;
use super::tensors::{self, device_error};
use crate::error::Result;
use crate::key::Numbered;
use crate::opened::Opened;
use crate::plan::{Slot, Target};
use crate::read::deliver::Delivery;
use crate::save::{SaveArgs, Saved, model};
use crate::sync::lock;

/// The target has one slot for each variable.
pub struct Variables {
    pub variables: Vec<Var>,
    pub target: Target,
}

impl Variables {
    pub fn of(varmap: &VarMap) -> Result<Self> {
        let mut named: Vec<_> = lock(varmap.data())
            .iter()
            .map(|(key, variable)| (key.clone(), variable.clone()))
            .collect();
        // A map has no order, and a report should have the same one each time.
        named.sort_by_cached_key(|(key, _)| {
            let Numbered { template, numbers } = Numbered::new(key);
            (template, numbers)
        });
        let mut target = Target {
            name: "the model".into(),
            ..Target::default()
        };
        let mut ids = HashMap::default();
        for (key, variable) in &named {
            let next_id = ids.len() as u64;
            let id = *ids.entry(variable.id()).or_insert(next_id);
            let dtype = tensors::from_candle(variable.dtype())?;
            target.slots.push(Slot {
                id: Some(id),
                ..Slot::new(key, variable.dims(), dtype)
            });
        }
        Ok(Self {
            variables: named.into_iter().map(|(_, variable)| variable).collect(),
            target,
        })
    }
}

/// Everything is read before the first variable changes.
pub fn load(source: &Opened, varmap: &VarMap) -> Result<()> {
    let Variables { variables, target } = Variables::of(varmap)?;
    let plan = source.approve(&target, source.plan(&target))?;
    source.print_plan(&target, &plan, |slot| {
        tensors::device_name(variables[slot].device())
    });
    let mut devices = Devices::default();
    let device_of: Vec<_> = variables
        .iter()
        .map(|variable| devices.number(variable.device()))
        .collect();
    let delivery = Delivery::new(source.requests(&target, &plan, |slot| device_of[slot]));
    let tensors = source
        .admit_requests(&delivery.requests)
        .and_then(|progress| delivery.run(&devices, progress.as_ref()));
    for ((slot, _), tensor) in plan
        .bound()
        .zip(tensors.map_err(|error| source.error(error))?)
    {
        let variable = &variables[slot];
        let set = tensor
            .to_dtype(variable.dtype())
            .and_then(|tensor| variable.set(&tensor));
        set.map_err(device_error)?;
    }
    source.note_load(&plan);
    Ok(())
}

pub fn save(source: &Opened, varmap: &VarMap, args: &SaveArgs) -> Result<Saved> {
    let Variables { variables, target } = Variables::of(varmap)?;
    let mut by_id = HashMap::default();
    let held = |(variable, slot): (&Var, &Slot)| {
        by_id
            .entry(slot.id)
            .or_insert_with(|| tensors::held(variable, slot.dtype))
            .clone()
    };
    let values: Vec<_> = variables.iter().zip(&target.slots).map(held).collect();
    model::from_source(source, &target, &values, args)
}
