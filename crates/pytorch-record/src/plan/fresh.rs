//! Modules that keep their initial values, whatever the file holds for them.

use super::binding::Match;
use super::fault::{Fault, FaultKind};
use super::{Fitting, Plan};
use crate::key::Key;
use crate::rewrite::Statement;
use crate::text;

/// A slot of such a module.
#[derive(Clone, Copy)]
pub struct Fresh {
    pub slot: usize,
    /// What would have filled it.
    pub replaces: Option<Match>,
}

/// Takes their slots' matches out of the plan.
pub(super) fn set_aside(
    Fitting {
        rewriter, target, ..
    }: Fitting<'_>,
    plan: &mut Plan,
) {
    if !rewriter.states(Statement::FreshModule) {
        return;
    }
    for (number, slot) in target.slots.iter().enumerate() {
        if rewriter.is_fresh(&slot.path) {
            plan.fresh.push(Fresh {
                slot: number,
                replaces: plan.matches[number].take(),
            });
        }
    }
    let rules = rewriter
        .rules
        .iter()
        .filter(|rule| rule.statement() == Some(Statement::FreshModule));
    for rule in rules.filter(|rule| {
        !target.is_cut_short && !target.slots.iter().any(|slot| rule.is_match(&slot.path))
    }) {
        let path = &rule.rule.patterns[0];
        let modules = text::distinct(
            target
                .slots
                .iter()
                .flat_map(|slot| Key(&slot.path).ancestors().skip(1)),
        );
        let near = text::did_you_mean(path, modules.iter().map(|module| module.0));
        let note = format!("with_fresh_module takes a module's path, and `{path}` is none{near}");
        plan.faults
            .push(Fault::new(FaultKind::Unclear).noting(note));
    }
}

impl Fresh {
    /// The entries that it takes the place of.
    pub fn replaced(&self) -> impl Iterator<Item = usize> {
        self.replaces
            .into_iter()
            .flat_map(|found| [found.entry].into_iter().chain(found.gain))
    }
}
