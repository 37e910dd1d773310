//! Which way round each matrix lies. A square one fits either way, so it must be settled by others
//! that are not square, or by the user.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::fault::Choice;
use super::target::{Orientation, TargetKind};
use super::{Fitting, Found, Plan};
use crate::key::Key;
use crate::rewrite::cover::{any_numbers, rules_for};
use crate::rewrite::{Rule, Statement, Transform};
use crate::tensor::layout::{is_square, reversed};
use crate::text;

/// What the matrices that are not square say of their kind.
#[derive(Clone, Copy, Default)]
struct Votes {
    outputs_first: bool,
    inputs_first: bool,
}

struct Judge<'a> {
    fitting: Fitting<'a>,
    squares: Vec<Found<'a>>,
    oblongs: Vec<Found<'a>>,
    is_reversed: Vec<bool>,
    plan: &'a mut Plan,
}

/// For each slot, whether its entry rightly is the transpose of its shape.
pub(super) fn settle(fitting: Fitting<'_>, plan: &mut Plan) -> Vec<bool> {
    let mut matrices = fitting.found(&plan.matches);
    matrices.retain(|found| found.slot.matrix.is_some() && found.entry.tensor.shape().len() == 2);
    let (squares, mut oblongs): (Vec<_>, Vec<_>) = matrices
        .into_iter()
        .partition(|found| is_square(found.entry.tensor.shape()));
    oblongs.retain(|found| found.entry.tensor.shape() != [1, 1]);
    let is_reversed = vec![false; plan.matches.len()];
    let mut judge = Judge {
        fitting,
        squares,
        oblongs,
        is_reversed,
        plan,
    };
    judge.settle_namesakes();
    if fitting.rewriter.is_from_burn && fitting.target.kind == TargetKind::Model {
        judge.settle_frameworks_own_file();
    }
    judge.doubt_squares_beside_transposed();
    judge.is_reversed
}

impl Votes {
    fn add(&mut self, is_inputs_first: bool) {
        self.inputs_first |= is_inputs_first;
        self.outputs_first |= !is_inputs_first;
    }

    /// `None` without votes, or with votes for both.
    fn is_inputs_first(self) -> Option<bool> {
        (self.inputs_first != self.outputs_first).then_some(self.inputs_first)
    }
}

impl<'a> Found<'a> {
    fn layer(&self) -> Option<&'a Arc<str>> {
        self.slot.matrix.as_ref()?.layer.as_ref()
    }

    fn is(&self, orientation: Orientation) -> bool {
        self.slot.orientation() == Some(orientation)
    }

    fn has_reversed_shape(&self) -> bool {
        *self.entry.tensor.shape() == *reversed(&self.slot.shape)
    }
}

impl<'a> Judge<'a> {
    /// Takes the squares that match out of the open ones.
    fn take_squares(&mut self, matches: impl Fn(&Found<'a>) -> bool) -> Vec<Found<'a>> {
        self.squares
            .extract_if(.., |found| matches(found))
            .collect()
    }

    /// A type of unknown orientation lies as its oblong matrices do.
    fn settle_namesakes(&mut self) {
        // The framework's own file has each parameter as it is.
        if self.fitting.rewriter.is_from_burn {
            return;
        }
        let mut votes = HashMap::<_, Votes>::default();
        for found in &self.oblongs {
            // After a rule has transposed it, a reversed shape may be the rule's doing.
            let is_reversed = found.is(Orientation::Unknown)
                && found.has_reversed_shape()
                && !found.entry.marks.is_transposed;
            self.is_reversed[found.number] = is_reversed;
            votes
                .entry(found.layer())
                .or_default()
                .add(is_reversed || found.slot.is_inputs_first());
        }
        let verdict = |found: &Found<'_>| votes.get(&found.layer())?.is_inputs_first();
        let unsettled =
            self.take_squares(|found| found.is(Orientation::Unknown) && verdict(found).is_none());
        for found in self
            .squares
            .iter()
            .filter(|found| found.is(Orientation::Unknown))
        {
            self.is_reversed[found.number] = verdict(found) == Some(true);
        }
        self.ask_about_model(&unsettled, "square, in a Linear that may be your own");

        let contradicted = self.take_squares(|found| {
            let votes = votes
                .get(&found.layer())
                .filter(|_| found.layer().is_some() && !found.entry.marks.has_stated_layout);
            votes.is_some_and(|votes| {
                (found.is(Orientation::PresumedInputsFirst) && votes.outputs_first)
                    || (found.is(Orientation::AsGiven) && votes.inputs_first)
            })
        });
        self.ask_about_model(
            &contradicted,
            "square, where others of its type lie the other way round",
        );
    }

    /// Such a file holds `[in, out]`, unless it was saved through an adapter for PyTorch.
    fn settle_frameworks_own_file(&mut self) {
        let is_same_framework = self.fitting.target.dialect.is_some();
        let is_open = |found: &Found<'_>| {
            !found.entry.marks.has_stated_layout
                && (found.slot.is_inputs_first() || !is_same_framework)
        };
        let mut votes = Votes::default();
        for found in self
            .oblongs
            .iter()
            .filter(|found| found.slot.is_inputs_first())
        {
            votes.add(found.has_reversed_shape() != found.entry.marks.is_transposed);
        }
        let squares = self.take_squares(is_open);
        match votes.is_inputs_first() {
            Some(is_inputs_first) => {
                for found in self.oblongs.iter().filter(|found| is_open(found)).chain(&squares) {
                    self.is_reversed[found.number] = is_inputs_first;
                }
            }
            None => self.ask_about_file(
                &squares,
                "square, in a file that burn-store saved",
                "are these in Burn's [in, out], or were they saved through an adapter as PyTorch's [out, in]?",
            ),
        }
    }

    /// A rule that transposes some weights of a block, or of a type, has likely forgotten the
    /// square ones, since no fault points to them.
    fn doubt_squares_beside_transposed(&mut self) {
        let transposed = || {
            self.oblongs
                .iter()
                .chain(&self.squares)
                .filter(|found| found.entry.marks.is_transposed)
        };
        let blocks: HashSet<_> = transposed()
            .map(|found| Key(&found.slot.path).block())
            .collect();
        if blocks.is_empty() {
            return;
        }
        let unproven = transposed().filter(|found| {
            found.is(Orientation::AsGiven) || found.is(Orientation::PresumedInputsFirst)
        });
        let layers: HashSet<_> = unproven.filter_map(Found::layer).collect();
        let is_of_such_a_type =
            |found: &Found<'_>| found.layer().is_some_and(|layer| layers.contains(layer));
        let is_in_such_a_block = |found: &Found<'_>| {
            Key(&found.slot.path)
                .ancestors()
                .any(|block| blocks.contains(&block))
        };

        let unstated = self.take_squares(|found| {
            !found.entry.marks.has_stated_layout
                && (is_of_such_a_type(found) || is_in_such_a_block(found))
        });
        self.ask_about_file(
            &unstated,
            "square, beside transposed weights",
            "does the file store the square weights as it does the transposed ones (a Conv1D beside Conv1Ds), or the other way round (an nn.Linear beside Conv1Ds)?",
        );
        // The others may have been transposed to suit a Linear that only looks like the
        // framework's.
        let kept = self.take_squares(|found| {
            found.is(Orientation::PresumedInputsFirst)
                && is_of_such_a_type(found)
                && !found.entry.marks.is_transposed
        });
        self.ask_about_model(
            &kept,
            "square, and kept where others of its type are transposed",
        );
    }

    fn ask_about_file(&mut self, squares: &[Found<'_>], note: &str, question: &str) {
        if squares.is_empty() {
            return;
        }
        let keys: Vec<_> = squares.iter().map(|found| &*found.entry.key).collect();
        let answers = [Transform::Transpose, Transform::KeepLayout]
            .map(|answer| rules_for(&keys, self.fitting.table, answer));
        self.plan.faults.extend(self.fitting.unclear(squares, note));
        self.plan.choices.push(Choice {
            question: question.into(),
            answers: answers.into(),
        });
    }

    fn ask_about_model(&mut self, squares: &[Found<'_>], note: &str) {
        self.plan.faults.extend(self.fitting.unclear(squares, note));
        let paths = squares.iter().map(|found| found.slot.path.as_str());
        for family in text::group_by(paths, |path| Key(path).template()) {
            let pattern = format!("^{}$", any_numbers(family[0]));
            let answer = |is_inputs_first| {
                vec![Rule::new(&pattern, Statement::InputsFirst(is_inputs_first))]
            };
            self.plan.choices.push(Choice {
                question: format!(
                    "does the model hold {} as [in, out], as Burn's Linear does, or as [out, in]?",
                    family[0]
                ),
                answers: vec![answer(true), answer(false)],
            });
        }
    }
}
