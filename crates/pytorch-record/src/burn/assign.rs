//! Puts tensors into a module's parameters. They go by identity, since a hand-written `map` need
//! not follow the order of its `visit`.

use std::any::Any;
use std::rc::Rc;

use burn::module::{Module, ModuleMapper, Param, Parameter};
use burn::tensor::kind::Basic;
use burn::tensor::{Bool, Int, Tensor};
use foldhash::{HashMap, HashMapExt};
use smallvec::SmallVec;

use super::flat::Flat;
use crate::error::{Result, bail};
use crate::plan::Slot;
use crate::tensor::Dims;

/// What one slot gets.
pub struct Value {
    pub slot: usize,
    pub flat: Rc<Flat>,
    pub shape: Dims,
    /// Whether it is the parameter's transpose, to be viewed the other way round.
    pub is_swapped: bool,
    /// Equal for values that were read once.
    pub request: usize,
}

struct Assigner<'a> {
    slots: &'a [Slot],
    /// By slot, until it is assigned.
    values: Vec<Option<Value>>,
    slots_of_id: HashMap<u64, SmallVec<[usize; 1]>>,
    path: String,
    /// The length of the path at each level above.
    path_lengths: Vec<usize>,
    /// So that tied parameters stay one leaf of the gradient graph.
    tied: HashMap<Tie, Box<dyn Any>>,
}

#[derive(PartialEq, Eq, Hash)]
struct Tie {
    id: u64,
    request: usize,
    is_swapped: bool,
}

pub fn assign<M: Module>(
    module: M,
    slots: &[Slot],
    values: impl IntoIterator<Item = Value>,
) -> Result<M> {
    let mut assigner = Assigner {
        slots,
        values: slots.iter().map(|_| None).collect(),
        slots_of_id: HashMap::with_capacity(slots.len()),
        path: String::new(),
        path_lengths: Vec::new(),
        tied: HashMap::default(),
    };
    for (number, slot) in slots.iter().enumerate() {
        assigner
            .slots_of_id
            .entry(slot.id.expect("a parameter has an id"))
            .or_default()
            .push(number);
    }
    for value in values {
        let slot = value.slot;
        assigner.values[slot] = Some(value);
    }
    let module = module.map(&mut assigner);
    if let Some(left) = assigner.values.iter().flatten().next() {
        bail!(
            Usage,
            "the module's `map` passes over {}, which its `visit` shows",
            slots[left.slot].path
        );
    }
    Ok(module)
}

impl Assigner<'_> {
    /// The path tells apart the slots of one id, and stands in for an id that is new on each call.
    fn take_value(&mut self, id: u64) -> Option<Value> {
        let has_path = |&slot: &usize| self.slots[slot].path == self.path;
        let slot = match self.slots_of_id.get(&id) {
            Some(slots) => {
                let next_waiting = || {
                    slots
                        .iter()
                        .copied()
                        .find(|&slot| self.values[slot].is_some())
                };
                slots
                    .iter()
                    .copied()
                    .find(has_path)
                    .filter(|&slot| self.values[slot].is_some())
                    .or_else(next_waiting)
            }
            None => (0..self.slots.len())
                .find(has_path)
                .filter(|_| !self.path.is_empty()),
        };
        self.values[slot?].take()
    }

    fn fill<const D: usize, K: Basic + 'static>(
        &mut self,
        param: Param<Tensor<D, K>>,
    ) -> Param<Tensor<D, K>>
    where
        Tensor<D, K>: Parameter,
    {
        let id = param.id;
        let Some(value) = self.take_value(id.val()) else {
            return param;
        };
        let tie = Tie {
            id: id.val(),
            request: value.request,
            is_swapped: value.is_swapped,
        };
        if let Some(tied) = self
            .tied
            .get(&tie)
            .and_then(|tied| tied.downcast_ref::<Param<Tensor<D, K>>>())
        {
            return tied.clone();
        }
        let (Some(flat), Ok(shape)) = (
            value.flat.of_kind::<K>(),
            <[usize; D]>::try_from(&value.shape[..]),
        ) else {
            let slot = value.slot;
            self.values[slot] = Some(value);
            return param;
        };
        // To `reshape`, a 0 means "as it is".
        let mut tensor = match shape.contains(&0) {
            true => Tensor::empty(shape, (&flat.device(), flat.dtype())),
            false => flat.clone().reshape(shape),
        };
        if value.is_swapped {
            tensor = tensor.swap_dims(0, 1);
        }
        let loaded = param.transform_for_load(tensor, id);
        if self
            .slots_of_id
            .get(&id.val())
            .is_some_and(|slots| slots.len() > 1)
        {
            self.tied.insert(tie, Box::new(loaded.clone()));
        }
        loaded
    }
}

impl ModuleMapper for Assigner<'_> {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path_lengths.push(self.path.len());
        if self.path_lengths.len() > 1 {
            self.path.push('.');
        }
        self.path.push_str(name);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.truncate(self.path_lengths.pop().unwrap_or(0));
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.fill(param)
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        self.fill(param)
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        self.fill(param)
    }
}
