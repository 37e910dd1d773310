//! Suggested rules: never wrong, mostly complete, and ready to paste.

use std::collections::BTreeMap;
use std::fs;

use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::prelude::*;
use pytorch_record::{LoadArgs, Report};
use pytorch_record_tests::*;
use regex::Regex;

use crate::burn_layers::{assert_runs_as_torch, layer};

/// A source key, a target key and their shape.
type Pair = (String, String, Vec<usize>);

/// A scheme has a line for each module: source, target, shape, and `b` for a bias or `bn` for batch
/// norm. `{n}` counts from 0 on both sides.
fn pairs(scheme: &str) -> Vec<Pair> {
    let counter = Regex::new(r"\{(\d+)\}").unwrap();
    let (mut pairs, mut pending) = (
        Vec::new(),
        scheme
            .lines()
            .filter(|line| !line.starts_with('#'))
            .map(String::from)
            .collect::<Vec<_>>(),
    );
    while let Some(line) = pending.pop() {
        let fields: Vec<_> = line.split_whitespace().collect();
        if let Some(found) = counter.captures(fields[0]) {
            let fill = |i: usize| {
                format!(
                    "{} {} {}",
                    counter.replace(fields[0], i.to_string()),
                    counter.replace(fields[1], i.to_string()),
                    fields[2..].join(" ")
                )
            };
            pending.extend((0..found[1].parse().unwrap()).map(fill));
            continue;
        }
        let shape: Vec<usize> = fields[2]
            .split('x')
            .map(|dim| dim.parse().unwrap())
            .collect();
        let leaves = ["weight", "bias", "running_mean", "running_var"]
            .into_iter()
            .take(fields.get(3).map_or(1, |kind| 2 * kind.len()));
        pairs.extend(leaves.map(|leaf| {
            (
                format!("{}.{leaf}", fields[0]),
                format!("{}.{leaf}", fields[1]),
                if leaf == "weight" {
                    shape.clone()
                } else {
                    shape[..1].into()
                },
            )
        }));
    }
    pairs
}

/// The report, and the source as its rules file alone converts it.
fn converted(source: LoadArgs, target: LoadArgs) -> (Report, BTreeMap<String, Values>) {
    let (report, file) = (
        open(source.clone()).check_against(&open(target)),
        tempfile::NamedTempFile::new().unwrap(),
    );
    fs::write(&file, &report.rules_file).unwrap();
    (report, read_all(source.with_rules_file(&file)).unwrap())
}

/// Asserts that no key is wrong, and gives the report and how many are right.
#[track_caller]
fn solve(pairs: &[Pair], name: &str) -> (Report, usize) {
    let source = build::shapes(pairs.iter().map(|(key, _, shape)| (key, shape)));
    let (report, found) = converted(
        source.clone(),
        build::other_shapes(pairs.iter().map(|(_, key, shape)| (key, shape))),
    );
    let stored = read_all(source).unwrap();
    let filled: Vec<_> = pairs
        .iter()
        .filter(|(_, to, _)| found.contains_key(to))
        .collect();
    filled.iter().for_each(|(from, to, _)| {
        assert!(
            found[to] == stored[from],
            "{name}: {to} is not {from}\n{}",
            report.rules_file
        )
    });
    (report, filled.len())
}

#[test]
fn real_naming_schemes_come_out_right_in_both_directions() {
    let (mut schemes, mut right, mut all) = (0, 0, 0);
    for entry in fs::read_dir(fixture("../schemes")).unwrap() {
        let path = entry.unwrap().path();
        let forward = pairs(&fs::read_to_string(&path).unwrap());
        let backward: Vec<_> = forward
            .iter()
            .cloned()
            .map(|(from, to, shape)| (to, from, shape))
            .collect();
        for pairs in [forward, backward] {
            right += solve(&pairs, &path.display().to_string()).1;
            all += pairs.len();
        }
        schemes += 1;
    }
    assert!(
        schemes >= 10 && 100 * right >= 95 * all,
        "{right} of {all} keys in {schemes} schemes"
    );
}

#[test]
fn what_evidence_cannot_settle_stays_open() {
    let (report, right) = solve(
        &pairs(
            "m.{2}.gate_proj f.{2}.w1 6x4\nm.{2}.up_proj f.{2}.w3 6x4\nm.{2}.down_proj f.{2}.w2 4x6",
        ),
        "gates",
    );
    assert_eq!(right, 2);
    insta::assert_snapshot!(report.rules_file);
    assert_eq!(
        solve(&pairs("foo.bar.baz x 4x4\nqux y.z 4x4"), "no words").1,
        0
    );
}

#[test]
fn renumbering_never_catches_its_own_results() {
    for scheme in [
        "net.0 net.0 4x3\nnet.2 net.1 4x4\nnet.4 net.2 4x4\nnet.6 net.3 4x4",
        "net.0 net.0 4x3\nnet.1 net.2 4x4\nnet.2 net.4 4x4\nnet.3 net.6 4x4",
        "net.0 stem 4x4\nnet.1 net.0 4x4\nnet.2 net.1 4x4",
        "a b 2x3\nb a 5x7",
    ] {
        assert_eq!(
            solve(&pairs(scheme), scheme).1,
            scheme.lines().count(),
            "{scheme}"
        );
    }
}

#[test]
fn keys_are_escaped_in_rules() {
    let pairs = [
        ("a+(b)$1'\"\u{1b}[0m.weight", "c$0\\.weight"),
        ("x\n]].é.bias", "y*.bias"),
    ];
    let pairs: Vec<_> = pairs
        .into_iter()
        .zip(2..)
        .map(|((from, to), len)| (from.into(), to.into(), vec![len]))
        .collect();
    let (report, right) = solve(&pairs, "odd keys");
    assert_eq!(right, 2);
    assert!(!format!("{report}{}", report.rules_file).contains('\u{1b}'));
}

#[test]
fn a_split_a_transpose_and_a_tie_are_suggested() {
    let source = build::shapes([
        ("attn.in_proj_weight", vec![8, 4]),
        ("mlp.c_fc.weight", vec![4, 6]),
        ("mlp.c_fc.bias", vec![6]),
        ("wte.weight", vec![9, 4]),
    ]);
    let wanted = [
        ("mha.query.weight", vec![4, 4]),
        ("mha.key.weight", vec![2, 4]),
        ("mha.value.weight", vec![2, 4]),
    ];
    let wanted = wanted.into_iter().chain([
        ("ffn.up.weight", vec![6, 4]),
        ("ffn.up.bias", vec![6]),
        ("tokens.weight", vec![9, 4]),
        ("lm_head.weight", vec![9, 4]),
    ]);
    let (_, found) = converted(source, build::other_shapes(wanted));
    assert_eq!(
        [&found["mha.query.weight"], &found["mha.value.weight"]],
        [
            &Values::counting(&[4, 4], 0),
            &Values::counting(&[2, 4], 24)
        ]
    );
    assert_eq!(
        found["ffn.up.weight"].floats()[..4],
        [1000.0, 1006.0, 1012.0, 1018.0]
    );
    assert_eq!(found["lm_head.weight"], Values::counting(&[9, 4], 3000));
}

#[test]
fn a_fused_weight_that_may_go_head_by_head_is_not_split() {
    let target =
        build::other_shapes(["q", "k", "v"].map(|name| (format!("attn.{name}.weight"), [4, 4])));
    for key in [
        "attention.query_key_value.weight",
        "attention.qkv.weight",
        "attention.in_proj.weight",
        "attn.c_attn.weight",
    ] {
        let (report, found) = converted(build::shapes([(key, [12, 4])]), target.clone());
        assert_eq!(found.len(), 1);
        assert_mentions(&report.to_string(), &["head by head", "//   .with_split("]);
    }
}

#[test]
fn a_fused_weight_splits_in_the_order_of_its_name() {
    let (_, found) = converted(
        build::shapes([("up_gate_proj.weight", [4, 3])]),
        build::shapes([("gate.weight", [2, 3]), ("up.weight", [2, 3])]),
    );
    assert_eq!(found["up.weight"], Values::counting(&[2, 3], 0));
}

#[test]
fn a_weight_in_unknown_parts_is_explained_and_not_renamed() {
    let source = build::shapes([("fc.parametrizations.weight.original", [2, 3])]);
    let (report, _) = converted(source, build::shapes([("fc.weight", [2, 3])]));
    assert_eq!(report.suggestions, Vec::<String>::new());
    assert_mentions(
        &report.to_string(),
        &["a parametrization; remove it in Python"],
    );
}

#[test]
fn pasted_rules_put_clips_norms_in_their_roles() {
    let new = || -> TransformerEncoder {
        TransformerEncoderConfig::new(4, 6, 2, 2)
            .with_norm_first(true)
            .init(&Device::flex())
    };
    let message = refused(open(layer("clip")).load_into(new()), &[]);
    let call = Regex::new(r#"^    \.with_key_remap\(r"(.*)", "(.*)"\)$"#).unwrap();
    let pasted: Vec<_> = message
        .lines()
        .rev()
        .map_while(|line| call.captures(line))
        .collect();
    let args = pasted.iter().rev().fold(layer("clip"), |args, call| {
        args.with_key_remap(&call[1], &call[2])
    });
    let model = open(args).load_into(new()).unwrap();
    assert_eq!(
        floats(model.layers[1].norm_2.gamma.val()),
        read_all(layer("clip")).unwrap()["1.ln_1.weight"].floats()
    );
    assert_runs_as_torch("clip", |inputs| {
        model.forward(TransformerEncoderInput::new(inputs.get(0)))
    });
}

#[test]
fn a_saved_burn_encoder_does_not_show_its_norm_order() {
    let rest = "h.{2}.mlp.fc1 layers.{2}.pwff.linear_inner 6x4\n";
    let solved = |norms: &str| solve(&pairs(&format!("{rest}{norms}")), norms).1;
    assert_eq!(
        solved("h.{2}.ln_1 layers.{2}.norm_2 4\nh.{2}.ln_2 layers.{2}.norm_1 4"),
        2
    );
    assert_eq!(
        solved(
            "h.{2}.layernorm_before layers.{2}.norm_2 4\nh.{2}.layernorm_after layers.{2}.norm_1 4"
        ),
        6
    );
    assert_eq!(
        solved(
            "h.{2}.attention.output.LayerNorm layers.{2}.norm_1 4\nh.{2}.output.LayerNorm layers.{2}.norm_2 4"
        ),
        6
    );
}

/// The source as the report's rules file converts it, with every open question answered yes.
fn converted_with_all_answers(source: LoadArgs, report: &Report) -> BTreeMap<String, Values> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, report.rules_file.replace("#   ", "")).unwrap();
    read_all(source.with_rules_file(&file)).unwrap()
}

#[test]
fn parts_are_concatenated_for_a_fused_target() {
    let parts = [
        ("attention.query", 4),
        ("attention.key", 2),
        ("attention.value", 2),
        ("mlp.gate_proj", 5),
        ("mlp.up_proj", 5),
    ];
    let source = build::shapes((0..2).flat_map(|layer| {
        parts.map(|(name, rows)| (format!("layer.{layer}.{name}.weight"), [rows, 3]))
    }));
    let fused = [("attn.qkv", 8), ("mlp.gate_up_proj", 10)];
    let target = build::other_shapes((0..2).flat_map(|layer| {
        fused.map(|(name, rows)| (format!("blocks.{layer}.{name}.weight"), [rows, 3]))
    }));
    let stored = read_all(source.clone()).unwrap();
    let joined = |names: &[&str]| -> Vec<f32> {
        names
            .iter()
            .flat_map(|name| stored[&format!("layer.1.{name}.weight")].floats())
            .collect()
    };

    let (report, found) = converted(source.clone(), target);
    assert_eq!(
        found["blocks.1.mlp.gate_up_proj.weight"].floats(),
        joined(&["mlp.gate_proj", "mlp.up_proj"])
    );
    assert!(
        !found.contains_key("blocks.1.attn.qkv.weight"),
        "it may go head by head"
    );
    let found = converted_with_all_answers(source, &report);
    assert_eq!(
        found["blocks.1.attn.qkv.weight"].floats(),
        joined(&["attention.query", "attention.key", "attention.value"])
    );
}

#[test]
fn axes_of_size_one_come_and_go() {
    let source = build::shapes([
        ("mix.weight", vec![3, 2, 1, 1]),
        ("mix.bias", vec![3]),
        ("token", vec![5]),
    ]);
    let target = build::other_shapes([
        ("fc.weight", vec![3, 2]),
        ("fc.bias", vec![3]),
        ("token", vec![1, 1, 5]),
    ]);
    let (_, found) = converted(source, target);
    assert_eq!(found["fc.weight"], Values::counting(&[3, 2], 0));
    assert_eq!(found["token"], Values::counting(&[1, 1, 5], 2000));
}

#[test]
fn experts_are_unstacked_and_stacked() {
    let stacked = [
        ("moe.experts.gate_up_proj", [3, 10, 2]),
        ("moe.experts.down_proj", [3, 2, 5]),
    ];
    let layers = [
        ("gate_proj", [5, 2]),
        ("up_proj", [5, 2]),
        ("down_proj", [2, 5]),
    ];
    let apart = || {
        (0..3).flat_map(|expert| {
            layers.map(|(name, shape)| (format!("moe.experts.{expert}.{name}.weight"), shape))
        })
    };

    let (_, found) = converted(build::shapes(stacked), build::other_shapes(apart()));
    assert_eq!(
        found["moe.experts.1.up_proj.weight"],
        Values::counting(&[5, 2], 30)
    );
    assert_eq!(
        found["moe.experts.2.down_proj.weight"],
        Values::counting(&[2, 5], 1020)
    );

    let (_, found) = converted(build::shapes(apart()), build::other_shapes(stacked));
    assert_eq!(found["moe.experts.gate_up_proj"].floats()[30], 4000.0);
    assert_eq!(found["moe.experts.down_proj"].floats()[20], 8000.0);
}

#[test]
fn weight_norm_takes_the_targets_spelling() {
    let [new, old] = ["weight_norm", "weight_norm_hook"]
        .map(|name| LoadArgs::new(fixture(&format!("folds/{name}.pt"))));
    let (_, found) = converted(new.clone(), old.clone());
    assert!(found.keys().eq(read_all(old).unwrap().keys()));
    assert_eq!(
        found["up.weight_g"],
        read_all(new).unwrap()["up.parametrizations.weight.original0"]
    );
}

#[test]
fn equal_values_settle_what_names_cannot() {
    let source = build::shapes([
        ("red.weight", [2, 2]),
        ("blue.weight", [2, 2]),
        ("attn.qkv.weight", [9, 3]),
    ]);
    let twin = source
        .clone()
        .with_transpose("red")
        .with_key_remap("red", "cat")
        .with_key_remap("blue", "dog")
        .with_split("qkv", ["q", "k", "v"], 0);
    let (report, found) = converted(source, twin.clone());
    assert_eq!(found, read_all(twin).unwrap());
    assert_mentions(&report.to_string(), &["Equal values confirm them"]);
}
