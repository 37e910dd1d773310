//! Prints each struct with its config and its methods.

use std::collections::HashMap;

use super::method::{self, Printed};
use super::variables;
use crate::body::{Form, Method, type_name};
use crate::code::{list, tuple};
use crate::error::printable;
use crate::graph::{Graph, Id};
use crate::interface;
use crate::model::{Model, ModuleId, ROOT, Struct, Style};
use crate::settings::Init;

/// Clippy's limits.
const MOST_PARAMETERS: usize = 7;
const MOST_RESULTS: usize = 3;

pub struct StructPrinter<'a> {
    pub model: &'a Model,
    pub graph: &'a Graph,
    pub methods: &'a [Vec<Method>],
    pub inits: &'a HashMap<usize, Init>,
    /// What each value was called where it was first named.
    pub known: HashMap<Id, String>,
}

impl StructPrinter<'_> {
    /// Its holders must have been printed.
    pub fn print(&mut self, number: usize) -> String {
        let (of, init) = (&self.model.structs[number], &self.inits[&number]);
        let methods = self.methods.get(number).map_or(&[][..], Vec::as_slice);
        let mut text = self.declaration(of, init, methods);
        let mut functions = Vec::new();
        let fields = list(
            init.fields
                .iter()
                .map(|(name, code)| format!("{name}: {code}")),
        );
        let device = if fields.contains("device") {
            "device"
        } else {
            "_device"
        };
        if init.config.is_empty() {
            let doc = if of.modules == [ROOT] {
                "/// With no weights yet; [`load`](crate::load) fills them in.\n"
            } else {
                ""
            };
            functions.push(format!(
                "{doc}pub fn init({device}: &Device) -> Self {{ Self {{ {fields} }} }}"
            ));
        } else {
            let name = &of.name;
            let settings = init
                .config
                .iter()
                .map(|setting| format!("pub {}: {},\n", setting.name, setting.of_type));
            text += &format!(
                "/// What differs between the modules that are a [`{name}`].\n#[derive(Debug, Clone)]\npub struct {name}Config {{\n{}}}\n\n",
                settings.collect::<String>()
            );
            text += &format!(
                "impl {name}Config {{ pub fn init(self, {device}: &Device) -> {name} {{ {name} {{ {fields} }} }} }}\n\n"
            );
        }
        for (method, holes) in methods.iter().zip(&init.holes) {
            functions.push(self.method(of, method, holes, methods.len() > 1));
        }
        if !functions.is_empty() {
            text += &format!("impl {} {{\n{}\n}}\n\n", of.name, functions.join("\n\n"));
        }
        text
    }

    fn declaration(&self, of: &Struct, init: &Init, methods: &[Method]) -> String {
        let lines = methods
            .iter()
            .flat_map(|method| &method.body.statements)
            .filter_map(|statement| statement.line.as_ref());
        let source = lines
            .take(1)
            .map(|line| format!(", from `{}:{}`", quotable(&line.file), line.number))
            .collect::<String>();
        let doc = match &of.class {
            Some(class) if self.model.style == Style::Verbatim => {
                let settings = &self.model[of.modules[0]].settings;
                let settings: String = settings
                    .iter()
                    .map(|setting| format!("\n/// - `{}`", quotable(setting)))
                    .collect();
                format!(
                    "`{}`. TODO: write its `forward`.{settings}",
                    quotable(class)
                )
            }
            Some(class) => format!(
                "`{}`{source}.",
                quotable(class.rsplit('.').next().unwrap_or(class))
            ),
            None if self.model.style == Style::Verbatim => format!(
                "{}. TODO: the checkpoint does not say what class this is.",
                self.places(&of.modules)
            ),
            None => format!("{}.", self.places(&of.modules)),
        };
        let mut fields = String::new();
        for field in &of.fields {
            let of_type = self.model.type_name(&field.of_type);
            fields += &format!(
                "pub {}: {},\n",
                field.name,
                if field.is_optional {
                    format!("Option<{of_type}>")
                } else {
                    of_type
                }
            );
        }
        for setting in init.kept.iter().map(|&kept| &init.config[kept]) {
            fields += &format!("pub {}: {},\n", setting.name, setting.of_type);
        }
        format!(
            "/// {doc}\n#[derive(Module, Debug)]\npub struct {} {{\n{fields}}}\n\n",
            of.name
        )
    }

    fn places(&self, modules: &[ModuleId]) -> String {
        const MOST_NAMED: usize = 2;
        let name = |&module: &ModuleId| {
            if module == ROOT {
                "The whole model".into()
            } else {
                format!("`{}`", quotable(&self.model[module].path))
            }
        };
        let named = list(modules.iter().take(MOST_NAMED).map(name));
        match modules.len().saturating_sub(MOST_NAMED) {
            0 => named,
            more => format!("{named} and {more} more"),
        }
    }

    fn method(
        &mut self,
        of: &Struct,
        method: &Method,
        holes: &[String],
        has_siblings: bool,
    ) -> String {
        let (graph, body, is_root) = (self.graph, &method.body, of.modules == [ROOT]);
        let names = match is_root {
            true => interface::input_names(graph, &body.inputs),
            false => variables::parameters(body, &self.known, graph),
        };
        let Printed {
            parameters,
            statements,
        } = method::print(body, holes, names, &mut self.known, graph);
        let declared = list(
            parameters
                .iter()
                .map(|(name, of_type)| format!("{name}: {of_type}"))
                .chain([String::new()]),
        );
        let trace = if statements.match_indices("trace.").any(|(at, _)| {
            !statements[..at].ends_with(|c: char| c == '.' || c == '_' || c.is_alphanumeric())
        }) {
            "trace"
        } else {
            "_trace"
        };
        let mut allowed = Vec::new();
        allowed.extend(
            (parameters.len() + 2 > MOST_PARAMETERS).then_some("clippy::too_many_arguments"),
        );
        allowed.extend(
            (!is_root && body.outputs.len() > MOST_RESULTS).then_some("clippy::type_complexity"),
        );
        let has_todo = body
            .statements
            .iter()
            .any(|statement| statement.form == Form::Todo);
        allowed.extend(
            has_todo
                .then_some("unreachable_code, unused_variables, clippy::diverging_sub_expression"),
        );
        let allow = if allowed.is_empty() {
            String::new()
        } else {
            format!("#[allow({})]\n", list(allowed))
        };
        if is_root {
            let (result, arguments) = (
                interface::result_type(graph, &body.outputs),
                list(parameters.iter().map(|(name, _)| name)),
            );
            return format!(
                "{}{allow}pub fn forward(&self, {declared}) -> {result} {{ self.forward_traced({arguments}, &Scope::default()) }}\n\n\
                 /// The same, with each module's output checked against a trace of PyTorch's.\n\
                 {allow}pub fn forward_traced(&self, {declared} {trace}: &Scope) -> {result} {{\n{statements}}}",
                interface::shapes_doc(graph, &body.inputs),
            );
        }
        let mut modules: Vec<_> = method.uses.iter().map(|one| one.module).collect();
        modules.dedup();
        let doc = if has_siblings {
            format!("/// As {} runs.\n", self.places(&modules))
        } else {
            String::new()
        };
        let result = tuple(
            body.outputs
                .iter()
                .map(|&output| type_name(&graph.values, output))
                .collect(),
        );
        format!(
            "{doc}{allow}pub fn {}(&self, {declared} {trace}: &Scope) -> {result} {{\n{statements}}}",
            method.name
        )
    }
}

/// For code quotes in a comment.
pub fn quotable(text: &str) -> String {
    printable(text).replace('`', "'")
}
