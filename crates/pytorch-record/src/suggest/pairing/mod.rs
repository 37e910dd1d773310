//! Pairs source modules with target modules, in rounds. Each round takes the pairs that beat all
//! their rivals by a margin, which removes rivals and adds neighbours for the next.

mod contest;
mod evidence;
mod families;
mod groups;
mod tree;

use std::cmp::Reverse;

use foldhash::{HashMap, HashSet};

pub use contest::Doubt;

use self::contest::{Candidate, Contest};
use self::evidence::Case;
use self::families::Family;
use self::groups::Group;
use self::tree::Trees;
use super::modules::Module;
use super::sides::{Both, Pair, SIDES, Side};

const MOST_ROUNDS: usize = 64;
/// These bound the time that a round can take.
const MOST_CANDIDATE_MEMBERS: usize = 2_000_000;
const MOST_FAMILY_PAIRS_FOR_A_SHAPE: usize = 10_000;
const MOST_FAMILY_PAIRS_FOR_A_WORD: usize = 64;
const SAMPLED_MEMBERS: usize = 64;

pub struct Pairing {
    pub pairs: Vec<Pair>,
    pub doubts: Vec<Doubt>,
    /// For each module, whether it is left without a partner.
    pub is_free: Both<Vec<bool>>,
}

struct Pairer<'a> {
    modules: Both<&'a [Module]>,
    families: Both<Vec<Family<'a>>>,
    is_free: Both<Vec<bool>>,
    trees: Trees,
    pairs: Vec<Pair>,
}

/// `known` pairs are taken as they are. What finds no partner of its shape gets a second chance
/// without its axes of size 1.
pub fn pair(modules: Both<&[Module]>, known: &[Pair]) -> Pairing {
    let by_shape = Pairer::new(modules, known).run();
    let free = |side: Side| {
        (0..modules[side].len())
            .filter(|&module| by_shape.is_free[side][module])
            .collect::<Vec<_>>()
    };
    let free = Both::from_fn(free);
    let has_unit_axis = |side: Side| {
        free[side]
            .iter()
            .any(|&module| modules[side][module].shape.contains(&1))
    };
    if free.source.is_empty() || free.target.is_empty() || !SIDES.into_iter().any(has_unit_axis) {
        return by_shape;
    }
    let mut squeezed = modules.map(<[Module]>::to_vec);
    for side in SIDES {
        for &module in &free[side] {
            squeezed[side][module].drop_unit_axes();
        }
    }
    let second = Pairer::new(squeezed.as_ref().map(Vec::as_slice), &by_shape.pairs).run();
    let has_gained = second.pairs.len() > by_shape.pairs.len() || by_shape.doubts.is_empty();
    if has_gained { second } else { by_shape }
}

impl<'a> Pairer<'a> {
    fn new(modules: Both<&'a [Module]>, known: &[Pair]) -> Self {
        let (source, target) = rayon::join(
            || families::families(modules.source),
            || families::families(modules.target),
        );
        let mut pairer = Self {
            modules,
            families: Both { source, target },
            is_free: modules.map(|modules| vec![true; modules.len()]),
            trees: Trees::new(modules),
            pairs: Vec::new(),
        };
        known.iter().for_each(|&pair| pairer.link(pair));
        pairer
    }

    fn run(mut self) -> Pairing {
        self.pair_equal_paths();
        let mut doubts = Vec::new();
        for _ in 0..MOST_ROUNDS {
            let before = self.pairs.len();
            doubts = self.round();
            if self.pairs.len() == before {
                break;
            }
        }
        Pairing {
            pairs: self.pairs,
            doubts,
            is_free: self.is_free,
        }
    }

    fn link(&mut self, pair: Pair) {
        for side in SIDES {
            self.is_free[side][pair[side]] = false;
        }
        self.trees.link(pair);
        self.pairs.push(pair);
    }

    fn are_free(&self, pair: Pair) -> bool {
        SIDES.into_iter().all(|side| self.is_free[side][pair[side]])
    }

    fn suit(&self, pair: Pair) -> bool {
        self.modules.source[pair.source].suits(&self.modules.target[pair.target])
    }

    /// An equal path proves nothing in a family whose numbers may have shifted: one with members
    /// left over that something on the other side could take.
    fn pair_equal_paths(&mut self) {
        let modules = self.modules;
        let targets: HashMap<_, _> = modules
            .target
            .iter()
            .map(|target| target.path.as_str())
            .zip(0..)
            .collect();
        let twin = |source: usize| {
            Some(Pair {
                source,
                target: *targets.get(modules.source[source].path.as_str())?,
            })
        };
        let twins = (0..modules.source.len()).filter_map(twin);
        let equal: Vec<_> = twins
            .filter(|&pair| self.are_free(pair) && self.suit(pair))
            .collect();

        let leftovers = Both::from_fn(|side| {
            let mut is_left = self.is_free[side].clone();
            equal.iter().for_each(|pair| is_left[pair[side]] = false);
            (0..is_left.len())
                .filter(|&module| is_left[module])
                .map(|module| &modules[side][module])
                .collect::<Vec<_>>()
        });
        let mut shifted = HashSet::default();
        for side in SIDES {
            let takers: HashSet<_> = leftovers[side.other()]
                .iter()
                .map(|module| module.signature)
                .collect();
            let contested = leftovers[side]
                .iter()
                .filter(|module| takers.contains(&module.signature));
            shifted.extend(contested.map(|module| module.family_key()));
        }
        for pair in equal {
            if self.are_free(pair) && !shifted.contains(&modules.source[pair.source].family_key()) {
                self.link(pair);
            }
        }
    }

    /// Pairs what is clear, and returns what is not.
    fn round(&mut self) -> Vec<Doubt> {
        let groups = Both::from_fn(|side| {
            self.families[side]
                .iter()
                .map(|family| self.groups(side, family))
                .collect()
        });
        let Some(candidates) = self.candidates(&groups) else {
            return Vec::new();
        };
        let contest = Contest::new(&candidates, self.modules.map(<[Module]>::len));
        let mut winners = contest.winners();
        // Long runs of varied shapes are the surest, and decide which blocks belong together.
        winners.sort_by_cached_key(|winner| {
            Reverse([
                winner.members.source.len(),
                self.distinct_shapes(winner.members.source),
            ])
        });
        for &Candidate { members, .. } in winners {
            if members.pairs().all(|pair| self.are_free(pair))
                && !self.would_break_structure(members)
            {
                members.pairs().for_each(|pair| self.link(pair));
            }
        }
        contest.doubts()
    }

    /// The largest first, for a source.
    fn groups(&self, side: Side, family: &Family<'_>) -> Vec<Group> {
        let mut groups = groups::of_family(family, self.modules[side], &self.is_free[side]);
        if side == Side::Source {
            groups::add_reversals(&mut groups, family, self.modules[side]);
            groups.sort_by_key(|group| Reverse(group.members.len()));
        }
        groups
    }

    fn distinct_shapes(&self, sources: &[usize]) -> usize {
        let signatures = sources
            .iter()
            .map(|&source| self.modules.source[source].signature);
        signatures.collect::<HashSet<_>>().len()
    }

    /// Whether a pairing would part siblings, or cross blocks without shapes that prove it.
    fn would_break_structure(&self, members: Both<&[usize]>) -> bool {
        let count = members.source.len();
        let sample = || members.pairs().step_by(count.div_ceil(SAMPLED_MEMBERS));
        let shapes_prove_it = || count > 1 && self.distinct_shapes(members.source) == count;
        sample().any(|pair| self.trees.would_tear_siblings(pair))
            || (sample().any(|pair| self.trees.would_cross_blocks(pair)) && !shapes_prove_it())
    }

    /// For each pair of families, its largest groups that suit each other. `None` if too many.
    fn candidates<'g>(&self, groups: &'g Both<Vec<Vec<Group>>>) -> Option<Vec<Candidate<'g>>> {
        let free_counts = self.free_counts();
        let mut budget = MOST_CANDIDATE_MEMBERS;
        let mut candidates = Vec::new();
        for numbers in self.comparable_families() {
            let families = Both::from_fn(|side| &self.families[side][numbers[side]]);
            let likeness = families.source.words.likeness(&families.target.words);
            let before = candidates.len();
            for same_size in
                groups.source[numbers.source].chunk_by(|a, b| a.members.len() == b.members.len())
            {
                for groups in with_equal_shapes(same_size, &groups.target[numbers.target]) {
                    let members = groups.map(|group| &group.members[..]);
                    budget = budget.checked_sub(members.source.len())?;
                    if members.pairs().all(|pair| self.suit(pair))
                        && !self.would_break_structure(members)
                    {
                        let free = free_counts[&self.modules.source[members.source[0]].signature];
                        let case = Case {
                            modules: self.modules,
                            families,
                            groups,
                            likeness,
                            is_balanced: free.source == free.target,
                        };
                        candidates.push(case.weigh(&self.trees));
                    }
                }
                if candidates.len() > before {
                    break;
                }
            }
        }
        Some(candidates)
    }

    /// By signature.
    fn free_counts(&self) -> HashMap<u64, Both<usize>> {
        let mut counts = HashMap::<u64, Both<usize>>::default();
        for side in SIDES {
            for (module, &is_free) in self.modules[side].iter().zip(&self.is_free[side]) {
                counts.entry(module.signature).or_default()[side] += usize::from(is_free);
            }
        }
        counts
    }

    /// The pairs of families that have a shape in common. Where those are too many, they must
    /// share a rare word too.
    fn comparable_families(&self) -> Vec<Both<usize>> {
        let mut pairs = Vec::new();
        for of_shape in self.families_by_signature().values() {
            if of_shape.source.len() * of_shape.target.len() <= MOST_FAMILY_PAIRS_FOR_A_SHAPE {
                pairs.extend(each_with_each(of_shape));
                continue;
            }
            let mut by_word = HashMap::<&str, Both<Vec<usize>>>::default();
            for side in SIDES {
                for &family in &of_shape[side] {
                    for word in &self.families[side][family].words.unknown {
                        by_word.entry(word).or_default()[side].push(family);
                    }
                }
            }
            let rare = by_word.values().filter(|of_word| {
                of_word.source.len() * of_word.target.len() <= MOST_FAMILY_PAIRS_FOR_A_WORD
            });
            pairs.extend(rare.flat_map(each_with_each));
        }
        pairs.sort_unstable();
        pairs.dedup();
        pairs
    }

    fn families_by_signature(&self) -> HashMap<u64, Both<Vec<usize>>> {
        let mut by_signature = HashMap::<u64, Both<Vec<usize>>>::default();
        for side in SIDES {
            for (number, family) in self.families[side].iter().enumerate() {
                for &module in family
                    .members
                    .iter()
                    .filter(|&&module| self.is_free[side][module])
                {
                    let families = &mut by_signature
                        .entry(self.modules[side][module].signature)
                        .or_default()[side];
                    if families.last() != Some(&number) {
                        families.push(number);
                    }
                }
            }
        }
        by_signature
    }
}

fn each_with_each(lists: &Both<Vec<usize>>) -> impl Iterator<Item = Both<usize>> {
    lists.source.iter().flat_map(|&source| {
        lists
            .target
            .iter()
            .map(move |&target| Both { source, target })
    })
}

fn with_equal_shapes<'g>(
    sources: &'g [Group],
    targets: &'g [Group],
) -> impl Iterator<Item = Both<&'g Group>> {
    let all = sources
        .iter()
        .flat_map(move |source| targets.iter().map(move |target| Both { source, target }));
    all.filter(|Both { source, target }| {
        source.shapes == target.shapes && source.members.len() == target.members.len()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::suggest::modules::parse;

    /// The pairs as `source target`, sorted, and then a `?` for each doubt.
    fn check(source: &[&str], target: &[&str], expected: &[&str]) {
        let modules = Both { source, target }.map(parse);
        let pairing = pair(modules.as_ref().map(Vec::as_slice), &[]);
        let describe = |pair: &Pair| {
            format!(
                "{} {}",
                modules.source[pair.source].path, modules.target[pair.target].path
            )
        };
        let mut found: Vec<_> = pairing.pairs.iter().map(describe).collect();
        found.sort();
        found.extend(pairing.doubts.iter().map(|_| "?".into()));
        assert_eq!(found, expected);
    }

    #[test]
    fn a_shape_of_its_own_is_enough() {
        check(&["a 3x4", "b 5x6"], &["x 5x6", "y 3x4"], &["a y", "b x"]);
    }

    #[test]
    fn words_settle_equal_shapes() {
        check(
            &["wk 4x4", "wq 4x4"],
            &["query 4x4", "key 4x4"],
            &["wk key", "wq query"],
        );
    }

    #[test]
    fn numbers_pair_by_their_order() {
        check(
            &["net.0 4x4", "net.2 4x4"],
            &["fc1 4x4", "fc2 4x4"],
            &["net.0 fc1", "net.2 fc2"],
        );
    }

    #[test]
    fn a_norm_follows_the_layer_beside_it() {
        check(
            &["red.fc 3x4", "red.norm 4", "blue.fc 5x4", "blue.norm 4"],
            &["one.fc 5x4", "one.norm 4", "two.fc 3x4", "two.norm 4"],
            &[
                "blue.fc one.fc",
                "blue.norm one.norm",
                "red.fc two.fc",
                "red.norm two.norm",
            ],
        );
    }

    #[test]
    fn what_nothing_settles_stays_open() {
        check(
            &["red 4x4", "blue 4x4"],
            &["cat 4x4", "dog 4x4"],
            &["?", "?"],
        );
    }

    #[test]
    fn axes_of_size_one_are_passed_over_last() {
        check(&["mix 3x4x1x1"], &["fc 3x4"], &["mix fc"]);
        check(&["mix 3x4x1x1", "other 3x4"], &["fc 3x4"], &["other fc"]);
    }
}
