//! Casts round as torch does, and never lose a value silently.

use std::collections::BTreeMap;

use half::{bf16, f16};
use pytorch_record::{DType, LoadArgs};
use pytorch_record_tests::*;

#[derive(serde::Deserialize)]
struct Outcome {
    /// Starts and ends of the runs of positions that torch turns infinite.
    overflows: Vec<usize>,
    crc: u32,
}

/// Casts raw elements, which go through a torch zip because safetensors lacks one of the dtypes.
fn cast(name: &str, bytes: &[u8], to: DType) -> Result<Vec<u8>, pytorch_record::Error> {
    let count = bytes.len() / name.parse::<DType>()?.size();
    let view = String::from_utf8(build::view("Untyped", 0, &[count], &[1])).unwrap();
    let view = view
        .replace("_v2", "_v3")
        .replace("}tR", &format!("}}ctorch\n{name}\ntR"));
    Ok(
        read_all(LoadArgs::from_bytes(build::torch_zip(view.as_bytes(), bytes)).with_cast("", to))?
            .remove("tensor")
            .unwrap()
            .bytes,
    )
}

/// Torch's own NaNs differ between its code paths, so each stands as 1.5.
fn without_nans(bytes: &[u8], dtype: DType) -> Vec<u8> {
    fn each<T: bytemuck::Pod + PartialOrd>(bytes: &[u8], stand_in: T) -> Vec<u8> {
        let values = bytemuck::pod_collect_to_vec::<u8, T>(bytes)
            .into_iter()
            .map(|x| {
                if x.partial_cmp(&x).is_some() {
                    x
                } else {
                    stand_in
                }
            });
        bytemuck::cast_slice(&values.collect::<Vec<_>>()).into()
    }
    match dtype {
        DType::F16 => each(bytes, f16::from_f32(1.5)),
        DType::BF16 => each(bytes, bf16::from_f32(1.5)),
        DType::F32 => each(bytes, 1.5f32),
        _ => each(bytes, 1.5f64),
    }
}

#[test]
fn every_narrow_float_and_every_tie_casts_as_in_torch() {
    let sources = read_all(fixture("casts/values.pt")).unwrap();
    let expected: BTreeMap<String, BTreeMap<String, Outcome>> = json("casts/expected.json");
    assert_eq!(expected.len(), 10);
    for (name, target, outcome) in expected
        .iter()
        .flat_map(|(name, targets)| targets.iter().map(move |(to, outcome)| (name, to, outcome)))
    {
        let (to, elements) = (
            target.parse().unwrap(),
            sources[name]
                .bytes
                .chunks(sources[name].dtype.size())
                .collect::<Vec<_>>(),
        );
        let overflows = |position: usize| {
            outcome
                .overflows
                .chunks(2)
                .any(|run| (run[0]..run[1]).contains(&position))
        };
        let fitting: Vec<u8> = (0..elements.len())
            .filter(|&at| !overflows(at))
            .flat_map(|at| elements[at])
            .copied()
            .collect();
        let mut crc = flate2::Crc::new();
        crc.update(&without_nans(&cast(name, &fitting, to).unwrap(), to));
        assert_eq!(crc.sum(), outcome.crc, "{name} to {to}");
        for at in outcome
            .overflows
            .chunks(2)
            .flat_map(|run| (run[0]..run[1]).step_by(97).chain([run[1] - 1]))
        {
            refused(
                cast(name, &elements[at].repeat(9), to),
                &["tensor", "infinite"],
            );
        }
    }
}

#[test]
fn integers_must_fit() {
    let longs = |values: &[i64]| bytemuck::cast_slice::<_, u8>(values).to_vec();
    assert_eq!(
        cast("int64", &longs(&[-128, 127]), DType::I8).unwrap(),
        [0x80, 0x7f]
    );
    refused(
        cast("int64", &longs(&[1, 128]), DType::I8),
        &["128 does not fit i8"],
    );
    refused(
        cast("int64", &longs(&[-1]), DType::U64),
        &["-1 does not fit u64"],
    );
    refused(
        cast("int64", &longs(&[2]), DType::Bool),
        &["2 does not fit bool"],
    );
    refused(
        cast("int64", &longs(&[(1 << 24) + 1]), DType::F32),
        &["16777217 does not fit f32"],
    );
    refused(
        cast("float32", &0.5f32.to_le_bytes(), DType::I32),
        &["0.5 does not fit i32"],
    );
}

#[test]
fn values_outside_a_view_do_not_overflow_it() {
    let storage = Values::new(DType::F32, &[3], &[1f32, 1e30, 2.0]);
    let args = LoadArgs::from_bytes(build::torch_zip(
        &build::view("Float", 0, &[2], &[2]),
        &storage.bytes,
    ));
    assert_eq!(
        open(args.with_cast("", DType::F16))
            .tensor("tensor")
            .unwrap()
            .to_f32()
            .unwrap(),
        [1.0, 2.0]
    );
}

#[test]
fn fp8_weights_take_their_scales() {
    let args = LoadArgs::new(fixture("fp8"));
    let found = read_all(args.clone().with_cast("", DType::F32)).unwrap();
    assert_eq!(found, Expected::of("fp8").tensors);
    let print = crate::captured(|output| drop(open(args.clone().with_debug_print_to(output))));
    assert!(
        print.lines().any(|row| row.starts_with("rows.weight_scale")
            && row.contains("rows.weight ")
            && row.ends_with("FP8")),
        "{print}"
    );

    let as_stored = open(args.with_fp8_as_stored());
    assert_eq!(
        (
            as_stored.tensors().len(),
            as_stored.tensor("rows.weight").unwrap().dtype()
        ),
        (9, DType::F8E4M3)
    );
    refused(
        as_stored.tensor("rows.weight").unwrap().to_f32(),
        &["rows.weight", "without their scale"],
    );
}

#[test]
fn an_unclear_fp8_scale_is_refused() {
    type Scale = (&'static str, &'static [usize]);
    let cases: [(&[usize], &[Scale]); 5] = [
        (&[4, 4], &[("l.weight_scale", &[4])]),
        (&[4, 6], &[("l.weight_scale", &[5, 1])]),
        (&[192, 2], &[("l.weight_scale_inv", &[2, 1])]),
        (
            &[4, 6],
            &[("l.weight_scale", &[]), ("l.weight_scale_2", &[])],
        ),
        (&[4, 6], &[("l.scale", &[])]),
    ];
    for (shape, scales) in cases {
        let weight = Values::new(DType::F8E4M3, shape, &vec![0x38u8; shape.iter().product()]);
        let tensors = scales
            .iter()
            .map(|&(key, shape)| (key, Values::counting(shape, 2)))
            .chain([("l.weight", weight)]);
        let record = open(LoadArgs::from_bytes(build::safetensors(tensors)));
        refused(
            record.tensor("l.weight").unwrap().to_f32(),
            &["l.weight", "unclear", scales[0].0],
        );
    }
}
