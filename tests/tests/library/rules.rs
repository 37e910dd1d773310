//! Each rule against the same operation in torch, as a builder method and from a rules file.

use std::fs;

use pytorch_record::{DType, LoadArgs};
use pytorch_record_tests::*;

use crate::saving::loaded_varmap;

type Build = fn(LoadArgs) -> LoadArgs;

/// The builder calls, the same as TOML with `;` for newlines, and the keys to compare with torch's.
const CASES: &[(Build, &str, &[&str])] = &[
    (
        |args| args.with_split("^fused$", ["split.q", "split.k", "split.v"], 0),
        "split = '^fused$'; into = ['split.q', 'split.k', 'split.v']",
        &["split.q", "split.k", "split.v"],
    ),
    (
        |args| args.with_split_sizes("fused", ["sizes.a", "sizes.b"], -1, [2, 3]),
        "split = 'fused'; into = ['sizes.a', 'sizes.b']; dim = -1; sizes = [2, 3]",
        &["sizes.a", "sizes.b"],
    ),
    (
        |args| args.with_unstack("cube", "unstack.${index}", 1),
        "unstack = 'cube'; to = 'unstack.${index}'; dim = 1",
        &["unstack.0", "unstack.1", "unstack.2"],
    ),
    (
        |args| args.with_add("fused", 1.0).with_key_remap("fused", "add"),
        "add = 'fused'; value = 1; [[rule]]; rename = 'fused'; to = 'add'",
        &["add"],
    ),
    (
        |args| {
            args.with_multiply("fused", -0.125)
                .with_key_remap("fused", "multiply")
        },
        "multiply = 'fused'; value = -0.125; [[rule]]; rename = 'fused'; to = 'multiply'",
        &["multiply"],
    ),
    (
        |args| args.with_concat(["other", "fused"], "concat", 1),
        "concat = ['other', 'fused']; to = 'concat'; dim = 1",
        &["concat"],
    ),
    (
        |args| args.with_stack(r"experts\.(\d+)\.w", "stack", 0),
        r"stack = 'experts\.(\d+)\.w'; to = 'stack'",
        &["stack"],
    ),
    (
        |args| args.with_stack(r"experts\.(\d+)\.w", "stack_last", -1),
        r"stack = 'experts\.(\d+)\.w'; to = 'stack_last'; dim = -1",
        &["stack_last"],
    ),
    (
        |args| {
            args.with_transpose("fused")
                .with_key_remap("fused", "transpose")
        },
        "transpose = 'fused'; [[rule]]; rename = 'fused'; to = 'transpose'",
        &["transpose"],
    ),
    (
        |args| {
            args.with_permute("cube", [2, 0, 1])
                .with_tie("cube", "permute")
                .with_reshape("cube", [-1, 3])
                .with_key_remap("cube", "reshape")
        },
        "permute = 'cube'; dims = [2, 0, 1]; [[rule]]; tie = 'cube'; to = 'permute'; [[rule]]; reshape = 'cube'; shape = [-1, 3]; [[rule]]; rename = 'cube'; to = 'reshape'",
        &["permute", "reshape"],
    ),
    (
        |args| args.with_tie("fused", "copy").with_key_remap("copy", "tie"),
        "tie = 'fused'; to = 'copy'; [[rule]]; rename = 'copy'; to = 'tie'",
        &["tie"],
    ),
    (
        |args| {
            args.with_rotary_to_interleaved("fused|bias", 6)
                .with_key_remap("fused|bias", "rotary.$0")
        },
        "rotary = 'fused|bias'; to = 'interleaved'; head_dim = 6; [[rule]]; rename = 'fused|bias'; to = 'rotary.$0'",
        &["rotary.fused", "rotary.bias"],
    ),
    (
        |args| {
            args.with_rotary_to_interleaved("fused", 6)
                .with_rotary_to_half_split("fused", 6)
                .with_key_remap("fused", "tie")
        },
        "rotary = 'fused'; to = 'interleaved'; head_dim = 6; [[rule]]; rotary = 'fused'; to = 'half_split'; head_dim = 6; [[rule]]; rename = 'fused'; to = 'tie'",
        &["tie"],
    ),
    (
        |args| {
            args.with_partial_rotary_to_interleaved("fused", 6, 4)
                .with_key_remap("fused", "partial_rotary")
        },
        "rotary = 'fused'; to = 'interleaved'; head_dim = 6; rotary_dim = 4; [[rule]]; rename = 'fused'; to = 'partial_rotary'",
        &["partial_rotary"],
    ),
    (
        |args| {
            args.with_cast("fused", DType::BF16)
                .with_key_remap("fused", "cast")
        },
        "cast = 'fused'; dtype = 'bfloat16'; [[rule]]; rename = 'fused'; to = 'cast'",
        &["cast"],
    ),
    (
        |args| {
            args.with_concat(["other", "fused"], "chain", 0)
                .with_transpose("chain")
                .with_reshape("chain", [8, 15])
                .with_shard("chain", 1, 1, 3)
                .with_cast("chain", DType::F16)
        },
        "concat = ['other', 'fused']; to = 'chain'; [[rule]]; transpose = 'chain'; [[rule]]; reshape = 'chain'; shape = [8, 15]; [[rule]]; shard = 'chain'; dim = 1; rank = 1; world_size = 3; [[rule]]; cast = 'chain'; dtype = 'f16'",
        &["chain"],
    ),
];

fn source() -> LoadArgs {
    LoadArgs::new(fixture("operations/source.pt"))
}

fn with_file(
    text: impl AsRef<[u8]>,
) -> Result<std::collections::BTreeMap<String, Values>, pytorch_record::Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    read_all(source().with_rules_file(&file))
}

#[test]
fn each_rule_does_what_torch_does() {
    let expected = Expected::of("operations").tensors;
    for (build, toml, keys) in CASES {
        let built = read_all(build(source())).unwrap();
        keys.iter()
            .for_each(|&key| assert_eq!(built[key], expected[key], "{key}"));
        assert_eq!(
            with_file(format!("[[rule]]; {toml}").replace("; ", "\n")).unwrap(),
            built,
            "{toml}"
        );
        // The checker writes a record's rules back out.
        let record = open(build(source()));
        assert_eq!(
            with_file(record.check_against(&record).rules_file).unwrap(),
            built,
            "{toml}"
        );
    }
}

#[test]
fn saving_undoes_each_rule() {
    let original = read_all(source()).unwrap();
    let rounds = |toml: &&str| ["cast", "add ="].iter().any(|word| toml.contains(word));
    for (build, toml, _) in CASES.iter().filter(|(_, toml, _)| !toml.contains("shard")) {
        // The checker wants a rotary rule to reach all of a module's tensors.
        let unrotated = if toml.contains("rotary") {
            "^(bias|copy|cube|other)$"
        } else {
            "^$"
        };
        let build = |args: LoadArgs| build(args.with_drop(unrotated));
        let record = open(build(source()));
        let varmap = loaded_varmap(&record);
        assert_eq!(
            saved("model.pt", |path| record.save_from_varmap(&varmap, path)),
            original,
            "{toml}"
        );
        let through_other = saved("model.pt", |path| {
            open(build(spoilt(source()))).save_from_varmap(&varmap, path)
        });
        for (key, expected) in original
            .iter()
            .filter(|(key, _)| !regex::Regex::new(unrotated).unwrap().is_match(key))
        {
            if !rounds(toml) {
                assert_eq!(&through_other[key], expected, "{toml}");
            } else if toml.contains("add") {
                assert_close(&through_other[key].floats(), &expected.floats(), toml);
            }
        }
    }
}

#[test]
fn shards_are_torchs_chunks_from_any_source() {
    let expected = Expected::of("operations").tensors;
    for (path, key) in [
        ("operations/source.pt", "fused"),
        ("formats/distributed", "model.rows"),
        ("formats/distributed", "model.columns"),
        ("formats/distributed", "model.short"),
    ] {
        for (dim, world_size, rank) in [0, 1].into_iter().flat_map(|dim| {
            [2, 4]
                .into_iter()
                .flat_map(move |size| (0..size).map(move |rank| (dim, size, rank)))
        }) {
            let found =
                read_all(LoadArgs::new(fixture(path)).with_shard(key, dim, rank, world_size))
                    .unwrap();
            assert_eq!(
                found[key],
                expected[&format!("{key}.dim{dim}.{rank}of{world_size}")]
            );
        }
    }
}

#[test]
fn a_repeating_rename_settles_or_fails() {
    let nested = || build::shapes([("module.module.module.w", [1]), ("module.b", [1])]);
    let record = open(
        nested()
            .with_repeated_key_remap(r"^module\.", "")
            .with_drop("^b$"),
    );
    assert_eq!(
        record
            .tensors()
            .map(|tensor| tensor.key())
            .collect::<Vec<_>>(),
        ["w"]
    );
    assert_eq!(record.rule_counts()[0].rounds, [2, 1, 1]);
    refused(
        read_all(nested().with_repeated_key_remap("^", "x")),
        &["rule 1", "never settles"],
    );
    refused(
        read_all(nested().with_repeated_key_remap(".", "$0$0")),
        &["rule 1", "never settles"],
    );
}

#[test]
fn a_bad_rule_names_its_cause() {
    let cases: &[(Build, &[&str])] = &[
        (
            |args| args.with_key_remap("(", ""),
            &["rule 1", "not a valid regex", "unclosed group"],
        ),
        (
            |args| args.with_key_remap("(fused)", "$1_x"),
            &["write ${1}_x"],
        ),
        (
            |args| args.with_key_remap("(fused)", "$2"),
            &["does not exist", "1 group"],
        ),
        (
            |args| args.with_key_remap("(fused)", r"\1"),
            &["Python", "${1}"],
        ),
        (
            |args| args.with_key_remap("other", "fused"),
            &["fused [12, 5] and other [12, 5] both become `fused`"],
        ),
        (
            |args| args.with_split("fused", ["a", "b"], 1),
            &["fused", "[12, 5]", "2 equal parts"],
        ),
        (
            |args| args.with_concat(["fused", "absent"], "x", 0),
            &["one tensor for each pattern"],
        ),
        (
            |args| args.with_concat(["fused", "cube"], "x", 0),
            &["cannot be joined"],
        ),
        (
            |args| {
                args.with_drop(r"experts\.3\.")
                    .with_stack(r"experts\.(\d+)", "x", 0)
            },
            &["rule 2", "each index from 0"],
        ),
        (|args| args.with_permute("cube", [0, 0, 1]), &["no order"]),
        (
            |args| args.with_reshape("cube", [5, -1]),
            &["cannot be reshaped"],
        ),
        (
            |args| args.with_tie("fused", "other"),
            &["other is tied to fused", "values differ"],
        ),
        (
            |args| args.with_rotary_to_interleaved("fused", 8),
            &["no multiple"],
        ),
        (
            |args| args.with_shard("fused", 0, 2, 2),
            &["below the world size"],
        ),
        (
            |args| args.with_shard("bias", 1, 0, 2),
            &["bias", "no dimension 1"],
        ),
    ];
    for (build, phrases) in cases {
        refused(read_all(build(source())), phrases);
    }
}

#[test]
fn a_rules_file_works_as_people_save_it() {
    let clean = "version = 1\n[[rule]]\ndrop = '^experts'\n";
    for variant in [
        clean.replace('\n', "\r\n"),
        format!("\u{feff}{clean}"),
        clean.replace("version = 1\n", "# mine\n\n"),
    ] {
        assert_eq!(with_file(variant).unwrap().len(), 5);
    }
    let utf16: Vec<u8> = format!("\u{feff}{clean}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    refused(with_file(utf16), &["UTF-8"]);
}

#[test]
fn an_error_in_a_rules_file_gives_its_line() {
    let cases: [(&str, &[&str]); 8] = [
        ("\n[[rule]]\ndrop = \"a\\.b\"", &["line 3", "single quotes"]),
        ("[[rule]]\ndrop = ‘a’", &["line 2", "straight quotes"]),
        (
            "[[rule]]\ndrop = 'a'\n\n[[rule]]\nrename = '('\nto = ''",
            &["line 4", "rule 2", "regex"],
        ),
        (
            "[[rule]]\nrename = 'a'\ninto = 'b'",
            &["line 1", "lacks `to`"],
        ),
        (
            "[[rule]]\nrenme = 'a'",
            &["line 1", "exactly one of rename", "renme"],
        ),
        (
            "[[rule]]\ndrop = 'a'\ntop_level_key = 'model'",
            &["above the first"],
        ),
        (
            "\n\n[[rule]]\nsplit = 'cube'\ninto = ['a', 'b', 'c']",
            &["line 3", "cube", "3 equal parts"],
        ),
        ("version = 2", &["version 2", "update"]),
    ];
    for (text, phrases) in cases {
        refused(with_file(text), phrases);
    }
}

#[test]
fn folds_give_the_weights_that_torch_computes() {
    let spectral: Build = |args| {
        args.with_fold_spectral_norm("conv", 0)
            .with_fold_spectral_norm("up", 1)
    };
    let cases: [(&str, Build); 5] = [
        ("weight_norm", |args| args.with_fold_weight_norm("")),
        ("weight_norm_hook", |args| args.with_fold_weight_norm("")),
        ("spectral_norm", spectral),
        ("spectral_norm_hook", spectral),
        ("pruning", |args| args.with_fold_pruning("")),
    ];
    for (name, fold) in cases {
        let source = LoadArgs::new(fixture(&format!("folds/{name}.pt")));
        let plain = open(fold(source.clone()));
        let folded = read_all(fold(source.clone())).unwrap();
        assert_eq!(folded.len(), 4, "{name}");
        for (key, expected) in Expected::of("folds").under(&format!("{name}.")) {
            assert_close(&folded[&key].floats(), &expected.floats(), name);
        }
        let suggested = tempfile::NamedTempFile::new().unwrap();
        open(source.clone())
            .check_against(&plain)
            .write_rules_file(&suggested)
            .unwrap();
        assert_eq!(
            read_all(source.with_rules_file(&suggested)).unwrap(),
            folded,
            "{name}"
        );
    }
}
