//! Each subcommand as a user meets it.

use std::fs;
use std::process::Stdio;

use pytorch_record_tests::*;
use tempfile::TempDir;

use crate::{Run, command};

/// A folder with copies of fixtures.
fn folder(files: &[(&str, &str)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    files
        .iter()
        .for_each(|(name, path)| _ = fs::copy(fixture(path), folder.path().join(name)).unwrap());
    folder
}

fn run(folder: &TempDir, line: &str) -> Run {
    Run::of(&mut command(folder.path(), line.split(' ')))
}

#[test]
fn inspect_lists_tensors_totals_and_values() {
    let folder = folder(&[("run.pt", "formats/training/model.pt")]);
    let listed = run(&folder, "inspect run.pt --top-level-key ema --stats").expect(
        0,
        &[
            "3.weight",
            "8 tensors, 41 parameters",
            "hyper_parameters.lr",
            "mean",
        ],
    );
    assert_eq!(listed.stderr, "");
    let json: serde_json::Value =
        serde_json::from_str(&run(&folder, "inspect run.pt --json").expect(0, &[]).stdout).unwrap();
    assert_eq!(
        (&json["values"]["epoch"], &json["tensors"][1]["shape"]),
        (&7.into(), &serde_json::json!([4, 3]))
    );
    run(&folder, "inspect absent.pt").expect(2, &["absent.pt"]);
}

#[test]
fn print_takes_a_regex_and_a_limit() {
    let folder = folder(&[("a.pt", "printing/a.pt")]);
    run(&folder, "print a.pt ^whole|scalar")
        .expect(0, &["whole  [4]  f32  cpu\n[0., 1., 2., 3.]\n", "1.5000"]);
    run(&folder, "print a.pt long --limit 6").expect(0, &["..."]);
    run(&folder, "print a.pt matrx").expect(2, &["did you mean matrix"]);
}

#[test]
fn convert_may_replace_its_source_and_a_failure_leaves_the_old_output() {
    let folder = folder(&[
        ("model", "formats/state_dict/model.pt"),
        ("wide.pt", "casts/values.pt"),
    ]);
    run(&folder, "convert model model").expect(0, &[]);
    let converted = fs::read(folder.path().join("model")).unwrap();
    let saved = safetensors::SafeTensors::deserialize(&converted).unwrap();
    Expected::of("formats/state_dict")
        .tensors
        .iter()
        .for_each(|(key, values)| assert_eq!(saved.tensor(key).unwrap().data(), values.bytes));
    run(&folder, "convert wide.pt model --dtype f16").expect(2, &["would turn infinite"]);
    assert_eq!(
        (
            fs::read(folder.path().join("model")).unwrap(),
            fs::read_dir(&folder).unwrap().count()
        ),
        (converted, 2)
    );
}

#[test]
fn convert_keeps_fp8_and_its_scales_unless_asked() {
    let folder = folder(&[("in", "fp8/model.safetensors")]);
    run(&folder, "convert in same").expect(0, &[]);
    run(&folder, "inspect same").expect(0, &["f8e4m3", "9 tensors"]);
    run(&folder, "convert in wide --dtype f32").expect(0, &[]);
    assert_eq!(
        read_all(folder.path().join("wide")).unwrap(),
        Expected::of("fp8").tensors
    );
}

#[test]
fn check_writes_rules_that_convert_and_diff_accept() {
    let folder = folder(&[("a.pt", "layers/feed_forward.pt")]);
    run(
        &folder,
        "convert a.pt b.safetensors --remap linear1 mlp.up --remap linear2 mlp.down",
    )
    .expect(0, &[]);
    run(&folder, "diff a.pt b.safetensors").expect(1, &["absent"]);
    run(
        &folder,
        "check a.pt --against b.safetensors --remap linear fc --write-rules rules.toml",
    )
    .expect(1, &["4 missing, 4 unused", ".with_key_remap("]);
    run(
        &folder,
        "check a.pt --against b.safetensors --rules rules.toml --json",
    )
    .expect(0, &["\"faults\": []"]);
    run(&folder, "diff a.pt b.safetensors --rules rules.toml").expect(0, &["4 tensors the same"]);
    run(
        &folder,
        "check a.pt --against b.safetensors --write-rules b.safetensors",
    )
    .expect(2, &["not a rules file"]);
}

#[test]
fn remaps_and_rules_files_apply_in_the_order_given() {
    let folder = folder(&[("a.pt", "layers/prelu.pt")]);
    fs::write(
        folder.path().join("r.toml"),
        "[[rule]]\nrename = '$'\nto = '2'",
    )
    .unwrap();
    run(
        &folder,
        "inspect a.pt --remap $ 1 --rules r.toml --remap $ 3",
    )
    .expect(0, &["weight123 "]);
}

#[test]
fn the_debug_print_goes_to_stderr_by_flag_or_variable() {
    let folder = folder(&[("a.pt", "layers/linear.pt")]);
    assert_mentions(
        &run(&folder, "convert a.pt b --debug").stderr,
        &["a.pt: torch zip, 2 tensors", "→"],
    );
    let at_level = |level| {
        Run::of(command(folder.path(), ["convert", "a.pt", "b"]).env("PYTORCH_RECORD_DEBUG", level))
            .stderr
    };
    assert_eq!(
        ["0", "1", "2"]
            .map(at_level)
            .map(|print| (print.contains('→'), print.contains("mean"))),
        [(false, false), (true, false), (true, true)]
    );
}

#[test]
fn text_from_a_file_stays_text() {
    let folder = folder(&[]);
    let key = "a\u{1b}[2J\n\u{9b}\u{202e}\u{61c}\u{200f}\u{2028}b";
    fs::write(
        folder.path().join("a"),
        build::safetensors([(key, Values::counting(&[1], 0))]),
    )
    .unwrap();
    for line in [
        "inspect a --debug",
        "inspect a --json",
        "print a a",
        "print a a.*c",
        "diff a a --remap b c",
        "check a --against a --remap b c",
    ] {
        let Run { stdout, stderr, .. } =
            Run::of(command(folder.path(), line.split(' ')).env("NO_COLOR", "1"));
        assert!(
            !(stdout + &stderr).contains([
                '\u{1b}', '\u{9b}', '\u{202e}', '\u{61c}', '\u{200f}', '\u{2028}'
            ]),
            "{line}"
        );
    }
    let json: serde_json::Value =
        serde_json::from_str(&run(&folder, "inspect a --json").stdout).unwrap();
    assert_eq!(json["tensors"][0]["key"], key);
}

#[test]
fn colour_is_for_terminals() {
    let folder = folder(&[("a.pt", "layers/linear.pt")]);
    let is_coloured = |variables: &[(&str, &str)]| {
        Run::of(command(folder.path(), ["inspect", "a.pt"]).envs(variables.iter().copied()))
            .stdout
            .contains('\u{1b}')
    };
    assert_eq!(
        [
            &[][..],
            &[("CLICOLOR_FORCE", "1")],
            &[("CLICOLOR_FORCE", "1"), ("NO_COLOR", "1")]
        ]
        .map(is_coloured),
        [false, true, false]
    );
}

#[test]
fn a_closed_pipe_is_no_trouble() {
    let folder = folder(&[("a.pt", "printing/a.pt")]);
    for line in [
        "inspect a.pt --debug",
        "inspect a.pt --json",
        "print a.pt .",
        "trace-script",
        "completions bash",
    ] {
        let closed = || Stdio::from(std::io::pipe().unwrap().1);
        assert_eq!(
            command(folder.path(), line.split(' '))
                .stdout(closed())
                .stderr(closed())
                .status()
                .unwrap()
                .code(),
            Some(0),
            "{line}"
        );
    }
}

#[test]
fn help_has_examples_and_the_extras_print() {
    let folder = folder(&[]);
    run(&folder, "--help").expect(0, &["Examples:", "Exit status"]);
    run(&folder, "completions zsh").expect(0, &["--top-level-key"]);
    run(&folder, "trace-script").expect(0, &["def record("]);
    run(&folder, "convert a b --dtype i8").expect(2, &["f16, bf16, f32 or f64"]);
}
