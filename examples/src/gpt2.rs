//! DistilGPT2, on Burn's own pre-norm transformer layer.

use anyhow::Result;
use burn::nn::activation::ActivationConfig;
use burn::nn::attention::generate_autoregressive_mask;
use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderLayer};
use burn::nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::prelude::*;
use pytorch_record::{LoadArgs, PyTorchFileRecorder, Trace};
use tokenizers::Tokenizer;

pub const SOURCE: &str = "hf://distilbert/distilgpt2";

#[derive(serde::Deserialize)]
struct Config {
    vocab_size: usize,
    n_positions: usize,
    n_embd: usize,
    n_head: usize,
    n_layer: usize,
}

#[derive(Module, Debug)]
pub struct Gpt2 {
    tokens: Embedding,
    positions: Embedding,
    layers: Vec<TransformerEncoderLayer>,
    norm: LayerNorm,
    head: Linear,
}

/// The source with the port's rules.
pub fn args(source: &str) -> LoadArgs {
    LoadArgs::new(source)
        .with_key_remap(
            r"^transformer\.h\.(\d+)\.attn\.c_attn\.weight$",
            "layers.${1}.self_attn.in_proj_weight",
        )
        .with_key_remap(
            r"^transformer\.h\.(\d+)\.attn\.c_attn\.bias$",
            "layers.${1}.self_attn.in_proj_bias",
        )
        .with_key_remap(
            r"^transformer\.h\.(\d+)\.attn\.c_proj\.",
            "layers.${1}.self_attn.out_proj.",
        )
        .with_key_remap(
            r"^transformer\.h\.(\d+)\.mlp\.c_fc\.",
            "layers.${1}.linear1.",
        )
        .with_key_remap(
            r"^transformer\.h\.(\d+)\.mlp\.c_proj\.",
            "layers.${1}.linear2.",
        )
        .with_key_remap(
            r"^transformer\.h\.(\d+)\.ln_(\d+)\.",
            "layers.${1}.norm${2}.",
        )
        .with_key_remap(r"^transformer\.ln_f\.", "norm.")
        .with_key_remap(r"^transformer\.wpe\.", "positions.")
        .with_key_remap(r"^transformer\.wte\.", "tokens.")
        .with_transpose(r"^layers\.\d+\.self_attn\.in_proj_weight$")
        .with_transpose(r"^layers\.\d+\.linear\d+\.weight$")
        .with_transpose(r"^layers\.\d+\.self_attn\.out_proj\.weight$")
        .with_tie(r"^tokens\.weight$", "head.weight")
}

pub fn load(source: &str, device: &Device) -> Result<(Gpt2, Tokenizer)> {
    let record = PyTorchFileRecorder::load(args(source))?;
    let model = record.load_into(Gpt2::new(&crate::json(&record, "config.json")?, device))?;
    Ok((model, crate::tokenizer(&record)?))
}

impl Gpt2 {
    fn new(config: &Config, device: &Device) -> Self {
        let width = config.n_embd;
        let layer = TransformerEncoderConfig::new(width, 4 * width, config.n_head, config.n_layer)
            .with_norm_first(true)
            .with_activation(ActivationConfig::GeluApproximate)
            .with_dropout(0.0);
        Self {
            tokens: EmbeddingConfig::new(config.vocab_size, width).init(device),
            positions: EmbeddingConfig::new(config.n_positions, width).init(device),
            layers: (0..config.n_layer)
                .map(|_| TransformerEncoderLayer::new(&layer, device))
                .collect(),
            norm: LayerNormConfig::new(width).init(device),
            head: LinearConfig::new(width, config.vocab_size)
                .with_bias(false)
                .init(device),
        }
    }

    /// The logits of the token after the last.
    pub fn forward(&self, ids: Tensor<2, Int>, trace: &Trace) -> Tensor<2> {
        let ([batch, length], device) = (ids.dims(), ids.device());
        let mask = generate_autoregressive_mask(batch, length, &device);
        let positions = Tensor::arange(0..length as i64, &device).unsqueeze();
        let mut x = trace.check(
            "transformer.drop",
            self.tokens.forward(ids) + self.positions.forward(positions),
        );
        for (number, layer) in self.layers.iter().enumerate() {
            x = trace.check(
                format_args!("transformer.h.{number}"),
                layer.forward(x, None, Some(mask.clone())),
            );
        }
        let x = trace.check("transformer.ln_f", self.norm.forward(x));
        self.head.forward(x.narrow(1, length - 1, 1).squeeze_dim(1))
    }
}
