//! Reading and writing parts of a tensor.

use super::Rule::{By, Code};
use super::op::{Op, Operand};
use super::{Lowered, Row};
use crate::code::{between, hole, list};
use crate::graph::{Arg, Expr, Kind};

pub const ROWS: &[Row] = &[
    (
        "slice",
        By(|op| {
            Ok(op
                .subject()?
                .call(&format!("slice_dim({}, {})", op.dim("dim", 0)?, range(op)?)))
        }),
    ),
    (
        "slice_scatter",
        By(|op| {
            Ok(format!(
                "ops::assign({}, {}, {}, {})",
                op.subject()?,
                op.dim("dim", 0)?,
                range(op)?,
                op.fill("{src:kind}")?
            ))
        }),
    ),
    ("narrow", By(narrow)),
    ("select", By(select)),
    ("select_scatter", By(select_scatter)),
    (
        "diagonal",
        Code("ops::diagonal::<{RANK}, _, _>({self}, {offset:i64=0}, [{dim1:dim=0}, {dim2:dim=1}])"),
    ),
    (
        "diagonal_scatter",
        Code(
            "ops::assign_diagonal({self}, {offset:i64=0}, [{dim1:dim=0}, {dim2:dim=1}], {src:kind})",
        ),
    ),
    ("diag diag_embed", By(diag)),
    (
        "unfold",
        Code("{self}.unfold::<{RANK}, _>({dimension:dim}, {size:usize}, {step:usize})"),
    ),
    ("index_select", Code("{self}.select({dim:dim}, {index})")),
    (
        "take",
        Code("ops::index::<{RANK}, _, _, _>({self}.reshape([-1]), vec![(0, {index})])"),
    ),
    ("index", By(index)),
    ("index_put", By(index_put)),
    (
        "masked_select",
        Code("ops::index::<1, _, _, _>({self}, ops::where_true(0, {mask}.expand({self}.dims())))"),
    ),
    (
        "masked_scatter",
        Code("ops::masked_scatter({self}, {mask:mask}, {source}.reshape([-1]))"),
    ),
    ("nonzero", Code("{self:bool}.argwhere()")),
    (
        "index_add",
        Code(
            "{self}.select_assign({dim:dim}, {index}, {source} * {alpha:scalar=1}, IndexingUpdateOp::Add)",
        ),
    ),
    (
        "index_copy",
        Code("{self}.select_assign({dim:dim}, {index}, {source}, IndexingUpdateOp::Assign)"),
    ),
    (
        "index_fill",
        Code(
            "ops::index_put::<{RANK}, _, _, _, _>({self}, vec![({dim:dim}, {index})], {value:out}, IndexingUpdateOp::Assign)",
        ),
    ),
    ("gather", By(gather)),
    ("take_along_dim", By(take_along_dim)),
    ("scatter", By(|op| scatter(op, "Assign"))),
    ("scatter_add", By(|op| scatter(op, "Add"))),
    ("scatter_reduce", By(scatter_reduce)),
    ("embedding", By(embedding)),
];

/// Python's `start:end:step`.
fn range(op: &Op<'_>) -> Lowered {
    let bound = |name: &str, open: i64| match op.arg(name) {
        Arg::None => Ok(None),
        arg => op
            .integer(arg)
            .map(|bound| Some(bound).filter(|bound| *bound != Expr::Int(open))),
    };
    let bounds = [bound("start", 0)?, bound("end", i64::MAX)?];
    let is_signed = bounds
        .iter()
        .flatten()
        .any(|bound| op.may_be_negative(bound));
    let is_closed = bounds.iter().all(Option::is_some);
    let spell = |bound: &Option<Expr>, role: &str| match bound {
        None => Ok(String::new()),
        Some(Expr::Int(number)) if is_signed => Ok(hole(
            "i64",
            role,
            (*number).clamp(i32::MIN.into(), i32::MAX.into()),
        )),
        Some(Expr::Int(number)) => op.size(&Expr::Int((*number).min(i32::MAX.into())), role),
        Some(bound) if is_signed => Ok(op.number(bound, "i64")),
        Some(bound) => op.size(bound, role),
    };
    let range = format!(
        "{}..{}",
        spell(&bounds[0], "start")?,
        spell(&bounds[1], "end")?
    );
    // The macro tells clippy that `1..-1` is not empty.
    Ok(match op.constant("step", 1)? {
        1 if is_closed && (is_signed || op.output.shape.contains(&Expr::Int(0))) => {
            format!("s![{range}]")
        }
        1 => range,
        step => format!("s![{range};{step}]"),
    })
}

fn narrow(op: &Op<'_>) -> Lowered {
    op.fill(match op.may_be_negative(&op.integer(op.arg("start"))?) {
        true => "{self}.slice_dim({dim:dim}, {start:i64}..).narrow({dim:dim}, 0, {length:usize})",
        false => "{self}.narrow({dim:dim}, {start:usize}, {length:usize})",
    })
}

fn select(op: &Op<'_>) -> Lowered {
    op.fill(match op.output.shape.len() {
        0 => "{self}.slice_dim({dim:dim}, {index:i64})",
        _ => "{self}.select_dim::<{RANK}>({dim:dim}, {index:i64})",
    })
}

fn select_scatter(op: &Op<'_>) -> Lowered {
    op.fill(match op.output.shape.len() {
        1 => "ops::assign({self}, {dim:dim}, {index:i64}, {src:kind})",
        _ => "ops::assign({self}, {dim:dim}, {index:i64}, {src:kind}.unsqueeze_dim({dim:dim}))",
    })
}

fn diag(op: &Op<'_>) -> Lowered {
    let (input, rank) = (op.subject()?, op.output.rank());
    let offset = op.fill(if op.name() == "diag" {
        "{diagonal:i64=0}"
    } else {
        "{offset:i64=0}"
    })?;
    if rank < input.rank() {
        return Ok(format!(
            "ops::diagonal::<1, _, _>({input}, {offset}, [0, 1])"
        ));
    }
    let dims = [
        op.axis(op.constant("dim1", -2)?, rank)?,
        op.axis(op.constant("dim2", -1)?, rank)?,
    ];
    Ok(format!(
        "ops::assign_diagonal({}, {offset}, {dims:?}, {input})",
        op.fill("{TENSOR}::zeros({SHAPE}, {DEVICE})")?
    ))
}

/// The tensors inside `x[..]`.
struct Indices {
    /// Each with its dimension.
    code: String,
    /// Of `x[..]`.
    rank: usize,
    /// If it is all that there is, and starts at the first dimension.
    mask: Option<Operand>,
}

fn indices(op: &Op<'_>) -> Lowered<Indices> {
    let given: Vec<_> = op
        .arg("indices")
        .items()
        .iter()
        .enumerate()
        .filter_map(|(dim, index)| Some((dim, op.operand(index)?)))
        .collect();
    let whole = op.subject()?.shape.len();
    match &given[..] {
        [(dim, mask)] if mask.kind == Kind::Bool && !mask.shape.is_empty() => Ok(Indices {
            code: format!("ops::where_true({dim}, {mask})"),
            rank: (whole + 1).saturating_sub(mask.rank()),
            mask: (*dim == 0).then(|| mask.clone()),
        }),
        _ if given.is_empty() || given.iter().any(|(_, index)| index.kind != Kind::Int) => {
            Err("a mask beside other indices is not supported".into())
        }
        _ => {
            let rank = given
                .iter()
                .map(|(_, index)| index.shape.len())
                .max()
                .unwrap_or(0);
            let pairs = given
                .iter()
                .map(|(dim, index)| format!("({dim}, {})", index.clone().raised(rank)));
            Ok(Indices {
                code: format!("vec![{}]", list(pairs)),
                rank: (whole + rank).saturating_sub(given.len()).max(1),
                mask: None,
            })
        }
    }
}

fn index(op: &Op<'_>) -> Lowered {
    Ok(format!(
        "ops::index::<{}, _, _, _>({}, {})",
        op.output.rank(),
        op.subject()?,
        indices(op)?.code
    ))
}

fn index_put(op: &Op<'_>) -> Lowered {
    let (input, values, indices) = (
        op.subject()?,
        op.tensor("values")?.to(op.output.kind),
        indices(op)?,
    );
    let update = if op.flag("accumulate", false) {
        "Add"
    } else {
        "Assign"
    };
    let rank = input.rank();
    // This needs no round trip to the host.
    if let Some(mask) = indices
        .mask
        .filter(|mask| update == "Assign" && values.shape.len() + mask.rank() <= rank)
    {
        let trailing = list(mask.rank()..rank);
        let mask = if trailing.is_empty() {
            mask.code
        } else {
            mask.call(&format!("unsqueeze_dims::<{rank}>(&[{trailing}])"))
        };
        return Ok(format!(
            "ops::choose({mask}, {}, {input})",
            values.raised(rank)
        ));
    }
    Ok(format!(
        "ops::index_put::<{}, _, _, _, _>({input}, {}, {values}, IndexingUpdateOp::{update})",
        indices.rank, indices.code
    ))
}

fn gather(op: &Op<'_>) -> Lowered {
    let (input, index, dim) = (op.subject()?, op.tensor("index")?, op.dim("dim", 0)?);
    let is_whole = input
        .shape
        .iter()
        .zip(index.shape.iter())
        .enumerate()
        .all(|(axis, (all, taken))| axis == dim || all == taken);
    Ok(if is_whole {
        input.call(&format!("gather({dim}, {index})"))
    } else {
        format!("ops::gather({input}, {dim}, {index})")
    })
}

fn take_along_dim(op: &Op<'_>) -> Lowered {
    op.fill(match op.has("dim") {
        true => "ops::take_along_dim({self}, {dim:dim}, {indices})",
        false => "{self}.reshape([-1]).select(0, {indices}.reshape([-1]))",
    })
}

fn scatter(op: &Op<'_>, update: &str) -> Lowered {
    let (input, index) = (op.subject()?, op.tensor("index")?);
    let values = match op.optional("src") {
        Some(values) => values.code,
        None => format!(
            "Tensor::full({}, {})",
            index.peek("dims()"),
            op.fill("{value:scalar}, {DEVICE}")?
        ),
    };
    let values = between("", &values, "");
    Ok(format!(
        "ops::scatter({input}, {}, {index}, {values}, IndexingUpdateOp::{update})",
        op.dim("dim", 0)?
    ))
}

fn scatter_reduce(op: &Op<'_>) -> Lowered {
    match (op.text("reduce", ""), op.flag("include_self", true)) {
        ("sum", true) => scatter(op, "Add"),
        ("prod", true) => scatter(op, "Mul"),
        ("amax", true) => scatter(op, "Max"),
        ("amin", true) => scatter(op, "Min"),
        _ => Err("only sum, prod, amax and amin are supported, and with include_self".into()),
    }
}

fn embedding(op: &Op<'_>) -> Lowered {
    op.ignore(&["padding_idx", "scale_grad_by_freq"]);
    op.fill(match op.tensor("indices")?.shape.len() {
        0 => "{weight}.select(0, {indices}).squeeze_dim::<1>(0)",
        2 => "module::embedding({weight}, {indices})",
        _ => "{weight}.take::<_, {RANK}>(0, {indices})",
    })
}
