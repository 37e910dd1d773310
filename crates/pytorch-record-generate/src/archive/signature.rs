//! A program's inputs, outputs, state and guards.

use serde_json::Value as Json;

use super::formula;
use super::nodes::{Names, Reader, id_of, malformed};
use super::schema::{CallSignature, Program, TreeSpec};
use crate::error::{Result, bail, printable};
use crate::graph::{Expr, Func, Graph, Port, Role, State, Type};

pub fn read(program: &Program, notes: &mut Vec<String>) -> Result<Graph> {
    let module = &program.graph_module;
    let mut reader = Reader::default();
    let mut names = reader.declare(&module.graph)?;
    reader.read_nodes(&module.graph, &mut names)?;
    let mut graph = reader.graph;
    let call = module
        .module_call_graph
        .first()
        .and_then(|entry| entry.signature.as_ref());
    let call = call.ok_or_else(|| malformed("it has no signature"))?;
    read_inputs(&mut graph, program, call, &names)?;
    read_outputs(&mut graph, program, call, &names)?;
    read_guards(&mut graph, program, notes)?;
    Ok(graph)
}

fn read_inputs(
    graph: &mut Graph,
    program: &Program,
    call: &CallSignature,
    names: &Names,
) -> Result<()> {
    let spec = TreeSpec::parse(&call.in_spec).ok_or_else(|| malformed("its inputs"))?;
    // The first step tells positional arguments from keywords.
    let named = |path: Vec<String>| {
        let mut rest = path.get(1..)?.to_vec();
        if path[0] == "0" {
            let position: usize = rest.first()?.parse().ok()?;
            let name = call
                .forward_arg_names
                .as_ref()
                .and_then(|names| names.get(position));
            rest[0] = name.cloned().unwrap_or(format!("input_{position}"));
        }
        Some(rest)
    };
    let mut paths = spec.paths().into_iter().map(named);
    for (kind, spec) in program.graph_module.signature.input_specs.iter().flatten() {
        let id = id_of(&spec["arg"], names);
        let (role, key) = match kind.as_str() {
            "parameter" => (Role::Parameter, &spec["parameter_name"]),
            "buffer" if spec["persistent"] == Json::Bool(true) => {
                (Role::Buffer, &spec["buffer_name"])
            }
            "buffer" => (Role::Constant, &spec["buffer_name"]),
            "tensor_constant" => (Role::Constant, &spec["tensor_constant_name"]),
            "user_input" | "constant_input" => {
                let path = paths
                    .next()
                    .flatten()
                    .ok_or_else(|| malformed("its inputs"))?;
                // Any other argument's value is part of the graph.
                match id.map(|id| (id, graph.values.get(id))) {
                    Some((id, Type::Tensor(_))) => graph.inputs.push(Port { path, id }),
                    Some(_) => bail!(
                        "the input {} is no tensor of floats, integers or booleans",
                        printable(&path.join("."))
                    ),
                    None => {}
                }
                continue;
            }
            other => bail!("it takes a {}, which a port cannot", printable(other)),
        };
        let (Some(id), Some(key)) = (id, key.as_str()) else {
            return Err(malformed("its state"));
        };
        graph.state.push(State {
            key: key.into(),
            id,
            role,
            carried: None,
        });
    }
    if graph.inputs.is_empty() {
        bail!("the model takes no tensor");
    }
    Ok(())
}

fn read_outputs(
    graph: &mut Graph,
    program: &Program,
    call: &CallSignature,
    names: &Names,
) -> Result<()> {
    let mut paths = TreeSpec::parse(&call.out_spec)
        .ok_or_else(|| malformed("its outputs"))?
        .paths()
        .into_iter();
    for (kind, spec) in program.graph_module.signature.output_specs.iter().flatten() {
        match kind.as_str() {
            "user_output" => {
                let path = paths.next().ok_or_else(|| malformed("its outputs"))?;
                let tensor = id_of(&spec["arg"], names)
                    .filter(|&id| !matches!(graph.values.get(id), Type::Size(_)));
                graph.outputs.extend(tensor.map(|id| Port { path, id }));
            }
            "user_input_mutation" => {}
            other => bail!(
                "it has a {}; export it in eval mode, and pass state in and out as tensors",
                printable(other)
            ),
        }
    }
    if graph.outputs.is_empty() {
        bail!("the model returns no tensor");
    }
    Ok(())
}

fn read_guards(graph: &mut Graph, program: &Program, notes: &mut Vec<String>) -> Result<()> {
    let input_size = |name: &str, dim: usize| {
        // A guard names an input that came through `**kwargs` or `*args` as an item of that.
        let item = name
            .split_once('[')
            .map(|(_, item)| item.replacen(']', "", 1));
        let find = |name: &str| graph.inputs.iter().find(|input| input.key() == name);
        let numbered = || find(&name.replacen('[', "_", 1).replacen(']', "", 1));
        let input = find(name)
            .or_else(numbered)
            .or_else(|| find(item.as_deref()?))?;
        graph.values.shape(input.id).get(dim).cloned()
    };
    let mut guards = Vec::new();
    // The layout of an input in memory means nothing to Burn.
    let is_about_sizes =
        |text: &&String| !text.contains(".stride()") && !text.contains(".storage_offset()");
    for text in program.guards_code.iter().flatten().filter(is_about_sizes) {
        match formula::parse(text, &input_size) {
            Some(guard) => guards.push(guard),
            None => bail!(
                "the port could not check this condition on its inputs: {}; export with fewer dynamic sizes",
                printable(text)
            ),
        }
    }
    for (name, bounds) in &program.range_constraints {
        let symbol = Expr::Symbol(name.as_str().into());
        guards.extend(
            bounds
                .max_val
                .map(|most| Func::Le.of([symbol.clone(), Expr::Int(most)])),
        );
        // Where there are guards, the least size only follows from them.
        let least = bounds
            .min_val
            .filter(|&least| least > 2 && program.guards_code.is_none());
        guards.extend(least.map(|least| Func::Ge.of([symbol, Expr::Int(least)])));
    }
    if program.guards_code.is_none() && !program.range_constraints.is_empty() {
        notes.push("This version of torch saved only the ranges of sizes. If the model branches on a size otherwise, the port cannot tell; export it with a newer one.".into());
    }
    graph.guards.extend(guards);
    Ok(())
}
