//! Sources in a real S3-compatible server. `cargo xtask s3` starts one, and runs these.

use object_store::aws::AmazonS3Builder;
use object_store::{ObjectStoreExt, path::Path};
use pytorch_record::{ErrorKind, LoadArgs, PyTorchFileRecorder};
use pytorch_record_tests::server::files_in;
use pytorch_record_tests::*;

const BUCKET: &str = "tests";

/// Gives the folder's address.
fn upload<N: AsRef<str>>(folder: &str, files: impl IntoIterator<Item = (N, Vec<u8>)>) -> String {
    let endpoint = std::env::var("AWS_ENDPOINT_URL").unwrap_or_default();
    assert!(
        endpoint.starts_with("http://127.0.0.1:"),
        "run `cargo xtask s3`"
    );
    let builder = AmazonS3Builder::from_env().with_allow_http(true);
    let store = builder.with_bucket_name(BUCKET).build().unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    for (name, content) in files {
        let path = Path::parse(format!("{folder}/{}", name.as_ref())).unwrap();
        runtime.block_on(store.put(&path, content.into())).unwrap();
    }
    format!("s3://{BUCKET}/{folder}")
}

#[test]
#[ignore = "needs a server"]
fn each_format_gives_torchs_tensors() {
    let address = upload("formats", files_in(&fixture("formats")));
    for case in std::fs::read_dir(fixture("formats")).unwrap().flatten() {
        let case = case.file_name().into_string().unwrap();
        let Expected { input, tensors } = Expected::of(&format!("formats/{case}"));
        let source = format!("{address}/{case}/{input}");
        assert_eq!(
            read_all(source.trim_end_matches("/.")).unwrap(),
            tensors,
            "{case}"
        );
    }
}

#[test]
#[ignore = "needs a server"]
fn ranks_and_quantized_folders_open_as_on_disk() {
    for group in ["ranks", "quantized"] {
        let address = upload(group, files_in(&fixture(group)));
        for case in std::fs::read_dir(fixture(group)).unwrap().flatten() {
            if case.path().is_dir() && case.path().with_extension("safetensors").is_file() {
                let source = format!("{address}/{}", case.file_name().display());
                let converted = saved("out.pt", |path| open(&source).save(path));
                assert_eq!(converted, read_all(case.path()).unwrap(), "{source}");
            }
        }
    }
}

#[test]
#[ignore = "needs a server"]
fn a_distributed_checkpoint_loads_rank_by_rank() {
    const RANKS: usize = 2;
    let address = upload("job", files_in(&fixture("ranks/without_collectives")));
    let whole = read_all(fixture("ranks/without_collectives.safetensors")).unwrap();
    let matrices: Vec<_> = whole
        .iter()
        .filter(|(_, values)| values.shape.len() == 2)
        .collect();
    assert!(!matrices.is_empty());
    for (key, values) in matrices {
        let share = |rank| {
            let record =
                open(LoadArgs::new(&address).with_shard(format!("^{key}$"), 0, rank, RANKS));
            record.tensor(key).unwrap().to_bytes().unwrap()
        };
        assert_eq!(
            Vec::from_iter((0..RANKS).flat_map(share)),
            values.bytes,
            "{key}"
        );
    }
}

#[test]
#[ignore = "needs a server"]
fn an_object_that_is_replaced_midway_is_an_error() {
    let file = |start| {
        [(
            "a b#1%.safetensors",
            build::safetensors([("w", Values::counting(&[1 << 20], start))]),
        )]
    };
    let address = upload("replaced", file(0));
    let records = [open(&address), open(format!("{address}/{}", file(0)[0].0))];
    upload("replaced", file(1));
    for record in records {
        let error = record.tensor("w").unwrap().to_f32().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Damaged, "{error}");
    }
    assert!(read_all(address).unwrap()["w"] == Values::counting(&[1 << 20], 1));
}

#[test]
#[ignore = "needs a server"]
fn a_file_beside_the_weights_gets_a_path() {
    let weights = build::safetensors([("w", Values::counting(&[2], 0))]);
    let address = upload(
        "beside",
        [
            ("model.safetensors", weights),
            ("config.json", b"{}".into()),
        ],
    );
    let paths = [
        open(&address).file("config.json"),
        PyTorchFileRecorder::file(&address, "config.json"),
    ];
    for path in paths {
        assert_eq!(std::fs::read(path.unwrap()).unwrap(), b"{}");
    }
    refused(open(&address).file("vocab.txt"), &["vocab.txt", "missing"]);
    refused(
        PyTorchFileRecorder::load(format!("{address}/model")),
        &["no such file or folder"],
    );
    refused(
        PyTorchFileRecorder::load("s3://absent/model"),
        &["no such bucket"],
    );
}
