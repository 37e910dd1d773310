//! Pairs source modules with target modules, in rounds. Each round takes the pairs that beat all their rivals by a
//! margin; that removes rivals and adds neighbours for the next.

use std::cmp::Reverse;

use foldhash::{HashMap, HashSet};

use super::contest::{Candidate, Contest, Doubt, MARGIN};
use super::groups::{self, Family, Group, Ordinal};
use super::modules::Module;
use super::tree::Trees;
use super::words::Place;

const NEIGHBOURS: f32 = 2.5;
const SAME_PLACE: f32 = 2.5;
const SAME_TURN: f32 = 4.0;
/// For groups of equal size; twice that for whole families.
const SAME_COUNT: f32 = 1.0;
const OTHER_BIAS: f32 = 2.5;
const REVERSED: f32 = 1.5;
/// Without a bias to show it, a transposition is believed only on the strength of words.
const UNPROVEN_TRANSPOSITION: f32 = 5.5;
/// Both lie in repeated blocks, or neither does.
const SAME_LEVEL: f32 = 3.5;
const MOST_ROUNDS: usize = 64;
/// Bounds the time that a round can take.
const MOST_CANDIDATE_MEMBERS: usize = 2_000_000;

pub struct Pairing {
    pub pairs: Vec<(usize, usize)>,
    pub doubts: Vec<Doubt>,
}

struct Side<'a> {
    modules: &'a [Module],
    families: Vec<Family>,
    is_free: Vec<bool>,
}

struct Pairer<'a> {
    sides: [Side<'a>; 2],
    trees: Trees,
    pairs: Vec<(usize, usize)>,
}

pub fn pair(sources: &[Module], targets: &[Module]) -> Pairing {
    let side = |modules| Side {
        modules,
        families: groups::families(modules),
        is_free: vec![true; <[Module]>::len(modules)],
    };
    let (source_side, target_side) = rayon::join(|| side(sources), || side(targets));
    let mut pairer = Pairer {
        sides: [source_side, target_side],
        trees: Trees::new(sources, targets),
        pairs: Vec::new(),
    };
    pairer.pair_equal_paths();
    let mut doubts = Vec::new();
    for _ in 0..MOST_ROUNDS {
        let before = pairer.pairs.len();
        doubts = pairer.round();
        if pairer.pairs.len() == before {
            break;
        }
    }
    Pairing {
        pairs: pairer.pairs,
        doubts,
    }
}

impl Pairer<'_> {
    fn link(&mut self, source: usize, target: usize) {
        (self.sides[0].is_free[source], self.sides[1].is_free[target]) = (false, false);
        self.trees.link(source, target);
        self.pairs.push((source, target));
    }

    /// An equal path proves nothing in a family whose numbers may have shifted: one with members left over that something
    /// on the other side could take.
    fn pair_equal_paths(&mut self) {
        let [sources, targets] = [0, 1].map(|side| self.sides[side].modules);
        let by_path: HashMap<&str, usize> = targets
            .iter()
            .map(|target| target.path.as_str())
            .zip(0..)
            .collect();
        let twin = |source: usize| {
            by_path
                .get(sources[source].path.as_str())
                .copied()
                .filter(|&target| sources[source].suits(&targets[target]))
        };
        let equal: Vec<_> = (0..sources.len())
            .filter_map(|source| Some((source, twin(source)?)))
            .collect();
        let (equal_sources, equal_targets): (HashSet<_>, HashSet<_>) =
            equal.iter().copied().unzip();
        let leftovers = |modules: &'_ [Module], equal: &HashSet<usize>| {
            (0..modules.len())
                .filter(|module| !equal.contains(module))
                .collect::<Vec<_>>()
        };
        let left = [
            (sources, leftovers(sources, &equal_sources)),
            (targets, leftovers(targets, &equal_targets)),
        ];
        let signatures = left.each_ref().map(|(modules, left)| {
            left.iter()
                .map(|&module| modules[module].signature)
                .collect::<HashSet<_>>()
        });
        let mut shifted = HashSet::default();
        for ((modules, left), other) in left.iter().zip(signatures.iter().rev()) {
            let contested = left
                .iter()
                .map(|&module| &modules[module])
                .filter(|module| other.contains(&module.signature));
            shifted.extend(contested.map(|module| (&module.name.template, module.kind)));
        }
        for (source, target) in equal {
            if !shifted.contains(&(&sources[source].name.template, sources[source].kind))
                && self.sides[1].is_free[target]
            {
                self.link(source, target);
            }
        }
    }

    /// Pairs what is clear, and returns what is not.
    fn round(&mut self) -> Vec<Doubt> {
        let groups = [0, 1].map(|side| {
            let Side {
                modules,
                families,
                is_free,
            } = &self.sides[side];
            families
                .iter()
                .map(|family| family.groups(modules, is_free, side == 0))
                .collect::<Vec<_>>()
        });
        let Some(candidates) = self.candidates(&groups) else {
            return Vec::new();
        };
        let contest = Contest::new(
            &candidates,
            self.sides.each_ref().map(|side| side.modules.len()),
        );
        let mut winners = contest.winners();
        // Long runs of varied shapes are the surest, and decide which blocks belong together.
        winners.sort_by_cached_key(|winner| {
            Reverse((
                winner.members[0].len(),
                self.distinct_shapes(winner.members[0]),
            ))
        });
        for Candidate { members, .. } in winners {
            let is_free = (0..2).all(|side| {
                members[side]
                    .iter()
                    .all(|&module| self.sides[side].is_free[module])
            });
            if is_free && !self.are_apart(*members) {
                members[0]
                    .iter()
                    .zip(members[1])
                    .for_each(|(&source, &target)| self.link(source, target));
            }
        }
        contest.doubts()
    }

    fn distinct_shapes(&self, sources: &[usize]) -> usize {
        sources
            .iter()
            .map(|&source| self.sides[0].modules[source].signature)
            .collect::<HashSet<_>>()
            .len()
    }

    /// Whether a pairing would part siblings, or cross blocks that are paired otherwise, without shapes that prove it.
    fn are_apart(&self, [sources, targets]: [&[usize]; 2]) -> bool {
        let mut sample = sources
            .iter()
            .zip(targets)
            .step_by(sources.len().div_ceil(64));
        sample
            .clone()
            .any(|(&source, &target)| self.trees.would_tear_siblings(source, target))
            || sample.any(|(&source, &target)| self.trees.are_apart(source, target))
                && (sources.len() == 1 || self.distinct_shapes(sources) < sources.len())
    }

    /// For each pair of families, its largest groups that suit each other. `None` if there are too many.
    fn candidates<'a>(&self, groups: &'a [Vec<Vec<Group>>; 2]) -> Option<Vec<Candidate<'a>>> {
        let [sources, targets] = &self.sides;
        let mut surplus = HashMap::<u64, isize>::default();
        for (side, sign) in self.sides.iter().zip([1, -1]) {
            side.modules
                .iter()
                .zip(&side.is_free)
                .filter(|(_, is_free)| **is_free)
                .for_each(|(module, _)| *surplus.entry(module.signature).or_default() += sign);
        }
        let (mut candidates, mut budget) = (Vec::new(), MOST_CANDIDATE_MEMBERS);
        for (source, target) in groups::comparable(
            self.sides
                .each_ref()
                .map(|side| (side.modules, &side.families[..], &side.is_free[..])),
        ) {
            let families = [&sources.families[source], &targets.families[target]];
            let likeness = families[0].words.likeness(&families[1].words);
            let mut by_size: Vec<_> = groups[0][source].iter().collect();
            by_size.sort_by_key(|group| Reverse(group.members.len()));
            for same_size in by_size.chunk_by(|a, b| a.members.len() == b.members.len()) {
                let before = candidates.len();
                for pair in same_size.iter().flat_map(|&own| {
                    groups[1][target]
                        .iter()
                        .filter(move |other| other.shapes == own.shapes)
                        .map(move |other| [own, other])
                }) {
                    budget = budget.checked_sub(pair[0].members.len())?;
                    let is_balanced = surplus[&sources.modules[pair[0].members[0]].signature] == 0;
                    candidates.extend(self.judge(families, pair, likeness, is_balanced));
                }
                if candidates.len() > before {
                    break;
                }
            }
        }
        Some(candidates)
    }

    fn judge<'a>(
        &self,
        families: [&Family; 2],
        groups: [&'a Group; 2],
        likeness: f32,
        is_balanced: bool,
    ) -> Option<Candidate<'a>> {
        let members = groups.map(|group| &group.members[..]);
        let modules = || {
            members[0].iter().zip(members[1]).map(|(&source, &target)| {
                (
                    &self.sides[0].modules[source],
                    &self.sides[1].modules[target],
                )
            })
        };
        if members[0].len() != members[1].len()
            || !modules().all(|(source, target)| source.suits(target))
            || self.are_apart(members)
        {
            return None;
        }
        let last = members[0].len() - 1;
        let neighbours =
            [0, last].map(|end| self.trees.agreement(members[0][end], members[1][end]));
        let is_whole = (0..2).all(|side| members[side].len() == families[side].members.len());
        let order = order_evidence(families, groups, is_balanced);
        let when = |condition: bool, weight: f32| if condition { weight } else { 0.0 };
        let score = likeness
            + order
            + NEIGHBOURS * (neighbours[0] + neighbours[1]) / 2.0
            + when(last > 0, SAME_COUNT + when(is_whole, SAME_COUNT))
            - when(groups[0].is_reversed, REVERSED)
            - when(
                modules()
                    .any(|(source, target)| source.bias_len.is_some() != target.bias_len.is_some()),
                OTHER_BIAS,
            )
            - when(
                modules().any(|(source, target)| {
                    source.shape != target.shape && source.bias_len.and(target.bias_len).is_none()
                }),
                UNPROVEN_TRANSPOSITION,
            );
        // Blocks of unequal number pair up only by their indices.
        let is_unordered =
            !is_balanced && order == 0.0 && groups.iter().any(|group| !group.ordinals.is_empty());
        let [own_level, other_level] =
            [0, 1].map(|side| families[side].is_in_blocks(self.sides[side].modules));
        Some(Candidate {
            members,
            score: score + when(own_level == other_level, SAME_LEVEL),
            is_of_vectors: self.sides[0].modules[members[0][0]].shape.len() < 2,
            is_plausible: score >= 0.0,
            is_credible: (is_balanced || likeness + order > MARGIN)
                && likeness + order.max(0.0) >= 0.0
                && !is_unordered,
        })
    }
}

/// What the two groups' places among their peers say.
fn order_evidence(families: [&Family; 2], groups: [&Group; 2], is_balanced: bool) -> f32 {
    let sign = |agrees: bool| if agrees { 1.0 } else { -1.0 };
    let [own, other] = groups.map(|group| &group.ordinals[..]);
    let only = |ordinals: &[Ordinal]| {
        if let [ordinal] = ordinals {
            Some(*ordinal)
        } else {
            None
        }
    };
    let turns = (families[0].turn, families[1].turn);
    if let (Some(a), Some(b)) = (turns.0.or(only(own)), turns.1.or(only(other)))
        && turns != (None, None)
        && (a.count, a.inner) == (b.count, b.inner)
        && (turns.0.and(turns.1).is_none() || own.is_empty() && other.is_empty())
    {
        return SAME_TURN * sign(a.rank == b.rank);
    }
    if !own.is_empty() && own.len() == other.len() {
        let pairs = || own.iter().zip(other);
        let is_comparable = |(a, b): (&Ordinal, &Ordinal)| {
            a.inner == b.inner
                && (a.count == b.count || !is_balanced && a.index.and(b.index).is_some())
        };
        return if pairs().all(is_comparable) {
            SAME_PLACE * sign(pairs().all(|(a, b)| a.rank == b.rank))
        } else {
            0.0
        };
    }
    // A word stands best for a number at the same depth among the counters.
    let weigh = |side: usize, place: Place| {
        let inner = families[side].counters_from(families[side].words.numbers_before_place);
        let rank = |ordinal: &Ordinal| {
            if let Place::Nth(rank) = place {
                rank
            } else {
                ordinal.count - 1
            }
        };
        match only(&groups[1 - side].ordinals)
            .filter(|ordinal| groups[side].ordinals.is_empty() && ordinal.rank == rank(ordinal))
        {
            Some(ordinal) if ordinal.inner == inner => SAME_PLACE,
            Some(ordinal) if ordinal.ends_word => SAME_PLACE / 2.0,
            _ => 0.0,
        }
    };
    match families.map(|family| family.words.place) {
        [Some(a), Some(b)] if a == b => SAME_PLACE,
        [Some(place), None] => weigh(0, place),
        [None, Some(place)] => weigh(1, place),
        _ => 0.0,
    }
}
