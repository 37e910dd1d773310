//! What a load does to a Burn module, beyond its values.

use burn::module::{Param, ParamId};
use burn::nn::*;
use burn::optim::{GradientsParams, SgdConfig};
use burn::prelude::*;
use burn::store::ModuleRecord;
use burn::tensor::DType as BurnDType;
use pytorch_record::{DType, LoadArgs};
use pytorch_record_tests::*;

use crate::burn_layers::{assert_runs_as_torch, layer};

/// The fixtures' `small_net`: Linear, BatchNorm, ReLU, Linear.
pub type SmallNet = (Linear, BatchNorm, Relu, Linear);

pub fn small_net(device: &Device) -> SmallNet {
    (
        LinearConfig::new(3, 4).init(device),
        BatchNormConfig::new(4).init(device),
        Relu,
        LinearConfig::new(4, 2).with_bias(false).init(device),
    )
}

/// A parameter whose initializer must never run.
fn trapped<const D: usize>(shape: [usize; D]) -> Param<Tensor<D>> {
    Param::uninitialized(
        ParamId::new(),
        |_, _| panic!("an initializer ran"),
        Device::flex(),
        true,
        shape.into(),
    )
}

#[derive(Module, Debug)]
enum Head {
    Dense(Linear),
    Table(Embedding),
}

#[derive(Module, Debug)]
struct Mixed {
    heads: Vec<Head>,
    maybe: Option<Linear>,
    never: Option<Linear>,
    counts: Param<Tensor<1, Int>>,
    mask: Param<Tensor<2, Bool>>,
    nothing: Param<Tensor<2>>,
}

#[test]
fn containers_of_every_kind_fill_without_initializers() {
    let device = Device::flex();
    let dense = || Linear {
        weight: trapped([2, 3]),
        bias: None,
    };
    let model = Mixed {
        heads: vec![
            Head::Dense(dense()),
            Head::Table(Embedding {
                weight: trapped([3, 2]),
            }),
        ],
        maybe: Some(dense()),
        never: None,
        counts: Param::initialized(ParamId::new(), Tensor::zeros([2], &device)),
        mask: Param::initialized(ParamId::new(), Tensor::empty([1, 2], &device)),
        nothing: trapped([0, 3]),
    };
    let matrix = |key| (key, Values::counting(&[3, 2], 0));
    let others = [
        ("counts", Values::new(DType::I64, &[2], &[7i64, -8])),
        ("mask", Values::new(DType::Bool, &[1, 2], &[0u8, 1])),
        ("nothing", Values::counting(&[0, 3], 0)),
    ];
    let source = build::safetensors(
        ["heads.0.weight", "heads.1.Table.weight", "maybe.weight"]
            .map(matrix)
            .into_iter()
            .chain(others),
    );
    let model = open(LoadArgs::from_bytes(source)).load_into(model).unwrap();
    let [Head::Dense(dense), Head::Table(table)] = &model.heads[..] else {
        unreachable!()
    };
    assert_eq!(floats(dense.weight.val()), [0.0, 2.0, 4.0, 1.0, 3.0, 5.0]);
    assert_eq!(
        floats(model.maybe.unwrap().weight.val()),
        [0.0, 2.0, 4.0, 1.0, 3.0, 5.0]
    );
    assert_eq!(floats(table.weight.val()), [0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
    assert_eq!(
        (
            floats(model.counts.val().float()),
            floats(model.mask.val().float())
        ),
        (vec![7.0, -8.0], vec![0.0, 1.0])
    );
    assert_eq!(model.nothing.dims(), [0, 3]);
}

#[test]
fn a_loaded_module_goes_through_burnpack_unchanged() {
    let new = || LinearConfig::new(4, 6).init(&Device::flex());
    let bytes = open(layer("linear_wide"))
        .load_into(new())
        .unwrap()
        .into_record()
        .into_bytes()
        .unwrap();
    let restored = new().load_record(ModuleRecord::from_bytes(bytes).unwrap());
    assert_runs_as_torch("linear_wide", |inputs| restored.forward(inputs.get::<3>(0)));
}

#[test]
fn ids_and_gradient_settings_stay_and_training_moves_the_weights() {
    let device = Device::flex().autodiff();
    let mut model = small_net(&device);
    model.3 = model.3.no_grad();
    let id = model.0.weight.id;
    let model = open(fixture("formats/state_dict/model.pt"))
        .load_into(model)
        .unwrap();
    assert_eq!(
        (
            model.0.weight.id,
            model.0.weight.is_require_grad(),
            model.3.weight.is_require_grad()
        ),
        (id, true, false)
    );

    let gradients = GradientsParams::from_grads(
        model
            .0
            .forward(Tensor::<2>::ones([1, 3], &device))
            .sum()
            .backward(),
        &model,
    );
    let model = SgdConfig::new().init().step(0.5, model, gradients);
    // The gradient of each weight is its input, 1.
    let expected: Vec<_> = Expected::of("formats/state_dict").tensors["0.weight"]
        .floats()
        .iter()
        .map(|weight| weight - 0.5)
        .collect();
    assert_close(
        &floats(model.0.weight.val().transpose()),
        &expected,
        "the weight after a step",
    );
}

#[test]
fn floats_take_the_devices_type_or_the_chosen_one() {
    let new = || {
        vec![
            LinearConfig::new(2, 16).init(&Device::flex()),
            LinearConfig::new(16, 1).init(&Device::flex()),
        ]
    };
    let args = crate::in_memory("quickstart/circle.pt")
        .with_key_remap(r"^net\.", "")
        .with_key_remap("^2", "1");
    let (model, expected) = (
        open(args.clone()).load_into(new()).unwrap(),
        Expected::of("quickstart").tensors,
    );
    let logits = model[1].forward(Relu.forward(model[0].forward(expected["points"].burn::<2>())));
    assert_close(
        &floats(Sigmoid.forward(logits)),
        &expected["inside"].floats(),
        "bf16 weights in f32",
    );

    let chosen = open(
        args.with_float_dtype(DType::BF16)
            .with_cast("bias", DType::F64),
    )
    .load_into(new())
    .unwrap();
    assert_eq!(
        (
            chosen[0].weight.dtype(),
            chosen[0].bias.as_ref().unwrap().dtype()
        ),
        (BurnDType::BF16, BurnDType::F64)
    );
    assert_eq!(
        floats(chosen[0].weight.val()),
        floats(model[0].weight.val())
    );
}

#[test]
fn parameters_that_share_an_id_take_one_tensor() {
    let tied = || {
        let table = EmbeddingConfig::new(3, 2).init(&Device::flex());
        let head = Linear {
            weight: table.weight.clone().map(Tensor::transpose),
            bias: None,
        };
        (table, head)
    };
    let source = |head: Option<usize>| {
        let tensors = [("0.weight", 0)]
            .into_iter()
            .chain(head.map(|start| ("1.weight", start)));
        open(LoadArgs::from_bytes(build::safetensors(tensors.map(
            |(key, start)| (key, Values::counting(&[3, 2], start)),
        ))))
    };
    for head in [None, Some(0)] {
        let (table, head) = source(head).load_into(tied()).unwrap();
        assert_eq!(
            (floats(head.weight.val().transpose()), head.weight.id),
            (Values::counting(&[6], 0).floats(), table.weight.id)
        );
    }
    refused(
        source(Some(1)).load_into(tied()),
        &["0.weight and 1.weight are one parameter", "differ"],
    );
}

#[test]
fn a_late_read_error_leaves_clones_as_they_were() {
    let mut bytes = std::fs::read(fixture("formats/state_dict/model.pt")).unwrap();
    let last = &Expected::of("formats/state_dict").tensors["3.weight"].bytes;
    build::damage(&mut bytes, last);
    let model = small_net(&Device::flex());
    refused(
        open(LoadArgs::from_bytes(bytes)).load_into(model.clone()),
        &["3.weight", "CRC"],
    );
    assert_eq!(floats(model.1.running_mean.value()), [0.0; 4]);
}

#[test]
fn weights_are_owned_unless_mapped() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::copy(fixture("layers/linear_wide.pt"), &file).unwrap();
    let new = || LinearConfig::new(4, 6).init(&Device::flex());
    #[allow(unsafe_code)]
    // SAFETY: the mapped model is dropped before the file is overwritten.
    let mapped = unsafe { open(&file).load_into_mapped(new()) }.unwrap();
    assert_runs_as_torch("linear_wide", move |inputs| {
        mapped.forward(inputs.get::<3>(0))
    });

    let owned = open(&file).load_into(new()).unwrap();
    std::fs::write(&file, b"gone").unwrap();
    assert_runs_as_torch("linear_wide", |inputs| owned.forward(inputs.get::<3>(0)));
}
