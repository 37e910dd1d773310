//! Works out each struct's `init`. A literal that differs between its modules becomes a setting.

use std::collections::{BTreeMap, HashMap};

use crate::body::Method;
use crate::code::{self, Hole, Piece, hole, list, size_hole};
use crate::constants::Constants;
use crate::graph::{Kind, Role};
use crate::model::{Field, FieldType, Model, ModuleId, OwnTensor};
use crate::names::{self, Taken};

/// Settings of these roles may be one where they are always equal. Others must have the same role.
const SIZES: [&str; 9] = [
    "in_features",
    "out_features",
    "features",
    "count",
    "in_channels",
    "out_channels",
    "groups",
    "size",
    "channels",
];

#[derive(Default, Clone)]
pub struct Init {
    /// Empty if all the struct's modules are alike.
    pub config: Vec<Setting>,
    /// The code for each field, and then for each setting that the methods read.
    pub fields: Vec<(String, String)>,
    /// The settings that are fields too.
    pub kept: Vec<usize>,
    /// For each method, the code for each of its holes.
    pub holes: Vec<Vec<String>>,
}

#[derive(Clone)]
pub struct Setting {
    pub name: String,
    pub of_type: String,
    role: String,
    /// By module, unless that has no use for it.
    literals: BTreeMap<ModuleId, String>,
}

struct Planner<'a> {
    model: &'a Model,
    inits: HashMap<usize, Init>,
    constants: &'a mut Constants,
}

/// One struct's settings so far.
struct Settings {
    all: Vec<Setting>,
    taken: Taken,
}

/// By struct.
pub fn plan(
    model: &Model,
    methods: &[Vec<Method>],
    constants: &mut Constants,
) -> HashMap<usize, Init> {
    let mut planner = Planner {
        model,
        inits: HashMap::new(),
        constants,
    };
    for number in model.structs_from_root().into_iter().rev() {
        let init = planner.init(number, methods.get(number).map_or(&[], Vec::as_slice));
        planner.inits.insert(number, init);
    }
    planner.inits
}

impl Planner<'_> {
    fn init(&mut self, number: usize, methods: &[Method]) -> Init {
        let of = &self.model.structs[number];
        let mut settings = Settings {
            all: Vec::new(),
            taken: Taken::of(of.fields.iter().map(|field| &field.name)),
        };
        // An optional field's numbers mostly repeat those of the others.
        let mut order: Vec<_> = of.fields.iter().enumerate().collect();
        order.sort_by_key(|(_, field)| field.is_optional);
        let codes: BTreeMap<_, _> = order
            .into_iter()
            .map(|(place, field)| {
                (
                    place,
                    (
                        field.name.clone(),
                        self.field(&of.modules, field, &mut settings),
                    ),
                )
            })
            .collect();
        let mut init = Init {
            fields: codes.into_values().collect(),
            ..Init::default()
        };
        for method in methods {
            let holes = method
                .body
                .statements
                .iter()
                .flat_map(|statement| code::holes(&statement.code));
            let fill = |(place, hole): (usize, Hole<'_>)| {
                let literals = method
                    .uses
                    .iter()
                    .filter_map(|one| Some((one.module, one.literals[place].clone()?)));
                let Some(setting) = settings.find(hole, literals.collect()) else {
                    return hole.literal.to_owned();
                };
                let code = format!("self.{}", settings.all[setting].name);
                if !init.kept.contains(&setting) {
                    init.kept.push(setting);
                    init.fields
                        .push((settings.all[setting].name.clone(), code.clone()));
                }
                code
            };
            let filled = holes.enumerate().map(fill).collect();
            init.holes.push(filled);
        }
        Init {
            config: settings.all,
            ..init
        }
    }

    fn field(&mut self, modules: &[ModuleId], field: &Field, settings: &mut Settings) -> String {
        let model = self.model;
        let member_of = |&module: &ModuleId| {
            Some((
                module,
                model
                    .child(module, &field.python_name)
                    .filter(|&child| model[child].field_type.is_some())?,
            ))
        };
        let (owners, members): (Vec<_>, Vec<_>) = modules.iter().filter_map(member_of).unzip();
        let codes = self.codes(&members, &field.name, &field.of_type);
        let literals: Vec<Vec<_>> = codes
            .iter()
            .map(|code| code::holes(code).map(|hole| hole.literal).collect())
            .collect();
        let mut place = 0;
        let code = code::rewrite(&codes[0], |piece| {
            let Piece::Hole(hole) = piece else {
                return None;
            };
            let column = owners
                .iter()
                .zip(&literals)
                .map(|(&owner, literals)| (owner, literals[place].to_owned()))
                .collect();
            place += 1;
            let is_repeated_tensor =
                hole.of_type.starts_with("Tensor") && matches!(field.of_type, FieldType::List(_));
            let clone = if is_repeated_tensor { ".clone()" } else { "" };
            Some(
                settings
                    .find(hole, column)
                    .map_or(hole.literal.into(), |setting| {
                        settings.read(setting) + clone
                    }),
            )
        });
        if !field.is_optional {
            return code;
        }
        let role = format!("has_{}", field.name.trim_matches('_'));
        let presence = modules
            .iter()
            .map(|&module| (module, owners.contains(&module).to_string()))
            .collect();
        let flag = settings
            .find(
                Hole {
                    of_type: "bool",
                    role: &role,
                    literal: "",
                },
                presence,
            )
            .expect("some have it and some do not");
        format!("{}.then(|| {code})", settings.read(flag))
    }

    /// For members of one type, code that differs in its holes alone.
    fn codes(&mut self, members: &[ModuleId], name: &str, of_type: &FieldType) -> Vec<String> {
        let model = self.model;
        let as_setting = |code: String| hole(&model.type_name(of_type), name, code);
        let tensor = |member: ModuleId| {
            model[member]
                .tensor
                .as_ref()
                .expect("its type is a tensor's")
        };
        match of_type {
            FieldType::Layer(_) => layer_codes(model, members),
            FieldType::Struct(number) => members
                .iter()
                .map(|&member| self.struct_code(*number, member))
                .collect(),
            FieldType::Param(..) => {
                let is_trained = members
                    .iter()
                    .any(|&member| tensor(member).role == Role::Parameter);
                members
                    .iter()
                    .map(|&member| param_code(tensor(member), is_trained))
                    .collect()
            }
            FieldType::Constant(..) => members
                .iter()
                .map(|&member| as_setting(self.constants.code(&model[member].path, tensor(member))))
                .collect(),
            FieldType::List(element) => {
                let lists: Vec<_> = members
                    .iter()
                    .map(|&member| model.kept_children(member))
                    .collect();
                let mut all = self.codes(&lists.concat(), name, element).into_iter();
                let lists: Vec<Vec<_>> = lists
                    .iter()
                    .map(|elements| all.by_ref().take(elements.len()).collect())
                    .collect();
                let repeated = |codes: &Vec<String>| {
                    format!(
                        "(0..{}).map(|_| {}).collect()",
                        size_hole("depth", codes.len()),
                        codes[0]
                    )
                };
                // A clone of a list would share its parameters' ids.
                let can_repeat =
                    |code: &String| code::holes(code).all(|hole| !hole.of_type.starts_with("Vec<"));
                let is_uniform = |codes: &Vec<String>| {
                    codes
                        .iter()
                        .all(|code| *code == codes[0] && can_repeat(code))
                };
                let whole = |codes: &Vec<String>| {
                    if is_uniform(codes) && codes.len() > 1 {
                        repeated(codes)
                    } else {
                        format!("vec![{}]", list(codes))
                    }
                };
                match lists.iter().all(is_uniform) {
                    true => lists.iter().map(repeated).collect(),
                    false => lists
                        .iter()
                        .map(|codes| as_setting(code::with_literals(&whole(codes))))
                        .collect(),
                }
            }
        }
    }

    fn struct_code(&self, number: usize, module: ModuleId) -> String {
        let (name, config) = (
            &self.model.structs[number].name,
            &self.inits[&number].config,
        );
        if config.is_empty() {
            return format!("{name}::init(device)");
        }
        let value = |setting: &Setting| {
            let literal = setting
                .literals
                .get(&module)
                .or(setting.literals.values().next())
                .expect("a setting has values");
            format!(
                "{}: {}",
                setting.name,
                hole(&setting.of_type, &setting.role, literal)
            )
        };
        format!(
            "{name}Config {{ {} }}.init(device)",
            list(config.iter().map(value))
        )
    }
}

fn layer_codes(model: &Model, members: &[ModuleId]) -> Vec<String> {
    let layers: Vec<_> = members
        .iter()
        .filter_map(|&member| model[member].layer.as_ref())
        .collect();
    let code = |layer: &&crate::model::Layer| {
        let is_needed =
            |&place: &usize| layers.iter().any(|other| !other.settings[place].is_default);
        let settings: String = (0..layer.settings.len())
            .filter(is_needed)
            .map(|place| layer.settings[place].code.as_str())
            .collect();
        format!(
            "{}Config::new({}){settings}.init({})",
            layer.name,
            layer.arguments,
            if layer.name == "Dropout" {
                ""
            } else {
                "device"
            }
        )
    };
    layers.iter().map(code).collect()
}

/// Its values come from the checkpoint.
fn param_code(tensor: &OwnTensor, is_trained: bool) -> String {
    let dims = tensor
        .of_type
        .dims()
        .filter(|dims| !dims.is_empty())
        .unwrap_or(vec![1]);
    let shape = list(dims.iter().map(|len| size_hole("size", len)));
    match tensor.of_type.kind {
        Kind::Float if is_trained => format!("Initializer::Zeros.init([{shape}], device)"),
        Kind::Float => {
            format!("Param::from_tensor(Tensor::zeros([{shape}], device)).set_require_grad(false)")
        }
        _ => format!("Param::initialized(ParamId::new(), Tensor::zeros([{shape}], device))"),
    }
}

impl Settings {
    /// The setting that has these values, which is added if need be. `None` if they are all equal.
    fn find(&mut self, hole: Hole<'_>, literals: BTreeMap<ModuleId, String>) -> Option<usize> {
        let first = literals.values().next()?;
        if literals.values().all(|literal| literal == first) {
            return None;
        }
        let is_same = |known: &Setting| {
            let is_akin = known.role == hole.role
                || (SIZES.contains(&known.role.as_str()) && SIZES.contains(&hole.role));
            let is_shared = ["usize", "i64", "f64", "bool"].contains(&hole.of_type);
            is_akin
                && is_shared
                && known.of_type == hole.of_type
                && literals
                    .iter()
                    .all(|(module, literal)| known.literals.get(module) == Some(literal))
        };
        Some(self.all.iter().position(is_same).unwrap_or_else(|| {
            let is_field = hole.of_type.contains('<');
            let mut names = if is_field {
                Taken::of(self.all.iter().map(|setting| &setting.name))
            } else {
                self.taken.clone()
            };
            let name = names.claim(&names::snake(hole.role));
            self.taken.claim(&name);
            self.all.push(Setting {
                name,
                of_type: hole.of_type.into(),
                role: hole.role.into(),
                literals,
            });
            self.all.len() - 1
        }))
    }

    fn read(&self, setting: usize) -> String {
        format!("self.{}", self.all[setting].name)
    }
}
