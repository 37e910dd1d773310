//! Removes what changes no value in Burn, and what one call of a module computes twice.

use std::collections::{HashMap, HashSet};

use crate::graph::{Arg, Graph, Id, Node, Role, Values};

const COPIES: [&str; 9] = [
    "alias",
    "clone",
    "contiguous",
    "lift_fresh",
    "lift_fresh_copy",
    "requires_grad",
    "resolve_conj",
    "resolve_neg",
    "positive",
];
const CASTS: [&str; 3] = ["to", "_to_copy", "type_as"];
const RESHAPES: [&str; 9] = [
    "view",
    "reshape",
    "flatten",
    "unflatten",
    "squeeze",
    "expand",
    "expand_as",
    "view_as",
    "reshape_as",
];
const DROPOUTS: [&str; 4] = [
    "dropout",
    "feature_dropout",
    "alpha_dropout",
    "feature_alpha_dropout",
];

pub fn remove(graph: &mut Graph) {
    let mut replacements = HashMap::new();
    let mut made = HashMap::new();
    let mut may_have_gradient: HashSet<_> = graph.inputs.iter().map(|input| input.id).collect();
    may_have_gradient.retain(|&id| {
        graph
            .values
            .tensor(id)
            .is_some_and(|input| input.kind == crate::graph::Kind::Float)
    });
    may_have_gradient.extend(
        graph
            .state
            .iter()
            .filter(|state| state.role == Role::Parameter)
            .map(|state| state.id),
    );
    let mut kept = Vec::new();
    for mut node in graph.nodes.drain(..) {
        node.rename_operands(|id| replacements.get(&id).copied().unwrap_or(id));
        let has_gradient = node
            .operands()
            .iter()
            .any(|id| may_have_gradient.contains(id));
        let is_idle =
            (node.op == "detach" && !has_gradient) || is_no_op(&node, &graph.values) == Some(true);
        let same = match node.subject().filter(|_| is_idle) {
            Some(subject) => subject,
            None => first_of_its_kind(&node, &mut made),
        };
        if same == node.outputs[0] {
            may_have_gradient.extend(
                node.outputs
                    .iter()
                    .filter(|_| has_gradient && node.op != "detach"),
            );
            kept.push(node);
        } else {
            replacements.insert(node.outputs[0], same);
        }
    }
    graph.nodes = kept;
    super::replace(graph, &replacements);
}

/// Ranges and masks are often made several times over.
fn first_of_its_kind(node: &Node, made: &mut HashMap<String, Id>) -> Id {
    if !["arange", "to", "unsqueeze", "reshape"].contains(&node.op.as_str()) {
        return node.outputs[0];
    }
    let call = node.origin.module().map(|call| &call.key);
    *made
        .entry(format!("{call:?} {} {:?}", node.op, node.args))
        .or_insert(node.outputs[0])
}

fn is_no_op(node: &Node, values: &Values) -> Option<bool> {
    let (input, output) = (
        values.tensor(node.subject()?)?,
        values.tensor(node.outputs[0])?,
    );
    let is_same_kind = input.kind == output.kind;
    let number = |name: &str| node.arg(name).number();
    Some(match node.op.as_str() {
        op if COPIES.contains(&op) => true,
        op if CASTS.contains(&op) => {
            is_same_kind && (input.dtype == output.dtype || output.narrow_range().is_none())
        }
        op if RESHAPES.contains(&op) => is_same_kind && input.shape == output.shape,
        // `nn.Dropout` stays, for training.
        op if DROPOUTS.contains(&op) => {
            let is_layer = op == "dropout"
                && node
                    .origin
                    .module()
                    .is_some_and(|module| module.class.ends_with("dropout.Dropout"));
            number("p") == Some(0.0) || (*node.arg("train") != Arg::Bool(true) && !is_layer)
        }
        "slice" => {
            input.shape == output.shape && matches!(node.arg("start"), Arg::None | Arg::Int(0))
        }
        "add" | "sub" => is_same_kind && number("other") == Some(0.0),
        "mul" | "div" => {
            is_same_kind && number("other") == Some(1.0) && *node.arg("rounding_mode") == Arg::None
        }
        "pad" | "constant_pad_nd" => node
            .arg("pad")
            .items()
            .iter()
            .all(|amount| *amount == Arg::Int(0)),
        _ => false,
    })
}
