//! A module's current values, which stay on their devices until a writer wants them.

use std::sync::Arc;

use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::kind::Basic;
use burn::tensor::{Bool, DType as BurnDType, Int, Tensor, TensorData};
use foldhash::HashMap;

use super::tensors::{from_burn, host_data, is_in_host_memory};
use crate::error::Result;
use crate::tensor::held::OnHost;
use crate::tensor::{self, Dims};

#[derive(Default)]
struct Collector {
    values: Vec<tensor::Tensor>,
    /// So that the uses of one parameter give one tensor.
    by_id: HashMap<(u64, Dims), tensor::Tensor>,
}

/// A vector in this process's memory. Reading it piece by piece spares a copy of the whole.
struct InMemory<K: Basic>(Tensor<1, K>);

/// One for each parameter that a visit shows, in the shape that a load gives it.
pub fn of(module: &impl Module) -> Vec<tensor::Tensor> {
    let mut collector = Collector::default();
    module.visit(&mut collector);
    collector.values
}

impl Collector {
    fn add<const D: usize, K: Basic + 'static>(&mut self, id: u64, values: Tensor<D, K>) {
        let shape = values.dims();
        let dtype = from_burn(values.dtype());
        let fetch = move || -> Result<Arc<dyn OnHost>> {
            let is_plain = !matches!(values.dtype(), BurnDType::QFloat(_));
            if is_plain && !shape.contains(&0) && is_in_host_memory(&values.device()) {
                return Ok(Arc::new(InMemory(
                    values.clone().reshape([shape.iter().product::<usize>()]),
                )));
            }
            Ok(Arc::new(host_data(&values)?))
        };
        let held = self
            .by_id
            .entry((id, shape[..].into()))
            .or_insert_with(|| tensor::Tensor::held(dtype, &shape, fetch));
        self.values.push(held.clone());
    }
}

impl ModuleVisitor for Collector {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.add(param.id.val(), param.transform_for_save().val().detach());
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.add(param.id.val(), param.transform_for_save().val());
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.add(param.id.val(), param.transform_for_save().val());
    }
}

impl OnHost for TensorData {
    fn read(&self, start: usize, out: &mut [u8]) -> Result<()> {
        out.copy_from_slice(&self.as_bytes()[start * self.dtype().size()..][..out.len()]);
        Ok(())
    }
}

impl<K: Basic> OnHost for InMemory<K> {
    fn read(&self, start: usize, out: &mut [u8]) -> Result<()> {
        let count = out.len() / from_burn(self.0.dtype()).size();
        host_data(&self.0.clone().narrow(0, start, count))?.read(0, out)
    }
}
