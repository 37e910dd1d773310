//! New tensors.

use super::Rule::{By, Code};
use super::op::Op;
use super::{Lowered, Row};
use crate::code::{binary, list};
use crate::graph::{Arg, Kind};

pub const ROWS: &[Row] = &[
    ("zeros empty", By(|op| filled(op, "zeros", ""))),
    ("ones", By(|op| filled(op, "ones", ""))),
    (
        "full",
        By(|op| filled(op, "full", &op.fill("{fill_value:scalar}, ")?)),
    ),
    (
        "scalar_tensor",
        Code("{TENSOR}::full([1], {s:scalar}, {DEVICE})"),
    ),
    ("zeros_like empty_like", By(|op| like(op, "zeros", ""))),
    ("ones_like", By(|op| like(op, "ones", ""))),
    (
        "full_like",
        By(|op| like(op, "full", &op.fill("{fill_value:scalar}")?)),
    ),
    ("fill", By(fill)),
    ("copy", By(|op| spread(op, "src"))),
    ("arange", By(arange)),
    ("linspace", By(linspace)),
    ("eye", By(eye)),
    ("one_hot", By(one_hot)),
    ("tril", By(|op| triangle(op, "tril"))),
    ("triu", By(|op| triangle(op, "triu"))),
];

fn filled(op: &Op<'_>, function: &str, value: &str) -> Lowered {
    let sizes = op
        .arg("size")
        .items()
        .iter()
        .map(|size| op.size(&op.integer(size)?, "size"))
        .collect::<Lowered<Vec<_>>>()?;
    let shape = if sizes.is_empty() {
        "1".into()
    } else {
        list(sizes)
    };
    Ok(format!(
        "{}::{function}([{shape}], {value}{})",
        op.fill("{TENSOR}")?,
        op.device()
    ))
}

fn like(op: &Op<'_>, function: &str, value: &str) -> Lowered {
    Ok(op
        .subject()?
        .to(op.output.kind)
        .peek(&format!("{function}_like({value})")))
}

fn fill(op: &Op<'_>) -> Lowered {
    match op.optional("value") {
        Some(_) => spread(op, "value"),
        None => like(op, "full", &op.fill("{value:scalar}")?),
    }
}

/// An argument, broadcast to the shape of the first.
fn spread(op: &Op<'_>, name: &str) -> Lowered {
    let shape = op.subject()?.peek("shape()");
    Ok(op
        .like_output(name)?
        .call(&format!("expand::<{}, _>({shape})", op.output.rank())))
}

fn arange(op: &Op<'_>) -> Lowered {
    let is_of_integers = ["start", "end", "step"]
        .iter()
        .all(|name| op.kind_of(name) != Kind::Float);
    let range = match op.arg("step") {
        Arg::None | Arg::Int(1) if is_of_integers => {
            "Tensor::<1, Int>::arange({start:i64=0}..{end:i64}, {DEVICE})"
        }
        Arg::Int(2..) if is_of_integers => {
            "Tensor::<1, Int>::arange_step({start:i64=0}..{end:i64}, {step:usize}, {DEVICE})"
        }
        _ => {
            let steps = op.fill("ops::arange({start:f64=0}, {end:f64}, {step:f64=1}, {DEVICE})")?;
            return Ok(if op.output.kind == Kind::Float {
                steps
            } else {
                steps + ".int()"
            });
        }
    };
    Ok(op.fill(range)?
        + if op.output.kind == Kind::Float {
            ".float()"
        } else {
            ""
        })
}

fn linspace(op: &Op<'_>) -> Lowered {
    let steps = op.fill("ops::linspace({start:f64}, {end:f64}, {steps:usize}, {DEVICE})")?;
    Ok(if op.output.kind == Kind::Float {
        steps
    } else {
        steps + ".int()"
    })
}

fn eye(op: &Op<'_>) -> Lowered {
    op.ignore(&["n", "m"]);
    let off_diagonal = op.fill("Tensor::<2, Bool>::diag_mask({SHAPE}, 0, {DEVICE})")?;
    Ok(op.of_kind(format!("{off_diagonal}.bool_not()"), Kind::Bool))
}

fn one_hot(op: &Op<'_>) -> Lowered {
    if op.constant("num_classes", -1)? < 0 {
        return Err("it takes the number of classes from a tensor's values".into());
    }
    let (input, rank) = (op.subject()?, op.output.rank());
    let column = if input.shape.is_empty() {
        input.code
    } else {
        input.call(&format!("unsqueeze_dim::<{rank}>({})", rank - 1))
    };
    let classes =
        op.fill("Tensor::<1, Int>::arange(0..{num_classes:i64}, {DEVICE}).unsqueeze()")?;
    Ok(format!(
        "({}).equal_elem(0).int()",
        binary(&column, "-", &classes)
    ))
}

fn triangle(op: &Op<'_>, method: &str) -> Lowered {
    let input = op.subject()?.numeric();
    Ok(op.of_kind(
        input.call(&format!("{method}({})", op.fill("{diagonal:i64=0}")?)),
        input.kind,
    ))
}
