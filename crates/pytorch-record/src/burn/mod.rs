//! Loading into Burn modules: survey the module, plan, read, and assign.

mod assign;
mod conventions;
mod debug_text;
mod devices;
mod flat;
#[allow(unsafe_code)]
mod mapped;
mod namesakes;
mod slots;
mod spellings;
mod survey;
mod tensors;
mod tree;
mod uploads;
mod values;

use std::rc::Rc;

use burn::module::Module;

use self::assign::Value;
use self::devices::Devices;
use self::flat::Flat;
use self::mapped::Mappings;
use self::survey::Survey;
use crate::error::Result;
use crate::opened::Opened;
use crate::plan::Plan;
use crate::read::deliver::{Delivery, deliver};
use crate::read::{Reader, Request};
use crate::report::Report;
use crate::rewrite::Rewriter;
use crate::save::{SaveArgs, Saved, model};

pub fn check(source: &Opened, module: &impl Module) -> Report {
    let Survey { target, .. } = Survey::of(module, &source.rewriter, source.options.float_dtype);
    source.report(&target, &source.plan(&target), None)
}

pub fn save(source: Option<&Opened>, module: &impl Module, args: &SaveArgs) -> Result<Saved> {
    // This comes first, since it initialises lazy parameters.
    let values = values::of(module);
    match source {
        Some(source) => {
            let Survey { target, .. } =
                Survey::of(module, &source.rewriter, source.options.float_dtype);
            model::from_source(source, &target, &values, args)
        }
        None => model::without_source(
            &Survey::of(module, &Rewriter::default(), None).target,
            &values,
            args,
        ),
    }
}

/// With `mappings`, parameters point into the file where they can.
pub fn load<M: Module>(source: &Opened, module: M, mappings: Option<Mappings>) -> Result<M> {
    let survey = Survey::of(&module, &source.rewriter, source.options.float_dtype);
    let Survey { target, tree } = &survey;
    let plan = source.approve(target, source.plan(target))?;
    source.print_plan(target, &plan, |slot| {
        tensors::device_name(&tree.devices[tree.leaves[slot].device].device)
    });
    // Everything is read and checked first, so that no error leaves shared running statistics half
    // set.
    let values = read(source, &survey, &plan, mappings).map_err(|error| source.error(error))?;
    let module = assign::assign(module, &target.slots, values)?;
    source.note_load(&plan);
    Ok(module)
}

fn read(
    source: &Opened,
    Survey { target, tree }: &Survey,
    plan: &Plan,
    mut mappings: Option<Mappings>,
) -> Result<Vec<Value>> {
    let mut requests = source.requests(target, plan, |slot| tree.leaves[slot].device);
    // First, since only a file that is here can be mapped.
    let progress = source.prepare(requests.iter().map(|request| &request.tensor))?;
    let is_gpu: Vec<bool> = tree
        .devices
        .iter()
        .map(|known| !tensors::is_in_host_memory(&known.device))
        .collect();
    let mut is_swapped = Vec::with_capacity(requests.len());
    for (request, (slot, _)) in requests.iter_mut().zip(plan.bound()) {
        // A GPU multiplies by a transposed view as it is. Flex copies one in each forward pass over a
        // batch of one, so there only a mapping is worth it.
        is_swapped.push(match &mappings {
            Some(_) if mapped::swap_to_map(request) => true,
            _ => {
                is_gpu[request.device]
                    && target.slots[slot].is_inputs_first()
                    && swap_to_stored_order(request)
            }
        });
    }
    let delivery = Delivery::new(requests);
    let distinct = delivery.requests.iter();
    source.admit(distinct.map(|request| (&*request.key, &request.tensor)))?;
    let devices = Devices::for_requests(&tree.devices, &delivery.requests)?;

    let mut flats: Vec<Option<Rc<Flat>>> = vec![None; delivery.requests.len()];
    if let Some(mappings) = &mut mappings {
        for (request, flat) in delivery.requests.iter().zip(&mut flats) {
            *flat = mappings
                .bytes(request)?
                .map(|bytes| devices.flat(request, bytes));
        }
    }
    let unmapped = delivery
        .requests
        .iter()
        .zip(&flats)
        .filter(|(_, flat)| flat.is_none());
    let unmapped: Vec<_> = unmapped.map(|(request, _)| request).collect();
    let reader = Reader::following(progress.as_ref(), unmapped.iter().copied());
    let mut read = reader
        .run(|reader| deliver(reader, &unmapped, &devices))?
        .into_iter();
    let flats: Vec<_> = flats
        .into_iter()
        .filter_map(|mapped| mapped.or_else(|| read.next()))
        .collect();

    let value = |(number, (slot, _)): (usize, (usize, _))| {
        let request = delivery.numbers[number];
        let shape = delivery.requests[request].tensor.layout.shape.clone();
        Value {
            slot,
            flat: flats[request].clone(),
            shape,
            is_swapped: is_swapped[number],
            request,
        }
    };
    Ok(plan.bound().enumerate().map(value).collect())
}

/// Turns a request for a matrix into one for its transpose, if that is what is stored.
fn swap_to_stored_order(request: &mut Request) -> bool {
    let transposed = request.tensor.transpose();
    let is_stored = transposed.shape().len() == 2
        && !request.tensor.layout.is_contiguous()
        && transposed.layout.strides[1] == 1
        && transposed.is_in_runs();
    if is_stored {
        request.tensor = transposed;
    }
    is_stored
}
