//! An output destroys nothing but an older output of its own kind.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Stdio;

use pytorch_record_tests::*;
use tempfile::TempDir;

use crate::{Run, command, shell, with_view};

fn weights(key: &str) -> Vec<u8> {
    build::safetensors([(key, Values::counting(&[2], 0))])
}

fn folder_of(files: &[(&str, &[u8])]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, content) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    folder
}

fn run(folder: &TempDir, line: &str) -> Run {
    Run::of(&mut command(folder.path(), line.split(' ')))
}

#[test]
fn files_of_other_kinds_stay() {
    let files: [(&str, &[u8]); 6] = [
        ("in", &weights("w")),
        ("config.json", b"{}"),
        ("Cargo.toml", b"[package]"),
        ("notes.md", b"# Notes"),
        ("text.pkl", b"(dp0\n."),
        ("torch.safetensors", &with_view(&[1], &[1])),
    ];
    let folder = folder_of(&files);
    for (name, content) in files {
        run(
            &folder,
            &format!("check in --against in --write-rules {name}"),
        )
        .expect(2, &["not a rules file"]);
        if name != "in" {
            run(&folder, &format!("convert in {name}")).expect(2, &["cannot write", name]);
        }
        assert_eq!(fs::read(folder.path().join(name)).unwrap(), content);
    }
}

#[test]
fn an_older_output_is_replaced_through_its_link() {
    let folder = folder_of(&[
        ("in", &weights("new")),
        ("store/old", &weights("old")),
        ("store/rules", b"version = 1"),
    ]);
    symlink("store/old", folder.path().join("out")).unwrap();
    symlink("store/rules", folder.path().join("rules")).unwrap();
    run(&folder, "convert in out").expect(0, &[]);
    run(
        &folder,
        "check in --against out --remap x y --write-rules rules",
    )
    .expect(0, &[]);
    assert!(
        read_all(folder.path().join("store/old"))
            .unwrap()
            .contains_key("new")
    );
    assert_mentions(
        &fs::read_to_string(folder.path().join("store/rules")).unwrap(),
        &["rename = 'x'"],
    );
}

#[test]
fn a_shard_or_a_cached_file_is_never_overwritten() {
    let folder = folder_of(&[
        ("model/model-1-of-2.safetensors", &weights("a")),
        ("model/model-2-of-2.safetensors", &weights("b")),
        ("models--org--name/blobs/123", &weights("c")),
        ("models--org--name/snapshots/abc/config.json", b"{}"),
    ]);
    let cached = "models--org--name/snapshots/abc/model.safetensors";
    symlink("../../blobs/123", folder.path().join(cached)).unwrap();
    run(
        &folder,
        "convert model model/../model/model-2-of-2.safetensors",
    )
    .expect(2, &["being read"]);
    run(&folder, &format!("convert {cached} {cached} --dtype f16"))
        .expect(2, &["Hugging Face cache"]);
}

#[test]
fn safetensors_never_goes_under_a_name_of_torchs() {
    run(&folder_of(&[("in", &weights("w"))]), "convert in x.pkl")
        .expect(2, &["end its name in .safetensors"]);
}

#[test]
fn the_metadata_of_shards_is_kept() {
    let shard = fs::read(fixture("formats/safetensors/model.safetensors")).unwrap();
    let folder = folder_of(&[
        ("m/model-1-of-2.safetensors", &weights("a")),
        ("m/model-2-of-2.safetensors", &shard),
    ]);
    run(&folder, "convert m out").expect(0, &[]);
    assert_eq!(
        open(folder.path().join("out"))
            .value::<String>("note")
            .unwrap(),
        "kept"
    );
}

/// A tiny source of a 3 GB tensor, and an old output.
fn long_conversion() -> TempDir {
    folder_of(&[
        ("in", &with_view(&[3 << 26, 4], &[0, 1])),
        ("out", &weights("old")),
    ])
}

fn file_count(folder: &TempDir) -> usize {
    fs::read_dir(folder).unwrap().count()
}

#[test]
fn a_full_disk_leaves_the_old_output() {
    let folder = long_conversion();
    Run::of(&mut shell(
        folder.path(),
        "trap '' XFSZ; ulimit -f 4096; exec \"$0\" convert in out",
    ))
    .expect(2, &["cannot write out"]);
    assert_eq!(fs::read(folder.path().join("out")).unwrap(), weights("old"));
    assert_eq!(file_count(&folder), 2);
}

#[test]
fn a_signal_leaves_the_old_output() {
    // The tests may have been started with signals ignored, as a background job is.
    let cases = [
        ("--default-signal", "INT"),
        ("--default-signal", "HUP"),
        ("--default-signal=TERM --ignore-signal=INT", "TERM"),
        ("--default-signal", "KILL"),
    ];
    for (dispositions, signal) in cases {
        let folder = long_conversion();
        let script = format!("exec env {dispositions} \"$0\" convert in out");
        let mut child = shell(folder.path(), &script)
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        while file_count(&folder) == 2 {
            assert!(child.try_wait().unwrap().is_none());
            std::thread::yield_now();
        }
        let kill = format!("kill -{signal} {}", child.id());
        assert!(shell(folder.path(), &kill).status().unwrap().success());
        assert!(!child.wait().unwrap().success());
        assert_eq!(
            fs::read(folder.path().join("out")).unwrap(),
            weights("old"),
            "{signal}"
        );
        assert!(
            signal == "KILL" || file_count(&folder) == 2,
            "{signal} left a partial file"
        );
    }
}
