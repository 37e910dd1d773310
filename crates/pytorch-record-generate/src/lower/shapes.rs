//! The same elements in another shape or order.

use super::Rule::{By, Code};
use super::op::{Op, Operand};
use super::{Lowered, Row};
use crate::code::{hole, list, tuple};
use crate::graph::{Arg, Expr, Func};

pub const ROWS: &[Row] = &[
    ("view reshape", By(reshape)),
    ("view_as reshape_as", By(|op| like_other(op, "reshape"))),
    ("expand_as", By(|op| like_other(op, "expand"))),
    ("expand", By(expand)),
    ("flatten", By(flatten)),
    ("unflatten", By(unflatten)),
    ("squeeze", By(squeeze)),
    ("unsqueeze", By(unsqueeze)),
    (
        "transpose",
        By(|op| swap(op, op.dim("dim0", 0)?, op.dim("dim1", 0)?)),
    ),
    (
        "swapaxes",
        By(|op| swap(op, op.dim("axis0", 0)?, op.dim("axis1", 0)?)),
    ),
    (
        "t mT",
        By(|op| {
            op.fill(if op.output.rank() < 2 {
                "{self}"
            } else {
                "{self}.transpose()"
            })
        }),
    ),
    (
        "numpy_T",
        By(|op| permute(op, (0..op.output.rank()).rev().collect())),
    ),
    ("permute", By(|op| permute(op, op.dims("dims")?))),
    ("movedim", By(move_dims)),
    ("flip", Code("{self}.flip([{dims:dims}])")),
    ("fliplr", Code("{self}.flip([1])")),
    ("flipud", Code("{self}.flip([0])")),
    ("roll", By(roll)),
    ("cat", By(|op| join(op, "cat", op.output.rank()))),
    ("stack", By(stack)),
    (
        "hstack",
        By(|op| join_along(op, usize::from(op.output.rank() > 1))),
    ),
    ("vstack", By(|op| join_along(op, 0))),
    ("split split_with_sizes chunk tensor_split", By(split)),
    ("repeat tile", By(repeat)),
    ("repeat_interleave", By(repeat_interleave)),
    ("meshgrid", By(meshgrid)),
    ("broadcast_tensors", By(broadcast_tensors)),
    ("rotate_half", Code("ops::rotate_half({self})")),
    (
        "pixel_shuffle",
        Code("ops::pixel_shuffle({self}, {upscale_factor:usize})"),
    ),
    (
        "pixel_unshuffle",
        Code("ops::pixel_unshuffle({self}, {downscale_factor:usize})"),
    ),
    (
        "channel_shuffle",
        Code("ops::channel_shuffle({self}, {groups:usize})"),
    ),
    ("pad constant_pad_nd", By(pad)),
];

/// The sizes that a reshape or an expansion is given. A -1 is spelt out if that is as short.
fn target(op: &Op<'_>, given: &[Expr]) -> Lowered {
    let is_plain =
        |size: &Expr| matches!(size, Expr::Int(_) | Expr::Symbol(_)) && !size.is_unknown();
    let resolved = |(given, actual): (&Expr, &Expr)| {
        if *given == Expr::Int(-1) && is_plain(actual) {
            actual.clone()
        } else {
            given.clone()
        }
    };
    let sizes: Vec<_> = given
        .iter()
        .zip(op.output.shape.iter())
        .map(resolved)
        .collect();
    let splits_heads =
        op.subject()?.rank() == 3 && matches!(sizes[..], [_, _, Expr::Int(_), Expr::Int(_)]);
    let role = |dim: usize| {
        if splits_heads {
            ["size", "size", "heads", "head_dim"][dim]
        } else {
            "size"
        }
    };
    let is_signed = sizes.contains(&Expr::Int(-1));
    let spell = |(dim, size): (usize, &Expr)| match size {
        Expr::Int(len) if is_signed => Ok(hole("i64", role(dim), len)),
        _ if is_signed => Ok(op.size(size, "")? + " as i64"),
        _ => op.size(size, role(dim)),
    };
    let sizes = sizes
        .iter()
        .enumerate()
        .map(spell)
        .collect::<Lowered<Vec<_>>>()?;
    Ok(if sizes.is_empty() {
        "[1]".into()
    } else {
        format!("[{}]", list(sizes))
    })
}

fn given_sizes(op: &Op<'_>, name: &str) -> Lowered<Vec<Expr>> {
    op.arg(name)
        .items()
        .iter()
        .map(|size| op.integer(size))
        .collect()
}

fn reshape(op: &Op<'_>) -> Lowered {
    if *op.node.arg("dtype") != Arg::None {
        return Err("Burn cannot read a tensor's bytes as another dtype".into());
    }
    let sizes = given_sizes(op, if op.has("size") { "size" } else { "shape" })?;
    Ok(op
        .subject()?
        .call(&format!("reshape({})", target(op, &sizes)?)))
}

fn expand(op: &Op<'_>) -> Lowered {
    Ok(op.subject()?.call(&format!(
        "expand({})",
        target(op, &given_sizes(op, "size")?)?
    )))
}

fn like_other(op: &Op<'_>, method: &str) -> Lowered {
    let shape = op.tensor("other")?.peek("shape()");
    Ok(op
        .subject()?
        .call(&format!("{method}::<{}, _>({shape})", op.output.rank())))
}

fn flatten(op: &Op<'_>) -> Lowered {
    op.fill("{self}.flatten::<{RANK}>({start_dim:dim=0}, {end_dim:dim=-1})")
}

fn unflatten(op: &Op<'_>) -> Lowered {
    let (input, dim) = (op.subject()?, op.dim("dim", 0)?);
    let sizes = [
        &input.shape[..dim],
        &given_sizes(op, "sizes")?,
        input.shape.get(dim + 1..).unwrap_or_default(),
    ]
    .concat();
    Ok(input.call(&format!("reshape({})", target(op, &sizes)?)))
}

fn squeeze(op: &Op<'_>) -> Lowered {
    let (input, mut dims) = (op.subject()?, op.dims("dim")?);
    dims.retain(|&dim| input.shape.get(dim) == Some(&Expr::Int(1)));
    dims.sort_unstable();
    Ok(input.without(&dims))
}

fn unsqueeze(op: &Op<'_>) -> Lowered {
    let (input, rank) = (op.subject()?, op.output.rank());
    let dim = op.axis(op.constant("dim", 0)?, rank)?;
    Ok(if input.shape.is_empty() {
        input.code
    } else {
        input.call(&format!("unsqueeze_dim::<{rank}>({dim})"))
    })
}

fn swap(op: &Op<'_>, one: usize, other: usize) -> Lowered {
    Ok(op.subject()?.call(&format!("swap_dims({one}, {other})")))
}

fn permute(op: &Op<'_>, order: Vec<usize>) -> Lowered {
    Ok(op.subject()?.call(&format!("permute([{}])", list(order))))
}

fn move_dims(op: &Op<'_>) -> Lowered {
    let (sources, destinations) = (op.dims("source")?, op.dims("destination")?);
    let mut others = (0..op.output.rank()).filter(|dim| !sources.contains(dim));
    let source_of = |dim| match destinations
        .iter()
        .position(|&destination| destination == dim)
    {
        Some(place) => sources.get(place).copied(),
        None => others.next(),
    };
    permute(op, (0..op.output.rank()).filter_map(source_of).collect())
}

fn roll(op: &Op<'_>) -> Lowered {
    let input = op.subject()?;
    let shifts = op
        .arg("shifts")
        .items()
        .iter()
        .map(|shift| op.scalar(shift, crate::graph::Kind::Int, "shift"))
        .collect::<Lowered<Vec<_>>>()?;
    if op.arg("dims").items().is_empty() {
        let rolled = format!(
            "ops::roll({}, 0, {})",
            input.call("reshape([-1])"),
            list(shifts)
        );
        return Ok(format!(
            "{rolled}.reshape::<{}, _>({})",
            input.rank(),
            input.peek("shape()")
        ));
    }
    Ok(op
        .dims("dims")?
        .iter()
        .zip(shifts)
        .fold(input.code, |code, (dim, shift)| {
            format!("ops::roll({code}, {dim}, {shift})")
        }))
}

fn parts(op: &Op<'_>, rank: usize) -> Lowered {
    Ok(list(
        op.tensors("tensors")?
            .into_iter()
            .map(|part| part.to(op.output.kind).raised(rank)),
    ))
}

fn join(op: &Op<'_>, function: &str, part_rank: usize) -> Lowered {
    let dim = op.axis(op.constant("dim", 0)?, op.output.rank())?;
    Ok(format!(
        "Tensor::{function}(vec![{}], {dim})",
        parts(op, part_rank)?
    ))
}

fn join_along(op: &Op<'_>, dim: usize) -> Lowered {
    Ok(format!(
        "Tensor::cat(vec![{}], {dim})",
        parts(op, op.output.rank())?
    ))
}

fn stack(op: &Op<'_>) -> Lowered {
    match op.output.rank() {
        1 => join(op, "cat", 1),
        rank => join(op, &format!("stack::<{rank}>"), rank - 1),
    }
}

/// Parts whose lengths are not fixed.
fn split(op: &Op<'_>) -> Lowered {
    op.ignore(&["split_size", "split_sizes", "chunks", "sections", "indices"]);
    let (input, dim) = (op.subject()?, op.dim("dim", 0)?);
    let (mut lengths, mut parts) = (Vec::new(), Vec::new());
    for &output in &op.node.outputs {
        let length = op
            .graph
            .values
            .shape(output)
            .get(dim)
            .cloned()
            .ok_or("it splits a scalar")?;
        let start = match &lengths[..] {
            [] => Expr::Int(0),
            [only] => Expr::clone(only),
            all => Func::Add.of(all.to_vec()),
        };
        parts.push(input.call(&format!(
            "slice_dim({dim}, {0}..{0} + {1})",
            op.size(&start, "start")?,
            op.size(&length, "size")?
        )));
        if lengths.is_empty() {
            parts[0] = input.call(&format!(
                "slice_dim({dim}, ..{})",
                op.size(&length, "size")?
            ));
        }
        lengths.push(length);
    }
    Ok(tuple(parts))
}

fn repeat(op: &Op<'_>) -> Lowered {
    let rank = op.output.rank();
    let times = given_sizes(op, if op.has("dims") { "dims" } else { "repeats" })?;
    let mut result = op.subject()?.raised(rank);
    for (dim, times) in (rank.saturating_sub(times.len())..)
        .zip(&times)
        .filter(|(_, times)| **times != Expr::Int(1))
    {
        result = result.then(&format!(
            "repeat_dim({dim}, {})",
            op.size(times, "repeats")?
        ));
    }
    Ok(result.code)
}

fn repeat_interleave(op: &Op<'_>) -> Lowered {
    op.ignore(&["output_size"]);
    if op.optional("repeats").is_some() {
        return Err("its size depends on a tensor's values".into());
    }
    op.fill(match op.has("dim") {
        true => "ops::repeat_interleave({self}, {dim:dim}, {repeats:usize})",
        false => "ops::repeat_interleave({self}.reshape([-1]), 0, {repeats:usize})",
    })
}

fn meshgrid(op: &Op<'_>) -> Lowered {
    let (rank, is_xy) = (op.output.rank(), op.text("indexing", "ij") == "xy");
    let shape = op.output_shape()?;
    let grid = |(place, line): (usize, Operand)| {
        let own = if is_xy && rank > 1 && place < 2 {
            1 - place
        } else {
            place
        };
        line.call(&format!(
            "reshape([{}]).expand({shape})",
            list((0..rank).map(|dim| if dim == own { -1 } else { 1 }))
        ))
    };
    Ok(tuple(
        op.tensors("tensors")?
            .into_iter()
            .enumerate()
            .map(grid)
            .collect(),
    ))
}

fn broadcast_tensors(op: &Op<'_>) -> Lowered {
    let expand = format!("expand({})", op.output_shape()?);
    Ok(tuple(
        op.tensors("tensors")?
            .iter()
            .map(|tensor| tensor.call(&expand))
            .collect(),
    ))
}

fn pad(op: &Op<'_>) -> Lowered {
    let input = op.subject()?;
    let amounts = given_sizes(op, "pad")?;
    // Torch starts at the last dimension.
    let pair = |sides: &[Expr]| {
        format!(
            "[{}]",
            list(sides.iter().map(|side| op.number(side, "i64")))
        )
    };
    let pairs = list(amounts.chunks(2).rev().map(pair));
    let edge = match op.text("mode", "constant") {
        "constant" => {
            return Ok(format!(
                "ops::pad({input}, &[{pairs}], {})",
                op.fill("{value:scalar=0}")?
            ));
        }
        "reflect" => "Reflect",
        "replicate" => "Replicate",
        "circular" => "Circular",
        _ => return Err("its mode is not supported".into()),
    };
    op.ignore(&["value"]);
    Ok(format!(
        "ops::extend({input}, &[{pairs}], ops::Edge::{edge})"
    ))
}
