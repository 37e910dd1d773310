//! The model's modules, and the structs that they become.

mod calls;
pub mod layers;
mod structs;

use std::collections::HashMap;
use std::rc::Rc;

pub use calls::{Call, Item, call_tree};
pub use layers::Layer;
pub use structs::{Field, FieldType, Struct};

use crate::error::{Result, bail};
use crate::graph::{Graph, Id, Role, TensorType};

const DEEPEST: usize = 100;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ModuleId(pub usize);

pub const ROOT: ModuleId = ModuleId(0);

/// A module or a tensor of PyTorch's model.
#[derive(Default)]
pub struct Member {
    pub path: String,
    /// The last part of its path.
    pub name: String,
    pub parent: Option<ModuleId>,
    pub children: Vec<ModuleId>,
    /// With its package. A module that is never called has none.
    pub class: Option<String>,
    /// The nodes that each of its calls runs itself.
    pub own_nodes: Vec<Vec<usize>>,
    /// Its attributes as text, where there is no graph to show them at work.
    pub settings: Vec<String>,
    pub tensor: Option<OwnTensor>,
    pub layer: Option<Layer>,
    /// `None` if it leaves no trace in the port but its operations, or is a part of a layer.
    pub field_type: Option<FieldType>,
}

#[derive(Clone)]
pub struct OwnTensor {
    pub id: Id,
    pub of_type: TensorType,
    pub role: Role,
    pub carried: Option<Rc<[f64]>>,
}

pub struct Model {
    pub members: Vec<Member>,
    pub structs: Vec<Struct>,
    pub style: Style,
    by_path: HashMap<String, ModuleId>,
    by_value: HashMap<Id, ModuleId>,
}

/// How fields are named.
#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    /// As Rust would, with rules for the difference.
    Idiomatic,
    /// As the checkpoint does, so that it loads with no rules.
    Verbatim,
}

impl std::ops::Index<ModuleId> for Model {
    type Output = Member;

    fn index(&self, id: ModuleId) -> &Member {
        &self.members[id.0]
    }
}

impl Model {
    pub fn new(style: Style) -> Self {
        Self {
            members: vec![Member::default()],
            structs: Vec::new(),
            style,
            by_path: [(String::new(), ROOT)].into(),
            by_value: HashMap::new(),
        }
    }

    /// Members come in the order in which they first run.
    pub fn of_graph(graph: &Graph) -> Result<Self> {
        let mut model = Self::new(Style::Idiomatic);
        let mut unplaced: HashMap<_, _> =
            graph.state.iter().map(|state| (state.id, state)).collect();
        let mut last_call = HashMap::new();
        for (number, node) in graph.nodes.iter().enumerate() {
            for call in node.origin.calls.iter().filter(|call| is_path(&call.path)) {
                let module = model.member(&call.path)?;
                model.members[module.0].class = Some(call.class.clone());
            }
            if let Some((call, module)) = node
                .origin
                .module()
                .and_then(|call| Some((call, model.find(&call.path)?)))
            {
                let calls = &mut model.members[module.0].own_nodes;
                if last_call.insert(module, &call.key) != Some(&call.key) {
                    calls.push(Vec::new());
                }
                calls.last_mut().expect("a call was begun").push(number);
            }
            for state in node.operands().iter().filter_map(|id| unplaced.remove(id)) {
                model.add_state(graph, state)?;
            }
        }
        for state in graph
            .state
            .iter()
            .filter(|state| unplaced.contains_key(&state.id))
        {
            model.add_state(graph, state)?;
        }
        for module in (1..model.members.len()).map(ModuleId) {
            model.members[module.0].layer = layers::recognise(&model, module, graph);
        }
        model.make_structs();
        Ok(model)
    }

    fn add_state(&mut self, graph: &Graph, state: &crate::graph::State) -> Result<()> {
        let Some(of_type) = graph
            .values
            .tensor(state.id)
            .filter(|tensor| tensor.dims().is_some())
        else {
            bail!(
                "{} holds what no Burn tensor can",
                crate::error::printable(&state.key)
            );
        };
        self.add_tensor(
            &state.key,
            OwnTensor {
                id: state.id,
                of_type,
                role: state.role,
                carried: state.carried.clone(),
            },
        )
    }

    pub fn add_tensor(&mut self, key: &str, tensor: OwnTensor) -> Result<()> {
        let member = self.member(key)?;
        self.by_value.insert(tensor.id, member);
        self.members[member.0].tensor = Some(tensor);
        Ok(())
    }

    /// The member at a path, which is added with those above it if it is new.
    pub fn member(&mut self, path: &str) -> Result<ModuleId> {
        if let Some(known) = self.find(path) {
            return Ok(known);
        }
        if path.matches('.').count() > DEEPEST {
            bail!("modules are nested over the limit of {DEEPEST} deep");
        }
        let (parent, name) = path.rsplit_once('.').unwrap_or(("", path));
        let (parent, id) = (self.member(parent)?, ModuleId(self.members.len()));
        self.members.push(Member {
            path: path.into(),
            name: name.into(),
            parent: Some(parent),
            ..Member::default()
        });
        self.members[parent.0].children.push(id);
        self.by_path.insert(path.into(), id);
        Ok(id)
    }

    pub fn find(&self, path: &str) -> Option<ModuleId> {
        self.by_path.get(path).copied()
    }

    pub fn child(&self, module: ModuleId, name: &str) -> Option<ModuleId> {
        let dot = if module == ROOT { "" } else { "." };
        self.find(&[&self[module].path, dot, name].concat())
    }

    pub fn holder_of(&self, value: Id) -> Option<ModuleId> {
        self.by_value.get(&value).copied()
    }

    pub fn struct_of(&self, module: ModuleId) -> Option<usize> {
        match self[module].field_type {
            Some(FieldType::Struct(number)) => Some(number),
            _ => None,
        }
    }

    /// The members below `from`, down to `to`. `None` unless `to` lies inside `from`.
    pub fn way(&self, from: ModuleId, to: ModuleId) -> Option<Vec<ModuleId>> {
        let mut way: Vec<_> =
            std::iter::successors(Some(to), |&member| self[member].parent).collect();
        way.truncate(way.iter().position(|&member| member == from)?);
        way.reverse();
        Some(way).filter(|way| !way.is_empty())
    }

    /// How a method of `from` names the field of a member inside it.
    pub fn access(&self, from: ModuleId, to: ModuleId) -> Option<String> {
        let (mut code, mut owner) = ("self".to_owned(), from);
        for member in self.way(from, to)? {
            code += &match self.struct_of(owner) {
                Some(number) => self.structs[number].field(&self[member].name)?.access(),
                None => format!("[{}]", self[member].name),
            };
            owner = member;
        }
        Some(code)
    }

    /// The same for a tensor's value, in PyTorch's layout.
    pub fn read(&self, from: ModuleId, value: Id) -> Option<String> {
        let holder = self.holder_of(value)?;
        let owner = self[holder].parent?;
        Some(match (&self[owner].layer, &self[holder].tensor) {
            (Some(layer), _) => self.access(from, owner)? + &layer.read(&self[holder].name),
            (
                _,
                Some(OwnTensor {
                    carried: Some(_), ..
                }),
            ) => self.access(from, holder)? + ".clone()",
            _ => self.access(from, holder)? + ".val()",
        })
    }

    /// The path of a member from one that it lies inside.
    pub fn relative_path(&self, from: ModuleId, to: ModuleId) -> &str {
        self[to].path[self[from].path.len()..].trim_start_matches('.')
    }
}

/// Early versions of torch may give an expression instead.
fn is_path(text: &str) -> bool {
    !text.contains(['[', '(', '\''])
}
