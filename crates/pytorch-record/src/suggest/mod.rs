//! Works out rules for a plan that does not fit, from names, shapes and, between files, values. A
//! wrong rule loads cleanly, so what the evidence cannot settle stays an open question.
//!
//! `modules` gathers keys, `pairing` finds each module's partner, `renames` turns the pairs into
//! rules, and `stages` puts those among the splits, folds and transposes.

mod burn_norms;
mod draft;
mod exemptions;
mod modules;
mod pairing;
mod renames;
mod sides;
mod stages;
mod words;

use std::sync::Arc;

use foldhash::HashSet;

pub use renames::Rename;

use self::draft::Draft;
use self::modules::Named;
use self::sides::Both;
use self::stages::Aim;
use crate::key::Key;
use crate::plan::{Choice, FaultKind, Plan, Reading, Slot, Target, TargetKind};
use crate::rewrite::{Action, Edit, Entry, Rewriter, Rule, Table};
use crate::text;

const MOST_CHOICES: usize = 24;
const MOST_NEAR_MATCHES: usize = 3;

/// What to add to a load.
#[derive(Default)]
pub struct Fix {
    pub top_level_key: Option<String>,
    /// In the order that they must run.
    pub suggestions: Vec<Suggestion>,
    pub advice: Vec<String>,
}

pub enum Suggestion {
    Rule(Rule),
    Open(Choice),
}

/// Whose names to aim for, where a slot has several spellings.
#[derive(Clone, Copy, PartialEq)]
enum Names {
    TheModels,
    /// A file of torch.nn layers under another prefix needs far fewer rules to reach these.
    Torchs,
}

/// A finished draft, and how the target fits after it.
struct Attempt<'a> {
    draft: Draft<'a>,
    plan: Plan,
}

/// `twin` is the target's own table, if it is a file.
pub fn fix(rewriter: &Rewriter, target: &Target, plan: &Plan, twin: Option<&Table>) -> Fix {
    let mut fix = Fix::default();
    // Naming the branch would silence both faults.
    if plan.rivals.is_empty() && !plan.has_strays {
        fix.top_level_key = plan.reading.top_level_key.clone();
        fix.suggestions
            .extend(plan.reading.rule().map(Suggestion::Rule));
    }
    let attempt = best_attempt(rewriter, target, plan, twin);
    let after = attempt.as_ref().map_or(plan, |attempt| &attempt.plan);
    let draft = attempt.as_ref().map(|attempt| &attempt.draft);
    if let Some(draft) = draft {
        fix.suggestions.extend(in_order(draft));
    }
    fix.suggestions
        .extend(after.choices.iter().cloned().map(Suggestion::Open));
    if draft.is_none_or(|draft| draft.choices.is_empty()) && !target.is_cut_short {
        fix.suggestions.extend(exemptions::offer(target, after));
    }
    match draft {
        Some(draft) if !draft.rules.is_empty() => fix.advice.push(introduction(draft, after)),
        Some(draft) if !draft.choices.is_empty() => {}
        _ => fix.advice.extend(near_matches(target, plan)),
    }
    if after.missing.is_empty()
        && !after.unused.is_empty()
        && matches!(fix.suggestions.last(), Some(Suggestion::Rule(_)))
    {
        fix.advice.push("If the model is meant to take only a part of the file, the last line lets the rest go:".into());
    }
    fix
}

/// Renames that take an adapter's modules to those of its base.
pub fn module_renames(rewriter: &Rewriter, adapted: &[Entry], base: &[Entry]) -> Vec<Rename> {
    crate::read::workers::start();
    let tensors: Vec<_> = base.iter().map(Named::of_entry).collect();
    let mut draft = Draft::new(rewriter, &Table::new(adapted.into()));
    let modules = Both {
        source: draft.modules(),
        target: modules::gather(&tensors),
    };
    let pairs = pairing::pair(modules.as_ref().map(Vec::as_slice), &[]).pairs;
    let moves: Vec<_> = pairs
        .iter()
        .flat_map(|pair| modules.source[pair.source].moves_to(&modules.target[pair.target]))
        .collect();
    if draft
        .rename(&moves, &tensors.iter().map(|named| &*named.key).collect())
        .is_err()
    {
        return Vec::new();
    }
    // They are applied to keys such as `q.lora_A.weight`, so they must name modules alone.
    let of_modules = |mut rule: Rule| match rule.action {
        Action::Edit(Edit::Rename { to, .. }) if !to.contains("weight") => Some(Rename {
            pattern: rule.patterns.pop()?,
            to,
        }),
        _ => None,
    };
    draft
        .rules
        .into_iter()
        .map(of_modules)
        .collect::<Option<_>>()
        .unwrap_or_default()
}

fn misfits(plan: &Plan) -> usize {
    plan.count(&[FaultKind::Missing, FaultKind::Shape])
}

fn best_attempt<'a>(
    rewriter: &'a Rewriter,
    target: &Target,
    plan: &Plan,
    twin: Option<&Table>,
) -> Option<Attempt<'a>> {
    if misfits(plan) == 0 {
        return None;
    }
    crate::read::workers::start();
    let attempt = |names: Names| {
        let mut draft = Draft::new(rewriter, &plan.reading.table);
        let aim = Aim {
            tensors: &wanted(target, plan, names),
            kind: target.kind,
            twin,
        };
        stages::run(&mut draft, &aim).ok()?;
        let reading = Reading::of(Arc::new(std::mem::take(&mut draft.table)));
        let after = Plan::for_reading(rewriter, reading, target);
        let helps = misfits(&after) < misfits(plan) || draft.rules.is_empty();
        helps.then_some(Attempt { draft, plan: after })
    };
    let has_torchs_names = target.kind == TargetKind::Model
        && target
            .slots
            .iter()
            .any(|slot| preferred_spelling(slot, Names::Torchs) > 0);
    let all_names = [Names::TheModels]
        .into_iter()
        .chain(has_torchs_names.then_some(Names::Torchs));
    all_names
        .filter_map(attempt)
        .min_by_key(|attempt| [misfits(&attempt.plan), attempt.draft.rules.len()])
}

fn preferred_spelling(slot: &Slot, names: Names) -> usize {
    match names {
        Names::TheModels => 0,
        Names::Torchs => slot
            .spellings
            .iter()
            .rposition(|spelling| !spelling.has_own_names)
            .unwrap_or(0),
    }
}

/// The tensors that would fill the target. What is filled already keeps its key and shape.
fn wanted(target: &Target, plan: &Plan, names: Names) -> Vec<Named> {
    let mut seen = HashSet::default();
    let mut tensors = Vec::new();
    for (number, slot) in target.slots.iter().enumerate() {
        let found = plan.matches[number];
        let is_filled = plan.bindings[number].is_some();
        let spelling = &slot.spellings
            [found.map_or_else(|| preferred_spelling(slot, names), |found| found.spelling)];
        let needs_no_key = is_filled && found.is_none();
        if needs_no_key || !seen.insert(&spelling.key) {
            continue;
        }
        let shape = match found {
            Some(found) if is_filled => plan.reading.table.entries[found.entry]
                .tensor
                .shape()
                .into(),
            _ => slot.shape_under(spelling),
        };
        let meaning = slot
            .meaning
            .clone()
            .filter(|_| spelling.key == slot.spellings[0].key);
        tensors.push(Named {
            key: spelling.key.clone(),
            shape,
            meaning,
            may_be_transposed: slot.matrix.is_some(),
        });
    }
    tensors
}

/// Each presumption stays in its place among the rules, as a question.
fn in_order(draft: &Draft<'_>) -> Vec<Suggestion> {
    let rules = |range| <[Rule]>::iter(&draft.rules[range]).cloned();
    let mut suggestions = Vec::new();
    let mut next = 0;
    for presumption in &draft.presumptions {
        suggestions.extend(rules(next..presumption.rules.start).map(Suggestion::Rule));
        let answer = rules(presumption.rules.clone()).collect();
        suggestions.push(Suggestion::Open(Choice {
            question: presumption.question.clone(),
            answers: vec![answer],
        }));
        next = presumption.rules.end;
    }
    suggestions.extend(rules(next..draft.rules.len()).map(Suggestion::Rule));
    suggestions.extend(draft.choices.iter().cloned().map(Suggestion::Open));
    suggestions
}

fn introduction(draft: &Draft<'_>, after: &Plan) -> String {
    let rules = if draft.presumptions.is_empty() {
        "these rules"
    } else {
        "these rules and the open ones among them"
    };
    let outcome = match after.faults.len() {
        0 => format!("With {rules} it fits."),
        1 => format!("With {rules}, 1 fault is left."),
        left => format!("With {rules}, {} are left.", text::count(left, "fault")),
    };
    match draft.unequal.as_deref() {
        None => format!("{outcome} They come from names and shapes alone, so read them:"),
        Some([]) => format!("{outcome} Equal values confirm them:"),
        Some(keys) => format!(
            "{outcome} The values then agree but for {}, so check the rules for those:",
            text::list(keys)
        ),
    }
}

/// For the first few missing parameters, the unused keys that look most like theirs.
fn near_matches(target: &Target, plan: &Plan) -> Vec<String> {
    let unused = || {
        plan.unused
            .iter()
            .map(|&position| &plan.reading.table.entries[position])
    };
    let near = |&number: &usize| {
        let slot = &target.slots[number];
        let same_shape = unused().filter(|entry| *entry.tensor.shape() == *slot.shape);
        let mut near = text::near_matches(&slot.path, same_shape.map(|entry| &*entry.key));
        if near.is_empty() {
            let keys = unused().map(|entry| &*entry.key);
            near = text::near_matches(
                &slot.path,
                keys.filter(|key| Key(key).leaf() == Key(&slot.spellings[0].key).leaf()),
            );
        }
        (!near.is_empty()).then(|| format!("Near {}: {}", slot.path, text::list(near)))
    };
    plan.missing
        .iter()
        .take(MOST_NEAR_MATCHES)
        .filter_map(near)
        .collect()
}
