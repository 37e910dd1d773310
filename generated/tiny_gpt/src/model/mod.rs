//! The model, with one struct for each of PyTorch's classes.

use burn::nn::{
    Dropout, DropoutConfig, Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear,
    LinearConfig,
};
use burn::prelude::*;
use burn::tensor::activation;
use pytorch_record::Scope;

use crate::{ops, sizes};

/// `TinyGpt`, from `exports.py:64`.
#[derive(Module, Debug)]
pub struct TinyGpt {
    pub position_ids: Tensor<1, Int>,
    pub tokens: Embedding,
    pub positions: Embedding,
    pub blocks: Vec<Block>,
}

impl TinyGpt {
    /// With no weights yet; [`load`](crate::load) fills them in.
    pub fn init(device: &Device) -> Self {
        Self {
            position_ids: Tensor::<1, Int>::arange(0..16, device),
            tokens: EmbeddingConfig::new(20, 8).init(device),
            positions: EmbeddingConfig::new(16, 8).init(device),
            blocks: vec![
                BlockConfig {
                    out_features: 12,
                    has_norm: false,
                }
                .init(device),
                BlockConfig {
                    out_features: 12,
                    has_norm: true,
                }
                .init(device),
                BlockConfig {
                    out_features: 16,
                    has_norm: true,
                }
                .init(device),
            ],
        }
    }

    /// - `input_ids`: `[batch, length]`
    pub fn forward(&self, input_ids: Tensor<2, Int>) -> Tensor<3> {
        self.forward_traced(input_ids, &Scope::default())
    }

    /// The same, with each module's output checked against a trace of PyTorch's.
    pub fn forward_traced(&self, input_ids: Tensor<2, Int>, trace: &Scope) -> Tensor<3> {
        sizes::check(&input_ids);
        let [_, length] = input_ids.dims();
        let position_ids = self.position_ids.clone().slice_dim(0, ..length);
        let mut x = self.tokens.forward(input_ids)
            + self
                .positions
                .weight
                .val()
                .take::<_, 2>(0, position_ids)
                .unsqueeze::<3>();
        for (index, block) in self.blocks.iter().enumerate() {
            x = block.forward(x, &trace.at(format_args!("blocks.{index}")));
        }
        ops::linear(x, self.tokens.weight.val(), None)
    }
}

/// `Block`, from `exports.py:46`.
#[derive(Module, Debug)]
pub struct Block {
    pub norm: Option<LayerNorm>,
    pub attention: Attention,
    pub mlp: BlockMlp,
}

/// What differs between the modules that are a [`Block`].
#[derive(Debug, Clone)]
pub struct BlockConfig {
    pub out_features: usize,
    pub has_norm: bool,
}

impl BlockConfig {
    pub fn init(self, device: &Device) -> Block {
        Block {
            norm: self
                .has_norm
                .then(|| LayerNormConfig::new(8).with_epsilon(1e-6).init(device)),
            attention: Attention::init(device),
            mlp: BlockMlpConfig {
                out_features: self.out_features,
            }
            .init(device),
        }
    }
}

impl Block {
    pub fn forward(&self, x: Tensor<3>, trace: &Scope) -> Tensor<3> {
        let normed = if let Some(part) = &self.norm {
            part.forward(x.clone())
        } else {
            x.clone()
        };
        let attention_output = self.attention.forward(normed, &trace.at("attention"));
        let x = x + attention_output;
        let mlp_output = self.mlp.forward(x.clone(), &trace.at("mlp"));
        trace.check(x + mlp_output)
    }
}

/// `Attention`, from `exports.py:32`.
#[derive(Module, Debug)]
pub struct Attention {
    pub qkv: Linear,
    pub out: Linear,
}

impl Attention {
    pub fn init(device: &Device) -> Self {
        Self {
            qkv: LinearConfig::new(8, 24).init(device),
            out: LinearConfig::new(8, 8).with_bias(false).init(device),
        }
    }

    pub fn forward(&self, x: Tensor<3>, trace: &Scope) -> Tensor<3> {
        let [batch, length, _] = x.dims();
        let projected = self
            .qkv
            .forward(x)
            .reshape([batch, length, 6, 4])
            .swap_dims(1, 2);
        let query = projected.clone().slice_dim(1, ..2);
        let key = projected.clone().slice_dim(1, 2..4);
        let value = projected.slice_dim(1, 4..6);
        let attended = ops::attention(query, key, value, ops::Mask::Causal, None);
        trace.check(
            self.out
                .forward(attended.swap_dims(1, 2).reshape([batch, length, 8])),
        )
    }
}

/// `blocks.0.mlp`, `blocks.1.mlp` and 1 more.
#[derive(Module, Debug)]
pub struct BlockMlp {
    pub linear_0: Linear,
    pub dropout: Dropout,
    pub linear_3: Linear,
}

/// What differs between the modules that are a [`BlockMlp`].
#[derive(Debug, Clone)]
pub struct BlockMlpConfig {
    pub out_features: usize,
}

impl BlockMlpConfig {
    pub fn init(self, device: &Device) -> BlockMlp {
        BlockMlp {
            linear_0: LinearConfig::new(8, self.out_features).init(device),
            dropout: DropoutConfig::new(0.1).init(),
            linear_3: LinearConfig::new(self.out_features, 8).init(device),
        }
    }
}

impl BlockMlp {
    pub fn forward(&self, x: Tensor<3>, trace: &Scope) -> Tensor<3> {
        let x = self.linear_3.forward(
            self.dropout
                .forward(activation::gelu(self.linear_0.forward(x))),
        );
        trace.check(x)
    }
}
