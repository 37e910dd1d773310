//! Gives each class one struct, with the fields of all its modules. A class gets a second struct only
//! where a field would need two types.

use std::collections::HashSet;

use super::{Model, ModuleId, ROOT, Style};
use crate::graph::{Kind, Role};
use crate::names::{self, Taken};

/// A stateless module of so few operations is written where it is called.
const FEW_OPERATIONS: usize = 2;
const CONTAINERS: [&str; 2] = ["Sequential", "ModuleList"];

#[derive(Clone, PartialEq)]
pub enum FieldType {
    /// One of Burn's, by its name.
    Layer(&'static str),
    Struct(usize),
    List(Box<FieldType>),
    Param(Kind, usize),
    /// It is carried by the port, and no part of a checkpoint.
    Constant(Kind, usize),
}

pub struct Struct {
    pub name: String,
    /// What its modules have in common: their class, or else their place.
    family: String,
    pub class: Option<String>,
    pub fields: Vec<Field>,
    pub modules: Vec<ModuleId>,
}

pub struct Field {
    pub python_name: String,
    pub name: String,
    pub of_type: FieldType,
    pub is_optional: bool,
}

impl Struct {
    pub fn field(&self, python_name: &str) -> Option<&Field> {
        self.fields
            .iter()
            .find(|field| field.python_name == python_name)
    }
}

impl Field {
    pub fn access(&self) -> String {
        match self.is_optional {
            true => format!(".{0}.as_ref().expect(\"a module with `{0}`\")", self.name),
            false => format!(".{}", self.name),
        }
    }

    /// Whether the loader finds its tensors without a rule.
    pub fn keeps_its_key(&self) -> bool {
        let plain = self.python_name.as_str();
        let escaped = match plain {
            "self" | "super" | "crate" => format!("{plain}_"),
            _ if is_number(plain) => format!("_{plain}"),
            _ => format!("r#{plain}"),
        };
        self.name == plain || self.name == escaped
    }
}

fn is_number(name: &str) -> bool {
    name.parse::<u32>()
        .is_ok_and(|number| number.to_string() == name)
}

impl Model {
    pub fn make_structs(&mut self) {
        self.classify(ROOT);
        let mut taken = Taken::default();
        for number in self.structs_from_root() {
            self.structs[number].name = taken.claim(&self.struct_name(number));
        }
        for number in 0..self.structs.len() {
            self.name_fields(number);
        }
    }

    /// Each comes after all that hold it.
    pub fn structs_from_root(&self) -> Vec<usize> {
        fn visit(model: &Model, number: usize, seen: &mut HashSet<usize>, order: &mut Vec<usize>) {
            if seen.insert(number) {
                for inner in model.structs[number]
                    .fields
                    .iter()
                    .rev()
                    .filter_map(|field| field.of_type.inner_struct())
                {
                    visit(model, inner, seen, order);
                }
                order.push(number);
            }
        }
        let mut order = Vec::new();
        visit(
            self,
            self.struct_of(ROOT).expect("the root is a struct"),
            &mut HashSet::new(),
            &mut order,
        );
        order.reverse();
        order
    }

    pub fn type_name(&self, of_type: &FieldType) -> String {
        match of_type {
            FieldType::Layer(name) => (*name).into(),
            FieldType::Struct(number) => self.structs[*number].name.clone(),
            FieldType::List(element) => format!("Vec<{}>", self.type_name(element)),
            FieldType::Param(kind, rank) => format!("Param<{}>", kind.tensor_type(*rank)),
            FieldType::Constant(kind, rank) => kind.tensor_type(*rank),
        }
    }

    /// The members that have a field, with the numbered ones in their order.
    pub fn kept_children(&self, module: ModuleId) -> Vec<ModuleId> {
        let mut kept: Vec<_> = self[module]
            .children
            .iter()
            .copied()
            .filter(|&child| self[child].field_type.is_some())
            .collect();
        if kept.iter().all(|&child| is_number(&self[child].name)) {
            kept.sort_by_key(|&child| self[child].name.parse::<u32>().ok());
        }
        kept
    }

    fn classify(&mut self, module: ModuleId) {
        let field_type = if let Some(layer) = &self[module].layer {
            Some(FieldType::Layer(layer.name))
        } else if let Some(tensor) = self[module].tensor.as_ref().filter(|_| module != ROOT) {
            let (kind, rank) = (tensor.of_type.kind, tensor.of_type.rank());
            let is_carried = tensor.role == Role::Constant || tensor.carried.is_some();
            Some(if is_carried {
                FieldType::Constant(kind, rank)
            } else {
                FieldType::Param(kind, rank)
            })
        } else {
            for child in self[module].children.clone() {
                self.classify(child);
            }
            self.compound_type(module)
        };
        self.members[module.0].field_type = field_type;
    }

    fn compound_type(&mut self, module: ModuleId) -> Option<FieldType> {
        let (member, kept) = (&self[module], self.kept_children(module));
        let is_torchs = member
            .class
            .as_ref()
            .is_none_or(|class| class.starts_with("torch.nn."));
        let is_small = is_torchs
            || member
                .own_nodes
                .iter()
                .all(|nodes| nodes.len() <= FEW_OPERATIONS);
        if module != ROOT && kept.is_empty() && is_small {
            return None;
        }
        let is_uniform = |(position, &child): (usize, &ModuleId)| {
            self[child].name == position.to_string()
                && self[child].field_type == self[kept[0]].field_type
        };
        let runs_nothing_else = member.own_nodes.is_empty() && kept.len() == member.children.len();
        if module != ROOT
            && self.is_container(module)
            && runs_nothing_else
            && kept.iter().enumerate().all(is_uniform)
        {
            return self[kept[0]]
                .field_type
                .clone()
                .map(|element| FieldType::List(Box::new(element)));
        }
        Some(FieldType::Struct(self.join_struct(module, &kept)))
    }

    fn is_container(&self, module: ModuleId) -> bool {
        self[module]
            .class
            .as_ref()
            .is_none_or(|class| CONTAINERS.contains(&class.rsplit('.').next().unwrap_or(class)))
    }

    fn family(&self, module: ModuleId) -> String {
        let member = &self[module];
        match (&member.class, member.parent) {
            (Some(class), _) if !self.is_container(module) => class.clone(),
            (_, Some(parent)) if is_number(&member.name) => self.family(parent) + " item",
            (_, Some(parent)) => format!("{} {}", self.family(parent), member.name),
            (_, None) => "Model".into(),
        }
    }

    fn join_struct(&mut self, module: ModuleId, kept: &[ModuleId]) -> usize {
        let field = |&child: &ModuleId| {
            let of_type = self[child].field_type.clone().expect("it is kept");
            Field {
                python_name: self[child].name.clone(),
                name: String::new(),
                of_type,
                is_optional: false,
            }
        };
        let (family, fields): (_, Vec<_>) = (self.family(module), kept.iter().map(field).collect());
        let fits = |&number: &usize| {
            let known = &self.structs[number];
            let agrees = |field: &Field| {
                known
                    .field(&field.python_name)
                    .is_none_or(|other| other.of_type == field.of_type)
            };
            known.family == family
                && fields
                    .iter()
                    .all(|field| agrees(field) && !self.holds(&field.of_type, number))
        };
        let Some(number) = (0..self.structs.len()).find(fits) else {
            let class = self[module]
                .class
                .clone()
                .filter(|_| !self.is_container(module));
            self.structs.push(Struct {
                name: String::new(),
                family,
                class,
                fields,
                modules: vec![module],
            });
            return self.structs.len() - 1;
        };
        let known = &mut self.structs[number];
        known.modules.push(module);
        for old in &mut known.fields {
            old.is_optional |= fields
                .iter()
                .all(|field| field.python_name != old.python_name);
        }
        for (position, field) in fields.into_iter().enumerate() {
            if known.field(&field.python_name).is_none() {
                known.fields.insert(
                    position.min(known.fields.len()),
                    Field {
                        is_optional: true,
                        ..field
                    },
                );
            }
        }
        number
    }

    fn holds(&self, of_type: &FieldType, number: usize) -> bool {
        of_type.inner_struct().is_some_and(|inner| {
            inner == number
                || self.structs[inner]
                    .fields
                    .iter()
                    .any(|field| self.holds(&field.of_type, number))
        })
    }

    fn struct_name(&self, number: usize) -> String {
        let Struct { family, class, .. } = &self.structs[number];
        if let Some(class) = class {
            return names::camel(class);
        }
        // After the nearest class above it, and at most two of the fields between.
        let (class, fields) = family.split_once(' ').unwrap_or((family, ""));
        let fields: Vec<_> = fields.split(' ').collect();
        let class = class
            .rsplit('.')
            .next()
            .filter(|&class| class != "Model" || fields == [""])
            .unwrap_or_default();
        names::camel(&format!(
            "{class} {}",
            fields[fields.len().saturating_sub(2)..].join(" ")
        ))
    }

    fn name_fields(&mut self, number: usize) {
        let fields = &self.structs[number].fields;
        // No rule may rename a key to one that another is still to rename.
        let mut taken = Taken::of(fields.iter().map(|field| &field.python_name));
        let mut names = Vec::new();
        for Field {
            python_name: python,
            of_type,
            ..
        } in fields
        {
            let wanted = match self.style {
                Style::Verbatim if is_number(python) => format!("_{python}"),
                Style::Verbatim if names::is_identifier(python) => python.clone(),
                Style::Idiomatic if is_number(python) => {
                    let name = self.name_by_type(of_type);
                    let is_shared = fields
                        .iter()
                        .filter(|other| {
                            is_number(&other.python_name)
                                && self.name_by_type(&other.of_type) == name
                        })
                        .count()
                        > 1;
                    if is_shared {
                        format!("{}_{python}", name.rsplit('_').next().unwrap_or(&name))
                    } else {
                        name
                    }
                }
                _ => names::snake(python),
            };
            let wanted = if names::OF_THE_DERIVE.contains(&wanted.as_str()) {
                wanted + "_"
            } else {
                wanted
            };
            names.push(if wanted == *python {
                wanted
            } else {
                taken.claim(&wanted)
            });
        }
        for (field, name) in self.structs[number].fields.iter_mut().zip(names) {
            field.name = name;
        }
    }

    fn name_by_type(&self, of_type: &FieldType) -> String {
        match of_type {
            FieldType::Layer(name) if name.starts_with("Conv") => "conv".into(),
            FieldType::Layer(name) if name.ends_with("Norm") => "norm".into(),
            FieldType::Layer(name) => names::snake(name),
            FieldType::Struct(number) => {
                // Most classes start with the model's name.
                let root =
                    names::snake(&self.structs[self.struct_of(ROOT).unwrap_or(*number)].name);
                let name = names::snake(&self.structs[*number].name);
                let words: Vec<_> = name.split('_').collect();
                let shared = root
                    .split('_')
                    .zip(&words)
                    .take_while(|(one, other)| one == *other)
                    .count();
                names::snake(&words[shared.min(words.len() - 1)..].join("_"))
            }
            FieldType::List(_) => "blocks".into(),
            FieldType::Param(..) | FieldType::Constant(..) => "tensor".into(),
        }
    }
}

impl FieldType {
    pub fn inner_struct(&self) -> Option<usize> {
        match self {
            Self::Struct(number) => Some(*number),
            Self::List(element) => element.inner_struct(),
            _ => None,
        }
    }
}
