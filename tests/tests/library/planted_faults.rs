//! A port of a small transformer, with one of the usual mistakes at a time.

use burn::module::Param;
use burn::nn::*;
use burn::prelude::*;
use burn::tensor::activation::{gelu, gelu_approximate, sigmoid, silu, softmax, softplus};
use pytorch_record::{LoadArgs, Trace, TraceReport};
use pytorch_record_tests::*;

use crate::in_memory;

const WIDTH: usize = 16;
const HEAD_DIM: usize = 8;
const BLOCKS: usize = 3;

#[derive(Clone, Copy, PartialEq, Debug)]
enum Fault {
    TanhGelu,
    QuickGelu,
    Silu,
    Softplus,
    Epsilon(f64),
    LatePositions,
    NoScale,
    NoResidual,
    WithoutOnePlus,
    RotaryLayout,
    NoMask,
    NoPaddingMask,
    NoCausalMask,
    InvertedMask,
    Untransposed,
    SwappedKeyAndValue,
}

/// A port, and where it has its faults and its checks.
#[derive(Clone, Copy)]
struct Port<'a> {
    faults: &'a [Fault],
    /// `None` is every block.
    faulty_block: Option<usize>,
    checks: Checks,
}

#[derive(Clone, Copy, PartialEq, PartialOrd, Debug)]
enum Checks {
    Output,
    Blocks,
    Layers,
}

#[derive(Module, Debug)]
struct Transformer {
    embed: Embedding,
    positions: Embedding,
    blocks: Vec<Block>,
    rotary: RotaryEncoding,
}

#[derive(Module, Debug)]
struct Block {
    attn_norm: LayerNorm,
    attn: Attention,
    ffn_norm: RmsNorm,
    up: Linear,
    down: Linear,
    scale: Param<Tensor<1>>,
}

#[derive(Module, Debug)]
struct Attention {
    q: Linear,
    k: Linear,
    v: Linear,
    out: Linear,
}

impl Port<'_> {
    fn faults_in(&self, block: usize) -> &[Fault] {
        if self.faulty_block.is_none_or(|faulty| faulty == block) {
            self.faults
        } else {
            &[]
        }
    }

    fn load(&self) -> Transformer {
        let device = Device::flex();
        let linear = |inputs, outputs| LinearConfig::new(inputs, outputs).init(&device);
        let block = |number| {
            let [q, k, v, out] = [(); 4].map(|()| linear(WIDTH, WIDTH));
            let epsilon = match self.faults_in(number) {
                [Fault::Epsilon(wrong), ..] => *wrong,
                _ => 1e-5,
            };
            Block {
                attn_norm: LayerNormConfig::new(WIDTH)
                    .with_epsilon(epsilon)
                    .init(&device),
                attn: Attention { q, k, v, out },
                ffn_norm: RmsNormConfig::new(WIDTH)
                    .with_epsilon(epsilon)
                    .init(&device),
                up: linear(WIDTH, 24),
                down: linear(24, WIDTH),
                scale: Initializer::Ones.init([WIDTH], &device),
            }
        };
        let model = Transformer {
            embed: EmbeddingConfig::new(10, WIDTH).init(&device),
            positions: EmbeddingConfig::new(8, WIDTH).init(&device),
            blocks: (0..BLOCKS).map(block).collect(),
            rotary: RotaryEncodingConfig::new(8, HEAD_DIM).init(&device),
        };
        let args = (0..BLOCKS).fold(in_memory("traces/transformer.pt"), |args, block| {
            self.with_rules(args, block)
        });
        open(args.with_keep_layout("")).load_into(model).unwrap()
    }

    fn with_rules(&self, mut args: LoadArgs, block: usize) -> LoadArgs {
        let has = |fault| self.faults_in(block).contains(&fault);
        let named = |name: &str| format!(r"^blocks\.{block}\.{name}");
        if has(Fault::Untransposed) {
            args = args.with_transpose(named("attn.out"));
        }
        if has(Fault::SwappedKeyAndValue) {
            for (from, to) in [("k", "x"), ("v", "k"), ("x", "v")] {
                args = args.with_key_remap(
                    named(&format!("attn.{from}")),
                    format!("blocks.{block}.attn.{to}"),
                );
            }
        }
        if has(Fault::RotaryLayout) {
            args = args.with_rotary_to_half_split(named("attn.[qk]"), HEAD_DIM);
        }
        if !has(Fault::WithoutOnePlus) {
            args = args.with_add(named("ffn_norm"), 1.0);
        }
        args.with_rotary_to_interleaved(named("attn.[qk]"), HEAD_DIM)
    }

    fn run(&self, trace: Trace) -> TraceReport {
        let (model, device) = (self.load(), Device::flex());
        let ids: Tensor<2, Int> = trace.input("ids", &device).unwrap();
        let first = i64::from(self.faults.contains(&Fault::LatePositions));
        let positions = model
            .positions
            .forward(Tensor::arange(first..first + 5, &device).unsqueeze());
        let mut x = model.embed.forward(ids.clone()) + positions;
        for number in 0..BLOCKS {
            x = self.run_block(&model, number, x, ids.clone(), &trace);
        }
        trace.check("(model)", x);
        trace.report()
    }

    fn run_block(
        &self,
        model: &Transformer,
        number: usize,
        x: Tensor<3>,
        ids: Tensor<2, Int>,
        trace: &Trace,
    ) -> Tensor<3> {
        let (block, faults) = (&model.blocks[number], self.faults_in(number));
        let check = |name: &str, tensor: Tensor<3>| {
            let needs = if name.is_empty() {
                Checks::Blocks
            } else {
                Checks::Layers
            };
            if self.checks >= needs {
                trace.check(format_args!("blocks.{number}{name}"), tensor)
            } else {
                tensor
            }
        };
        let heads = |x: Tensor<3>| x.reshape([0, 0, -1, HEAD_DIM as i64]).swap_dims(1, 2);
        let normed = check(".attn_norm", block.attn_norm.forward(x.clone()));
        // The rows of the queries and keys are permuted, so only their product compares with PyTorch's.
        let [q, k] = [&block.attn.q, &block.attn.k]
            .map(|layer| model.rotary.forward(heads(layer.forward(normed.clone()))));
        let v = heads(check(".attn.v", block.attn.v.forward(normed)));
        let scores = q.matmul(k.transpose()) / (HEAD_DIM as f32).sqrt();
        let hidden = hidden_keys(ids, faults).expand(scores.dims());
        let mixed = softmax(scores.mask_fill(hidden, -1e9), 3)
            .matmul(v)
            .swap_dims(1, 2)
            .flatten(2, 3);
        let attended = check(".attn", block.attn.out.forward(mixed));
        let x = if faults.contains(&Fault::NoResidual) {
            attended
        } else {
            x + attended
        };

        let up = block
            .up
            .forward(check(".ffn_norm", block.ffn_norm.forward(x.clone())));
        let activated = match faults.last() {
            Some(Fault::TanhGelu) => gelu_approximate(up),
            Some(Fault::QuickGelu) => up.clone() * sigmoid(up * 1.702),
            Some(Fault::Silu) => silu(up),
            Some(Fault::Softplus) => softplus(up, 3.0),
            _ => gelu(up),
        };
        let mut fed = block.down.forward(check(".act", activated));
        if !faults.contains(&Fault::NoScale) {
            fed = fed * block.scale.val().unsqueeze();
        }
        check("", x + fed)
    }
}

fn hidden_keys(ids: Tensor<2, Int>, faults: &[Fault]) -> Tensor<4, Bool> {
    let [batch, length] = ids.dims();
    let future =
        attention::generate_autoregressive_mask(batch, length, &ids.device()).unsqueeze_dim(1);
    let padding = ids
        .equal_elem(0)
        .reshape([batch, 1, 1, length])
        .expand(future.dims());
    match faults {
        [Fault::NoMask] => future.clone().bool_and(future.bool_not()),
        [Fault::NoPaddingMask] => future,
        [Fault::NoCausalMask] => padding,
        [Fault::InvertedMask] => future.bool_or(padding).bool_not(),
        _ => future.bool_or(padding),
    }
}

fn trace() -> Trace {
    Trace::open(in_memory("traces/transformer_trace.pt")).unwrap()
}

fn everywhere(faults: &[Fault], checks: Checks) -> Port<'_> {
    Port {
        faults,
        faulty_block: None,
        checks,
    }
}

#[track_caller]
fn assert_first(port: Port<'_>, name: &str, cause: Option<&str>) {
    let report = port.run(trace());
    let context = format!("{:?} in {:?}\n{report}", port.faults, port.faulty_block);
    let first = report.first_difference().expect(&context);
    assert_eq!(first.name, name, "{context}");
    match (cause, &first.note) {
        (Some(cause), Some(note)) => assert!(note.contains(cause), "{context}"),
        (cause, note) => assert_eq!(cause, note.as_deref(), "{context}"),
    }
}

/// Each with the layer that it first shows in.
const NAMED: [(Fault, &str, &str); 13] = [
    (
        Fault::TanhGelu,
        ".act",
        "tanh GELU, where PyTorch has exact GELU",
    ),
    (Fault::QuickGelu, ".act", "quick GELU, where"),
    (Fault::Silu, ".act", "SiLU, where"),
    (
        Fault::Epsilon(1e-3),
        ".attn_norm",
        "epsilon, 1e-3; PyTorch's 1e-5 would fit",
    ),
    (Fault::NoScale, "", "a missing per-channel scale"),
    (
        Fault::NoResidual,
        ".ffn_norm",
        "a missing residual, the first",
    ),
    (
        Fault::WithoutOnePlus,
        ".ffn_norm",
        "where PyTorch has `1 + w`",
    ),
    (Fault::RotaryLayout, ".attn", "the other rotary layout"),
    (Fault::NoMask, ".attn", "a missing mask"),
    (Fault::NoPaddingMask, ".attn", "a missing padding mask"),
    (Fault::NoCausalMask, ".attn", "a missing causal mask"),
    (Fault::InvertedMask, ".attn", "an inverted mask"),
    (Fault::Epsilon(3e-4), ".attn_norm", "epsilon, about 3e-4"),
];

#[test]
fn the_faultless_port_passes() {
    let report = everywhere(&[], Checks::Layers).run(trace());
    assert!(report.first_difference().is_none(), "{report}");
    assert_eq!(report.checks.len(), 1 + BLOCKS * 6);
}

#[test]
fn a_fault_in_one_block_is_named_at_its_layer_and_at_the_block() {
    for (fault, layer, cause) in NAMED {
        let port = Port {
            faults: &[fault],
            faulty_block: Some(1),
            checks: Checks::Layers,
        };
        assert_first(port, &format!("blocks.1{layer}"), Some(cause));
        assert_first(
            Port {
                checks: Checks::Blocks,
                ..port
            },
            "blocks.1",
            Some(cause),
        );
    }
}

#[test]
fn a_fault_in_every_block_is_named_from_the_output_alone() {
    // Over several blocks, an epsilon between those that were tried acts like neither.
    for (fault, _, cause) in &NAMED[..NAMED.len() - 1] {
        assert_first(
            everywhere(&[*fault], Checks::Output),
            "(model)",
            Some(cause),
        );
    }
    assert_first(
        everywhere(&[Fault::LatePositions], Checks::Output),
        "(model)",
        Some("a shift by one position"),
    );
}

#[test]
fn small_epsilons_are_told_apart() {
    for (epsilon, cause) in [
        (1e-6, "epsilon, 1e-6;"),
        (1e-12, "epsilon, under 2e-7;"),
        (4e-6, "about 4e-6"),
    ] {
        assert_first(
            everywhere(&[Fault::Epsilon(epsilon)], Checks::Layers),
            "blocks.0.attn_norm",
            Some(cause),
        );
    }
}

#[test]
fn no_cause_is_named_that_does_not_account_for_the_error() {
    let cases: [(&[Fault], _); 4] = [
        (&[Fault::Softplus], "blocks.0.act"),
        (&[Fault::Untransposed], "blocks.0.attn"),
        (&[Fault::SwappedKeyAndValue], "blocks.0.attn.v"),
        (&[Fault::RotaryLayout, Fault::Untransposed], "blocks.0.attn"),
    ];
    for (faults, layer) in cases {
        assert_first(everywhere(faults, Checks::Layers), layer, None);
    }
    assert_first(
        everywhere(&[Fault::NoScale, Fault::Silu], Checks::Blocks),
        "blocks.0",
        None,
    );
}

#[test]
fn the_first_failure_comes_with_its_modules_settings() {
    let report = everywhere(&[Fault::TanhGelu], Checks::Blocks).run(trace());
    let phrases = [
        "first blocks.0\n",
        "NOISE",
        "OffsetNorm",
        "traces.py:",
        "eps=1e-5",
        "activation=exact GELU",
    ];
    assert_mentions(&report.to_string(), &phrases);
    assert!(
        report
            .modules
            .iter()
            .all(|module| module.name.starts_with("blocks.0"))
    );
}

#[test]
fn isolating_shows_every_faulty_layer_and_no_other() {
    let faults = &[Fault::RotaryLayout, Fault::TanhGelu];
    let report = Port {
        faults,
        faulty_block: Some(2),
        checks: Checks::Layers,
    }
    .run(trace().isolating());
    let failed = report.checks.iter().filter(|check| !check.agrees);
    assert!(
        failed
            .map(|check| &check.name)
            .eq(["blocks.2.attn", "blocks.2.act"]),
        "{report}"
    );
}
