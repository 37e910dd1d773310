//! Checkpoints with a file for each rank, against what their libraries gather.

use std::path::Path;

use pytorch_record::LoadArgs;
use pytorch_record_tests::{build, fixture, open, read_all, refused};
use tempfile::TempDir;

const CASES: [&str; 9] = [
    "fsdp",
    "replicas",
    "tensor_parallel",
    "without_collectives",
    "zero1",
    "zero2",
    "zero3",
    "llama2",
    "llama3",
];

/// A copy of a case without the files whose names hold `left_out`.
fn without(case: &str, left_out: &str) -> TempDir {
    fn copy(from: &Path, to: &Path, left_out: &str) {
        std::fs::create_dir_all(to).unwrap();
        for entry in from.read_dir().unwrap().map(Result::unwrap) {
            let (path, name) = (entry.path(), entry.file_name());
            if path.is_dir() {
                copy(&path, &to.join(name), left_out);
            } else if !name.to_string_lossy().contains(left_out) {
                std::fs::copy(path, to.join(name)).unwrap();
            }
        }
    }
    let folder = tempfile::tempdir().unwrap();
    copy(&fixture(&format!("ranks/{case}")), folder.path(), left_out);
    folder
}

#[test]
fn each_set_is_joined() {
    for case in CASES {
        let expected = fixture(&format!("ranks/{case}.safetensors"));
        assert_eq!(
            read_all(fixture(&format!("ranks/{case}"))).unwrap(),
            read_all(&expected).unwrap(),
            "{case}"
        );
        let share =
            |source| read_all(LoadArgs::new(source).with_shard("weight$", 0, 1, 2)).unwrap();
        assert_eq!(
            share(fixture(&format!("ranks/{case}"))),
            share(expected),
            "{case}"
        );
    }
}

#[test]
fn ties_and_plain_values_stay() {
    for case in ["fsdp", "zero2", "zero3"] {
        let tensors = open(fixture(&format!("ranks/{case}")))
            .inspect(false)
            .unwrap()
            .tensors;
        let head = tensors
            .iter()
            .find(|inspected| inspected.tensor.key == "guess.weight")
            .unwrap();
        assert_eq!(head.alias_of.as_deref(), Some("words.weight"), "{case}");
    }
    assert_eq!(
        open(fixture("ranks/without_collectives"))
            .value::<u32>("epoch")
            .unwrap(),
        4
    );
}

#[test]
fn a_gap_names_the_missing_rank() {
    let gaps = [
        ("fsdp", "rank_1", "rank 1"),
        ("fsdp", "rank_2", "rank 2"),
        ("replicas", "rank3", "rank 3"),
        ("tensor_parallel", "-0", "rank 0"),
        ("without_collectives", "__1.", "rank 1"),
        ("without_collectives", "__2", "rank 2"),
        ("zero1", "rank_2_mp", "rank 2"),
        ("zero3", "rank_1_mp_rank_00_model", "rank 1"),
        ("llama2", ".00.", "rank 0"),
        ("llama3", ".01.", "rank 1"),
    ];
    for (case, left_out, phrase) in gaps {
        refused(read_all(without(case, left_out).path()), &[phrase]);
    }
    refused(
        read_all(without("llama2", "params").path()),
        &["slices", "params.json"],
    );
}

#[test]
fn one_ranks_file_is_not_the_model() {
    let files = [
        "fsdp/model_world_size_3_rank_0.pt",
        "zero2/global_step1/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt",
        "zero3/global_step1/zero_pp_rank_0_mp_rank_00_model_states.pt",
        "llama2/consolidated.01.pth",
    ];
    for file in files {
        refused(
            read_all(fixture(&format!("ranks/{file}"))),
            &["rank", "folder"],
        );
    }
    // Up to stage 2, this one has a whole, rounded copy.
    let copy = LoadArgs::new(fixture(
        "ranks/zero2/global_step1/mp_rank_00_model_states.pt",
    ))
    .with_top_level_key("module");
    assert_eq!(read_all(copy).unwrap()["words.weight"].shape, [13, 6]);
}

#[test]
fn plain_files_of_ranks_are_named_as_possible_slices() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["rank_0.pt", "rank_1.pt"] {
        std::fs::copy(fixture("containers/model.pt"), folder.path().join(name)).unwrap();
    }
    refused(read_all(folder.path()), &["slices", "rank_0.pt"]);
}

#[test]
fn files_of_two_steps_are_not_spliced() {
    for case in ["steps", "dcp_steps"] {
        refused(
            read_all(fixture(&format!("ranks/disagreeing/{case}"))),
            &["step 10", "11", "not from one save"],
        );
    }
}

#[test]
fn ranks_may_differ_in_statistics_but_not_in_a_plain_weight() {
    let record = open(fixture("ranks/disagreeing/experts"));
    refused(
        record.tensor("expert").unwrap().to_f32(),
        &["every rank", "differ"],
    );
    assert_eq!(
        record
            .tensor("norm.running_mean")
            .unwrap()
            .to_f32()
            .unwrap(),
        [0.0; 2]
    );
}

#[test]
fn epochs_are_not_ranks() {
    let folder = tempfile::tempdir().unwrap();
    for epoch in 0..4 {
        let file = fixture(&format!(
            "ranks/fsdp/model_world_size_3_rank_{}.pt",
            epoch % 3
        ));
        std::fs::copy(file, folder.path().join(format!("epoch_{epoch}.pt"))).unwrap();
    }
    refused(read_all(folder.path()), &["several sets", "epoch_3.pt"]);
}

#[test]
fn a_step_does_not_hide_the_weights_beside_it() {
    let folder = without("zero2", "latest");
    std::fs::copy(
        fixture("containers/model.pt"),
        folder.path().join("rng_state_0.pth"),
    )
    .unwrap();
    assert_eq!(
        read_all(folder.path()).unwrap(),
        read_all(fixture("ranks/zero2.safetensors")).unwrap()
    );
    std::fs::copy(
        fixture("containers/model.pt"),
        folder.path().join("final.pt"),
    )
    .unwrap();
    refused(read_all(folder.path()), &["several sets", "final.pt"]);
}

#[test]
fn a_set_opens_inside_an_archive() {
    for (case, prefix) in [
        ("fsdp", ""),
        ("without_collectives", "run/"),
        ("llama3", "run/"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("ranks.zip");
        std::fs::write(
            &path,
            build::zip_of_folder(&fixture(&format!("ranks/{case}")), prefix),
        )
        .unwrap();
        assert_eq!(
            read_all(path).unwrap(),
            read_all(fixture(&format!("ranks/{case}.safetensors"))).unwrap()
        );
    }
}
