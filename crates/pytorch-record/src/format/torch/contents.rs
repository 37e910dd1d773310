//! What an object of a pickle holds, and under which names.
//!
//! Everything that an object refers to is among its contents, but for a module's unsaved state.
//! That is what keeps a tensor from vanishing in a kind of object that nobody has met yet.

use std::borrow::Cow;

use foldhash::{HashMap, HashSet};

use super::script::Classes;
use super::{labels, names, numpy};
use crate::error::{Result, error};
use crate::format::pickle::{Object, Pickle, Value};
use crate::limits;

/// The calls that rebuild an `fx.GraphModule` from its attributes.
const GRAPH_MODULES: &str = "torch.fx.graph_module.reduce_";
const COMPILED_MODULE: &str = "torch._dynamo.eval_frame.OptimizedModule";
/// The packed weights of a quantized layer, in a module and in TorchScript.
const PACKED_WEIGHTS: &str = "torch.ScriptObject";
const SCRIPT_PACKED_WEIGHTS: &str = "__torch__.torch.classes.";

#[derive(Default)]
pub struct Contents {
    pub kind: Kind,
    /// Items, elements, attributes, or a module's state.
    pub usual: Vec<Item>,
    /// Anything else. A tensor gets a key through these only if it has no other.
    pub corners: Vec<Item>,
}

#[derive(Default, Clone, Copy, PartialEq)]
pub enum Kind {
    #[default]
    Container,
    Module,
    /// Any other object. Objects refer to each other freely, so each is entered by its first
    /// path only.
    Instance,
    /// A tensor that wraps others.
    Subclass(Value),
}

#[derive(Clone, Copy)]
pub struct Item {
    pub label: Label,
    pub value: Value,
}

#[derive(Clone, Copy)]
pub enum Label {
    Key {
        key: Value,
        position: u32,
    },
    Position(u32),
    /// The key at this position, as an object in its own right.
    KeyItself(u32),
    /// An empty name adds no segment.
    Name(&'static str),
}

/// Looks into a pickle's objects, for a bounded number of steps.
pub struct Explorer<'a> {
    pub pickle: &'a Pickle,
    /// For TorchScript.
    classes: Option<&'a Classes>,
    steps_left: usize,
}

impl Item {
    pub fn named(name: &'static str, value: Value) -> Self {
        Self {
            label: Label::Name(name),
            value,
        }
    }
}

impl<'a> Explorer<'a> {
    pub fn new(pickle: &'a Pickle, classes: Option<&'a Classes>) -> Self {
        Self {
            pickle,
            classes,
            steps_left: limits::REVISITS + 4 * pickle.len,
        }
    }

    pub fn spend(&mut self, steps: usize) -> Result<()> {
        self.steps_left = self.steps_left.checked_sub(steps).ok_or_else(|| {
            error!(
                Limit,
                "shared references repeat its contents over the limit of {} times",
                limits::REVISITS
            )
        })?;
        Ok(())
    }

    /// A key without a spelling gets `#` and its position, which no number can be mistaken for.
    pub fn spell(&self, label: Label) -> Cow<'a, str> {
        match label {
            Label::Key { key, position } => labels::spell(self.pickle, key).unwrap_or_else(|| {
                // An optimizer's state is keyed by parameter, and its state dict by position.
                let is_parameter = self
                    .pickle
                    .call(key)
                    .is_some_and(|(name, _)| name.contains("_rebuild_parameter"));
                format!("{}{position}", if is_parameter { "" } else { "#" }).into()
            }),
            Label::Position(position) => position.to_string().into(),
            Label::KeyItself(position) => format!("keys.{position}").into(),
            Label::Name(name) => name.into(),
        }
    }

    pub fn contents(&mut self, value: Value) -> Result<Contents> {
        let pickle = self.pickle;
        let dict = names::wrapped_attributes(pickle, value).unwrap_or(value);
        let mut contents = Contents::default();
        if dict != value {
            contents.kind = Kind::Subclass(value);
        }
        if let Some(items) = self.items(Some(dict))? {
            contents.usual = items;
        } else if let Some(elements) = self.elements(value) {
            self.spend(elements.len())?;
            contents.usual = by_position(elements);
        } else {
            let attributes = self.items(pickle.attributes(value))?;
            if let Some(module) = self.module(value, attributes.as_deref())? {
                return Ok(module);
            }
            contents.kind = Kind::Instance;
            contents.usual = attributes.unwrap_or_default();
        }
        contents.corners = self.corners(value, &contents.usual);
        Ok(contents)
    }

    fn elements(&self, value: Value) -> Option<&'a [Value]> {
        let pickle = self.pickle;
        match pickle.call(value) {
            Some((class, &[fields, ..])) if class.starts_with("torch.return_types.") => {
                pickle.sequence(fields)
            }
            _ => pickle
                .elements(value)
                .or_else(|| numpy::objects(pickle, value)),
        }
    }

    fn items(&mut self, dict: Option<Value>) -> Result<Option<Vec<Item>>> {
        let Some(items) = dict.and_then(|dict| self.pickle.items(dict)) else {
            return Ok(None);
        };
        self.spend(items.len())?;
        let item = |(position, &(key, value))| Item {
            label: Label::Key { key, position },
            value,
        };
        Ok(Some((0..).zip(&*items).map(item).collect()))
    }

    fn corners(&self, value: Value, usual: &[Item]) -> Vec<Item> {
        let pickle = self.pickle;
        let mut corners = Vec::new();
        match pickle.object(value) {
            Some(Object::Call(call)) => {
                if let Some(filling) = &call.filling {
                    let state_name = if pickle.attributes(value) == filling.state {
                        ""
                    } else {
                        "state"
                    };
                    corners.extend(filling.state.map(|state| Item::named(state_name, state)));
                    corners.extend(
                        filling
                            .keywords
                            .map(|keywords| Item::named("kwargs", keywords)),
                    );
                    if !filling.items.is_empty() {
                        corners.extend(by_position(&filling.elements));
                    }
                }
                corners.push(Item::named("args", Value::Object(call.arguments)));
                corners.push(Item::named("function", Value::Object(call.callee)));
            }
            Some(&Object::Persistent(id)) => corners.push(Item::named("id", id)),
            _ => {}
        }
        for item in usual {
            if let Label::Key { key, position } = item.label
                && key.id().is_some()
                && pickle.string(key).is_none()
            {
                corners.push(Item {
                    label: Label::KeyItself(position),
                    value: key,
                });
            }
        }
        corners
    }

    /// What a module's `state_dict()` holds, if the value is a module.
    fn module(&mut self, value: Value, attributes: Option<&[Item]>) -> Result<Option<Contents>> {
        let pickle = self.pickle;
        let (class, arguments) = pickle.call(value).unwrap_or_default();
        let state = match (class, arguments, attributes, self.classes) {
            (_, _, Some(attributes), Some(classes)) => {
                self.script_state(class, attributes, classes)
            }
            (COMPILED_MODULE, &[module, ..], ..) => Some(vec![Item::named("_orig_mod", module)]),
            // Its state is the weights and the name of their class.
            (PACKED_WEIGHTS, ..) => {
                let pair = pickle.state(value).and_then(|state| pickle.pair(state));
                pair.map(|(weights, _)| vec![Item::named("", weights)])
            }
            (_, _, Some(attributes), None) => self.module_state(attributes)?,
            _ if class.starts_with(GRAPH_MODULES) => {
                let body = arguments
                    .iter()
                    .copied()
                    .find(|&argument| pickle.item(argument, "_modules").is_some());
                let attributes = self.items(body)?.unwrap_or_default();
                self.module_state(&attributes)?
            }
            _ => None,
        };
        Ok(state.map(|usual| Contents {
            kind: Kind::Module,
            usual,
            corners: Vec::new(),
        }))
    }

    /// Parameters, persistent buffers and children, if the attributes are a module's.
    fn module_state(&mut self, attributes: &[Item]) -> Result<Option<Vec<Item>>> {
        let pickle = self.pickle;
        let name = |item: &Item| match item.label {
            Label::Key { key, .. } => pickle.string(key),
            _ => None,
        };
        let find = |wanted: &str| {
            let found = attributes
                .iter()
                .find(|item| name(item) == Some(wanted.as_bytes()));
            found.map(|item| item.value)
        };
        let (Some(parameters), Some(mut buffers), Some(children)) = (
            self.items(find("_parameters"))?,
            self.items(find("_buffers"))?,
            self.items(find("_modules"))?,
        ) else {
            return Ok(None);
        };
        let transient = find("_non_persistent_buffers_set")
            .and_then(|set| pickle.elements(set))
            .unwrap_or_default();
        self.spend(transient.len())?;
        let transient: HashSet<_> = transient
            .iter()
            .map(|&buffer| pickle.string(buffer))
            .collect();
        buffers.retain(|buffer| !transient.contains(&name(buffer)));
        // Quantized layers keep their weights in plain attributes.
        let packed = attributes
            .iter()
            .filter(|item| self.class_of(item) == PACKED_WEIGHTS)
            .copied()
            .collect();
        Ok(Some([parameters, buffers, packed, children].concat()))
    }

    fn script_state(
        &self,
        class: &str,
        attributes: &[Item],
        classes: &Classes,
    ) -> Option<Vec<Item>> {
        let names = classes.state_names(class)?;
        let ranks: HashMap<&str, usize> = names.iter().map(String::as_str).zip(0..).collect();
        // Children come after parameters and buffers.
        let rank = |item: &Item| {
            let class = self.class_of(item);
            let is_child =
                classes.state_names(class).is_some() || class.starts_with(SCRIPT_PACKED_WEIGHTS);
            ranks
                .get(&*self.spell(item.label))
                .copied()
                .or(is_child.then_some(usize::MAX))
        };
        let mut state: Vec<_> = attributes
            .iter()
            .filter(|item| rank(item).is_some())
            .copied()
            .collect();
        state.sort_by_cached_key(rank);
        Some(state)
    }

    fn class_of(&self, item: &Item) -> &'a str {
        self.pickle.call(item.value).map_or("", |(class, _)| class)
    }
}

/// The elements that are objects.
fn by_position(elements: &[Value]) -> Vec<Item> {
    let objects = (0..)
        .zip(elements)
        .filter(|(_, element)| element.id().is_some());
    objects
        .map(|(position, &value)| Item {
            label: Label::Position(position),
            value,
        })
        .collect()
}
