//! Summary statistics.

use std::sync::Mutex;

use super::cast;
use super::raw::simd::vectorized;
use super::stream::{Lane, Purpose, for_each_window};
use crate::error::Result;
use crate::progress::Progress;
use crate::sync::lock;
use crate::tensor::{DType, Tensor};

const BINS: usize = 8;
/// Independent accumulators, so that sums vectorise.
pub(super) const LANES: usize = 8;

/// A summary of a tensor's values. A complex element counts as two, and a packed one as its bits.
///
/// It displays as one line, with a histogram and flags for NaN, infinities and all zeros.
#[derive(Debug, Clone, Default, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// How many values are finite. The range, mean, deviation and histogram cover only those.
    pub finite: u64,
    /// How many are NaN.
    pub nan: u64,
    /// How many are infinite.
    pub infinite: u64,
    /// The smallest value.
    pub min: f64,
    /// The largest value.
    pub max: f64,
    /// The mean.
    pub mean: f64,
    /// The sample standard deviation, as `torch.std` gives it; 0 for fewer than two values.
    pub std: f64,
    /// Counts in equal bins from `min` to `max`.
    pub histogram: [u64; BINS],
}

/// Takes two passes: the deviation and the histogram need the mean and the range.
pub fn summarize(tensors: &[(&str, &Tensor)], progress: Option<&Progress>) -> Result<Vec<Stats>> {
    let lanes: Vec<_> = tensors
        .iter()
        .map(|&(key, tensor)| Lane {
            key,
            tensors: [(tensor, tensor.dtype)],
        })
        .collect();
    let totals: Vec<Mutex<Sums>> = lanes.iter().map(|_| Mutex::default()).collect();
    let half = |pass: u64| {
        let progress = progress?.clone();
        Some(std::sync::Arc::new(move |done: u64, total: u64| {
            progress(pass * total + done, 2 * total)
        }) as Progress)
    };

    for_each_window(
        &lanes,
        Purpose::Computing,
        half(0).as_ref(),
        |number, _, [bytes]| {
            let mut part = Sums::default();
            for_each_stage(tensors[number].1.dtype, bytes, |values| {
                part.add_range(values)
            });
            lock(&totals[number]).merge(&part);
            Ok(())
        },
    )?;
    for_each_window(
        &lanes,
        Purpose::Computing,
        half(1).as_ref(),
        |number, _, [bytes]| {
            let whole = lock(&totals[number]).clone();
            let mut part = Sums::default();
            for_each_stage(tensors[number].1.dtype, bytes, |values| {
                part.add_spread(values, &whole)
            });
            lock(&totals[number]).merge(&part);
            Ok(())
        },
    )?;
    Ok(totals.iter().map(|total| lock(total).to_stats()).collect())
}

/// What is added up over the windows.
#[derive(Clone)]
struct Sums {
    finite: u64,
    nan: u64,
    infinite: u64,
    min: f64,
    max: f64,
    total: f64,
    squared_deviations: f64,
    histogram: [u64; BINS],
}

fn for_each_stage(dtype: DType, bytes: &[u8], mut visit: impl FnMut(&[f64])) {
    let (mut stage, width) = ([0f64; cast::STAGE], dtype.component().size());
    for bytes in bytes.chunks(cast::STAGE * width) {
        let values = &mut stage[..bytes.len() / width];
        cast::widen(dtype, bytes, values);
        visit(values);
    }
}

/// Folds `values` in vector lanes. `merge` joins the lanes.
#[inline(always)]
pub(super) fn fold(
    values: &[f64],
    start: f64,
    step: impl Fn(f64, f64) -> f64,
    merge: fn(f64, f64) -> f64,
) -> f64 {
    vectorized(|| {
        let (groups, rest) = values.as_chunks::<LANES>();
        let mut lanes = [start; LANES];
        for group in groups {
            for lane in 0..LANES {
                lanes[lane] = step(lanes[lane], group[lane]);
            }
        }
        rest.iter()
            .fold(lanes.into_iter().fold(start, merge), |total, &x| {
                step(total, x)
            })
    })
}

#[inline(always)]
pub(super) fn sum(values: &[f64], term: impl Fn(f64) -> f64) -> f64 {
    fold(values, 0.0, |sum, x| sum + term(x), |a, b| a + b)
}

#[inline(always)]
pub(super) fn largest(values: &[f64], term: impl Fn(f64) -> f64) -> f64 {
    fold(
        values,
        f64::NEG_INFINITY,
        |max, x| if term(x) > max { term(x) } else { max },
        f64::max,
    )
}

impl Default for Sums {
    fn default() -> Self {
        Self {
            finite: 0,
            nan: 0,
            infinite: 0,
            min: f64::INFINITY,
            max: f64::NEG_INFINITY,
            total: 0.0,
            squared_deviations: 0.0,
            histogram: [0; BINS],
        }
    }
}

impl Sums {
    fn to_stats(&self) -> Stats {
        let Self {
            finite,
            nan,
            infinite,
            min,
            max,
            histogram,
            ..
        } = *self;
        if finite == 0 {
            return Stats {
                nan,
                infinite,
                ..Stats::default()
            };
        }
        let mean = self.total / finite as f64;
        let std = (self.squared_deviations / (finite - 1).max(1) as f64).sqrt();
        Stats {
            finite,
            nan,
            infinite,
            min,
            max,
            mean,
            std,
            histogram,
        }
    }

    fn add_range(&mut self, values: &[f64]) {
        let total = sum(values, |x| x);
        if !total.is_finite() && values.len() > 1 {
            return values.chunks(1).for_each(|value| self.add_range(value));
        }
        match total {
            _ if total.is_nan() => self.nan += 1,
            _ if total.is_infinite() => self.infinite += 1,
            _ => {
                self.finite += values.len() as u64;
                self.total += total;
                self.min = self.min.min(-largest(values, |x| -x));
                self.max = self.max.max(largest(values, |x| x));
            }
        }
    }

    fn add_spread(&mut self, values: &[f64], whole: &Self) {
        let mean = whole.total / whole.finite as f64;
        self.squared_deviations += sum(values, |x| {
            if x.is_finite() {
                (x - mean) * (x - mean)
            } else {
                0.0
            }
        });
        let step = (whole.max - whole.min) / BINS as f64;
        let at_least = |edge: f64| {
            sum(values, |x| {
                f64::from(u8::from((x >= edge) & (x <= whole.max)))
            }) as u64
        };
        let mut above = 0;
        for bin in (0..BINS).rev() {
            let edge = if bin == 0 {
                whole.min
            } else {
                whole.min + step * bin as f64
            };
            let from_edge = at_least(edge).max(above);
            self.histogram[bin] += from_edge - above;
            above = from_edge;
        }
    }

    fn merge(&mut self, part: &Self) {
        self.finite += part.finite;
        self.nan += part.nan;
        self.infinite += part.infinite;
        (self.min, self.max) = (self.min.min(part.min), self.max.max(part.max));
        self.total += part.total;
        self.squared_deviations += part.squared_deviations;
        self.histogram
            .iter_mut()
            .zip(part.histogram)
            .for_each(|(total, count)| *total += count);
    }
}
