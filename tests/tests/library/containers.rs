//! One model in the smaller containers.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;

use pytorch_record::LoadArgs;
use pytorch_record_tests::{Values, fixture, read_all, refused};

fn expected() -> BTreeMap<String, Values> {
    read_all(fixture("containers/expected.safetensors")).unwrap()
}

#[test]
fn packages_and_npz_give_the_state_dict() {
    for name in ["package.pt", "plain.npz", "fortran_big_endian.npz"] {
        assert_eq!(
            read_all(fixture(&format!("containers/{name}"))).unwrap(),
            expected(),
            "{name}"
        );
    }
    let last = LoadArgs::new(fixture("containers/two_packaged.pt")).with_top_level_key("nets.last");
    assert_eq!(read_all(last).unwrap(), expected());
    refused(
        read_all(fixture("containers/objects.npz")),
        &["weights", "objects"],
    );
}

#[test]
fn joblib_is_refused_under_its_name() {
    for name in ["joblib.pkl", "joblib_zlib.pkl", "joblib_gzip.pkl"] {
        let message = refused(
            read_all(fixture(&format!("containers/{name}"))),
            &["with joblib in Python"],
        );
        assert!(!message.contains("corrupt"), "{message}");
    }
}

#[test]
fn a_path_goes_on_into_an_archive() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("agent.zip");
    let mut zip = zip::ZipWriter::new(File::create(&path).unwrap());
    for (name, source) in [
        ("policy.pth", "containers/model.pt"),
        ("old/critic.pth", "quickstart/circle.pt"),
    ] {
        zip.start_file(name, zip::write::SimpleFileOptions::default())
            .unwrap();
        zip.write_all(&fs::read(fixture(source)).unwrap()).unwrap();
    }
    zip.finish().unwrap();
    refused(
        read_all(&path),
        &["add one of them to the path", "policy.pth"],
    );
    assert_eq!(read_all(path.join("policy.pth")).unwrap(), expected());
    assert_eq!(
        read_all(path.join("old")).unwrap(),
        read_all(fixture("quickstart/circle.pt")).unwrap()
    );
    refused(
        read_all(path.join("actor.pth")),
        &["has no actor.pth", "old/critic.pth"],
    );
}

#[test]
fn an_unzipped_checkpoint_opens_from_any_of_its_levels() {
    let folder = tempfile::tempdir().unwrap();
    zip::ZipArchive::new(File::open(fixture("containers/model.pt")).unwrap())
        .unwrap()
        .extract(folder.path())
        .unwrap();
    for level in ["", "model", "model/data.pkl"] {
        assert_eq!(
            read_all(folder.path().join(level)).unwrap(),
            expected(),
            "{level}"
        );
    }
    fs::remove_file(folder.path().join("model/data/1")).unwrap();
    refused(read_all(folder.path()), &["data/1", "missing"]);
}

#[test]
fn bytes_after_the_last_tensor_are_ignored() {
    let padded = [
        fs::read(fixture("containers/expected.safetensors")).unwrap(),
        vec![7; 100],
    ]
    .concat();
    assert_eq!(read_all(LoadArgs::from_bytes(padded)).unwrap(), expected());
}
