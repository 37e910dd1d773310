//! FP8 weights are decoded as they are declared, or refused. Every code here is 1.0, so a decoded
//! weight shows which scale each element took; the layouts are those of the libraries' sources.

use std::fs;

use pytorch_record::{DType, Error, LoadArgs, PyTorchFileRecorder};
use pytorch_record_tests::*;
use serde_json::json;

const ONE: u8 = 0x38;

fn ones(shape: &[usize]) -> Values {
    Values::new(DType::F8E4M3, shape, &vec![ONE; shape.iter().product()])
}

fn bytes(shape: &[usize], content: &[u8]) -> Values {
    Values::new(DType::U8, shape, content)
}

/// Decodes `fc.weight` of a folder, and checks that nothing else is left.
fn decode(config: &str, shape: &[usize], companions: &[(&str, Values)]) -> Result<Vec<f32>, Error> {
    let folder = tempfile::tempdir().unwrap();
    let tensors = [("weight", ones(shape))]
        .into_iter()
        .chain(companions.iter().cloned());
    let file = build::safetensors(tensors.map(|(name, values)| (format!("fc.{name}"), values)));
    fs::write(folder.path().join("model.safetensors"), file).unwrap();
    if !config.is_empty() {
        fs::write(folder.path().join("config.json"), config).unwrap();
    }
    let record = PyTorchFileRecorder::load(folder.path())?;
    let weight = record.tensor("fc.weight")?.to_f32()?;
    assert_eq!(record.tensors().len(), 1);
    Ok(weight)
}

fn declaring(quantization: serde_json::Value) -> String {
    json!({"quantization_config": quantization}).to_string()
}

fn blocks_of(size: usize) -> String {
    let weights = json!({"strategy": "block", "block_structure": [size, size]});
    declaring(
        json!({"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": weights}}}),
    )
}

#[test]
fn a_declared_block_size_decides_where_shapes_would_mislead() {
    let scale = [("weight_scale", Values::counting(&[2, 1], 1))];
    assert_eq!(
        decode(&blocks_of(4), &[6, 1], &scale).unwrap(),
        [1.0, 1.0, 1.0, 1.0, 2.0, 2.0]
    );
    let as_python_writes = blocks_of(4).replacen('{', r#"{"limit": Infinity, "note": "NaN", "#, 1);
    assert_eq!(decode(&as_python_writes, &[6, 1], &scale).unwrap()[3], 1.0);
    refused(
        decode(&blocks_of(2), &[6, 1], &scale),
        &["unclear", "compressed-tensors"],
    );
    refused(decode("", &[6, 1], &scale), &["unclear", "config.json"]);
}

#[test]
fn a_config_that_cannot_be_read_is_never_taken_for_none() {
    let scale = [("weight_scale", Values::counting(&[2, 1], 1))];
    assert_eq!(decode("", &[4, 1], &scale).unwrap(), [1.0, 1.0, 2.0, 2.0]);
    refused(
        decode(&blocks_of(3)[..40], &[4, 1], &scale),
        &["config.json", "truncated"],
    );
    refused(decode(&blocks_of(3), &[4, 1], &[]), &["no scale"]);
}

#[test]
fn fbgemms_expert_scales_run_along_the_outputs() {
    let scale = [("weight_scale", Values::counting(&[1, 2, 1], 1))];
    let fbgemm = declaring(json!({"quant_method": "fbgemm_fp8"}));
    assert_eq!(
        decode(&fbgemm, &[1, 2, 2], &scale).unwrap(),
        [1.0, 2.0, 1.0, 2.0]
    );
    refused(decode("", &[1, 2, 2], &scale), &["unclear"]);
    refused(decode("", &[1, 4, 2], &scale), &["unclear"]);
}

#[test]
fn byte_scales_are_exponents_only_where_that_is_declared() {
    let scale = [("weight_scale_inv", bytes(&[1, 2], &[126, 129]))];
    let mx = declaring(json!({"quant_method": "mxfp8", "weight_block_size": [1, 32]}));
    assert_eq!(
        decode(&mx, &[1, 64], &scale).unwrap(),
        [[0.5; 32], [4.0; 32]].concat()
    );
    refused(decode("", &[1, 64], &scale), &["unclear"]);
}

#[test]
fn comfyuis_scales_lie_in_tiles() {
    let exponents: Vec<u8> = (0..256 * 8).map(|at| (100 + at % 53) as u8).collect();
    let described = |format: &str| {
        let description = json!({"format": format}).to_string();
        [
            ("weight_scale", bytes(&[256, 8], &exponents)),
            (
                "comfy_quant",
                bytes(&[description.len()], description.as_bytes()),
            ),
        ]
    };
    let weight = decode("", &[130, 160], &described("mxfp8")).unwrap();
    for (position, value) in weight.into_iter().enumerate() {
        let (row, block) = (position / 160, position % 160 / 32);
        let at = (row / 128 * 2 + block / 4) * 512 + row % 32 * 16 + row % 128 / 32 * 4 + block % 4;
        assert_eq!(value, 2f32.powi(i32::from(exponents[at]) - 127));
    }
    refused(
        decode("", &[130, 160], &described("nvfp4")),
        &["ComfyUI", "nvfp4"],
    );
}

#[test]
fn every_companion_is_consumed_or_refuses_the_weight() {
    let scalar = |name, value| (name, Values::counting(&[], value));
    let modelopt = [
        scalar("weight_quantizer._scale", 3),
        scalar("weight_quantizer._amax", 9),
        scalar("input_quantizer._amax", 7),
    ];
    assert_eq!(decode("", &[2, 1], &modelopt).unwrap(), [3.0, 3.0]);
    assert_eq!(
        decode(
            "",
            &[2, 1],
            &[scalar("weight_scale", 3), scalar("input_scale", 7)]
        )
        .unwrap(),
        [3.0, 3.0]
    );
    for unknown in [
        "weight_scale_2",
        "weight_zero_point",
        "pre_quant_scale",
        "alpha",
    ] {
        refused(
            decode(
                "",
                &[2, 1],
                &[scalar("weight_scale", 3), scalar(unknown, 2)],
            ),
            &["unclear", unknown],
        );
    }
    refused(
        decode("", &[2, 1], &[scalar("weight_quantizer.factor", 3)]),
        &["unclear"],
    );
}

#[test]
fn as_stored_keeps_the_companions_and_refuses_a_cast() {
    let tensors = [
        ("weight", ones(&[2])),
        ("weight_quantizer._scale", Values::counting(&[], 3)),
    ];
    let record = open(LoadArgs::from_bytes(build::safetensors(tensors)).with_fp8_as_stored());
    assert_eq!(record.tensors().len(), 2);
    refused(
        record.tensor("weight").unwrap().to_f32(),
        &["without their scale"],
    );
}
