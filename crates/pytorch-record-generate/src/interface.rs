//! The inputs and outputs of the whole model, as its `forward` has them.

use crate::body::sizes::spell;
use crate::body::type_name;
use crate::code::{self, list, moved};
use crate::graph::{Expr, Graph, Id, Port};
use crate::names::{self, Taken};
use crate::print::variables::{RESERVED, size_name};

/// A list is named after what its members' names share.
fn names_of(ports: &[Port], ids: &[Id], graph: &Graph, fallback: &str) -> Vec<String> {
    let mut taken = Taken::of(RESERVED);
    let name = |&id: &Id| {
        let first = graph.values.members(id).first().copied();
        let port = ports.iter().find(|port| port.id == first.unwrap_or(id));
        let words = port.map_or(Vec::new(), |port| {
            port.path
                .iter()
                .filter(|step| step.parse::<u32>().is_err())
                .cloned()
                .collect()
        });
        let name = if words.is_empty() {
            fallback.into()
        } else {
            names::snake(&words.join("_"))
        };
        let stem = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_');
        taken.claim(&if first.is_none() || stem.ends_with('s') {
            if first.is_none() {
                name.clone()
            } else {
                stem.into()
            }
        } else {
            format!("{stem}s")
        })
    };
    ids.iter().map(name).collect()
}

pub fn input_names(graph: &Graph, inputs: &[Id]) -> Vec<String> {
    names_of(&graph.inputs, inputs, graph, "input")
}

pub fn output_names(graph: &Graph, outputs: &[Id]) -> Vec<String> {
    names_of(&graph.outputs, outputs, graph, "result")
}

/// Several outputs come in a struct.
pub fn result_type(graph: &Graph, outputs: &[Id]) -> String {
    match outputs {
        [only] => type_name(&graph.values, *only),
        _ => "Output".into(),
    }
}

pub fn result(graph: &Graph, outputs: &[Id]) -> String {
    let fields = output_names(graph, outputs)
        .into_iter()
        .zip(outputs)
        .map(|(name, &id)| format!("{name}: {}", moved(id)));
    match outputs {
        [only] => moved(*only),
        _ => format!("Output {{ {} }}", list(fields)),
    }
}

pub fn result_declaration(graph: &Graph, outputs: &[Id]) -> String {
    let field = |(name, &id): (String, &Id)| {
        format!(
            "/// {}\npub {name}: {},\n",
            shape_text(graph, id),
            type_name(&graph.values, id)
        )
    };
    match outputs {
        [_] => String::new(),
        _ => format!(
            "/// What the model returns.\n#[derive(Debug, Clone)]\npub struct Output {{\n{}}}\n\n",
            output_names(graph, outputs)
                .into_iter()
                .zip(outputs)
                .map(field)
                .collect::<String>()
        ),
    }
}

pub fn shapes_doc(graph: &Graph, inputs: &[Id]) -> String {
    input_names(graph, inputs)
        .iter()
        .zip(inputs)
        .map(|(name, &id)| format!("/// - `{name}`: {}\n", shape_text(graph, id)))
        .collect()
}

/// A size in terms of the inputs' own, as `i64`.
pub fn size_text(graph: &Graph, size: &Expr) -> String {
    code::with_literals(&spell(size, "i64", &mut |part| {
        matches!(part, Expr::Symbol(_)).then(|| size_name(part, graph))
    }))
}

pub fn shape_text(graph: &Graph, id: Id) -> String {
    const LONGEST_SIZE: usize = 40;
    let members = graph.values.members(id);
    let size = |size: &Expr| {
        Some(size_text(graph, size))
            .filter(|text| text.len() <= LONGEST_SIZE && !text.contains("::") && text != "size")
            .unwrap_or("_".into())
    };
    match members.first() {
        Some(&first) => format!(
            "{} tensors, the first {}",
            members.len(),
            shape_text(graph, first)
        ),
        None => format!("`[{}]`", list(graph.values.shape(id).iter().map(size))),
    }
}

/// The text of `sizes.rs`.
pub fn size_check(graph: &Graph, inputs: &[Id], guards: &[Expr]) -> String {
    let names = input_names(graph, inputs);
    let mut taken = Taken::of(&names);
    let (mut symbols, mut bindings, mut shapes) =
        (Vec::<(Expr, String)>::new(), String::new(), Vec::new());
    for (name, &input) in names.iter().zip(inputs) {
        let members = graph.values.members(input);
        let places = if members.is_empty() {
            vec![(name.clone(), input)]
        } else {
            members
                .iter()
                .enumerate()
                .map(|(place, &id)| (format!("{name}[{place}]"), id))
                .collect()
        };
        if !members.is_empty() {
            bindings += &format!(
                "assert_eq!({name}.len(), {}, \"the number of `{name}`\");\n",
                members.len()
            );
        }
        for (place, id) in &places {
            for (dim, size) in graph.values.shape(*id).iter().enumerate() {
                if matches!(size, Expr::Symbol(_)) && symbols.iter().all(|(known, _)| known != size)
                {
                    let variable = taken.claim(&size_name(size, graph));
                    bindings += &format!("let {variable} = {place}.dims()[{dim}] as i64;\n");
                    symbols.push((size.clone(), variable));
                }
            }
        }
        match places.len() > 1
            && places
                .iter()
                .all(|(_, id)| graph.values.shape(*id) == graph.values.shape(places[0].1))
        {
            true => shapes.push((
                format!("for each in {name} {{ expect_shape({name:?}, each.dims(), SHAPE); }}\n"),
                places[0].1,
            )),
            false => shapes.extend(places.into_iter().map(|(place, id)| {
                (
                    format!("expect_shape({place:?}, {place}.dims(), SHAPE);\n"),
                    id,
                )
            })),
        }
    }
    let text = |expr: &Expr| {
        code::with_literals(&spell(expr, "i64", &mut |part| {
            symbols
                .iter()
                .find(|(symbol, _)| symbol == part)
                .map(|(_, name)| name.clone())
        }))
    };
    let shape = |id: Id| {
        if graph.values.shape(id).is_empty() {
            "[1]".into()
        } else {
            format!("[{}]", list(graph.values.shape(id).iter().map(text)))
        }
    };
    let shapes: String = shapes
        .iter()
        .map(|(check, id)| check.replace(", SHAPE);", &format!(", {});", shape(*id))))
        .collect();
    let assertion = |guard: &Expr| {
        let shown = symbols
            .iter()
            .filter(|(symbol, _)| guard.any(&|part| part == symbol))
            .map(|(_, name)| format!("{name} is {{{name}}}"));
        let condition = text(guard);
        let short = if condition.len() <= 80 {
            format!("`{condition}`")
        } else {
            "the condition above".into()
        };
        format!(
            "assert!({condition}, {:?});\n",
            format!("the exported model needs {short}, but {}", list(shown))
        )
    };
    let parameter = |(name, &id): (&String, &Id)| match graph.values.members(id).first() {
        Some(&first) => format!("{name}: &[{}]", type_name(&graph.values, first)),
        None => format!("{name}: &{}", type_name(&graph.values, id)),
    };
    format!(
        include_str!("templates/sizes.rs.txt"),
        allow = if guards.is_empty() && inputs.len() < 7 {
            ""
        } else {
            "#[allow(clippy::all, reason = \"the conditions are PyTorch's own\")]\n"
        },
        parameters = list(names.iter().zip(inputs).map(parameter)),
        checks = [bindings, shapes, guards.iter().map(assertion).collect()].concat(),
    )
}
