//! A port's binary and its test.

use std::collections::HashMap;
use std::path::PathBuf;

use super::{Package, path_literal};
use crate::GenerateArgs;
use crate::body::Body;
use crate::code::list;
use crate::graph::{Graph, Id, Port};
use crate::interface::output_names;
use crate::weights::Loading;

pub struct Programs<'a> {
    pub graph: &'a Graph,
    pub forward: &'a Body,
    pub package: &'a Package,
    pub args: &'a GenerateArgs,
}

/// Outputs that follow each other, and that one expression holds.
struct Outputs<'a> {
    code: String,
    ports: &'a [Port],
    is_list: bool,
}

/// The texts with the one place where they differ made `{index}`, if that counts from 0.
fn numbered(texts: &[String]) -> Option<String> {
    let first = texts.first()?;
    let fits = |&(before, after): &(&str, &str)| {
        texts
            .iter()
            .enumerate()
            .all(|(index, text)| *text == format!("{before}{index}{after}"))
    };
    let (before, after) = first
        .match_indices('0')
        .map(|(at, _)| (&first[..at], &first[at + 1..]))
        .find(fits)?;
    let escaped = |text: &str| text.replace('{', "{{").replace('}', "}}");
    Some(format!(
        "&format!({:?})",
        format!("{}{{index}}{}", escaped(before), escaped(after))
    ))
}

impl Programs<'_> {
    pub fn main(&self) -> String {
        let outputs = self.outputs();
        let has_lists = outputs.iter().any(|outputs| outputs.is_list);
        let data = |Outputs { code, is_list, .. }: &Outputs<'_>| match (is_list, has_lists) {
            (true, _) => format!("{code}.iter().map(Tensor::to_data).collect::<Vec<_>>()"),
            (false, true) => format!("vec![{code}.to_data()]"),
            (false, false) => format!("{code}.to_data()"),
        };
        let collected = format!(
            "[{}]{}",
            list(outputs.iter().map(data)),
            if has_lists { ".concat()" } else { "" }
        );
        format!(
            include_str!("../templates/main.rs.txt"),
            name = self.package.name,
            arguments = list(self.arguments(&HashMap::new(), |key| format!(
                "inputs.tensor({key})?.to_tensor(&device)"
            ))),
            outputs = collected,
        )
    }

    /// `weights` are those of the traces, if the port's own are not.
    pub fn test(&self, traces: &[PathBuf], weights: Option<&Loading>) -> String {
        let (name, root) = (&self.package.name, &self.package.root);
        if traces.is_empty() {
            return format!(
                include_str!("../templates/test_loading.rs.txt"),
                name = name
            );
        }
        let load = match weights {
            None => format!("let model = {name}::load({name}::WEIGHTS, &device)?;"),
            Some(Loading { source, calls }) => format!(
                "// The traces were recorded with the archive's weights, which are not the checkpoint's.\n\
                 let args = pytorch_record::LoadArgs::new({}){};\n\
                 let model = pytorch_record::PyTorchFileRecorder::load(args)?.load_into({name}::{root}::init(&device))?;",
                path_literal(source, &self.args.out),
                calls.concat(),
            ),
        };
        let test = |(number, path): (usize, &PathBuf)| {
            format!(
                "#[test]\nfn agrees_on_sample_{}() -> Result<()> {{ compare({}) }}\n\n",
                number + 1,
                path_literal(path, &self.args.out)
            )
        };
        format!(
            include_str!("../templates/test_traces.rs.txt"),
            tests = traces.iter().enumerate().map(test).collect::<String>(),
            load = load,
            arguments = list(self.arguments(&self.graph.traced_names, |key| format!(
                "trace.input({key}, &device)"
            ))),
            checks = self.outputs().into_iter().map(check).collect::<String>(),
        )
    }

    /// `read` gives a `Result` for a tensor's key.
    fn arguments(
        &self,
        names: &HashMap<String, String>,
        read: impl Fn(&str) -> String,
    ) -> Vec<String> {
        let key = |id: &Id| {
            self.graph
                .inputs
                .iter()
                .find(|input| input.id == *id)
                .map(|input| input.renamed(names).key())
                .unwrap_or_default()
        };
        let one = |key: &String| read(&format!("{key:?}")) + "?";
        let argument = |id: &Id| {
            let keys: Vec<_> = self.graph.values.members(*id).iter().map(key).collect();
            match numbered(&keys) {
                _ if keys.is_empty() => one(&key(id)),
                Some(key) => format!(
                    "(0..{}).map(|index| {}).collect::<pytorch_record::Result<_>>()?",
                    keys.len(),
                    read(&key)
                ),
                None => format!("vec![{}]", list(keys.iter().map(one))),
            }
        };
        self.forward.inputs.iter().map(argument).collect()
    }

    /// In the program's order.
    fn outputs(&self) -> Vec<Outputs<'_>> {
        let results = &self.forward.outputs;
        let fields = output_names(self.graph, results);
        let holder = |place: usize| {
            if results.len() == 1 {
                "output".into()
            } else {
                format!("output.{}", fields[place])
            }
        };
        let (mut all, mut rest) = (Vec::new(), &self.graph.outputs[..]);
        while let Some(first) = rest.first() {
            let find = |(place, &result): (usize, &Id)| {
                let members = self.graph.values.members(result);
                let is_whole = !members.is_empty()
                    && rest
                        .iter()
                        .map(|port| &port.id)
                        .take(members.len())
                        .eq(members.iter());
                let code = match members.iter().position(|&member| member == first.id) {
                    Some(index) if !is_whole => format!("{}[{index}]", holder(place)),
                    _ if is_whole || result == first.id => holder(place),
                    _ => return None,
                };
                Some(Outputs {
                    code,
                    ports: &rest[..if is_whole { members.len() } else { 1 }],
                    is_list: is_whole,
                })
            };
            let found = results
                .iter()
                .enumerate()
                .find_map(find)
                .expect("every output is returned");
            rest = &rest[found.ports.len()..];
            all.push(found);
        }
        all
    }
}

fn check(
    Outputs {
        code,
        ports,
        is_list,
    }: Outputs<'_>,
) -> String {
    let name = |port: &Port| {
        pytorch_record::RecordedModule::WHOLE_MODEL.to_owned()
            + &port
                .path
                .iter()
                .map(|step| format!("[{step}]"))
                .collect::<String>()
    };
    let names: Vec<_> = ports.iter().map(name).collect();
    match numbered(&names) {
        _ if !is_list => format!("trace.check({:?}, {code}.clone());\n", names[0]),
        Some(name) => format!(
            "for (index, tensor) in {code}.iter().enumerate() {{ trace.check({}, tensor.clone()); }}\n",
            &name[1..]
        ),
        None => names
            .iter()
            .enumerate()
            .map(|(index, name)| format!("trace.check({name:?}, {code}[{index}].clone());\n"))
            .collect(),
    }
}
