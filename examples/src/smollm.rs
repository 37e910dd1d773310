//! SmolLM2, a Llama with grouped-query attention whose file holds bf16.

use anyhow::Result;
use burn::nn::{Embedding, EmbeddingConfig, Linear, LinearConfig, RmsNorm, RmsNormConfig};
use burn::nn::{RotaryEncoding, RotaryEncodingConfig, SwiGlu, SwiGluConfig};
use burn::prelude::*;
use burn::tensor::activation::softmax;
use pytorch_record::{LoadArgs, PyTorchFileRecorder, Trace};
use tokenizers::Tokenizer;

pub const SOURCE: &str = "hf://HuggingFaceTB/SmolLM2-135M-Instruct";

const HEAD_DIM: usize = 64;
const LONGEST_TEXT: usize = 1024;

#[derive(serde::Deserialize)]
struct Config {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_key_value_heads: usize,
    rms_norm_eps: f64,
    rope_theta: f32,
}

#[derive(Module, Debug)]
pub struct SmolLm {
    tokens: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Linear,
    rotary: RotaryEncoding,
}

#[derive(Module, Debug)]
struct Layer {
    attention_norm: RmsNorm,
    attention: Attention,
    ffn_norm: RmsNorm,
    swiglu: SwiGlu,
    down: Linear,
}

#[derive(Module, Debug)]
struct Attention {
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
}

/// Each layer's keys and values for the tokens so far.
#[derive(Default)]
pub struct Cache(Vec<Option<[Tensor<4>; 2]>>);

/// The source with the port's rules.
pub fn args(source: &str) -> LoadArgs {
    LoadArgs::new(source)
        .with_key_remap(
            r"^model\.layers\.(\d+)\.mlp\.down_proj\.",
            "layers.${1}.down.",
        )
        .with_key_remap(
            r"^model\.layers\.(\d+)\.self_attn\.k_proj\.",
            "layers.${1}.attention.key.",
        )
        .with_key_remap(
            r"^model\.layers\.(\d+)\.self_attn\.o_proj\.",
            "layers.${1}.attention.output.",
        )
        .with_key_remap(
            r"^model\.layers\.(\d+)\.self_attn\.q_proj\.",
            "layers.${1}.attention.query.",
        )
        .with_key_remap(
            r"^model\.layers\.(\d+)\.self_attn\.v_proj\.",
            "layers.${1}.attention.value.",
        )
        .with_key_remap(r"^model\.layers\.(\d+)\.mlp\.", "layers.${1}.swiglu.")
        .with_key_remap(
            r"^model\.layers\.(\d+)\.input_layernorm\.",
            "layers.${1}.attention_norm.",
        )
        .with_key_remap(
            r"^model\.layers\.(\d+)\.post_attention_layernorm\.",
            "layers.${1}.ffn_norm.",
        )
        .with_key_remap(r"^model\.embed_tokens\.", "tokens.")
        .with_key_remap(r"^model\.", "")
        .with_tie(r"^tokens\.weight$", "head.weight")
        .with_rotary_to_interleaved(r"\b(query|key)\.", HEAD_DIM)
}

pub fn load(source: &str, device: &Device) -> Result<(SmolLm, Tokenizer)> {
    let record = PyTorchFileRecorder::load(args(source))?;
    let model = record.load_into(SmolLm::new(&crate::json(&record, "config.json")?, device))?;
    Ok((model, crate::tokenizer(&record)?))
}

/// A question in the model's chat format.
pub fn chat(question: &str) -> String {
    let system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face";
    format!(
        "<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    )
}

impl SmolLm {
    fn new(config: &Config, device: &Device) -> Self {
        let (width, shared_width) = (config.hidden_size, config.num_key_value_heads * HEAD_DIM);
        let linear = |inputs, outputs| {
            LinearConfig::new(inputs, outputs)
                .with_bias(false)
                .init(device)
        };
        let norm = || {
            RmsNormConfig::new(width)
                .with_epsilon(config.rms_norm_eps)
                .init(device)
        };
        let layer = |_| Layer {
            attention_norm: norm(),
            attention: Attention {
                query: linear(width, width),
                key: linear(width, shared_width),
                value: linear(width, shared_width),
                output: linear(width, width),
            },
            ffn_norm: norm(),
            swiglu: SwiGluConfig::new(width, config.intermediate_size).init(device),
            down: linear(config.intermediate_size, width),
        };
        Self {
            tokens: EmbeddingConfig::new(config.vocab_size, width).init(device),
            layers: (0..config.num_hidden_layers).map(layer).collect(),
            norm: norm(),
            head: linear(width, config.vocab_size),
            rotary: RotaryEncodingConfig::new(LONGEST_TEXT, HEAD_DIM)
                .with_theta(config.rope_theta)
                .init(device),
        }
    }

    /// The logits of the token after the last. `ids` are those that `cache` has not seen.
    pub fn forward(&self, ids: Tensor<2, Int>, cache: &mut Cache, trace: &Trace) -> Tensor<2> {
        let length = ids.dims()[1];
        cache.0.resize(self.layers.len(), None);
        let mut x = self.tokens.forward(ids);
        for (number, (layer, past)) in self.layers.iter().zip(&mut cache.0).enumerate() {
            let attended = layer.attention.forward(
                layer.attention_norm.forward(x.clone()),
                &self.rotary,
                past,
            );
            x = x + trace.check(format_args!("model.layers.{number}.self_attn"), attended);
            let fed = layer
                .down
                .forward(layer.swiglu.forward(layer.ffn_norm.forward(x.clone())));
            x = trace.check(format_args!("model.layers.{number}"), x + fed);
        }
        self.head.forward(
            trace
                .check("model.norm", self.norm.forward(x))
                .narrow(1, length - 1, 1)
                .squeeze_dim(1),
        )
    }
}

impl Attention {
    fn forward(
        &self,
        x: Tensor<3>,
        rotary: &RotaryEncoding,
        past: &mut Option<[Tensor<4>; 2]>,
    ) -> Tensor<3> {
        let [batch, length, width] = x.dims();
        let start = past.as_ref().map_or(0, |[keys, _]| keys.dims()[2]);
        let heads = |layer: &Linear| {
            layer
                .forward(x.clone())
                .reshape([0, 0, -1, HEAD_DIM as i64])
                .swap_dims(1, 2)
        };
        let queries = rotary.apply(heads(&self.query), start);
        let mut seen = [rotary.apply(heads(&self.key), start), heads(&self.value)];
        if let Some(past) = past {
            seen = [0, 1].map(|i| Tensor::cat(vec![past[i].clone(), seen[i].clone()], 2));
        }
        *past = Some(seen.clone());
        // Each key and value head serves a group of query heads.
        let group = queries.dims()[1] / seen[0].dims()[1];
        let [keys, values] = seen.map(|shared| {
            shared
                .unsqueeze_dim::<5>(2)
                .repeat_dim(2, group)
                .flatten::<4>(1, 2)
        });
        let scores = queries.matmul(keys.transpose()) / (HEAD_DIM as f32).sqrt();
        let future =
            Tensor::<2, Bool>::tril_mask([length, start + length], start as i64, &x.device());
        let weights = softmax(scores.mask_fill(future.unsqueeze(), f32::NEG_INFINITY), 3);
        self.output.forward(
            weights
                .matmul(values)
                .swap_dims(1, 2)
                .reshape([batch, length, width]),
        )
    }
}
