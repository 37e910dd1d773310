//! Gives each free size of the inputs one symbol, which is a dimension of an input.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use crate::error::{Result, bail};
use crate::graph::{Arg, Expr, Func, Graph, Node, Role, TensorType, Type};

const RECURRENT: [&str; 4] = ["lstm", "gru", "rnn_tanh", "rnn_relu"];

pub fn simplify(graph: &mut Graph, notes: &mut Vec<String>) -> Result<()> {
    while let Some((duplicate, original)) = graph
        .guards
        .iter()
        .find_map(|guard| equal_symbols(graph, guard))
    {
        graph.substitute(&|name| (*name == *duplicate).then(|| Expr::Symbol(original.clone())));
    }
    solve_for_dimensions(graph)?;
    free_recurrent_lengths(graph, notes);
    let values = &graph.values;
    let canonical = |id| match values.get(id) {
        size @ Type::Size(_) => Some((id, values.shared(size))),
        _ => None,
    };
    let replacements: HashMap<_, _> = values.ids().filter_map(canonical).collect();
    super::replace(graph, &replacements);
    Ok(())
}

fn input_sizes(graph: &Graph) -> Vec<Expr> {
    graph
        .inputs
        .iter()
        .flat_map(|input| graph.values.shape(input.id).to_vec())
        .collect()
}

fn terms(expr: &Expr) -> Vec<Expr> {
    match expr {
        Expr::Apply(Func::Add, operands) => operands.iter().flat_map(terms).collect(),
        _ => vec![expr.clone()],
    }
}

/// Two symbols that a guard makes equal: the later input's, and the earlier's.
fn equal_symbols(graph: &Graph, guard: &Expr) -> Option<(Rc<str>, Rc<str>)> {
    let Expr::Apply(Func::Eq, sides) = guard else {
        return None;
    };
    let (mut left, mut right) = (terms(&sides[0]), terms(&sides[1]));
    left.retain(|term| {
        right
            .iter()
            .position(|other| other == term)
            .map(|shared| right.remove(shared))
            .is_none()
    });
    let ([a @ Expr::Symbol(first)], [b @ Expr::Symbol(second)]) = (&left[..], &right[..]) else {
        return None;
    };
    let sizes = input_sizes(graph);
    let place = |symbol| sizes.iter().position(|size| size == symbol);
    Some(if place(a)? < place(b)? {
        (second.clone(), first.clone())
    } else {
        (first.clone(), second.clone())
    })
}

/// An input's dimension may be a line in a symbol that is no dimension itself, such as `8 * s`.
fn solve_for_dimensions(graph: &mut Graph) -> Result<()> {
    for input in graph.inputs.clone() {
        for dim in 0..graph.values.shape(input.id).len() {
            let (sizes, size) = (
                input_sizes(graph),
                graph.values.shape(input.id)[dim].clone(),
            );
            let is_free = |symbol: &Rc<str>| !sizes.contains(&Expr::Symbol(symbol.clone()));
            let Some(symbol) = size.symbols().into_iter().find(is_free) else {
                continue;
            };
            let at =
                |value: f64| size.evaluate(&|name| if *name == *symbol { value } else { f64::NAN });
            let (offset, slope) = (at(0.0), at(1.0) - at(0.0));
            if !(slope >= 1.0 && at(1000.0) == offset + 1000.0 * slope) {
                bail!(
                    "a size of the input {} follows from no other; export it with Dim.AUTO",
                    crate::error::printable(&input.key())
                );
            }
            let name: Rc<str> = format!("of {symbol}").into();
            let whole = Expr::Symbol(name.clone());
            graph.hints.insert(
                name,
                at(graph.hints.get(&symbol).copied().unwrap_or(2) as f64) as i64,
            );
            set_size(graph, input.id, dim, whole.clone());
            graph
                .guards
                .push(Func::Eq.of([size.clone(), whole.clone()]));
            let solved = Func::FloorDiv.of([
                Func::Add.of([whole, Expr::Int(-offset as i64)]),
                Expr::Int(slope as i64),
            ]);
            graph.substitute(&|name| (*name == *symbol).then(|| solved.clone()));
        }
    }
    Ok(())
}

fn set_size(graph: &Graph, id: crate::graph::Id, dim: usize, size: Expr) {
    if let Some(tensor) = graph.values.tensor(id) {
        let mut shape = tensor.shape.to_vec();
        shape[dim] = size;
        graph.values.set(
            id,
            Type::Tensor(TensorType {
                shape: shape.into(),
                ..tensor
            }),
        );
    }
}

/// A plain export fixes the length that goes into a recurrent layer, though the layer takes any. It is
/// dynamic again if it is an input's, and no operation holds a number that may have come from it.
fn free_recurrent_lengths(graph: &mut Graph, notes: &mut Vec<String>) {
    let length_of = |node: &Node| {
        let time = usize::from(*node.arg("batch_first") == Arg::Bool(true));
        graph.values.shape(node.subject()?).get(time)?.constant()
    };
    let recurrent = graph
        .nodes
        .iter()
        .filter(|node| RECURRENT.contains(&node.op.as_str()));
    let lengths: BTreeSet<_> = recurrent
        .filter_map(length_of)
        .filter(|&length| length > 3)
        .collect();
    for length in lengths {
        let is_input = input_sizes(graph).contains(&Expr::Int(length));
        let is_fixed_by_guard = graph
            .guards
            .contains(&Func::Eq.of([Expr::Int(length), Expr::Int(length)]));
        let is_weights_size = graph
            .state
            .iter()
            .any(|state| graph.values.shape(state.id).contains(&Expr::Int(length)));
        if is_input
            && is_fixed_by_guard
            && !is_weights_size
            && !graph
                .nodes
                .iter()
                .any(|node| may_depend_on(node, length, graph))
        {
            forget(graph, length);
            notes.push(format!("Torch had fixed the recurrent length at {length}. No operation uses it, so the port takes any, but an `if` on it would be lost. Our `export` keeps those."));
        }
    }
}

/// Any number may, but for a layer's settings, a weight's size, and the ends of a dimension.
fn may_depend_on(node: &Node, length: i64, graph: &Graph) -> bool {
    const WITHOUT_LENGTHS: [&str; 6] = ["dim", "dims", "dim0", "dim1", "start_dim", "dtype"];
    let is_layers = node
        .origin
        .module()
        .is_some_and(|module| module.class.starts_with("torch.nn."));
    let is_weights_size = |number| {
        graph
            .state
            .iter()
            .any(|state| graph.values.shape(state.id).contains(&Expr::Int(number)))
    };
    let is_suspect = |name: &str, arg: &Arg| match *arg {
        Arg::Int(-1 | 0 | 1 | i64::MAX) => false,
        Arg::Int(number) => {
            !["size", "shape"].contains(&name) || number % length == 0 || !is_weights_size(number)
        }
        Arg::Float(_) => true,
        Arg::Value(id) => match graph.values.get(id) {
            Type::Size(size) => size.any(&|part| {
                part.constant()
                    .is_some_and(|number| number != 0 && number % length == 0)
            }),
            _ => graph
                .state
                .iter()
                .any(|state| state.id == id && state.role == Role::Constant),
        },
        _ => false,
    };
    let mut numbers = node
        .args
        .iter()
        .filter(|(name, _)| !WITHOUT_LENGTHS.contains(&name.as_str()));
    node.outputs.len() as i64 == length
        || (!is_layers
            && numbers.any(|(name, arg)| arg.items().iter().any(|arg| is_suspect(name, arg))))
}

/// Every size that might have come from `length` becomes one that nothing is known about.
fn forget(graph: &mut Graph, length: i64) {
    let symbol: Rc<str> = format!("length {length}").into();
    graph.hints.insert(symbol.clone(), length);
    for id in graph
        .values
        .ids()
        .filter(|&id| graph.state.iter().all(|state| state.id != id))
    {
        let is_input = graph.inputs.iter().any(|input| input.id == id);
        for (dim, size) in graph.values.shape(id).iter().enumerate() {
            match size.constant() {
                Some(len) if is_input && len == length => {
                    set_size(graph, id, dim, Expr::Symbol(symbol.clone()))
                }
                Some(len) if !is_input && len != 1 => set_size(
                    graph,
                    id,
                    dim,
                    Expr::Symbol(format!("unknown {} {dim}", id.0).into()),
                ),
                _ => {}
            }
        }
    }
}
