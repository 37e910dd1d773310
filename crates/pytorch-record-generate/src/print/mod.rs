//! The model's source files.

pub mod format;
pub mod imports;
mod method;
pub mod structs;
pub mod variables;

use std::collections::{BTreeMap, HashMap};

use self::structs::StructPrinter;
use crate::body::Method;
use crate::graph::Graph;
use crate::model::{FieldType, Model};
use crate::names::{self, Taken};
use crate::settings::Init;

/// A model of more characters is split into files. They make about 400 lines.
const LONGEST_FILE: usize = 12_000;

/// By their paths under `src/model`. `preamble` goes before the root's struct.
pub fn model_files(
    model: &Model,
    graph: &Graph,
    methods: &[Vec<Method>],
    inits: &HashMap<usize, Init>,
    preamble: &str,
) -> Vec<(String, String)> {
    let mut printer = StructPrinter {
        model,
        graph,
        methods,
        inits,
        known: HashMap::new(),
    };
    let order = model.structs_from_root();
    let texts: HashMap<_, _> = order
        .iter()
        .map(|&number| (number, printer.print(number)))
        .collect();
    let is_split = texts.values().map(String::len).sum::<usize>() > LONGEST_FILE;

    // A repeated block starts a file, and anything else goes with the first struct that holds it.
    let mut file_of = HashMap::from([(order[0], "mod".to_owned())]);
    let mut taken = Taken::of(["mod", "ops", "sizes", "burn", "std", "activation", "module"]);
    let mut files = BTreeMap::from([("mod".to_owned(), preamble.to_owned())]);
    for &number in &order {
        let file = file_of[&number].clone();
        for field in &model.structs[number].fields {
            if let Some(inner) = field.of_type.inner_struct() {
                let is_own_file = is_split && matches!(field.of_type, FieldType::List(_));
                let own = || taken.claim(&names::snake(&model.structs[inner].name));
                file_of
                    .entry(inner)
                    .or_insert_with(|| is_own_file.then(own).unwrap_or_else(|| file.clone()));
            }
        }
        *files.entry(file).or_default() += &texts[&number];
    }

    let others = || files.keys().filter(|&file| file != "mod");
    let declarations: String = others()
        .map(|file| format!("mod {file};\n"))
        .chain(["\n".into()])
        .chain(others().map(|file| format!("pub use {file}::*;\n")))
        .collect();
    let finish = |(file, text): (&String, &String)| {
        let elsewhere = order
            .iter()
            .filter(|number| file != "mod" && file_of[number] != *file)
            .map(|&number| model.structs[number].name.as_str());
        let header = match file.as_str() {
            "mod" => format!(
                "//! The model, with one struct for each of PyTorch's classes.\n\n{}{declarations}",
                allowances(model)
            ),
            _ => String::new(),
        };
        (
            format!("{file}.rs"),
            format!("{header}\n{}\n{text}", imports::for_model(text, elsewhere)),
        )
    };
    files.iter().map(finish).collect()
}

fn allowances(model: &Model) -> &'static str {
    let has_capitals = model
        .structs
        .iter()
        .flat_map(|of| &of.fields)
        .any(|field| field.name.contains(char::is_uppercase) || field.name.contains("__"));
    if has_capitals {
        "// The fields are spelt as the checkpoint's keys.\n#![allow(non_snake_case)]\n\n"
    } else {
        ""
    }
}
