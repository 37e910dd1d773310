//! An exported program: operations in running order, each with its place in the Python.

mod expr;
mod values;

use std::collections::HashMap;
use std::rc::Rc;

pub use expr::{Expr, Func};
pub use values::{Id, Kind, TensorType, Type, Values};

#[derive(Default)]
pub struct Graph {
    pub values: Values,
    pub nodes: Vec<Node>,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub state: Vec<State>,
    /// Conditions on the sizes under which the program is right.
    pub guards: Vec<Expr>,
    /// Sizes for which the model takes another path if they are 1.
    pub above_one: Vec<Expr>,
    /// A trace names the items of `*args` by their positions.
    pub traced_names: HashMap<String, String>,
    /// Each symbol's value in the sample.
    pub hints: HashMap<Rc<str>, i64>,
}

/// A tensor that goes into or comes out of the model.
#[derive(Clone)]
pub struct Port {
    /// The argument's name, if it is an input, and the keys and positions that lead to it.
    pub path: Vec<String>,
    pub id: Id,
}

/// A tensor that belongs to a module.
pub struct State {
    pub key: String,
    pub id: Id,
    pub role: Role,
    /// Its elements, if no checkpoint supplies them.
    pub carried: Option<Rc<[f64]>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Parameter,
    Buffer,
    /// No part of a state dict.
    Constant,
}

#[derive(Clone)]
pub struct Node {
    /// ATen's name, without the overload.
    pub op: String,
    pub args: Vec<(String, Arg)>,
    pub outputs: Vec<Id>,
    pub origin: Rc<Origin>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Arg {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(String),
    Value(Id),
    List(Vec<Arg>),
}

#[derive(Default)]
pub struct Origin {
    /// From the whole model inwards.
    pub calls: Vec<ModuleCall>,
    /// The frames of `forward`, from the outermost.
    pub lines: Vec<Rc<Line>>,
}

#[derive(Clone, PartialEq)]
pub struct ModuleCall {
    /// Differs between the calls of one module.
    pub key: String,
    pub path: String,
    /// With its package.
    pub class: String,
}

#[derive(PartialEq)]
pub struct Line {
    pub file: String,
    pub number: u32,
    pub text: String,
    /// Whether it lies in torch itself.
    pub is_torchs: bool,
}

impl Port {
    /// With the argument's name replaced, if `names` has another.
    pub fn renamed(&self, names: &HashMap<String, String>) -> Self {
        let mut path = self.path.clone();
        if let Some(name) = path.first_mut()
            && let Some(other) = names.get(name)
        {
            name.clone_from(other);
        }
        Self { path, id: self.id }
    }

    /// As a trace and an inputs file spell it: `keys[0]`.
    pub fn key(&self) -> String {
        let rest = self.path.iter().skip(1).map(|step| format!("[{step}]"));
        self.path.first().cloned().into_iter().chain(rest).collect()
    }
}

impl Node {
    pub fn arg(&self, name: &str) -> &Arg {
        let found = self.args.iter().find(|(known, _)| known == name);
        found.map_or(&Arg::None, |(_, arg)| arg)
    }

    /// The tensor that it works on.
    pub fn subject(&self) -> Option<Id> {
        self.args.first()?.1.id()
    }

    pub fn operands(&self) -> Vec<Id> {
        self.args.iter().flat_map(|(_, arg)| arg.ids()).collect()
    }

    /// Another operation from the same line.
    pub fn like<const N: usize>(&self, op: &str, args: [(&str, Arg); N], output: Id) -> Self {
        Self {
            op: op.into(),
            args: args.map(|(name, arg)| (name.into(), arg)).into(),
            outputs: vec![output],
            origin: self.origin.clone(),
        }
    }

    pub fn rename_operands(&mut self, mut new: impl FnMut(Id) -> Id) {
        for (_, arg) in &mut self.args {
            arg.rename(&mut new);
        }
    }
}

impl Arg {
    pub fn id(&self) -> Option<Id> {
        match self {
            Self::Value(id) => Some(*id),
            _ => None,
        }
    }

    pub fn int(&self) -> Option<i64> {
        match self {
            Self::Int(value) => Some(*value),
            _ => None,
        }
    }

    pub fn number(&self) -> Option<f64> {
        match self {
            Self::Bool(value) => Some(u8::from(*value).into()),
            Self::Int(value) => Some(*value as f64),
            Self::Float(value) => Some(*value),
            _ => None,
        }
    }

    /// A list's items. Anything else but `None` is a list of one.
    pub fn items(&self) -> &[Self] {
        match self {
            Self::List(items) => items,
            Self::None => &[],
            one => std::slice::from_ref(one),
        }
    }

    pub fn ints(&self) -> Option<Vec<i64>> {
        self.items().iter().map(Self::int).collect()
    }

    fn ids(&self) -> Vec<Id> {
        match self {
            Self::List(items) => items.iter().flat_map(Self::ids).collect(),
            _ => self.id().into_iter().collect(),
        }
    }

    fn rename(&mut self, new: &mut impl FnMut(Id) -> Id) {
        match self {
            Self::Value(id) => *id = new(*id),
            Self::List(items) => items.iter_mut().for_each(|item| item.rename(new)),
            _ => {}
        }
    }
}

impl Origin {
    pub fn module(&self) -> Option<&ModuleCall> {
        self.calls.last()
    }

    /// The line in the `forward` of the call at `depth`. Frames outside the first may be a wrapper's.
    pub fn line_at(&self, depth: usize) -> Option<&Rc<Line>> {
        self.lines
            .get((self.lines.len() + depth).checked_sub(self.calls.len())?)
    }
}

impl Graph {
    /// Replaces symbols in every size and guard.
    pub fn substitute(&mut self, replacement: &impl Fn(&str) -> Option<Expr>) {
        self.values.substitute(replacement);
        for guard in self.guards.iter_mut().chain(&mut self.above_one) {
            *guard = guard.substitute(replacement);
        }
    }
}

/// A dimension that may count from the end. A scalar has the one dimension of its Burn tensor.
pub fn axis(dim: i64, rank: usize) -> Option<usize> {
    let rank = rank.max(1) as i64;
    (-rank..rank)
        .contains(&dim)
        .then(|| dim.rem_euclid(rank) as usize)
}
