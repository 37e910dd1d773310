//! Picks the guards that record a real branch. Most only record that a size was not 0 or 1.

mod implied;

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use crate::graph::{Expr, Func, Graph};

/// A value for each symbol.
struct Trial {
    sizes: HashMap<Rc<str>, i64>,
    /// Whether some tensor then has a dimension of 0 or 1.
    is_degenerate: bool,
}

/// The shortest come first, and none follows from those before it.
pub fn real_guards(graph: &Graph) -> Vec<Expr> {
    let dimensions: BTreeSet<_> = graph
        .inputs
        .iter()
        .flat_map(|input| graph.values.shape(input.id).to_vec())
        .collect();
    let symbols: BTreeSet<_> = dimensions.iter().flat_map(Expr::symbols).collect();
    let trials = trials(graph, &symbols);
    let mut guards: Vec<_> = graph
        .guards
        .iter()
        .filter(|guard| guard.symbols().is_subset(&symbols))
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect();
    guards.sort_by_key(|guard| weight(guard));

    guards.retain(|guard| {
        !is_trivial(guard) && !is_about_strides(guard) && !only_excludes_0_and_1(guard, &trials)
    });
    let above_one: Vec<_> = graph
        .above_one
        .iter()
        .filter(|size| size.constant().is_none())
        .map(|size| Func::Gt.of([size.clone(), Expr::Int(1)]))
        .collect();
    guards.extend(&above_one);
    implied::without_implied(&guards, &symbols)
}

fn weight(expr: &Expr) -> usize {
    1 + expr.operands().iter().map(weight).sum::<usize>()
}

fn is_trivial(guard: &Expr) -> bool {
    let compares_with_itself = matches!(guard, Expr::Apply(Func::Eq | Func::Le | Func::Ge, sides) if sorted(&sides[0]) == sorted(&sides[1]));
    compares_with_itself || guard.symbols().is_empty()
}

/// With the terms of each sum and product in one order.
fn sorted(expr: &Expr) -> Expr {
    let Expr::Apply(func, operands) = expr else {
        return expr.clone();
    };
    let mut operands: Vec<_> = operands.iter().map(sorted).collect();
    if matches!(func, Func::Add | Func::Mul) {
        operands.sort();
    }
    func.of(operands)
}

/// Torch compares strides, which are products of `max(1, size)`, to choose a layout in memory.
fn is_about_strides(guard: &Expr) -> bool {
    fn is_stride(expr: &Expr) -> bool {
        match expr {
            Expr::Apply(Func::Max, operands) => operands.contains(&Expr::Int(1)),
            Expr::Apply(Func::Mul, factors) => factors
                .iter()
                .all(|factor| factor.constant().is_some() || is_stride(factor)),
            _ => false,
        }
    }
    guard.is_condition() && guard.operands().iter().all(is_stride)
}

/// Such a guard is an inequality without a telling number, and fails only where some size is 0 or 1.
fn only_excludes_0_and_1(guard: &Expr, trials: &[Trial]) -> bool {
    let is_at_most = |side: &Expr, most: i64| side.constant().is_some_and(|number| number <= most);
    let has_the_form = match guard {
        Expr::Apply(Func::Ne, sides) => sides
            .iter()
            .all(|side| side.constant().is_none() || is_at_most(side, 1)),
        Expr::Apply(Func::Lt, sides) if is_multiple(&sides[1], &sides[0]) => true,
        Expr::Apply(Func::Gt, sides) if is_multiple(&sides[0], &sides[1]) => true,
        Expr::Apply(Func::Ge, sides) => is_at_most(&sides[1], 2),
        Expr::Apply(Func::Gt, sides) => is_at_most(&sides[1], 1),
        Expr::Apply(Func::Le, sides) => is_at_most(&sides[0], 2),
        Expr::Apply(Func::Lt, sides) => is_at_most(&sides[0], 1),
        Expr::Apply(Func::Or | Func::And, parts) => {
            return parts.iter().all(|part| only_excludes_0_and_1(part, trials));
        }
        _ => false,
    };
    has_the_form
        && trials
            .iter()
            .all(|trial| trial.is_degenerate || trial.value(guard) == 1.0)
}

/// As in `width < width * height`.
fn is_multiple(product: &Expr, part: &Expr) -> bool {
    let factors = |expr: &Expr| {
        if let Expr::Apply(Func::Mul, factors) = expr {
            factors.to_vec()
        } else {
            vec![expr.clone()]
        }
    };
    part.constant().is_none()
        && factors(part)
            .iter()
            .all(|factor| factors(product).contains(factor))
}

impl Trial {
    fn value(&self, expr: &Expr) -> f64 {
        expr.evaluate(&|symbol| self.sizes.get(symbol).map_or(f64::NAN, |&size| size as f64))
    }
}

/// Each symbol alone and all together, over the small sizes and some larger ones.
fn trials(graph: &Graph, symbols: &BTreeSet<Rc<str>>) -> Vec<Trial> {
    let outputs = graph
        .nodes
        .iter()
        .flat_map(|node| &node.outputs)
        .chain(graph.inputs.iter().map(|input| &input.id));
    let mut dynamic: BTreeSet<_> = outputs
        .flat_map(|&id| graph.values.shape(id).to_vec())
        .collect();
    dynamic.retain(|size| size.constant().is_none() && size.symbols().is_subset(symbols));
    let hint = |symbol: &Rc<str>| graph.hints.get(symbol).copied().unwrap_or(2);
    let sizes = (1..=40)
        .chain([48, 63, 64, 96, 128, 224, 255, 256, 384, 512, 1000, 1024])
        .chain(symbols.iter().map(hint));
    let varied = symbols.iter().map(Some).chain([None]);
    let mut trials = Vec::new();
    for (size, only) in sizes.flat_map(|size| varied.clone().map(move |only| (size, only))) {
        let value = |symbol: &Rc<str>| {
            (
                symbol.clone(),
                if only.is_none_or(|only| only == symbol) {
                    size
                } else {
                    hint(symbol)
                },
            )
        };
        let mut trial = Trial {
            sizes: symbols.iter().map(value).collect(),
            is_degenerate: false,
        };
        trial.is_degenerate = dynamic
            .iter()
            .map(|size| trial.value(size))
            .any(|size| size <= 1.0 || size.is_nan());
        trials.push(trial);
    }
    trials
}
