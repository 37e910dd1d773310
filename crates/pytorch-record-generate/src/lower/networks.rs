//! Products, attention and norms.

use super::Rule::{By, Code};
use super::op::{Op, Operand, option};
use super::{IN_TRAINING, Lowered, Row};
use crate::code::{binary, list};
use crate::graph::{Arg, Expr, Kind};

pub const ROWS: &[Row] = &[
    ("linear", By(linear)),
    (
        "bilinear",
        Code("ops::bilinear({input1}, {input2}, {weight}, {bias:option})"),
    ),
    ("matmul", By(|op| matmul(op, "self", "other"))),
    ("mm bmm", By(|op| matmul(op, "self", "mat2"))),
    ("mv", By(|op| matmul(op, "self", "vec"))),
    ("vdot", By(|op| matmul(op, "self", "other"))),
    ("inner", By(|op| contraction(op, vec![-1], vec![-1]))),
    (
        "tensordot",
        By(|op| {
            contraction(
                op,
                op.arg("dims_self").ints().unwrap_or_default(),
                op.arg("dims_other").ints().unwrap_or_default(),
            )
        }),
    ),
    (
        "trace",
        Code("ops::diagonal::<1, _, _>({self}, 0, [0, 1]).sum()"),
    ),
    ("cross", By(cross)),
    ("dot", By(|op| matmul(op, "self", "tensor"))),
    ("addmm", By(|op| added_product(op, "mat1", "mat2"))),
    ("baddbmm", By(|op| added_product(op, "batch1", "batch2"))),
    (
        "outer",
        Code("{self:kind}.unsqueeze_dim::<2>(1) * {vec2:kind}.unsqueeze_dim(0)"),
    ),
    (
        "linalg_cross",
        Code("{self:out}.cross({other:out}, {dim:dim=-1})"),
    ),
    (
        "transformers.grouped_mm_fallback.default",
        Code("ops::grouped_matmul({input}, {weight}, {offs})"),
    ),
    ("einsum", By(einsum)),
    ("scaled_dot_product_attention", By(attention)),
    ("layer_norm", By(layer_norm)),
    ("rms_norm", By(rms_norm)),
    (
        "group_norm",
        By(|op| {
            per_channel(
                op,
                op.fill("ops::group_norm({input}, {num_groups:usize}, {eps:f64=1e-5})")?,
            )
        }),
    ),
    ("batch_norm", By(|op| channel_norm(op, "training", 0))),
    (
        "instance_norm",
        By(|op| channel_norm(op, "use_input_stats", 2)),
    ),
    ("_weight_norm", By(weight_norm)),
    ("dropout", By(dropout)),
];

fn linear(op: &Op<'_>) -> Lowered {
    match op.tensor("weight")?.shape.len() {
        2 => op.fill("ops::linear({input}, {weight}, {bias:option})"),
        _ => Err("its weight must be a matrix".into()),
    }
}

/// A vector is a row on the left and a column on the right, and that dimension is dropped again.
fn matmul(op: &Op<'_>, left: &str, right: &str) -> Lowered {
    let (left, mut right) = (op.tensor(left)?, op.tensor(right)?);
    if left.rank() > 2 && right.rank() == 2 && left.kind == Kind::Float {
        return Ok(format!("ops::matmul({left}, {right})"));
    }
    let rank = left.rank().max(right.rank()).max(2);
    let mut dropped = Vec::from_iter((left.rank() == 1).then_some(rank - 2));
    if right.rank() == 1 {
        dropped.push(rank - 1);
        right = Operand {
            shape: [&right.shape[..], &[Expr::Int(1)]].concat().into(),
            ..right.then("unsqueeze_dim::<2>(1)")
        };
    }
    Ok(left
        .raised(rank)
        .then(&format!("matmul({})", right.raised(rank)))
        .without(&dropped))
}

fn added_product(op: &Op<'_>, left: &str, right: &str) -> Lowered {
    let scaled = |code: String, factor: &str| match op.arg(factor).number() {
        Some(1.0) => Ok(code),
        _ if op.has(factor) => op
            .scalar(op.arg(factor), op.output.kind, factor)
            .map(|factor| binary(&code, "*", &factor)),
        _ => Ok(code),
    };
    let (product, addend) = (
        scaled(matmul(op, left, right)?, "alpha")?,
        scaled(op.like_output("self")?.code, "beta")?,
    );
    // With a factor of 0, not even a NaN counts.
    Ok(if op.arg("beta").number() == Some(0.0) {
        product
    } else {
        binary(&product, "+", &addend)
    })
}

fn einsum(op: &Op<'_>) -> Lowered {
    op.ignore(&["path"]);
    let equation = op.text("equation", "").replace(' ', "");
    let operands = op
        .tensors("tensors")?
        .into_iter()
        .map(|operand| operand.to(op.output.kind).call("into()"));
    Ok(format!(
        "{}::einsum({equation:?}, [{}])",
        op.fill("{TENSOR}")?,
        list(operands)
    ))
}

/// Sums over pairs of dimensions, and keeps the others in their order.
fn contraction(op: &Op<'_>, left_dims: Vec<i64>, right_dims: Vec<i64>) -> Lowered {
    let (left, right) = (op.tensor("self")?, op.tensor("other")?);
    let mut letters = ('a'..='z').chain('A'..='Z');
    let [left_labels, mut right_labels] =
        [&left, &right].map(|side| Vec::from_iter(letters.by_ref().take(side.shape.len())));
    for (&one, &other) in left_dims.iter().zip(&right_dims) {
        let shared = left_labels
            .get(op.axis(one, left.shape.len())?)
            .zip(right_labels.get_mut(op.axis(other, right.shape.len())?));
        shared
            .map(|(label, place)| *place = *label)
            .ok_or("it contracts a scalar")?;
    }
    let kept: String = left_labels
        .iter()
        .chain(&right_labels)
        .filter(|label| left_labels.contains(label) != right_labels.contains(label))
        .collect();
    let equation = format!(
        "{},{}->{kept}",
        String::from_iter(&left_labels),
        String::from_iter(&right_labels)
    );
    op.fill(&format!(
        "{{TENSOR}}::einsum({equation:?}, [{{self}}.into(), {{other}}.into()])"
    ))
}

/// By default it takes the first dimension of size 3.
fn cross(op: &Op<'_>) -> Lowered {
    let first = op
        .output
        .shape
        .iter()
        .position(|size| *size == Expr::Int(3))
        .unwrap_or(0);
    op.fill(&format!(
        "{{self:out}}.cross({{other:out}}, {{dim:dim={first}}})"
    ))
}

fn attention(op: &Op<'_>) -> Lowered {
    // The numbers of heads show whether they are grouped.
    op.ignore(&["enable_gqa"]);
    if op.flag("dropout_p", false) {
        return Err(IN_TRAINING.into());
    }
    let mask = match (
        op.optional("attn_mask")
            .map(|mask| mask.raised(op.output.rank())),
        op.flag("is_causal", false),
    ) {
        (None, false) => "None".into(),
        (None, true) => "Causal".into(),
        (Some(mask), false) if mask.kind == Kind::Bool => format!("Visible({mask})"),
        (Some(mask), false) => format!("Bias({mask})"),
        (Some(_), true) => return Err("it has a mask and is causal too".into()),
    };
    let usual = op
        .subject()?
        .shape
        .last()
        .and_then(Expr::constant)
        .map(|width| (width as f64).powf(-0.5));
    let is_usual = op
        .arg("scale")
        .number()
        .zip(usual)
        .is_some_and(|(given, usual)| (given - usual).abs() < 1e-12);
    let scale = if op.has("scale") && !is_usual {
        op.fill("Some({scale:f64})")?
    } else {
        "None".into()
    };
    Ok(format!(
        "ops::attention({}, ops::Mask::{mask}, {scale})",
        op.fill("{query:out}, {key:out}, {value:out}")?
    ))
}

/// The dimensions that `normalized_shape` covers.
fn last_dims(op: &Op<'_>) -> String {
    let rank = op.output.rank();
    list(rank.saturating_sub(op.arg("normalized_shape").items().len())..rank)
}

fn affine(op: &Op<'_>, mut code: String, shaped: impl Fn(Operand) -> String) -> String {
    for (name, operator) in [("weight", "*"), ("bias", "+")] {
        if let Some(tensor) = op.optional(name) {
            code = binary(&code, operator, &shaped(tensor));
        }
    }
    code
}

fn layer_norm(op: &Op<'_>) -> Lowered {
    let (dims, epsilon) = (last_dims(op), op.fill("{eps:f64=1e-5}")?);
    Ok(
        match op.optional("weight").filter(|weight| weight.rank() == 1) {
            Some(weight) => format!(
                "module::layer_norm({}, {weight}, {}, {epsilon})",
                op.subject()?,
                option(op.optional("bias"))
            ),
            None => affine(
                op,
                format!("ops::standardize({}, &[{dims}], {epsilon})", op.subject()?),
                |tensor| tensor.raised(op.output.rank()).code,
            ),
        },
    )
}

fn rms_norm(op: &Op<'_>) -> Lowered {
    let normed = format!(
        "ops::rms_norm({}, &[{}], {})",
        op.subject()?,
        last_dims(op),
        op.fill("{eps:f64=1.1920928955078125e-7}")?
    );
    Ok(affine(op, normed, |tensor| {
        tensor.raised(op.output.rank()).code
    }))
}

fn as_channels(op: &Op<'_>, vector: &Operand) -> String {
    vector.call(&format!(
        "reshape([{}])",
        list((0..op.output.rank()).map(|dim| if dim == 1 { -1 } else { 1 }))
    ))
}

fn per_channel(op: &Op<'_>, normed: String) -> Lowered {
    Ok(affine(op, normed, |vector| as_channels(op, &vector)))
}

/// `uses_own` names the flag for the input's own statistics, which span the dimensions from `first`.
fn channel_norm(op: &Op<'_>, uses_own: &str, first: usize) -> Lowered {
    op.ignore(&["momentum"]);
    let (input, epsilon) = (op.subject()?, op.fill("{eps:f64=1e-5}")?);
    let normed = match (
        op.flag(uses_own, false),
        op.optional("running_mean").zip(op.optional("running_var")),
    ) {
        (true, None) => format!(
            "ops::standardize({input}, &[{}], {epsilon})",
            list((first..input.rank()).filter(|&dim| dim != 1))
        ),
        (false, Some((mean, variance))) => {
            let centred = binary(&input.code, "-", &as_channels(op, &mean));
            binary(
                &centred,
                "/",
                &format!("({} + {epsilon}).sqrt()", as_channels(op, &variance)),
            )
        }
        _ => return Err(IN_TRAINING.into()),
    };
    per_channel(op, normed)
}

fn weight_norm(op: &Op<'_>) -> Lowered {
    // To torch, -1 means one norm for the whole tensor.
    let kept = if *op.arg("dim") == Arg::Int(-1) {
        None
    } else {
        Some(op.dim("dim", 0)?)
    };
    let dims = list((0..op.output.rank()).filter(|&dim| Some(dim) != kept));
    op.fill(&format!(
        "{{v}} * ({{g:out}} / ops::norm({{v}}, &[{dims}], 2.0))"
    ))
}

fn dropout(op: &Op<'_>) -> Lowered {
    op.ignore(&["p"]);
    if op.flag("train", false) {
        Err(IN_TRAINING.into())
    } else {
        Ok(op.subject()?.code)
    }
}
