//! Summary statistics.

use std::sync::Mutex;

use super::raw::simd::vectorized;
use super::stream::{Lane, Progress, for_each_window};
use super::{cast, lock};
use crate::error::Result;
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
    let empty = Stats {
        min: f64::INFINITY,
        max: f64::NEG_INFINITY,
        ..Stats::default()
    };
    let totals: Vec<_> = lanes.iter().map(|_| Mutex::new(empty.clone())).collect();
    let half = |pass: u64| {
        let progress = progress?.clone();
        Some(std::sync::Arc::new(move |done: u64, total: u64| {
            progress(pass * total + done, 2 * total)
        }) as Progress)
    };
    // Until the end, `mean` and `std` hold sums.
    for_each_window(&lanes, half(0).as_ref(), |number, _, [bytes]| {
        let mut part = empty.clone();
        for_each_stage(tensors[number].1.dtype, bytes, |values| {
            part.add_range(values)
        });
        lock(&totals[number]).merge(&part);
        Ok(())
    })?;
    for_each_window(&lanes, half(1).as_ref(), |number, _, [bytes]| {
        let (whole, mut part) = (lock(&totals[number]).clone(), empty.clone());
        for_each_stage(tensors[number].1.dtype, bytes, |values| {
            part.add_spread(values, &whole)
        });
        lock(&totals[number]).merge(&part);
        Ok(())
    })?;
    let finish = |total: &Mutex<Stats>| match lock(total).clone() {
        stats @ Stats { finite: 0, .. } => Stats {
            min: 0.0,
            max: 0.0,
            ..stats
        },
        stats => {
            let count = stats.finite as f64;
            Stats {
                mean: stats.mean / count,
                std: (stats.std / (count - 1.0).max(1.0)).sqrt(),
                ..stats
            }
        }
    };
    Ok(totals.iter().map(finish).collect())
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

impl Stats {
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
                self.mean += total;
                self.min = self.min.min(-largest(values, |x| -x));
                self.max = self.max.max(largest(values, |x| x));
            }
        }
    }

    fn add_spread(&mut self, values: &[f64], whole: &Self) {
        let mean = whole.mean / whole.finite as f64;
        self.std += sum(values, |x| {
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
            let count = at_least(if bin == 0 {
                whole.min
            } else {
                whole.min + step * bin as f64
            })
            .max(above);
            self.histogram[bin] += count - std::mem::replace(&mut above, count);
        }
    }

    fn merge(&mut self, part: &Self) {
        self.finite += part.finite;
        self.nan += part.nan;
        self.infinite += part.infinite;
        (self.min, self.max) = (self.min.min(part.min), self.max.max(part.max));
        self.mean += part.mean;
        self.std += part.std;
        self.histogram
            .iter_mut()
            .zip(part.histogram)
            .for_each(|(total, count)| *total += count);
    }
}
