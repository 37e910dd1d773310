//! Finds where each value that a body reads comes from: a field, a list, or the caller.

use std::collections::{HashMap, HashSet};

use super::{Body, Form, Statement, clone_of};
use crate::code::{self, borrowed, list, moved, tuple};
use crate::graph::{Graph, Id, Type, Values};
use crate::interface;
use crate::model::{Model, ModuleId, ROOT};
use crate::names;

struct Completer<'a> {
    module: ModuleId,
    model: &'a Model,
    values: &'a Values,
    body: Body,
    defined: HashSet<Id>,
    /// The list that holds a value, and its place there.
    listed: HashMap<Id, (Id, usize)>,
    /// Lists that the caller passes whole.
    given_lists: HashSet<Id>,
}

pub fn complete(
    statements: Vec<Statement>,
    module: ModuleId,
    model: &Model,
    graph: &Graph,
    escapes: &dyn Fn(Id) -> bool,
) -> Body {
    let values = &graph.values;
    let mut completer = Completer {
        module,
        model,
        values,
        body: Body::default(),
        defined: HashSet::new(),
        listed: HashMap::new(),
        given_lists: HashSet::new(),
    };
    let made: Vec<_> = statements
        .iter()
        .flat_map(|statement| statement.outputs.clone())
        .collect();
    for &list in &made {
        completer.note_members(list);
    }
    completer.find_given_lists(&statements, &made);
    let outputs = match module {
        ROOT => completer.bundle(
            graph.outputs.iter().map(|output| output.id).collect(),
            &made,
        ),
        _ => completer.bundle(
            made.iter()
                .flat_map(|&id| completer.leaves(id))
                .filter(|&id| escapes(id))
                .collect(),
            &made,
        ),
    };
    if module == ROOT {
        completer.take_model_inputs(graph);
    }
    for statement in statements {
        completer.add(statement);
    }
    let result = match module {
        ROOT => interface::result(graph, &outputs),
        _ => checked(&outputs, values),
    };
    completer.add(Statement::new(Form::Return, Vec::new(), result));
    Body {
        outputs,
        ..completer.body
    }
}

/// What a module computes last is the likeliest to be its output in PyTorch too.
fn checked(outputs: &[Id], values: &Values) -> String {
    let last = outputs.iter().rposition(|&id| values.tensor(id).is_some());
    let output = |(position, &id)| {
        if Some(position) == last {
            format!("trace.check({})", moved(id))
        } else {
            moved(id)
        }
    };
    tuple(outputs.iter().enumerate().map(output).collect())
}

impl Completer<'_> {
    fn leaves(&self, id: Id) -> Vec<Id> {
        match self.values.get(id) {
            Type::List(members) => members
                .iter()
                .flat_map(|&member| self.leaves(member))
                .collect(),
            _ => vec![id],
        }
    }

    fn note_members(&mut self, list: Id) {
        for (place, &member) in self.values.members(list).iter().enumerate() {
            self.listed.entry(member).or_insert((list, place));
            self.note_members(member);
        }
    }

    fn find_given_lists(&mut self, statements: &[Statement], made: &[Id]) {
        for list in statements
            .iter()
            .flat_map(|statement| code::uses(&statement.code))
        {
            let members = self.values.members(list);
            let is_outside = |member: &Id| {
                let is_own = made.contains(member)
                    || self.listed.contains_key(member)
                    || self.model.holder_of(*member).is_some();
                !is_own && self.values.tensor(*member).is_some()
            };
            let are_distinct = members.iter().collect::<HashSet<_>>().len() == members.len();
            if !members.is_empty() && are_distinct && members.iter().all(is_outside) {
                self.given_lists.insert(list);
                self.note_members(list);
            }
        }
    }

    /// Values that make up a whole list that is at hand go as that list.
    fn bundle(&self, wanted: Vec<Id>, made: &[Id]) -> Vec<Id> {
        let is_wanted_whole = |list: Id| {
            made.contains(&list)
                && self
                    .values
                    .members(list)
                    .iter()
                    .all(|member| wanted.contains(member))
        };
        let mut bundled = Vec::new();
        for &id in &wanted {
            let id = self
                .listed
                .get(&id)
                .map(|&(list, _)| list)
                .filter(|&list| is_wanted_whole(list))
                .unwrap_or(id);
            if !bundled.contains(&id) {
                bundled.push(id);
            }
        }
        bundled
    }

    /// The model's own `forward` keeps the order of PyTorch's, and checks the sizes first.
    fn take_model_inputs(&mut self, graph: &Graph) {
        for input in &graph.inputs {
            let given = self
                .listed
                .get(&input.id)
                .map(|&(list, _)| list)
                .filter(|list| self.given_lists.contains(list));
            let id = given.unwrap_or(input.id);
            if self.defined.insert(id) {
                self.body.inputs.push(id);
            }
        }
        let references = self
            .body
            .inputs
            .iter()
            .map(|&id| format!("&{}", borrowed(id)));
        self.body.statements.push(Statement::new(
            Form::Plain,
            Vec::new(),
            format!("sizes::check({});", list(references)),
        ));
    }

    fn add(&mut self, statement: Statement) {
        for id in code::uses(&statement.code) {
            self.define(id);
        }
        self.defined.extend(&statement.outputs);
        self.body.statements.push(statement);
    }

    fn define(&mut self, id: Id) {
        if matches!(self.values.get(id), Type::Size(_) | Type::Device) || self.defined.contains(&id)
        {
            return;
        }
        let members = self.values.members(id);
        let let_it_be = |code: String| Statement::new(Form::Let, vec![id], code);
        if let Some(&(list, place)) = self.listed.get(&id) {
            self.add(let_it_be(format!(
                "{}[{place}]{}",
                borrowed(list),
                clone_of(self.values, id)
            )));
        } else if let Some((code, holder)) = self
            .model
            .read(self.module, id)
            .zip(self.model.holder_of(id))
        {
            self.add(let_it_be(code).labelled(&names::snake(&self.model[holder].name)));
        } else if !members.is_empty() && !self.given_lists.contains(&id) {
            self.add(let_it_be(format!(
                "Vec::from([{}])",
                list(members.iter().copied().map(moved))
            )));
        } else {
            self.defined.insert(id);
            self.body.inputs.push(id);
        }
    }
}
