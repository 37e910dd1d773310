//! Calls that differ only in their numbers share a method, and so do two of which one has a step more.

use std::collections::HashMap;
use std::ops::Range;

use super::{Body, Form, Statement, type_name};
use crate::code::{self, Piece, hole, moved};
use crate::graph::{Id, Values};
use crate::model::{Call, Model, ModuleId, Struct};
use crate::names::Taken;

/// A longer body is not searched for an optional step.
const MOST_STATEMENTS: usize = 150;

pub struct Method {
    pub name: String,
    pub body: Body,
    pub uses: Vec<Use>,
}

pub struct Use {
    pub call: usize,
    pub module: ModuleId,
    /// For each of the body's holes, unless this call passes it by.
    pub literals: Vec<Option<String>>,
}

/// Statements whose one result is, without them, a value from before.
struct Step {
    statements: Range<usize>,
    result: Id,
    otherwise: Id,
}

pub fn group(
    of: &Struct,
    model: &Model,
    values: &Values,
    calls: &[Call],
    bodies: Vec<(usize, Body)>,
) -> Vec<Method> {
    let (mut methods, mut shapes) = (Vec::<Method>::new(), Vec::new());
    for (call, body) in bodies {
        let holes = body
            .statements
            .iter()
            .flat_map(|statement| code::holes(&statement.code));
        let one = Use {
            call,
            module: calls[call].module,
            literals: holes.map(|hole| Some(hole.literal.into())).collect(),
        };
        let shape = shape(&body, values);
        // A module has one value for each setting.
        let agrees = |method: &Method| {
            method
                .uses
                .iter()
                .all(|other| other.module != one.module || other.literals == one.literals)
        };
        match (0..methods.len()).find(|&number| shapes[number] == shape && agrees(&methods[number]))
        {
            Some(number) => methods[number].uses.push(one),
            None => {
                shapes.push(shape);
                methods.push(Method {
                    name: String::new(),
                    body,
                    uses: vec![one],
                });
            }
        }
    }
    let pairs =
        |count: usize| (0..count).flat_map(move |long| (0..count).map(move |short| (long, short)));
    while let Some((long, short, step)) = pairs(methods.len().min(8)).find_map(|(long, short)| {
        Some((
            long,
            short,
            optional_step(&methods[long], &methods[short], values)?,
        ))
    }) {
        let without = methods.remove(short);
        make_optional(
            &mut methods[long - usize::from(short < long)],
            without,
            step,
            of,
            model,
            values,
        );
    }
    name(&mut methods, model);
    methods
}

/// Equal for bodies that differ only in their values' numbers and in their holes.
fn shape(body: &Body, values: &Values) -> String {
    let mut numbers = HashMap::new();
    let mut number = |id: Id| {
        let next = Id(numbers.len());
        *numbers.entry(id).or_insert(next)
    };
    let mut shape = String::new();
    for &input in &body.inputs {
        shape += &format!("{:?}: {}, ", number(input), type_name(values, input));
    }
    for statement in &body.statements {
        shape += &code::rewrite(&statement.code, |piece| match piece {
            Piece::Move(id) => Some(moved(number(id))),
            Piece::Borrow(id) => Some(code::borrowed(number(id))),
            Piece::Hole(it) => Some(hole(it.of_type, "", "")),
            Piece::Text(_) => None,
        });
        for &output in &statement.outputs {
            shape += &format!(
                " {:?} {:?}: {};",
                statement.form,
                number(output),
                type_name(values, output)
            );
        }
    }
    shape
}

fn renamed(statements: &[Statement], from: Id, to: Id) -> impl Iterator<Item = Statement> {
    statements.iter().map(move |statement| Statement {
        code: code::rewrite(&statement.code, |piece| match piece {
            Piece::Move(id) if id == from => Some(moved(to)),
            Piece::Borrow(id) if id == from => Some(code::borrowed(to)),
            _ => None,
        }),
        ..statement.clone()
    })
}

fn optional_step(long: &Method, short: &Method, values: &Values) -> Option<Step> {
    let all = &long.body.statements;
    let len = all
        .len()
        .checked_sub(short.body.statements.len())
        .filter(|&len| len > 0 && all.len() <= MOST_STATEMENTS)?;
    let are_apart = long
        .uses
        .iter()
        .all(|one| short.uses.iter().all(|other| other.module != one.module));
    let wanted = are_apart.then(|| shape(&short.body, values))?;
    (0..all.len() - len).find_map(|start| {
        let (before, step, after) = (&all[..start], &all[start..start + len], &all[start + len..]);
        let &[result] = &step[len - 1].outputs[..] else {
            return None;
        };
        step.iter()
            .all(|statement| matches!(statement.form, Form::Let | Form::LetArray))
            .then_some(())?;
        let earlier = long
            .body
            .inputs
            .iter()
            .chain(before.iter().flat_map(|statement| &statement.outputs));
        let fits = |&otherwise: &Id| {
            let statements = before
                .iter()
                .cloned()
                .chain(renamed(after, result, otherwise))
                .collect();
            shape(
                &Body {
                    statements,
                    inputs: long.body.inputs.clone(),
                    outputs: Vec::new(),
                },
                values,
            ) == wanted
        };
        let otherwise = earlier
            .copied()
            .filter(|&id| type_name(values, id) == type_name(values, result))
            .find(fits)?;
        Some(Step {
            statements: start..start + len,
            result,
            otherwise,
        })
    })
}

fn make_optional(
    method: &mut Method,
    without: Method,
    step: Step,
    of: &Struct,
    model: &Model,
    values: &Values,
) {
    let Range { start, end } = step.statements;
    let all = std::mem::take(&mut method.body.statements);
    let count_holes = |statements: &[Statement]| {
        statements
            .iter()
            .flat_map(|statement| code::holes(&statement.code))
            .count()
    };
    let (holes_before, holes_inside) = (count_holes(&all[..start]), count_holes(&all[start..end]));
    let mut inside = all[start..end].to_vec();

    // The step goes with a field if exactly its modules have one that it reads.
    let tells = |field: &&crate::model::Field| {
        let has = |one: &Use| {
            model
                .child(one.module, &field.python_name)
                .is_some_and(|child| model[child].field_type.is_some())
        };
        let is_read = inside
            .iter()
            .any(|statement| statement.code.contains(&format!("self{}", field.access())));
        field.is_optional && is_read && method.uses.iter().all(has) && !without.uses.iter().any(has)
    };
    let field = of.fields.iter().find(tells);
    let condition = match field {
        Some(field) => {
            for statement in &mut inside {
                statement.code = statement
                    .code
                    .replace(&format!("self{}", field.access()), "part");
            }
            format!("let Some(part) = &self.{}", field.name)
        }
        None => hole(
            "bool",
            if inside.len() == 1 && inside[0].code.contains(" + ") {
                "has_residual"
            } else {
                "has_extra_step"
            },
            true,
        ),
    };
    let flag = |is_on: bool| field.is_none().then(|| Some(is_on.to_string()));
    for one in &mut method.uses {
        one.literals.splice(holes_before..holes_before, flag(true));
    }
    for mut one in without.uses {
        one.literals.splice(
            holes_before..holes_before,
            flag(false).into_iter().chain(vec![None; holes_inside]),
        );
        method.uses.push(one);
    }
    let either = values.add_like(step.result);
    let line = inside.last_mut().and_then(|last| last.line.take());
    let end_of_step = Statement {
        line,
        ..Statement::new(
            Form::Else,
            vec![either],
            format!(
                "{} }} else {{ {}",
                moved(step.result),
                moved(step.otherwise)
            ),
        )
    };
    let statements = &mut method.body.statements;
    statements.extend_from_slice(&all[..start]);
    statements.push(Statement::new(Form::If, Vec::new(), condition));
    statements.extend(inside.into_iter().chain([end_of_step]).chain(renamed(
        &all[end..],
        step.result,
        either,
    )));
}

fn name(methods: &mut [Method], model: &Model) {
    methods.sort_by_key(|method| std::cmp::Reverse(method.uses.len()));
    let zeros = |one: &Use| {
        model[one.module]
            .path
            .split('.')
            .filter(|part| *part == "0")
            .count()
    };
    let fewest_zeros = |method: &Method| method.uses.iter().map(zeros).min();
    let (usual, mut taken) = (methods.first().and_then(fewest_zeros), Taken::default());
    for method in methods {
        method.name = taken.claim(if fewest_zeros(method) > usual {
            "forward_first"
        } else {
            "forward"
        });
    }
}
