//! Turns one ATen operation into Burn code, through a table.
//!
//! A rule must read every argument that the node has. One that it does not know is a refusal, so a
//! new or rare argument never changes a result unseen.

mod arithmetic;
mod creation;
mod functions;
mod indexing;
mod losses;
mod networks;
mod op;
mod recurrent;
mod reductions;
mod shapes;
mod template;
mod windows;

use std::collections::HashMap;
use std::fmt;
use std::sync::LazyLock;

use self::op::Op;
use crate::body::sizes::Dimensions;
use crate::code::{receiver, tuple};
use crate::error::printable;
use crate::graph::{Graph, Kind, Node};

/// Code, or why there is none.
type Lowered<T = String> = Result<T, String>;

/// ATen's names for an operation, apart by spaces, and how to write it.
type Row = (&'static str, Rule);

#[derive(Clone, Copy)]
enum Rule {
    /// A [`template`].
    Code(&'static str),
    /// A template whose first tensor must have this rank. Torch also takes it without a batch.
    Batched(usize, &'static str),
    /// A template for each output.
    Each(&'static [&'static str]),
    By(fn(&Op<'_>) -> Lowered),
}

const TABLES: [&[Row]; 10] = [
    losses::ROWS,
    arithmetic::ROWS,
    creation::ROWS,
    functions::ROWS,
    indexing::ROWS,
    networks::ROWS,
    recurrent::ROWS,
    reductions::ROWS,
    shapes::ROWS,
    windows::ROWS,
];

const IN_TRAINING: &str = "it runs as in training; call model.eval() before the export";

/// Burn does not do these to booleans.
const ONLY_ON_NUMBERS: [&str; 14] = [
    "index_put",
    "index_fill",
    "index_copy",
    "index_add",
    "scatter",
    "scatter_add",
    "scatter_reduce",
    "diagonal_scatter",
    "diag",
    "diag_embed",
    "maximum",
    "minimum",
    "cummax",
    "cummin",
];
/// In a narrow integer type, these wrap around.
const MAY_OVERFLOW: [&str; 10] = [
    "add",
    "sub",
    "rsub",
    "mul",
    "pow",
    "square",
    "neg",
    "bitwise_not",
    "__lshift__",
    "bitwise_left_shift",
];

static RULES: LazyLock<HashMap<&str, Rule>> = LazyLock::new(|| {
    let rows = TABLES.into_iter().flatten();
    rows.flat_map(|&(names, rule)| names.split(' ').map(move |name| (name, rule)))
        .collect()
});

/// An operation that the port cannot do, with its place in the Python.
pub struct Refusal {
    pub node: usize,
    /// The operation and the reason.
    pub what: String,
    pub module: String,
    pub line: Option<String>,
}

/// An expression for the node's output, or a tuple of several.
pub fn lower(node: &Node, graph: &Graph, dimensions: &Dimensions) -> Lowered {
    let rule = RULES.get(node.op.as_str()).ok_or("it is not supported")?;
    let mut op = Op::new(node, graph, dimensions)?;
    let is_through_integers = op.output.kind == Kind::Bool
        && node.outputs.len() == 1
        && ONLY_ON_NUMBERS.contains(&op.name());
    if is_through_integers {
        op.take_booleans_as_integers();
    }
    let code = match *rule {
        Rule::Code(code) => op.fill(code)?,
        Rule::Batched(rank, code) => op.fill_batched(rank, code)?,
        Rule::Each(codes) => {
            let codes = codes
                .get(..node.outputs.len())
                .ok_or("only its first output is supported")?;
            tuple(
                codes
                    .iter()
                    .map(|code| op.fill(code))
                    .collect::<Lowered<_>>()?,
            )
        }
        Rule::By(write) => write(&op)?,
    };
    match op.unread_argument() {
        Some(name) => Err(format!(
            "its argument `{}` is not supported",
            printable(name)
        )),
        None if is_through_integers => Ok(receiver(&code) + ".bool()"),
        None => Ok(
            match op
                .output
                .narrow_range()
                .filter(|_| MAY_OVERFLOW.contains(&op.name()))
            {
                Some(range) => format!("ops::wrap({code}, {range:?})"),
                None => code,
            },
        ),
    }
}

impl Refusal {
    pub fn new(number: usize, node: &Node, reason: &str) -> Self {
        let module = node
            .origin
            .module()
            .filter(|module| !module.path.is_empty());
        let line = node
            .origin
            .lines
            .iter()
            .rev()
            .find(|line| !line.is_torchs)
            .or(node.origin.lines.last());
        Self {
            node: number,
            what: format!("{}: {reason}", printable(&node.op)),
            module: module.map_or("the model".into(), |module| printable(&module.path)),
            line: line
                .map(|line| printable(&format!("{}:{}: {}", line.file, line.number, line.text))),
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.what)?;
        self.line
            .iter()
            .try_for_each(|line| write!(f, ", at {line}"))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::path::Path;

    use crate::archive::Archive;

    /// `cargo xtask ports` compares those models with PyTorch.
    #[test]
    fn each_row_runs_in_a_fixture_with_traces() {
        let mut untested: BTreeSet<_> = super::RULES.keys().copied().collect();
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/exports");
        for path in folder
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().path())
        {
            if let Some(mut archive) =
                Archive::open(&path).filter(|_| path.with_extension("trace-1.pt").exists())
            {
                let mut graph = archive.graph(&mut Vec::new()).unwrap();
                crate::clean::clean(&mut graph, &mut Vec::new()).unwrap();
                untested.retain(|&name| graph.nodes.iter().all(|node| node.op != name));
            }
        }
        assert_eq!(untested, BTreeSet::new());
    }
}
