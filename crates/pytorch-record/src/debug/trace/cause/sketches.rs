//! Causes that the recorder made on purpose, and whose effect on each output it sketched.

use super::super::recording::{Output, Sketch, sampled_positions};
use super::{Cause, Mismatch, norm};

/// Samples that a mistake must change for a match to mean something.
const LEAST_EVIDENCE: usize = 3;
/// How far the size of the whole error may be from the sketch's. More means a second fault.
const NORM_SLACK: f64 = 0.1;
/// An epsilon between those that were tried changes the output in only nearly the same direction.
const LEFT_BY_INTERPOLATION: f64 = 0.02;

struct Sample {
    seen: f64,
    sketched: f64,
}

impl Mismatch<'_> {
    pub(super) fn like_a_sketch(&self, output: &Output<'_>) -> Option<Cause> {
        let causes = output.sketches().filter_map(|sketch| self.like(&sketch));
        // The first of equals is the plainest.
        causes.reduce(|best, next| {
            if next.left_over < 0.9 * best.left_over {
                next
            } else {
                best
            }
        })
    }

    fn like(&self, sketch: &Sketch<'_>) -> Option<Cause> {
        let positions = sampled_positions(self.actual.len());
        let sample = |(at, &sketched)| Sample {
            seen: self.difference(at),
            sketched: f64::from(sketched),
        };
        let samples: Vec<_> = positions
            .zip(sketch.samples)
            .map(sample)
            .filter(|sample| sample.sketched.is_finite())
            .collect();
        let is_all_finite = || (0..self.actual.len()).all(|at| self.difference(at).is_finite());
        if samples
            .iter()
            .filter(|sample| sample.sketched != 0.0)
            .count()
            < LEAST_EVIDENCE
        {
            return None;
        }
        let sum = |term: fn(&Sample) -> f64| samples.iter().map(term).sum::<f64>();
        let (strength, may_leave) = match sketch.mistake.epsilons {
            Some(_) => (
                sum(|s| s.seen * s.sketched) / sum(|s| s.sketched * s.sketched),
                self.may_leave.max(LEFT_BY_INTERPOLATION),
            ),
            None => (1.0, self.may_leave),
        };
        let misses = samples
            .iter()
            .map(|sample| sample.seen - strength * sample.sketched);
        let left_over = norm(misses) / norm(samples.iter().map(|sample| sample.seen));
        let has_its_size = || {
            let sketched = strength.abs() * sketch.norm;
            !sketched.is_finite()
                || ((self.error - sketched).abs() <= NORM_SLACK * self.error && is_all_finite())
        };
        if !(left_over <= may_leave && has_its_size()) {
            return None;
        }
        let text = match sketch.mistake.epsilons {
            Some(epsilons) => epsilon_text(epsilons, strength)?,
            None => sketch.mistake.cause.clone(),
        };
        Some(Cause { text, left_over })
    }
}

/// `strength` is the error as a multiple of what the tried epsilon causes. `None` if no epsilon
/// could cause that much.
fn epsilon_text([right, tried]: [f64; 2], strength: f64) -> Option<String> {
    let used = match right + strength * (tried - right) {
        _ if (strength - 1.0).abs() < 0.02 && tried > right / 50.0 => format!("{tried:e}"),
        between if between.abs() <= right / 50.0 => format!("under {:.0e}", right / 50.0),
        between if between > 0.0 => format!("about {between:.0e}"),
        _ => return None,
    };
    Some(format!(
        "a wrong epsilon, {used}; PyTorch's {right:e} would fit"
    ))
}
