//! LoRA adapters, against what PEFT merges from the same files.

use std::collections::BTreeMap;
use std::fs;

use pytorch_record::{DType, LoadArgs, Record};
use pytorch_record_tests::*;

fn adapted(case: &str) -> LoadArgs {
    let folder = fixture("adapters").join(case);
    LoadArgs::new(folder.join("base")).with_lora(folder.join("adapter"))
}

#[track_caller]
fn assert_merged(record: &Record, expected: &BTreeMap<String, Values>, case: &str) {
    let mut keys: Vec<_> = record.tensors().map(|tensor| tensor.key()).collect();
    keys.sort_unstable();
    assert_eq!(keys, expected.keys().collect::<Vec<_>>(), "{case}");
    for (key, values) in expected {
        let merged = record.tensor(key).unwrap().to_f32().unwrap();
        assert_close(&merged, &values.floats(), &format!("{case}: {key}"));
    }
}

#[test]
fn each_kind_of_layer_merges_as_peft_does() {
    let expected = Expected::of("lora");
    for adapter in ["plain", "patterns", "transposed", "mixed", "dora"] {
        let args = LoadArgs::new(fixture("lora/base.safetensors"))
            .with_lora(fixture("lora").join(adapter));
        assert_merged(
            &open(args),
            &expected.under(&format!("{adapter}.")),
            adapter,
        );
    }
}

#[test]
fn ties_added_tokens_biases_prefixes_and_dora_merge_as_peft_does() {
    let cases = fs::read_dir(fixture("adapters"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name());
    let cases: Vec<_> = cases
        .map(|name| name.into_string().unwrap())
        .filter(|name| name != "renamed_in_memory")
        .collect();
    assert!(cases.len() >= 12);
    for case in cases {
        assert_merged(
            &open(adapted(&case)),
            &Expected::of(&format!("adapters/{case}")).tensors,
            &case,
        );
    }
}

#[test]
fn an_update_to_bf16_keeps_its_digits_through_rules_and_its_dtype_by_default() {
    let expected = Expected::of("adapters/small_update_to_bf16").tensors;
    let parts = ["q", "k", "v"].map(|name| format!("model.layers.0.self_attn.{name}_proj.weight"));
    let args = adapted("small_update_to_bf16")
        .with_concat(parts.clone(), "qkv", 0)
        .with_transpose("qkv");
    let record = open(args.with_reshape("qkv", [4, 12]).with_transpose("qkv"));
    let fused = record.tensor("qkv").unwrap();
    assert_eq!(fused.dtype(), DType::BF16);
    assert_close(
        &fused.to_f32().unwrap(),
        &parts.map(|key| expected[&key].floats()).concat(),
        "qkv",
    );
}

#[test]
fn an_adapter_under_other_names_is_renamed_first() {
    let case = "renamed_in_memory";
    refused(
        read_all(adapted(case)),
        &["base model lacks", "with_lora_key_remap", "--lora-remap"],
    );
    let args = adapted(case)
        .with_lora_key_remap(r"^vit\.layers\.", "vit.encoder.layer.")
        .with_lora_key_remap("q_proj", "attention.query")
        .with_lora_key_remap("o_proj", "output.dense");
    assert_merged(
        &open(args),
        &Expected::of(&format!("adapters/{case}")).tensors,
        case,
    );
}

#[test]
fn other_kinds_of_adapter_are_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    let weights = folder.path().join("adapter_model.safetensors");
    let merge = || read_all(LoadArgs::new(fixture("lora/base.safetensors")).with_lora(&folder));
    fs::write(
        &weights,
        build::safetensors([("lora_unet_q.lora_down.weight", Values::counting(&[1, 4], 0))]),
    )
    .unwrap();
    refused(merge(), &["kohya"]);
    fs::copy(fixture("lora/plain/adapter_model.safetensors"), &weights).unwrap();
    fs::write(
        folder.path().join("adapter_config.json"),
        r#"{"init_lora_weights": "pissa"}"#,
    )
    .unwrap();
    refused(merge(), &["pissa", "not implemented"]);
}
