//! Loads into Burn.

use std::time::Instant;

use anyhow::Result;
use burn::nn::{Embedding, EmbeddingConfig, Linear, LinearConfig, RmsNorm, RmsNormConfig};
use burn::prelude::*;
use burn::tensor::DType;
use burn_store::{ModuleSnapshot, PyTorchToBurnAdapter, SafetensorsStore};
use pytorch_record::{LoadArgs, PyTorchFileRecorder};

use crate::weights::Llama;
use crate::{Job, Loader, Measure};

#[derive(Module, Debug)]
struct Model {
    embed: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Linear,
}

#[derive(Module, Debug)]
struct Layer {
    projections: Vec<Linear>,
    norms: Vec<RmsNorm>,
}

pub fn run(job: &Job<'_>) -> Result<Measure> {
    let device = Device::default();
    device.sync()?;
    let mut model = Model::new(job.model, &device);
    let (mut measure, model) = Measure::of(|| {
        if job.loader == Loader::LoadInto {
            let args = LoadArgs::new(job.file).with_float_dtype(job.dtype);
            model = PyTorchFileRecorder::load(args)?.load_into(model)?;
        } else {
            model.load_from(
                &mut SafetensorsStore::from_file(job.file).with_from_adapter(PyTorchToBurnAdapter),
            )?;
        }
        device.sync()?;
        Ok(model)
    })?;
    if let Some(usage) = device.memory_pool_usage() {
        measure.device_megabytes = usage.bytes_reserved as f64 / 1e6;
    }
    if job.checks_values {
        for (weight, tensor) in job.model.weights().iter().zip(model.in_pytorchs_layout()) {
            weight.check(&tensor.cast(DType::F32).try_to_data()?.try_into_vec_as()?)?;
        }
        measure.forward_milliseconds = [model.time_forward(1)?, model.time_forward(128)?];
    }
    Ok(measure)
}

impl Model {
    fn new(llama: Llama, device: &Device) -> Self {
        let linear = |[inputs, outputs]: [usize; 2]| {
            LinearConfig::new(inputs, outputs)
                .with_bias(false)
                .init(device)
        };
        let norm = || RmsNormConfig::new(llama.width).init(device);
        let layer = |_| Layer {
            projections: llama.projections().map(linear).into(),
            norms: vec![norm(), norm()],
        };
        Self {
            embed: EmbeddingConfig::new(llama.vocabulary(), llama.width).init(device),
            layers: (0..llama.layers).map(layer).collect(),
            norm: norm(),
            head: linear([llama.width, llama.vocabulary()]),
        }
    }

    fn in_pytorchs_layout(&self) -> Vec<Tensor<2>> {
        let of_linear = |linear: &Linear| linear.weight.val().transpose();
        let of_norm = |norm: &RmsNorm| norm.gamma.val().unsqueeze();
        let mut tensors = vec![self.embed.weight.val()];
        for layer in &self.layers {
            tensors.extend(layer.projections.iter().map(of_linear));
            tensors.extend(layer.norms.iter().map(of_norm));
        }
        tensors.extend([of_norm(&self.norm), of_linear(&self.head)]);
        tensors
    }

    /// Multiplies by every Linear weight once. The first pass compiles and tunes, and is not timed.
    fn time_forward(&self, tokens: usize) -> Result<f64> {
        let weight = self.embed.weight.val();
        let (device, dtype) = (weight.device(), weight.dtype());
        let linears = || {
            self.layers
                .iter()
                .flat_map(|layer| &layer.projections)
                .chain([&self.head])
        };
        let input = |linear: &Linear| {
            Tensor::<3>::ones([1, tokens, linear.weight.dims()[0]], (&device, dtype))
        };
        let inputs: Vec<_> = linears().map(input).collect();
        let pass = || -> Result<f64> {
            let start = Instant::now();
            let _outputs: Vec<_> = linears()
                .zip(&inputs)
                .map(|(linear, x)| linear.forward(x.clone()))
                .collect();
            device.sync()?;
            Ok(start.elapsed().as_secs_f64() * 1e3)
        };
        pass()?;
        pass()
    }
}
