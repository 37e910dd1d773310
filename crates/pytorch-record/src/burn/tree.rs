//! All that a Burn module shows of itself to a visitor, without initialising a parameter.

use std::ops::Range;
use std::rc::Rc;

use burn::module::{Module, ModuleVisitor, Param, ParamId, Parameter};
use burn::tensor::{Bool, Device, Int, Tensor};
use foldhash::HashMap;

use super::tensors::Defaults;
use crate::tensor::{Dims, Kind};

#[derive(Default)]
pub struct Tree {
    /// In the order of the visit, so that a field's descendants follow it.
    fields: Vec<Node>,
    names: String,
    pub leaves: Vec<Leaf>,
    pub devices: Vec<Defaults>,
}

struct Node {
    name: Range<usize>,
    /// What a visitor is told of the type that has this field, such as `Struct:Linear`.
    container: Rc<str>,
    parent: Option<usize>,
    /// One past its last descendant.
    end: usize,
    /// The first parameter in or under it.
    first_leaf: Option<usize>,
}

/// A parameter.
pub struct Leaf {
    /// `None` if the whole module is this parameter.
    field: Option<usize>,
    pub id: ParamId,
    pub kind: Kind,
    /// As a load must give it.
    pub shape: Dims,
    /// Whether its load mapper transposes, as that of a column-major Linear does.
    pub transposes_on_load: bool,
    pub device: usize,
}

/// A field of a struct, or an element or variant.
#[derive(Clone, Copy)]
pub struct Field<'a> {
    tree: &'a Tree,
    number: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Container<'a> {
    Struct(&'a str),
    Enum,
    List,
    Other,
}

#[derive(Default)]
struct Builder {
    tree: Tree,
    current: Option<usize>,
    containers: HashMap<String, Rc<str>>,
}

impl Tree {
    pub fn of(module: &impl Module) -> Self {
        let mut builder = Builder::default();
        module.visit(&mut builder);
        builder.tree
    }

    pub fn fields(&self) -> impl Iterator<Item = Field<'_>> {
        (0..self.fields.len()).map(|number| Field { tree: self, number })
    }

    pub fn field_of(&self, leaf: &Leaf) -> Option<Field<'_>> {
        leaf.field.map(|number| Field { tree: self, number })
    }
}

impl<'a> Field<'a> {
    fn node(self) -> &'a Node {
        &self.tree.fields[self.number]
    }

    pub fn name(self) -> &'a str {
        &self.tree.names[self.node().name.clone()]
    }

    pub fn container(self) -> Container<'a> {
        match &*self.node().container {
            "Vec" | "Array" => Container::List,
            other if other.starts_with("Enum:") => Container::Enum,
            other => other
                .strip_prefix("Struct:")
                .map_or(Container::Other, Container::Struct),
        }
    }

    /// The name of the struct that has this field, or nothing.
    pub fn layer(self) -> &'a str {
        match self.container() {
            Container::Struct(layer) => layer,
            _ => "",
        }
    }

    pub fn parent(self) -> Option<Self> {
        self.node().parent.map(|number| Self { number, ..self })
    }

    /// From the outermost field down to this one.
    pub fn chain(self) -> Vec<Self> {
        let mut chain: Vec<_> = std::iter::successors(Some(self), |field| field.parent()).collect();
        chain.reverse();
        chain
    }

    /// The fields of its container, itself included.
    pub fn siblings(self) -> impl Iterator<Item = Self> {
        let all = 0..self.tree.fields.len();
        let range = self
            .parent()
            .map_or(all, |parent| parent.number + 1..parent.node().end);
        let first = Self {
            number: range.start,
            ..self
        };
        std::iter::successors(Some(first), move |field| {
            let number = field.node().end;
            range.contains(&number).then_some(Self { number, ..self })
        })
    }

    pub fn sibling(self, name: &str) -> Option<Self> {
        self.siblings().find(|sibling| sibling.name() == name)
    }

    pub fn first_leaf(self) -> Option<&'a Leaf> {
        Some(&self.tree.leaves[self.node().first_leaf?])
    }

    /// Whether it shows nothing, as an `Option` that is `None`.
    pub fn is_empty(self) -> bool {
        self.node().first_leaf.is_none() && self.node().end == self.number + 1
    }
}

pub fn path(chain: &[Field<'_>]) -> String {
    chain
        .iter()
        .map(|field| field.name())
        .collect::<Vec<_>>()
        .join(".")
}

impl Builder {
    fn add<T: Parameter>(&mut self, param: &Param<T>, kind: Kind, transposes_on_load: bool) {
        let mut shape: Dims = param.lazy_shape().iter().copied().collect();
        // Such a weight has the shape of a load only until it is initialised.
        if transposes_on_load && param.is_initialized() {
            shape.reverse();
        }
        let device = self.device(param.lazy_device());
        let mut holder = self.current;
        while let Some(node) = holder
            .map(|number| &mut self.tree.fields[number])
            .filter(|node| node.first_leaf.is_none())
        {
            node.first_leaf = Some(self.tree.leaves.len());
            holder = node.parent;
        }
        self.tree.leaves.push(Leaf {
            field: self.current,
            id: param.id,
            kind,
            shape,
            transposes_on_load,
            device,
        });
    }

    fn device(&mut self, device: Device) -> usize {
        let devices = &mut self.tree.devices;
        let is_same = |known: &Defaults| {
            known.device == device && known.device.is_autodiff() == device.is_autodiff()
        };
        devices.iter().position(is_same).unwrap_or_else(|| {
            devices.push(Defaults::of(&device));
            devices.len() - 1
        })
    }
}

/// Passes a `[1, 2]` tensor through the load mapper of a clone.
fn transposes_on_load<const D: usize>(param: &Param<Tensor<D>>) -> bool {
    let shape: [usize; D] = std::array::from_fn(|dim| dim + 1);
    let probe = Tensor::<D>::empty(shape, &param.lazy_device());
    param
        .clone()
        .transform_for_load(probe, param.id)
        .lazy_shape()[0]
        == 2
}

impl ModuleVisitor for Builder {
    fn enter_module(&mut self, name: &str, container: &str) {
        if !self.containers.contains_key(container) {
            self.containers.insert(container.into(), container.into());
        }
        let Tree { fields, names, .. } = &mut self.tree;
        fields.push(Node {
            name: names.len()..names.len() + name.len(),
            container: self.containers[container].clone(),
            parent: self.current,
            end: fields.len() + 1,
            first_leaf: None,
        });
        names.push_str(name);
        self.current = Some(fields.len() - 1);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        let fields = &mut self.tree.fields;
        if let Some(current) = self.current {
            fields[current].end = fields.len();
            self.current = fields[current].parent;
        }
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let field = self.current.map(|number| Field {
            tree: &self.tree,
            number,
        });
        let is_linear = D == 2
            && field.is_some_and(|field| field.layer() == "Linear" && field.name() == "weight");
        self.add(param, Kind::Float, is_linear && transposes_on_load(param));
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.add(param, Kind::Signed, false);
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.add(param, Kind::Bool, false);
    }
}
