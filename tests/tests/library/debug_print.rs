//! The debug print, and the same facts as data and in the log.

use std::sync::Mutex;

use burn::nn::LinearConfig;
use burn::prelude::*;
use pytorch_record::{DType, LoadArgs, PyTorchFileRecorder};
use pytorch_record_tests::*;

use crate::{captured, in_memory};

fn with_rules() -> LoadArgs {
    in_memory("layers/attention.pt")
        .with_split(r"^in_proj_(\w+)", ["q.$1", "k.$1", "v.$1"], 0)
        .with_drop(r"^[kv]\.")
        .with_repeated_key_remap(r"^out_pro(\w*)\w\.", "out_pro$1.")
        .with_key_remap(r"^cls\.", "")
        .with_cast("bias", DType::F16)
}

#[test]
fn every_tensor_and_every_rule_has_a_row() {
    insta::assert_snapshot!(captured(|output| drop(open(
        with_rules().with_debug_print_to(output)
    ))));
}

#[test]
fn the_same_facts_come_as_data() {
    let trails = open(with_rules()).trails();
    assert_eq!(
        (
            &*trails[0].stored.key,
            &trails[0].stored.shape[..],
            trails[0].device.as_deref()
        ),
        ("in_proj_weight", &[12, 4][..], Some("cpu"))
    );
    let outcomes: Vec<_> = trails[0]
        .outcomes
        .iter()
        .map(|outcome| {
            (
                outcome.tensor.as_ref().map(|tensor| &*tensor.key),
                &outcome.rules[..],
            )
        })
        .collect();
    assert_eq!(outcomes, [(Some("q.weight"), &[1][..]), (None, &[1, 2])]);
}

#[test]
fn a_load_adds_what_the_framework_did() {
    let print = captured(|output| {
        let record = open(
            in_memory("layers/weight_norm_linear.pt")
                .with_float_dtype(DType::F64)
                .with_debug_print_to(output),
        );
        record
            .load_into(LinearConfig::new(4, 4).init(&Device::flex()))
            .unwrap();
        record
            .candle_tensors(candle_core::DType::F16, &candle_core::Device::Cpu)
            .unwrap();
    });
    insta::assert_snapshot!(print);
}

#[test]
fn it_is_printed_even_when_the_load_fails() {
    let print = |args: LoadArgs| {
        captured(|output| {
            assert!(PyTorchFileRecorder::load(args.with_debug_print_to(output)).is_err())
        })
    };
    assert_mentions(
        &print(in_memory("layers/linear.pt").with_key_remap("bias", "weight")),
        &["bias ", "1 key"],
    );
    assert_mentions(
        &print(in_memory("layers/linear.pt").with_key_remap("(", "")),
        &["weight "],
    );
    assert_mentions(
        &print(in_memory("layers/linear.pt").with_top_level_key("model")),
        &["(not selected)"],
    );
    assert_mentions(
        &print(LoadArgs::from_bytes(build::torch_zip(b"}", b""))),
        &["no tensors"],
    );
}

#[test]
fn it_reads_no_tensor_data() {
    let mut bytes = build::torch_zip(&build::view("Byte", 0, &[7], &[1]), b"PAYLOAD");
    build::damage(&mut bytes, b"PAYLOAD");
    assert_mentions(
        &captured(|output| {
            drop(open(
                LoadArgs::from_bytes(bytes.clone()).with_debug_print_to(output),
            ))
        }),
        &["tensor  [7]"],
    );
    refused(read_all(LoadArgs::from_bytes(bytes)), &["CRC"]);
}

#[test]
fn rule_counts_go_to_the_log() {
    struct Collector(Mutex<Vec<String>>);

    impl log::Log for Collector {
        fn enabled(&self, _: &log::Metadata<'_>) -> bool {
            true
        }

        fn log(&self, record: &log::Record<'_>) {
            self.0
                .lock()
                .unwrap()
                .push(format!("{} {}", record.level(), record.args()));
        }

        fn flush(&self) {}
    }
    static LINES: Collector = Collector(Mutex::new(Vec::new()));
    log::set_logger(&LINES).unwrap();
    log::set_max_level(log::LevelFilter::Info);
    open(
        build::shapes([("logged.a", [1]), ("logged.b", [1])])
            .with_key_remap("logged", "x")
            .with_drop("never logged"),
    );
    let lines = LINES.0.lock().unwrap().join("\n");
    assert_mentions(
        &lines,
        &[
            "INFO bytes in memory: rule 1 (rename logged → x): 2 keys",
            "WARN bytes in memory: rule 2 (drop never logged): matched nothing",
        ],
    );
}
