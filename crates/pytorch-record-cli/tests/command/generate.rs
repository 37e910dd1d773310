//! What `generate` writes and refuses. `cargo xtask ports` compiles such crates and runs them.

use std::fs;
use std::path::{Path, PathBuf};

use pytorch_record_tests::{assert_mentions, fixture};
use tempfile::TempDir;

use crate::{Run, command};

/// A folder with the exported fixtures, in which the crate is `port`.
struct Bench(TempDir);

impl Bench {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        for entry in fixture("exports").read_dir().unwrap().map(Result::unwrap) {
            fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
        }
        Self(folder)
    }

    fn generate(&self, arguments: &str) -> Run {
        Run::of(&mut command(
            self.0.path(),
            format!("generate --out port {arguments}").split(' '),
        ))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Without its layout.
    fn source(&self, name: &str) -> String {
        fs::read_to_string(self.path("port").join(name))
            .unwrap()
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
    }
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = folder
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path());
    entries
        .flat_map(|path| {
            if path.is_dir() {
                files_under(&path)
            } else {
                vec![path]
            }
        })
        .collect()
}

#[test]
fn the_committed_port_is_what_the_command_writes() {
    const COMMAND: &str = "generate tests/fixtures/exports/tiny_gpt.pt2 --weights tests/fixtures/exports/tiny_gpt.safetensors --library . --force --out";
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    // At the same depth, its relative paths are the same.
    let folder = tempfile::tempdir_in(&root).unwrap();
    let out = folder.path().join("tiny_gpt");
    Run::of(command(&root, COMMAND.split(' ')).arg(&out))
        .expect(0, &["TinyGpt in", "input_ids [batch, length]"]);
    for file in files_under(&out) {
        let committed = fs::read_to_string(
            root.join("generated/tiny_gpt")
                .join(file.strip_prefix(&out).unwrap()),
        );
        assert_eq!(
            fs::read_to_string(&file).ok(),
            committed.ok(),
            "run `pytorch-record {COMMAND} generated/tiny_gpt`"
        );
    }
}

#[test]
fn files_are_replaced_only_when_asked() {
    let bench = Bench::new();
    fs::create_dir_all(bench.path("port/src")).unwrap();
    fs::write(bench.path("port/src/main.rs"), "mine").unwrap();
    fs::write(bench.path("port/src/other.rs"), "also mine").unwrap();
    bench
        .generate("tiny_gpt.pt2")
        .expect(2, &["main.rs exists", "--force"]);
    assert_eq!(files_under(&bench.path("port")).len(), 2);
    assert_eq!(bench.source("src/main.rs"), "mine");
    bench.generate("tiny_gpt.pt2 --force").expect(0, &[]);
    assert_mentions(&bench.source("src/main.rs"), &["fn main()"]);
    assert_eq!(bench.source("src/other.rs"), "also mine");
}

#[test]
fn every_unportable_operation_is_named_with_its_module_and_line() {
    let bench = Bench::new();
    let phrases = [
        "avg_pool2d: its argument `divisor_override`",
        "fft_rfft",
        "in inner.1",
        "return torch.fft.rfft(x).abs()",
        "lgamma",
        "exports.py:",
    ];
    bench.generate("unportable.pt2").expect(2, &phrases);
    assert!(!bench.path("port").exists());
    bench
        .generate("unportable.pt2 --allow-todo")
        .expect(0, &phrases);
    assert_mentions(
        &bench.source("src/model/mod.rs"),
        &["todo!(", "LinearConfig::new(6, 6)"],
    );
}

#[test]
fn equal_values_settle_other_names_and_what_is_left_over() {
    let bench = Bench::new();
    bench
        .generate("tiny_gpt.pt2 --weights tiny_gpt_renamed.safetensors")
        .expect(0, &[]);
    assert_mentions(
        &bench.source("src/lib.rs"),
        &["c_attn", "with_allow_unused(r\"^pooler\\.\")"],
    );
}

#[test]
fn without_equal_values_a_leftover_needs_a_rule() {
    let bench = Bench::new();
    fs::write(
        bench.path("scale.toml"),
        "[[rule]]\nmultiply = 'weight'\nvalue = 2.0",
    )
    .unwrap();
    let convert = [
        "convert",
        "tiny_gpt_renamed.safetensors",
        "tuned.safetensors",
        "--rules",
        "scale.toml",
    ];
    Run::of(&mut command(bench.0.path(), convert)).expect(0, &[]);
    bench
        .generate("tiny_gpt.pt2 --weights tuned.safetensors")
        .expect(2, &["pooler.weight", "--rules"]);

    fs::write(bench.path("rules.toml"), "[[rule]]\ndrop = '^pooler'").unwrap();
    bench
        .generate("tiny_gpt.pt2 --weights tuned.safetensors --rules rules.toml")
        .expect(0, &["names and shapes alone"]);
    assert_mentions(&bench.source("src/lib.rs"), &[".with_drop(\"^pooler\")"]);
    // The traces hold for the archive's weights only.
    assert_mentions(
        &bench.source("tests/pytorch.rs"),
        &["LoadArgs::new(\"../tiny_gpt.pt2\")"],
    );
}

#[test]
fn another_models_weights_are_refused() {
    Bench::new()
        .generate("writes.pt2 --weights tiny_gpt.safetensors")
        .expect(2, &["does not fit", "linear.weight"]);
}

#[test]
fn a_branch_on_a_size_is_asserted_but_a_batch_of_one_is_allowed() {
    let bench = Bench::new();
    bench.generate("awkward.pt2").expect(0, &["has conditions"]);
    let sizes = bench.source("src/sizes.rs");
    assert_mentions(&sizes, &["length > 4"]);
    assert_eq!(sizes.matches("the exported model needs").count(), 1);
}

#[test]
fn another_path_for_a_size_of_one_is_asserted() {
    let bench = Bench::new();
    bench
        .generate("stateless.pt2")
        .expect(0, &["has conditions"]);
    let sizes = bench.source("src/sizes.rs");
    assert!(
        sizes.contains("batch > 1") && !sizes.contains("length > 1"),
        "{sizes}"
    );
}

#[test]
fn a_recurrent_length_that_torch_fixed_is_freed_only_if_nothing_uses_it() {
    Bench::new()
        .generate("plain_tagger.pt2")
        .expect(0, &["x [batch, length, 6]", "had fixed"]);
    Bench::new()
        .generate("plain_middle.pt2")
        .expect(0, &["x [batch, 7, 6]"]);
}

#[test]
fn a_checkpoint_alone_gives_bare_parameters() {
    let bench = Bench::new();
    bench
        .generate("tiny_gpt.safetensors")
        .expect(0, &["no `forward`", "--trace"]);
    let model = bench.source("src/model/mod.rs");
    assert_mentions(&model, &["pub weight: Param<Tensor<2>>", "TODO"]);
    assert!(!model.contains("Linear") && !model.contains("fn forward"));
    assert!(!bench.source("src/lib.rs").contains(".with_"));
}

#[test]
fn a_trace_or_a_pickled_model_tells_the_layers() {
    for arguments in [
        "tiny_gpt.safetensors --trace tiny_gpt.trace-1.pt",
        "tiny_gpt_pickled.pt",
    ] {
        let bench = Bench::new();
        bench.generate(arguments).expect(0, &["TinyGpt in"]);
        let phrases = [
            "pub struct Attention",
            "heads = 2",
            "LayerNormConfig::new(8).with_epsilon(1e-6)",
            "EmbeddingConfig::new(20, 8)",
        ];
        assert_mentions(&bench.source("src/model/mod.rs"), &phrases);
    }
}

#[test]
fn the_library_is_a_clone_or_a_git_url() {
    let bench = Bench::new();
    bench
        .generate("tiny_gpt.pt2 --library .")
        .expect(2, &["neither a clone"]);
    bench
        .generate("tiny_gpt.pt2 --library https://example.org/a\"b")
        .expect(0, &[]);
    assert_mentions(
        &bench.source("Cargo.toml"),
        &["git = 'https://example.org/a\"b'"],
    );
}

#[test]
fn a_command_installed_from_git_names_its_commit() {
    let bench = Bench::new();
    fs::create_dir(bench.path("bin")).unwrap();
    let copy = std::process::Command::new("cp")
        .arg(crate::BINARY)
        .arg(bench.path("bin"))
        .status();
    assert!(copy.unwrap().success());
    let entry = "[v1]\n\"pytorch-record-cli 0.1.0 (git+https://example.org/record?branch=main#0123abcd)\" = [\"pytorch-record\"]";
    fs::write(bench.path(".crates.toml"), entry).unwrap();
    let mut installed = std::process::Command::new(bench.path("bin/pytorch-record"));
    Run::of(installed.current_dir(bench.0.path()).args([
        "generate",
        "tiny_gpt.pt2",
        "--out",
        "port",
    ]))
    .expect(0, &[]);
    assert_mentions(
        &bench.source("Cargo.toml"),
        &["git = \"https://example.org/record\", rev = \"0123abcd\""],
    );
}

#[cfg(feature = "hub")]
#[test]
fn weights_on_a_server_are_sampled_and_their_signature_is_left_out() {
    use pytorch_record_tests::server::{Server, TOKEN, bytes_sent};
    let bench = Bench::new();
    let mut weights = fs::read(bench.path("tiny_gpt_renamed.safetensors")).unwrap();
    weights.resize(4 << 20, 0);
    let server = Server::start([("model.safetensors", weights)]);
    let address = server.web_address("model.safetensors");
    let run = bench.generate(&format!("tiny_gpt.pt2 --weights {address}?sig={TOKEN}"));
    // Only equal values allow the checkpoint's pooler to go unused.
    run.expect(0, &["lacks the address's login and query"]);
    assert_mentions(
        &bench.source("src/lib.rs"),
        &[&format!("\"{address}\";"), "pooler"],
    );
    assert!(bytes_sent(&server.take_requests()) < 200_000);
}
