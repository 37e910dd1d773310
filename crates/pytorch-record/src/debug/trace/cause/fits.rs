//! Causes that show in the two tensors themselves. Their numbers are fitted by least squares.

use super::super::recording::Output;
use super::{Cause, MOST_LEFT_OVER, Mismatch, norm};
use crate::read::compare::opening_values;
use crate::read::read_f64;
use crate::tensor::{Layout, Tensor};
use crate::text::number;

/// A fit proves little unless it has this many more values than it has numbers to choose.
const SPARE_VALUES: usize = 2;

/// What a line through pairs of an expected and an actual value is fitted from.
#[derive(Clone, Copy, Default)]
struct Sums {
    count: f64,
    expected: f64,
    actual: f64,
    expected_squared: f64,
    product: f64,
}

/// `actual = factor * expected + offset`.
#[derive(Clone, Copy)]
struct Line {
    factor: f64,
    offset: f64,
}

struct ChannelFault {
    text: &'static str,
    fitted_numbers: usize,
    fit: fn(&Sums) -> Line,
}

const CHANNEL_FAULTS: [ChannelFault; 3] = [
    ChannelFault {
        text: "a missing or wrong per-channel scale",
        fitted_numbers: 1,
        fit: Sums::factor,
    },
    ChannelFault {
        text: "a missing or wrong bias",
        fitted_numbers: 1,
        fit: Sums::offset,
    },
    ChannelFault {
        text: "a missing or wrong per-channel scale, with a bias",
        fitted_numbers: 2,
        fit: Sums::line,
    },
];

impl Sums {
    fn factor(&self) -> Line {
        let factor = if self.expected_squared > 0.0 {
            self.product / self.expected_squared
        } else {
            1.0
        };
        Line {
            factor,
            offset: 0.0,
        }
    }

    fn offset(&self) -> Line {
        Line {
            factor: 1.0,
            offset: (self.actual - self.expected) / self.count,
        }
    }

    fn line(&self) -> Line {
        let spread = self.expected_squared - self.expected * self.expected / self.count;
        let factor = if spread > 0.0 {
            (self.product - self.expected * self.actual / self.count) / spread
        } else {
            1.0
        };
        Line {
            factor,
            offset: (self.actual - factor * self.expected) / self.count,
        }
    }
}

impl Mismatch<'_> {
    pub(super) fn all_zeros(&self) -> Option<String> {
        self.actual
            .iter()
            .all(|&value| value == 0.0)
            .then(|| "all zeros".into())
    }

    pub(super) fn non_finite(&self) -> Option<String> {
        let describe = |what: &str, is_odd: fn(f64) -> bool| {
            let pairs = self.actual.iter().zip(&self.expected);
            let count = pairs
                .filter(|&(&actual, &expected)| is_odd(actual) && !is_odd(expected))
                .count();
            (count > 0).then(|| format!("{what} in {count} of {} values", self.actual.len()))
        };
        describe("NaN", f64::is_nan).or_else(|| describe("infinite", f64::is_infinite))
    }

    pub(super) fn constant_factor(&self) -> Option<Cause> {
        let (lines, left_over) = self.fit(1, |_| 0, Sums::factor, 1)?;
        let factor = match lines[0].factor {
            near_one if (near_one - 1.0).abs() < 0.01 => format!("{near_one:.6}"),
            factor => number(factor),
        };
        Some(Cause {
            text: format!("a constant factor of {factor}"),
            left_over,
        })
    }

    pub(super) fn constant_offset(&self) -> Option<Cause> {
        let (lines, left_over) = self.fit(1, |_| 0, Sums::offset, 1)?;
        Some(Cause {
            text: format!("a constant offset of {}", number(lines[0].offset)),
            left_over,
        })
    }

    /// Channels come last, or second in an image.
    pub(super) fn per_channel(&self) -> Option<String> {
        let strides = Layout::contiguous(self.shape).strides;
        let last = self.shape.len().checked_sub(1)?;
        let axes = [last].into_iter().chain((last > 1).then_some(1));
        let mut trials = CHANNEL_FAULTS
            .iter()
            .flat_map(|fault| axes.clone().map(move |axis| (fault, axis)));
        trials.find_map(|(fault, axis)| {
            let channel_of = |at| at / strides[axis] % self.shape[axis];
            self.fit(
                self.shape[axis],
                channel_of,
                fault.fit,
                fault.fitted_numbers,
            )?;
            Some(format!("{}, along axis {axis}", fault.text))
        })
    }

    /// A line for each group of values, and the share of the error that they leave.
    fn fit(
        &self,
        groups: usize,
        group_of: impl Fn(usize) -> usize,
        fit: fn(&Sums) -> Line,
        fitted_numbers: usize,
    ) -> Option<(Vec<Line>, f64)> {
        if self.actual.len() < groups * (fitted_numbers + SPARE_VALUES) {
            return None;
        }
        let mut sums = vec![Sums::default(); groups];
        for (at, (&actual, &expected)) in self.actual.iter().zip(&self.expected).enumerate() {
            let sums = &mut sums[group_of(at)];
            sums.count += 1.0;
            sums.expected += expected;
            sums.actual += actual;
            sums.expected_squared += expected * expected;
            sums.product += expected * actual;
        }
        let lines: Vec<_> = sums.iter().map(fit).collect();
        let left_over = self.left_by(|at| {
            lines[group_of(at)].factor * self.expected[at] + lines[group_of(at)].offset
        })?;
        Some((lines, left_over))
    }

    pub(super) fn missing_residual(&self, output: &Output<'_>) -> Option<String> {
        let starts_right = |tensor: &Tensor| {
            let opening = opening_values(tensor).unwrap_or_default();
            let misses = opening
                .iter()
                .enumerate()
                .map(|(at, &bits)| self.difference(at) + f64::from_bits(bits));
            norm(misses) <= MOST_LEFT_OVER * norm((0..opening.len()).map(|at| self.difference(at)))
        };
        let mut alike = output
            .earlier()
            .filter(|(_, tensor)| tensor.shape() == self.shape && starts_right(tensor));
        alike.find_map(|(name, tensor)| {
            let residual = read_f64(tensor).ok()?;
            self.left_by(|at| self.expected[at] - residual[at])?;
            Some(format!("a missing residual; adding `{name}` would fit"))
        })
    }

    /// The value that is shifted in may be anything.
    pub(super) fn shift(&self) -> Option<String> {
        let strides = Layout::contiguous(self.shape).strides;
        let long_axes = (0..self.shape.len()).filter(|&axis| self.shape[axis] > 2);
        let mut trials = long_axes.flat_map(|axis| [(axis, -1, "late"), (axis, 1, "early")]);
        trials.find_map(|(axis, step, word)| {
            let source_of = |at: usize| {
                let index = (at / strides[axis] % self.shape[axis]).checked_add_signed(step)?;
                (index < self.shape[axis])
                    .then(|| at.wrapping_add_signed(step * strides[axis] as isize))
            };
            let left_over = self.left_by(|at| {
                source_of(at).map_or(self.actual[at], |source| self.expected[source])
            })?;
            // Otherwise only the edge differs, between values that are all alike.
            let inside = (0..self.actual.len()).filter(|&at| source_of(at).is_some());
            let shifted_share = norm(inside.map(|at| self.difference(at))) / self.error;
            (left_over < MOST_LEFT_OVER * shifted_share).then(|| {
                format!("a shift by one position along axis {axis}: each value comes one {word}")
            })
        })
    }

    pub(super) fn other_order(mut self) -> Option<String> {
        /// Large samples of one distribution are close when sorted, so they must be equal.
        const ROUNDING: f64 = 1e-4;
        self.actual.sort_by(f64::total_cmp);
        self.expected.sort_by(f64::total_cmp);
        let left_over = self.left_by(|at| self.expected[at])?;
        let is_rounding = left_over * self.error < ROUNDING * norm(self.expected.iter().copied());
        (is_rounding && left_over < 0.02).then(|| "the same values in another order".into())
    }
}
