//! A model with Llama's shapes, whose every value follows from its place.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use half::bf16;
use pytorch_record::{DType, LoadArgs, PyTorchFileRecorder};
use rayon::prelude::*;

/// By default 156 tensors, of 7.94 GB in bf16.
#[derive(clap::Args, Clone, Copy)]
pub struct Llama {
    #[arg(long, default_value_t = 17)]
    pub layers: usize,
    /// A multiple of 64.
    #[arg(long, default_value_t = 4096)]
    pub width: usize,
}

/// One tensor, in PyTorch's layout.
pub struct Weight {
    pub key: String,
    pub shape: Vec<usize>,
    seed: u64,
}

impl Llama {
    pub fn vocabulary(self) -> usize {
        self.width * 32_000 / 4096
    }

    /// The inputs and outputs of a layer's projections: query, key, value, output, gate, up, down.
    pub fn projections(self) -> [[usize; 2]; 7] {
        let (width, shared, hidden) = (self.width, self.width / 4, self.width * 7 / 2);
        [
            [width, width],
            [width, shared],
            [width, shared],
            [width, width],
            [width, hidden],
            [width, hidden],
            [hidden, width],
        ]
    }

    /// In the order of the Burn model's fields.
    pub fn weights(self) -> Vec<Weight> {
        let mut weights = Vec::new();
        let mut add = |module: String, shape: &[usize]| {
            weights.push(Weight {
                key: format!("{module}.weight"),
                shape: shape.into(),
                seed: weights.len() as u64,
            });
        };
        add("embed".into(), &[self.vocabulary(), self.width]);
        for layer in 0..self.layers {
            for (number, [inputs, outputs]) in self.projections().into_iter().enumerate() {
                add(
                    format!("layers.{layer}.projections.{number}"),
                    &[outputs, inputs],
                );
            }
            for number in 0..2 {
                add(format!("layers.{layer}.norms.{number}"), &[self.width]);
            }
        }
        add("norm".into(), &[self.width]);
        add("head".into(), &[self.vocabulary(), self.width]);
        weights
    }

    pub fn count(self) -> usize {
        self.weights().iter().map(Weight::count).sum()
    }

    /// A safetensors file and a `.pt`, unless they are there.
    pub fn write(self, folder: &Path, dtype: DType) -> Result<[PathBuf; 2]> {
        let path = |extension| {
            folder.join(format!(
                "llama-{}x{}-{dtype}.{extension}",
                self.layers, self.width
            ))
        };
        let [safetensors, pt] = ["safetensors", "pt"].map(path);
        if !pt.exists() {
            std::fs::create_dir_all(folder)?;
            let weights = self
                .weights()
                .into_iter()
                .map(|weight| (weight.key.clone(), weight));
            safetensors::serialize_to_file(weights, None, &safetensors)?;
            // Every float type holds these values exactly.
            let record =
                PyTorchFileRecorder::load(LoadArgs::new(&safetensors).with_float_dtype(dtype))?;
            if dtype != DType::BF16 {
                record.save(&safetensors)?;
            }
            record.save(&pt)?;
        }
        Ok([safetensors, pt])
    }
}

impl Weight {
    fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// Of either sign, and between 1/128 and 1/32.
    fn value(&self, position: usize) -> bf16 {
        let mixed = (self.seed << 40 | position as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let bits = ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 48) as u16;
        bf16::from_bits(bits & 0x80ff | 0x3c00)
    }

    pub fn check(&self, values: &[f32]) -> Result<()> {
        let is_wrong =
            |&position: &usize| values.get(position) != Some(&self.value(position).to_f32());
        match (0..self.count()).into_par_iter().find_first(is_wrong) {
            Some(position) => bail!("{} is wrong at {position}", self.key),
            None => Ok(()),
        }
    }
}

impl safetensors::View for Weight {
    fn dtype(&self) -> safetensors::Dtype {
        safetensors::Dtype::BF16
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let values: Vec<_> = (0..self.count())
            .into_par_iter()
            .map(|position| self.value(position))
            .collect();
        bytemuck::cast_slice(&values).to_vec().into()
    }

    fn data_len(&self) -> usize {
        self.count() * size_of::<bf16>()
    }
}
