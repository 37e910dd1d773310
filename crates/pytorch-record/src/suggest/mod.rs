//! Works out rules from names and shapes. A wrong rule loads cleanly, so what evidence cannot settle stays open.

mod contest;
mod draft;
mod fused;
mod groups;
mod modules;
mod pairing;
mod rewrite;
mod tree;
mod words;

use draft::Draft;
use foldhash::HashSet;
use modules::Named;
pub use rewrite::key_patterns;
pub use words::{Role, role};

use crate::key::Numbered;
use crate::plan::hazards::stored_in_parts;
use crate::plan::{Choice, Plan, Scope, Slot, Target, fit};
use crate::record::Record;
use crate::report::FaultKind;
use crate::rewrite::{Action, Rule, Table, escape_pattern};
use crate::text;

const MOST_CHOICES: usize = 24;

#[derive(Default)]
pub struct Fix {
    pub rules: Vec<Rule>,
    pub choices: Vec<Choice>,
    pub advice: Vec<String>,
}

/// Rules that were applied and checked, and the questions that remain after them.
pub fn fix(record: &Record, target: &Target, table: &Table, plan: &Plan) -> Fix {
    let misfits = |plan: &Plan| {
        plan.faults
            .iter()
            .filter(|fault| matches!(fault.kind, FaultKind::Missing | FaultKind::Shape))
            .count()
    };
    let mut best: Option<(Fix, Plan)> = None;
    // A file of torch.nn layers under another prefix needs far fewer rules to reach torch's names than the model's own.
    let has_torch_names = target.slots.iter().any(|slot| torch_spelling(slot) > 0);
    for uses_torch_names in [false, true]
        .into_iter()
        .filter(|&torch| misfits(plan) > 0 && (!torch || has_torch_names))
    {
        crate::read::workers::start();
        let mut draft = Draft {
            record,
            table: table.clone(),
            rules: Vec::new(),
        };
        let Some(choices) = draft.work_out(&wanted(target, table, plan, uses_torch_names)) else {
            continue;
        };
        let after = fit(record, &draft.table, target, Scope::Whole);
        let helps = misfits(&after) < misfits(plan) || draft.rules.is_empty();
        if helps
            && best.as_ref().is_none_or(|(fix, plan)| {
                (misfits(&after), draft.rules.len()) < (misfits(plan), fix.rules.len())
            })
        {
            best = Some((
                Fix {
                    rules: draft.rules,
                    choices,
                    advice: Vec::new(),
                },
                after,
            ));
        }
    }
    let (mut fix, after) = best.map_or((Fix::default(), None), |(fix, after)| (fix, Some(after)));
    let after = after.as_ref().unwrap_or(plan);
    // Exempting the parts of a weight that is stored in parts would load cleanly, and wrongly.
    if fix.choices.is_empty() && !table.keys().any(|key| stored_in_parts(key).is_some()) {
        fix.choices.extend(exemptions(after));
    }
    fix.choices.extend(after.choices.iter().cloned());
    fix.advice
        .extend(match (fix.rules.len(), after.faults.len()) {
            (0, _) => None,
            (_, 0) => Some(
                "With these rules it fits. They come from names and shapes alone, so read them:"
                    .into(),
            ),
            (_, left) => Some(format!(
                "These rules leave {}. They come from names and shapes alone, so read them:",
                text::count(left, "fault")
            )),
        });
    fix
}

fn torch_spelling(slot: &Slot) -> usize {
    slot.spellings
        .iter()
        .rposition(|spelling| !spelling.has_own_names)
        .unwrap_or(0)
}

/// The keys that would fill the target. What is filled already keeps its key.
fn wanted(target: &Target, table: &Table, plan: &Plan, uses_torch_names: bool) -> Vec<Named> {
    let mut seen = HashSet::default();
    let mut named = Vec::new();
    for (number, slot) in target
        .slots
        .iter()
        .enumerate()
        .filter(|(number, _)| plan.matches[*number].is_some() || plan.fills[*number].is_none())
    {
        let found = plan.matches[number];
        let spelling = &slot.spellings[found.map_or(
            if uses_torch_names {
                torch_spelling(slot)
            } else {
                0
            },
            |found| found.spelling,
        )];
        let mut shape = slot.shape.clone();
        if let Some((_, parts)) = spelling.part {
            shape[0] *= parts;
        }
        if let Some(found) = found.filter(|_| plan.fills[number].is_some()) {
            shape = table.entries[found.entry].tensor.shape().into();
        }
        if seen.insert(&spelling.key) {
            let meaning = slot
                .meaning
                .clone()
                .filter(|_| spelling.key == slot.spellings[0].key);
            named.push(Named {
                key: spelling.key.clone(),
                shape,
                meaning,
                is_linear: slot.is_linear,
            });
        }
    }
    named
}

/// Asks about whole modules that have no counterpart, when nothing else is left to ask.
fn exemptions(plan: &Plan) -> Vec<Choice> {
    let keys = |kind| {
        let faults = plan.faults.iter().filter(move |fault| fault.kind == kind);
        faults.filter_map(|fault| {
            fault
                .renamed
                .as_deref()
                .or(Some(&fault.found.as_ref().or(fault.expected.as_ref())?.key))
        })
    };
    let ask = |kind, action: Action, question: &str| {
        let families = text::group_by(keys(kind).map(Numbered::new), |name| name.template.clone());
        let pattern = |family: &Vec<Numbered>| {
            let values = |place: usize| {
                text::group_by(family.iter().map(|name| name.numbers[place]), |number| {
                    *number
                })
            };
            let number = |place| match &values(place)[..] {
                [only] => only[0].to_string(),
                several => format!(
                    "({})",
                    text::join(several.iter().map(|number| number[0]), "|")
                ),
            };
            family[0].fill(escape_pattern, number)
        };
        let mut patterns: Vec<_> = families.iter().take(MOST_CHOICES).map(pattern).collect();
        let by_module = text::group_by(std::mem::take(&mut patterns), |pattern| {
            pattern
                .rsplit_once(r"\.")
                .map(|(module, _)| module.to_owned())
        });
        for keys in by_module {
            patterns.extend(
                match keys[0].rsplit_once(r"\.").filter(|_| keys.len() > 1) {
                    Some((module, _)) => {
                        vec![format!(
                            r"^{module}\.({})$",
                            text::join(keys.iter().map(|key| &key[module.len() + 2..]), "|")
                        )]
                    }
                    None => keys.iter().map(|key| format!("^{key}$")).collect(),
                },
            );
        }
        let is_short =
            (1..=8).contains(&patterns.len()) && patterns.iter().all(|pattern| pattern.len() < 400);
        is_short.then(|| Choice {
            question: question.into(),
            answers: vec![
                patterns
                    .into_iter()
                    .map(|pattern| Rule::new(pattern, action.clone()))
                    .collect(),
            ],
        })
    };
    let unused = ask(
        FaultKind::Unused,
        Action::AllowUnused,
        "does the model do without these on purpose?",
    );
    unused
        .into_iter()
        .chain(ask(
            FaultKind::Missing,
            Action::AllowMissing,
            "should these keep their initial values?",
        ))
        .collect()
}
