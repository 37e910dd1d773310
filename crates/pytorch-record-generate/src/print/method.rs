//! Prints a method: puts single uses in place, names the other values, and clones what is used again.

use std::collections::{HashMap, HashSet};

use super::variables::{self, RESERVED};
use crate::body::{Body, Form, Statement, is_copy, type_name};
use crate::code::{self, Piece, list, tuple};
use crate::graph::{Graph, Id, Type};
use crate::names::Taken;

/// An expression is not put in place once it has about this many characters.
const LONGEST_INLINED: usize = 90;
/// The same beside other arguments.
const LONGEST_ARGUMENT: usize = 45;

/// A method's text, but for its name.
pub struct Printed {
    /// With their types.
    pub parameters: Vec<(String, String)>,
    pub statements: String,
}

struct Printer<'a> {
    graph: &'a Graph,
    /// How many of each value's uses are still to come.
    uses_left: HashMap<Id, usize>,
    wanted: HashMap<Id, String>,
    names: HashMap<Id, String>,
    taken: Taken,
    /// Names that were given by `set_aside`.
    aside: HashSet<String>,
    /// The variables of loops.
    mutable: HashSet<Id>,
}

/// `known` has the names that values had in their callers, and gets those of this body.
pub fn print(
    body: &Body,
    holes: &[String],
    parameters: Vec<String>,
    known: &mut HashMap<Id, String>,
    graph: &Graph,
) -> Printed {
    let wanted = variables::assigned(body);
    let statements = inline(filled(body, holes), &wanted, graph);
    let mut printer = Printer {
        graph,
        uses_left: count_uses(&statements),
        wanted,
        names: HashMap::new(),
        taken: Taken::of(RESERVED),
        aside: HashSet::new(),
        mutable: HashSet::new(),
    };
    let parameter =
        |(&id, name): (&Id, String)| (printer.name(id, &name), type_name(&graph.values, id));
    let parameters = body.inputs.iter().zip(parameters).map(parameter).collect();
    let (mut text, mut open) = (String::new(), Vec::new());
    for (number, statement) in statements.iter().enumerate() {
        if open.is_empty() {
            text += &printer
                .set_aside(statement, &statements[number + 1..])
                .unwrap_or_default();
        }
        let line = printer.statement(statement);
        match statement.form {
            Form::If => open.push(std::mem::replace(&mut text, line)),
            Form::Else => {
                let pattern = printer.pattern(statement);
                text = format!(
                    "{}let {pattern} = {text}{line} }};\n",
                    open.pop().unwrap_or_default()
                );
            }
            _ => text += &line,
        }
    }
    // A loop's first block gets what the loop's variable starts as.
    for start in body
        .statements
        .iter()
        .filter(|statement| statement.form == Form::LetMut)
    {
        known.extend(code::uses(&start.code).zip(printer.names.get(&start.outputs[0]).cloned()));
    }
    for (&id, name) in &printer.names {
        for &member in graph
            .values
            .members(id)
            .iter()
            .filter(|_| body.inputs.contains(&id))
        {
            known
                .entry(member)
                .or_insert(name.strip_suffix('s').unwrap_or(name).into());
        }
    }
    for (id, name) in printer.names {
        known.entry(id).or_insert(
            name.trim_end_matches(|c: char| c.is_ascii_digit())
                .strip_suffix('_')
                .map_or(name.clone(), String::from),
        );
    }
    Printed {
        parameters,
        statements: text,
    }
}

fn filled(body: &Body, holes: &[String]) -> Vec<Statement> {
    let mut holes = holes.iter();
    let mut fill = |statement: &Statement| {
        let code = code::rewrite(&statement.code, |piece| {
            matches!(piece, Piece::Hole(_))
                .then(|| holes.next().cloned())
                .flatten()
        });
        Statement {
            code,
            ..statement.clone()
        }
    };
    body.statements.iter().map(&mut fill).collect()
}

fn count_uses(statements: &[Statement]) -> HashMap<Id, usize> {
    let mut counts = HashMap::new();
    for id in statements
        .iter()
        .flat_map(|statement| code::uses(&statement.code))
    {
        *counts.entry(id).or_default() += 1;
    }
    counts
}

/// A value that the Python does not name, or that is only returned, needs no variable for one use.
fn inline(
    mut statements: Vec<Statement>,
    named: &HashMap<Id, String>,
    graph: &Graph,
) -> Vec<Statement> {
    let counts = count_uses(&statements);
    let mut number = 0;
    while number < statements.len() {
        let Statement {
            form,
            outputs,
            code,
            ..
        } = statements[number].clone();
        let is_use = |piece: &Piece<'_>| matches!(piece, Piece::Move(id) if outputs == [*id]);
        let user = (number + 1..statements.len())
            .find(|&later| code::pieces(&statements[later].code).any(|piece| is_use(&piece)));
        let fits = |&user: &usize| {
            let is_result = user == number + 1
                && (matches!(statements[user].form, Form::Return | Form::Else)
                    || (statements[user].form == Form::LetMut
                        && named.get(&outputs[0]).is_none_or(|name| {
                            named.get(&statements[user].outputs[0]) == Some(name)
                        })));
            let is_receiver = statements[user]
                .code
                .starts_with(&(code::moved(outputs[0]) + "."));
            let is_argument = statements[user].code.contains(", ") && !is_receiver;
            let longest = if is_argument {
                LONGEST_ARGUMENT
            } else {
                LONGEST_INLINED
            };
            let is_short =
                code.len() + 8 * code::uses(&code).count() <= longest && !code.contains("&trace");
            let is_only_result = is_result
                && code::uses(&statements[user].code).count()
                    == 1 + usize::from(statements[user].form == Form::Else);
            let is_bare = is_only_result && !statements[user].code.contains('(');
            // A loop may change what the expression reads.
            let passes_loop = statements[number..user]
                .iter()
                .any(|between| between.form == Form::Plain);
            let is_wanted =
                is_bare || (is_short && (is_only_result || !named.contains_key(&outputs[0])));
            form == Form::Let
                && counts[&outputs[0]] == 1
                && graph.values.tensor(outputs[0]).is_some()
                && !passes_loop
                && is_wanted
        };
        let Some(user) = user.filter(fits) else {
            number += 1;
            continue;
        };
        let mark = code::moved(outputs[0]);
        let (before, after) = statements[user]
            .code
            .split_once(&mark)
            .expect("it uses the value");
        statements[user].code = [before, &code::between(before, &code, after), after].concat();
        statements.remove(number);
    }
    statements
}

impl Printer<'_> {
    fn name(&mut self, id: Id, wanted: &str) -> String {
        let name = match self.graph.values.get(id) {
            Type::Device => "device".into(),
            _ if RESERVED.contains(&wanted) => {
                self.taken
                    .claim(if wanted == "outputs" { "output" } else { "x" })
            }
            _ => self.taken.claim(wanted),
        };
        self.names.insert(id, name.clone());
        name
    }

    /// Where a statement takes the name of a value that is still needed, the Python has kept that
    /// under another, as in `residual = hidden_states`.
    fn set_aside(&mut self, statement: &Statement, later: &[Statement]) -> Option<String> {
        let name = self
            .wanted
            .get(
                statement
                    .outputs
                    .first()
                    .filter(|_| statement.form == Form::Let)?,
            )?
            .clone();
        let reader = |id: Id| {
            later
                .iter()
                .find(|later| code::uses(&later.code).any(|used| used == id))
        };
        let (id, reader) = self
            .names
            .iter()
            .filter(|(_, held)| **held == name)
            .find_map(|(&id, _)| Some((id, reader(id)?)))?;
        let is_unused = |other: &String| {
            !self
                .names
                .values()
                .chain(self.wanted.values())
                .any(|used| used == other)
                || self.aside.contains(other)
        };
        let mut others = variables::sources(&reader.line.as_ref()?.text)
            .into_iter()
            .map(crate::names::snake)
            .filter(is_unused);
        let other = others.next().filter(|_| others.next().is_none())?;
        self.aside.insert(other.clone());
        self.taken.release(&name);
        Some(format!("let {} = {name};\n", self.name(id, &other)))
    }

    fn expression(&mut self, code: &str) -> String {
        let mut finished = Vec::new();
        let text = code::rewrite(code, |piece| {
            let (Piece::Move(id) | Piece::Borrow(id)) = piece else {
                return None;
            };
            let left = self.uses_left.entry(id).or_insert(1);
            *left -= 1;
            let name = self
                .names
                .get(&id)
                .cloned()
                .unwrap_or_else(|| "todo!()".into());
            finished.extend((*left == 0 && name != "device").then(|| name.clone()));
            let needs_clone =
                *left > 0 && matches!(piece, Piece::Move(_)) && !is_copy(&self.graph.values, id);
            Some(if needs_clone { name + ".clone()" } else { name })
        });
        // As in the Python, a name may go to a new value once the old one is done with.
        finished.iter().for_each(|name| self.taken.release(name));
        text
    }

    fn pattern(&mut self, statement: &Statement) -> String {
        let is_alike = |id: &Id, output: Id| {
            self.graph.values.tensor(*id).map(|it| it.kind)
                == self.graph.values.tensor(output).map(|it| it.kind)
                && !is_copy(&self.graph.values, *id)
        };
        let wanted_for = |place: usize, output: Id| {
            let inherited = || {
                let first = code::uses(&statement.code)
                    .find(|id| is_alike(id, output) && !is_copy(&self.graph.values, output))?;
                let name = self.names.get(&first).filter(|name| *name != "device")?;
                Some(
                    name.trim_end_matches(|c: char| c.is_ascii_digit())
                        .strip_suffix('_')
                        .unwrap_or(name)
                        .to_owned(),
                )
            };
            let wanted = self
                .wanted
                .get(&output)
                .cloned()
                .or(statement.labels.get(place).cloned().flatten())
                .or_else(inherited);
            self.uses_left
                .contains_key(&output)
                .then(|| wanted.unwrap_or_else(|| variables::by_type(output, self.graph)))
        };
        let wanted: Vec<_> = statement
            .outputs
            .iter()
            .enumerate()
            .map(|(place, &output)| wanted_for(place, output))
            .collect();
        let names = statement
            .outputs
            .iter()
            .zip(wanted)
            .map(|(&output, wanted)| {
                wanted.map_or("_".into(), |wanted| {
                    self.name(output, &crate::names::snake(&wanted))
                })
            });
        match statement.form {
            Form::LetArray => format!("[{}]", list(names)),
            _ => tuple(names.collect()),
        }
    }

    fn statement(&mut self, statement: &Statement) -> String {
        let code = self.expression(&statement.code);
        match statement.form {
            Form::Let | Form::LetArray => format!("let {} = {code};\n", self.pattern(statement)),
            Form::LetMut => {
                let goes_on =
                    code::uses(&statement.code).any(|start| self.mutable.contains(&start));
                self.mutable.extend(&statement.outputs);
                match self.pattern(statement) {
                    name if goes_on && name == code => String::new(),
                    name => format!("let mut {name} = {code};\n"),
                }
            }
            Form::Todo => {
                let types = statement
                    .outputs
                    .iter()
                    .map(|&output| type_name(&self.graph.values, output))
                    .collect();
                format!(
                    "let {}: {} = {code};\n",
                    self.pattern(statement),
                    tuple(types)
                )
            }
            Form::If => format!("if {code} {{\n"),
            Form::Plain | Form::Else | Form::Return => code + "\n",
        }
    }
}
