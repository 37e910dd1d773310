//! One load of a folder of quantized layers, for `xtask/python/bench_quantized.py`.

use std::time::{Duration, Instant};

use anyhow::Result;
use burn::module::Param;
use burn::nn::{Initializer, LinearConfig};
use burn::prelude::*;
use pytorch_record::{LoadArgs, PyTorchFileRecorder};

/// `into` is one of Candle's dtypes, or `burn`.
pub fn load(folder: &str, into: &str) -> Result<Duration> {
    let start = Instant::now();
    let record =
        PyTorchFileRecorder::load(LoadArgs::new(folder).with_key_remap(r"\.down_proj$", ""))?;
    let (count, device) = (record.tensors().len(), Device::flex());
    match (
        into,
        record
            .tensors()
            .next()
            .map_or(&[][..], |first| first.shape()),
    ) {
        ("burn", &[outputs, inputs]) => {
            let layers = (0..count).map(|_| {
                LinearConfig::new(inputs, outputs)
                    .with_bias(false)
                    .init(&device)
            });
            std::mem::forget(record.load_into(Vec::from_iter(layers))?);
        }
        ("burn", shape) => {
            let experts = (0..count).map(|_| Initializer::Zeros.init(shape.to_vec(), &device));
            std::mem::forget(record.load_into(Vec::<Param<Tensor<3>>>::from_iter(experts))?);
        }
        (dtype, _) => {
            std::mem::forget(record.candle_tensors(dtype.parse()?, &candle_core::Device::Cpu)?)
        }
    }
    Ok(start.elapsed())
}
