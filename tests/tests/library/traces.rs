//! What a trace holds, and the verdicts and causes that follow from two tensors alone.

use burn::prelude::*;
use pytorch_record::Trace;
use pytorch_record_tests::*;

use crate::in_memory;

fn trace() -> Trace {
    Trace::open(in_memory("traces/transformer_trace.pt")).unwrap()
}

fn recorded<const D: usize>(file: &str, module: &str) -> Tensor<D> {
    let record = open(fixture(file));
    record
        .tensor(&format!("outputs.{module}"))
        .unwrap()
        .to_tensor(&Device::flex())
        .unwrap()
}

fn agrees<const D: usize>(file: &str, module: &str, tensor: Tensor<D>) -> bool {
    let trace = Trace::open(fixture(file)).unwrap();
    trace.check(module, tensor);
    trace.finish().is_ok()
}

#[test]
fn each_check_has_the_tolerance_of_its_own_noise() {
    let expected = Expected::of("traces").tensors;
    let [linear, norm]: [Tensor<2>; 2] =
        ["exact linear", "exact norm"].map(|key| expected[key].burn());
    let trace = Trace::open(fixture("traces/noisy_trace.pt")).unwrap();
    trace.check("norm", norm.clone());
    let check = trace.finish().unwrap().checks.remove(0);
    // The port is PyTorch's own result in f64, so its error is the noise.
    let error = check.relative_error.unwrap();
    assert!(
        error > 2e-4 && (check.noise.unwrap() / error - 1.0).abs() < 0.01,
        "{check:?}"
    );
    assert!(!agrees("traces/noisy_trace.pt", "norm", norm * 1.01));
    assert!(agrees("traces/noisy_trace.pt", "linear", linear.clone()));
    assert!(!agrees("traces/noisy_trace.pt", "linear", linear * 1.00001));
}

#[test]
fn a_trace_of_version_1_keeps_its_fixed_tolerance() {
    const FILE: &str = "released/trace-1.pt";
    let output: Tensor<3> = recorded(FILE, "blocks.2.attn");
    assert!(agrees(FILE, "blocks.2.attn", output.clone() * 1.00009));
    assert!(!agrees(FILE, "blocks.2.attn", output * 1.00011));
}

#[test]
fn compiled_models_and_padded_encoders_show_their_layers() {
    let expected = Expected::of("traces").tensors;
    assert!(agrees(
        "traces/compiled_trace.pt",
        "0",
        expected["compiled 0"].burn::<2>()
    ));
    assert!(agrees(
        "traces/padded_trace.pt",
        "layers.0",
        expected["padded layers.0"].burn::<3>()
    ));
}

#[test]
fn modules_can_be_chosen_and_repeats_are_stored_once() {
    let inspection = open(fixture("traces/blocks_trace.pt"))
        .inspect(false)
        .unwrap();
    let outputs = inspection
        .tensors
        .iter()
        .filter_map(|tensor| tensor.tensor.key.strip_prefix("outputs."));
    assert!(outputs.eq(["blocks.0", "blocks.1", "blocks.2", "(model)"]));
    assert_eq!(
        inspection.shared_storages,
        [["outputs.blocks.2", "outputs.(model)"]]
    );
    assert_mentions(
        &inspection.to_string(),
        &[
            "blocks.0.attn_norm and 2 more",
            "LayerNorm",
            "normalized_shape=[16]",
        ],
    );

    let trace = Trace::open(fixture("traces/blocks_trace.pt")).unwrap();
    trace.check(
        "embed",
        recorded::<3>("traces/transformer_trace.pt", "embed"),
    );
    refused(trace.finish(), &["told to leave it out"]);
}

#[test]
fn causes_that_need_no_sketch_are_named_in_version_1_too() {
    const FILE: &str = "released/trace-1.pt";
    let right: Tensor<3> = recorded(FILE, "blocks.1");
    let ramp = Tensor::<1, Int>::arange(1..17, &right.device())
        .float()
        .unsqueeze();
    let cases = [
        (
            right.clone().roll_dim(1, 1),
            "a shift by one position along axis 1",
        ),
        (
            right.clone() / ramp.clone(),
            "per-channel scale, along axis 2",
        ),
        (right.clone() - ramp, "bias, along axis 2"),
        (
            right - recorded(FILE, "blocks.0"),
            "a missing residual; adding `blocks.0` would fit",
        ),
    ];
    for (tensor, cause) in cases {
        let trace = Trace::open(fixture(FILE)).unwrap();
        trace.check("blocks.1", tensor);
        refused(trace.finish(), &[cause]);
    }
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
