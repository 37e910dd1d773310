//! The committed port, from its weights through a step of training and back to PyTorch's keys.

use burn::optim::{GradientsParams, SgdConfig};
use burn::prelude::*;
use pytorch_record::Trace;
use pytorch_record_tests::{fixture, read_all, saved};
use tiny_gpt::TinyGpt;

const WEIGHTS: &str = "exports/tiny_gpt.safetensors";

fn load(device: &Device) -> TinyGpt {
    tiny_gpt::load(fixture(WEIGHTS), device).unwrap()
}

fn run_traced(model: &TinyGpt, name: &str) -> Trace {
    let trace = Trace::open(fixture(name)).unwrap();
    let logits = model.forward_traced(
        trace.input("input_ids", &Device::flex()).unwrap(),
        &trace.scope(),
    );
    trace.check("(model)", logits);
    trace
}

#[test]
fn each_module_agrees_at_both_sizes() {
    for name in ["exports/tiny_gpt.trace-1.pt", "exports/tiny_gpt.trace-2.pt"] {
        let report = run_traced(&load(&Device::flex()), name).finish().unwrap();
        assert_eq!(report.checks.len(), 3 * 3 + 1);
    }
}

#[test]
fn a_fault_is_found_in_its_module() {
    let mut model = load(&Device::flex());
    model.blocks[1].attention.qkv.bias = None;
    let report = run_traced(&model, "exports/tiny_gpt.trace-2.pt").report();
    assert_eq!(
        report.first_difference().unwrap().name,
        "blocks.1.attention"
    );
}

#[test]
#[should_panic(expected = "needs `length <= 16`, but length is 17")]
fn a_length_past_the_positions_is_refused() {
    load(&Device::flex()).forward(Tensor::zeros([1, 17], &Device::flex()));
}

#[test]
fn a_step_of_training_saves_what_pytorch_has_after_it() {
    let device = Device::flex().autodiff();
    let mut model = load(&device);
    model
        .blocks
        .iter_mut()
        .for_each(|block| block.mlp.dropout.prob = 0.0);
    let loss = model
        .forward(Tensor::from_data([[3, 1, 4, 1, 5]], &device))
        .square()
        .mean();
    let gradients = GradientsParams::from_grads(loss.backward(), &model);
    let model = SgdConfig::new().init().step(0.1, model, gradients);

    let actual = saved("tuned.safetensors", |path| {
        tiny_gpt::save(&model, fixture(WEIGHTS), path)
    });
    let expected = read_all(fixture("exports/tiny_gpt_stepped.safetensors")).unwrap();
    assert_ne!(expected, read_all(fixture(WEIGHTS)).unwrap());
    assert!(actual.keys().eq(expected.keys()));
    for (key, values) in &expected {
        assert_eq!(actual[key].shape, values.shape, "{key}");
        let is_close = actual[key]
            .floats()
            .iter()
            .zip(values.floats())
            .all(|(one, other)| (one - other).abs() < 1e-5);
        assert!(is_close, "{key}");
    }
}
