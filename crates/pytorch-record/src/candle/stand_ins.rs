//! Tensors of any shape that cost nothing: views of one block of zeros.

use candle_core::{DType, Device, DeviceLocation, Tensor};
use foldhash::HashMap;

use super::tensors;
use crate::error::Result;
use crate::read::Buffer;
use crate::tensor::layout::check_shape;

/// An allocator gets this much as untouched pages, and gives it back without changing its ways.
const LEAST_CPU_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct StandIns(HashMap<(DType, DeviceLocation), Tensor>);

impl StandIns {
    pub fn get(&mut self, shape: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
        check_shape(shape)?;
        let count = shape.iter().product();
        let kind = (dtype, device.location());
        if self
            .0
            .get(&kind)
            .is_none_or(|zeros| zeros.elem_count() < count)
        {
            self.0.insert(kind, zeros(count, dtype, device)?);
        }
        let view = self.0[&kind]
            .narrow(0, 0, count)
            .and_then(|flat| flat.reshape(shape));
        view.map_err(tensors::device_error)
    }
}

/// At least `count` of them.
fn zeros(count: usize, dtype: DType, device: &Device) -> Result<Tensor> {
    if !device.is_cpu() {
        return Tensor::zeros(count.max(1), dtype, device).map_err(tensors::device_error);
    }
    // Candle's own zeros would write to every page of a 16-bit tensor.
    let dtype = tensors::from_candle(dtype)?;
    let count = count.max(LEAST_CPU_BYTES / dtype.size());
    tensors::upload(Buffer::new(dtype, count)?, dtype, &[count], device)
}
