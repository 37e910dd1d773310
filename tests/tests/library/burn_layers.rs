//! Each of Burn's layers, loaded from its torch.nn twin's state dict, against torch's forward
//! output.

use burn::nn::activation::{Activation, ActivationConfig};
use burn::nn::attention::{CrossAttentionConfig, MhaInput, MultiHeadAttentionConfig};
use burn::nn::conv::*;
use burn::nn::norm::NormalizationConfig;
use burn::nn::transformer::*;
use burn::nn::*;
use burn::prelude::*;
use pytorch_record::{LoadArgs, PyTorchFileRecorder};
use pytorch_record_tests::*;

const WIDTH: usize = 4;

/// The inputs of one case.
pub struct Inputs(std::collections::BTreeMap<String, Values>);

impl Inputs {
    pub fn get<const D: usize>(&self, number: usize) -> Tensor<D> {
        self.0[&format!("input{number}")].burn()
    }
}

pub fn layer(name: &str) -> LoadArgs {
    crate::in_memory(&format!("layers/{name}.pt"))
}

#[track_caller]
pub fn assert_runs_as_torch<const D: usize>(
    name: &str,
    forward: impl FnOnce(&Inputs) -> Tensor<D>,
) {
    let inputs = Inputs(Expected::of("layers").under(&format!("{name}.")));
    assert_close(
        &floats(forward(&inputs)),
        &inputs.0["output"].floats(),
        name,
    );
}

#[track_caller]
fn check<M: Module, const D: usize>(
    name: &str,
    module: M,
    forward: impl FnOnce(M, &Inputs) -> Tensor<D>,
) {
    let module = open(layer(name)).load_into(module).unwrap();
    assert_saves_as_torch(name, &module);
    assert_runs_as_torch(name, |inputs| forward(module, inputs));
}

/// Through a source of other values and through none, a save gives torch's own state dict.
#[track_caller]
fn assert_saves_as_torch(name: &str, module: &impl Module) {
    let mut expected = read_all(layer(name)).unwrap();
    let through_source = saved("model.pt", |path| {
        open(spoilt(layer(name))).save_from(module, path)
    });
    assert!(
        through_source.keys().eq(expected.keys()),
        "{name}: {:?}",
        through_source.keys()
    );
    // Weight norm's two parts can share a weight out between them in many ways.
    if !name.contains("weight_norm") {
        assert_eq!(through_source, expected, "{name}");
    }
    // Nothing in the Burn module shows that torch's twin is of these kinds.
    if !["weight_norm", "layer_norm_2d", "_cell", "batch_norm_plain"]
        .iter()
        .any(|kind| name.contains(kind))
    {
        expected.retain(|key, _| !key.ends_with("num_batches_tracked"));
        assert_eq!(
            saved("model.pt", |path| PyTorchFileRecorder::save(module, path)),
            expected,
            "{name}"
        );
    }
}

/// For a layer with one input of the given rank.
macro_rules! check_simple {
    ($name:expr, $config:expr, $rank:literal) => {
        check($name, $config.init(&Device::flex()), |layer, inputs| {
            layer.forward(inputs.get::<$rank>(0))
        })
    };
}

#[test]
fn linear_in_both_layouts_fresh_or_initialised() {
    for (name, outputs) in [
        ("linear", WIDTH),
        ("linear_wide", 6),
        ("weight_norm_linear", WIDTH),
    ] {
        for (layout, is_initialised) in [LinearLayout::Row, LinearLayout::Col]
            .into_iter()
            .flat_map(|layout| [(layout, false), (layout, true)])
        {
            let linear = LinearConfig::new(WIDTH, outputs)
                .with_layout(layout)
                .init(&Device::flex());
            if is_initialised {
                linear.weight.val();
            }
            check(name, linear, |layer, inputs| {
                layer.forward(inputs.get::<3>(0))
            });
        }
    }
}

#[test]
fn embedding() {
    let device = Device::flex();
    check(
        "embedding",
        EmbeddingConfig::new(WIDTH, WIDTH).init(&device),
        |layer, _| layer.forward(Tensor::from_data([[3, 0, 2]], &device)),
    );
}

#[test]
fn convolutions() {
    check_simple!(
        "conv1d",
        Conv1dConfig::new(WIDTH, WIDTH, 2).with_groups(2),
        3
    );
    check_simple!("conv2d", Conv2dConfig::new([WIDTH; 2], [2; 2]), 4);
    check_simple!("conv3d", Conv3dConfig::new([WIDTH; 2], [2; 3]), 5);
    check_simple!(
        "conv_transpose1d",
        ConvTranspose1dConfig::new([WIDTH; 2], 2),
        3
    );
    check_simple!(
        "conv_transpose2d",
        ConvTranspose2dConfig::new([WIDTH; 2], [2; 2]),
        4
    );
    check_simple!(
        "conv_transpose3d",
        ConvTranspose3dConfig::new([WIDTH; 2], [2; 3]),
        5
    );
    check_simple!("weight_norm_old", Conv1dConfig::new(WIDTH, WIDTH, 2), 3);
    check_simple!("weight_norm_new", Conv1dConfig::new(WIDTH, WIDTH, 2), 3);
    let deform = DeformConv2dConfig::new([WIDTH; 2], [2; 2]).init(&Device::flex());
    check("deform_conv2d", deform, |layer, inputs| {
        layer.forward(inputs.get(0), inputs.get(1), None)
    });
}

#[test]
fn norms() {
    check_simple!("batch_norm", BatchNormConfig::new(WIDTH), 4);
    check_simple!("batch_norm_plain", BatchNormConfig::new(WIDTH), 4);
    check_simple!("layer_norm", LayerNormConfig::new(WIDTH), 3);
    check_simple!("group_norm", GroupNormConfig::new(2, WIDTH), 4);
    check_simple!("instance_norm", InstanceNormConfig::new(WIDTH), 4);
    check_simple!("rms_norm", RmsNormConfig::new(WIDTH), 3);
    check_simple!(
        "batch_norm",
        NormalizationConfig::Batch(BatchNormConfig::new(WIDTH)),
        4
    );
    let flat = LayerNormConfig::new(3 * WIDTH).init(&Device::flex());
    check("layer_norm_2d", flat, |layer, inputs| {
        layer.forward(inputs.get::<3>(0).flatten::<2>(1, 2))
    });
}

#[test]
fn activations_and_feed_forward() {
    let prelu = PReluConfig::new().with_num_parameters(WIDTH);
    check_simple!("prelu", prelu, 3);
    let wrapped: Activation = ActivationConfig::PRelu(prelu).init(&Device::flex());
    check("prelu", wrapped, |layer, inputs| {
        layer.forward(inputs.get::<3>(0))
    });
    check_simple!("swiglu", SwiGluConfig::new(WIDTH, WIDTH).with_bias(true), 3);
    check_simple!(
        "feed_forward",
        PositionWiseFeedForwardConfig::new(WIDTH, WIDTH),
        3
    );
}

/// For one layer under `$name`, and for a `Vec` of two under `$deep`.
macro_rules! check_recurrent {
    ($name:expr, $deep:expr, $config:ident, $second_input:expr, $output:expr) => {
        let new = |inputs| $config::new(inputs, WIDTH, true).init(&Device::flex());
        check($name, new(WIDTH), |layer, inputs| {
            $output(layer.forward(inputs.get(0), None))
        });
        if let Some(deep) = $deep {
            check(
                deep,
                vec![new(WIDTH), new($second_input)],
                |layers, inputs| {
                    layers
                        .iter()
                        .fold(inputs.get(0), |x, layer| $output(layer.forward(x, None)))
                },
            );
        }
    };
}

#[test]
fn recurrent_layers() {
    fn first<S>((output, _): (Tensor<3>, S)) -> Tensor<3> {
        output
    }
    check_recurrent!("lstm", Some("deep_lstm"), LstmConfig, WIDTH, first);
    check_recurrent!(
        "gru",
        Some("deep_gru"),
        GruConfig,
        WIDTH,
        std::convert::identity
    );
    check_recurrent!("rnn", Some("deep_rnn"), RnnConfig, WIDTH, first);
    check_recurrent!(
        "bi_lstm",
        Some("deep_bi_lstm"),
        BiLstmConfig,
        2 * WIDTH,
        first
    );
    check_recurrent!("bi_gru", None, BiGruConfig, 0, first);
    check_recurrent!("bi_rnn", None, BiRnnConfig, 0, first);
    let cell = LstmConfig::new(WIDTH, WIDTH, true).init(&Device::flex());
    check("lstm_cell", cell, |cell, inputs| {
        cell.forward(inputs.get::<2>(0).unsqueeze_dim(1), None).0
    });
}

#[test]
fn an_lstm_without_a_forget_gate_is_refused() {
    let coupled = LstmConfig::new(WIDTH, WIDTH, true)
        .with_input_forget(true)
        .init(&Device::flex());
    refused(
        open(layer("lstm")).load_into(coupled),
        &["weight_ih_l0", "only some of its parts"],
    );
}

#[test]
fn attentions() {
    let device = Device::flex();
    check(
        "attention",
        MultiHeadAttentionConfig::new(WIDTH, 2).init(&device),
        |layer, inputs| {
            layer
                .forward(MhaInput::new(inputs.get(0), inputs.get(1), inputs.get(2)))
                .context
        },
    );
    let cross = CrossAttentionConfig::new(WIDTH, 3, 2, 2, 2).init(&device);
    check("cross_attention", cross, |layer, inputs| {
        layer.forward(inputs.get(0), inputs.get(1), None)
    });
}

pub fn encoder(norm_first: bool) -> TransformerEncoder {
    TransformerEncoderConfig::new(WIDTH, WIDTH, 2, 2)
        .with_norm_first(norm_first)
        .init(&Device::flex())
}

#[test]
fn transformers_pre_norm_and_post_norm() {
    for (order, norm_first) in [("post", false), ("pre", true)] {
        check(
            &format!("encoder_{order}"),
            encoder(norm_first),
            |stack, inputs| stack.forward(TransformerEncoderInput::new(inputs.get(0))),
        );
        let decoder = TransformerDecoderConfig::new(WIDTH, WIDTH, 2, 2)
            .with_norm_first(norm_first)
            .init(&Device::flex());
        check(&format!("decoder_{order}"), decoder, |stack, inputs| {
            stack.forward(TransformerDecoderInput::new(inputs.get(0), inputs.get(1)))
        });
    }
}

#[test]
fn each_layer_has_its_own_norm_order() {
    let layers = vec![
        encoder(false).layers.remove(0),
        encoder(true).layers.remove(0),
    ];
    let stored = read_all(layer("encoder_pre")).unwrap();
    let layers = open(layer("encoder_pre").with_key_remap(r"^layers\.", ""))
        .load_into(layers)
        .unwrap();
    assert_eq!(
        floats(layers[0].norm_1.gamma.val()),
        stored["layers.0.norm1.weight"].floats()
    );
    assert_eq!(
        floats(layers[1].norm_1.gamma.val()),
        stored["layers.1.norm2.weight"].floats()
    );
}

#[derive(Module)]
struct Opaque {
    layers: Vec<TransformerEncoderLayer>,
}

impl std::fmt::Debug for Opaque {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Opaque")
    }
}

#[test]
fn a_hidden_norm_order_must_be_stated() {
    let load = |args| {
        PyTorchFileRecorder::load(args)?.load_into(Opaque {
            layers: encoder(true).layers,
        })
    };
    refused(
        load(layer("encoder_pre")),
        &["norm_first", r#".with_norm_first(r"^layers\.\d+$", true)"#],
    );
    let model = load(layer("encoder_pre").with_norm_first(r"^layers\.\d+$", true)).unwrap();
    assert_runs_as_torch("encoder_pre", |inputs| {
        model
            .layers
            .iter()
            .fold(inputs.get(0), |x, layer| layer.forward(x, None, None))
    });
}

#[test]
fn burns_own_names_work_but_not_by_number() {
    let renamed = || {
        layer("encoder_pre")
            .with_key_remap("self_attn", "mha")
            .with_key_remap(r"(norm\d)\.weight", "${1}.gamma")
    };
    let by_role = renamed()
        .with_key_remap("norm1", "norm_2")
        .with_key_remap("norm2", "norm_1");
    let model = open(by_role).load_into(encoder(true)).unwrap();
    assert_runs_as_torch("encoder_pre", |inputs| {
        model.forward(TransformerEncoderInput::new(inputs.get(0)))
    });
    refused(
        open(renamed().with_key_remap(r"norm(\d)", "norm_$1")).load_into(encoder(true)),
        &["by number, not by role"],
    );
}

#[test]
fn a_files_own_norm_1_is_burns_only_if_the_file_has_burns_names() {
    let saved = |args: LoadArgs| {
        open(LoadArgs::from_bytes(build::safetensors(
            read_all(args).unwrap(),
        )))
    };
    let numbered = || layer("encoder_pre").with_key_remap(r"norm(\d)", "norm_$1");
    refused(
        saved(numbered()).load_into(encoder(true)),
        &["by number, not by role"],
    );
    let model = saved(numbered().with_key_remap("linear1", "pwff.linear_inner"))
        .load_into(encoder(true))
        .unwrap();
    assert_eq!(
        floats(model.layers[0].norm_1.gamma.val()),
        read_all(numbered()).unwrap()["layers.0.norm_1.weight"].floats()
    );
}
