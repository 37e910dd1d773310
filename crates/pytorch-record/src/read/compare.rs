//! The one comparison of tensors, for checkpoints and activations alike.

use std::sync::Mutex;

use super::raw::simd::vectorized;
use super::stats::{largest, sum};
use super::stream::{Lane, Purpose, for_each_window};
use super::{Reader, cast};
use crate::error::Result;
use crate::progress::Progress;
use crate::sync::lock;
use crate::tensor::layout::blocks;
use crate::tensor::layout::coordinates;
use crate::tensor::{DType, Kind, Tensor};

const OPENING_VALUES: usize = 16;

/// An element is within tolerance if `|actual - expected| <= absolute + relative * |expected|`.
#[derive(Debug, Clone, Copy)]
pub struct Tolerance {
    pub relative: f64,
    pub absolute: f64,
}

pub struct Pair<'a> {
    pub key: &'a str,
    pub actual: &'a Tensor,
    pub expected: &'a Tensor,
    pub tolerance: Tolerance,
}

/// How two tensors of one shape differ. NaN equals NaN, since both sides hold the same thing.
#[derive(Debug, Clone, Default)]
pub struct Comparison {
    pub count: u64,
    pub outside: u64,
    /// Elements that are NaN or infinite on one side only.
    pub non_finite: u64,
    pub worst: Option<Worst>,
    /// These four cover the elements that are finite on both sides.
    pub largest_error: f64,
    pub largest_expected: f64,
    pub squared_error: f64,
    pub squared_expected: f64,
}

/// The element that differs most, among those outside the tolerance.
#[derive(Debug, Clone, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Worst {
    /// Where it is. A complex tensor has one more dimension, for its two parts.
    pub index: Vec<usize>,
    /// Its value on the first side.
    pub actual: f64,
    /// Its value on the second side.
    pub expected: f64,
}

impl Tolerance {
    pub const EXACT: Self = Self {
        relative: 0.0,
        absolute: 0.0,
    };

    /// The defaults of `torch.testing.assert_close`: the looser of the two dtypes'.
    pub fn for_dtypes(a: DType, b: DType) -> Self {
        let of = |dtype: DType| match dtype.component() {
            DType::F16 => (1e-3, 1e-5),
            DType::BF16 => (1.6e-2, 1e-5),
            DType::F32 => (1.3e-6, 1e-5),
            DType::F64 => (1e-7, 1e-7),
            _ => (0f64, 0f64),
        };
        Self {
            relative: of(a).0.max(of(b).0),
            absolute: of(a).1.max(of(b).1),
        }
    }
}

/// Whether the values of two dtypes can be compared.
pub fn comparable(a: DType, b: DType) -> bool {
    let is_real = |dtype: DType| dtype.check_cast(DType::F64).is_ok();
    let is_complex = |dtype: DType| dtype.kind() == Kind::Complex;
    a == b || (is_real(a) && is_real(b)) || (is_complex(a) && is_complex(b))
}

/// Whether two tensors hold the same numbers. One that cannot be read equals nothing.
pub fn are_equal(a: &Tensor, b: &Tensor) -> bool {
    if a.shape() != b.shape()
        || !comparable(a.dtype, b.dtype)
        || opening_values(a) != opening_values(b)
    {
        return false;
    }
    let pair = Pair {
        key: "",
        actual: a,
        expected: b,
        tolerance: Tolerance::EXACT,
    };
    compare(&[pair], false, None).is_ok_and(|found| found[0].outside == 0)
}

/// The same few elements of two tensors of one shape, if either lies on a server.
pub fn samples(a: &Tensor, b: &Tensor) -> Option<[Tensor; 2]> {
    let remote = [a, b].into_iter().find(|tensor| tensor.is_remote());
    let block = remote.filter(|_| a.shape() == b.shape())?.sample_block();
    Some([a, b].map(|tensor| tensor.block(&block)))
}

/// [`are_equal`], as far as it can be told without a download.
pub fn look_equal(a: &Tensor, b: &Tensor) -> bool {
    let samples_agree = samples(a, b).is_none_or(|[a, b]| are_equal(&a, &b));
    // Reading a sample may have brought the whole file, and then no load compares the rest.
    samples_agree && (a.is_remote() || b.is_remote() || are_equal(a, b))
}

/// Lets many calls of [`opening_values`] share one round trip.
pub fn fetch_opening_values<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) {
    let remote = tensors.into_iter().filter(|tensor| tensor.is_remote());
    let openings = remote.flat_map(|tensor| {
        blocks(tensor.shape(), 0..tensor.count().min(OPENING_VALUES))
            .map(|block| tensor.block(&block))
    });
    super::fetch_together(&openings.collect::<Vec<_>>());
}

/// The bits of a tensor's first few values as `f64`, which tell most tensors apart. Nothing else
/// is read, so no CRC is checked.
pub fn opening_values(tensor: &Tensor) -> Option<Vec<u64>> {
    let mut values = vec![0u64; tensor.count().min(OPENING_VALUES)];
    let glimpse = Tensor {
        is_share: true,
        ..tensor.clone()
    };
    // By way of its own dtype, since a computed tensor would otherwise give more digits.
    let read = |reader: &Reader| {
        let context = reader.context("");
        context.with_scratch(values.len() * tensor.dtype.size(), |own| {
            context.read(&glimpse, 0, tensor.dtype, own)?;
            super::cast::cast(
                tensor.dtype,
                own,
                DType::F64,
                bytemuck::cast_slice_mut(&mut values),
            )
        })
    };
    tensor.dtype.check_cast(DType::F64).ok()?;
    Reader::run_serially(read).ok().map(|()| values)
}

/// Compares pairs of equal shape and [`comparable`] dtypes. With `measure`, the errors are summed
/// even where the bytes are equal.
pub fn compare(
    pairs: &[Pair<'_>],
    measure: bool,
    progress: Option<&Progress>,
) -> Result<Vec<Comparison>> {
    let lanes: Vec<_> = pairs
        .iter()
        .map(|pair| Lane {
            key: pair.key,
            tensors: [pair.actual, pair.expected].map(|tensor| (tensor, tensor.dtype)),
        })
        .collect();
    let totals: Vec<Mutex<Comparison>> = pairs.iter().map(|_| Mutex::default()).collect();
    for_each_window(
        &lanes,
        Purpose::Computing,
        progress,
        |number, range, bytes| {
            let part = pairs[number].compare_window(range.start, bytes, measure);
            lock(&totals[number]).merge(part);
            Ok(())
        },
    )?;
    Ok(totals.iter().map(|total| lock(total).clone()).collect())
}

impl Pair<'_> {
    fn compare_window(
        &self,
        start: usize,
        [actual, expected]: [&[u8]; 2],
        measure: bool,
    ) -> Comparison {
        let dtypes = [self.actual.dtype, self.expected.dtype];
        let widths = dtypes.map(|dtype| dtype.component().size());
        let parts = dtypes[0].size() / widths[0];
        let mut total = Comparison {
            count: (actual.len() / widths[0]) as u64,
            ..Comparison::default()
        };
        if !measure && dtypes[0] == dtypes[1] && actual == expected {
            return total;
        }
        let shape = [self.actual.shape(), &[2][..parts - 1]].concat();
        let [mut ours, mut theirs, mut errors] = [[0f64; cast::STAGE]; 3];
        let stages = actual
            .chunks(cast::STAGE * widths[0])
            .zip(expected.chunks(cast::STAGE * widths[1]));
        for (stage, (actual, expected)) in stages.enumerate() {
            let len = actual.len() / widths[0];
            let (ours, theirs, errors) = (&mut ours[..len], &mut theirs[..len], &mut errors[..len]);
            cast::widen(dtypes[0], actual, ours);
            cast::widen(dtypes[1], expected, theirs);
            if dtypes.iter().all(|dtype| dtype.is_integer()) {
                integer_errors(dtypes, [actual, expected], errors);
            } else {
                vectorized(|| {
                    errors
                        .iter_mut()
                        .zip(&*ours)
                        .zip(&*theirs)
                        .for_each(|((e, a), b)| *e = (a - b).abs())
                });
            }
            let first = start * parts + stage * cast::STAGE;
            total.add(self.tolerance, ours, theirs, errors, |i| {
                coordinates(&shape, first + i).to_vec()
            });
        }
        total
    }
}

/// An `f64` cannot tell large integers apart.
fn integer_errors(dtypes: [DType; 2], bytes: [&[u8]; 2], errors: &mut [f64]) {
    let [mut ours, mut theirs] = [[0i128; cast::STAGE]; 2];
    cast::widen_integers(dtypes[0], bytes[0], &mut ours[..errors.len()]);
    cast::widen_integers(dtypes[1], bytes[1], &mut theirs[..errors.len()]);
    errors
        .iter_mut()
        .zip(ours)
        .zip(theirs)
        .for_each(|((error, a), b)| *error = a.abs_diff(b) as f64);
}

impl Comparison {
    fn add(
        &mut self,
        tolerance: Tolerance,
        ours: &[f64],
        theirs: &mut [f64],
        errors: &mut [f64],
        index: impl Fn(usize) -> Vec<usize>,
    ) {
        let worst_at = |i: usize, expected| {
            Some(Worst {
                index: index(i),
                actual: ours[i],
                expected,
            })
        };
        if !sum(errors, |error| error).is_finite() {
            for i in (0..errors.len())
                .filter(|&i| !errors[i].is_finite())
                .collect::<Vec<_>>()
            {
                if ours[i] != theirs[i] && !(ours[i].is_nan() && theirs[i].is_nan()) {
                    self.merge(Self {
                        outside: 1,
                        non_finite: 1,
                        worst: worst_at(i, theirs[i]),
                        ..Self::default()
                    });
                }
                (errors[i], theirs[i]) = (0.0, 0.0);
            }
        }
        let mut part = Self {
            largest_error: largest(errors, |error| error),
            largest_expected: largest(theirs, f64::abs),
            squared_error: sum(errors, |error| error * error),
            squared_expected: sum(theirs, |x| x * x),
            ..Self::default()
        };
        if part.largest_error > tolerance.absolute {
            let allowed = |expected: &f64| tolerance.absolute + tolerance.relative * expected.abs();
            vectorized(|| {
                errors
                    .iter_mut()
                    .zip(&*theirs)
                    .for_each(|(e, x)| *e = if *e > allowed(x) { *e } else { 0.0 })
            });
            part.outside = sum(errors, |error| f64::from(u8::from(error > 0.0))) as u64;
            let worst = largest(errors, |error| error);
            if part.outside > 0
                && self
                    .worst
                    .as_ref()
                    .is_none_or(|known| worst >= known.error())
            {
                part.worst = errors
                    .iter()
                    .position(|&error| error == worst)
                    .and_then(|i| worst_at(i, theirs[i]));
            }
        }
        self.merge(part);
    }

    fn merge(&mut self, part: Self) {
        self.count += part.count;
        self.outside += part.outside;
        self.non_finite += part.non_finite;
        self.largest_error = self.largest_error.max(part.largest_error);
        self.largest_expected = self.largest_expected.max(part.largest_expected);
        self.squared_error += part.squared_error;
        self.squared_expected += part.squared_expected;
        // The first of equals wins, whichever thread finds it.
        let order = |a: &Worst, b: &Worst| {
            a.error()
                .total_cmp(&b.error())
                .then_with(|| b.index.cmp(&a.index))
        };
        self.worst = self
            .worst
            .take()
            .into_iter()
            .chain(part.worst)
            .max_by(order);
    }
}

impl Worst {
    fn error(&self) -> f64 {
        Some((self.actual - self.expected).abs())
            .filter(|error| !error.is_nan())
            .unwrap_or(f64::INFINITY)
    }
}
