//! Rewrites the long ways in which common things are traced. What a rewrite leaves unused goes later.

use std::collections::HashMap;

use crate::graph::{Arg, Expr, Graph, Id, Node, Values, axis};

type Idiom = fn(&mut Matcher<'_>, &Node) -> Option<Node>;

const IDIOMS: [Idiom; 11] = [
    without_example,
    chained_reshapes,
    chained_expansions,
    always_true,
    and_true,
    index_by_ranges,
    joined_with_empty,
    rotate_half,
    repeated_heads,
    rms_norm,
    weighted_rms_norm,
];

struct Matcher<'a> {
    values: &'a Values,
    nodes: Vec<Node>,
    producers: HashMap<Id, usize>,
    /// An idiom lies within one call of a module, so that the module keeps its outputs.
    call: Option<String>,
}

pub fn recognise(graph: &mut Graph) {
    let mut matcher = Matcher {
        values: &graph.values,
        nodes: Vec::new(),
        producers: HashMap::new(),
        call: None,
    };
    for mut node in graph.nodes.drain(..) {
        matcher.call = node.origin.module().map(|call| call.key.clone());
        for idiom in IDIOMS {
            node = idiom(&mut matcher, &node).unwrap_or(node);
        }
        matcher.push(node);
    }
    graph.nodes = matcher.nodes;
}

impl Matcher<'_> {
    fn push(&mut self, node: Node) {
        self.producers.extend(
            node.outputs
                .iter()
                .map(|&output| (output, self.nodes.len())),
        );
        self.nodes.push(node);
    }

    /// The node that made a value, if it is one of these operations.
    fn made_by(&self, value: &Arg, ops: &[&str]) -> Option<&Node> {
        let node = &self.nodes[*self.producers.get(&value.id()?)?];
        let is_in_call = node.origin.module().map(|call| &call.key) == self.call.as_ref();
        (is_in_call && ops.contains(&node.op.as_str())).then_some(node)
    }

    fn is_range(&self, value: &Arg) -> bool {
        let flat = self
            .made_by(value, &RESHAPES)
            .map_or(value, |reshape| reshape.arg("self"));
        self.made_by(flat, &["arange"]).is_some_and(|range| {
            *range.arg("start") == Arg::None && *range.arg("step") == Arg::None
        })
    }

    /// An operation on `subject` that gives the shape of the node's output.
    fn to_shape(&self, node: &Node, op: &str, subject: Arg) -> Node {
        node.like(
            op,
            [
                ("self", subject),
                ("size", self.values.shape_arg(node.outputs[0])),
            ],
            node.outputs[0],
        )
    }

    /// Sizes that nothing is known about can be had only from their own tensor.
    fn has_known_shape(&self, node: &Node) -> bool {
        !self
            .values
            .shape(node.outputs[0])
            .iter()
            .any(Expr::is_unknown)
    }

    fn is_last_axis(&self, node: &Node, dim: &Arg) -> bool {
        let rank = node.subject().map_or(0, |id| self.values.shape(id).len());
        matches!(dim.items(), [Arg::Int(dim)] if axis(*dim, rank) == rank.checked_sub(1))
    }
}

const RESHAPES: [&str; 3] = ["unsqueeze", "reshape", "view"];

fn is(node: &Node, ops: &[&str]) -> Option<()> {
    ops.contains(&node.op.as_str()).then_some(())
}

/// The operands of a commutative operation, either way round.
fn both_ways(node: &Node) -> [[&Arg; 2]; 2] {
    [
        [node.arg("self"), node.arg("other")],
        [node.arg("other"), node.arg("self")],
    ]
}

/// Drops a tensor that only shows what dtype or shape is wanted, so that it may go unused.
fn without_example(matcher: &mut Matcher<'_>, node: &Node) -> Option<Node> {
    let without = |op: &str, example: &str| {
        let args = node
            .args
            .iter()
            .filter(|(name, _)| name != example)
            .cloned()
            .collect();
        Node {
            op: op.into(),
            args,
            ..node.clone()
        }
    };
    match node.op.as_str() {
        op @ ("new_zeros" | "new_ones" | "new_full" | "new_empty") => {
            Some(without(&op["new_".len()..], "self"))
        }
        "type_as" | "to" => Some(without("to", "other")),
        _ if !matcher.has_known_shape(node) => None,
        "view_as" | "reshape_as" => {
            Some(matcher.to_shape(node, "reshape", node.arg("self").clone()))
        }
        "expand_as" => Some(matcher.to_shape(node, "expand", node.arg("self").clone())),
        "copy"
            if matcher.values.shape(node.arg("src").id()?)
                == matcher.values.shape(node.outputs[0]) =>
        {
            Some(node.like("to", [("self", node.arg("src").clone())], node.outputs[0]))
        }
        _ => None,
    }
}

fn chained_reshapes(matcher: &mut Matcher<'_>, node: &Node) -> Option<Node> {
    is(node, &RESHAPES).filter(|()| *node.arg("dtype") == Arg::None)?;
    let first = matcher
        .made_by(node.arg("self"), &RESHAPES)
        .filter(|first| *first.arg("dtype") == Arg::None)?;
    matcher
        .has_known_shape(node)
        .then(|| matcher.to_shape(node, "reshape", first.arg("self").clone()))
}

fn chained_expansions(matcher: &mut Matcher<'_>, node: &Node) -> Option<Node> {
    is(node, &["expand"])?;
    let first = matcher.made_by(node.arg("self"), &["expand"])?;
    matcher
        .has_known_shape(node)
        .then(|| matcher.to_shape(node, "expand", first.arg("self").clone()))
}

/// `arange(n) >= 0`, with which transformers starts a mask.
fn always_true(matcher: &mut Matcher<'_>, node: &Node) -> Option<Node> {
    is(node, &["ge"])?;
    let is_match = *node.arg("other") == Arg::Int(0)
        && matcher.is_range(node.arg("self"))
        && matcher.has_known_shape(node);
    is_match.then(|| {
        node.like(
            "ones",
            [("size", matcher.values.shape_arg(node.outputs[0]))],
            node.outputs[0],
        )
    })
}

fn and_true(matcher: &mut Matcher<'_>, node: &Node) -> Option<Node> {
    is(node, &["__and__"]).filter(|()| matcher.has_known_shape(node))?;
    matcher
        .values
        .tensor(node.outputs[0])
        .filter(|output| output.kind == crate::graph::Kind::Bool)?;
    let is_true = |value: &Arg| {
        let unexpanded = matcher
            .made_by(value, &["expand"])
            .map_or(value, |expand| expand.arg("self"));
        matcher.made_by(unexpanded, &["ones", "new_ones"]).is_some()
    };
    let [_, other] = both_ways(node)
        .into_iter()
        .find(|[one, other]| is_true(one) && other.id().is_some())?;
    let unexpanded = matcher
        .made_by(other, &["expand"])
        .map_or(other, |expand| expand.arg("self"));
    Some(matcher.to_shape(node, "expand", unexpanded.clone()))
}

/// `x[arange(a)[:, None], arange(b)]` is the corner `x[:a, :b]`.
fn index_by_ranges(matcher: &mut Matcher<'_>, node: &Node) -> Option<Node> {
    is(node, &["index"]).filter(|()| matcher.has_known_shape(node))?;
    let (mut corner, indices) = (node.subject()?, node.arg("indices").items());
    let mut tensor = matcher
        .values
        .tensor(corner)
        .filter(|tensor| tensor.shape.len() == indices.len())?;
    let (mut lengths, mut later_axes) = (Vec::new(), usize::MAX);
    for index in indices {
        let shape = matcher
            .values
            .shape(index.id().filter(|_| matcher.is_range(index))?);
        let long: Vec<_> = (0..shape.len())
            .filter(|&dim| shape[dim] != Expr::Int(1))
            .collect();
        match long[..] {
            [] => lengths.push(Expr::Int(1)),
            [dim] if shape.len() - dim < later_axes => {
                later_axes = shape.len() - dim;
                lengths.push(shape[dim].clone());
            }
            _ => return None,
        }
    }
    for (dim, len) in lengths.into_iter().enumerate() {
        if tensor.shape[dim] != len {
            let args = [
                ("self", Arg::Value(corner)),
                ("dim", Arg::Int(dim as i64)),
                ("start", Arg::Int(0)),
                ("length", matcher.values.size_arg(&len)),
            ];
            let mut shape = tensor.shape.to_vec();
            shape[dim] = len;
            tensor.shape = shape.into();
            corner = matcher
                .values
                .add(crate::graph::Type::Tensor(tensor.clone()));
            matcher.push(node.like("narrow", args, corner));
        }
    }
    Some(matcher.to_shape(node, "reshape", Arg::Value(corner)))
}

/// Torch lets an empty vector be joined with a tensor of any rank, and an empty cache is one.
fn joined_with_empty(matcher: &mut Matcher<'_>, node: &Node) -> Option<Node> {
    is(node, &["cat"])?;
    let has_elements = |part: &&Arg| {
        part.id()
            .is_some_and(|id| !matcher.values.shape(id).contains(&Expr::Int(0)))
    };
    let parts: Vec<_> = node
        .arg("tensors")
        .items()
        .iter()
        .filter(has_elements)
        .cloned()
        .collect();
    match &parts[..] {
        [] => None,
        [only] => Some(node.like("to", [("self", only.clone())], node.outputs[0])),
        _ => Some(node.like(
            "cat",
            [
                ("tensors", Arg::List(parts)),
                ("dim", node.arg("dim").clone()),
            ],
            node.outputs[0],
        )),
    }
}

/// `cat([-x[..., half:], x[..., :half]], -1)`.
fn rotate_half(matcher: &mut Matcher<'_>, node: &Node) -> Option<Node> {
    is(node, &["cat"])?;
    let [negated, first] = node.arg("tensors").items() else {
        return None;
    };
    let first = matcher.made_by(first, &["slice"])?;
    let second = matcher.made_by(matcher.made_by(negated, &["neg"])?.arg("self"), &["slice"])?;
    let width = matcher.values.shape(first.subject()?).last()?.constant()?;
    let is_half = |slice: &Node, start: i64| {
        let half = matcher
            .values
            .shape(slice.outputs[0])
            .last()
            .and_then(Expr::constant);
        matcher.is_last_axis(slice, slice.arg("dim"))
            && slice.arg("start").int().unwrap_or(0) == start
            && half == Some(width / 2)
            && slice.arg("step").int().unwrap_or(1) == 1
    };
    let is_match = first.subject() == second.subject()
        && width % 2 == 0
        && is_half(first, 0)
        && is_half(second, width / 2)
        && matcher.is_last_axis(first, node.arg("dim"));
    is_match.then(|| {
        node.like(
            "rotate_half",
            [("self", first.arg("self").clone())],
            node.outputs[0],
        )
    })
}

/// `x[:, :, None].expand(b, h, n, t, d).reshape(b, h * n, t, d)`.
fn repeated_heads(matcher: &mut Matcher<'_>, node: &Node) -> Option<Node> {
    is(node, &["reshape"])?;
    let expand = matcher.made_by(node.arg("self"), &["expand"])?;
    let unsqueeze = matcher
        .made_by(expand.arg("self"), &["unsqueeze"])
        .filter(|it| *it.arg("dim") == Arg::Int(2))?;
    let [before, expanded, after] = [unsqueeze.subject()?, expand.outputs[0], node.outputs[0]]
        .map(|id| matcher.values.shape(id));
    let ([batch, heads, length, width], Some(times)) = (&before[..], expanded.get(2)?.constant())
    else {
        return None;
    };
    let all_heads = Expr::Int(heads.constant()?.checked_mul(times)?);
    let args = [
        ("self", unsqueeze.arg("self").clone()),
        ("repeats", Arg::Int(times)),
        ("dim", Arg::Int(1)),
    ];
    let is_match = after.iter().eq([batch, &all_heads, length, width])
        && expanded
            .iter()
            .eq([batch, heads, &Expr::Int(times), length, width]);
    is_match.then(|| node.like("repeat_interleave", args, node.outputs[0]))
}

/// `x * rsqrt(x.pow(2).mean(-1, keepdim=True) + epsilon)`.
fn rms_norm(matcher: &mut Matcher<'_>, node: &Node) -> Option<Node> {
    is(node, &["mul"])?;
    both_ways(node).into_iter().find_map(|[input, factor]| {
        let sum = matcher
            .made_by(matcher.made_by(factor, &["rsqrt"])?.arg("self"), &["add"])
            .filter(|sum| *sum.arg("alpha") == Arg::None)?;
        let mean = matcher
            .made_by(sum.arg("self"), &["mean"])
            .filter(|mean| *mean.arg("keepdim") == Arg::Bool(true))?;
        let square = matcher.made_by(mean.arg("self"), &["pow", "square"])?;
        let is_match = square.arg("self") == input
            && (square.op == "square" || square.arg("exponent").number() == Some(2.0))
            && matcher.is_last_axis(mean, mean.arg("dim"));
        let width = matcher
            .values
            .size_arg(matcher.values.shape(input.id()?).last()?);
        let args = [
            ("input", input.clone()),
            ("normalized_shape", Arg::List(vec![width])),
            ("eps", Arg::Float(sum.arg("other").number()?)),
        ];
        is_match.then(|| node.like("rms_norm", args, node.outputs[0]))
    })
}

fn weighted_rms_norm(matcher: &mut Matcher<'_>, node: &Node) -> Option<Node> {
    is(node, &["mul"])?;
    both_ways(node).into_iter().find_map(|[normed, weight]| {
        let mut norm = matcher
            .made_by(normed, &["rms_norm"])
            .filter(|norm| *norm.arg("weight") == Arg::None)?
            .clone();
        matcher
            .values
            .tensor(weight.id()?)
            .filter(|weight| weight.kind == crate::graph::Kind::Float)?;
        (matcher.values.shape_arg(weight.id()?) == *norm.arg("normalized_shape")).then_some(())?;
        norm.args.retain(|(name, _)| name != "weight");
        norm.args.push(("weight".into(), weight.clone()));
        Some(Node {
            outputs: node.outputs.clone(),
            origin: node.origin.clone(),
            ..norm
        })
    })
}
