//! The values of a program, and their types.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use super::{Arg, Expr};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Id(pub usize);

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Type {
    Tensor(TensorType),
    /// A number that follows from the inputs' sizes.
    Size(Expr),
    /// Values that are handed on together, such as each layer's keys.
    List(Rc<[Id]>),
    Device,
    /// What no Burn tensor can hold.
    Foreign,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct TensorType {
    pub kind: Kind,
    pub shape: Rc<[Expr]>,
    /// Torch's own code, and whether it lies in C order there. They tell a view from a copy.
    pub dtype: u32,
    pub is_contiguous: bool,
}

/// In the order of promotion.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Kind {
    Bool,
    Int,
    Float,
}

/// Every pass adds values while it reads others.
#[derive(Default)]
pub struct Values {
    types: RefCell<Vec<Type>>,
    /// Equal sizes and lists are one value.
    shared: RefCell<HashMap<Type, Id>>,
}

impl Values {
    pub fn add(&self, of_type: Type) -> Id {
        let mut types = self.types.borrow_mut();
        types.push(of_type);
        Id(types.len() - 1)
    }

    pub fn shared(&self, of_type: Type) -> Id {
        *self
            .shared
            .borrow_mut()
            .entry(of_type)
            .or_insert_with_key(|new| self.add(new.clone()))
    }

    pub fn add_like(&self, id: Id) -> Id {
        self.add(self.get(id))
    }

    pub fn get(&self, id: Id) -> Type {
        self.types.borrow()[id.0].clone()
    }

    pub fn set(&self, id: Id, of_type: Type) {
        self.types.borrow_mut()[id.0] = of_type;
    }

    pub fn tensor(&self, id: Id) -> Option<TensorType> {
        match self.get(id) {
            Type::Tensor(tensor) => Some(tensor),
            _ => None,
        }
    }

    /// Empty unless it is a tensor.
    pub fn shape(&self, id: Id) -> Rc<[Expr]> {
        self.tensor(id)
            .map(|tensor| tensor.shape)
            .unwrap_or_default()
    }

    pub fn members(&self, id: Id) -> Rc<[Id]> {
        match self.get(id) {
            Type::List(members) => members,
            _ => Rc::default(),
        }
    }

    pub fn size_arg(&self, size: &Expr) -> Arg {
        size.constant().map_or_else(
            || Arg::Value(self.shared(Type::Size(size.clone()))),
            Arg::Int,
        )
    }

    pub fn shape_arg(&self, id: Id) -> Arg {
        Arg::List(
            self.shape(id)
                .iter()
                .map(|size| self.size_arg(size))
                .collect(),
        )
    }

    pub fn ids(&self) -> impl Iterator<Item = Id> + use<> {
        (0..self.types.borrow().len()).map(Id)
    }

    pub(super) fn substitute(&self, replacement: &impl Fn(&str) -> Option<Expr>) {
        self.shared.borrow_mut().clear();
        for of_type in self.types.borrow_mut().iter_mut() {
            match of_type {
                Type::Tensor(tensor) => {
                    tensor.shape = tensor
                        .shape
                        .iter()
                        .map(|size| size.substitute(replacement))
                        .collect()
                }
                Type::Size(size) => *size = size.substitute(replacement),
                _ => {}
            }
        }
    }
}

impl TensorType {
    pub fn fixed(kind: Kind, shape: &[usize]) -> Self {
        Self {
            kind,
            shape: shape.iter().map(|&len| Expr::Int(len as i64)).collect(),
            dtype: 0,
            is_contiguous: true,
        }
    }

    /// Of the Burn tensor, which has one dimension where torch's has none.
    pub fn rank(&self) -> usize {
        self.shape.len().max(1)
    }

    /// The values of an integer type of under 32 bits, to which a cast wraps around.
    pub fn narrow_range(&self) -> Option<std::ops::Range<i64>> {
        match self.dtype {
            1 => Some(0..256),
            2 => Some(-128..128),
            3 => Some(-32768..32768),
            28 => Some(0..65536),
            _ => None,
        }
    }

    /// `None` if a size is dynamic.
    pub fn dims(&self) -> Option<Vec<usize>> {
        self.shape
            .iter()
            .map(|size| size.constant()?.try_into().ok())
            .collect()
    }
}

impl Kind {
    /// By the codes of torch's export schema. Complex numbers and 8-bit floats have none.
    pub fn of_dtype(code: u32) -> Option<Self> {
        match code {
            1..=5 | 28 => Some(Self::Int),
            6..=8 | 13 => Some(Self::Float),
            12 => Some(Self::Bool),
            _ => None,
        }
    }

    /// The Burn type of such a tensor.
    pub fn tensor_type(self, rank: usize) -> String {
        format!("Tensor{}", self.generics(rank))
    }

    pub fn generics(self, rank: usize) -> String {
        match self {
            Self::Float => format!("<{}>", rank.max(1)),
            _ => format!("<{}, {self:?}>", rank.max(1)),
        }
    }
}
