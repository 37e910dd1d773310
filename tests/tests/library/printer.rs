//! Printing, summarizing and comparing tensors, against torch's own text and figures.

use std::collections::BTreeMap;

use burn::prelude::*;
use pytorch_record::{AnyTensor, DType, LoadArgs, Printer, Tolerances};
use pytorch_record_tests::*;

use crate::{captured, in_memory};

#[derive(serde::Deserialize)]
struct Facts {
    text: BTreeMap<String, String>,
    stats: [f64; 4],
    histogram: [u64; 8],
    outside: u64,
    worst: Vec<usize>,
}

fn printed(printer: Printer, tensor: &impl AnyTensor) -> String {
    captured(|output| printer.with_output(output).print(tensor).unwrap())
}

#[test]
fn values_print_as_in_torch_from_any_framework() {
    let (record, facts) = (
        open(in_memory("printing/a.pt")),
        json::<Facts>("printing/expected.json"),
    );
    let body = |text: String| text.split_once('\n').unwrap().1.trim_end().to_owned();
    for (key, text) in &facts.text {
        let tensor = record.tensor(key).unwrap();
        assert_eq!(&body(printed(Printer::new(), &tensor)), text, "{key}");
        assert_eq!(
            &body(printed(
                Printer::new(),
                &tensor
                    .to_tensor::<candle_core::Tensor>(&candle_core::Device::Cpu)
                    .unwrap()
            )),
            text,
            "{key}"
        );
    }
    let integers = record
        .tensor("integers")
        .unwrap()
        .to_tensor::<Tensor<2, Int>>(&Device::flex())
        .unwrap();
    assert_eq!(
        body(printed(Printer::new(), &integers)),
        facts.text["integers"]
    );
    let cube = record
        .tensor("cube")
        .unwrap()
        .to_tensor::<Tensor<3>>(&Device::flex())
        .unwrap();
    assert_eq!(body(printed(Printer::new(), &cube)), facts.text["cube"]);
}

#[test]
fn a_printer_has_a_name_a_limit_and_three_forms() {
    let record = open(build::shapes([("w", [4, 9])]));
    let (gpu, odd) = (
        open(in_memory("formats/saved_on_a_big_endian_gpu/model.pt")),
        [0.0, 1.0, f32::NAN, f32::INFINITY],
    );
    insta::assert_snapshot!(captured(|output| {
        let printer = Printer::new().with_name("probe").with_output(output);
        printer
            .clone()
            .with_limit(20)
            .print(&record.tensor("w").unwrap())
            .unwrap();
        printer
            .print_metadata(&gpu.tensor("bf16").unwrap())
            .unwrap();
        printer
            .print(&Tensor::<1>::from_data(odd, &Device::flex()).is_nan())
            .unwrap();
        printer.print_summary(&record.tensor("w").unwrap()).unwrap();
        printer
            .print_summary(&Tensor::<1>::from_data(odd, &Device::flex()))
            .unwrap();
        printer
            .print_summary(
                &candle_core::Tensor::zeros(3, candle_core::DType::BF16, &candle_core::Device::Cpu)
                    .unwrap(),
            )
            .unwrap();
    }));
}

#[test]
fn every_dtype_and_rank_prints() {
    for path in ["formats/dtypes/model.pt", "formats/views/model.pt"] {
        for tensor in open(in_memory(path)).tensors() {
            assert!(
                printed(Printer::new(), &tensor).lines().count() >= 2,
                "{tensor:?}"
            );
            let stats = tensor.stats().unwrap();
            assert!(
                stats.finite + stats.nan + stats.infinite
                    >= tensor.shape().iter().product::<usize>() as u64,
                "{tensor:?}"
            );
        }
    }
}

#[test]
fn statistics_are_torchs() {
    let (stats, facts) = (
        open(in_memory("printing/a.pt"))
            .tensor("elided")
            .unwrap()
            .stats()
            .unwrap(),
        json::<Facts>("printing/expected.json"),
    );
    assert!(
        [stats.min, stats.max, stats.mean, stats.std]
            .iter()
            .zip(facts.stats)
            .all(|(a, b)| (a - b).abs() < 1e-12),
        "{stats:?}"
    );
    assert_eq!(stats.histogram, facts.histogram);
}

#[test]
fn inspection_counts_aliases_once() {
    let inspection = open(in_memory("formats/views/model.pt").with_drop("^[^abt]|broadcast"))
        .inspect(false)
        .unwrap();
    assert_eq!(
        (inspection.parameters, inspection.bytes),
        (2 * 48, 2 * 48 * 4)
    );
    assert_eq!(
        inspection.shared_storages,
        [["base", "alias", "transposed"]]
    );
}

#[test]
fn a_diff_has_torchs_verdict() {
    let (a, b, facts) = (
        open(in_memory("printing/a.pt")),
        open(in_memory("printing/b.pt")),
        json::<Facts>("printing/expected.json"),
    );
    let diff = a.diff(&b, Tolerances::default()).unwrap();
    let [difference] = &diff.differences[..] else {
        panic!("{diff}")
    };
    assert_eq!(
        (
            diff.same,
            difference.outside,
            &difference.worst.as_ref().unwrap().index
        ),
        (7, facts.outside, &facts.worst)
    );
    assert!(
        a.diff(
            &b,
            Tolerances {
                absolute: Some(1e-3),
                relative: None
            }
        )
        .unwrap()
        .is_same()
    );
}

#[test]
fn a_diff_shows_every_kind_of_difference() {
    let side = |is_a: bool| {
        let floats = |values: &[f32]| Values::new(DType::F32, &[values.len()], values);
        let tensors = [
            (if is_a { "only_a" } else { "only_b" }, floats(&[1.0])),
            (
                "shape",
                Values::counting(if is_a { &[2, 3] } else { &[3, 2] }, 0),
            ),
            (
                "dtype",
                if is_a {
                    floats(&[1.0])
                } else {
                    Values::new(DType::F64, &[1], &[1f64])
                },
            ),
            (
                "nan",
                floats(&[f32::NAN, if is_a { f32::NAN } else { 2.0 }, f32::INFINITY]),
            ),
            (
                "huge",
                Values::new(DType::I64, &[1], &[i64::MAX - i64::from(is_a)]),
            ),
            ("same", floats(&[f32::NAN, if is_a { 0.0 } else { -0.0 }])),
        ];
        open(LoadArgs::from_bytes(build::safetensors(tensors)))
    };
    let diff = side(true)
        .diff(&side(false), Tolerances::default())
        .unwrap();
    assert_eq!(
        (
            diff.same,
            diff.differences
                .iter()
                .map(|difference| difference.outside)
                .sum::<u64>()
        ),
        (1, 2)
    );
    insta::assert_snapshot!(diff);
}
