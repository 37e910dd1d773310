//! The three kinds of output. `cargo xtask parity` opens them in PyTorch too.

use std::fs;
use std::io::Read;
use std::ops::ControlFlow;
use std::path::Path;

use pytorch_record::{DType, LoadArgs, SaveArgs};
use pytorch_record_tests::*;

fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> = entries
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

#[test]
fn a_torch_file_is_a_valid_zip_of_aligned_storages_of_every_dtype() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.pth");
    open(fixture("formats/dtypes/model.pt"))
        .save(&path)
        .unwrap();
    assert_eq!(
        read_all(&path).unwrap(),
        Expected::of("formats/dtypes").tensors
    );
    let mut zip = zip::ZipArchive::new(fs::File::open(&path).unwrap()).unwrap();
    for number in 0..zip.len() {
        let mut entry = zip.by_index(number).unwrap();
        entry
            .read_to_end(&mut Vec::new())
            .expect("its CRC is right");
        assert_eq!(entry.data_start().unwrap() % 64, 0);
    }
}

#[test]
fn a_torch_file_keeps_the_values_and_the_nesting_and_safetensors_the_small_values() {
    let source = open(fixture("formats/training/model.pt"));
    let folder = tempfile::tempdir().unwrap();
    source.save(folder.path().join("copy.pt")).unwrap();
    let copy = open(folder.path().join("copy.pt"));
    let values = |record: &pytorch_record::Record| {
        serde_json::to_value(record.inspect(false).unwrap()).unwrap()["values"].clone()
    };
    assert!(values(&source).is_object());
    assert_eq!(values(&copy), values(&source));
    assert_eq!(
        read_all(folder.path().join("copy.pt")).unwrap(),
        Expected::of("formats/training").tensors
    );

    let long = [&b"("[..], &b"K\x01".repeat(300), b"l"].concat();
    let object = build::dict(&[
        ("weight", &build::view("Float", 0, &[1], &[1])),
        ("epoch", b"K\x07"),
        ("losses", &long),
    ]);
    let path = folder.path().join("small.safetensors");
    let saved = open(LoadArgs::from_bytes(build::torch_zip(&object, &[0; 4])))
        .save(&path)
        .unwrap();
    assert_mentions(&saved.to_string(), &["Left out", "losses"]);
    assert_eq!(open(path).value::<String>("epoch").unwrap(), "7");
}

fn model_folder() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let tensors = ["a", "b", "c"].map(|key| (key, Values::counting(&[4], 0)));
    let config = r#"{"torch_dtype": "float32", "text_config": {"dtype": "float32"}, "limit": [0, Infinity]}"#;
    fs::write(
        folder.path().join("model.safetensors"),
        build::safetensors(tensors),
    )
    .unwrap();
    for (name, text) in [
        ("config.json", config),
        ("tokenizer.json", "{}"),
        ("notes.txt", "mine"),
    ] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    folder
}

#[test]
fn a_folder_gets_shards_an_index_and_a_true_config() {
    let source = model_folder();
    let out = source.path().join("runs/first");
    let record = open(LoadArgs::new(&source).with_float_dtype(DType::BF16));
    record
        .save(SaveArgs::new(&out).with_max_shard_bytes(16))
        .unwrap();
    let shards = [
        "model-00001-of-00002.safetensors",
        "model-00002-of-00002.safetensors",
    ];
    assert_eq!(
        names(&out),
        [
            "config.json",
            shards[0],
            shards[1],
            "model.safetensors.index.json",
            "tokenizer.json"
        ]
    );
    assert_eq!(read_all(&out).unwrap().len(), 3);
    let config = fs::read_to_string(out.join("config.json")).unwrap();
    assert_mentions(
        &config,
        &[
            r#""torch_dtype": "bfloat16""#,
            r#""dtype": "bfloat16""#,
            "Infinity",
        ],
    );

    open(&out).save(&out).unwrap();
    assert_eq!(
        names(&out),
        ["config.json", "model.safetensors", "tokenizer.json"]
    );
}

#[test]
fn dequantized_weights_lose_their_quantization_config() {
    let folder = tempfile::tempdir().unwrap();
    open(
        LoadArgs::new(fixture("fp8/model.safetensors"))
            .with_fp8_as_stored()
            .with_drop("bare"),
    )
    .save(&folder)
    .unwrap();
    fs::write(
        folder.path().join("config.json"),
        r#"{"quantization_config": {"quant_method": "fp8"}}"#,
    )
    .unwrap();
    let has_it_after = |args: LoadArgs, name: &str| {
        open(args).save(folder.path().join(name)).unwrap();
        fs::read_to_string(folder.path().join(name).join("config.json"))
            .unwrap()
            .contains("quantization_config")
    };
    let source = || LoadArgs::new(folder.path().join("model.safetensors"));
    assert!(has_it_after(source().with_fp8_as_stored(), "packed"));
    assert!(!has_it_after(source(), "dense"));
}

#[test]
fn a_failure_leaves_the_old_folder_whole() {
    let folder = model_folder();
    let contents = || {
        names(folder.path())
            .into_iter()
            .map(|name| (fs::read(folder.path().join(&name)).unwrap(), name))
            .collect::<Vec<_>>()
    };
    let before = contents();
    let stop_in_last_shard = |done, _| {
        if done < 8 {
            ControlFlow::Continue(())
        } else {
            ControlFlow::Break(())
        }
    };
    let record = open(
        LoadArgs::new(&folder)
            .with_float_dtype(DType::F16)
            .with_progress(stop_in_last_shard),
    );
    for out in [folder.path().to_owned(), folder.path().join("new")] {
        refused(
            record.save(SaveArgs::new(out).with_max_shard_bytes(1)),
            &["interrupted"],
        );
        assert_eq!(contents(), before);
    }
}

#[test]
fn an_output_replaces_only_its_own_kind() {
    let folder = model_folder();
    let record = open(build::shapes([("weight", [2])]));
    let place = |name: &str, from: &str| {
        fs::copy(folder.path().join(from), folder.path().join(name)).unwrap();
        folder.path().join(name)
    };
    refused(
        record.save(place("audio.bin", "notes.txt")),
        &["not a file of torch.save"],
    );
    refused(
        record.save(place("other.pt", "model.safetensors")),
        &["not a file of torch.save"],
    );
    refused(
        record.save(place("x-00001-of-00002.safetensors", "model.safetensors")),
        &["a shard of another model"],
    );
    refused(
        record.save(folder.path().join("model.onnx")),
        &["end its name in"],
    );
}
