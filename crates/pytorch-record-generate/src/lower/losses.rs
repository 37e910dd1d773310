//! Losses, for a model that is given its labels.

use super::Rule::By;
use super::op::Op;
use super::{Lowered, Row};
use crate::code::receiver;

pub const ROWS: &[Row] = &[
    (
        "mse_loss",
        By(|op| reduced(op, "({self} - {target}).square()")),
    ),
    ("l1_loss", By(|op| reduced(op, "({self} - {target}).abs()"))),
    (
        "binary_cross_entropy_with_logits",
        By(|op| {
            reduced(
                op,
                "{self} - {self} * {target} - activation::log_sigmoid({self})",
            )
        }),
    ),
    (
        "cross_entropy_loss",
        By(|op| {
            likelihood(
                op,
                &format!("activation::log_softmax({{self}}, {})", class_dim(op)?),
            )
        }),
    ),
    (
        "binary_cross_entropy",
        By(|op| {
            reduced(
                op,
                "({target} - 1.0) * (-{self}).log1p().clamp_min(-100.0) - {target} * {self}.log().clamp_min(-100.0)",
            )
        }),
    ),
    (
        "smooth_l1_loss",
        By(|op| reduced(op, "ops::smooth_l1({self} - {target}, {beta:f64=1})")),
    ),
    (
        "huber_loss",
        By(|op| {
            reduced(
                op,
                "ops::smooth_l1({self} - {target}, {delta:f64=1}) * {delta:f64=1}",
            )
        }),
    ),
    ("kl_div", By(divergence)),
    ("nll_loss_nd", By(|op| likelihood(op, "{self}"))),
];

/// Torch's codes for `reduction`.
const NONE: i64 = 0;
const MEAN: i64 = 1;

fn reduced(op: &Op<'_>, each: &str) -> Lowered {
    let each = op.fill(each)?;
    Ok(match op.constant("reduction", MEAN)? {
        NONE => each,
        MEAN => receiver(&each) + ".mean()",
        _ => receiver(&each) + ".sum()",
    })
}

fn class_dim(op: &Op<'_>) -> Lowered<usize> {
    let rank = op.subject()?.shape.len();
    match rank > 1 && op.tensor("target")?.shape.len() + 1 == rank {
        true => Ok(1),
        false => Err("its target must be a batch of class numbers".into()),
    }
}

fn likelihood(op: &Op<'_>, log_probabilities: &str) -> Lowered {
    class_dim(op)?;
    let each = format!("ops::nll_loss({log_probabilities}, {{target}}, {{ignore_index:i64=-100}})");
    match op.constant("reduction", MEAN)? {
        MEAN => op.fill(&format!(
            "{each}.sum() / {{target}}.not_equal_elem({{ignore_index:i64=-100}}).float().sum()"
        )),
        _ => reduced(op, &each),
    }
}

fn divergence(op: &Op<'_>) -> Lowered {
    reduced(
        op,
        match op.flag("log_target", false) {
            true => "{target}.exp() * ({target} - {self})",
            false => "ops::xlogy({target}, {target}) - {target} * {self}",
        },
    )
}
