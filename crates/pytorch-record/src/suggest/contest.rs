//! Decides among candidates that want the same modules.

use foldhash::HashSet;
use smallvec::SmallVec;

use crate::text;

/// By how much a pair must beat its rivals. A shared word is worth 2 or 3.
pub const MARGIN: f32 = 1.0;
const CLEAR_LEADS: [f32; 3] = [f32::INFINITY, 5.0, 2.5];

/// A source group and a target group with the same shapes in the same order.
pub struct Candidate<'a> {
    pub members: [&'a [usize]; 2],
    pub score: f32,
    pub is_of_vectors: bool,
    /// Whether no more speaks against it than for it.
    pub is_plausible: bool,
    /// Whether anything but elimination speaks for it, or the two sides have equally many of its shape.
    pub is_credible: bool,
}

/// Target modules, and the lists of sources that could each fill them.
pub struct Doubt {
    pub targets: Vec<usize>,
    pub candidates: Vec<Vec<usize>>,
}

pub struct Contest<'a> {
    candidates: &'a [Candidate<'a>],
    /// For each side and module, the candidates that want it.
    suitors: [Vec<SmallVec<[usize; 4]>>; 2],
}

impl<'a> Contest<'a> {
    pub fn new(candidates: &'a [Candidate<'a>], module_counts: [usize; 2]) -> Self {
        let mut suitors = module_counts.map(|count| vec![SmallVec::new(); count]);
        for (number, candidate) in candidates.iter().enumerate() {
            (0..2).for_each(|side| {
                candidate.members[side]
                    .iter()
                    .for_each(|&module| suitors[side][module].push(number))
            });
        }
        Self {
            candidates,
            suitors,
        }
    }

    /// Only the clearest, so that the closer calls can learn from them in the next round.
    pub fn winners(&self) -> Vec<&'a Candidate<'a>> {
        let winners = (0..self.candidates.len()).filter(|&number| self.is_won_by(number));
        let mut winners: Vec<_> = winners
            .map(|number| (&self.candidates[number], self.lead(number)))
            .collect();
        // Norms are all alike, so they wait to follow the layers beside them.
        if winners.iter().any(|winner| !winner.0.is_of_vectors) {
            winners.retain(|winner| !winner.0.is_of_vectors);
        }
        let bar = CLEAR_LEADS
            .into_iter()
            .find(|&bar| winners.iter().any(|winner| winner.1 >= bar));
        winners
            .into_iter()
            .filter(|winner| bar.is_none_or(|bar| winner.1 >= bar))
            .map(|winner| winner.0)
            .collect()
    }

    /// The other candidates that want one of its modules on `side`.
    fn opponents(&self, number: usize, side: usize) -> impl Iterator<Item = &Candidate<'_>> {
        let suitors = self.candidates[number].members[side]
            .iter()
            .flat_map(move |&module| &self.suitors[side][module]);
        suitors
            .filter(move |&&other| other != number)
            .map(|&other| &self.candidates[other])
    }

    /// The opponents that are not clearly worse.
    fn rivals(&self, number: usize, side: usize) -> impl Iterator<Item = &Candidate<'_>> {
        let own = &self.candidates[number];
        self.opponents(number, side)
            .filter(|other| other.score > own.score - MARGIN)
    }

    /// By how much it beats its best opponent.
    fn lead(&self, number: usize) -> f32 {
        let opponents = (0..2).flat_map(|side| self.opponents(number, side));
        opponents
            .map(|other| self.candidates[number].score - other.score)
            .fold(f32::INFINITY, f32::min)
    }

    /// It wins if it has no rivals on one side, and those on the other can do as well without it.
    fn is_won_by(&self, number: usize) -> bool {
        let own = &self.candidates[number];
        let can_yield = |rival: &Candidate<'_>, side: usize| {
            let mut alternatives = self.suitors[1 - side][rival.members[1 - side][0]]
                .iter()
                .map(|&other| &self.candidates[other]);
            rival.score < own.score + MARGIN
                && alternatives.any(|other| {
                    other.score >= rival.score - MARGIN / 4.0
                        && !own.members[side].contains(&other.members[side][0])
                })
        };
        let is_clear = |side: usize| {
            self.rivals(number, 1 - side).next().is_none()
                && self
                    .rivals(number, side)
                    .all(|rival| can_yield(rival, side))
        };
        own.is_credible && own.is_plausible && (is_clear(0) || is_clear(1))
    }

    pub fn doubts(&self) -> Vec<Doubt> {
        let mut plausible: Vec<_> = self
            .candidates
            .iter()
            .filter(|candidate| candidate.is_plausible)
            .collect();
        plausible.sort_by(|a, b| {
            (b.members[0].len(), b.score)
                .partial_cmp(&(a.members[0].len(), a.score))
                .unwrap_or(std::cmp::Ordering::Equal)
        });
        let mut asked = HashSet::default();
        let mut doubts = Vec::new();
        for group in text::group_by(plausible, |candidate| candidate.members[1]) {
            let targets = group[0].members[1];
            if targets.iter().all(|target| !asked.contains(target)) {
                asked.extend(targets.iter().copied());
                let close = group
                    .iter()
                    .take(6)
                    .filter(|candidate| candidate.score > group[0].score - 2.0 * MARGIN);
                doubts.push(Doubt {
                    targets: targets.into(),
                    candidates: close.map(|candidate| candidate.members[0].into()).collect(),
                });
            }
        }
        doubts
    }
}
