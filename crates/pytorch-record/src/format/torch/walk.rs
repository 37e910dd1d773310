//! Gives every tensor of a pickle a key: containers flatten with dots, and a module gives its
//! `state_dict()` keys. A second walk, through the objects' corners, names what the first missed.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use foldhash::{HashMap, HashSet};
use regex::bytes::Regex;

use super::contents::{Explorer, Kind, Label};
use super::graph::{Edge, Graph, Target};
use super::rebuild::{Rebuilder, Rebuilt};
use super::script::Classes;
use super::{dtensor, names, packed_layers};
use crate::error::{ErrorKind, Result, bail};
use crate::format::checkpoint::{
    Checkpoint, Nesting, Stored, Subclass, Values, check_tensor_count,
};
use crate::format::pickle::{Id, Value};
use crate::key::Key;
use crate::read::with_room;
use crate::tensor::{DType, Tensor};
use crate::{limits, text};

/// One way through the graph.
struct Walk<'a> {
    graph: &'a Graph,
    is_leaf: &'a dyn Fn(&Edge) -> bool,
    leads_to_leaf: Vec<bool>,
    /// Such a walk enters each object once, as corners refer to each other freely.
    takes_corners: bool,
}

/// A node that the walk is inside.
struct Frame {
    node: usize,
    edges_left: Range<usize>,
    /// The length of its key, with the dot.
    key_len: usize,
    is_in_module: bool,
}

#[derive(Default)]
struct Totals {
    tensors: usize,
    key_bytes: usize,
}

pub fn name_tensors(
    mut rebuilder: Rebuilder<'_>,
    classes: Option<&Classes>,
    format: &str,
    nesting: Nesting,
) -> Result<Checkpoint> {
    let pickle = rebuilder.pickle;
    let mut explorer = Explorer::new(pickle, classes);
    let graph = Graph::build(&rebuilder, &mut explorer)?;
    let is_usual_tensor = |edge: &Edge| matches!(edge.target, Target::Tensor(_)) && !edge.is_corner;
    let usual = Walk::new(&graph, &is_usual_tensor, false);

    // Shared references can double at each level, so count before making anything.
    let mut totals = Totals::default();
    let mut is_named = vec![false; pickle.objects().len()];
    usual.run(&mut explorer, |key, target| {
        if let Target::Tensor(id) = target {
            is_named[id as usize] = true;
        }
        totals.add(key, target)
    })?;

    let mut checkpoint = Checkpoint {
        format: format.into(),
        tensors: with_room(totals.tensors),
        values: Values::Pickle(pickle.bytes.clone()),
        ..Checkpoint::default()
    };
    rebuilder.reserve(totals.tensors);
    let mut explorer = Explorer::new(pickle, classes);
    let mut opened_files = HashSet::default();
    let mut collect = |checkpoint: &mut Checkpoint, key: &str, target| {
        match target {
            Target::Node(node) => match graph.nodes[node as usize].kind {
                Kind::Subclass(tensor) => checkpoint.subclasses.push(Subclass {
                    key: key.into(),
                    class: names::subclass(pickle, tensor).unwrap_or_default().into(),
                    share: dtensor::is_dtensor(pickle, tensor)
                        .then(|| dtensor::share(pickle, tensor)),
                }),
                _ => checkpoint.branches.push(key.into()),
            },
            Target::Tensor(id) => {
                let Rebuilt { tensor, device } = rebuilder
                    .tensor(Value::Object(id))
                    .map_err(|error| error.within(key))?;
                checkpoint.tensors.push(Stored {
                    key: key.into(),
                    tensor,
                    device,
                });
            }
            Target::File(id) if opened_files.insert(id) => {
                add_inner_file(checkpoint, key, &mut rebuilder, id, nesting)
                    .map_err(|error| error.within(key))?;
            }
            Target::File(_) => {}
        }
        Ok(())
    };
    usual.run(&mut explorer, |key, target| {
        collect(&mut checkpoint, key, target)
    })?;

    let is_unnamed = |edge: &Edge| match edge.target {
        Target::Tensor(id) => !is_named[id as usize],
        Target::File(_) => true,
        Target::Node(_) => false,
    };
    if graph.edges.iter().any(is_unnamed) {
        let named = checkpoint.tensors.len();
        Walk::new(&graph, &is_unnamed, true).run(&mut explorer, |key, target| {
            totals.add(key, target)?;
            collect(&mut checkpoint, key, target)?;
            check_tensor_count(checkpoint.tensors.len())
        })?;
        make_unique(&mut checkpoint, named);
    }
    packed_layers::mark_unreadable(pickle, &mut checkpoint.tensors);
    Ok(checkpoint)
}

/// Adds the tensors of a checkpoint that is a bytes value of this one.
fn add_inner_file(
    outer: &mut Checkpoint,
    key: &str,
    rebuilder: &mut Rebuilder<'_>,
    bytes: Id,
    nesting: Nesting,
) -> Result<()> {
    static SIGN_OF_TENSORS: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"_rebuild_|_reconstruct|_frombuffer|data\.pkl|data_offsets")
            .expect("a valid pattern")
    });
    let Ok(file) = rebuilder.embedded(Value::Object(bytes)) else {
        return Ok(());
    };
    if !SIGN_OF_TENSORS.is_match(&file.head(file.len)?) {
        return Ok(());
    }
    match nesting.deeper().and_then(|nesting| nesting.open(&file)) {
        Ok(inner) => {
            outer.branches.push(key.into());
            outer
                .branches
                .extend(inner.branches.iter().map(|branch| Key(key).child(branch)));
            outer
                .tensors
                .extend(inner.tensors.into_iter().map(|stored| stored.under(key)));
        }
        Err(error) if error.kind() == ErrorKind::Limit => return Err(error),
        Err(error) => {
            let error = error.within("the checkpoint inside this bytes value cannot be read");
            let tensor = Tensor::unreadable(DType::U8, &[file.len as usize], error);
            outer.tensors.push(Stored {
                key: key.into(),
                tensor,
                device: None,
            });
        }
    }
    Ok(())
}

/// The names of corners are ours, so they give way: a key that is taken gets a number after `#`.
fn make_unique(checkpoint: &mut Checkpoint, first_of_corners: usize) {
    let (usual, in_corners) = checkpoint.tensors.split_at_mut(first_of_corners);
    let mut uses: HashMap<Arc<str>, usize> =
        usual.iter().map(|stored| (stored.key.clone(), 1)).collect();
    for stored in in_corners {
        let uses = uses.entry(stored.key.clone()).or_default();
        *uses += 1;
        if *uses > 1 {
            stored.key = format!("{}#{uses}", stored.key).into();
        }
    }
    let mut seen = HashSet::default();
    checkpoint
        .branches
        .retain(|branch| seen.insert(branch.clone()));
}

impl Totals {
    fn add(&mut self, key: &str, target: Target) -> Result<()> {
        self.tensors += usize::from(matches!(target, Target::Tensor(_)));
        self.key_bytes += key.len();
        if self.key_bytes > limits::KEY_BYTES {
            bail!(
                Limit,
                "the keys are over the limit of {}",
                text::byte_size(limits::KEY_BYTES as u64)
            );
        }
        check_tensor_count(self.tensors)
    }
}

impl<'a> Walk<'a> {
    fn new(graph: &'a Graph, is_leaf: &'a dyn Fn(&Edge) -> bool, takes_corners: bool) -> Self {
        let leads_to_leaf = graph.nodes_leading_to(is_leaf, takes_corners);
        Self {
            graph,
            is_leaf,
            leads_to_leaf,
            takes_corners,
        }
    }

    /// Calls `visit` with the key of every leaf, and of every branch outside modules, in the
    /// file's order.
    fn run(
        &self,
        explorer: &mut Explorer<'_>,
        mut visit: impl FnMut(&str, Target) -> Result<()>,
    ) -> Result<()> {
        let Graph { nodes, edges, .. } = self.graph;
        let mut is_closed = vec![false; nodes.len()];
        let mut key = String::new();
        let mut stack = vec![Frame {
            node: 0,
            edges_left: nodes[0].edges.clone(),
            key_len: 0,
            is_in_module: false,
        }];
        while let Some(frame) = stack.last_mut() {
            let Some(edge) = frame.edges_left.next().map(|number| &edges[number]) else {
                is_closed[frame.node] =
                    self.takes_corners || nodes[frame.node].kind == Kind::Instance;
                stack.pop();
                continue;
            };
            explorer.spend(1)?;
            if !self.follows(edge, &is_closed) {
                continue;
            }
            let name = explorer.spell(edge.label);
            explorer.spend(name.len() / 64)?;
            key.truncate(frame.key_len);
            key.push_str(&name);
            let adds_segment = !matches!(edge.label, Label::Name(""));
            let Target::Node(child) = edge.target else {
                let key = if adds_segment {
                    &key
                } else {
                    key.trim_end_matches('.')
                };
                visit(key, edge.target)?;
                continue;
            };
            if adds_segment {
                if !frame.is_in_module || matches!(nodes[child as usize].kind, Kind::Subclass(_)) {
                    visit(&key, edge.target)?;
                }
                key.push('.');
            }
            let node = child as usize;
            let is_in_module = frame.is_in_module || nodes[node].kind == Kind::Module;
            if stack.len() > limits::DEPTH {
                bail!(
                    Limit,
                    "a tensor is nested over the limit of {} levels deep",
                    limits::DEPTH
                );
            }
            is_closed[node] = true;
            stack.push(Frame {
                node,
                edges_left: nodes[node].edges.clone(),
                key_len: key.len(),
                is_in_module,
            });
        }
        Ok(())
    }

    fn follows(&self, edge: &Edge, is_closed: &[bool]) -> bool {
        match edge.target {
            Target::Node(node) => {
                (self.takes_corners || !edge.is_corner)
                    && self.leads_to_leaf[node as usize]
                    && !is_closed[node as usize]
            }
            Target::Tensor(_) | Target::File(_) => (self.is_leaf)(edge),
        }
    }
}
