//! Guesses at why an activation differs from PyTorch's.

use crate::error::Result;
use crate::read::Reader;
use crate::read::compare::{Comparison, Pair, Tolerance, compare};
use crate::tensor::{DType, Tensor};
use crate::text::number;

/// An explanation must leave less than this share of the error.
const LEFT_OVER: f64 = 0.02;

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
    /// The error against the tensor's scale: by the largest values or by root mean square, whichever is worse. The second
    /// sees through a few huge features.
    pub(super) fn relative_error(&self) -> f64 {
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

pub fn likely_cause(actual: &Tensor, expected: &Tensor, tolerance: f64) -> Result<Option<String>> {
    let agrees = |candidate: &Tensor| {
        Ok::<_, crate::Error>(
            candidate.shape() == expected.shape()
                && measure(candidate, expected)?.relative_error() <= tolerance,
        )
    };
    let rank = actual.shape().len();
    let identity: Vec<_> = (0..rank).collect();
    for (first, second) in
        (0..rank).flat_map(|second| (0..second).map(move |first| (first, second)))
    {
        let mut order = identity.clone();
        order.swap(first, second);
        if agrees(&actual.permute(&order))? {
            return Ok(Some(format!("axes {first} and {second} are swapped")));
        }
        let swapped = expected.shape().len() == rank && actual.shape() == expected.shape();
        if swapped
            && agrees(
                &actual
                    .reshape(expected.permute(&order).shape())
                    .permute(&order),
            )?
        {
            return Ok(Some(format!(
                "axes {first} and {second} were swapped before a reshape"
            )));
        }
    }
    for (from, to) in [(1, rank.saturating_sub(1)), (rank.saturating_sub(1), 1)]
        .into_iter()
        .filter(|_| rank > 3)
    {
        let mut order = identity.clone();
        order.remove(from);
        order.insert(to, from);
        if agrees(&actual.permute(&order))? {
            return Ok(Some(format!("axis {from} belongs at {to}")));
        }
    }
    if actual.shape() != expected.shape() {
        let is_reshaped =
            actual.count() == expected.count() && agrees(&actual.reshape(expected.shape()))?;
        return Ok(is_reshaped.then(|| "the same values in another shape".into()));
    }
    let read =
        |tensor| Reader::read_serially(tensor, DType::F64).map(|buffer| buffer.into_vec::<f64>());
    Ok(read(actual)
        .ok()
        .zip(read(expected).ok())
        .and_then(|(actual, expected)| from_values(actual, expected)))
}

fn from_values(mut actual: Vec<f64>, mut expected: Vec<f64>) -> Option<String> {
    let extra = |is_odd: fn(f64) -> bool| {
        actual
            .iter()
            .zip(&expected)
            .filter(|(a, b)| is_odd(**a) && !is_odd(**b))
            .count()
    };
    match (extra(f64::is_nan), extra(f64::is_infinite)) {
        (0, 0) => {}
        (0, count) => return Some(format!("infinite in {count} of {} values", actual.len())),
        (count, _) => return Some(format!("NaN in {count} of {} values", actual.len())),
    }
    let sum = |term: &dyn Fn(f64, f64) -> f64| {
        actual
            .iter()
            .zip(&expected)
            .map(|(&a, &b)| term(a, b))
            .sum::<f64>()
    };
    let allowed = sum(&|a, b| (a - b).powi(2)) * LEFT_OVER.powi(2);
    let (factor, offset) = (
        sum(&|a, b| a * b) / sum(&|_, b| b * b),
        sum(&|a, b| a - b) / actual.len() as f64,
    );
    if actual.iter().all(|&a| a == 0.0) {
        return Some("all zeros".into());
    } else if sum(&|a, b| (a - factor * b).powi(2)) < allowed {
        return Some(format!(
            "a constant factor of {}",
            if (factor - 1.0).abs() < 0.01 {
                format!("{factor:.6}")
            } else {
                number(factor)
            }
        ));
    } else if sum(&|a, b| (a - offset - b).powi(2)) < allowed {
        return Some(format!("a constant offset of {}", number(offset)));
    }
    actual.sort_by(f64::total_cmp);
    expected.sort_by(f64::total_cmp);
    let scale: f64 = expected.iter().map(|b| b * b).sum();
    let left: f64 = actual
        .iter()
        .zip(&expected)
        .map(|(a, b)| (a - b).powi(2))
        .sum();
    (left < allowed && left < scale * 1e-8).then(|| "the same values in another order".into())
}
