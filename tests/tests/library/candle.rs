//! Loading into Candle.

use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{Init, VarBuilder, VarMap};
use pytorch_record::LoadArgs;
use pytorch_record_tests::*;
use rayon::prelude::*;

use crate::in_memory;

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor
        .to_dtype(DType::F32)
        .unwrap()
        .flatten_all()
        .unwrap()
        .to_vec1()
        .unwrap()
}

fn model<T>(
    args: LoadArgs,
    build: impl FnMut(VarBuilder<'static>) -> candle_core::Result<T>,
) -> pytorch_record::Result<T> {
    open(args).candle_model(DType::F32, &Device::Cpu, build)
}

/// The fixtures' `small_net`; gives its last weight.
fn small_net(vb: VarBuilder<'_>) -> candle_core::Result<Tensor> {
    candle_nn::linear(3, 4, vb.pp(0))?;
    candle_nn::batch_norm(4, 1e-5, vb.pp(1))?;
    vb.get((2, 4), "3.weight")
}

#[test]
fn tensors_have_torchs_values() {
    let tensors = open(in_memory("formats/legacy_views/model.pt"))
        .candle_tensors(DType::F32, &Device::Cpu)
        .unwrap();
    let expected = Expected::of("formats/legacy_views").tensors;
    assert_eq!(tensors.len(), expected.len());
    for (key, expected) in expected {
        assert_eq!(
            (tensors[&key].dims(), values(&tensors[&key])),
            (&expected.shape[..], expected.floats()),
            "{key}"
        );
    }
}

#[test]
fn dtypes_become_those_that_candle_computes_with() {
    let args = in_memory("formats/dtypes/model.pt").with_drop("uint64|float(32|64)|e8m0");
    refused(
        open(args.clone()).candle_tensors(DType::BF16, &Device::Cpu),
        &["complex32", "cannot be cast"],
    );
    let tensors = open(args.with_drop("complex|float4"))
        .candle_tensors(DType::BF16, &Device::Cpu)
        .unwrap();
    let dtypes = [
        "int8",
        "int32",
        "bool",
        "uint8",
        "uint16",
        "float16",
        "float8_e5m2",
    ]
    .map(|key| tensors[key].dtype());
    assert_eq!(
        dtypes,
        [
            DType::I64,
            DType::I64,
            DType::U8,
            DType::U8,
            DType::U32,
            DType::BF16,
            DType::BF16
        ]
    );
    let expected: Vec<_> = Expected::of("formats/dtypes").tensors["int8"]
        .bytes
        .iter()
        .map(|&byte| f32::from(byte as i8))
        .collect();
    assert_eq!(values(&tensors["int8"]), expected);
}

#[test]
fn a_model_computes_what_torch_does() {
    let linear = model(in_memory("layers/linear_wide.pt"), |vb| {
        candle_nn::linear(4, 6, vb)
    })
    .unwrap();
    let case = Expected::of("layers").under("linear_wide.");
    let input = Tensor::from_vec(
        case["input0"].floats(),
        &case["input0"].shape[..],
        &Device::Cpu,
    )
    .unwrap();
    assert_close(
        &values(&linear.forward(&input).unwrap()),
        &case["output"].floats(),
        "linear",
    );
}

#[test]
fn a_failed_request_counts_only_if_the_build_fails() {
    let source = || build::shapes([("encoder.dense.weight", [2]), ("encoder.norm.weight", [3])]);
    let probing = |vb: VarBuilder<'_>| {
        Ok([
            vb.get(2, "dense.weight")
                .or_else(|_| vb.get(2, "encoder.dense.weight"))?,
            vb.get(3, "encoder.norm.weight")?,
        ])
    };
    assert_eq!(values(&model(source(), probing).unwrap()[0]), [0.0, 1.0]);
    refused(
        model(source(), |vb| vb.get(2, "encoder.linear.weight")),
        &[
            "1 missing",
            r#".with_key_remap(r"^encoder\.dense\.", "encoder.linear.")"#,
        ],
    );
    refused(
        model(source(), |vb| vb.get(5, "encoder.dense.weight")),
        &["wrong shape", "[5] f32", "[2] f32"],
    );
    refused(
        model(source(), |vb| vb.get(2, "encoder.dense.weight")),
        &["1 unused", "encoder.norm.weight"],
    );
    refused(
        model(source(), |_| -> candle_core::Result<()> {
            candle_core::bail!("no such activation")
        }),
        &["no such activation"],
    );
}

#[test]
fn a_damaged_tensor_fails_the_load_even_as_a_probe() {
    let mut bytes = std::fs::read(fixture("layers/linear.pt")).unwrap();
    let bias = read_all(fixture("layers/linear.pt"))
        .unwrap()
        .remove("bias")
        .unwrap()
        .bytes;
    build::damage(&mut bytes, &bias);
    let args = LoadArgs::from_bytes(bytes);
    refused(
        model(args.clone(), |vb| {
            Ok((vb.get((4, 4), "weight")?, vb.get(4, "bias").ok()))
        }),
        &["bias", "CRC"],
    );
    assert!(
        model(args.with_allow_unused("bias"), |vb| vb
            .get((4, 4), "weight"))
        .is_ok()
    );
}

#[test]
fn a_sole_branch_and_wrapper_prefixes_are_unwrapped() {
    let training = || in_memory("formats/training/model.pt");
    refused(model(training(), small_net), &["`model`, `ema`"]);
    let last = model(training().with_drop("^model"), small_net).unwrap();
    assert_eq!(
        values(&last),
        Expected::of("formats/training").tensors["ema.3.weight"].floats()
    );
    let last = model(in_memory("formats/module_compiled/model.pt"), small_net).unwrap();
    assert_eq!(
        values(&last),
        Expected::of("formats/module_compiled").tensors["_orig_mod.3.weight"].floats()
    );
}

#[test]
fn a_rank_gets_its_share_in_either_framework() {
    let args = LoadArgs::new(fixture("formats/distributed"))
        .with_drop("columns|short")
        .with_shard("rows", 0, 1, 2)
        .with_key_remap("rows", "weight");
    let expected = Expected::of("operations").tensors["model.rows.dim0.1of2"].floats();
    assert_eq!(
        values(&model(args.clone(), |vb| vb.get((3, 5), "weight")).unwrap()),
        expected
    );
    let linear = burn::nn::LinearConfig::new(5, 3)
        .with_bias(false)
        .init(&burn::tensor::Device::flex());
    assert_eq!(
        floats(
            open(args)
                .load_into(linear)
                .unwrap()
                .weight
                .val()
                .transpose()
        ),
        expected
    );
}

fn pair(vb: VarBuilder<'_>) -> candle_core::Result<[Tensor; 2]> {
    Ok([vb.get(2, "a.weight")?, vb.get(3, "b.weight")?])
}

/// A torch file of branches that each hold `a.weight` and `b.weight` under a prefix.
fn branches(branches: &[(&str, &str)]) -> LoadArgs {
    let branch = |(number, (_, prefix)): (usize, &(&str, &str))| {
        let [a, b] = [2, 3].map(|len| build::view("Float", 10 * number + len, &[len], &[1]));
        build::dict(&[
            (&format!("{prefix}a.weight"), &a),
            (&format!("{prefix}b.weight"), &b),
        ])
    };
    let dicts: Vec<_> = branches.iter().enumerate().map(branch).collect();
    let items: Vec<_> = branches
        .iter()
        .zip(&dicts)
        .map(|((name, _), dict)| (*name, &dict[..]))
        .collect();
    LoadArgs::from_bytes(build::torch_zip(
        &build::dict(&items),
        &Values::counting(&[40], 0).bytes,
    ))
}

#[test]
fn the_whole_model_picks_the_branch() {
    refused(
        model(branches(&[("student", "net."), ("teacher", "")]), pair),
        &["`student.net`", "`teacher`"],
    );
    let record = open(branches(&[("state_dict", "net.")]));
    assert_eq!(record.unwrapped(), None);
    let [a, _] = record.candle_model(DType::F32, &Device::Cpu, pair).unwrap();
    assert_eq!(values(&a), [2.0, 3.0]);
    assert_eq!(record.unwrapped().as_deref(), Some("state_dict.net"));
}

#[test]
fn a_trained_head_beside_the_body_is_not_dropped() {
    let [embedding, head] = [0, 6].map(|offset| build::view("Float", offset, &[3, 2], &[2, 1]));
    let object = build::dict(&[
        ("body", &build::dict(&[("embed.weight", &embedding)])),
        ("lm_head", &build::dict(&[("weight", &head)])),
    ]);
    let args = LoadArgs::from_bytes(build::torch_zip(&object, &Values::counting(&[12], 0).bytes));
    let head = |vb: VarBuilder<'_>| {
        let embedding = vb.get((3, 2), "embed.weight")?;
        Ok(vb.get((3, 2), "lm_head.weight").unwrap_or(embedding))
    };
    refused(
        model(args.clone(), head),
        &[r#".with_key_remap(r"^body\.", "")"#],
    );
    assert_eq!(
        values(&model(args.with_key_remap(r"^body\.", ""), head).unwrap())[0],
        6.0
    );
}

#[test]
fn a_trained_head_under_another_name_is_not_dropped() {
    let [embedding, trained] = [0, 6].map(|offset| build::view("Float", offset, &[3, 2], &[2, 1]));
    let head = |vb: VarBuilder<'_>| {
        let embedding = vb.get((3, 2), "embed.weight")?;
        if vb.contains_tensor("lm_head.weight") {
            vb.get((3, 2), "lm_head.weight")
        } else {
            Ok(embedding)
        }
    };
    let load = |object: Vec<u8>| {
        model(
            LoadArgs::from_bytes(build::torch_zip(&object, &Values::counting(&[12], 0).bytes)),
            head,
        )
    };
    let body = build::dict(&[("embed.weight", &embedding)]);
    let message = refused(
        load(build::dict(&[("body", &body), ("head", &trained)])),
        &["has the shape of lm_head.weight"],
    );
    assert!(!message.contains("with_top_level_key"), "{message}");
    let flat = build::dict(&[("embed.weight", &embedding), ("output.weight", &trained)]);
    refused(
        load(flat),
        &[
            "is output.weight the model's lm_head.weight?",
            "//   .with_allow_unused",
        ],
    );
}

#[test]
fn a_whole_model_under_a_flat_prefix_takes_one_rule() {
    let under = |prefixes: &[&str]| {
        prefixes
            .iter()
            .flat_map(|prefix| {
                [
                    (format!("{prefix}.a.weight"), [2]),
                    (format!("{prefix}.b.weight"), [3]),
                ]
            })
            .collect::<Vec<_>>()
    };
    refused(
        model(build::shapes(under(&["student", "teacher"])), pair),
        &[
            "which of these sets",
            r#"//   .with_key_remap(r"^teacher\.", "")"#,
        ],
    );
    let towers = under(&["text"])
        .into_iter()
        .chain([("vision.a.weight".into(), [2])]);
    refused(
        model(build::shapes(towers), pair),
        &["    .with_key_remap(r\"^text\\.\", \"\")\n    .with_allow_unused(r\"^vision\\.\")"],
    );
}

#[test]
fn a_builder_may_ask_for_layers_until_one_is_refused() {
    let mut served = 0;
    let layers = model(
        build::shapes((0..3).map(|layer| (format!("module.{layer}.weight"), [2]))),
        |vb| {
            let layers = (0..)
                .take_while(|layer| vb.pp(layer).get(2, "weight").is_ok())
                .count();
            served += layers;
            Ok(layers)
        },
    );
    assert_eq!(layers.unwrap(), 3);
    assert!(served < 200, "{served}");
}

#[test]
fn what_may_be_missing_gets_its_initial_values() {
    let args = build::shapes([("a.weight", [2])]).with_allow_missing("^b");
    let build = |vb: VarBuilder<'_>| {
        Ok([
            vb.get(2, "a.weight")?,
            vb.get_with_hints(3, "b.weight", Init::Const(7.0))?,
        ])
    };
    assert_eq!(values(&model(args, build).unwrap()[1]), [7.0; 3]);
}

#[test]
fn a_builder_may_ask_from_many_threads() {
    let args = build::shapes((0..64).map(|layer| (format!("{layer}.weight"), [300, 300])));
    let build = |vb: VarBuilder<'static>| {
        (0..64)
            .into_par_iter()
            .map(|layer| vb.pp(layer).get((300, 300), "weight"))
            .collect()
    };
    let weights: Vec<Tensor> = model(args, build).unwrap();
    assert_eq!(values(&weights[63])[0], 63_000.0);
}

#[test]
fn a_partial_load_ends_with_the_line_to_paste() {
    let args = build::shapes([
        ("a.weight", [2]),
        ("b.weight", [3]),
        ("decoder.0.weight", [4]),
        ("decoder.1.weight", [4]),
        ("head.weight", [5]),
    ]);
    let message = refused(model(args.clone(), pair), &["3 unused"]);
    assert!(
        message
            .trim_end()
            .ends_with(r#"    .with_allow_unused(r"^(decoder|head)\.")"#),
        "{message}"
    );
    assert!(model(args.with_allow_unused(r"^(decoder|head)\."), pair).is_ok());
}

#[test]
fn an_equal_copy_of_a_tied_head_is_not_unused() {
    let load = |head_start| {
        let tensors = [("embed.weight", 0), ("lm_head.weight", head_start)];
        let file = build::safetensors(
            tensors.map(|(key, start)| (key, Values::counting(&[30, 2], start))),
        );
        model(LoadArgs::from_bytes(file), |vb| {
            vb.get((30, 2), "embed.weight")
        })
    };
    assert!(load(0).is_ok());
    refused(load(1), &["1 unused", "lm_head.weight"]);
}

#[test]
fn a_varmap_is_set_whole_or_not_at_all() {
    let varmap = VarMap::new();
    let [a, b] = pair(VarBuilder::from_varmap(&varmap, DType::F16, &Device::Cpu)).unwrap();
    refused(
        open(build::shapes([("a.weight", [2]), ("b.weight", [4])])).load_varmap(&varmap),
        &["wrong shape"],
    );
    assert_eq!(values(&a), [0.0; 2]);
    open(branches(&[("model", "module.")]))
        .load_varmap(&varmap)
        .unwrap();
    assert_eq!((values(&b), b.dtype()), (vec![3.0, 4.0, 5.0], DType::F16));
}
