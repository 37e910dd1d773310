//! Functions of each element.

use super::Rule::{By, Code};
use super::op::Op;
use super::{Lowered, Row};
use crate::graph::Kind;

pub const ROWS: &[Row] = &[
    ("abs", Code("{self}.abs()")),
    ("neg", Code("-{self}")),
    ("sign", Code("{self}.sign()")),
    ("square", Code("{self:kind}.square()")),
    (
        "exp log log1p sqrt sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh erf deg2rad rad2deg",
        By(|op| op.fill(&format!("{{self:float}}.{}()", op.name()))),
    ),
    ("rsqrt", Code("{self:float}.sqrt().recip()")),
    ("reciprocal", Code("{self:float}.recip()")),
    (
        "exp2",
        Code("({self:float} * std::f64::consts::LN_2).exp()"),
    ),
    ("expm1", Code("ops::expm1({self:float})")),
    ("log2", Code("{self:float}.log() / std::f64::consts::LN_2")),
    (
        "log10",
        Code("{self:float}.log() / std::f64::consts::LN_10"),
    ),
    ("erfc", Code("-{self:float}.erf() + 1.0")),
    ("logit", Code("-({self:float}.recip() - 1.0).log()")),
    ("sinc", Code("ops::sinc({self:float})")),
    ("floor ceil round trunc", By(rounded)),
    ("frac", Code("{self} - {self}.trunc()")),
    ("isnan", Code("{self:float}.is_nan()")),
    ("isinf", Code("{self:float}.is_inf()")),
    ("isfinite", Code("{self:float}.is_finite()")),
    (
        "isneginf",
        Code("{self:float}.equal_elem(f64::NEG_INFINITY)"),
    ),
    ("isposinf", Code("{self:float}.equal_elem(f64::INFINITY)")),
    (
        "nan_to_num",
        Code("ops::nan_to_num({self}, {nan:f64=0}, {posinf:f64=1e39}, {neginf:f64=-1e39})"),
    ),
    (
        "detach",
        By(|op| {
            op.fill(if op.output.kind == Kind::Float {
                "{self}.detach()"
            } else {
                "{self}"
            })
        }),
    ),
    ("to _to_copy", By(cast)),
    // Activations
    (
        "relu",
        By(|op| {
            op.fill(if op.output.kind == Kind::Float {
                "activation::relu({self})"
            } else {
                "{self}.clamp_min(0)"
            })
        }),
    ),
    (
        "relu6 sigmoid silu mish selu log_sigmoid",
        By(|op| op.fill(&format!("activation::{}({{self:float}})", op.name()))),
    ),
    ("gelu", By(gelu)),
    (
        "leaky_relu",
        Code("activation::leaky_relu({self}, {negative_slope:f64=0.01})"),
    ),
    ("rrelu", By(rrelu)),
    ("prelu", Code("activation::prelu({self}, {weight})")),
    ("elu", Code("activation::elu({self}, {alpha:f64=1})")),
    ("celu", Code("activation::celu({self}, {alpha:f64=1})")),
    (
        "hardtanh",
        Code("{self}.clamp({min_val:scalar=-1}, {max_val:scalar=1})"),
    ),
    (
        "hardsigmoid",
        Code("activation::hard_sigmoid({self}, 1.0 / 6.0, 0.5)"),
    ),
    ("hardswish", Code("activation::hard_swish({self})")),
    (
        "hardshrink",
        Code("activation::hard_shrink({self}, {lambd:f64=0.5})"),
    ),
    (
        "softshrink",
        Code("activation::soft_shrink({self}, {lambd:f64=0.5})"),
    ),
    (
        "softplus",
        Code("activation::softplus_with_threshold({self}, {beta:f64=1}, {threshold:f64=20})"),
    ),
    (
        "threshold",
        Code("activation::threshold({self}, {threshold:f64}, {value:f64})"),
    ),
    ("glu", Code("activation::glu({self}, {dim:dim=-1})")),
    (
        "softmax",
        Code("activation::softmax({self:float}, {dim:dim})"),
    ),
    (
        "log_softmax",
        Code("activation::log_softmax({self:float}, {dim:dim})"),
    ),
];

fn rounded(op: &Op<'_>) -> Lowered {
    let input = op.subject()?;
    Ok(if input.kind == Kind::Float {
        input.call(&format!("{}()", op.name()))
    } else {
        input.code
    })
}

fn cast(op: &Op<'_>) -> Lowered {
    let input = op.subject()?;
    match op.output.narrow_range() {
        Some(range) if input.kind != Kind::Bool => {
            Ok(format!("ops::wrap({}, {range:?})", input.to(Kind::Int)))
        }
        _ => Ok(input.to(op.output.kind).code),
    }
}

fn gelu(op: &Op<'_>) -> Lowered {
    match op.text("approximate", "none") {
        "none" => op.fill("activation::gelu({self})"),
        _ => op.fill("activation::gelu_approximate({self})"),
    }
}

/// Outside training, its slope is the mean.
fn rrelu(op: &Op<'_>) -> Lowered {
    if op.flag("training", false) {
        return Err(super::IN_TRAINING.into());
    }
    op.fill("activation::leaky_relu({self}, ({lower:f64=0.125} + {upper:f64=0.3333333333333333}) / 2.0)")
}
