//! Misfits, wrapped checkpoints, and the questions that shapes cannot answer.

use burn::nn::*;
use burn::prelude::*;
use pytorch_record::{DType, FaultKind, LoadArgs};
use pytorch_record_tests::*;

use crate::burn_layers::{assert_runs_as_torch, layer};
use crate::burn_models::small_net;
use crate::in_memory;

fn linear(inputs: usize, outputs: usize, bias: bool) -> Linear {
    LinearConfig::new(inputs, outputs)
        .with_bias(bias)
        .init(&Device::flex())
}

#[derive(Module, Debug)]
struct Stack {
    layers: Vec<Linear>,
}

#[test]
fn every_fault_is_listed_at_once() {
    let weights = (0..12).filter(|&i| i != 11).map(|i| {
        (
            format!("net.{i}.weight"),
            if i == 7 { vec![3, 2] } else { vec![3, 5] },
        )
    });
    let source = build::shapes(weights.chain([("net.7.bias".into(), vec![3])]))
        .with_key_remap("^net", "layers");
    let (record, model) = (
        open(source),
        Stack {
            layers: (0..12).map(|_| linear(2, 3, false)).collect(),
        },
    );
    let report = record.check(&model);
    let count = |kind| {
        report
            .faults
            .iter()
            .filter(|fault| fault.kind == kind)
            .count()
    };
    assert_eq!(
        [FaultKind::Missing, FaultKind::Unused, FaultKind::Shape].map(count),
        [1, 1, 10]
    );
    assert_eq!(refused(record.load_into(model), &[]), report.to_string());
    insta::assert_snapshot!(report);
}

#[test]
fn rows_with_several_counters_fold_without_loss() {
    let keys = (0..3)
        .flat_map(|a| (0..4).map(move |b| (a, b)))
        .filter(|&pair| pair != (1, 2));
    let source = open(build::shapes(
        keys.map(|(a, b)| (format!("l.{a}.e.{b}.w"), [1]))
            .chain([("x".into(), [2])]),
    ));
    let report = source
        .check_against(&open(build::shapes([("x", [2])])))
        .to_string();
    assert_mentions(
        &report,
        &["11 unused", "l.{0,2}.e.{0-3}.w", "l.1.e.{0-1,3}.w"],
    );
}

#[test]
fn exemptions_are_by_kind_or_pattern() {
    let extra = |key: &'static str, shape: &[usize]| {
        build::shapes([("weight", vec![3, 2]), (key, shape.to_vec())])
    };
    let load = |args: LoadArgs| open(args).load_into(linear(2, 3, false));
    for (key, shape) in [
        ("emb.position_ids", &[1, 8][..]),
        ("h.0.attn.bias", &[1, 1, 8, 8]),
    ] {
        assert_eq!(
            open(extra(key, shape)).check(&linear(2, 3, false)).ignored[0].key,
            key
        );
    }
    refused(load(extra("h.0.attn.bias", &[8])), &["1 unused"]);
    refused(load(extra("bias", &[3])), &["the model's is None"]);
    assert!(load(extra("pooler.weight", &[2, 2]).with_allow_unused(r"^pooler\.")).is_ok());

    let report = open(build::shapes([("weight", [3, 2])]).with_allow_missing("^bias$"))
        .check(&linear(2, 3, true));
    assert_eq!(
        (report.fits(), report.left_alone),
        (true, vec!["bias".to_owned()])
    );
    refused(
        load(
            build::shapes([("other", [1])])
                .with_allow_missing("")
                .with_allow_unused(""),
        ),
        &["nothing filled"],
    );
}

#[test]
fn only_an_exact_alias_may_go_unused() {
    let load = |other: &str| {
        let args = in_memory("formats/views/model.pt")
            .with_key_remap("^base$", "weight")
            .with_key_remap(other, "also")
            .with_drop("^[^wa]|^window|^alias");
        open(args).load_into(linear(8, 6, false))
    };
    assert!(load("^alias$").is_ok());
    refused(load("^transposed$"), &["1 unused", "transposed"]);
}

#[test]
fn integers_never_fill_floats() {
    let load = |keys: &[&str]| {
        let tensors = keys
            .iter()
            .map(|key| (key, Values::new(DType::U8, &[3, 2], &[1u8; 6])));
        open(LoadArgs::from_bytes(build::safetensors(tensors))).load_into(linear(2, 3, false))
    };
    refused(
        load(&["weight"]),
        &["wrong dtype", "[3, 2] u8", "cast rule"],
    );
    refused(load(&["qweight", "qzeros", "g_idx"]), &["GPTQ"]);
    refused(load(&["weight", "weight.absmax"]), &["bitsandbytes"]);
}

#[test]
fn the_one_branch_that_fits_is_unwrapped() {
    let (model, training) = (small_net(&Device::flex()), || {
        in_memory("formats/training/model.pt")
    });
    refused(
        open(training()).load_into(model.clone()),
        &["`model`, `ema`", r#".with_top_level_key("ema")"#],
    );

    let record = open(training().with_drop("^model"));
    assert_eq!(record.check(&model).unwrapped.as_deref(), Some("ema"));
    let loaded = record.load_into(model.clone()).unwrap();
    assert_eq!(
        floats(loaded.1.gamma.val()),
        Expected::of("formats/training").tensors["ema.1.weight"].floats()
    );

    let compiled = open(in_memory("formats/module_compiled/model.pt")).check(&model);
    assert_eq!(
        (compiled.fits(), compiled.unwrapped.as_deref()),
        (true, Some("_orig_mod"))
    );
}

#[test]
fn rules_for_a_bare_state_dict_work_on_a_wrapped_one() {
    let weight = build::view("Float", 0, &[3, 2], &[2, 1]);
    let object = build::dict(&[
        ("state_dict", &build::dict(&[("module.fc.weight", &weight)])),
        ("loss", &build::view("Float", 0, &[], &[])),
    ]);
    let args = LoadArgs::from_bytes(build::torch_zip(&object, &Values::counting(&[6], 0).bytes));
    let model = || Stack {
        layers: vec![linear(2, 3, false)],
    };
    assert_eq!(
        open(args.clone().with_key_remap(r"^fc\.", "layers.0."))
            .check(&model())
            .unwrapped
            .as_deref(),
        Some("state_dict.module")
    );
    assert_eq!(
        open(args).check(&model()).suggestions[0],
        r#".with_top_level_key("state_dict")"#
    );
}

#[test]
fn unwrapping_never_skips_a_rule() {
    for pattern in [r"^module\.weight$", "^weight$"] {
        let record = open(build::shapes([("module.weight", [2, 2])]).with_transpose(pattern));
        assert_eq!(
            floats(record.load_into(linear(2, 2, false)).unwrap().weight.val()),
            [0.0, 1.0, 2.0, 3.0],
            "{pattern}"
        );
    }
}

#[test]
fn a_flat_prefix_that_some_keys_lack_is_not_dropped() {
    let source = build::shapes([("encoder.weight", [3, 2]), ("decoder.weight", [5, 3])]);
    refused(
        open(source).load_into(linear(2, 3, false)),
        &["1 missing, 2 unused"],
    );
}

#[derive(Module, Debug)]
struct Block {
    up: Linear,
    down: Linear,
    mix: Linear,
}

#[test]
fn square_weights_beside_transposed_ones_need_a_layout() {
    let load = |args| {
        open(args).load_into(Block {
            up: linear(4, 6, true),
            down: linear(6, 4, true),
            mix: linear(4, 4, true),
        })
    };
    refused(
        load(layer("conv1d_block")),
        &[r#".with_transpose(r"^up\.weight$")"#],
    );
    let transposed = || layer("conv1d_block").with_transpose("up|down");
    refused(
        load(transposed()),
        &[
            r#"//   .with_transpose(r"^mix\.weight$")"#,
            r#"//   .with_keep_layout(r"^mix\.weight$")"#,
        ],
    );
    let block = load(transposed().with_transpose("mix")).unwrap();
    assert_runs_as_torch("conv1d_block", |inputs| {
        block
            .mix
            .forward(block.down.forward(block.up.forward(inputs.get::<3>(0))))
    });
    let kept = load(transposed().with_keep_layout("mix")).unwrap();
    assert_eq!(
        floats(kept.mix.weight.val().transpose()),
        floats(block.mix.weight.val())
    );
}

#[derive(Module, Debug)]
struct Rotating {
    q_proj: Linear,
    k_proj: Linear,
    rope: RotaryEncoding,
}

#[derive(Module, Debug)]
struct RotatingUnseen {
    q_proj: Linear,
    #[module(skip)]
    rope: RotaryEncoding,
}

#[test]
fn a_rotary_rule_must_reach_every_layer() {
    let source = || {
        build::shapes(
            ["0.q.weight", "0.k.weight", "1.q.weight", "1.k.weight"].map(|key| (key, [4, 1])),
        )
    };
    let report = open(source().with_rotary_to_interleaved("^0", 4)).check_against(&open(source()));
    assert_mentions(&report.to_string(), &["2 unclear", "1.q.weight"]);
}

#[test]
fn a_rotary_layout_must_be_stated() {
    let rope = RotaryEncodingConfig::new(8, 4).init(&Device::flex());
    let source = || build::shapes([("q_proj.weight", [4, 1]), ("k_proj.weight", [4, 1])]);
    let load = |args| {
        open(args).load_into(Rotating {
            q_proj: linear(1, 4, false),
            k_proj: linear(1, 4, false),
            rope: rope.clone(),
        })
    };
    refused(
        load(source()),
        &[
            r#".with_rotary_to_interleaved(r"\b(q_proj|k_proj)\.", HEAD_DIM)"#,
            ".with_rotary_as_stored()",
        ],
    );
    refused(
        load(source().with_rotary_to_interleaved("q_proj", 4)),
        &["k_proj.weight", "must match this too"],
    );
    assert_eq!(
        floats(
            load(source().with_rotary_as_stored())
                .unwrap()
                .q_proj
                .weight
                .val()
        ),
        [0.0, 1.0, 2.0, 3.0]
    );
    assert_eq!(
        floats(
            load(source().with_rotary_to_interleaved("_proj", 4))
                .unwrap()
                .q_proj
                .weight
                .val()
        ),
        [0.0, 2.0, 1.0, 3.0]
    );
    refused(
        open(source().with_drop("k_")).load_into(RotatingUnseen {
            q_proj: linear(1, 4, false),
            rope,
        }),
        &["RotaryEncoding"],
    );
}

#[test]
fn a_rotary_rule_settles_only_its_own_part_and_only_the_right_way() {
    let half = || Rotating {
        q_proj: linear(1, 4, false),
        k_proj: linear(1, 4, false),
        rope: RotaryEncodingConfig::new(8, 4).init(&Device::flex()),
    };
    #[derive(Module, Debug)]
    struct Halves {
        encoder: Rotating,
        decoder: Rotating,
    }
    let keys = ["encoder", "decoder"]
        .map(|half| ["q", "k"].map(|name| (format!("{half}.{name}_proj.weight"), [4, 1])));
    let source = || build::shapes(keys.concat());
    let load = |args| {
        open(args).load_into(Halves {
            encoder: half(),
            decoder: half(),
        })
    };
    refused(
        load(source().with_rotary_to_interleaved("^decoder", 4)),
        &["`encoder.rope`"],
    );
    let twice = source()
        .with_rotary_to_interleaved("_proj", 4)
        .with_rotary_to_interleaved("q_", 4);
    refused(
        read_all(twice),
        &["an earlier rule has put it in this order"],
    );
    refused(
        load(source().with_rotary_to_half_split("_proj", 4)),
        &["made half-split"],
    );
    assert!(load(source().with_rotary_to_interleaved("_proj", 4)).is_ok());
}

#[test]
fn only_frequencies_that_a_base_gives_may_go_unused() {
    let load = |frequencies: [f32; 4]| {
        let tensors = [
            ("weight", Values::counting(&[3, 2], 0)),
            ("rope.inv_freq", Values::new(DType::F32, &[4], &frequencies)),
        ];
        open(LoadArgs::from_bytes(build::safetensors(tensors))).load_into(linear(2, 3, false))
    };
    assert!(load([1.0, 0.1, 0.01, 0.001]).is_ok());
    refused(load([1.0, 0.11, 0.01, 0.001]), &["inv_freq", "learned"]);
}

#[test]
fn a_part_of_a_layer_is_never_offered_as_allowed_to_be_missing() {
    let no_bias = open(build::shapes([("weight", [3, 2])])).check(&linear(2, 3, true));
    assert_mentions(&no_bias.to_string(), &["Build such layers without one"]);
    let norm = BatchNormConfig::new(3).init(&Device::flex());
    let no_statistics = open(build::shapes([("weight", [3]), ("bias", [3])])).check(&norm);
    assert_mentions(&no_statistics.to_string(), &["track_running_stats=False"]);
    assert!(no_bias.suggestions.is_empty() && no_statistics.suggestions.is_empty());
}
