//! Loading into Burn modules.

mod conventions;
#[allow(unsafe_code)]
mod mapped;
mod survey;
mod tensors;

use std::any::Any;

use burn::module::{Module, ModuleMapper, Param, Parameter};
use burn::tensor::kind::Basic;
use burn::tensor::{Bool, Bytes, Int, Tensor};
use foldhash::{HashMap, HashMapExt};
use mapped::Mappings;
use survey::{Survey, survey};

use crate::error::{Result, error};
use crate::plan::{Fill, Plan};
use crate::read::{Reader, Request, batch, with_room};
use crate::record::Record;
use crate::report::Report;
use crate::report::page::Render;
use crate::tensor::{Dims, Kind};

/// A tensor on its device, as a vector, since ranks are known only while mapping.
type Flat = Box<dyn Any>;

/// How one slot gets its value.
struct Assignment {
    request: usize,
    /// The shape of the request.
    shape: Dims,
    /// Whether the request is the parameter's transpose, to be viewed the other way round.
    is_swapped: bool,
}

struct Assigner {
    assignments: std::vec::IntoIter<Option<Assignment>>,
    flats: Vec<Flat>,
    /// Finished parameters by id and request, so that tied ones stay one leaf of the gradient graph.
    finished: HashMap<(u64, usize, bool), Box<dyn Any>>,
    uses: Vec<usize>,
}

impl Record {
    /// Fills every parameter of a Burn module, or fails without having changed it or its clones.
    ///
    /// No random initializer runs, and ids and gradient settings stay. Floats take the device's float type unless
    /// [`with_float_dtype`](crate::LoadArgs::with_float_dtype) was set. The error for a misfit is the [`Report`] that
    /// [`check`](Self::check) gives.
    pub fn load_into<M: Module>(&self, module: M) -> Result<M> {
        self.load(module, None)
    }

    /// Checks the record against a Burn module without reading any values.
    pub fn check<M: Module>(&self, module: &M) -> Report {
        let Survey { target, .. } = survey(self, module);
        Report::new(self, &target, &self.check_target(&target))
    }

    fn load<M: Module>(&self, module: M, mappings: Option<Mappings>) -> Result<M> {
        let survey = survey(self, &module);
        let checked = self.check_target(&survey.target);
        if !checked.plan.faults.is_empty() || !checked.rivals.is_empty() {
            let report = Report::new(self, &survey.target, &checked);
            self.debug_print(|| report.page());
            return Err(report.to_error());
        }
        self.debug_print(|| {
            let filled = survey
                .places
                .iter()
                .zip(&survey.target.slots)
                .zip(&checked.plan.fills)
                .filter(|(_, fill)| fill.is_some());
            let placed = filled.map(|((place, slot), _)| {
                let shape = if slot.is_linear {
                    slot.shape.iter().rev().copied().collect()
                } else {
                    slot.shape.to_vec()
                };
                (
                    shape,
                    tensors::device_name(&survey.devices[place.device].device),
                    slot.is_linear.then_some("transposed"),
                )
            });
            Report::without_suggestions(self, &survey.target, &checked).load_page(placed)
        });
        let key = |fill: &Fill| {
            fill.entry.map_or("", |entry| {
                &*self.origin(&checked.reading.table.entries[entry]).key
            })
        };
        let (requests, devices, assignments) =
            requests(&survey, &checked.plan, mappings.as_ref(), key);
        let flats = self
            .upload(&survey, &requests, &devices, mappings)
            .map_err(|error| self.error(error))?;
        let mut uses = vec![0; flats.len()];
        assignments
            .iter()
            .flatten()
            .for_each(|assignment| uses[assignment.request] += 1);
        // Everything is read and checked by now, so mapping cannot fail halfway through shared running statistics.
        Ok(module.map(&mut Assigner {
            assignments: assignments.into_iter(),
            flats,
            finished: HashMap::default(),
            uses,
        }))
    }

    fn upload(
        &self,
        survey: &Survey,
        requests: &[Request<'_>],
        devices: &[usize],
        mappings: Option<Mappings>,
    ) -> Result<Vec<Flat>> {
        self.admit(
            requests
                .iter()
                .map(|request| (request.key, &request.tensor)),
        )?;
        let device = |number: usize| &survey.devices[devices[number]].device;
        let mut supported = HashMap::default();
        for (number, request) in requests.iter().enumerate() {
            if let std::collections::hash_map::Entry::Vacant(place) =
                supported.entry((devices[number], request.dtype))
            {
                place.insert(
                    tensors::to_burn(request.dtype, device(number))
                        .map_err(|error| error.within(request.key))?,
                );
            }
        }
        let flat = |number: usize, bytes: Bytes| -> Flat {
            let Request { tensor, dtype, .. } = &requests[number];
            let (shape, burn_dtype) = (&[tensor.count()], supported[&(devices[number], *dtype)]);
            match dtype.kind() {
                Kind::Float => Box::new(tensors::upload::<1, burn::tensor::Float>(
                    bytes,
                    shape,
                    burn_dtype,
                    device(number),
                )),
                Kind::Bool => Box::new(tensors::upload::<1, Bool>(
                    bytes,
                    shape,
                    burn_dtype,
                    device(number),
                )),
                _ => Box::new(tensors::upload::<1, Int>(
                    bytes,
                    shape,
                    burn_dtype,
                    device(number),
                )),
            }
        };
        let mut flats: Vec<Option<Flat>> = requests.iter().map(|_| None).collect();
        if let Some(mut mappings) = mappings {
            for (number, request) in requests.iter().enumerate() {
                flats[number] = mappings
                    .bytes(&request.tensor, request.dtype)?
                    .map(|bytes| flat(number, bytes));
            }
        }
        let unread: Vec<_> = (0..requests.len())
            .filter(|&number| flats[number].is_none())
            .collect();
        Reader::run(|reader| {
            batch::read_overlapped(reader, requests, &unread, |buffers| {
                buffers.into_iter().for_each(|(number, buffer)| {
                    flats[number] = Some(flat(number, tensors::into_bytes(buffer)))
                });
                // A device may only have queued the uploads, which would keep every buffer alive.
                survey.devices.iter().try_for_each(|known| {
                    known
                        .device
                        .sync()
                        .map_err(|error| error!(Io, "the upload failed: {error}"))
                })
            })
        })?;
        Ok(flats.into_iter().flatten().collect())
    }
}

/// The distinct tensors to read, the device of each, and how each slot uses them.
fn requests<'a>(
    survey: &Survey,
    plan: &'a Plan,
    mappings: Option<&Mappings>,
    key: impl Fn(&Fill) -> &'a str,
) -> (Vec<Request<'a>>, Vec<usize>, Vec<Option<Assignment>>) {
    let (mut requests, mut devices, mut known) = (
        with_room(plan.fills.len()),
        Vec::new(),
        HashMap::with_capacity(plan.fills.len()),
    );
    let assign = |(fill, place): (&'a Option<Fill>, &survey::Place)| {
        let fill = fill.as_ref()?;
        // Flex copies a transposed view in each forward pass over a batch of one, so only a mapping is worth that.
        let is_swapped = place.is_transposed
            && mappings.is_some_and(|mappings| mappings.can_map(&fill.tensor, fill.dtype));
        let is_turned = place.is_transposed && !is_swapped;
        let tensor = if is_turned {
            fill.tensor.transpose()
        } else {
            fill.tensor.clone()
        };
        let shape = tensor.layout.shape.clone();
        let request = *known
            .entry((fill.tensor.identity(), is_turned, fill.dtype, place.device))
            .or_insert_with(|| {
                requests.push(Request {
                    key: key(fill),
                    tensor,
                    dtype: fill.dtype,
                });
                devices.push(place.device);
                requests.len() - 1
            });
        Some(Assignment {
            request,
            shape,
            is_swapped,
        })
    };
    let assignments = plan.fills.iter().zip(&survey.places).map(assign).collect();
    (requests, devices, assignments)
}

impl Assigner {
    fn assign<const D: usize, K: Basic + 'static>(
        &mut self,
        param: Param<Tensor<D, K>>,
    ) -> Param<Tensor<D, K>>
    where
        Tensor<D, K>: Parameter,
    {
        let Some(Assignment {
            request,
            shape,
            is_swapped,
        }) = self.assignments.next().flatten()
        else {
            return param;
        };
        let identity = (param.id.val(), request, is_swapped);
        if let Some(tied) = self
            .finished
            .get(&identity)
            .and_then(|tied| tied.downcast_ref::<Param<Tensor<D, K>>>())
        {
            return tied.clone();
        }
        let flat = self.flats[request]
            .downcast_ref::<Tensor<1, K>>()
            .expect("the checker matches kinds");
        let dims: [usize; D] = std::array::from_fn(|dim| shape[dim]);
        // To `reshape`, a 0 means "as it is".
        let tensor = if dims.contains(&0) {
            Tensor::empty(dims, (&flat.device(), flat.dtype()))
        } else {
            flat.clone().reshape(dims)
        };
        let id = param.id;
        let loaded = param.transform_for_load(
            if is_swapped {
                tensor.swap_dims(0, 1)
            } else {
                tensor
            },
            id,
        );
        if self.uses[request] > 1 {
            self.finished.insert(identity, Box::new(loaded.clone()));
        }
        loaded
    }
}

impl ModuleMapper for Assigner {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.assign(param)
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        self.assign(param)
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        self.assign(param)
    }
}
