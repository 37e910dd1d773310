//! What speaks for and against pairing two groups, on the scale of `Words::likeness`.

use super::contest::{Candidate, MARGIN};
use super::families::{Family, Ordinal};
use super::groups::Group;
use super::tree::Trees;
use crate::suggest::modules::Module;
use crate::suggest::sides::{Both, Pair, SIDES, Side};
use crate::suggest::words::Place;

const NEIGHBOURS: f32 = 2.5;
const SAME_PLACE: f32 = 2.5;
const SAME_TURN: f32 = 4.0;
/// For groups of equal size; twice that for whole families.
const SAME_COUNT: f32 = 1.0;
/// Both lie in repeated blocks, or neither does.
const SAME_LEVEL: f32 = 3.5;
const OTHER_BIAS: f32 = 2.5;
const REVERSED: f32 = 1.5;
/// Without a bias to show it, a transposition is believed only on the strength of words.
const UNPROVEN_TRANSPOSITION: f32 = 5.5;

/// Two groups whose modules suit each other one by one.
pub struct Case<'a, 'g> {
    pub modules: Both<&'a [Module]>,
    pub families: Both<&'a Family<'a>>,
    pub groups: Both<&'g Group>,
    /// Of the families' names.
    pub likeness: f32,
    /// Whether both sides have equally many free modules of the first one's shape.
    pub is_balanced: bool,
}

impl<'g> Case<'_, 'g> {
    pub fn weigh(&self, trees: &Trees) -> Candidate<'g> {
        let order = self.order();
        let score =
            self.likeness + order + self.neighbours(trees) + self.count() - self.objections();
        let is_on_one_level =
            self.families.source.is_in_blocks() == self.families.target.is_in_blocks();
        // Blocks of unequal number pair up only by their indices.
        let is_part_of_family = SIDES
            .into_iter()
            .any(|side| !self.groups[side].ordinals.is_empty());
        let is_unordered = !self.is_balanced && order == 0.0 && is_part_of_family;
        let has_support = self.is_balanced || self.likeness + order > MARGIN;
        Candidate {
            members: self.members(),
            score: score + worth(SAME_LEVEL, is_on_one_level),
            is_of_vectors: self.families.source.first.shape.len() < 2,
            is_plausible: score >= 0.0,
            is_credible: has_support && self.likeness + order.max(0.0) >= 0.0 && !is_unordered,
        }
    }

    fn members(&self) -> Both<&'g [usize]> {
        self.groups.map(|group| &group.members[..])
    }

    fn neighbours(&self, trees: &Trees) -> f32 {
        let first = self.members().map(|members| members[0]);
        let last = self.members().map(|members| members[members.len() - 1]);
        NEIGHBOURS * (trees.agreement(first) + trees.agreement(last)) / 2.0
    }

    fn count(&self) -> f32 {
        let count = self.groups.source.members.len();
        let is_whole = SIDES
            .into_iter()
            .all(|side| self.families[side].members.len() == count);
        worth(SAME_COUNT + worth(SAME_COUNT, is_whole), count > 1)
    }

    fn objections(&self) -> f32 {
        let any = |objects: fn(&Module, &Module) -> bool| {
            let objects = |pair: Pair| {
                objects(
                    &self.modules.source[pair.source],
                    &self.modules.target[pair.target],
                )
            };
            self.members().pairs().any(objects)
        };
        let biases_differ =
            any(|source, target| source.bias_len.is_some() != target.bias_len.is_some());
        let is_unproven = any(|source, target| {
            source.shape != target.shape && source.bias_len.and(target.bias_len).is_none()
        });
        worth(REVERSED, self.groups.source.is_reversed)
            + worth(OTHER_BIAS, biases_differ)
            + worth(UNPROVEN_TRANSPOSITION, is_unproven)
    }

    /// What the two groups' places among their peers say.
    fn order(&self) -> f32 {
        self.order_by_turns()
            .or_else(|| self.order_by_numbers())
            .unwrap_or_else(|| self.order_by_words())
    }

    /// A norm's turn against another's, or against a number.
    fn order_by_turns(&self) -> Option<f32> {
        let has_turn = |side: Side| self.families[side].turn.is_some();
        let has_numbers = |side: Side| !self.groups[side].ordinals.is_empty();
        let both_have_turns = SIDES.into_iter().all(has_turn);
        if !SIDES.into_iter().any(has_turn)
            || (both_have_turns && SIDES.into_iter().any(has_numbers))
        {
            return None;
        }
        let turn = |side: Side| {
            self.families[side]
                .turn
                .or(self.groups[side].only_ordinal())
        };
        let (a, b) = (turn(Side::Source)?, turn(Side::Target)?);
        let are_comparable = a.count == b.count && a.inner_counters == b.inner_counters;
        are_comparable.then(|| for_or_against(SAME_TURN, a.rank == b.rank))
    }

    fn order_by_numbers(&self) -> Option<f32> {
        let Both { source, target } = self.groups.map(|group| &group.ordinals);
        if source.is_empty() || source.len() != target.len() {
            return None;
        }
        let are_comparable = |(a, b): (&Ordinal, &Ordinal)| {
            let count_alike = a.count == b.count || (!self.is_balanced && a.is_index && b.is_index);
            count_alike && a.inner_counters == b.inner_counters
        };
        let pairs = || source.iter().zip(target);
        let agree = pairs().all(|(a, b)| a.rank == b.rank);
        Some(worth(
            for_or_against(SAME_PLACE, agree),
            pairs().all(are_comparable),
        ))
    }

    fn order_by_words(&self) -> f32 {
        match (
            self.families.source.words.place,
            self.families.target.words.place,
        ) {
            (Some(a), Some(b)) => worth(SAME_PLACE, a == b),
            (Some(place), None) => self.word_against_number(place, Side::Source),
            (None, Some(place)) => self.word_against_number(place, Side::Target),
            (None, None) => 0.0,
        }
    }

    /// A word stands best for a number at the same depth among the counters.
    fn word_against_number(&self, place: Place, worded: Side) -> f32 {
        let Some(number) = self.groups[worded.other()].only_ordinal() else {
            return 0.0;
        };
        let rank = match place {
            Place::Nth(rank) => rank,
            Place::Last => number.count - 1,
        };
        let family = self.families[worded];
        if number.rank != rank || !self.groups[worded].ordinals.is_empty() {
            0.0
        } else if number.inner_counters == family.counters_from(family.words.numbers_before_place) {
            SAME_PLACE
        } else {
            worth(SAME_PLACE / 2.0, number.ends_word)
        }
    }
}

fn worth(weight: f32, holds: bool) -> f32 {
    if holds { weight } else { 0.0 }
}

fn for_or_against(weight: f32, agrees: bool) -> f32 {
    if agrees { weight } else { -weight }
}
