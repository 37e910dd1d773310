//! Loads into Candle.

// Candle's fastest way maps the file, which nothing changes during a run.
#![allow(unsafe_code)]

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use pytorch_record::PyTorchFileRecorder;

use crate::{Job, Loader, Measure};

pub fn run(job: &Job<'_>) -> Result<Measure> {
    let device = Device::new_cuda(0)?;
    let dtype: DType = job.dtype.to_string().parse()?;
    let weights = job.model.weights();
    let get_all = |vb: VarBuilder<'_>| -> candle_core::Result<Vec<Tensor>> {
        weights
            .iter()
            .map(|weight| vb.get(&*weight.shape, &weight.key))
            .collect()
    };
    let free_before = free_megabytes(&device)?;
    let (mut measure, tensors) = Measure::of(|| {
        let tensors = match job.loader {
            Loader::CandleTensors => {
                let tensors =
                    PyTorchFileRecorder::load(job.file)?.candle_tensors(dtype, &device)?;
                get_all(VarBuilder::from_tensors(tensors, dtype, &device))?
            }
            Loader::CandleModel => {
                PyTorchFileRecorder::load(job.file)?.candle_model(dtype, &device, get_all)?
            }
            // SAFETY: see the top of the file.
            _ => get_all(unsafe {
                VarBuilder::from_mmaped_safetensors(&[job.file], dtype, &device)
            }?)?,
        };
        device.synchronize()?;
        Ok(tensors)
    })?;
    measure.device_megabytes = free_before - free_megabytes(&device)?;
    for (weight, tensor) in weights.iter().zip(&tensors).filter(|_| job.checks_values) {
        let on_host = tensor.to_device(&Device::Cpu)?.to_dtype(DType::F32)?;
        weight.check(&on_host.flatten_all()?.to_vec1()?)?;
    }
    Ok(measure)
}

#[cfg(not(feature = "candle-cuda"))]
fn free_megabytes(_: &Device) -> Result<f64> {
    Ok(f64::NAN)
}

#[cfg(feature = "candle-cuda")]
fn free_megabytes(device: &Device) -> Result<f64> {
    let (free, _) = device
        .as_cuda_device()?
        .cuda_stream()
        .context()
        .mem_get_info()?;
    Ok(free as f64 / 1e6)
}

/// From pinned memory.
#[cfg(feature = "candle-cuda")]
pub fn bus_megabytes_per_millisecond() -> Result<f64> {
    const BYTES: usize = 256 << 20;
    const COPIES: usize = 8;
    let stream = Device::new_cuda(0)?.as_cuda_device()?.cuda_stream();
    // SAFETY: any bits are valid bytes.
    let host = unsafe { stream.context().alloc_pinned::<u8>(BYTES) }?;
    let mut on_device = stream.clone_htod(&host)?;
    stream.synchronize()?;
    let start = std::time::Instant::now();
    for _ in 0..COPIES {
        stream.memcpy_htod(&host, &mut on_device)?;
    }
    stream.synchronize()?;
    Ok((BYTES * COPIES) as f64 / 1e9 / start.elapsed().as_secs_f64())
}
