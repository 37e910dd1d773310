//! Operations on the elements of several tensors, with torch's broadcasting and promotion.

use super::Rule::{By, Code};
use super::op::Op;
use super::{Lowered, Row};
use crate::code::{between, binary, tuple};
use crate::graph::Kind;

pub const ROWS: &[Row] = &[
    ("add", By(|op| sum(op, "self", "+", "other"))),
    ("sub", By(|op| sum(op, "self", "-", "other"))),
    ("rsub", By(|op| sum(op, "other", "-", "self"))),
    ("mul", By(product)),
    ("div", By(|op| quotient(op, op.text("rounding_mode", "")))),
    ("floor_divide", By(|op| quotient(op, "floor"))),
    ("remainder", Code("{self:out}.remainder({other:out})")),
    ("fmod", By(fmod)),
    ("pow", By(power)),
    ("atan2", Code("{self:out}.atan2({other:out})")),
    ("hypot", Code("{self:out}.hypot({other:out})")),
    ("maximum", Code("{self:out}.max_pair({other:out})")),
    ("minimum", Code("{self:out}.min_pair({other:out})")),
    (
        "logaddexp",
        Code(
            "{self:out}.max_pair({other:out}) + (-({self:out} - {other:out}).abs()).exp().log1p()",
        ),
    ),
    ("xlogy", Code("ops::xlogy({self:out}, {other:out})")),
    ("isclose", By(is_close)),
    (
        "lerp",
        By(|op| op.fill("{self:out} + ({end:out} - {self:out}) * {weight:out}")),
    ),
    (
        "addcmul",
        Code("{self:out} + {tensor1:out} * {tensor2:out} * {value:scalar=1}"),
    ),
    (
        "addcdiv",
        Code("{self:out} + {tensor1:out} / {tensor2:out} * {value:scalar=1}"),
    ),
    ("clamp clamp_min clamp_max", By(clamp)),
    ("eq", By(|op| compare(op, "equal"))),
    ("ne", By(|op| compare(op, "not_equal"))),
    ("lt", By(|op| compare(op, "lower"))),
    ("le", By(|op| compare(op, "lower_equal"))),
    ("gt", By(|op| compare(op, "greater"))),
    ("ge", By(|op| compare(op, "greater_equal"))),
    ("logical_not", Code("!{self:bool}")),
    ("logical_and", Code("{self:mask} & {other:mask}")),
    ("logical_or", Code("{self:mask} | {other:mask}")),
    ("logical_xor", Code("{self:mask} ^ {other:mask}")),
    (
        "bitwise_not",
        By(|op| {
            op.fill(if op.output.kind == Kind::Bool {
                "!{self}"
            } else {
                "{self}.bitwise_not()"
            })
        }),
    ),
    ("__and__ bitwise_and", By(|op| bitwise(op, "&", "and"))),
    ("__or__ bitwise_or", By(|op| bitwise(op, "|", "or"))),
    ("__xor__ bitwise_xor", By(|op| bitwise(op, "^", "xor"))),
    (
        "__lshift__ bitwise_left_shift",
        Code("{self:out}.bitwise_left_shift({other:out})"),
    ),
    (
        "__rshift__ bitwise_right_shift",
        Code("{self:out}.bitwise_right_shift({other:out})"),
    ),
    ("where", By(choose)),
    ("masked_fill", By(masked_fill)),
];

/// A number stays one, since Burn's operators take it on the right.
fn right_side(op: &Op<'_>, name: &str, role: &str) -> Lowered {
    match op.optional(name) {
        Some(_) => Ok(op.like_output(name)?.code),
        None => op.scalar(op.arg(name), op.output.kind, role),
    }
}

fn sum(op: &Op<'_>, left: &str, operator: &str, right: &str) -> Lowered {
    if op.output.kind == Kind::Bool {
        return op.fill("{self:mask} | {other:mask}");
    }
    let mut term = right_side(op, right, "offset")?;
    if op.has("alpha") {
        term = binary(&term, "*", &op.fill("{alpha:scalar}")?);
    }
    Ok(match op.optional(left) {
        None if operator == "-" => binary(
            &format!("-{}", between("-", &term, "")),
            "+",
            &right_side(op, left, "offset")?,
        ),
        _ => binary(&op.like_output(left)?.code, operator, &term),
    })
}

fn product(op: &Op<'_>) -> Lowered {
    match op.output.kind {
        Kind::Bool => op.fill("{self:mask} & {other:mask}"),
        _ => Ok(binary(
            &op.like_output("self")?.code,
            "*",
            &right_side(op, "other", "scale")?,
        )),
    }
}

fn quotient(op: &Op<'_>, rounding: &str) -> Lowered {
    let plain = binary(
        &op.like_output("self")?.code,
        "/",
        &right_side(op, "other", "divisor")?,
    );
    match (rounding, op.output.kind) {
        ("", _) | ("trunc", Kind::Int) => Ok(plain),
        ("trunc", _) => Ok(format!("({plain}).trunc()")),
        (_, Kind::Int) => op.fill("ops::floor_divide({self:out}, {other:out})"),
        // As torch does, so that 1 // 0.1 is 9.
        _ => op.fill("ops::floor_divide({self:out}, {other:out}).round()"),
    }
}

fn fmod(op: &Op<'_>) -> Lowered {
    match op.output.kind {
        Kind::Float => op.fill("{self:out}.fmod({other:out})"),
        _ => op.fill("{self:out} - {self:out} / {other:out} * {other:out}"),
    }
}

fn power(op: &Op<'_>) -> Lowered {
    let is_tensor = op.optional("exponent").is_some();
    op.fill(match (op.arg("exponent").number(), op.output.kind) {
        (Some(2.0), _) => "{self:out}.square()",
        (Some(0.5), _) => "{self:out}.sqrt()",
        (_, Kind::Float) if is_tensor => "{self:out}.powf({exponent:out})",
        (_, Kind::Float) => "{self:out}.powf_scalar({exponent:f64})",
        _ if is_tensor => "{self:out}.powi({exponent:out})",
        _ => "{self:out}.powi_scalar({exponent:i64})",
    })
}

fn clamp(op: &Op<'_>) -> Lowered {
    let mut result = op.like_output("self")?;
    for (bound, with_tensor) in [("min", "max_pair"), ("max", "min_pair")]
        .into_iter()
        .filter(|(bound, _)| op.has(bound))
    {
        let method = if op.optional(bound).is_some() {
            with_tensor.into()
        } else {
            format!("clamp_{bound}")
        };
        result = result.then(&format!("{method}({})", right_side(op, bound, bound)?));
    }
    Ok(result.code)
}

fn compare(op: &Op<'_>, method: &str) -> Lowered {
    let kind = op.kind_of("self").max(op.kind_of("other")).max(Kind::Int);
    let call = match op.optional("other") {
        Some(_) => format!("{method}({})", op.broadcast("other", kind)?),
        None => format!(
            "{method}_elem({})",
            op.scalar(op.arg("other"), kind, "threshold")?
        ),
    };
    Ok(op.broadcast("self", kind)?.call(&call))
}

fn bitwise(op: &Op<'_>, operator: &str, name: &str) -> Lowered {
    let (left, right) = (op.like_output("self")?, op.like_output("other")?);
    Ok(match op.output.kind {
        Kind::Bool => binary(&left.code, operator, &right.code),
        _ => left.call(&format!("bitwise_{name}({right})")),
    })
}

/// With only a condition, it gives the indices along each dimension at which that holds.
fn positions(op: &Op<'_>) -> Lowered {
    let condition = op.subject()?.to(Kind::Bool);
    let along = |dim| format!("ops::where_true(0, {condition}).remove({dim}).1");
    Ok(tuple((0..op.node.outputs.len()).map(along).collect()))
}

fn choose(op: &Op<'_>) -> Lowered {
    if !op.has("other") {
        return positions(op);
    }
    let is_whole = |name| {
        op.optional(name)
            .is_some_and(|tensor| tensor.shape == op.output.shape)
    };
    op.fill(match (op.optional("self"), op.optional("other")) {
        (_, None) if is_whole("self") => "{self:out}.mask_fill(!{condition:mask}, {other:scalar})",
        (None, _) if is_whole("other") => "{other:out}.mask_fill({condition:mask}, {self:scalar})",
        _ => "ops::choose({condition:mask}, {self:out}, {other:out})",
    })
}

fn masked_fill(op: &Op<'_>) -> Lowered {
    let is_plain = op.optional("value").is_none() && op.subject()?.shape == op.output.shape;
    op.fill(match is_plain {
        true => "{self}.mask_fill({mask:mask}, {value:scalar})",
        false => "ops::choose({mask:mask}, {value:out}, {self:out})",
    })
}

fn is_close(op: &Op<'_>) -> Lowered {
    let tolerances = op.fill("Some({rtol:f64=1e-5}), Some({atol:f64=1e-8})")?;
    Ok(op.broadcast("self", Kind::Float)?.call(&format!(
        "is_close({}, {tolerances})",
        op.broadcast("other", Kind::Float)?
    )))
}
