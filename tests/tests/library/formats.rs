//! Every container opens to torch's own tensors, and everything else is refused by name.

use std::fs;

use pytorch_record::{DType, LoadArgs, Record};
use pytorch_record_tests::*;
use zip::CompressionMethod;

#[test]
fn each_format_gives_torchs_tensors() {
    let cases: Vec<_> = fs::read_dir(fixture("formats"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name())
        .collect();
    assert!(cases.len() >= 26);
    for case in cases {
        let folder = format!("formats/{}", case.display());
        let Expected { input, tensors } = Expected::of(&folder);
        let path = fixture(&folder).join(input);
        assert_eq!(read_all(&path).unwrap(), tensors, "{folder}");
        if path.is_file() {
            assert_eq!(
                read_all(LoadArgs::from_bytes(fs::read(path).unwrap())).unwrap(),
                tensors,
                "{folder} in memory"
            );
        }
    }
}

#[test]
fn keys_keep_the_files_order_and_device() {
    let record = open(fixture("formats/saved_on_a_big_endian_gpu/model.pt"));
    let found: Vec<_> = record
        .tensors()
        .map(|tensor| (tensor.key(), tensor.device().unwrap()))
        .collect();
    assert_eq!(
        found,
        [("f32", "cuda:0"), ("bf16", "cuda:0"), ("c64", "cuda:0")]
    );
}

#[test]
fn values_beside_the_weights_deserialize() {
    #[derive(Debug, PartialEq, serde::Deserialize)]
    struct Settings {
        lr: f64,
        layers: Vec<usize>,
        out: String,
        optimizer: String,
    }
    let record =
        open(LoadArgs::new(fixture("formats/training/model.pt")).with_top_level_key("model"));
    let settings = Settings {
        lr: 0.25,
        layers: vec![4, 2],
        out: "runs/a".into(),
        optimizer: "adam".into(),
    };
    assert_eq!(
        record.value::<Settings>("hyper_parameters").unwrap(),
        settings
    );
    assert_eq!(record.value::<u32>("epoch").unwrap(), 7);
    assert_eq!(
        record
            .value::<f32>("optimizer.param_groups.0.momentum")
            .unwrap(),
        0.9
    );
    assert_eq!(
        ["best_loss", "accuracy"].map(|key| record.value::<f32>(key).unwrap()),
        [0.5, 0.75]
    );
    assert_eq!(
        record.inspect(false).unwrap().values["seed"],
        (1u128 << 70).to_string()
    );
    refused(
        record.value::<u32>("epochs"),
        &["no value `epochs`", "epoch, "],
    );
    refused(record.value::<String>("epoch"), &["`epoch` does not fit"]);
    assert_eq!(
        open(fixture("formats/distributed"))
            .value::<u32>("step")
            .unwrap(),
        12
    );
    assert_eq!(
        open(fixture("formats/safetensors"))
            .value::<String>("note")
            .unwrap(),
        "kept"
    );
}

#[test]
fn a_top_level_key_selects_a_branch_or_lists_them() {
    let branch =
        |key| read_all(LoadArgs::new(fixture("formats/training/model.pt")).with_top_level_key(key));
    assert_eq!(
        branch("ema").unwrap(),
        Expected::of("formats/training").under("ema.")
    );
    refused(
        branch("state_dict"),
        &["`state_dict`", "model (8 tensors)", "ema (8 tensors)"],
    );
    refused(
        branch("optimizer.moments"),
        &["optimizer.state (5 tensors)"],
    );
}

#[test]
fn other_files_are_named_for_what_they_are() {
    let no_tensors = build::torch_zip(&build::dict(&[("epoch", b"K\x03")]), b"");
    let meta =
        b"ctorch._utils\n_rebuild_meta_tensor_no_storage\n(ctorch\nfloat32\n(K\x02t(K\x01tI00\ntR";
    let only_shapes = build::torch_zip(&build::dict(&[("w", meta)]), b"");
    let cases: [(&[u8], &str); 11] = [
        (b"", "empty"),
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n",
            "git lfs pull",
        ),
        (b"\xef\xbb\xbf\n<html><body>Sign in</body></html>", "HTML"),
        (b"GGUF\x03\0\0\0\0\0\0\0", "GGUF"),
        (b"\x08\x09\x12\x07pytorch", "ONNX"),
        (b"\x89HDF\r\n\x1a\n\0\0\0\0", "HDF5"),
        (b"Entry not found", "starts with \"Entry not found\""),
        (&[0; 600], "truncated"),
        (&no_tensors, "no tensors"),
        (&only_shapes, "meta device"),
        (
            &build::zip(&[("README.md", b"# A model")], CompressionMethod::STORE),
            "only: README.md",
        ),
    ];
    for (bytes, phrase) in cases {
        refused(read_all(LoadArgs::from_bytes(bytes.to_vec())), &[phrase]);
    }
}

#[test]
fn an_archive_of_several_checkpoints_lists_them() {
    let inner = fs::read(fixture("formats/state_dict/model.pt")).unwrap();
    let archive = build::zip(
        &[("a/best.pt", &inner), ("a/last.pt", &inner)],
        CompressionMethod::STORE,
    );
    refused(
        read_all(LoadArgs::from_bytes(archive)),
        &["several", "a/best.pt, a/last.pt"],
    );
}

#[test]
fn an_unreadable_tensor_fails_only_who_needs_it() {
    let object = build::dict(&[
        ("good", &build::view("Float", 0, &[2], &[1])),
        ("bad", &build::view("Float", 1, &[2], &[1])),
    ]);
    let record = open(LoadArgs::from_bytes(build::torch_zip(
        &object,
        &Values::counting(&[2], 5).bytes,
    )));
    assert_eq!(record.tensor("good").unwrap().to_f32().unwrap(), [5.0, 6.0]);
    refused(
        record.tensor("bad").unwrap().to_f32(),
        &["bad", "outside its storage"],
    );
}

#[test]
fn saving_writes_what_the_safetensors_crate_reads() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out.safetensors");
    let args = LoadArgs::new(fixture("formats/dtypes/model.pt"));
    refused(
        open(args.clone()).save_safetensors(&path),
        &["complex128", "safetensors has no c128"],
    );
    open(args.with_drop("complex(32|128)|e5m3"))
        .save_safetensors(&path)
        .unwrap();
    let (bytes, expected) = (
        fs::read(&path).unwrap(),
        Expected::of("formats/dtypes").tensors,
    );
    let saved = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    assert_eq!(saved.len(), expected.len() - 3);
    for (key, view) in saved.iter() {
        let columns = if expected[key].dtype == DType::F4x2 {
            6
        } else {
            3
        };
        assert_eq!(
            (view.shape(), view.data()),
            (&[2, columns][..], &expected[key].bytes[..]),
            "{key}"
        );
    }
}

#[test]
fn a_record_can_be_shared_between_threads() {
    fn is_shareable<T: Send + Sync>(_: &T) {}
    let record: Record = open(fixture("formats/rezipped/deflated.pt"));
    is_shareable(&record);
    let read = || Values::read(record.tensor("transposed").unwrap()).unwrap();
    let found = std::thread::scope(|scope| {
        [scope.spawn(read), scope.spawn(read)].map(|thread| thread.join().unwrap())
    });
    assert_eq!(
        found,
        [0, 1].map(|_| Expected::of("formats/rezipped").tensors["transposed"].clone())
    );
}
