//! candle-transformers' models, tiny and random, against Candle's own loader.

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{VarBuilder, VarMap};
use candle_transformers::models::*;
use pytorch_record::{FaultKind, LoadArgs};
use pytorch_record_tests::*;

/// Every family finds its settings among these.
const CONFIG: &str = r#"{
    "vocab_size": 12, "hidden_size": 8, "intermediate_size": 10, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4, "hidden_act": "gelu",
    "max_position_embeddings": 16, "type_vocab_size": 2, "pad_token_id": 0, "bos_token_id": 1,
    "eos_token_id": 2, "initializer_range": 0.02, "initializer_factor": 1.0, "use_cache": false,
    "layer_norm_eps": 1e-5, "layer_norm_epsilon": 1e-5, "rms_norm_eps": 1e-5, "norm_epsilon": 1e-5,
    "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "hidden_dropout": 0.0,
    "attention_dropout": 0.0, "dropout_rate": 0.0, "position_embedding_type": "absolute",
    "rope_theta": 10000.0, "partial_rotary_factor": 0.5, "sliding_window": 16, "max_window_layers": 2,
    "use_sliding_window": false, "use_flash_attn": false, "tie_word_embeddings": false,
    "attention_bias": false, "use_bias": true, "qkv_bias": true, "bias": false, "qk_layernorm": false,
    "dim": 8, "n_layers": 2, "n_heads": 2, "hidden_dim": 10, "activation": "gelu",
    "d_model": 8, "d_kv": 4, "d_ff": 10, "num_layers": 2, "num_heads": 2, "is_encoder_decoder": true,
    "relative_attention_num_buckets": 4, "n_layer": 2, "pad_vocab_size_multiple": 4,
    "alibi": false, "new_decoder_architecture": false, "multi_query": true, "parallel_attn": true,
    "query_pre_attn_scalar": 4, "num_experts_per_tok": 2, "num_local_experts": 3,
    "global_attn_every_n_layers": 2, "global_rope_theta": 10000.0, "local_attention": 4,
    "local_rope_theta": 10000.0, "image_size": 4, "patch_size": 2, "num_channels": 3
}"#;

fn config<T: serde::de::DeserializeOwned>() -> T {
    config_with(&[])
}

fn config_with<T: serde::de::DeserializeOwned>(changes: &[(&str, serde_json::Value)]) -> T {
    let mut config: serde_json::Value = serde_json::from_str(CONFIG).unwrap();
    for (key, value) in changes {
        config[key] = value.clone();
    }
    serde_json::from_value(config).unwrap()
}

fn ids() -> Tensor {
    Tensor::new(&[[3u32, 7, 5]], &Device::Cpu).unwrap()
}

fn image(side: usize) -> Tensor {
    let pixels = Tensor::arange(0.0f32, (3 * side * side) as f32, &Device::Cpu).unwrap();
    pixels.sin().unwrap().reshape((1, 3, side, side)).unwrap()
}

/// A file of all that the builder asks for, with values between 0.01 and 0.3.
fn random_file<M>(build: impl Fn(VarBuilder<'static>) -> Result<M>) -> Vec<u8> {
    let varmap = VarMap::new();
    build(VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu)).unwrap();
    let variables = varmap.data().lock().unwrap();
    let random = |variable: &candle_core::Var| variable.rand_like(0.01, 0.3).unwrap();
    let tensors: Vec<_> = variables
        .iter()
        .map(|(key, variable)| (key, random(variable)))
        .collect();
    safetensors::serialize(tensors, None).unwrap()
}

/// Loads equal to Candle's loader, wrapped or not, and lists every fault of a file at once.
fn check<M>(
    build: impl Fn(VarBuilder<'static>) -> Result<M>,
    forward: impl Fn(M) -> Result<Tensor>,
) {
    let file = random_file(&build);
    let output = |model| {
        forward(model)
            .unwrap()
            .flatten_all()
            .unwrap()
            .to_vec1::<f32>()
            .unwrap()
    };
    let candles = VarBuilder::from_buffered_safetensors(file.clone(), DType::F32, &Device::Cpu);
    let expected = output(build(candles.unwrap()).unwrap());
    assert!(expected.iter().all(|value| value.is_finite()));

    let source = LoadArgs::from_bytes(file);
    let load = |args| open(args).candle_model(DType::F32, &Device::Cpu, &build);
    assert_eq!(output(load(source.clone()).unwrap()), expected);
    assert_eq!(
        output(load(source.clone().with_key_remap("^", "state_dict.net.")).unwrap()),
        expected
    );

    let record = open(source.clone());
    let matrices = record
        .tensors()
        .filter(|tensor| tensor.shape().len() > 1 && tensor.key().contains(".1."));
    let lost: Vec<_> = matrices.map(|tensor| tensor.key()).take(3).collect();
    let damaged = lost.iter().fold(source, |args, key| {
        args.with_drop(format!("^{}$", regex::escape(key)))
    });
    let error = load(damaged).err().unwrap();
    let faults = &error.report().unwrap().faults;
    let is_missing = |key: &&str| {
        let mut missing = faults
            .iter()
            .filter(|fault| fault.kind == FaultKind::Missing);
        missing.any(|fault| fault.expected.as_ref().unwrap().key == *key)
    };
    assert!(
        faults.len() == 3 && lost.iter().all(is_missing),
        "{lost:?}\n{error}"
    );
}

/// For the decoders that are built and called alike.
macro_rules! decoders {
    ($($name:ident: $model:ident),*) => {$(
        #[test]
        fn $name() {
            check(|vb| $name::$model::new(&config(), vb), |mut model| model.forward(&ids(), 0));
        }
    )*};
}
decoders!(mistral: Model, mixtral: Model, olmo: Model, phi3: Model, qwen2: ModelForCausalLM, qwen3: ModelForCausalLM, stable_lm: Model, starcoder2: Model);

#[test]
fn bert() {
    check(
        |vb| bert::BertModel::load(vb, &config()),
        |model| model.forward(&ids(), &ids().zeros_like()?, None),
    );
}

#[test]
fn distilbert() {
    let mask = Tensor::zeros((3, 3), DType::U8, &Device::Cpu).unwrap();
    check(
        |vb| distilbert::DistilBertModel::load(vb, &config()),
        |model| model.forward(&ids(), &mask),
    );
}

#[test]
fn modernbert() {
    check(
        |vb| modernbert::ModernBert::load(vb, &config()),
        |model| model.forward(&ids(), &ids().ones_like()?),
    );
}

#[test]
fn llama_which_unwraps_each_block() {
    let config = config::<llama::LlamaConfig>().into_config(false);
    let cache = || llama::Cache::new(false, DType::F32, &config, &Device::Cpu);
    check(
        |vb| llama::Llama::load(vb, &config),
        |model| model.forward(&ids(), 0, &mut cache()?),
    );
}

#[test]
fn gemma() {
    check(
        |vb| gemma::Model::new(false, &config(), vb),
        |mut model| model.forward(&ids(), 0),
    );
}

#[test]
fn gemma2() {
    let config = config_with(&[("hidden_activation", "gelu".into())]);
    check(
        |vb| gemma2::Model::new(false, &config, vb),
        |mut model| model.forward(&ids(), 0),
    );
}

#[test]
fn phi() {
    check(
        |vb| phi::Model::new(&config(), vb),
        |mut model| model.forward(&ids()),
    );
}

#[test]
fn falcon() {
    check(
        |vb| falcon::Falcon::load(vb, config()),
        |mut model| model.forward(&ids()),
    );
}

#[test]
fn t5() {
    check(
        |vb| t5::T5EncoderModel::load(vb, &config()),
        |mut model| model.forward(&ids()),
    );
}

#[test]
fn mamba() {
    let state = || mamba::State::new(1, &config(), DType::F32, &Device::Cpu);
    check(
        |vb| mamba::Model::new(&config(), vb),
        |model| model.forward(&ids().get(0)?.narrow(0, 0, 1)?, &mut state()?),
    );
}

#[test]
fn vit() {
    check(
        |vb| vit::Model::new(&config(), 5, vb),
        |model| model.forward(&image(4)),
    );
}

#[test]
fn resnet_which_carries_the_builders_lifetime() {
    let record = open(LoadArgs::from_bytes(random_file(
        resnet::resnet18_no_final_layer,
    )));
    let model = record.candle_model(DType::F32, &Device::Cpu, resnet::resnet18_no_final_layer);
    drop(record);
    assert_eq!(model.unwrap().forward(&image(1)).unwrap().dims(), [1, 512]);
}

#[test]
fn vgg_which_does_too() {
    let record = open(build::shapes([("features.0.weight", [64, 3, 3, 3])]));
    let model = record.candle_model(DType::F32, &Device::Cpu, |vb| {
        vgg::Vgg::new(vb, vgg::Models::Vgg13)
    });
    refused(model, &["23 missing"]);
}
