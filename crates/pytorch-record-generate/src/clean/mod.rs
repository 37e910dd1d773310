//! Passes that leave a graph without side effects, no-ops or dead nodes.

mod idioms;
mod no_ops;
mod splits;
mod symbols;
mod writes;

use std::collections::{HashMap, HashSet};

use crate::error::Result;
use crate::graph::{Graph, Id};

/// Their second output is mostly not wanted, and costs time.
const WITH_INDICES: [&str; 10] = [
    "median",
    "max",
    "min",
    "sort",
    "topk",
    "cummax",
    "cummin",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
];

pub fn clean(graph: &mut Graph, notes: &mut Vec<String>) -> Result<()> {
    symbols::simplify(graph, notes)?;
    splits::into_slices(graph);
    writes::remove(graph, notes)?;
    no_ops::remove(graph);
    idioms::recognise(graph);
    no_ops::remove(graph);
    remove_dead(graph);
    Ok(())
}

/// Makes every reader of a value read its replacement.
pub fn replace(graph: &mut Graph, replacements: &HashMap<Id, Id>) {
    let replacement = |id| replacements.get(&id).copied().unwrap_or(id);
    for node in &mut graph.nodes {
        node.rename_operands(replacement);
    }
    for output in &mut graph.outputs {
        output.id = replacement(output.id);
    }
}

fn remove_dead(graph: &mut Graph) {
    let mut needed: HashSet<_> = graph.outputs.iter().map(|output| output.id).collect();
    let mut live = Vec::new();
    for mut node in graph.nodes.drain(..).rev() {
        if WITH_INDICES.contains(&node.op.as_str())
            && node
                .outputs
                .get(1)
                .is_some_and(|indices| !needed.contains(indices))
        {
            node.outputs.truncate(1);
        }
        if node.outputs.iter().any(|output| needed.contains(output)) {
            needed.extend(node.operands());
            live.push(node);
        }
    }
    live.reverse();
    graph.nodes = live;
    graph.state.retain(|state| needed.contains(&state.id));
}
