//! What to call values, from the Python that made and used them.

use std::collections::HashMap;
use std::sync::LazyLock;

use regex::Regex;

use crate::body::{Body, Form, Statement};
use crate::code;
use crate::graph::{Expr, Graph, Id, Line, Type};
use crate::names;

/// Names that generated code uses for itself.
pub const RESERVED: [&str; 10] = [
    "trace",
    "device",
    "index",
    "block",
    "outputs",
    "part",
    "ops",
    "sizes",
    "activation",
    "module",
];

/// The variables that a line assigns to.
fn targets(line: &Line) -> Vec<String> {
    static ASSIGNMENT: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"^\(?((?:\w+, *)*\w+),?\)?(?: *: *[^=]+?)? [-+*/]?= ").expect("a valid pattern")
    });
    let found = ASSIGNMENT.captures(&line.text).map(|parts| {
        parts[1]
            .split(',')
            .map(|name| name.trim().to_owned())
            .collect::<Vec<_>>()
    });
    // A `Sequential` calls each result `input`.
    let plain = |name: String| {
        if line.is_torchs && name == "input" {
            "x".into()
        } else {
            name
        }
    };
    found
        .unwrap_or_default()
        .into_iter()
        .filter(|name| name != "_")
        .map(plain)
        .collect()
}

/// The variables that a line reads.
pub fn sources(line: &str) -> Vec<&str> {
    static WORD: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#""[^"]*"|#.*|\.?[A-Za-z_]\w*[(=]?"#).expect("a valid pattern")
    });
    const NO_VARIABLES: [&str; 20] = [
        "self", "torch", "nn", "F", "math", "return", "if", "else", "for", "in", "is", "not",
        "and", "or", "None", "True", "False", "args", "kwargs", "input",
    ];
    let read = line.split_once(" = ").map_or(line, |(_, read)| read);
    let is_variable = |word: &&str| {
        !word.starts_with(['.', '"', '#'])
            && !word.ends_with(['(', '='])
            && !NO_VARIABLES.contains(word)
    };
    WORD.find_iter(read)
        .map(|word| word.as_str())
        .filter(is_variable)
        .collect()
}

/// The Python's names for the values that a body's statements make.
pub fn assigned(body: &Body) -> HashMap<Id, String> {
    let mut names = HashMap::new();
    let with_lines: Vec<_> = body
        .statements
        .iter()
        .enumerate()
        .filter(|(_, statement)| statement.line.is_some())
        .collect();
    for group in with_lines.chunk_by(|(_, a), (_, b)| a.line == b.line) {
        let (end, last) = group[group.len() - 1];
        let targets = last.line.as_ref().map_or(Vec::new(), |line| targets(line));
        let is_used_later = |id: &Id| {
            body.statements[end + 1..]
                .iter()
                .any(|later| code::uses(&later.code).any(|used| used == *id))
        };
        let mut results: Vec<_> = group
            .iter()
            .flat_map(|(_, statement)| statement.outputs.clone())
            .filter(is_used_later)
            .collect();
        // One name for a call's tuple fits none of its parts.
        if last
            .outputs
            .iter()
            .filter(|id| results.contains(id))
            .count()
            > targets.len()
        {
            continue;
        }
        // With fewer names than values, the last value is the line's own.
        if results.len() > targets.len() {
            results.drain(..results.len() - 1);
        }
        names.extend(
            results
                .into_iter()
                .zip(targets.iter().map(|name| names::snake(name))),
        );
    }
    names
}

/// The names of a method's parameters. `known` has the callers' names for them.
pub fn parameters(body: &Body, known: &HashMap<Id, String>, graph: &Graph) -> Vec<String> {
    let (mut free, mut set) = (Vec::new(), Vec::new());
    for line in body
        .statements
        .iter()
        .filter_map(|statement| statement.line.as_ref())
    {
        free.extend(
            sources(&line.text)
                .into_iter()
                .filter(|name| !set.iter().any(|target| target == name))
                .map(names::snake),
        );
        set.extend(targets(line));
    }
    let callers = |id: &Id| known.get(id).cloned();
    let is_listed_input = |id: &Id| {
        graph
            .inputs
            .iter()
            .any(|input| input.id == *id && input.path.len() > 1)
    };
    let mut chosen: Vec<_> = body
        .inputs
        .iter()
        .map(|id| callers(id).filter(|name| free.contains(name) || is_listed_input(id)))
        .collect();
    for (place, &input) in body
        .inputs
        .iter()
        .enumerate()
        .filter(|(_, id)| graph.values.tensor(**id).is_some())
    {
        let reads_it = |statement: &&Statement| {
            statement.form != Form::LetArray
                && statement.line.is_some()
                && code::uses(&statement.code).any(|id| id == input)
        };
        let line = body
            .statements
            .iter()
            .find(reads_it)
            .and_then(|statement| statement.line.as_ref());
        let mut candidates: Vec<_> = line
            .map_or(Vec::new(), |line| sources(&line.text))
            .into_iter()
            .map(names::snake)
            .collect();
        candidates.retain(|name| {
            free.contains(name) && !chosen.iter().flatten().any(|taken| taken == name)
        });
        candidates.dedup();
        // The first tensor that a line reads is mostly its first variable.
        if chosen[place].is_none() && (candidates.len() == 1 || place == 0) {
            chosen[place] = candidates.into_iter().next();
        }
    }
    let name = |(chosen, id): (Option<String>, &Id)| match graph.values.get(*id) {
        Type::Size(_) | Type::Device => by_type(*id, graph),
        _ => chosen
            .or_else(|| callers(id))
            .unwrap_or_else(|| by_type(*id, graph)),
    };
    chosen
        .into_iter()
        .zip(&body.inputs)
        .map(name)
        .map(|name| names::snake(&name))
        .collect()
}

pub fn by_type(id: Id, graph: &Graph) -> String {
    match graph.values.get(id) {
        Type::Device => "device".into(),
        Type::Size(size) => size_name(&size, graph),
        Type::List(_) => "items".into(),
        Type::Tensor(tensor) if tensor.kind == crate::graph::Kind::Bool => "mask".into(),
        _ => "x".into(),
    }
}

/// After the dimension of an input that it comes from.
pub fn size_name(size: &Expr, graph: &Graph) -> String {
    let symbols: Vec<_> = size
        .symbols()
        .iter()
        .map(|symbol| symbol_name(symbol, graph))
        .collect();
    let has = |name: &str| symbols.iter().any(|symbol| symbol == name);
    match &symbols[..] {
        [only] if !size.is_float() => only.clone(),
        [_, _] if has("height") && has("width") => "positions".into(),
        [a, b] if a.ends_with("length") && b.ends_with("length") => "total_length".into(),
        _ => if size.is_float() { "factor" } else { "size" }.into(),
    }
}

fn symbol_name(symbol: &str, graph: &Graph) -> String {
    let mut earlier = Vec::new();
    for input in &graph.inputs {
        let shape = graph.values.shape(input.id);
        let is_image =
            shape.len() >= 4 && shape.last().is_some_and(|size| size.constant().is_none());
        for (dim, size) in shape.iter().enumerate() {
            let Expr::Symbol(name) = size else {
                continue;
            };
            let role = match shape.len() - dim {
                _ if dim == 0 => "batch",
                2 if is_image => "height",
                1 if is_image => "width",
                _ => "length",
            };
            if **name == *symbol {
                let prefix = names::snake(&input.path[0]);
                return if earlier.contains(&role) {
                    format!("{}_{role}", prefix.split('_').next().unwrap_or(&prefix))
                } else {
                    role.into()
                };
            }
            earlier.push(role);
        }
    }
    "size".into()
}
