//! Damaged, changing and hostile sources give an error or the right values.

use std::fs;

use pytorch_record::{ErrorKind, LoadArgs};
use pytorch_record_tests::*;

fn case(name: &str) -> (Vec<u8>, Expected) {
    let expected = Expected::of(&format!("formats/{name}"));
    (
        fs::read(fixture("formats").join(name).join(&expected.input)).unwrap(),
        expected,
    )
}

#[test]
fn every_truncation_is_refused_or_right() {
    for name in [
        "state_dict",
        "legacy_views",
        "safetensors",
        "rezipped",
        "pickle_protocol_5",
        "oldest_tar",
        "in_gzipped_tar",
        "in_tar",
    ] {
        let (bytes, expected) = case(name);
        for len in 0..bytes.len() {
            if let Ok(found) = read_all(LoadArgs::from_bytes(bytes[..len].to_vec())) {
                assert_eq!(found, expected.tensors, "{name} cut to {len} bytes");
            }
        }
    }
}

#[test]
fn any_flipped_byte_of_a_zip_is_refused_or_harmless() {
    let (bytes, expected) = case("state_dict");
    let is_data = |at: usize| {
        expected.tensors.values().any(|tensor| {
            tensor.bytes.len() > 8
                && (0..tensor.bytes.len().min(at))
                    .any(|back| bytes[at - back..].starts_with(&tensor.bytes))
        })
    };
    for at in 0..bytes.len() {
        let mut flipped = bytes.clone();
        flipped[at] ^= 0x10;
        match read_all(LoadArgs::from_bytes(flipped)) {
            Ok(found) => assert!(found == expected.tensors && !is_data(at), "byte {at}"),
            Err(error) => assert!(
                !is_data(at) || error.to_string().contains("CRC"),
                "byte {at}: {error}"
            ),
        }
    }
}

#[test]
fn damage_outside_a_view_is_found_unless_the_view_is_a_ranks_share() {
    let mut bytes = build::torch_zip(&build::view("Byte", 0, &[8], &[1]), b"halfHALF");
    build::damage(&mut bytes, b"HALF");
    let args = LoadArgs::from_bytes(bytes);
    refused(
        read_all(
            args.clone()
                .with_split("tensor", ["a", "b"], 0)
                .with_drop("b"),
        ),
        &["CRC"],
    );
    assert_eq!(
        read_all(args.with_shard("", 0, 0, 2)).unwrap()["tensor"].bytes,
        b"half"
    );
}

#[test]
fn a_file_that_changes_after_opening_never_gives_a_mix() {
    let folder = tempfile::tempdir().unwrap();
    let (path, other) = (
        folder.path().join("model.safetensors"),
        folder.path().join("other"),
    );
    let version = |start| build::safetensors([("w", Values::counting(&[4], start))]);
    let after = |change: &dyn Fn()| {
        fs::write(&path, version(0)).unwrap();
        fs::File::options()
            .write(true)
            .open(&path)
            .unwrap()
            .set_modified(std::time::UNIX_EPOCH)
            .unwrap();
        let record = open(&path);
        change();
        record.tensor("w").unwrap().to_f32()
    };
    refused(
        after(&|| fs::write(&path, version(9)).unwrap()),
        &["changed after it was opened"],
    );
    refused(
        after(&|| fs::write(&path, b"short").unwrap()),
        &["changed after it was opened"],
    );
    let replace = || {
        fs::write(&other, version(9))
            .and_then(|()| fs::rename(&other, &path))
            .unwrap()
    };
    assert_eq!(after(&replace).unwrap(), [0.0, 1.0, 2.0, 3.0]);
}

#[cfg(unix)]
#[test]
fn an_index_never_reaches_outside_its_folder_but_the_hub_cache_works() {
    use std::os::unix::fs::symlink;
    let root = tempfile::tempdir().unwrap();
    let (snapshot, outside) = (
        root.path().join("snapshots/abc"),
        root.path().join("outside"),
    );
    fs::create_dir_all(&snapshot)
        .and_then(|()| fs::create_dir(root.path().join("blobs")))
        .unwrap();
    for file in [&outside, &root.path().join("blobs/123")] {
        fs::write(file, build::safetensors([("w", Values::counting(&[1], 3))])).unwrap();
    }
    symlink("../../blobs/123", snapshot.join("cached"))
        .and_then(|()| symlink(&outside, snapshot.join("linked")))
        .unwrap();
    symlink(root.path(), snapshot.join("up")).unwrap();
    let read = |name: &str| {
        fs::write(
            snapshot.join("model.safetensors.index.json"),
            serde_json::json!({"weight_map": {"w": name}}).to_string(),
        )
        .unwrap();
        read_all(&snapshot)
    };
    assert_eq!(read("cached").unwrap()["w"].floats(), [3.0]);
    for name in [
        "../../outside",
        outside.to_str().unwrap(),
        "..\\..\\outside",
        "linked",
        "up/outside",
    ] {
        refused(read(name), &["outside the checkpoint's folder"]);
    }
}

#[test]
fn a_distributed_checkpoint_stays_in_its_folder_and_needs_all_its_files() {
    let with_name = |name: &[u8; 12]| {
        let folder = tempfile::tempdir().unwrap();
        for file in fs::read_dir(fixture("formats/distributed"))
            .unwrap()
            .map(Result::unwrap)
        {
            let mut bytes = fs::read(file.path()).unwrap();
            if let Some(at) = bytes
                .windows(12)
                .position(|window| window == b"__1_0.distcp")
            {
                bytes[at..at + 12].copy_from_slice(name);
            }
            fs::write(folder.path().join(file.file_name()), bytes).unwrap();
        }
        read_all(folder.path())
    };
    refused(
        with_name(b"../_0.distcp"),
        &["outside the checkpoint's folder"],
    );
    refused(with_name(b"__7_0.distcp"), &["__7_0.distcp", "missing"]);
}

#[test]
fn a_pickle_error_gives_its_offset() {
    let error = read_all(LoadArgs::from_bytes(build::torch_zip(b"}\xff", b""))).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Damaged);
    assert_mentions(
        &format!("{error:?}"),
        &["pickle byte 3", "unknown opcode 0xff"],
    );
}

#[test]
fn sharing_without_tensors_costs_nothing() {
    let doubling = [
        &b"]q\x000"[..],
        &b"h\x00h\x00\x86q\x000".repeat(200),
        b"h\x00",
    ]
    .concat();
    let object = build::dict(&[
        ("junk", &doubling),
        ("w", &build::view("Byte", 0, &[1], &[1])),
    ]);
    let record = open(LoadArgs::from_bytes(build::torch_zip(&object, &[7])));
    assert_eq!(record.tensor("w").unwrap().to_bytes().unwrap(), [7]);
    assert_eq!(
        record
            .value::<serde_pickle::Value>("junk")
            .unwrap_err()
            .kind(),
        ErrorKind::Limit
    );
}

#[test]
fn a_damaged_checkpoint_inside_bytes_is_named() {
    let inner = [b"\x80\x02", &build::view("Float", 0, &[1], &[1])[..]].concat();
    let bytes = [b"B", &(inner.len() as u32).to_le_bytes()[..], &inner].concat();
    let object = build::dict(&[
        ("w", &build::view("Byte", 0, &[1], &[1])),
        ("saved", &bytes),
    ]);
    let args = LoadArgs::from_bytes(build::torch_zip(&object, &[7]));
    refused(
        read_all(args.clone()),
        &["saved", "inside this bytes value", "truncated"],
    );
    assert_eq!(read_all(args.with_drop("saved")).unwrap()["w"].bytes, [7]);
}
