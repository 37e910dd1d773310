//! all-MiniLM-L6-v2, a BERT that embeds sentences, on Burn's own `TransformerEncoder`.

use anyhow::Result;
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig};
use burn::prelude::*;
use pytorch_record::{LoadArgs, PyTorchFileRecorder, Trace};
use tokenizers::Tokenizer;

pub const SOURCE: &str = "hf://sentence-transformers/all-MiniLM-L6-v2";

#[derive(serde::Deserialize)]
pub struct Config {
    vocab_size: usize,
    pub hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    num_hidden_layers: usize,
    max_position_embeddings: usize,
    type_vocab_size: usize,
    layer_norm_eps: f64,
}

#[derive(Module, Debug)]
pub struct MiniLm {
    words: Embedding,
    positions: Embedding,
    token_types: Embedding,
    norm: LayerNorm,
    encoder: TransformerEncoder,
}

/// The source with the port's rules.
pub fn args(source: &str) -> LoadArgs {
    LoadArgs::new(source)
        .with_key_remap(
            r"^encoder\.layer\.(\d+)\.attention\.output\.LayerNorm\.",
            "encoder.layers.${1}.norm_1.",
        )
        .with_key_remap(
            r"^encoder\.layer\.(\d+)\.attention\.output\.dense\.",
            "encoder.layers.${1}.mha.output.",
        )
        .with_key_remap(
            r"^encoder\.layer\.(\d+)\.attention\.self\.",
            "encoder.layers.${1}.mha.",
        )
        .with_key_remap(
            r"^encoder\.layer\.(\d+)\.intermediate\.dense\.",
            "encoder.layers.${1}.pwff.linear_inner.",
        )
        .with_key_remap(
            r"^encoder\.layer\.(\d+)\.output\.LayerNorm\.",
            "encoder.layers.${1}.norm_2.",
        )
        .with_key_remap(
            r"^encoder\.layer\.(\d+)\.output\.dense\.",
            "encoder.layers.${1}.pwff.linear_outer.",
        )
        .with_key_remap(r"^embeddings\.LayerNorm\.", "norm.")
        .with_key_remap(r"^embeddings\.position_embeddings\.", "positions.")
        .with_key_remap(r"^embeddings\.token_type_embeddings\.", "token_types.")
        .with_key_remap(r"^embeddings\.word_embeddings\.", "words.")
        .with_allow_unused(r"^pooler\.dense\.(bias|weight)$")
}

pub fn load(source: &str, device: &Device) -> Result<(MiniLm, Tokenizer)> {
    let record = PyTorchFileRecorder::load(args(source))?;
    let model = record.load_into(MiniLm::new(&crate::json(&record, "config.json")?, device))?;
    let mut tokenizer = crate::tokenizer(&record)?;
    tokenizer.with_padding(None);
    Ok((model, tokenizer))
}

impl MiniLm {
    pub fn new(config: &Config, device: &Device) -> Self {
        let (width, epsilon) = (config.hidden_size, config.layer_norm_eps);
        let embedding = |count| EmbeddingConfig::new(count, width).init(device);
        let encoder = TransformerEncoderConfig::new(
            width,
            config.intermediate_size,
            config.num_attention_heads,
            config.num_hidden_layers,
        );
        Self {
            words: embedding(config.vocab_size),
            positions: embedding(config.max_position_embeddings),
            token_types: embedding(config.type_vocab_size),
            norm: LayerNormConfig::new(width)
                .with_epsilon(epsilon)
                .init(device),
            encoder: encoder
                .with_layer_norm_eps(epsilon)
                .with_dropout(0.0)
                .init(device),
        }
    }

    /// The state of each token.
    pub fn forward(&self, ids: Tensor<2, Int>, trace: &Trace) -> Tensor<3> {
        let positions = Tensor::arange(0..ids.dims()[1] as i64, &ids.device()).unsqueeze();
        let sum = self.token_types.forward(ids.zeros_like())
            + self.words.forward(ids)
            + self.positions.forward(positions);
        let embedded = trace.check("embeddings", self.norm.forward(sum));
        trace.check(
            "encoder",
            self.encoder.forward(TransformerEncoderInput::new(embedded)),
        )
    }

    /// One vector of length 1 for each sentence.
    pub fn embed(
        &self,
        tokenizer: &Tokenizer,
        sentences: &[String],
        device: &Device,
    ) -> Result<Tensor<2>> {
        let embed = |sentence: &String| {
            let states = self.forward(
                crate::batch(&crate::encode(tokenizer, sentence)?, device),
                &Trace::default(),
            );
            let sum: Tensor<2> = states.sum_dim(1).squeeze_dim(1);
            Ok(sum.clone() / sum.square().sum_dim(1).sqrt())
        };
        Ok(Tensor::cat(
            sentences.iter().map(embed).collect::<Result<_>>()?,
            0,
        ))
    }
}
