//! Rolls the calls of a list's elements into a loop.

use std::collections::HashSet;

use super::{Draft, ElementCall, Form, Statement, clone_of};
use crate::code::{self, borrowed, list, moved};
use crate::graph::{Id, Type, Values};
use crate::model::{Model, ModuleId};

/// Where one argument of the calls comes from.
enum Argument {
    Same(Id),
    /// This output of the call before.
    Carried(usize),
    /// A list with a value for each call.
    Listed(Id),
}

struct Loop<'a> {
    drafts: &'a [Draft],
    values: &'a Values,
}

pub fn roll(
    drafts: Vec<Draft>,
    owner: ModuleId,
    model: &Model,
    values: &Values,
    escapes: &dyn Fn(Id) -> bool,
) -> Vec<Statement> {
    let (mut statements, mut rest) = (Vec::new(), &drafts[..]);
    while let Some(first) = rest.first() {
        let fits = |&len: &usize| {
            Loop {
                drafts: &rest[..len],
                values,
            }
            .arguments()
            .is_some()
        };
        let Some(len) = (2..=run_length(rest)).rev().find(fits) else {
            statements.push(first.statement.clone());
            rest = &rest[1..];
            continue;
        };
        let run;
        (run, rest) = rest.split_at(len);
        let used_later: HashSet<_> = rest
            .iter()
            .flat_map(|draft| code::uses(&draft.statement.code))
            .collect();
        let is_needed = |id: Id| {
            members_or_itself(values, id)
                .into_iter()
                .any(|id| escapes(id) || used_later.contains(&id))
                || used_later.contains(&id)
        };
        statements.extend(
            Loop {
                drafts: run,
                values,
            }
            .write(owner, model, &is_needed),
        );
    }
    statements
}

fn members_or_itself(values: &Values, id: Id) -> Vec<Id> {
    match values.get(id) {
        Type::List(members) => members
            .iter()
            .flat_map(|&member| members_or_itself(values, member))
            .collect(),
        _ => vec![id],
    }
}

/// How many drafts call one method on elements that follow each other.
fn run_length(drafts: &[Draft]) -> usize {
    let Some(first) = &drafts[0].element else {
        return 0;
    };
    let continues = |(step, draft): &(usize, &Draft)| {
        draft.element.as_ref().is_some_and(|call| {
            call.list == first.list
                && call.index == first.index + step
                && call.method == first.method
        })
    };
    drafts.iter().enumerate().take_while(continues).count()
}

impl Loop<'_> {
    fn calls(&self) -> impl Iterator<Item = &ElementCall> {
        self.drafts
            .iter()
            .filter_map(|draft| draft.element.as_ref())
    }

    fn column(&self, output: usize) -> Vec<Id> {
        self.drafts
            .iter()
            .map(|draft| draft.statement.outputs[output])
            .collect()
    }

    /// `None` if a call takes an earlier one's output in any other way.
    fn arguments(&self) -> Option<Vec<Argument>> {
        let first = self.calls().next()?;
        let made: HashSet<_> = self
            .drafts
            .iter()
            .flat_map(|draft| &draft.statement.outputs)
            .flat_map(|&id| members_or_itself(self.values, id))
            .collect();
        let mut free_outputs: Vec<_> = (0..self.drafts[0].statement.outputs.len()).collect();
        let argument = |position: usize| {
            let given: Vec<_> = self.calls().map(|call| call.args[position]).collect();
            if let Some(place) = free_outputs
                .iter()
                .position(|&output| self.column(output).starts_with(&given[1..]))
            {
                return Some(Argument::Carried(free_outputs.remove(place)));
            }
            if given
                .iter()
                .flat_map(|&id| members_or_itself(self.values, id))
                .any(|id| made.contains(&id))
            {
                return None;
            }
            Some(match given.iter().all(|&id| id == given[0]) {
                true => Argument::Same(given[0]),
                false => Argument::Listed(self.values.shared(Type::List(given.into()))),
            })
        };
        (0..first.args.len()).map(argument).collect()
    }

    fn write(
        &self,
        owner: ModuleId,
        model: &Model,
        is_needed: &dyn Fn(Id) -> bool,
    ) -> Vec<Statement> {
        let (values, first) = (self.values, self.calls().next().expect("a loop has calls"));
        let line = &self.drafts[0].statement.line;
        let last_outputs = &self.drafts[self.drafts.len() - 1].statement.outputs;
        let position = if first.index == 0 {
            "index".into()
        } else {
            format!("index - {}", first.index)
        };
        let (mut before, mut carried) = (Vec::new(), HashSet::new());
        let mut args = Vec::new();
        for (argument, &given) in self
            .arguments()
            .expect("the run was checked")
            .into_iter()
            .zip(&first.args)
        {
            args.push(match argument {
                Argument::Same(id) => borrowed(id) + clone_of(values, id),
                Argument::Listed(all) => {
                    format!("{}[{position}]{}", borrowed(all), clone_of(values, given))
                }
                Argument::Carried(output) => {
                    carried.insert(output);
                    let start =
                        Statement::new(Form::LetMut, vec![last_outputs[output]], moved(given));
                    before.push(Statement {
                        line: line.clone().filter(|_| carried.len() == 1),
                        ..start
                    });
                    borrowed(last_outputs[output])
                }
            });
        }
        args.extend(first.is_traced.then(|| "&trace.at(index)".into()));
        let call = format!("block.{}({})", first.method, list(args));

        let is_alone = last_outputs.len() == 1;
        let mut steps = Vec::new();
        for (output, &last) in last_outputs.iter().enumerate() {
            let mut result = if is_alone {
                call.clone()
            } else {
                format!("outputs.{output}")
            };
            let column = self.column(output);
            let is_collected = !carried.contains(&output)
                || column[..column.len() - 1].iter().any(|&id| is_needed(id));
            if carried.contains(&output) {
                steps.push(format!("{} = {result};", borrowed(last)));
                result = borrowed(last) + ".clone()";
            }
            if is_collected {
                let all = values.shared(Type::List(column.into()));
                before.push(Statement::new(Form::LetMut, vec![all], "Vec::new()".into()));
                steps.push(format!("{}.push({result});", borrowed(all)));
            }
        }
        let start = if is_alone {
            String::new()
        } else {
            format!("let outputs = {call};")
        };
        let code = format!(
            "{} {{ {start} {} }}",
            self.header(owner, model, call.contains("index")),
            steps.concat()
        );
        let scope = format!(
            "&trace.at(format_args!({:?}, index))",
            model
                .relative_path(owner, first.list)
                .replace('{', "{{")
                .replace('}', "}}")
                + ".{}"
        );
        let scope = scope.replace(".{}\", index)", ".{index}\")");
        before.push(Statement::new(
            Form::Plain,
            Vec::new(),
            code.replace("&trace.at(index)", &scope),
        ));
        before
    }

    fn header(&self, owner: ModuleId, model: &Model, needs_index: bool) -> String {
        let first = self.calls().next().expect("a loop has calls");
        let list = model
            .access(owner, first.list)
            .expect("a method calls only its own modules");
        let end = first.index + self.drafts.len();
        let take = if end < model.kept_children(first.list).len() {
            format!(".take({end})")
        } else {
            String::new()
        };
        let skip = if first.index > 0 {
            format!(".skip({})", first.index)
        } else {
            String::new()
        };
        match (needs_index, take + &skip) {
            (true, part) => format!("for (index, block) in {list}.iter().enumerate(){part}"),
            (false, part) if part.is_empty() && !list.ends_with(')') => {
                format!("for block in &{list}")
            }
            (false, part) => format!("for block in {list}.iter(){part}"),
        }
    }
}
