//! The passes from an exported program to a crate, in order.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::GenerateArgs;
use crate::archive::Archive;
use crate::constants::Constants;
use crate::error::{Error, Result, bail, error, printable};
use crate::graph::{Graph, Role};
use crate::lower::Refusal;
use crate::model::{Model, ROOT, call_tree};
use crate::package::{Package, programs::Programs};
use crate::weights::{Exported, Loading};
use crate::{body, clean, guards, interface, print, settings};

pub fn package(mut archive: Archive, args: &GenerateArgs) -> Result<Package> {
    let in_archive = |cause: Error| error!("{}: {cause}", printable(&args.model.to_string_lossy()));
    let mut notes = Vec::new();
    let mut graph = archive.graph(&mut notes).map_err(in_archive)?;
    let has_weights = |graph: &Graph| graph.state.iter().any(|state| state.role != Role::Constant);
    let exported = if has_weights(&graph) {
        Some(Exported::open(
            &args.model,
            archive.fixed_parameters()?,
            &mut graph,
        )?)
    } else {
        None
    };
    clean::clean(&mut graph, &mut notes).map_err(in_archive)?;
    for state in graph
        .state
        .iter_mut()
        .filter(|state| state.role == Role::Constant)
    {
        state.carried = Some(archive.constant(&state.key).map_err(in_archive)?);
    }
    let traces = traces(args);
    let exported = exported.filter(|_| has_weights(&graph));
    let fit = exported
        .map(|exported| exported.fit(args, &mut graph, !traces.is_empty(), &mut notes))
        .transpose()?;
    let model = Model::of_graph(&graph).map_err(in_archive)?;
    let compiled = body::compile(&graph, &model, &call_tree(&graph, &model));
    match (&compiled.refusals[..], args.allow_todo) {
        ([], _) => {}
        (refusals, true) => notes.push(format!(
            "These are left as `todo!`:\n{}",
            refusal_list(refusals)
        )),
        (refusals, false) => {
            let advice =
                "Change the Python and export again, or pass --allow-todo to write the rest.";
            return Err(in_archive(error!(
                "these operations cannot be ported:\n{}\n{advice}",
                refusal_list(refusals)
            )));
        }
    }

    let root = model.struct_of(ROOT).expect("the root is a struct");
    let forward = &compiled.methods[root][0].body;
    if forward
        .inputs
        .iter()
        .any(|&id| graph.values.tensor(id).is_none() && graph.values.members(id).is_empty())
    {
        bail!(
            "{}: a size follows from no input; export it with Dim.AUTO",
            printable(&args.model.to_string_lossy())
        );
    }
    let mut constants = Constants::default();
    let inits = settings::plan(&model, &compiled.methods, &mut constants);
    let preamble = interface::result_declaration(&graph, &forward.outputs);
    let mut package = Package::new(
        &model,
        print::model_files(&model, &graph, &compiled.methods, &inits, &preamble),
        args,
    )?;
    let guards = guards::real_guards(&graph);
    package.add_source(
        "sizes",
        interface::size_check(&graph, &forward.inputs, &guards),
    );
    let loading = fit
        .as_ref()
        .map(|fit| Loading::new(&fit.checkpoint, &model, &graph));
    package.add_library(loading.as_ref(), args);
    let programs = Programs {
        graph: &graph,
        forward,
        package: &package,
        args,
    };
    let traced_weights = fit
        .and_then(|fit| fit.own)
        .map(|own| Loading::new(&own, &model, &graph));
    let (main, test) = (
        programs.main(),
        programs.test(&traces, traced_weights.as_ref()),
    );
    package.add_file("src/main.rs", main);
    package.add_file("tests/pytorch.rs", test);
    package.constants = constants.files;
    notes.push(size_note(&graph, &guards));
    if traces.is_empty() {
        notes.push("No traces lie beside the archive, so the test only loads the weights. `export` writes them.".into());
    }
    package.notes = notes;
    Ok(package)
}

fn traces(args: &GenerateArgs) -> Vec<PathBuf> {
    let beside = (1..=2).map(|number| args.model.with_extension(format!("trace-{number}.pt")));
    match &args.traces[..] {
        [] => beside.filter(|path| path.is_file()).collect(),
        given => given.to_vec(),
    }
}

/// One entry for each line of Python, with the modules that run it.
fn refusal_list(refusals: &[Refusal]) -> String {
    let mut by_place = BTreeMap::<_, Vec<&Refusal>>::new();
    for refusal in refusals {
        by_place
            .entry((&refusal.what, &refusal.line))
            .or_default()
            .push(refusal);
    }
    let mut groups: Vec<_> = by_place.into_values().collect();
    groups.sort_by_key(|group| group[0].node);
    let entry = |mut group: Vec<&Refusal>| {
        group.dedup_by_key(|refusal| &refusal.module);
        let Refusal {
            what, module, line, ..
        } = group[0];
        let others = if group.len() > 1 {
            format!(" and {} more", group.len() - 1)
        } else {
            String::new()
        };
        let line = line
            .as_ref()
            .map_or(String::new(), |line| format!("\n    at {line}"));
        format!("  {what}\n    in {module}{others}{line}")
    };
    groups.into_iter().map(entry).collect::<Vec<_>>().join("\n")
}

/// Users must learn here that a size is fixed, and not from a panic.
fn size_note(graph: &Graph, guards: &[crate::graph::Expr]) -> String {
    const MOST_SHOWN: usize = 4;
    let shown = graph.inputs.iter().take(MOST_SHOWN).map(|input| {
        format!(
            "{} {}",
            printable(&input.key()),
            interface::shape_text(graph, input.id).replace('`', "")
        )
    });
    let more = if graph.inputs.len() > MOST_SHOWN {
        ", and more"
    } else {
        ""
    };
    let conditions = if guards.is_empty() {
        ""
    } else {
        " src/sizes.rs has conditions on them."
    };
    format!("It takes {}{more}.{conditions}", crate::code::list(shown))
}
