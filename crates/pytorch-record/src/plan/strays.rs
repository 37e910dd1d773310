//! Tensors beside the loaded branch that the model would take, as a trained head may lie beside the
//! body whose embedding it would otherwise be tied to.

use foldhash::HashSet;

use super::Plan;
use super::binding::Step;
use super::copies::is_optimizer_state;
use super::fault::{Fault, FaultKind};
use super::target::Target;
use crate::format::Stored;
use crate::key::Key;
use crate::read::compare::look_equal;
use crate::rewrite::{Rewriter, Rule, escape_pattern};
use crate::text;

/// `left_out` are the stored tensors outside the plan's reading.
pub(super) fn find(
    rewriter: &Rewriter,
    target: &Target,
    left_out: &HashSet<usize>,
    plan: &mut Plan,
) {
    let is_tied = |number: &usize| {
        plan.bindings[*number]
            .as_ref()
            .is_some_and(|binding| matches!(binding.steps[..], [Step::TiedTo(_), ..]))
    };
    let is_not_fresh = |number: &usize| !rewriter.is_fresh(&target.slots[*number].path);
    let keyless = (0..target.slots.len())
        .filter(is_tied)
        .chain(plan.left_alone.iter().copied().filter(is_not_fresh));
    let optional: Vec<_> = keyless
        .map(|number| &target.slots[number].spellings[0].key)
        .chain(&target.absent)
        .collect();

    let branch = plan.reading.prefix();
    let beside = |key: &&String| {
        Key(&branch)
            .ancestors()
            .find_map(|ancestor| rewriter.find(&ancestor.child(key)))
    };
    let by_name = text::distinct(
        optional
            .iter()
            .filter_map(beside)
            .filter(|origin| left_out.contains(origin)),
    );
    let join = Rule::rename(
        format!("^{}", escape_pattern(&Key(&branch).as_prefix())),
        "",
    )
    .to_rust();
    if !by_name.is_empty() {
        refuse(
            rewriter,
            &by_name,
            &format!("the model would take it, but it lies outside `{branch}`"),
            plan,
        );
        return plan.advice.push(format!(
            "To load both, add {join}. To do without, add with_allow_unused."
        ));
    }
    let Some(head) = optional
        .iter()
        .find(|key| is_optional_head(key))
        .filter(|_| plan.rivals.is_empty())
    else {
        return;
    };
    let by_shape = like_an_embedding(rewriter, target, left_out, plan);
    if !by_shape.is_empty() {
        refuse(
            rewriter,
            &by_shape,
            &format!("it lies outside `{branch}`, and has the shape of {head}"),
            plan,
        );
        plan.advice.push(format!(
            "To load it, rename it to {head} and add {join}. To do without, add with_allow_unused."
        ));
    }
}

/// A weight outside the blocks that a model can do without is a head that it would tie.
pub fn is_optional_head(key: &str) -> bool {
    Key(key).leaf() == "weight" && Key(key).block().is_empty()
}

fn like_an_embedding(
    rewriter: &Rewriter,
    target: &Target,
    left_out: &HashSet<usize>,
    plan: &mut Plan,
) -> Vec<usize> {
    let outside_blocks = plan
        .bound()
        .filter(|&(number, _)| Key(&target.slots[number].path).block().is_empty());
    let matrices = outside_blocks
        .map(|(_, binding)| &binding.tensor)
        .filter(|tensor| tensor.shape().len() == 2);
    let embeddings: Vec<_> = matrices.cloned().collect();
    let mut strays = Vec::new();
    for &origin in left_out {
        let Stored { key, tensor, .. } = &rewriter.stored[origin];
        let alike = || {
            embeddings
                .iter()
                .filter(|embedding| embedding.shape() == tensor.shape())
        };
        if alike().count() == 0 || is_optimizer_state(key) {
            continue;
        }
        match alike().find(|embedding| look_equal(embedding, tensor)) {
            Some(embedding) => plan.presume_copy(key, tensor, embedding),
            None => strays.push(origin),
        }
    }
    strays.sort_unstable();
    strays
}

fn refuse(rewriter: &Rewriter, strays: &[usize], note: &str, plan: &mut Plan) {
    plan.has_strays = true;
    for stored in strays.iter().map(|&origin| &rewriter.stored[origin]) {
        let fault = Fault {
            found: Some(stored.tensor.info(&stored.key)),
            ..Fault::new(FaultKind::Unclear)
        };
        plan.faults.push(fault.noting(note));
    }
}
