//! Splits for source modules that hold several of the target's, such as a fused qkv.

use foldhash::{HashMap, HashSet};

use super::modules::Module;
use super::rewrite::{cover, key_patterns};
use super::words::{self, Role};
use crate::key::Key;
use crate::plan::Choice;
use crate::rewrite::{Action, Rule, Table, escape_replacement};
use crate::text;

/// The words of fused layers that hold one part after the other.
const PLAIN_WORDS: [&str; 13] = [
    "qkv", "Wqkv", "kv", "gate", "up", "proj", "in", "to", "c", "attn", "fused", "img", "txt",
];

/// Sibling target modules, in the order that they would be fused.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Parts<'a> {
    names: Vec<&'a str>,
    sizes: Vec<usize>,
    is_transposed: bool,
}

/// The rules for fused modules whose layout is plain, and a choice for each of the others.
pub fn splits(sources: &[Module], targets: &[Module], table: &Table) -> (Vec<Rule>, Vec<Choice>) {
    let mut known = HashMap::default();
    let mut fused_roles = |module: &'_ Module| {
        *known
            .entry(module.last_name().to_owned())
            .or_insert_with(|| words::fused_roles(&module.path))
    };
    let fused: Vec<_> = sources
        .iter()
        .filter(|source| source.shape.len() >= 2)
        .map(|source| (source, fused_roles(source)))
        .filter(|(_, roles)| !roles.is_empty())
        .collect();
    if fused.is_empty() {
        return Default::default();
    }
    let stays_fused: HashSet<_> = targets
        .iter()
        .filter(|target| !fused_roles(target).is_empty())
        .map(|target| target.signature)
        .collect();
    let siblings = unfilled_siblings(targets, table);
    let planned = fused
        .into_iter()
        .filter(|(source, _)| !stays_fused.contains(&source.signature))
        .filter_map(|(source, roles)| Some((source, parts(source, roles, &siblings)?)));
    let (mut rules, mut choices) = (Vec::new(), Vec::new());
    for family in text::group_by(planned, |(source, parts)| {
        (&source.name.template, parts.clone())
    }) {
        let (first, parts) = &family[0];
        let weights: Vec<_> = family
            .iter()
            .map(|(source, _)| source.weight_key())
            .collect();
        let transposed = if parts.is_transposed {
            key_patterns(&weights, table)
        } else {
            Vec::new()
        };
        let mut own: Vec<_> = transposed
            .into_iter()
            .map(|pattern| Rule::new(pattern, Action::Transpose))
            .collect();
        let leaf = &first.weight_key()[(first.path.len() + 1).min(first.weight_key().len())..];
        for (pattern, replacement) in cover(&weights, table) {
            let module = pattern.strip_suffix(leaf).unwrap_or(&pattern);
            let parent =
                Key(&replacement
                    [..replacement.len() - (first.weight_key().len() - first.path.len())])
                .parent()
                .0;
            let into = parts
                .names
                .iter()
                .map(|name| {
                    Key(parent).child(&escape_replacement(name))
                        + if leaf.is_empty() { ".weight" } else { "." }
                })
                .collect();
            let sizes = parts
                .sizes
                .iter()
                .any(|&size| size != parts.sizes[0])
                .then(|| parts.sizes.clone());
            own.push(Rule::new(
                format!("^{module}{}", if leaf.is_empty() { "$" } else { "" }),
                Action::Split {
                    into,
                    dim: 0,
                    sizes,
                },
            ));
        }
        // Under other names, and in convolutions, each head's parts often lie together.
        let is_plain = first
            .last_name()
            .split('_')
            .all(|word| PLAIN_WORDS.contains(&word))
            && first.shape.len() == 2;
        if !is_plain {
            let question = format!(
                "does {} hold its parts one after the other? Many of this name go head by head",
                first.family_name(family.len())
            );
            choices.push(Choice {
                question,
                answers: vec![own],
            });
        } else {
            rules.extend(own);
        }
    }
    (rules, choices)
}

/// The distinct sets of sibling modules that have a role and no tensor yet.
fn unfilled_siblings<'a>(targets: &'a [Module], table: &Table) -> Vec<Vec<(Role, &'a Module)>> {
    let mut known = HashMap::default();
    let unfilled = targets
        .iter()
        .filter(|target| target.shape.len() >= 2 && table.get(target.weight_key()).is_none());
    let with_roles = unfilled.filter_map(|target| {
        Some((
            (*known
                .entry(target.last_name())
                .or_insert_with(|| words::role(&target.path)))?,
            target,
        ))
    });
    let mut sets = text::group_by(with_roles.collect::<Vec<_>>(), |(_, target)| {
        Key(&target.path).parent().0
    });
    let mut seen = HashSet::default();
    sets.retain(|set| {
        seen.insert(
            set.iter()
                .map(|(role, target)| (*role, &target.shape))
                .collect::<Vec<_>>(),
        )
    });
    sets.truncate(256);
    sets
}

/// The one way in which siblings add up to `source`.
fn parts<'a>(
    source: &Module,
    roles: &[Role],
    siblings: &[Vec<(Role, &'a Module)>],
) -> Option<Parts<'a>> {
    let add_up = |set: &Vec<(Role, &'a Module)>| {
        let modules: Vec<_> = roles
            .iter()
            .map(|role| Some(set.iter().find(|(own, _)| own == role)?.1))
            .collect::<Option<_>>()?;
        let sizes: Vec<_> = modules.iter().map(|module| module.shape[0]).collect();
        let mut whole = modules[0].shape.clone();
        whole[0] = sizes.iter().sum();
        let is_transposed = whole != source.shape;
        let fits = modules.iter().all(|module| module.shape[1..] == whole[1..])
            && (!is_transposed || whole.iter().rev().eq(&source.shape) && whole.len() == 2);
        fits.then(|| Parts {
            names: modules.iter().map(|module| module.last_name()).collect(),
            sizes,
            is_transposed,
        })
    };
    let mut ways = siblings.iter().filter_map(add_up);
    let first = ways.next()?;
    ways.all(|other| (&other.sizes, other.is_transposed) == (&first.sizes, first.is_transposed))
        .then_some(first)
}
