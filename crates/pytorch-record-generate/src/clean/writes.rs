//! Replaces in-place operations. A write through a view is carried back to the tensor that it is a
//! view of, and the other views of that tensor are taken again when they are next read.

use std::collections::HashMap;

use crate::error::{Result, bail, printable};
use crate::graph::{Arg, Graph, Id, Node, Values, axis};

const ALIASES: [&str; 6] = [
    "alias",
    "detach",
    "dropout",
    "feature_dropout",
    "lift_fresh",
    "requires_grad",
];
const RESHAPES: [&str; 5] = ["view", "view_as", "unflatten", "squeeze", "unsqueeze"];
const SWAPS: [&str; 5] = ["transpose", "t", "mT", "swapaxes", "numpy_T"];
/// The last ones are views too, but nothing is written through them.
const OTHER_VIEWS: [&str; 21] = [
    "slice",
    "select",
    "permute",
    "diagonal",
    "expand",
    "expand_as",
    "movedim",
    "unfold",
    "narrow",
    "split",
    "chunk",
    "split_with_sizes",
    "tensor_split",
    "unbind",
    "hsplit",
    "vsplit",
    "as_strided",
    "atleast_1d",
    "atleast_2d",
    "atleast_3d",
    "mH",
];

struct Rewriter<'a> {
    values: &'a Values,
    nodes: Vec<Node>,
    /// The node that made each view, as the program has it.
    views: HashMap<Id, Node>,
    /// How often each tensor that is no view has been written to.
    writes: HashMap<Id, usize>,
    current: HashMap<Id, Current>,
}

/// What a name of the program stands for, as of so many writes to the tensor under it.
#[derive(Clone, Copy)]
struct Current {
    id: Id,
    writes: usize,
}

pub fn remove(graph: &mut Graph, notes: &mut Vec<String>) -> Result<()> {
    let mut rewriter = Rewriter {
        values: &graph.values,
        nodes: Vec::new(),
        views: HashMap::new(),
        writes: HashMap::new(),
        current: HashMap::new(),
    };
    let last = graph.nodes.last().cloned();
    for node in graph.nodes.drain(..) {
        rewriter.add(node);
    }
    if let Some(last) = last {
        for output in &mut graph.outputs {
            output.id = rewriter.read(output.id, &last);
        }
    }
    if let Some(state) = graph
        .state
        .iter()
        .find(|state| rewriter.writes.contains_key(&state.id))
    {
        bail!(
            "`forward` changes {}; export the model in eval mode, and pass state in and out as tensors",
            printable(&state.key)
        );
    }
    for input in graph
        .inputs
        .iter()
        .filter(|input| rewriter.writes.contains_key(&input.id))
    {
        notes.push(format!("PyTorch changes the input {} in place. The port's caller does not see that, so return it if it is needed.", printable(&input.key())));
    }
    graph.nodes = rewriter.nodes;
    Ok(())
}

/// The operation that gives the same as a new tensor.
fn pure_form(op: &str) -> Option<String> {
    match op {
        "__iand__" | "__ior__" | "__ixor__" => Some(op.replacen('i', "", 1)),
        "zero_" => Some("zeros_like".into()),
        _ => op
            .strip_suffix('_')
            .filter(|pure| !pure.ends_with('_'))
            .map(String::from),
    }
}

impl Rewriter<'_> {
    fn add(&mut self, mut original: Node) {
        let pure = pure_form(&original.op);
        let is_in_place = pure.is_some();
        original.op = pure.unwrap_or(original.op);
        let mut node = original.clone();
        node.rename_operands(|id| self.read(id, &original));
        self.nodes.push(node);
        let Some(subject) = original.subject() else {
            return;
        };
        if self.is_view(&original, subject) {
            for &output in &original.outputs {
                self.views.insert(output, original.clone());
                self.set(output, output);
            }
        } else if is_in_place {
            let result = original.outputs[0];
            self.views.insert(
                result,
                original.like("alias", [("self", Arg::Value(subject))], result),
            );
            self.write(subject, result, &original);
            self.set(result, result);
        }
    }

    fn is_view(&self, node: &Node, subject: Id) -> bool {
        let (Some(input), Some(output)) = (
            self.values.tensor(subject),
            self.values.tensor(node.outputs[0]),
        ) else {
            return false;
        };
        match node.op.as_str() {
            "contiguous" => input.is_contiguous,
            "to" | "type_as" => input.dtype == output.dtype && *node.arg("copy") != Arg::Bool(true),
            "reshape" | "reshape_as" | "flatten" => input.is_contiguous || !output.is_contiguous,
            op => [&ALIASES[..], &RESHAPES, &SWAPS, &OTHER_VIEWS]
                .iter()
                .any(|ops| ops.contains(&op)),
        }
    }

    fn base(&self, mut id: Id) -> Id {
        // A damaged program may go round in a circle.
        for _ in 0..=self.views.len() {
            match self.views.get(&id).and_then(Node::subject) {
                Some(parent) => id = parent,
                None => break,
            }
        }
        id
    }

    fn writes_under(&self, id: Id) -> usize {
        self.writes.get(&self.base(id)).copied().unwrap_or(0)
    }

    fn set(&mut self, name: Id, id: Id) {
        self.current.insert(
            name,
            Current {
                id,
                writes: self.writes_under(name),
            },
        );
    }

    /// The value that a name has by now. `reader` lends its place in the Python to any new node.
    fn read(&mut self, name: Id, reader: &Node) -> Id {
        let Some(current) = self.current.get(&name).copied() else {
            return name;
        };
        let Some(mut view) = self
            .views
            .get(&name)
            .filter(|_| current.writes < self.writes_under(name))
            .cloned()
        else {
            return current.id;
        };
        view.rename_operands(|id| self.read(id, reader));
        view.origin = reader.origin.clone();
        for output in &mut view.outputs {
            let again = self.values.add_like(*output);
            self.set(*output, again);
            *output = again;
        }
        self.nodes.push(view);
        self.current[&name].id
    }

    fn write(&mut self, mut name: Id, mut value: Id, writer: &Node) {
        let mut written = vec![(name, value)];
        while let Some((view, parent)) = self
            .views
            .get(&name)
            .cloned()
            .and_then(|view| Some((view.clone(), view.subject()?)))
        {
            let (before, after) = (self.read(parent, writer), self.values.add_like(parent));
            self.nodes.push(Node {
                origin: writer.origin.clone(),
                ..self.inverse(&view, before, value, after)
            });
            (name, value) = (parent, after);
            written.push((name, value));
        }
        *self.writes.entry(name).or_default() += 1;
        for (name, value) in written {
            self.set(name, value);
        }
    }

    /// The node that makes `after` of `before`, in which the view has become `value`.
    fn inverse(&self, view: &Node, before: Id, value: Id, after: Id) -> Node {
        let with_subject = |op: &str, subject: Id| {
            let mut node = Node {
                op: op.into(),
                outputs: vec![after],
                ..view.clone()
            };
            node.args[0].1 = Arg::Value(subject);
            node
        };
        let rank = self.values.shape(before).len();
        match view.op.as_str() {
            op @ ("slice" | "select" | "diagonal") => {
                let mut node = with_subject(&format!("{op}_scatter"), before);
                node.args.push(("src".into(), Arg::Value(value)));
                node
            }
            op if SWAPS.contains(&op) => with_subject(op, value),
            "permute" => {
                let order = view.arg("dims").ints().unwrap_or_default();
                let back = (0..rank)
                    .filter_map(|dim| order.iter().position(|&at| axis(at, rank) == Some(dim)));
                view.like(
                    "permute",
                    [
                        ("self", Arg::Value(value)),
                        (
                            "dims",
                            Arg::List(back.map(|at| Arg::Int(at as i64)).collect()),
                        ),
                    ],
                    after,
                )
            }
            op if OTHER_VIEWS.contains(&op) => {
                with_subject(&format!("a write through {op}"), value)
            }
            _ => view.like(
                "reshape",
                [
                    ("self", Arg::Value(value)),
                    ("shape", self.values.shape_arg(before)),
                ],
                after,
            ),
        }
    }
}
