//! A pickle's objects as a graph whose leaves are tensors.

use std::ops::Range;

use foldhash::HashMap;

use super::contents::{Contents, Explorer, Item, Kind, Label};
use super::names::tensor_state;
use super::rebuild::Rebuilder;
use crate::error::Result;
use crate::format::checkpoint::Stored;
use crate::format::pickle::{Id, Object, Pickle, Value};
use crate::format::sniff::{self, Content};

/// Containers up to this size are looked through at once, which keeps a long log out of the graph.
const SMALL_CONTAINER: usize = 32;
/// No file that holds a tensor is shorter.
const SHORTEST_FILE: usize = 48;

/// Node 0 holds the pickle's root.
#[derive(Default)]
pub struct Graph {
    pub nodes: Vec<Node>,
    pub edges: Vec<Edge>,
    /// Sorted.
    parents: Vec<Parent>,
}

pub struct Node {
    pub kind: Kind,
    pub edges: Range<usize>,
}

#[derive(Clone, Copy)]
pub struct Edge {
    pub label: Label,
    pub target: Target,
    pub is_corner: bool,
}

#[derive(Clone, Copy)]
pub enum Target {
    Tensor(Id),
    /// Bytes that start as a checkpoint does.
    File(Id),
    Node(u32),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Parent {
    child: u32,
    parent: u32,
    is_corner: bool,
}

struct Builder<'a> {
    rebuilder: &'a Rebuilder<'a>,
    graph: Graph,
    /// The object of each node from 1 on.
    objects: Vec<Value>,
    node_of_object: HashMap<Id, u32>,
}

impl Graph {
    pub fn build(rebuilder: &Rebuilder<'_>, explorer: &mut Explorer<'_>) -> Result<Self> {
        let pickle = rebuilder.pickle;
        let mut builder = Builder {
            rebuilder,
            graph: Self::default(),
            objects: Vec::new(),
            node_of_object: HashMap::default(),
        };
        let root_name = if rebuilder.is_tensor(pickle.root)
            || super::dtensor::is_dtensor(pickle, pickle.root)
        {
            Stored::ROOT
        } else {
            ""
        };
        builder.add_node(Contents {
            kind: Kind::Container,
            usual: vec![Item::named(root_name, pickle.root)],
            corners: pickle
                .detached
                .iter()
                .map(|&value| Item::named("detached", value))
                .collect(),
        });
        while let Some(&object) = builder.objects.get(builder.graph.nodes.len() - 1) {
            builder.add_node(explorer.contents(object)?);
        }
        builder.graph.parents.sort_unstable();
        Ok(builder.graph)
    }

    /// For each node, whether a path leads from it to a leaf that `is_wanted` accepts.
    pub fn nodes_leading_to(
        &self,
        is_wanted: impl Fn(&Edge) -> bool,
        through_corners: bool,
    ) -> Vec<bool> {
        let holds_leaf = |node: &Node| self.edges[node.edges.clone()].iter().any(&is_wanted);
        let mut leads_on: Vec<bool> = self.nodes.iter().map(holds_leaf).collect();
        let mut pending: Vec<u32> = (0..self.nodes.len() as u32)
            .filter(|&node| leads_on[node as usize])
            .collect();
        while let Some(child) = pending.pop() {
            let first = self.parents.partition_point(|link| link.child < child);
            for link in self.parents[first..]
                .iter()
                .take_while(|link| link.child == child)
            {
                if (through_corners || !link.is_corner) && !leads_on[link.parent as usize] {
                    leads_on[link.parent as usize] = true;
                    pending.push(link.parent);
                }
            }
        }
        leads_on
    }
}

impl Builder<'_> {
    fn add_node(
        &mut self,
        Contents {
            kind,
            usual,
            corners,
        }: Contents,
    ) {
        let first_edge = self.graph.edges.len();
        for item in usual {
            self.add_edge(item, false, kind);
        }
        for item in corners {
            self.add_edge(item, true, kind);
        }
        let edges = first_edge..self.graph.edges.len();
        self.graph.nodes.push(Node { kind, edges });
    }

    fn add_edge(&mut self, Item { label, value }: Item, is_corner: bool, holder: Kind) {
        let pickle = self.rebuilder.pickle;
        let Some(id) = value.id() else { return };
        if self.rebuilder.is_tensor(value) {
            self.graph.edges.push(Edge {
                label,
                target: Target::Tensor(id),
                is_corner,
            });
            // A parameter's attributes are its module's unsaved state.
            if let Some(state) = tensor_state(pickle, value).filter(|_| holder != Kind::Module) {
                self.link_to_node(label, state, true);
            }
        } else if let Some(head) = pickle.binary_head(value, SHORTEST_FILE) {
            if starts_as_a_checkpoint(&head) {
                self.graph.edges.push(Edge {
                    label,
                    target: Target::File(id),
                    is_corner: true,
                });
            }
        } else {
            self.link_to_node(label, value, is_corner);
        }
    }

    fn link_to_node(&mut self, label: Label, value: Value, is_corner: bool) {
        let Some(id) = value
            .id()
            .filter(|_| may_hold_tensors(self.rebuilder.pickle, value))
        else {
            return;
        };
        let child = *self.node_of_object.entry(id).or_insert_with(|| {
            self.objects.push(value);
            self.objects.len() as u32
        });
        let parent = self.graph.nodes.len() as u32;
        self.graph.parents.push(Parent {
            child,
            parent,
            is_corner,
        });
        self.graph.edges.push(Edge {
            label,
            target: Target::Node(child),
            is_corner,
        });
    }
}

fn starts_as_a_checkpoint(head: &[u8]) -> bool {
    head.len() == SHORTEST_FILE
        && matches!(
            sniff::identify_head(head),
            Ok(Content::Pickle | Content::Zip | Content::Safetensors)
        )
}

fn may_hold_tensors(pickle: &Pickle, value: Value) -> bool {
    let is_plain = |value: Value| {
        matches!(
            pickle.object(value),
            None | Some(Object::Text(_) | Object::Global(_))
        )
    };
    match pickle.object(value) {
        Some(Object::Call(_) | Object::Persistent(_)) => true,
        Some(Object::Dict(items)) => {
            items.len() > SMALL_CONTAINER
                || !items
                    .iter()
                    .all(|&(key, value)| is_plain(key) && is_plain(value))
        }
        _ => pickle.sequence(value).is_some_and(|elements| {
            elements.len() > SMALL_CONTAINER || !elements.iter().copied().all(is_plain)
        }),
    }
}
