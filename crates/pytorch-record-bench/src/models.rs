//! The models that the benchmark's files fill.

use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::prelude::*;

#[derive(Debug, Clone, Copy)]
pub enum Architecture {
    Transformer {
        vocabulary: usize,
        width: usize,
        layers: usize,
    },
    Convolutions {
        channels: usize,
        layers: usize,
    },
    OneTable {
        rows: usize,
        width: usize,
    },
    Norms {
        width: usize,
        layers: usize,
    },
}

/// Each architecture uses some of the fields.
#[derive(Module, Debug, Default)]
pub struct Model {
    embed: Option<Embedding>,
    layers: Vec<Layer>,
    convs: Vec<Conv2d>,
    norms: Vec<LayerNorm>,
}

#[derive(Module, Debug)]
struct Layer {
    attention: Vec<Linear>,
    up: Linear,
    down: Linear,
    norm: LayerNorm,
}

impl Model {
    pub fn new(architecture: Architecture, device: &Device) -> Self {
        let linear = |inputs, outputs| LinearConfig::new(inputs, outputs).init(device);
        let norm = |width| LayerNormConfig::new(width).init(device);
        let embed = |rows, width| Some(EmbeddingConfig::new(rows, width).init(device));
        match architecture {
            Architecture::Transformer {
                vocabulary,
                width,
                layers,
            } => {
                let attention = || (0..4).map(|_| linear(width, width)).collect();
                let layer = |_| Layer {
                    attention: attention(),
                    up: linear(width, 4 * width),
                    down: linear(4 * width, width),
                    norm: norm(width),
                };
                Self {
                    embed: embed(vocabulary, width),
                    layers: (0..layers).map(layer).collect(),
                    ..Self::default()
                }
            }
            Architecture::Convolutions { channels, layers } => Self {
                convs: (0..layers)
                    .map(|_| Conv2dConfig::new([channels; 2], [3, 3]).init(device))
                    .collect(),
                ..Self::default()
            },
            Architecture::OneTable { rows, width } => Self {
                embed: embed(rows, width),
                ..Self::default()
            },
            Architecture::Norms { width, layers } => Self {
                norms: (0..layers).map(|_| norm(width)).collect(),
                ..Self::default()
            },
        }
    }

    /// Multiplies by every Linear weight once.
    pub fn forward(&self, tokens: usize) -> Tensor<3> {
        let embed = self.embed.as_ref().expect("a transformer");
        let start =
            embed.forward(Tensor::arange(0..tokens as i64, &embed.weight.device()).unsqueeze());
        self.layers.iter().fold(start, |x, layer| {
            let x = layer
                .attention
                .iter()
                .fold(x, |x, linear| linear.forward(x));
            layer.norm.forward(layer.down.forward(layer.up.forward(x)))
        })
    }
}

/// The keys that a Candle model of an architecture asks for, in its order.
pub fn keys(architecture: Architecture) -> Vec<String> {
    let both = |module: String| [format!("{module}.weight"), format!("{module}.bias")];
    let embed = ["embed.weight".to_owned()];
    match architecture {
        Architecture::Transformer { layers, .. } => {
            let parts = [
                "attention.0",
                "attention.1",
                "attention.2",
                "attention.3",
                "up",
                "down",
                "norm",
            ];
            embed
                .into_iter()
                .chain(
                    (0..layers)
                        .flat_map(|i| parts.map(|part| format!("layers.{i}.{part}")))
                        .flat_map(both),
                )
                .collect()
        }
        Architecture::Convolutions { layers, .. } => (0..layers)
            .flat_map(|i| both(format!("convs.{i}")))
            .collect(),
        Architecture::OneTable { .. } => embed.into(),
        Architecture::Norms { layers, .. } => (0..layers)
            .flat_map(|i| both(format!("norms.{i}")))
            .collect(),
    }
}
