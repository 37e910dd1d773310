//! The last resort: letting tensors go unused, or parameters stay as they are. Either loads
//! cleanly whether or not it is right, so it is offered for whole modules only.

use foldhash::HashSet;

use super::Suggestion;
use super::words::Words;
use crate::key::{Key, Numbered, is_index};
use crate::plan::{Choice, FaultKind, Plan, Slot, Target, TargetKind, is_optional_head};
use crate::rewrite::cover::values_by_place;
use crate::rewrite::parametrization::Parts;
use crate::rewrite::{Entry, Rule, Statement, escape_pattern, escape_replacement};
use crate::text;

/// A longer pattern is no help.
const MOST_PATTERN_BYTES: usize = 600;
const MOST_FRESH_MODULES: usize = 3;

/// The largest module of which nothing is in use, or a lone tensor.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Spare<'a> {
    path: Key<'a>,
    is_tensor: bool,
}

pub fn offer(target: &Target, plan: &Plan) -> Vec<Suggestion> {
    let table = &plan.reading.table;
    let unused: Vec<_> = plan
        .unused
        .iter()
        .map(|&position| &table.entries[position])
        .collect();
    let missing: Vec<_> = plan
        .missing
        .iter()
        .map(|&number| &target.slots[number])
        .collect();
    // A tensor of a missing parameter's size is likelier misnamed than spare.
    let missing_sizes: HashSet<usize> = missing
        .iter()
        .map(|slot| slot.shape.iter().product())
        .collect();
    let may_be_misnamed = unused
        .iter()
        .any(|entry| missing_sizes.contains(&entry.tensor.count()));
    let is_in_parts =
        |key: &str| Parts::in_table(table, key).is_some() || key.contains(".base_layer.");
    if may_be_misnamed
        || (!missing.is_empty() && unused.iter().any(|entry| is_in_parts(&entry.key)))
    {
        return last_leftovers(&missing, &unused);
    }

    let mut suggestions = Vec::from_iter(resized_heads(target, plan));
    let filled = plan.bound().map(|(number, _)| &*target.slots[number].path);
    let empty = spares(missing.iter().map(|slot| &*slot.path), filled);
    let is_one_module =
        |spare: &Spare<'_>| !spare.is_tensor && !spare.path.split('.').any(is_index);
    if target.kind == TargetKind::Model
        && (1..=MOST_FRESH_MODULES).contains(&empty.len())
        && empty.iter().all(is_one_module)
    {
        suggestions.push(ask_if_fresh(
            empty.iter().map(|spare| spare.path),
            "new, and to be trained",
        ));
    } else if let Some(rule) = exempt(&empty, Statement::AllowMissing) {
        suggestions.push(ask("should these keep their initial values?", rule));
    }
    let used = plan
        .matches
        .iter()
        .flatten()
        .map(|found| &*table.entries[found.entry].key);
    let spare = spares(unused.iter().map(|entry| &*entry.key), used);
    if let Some(rule) = exempt(&spare, Statement::AllowUnused) {
        let head = head_by_another_name(target, &unused);
        let is_only_fault = head.is_none() && plan.count(&[FaultKind::Unused]) == plan.faults.len();
        suggestions.extend(head);
        suggestions.push(
            match is_only_fault && spare.iter().all(Spare::is_separate_part) {
                true => Suggestion::Rule(rule),
                false => ask("does the model do without these on purpose?", rule),
            },
        );
    }
    suggestions
}

/// Of a few missing parameters, each that just one unused tensor would fit.
fn last_leftovers(missing: &[&Slot], unused: &[&Entry]) -> Vec<Suggestion> {
    let ask_about = |slot: &&Slot| {
        let key = &slot.spellings[0].key;
        let fits = |entry: &&&Entry| {
            *entry.tensor.shape() == *slot.shape && Key(&entry.key).leaf() == Key(key).leaf()
        };
        match unused.iter().filter(fits).collect::<Vec<_>>()[..] {
            [only] => Some(ask_if_renamed(only, key)),
            _ => None,
        }
    };
    missing
        .iter()
        .filter(|_| missing.len() <= MOST_FRESH_MODULES)
        .filter_map(ask_about)
        .collect()
}

/// A model that finds no head ties it to the embedding, and leaves the trained one unused.
fn head_by_another_name(target: &Target, unused: &[&Entry]) -> Option<Suggestion> {
    let head = target.absent.iter().find(|key| is_optional_head(key))?;
    let outside_blocks = target
        .slots
        .iter()
        .filter(|slot| slot.shape.len() == 2 && Key(&slot.path).block().is_empty());
    let shapes: HashSet<_> = outside_blocks.map(|slot| &slot.shape[..]).collect();
    let candidate = unused
        .iter()
        .find(|entry| shapes.contains(entry.tensor.shape()));
    candidate.map(|entry| ask_if_renamed(entry, head))
}

fn ask_if_renamed(entry: &Entry, key: &str) -> Suggestion {
    let rename = Rule::rename(
        format!("^{}$", escape_pattern(&entry.key)),
        escape_replacement(key),
    );
    ask(&format!("is {} the model's {key}?", entry.key), rename)
}

/// A head for other classes differs from the file's in its outputs alone.
fn resized_heads(target: &Target, plan: &Plan) -> Option<Suggestion> {
    let mut heads = Vec::new();
    for fault in plan
        .faults
        .iter()
        .filter(|fault| fault.kind == FaultKind::Shape)
    {
        let (expected, found) = (fault.expected.as_ref()?, fault.found.as_ref()?);
        if expected.shape.get(1..)? != found.shape.get(1..)? {
            return None;
        }
        heads.push(Key(&expected.key).parent());
    }
    let heads = text::distinct(heads);
    let are_heads = heads
        .iter()
        .all(|head| !head.is_empty() && !Words::new(head).has("embedding"));
    let is_likely = are_heads
        && target.kind == TargetKind::Model
        && (1..=MOST_FRESH_MODULES).contains(&heads.len());
    is_likely.then(|| {
        ask_if_fresh(
            heads.into_iter(),
            "for other classes than the file's, and to be trained",
        )
    })
}

fn ask_if_fresh<'a>(modules: impl Iterator<Item = Key<'a>> + Clone, what: &str) -> Suggestion {
    let rules = modules
        .clone()
        .map(|module| Rule::new(module.0, Statement::FreshModule))
        .collect();
    Suggestion::Open(Choice {
        question: format!("is {} {what}?", text::join(modules, " with ")),
        answers: vec![rules],
    })
}

fn ask(question: &str, rule: Rule) -> Suggestion {
    Suggestion::Open(Choice {
        question: question.into(),
        answers: vec![vec![rule]],
    })
}

/// A bias or statistics of a layer in use are left out: that layer's settings differ.
fn spares<'a>(
    idle: impl Iterator<Item = &'a str>,
    in_use: impl Iterator<Item = &'a str>,
) -> Vec<Spare<'a>> {
    const PARTS_OF_LAYERS: [&str; 6] = [
        "weight",
        "bias",
        "gamma",
        "beta",
        "running_mean",
        "running_var",
    ];
    let keys_in_use: HashSet<_> = in_use.map(Key).collect();
    let modules_in_use: HashSet<_> = keys_in_use.iter().flat_map(|key| key.ancestors()).collect();
    let layers_in_use: HashSet<_> = keys_in_use.iter().map(|key| key.parent()).collect();
    if modules_in_use.is_empty() {
        return Vec::new();
    }
    let spare = |key: Key<'a>| match key
        .ancestors()
        .find(|module| !modules_in_use.contains(module))
    {
        Some(path) => Some(Spare {
            path,
            is_tensor: false,
        }),
        None if PARTS_OF_LAYERS.contains(&key.leaf()) && layers_in_use.contains(&key.parent()) => {
            None
        }
        None => Some(Spare {
            path: key,
            is_tensor: true,
        }),
    };
    text::distinct(idle.map(Key).filter_map(spare))
}

/// One rule for them all.
fn exempt(spares: &[Spare<'_>], statement: Statement) -> Option<Rule> {
    let names = spares.iter().map(|spare| Numbered::new(&spare.path));
    let families = text::group_by(names, |name| name.template.clone());
    let spell = |family: &Vec<Numbered>| {
        let values = values_by_place(family);
        family[0].fill(escape_pattern, |place| {
            either(values[place].iter().map(u32::to_string).collect())
        })
    };
    let end = match (
        spares.iter().any(|spare| spare.is_tensor),
        spares.iter().any(|spare| !spare.is_tensor),
    ) {
        (false, false) => return None,
        (true, false) => "$",
        (false, true) => r"\.",
        (true, true) => r"(\.|$)",
    };
    let pattern = format!("^{}{end}", either(families.iter().map(spell).collect()));
    (pattern.len() <= MOST_PATTERN_BYTES).then(|| Rule::new(pattern, statement))
}

fn either(patterns: Vec<String>) -> String {
    match &patterns[..] {
        [only] => only.clone(),
        _ => format!("({})", patterns.join("|")),
    }
}

impl Spare<'_> {
    /// A decoder, a tower or a head is. A block, a norm or a part of the embeddings lies on the
    /// way through what is loaded, and was more likely forgotten.
    fn is_separate_part(&self) -> bool {
        let is_in_list = self.path.split('.').any(is_index);
        let words = Words::new(&self.path);
        !is_in_list && !words.has("norm") && !words.has("embedding") && !words.has("position")
    }
}
