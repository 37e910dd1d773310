//! Drops the guards that follow from others. Torch leaves hundreds of them, some pages long.
//!
//! It is decided by trial: on every small size and some huge ones for a guard with one symbol, and
//! on a spread of their combinations for one with several. A guard that is in doubt stays.

use std::collections::BTreeSet;
use std::rc::Rc;

use crate::graph::{Expr, Func};

const TRIED_ONE_BY_ONE: i64 = 1024;
const COMBINATIONS: usize = 400;
/// With fewer combinations left, nothing is concluded.
const FEWEST_COMBINATIONS: usize = 50;
/// Sizes at the lower edge, where guards most often fail.
const EDGE: usize = 4;

/// A size for each symbol.
type Point = Vec<i64>;

struct Space<'a> {
    symbols: Vec<&'a Rc<str>>,
    /// By symbol, the sizes that its own guards allow, from the least.
    allowed: Vec<Vec<i64>>,
}

pub fn without_implied(guards: &[&Expr], symbols: &BTreeSet<Rc<str>>) -> Vec<Expr> {
    let huge = (11..=16).flat_map(|bits| [1 << bits, (3 << (bits - 1)) + 1]);
    let sizes: Vec<_> = (1..=TRIED_ONE_BY_ONE).chain(huge).collect();
    let mut space = Space {
        symbols: symbols.iter().collect(),
        allowed: vec![sizes; symbols.len()],
    };
    let (on_one, on_several): (Vec<&Expr>, Vec<&Expr>) =
        guards.iter().partition(|guard| guard.symbols().len() == 1);
    let mut kept = Vec::new();
    for guard in on_one {
        let place = space
            .symbols
            .iter()
            .position(|symbol| guard.symbols().contains(*symbol))
            .expect("a guard is about the inputs");
        let mut points: Vec<_> = space.allowed[place]
            .iter()
            .map(|&size| vec![size; symbols.len()])
            .collect();
        kept.extend(space.narrow(guard, &mut points).then(|| guard.clone()));
        space.allowed[place] = points.iter().map(|point| point[place]).collect();
    }
    let mut points = space.combinations();
    for guard in on_several {
        let is_in_doubt = points.len() < FEWEST_COMBINATIONS;
        kept.extend((space.narrow(guard, &mut points) || is_in_doubt).then(|| guard.clone()));
    }
    kept
}

impl Space<'_> {
    /// Keeps the points that a guard allows, and tells whether it is needed.
    fn narrow(&self, guard: &Expr, points: &mut Vec<Point>) -> bool {
        let has_large_numbers = guard.any(&|part| {
            part.constant()
                .is_some_and(|number| number.unsigned_abs() > TRIED_ONE_BY_ONE as u64 / 2)
        });
        let is_within_reach = matches!(guard, Expr::Apply(Func::Eq, _)) || !has_large_numbers;
        if points.len() > 1 && is_within_reach && self.is_settled(guard, points) {
            return false;
        }
        points.retain(|point| self.value(guard, point) == 1.0);
        true
    }

    /// An inequality may fail between two points, unless its sides never cross.
    fn is_settled(&self, guard: &Expr, points: &[Point]) -> bool {
        let always = |condition: &Expr| {
            points
                .iter()
                .all(|point| self.value(condition, point) == 1.0)
        };
        match guard {
            Expr::Apply(Func::Ne, sides) => [Func::Gt, Func::Lt]
                .iter()
                .any(|order| always(&order.of(sides.to_vec()))),
            Expr::Apply(Func::Or, parts) => parts.iter().any(|part| self.is_settled(part, points)),
            Expr::Apply(Func::And, parts) => parts.iter().all(|part| self.is_settled(part, points)),
            Expr::Apply(Func::Not, _) => false,
            _ => always(guard),
        }
    }

    fn value(&self, expr: &Expr, point: &Point) -> f64 {
        expr.evaluate(&|name| {
            self.symbols
                .iter()
                .position(|symbol| ***symbol == *name)
                .map_or(f64::NAN, |place| point[place] as f64)
        })
    }

    /// Each size is at its lower edge, at its upper edge, or anywhere.
    fn combinations(&self) -> Vec<Point> {
        let mut state = 1u64;
        let mut below = |count: usize| {
            state = state
                .wrapping_mul(6364136223846793005)
                .wrapping_add(1442695040888963407);
            (state >> 33) as usize % count.max(1)
        };
        let mut pick = |sizes: &Vec<i64>| {
            let place = match below(5) {
                0 | 1 => below(EDGE.min(sizes.len())),
                2 => sizes.len().saturating_sub(1),
                _ => below(sizes.len()),
            };
            sizes.get(place).copied()
        };
        (0..COMBINATIONS)
            .filter_map(|_| self.allowed.iter().map(&mut pick).collect())
            .collect()
    }
}
