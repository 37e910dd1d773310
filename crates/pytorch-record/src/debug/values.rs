//! A tensor's values as nested lists, elided and aligned as torch prints them.

use crate::error::Result;
use crate::read::{Buffer, Reader, cast, fetch_together};
use crate::tensor::{DType, Kind, Tensor};

/// Torch's threshold.
pub const DEFAULT_LIMIT: usize = 1000;
/// Elements kept at each end of an elided dimension.
const EDGE: usize = 3;
const LINE_WIDTH: usize = 80;
const PRECISION: usize = 4;
/// Edges alone can add up to millions in a tensor of many dimensions.
const MOST_EDGE_ELEMENTS: usize = 10_000;

/// Reads only the elements that are shown.
pub fn lines(key: &str, tensor: &Tensor, limit: usize) -> Result<Vec<String>> {
    if tensor.count() == 0 {
        return Ok(vec!["[]".into()]);
    }
    let Excerpt { shown, cuts } = Excerpt::of(tensor, limit)?;
    let buffer = Reader::read_serially(&shown, shown.dtype).map_err(|error| error.within(key))?;
    let cells = spell(shown.dtype, &buffer);
    let width = cells.iter().map(String::len).max().unwrap_or(0);
    let cells: Vec<_> = cells.iter().map(|cell| format!("{cell:>width$}")).collect();
    Ok(nest(&cells, shown.shape(), &cuts, 0)
        .lines()
        .map(String::from)
        .collect())
}

/// Lets many calls of [`lines`] share one round trip to a server.
pub fn fetch_shown<'a>(tensors: impl IntoIterator<Item = &'a Tensor>, limit: usize) {
    let remote = tensors.into_iter().filter(|tensor| tensor.is_remote());
    let shown = remote
        .flat_map(|tensor| Excerpt::of(tensor, limit))
        .map(|excerpt| excerpt.shown);
    fetch_together(&Vec::from_iter(
        shown.filter(|shown| shown.count() <= MOST_EDGE_ELEMENTS),
    ));
}

struct Excerpt {
    shown: Tensor,
    /// For each dimension, the position before which something is left out.
    cuts: Vec<Option<usize>>,
}

impl Excerpt {
    fn of(tensor: &Tensor, limit: usize) -> Result<Self> {
        let mut shown = tensor.clone();
        let mut cuts = vec![None; tensor.shape().len()];
        if tensor.count() <= limit {
            return Ok(Self { shown, cuts });
        }
        let edge = edge(tensor.shape(), limit);
        for (dim, &len) in tensor.shape().iter().enumerate() {
            if edge == 0 && len > 1 {
                shown = shown.narrow(dim, 0, 1);
                cuts[dim] = Some(1);
            } else if len > 2 * edge.max(1) {
                let ends = [0, len - edge].map(|start| shown.narrow(dim, start, edge));
                shown = Tensor::concat(&ends, dim)?;
                cuts[dim] = Some(edge);
            }
        }
        Ok(Self { shown, cuts })
    }
}

/// Torch's three, or fewer where the limit is too low even for those.
fn edge(shape: &[usize], limit: usize) -> usize {
    let shown = |edge: usize| {
        shape
            .iter()
            .map(|&len| len.min(2 * edge))
            .product::<usize>()
    };
    let allowed = if limit >= DEFAULT_LIMIT {
        limit.max(MOST_EDGE_ELEMENTS)
    } else {
        limit
    };
    (1..=EDGE)
        .rev()
        .find(|&edge| shown(edge) <= allowed)
        .unwrap_or(0)
}

fn spell(dtype: DType, buffer: &Buffer) -> Vec<String> {
    let count = buffer.bytes().len() / dtype.component().size();
    if !matches!(dtype.kind(), Kind::Float | Kind::Complex) {
        let mut integers = vec![0; count];
        cast::widen_integers(dtype, buffer.bytes(), &mut integers);
        let spell = |n: &i128| match dtype.kind() {
            Kind::Bool => (*n != 0).to_string(),
            Kind::Packed => format!("{n:#04x}"),
            _ => n.to_string(),
        };
        return integers.iter().map(spell).collect();
    }
    let mut values = vec![0.0; count];
    cast::widen(dtype, buffer.bytes(), &mut values);
    let sizes = values
        .iter()
        .filter(|x| x.is_finite() && **x != 0.0)
        .map(|x| x.abs());
    let smallest = sizes.clone().fold(f64::INFINITY, f64::min);
    let largest = sizes.clone().fold(0.0, f64::max);
    // The bounds are those of torch's printer.
    let is_scientific = largest / smallest > 1000.0 || largest > 1e8 || smallest < 1e-4;
    let is_whole = sizes.into_iter().all(|x| x.fract() == 0.0);
    let spell = |x: f64| match format!("{x:.PRECISION$e}").split_once('e') {
        None => x.to_string().to_lowercase(),
        Some((digits, exponent)) if is_scientific => {
            format!(
                "{digits}e{:+03}",
                exponent.parse::<i32>().unwrap_or_default()
            )
        }
        Some(_) if is_whole => format!("{x}."),
        Some(_) => format!("{x:.PRECISION$}"),
    };
    match dtype.kind() {
        Kind::Complex => values
            .chunks(2)
            .map(|z| format!("{}+{}j", spell(z[0]), spell(z[1])).replace("+-", "-"))
            .collect(),
        _ => values.into_iter().map(spell).collect(),
    }
}

fn nest(cells: &[String], shape: &[usize], cuts: &[Option<usize>], depth: usize) -> String {
    let Some((&len, inner)) = shape.split_first() else {
        return cells[0].clone();
    };
    let mut items: Vec<_> = cells
        .chunks(cells.len() / len)
        .map(|part| nest(part, inner, &cuts[1..], depth + 1))
        .collect();
    if let Some(cut) = cuts[0] {
        items.insert(cut, if inner.is_empty() { " ..." } else { "..." }.into());
    }
    if inner.is_empty() {
        let per_line = (LINE_WIDTH.saturating_sub(depth + 1) / (cells[0].len() + 2)).max(1);
        items = items.chunks(per_line).map(|line| line.join(", ")).collect();
    }
    let separator = format!(
        ",{}{}",
        "\n".repeat(inner.len().max(1)),
        " ".repeat(depth + 1)
    );
    format!("[{}]", items.join(&separator))
}
