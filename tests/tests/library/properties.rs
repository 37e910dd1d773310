//! Seeded property tests against independent oracles.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use pytorch_record::{DType, LoadArgs, Tolerances};
use pytorch_record_tests::*;
use serde_pickle::{DeOptions, HashableValue, SerOptions, Value};

fn plain_values() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::None),
        any::<bool>().prop_map(Value::Bool),
        (any::<i64>(), 0..64).prop_map(|(n, shift)| Value::I64(n >> shift)),
        proptest::num::f64::NORMAL.prop_map(Value::F64),
        any::<Vec<u8>>().prop_map(Value::Bytes),
        any::<String>().prop_map(Value::String),
    ];
    let key = prop_oneof![
        any::<i32>().prop_map(|n| HashableValue::I64(n.into())),
        any::<String>().prop_map(HashableValue::String)
    ];
    leaf.prop_recursive(4, 40, 6, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..6).prop_map(Value::List),
            prop::collection::vec(inner.clone(), 0..6).prop_map(Value::Tuple),
            prop::collection::btree_set(key.clone(), 0..2).prop_map(Value::Set),
            prop::collection::btree_map(key.clone(), inner, 0..6).prop_map(Value::Dict),
        ]
    })
}

/// The storage positions of a view's elements, by the plainest loop.
fn positions(offset: usize, axes: &[(usize, usize)]) -> Vec<usize> {
    axes.iter().fold(vec![offset], |starts, &(len, stride)| {
        starts
            .iter()
            .flat_map(|start| (0..len).map(move |i| start + i * stride))
            .collect()
    })
}

/// Reads a view whole, cast, and streamed, and compares each with the naive loop.
fn check_view(class: &str, dtype: DType, offset: usize, axes: &[(usize, usize)]) {
    let (positions, width) = (positions(offset, axes), dtype.size());
    // Bytes below 64 keep every float finite.
    let storage: Vec<u8> = (0..(positions.iter().max().unwrap_or(&0) + 3) * width)
        .map(|at| (at.wrapping_mul(2_654_435_761) >> 13) as u8 % 64)
        .collect();
    let (shape, strides): (Vec<_>, Vec<_>) = axes.iter().copied().unzip();
    let expected = Values {
        dtype,
        shape: shape.clone(),
        bytes: positions
            .iter()
            .flat_map(|at| &storage[at * width..][..width])
            .copied()
            .collect(),
    };
    let record = open(LoadArgs::from_bytes(build::torch_zip(
        &build::view(class, offset, &shape, &strides),
        &storage,
    )));
    assert!(
        Values::read(record.tensor("tensor").unwrap()).unwrap() == expected,
        "{class} {axes:?}"
    );
    if dtype == DType::BF16 {
        let widened = expected
            .bytes
            .chunks(2)
            .map(|bits| f32::from_le_bytes([0, 0, bits[0], bits[1]]));
        assert!(
            widened.eq(record.tensor("tensor").unwrap().to_f32().unwrap()),
            "{axes:?} as f32"
        );
    }
    if dtype != DType::C128 {
        let dense = open(LoadArgs::from_bytes(build::safetensors([(
            "tensor", expected,
        )])));
        assert!(
            record
                .diff(
                    &dense,
                    Tolerances {
                        relative: Some(0.0),
                        absolute: Some(0.0)
                    }
                )
                .unwrap()
                .is_same(),
            "{axes:?} streamed"
        );
    }
}

const CLASSES: [(&str, DType); 5] = [
    ("Byte", DType::U8),
    ("BFloat16", DType::BF16),
    ("Float", DType::F32),
    ("Long", DType::I64),
    ("ComplexDouble", DType::C128),
];

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn pickles_read_as_serde_pickle_reads_them(value in plain_values(), is_protocol_2: bool) {
        let options = if is_protocol_2 { SerOptions::new().proto_v2() } else { SerOptions::new() };
        let pickle = serde_pickle::value_to_vec(&value, options).unwrap();
        let object = build::dict(&[("value", &pickle[2..pickle.len() - 1]), ("w", &build::view("Byte", 0, &[], &[]))]);
        let record = open(LoadArgs::from_bytes(build::torch_zip(&object, &[0])));
        prop_assert_eq!(record.value::<Value>("value").unwrap(), serde_pickle::from_slice::<Value>(&pickle, DeOptions::new()).unwrap());
    }

    #[test]
    fn any_strides_read_as_a_naive_loop_does(
        (class, dtype) in prop::sample::select(&CLASSES[..]),
        offset in 0..9usize,
        axes in prop::collection::vec((0..7usize, prop_oneof![0..9usize, 0..700usize]), 0..5),
    ) {
        check_view(class, dtype, offset, &axes);
    }

    #[test]
    fn permutations_read_as_a_naive_loop_does(
        (class, dtype) in prop::sample::select(&CLASSES[..]),
        (a, b, c, gap) in (1..40usize, 1..40usize, 1..4usize, 0..3usize),
        order in Just(vec![0, 1, 2]).prop_shuffle(),
    ) {
        let axes = [(c, a * (b + gap)), (a, b + gap), (b, 1)];
        check_view(class, dtype, 1, &order.iter().map(|&dim| axes[dim]).collect::<Vec<_>>());
    }
}

#[test]
fn views_that_span_many_pieces_and_threads() {
    check_view("Float", DType::F32, 5, &[(700_001, 1)]);
    check_view("BFloat16", DType::BF16, 0, &[(1030, 1), (1101, 1030)]);
    check_view("Long", DType::I64, 3, &[(2, 1), (150_000, 2)]);
    check_view("Long", DType::I64, 0, &[(40, 9 * 900), (900, 1), (9, 900)]);
    check_view("Long", DType::I64, 7, &[(700, 1000), (400, 1)]);
    check_view("Long", DType::I64, 0, &[(3, 1), (100_000, 0)]);
}
