//! Guesses at why an activation differs from PyTorch's.

use crate::error::Result;
use crate::read::compare::{Comparison, Pair, Tolerance, compare};
use crate::read::read_f64;
use crate::tensor::Tensor;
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
    /// The error against the tensor's scale: by the largest values or by root mean square,
    /// whichever is worse. The second sees through a few huge features.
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
    for Rearrangement { cause, tensor } in rearrangements(actual, expected) {
        if tensor.shape() == expected.shape()
            && measure(&tensor, expected)?.relative_error() <= tolerance
        {
            return Ok(Some(cause));
        }
    }
    if actual.shape() != expected.shape() {
        return Ok(None);
    }
    let (Ok(actual), Ok(expected)) = (read_f64(actual), read_f64(expected)) else {
        return Ok(None);
    };
    let values = Values { actual, expected };
    Ok(values
        .non_finite()
        .or_else(|| values.constant_fault())
        .or_else(|| values.other_order()))
}

/// The port's tensor as it would be without a mistake in its axes.
struct Rearrangement {
    cause: String,
    tensor: Tensor,
}

fn rearrangements(actual: &Tensor, expected: &Tensor) -> Vec<Rearrangement> {
    let rank = actual.shape().len();
    let mut found = Vec::new();
    let mut add = |cause, tensor| found.push(Rearrangement { cause, tensor });
    for second in 0..rank {
        for first in 0..second {
            let mut order: Vec<_> = (0..rank).collect();
            order.swap(first, second);
            add(
                format!("axes {first} and {second} are swapped"),
                actual.permute(&order),
            );
            if actual.shape() == expected.shape() {
                let before_reshape = actual.reshape(expected.permute(&order).shape());
                add(
                    format!("axes {first} and {second} were swapped before a reshape"),
                    before_reshape.permute(&order),
                );
            }
        }
    }
    // Channels first against channels last.
    if rank > 3 {
        for (from, to) in [(1, rank - 1), (rank - 1, 1)] {
            let mut order: Vec<_> = (0..rank).filter(|&axis| axis != from).collect();
            order.insert(to, from);
            add(
                format!("axis {from} belongs at {to}"),
                actual.permute(&order),
            );
        }
    }
    if actual.shape() != expected.shape() && actual.count() == expected.count() {
        add(
            "the same values in another shape".into(),
            actual.reshape(expected.shape()),
        );
    }
    found
}

struct Values {
    actual: Vec<f64>,
    expected: Vec<f64>,
}

impl Values {
    fn sum(&self, term: impl Fn(f64, f64) -> f64) -> f64 {
        self.actual
            .iter()
            .zip(&self.expected)
            .map(|(&actual, &expected)| term(actual, expected))
            .sum()
    }

    fn squared_error(&self) -> f64 {
        self.sum(|actual, expected| (actual - expected).powi(2))
    }

    fn non_finite(&self) -> Option<String> {
        let describe = |what: &str, is_odd: fn(f64) -> bool| {
            let count = self.sum(|actual, expected| f64::from(is_odd(actual) && !is_odd(expected)));
            (count > 0.0).then(|| format!("{what} in {count} of {} values", self.actual.len()))
        };
        describe("NaN", f64::is_nan).or_else(|| describe("infinite", f64::is_infinite))
    }

    /// The factor and the offset are fitted by least squares.
    fn constant_fault(&self) -> Option<String> {
        if self.actual.iter().all(|&value| value == 0.0) {
            return Some("all zeros".into());
        }
        let allowed = self.squared_error() * LEFT_OVER.powi(2);
        let factor = self.sum(|actual, expected| actual * expected)
            / self.sum(|_, expected| expected * expected);
        if self.sum(|actual, expected| (actual - factor * expected).powi(2)) < allowed {
            let is_near_one = (factor - 1.0).abs() < 0.01;
            let factor = if is_near_one {
                format!("{factor:.6}")
            } else {
                number(factor)
            };
            return Some(format!("a constant factor of {factor}"));
        }
        let offset = self.sum(|actual, expected| actual - expected) / self.actual.len() as f64;
        let is_offset = self.sum(|actual, expected| (actual - offset - expected).powi(2)) < allowed;
        is_offset.then(|| format!("a constant offset of {}", number(offset)))
    }

    fn other_order(mut self) -> Option<String> {
        const ROUNDING: f64 = 1e-4;
        let explained = self.squared_error() * LEFT_OVER.powi(2);
        let negligible = self.sum(|_, expected| expected * expected) * ROUNDING.powi(2);
        self.actual.sort_by(f64::total_cmp);
        self.expected.sort_by(f64::total_cmp);
        (self.squared_error() < explained.min(negligible))
            .then(|| "the same values in another order".into())
    }
}
