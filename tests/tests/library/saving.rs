//! A model's values back under its source's keys.

use std::collections::BTreeMap;
use std::fs;

use burn::module::Param;
use burn::nn::{BatchNormConfig, Embedding, EmbeddingConfig, Linear, LinearConfig};
use burn::prelude::*;
use candle_nn::{Init, VarBuilder, VarMap};
use pytorch_record::{DType, LoadArgs, Record, SaveArgs};
use pytorch_record_tests::*;

use crate::burn_models::small_net;
use crate::in_memory;

const CPU: candle_core::Device = candle_core::Device::Cpu;

/// One f32 variable for each of the record's tensors.
pub fn loaded_varmap(record: &Record) -> VarMap {
    let varmap = VarMap::new();
    for tensor in record.tensors() {
        varmap
            .get(
                tensor.shape(),
                tensor.key(),
                Init::Const(0.0),
                candle_core::DType::F32,
                &CPU,
            )
            .unwrap();
    }
    record.load_varmap(&varmap).unwrap();
    varmap
}

fn add_to(varmap: &VarMap, key: &str, amount: f64) {
    let variables = varmap.data().lock().unwrap();
    variables[key]
        .set(&(variables[key].as_tensor() + amount).unwrap())
        .unwrap();
}

fn linear(inputs: usize, outputs: usize) -> Linear {
    LinearConfig::new(inputs, outputs).init(&Device::flex())
}

#[derive(Module, Debug)]
struct Classifier {
    pre_classifier: Linear,
    classifier: Linear,
}

fn classifier(classes: usize) -> Classifier {
    Classifier {
        pre_classifier: linear(2, 2),
        classifier: linear(2, classes),
    }
}

fn two_layers(head: &str) -> LoadArgs {
    let layer = |name: &str, outputs| {
        [
            (format!("{name}.weight"), vec![outputs, 2]),
            (format!("{name}.bias"), vec![outputs]),
        ]
    };
    build::shapes([layer("pre_classifier", 2), layer(head, 5)].concat())
}

#[test]
fn a_fresh_module_keeps_its_values_and_takes_the_keys_that_it_replaces() {
    let source = || two_layers("fc").with_key_remap("^fc", "classifier");
    refused(
        open(source()).load_into(classifier(3)),
        &[r#".with_fresh_module("classifier")"#],
    );
    refused(
        open(source().with_fresh_module("clasifier")).load_into(classifier(5)),
        &["`clasifier` is none; did you mean classifier"],
    );

    let model = classifier(3);
    let initial = floats(model.classifier.weight.val().transpose());
    let record = open(source().with_fresh_module("classifier"));
    let model = record.load_into(model).unwrap();
    assert_eq!(
        floats(model.pre_classifier.weight.val().transpose()),
        [0.0, 1.0, 2.0, 3.0]
    );
    let found = saved("tuned.safetensors", |path| record.save_from(&model, path));
    assert!(found.keys().eq([
        "fc.bias",
        "fc.weight",
        "pre_classifier.bias",
        "pre_classifier.weight"
    ]));
    assert_eq!(
        found["fc.weight"],
        Values::new(DType::F32, &[3, 2], &initial)
    );
}

#[test]
fn a_fresh_module_that_replaces_nothing_goes_under_its_own_path() {
    let source = || two_layers("cls").with_allow_unused("^cls");
    refused(
        open(source()).load_into(classifier(3)),
        &[r#".with_fresh_module("classifier")"#],
    );
    let record = open(source().with_fresh_module("classifier"));
    let model = record.load_into(classifier(3)).unwrap();
    let found = saved("tuned.pt", |path| record.save_from(&model, path));
    assert_eq!(found["classifier.weight"].shape, [3, 2]);
    assert_eq!(found["cls.weight"], Values::counting(&[5, 2], 2000));
}

#[test]
fn a_candle_builder_gets_a_fresh_modules_initial_values() {
    let record = open(two_layers("classifier").with_fresh_module("classifier"));
    let build = |vb: VarBuilder<'_>| {
        candle_nn::linear(2, 2, vb.pp("pre_classifier"))?;
        vb.get_with_hints(5, "classifier.bias", Init::Const(7.0))?
            .to_vec1::<f32>()
    };
    assert_eq!(
        record
            .candle_model(candle_core::DType::F32, &CPU, build)
            .unwrap(),
        [7.0; 5]
    );
}

#[test]
fn the_result_is_the_loaded_branch_without_wrappers() {
    let averaged = || in_memory("averages/averaged_model.pt");
    let cases = [
        (
            in_memory("formats/training/model.pt").with_drop("^model"),
            Expected::of("formats/training").under("ema."),
        ),
        (
            in_memory("formats/module_compiled/model.pt"),
            Expected::of("formats/module_compiled").under("_orig_mod."),
        ),
        (
            in_memory("averages/moments.pt"),
            Expected::of("averages").under("model."),
        ),
        (
            averaged().with_top_level_key("swa"),
            Expected::of("averages").under("average."),
        ),
    ];
    for (source, expected) in cases {
        let record = open(source);
        let model = record.load_into(small_net(&Device::flex())).unwrap();
        assert_eq!(
            saved("model.pt", |path| record.save_from(&model, path)),
            expected
        );
    }
}

#[test]
fn a_flat_prefix_that_the_load_dropped_comes_back() {
    let record = open(build::shapes([
        ("module.bert.weight", vec![3, 2]),
        ("module.bert.bias", vec![3]),
    ]));
    let model = record.load_into(linear(2, 3)).unwrap();
    assert!(
        saved("model.pt", |path| record.save_from(&model, path))
            .keys()
            .eq(["bert.bias", "bert.weight"])
    );
}

#[test]
fn values_keep_the_models_precision_unless_asked() {
    let weight = Values::new(DType::BF16, &[1], &[half::bf16::ONE.to_bits()]);
    let record = open(LoadArgs::from_bytes(build::safetensors([(
        "weight",
        weight.clone(),
    )])));
    let varmap = loaded_varmap(&record);
    add_to(&varmap, "weight", 1e-4);
    assert_eq!(
        saved("model.pt", |path| record.save_from_varmap(&varmap, path))["weight"].floats(),
        [1.0001]
    );
    let rounded = saved("model.pt", |path| {
        record.save_from_varmap(&varmap, SaveArgs::new(path).with_source_dtypes())
    });
    assert_eq!(rounded["weight"], weight);
}

#[derive(Module, Debug)]
struct Tied {
    tokens: Embedding,
    head: Linear,
}

#[test]
fn a_tie_is_kept_until_training_undoes_it() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(
        folder.path().join("model.safetensors"),
        build::safetensors([("wte.weight", Values::counting(&[3, 2], 0))]),
    )
    .unwrap();
    fs::write(
        folder.path().join("config.json"),
        r#"{"tie_word_embeddings": true}"#,
    )
    .unwrap();
    let record = open(
        LoadArgs::new(&folder)
            .with_key_remap("wte", "tokens")
            .with_tie("tokens", "head"),
    );
    let device = Device::flex();
    let head = LinearConfig::new(2, 3).with_bias(false).init(&device);
    let mut model = record
        .load_into(Tied {
            tokens: EmbeddingConfig::new(3, 2).init(&device),
            head,
        })
        .unwrap();
    let config = || fs::read_to_string(folder.path().join("config.json")).unwrap();

    record.save_from(&model, &folder).unwrap();
    assert!(read_all(&folder).unwrap().keys().eq(["wte.weight"]));
    assert_mentions(&config(), &[r#""tie_word_embeddings": true"#]);

    model.head.weight = Param::from_tensor(model.head.weight.val() + 10.0);
    assert_mentions(
        &record.save_from(&model, &folder).unwrap().to_string(),
        &["Written apart"],
    );
    assert_eq!(
        read_all(&folder).unwrap()["lm_head.weight"],
        Values::counting(&[3, 2], 10)
    );
    assert_mentions(&config(), &[r#""tie_word_embeddings": false"#]);
}

#[test]
fn an_unused_alias_follows_the_weight_that_was_trained() {
    let view = build::view("Float", 0, &[3, 2], &[2, 1]);
    let source = build::torch_zip(
        &build::dict(&[("embed.weight", &view), ("out.weight", &view)]),
        &Values::counting(&[6], 0).bytes,
    );
    let record = open(LoadArgs::from_bytes(source).with_drop("^out"));
    let varmap = loaded_varmap(&record);
    add_to(&varmap, "embed.weight", 5.0);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.pt");
    record.save_from_varmap(&varmap, &path).unwrap();
    assert_eq!(
        read_all(&path).unwrap()["out.weight"],
        Values::counting(&[3, 2], 5)
    );
    let zip = zip::ZipArchive::new(fs::File::open(path).unwrap()).unwrap();
    assert!(
        zip.index_for_name("archive/data/1").is_none(),
        "they share one storage"
    );
}

#[test]
fn unfolded_parts_give_the_trained_weight_again() {
    let spectral = |args: LoadArgs| {
        args.with_fold_spectral_norm("conv", 0)
            .with_fold_spectral_norm("up", 1)
    };
    let folds: [(&str, &dyn Fn(LoadArgs) -> LoadArgs); 3] = [
        ("weight_norm", &|args| args.with_fold_weight_norm("")),
        ("spectral_norm_hook", &spectral),
        ("pruning", &|args| args.with_fold_pruning("")),
    ];
    for (name, fold) in folds {
        let source = || in_memory(&format!("folds/{name}.pt"));
        let record = open(fold(source()));
        let varmap = loaded_varmap(&record);
        assert_eq!(
            saved("model.pt", |path| record.save_from_varmap(&varmap, path)),
            read_all(source()).unwrap(),
            "{name}"
        );

        add_to(&varmap, "up.weight", 0.25);
        let parts = saved("model.pt", |path| record.save_from_varmap(&varmap, path));
        let refolded = read_all(fold(LoadArgs::from_bytes(build::safetensors(parts)))).unwrap();
        let torchs = Expected::of("folds").tensors[&format!("{name}.up.weight")].floats();
        assert_close(
            &refolded["up.weight"].floats(),
            &torchs.iter().map(|value| value + 0.25).collect::<Vec<_>>(),
            name,
        );
    }
}

#[test]
fn scaled_and_adapted_weights_are_written_dense() {
    let fp8 = (
        LoadArgs::new(fixture("fp8/model.safetensors")),
        Expected::of("fp8").tensors,
    );
    let base = LoadArgs::new(fixture("lora/base.safetensors"));
    let lora = (
        base.with_lora(fixture("lora/plain")),
        Expected::of("lora").under("plain."),
    );
    for (source, expected) in [fp8, lora] {
        let record = open(source);
        let found: BTreeMap<_, _> = saved("model.pt", |path| {
            record.save_from_varmap(&loaded_varmap(&record), path)
        });
        assert!(found.keys().eq(expected.keys()));
        for (key, values) in found {
            assert_close(&values.floats(), &expected[&key].floats(), &key);
        }
    }
}

#[test]
fn what_cannot_be_undone_is_refused_before_anything_is_written() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tuned/");
    let share = open(build::shapes([("weight", [4, 2])]).with_shard("", 0, 1, 2));
    refused(
        share.save_from_varmap(&loaded_varmap(&share), &path),
        &["one rank's share"],
    );

    let without_affine = open(build::shapes([("running_mean", [2]), ("running_var", [2])]));
    let mut norm = without_affine
        .load_into(BatchNormConfig::new(2).init(&Device::flex()))
        .unwrap();
    assert_eq!(
        saved("model.pt", |path| without_affine.save_from(&norm, path)).len(),
        2
    );
    norm.beta = Param::from_tensor(norm.beta.val() + 1.0);
    refused(
        without_affine.save_from(&norm, &path),
        &["beta has been trained", "affine=False"],
    );
    assert!(!path.exists());
}

/// A folder as `save_pretrained` leaves a tied BART, with one layer's worth of keys.
fn bart_folder(config: &str, more: &[&str]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let keys = ["model.shared.weight"].iter().chain(more);
    let tensors = keys.map(|key| (key, Values::counting(&[3, 2], 0)));
    fs::write(
        folder.path().join("model.safetensors"),
        build::safetensors(tensors),
    )
    .unwrap();
    fs::write(folder.path().join("config.json"), config).unwrap();
    folder
}

#[test]
fn ties_that_a_config_implies_are_written_where_it_will_not_restore_them() {
    let folder = bart_folder(
        r#"{"architectures": ["BartForConditionalGeneration"]}"#,
        &[],
    );
    let record = open(LoadArgs::new(&folder).with_tie("model.shared", "head"));
    let varmap = loaded_varmap(&record);
    let all = [
        "lm_head.weight",
        "model.decoder.embed_tokens.weight",
        "model.encoder.embed_tokens.weight",
        "model.shared.weight",
    ];
    assert!(
        saved("tied.pt", |path| record.save_from_varmap(&varmap, path))
            .keys()
            .eq(all)
    );
    assert_eq!(
        saved("tied/", |path| record.save_from_varmap(&varmap, path)).len(),
        1
    );
    add_to(&varmap, "head.weight", 1.0);
    assert!(
        saved("apart/", |path| record.save_from_varmap(&varmap, path))
            .keys()
            .eq(all)
    );
}

#[test]
fn an_equal_head_that_the_config_calls_untied_stays_as_it_is() {
    let folder = bart_folder(r#"{"tie_word_embeddings": false}"#, &["lm_head.weight"]);
    let record = open(LoadArgs::new(&folder).with_drop("lm_head"));
    let varmap = loaded_varmap(&record);
    add_to(&varmap, "model.shared.weight", 1.0);
    let found = saved("tuned/", |path| record.save_from_varmap(&varmap, path));
    assert_eq!(found["lm_head.weight"], Values::counting(&[3, 2], 0));
}

#[test]
fn a_save_over_a_training_checkpoint_keeps_the_rest_of_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("last.ckpt");
    fs::copy(fixture("averages/moments.pt"), &path).unwrap();
    let mut expected = read_all(&path).unwrap();
    let record = open(&path);
    let mut model = record.load_into(small_net(&Device::flex())).unwrap();
    model.1.beta = Param::from_tensor(model.1.beta.val().zeros_like());
    record.save_from(&model, &path).unwrap();
    expected.insert(
        "model.1.bias".into(),
        Values::new(DType::F32, &[4], &[0f32; 4]),
    );
    assert_eq!(read_all(&path).unwrap(), expected);
    assert_eq!(
        open(&path).value::<f64>("adam.param_groups.0.lr").unwrap(),
        1e-3
    );
}

#[test]
fn an_optimizer_beside_several_branches_stays_only_in_a_save_over_the_source() {
    let [a, b, moment] = [0, 2, 4]
        .map(|offset| build::dict(&[("weight", &build::view("Float", offset, &[2], &[1]))]));
    let object = build::dict(&[("body", &a), ("head", &b), ("opt", &moment)]);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("last.pt");
    fs::write(
        &path,
        build::torch_zip(&object, &Values::counting(&[6], 0).bytes),
    )
    .unwrap();
    let record = open(LoadArgs::new(&path).with_drop("^opt"));
    let varmap = loaded_varmap(&record);
    let elsewhere = saved("model.pt", |path| record.save_from_varmap(&varmap, path));
    assert!(elsewhere.keys().eq(["body.weight", "head.weight"]));
    record.save_from_varmap(&varmap, &path).unwrap();
    assert_eq!(
        read_all(&path).unwrap()["opt.weight"],
        Values::counting(&[2], 4)
    );
}
