//! Code with `{argument:form=default}` for each of an operation's arguments.
//!
//! | Form | Gives |
//! |---|---|
//! | none | the tensor as it is |
//! | `out` | a tensor or a number, as a tensor of the output's kind and rank |
//! | `kind`, `float`, `bool`, `numeric` | the tensor, cast to the output's kind or to that one |
//! | `mask` | a tensor of booleans with the output's rank |
//! | `option` | `Some(tensor)` or `None` |
//! | `scalar`, `f64`, `i64`, `usize`, `flag` | a number of the output's kind, or of that type |
//! | `dim`, `dims` | one or several dimensions of the first tensor, counted from the front |
//! | `x1`, `x2`, `x3` | an array with a size for each axis; the default may name another argument |
//!
//! `{RANK}`, `{SHAPE}` and `{TENSOR}` describe the output, and `{DEVICE}` is its device.

use std::sync::LazyLock;

use regex::Regex;

use super::Lowered;
use super::op::{Op, Operand, option};
use crate::code::{between, hole, list};
use crate::graph::{Arg, Kind};

impl Op<'_> {
    pub fn fill(&self, template: &str) -> Lowered {
        self.fill_with(template, None)
    }

    pub fn fill_batched(&self, rank: usize, template: &str) -> Lowered {
        let subject = self.subject()?;
        let code = self.fill_with(template, Some(&subject.clone().raised(rank)))?;
        match rank.checked_sub(subject.rank()) {
            Some(0) => Ok(code),
            Some(1) => Ok(format!("{code}.squeeze_dim::<{}>(0)", rank - 1)),
            _ => Err(format!("its input must have rank {rank}")),
        }
    }

    fn fill_with(&self, template: &str, subject: Option<&Operand>) -> Lowered {
        static FIELD: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"(?-u)\{(\w+)(?::(\w+))?(?:=([\w.+-]+))?\}").expect("a valid pattern")
        });
        let (mut code, mut done) = (String::new(), 0);
        for field in FIELD.captures_iter(template) {
            let (whole, name) = (field.get_match(), &field[1]);
            let part = |number| field.get(number).map_or("", |part| part.as_str());
            let filled = match subject.filter(|_| self.node.args[0].0 == name) {
                Some(subject) => subject.code.clone(),
                None => self.field(name, part(2), part(3))?,
            };
            code += &template[done..whole.start()];
            code += &between(
                &template[..whole.start()],
                &filled,
                &template[whole.end()..],
            );
            done = whole.end();
        }
        Ok(code + &template[done..])
    }

    fn field(&self, name: &str, form: &str, default: &str) -> Lowered {
        let kind = self.output.kind;
        let default = match (default.parse(), default.parse()) {
            (Ok(int), _) => Arg::Int(int),
            (_, Ok(float)) => Arg::Float(float),
            _ => self.node.arg(default).clone(),
        };
        let arg = if self.has(name) {
            self.arg(name)
        } else {
            &default
        };
        Ok(match (name, form) {
            ("RANK", _) => self.output.rank().to_string(),
            ("SHAPE", _) => self.output_shape()?,
            ("TENSOR", _) => format!("Tensor::{}", kind.generics(self.output.rank())),
            ("DEVICE", _) => self.device(),
            (_, "") => self.tensor(name)?.code,
            (_, "out") => self.like_output(name)?.code,
            (_, "kind") => self.tensor(name)?.to(kind).code,
            (_, "float") => self.tensor(name)?.to(Kind::Float).code,
            (_, "bool") => self.tensor(name)?.to(Kind::Bool).code,
            (_, "numeric") => self.tensor(name)?.numeric().code,
            (_, "mask") => self.broadcast(name, Kind::Bool)?.code,
            (_, "option") => option(self.optional(name)),
            (_, "scalar") => self.scalar(arg, kind, name)?,
            (_, "f64") => self.scalar(arg, Kind::Float, name)?,
            (_, "i64") => self.scalar(arg, Kind::Int, name)?,
            (_, "usize") => list(self.per_axis(name, 1, &default)?),
            (_, "flag") => hole(
                "bool",
                name,
                arg.number().is_some_and(|number| number != 0.0),
            ),
            (_, "dim") => self.dim(name, default.int().unwrap_or(0))?.to_string(),
            (_, "dims") => list(self.dims(name)?),
            (_, "x1") => format!("[{}]", list(self.per_axis(name, 1, &default)?)),
            (_, "x2") => format!("[{}]", list(self.per_axis(name, 2, &default)?)),
            (_, "x3") => format!("[{}]", list(self.per_axis(name, 3, &default)?)),
            _ => unreachable!("a template has the unknown form {form}"),
        })
    }
}
