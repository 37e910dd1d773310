//! Why an activation differs from PyTorch's. A cause is named only if the check would pass but for
//! it, and it accounts for nearly all of the error.

mod axes;
mod fits;
mod sketches;

use self::axes::{Rearrangement, rearrangements};
use super::recording::Output;
use crate::error::Result;
use crate::read::compare::{Comparison, Pair, Tolerance, compare};
use crate::read::read_f64;
use crate::tensor::Tensor;

/// The share of the error that a cause may leave: never more than this,
const MOST_LEFT_OVER: f64 = 0.3;
/// and always this, since a large error has rounding of its own.
const LEAST_LEFT_OVER: f64 = 0.002;

/// Two tensors of one shape that do not agree.
struct Mismatch<'a> {
    actual: Vec<f64>,
    expected: Vec<f64>,
    shape: &'a [usize],
    /// The norm of their difference, where that is finite.
    error: f64,
    /// The share of it that a cause may leave.
    may_leave: f64,
}

struct Cause {
    text: String,
    /// The share of the error that it leaves.
    left_over: f64,
}

pub fn measure(actual: &Tensor, expected: &Tensor) -> Result<Comparison> {
    Ok(compare(
        &[Pair {
            key: "the activation",
            actual,
            expected,
            tolerance: Tolerance::EXACT,
        }],
        true,
        None,
    )?
    .remove(0))
}

impl Comparison {
    /// The error against the tensor's scale: by the largest values or by root mean square,
    /// whichever is worse. The second sees through a few huge features.
    pub(in crate::debug) fn relative_error(&self) -> f64 {
        let ratio = |error: f64, scale: f64| if error > 0.0 { error / scale } else { 0.0 };
        let by_size = ratio(self.largest_error, self.largest_expected)
            .max(ratio(self.squared_error, self.squared_expected).sqrt());
        if self.non_finite > 0 {
            f64::INFINITY
        } else {
            by_size
        }
    }
}

pub fn likely_cause(
    actual: &Tensor,
    output: &Output<'_>,
    tolerance: f64,
) -> Result<Option<String>> {
    let expected = output.values()?;
    for Rearrangement { cause, tensor } in rearrangements(actual, expected) {
        if tensor.shape() == expected.shape()
            && measure(&tensor, expected)?.relative_error() <= tolerance
        {
            return Ok(Some(cause));
        }
    }
    let Some(mismatch) = Mismatch::new(actual, expected, tolerance) else {
        return Ok(None);
    };
    // These have one number to fit at most, so the closest wins. The rest could imitate them.
    let simple = mismatch
        .like_a_sketch(output)
        .into_iter()
        .chain(mismatch.constant_factor())
        .chain(mismatch.constant_offset());
    let closest = simple.min_by(|a, b| a.left_over.total_cmp(&b.left_over));
    Ok(mismatch
        .all_zeros()
        .or(closest.map(|cause| cause.text))
        .or_else(|| mismatch.non_finite())
        .or_else(|| mismatch.missing_residual(output))
        .or_else(|| mismatch.shift())
        .or_else(|| mismatch.per_channel())
        .or_else(|| mismatch.other_order()))
}

impl<'a> Mismatch<'a> {
    fn new(actual: &Tensor, expected: &'a Tensor, tolerance: f64) -> Option<Self> {
        if actual.shape() != expected.shape() || actual.count() == 0 {
            return None;
        }
        let mut mismatch = Self {
            actual: read_f64(actual).ok()?,
            expected: read_f64(expected).ok()?,
            shape: expected.shape(),
            error: 0.0,
            may_leave: 0.0,
        };
        let finite_norm = |value: &dyn Fn(usize) -> f64| {
            norm(
                (0..actual.count())
                    .map(value)
                    .filter(|value| value.is_finite()),
            )
        };
        let (error, size) = (
            finite_norm(&|at| mismatch.difference(at)),
            finite_norm(&|at| mismatch.expected[at]),
        );
        mismatch.error = error;
        mismatch.may_leave = (tolerance * size / error).clamp(LEAST_LEFT_OVER, MOST_LEFT_OVER);
        Some(mismatch)
    }

    /// Equal infinities, as in a mask, do not differ.
    fn difference(&self, at: usize) -> f64 {
        if self.actual[at] == self.expected[at] {
            0.0
        } else {
            self.actual[at] - self.expected[at]
        }
    }

    /// The share of the error that is left if a cause predicts these values, unless that is too much.
    fn left_by(&self, predicted: impl Fn(usize) -> f64) -> Option<f64> {
        let misses = self
            .actual
            .iter()
            .enumerate()
            .map(|(at, actual)| actual - predicted(at));
        Some(norm(misses) / self.error).filter(|&left_over| left_over <= self.may_leave)
    }
}

fn norm(values: impl Iterator<Item = f64>) -> f64 {
    values.map(|value| value * value).sum::<f64>().sqrt()
}
