//! Names the tensors in a pickle: containers flatten with dots, and a module gives its `state_dict()` keys.

use std::borrow::Cow;

use foldhash::{HashMap, HashSet};

use super::rebuild::{Rebuilder, wrapped_attributes};
use super::script::Classes;
use crate::error::{Result, bail};
use crate::format::pickle::{Id, Object, Pickle, Value};
use crate::format::{Checkpoint, Stored, Values, check_tensor_count};
use crate::limits;
use crate::read::with_room;

/// The containers of a pickle, without what leads to no tensor. Node 0 holds the root.
struct Graph<'a> {
    pickle: &'a Pickle,
    nodes: Vec<Node>,
    steps_left: usize,
}

#[derive(Default)]
struct Node {
    kind: Kind,
    children: Vec<(Label, Child)>,
}

#[derive(Default, Clone, Copy, PartialEq)]
enum Kind {
    #[default]
    Container,
    Module,
    /// Any other object. Objects refer to each other freely, so each is entered by its first path only.
    Instance,
}

#[derive(Clone, Copy)]
enum Label {
    /// A dict key, and its position for keys that have no spelling.
    Key(Value, u32),
    Position(u32),
    Name(&'static str),
}

#[derive(Clone, Copy)]
enum Child {
    Tensor(Id),
    Node(u32),
}

pub fn flatten(
    mut rebuilder: Rebuilder<'_>,
    classes: Option<&Classes>,
    format: &str,
) -> Result<Checkpoint> {
    let pickle = rebuilder.pickle;
    let mut graph = Graph::build(&rebuilder, classes)?;
    // Shared references can double at each level, so count before making anything.
    let (mut count, mut key_bytes) = (0, 0);
    graph.walk(|key, tensor| {
        count += usize::from(tensor.is_some());
        key_bytes += key.len();
        if key_bytes > limits::KEY_BYTES {
            bail!(
                Limit,
                "the keys are over the limit of {}",
                crate::text::byte_size(limits::KEY_BYTES as u64)
            );
        }
        check_tensor_count(count)
    })?;
    let values = Values::Pickle(pickle.bytes.clone());
    let mut checkpoint = Checkpoint {
        format: format.into(),
        tensors: with_room(count),
        values,
        ..Checkpoint::default()
    };
    graph.steps_left = usize::MAX;
    rebuilder.reserve(count);
    graph.walk(|key, tensor| {
        match tensor {
            Some(id) => {
                let (tensor, device) = rebuilder
                    .tensor(Value::Object(id))
                    .map_err(|error| error.within(key))?;
                checkpoint.tensors.push(Stored {
                    key: key.into(),
                    tensor,
                    device,
                });
            }
            None => checkpoint.branches.push(key.into()),
        }
        Ok(())
    })?;
    Ok(checkpoint)
}

impl<'a> Graph<'a> {
    fn build(rebuilder: &Rebuilder<'a>, classes: Option<&Classes>) -> Result<Self> {
        let pickle = rebuilder.pickle;
        let mut graph = Self {
            pickle,
            nodes: Vec::new(),
            steps_left: limits::REVISITS + 4 * pickle.len,
        };
        let root_label = Label::Name(if rebuilder.is_tensor(pickle.root) {
            "tensor"
        } else {
            ""
        });
        let (mut numbers, mut queue) = (HashMap::<Id, u32>::default(), vec![Value::None]);
        let mut edges = Vec::new();
        while let Some(&value) = queue.get(graph.nodes.len()) {
            let number = graph.nodes.len() as u32;
            let (kind, contents) = if number == 0 {
                (Kind::Container, vec![(root_label, pickle.root)])
            } else {
                graph.contents(value, classes)?
            };
            let child = |(label, value): (Label, Value)| {
                let id = value.id()?;
                if rebuilder.is_tensor(value) {
                    return Some((label, Child::Tensor(id)));
                }
                let (Object::Tuple(_) | Object::List(_) | Object::Dict(_) | Object::Call(_)) =
                    pickle.object(value)?
                else {
                    return None;
                };
                let child = *numbers.entry(id).or_insert_with(|| {
                    queue.push(value);
                    queue.len() as u32 - 1
                });
                edges.push((child, number));
                Some((label, Child::Node(child)))
            };
            graph.nodes.push(Node {
                kind,
                children: contents.into_iter().filter_map(child).collect(),
            });
        }
        graph.prune(edges);
        Ok(graph)
    }

    /// Drops the children that lead to no tensor. `edges` go from child to parent.
    fn prune(&mut self, mut edges: Vec<(u32, u32)>) {
        edges.sort_unstable();
        let holds_tensor = |node: &Node| {
            node.children
                .iter()
                .any(|child| matches!(child.1, Child::Tensor(_)))
        };
        let mut is_fertile: Vec<bool> = self.nodes.iter().map(holds_tensor).collect();
        let mut pending: Vec<u32> = (0..)
            .zip(&is_fertile)
            .filter_map(|(node, &fertile)| fertile.then_some(node))
            .collect();
        while let Some(node) = pending.pop() {
            let parents = edges[edges.partition_point(|edge| edge.0 < node)..]
                .iter()
                .take_while(|edge| edge.0 == node);
            pending.extend(
                parents
                    .map(|edge| edge.1)
                    .filter(|&parent| !std::mem::replace(&mut is_fertile[parent as usize], true)),
            );
        }
        for node in &mut self.nodes {
            node.children.retain(
                |child| !matches!(child.1, Child::Node(node) if !is_fertile[node as usize]),
            );
        }
    }

    fn contents(
        &mut self,
        value: Value,
        classes: Option<&Classes>,
    ) -> Result<(Kind, Vec<(Label, Value)>)> {
        let pickle = self.pickle;
        let (class, arguments) = pickle.call(value).unwrap_or_default();
        if let Some(items) = self.entries(wrapped_attributes(pickle, value).or(Some(value)))? {
            return Ok((Kind::Container, items));
        }
        if let Some(elements) = pickle.elements(value) {
            self.spend(elements.len())?;
            let objects = (0..)
                .zip(elements)
                .filter(|(_, element)| element.id().is_some());
            return Ok((
                Kind::Container,
                objects
                    .map(|(position, &element)| (Label::Position(position), element))
                    .collect(),
            ));
        }
        let attributes = self.entries(pickle.attributes(value))?.unwrap_or_default();
        if let Some(classes) = classes {
            return Ok((Kind::Module, self.script_state(class, attributes, classes)));
        }
        if let Some(state) = self.module_state(&attributes)? {
            return Ok((Kind::Module, state));
        }
        Ok(match (class, arguments) {
            ("torch._dynamo.eval_frame.OptimizedModule", &[module, ..]) => {
                (Kind::Module, vec![(Label::Name("_orig_mod"), module)])
            }
            // The packed weights of a quantized layer, and the name of their class.
            ("torch.ScriptObject", _) => {
                let packed = pickle.state(value).and_then(|state| pickle.pair(state));
                (
                    Kind::Module,
                    packed
                        .map(|state| (Label::Name(""), state.0))
                        .into_iter()
                        .collect(),
                )
            }
            _ => (Kind::Instance, attributes),
        })
    }

    fn entries(&mut self, dict: Option<Value>) -> Result<Option<Vec<(Label, Value)>>> {
        let Some(items) = dict.and_then(|dict| self.pickle.items(dict)) else {
            return Ok(None);
        };
        self.spend(items.len())?;
        Ok(Some(
            (0..)
                .zip(&*items)
                .map(|(position, &(key, value))| (Label::Key(key, position), value))
                .collect(),
        ))
    }

    /// Parameters, persistent buffers and children, if the attributes are a module's.
    fn module_state(
        &mut self,
        attributes: &[(Label, Value)],
    ) -> Result<Option<Vec<(Label, Value)>>> {
        let pickle = self.pickle;
        let name = |label| {
            if let Label::Key(key, _) = label {
                pickle.string(key)
            } else {
                None
            }
        };
        let find = |wanted: &str| {
            attributes
                .iter()
                .find(|entry| name(entry.0) == Some(wanted.as_bytes()))
        };
        let mut dict = |wanted| self.entries(find(wanted).map(|entry| entry.1));
        let (Some(mut state), Some(buffers), Some(modules)) =
            (dict("_parameters")?, dict("_buffers")?, dict("_modules")?)
        else {
            return Ok(None);
        };
        let transient = find("_non_persistent_buffers_set")
            .and_then(|entry| pickle.elements(entry.1))
            .unwrap_or_default();
        self.spend(transient.len())?;
        let transient: HashSet<_> = transient
            .iter()
            .map(|&buffer| pickle.string(buffer))
            .collect();
        state.extend(
            buffers
                .into_iter()
                .filter(|buffer| !transient.contains(&name(buffer.0))),
        );
        // Quantized layers keep their weights packed, in plain attributes.
        state.extend(attributes.iter().filter(|entry| {
            pickle
                .call(entry.1)
                .is_some_and(|(class, _)| class == "torch.ScriptObject")
        }));
        state.extend(modules);
        Ok(Some(state))
    }

    fn script_state(
        &self,
        class: &str,
        attributes: Vec<(Label, Value)>,
        classes: &Classes,
    ) -> Vec<(Label, Value)> {
        let Some(names) = classes.state_names(class) else {
            return Vec::new();
        };
        let ranks: HashMap<&str, usize> = names.iter().map(String::as_str).zip(0..).collect();
        let rank = |&(label, value): &(Label, Value)| {
            let is_module = self
                .pickle
                .call(value)
                .is_some_and(|(class, _)| classes.state_names(class).is_some());
            ranks
                .get(&*self.spell(label))
                .copied()
                .or(is_module.then_some(usize::MAX))
        };
        let mut state: Vec<_> = attributes
            .into_iter()
            .filter(|entry| rank(entry).is_some())
            .collect();
        state.sort_by_cached_key(rank);
        state
    }

    fn spell(&self, label: Label) -> Cow<'a, str> {
        match label {
            Label::Key(key, position) => self
                .pickle
                .label(key)
                .unwrap_or_else(|| position.to_string().into()),
            Label::Position(position) => position.to_string().into(),
            Label::Name(name) => name.into(),
        }
    }

    fn spend(&mut self, steps: usize) -> Result<()> {
        match self.steps_left.checked_sub(steps) {
            Some(left) => self.steps_left = left,
            None => bail!(
                Limit,
                "shared references repeat its contents over the limit of {} times",
                limits::REVISITS
            ),
        }
        Ok(())
    }

    /// Calls `visit` with the key of every tensor, and of every branch outside modules, in the file's order.
    fn walk(&mut self, mut visit: impl FnMut(&str, Option<Id>) -> Result<()>) -> Result<()> {
        let mut is_entered = vec![false; self.nodes.len()];
        let mut key = String::new();
        // A node, its next child, the length of its key with the dot, and whether it is within a module.
        let mut stack = vec![(0, 0, 0, false)];
        while let Some((node, next, key_len, in_module)) = stack.pop() {
            let Some(&(label, child)) = self.nodes[node].children.get(next) else {
                is_entered[node] = self.nodes[node].kind == Kind::Instance;
                continue;
            };
            stack.push((node, next + 1, key_len, in_module));
            let name = self.spell(label);
            self.spend(1 + name.len() / 64)?;
            key.truncate(key_len);
            key.push_str(&name);
            match child {
                Child::Tensor(id) => visit(&key, Some(id))?,
                Child::Node(child) if is_entered[child as usize] => {}
                Child::Node(_) if stack.len() > limits::DEPTH => {
                    bail!(
                        Limit,
                        "a tensor is nested over the limit of {} levels deep",
                        limits::DEPTH
                    )
                }
                Child::Node(child) => {
                    is_entered[child as usize] = true;
                    if !matches!(label, Label::Name("")) {
                        if !in_module {
                            visit(&key, None)?;
                        }
                        key.push('.');
                    }
                    stack.push((
                        child as usize,
                        0,
                        key.len(),
                        in_module || self.nodes[child as usize].kind == Kind::Module,
                    ));
                }
            }
        }
        Ok(())
    }
}
