//! The calls that become methods, each with the operations and calls inside it.

use std::ops::Range;

use super::{Model, ModuleId, ROOT};
use crate::graph::Graph;

pub struct Call {
    pub module: ModuleId,
    /// Its place among a node's calls.
    pub depth: usize,
    pub items: Vec<Item>,
    /// All that run during it.
    pub nodes: Range<usize>,
}

#[derive(Clone, Copy)]
pub enum Item {
    Node(usize),
    Call(usize),
}

/// The first is the whole model's. A module without a struct, or one that its caller does not own,
/// runs as a part of the caller.
pub fn call_tree(graph: &Graph, model: &Model) -> Vec<Call> {
    let mut calls = vec![Call {
        module: ROOT,
        depth: 0,
        items: Vec::new(),
        nodes: 0..graph.nodes.len(),
    }];
    let mut open: Vec<(usize, &str)> = Vec::new();
    for (number, node) in graph.nodes.iter().enumerate() {
        let (mut current, mut level) = (0, 0);
        for (depth, call) in node.origin.calls.iter().enumerate() {
            let is_method = |&module: &ModuleId| {
                model.struct_of(module).is_some()
                    && model.way(calls[current].module, module).is_some()
            };
            let Some(module) = model.find(&call.path).filter(is_method) else {
                continue;
            };
            if open
                .get(level)
                .is_none_or(|&(open, key)| key != call.key || calls[open].module != module)
            {
                let new = calls.len();
                open.truncate(level);
                open.push((new, &call.key));
                calls[current].items.push(Item::Call(new));
                calls.push(Call {
                    module,
                    depth,
                    items: Vec::new(),
                    nodes: number..number,
                });
            }
            current = open[level].0;
            calls[current].nodes.end = number + 1;
            level += 1;
        }
        open.truncate(level);
        calls[current].items.push(Item::Node(number));
    }
    calls
}
