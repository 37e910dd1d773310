//! Modules of the user's own, some with the names of Burn's layers, and files of Burn's own.

use burn::module::{Devices, ModuleMapper, ModuleVisitor, Param};
use burn::nn::{LayerNorm, LayerNormConfig, LinearConfig};
use burn::prelude::*;
use pytorch_record::LoadArgs;
use pytorch_record_tests::*;

const AS_STORED: [f32; 4] = [0.0, 1.0, 2.0, 3.0];
const TRANSPOSED: [f32; 4] = [0.0, 2.0, 1.0, 3.0];

fn zeros<const D: usize>(shape: [usize; D]) -> Param<Tensor<D>> {
    Param::from_tensor(Tensor::zeros(shape, &Device::flex()))
}

#[derive(Module, Debug)]
struct TransformerEncoderLayer {
    norm_1: LayerNorm,
    norm_2: LayerNorm,
}

#[test]
fn an_own_transformer_layer_keeps_its_norms() {
    let norm = || {
        LayerNormConfig::new(2)
            .with_bias(false)
            .init(&Device::flex())
    };
    let source = build::shapes([("norm_1.weight", [2]), ("norm_2.weight", [2])]);
    let layer = TransformerEncoderLayer {
        norm_1: norm(),
        norm_2: norm(),
    };
    let layer = open(source.with_norm_first("", true))
        .load_into(layer)
        .unwrap();
    assert_eq!(floats(layer.norm_1.gamma.val()), [0.0, 1.0]);
}

/// Unlike Burn's, it has no bias.
#[derive(Module, Debug)]
struct Linear {
    weight: Param<Tensor<2>>,
}

#[test]
fn an_own_linears_oblong_weights_settle_its_square_ones() {
    let source = open(build::shapes([("0.weight", [2, 2]), ("1.weight", [3, 2])]));
    for (oblong, expected) in [([3, 2], AS_STORED), ([2, 3], TRANSPOSED)] {
        let layers = vec![
            Linear {
                weight: zeros([2, 2]),
            },
            Linear {
                weight: zeros(oblong),
            },
        ];
        assert_eq!(
            floats(source.load_into(layers).unwrap()[0].weight.val()),
            expected
        );
    }
}

#[test]
fn an_own_linear_that_is_only_square_must_be_described() {
    let load = |args| {
        open(args).load_into(Linear {
            weight: zeros([2, 2]),
        })
    };
    let source = || build::shapes([("weight", [2, 2])]);
    refused(
        load(source()),
        &[r#".with_inputs_first("^weight$", false)"#],
    );
    for (is_inputs_first, expected) in [(false, AS_STORED), (true, TRANSPOSED)] {
        let layer = load(source().with_inputs_first("weight", is_inputs_first)).unwrap();
        assert_eq!(floats(layer.weight.val()), expected);
    }
}

#[derive(Module, Debug)]
struct Dense {
    kernel: Param<Tensor<2>>,
}

#[test]
fn a_statement_about_an_oblong_weight_raises_the_question_for_its_types_square_ones() {
    let source =
        build::shapes([("0.kernel", [2, 2]), ("1.kernel", [3, 2])]).with_inputs_first("^1", true);
    let layers = vec![
        Dense {
            kernel: zeros([2, 2]),
        },
        Dense {
            kernel: zeros([2, 3]),
        },
    ];
    refused(
        open(source).load_into(layers),
        &["1 unclear", "0.kernel", "with_inputs_first"],
    );
}

#[test]
fn a_square_weight_of_an_own_type_beside_transposed_ones_needs_a_layout() {
    let source = build::shapes([("0.kernel", [2, 2]), ("1.kernel", [3, 2])]).with_transpose("^1");
    let layers = vec![
        Dense {
            kernel: zeros([2, 2]),
        },
        Dense {
            kernel: zeros([2, 3]),
        },
    ];
    refused(
        open(source).load_into(layers),
        &["1 unclear", "0.kernel", "with_keep_layout"],
    );
}

/// Its `map` runs against its `visit`.
#[derive(Debug, Clone)]
struct Crossed {
    first: Param<Tensor<1>>,
    second: Param<Tensor<1>>,
}

impl Module for Crossed {
    fn collect_devices(&self, devices: Devices) -> Devices {
        self.first.collect_devices(devices)
    }

    fn fork(self, _: &Device) -> Self {
        self
    }

    fn to_device(self, _: &Device) -> Self {
        self
    }

    fn train(self) -> Self {
        self
    }

    fn valid(&self) -> Self {
        self.clone()
    }

    fn materialize(self) -> Self {
        self
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        for (name, param) in [("first", &self.first), ("second", &self.second)] {
            visitor.enter_module(name, "Struct:Crossed");
            param.visit(visitor);
            visitor.exit_module(name, "Struct:Crossed");
        }
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        let second = Module::map(self.second, mapper);
        Self {
            first: Module::map(self.first, mapper),
            second,
        }
    }
}

#[test]
fn parameters_are_assigned_by_identity() {
    let source = open(build::shapes([("first", [1]), ("second", [1])]));
    let module = source
        .load_into(Crossed {
            first: zeros([1]),
            second: zeros([1]),
        })
        .unwrap();
    assert_eq!(
        [module.first.val(), module.second.val()].map(floats),
        [[0.0], [1000.0]]
    );
}

#[test]
fn a_file_that_burn_store_saved_has_burns_layout() {
    let saved = |shapes: &[[usize; 2]]| {
        let values: Vec<_> = shapes
            .iter()
            .map(|shape| Values::counting(shape, 0))
            .collect();
        let tensors = values
            .iter()
            .enumerate()
            .map(|(number, values)| (format!("{number}.weight"), build::tensor_view(values)));
        let metadata = [("producer".to_owned(), "burn".to_owned())].into();
        open(LoadArgs::from_bytes(
            safetensors::serialize(tensors, Some(metadata)).unwrap(),
        ))
    };
    let linear = |inputs, outputs| {
        LinearConfig::new(inputs, outputs)
            .with_bias(false)
            .init(&Device::flex())
    };
    for (oblong, expected) in [([2, 3], AS_STORED), ([3, 2], TRANSPOSED)] {
        let layers = saved(&[[2, 2], oblong])
            .load_into(vec![linear(2, 2), linear(2, 3)])
            .unwrap();
        assert_eq!(floats(layers[0].weight.val()), expected);
    }
    refused(
        saved(&[[2, 2]]).load_into(vec![linear(2, 2)]),
        &["burn-store"],
    );
}
