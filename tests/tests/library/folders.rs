//! Which files a model's folder stands for. The order is that of transformers' and diffusers'
//! `from_pretrained`.

use std::fs;

use pytorch_record::Error;
use pytorch_record_tests::*;
use serde_json::json;
use tempfile::TempDir;

/// Each file holds one tensor under the file's own name, and each index names one shard.
fn folder_of(names: &[&str]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for name in names {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let content = match name.strip_suffix(".index.json") {
            Some(single) => {
                let shard = single.replace('.', "-00001-of-00001.");
                json!({"weight_map": {&shard: &shard}}).to_string().into()
            }
            None => build::safetensors([(name, Values::counting(&[1], 0))]),
        };
        fs::write(path, content).unwrap();
    }
    folder
}

fn files_read(folder: &TempDir) -> Result<Vec<String>, Error> {
    Ok(read_all(folder.path())?.into_keys().collect())
}

#[test]
fn a_folder_gives_the_file_that_from_pretrained_reads() {
    let bin_shard = "pytorch_model-00001-of-00001.bin";
    let shard = "model-00001-of-00001.safetensors";
    let diffusers_shard = "diffusion_pytorch_model-00001-of-00001.safetensors";
    // The first of each is the one.
    let cases: [&[&str]; 12] = [
        &[
            "model.safetensors",
            "pytorch_model.bin",
            "training_args.bin",
        ],
        &[
            "model.safetensors",
            "pytorch_model.bin.index.json",
            bin_shard,
        ],
        &["model.safetensors", "model.safetensors.index.json"],
        &[shard, "model.safetensors.index.json", "pytorch_model.bin"],
        &[
            "pytorch_model.bin",
            "pytorch_model.bin.index.json",
            bin_shard,
        ],
        &["pytorch_model.bin", "model.pt", shard],
        &[
            diffusers_shard,
            "diffusion_pytorch_model.safetensors.index.json",
            "diffusion_pytorch_model.safetensors",
        ],
        &["model.safetensors", "model.fp16.safetensors"],
        &[
            "adapter_model.safetensors",
            "adapter_model.bin",
            "optimizer.pt",
        ],
        &["model.safetensors", "checkpoint-500/model.safetensors"],
        &["best.pth", "rng_state.pth"],
        &["unet/diffusion_pytorch_model.safetensors"],
    ];
    for names in cases {
        assert_eq!(
            files_read(&folder_of(names)).unwrap(),
            names[..1],
            "{names:?}"
        );
    }
}

#[test]
fn the_config_may_name_the_weights() {
    let folder = folder_of(&["model.safetensors", "tuned.safetensors"]);
    let with_config = |text: &str| {
        fs::write(folder.path().join("config.json"), text).unwrap();
        files_read(&folder)
    };
    assert_eq!(
        with_config(r#"{"transformers_weights": "tuned.safetensors", "x": NaN}"#).unwrap(),
        ["tuned.safetensors"]
    );
    assert_eq!(
        with_config("of another tool").unwrap(),
        ["model.safetensors"]
    );
    refused(
        with_config(r#"{"transformers_weights": "gone.safetensors"}"#),
        &["gone.safetensors", "missing"],
    );
    refused(
        with_config(r#"{"transformers_weights": "../a.safetensors"}"#),
        &["outside"],
    );
    refused(
        with_config(r#"{"transformers_weights": "tuned.safetensors",}"#),
        &["config.json", "invalid JSON"],
    );
}

#[test]
fn a_whole_set_of_shards_needs_no_index() {
    let shards = [
        "model-00001-of-00003.safetensors",
        "model-00002-of-00003.safetensors",
        "model-00003-of-00003.safetensors",
    ];
    assert_eq!(files_read(&folder_of(&shards)).unwrap(), shards);
    refused(
        files_read(&folder_of(&[shards[0], shards[2]])),
        &["number 2 of 3 is missing"],
    );
    let two_saves = folder_of(&[&shards[..], &["model-00001-of-00001.safetensors"]].concat());
    refused(files_read(&two_saves), &["several sets"]);
}

#[test]
fn a_tensor_that_the_index_does_not_list_is_not_lost() {
    let folder = folder_of(&[]);
    let shard =
        build::safetensors(["listed", "unlisted"].map(|key| (key, Values::counting(&[1], 0))));
    fs::write(folder.path().join("a"), shard).unwrap();
    fs::write(
        folder.path().join("model.safetensors.index.json"),
        r#"{"weight_map": {"listed": "./a"}}"#,
    )
    .unwrap();
    assert_eq!(files_read(&folder).unwrap(), ["listed", "unlisted"]);
}

#[test]
fn a_folder_with_a_choice_or_a_gap_says_so() {
    let cases: [(&[&str], &str); 4] = [
        (
            &["model.fp16.safetensors", "model.bf16.safetensors"],
            "model.bf16.safetensors, model.fp16.safetensors",
        ),
        (
            &["unet/model.safetensors", "vae/model.safetensors"],
            "unet/model.safetensors, vae/model.safetensors",
        ),
        (
            &["model.safetensors.index.json"],
            "model-00001-of-00001.safetensors: missing",
        ),
        (&["training_args.bin"], "no PyTorch or safetensors weights"),
    ];
    for (names, phrase) in cases {
        refused(files_read(&folder_of(names)), &[phrase]);
    }
}
