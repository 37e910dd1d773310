//! Whether a transformer layer's norms go to the places where they run.

use crate::key::{Key, is_index};
use crate::plan::{Caveat, Choice, Fitting, Found, Plan};
use crate::rewrite::cover::any_numbers;
use crate::rewrite::{Rule, Statement};
use crate::text;

pub(super) fn check(fitting: Fitting<'_>, found: &[Found<'_>], plan: &mut Plan) {
    let with_caveat = |caveat| {
        found
            .iter()
            .copied()
            .filter(move |found| found.spelling.caveat == caveat)
    };
    let unknown: Vec<_> = with_caveat(Caveat::UnknownNormOrder).collect();
    plan.faults.extend(fitting.unclear(
        &unknown,
        "its place depends on norm_first, which the model's Debug text hides",
    ));
    let layers = unknown
        .iter()
        .map(|found| Key(&found.slot.path).parent().parent());
    for family in text::group_by(layers, |layer| layer.template()) {
        plan.choices.push(ask_for_order(family[0]));
    }

    let mut by_number: Vec<_> = with_caveat(Caveat::MisleadingNumber).collect();
    let Some(dialect) = fitting.target.dialect.filter(|_| !by_number.is_empty()) else {
        return;
    };
    let stored_key = |found: &Found<'_>| Key(&fitting.rewriter.origin(found.entry).key);
    let has_own_names = found.iter().any(|found| {
        found.slot.path.contains(dialect.telltale) && stored_key(found).contains(dialect.telltale)
    });
    by_number.retain(|found| {
        let stored = stored_key(found).parent().leaf();
        let own = Key(&found.slot.path).parent().leaf();
        let is_frameworks_own = has_own_names && stored == own;
        !is_frameworks_own && !is_index(stored) && stored.chars().last() == own.chars().last()
    });
    if !by_number.is_empty() {
        plan.faults
            .extend(fitting.unclear(&by_number, "matched by number, not by role"));
        plan.advice.push(dialect.norm_advice.into());
    }
}

fn ask_for_order(layer: Key<'_>) -> Choice {
    let pattern = format!("^{}$", any_numbers(&layer));
    let answer = |norm_first| vec![Rule::new(&pattern, Statement::NormFirst(norm_first))];
    let name = if layer.is_empty() {
        "the layer"
    } else {
        &layer
    };
    Choice {
        question: format!("is {name} pre-norm or post-norm?"),
        answers: vec![answer(true), answer(false)],
    }
}
