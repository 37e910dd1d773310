//! Decides among candidates that want the same modules.

use foldhash::HashSet;
use smallvec::SmallVec;

use crate::suggest::sides::{Both, SIDES, Side};
use crate::text;

/// By how much a candidate must beat its rivals. A shared word is worth 2 or 3.
pub const MARGIN: f32 = 1.0;
/// A round takes only the winners that reach the highest of these leads that any reaches.
const CLEAR_LEADS: [f32; 3] = [f32::INFINITY, 5.0, 2.5];
const MOST_ANSWERS: usize = 6;

/// A source group and a target group with the same shapes in the same order.
pub struct Candidate<'a> {
    pub members: Both<&'a [usize]>,
    pub score: f32,
    pub is_of_vectors: bool,
    /// Whether no more speaks against it than for it.
    pub is_plausible: bool,
    /// Whether anything but elimination speaks for it, or both sides have as many of its shape.
    pub is_credible: bool,
}

/// Target modules, and the lists of sources that could each fill them.
pub struct Doubt {
    pub targets: Vec<usize>,
    pub candidates: Vec<Vec<usize>>,
}

pub struct Contest<'a> {
    candidates: &'a [Candidate<'a>],
    /// For each module, the candidates that want it.
    suitors: Both<Vec<SmallVec<[usize; 4]>>>,
}

struct Winner<'a> {
    candidate: &'a Candidate<'a>,
    /// By how much it beats its best opponent.
    lead: f32,
}

impl<'a> Contest<'a> {
    pub fn new(candidates: &'a [Candidate<'a>], module_counts: Both<usize>) -> Self {
        let mut suitors = module_counts.map(|count| vec![SmallVec::new(); count]);
        for (number, candidate) in candidates.iter().enumerate() {
            for side in SIDES {
                for &module in candidate.members[side] {
                    suitors[side][module].push(number);
                }
            }
        }
        Self {
            candidates,
            suitors,
        }
    }

    /// Only the clearest, so that the closer calls can learn from them in the next round.
    pub fn winners(&self) -> Vec<&'a Candidate<'a>> {
        let winner = |number| Winner {
            candidate: &self.candidates[number],
            lead: self.lead(number),
        };
        let mut winners: Vec<_> = (0..self.candidates.len())
            .filter(|&number| self.is_won_by(number))
            .map(winner)
            .collect();
        // Norms are all alike, so they wait to follow the layers beside them.
        if winners.iter().any(|winner| !winner.candidate.is_of_vectors) {
            winners.retain(|winner| !winner.candidate.is_of_vectors);
        }
        let is_reached = |&bar: &f32| winners.iter().any(|winner| winner.lead >= bar);
        if let Some(bar) = CLEAR_LEADS.into_iter().find(is_reached) {
            winners.retain(|winner| winner.lead >= bar);
        }
        winners.into_iter().map(|winner| winner.candidate).collect()
    }

    /// The other candidates that want one of its modules on `side`.
    fn opponents(&self, number: usize, side: Side) -> impl Iterator<Item = &Candidate<'_>> {
        let modules = self.candidates[number].members[side].iter();
        let suitors = modules.flat_map(move |&module| &self.suitors[side][module]);
        suitors
            .filter(move |&&other| other != number)
            .map(|&other| &self.candidates[other])
    }

    /// The opponents that are not clearly worse.
    fn rivals(&self, number: usize, side: Side) -> impl Iterator<Item = &Candidate<'_>> {
        let score = self.candidates[number].score;
        self.opponents(number, side)
            .filter(move |other| other.score > score - MARGIN)
    }

    fn lead(&self, number: usize) -> f32 {
        let opponents = SIDES
            .into_iter()
            .flat_map(|side| self.opponents(number, side));
        let best = opponents
            .map(|other| other.score)
            .fold(f32::NEG_INFINITY, f32::max);
        self.candidates[number].score - best
    }

    /// It wins if it has no rivals on one side, and those on the other can do as well without it.
    fn is_won_by(&self, number: usize) -> bool {
        let own = &self.candidates[number];
        let is_clear = |side: Side| {
            self.rivals(number, side.other()).next().is_none()
                && self
                    .rivals(number, side)
                    .all(|rival| self.can_yield(rival, own, side))
        };
        own.is_credible && own.is_plausible && SIDES.into_iter().any(is_clear)
    }

    /// Whether `rival` has about as good a use for its other modules as those it contests on
    /// `side`.
    fn can_yield(&self, rival: &Candidate<'_>, own: &Candidate<'_>, side: Side) -> bool {
        let uncontested = rival.members[side.other()][0];
        let mut alternatives = self.suitors[side.other()][uncontested]
            .iter()
            .map(|&other| &self.candidates[other]);
        let is_as_good = |other: &Candidate<'_>| {
            other.score >= rival.score - MARGIN / 4.0
                && !own.members[side].contains(&other.members[side][0])
        };
        rival.score < own.score + MARGIN && alternatives.any(is_as_good)
    }

    /// One for each group of targets, the largest groups first.
    pub fn doubts(&self) -> Vec<Doubt> {
        let mut plausible: Vec<_> = self
            .candidates
            .iter()
            .filter(|candidate| candidate.is_plausible)
            .collect();
        let size = |candidate: &Candidate<'_>| candidate.members.source.len();
        plausible.sort_by(|a, b| size(b).cmp(&size(a)).then(b.score.total_cmp(&a.score)));
        let mut asked = HashSet::default();
        let mut doubts = Vec::new();
        for group in text::group_by(plausible, |candidate| candidate.members.target) {
            let best = group[0];
            if best
                .members
                .target
                .iter()
                .any(|target| asked.contains(target))
            {
                continue;
            }
            asked.extend(best.members.target.iter().copied());
            let close = group
                .iter()
                .take(MOST_ANSWERS)
                .filter(|other| other.score > best.score - 2.0 * MARGIN);
            doubts.push(Doubt {
                targets: best.members.target.into(),
                candidates: close
                    .map(|candidate| candidate.members.source.into())
                    .collect(),
            });
        }
        doubts
    }
}
