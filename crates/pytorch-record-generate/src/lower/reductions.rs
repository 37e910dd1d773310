//! Sums, extremes and orders along dimensions.

use super::Rule::{By, Code, Each};
use super::op::{Op, Operand};
use super::{Lowered, Row};
use crate::code::{binary, float_hole, list, tuple};
use crate::graph::Kind;

pub const ROWS: &[Row] = &[
    (
        "sum mean prod",
        By(|op| reduce(op, op.subject()?.to(op.output.kind), op.name())),
    ),
    ("amax", By(|op| reduce(op, op.subject()?.numeric(), "max"))),
    ("amin", By(|op| reduce(op, op.subject()?.numeric(), "min"))),
    ("max min", By(extreme)),
    ("argmax argmin", By(position)),
    ("any all", By(truth)),
    (
        "count_nonzero",
        By(|op| reduce(op, op.subject()?.to(Kind::Bool).to(Kind::Int), "sum")),
    ),
    ("logsumexp", By(|op| with_helper(op, "logsumexp", ""))),
    ("var", By(variance)),
    ("std", By(|op| Ok(variance(op)? + ".sqrt()"))),
    (
        "var_mean",
        By(|op| {
            Ok(tuple(vec![
                variance(op)?,
                reduce(op, op.subject()?, "mean")?,
            ]))
        }),
    ),
    (
        "std_mean",
        By(|op| {
            Ok(tuple(vec![
                variance(op)? + ".sqrt()",
                reduce(op, op.subject()?, "mean")?,
            ]))
        }),
    ),
    ("linalg_vector_norm linalg_norm", By(norm)),
    ("cumsum", Code("{self:kind}.cumsum({dim:dim})")),
    ("cumprod", Code("{self:kind}.cumprod({dim:dim})")),
    ("cummax", Each(&["{self}.cummax({dim:dim})"])),
    ("cummin", Each(&["{self}.cummin({dim:dim})"])),
    ("diff", By(diff)),
    ("sort argsort", By(sort)),
    ("topk", By(top)),
    ("cosine_similarity", By(cosine_similarity)),
    ("pairwise_distance", By(pair_distance)),
    ("cdist", By(distances)),
    ("histc", By(histogram)),
    ("searchsorted", By(search)),
    (
        "isin",
        Code("ops::is_in({elements:float}, {test_elements:float}.reshape([-1]))"),
    ),
    ("median", By(median)),
    (
        "aminmax",
        By(|op| {
            Ok(tuple(vec![
                reduce(op, op.subject()?, "min")?,
                reduce(op, op.subject()?, "max")?,
            ]))
        }),
    ),
    (
        "bucketize",
        Code("ops::bucketize({self:float}, {boundaries:float}, {right:flag=0})"),
    ),
];

/// Burn keeps the dimensions that it reduces.
fn finish(op: &Op<'_>, kept: &Operand, dims: &[usize]) -> String {
    let mut dims = dims.to_vec();
    dims.sort_unstable();
    if op.flag("keepdim", false) {
        kept.code.clone()
    } else {
        kept.without(&dims)
    }
}

fn reduce(op: &Op<'_>, input: Operand, method: &str) -> Lowered {
    let dims = op.dims("dim")?;
    let code = match &dims[..] {
        _ if !op.flag("keepdim", false) && op.output.shape.is_empty() => {
            input.call(&format!("{method}()"))
        }
        [dim] => finish(op, &input.then(&format!("{method}_dim({dim})")), &dims),
        _ => finish(
            op,
            &input.then(&format!("{method}_dims(&[{}])", list(&dims))),
            &dims,
        ),
    };
    Ok(op.of_kind(code, input.kind))
}

fn with_helper(op: &Op<'_>, helper: &str, more: &str) -> Lowered {
    let (input, dims) = (op.subject()?.to(Kind::Float), op.dims("dim")?);
    let code = format!("ops::{helper}({input}, &[{}]{more})", list(&dims));
    Ok(finish(op, &Operand { code, ..input }, &dims))
}

fn extreme(op: &Op<'_>) -> Lowered {
    if op.has("other") {
        let kind = op.output.kind.max(Kind::Int);
        let pair = op.broadcast("self", kind)?.call(&format!(
            "{}_pair({})",
            op.name(),
            op.broadcast("other", kind)?
        ));
        return Ok(op.of_kind(pair, kind));
    }
    let values = reduce(op, op.subject()?.numeric(), op.name())?;
    Ok(if op.node.outputs.len() == 1 {
        values
    } else {
        tuple(vec![values, position(op)?])
    })
}

fn position(op: &Op<'_>) -> Lowered {
    let (input, method) = (
        op.subject()?.numeric(),
        format!("arg{}", op.name().trim_start_matches("arg")),
    );
    if !op.has("dim") {
        op.ignore(&["keepdim"]);
        let code = indices(&input, &format!("reshape([-1]).{method}(0)"));
        return Ok(Operand {
            code,
            shape: [].into(),
            ..input
        }
        .raised(op.output.rank())
        .code);
    }
    let dim = op.dim("dim", 0)?;
    Ok(finish(
        op,
        &Operand {
            code: indices(&input, &format!("{method}({dim})")),
            ..input
        },
        &[dim],
    ))
}

/// Burn gives indices into integers in 64 bits, whatever the device's type for them.
fn indices(input: &Operand, call: &str) -> String {
    if input.kind == Kind::Float {
        input.call(call)
    } else {
        format!("ops::as_device_int({})", input.call(call))
    }
}

fn truth(op: &Op<'_>) -> Lowered {
    let (input, dims) = (op.subject()?.to(Kind::Bool), op.dims("dim")?);
    let kept = dims.iter().fold(input, |kept, dim| {
        kept.then(&format!("{}_dim({dim})", op.name()))
    });
    Ok(op.of_kind(finish(op, &kept, &dims), Kind::Bool))
}

fn variance(op: &Op<'_>) -> Lowered {
    let correction = op
        .arg("correction")
        .number()
        .unwrap_or(u8::from(op.flag("unbiased", true)).into());
    with_helper(
        op,
        "variance",
        &format!(", {}", float_hole("correction", correction)),
    )
}

fn norm(op: &Op<'_>) -> Lowered {
    if op.name() == "linalg_norm" && op.has("ord") && op.dims("dim")?.len() > 1 {
        return Err("matrix norms are not supported".into());
    }
    with_helper(op, "norm", &op.fill(", {ord:f64=2}")?)
}

fn diff(op: &Op<'_>) -> Lowered {
    let dim = op.dim("dim", -1)?;
    let parts: Vec<_> = ["prepend", "self", "append"]
        .iter()
        .filter_map(|name| op.optional(name))
        .map(|part| part.to(op.output.kind).numeric())
        .collect();
    let kind = parts.first().ok_or("it needs a tensor")?.kind;
    let whole = if parts.len() == 1 {
        list(parts)
    } else {
        format!("Tensor::cat(vec![{}], {dim})", list(parts))
    };
    Ok(op.of_kind(
        format!("ops::diff({whole}, {dim}, {})", op.fill("{n:usize=1}")?),
        kind,
    ))
}

fn order(op: &Op<'_>, is_descending: bool) -> Lowered {
    let method = if is_descending {
        "argsort_descending"
    } else {
        "argsort"
    };
    Ok(indices(
        &op.subject()?.numeric(),
        &format!("{method}({})", op.dim("dim", -1)?),
    ))
}

fn sort(op: &Op<'_>) -> Lowered {
    if op.flag("stable", false) {
        return Err("Burn has no stable sort".into());
    }
    let is_descending = op.flag("descending", false);
    if op.name() == "argsort" {
        order(op, is_descending)
    } else {
        ordered(op, is_descending, "")
    }
}

/// The values and, if they are wanted, the indices. `cut` follows each.
fn ordered(op: &Op<'_>, is_descending: bool, cut: &str) -> Lowered {
    let method = if is_descending {
        "sort_descending"
    } else {
        "sort"
    };
    let values = op.fill(&format!("{{self}}.{method}({{dim:dim=-1}})"))? + cut;
    Ok(if op.node.outputs.len() == 1 {
        values
    } else {
        tuple(vec![values, order(op, is_descending)? + cut])
    })
}

fn top(op: &Op<'_>) -> Lowered {
    op.ignore(&["sorted"]);
    match (
        op.flag("largest", true),
        op.node.outputs.len(),
        op.output.kind,
    ) {
        (true, 1, _) => op.fill("{self}.topk({k:usize}, {dim:dim=-1})"),
        (true, _, Kind::Float) => op.fill("{self}.topk_with_indices({k:usize}, {dim:dim=-1})"),
        (is_descending, ..) => ordered(
            op,
            is_descending,
            &op.fill(".narrow({dim:dim=-1}, 0, {k:usize})")?,
        ),
    }
}

fn cosine_similarity(op: &Op<'_>) -> Lowered {
    let [left, right] = [op.tensor("x1")?, op.tensor("x2")?];
    let rank = left.rank().max(right.rank());
    let (dim, epsilon) = (
        op.axis(op.constant("dim", 1)?, rank)?,
        op.fill("{eps:f64=1e-8}")?,
    );
    let [left, right] = [left, right].map(|side| side.to(Kind::Float).raised(rank));
    let unit = |side: &Operand| {
        binary(
            &side.code,
            "/",
            &format!("ops::norm({side}, &[{dim}], 2.0).clamp_min({epsilon})"),
        )
    };
    let products = Operand {
        code: binary(&unit(&left), "*", &unit(&right)),
        ..left
    };
    Ok(products.then(&format!("sum_dim({dim})")).without(&[dim]))
}

fn distances(op: &Op<'_>) -> Lowered {
    op.ignore(&["compute_mode"]);
    let (rank, wider) = (op.output.rank(), op.output.rank() + 1);
    let pairs = op.fill(&format!(
        "{{x1:out}}.unsqueeze_dim::<{wider}>(-2) - {{x2:out}}.unsqueeze_dim(-3)"
    ))?;
    Ok(format!(
        "ops::norm({pairs}, &[{rank}], {}).squeeze_dim::<{rank}>({rank})",
        op.fill("{p:f64=2}")?
    ))
}

fn pair_distance(op: &Op<'_>) -> Lowered {
    let [left, right] = [op.tensor("x1")?, op.tensor("x2")?];
    let rank = left.rank().max(right.rank());
    let [left, right] = [left, right].map(|side| side.raised(rank));
    let code = format!(
        "ops::norm({} + {}, &[{}], {})",
        binary(&left.code, "-", &right.code),
        op.fill("{eps:f64=1e-6}")?,
        rank - 1,
        op.fill("{p:f64=2}")?
    );
    Ok(finish(op, &Operand { code, ..left }, &[rank - 1]))
}

fn histogram(op: &Op<'_>) -> Lowered {
    if op.arg("min").number().unwrap_or(0.0) == op.arg("max").number().unwrap_or(0.0) {
        return Err("it takes its range from a tensor's values".into());
    }
    let counts =
        op.fill("ops::histogram({self:float}, {bins:usize=100}, {min:f64=0}, {max:f64=0})")?;
    Ok(op.of_kind(counts, Kind::Int))
}

fn search(op: &Op<'_>) -> Lowered {
    if op.subject()?.rank() != 1 {
        return Err("only one sorted sequence is supported".into());
    }
    op.ignore(&["out_int32"]);
    op.fill("ops::bucketize({self:float}, {sorted_sequence:float}, {right:flag=0})")
}

fn median(op: &Op<'_>) -> Lowered {
    match (op.node.outputs.len(), op.has("dim")) {
        (1, false) => op.fill("ops::median({self}.reshape([-1]), 0)"),
        (1, true) => {
            let dim = op.dim("dim", 0)?;
            Ok(finish(
                op,
                &Operand {
                    code: op.fill("ops::median({self}, {dim:dim})")?,
                    ..op.subject()?
                },
                &[dim],
            ))
        }
        _ => Err("only its values are supported".into()),
    }
}
