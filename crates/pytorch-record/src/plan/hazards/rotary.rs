//! Whether the rows of queries and keys are in the order that the model's rotary encoding pairs.

use foldhash::HashSet;

use crate::key::Key;
use crate::plan::{Choice, Fault, FaultKind, Fitting, Found, Plan};
use crate::rewrite::{Pairing, Rule, Statement, Transform, escape_pattern};
use crate::text;

/// The words that make a module a query's or a key's, fused or not.
const ROTATED: [&str; 12] = [
    "q", "k", "wq", "wk", "query", "key", "queries", "keys", "qproj", "kproj", "qkv", "wqkv",
];

pub(super) fn check(fitting: Fitting<'_>, found: &[Found<'_>], plan: &mut Plan) {
    let reordered: Vec<_> = found
        .iter()
        .filter(|found| found.entry.marks.rotary.is_some())
        .collect();
    let attentions: HashSet<_> = reordered
        .iter()
        .map(|found| attention(found).template())
        .collect();
    let modules: HashSet<_> = reordered
        .iter()
        .map(|found| module(found).template())
        .collect();
    let names: HashSet<_> = reordered.iter().map(|found| module(found).leaf()).collect();
    let is_beside_reordered = |found: &Found<'_>| {
        !attentions.is_empty()
            && (modules.contains(&module(found).template())
                || (is_rotated(found) && attentions.contains(&attention(found).template())))
    };

    // An order that some queries have, and their keys, a bias or another layer lack, is never
    // right.
    let mut forgotten = found.to_vec();
    forgotten.retain(|found| found.entry.marks.rotary.is_none() && is_beside_reordered(found));
    plan.faults.extend(fitting.unclear(
        &forgotten,
        "the rotary rule matches others like it, so it must match this too",
    ));
    if fitting.rewriter.states(Statement::RotaryAsStored) {
        return;
    }

    // An encoding may serve any attention in the module that holds it.
    let encodings = fitting.target.rotary_encodings.iter().map(|path| Key(path));
    for family in text::group_by(encodings, |encoding| encoding.template()) {
        let scopes: HashSet<_> = family.iter().map(|encoding| encoding.parent()).collect();
        let is_in_scope = |found: &&Found<'_>| {
            Key(&found.slot.path)
                .ancestors()
                .any(|ancestor| scopes.contains(&ancestor))
        };
        let mut served: Vec<_> = found.iter().filter(is_in_scope).copied().collect();
        if served.is_empty() {
            served = found.to_vec();
        }
        let with_order = |order| {
            served
                .iter()
                .filter(move |found| found.entry.marks.rotary == order)
                .copied()
        };
        let backwards: Vec<_> = with_order(Some(Pairing::HalfSplit)).collect();
        let note = "made half-split, but the model's RotaryEncoding pairs neighbours; use with_rotary_to_interleaved";
        plan.faults.extend(fitting.unclear(&backwards, note));

        let open: Vec<_> = with_order(None)
            .filter(|found| {
                (is_rotated(found) || names.contains(module(found).leaf()))
                    && !is_beside_reordered(found)
            })
            .collect();
        let has_rule = served
            .iter()
            .any(|found| found.entry.marks.rotary.is_some());
        if !open.is_empty() || !has_rule {
            ask(family[0], &open, !reordered.is_empty(), plan);
        }
    }
}

fn module<'a>(found: &Found<'a>) -> Key<'a> {
    Key(&found.slot.path).parent()
}

fn attention<'a>(found: &Found<'a>) -> Key<'a> {
    module(found).parent()
}

fn is_rotated(found: &Found<'_>) -> bool {
    module(found)
        .leaf()
        .split('_')
        .any(|word| ROTATED.contains(&word))
}

/// With `has_rules`, the pattern must leave out the layers that are reordered already.
fn ask(encoding: Key<'_>, open: &[Found<'_>], has_rules: bool, plan: &mut Plan) {
    let name = if encoding.is_empty() {
        "its RotaryEncoding".into()
    } else {
        format!("the RotaryEncoding `{encoding}`")
    };
    let note =
        format!("{name} pairs neighbouring features, and shapes cannot show whether the file does");
    plan.faults
        .push(Fault::new(FaultKind::Unclear).noting(note));

    let spell = |found: &Found<'_>| {
        let module = Key(&found.entry.key).parent();
        if has_rules {
            crate::rewrite::cover::any_numbers(&module)
        } else {
            escape_pattern(module.leaf())
        }
    };
    let names = text::distinct(open.iter().map(spell));
    let names = if names.is_empty() {
        "q_proj|k_proj".into()
    } else {
        names.join("|")
    };
    let start = if has_rules { "^" } else { r"\b" };
    let reorder = Transform::Rotary {
        to: Pairing::Interleaved,
        head_dim: 0,
        rotary_dim: None,
    };
    let choice = Choice {
        question: "are the file's rotary pairs half-split (Hugging Face, `rotate_half`), or interleaved (Meta, GPT-J) or not rotated?".into(),
        answers: vec![vec![Rule::new(format!(r"{start}({names})\."), reorder)], vec![Rule::new("", Statement::RotaryAsStored)]],
    };
    // Two encodings may lead to one question, and reordering twice would be wrong.
    if plan
        .choices
        .iter()
        .all(|known| known.answers != choice.answers)
    {
        plan.choices.push(choice);
    }
}
