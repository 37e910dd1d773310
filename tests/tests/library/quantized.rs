//! Quantized weights, against what each format's own library makes of them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use pytorch_record::{DType, LoadArgs};
use pytorch_record_tests::{
    Values, assert_mentions, build, fixture, floats, open, read_all, refused, saved,
};
use tempfile::TempDir;

type Tensors = BTreeMap<String, Values>;

#[derive(Module, Debug)]
struct Model {
    layer: Linear,
}

fn case(name: &str) -> PathBuf {
    fixture(&format!("quantized/{name}"))
}

fn cases() -> Vec<PathBuf> {
    let entries = fixture("quantized")
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let cases: Vec<_> = entries
        .filter(|path| path.is_dir() && dense_of(path).exists())
        .collect();
    assert_eq!(cases.len(), 21);
    cases
}

fn dense_of(case: &Path) -> PathBuf {
    case.with_extension("safetensors")
}

/// The libraries round each product once, to the dtype that they give.
#[track_caller]
fn assert_rounds_to(actual: &[f32], expected: &Path, rules: impl Fn(LoadArgs) -> LoadArgs) {
    let (_, stored) = read_all(expected).unwrap().pop_first().unwrap();
    let precision = match stored.dtype {
        DType::BF16 => 1.0 / 128.0,
        DType::F16 => 1.0 / 1024.0,
        _ => 1e-6,
    };
    let wanted = read_all(rules(LoadArgs::new(expected).with_cast("", DType::F32)))
        .unwrap()
        .pop_first()
        .unwrap()
        .1
        .floats();
    assert_eq!(actual.len(), wanted.len());
    let far = actual
        .iter()
        .zip(&wanted)
        .find(|(one, other)| (*one - *other).abs() > other.abs() * precision + 1e-7);
    assert_eq!(far, None, "{}", expected.display());
}

fn only(tensors: Tensors) -> Values {
    assert_eq!(tensors.len(), 1, "{:?}", tensors.keys());
    tensors.into_values().next().unwrap()
}

/// A copy of a case, with one text in its config replaced and its tensors changed.
fn changed(name: &str, [old, new]: [&str; 2], change: impl FnOnce(&mut Tensors)) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let mut tensors = read_all(LoadArgs::new(case(name)).with_quantized_as_stored()).unwrap();
    change(&mut tensors);
    std::fs::write(
        folder.path().join("model.safetensors"),
        build::safetensors(tensors),
    )
    .unwrap();
    if let Ok(config) = std::fs::read_to_string(case(name).join("config.json")) {
        assert!(config.contains(old), "{config}");
        std::fs::write(folder.path().join("config.json"), config.replace(old, new)).unwrap();
    }
    folder
}

#[test]
fn each_format_gives_its_dense_weight_and_nothing_else() {
    for case in cases() {
        let (actual, expected) = (read_all(&case).unwrap(), read_all(dense_of(&case)).unwrap());
        assert!(
            actual.keys().eq(expected.keys()),
            "{}: {:?}",
            case.display(),
            actual.keys()
        );
        let actual = only(actual);
        assert_eq!(actual.shape, only(expected).shape, "{}", case.display());
        assert_rounds_to(&actual.floats(), &dense_of(&case), |args| args);
    }
}

#[test]
fn a_ranks_share_may_start_inside_a_word_and_a_group() {
    for case in cases() {
        for (dim, rank) in [(0, 0), (0, 1), (1, 1), (1, 2)] {
            let share = |args: LoadArgs| args.with_shard("", dim, rank, 3);
            let actual = only(read_all(share(LoadArgs::new(&case))).unwrap());
            assert_rounds_to(&actual.floats(), &dense_of(&case), share);
        }
    }
}

/// So many rows that pieces of a read end inside them.
#[test]
fn a_large_weight_is_its_small_one_repeated() {
    const TIMES: usize = 301;
    for (name, dim) in [
        ("gptq_v2_8bit", 1),
        ("gptq_desc_act", 1),
        ("awq", 1),
        ("nvfp4", 0),
        ("packed_int4", 0),
    ] {
        let folder = changed(name, ["", ""], |tensors| {
            for values in tensors
                .values_mut()
                .filter(|values| values.shape.len() == 2)
            {
                let run = values.bytes.len() / if dim == 0 { 1 } else { values.shape[0] };
                values.bytes = values
                    .bytes
                    .chunks(run)
                    .flat_map(|run| run.repeat(TIMES))
                    .collect();
                values.shape[dim] *= TIMES;
            }
            if let Some(shape) = tensors.get_mut("layer.weight_shape") {
                *shape = Values::new(DType::I64, &[2], &[32 * TIMES as i64, 256]);
            }
        });
        let written = only(saved("dense.safetensors", |path| {
            open(folder.path()).save(path)
        }));
        assert_eq!(written, only(read_all(folder.path()).unwrap()));
        let small = &written.bytes[..written.bytes.len() / TIMES];
        assert!(
            written.bytes.chunks(small.len()).all(|part| part == small),
            "{name}"
        );
        assert_rounds_to(
            &written.floats()[..small.len() / 4],
            &dense_of(&case(name)),
            |args| args,
        );
    }
}

#[test]
fn both_frameworks_take_the_dense_weight() {
    for name in ["gptq", "awq", "bnb_nf4_nested", "nvfp4"] {
        let record = open(case(name));
        let layer = LinearConfig::new(256, 32)
            .with_bias(false)
            .init(&Device::flex());
        let model = record.load_into(Model { layer }).unwrap();
        assert_rounds_to(
            &floats(model.layer.weight.val().transpose()),
            &dense_of(&case(name)),
            |args| args,
        );

        let build =
            |vb: candle_nn::VarBuilder<'_>| candle_nn::linear_no_bias(256, 32, vb.pp("layer"));
        let layer = record
            .candle_model(candle_core::DType::F32, &candle_core::Device::Cpu, build)
            .unwrap();
        assert_rounds_to(
            &layer.weight().flatten_all().unwrap().to_vec1().unwrap(),
            &dense_of(&case(name)),
            |args| args,
        );
    }
}

#[test]
fn an_adapter_merges_into_the_dense_weight() {
    let args = LoadArgs::new(case("bnb_nf4_nested")).with_lora(case("adapter"));
    let (actual, expected) = (
        only(read_all(args.clone()).unwrap()),
        only(read_all(case("adapter/merged.safetensors")).unwrap()),
    );
    // PEFT started from the weight in f16.
    assert!(
        actual
            .floats()
            .iter()
            .zip(expected.floats())
            .all(|(one, other)| (one - other).abs() < 2e-3)
    );
    refused(
        read_all(args.with_quantized_as_stored()),
        &["bitsandbytes NF4", "--dtype"],
    );
}

#[test]
fn the_scheme_and_the_consumed_keys_are_shown() {
    let stored = open(LoadArgs::new(case("gptq")).with_quantized_as_stored());
    assert_eq!(stored.tensor("layer.qweight").unwrap().dtype(), DType::I32);
    assert_mentions(
        &stored.inspect(false).unwrap().to_string(),
        &["quantized as GPTQ: 1 weight", "layer.qzeros"],
    );

    let print = crate::captured(|output| {
        drop(open(
            LoadArgs::new(case("gptq")).with_debug_print_to(output),
        ))
    });
    for part in ["qweight", "qzeros", "scales", "g_idx"] {
        let is_its_row = |row: &str| {
            row.starts_with(&format!("layer.{part}"))
                && row.contains("layer.weight")
                && row.ends_with("GPTQ")
        };
        assert!(print.lines().any(is_its_row), "{print}");
    }
}

#[test]
fn a_dense_folder_loses_its_quantization_config_and_a_stored_one_keeps_it() {
    for (args, keeps_it) in [
        (LoadArgs::new(case("awq")), false),
        (LoadArgs::new(case("awq")).with_quantized_as_stored(), true),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let out = folder.path().join("out/");
        open(args).save(&out).unwrap();
        assert_eq!(
            std::fs::read_to_string(out.join("config.json"))
                .unwrap()
                .contains("quantization_config"),
            keeps_it
        );
        assert_rounds_to(
            &only(read_all(out).unwrap()).floats(),
            &dense_of(&case("awq")),
            |args| args,
        );
    }
}

#[test]
fn other_variants_are_refused_by_name() {
    let variants = [
        ("awq", ["gemm", "gemv"], "AWQ in the version gemv"),
        ("gptq", ["\"bits\": 4", "\"bits\": 3"], "GPTQ with 3 bits"),
        (
            "gptq",
            ["format\": \"gptq\"", "format\": \"marlin\""],
            "GPTQ in the format marlin",
        ),
        (
            "gptq",
            ["\"quant_method\": \"gptq\"", "\"quant_method\": \"hqq\""],
            "quantized as hqq",
        ),
        (
            "packed_int4",
            ["pack-quantized", "marlin-24"],
            "in the format marlin-24",
        ),
    ];
    for (name, replacement, phrase) in variants {
        let folder = changed(name, replacement, |_| {});
        let layer = LinearConfig::new(256, 32)
            .with_bias(false)
            .init(&Device::flex());
        refused(
            open(folder.path()).load_into(Model { layer }),
            &[phrase, "with_quantized_as_stored"],
        );
    }
}

#[test]
fn parts_that_do_not_fit_are_errors() {
    let keep = ["", ""];
    let stray = changed("awq", keep, |tensors| {
        drop(tensors.insert("layer.extra_scale".into(), Values::counting(&[3], 0)))
    });
    refused(read_all(stray.path()), &["layer.extra_scale", "unclear"]);
    let lacking = changed("gptq", keep, |tensors| drop(tensors.remove("layer.scales")));
    refused(read_all(lacking.path()), &["layer.scales is missing"]);
    let other_groups = changed("awq", ["128", "64"], |_| {});
    refused(read_all(other_groups.path()), &["[32, 4] float scales"]);
    let outside = changed("gptq", keep, |tensors| {
        tensors.get_mut("layer.g_idx").unwrap().bytes[0] = 2
    });
    refused(read_all(outside.path()), &["group 2, but there are only 2"]);
    let alone = LoadArgs::from_bytes(std::fs::read(case("gptq/model.safetensors")).unwrap());
    refused(read_all(alone), &["GPTQ or AWQ", "config.json"]);
}

#[test]
fn bytes_under_a_float_dtype_are_never_cast() {
    let args = LoadArgs::new(case("bnb_nf4_as_bf16"))
        .with_quantized_as_stored()
        .with_float_dtype(DType::F32);
    let folder = tempfile::tempdir().unwrap();
    refused(
        open(args).save(folder.path().join("out.safetensors")),
        &["mean nothing without their scale"],
    );
}

#[test]
fn the_config_inside_an_archive_counts() {
    for name in ["gptq", "plain_int8"] {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.zip");
        std::fs::write(&path, build::zip_of_folder(&case(name), "model/")).unwrap();
        assert_rounds_to(
            &only(read_all(path).unwrap()).floats(),
            &dense_of(&case(name)),
            |args| args,
        );
    }
}

#[test]
fn a_copy_that_lacks_its_description_says_so_and_never_passes_for_weights() {
    for (name, lost) in [
        ("plain_int8", "config"),
        ("awq", "config"),
        ("torchao_pickled", "class"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let copy = folder.path().join("copy.safetensors");
        let saved = open(LoadArgs::new(case(name)).with_quantized_as_stored())
            .save(&copy)
            .unwrap();
        assert_mentions(&saved.notes.concat(), &[lost, "--dtype"]);
        refused(read_all(copy), &["layer.weight", lost]);
    }
}

#[test]
fn gptqs_own_config_settles_the_zero_points_and_goes_with_a_copy() {
    let name = "gptq_v2_8bit";
    let folder = changed(name, ["checkpoint_format", "unused"], |_| {});
    std::fs::write(
        folder.path().join("quantize_config.json"),
        r#"{"checkpoint_format": "gptq_v2"}"#,
    )
    .unwrap();
    let copy = tempfile::tempdir().unwrap();
    open(LoadArgs::new(folder.path()).with_quantized_as_stored())
        .save(copy.path())
        .unwrap();
    assert_rounds_to(
        &only(read_all(copy.path()).unwrap()).floats(),
        &dense_of(&case(name)),
        |args| args,
    );
}

#[test]
fn bitsandbytes_layers_in_a_pickled_module_are_refused() {
    for name in ["bnb_int8_module.pt", "bnb_nf4_module.pt"] {
        refused(
            read_all(case(name)),
            &["layer.weight", "bitsandbytes", "state_dict()"],
        );
    }
}

#[test]
fn a_model_that_was_loaded_from_codes_is_saved_dense() {
    for name in ["gptq", "bnb_nf4_nested", "plain_int8", "torchao_int8"] {
        let record = open(case(name));
        let layer = LinearConfig::new(256, 32)
            .with_bias(false)
            .init(&Device::flex());
        let model = record.load_into(Model { layer }).unwrap();
        let folder = tempfile::tempdir().unwrap();
        record.save_from(&model, folder.path()).unwrap();
        let written = read_all(LoadArgs::new(folder.path()).with_quantized_as_stored()).unwrap();
        assert!(
            written.keys().eq(["layer.weight"]),
            "{name}: {:?}",
            written.keys()
        );
        assert_rounds_to(&only(written).floats(), &dense_of(&case(name)), |args| args);
        let config = std::fs::read_to_string(folder.path().join("config.json")).unwrap_or_default();
        assert!(!config.contains("quantization_config"), "{name}");
        let shown = open(folder.path()).inspect(false).unwrap().to_string();
        assert!(!shown.contains("tensor_names"), "{shown}");
    }
}
