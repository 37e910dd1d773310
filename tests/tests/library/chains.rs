//! Chains of rules, against the same steps on Candle's tensors.

use candle_core::{DType as CandleDType, Device, Tensor};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use pytorch_record::{DType, LoadArgs, Tolerances};
use pytorch_record_tests::*;

/// The numbers choose among what the tensor's shape allows.
#[derive(Debug, Clone, Copy)]
enum Step {
    /// Moves a dimension to the end.
    Permute(usize),
    Reshape(usize, usize),
    Rotary(usize),
    /// Splits along a dimension, and joins the parts the other way round.
    Swap(usize, usize),
    /// Unstacks the first dimension, and stacks along another.
    Restack(usize),
    Shard(usize),
    Add,
    Cast,
}

/// The tensor `w` after some rules, and what it should be.
struct Chain {
    args: LoadArgs,
    expected: Tensor,
    /// The same rotary rule twice is refused, so the two take turns.
    is_interleaved: bool,
}

fn divisor(of: usize, choice: usize) -> usize {
    let divisors: Vec<_> = (1..=of).filter(|&n| of.is_multiple_of(n)).collect();
    divisors[choice % divisors.len()]
}

fn signed(numbers: &[usize]) -> Vec<isize> {
    numbers.iter().map(|&number| number as isize).collect()
}

impl Chain {
    /// A matrix that is stored by rows or by columns.
    fn new(rows: usize, columns: usize, is_transposed: bool) -> Self {
        let values = Values::counting(&[rows, columns], 0);
        let mut expected =
            Tensor::from_vec(values.floats(), (rows, columns), &Device::Cpu).unwrap();
        if is_transposed {
            expected = expected.t().unwrap();
        }
        let view = build::view("Float", 0, expected.dims(), expected.stride());
        let file = build::torch_zip(&build::dict(&[("w", &view)]), &values.bytes);
        Self {
            args: LoadArgs::from_bytes(file),
            expected,
            is_interleaved: false,
        }
    }

    fn then(self, step: Step) -> candle_core::Result<Self> {
        let Self {
            args,
            expected: w,
            mut is_interleaved,
        } = self;
        let (rank, rows) = (w.rank(), w.dims()[0]);
        let (args, expected) = match step {
            Step::Permute(dim) => {
                let order: Vec<_> = (0..rank)
                    .filter(|&other| other != dim % rank)
                    .chain([dim % rank])
                    .collect();
                (args.with_permute("w", signed(&order)), w.permute(order)?)
            }
            Step::Reshape(first, second) => {
                let first = divisor(w.elem_count(), first);
                let second = divisor(w.elem_count() / first, second);
                let mut shape = vec![first, second, w.elem_count() / first / second];
                shape.dedup_by(|len, _| *len == 1);
                (args.with_reshape("w", signed(&shape)), w.reshape(shape)?)
            }
            Step::Rotary(half) if rows.is_multiple_of(2) => {
                let half = divisor(rows / 2, half);
                is_interleaved = !is_interleaved;
                let (args, head) = match is_interleaved {
                    true => (args.with_rotary_to_interleaved("w", 2 * half), [2, half]),
                    false => (args.with_rotary_to_half_split("w", 2 * half), [half, 2]),
                };
                let pairs = w
                    .reshape((rows / 2 / half, head[0], head[1], ()))?
                    .transpose(1, 2)?;
                (args, pairs.reshape(w.shape())?)
            }
            Step::Swap(dim, at) if w.dims()[dim % rank] > 1 => {
                let (dim, len) = (dim % rank, w.dims()[dim % rank]);
                let at = 1 + at % (len - 1);
                let args = args
                    .with_split_sizes("w", ["a", "b"], dim as isize, [at, len - at])
                    .with_concat(["b", "a"], "w", dim as isize);
                (
                    args,
                    Tensor::cat(&[w.narrow(dim, at, len - at)?, w.narrow(dim, 0, at)?], dim)?,
                )
            }
            Step::Restack(dim) if rank > 1 && rows < 700 => {
                let args = args.with_unstack("w", "p.${index}", 0).with_stack(
                    r"p\.(\d+)",
                    "w",
                    (dim % rank) as isize,
                );
                let parts: candle_core::Result<Vec<_>> = (0..rows).map(|row| w.get(row)).collect();
                (args, Tensor::stack(&parts?, dim % rank)?)
            }
            Step::Shard(dim) if w.dims()[dim % rank].is_multiple_of(2) => {
                let (dim, half) = (dim % rank, w.dims()[dim % rank] / 2);
                (
                    args.with_shard("w", dim as isize, 1, 2),
                    w.narrow(dim, half, half)?,
                )
            }
            Step::Add => (args.with_add("w", 3.0), (w + 3.0)?),
            Step::Cast => (args.with_cast("w", DType::F64), w),
            _ => (args, w),
        };
        Ok(Self {
            args,
            expected,
            is_interleaved,
        })
    }

    /// Reads it whole, and in windows.
    fn check(self, steps: &[Step]) {
        let Self { args, expected, .. } = steps
            .iter()
            .fold(self, |chain, &step| chain.then(step).unwrap());
        let floats: Vec<f32> = expected.flatten_all().unwrap().to_vec1().unwrap();
        let record = open(args.with_cast("w", DType::F32));
        let loaded = &record
            .candle_tensors(CandleDType::F32, &Device::Cpu)
            .unwrap()["w"];
        assert_eq!(loaded.dims(), expected.dims(), "{steps:?}");
        assert!(
            loaded.flatten_all().unwrap().to_vec1::<f32>().unwrap() == floats,
            "{steps:?}"
        );

        let dense = Values::new(DType::F32, expected.dims(), &floats);
        let dense = open(LoadArgs::from_bytes(build::safetensors([("w", dense)])));
        let exactly = Tolerances {
            relative: Some(0.0),
            absolute: Some(0.0),
        };
        assert!(
            record.diff(&dense, exactly).unwrap().is_same(),
            "{steps:?} in windows"
        );
    }
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let n = || 0..1000usize;
    let step = prop_oneof![
        4 => n().prop_map(Step::Permute),
        2 => (n(), n()).prop_map(|(first, second)| Step::Reshape(first, second)),
        3 => n().prop_map(Step::Rotary),
        2 => (n(), n()).prop_map(|(dim, at)| Step::Swap(dim, at)),
        1 => n().prop_map(Step::Restack),
        1 => n().prop_map(Step::Shard),
        1 => Just(Step::Add),
        1 => Just(Step::Cast),
    ];
    prop::collection::vec(step, 1..10)
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_chain_gives_what_its_steps_give(
        rows in prop::sample::select(&[1, 2, 6, 16, 35, 96, 128, 210][..]),
        columns in prop::sample::select(&[1, 3, 24, 64, 77, 192][..]),
        is_transposed: bool,
        steps in steps(),
    ) {
        Chain::new(rows, columns, is_transposed).check(&steps);
    }
}

#[test]
fn chains_that_span_many_windows_and_threads() {
    use Step::*;
    let turn = Permute(0);
    Chain::new(1024, 640, false).check(&[turn, Rotary(5), turn, Rotary(4), Add, turn, Rotary(5)]);
    Chain::new(600, 1100, false).check(&[Restack(1), Cast, Swap(0, 77), Rotary(3), turn]);
    Chain::new(24, 30_000, false).check(&[Restack(1)]);
    // These sizes do not divide each other, so the arrays between are put in order first.
    Chain::new(1155, 576, true).check(&[Reshape(40, 0), turn, Add, Reshape(77, 0), turn, Shard(0)]);
}

#[test]
fn a_large_transposed_tensor_is_written_box_by_box() {
    let Chain { args, expected, .. } = Chain::new(2300, 2100, true);
    let written = saved("out.pt", |path| open(args).save(path))["w"].floats();
    assert!(written == expected.flatten_all().unwrap().to_vec1::<f32>().unwrap());
}

#[test]
fn an_operation_that_goes_by_position_reads_transposed_inputs() {
    let (rows, columns) = (500, 300);
    let mask: Vec<f32> = (0..rows * columns)
        .map(|at| f32::from(at % 3 == 0))
        .collect();
    let file = build::safetensors([
        ("m.weight_orig", Values::counting(&[rows, columns], 0)),
        (
            "m.weight_mask",
            Values::new(DType::F32, &[rows, columns], &mask),
        ),
    ]);
    let record = open(
        LoadArgs::from_bytes(file)
            .with_transpose("")
            .with_fold_pruning(""),
    );
    let stored_at = |at: usize| at % rows * columns + at / rows;
    let expected = (0..rows * columns)
        .map(stored_at)
        .map(|at| at as f32 * mask[at]);
    assert!(expected.eq(record.tensor("m.weight").unwrap().to_f32().unwrap()));
}
