//! The builder calls in a port's `args`.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::PathBuf;

use super::Mapping;
use crate::code::literal;
use crate::graph::Graph;
use crate::model::{Member, Model, ModuleId, ROOT};

pub struct Loading {
    pub source: PathBuf,
    /// Each starts with its dot.
    pub calls: Vec<String>,
}

/// A field whose name is not PyTorch's.
#[derive(PartialEq)]
struct Rename<'a> {
    /// Matches the path of its module, with the last dot.
    within: String,
    python: &'a str,
    rust: &'a str,
    is_tensor: bool,
}

impl Loading {
    pub fn new(mapping: &Mapping, model: &Model, graph: &Graph) -> Self {
        let loaded: HashSet<_> = graph
            .state
            .iter()
            .filter(|state| state.carried.is_none())
            .map(|state| state.key.as_str())
            .collect();
        let (used, unused): (Vec<_>, Vec<_>) = mapping.tensors.iter().partition(|tensor| {
            tensor
                .parameter
                .as_deref()
                .is_some_and(|key| loaded.contains(key))
        });
        let used: Vec<_> = used.iter().map(|tensor| tensor.key.as_str()).collect();
        let unused = unused
            .iter()
            .map(|tensor| tensor.key.as_str())
            .filter(|key| !key.ends_with("num_batches_tracked"));
        let mut calls = mapping.rules.clone();
        calls.extend(scalars(model));
        calls.extend(field_renames(model));
        calls.extend(
            branches(unused, &used)
                .iter()
                .map(|pattern| format!(".with_allow_unused({})", literal(pattern))),
        );
        Self {
            source: mapping.source.clone(),
            calls,
        }
    }

    /// For a model whose fields are spelt as the keys, wherever Rust can.
    pub fn verbatim(source: PathBuf, mut calls: Vec<String>, model: &Model) -> Self {
        calls.extend(scalars(model));
        calls.extend(field_renames(model));
        Self { source, calls }
    }
}

/// Burn has no tensors of rank 0.
fn scalars(model: &Model) -> Vec<String> {
    let is_scalar = |member: &&Member| {
        member
            .tensor
            .as_ref()
            .is_some_and(|tensor| tensor.carried.is_none() && tensor.of_type.shape.is_empty())
    };
    let pattern = |member: &Member| {
        Some(path_pattern(model, member.parent?) + &regex::escape(&member.name) + "$")
    };
    let patterns: BTreeSet<_> = model
        .members
        .iter()
        .filter(is_scalar)
        .filter_map(pattern)
        .collect();
    patterns
        .iter()
        .map(|pattern| format!(".with_reshape({}, [1])", literal(pattern)))
        .collect()
}

/// The deepest come first, so that each pattern sees PyTorch's names above its field.
fn field_renames(model: &Model) -> Vec<String> {
    let holders = model.members.iter().enumerate().filter(|(_, member)| {
        member
            .tensor
            .as_ref()
            .is_some_and(|tensor| tensor.carried.is_none())
    });
    let mut seen = HashSet::new();
    let on_the_way =
        holders.flat_map(|(number, _)| model.way(ROOT, ModuleId(number)).unwrap_or_default());
    let mut members: Vec<_> = on_the_way.filter(|&member| seen.insert(member)).collect();
    members.sort_by_key(|&member| std::cmp::Reverse(model[member].path.matches('.').count()));

    let mut renames = Vec::new();
    let mut spellings = BTreeMap::<&str, HashSet<&str>>::new();
    for member in members {
        let (parent, python) = (
            model[member].parent.expect("the root is left out"),
            model[member].name.as_str(),
        );
        let field = model
            .struct_of(parent)
            .and_then(|number| model.structs[number].field(python))
            .filter(|field| !field.keeps_its_key());
        spellings
            .entry(python)
            .or_default()
            .insert(field.map_or(python, |field| &field.name));
        let rename = field.map(|field| Rename {
            within: path_pattern(model, parent),
            python,
            rust: &field.name,
            is_tensor: model[member].tensor.is_some(),
        });
        renames.extend(rename.filter(|rename| !renames.contains(rename)));
    }
    // A word that always gets the same name needs one rule, after those that spell out paths.
    let is_universal = |rename: &Rename<'_>| {
        spellings[rename.python].len() == 1
            && rename.python.starts_with(char::is_alphabetic)
            && model.members.iter().all(|member| {
                member.name != rename.python
                    || member
                        .path
                        .split('.')
                        .filter(|part| *part == rename.python)
                        .count()
                        == 1
            })
    };
    let (universal, placed): (Vec<_>, Vec<_>) = renames.into_iter().partition(is_universal);
    let call = |within: &str, rename: &Rename<'_>| {
        let (end, dot) = if rename.is_tensor {
            ("$", "")
        } else {
            (r"\.", ".")
        };
        let (before, kept) = if within == "^" {
            ("^".into(), "")
        } else {
            (format!("({within})"), "${1}")
        };
        let pattern = format!("{before}{}{end}", regex::escape(rename.python));
        format!(
            ".with_key_remap({}, {:?})",
            literal(&pattern),
            format!("{kept}{}{dot}", rename.rust)
        )
    };
    let mut calls: Vec<_> = placed
        .iter()
        .map(|rename| call(&rename.within, rename))
        .collect();
    for rename in &universal {
        calls.extend(Some(call(r"^|\.", rename)).filter(|call| !calls.contains(call)));
    }
    calls
}

fn path_pattern(model: &Model, module: ModuleId) -> String {
    let step = |&member: &ModuleId| match model[member]
        .parent
        .and_then(|parent| model.struct_of(parent))
    {
        Some(_) => regex::escape(&model[member].name) + r"\.",
        None => r"\d+\.".into(),
    };
    "^".to_owned()
        + &model
            .way(ROOT, module)
            .unwrap_or_default()
            .iter()
            .map(step)
            .collect::<String>()
}

/// For each unused key, a pattern for the largest branch around it in which nothing is used.
fn branches<'a>(unused: impl Iterator<Item = &'a str>, used: &[&str]) -> Vec<String> {
    let patterns = |key: &str, is_folded: bool| {
        let part = |part: &str| {
            if is_folded && part.parse::<u32>().is_ok() {
                r"\d+".into()
            } else {
                regex::escape(part)
            }
        };
        let parts: Vec<String> = key.split('.').map(part).collect();
        let ending = |len: usize| if len == parts.len() { "$" } else { r"\." };
        (1..=parts.len())
            .map(|len| format!("^{}{}", parts[..len].join(r"\."), ending(len)))
            .collect::<Vec<_>>()
    };
    let in_use: HashSet<_> = used
        .iter()
        .flat_map(|key| [patterns(key, true), patterns(key, false)].concat())
        .collect();
    let mut seen = HashSet::new();
    let widest = |key| {
        [patterns(key, true), patterns(key, false)]
            .concat()
            .into_iter()
            .find(|pattern| !in_use.contains(pattern))
    };
    unused
        .filter_map(widest)
        .filter(|pattern| seen.insert(pattern.clone()))
        .collect()
}
