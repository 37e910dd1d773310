//! Comparing activations: five planted faults, each found at its layer.

use burn::nn::*;
use burn::prelude::*;
use burn::tensor::activation::{gelu, gelu_approximate, softmax};
use pytorch_record::{LoadArgs, Trace, TraceReport};
use pytorch_record_tests::*;

use crate::in_memory;

const WIDTH: usize = 16;
const HEAD_DIM: usize = 8;
/// The block that the faults are planted in, but for the epsilon, which shows only against the
/// small embeddings.
const FAULTY: usize = 2;

#[derive(Clone, Copy, PartialEq, Debug)]
enum Fault {
    Activation,
    Epsilon,
    Untransposed,
    SwappedKeyAndValue,
    RotaryLayout,
}

#[derive(Module, Debug)]
struct Transformer {
    embed: Embedding,
    blocks: Vec<Block>,
    rotary: RotaryEncoding,
}

#[derive(Module, Debug)]
struct Block {
    attn_norm: LayerNorm,
    attn: Attention,
    ffn_norm: LayerNorm,
    up: Linear,
    down: Linear,
}

#[derive(Module, Debug)]
struct Attention {
    q: Linear,
    k: Linear,
    v: Linear,
    out: Linear,
}

fn load(faults: &[Fault]) -> Transformer {
    let device = Device::flex();
    let linear = |inputs, outputs| LinearConfig::new(inputs, outputs).init(&device);
    let norm = |is_faulty| {
        LayerNormConfig::new(WIDTH)
            .with_epsilon(if is_faulty { 1e-6 } else { 1e-5 })
            .init(&device)
    };
    let block = |number| {
        let [q, k, v, out] = [(); 4].map(|()| linear(WIDTH, WIDTH));
        let attn_norm = norm(number == 0 && faults.contains(&Fault::Epsilon));
        Block {
            attn_norm,
            attn: Attention { q, k, v, out },
            ffn_norm: norm(false),
            up: linear(WIDTH, 24),
            down: linear(24, WIDTH),
        }
    };
    let rotary = RotaryEncodingConfig::new(8, HEAD_DIM).init(&device);
    let model = Transformer {
        embed: EmbeddingConfig::new(10, WIDTH).init(&device),
        blocks: (0..4).map(block).collect(),
        rotary,
    };
    let plant = |args: LoadArgs, fault: &Fault| match fault {
        Fault::Untransposed => args.with_keep_layout("").with_transpose(r"2\.attn\.out"),
        Fault::SwappedKeyAndValue => args
            .with_key_remap(r"2\.attn\.k", "2.attn.x")
            .with_key_remap(r"2\.attn\.v", "2.attn.k")
            .with_key_remap(r"attn\.x", "attn.v"),
        Fault::RotaryLayout => args.with_rotary_to_half_split(r"2\.attn\.[qk]\.", HEAD_DIM),
        _ => args,
    };
    let args = faults
        .iter()
        .fold(in_memory("traces/transformer.pt"), plant)
        .with_rotary_to_interleaved(r"attn\.[qk]\.", HEAD_DIM);
    open(args).load_into(model).unwrap()
}

fn run(faults: &[Fault], trace: &Trace) {
    let model = load(faults);
    let mut x = trace.check(
        "embed",
        model
            .embed
            .forward(trace.input("ids", &Device::flex()).unwrap()),
    );
    for (number, block) in model.blocks.iter().enumerate() {
        let check = |name: &str, tensor: Tensor<3>| {
            trace.check(format_args!("blocks.{number}{name}"), tensor)
        };
        let heads = |x: Tensor<3>| x.reshape([0, 0, -1, HEAD_DIM as i64]).swap_dims(1, 2);
        let normed = check(".attn_norm", block.attn_norm.forward(x.clone()));
        // The rows of the queries and keys are permuted, so only their product compares with
        // PyTorch's.
        let [q, k] = [&block.attn.q, &block.attn.k]
            .map(|layer| model.rotary.forward(heads(layer.forward(normed.clone()))));
        let v = heads(check(".attn.v", block.attn.v.forward(normed)));
        let mixed = softmax(q.matmul(k.transpose()) / (HEAD_DIM as f32).sqrt(), 3)
            .matmul(v)
            .swap_dims(1, 2)
            .flatten(2, 3);
        x = x + check(".attn", block.attn.out.forward(mixed));
        let activation = if number == FAULTY && faults.contains(&Fault::Activation) {
            gelu_approximate
        } else {
            gelu
        };
        let hidden = check(
            ".up",
            block
                .up
                .forward(check(".ffn_norm", block.ffn_norm.forward(x.clone()))),
        );
        x = check(
            "",
            x + block.down.forward(check(".act", activation(hidden))),
        );
    }
    trace.check("(model)", x);
}

fn trace() -> Trace {
    Trace::open(in_memory("traces/transformer_trace.pt")).unwrap()
}

fn failed(report: &TraceReport) -> Vec<&str> {
    report
        .checks
        .iter()
        .filter(|check| !check.agrees)
        .map(|check| &*check.name)
        .collect()
}

#[test]
fn the_faultless_port_passes() {
    let trace = trace();
    run(&[], &trace);
    assert_eq!(trace.finish().unwrap().checks.len(), 2 + 4 * 7);
}

#[test]
fn each_planted_fault_is_found_at_its_layer() {
    let cases = [
        (Fault::Activation, "blocks.2.act"),
        (Fault::Epsilon, "blocks.0.attn_norm"),
        (Fault::Untransposed, "blocks.2.attn"),
        (Fault::SwappedKeyAndValue, "blocks.2.attn.v"),
        (Fault::RotaryLayout, "blocks.2.attn"),
    ];
    for (fault, layer) in cases {
        let trace = trace();
        run(&[fault], &trace);
        assert_eq!(
            trace.report().first_difference().map(|check| &*check.name),
            Some(layer),
            "{fault:?}\n{}",
            trace.report()
        );
        refused(
            trace.finish(),
            &[&format!("first {layer}\n"), "FIRST TO DIFFER"],
        );
    }
}

#[test]
fn isolating_shows_every_faulty_layer_and_no_other() {
    let trace = trace().isolating();
    run(
        &[Fault::Epsilon, Fault::RotaryLayout, Fault::Activation],
        &trace,
    );
    assert_eq!(
        failed(&trace.report()),
        ["blocks.0.attn_norm", "blocks.2.attn", "blocks.2.act"]
    );
}

#[test]
fn second_calls_tuples_dicts_and_in_place_changes_are_recorded() {
    let (trace, expected) = (
        Trace::open(fixture("traces/awkward_trace.pt")).unwrap(),
        Expected::of("traces").tensors,
    );
    assert_eq!(
        floats(trace.input::<Tensor<2>>("x", &Device::flex()).unwrap()),
        expected["x"].floats()
    );
    assert_eq!(
        trace
            .input::<candle_core::Tensor>("shift", &candle_core::Device::Cpu)
            .unwrap()
            .to_vec1::<f32>()
            .unwrap(),
        expected["shift"].floats()
    );
    for (name, key) in [
        ("linear", "first"),
        ("linear", "second"),
        ("gru", "states"),
        ("gru[1]", "last"),
        ("(model)[recurrent][0]", "states"),
    ] {
        trace.check(
            name,
            candle_core::Tensor::from_vec(
                expected[key].floats(),
                &expected[key].shape[..],
                &candle_core::Device::Cpu,
            )
            .unwrap(),
        );
    }
    assert_eq!(trace.finish().unwrap().checks[1].name, "linear#2");
}

#[test]
fn likely_causes_are_named() {
    let right: Tensor<2> = Expected::of("traces").tensors["first"].burn();
    let cases = [
        (
            "linear",
            right.clone().transpose(),
            "axes 0 and 1 are swapped",
        ),
        (
            "linear",
            right.clone().transpose().reshape([4, 3]),
            "swapped before a reshape",
        ),
        ("linear", right.clone() * 8.0, "constant factor of 8.000"),
        ("linear", right.clone() + 1.0, "constant offset of 1.000"),
        ("linear", right.clone().flip([0]), "another order"),
        (
            "linear",
            right.clone().slice_fill([0..1, 0..1], f32::NAN),
            "NaN in 1 of 12",
        ),
        ("liner", right, "did you mean linear"),
    ];
    for (name, tensor, cause) in cases {
        let trace = Trace::open(fixture("traces/awkward_trace.pt")).unwrap();
        trace.check(name, tensor);
        refused(trace.finish(), &[cause]);
    }
}

#[test]
fn misuse_is_an_error() {
    refused(trace().finish(), &["nothing was compared"]);
    refused(
        trace().input::<Tensor<2, Int>>("input_ids", &Device::flex()),
        &["there are: ids"],
    );
    refused(
        Trace::open(fixture("traces/transformer.pt")),
        &["not a trace"],
    );
}
