//! A node's arguments as code.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt;
use std::rc::Rc;

use super::Lowered;
use crate::body::sizes::{Dimensions, may_be_negative, spell};
use crate::code::{self, borrowed, float_hole, hole, list, moved, receiver, size_hole};
use crate::graph::{Arg, Expr, Graph, Kind, Node, TensorType, Type, axis};

/// They choose a layout, a kernel or a gradient's form. The dtype shows in the output's type.
const IDLE_ARGUMENTS: [&str; 12] = [
    "dtype",
    "layout",
    "device",
    "pin_memory",
    "memory_format",
    "non_blocking",
    "copy",
    "implicit",
    "cudnn_enabled",
    "cudnn_enable",
    "sparse_grad",
    "sparse",
];

pub struct Op<'a> {
    pub node: &'a Node,
    pub graph: &'a Graph,
    /// The first one.
    pub output: TensorType,
    dimensions: &'a Dimensions,
    read: RefCell<HashSet<String>>,
    has_booleans_as_integers: bool,
}

/// A tensor's expression.
#[derive(Clone)]
pub struct Operand {
    pub code: String,
    pub kind: Kind,
    /// As torch has it: empty for a scalar.
    pub shape: Rc<[Expr]>,
}

impl<'a> Op<'a> {
    pub fn new(node: &'a Node, graph: &'a Graph, dimensions: &'a Dimensions) -> Lowered<Self> {
        const FOREIGN: &str = "Burn has no tensors of this dtype";
        for id in node
            .operands()
            .into_iter()
            .chain(node.outputs.iter().copied())
        {
            match graph.values.get(id) {
                Type::Foreign => return Err(FOREIGN.into()),
                Type::Size(size) if !dimensions.can_give(&size) => {
                    return Err("it takes a number from a tensor's values".into());
                }
                _ => {}
            }
        }
        let output = graph.values.tensor(node.outputs[0]).ok_or(FOREIGN)?;
        Ok(Self {
            node,
            graph,
            output,
            dimensions,
            read: RefCell::default(),
            has_booleans_as_integers: false,
        })
    }

    /// The output's elements, and those that go into it. Masks and indices stay.
    pub fn take_booleans_as_integers(&mut self) {
        (self.has_booleans_as_integers, self.output.kind) = (true, Kind::Int);
    }

    pub fn name(&self) -> &'a str {
        &self.node.op
    }

    pub fn arg(&self, name: &str) -> &'a Arg {
        self.read.borrow_mut().insert(name.into());
        self.node.arg(name)
    }

    /// Notes arguments that change no result.
    pub fn ignore(&self, names: &[&str]) {
        self.read
            .borrow_mut()
            .extend(names.iter().map(|&name| name.into()));
    }

    pub fn unread_argument(&self) -> Option<&'a str> {
        let given = self
            .node
            .args
            .iter()
            .filter(|(_, arg)| *arg != Arg::None)
            .map(|(name, _)| name.as_str());
        given
            .into_iter()
            .find(|name| !IDLE_ARGUMENTS.contains(name) && !self.read.borrow().contains(*name))
    }

    pub fn has(&self, name: &str) -> bool {
        *self.arg(name) != Arg::None
    }

    pub fn flag(&self, name: &str, default: bool) -> bool {
        self.arg(name)
            .number()
            .map_or(default, |number| number != 0.0)
    }

    pub fn text(&self, name: &str, default: &'a str) -> &'a str {
        match self.arg(name) {
            Arg::Text(text) => text,
            _ => default,
        }
    }

    pub fn constant(&self, name: &str, default: i64) -> Lowered<i64> {
        match self.arg(name) {
            Arg::None => Ok(default),
            arg => arg
                .int()
                .ok_or_else(|| format!("its `{name}` must be a fixed integer")),
        }
    }

    pub fn operand(&self, arg: &Arg) -> Option<Operand> {
        let id = arg.id()?;
        let TensorType { kind, shape, .. } = self.graph.values.tensor(id)?;
        Some(Operand {
            code: moved(id),
            kind,
            shape,
        })
    }

    pub fn optional(&self, name: &str) -> Option<Operand> {
        self.operand(self.arg(name)).map(|tensor| {
            if self.has_booleans_as_integers {
                tensor.numeric()
            } else {
                tensor
            }
        })
    }

    pub fn tensor(&self, name: &str) -> Lowered<Operand> {
        self.optional(name)
            .ok_or_else(|| format!("its `{name}` must be a tensor"))
    }

    pub fn tensors(&self, name: &str) -> Lowered<Vec<Operand>> {
        let tensors: Option<Vec<_>> = self
            .arg(name)
            .items()
            .iter()
            .map(|item| self.operand(item))
            .collect();
        tensors
            .filter(|tensors| !tensors.is_empty())
            .ok_or_else(|| format!("its `{name}` must be tensors"))
    }

    /// The first argument.
    pub fn subject(&self) -> Lowered<Operand> {
        self.tensor(self.node.args.first().map_or("self", |(name, _)| name))
    }

    /// A tensor or a number, as a tensor of this kind and the output's rank.
    pub fn broadcast(&self, name: &str, kind: Kind) -> Lowered<Operand> {
        let rank = self.output.rank();
        if let Some(tensor) = self.optional(name) {
            return Ok(tensor.to(kind).raised(rank));
        }
        let (shape, value) = (
            list(vec![1; rank]),
            self.scalar(self.arg(name), kind, name)?,
        );
        let code = format!(
            "Tensor::{}::full([{shape}], {value}, {})",
            kind.generics(rank),
            self.device()
        );
        Ok(Operand {
            code,
            kind,
            shape: vec![Expr::Int(1); rank].into(),
        })
    }

    /// The same, of the output's kind.
    pub fn like_output(&self, name: &str) -> Lowered<Operand> {
        self.broadcast(name, self.output.kind)
    }

    /// Casts a result of this kind to the output's.
    pub fn of_kind(&self, code: String, kind: Kind) -> String {
        Operand {
            code,
            kind,
            shape: self.output.shape.clone(),
        }
        .to(self.output.kind)
        .code
    }

    /// The kind that an argument asks for when it is promoted.
    pub fn kind_of(&self, name: &str) -> Kind {
        match self.arg(name) {
            Arg::Bool(_) | Arg::None => Kind::Bool,
            Arg::Float(_) => Kind::Float,
            arg => match (self.operand(arg), self.formula(arg)) {
                (Some(tensor), _) => tensor.kind,
                (_, Some(size)) if size.is_float() => Kind::Float,
                _ => Kind::Int,
            },
        }
    }

    pub fn device(&self) -> String {
        format!("&{}", borrowed(self.graph.values.shared(Type::Device)))
    }

    /// A dimension of a tensor of this rank, counted from the front.
    pub fn axis(&self, dim: i64, rank: usize) -> Lowered<usize> {
        axis(dim, rank).ok_or_else(|| format!("a tensor of rank {rank} has no dimension {dim}"))
    }

    /// An argument that names a dimension of the first tensor.
    pub fn dim(&self, name: &str, default: i64) -> Lowered<usize> {
        self.axis(self.constant(name, default)?, self.subject()?.shape.len())
    }

    /// The same for several. None means all.
    pub fn dims(&self, name: &str) -> Lowered<Vec<usize>> {
        let subject = self.subject()?;
        match &self
            .arg(name)
            .ints()
            .ok_or("its dimensions must be fixed")?[..]
        {
            [] => Ok((0..subject.rank()).collect()),
            dims => dims
                .iter()
                .map(|&dim| self.axis(dim, subject.shape.len()))
                .collect(),
        }
    }

    pub fn formula(&self, arg: &Arg) -> Option<Expr> {
        match arg {
            Arg::Int(number) => Some(Expr::Int(*number)),
            Arg::Value(id) => match self.graph.values.get(*id) {
                Type::Size(size) => Some(size),
                _ => None,
            },
            _ => None,
        }
    }

    pub fn integer(&self, arg: &Arg) -> Lowered<Expr> {
        self.formula(arg)
            .filter(|size| !size.is_float())
            .ok_or_else(|| "it needs an integer where it has none".into())
    }

    pub fn may_be_negative(&self, size: &Expr) -> bool {
        may_be_negative(size) && !self.dimensions.has(size)
    }

    /// A `usize`. `role` names it, should it become a setting.
    pub fn size(&self, size: &Expr, role: &str) -> Lowered {
        match size {
            Expr::Int(..0) => Err("it has a size".into()),
            Expr::Int(len) => Ok(size_hole(role, len)),
            _ if !self.dimensions.can_give(size) => {
                Err("its size depends on a tensor's values".into())
            }
            _ => Ok(borrowed(self.graph.values.shared(Type::Size(size.clone())))),
        }
    }

    /// An `i64` or an `f64`.
    pub fn number(&self, size: &Expr, of_type: &str) -> String {
        let mut variable = |part: &Expr| {
            (part.is_float() || !self.may_be_negative(part))
                .then(|| borrowed(self.graph.values.shared(Type::Size(part.clone()))))
        };
        if size.is_condition() {
            let mut in_condition = |part: &Expr| variable(part).filter(|_| !part.is_condition());
            return format!("{of_type}::from({})", spell(size, "i64", &mut in_condition));
        }
        spell(size, of_type, &mut variable)
    }

    /// A number for a tensor of this kind.
    pub fn scalar(&self, arg: &Arg, kind: Kind, role: &str) -> Lowered {
        match (arg.number(), self.formula(arg), kind) {
            (Some(number), _, Kind::Float) => Ok(float_hole(role, number)),
            (Some(number), _, Kind::Bool) => Ok((number != 0.0).to_string()),
            (Some(number), _, Kind::Int) if number.abs() <= i32::MAX.into() => {
                Ok(hole("i64", role, number as i64))
            }
            (Some(_), ..) => Err("it has a number that Burn's 32-bit integers cannot hold".into()),
            (_, Some(size), Kind::Float) => Ok(self.number(&size, "f64")),
            (_, Some(size), Kind::Int) => Ok(self.number(&size, "i64")),
            _ => Err(format!("its `{role}` must be a number")),
        }
    }

    /// An array of the output's sizes.
    pub fn output_shape(&self) -> Lowered {
        let sizes: Vec<_> = self
            .output
            .shape
            .iter()
            .map(|size| self.size(size, "size"))
            .collect::<Lowered<_>>()?;
        Ok(if sizes.is_empty() {
            "[1]".into()
        } else {
            format!("[{}]", list(sizes))
        })
    }

    /// Torch takes one number for all of a window's axes, or one for each.
    pub fn per_axis(&self, name: &str, axes: usize, default: &Arg) -> Lowered<Vec<String>> {
        let given = if self.arg(name).items().is_empty() {
            default
        } else {
            self.arg(name)
        };
        let sizes = match given.items() {
            [all] => vec![all.clone(); axes],
            each if each.len() == axes => each.to_vec(),
            _ => return Err(format!("its `{name}` must have {axes} sizes")),
        };
        sizes
            .iter()
            .map(|size| self.size(&self.integer(size)?, name))
            .collect()
    }
}

impl Operand {
    /// Of the Burn tensor.
    pub fn rank(&self) -> usize {
        self.shape.len().max(1)
    }

    /// `call` has no leading dot, and keeps the kind and the shape.
    pub fn then(&self, call: &str) -> Self {
        Self {
            code: self.call(call),
            ..self.clone()
        }
    }

    pub fn call(&self, call: &str) -> String {
        format!("{}.{call}", receiver(&self.code))
    }

    pub fn to(self, kind: Kind) -> Self {
        let cast = match kind {
            _ if kind == self.kind => return self,
            Kind::Float => "float()",
            Kind::Int => "int()",
            Kind::Bool => "bool()",
        };
        Self {
            kind,
            ..self.then(cast)
        }
    }

    /// Booleans become integers.
    pub fn numeric(self) -> Self {
        let kind = self.kind.max(Kind::Int);
        self.to(kind)
    }

    /// With leading dimensions of 1, as torch broadcasts.
    pub fn raised(self, rank: usize) -> Self {
        let ones = vec![Expr::Int(1); rank.saturating_sub(self.shape.len())];
        let shape = [&ones[..], &self.shape].concat().into();
        let code = if self.rank() < rank {
            self.call(&format!("unsqueeze::<{rank}>()"))
        } else {
            self.code
        };
        Self {
            code,
            shape,
            ..self
        }
    }

    /// Without dimensions of 1. A scalar keeps one.
    pub fn without(&self, dims: &[usize]) -> String {
        match (self.rank().saturating_sub(dims.len()), dims) {
            _ if dims.is_empty() || self.rank() == 1 => self.code.clone(),
            (0, _) => self.call("reshape([1])"),
            (rank, [dim]) => self.call(&format!("squeeze_dim::<{rank}>({dim})")),
            (rank, _) => self.call(&format!("squeeze_dims::<{rank}>(&[{}])", list(dims))),
        }
    }

    /// A call that does not consume it.
    pub fn peek(&self, call: &str) -> String {
        let by_reference = code::rewrite(&self.code, |piece| match piece {
            code::Piece::Move(id) if moved(id) == self.code => Some(borrowed(id)),
            _ => None,
        });
        format!("{}.{call}", receiver(&by_reference))
    }
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.code)
    }
}

pub fn option(operand: Option<Operand>) -> String {
    operand.map_or("None".into(), |operand| format!("Some({operand})"))
}
