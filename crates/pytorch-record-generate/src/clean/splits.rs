//! A split at fixed places becomes one slice for each part, which may be dead or written through.

use crate::graph::{Arg, Graph, Node, Values, axis};

pub fn into_slices(graph: &mut Graph) {
    let values = &graph.values;
    graph.nodes = graph
        .nodes
        .drain(..)
        .flat_map(|node| parts(&node, values).unwrap_or_else(|| vec![node]))
        .collect();
}

fn parts(node: &Node, values: &Values) -> Option<Vec<Node>> {
    let whole = node.subject()?;
    let dim = axis(
        node.arg("dim").int().unwrap_or(0),
        values.shape(whole).len(),
    )?;
    let common = || [("self", Arg::Value(whole)), ("dim", Arg::Int(dim as i64))];
    let slice = |start: i64, len: i64, output| {
        let [whole, dim] = common();
        node.like(
            "slice",
            [
                whole,
                dim,
                ("start", Arg::Int(start)),
                ("end", Arg::Int(start.saturating_add(len))),
            ],
            output,
        )
    };
    match node.op.as_str() {
        "unbind" => {
            let select = |(index, &output)| {
                let [whole, dim] = common();
                node.like("select", [whole, dim, ("index", Arg::Int(index))], output)
            };
            Some((0..).zip(&node.outputs).map(select).collect())
        }
        "narrow" => {
            let start = node.arg("start").int().filter(|&start| start >= 0)?;
            Some(vec![slice(
                start,
                node.arg("length").int()?,
                node.outputs[0],
            )])
        }
        "split" | "split_with_sizes" | "chunk" | "tensor_split" | "unsafe_split"
        | "unsafe_chunk" => {
            let (mut slices, mut start) = (Vec::new(), 0);
            for &output in &node.outputs {
                let len = values.shape(output).get(dim)?.constant()?;
                slices.push(slice(start, len, output));
                start = start.saturating_add(len);
            }
            Some(slices)
        }
        _ => None,
    }
}
