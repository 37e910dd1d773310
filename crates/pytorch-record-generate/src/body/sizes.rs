//! Gives a body its sizes and its device, from its own tensors wherever it can.

use std::collections::{BTreeMap, HashSet};

use super::{Body, Form, Statement};
use crate::code::{self, between, binary, borrowed, hole, list, receiver};
use crate::graph::{Expr, Func, Graph, Id, Type, Values};

/// Every size that some tensor has.
pub struct Dimensions {
    all: HashSet<Expr>,
    /// Those of inputs, and of results whose own values decide them.
    sources: HashSet<Expr>,
}

/// A tensor that sizes can be taken from.
struct Source {
    tensor: Id,
    code: String,
    /// The first statement that may.
    from: usize,
}

struct Definer<'a> {
    values: &'a Values,
    dimensions: &'a Dimensions,
    is_root: bool,
    sources: Vec<Source>,
    /// By source, the size that each of its dimensions defines.
    taken: BTreeMap<usize, Vec<Option<Id>>>,
    defined: HashSet<Id>,
    inputs: Vec<Id>,
    /// With the statement that each goes before.
    formulas: Vec<(usize, Statement)>,
}

impl Dimensions {
    pub fn of(graph: &Graph) -> Self {
        let sizes = |id: &Id| graph.values.shape(*id).to_vec();
        let mut sources: HashSet<_> = graph
            .inputs
            .iter()
            .flat_map(|input| sizes(&input.id))
            .collect();
        let mut all = sources.clone();
        for node in &graph.nodes {
            let is_given_sizes = node
                .operands()
                .iter()
                .any(|&id| matches!(graph.values.get(id), Type::Size(_)));
            for size in node.outputs.iter().flat_map(sizes) {
                sources.extend((!is_given_sizes || size.is_unknown()).then(|| size.clone()));
                all.insert(size);
            }
        }
        Self { all, sources }
    }

    pub fn has(&self, size: &Expr) -> bool {
        self.all.contains(size)
    }

    /// Whether it follows from the sizes of tensors, and not from a value that was read out of one.
    pub fn can_give(&self, size: &Expr) -> bool {
        self.sources.contains(size)
            || (!matches!(size, Expr::Symbol(_))
                && size.operands().iter().all(|part| self.can_give(part)))
    }
}

pub fn define(body: &mut Body, dimensions: &Dimensions, values: &Values, is_root: bool) {
    let mut sources = Vec::new();
    let made = body
        .statements
        .iter()
        .enumerate()
        .filter(|(_, it)| it.form != Form::LetMut)
        .flat_map(|(number, it)| it.outputs.iter().map(move |&id| (id, number + 1)));
    for (id, from) in body
        .inputs
        .iter()
        .map(|&id| (id, usize::from(is_root)))
        .chain(made)
    {
        sources.push(Source {
            tensor: id,
            code: borrowed(id),
            from,
        });
        let members = values.members(id);
        sources.extend(
            members
                .iter()
                .enumerate()
                .filter(|_| is_root)
                .map(|(place, &tensor)| Source {
                    tensor,
                    code: format!("{}[{place}]", borrowed(id)),
                    from,
                }),
        );
    }
    sources.retain(|source| values.tensor(source.tensor).is_some());
    let mut definer = Definer {
        values,
        dimensions,
        is_root,
        sources,
        taken: BTreeMap::new(),
        defined: HashSet::new(),
        inputs: Vec::new(),
        formulas: Vec::new(),
    };
    for (number, statement) in body.statements.iter().enumerate() {
        for id in code::uses(&statement.code) {
            match values.get(id) {
                Type::Size(size) => drop(definer.size(&size, number)),
                Type::Device => definer.device(id, number),
                _ => {}
            }
        }
    }
    body.inputs.append(&mut definer.inputs);
    let mut added = definer.dims_statements();
    added.append(&mut definer.formulas);
    added.sort_by_key(|(before, _)| *before);
    for (before, statement) in added.into_iter().rev() {
        body.statements.insert(before, statement);
    }
}

impl Definer<'_> {
    fn device(&mut self, id: Id, at: usize) {
        if self.defined.insert(id) {
            match self.sources.iter().find(|source| source.from <= at) {
                Some(source) => self.formulas.push((
                    source.from,
                    Statement::new(Form::Let, vec![id], format!("{}.device()", source.code)),
                )),
                None => self.inputs.push(id),
            }
        }
    }

    fn source_of(&self, size: &Expr, at: usize) -> Option<(usize, usize)> {
        let dim_in = |source: &Source| {
            self.values
                .shape(source.tensor)
                .iter()
                .position(|dim| dim == size)
        };
        self.sources
            .iter()
            .enumerate()
            .filter(|(_, source)| source.from <= at)
            .find_map(|(number, source)| Some((number, dim_in(source)?)))
    }

    fn is_at_hand(&self, size: &Expr, at: usize) -> bool {
        self.defined
            .contains(&self.values.shared(Type::Size(size.clone())))
            || self.source_of(size, at).is_some()
    }

    fn can_be_made(&self, size: &Expr, at: usize) -> bool {
        self.is_at_hand(size, at)
            || (!matches!(size, Expr::Symbol(_))
                && size
                    .operands()
                    .iter()
                    .all(|part| self.can_be_made(part, at)))
    }

    /// Whether the caller is to pass it.
    fn is_given(&self, size: &Expr, at: usize) -> bool {
        let is_callers =
            matches!(size, Expr::Symbol(_)) || (!self.is_root && self.dimensions.has(size));
        is_callers && !self.can_be_made(size, at)
    }

    /// Defines a size before statement `at`, and gives its name.
    fn size(&mut self, size: &Expr, at: usize) -> String {
        let id = self.values.shared(Type::Size(size.clone()));
        if self.defined.contains(&id) {
            return borrowed(id);
        }
        if let Some((source, dim)) = self.source_of(size, at) {
            let rank = self.values.shape(self.sources[source].tensor).len();
            self.taken.entry(source).or_insert_with(|| vec![None; rank])[dim] = Some(id);
        } else if self.is_given(size, at) {
            self.inputs.push(id);
        } else {
            let mut leaf = |part: &Expr| {
                (part != size && (self.is_at_hand(part, at) || self.is_given(part, at)))
                    .then(|| self.size(part, at))
            };
            let code = formula(size, &mut leaf);
            self.formulas
                .push((at, Statement::new(Form::Let, vec![id], code)));
        }
        self.defined.insert(id);
        borrowed(id)
    }

    fn dims_statements(&self) -> Vec<(usize, Statement)> {
        let statement = |(&source, sizes): (&usize, &Vec<Option<Id>>)| {
            let Source { code, from, .. } = &self.sources[source];
            let outputs = sizes
                .iter()
                .map(|size| size.unwrap_or_else(|| self.values.add(Type::Foreign)))
                .collect();
            (
                *from,
                Statement::new(Form::LetArray, outputs, format!("{code}.dims()")),
            )
        };
        self.taken.iter().map(statement).collect()
    }
}

/// Gives a `usize` or an `f64` that is already defined for a part of a formula.
pub type Leaf<'a> = &'a mut dyn FnMut(&Expr) -> Option<String>;

/// A size as a `usize`, or a number as an `f64`.
fn formula(size: &Expr, leaf: Leaf<'_>) -> String {
    if size.is_float() {
        return spell(size, "f64", leaf);
    }
    let signed = spell(size, "i64", leaf);
    // Parts that are at hand hide their own signs.
    match code::with_literals(&signed).contains('-')
        || signed.contains("f64")
        || signed.contains("abs")
    {
        true => format!("{} as usize", between("", &signed, " as ")),
        false => spell(size, "usize", leaf),
    }
}

pub fn may_be_negative(size: &Expr) -> bool {
    size.any(&|part| part.constant().is_some_and(|number| number < 0))
}

fn terms(expr: &Expr, func: Func, leaf: Leaf<'_>) -> Vec<Expr> {
    let is_nested = |part: &Expr| matches!(part, Expr::Apply(inner, _) if *inner == func);
    expr.operands()
        .iter()
        .flat_map(|part| {
            if is_nested(part) && leaf(part).is_none() {
                terms(part, func, leaf)
            } else {
                vec![part.clone()]
            }
        })
        .collect()
}

/// The term without its sign, if it is subtracted.
fn subtracted(term: &Expr) -> Option<Expr> {
    match term {
        Expr::Int(number) if *number < 0 => Some(Expr::Int(number.saturating_neg())),
        Expr::Apply(Func::Mul, factors) => match (factors[0].constant()?, &factors[1..]) {
            (-1, [only]) => Some(only.clone()),
            (-1, rest) => Some(Func::Mul.of(rest.to_vec())),
            (number @ ..0, rest) => Some(
                Func::Mul.of([Expr::Int(number.saturating_neg())]
                    .into_iter()
                    .chain(rest.to_vec())),
            ),
            _ => None,
        },
        _ => None,
    }
}

/// A formula in the Rust type `of_type`, or a condition on such numbers.
pub fn spell(expr: &Expr, of_type: &str, leaf: Leaf<'_>) -> String {
    let own_type = if expr.is_float() { "f64" } else { "usize" };
    if let Some(name) = Some(expr)
        .filter(|expr| !expr.symbols().is_empty())
        .and_then(&mut *leaf)
    {
        return if own_type == of_type || !name.contains(char::is_control) && of_type == "i64" {
            name
        } else {
            format!("{name} as {of_type}")
        };
    }
    let func = match expr {
        Expr::Int(number) if of_type == "f64" => return code::float_hole("factor", *number as f64),
        Expr::Int(number) => return hole(of_type, "size", number),
        Expr::Float(bits) => return code::float_hole("factor", f64::from_bits(*bits)),
        Expr::Symbol(_) => return "todo!()".into(),
        Expr::Apply(func, _) => *func,
    };
    let cast = |code: String| format!("{} as {of_type}", between("", &code, " as "));
    if of_type == "f64" && !expr.is_float() {
        return cast(spell(expr, "i64", leaf));
    }
    if func == Func::Add {
        let mut terms = terms(expr, func, leaf);
        terms.retain(|term| *term != Expr::Int(0));
        terms.sort_by_key(|term| (subtracted(term).is_some(), term.constant().is_some()));
        let first = terms
            .first()
            .map_or("0".into(), |first| spell(first, of_type, leaf));
        return terms
            .iter()
            .skip(1)
            .fold(first, |sum, term| match subtracted(term) {
                Some(term) => binary(&sum, "-", &spell(&term, of_type, leaf)),
                None => binary(&sum, "+", &spell(term, of_type, leaf)),
            });
    }
    if let Some(positive) = subtracted(expr) {
        return format!("-{}", between("-", &spell(&positive, of_type, leaf), ""));
    }
    let is_of_floats = expr.operands().iter().any(Expr::is_float)
        || matches!(
            func,
            Func::TrueDiv | Func::ToFloat | Func::Sqrt | Func::Floor | Func::Ceil | Func::Trunc
        );
    let part_type = if is_of_floats { "f64" } else { of_type };
    let parts: Vec<_> = expr
        .operands()
        .iter()
        .map(|part| spell(part, part_type, leaf))
        .collect();
    let join = |operator: &str| {
        parts
            .iter()
            .skip(1)
            .fold(parts[0].clone(), |all, part| binary(&all, operator, part))
    };
    let function = |name: &str| format!("{part_type}::{name}({})", list(&parts));
    let fold = |name: &str| {
        parts.iter().skip(1).fold(parts[0].clone(), |all, part| {
            format!("{part_type}::{name}({all}, {part})")
        })
    };
    let compare = |operator: &str| {
        format!(
            "{} {operator} {}",
            if parts[0].contains(" as ") {
                receiver(&parts[0])
            } else {
                parts[0].clone()
            },
            parts[1]
        )
    };
    let is_signed = of_type == "i64" && may_be_negative(&expr.operands()[0]);
    match func {
        Func::Mul => join("*"),
        Func::FloorDiv if is_signed => function("div_euclid"),
        Func::Mod if is_signed => function("rem_euclid"),
        Func::FloorDiv | Func::TrueDiv => join("/"),
        Func::Mod => join("%"),
        Func::Max => fold("max"),
        Func::Min => fold("min"),
        Func::Pow if is_of_floats => function("powf"),
        Func::Pow => format!(
            "{of_type}::pow({}, {})",
            parts[0],
            expr.operands()[1].constant().map_or_else(
                || format!("{} as u32", receiver(&parts[1])),
                |power| power.to_string()
            )
        ),
        Func::Abs => function("abs"),
        Func::Sqrt => function("sqrt"),
        Func::Floor => cast(function("floor")),
        Func::Ceil => cast(function("ceil")),
        Func::Trunc => cast(parts[0].clone()),
        Func::Eq => compare("=="),
        Func::Ne => compare("!="),
        Func::Lt => compare("<"),
        Func::Le => compare("<="),
        Func::Gt => compare(">"),
        Func::Ge => compare(">="),
        Func::And => format!("({})", parts.join(" && ")),
        Func::Or => format!("({})", parts.join(" || ")),
        Func::Not => format!("!({})", parts[0]),
        Func::ToFloat | Func::Add => parts[0].clone(),
    }
}
