//! Modules folded into families by their numbers, and the ways to cut a family into groups that could be paired whole.

use std::hash::{BuildHasher, Hasher};

use foldhash::{HashMap, HashSet};

use super::modules::Module;
use super::words::Words;
use crate::key::{Key, Numbered};
use crate::text;

/// A number that takes more values than this is a counter, never a name.
const MOST_GROUPS: usize = 128;
/// Only the innermost numbers are tried as names.
const MOST_NAMING_NUMBERS: usize = 4;

/// Modules of one kind whose names differ only in their numbers.
pub struct Family {
    /// In the order of their numbers.
    pub members: Vec<usize>,
    pub words: Words,
    /// For a norm: its turn among those of its block, if all their names tell.
    pub turn: Option<Ordinal>,
    /// For each number, the values that it takes.
    values: Vec<Vec<u32>>,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Ordinal {
    pub rank: usize,
    pub count: usize,
    /// The number itself, if the family counts from 0 without gaps.
    pub index: Option<u32>,
    /// How many counters run inside this one.
    pub inner: usize,
    /// Whether it ends a word, as in `conv1`, and so is more a name than an index.
    pub ends_word: bool,
}

pub struct Group {
    pub members: Vec<usize>,
    /// For each number that the members share and the rest of the family does not, its rank there.
    pub ordinals: Vec<Ordinal>,
    /// A hash of the members' signatures, in order.
    pub shapes: u64,
    pub is_reversed: bool,
}

pub fn families(modules: &[Module]) -> Vec<Family> {
    let by_name = text::group_by(0..modules.len(), |&module| {
        (&modules[module].name.template, modules[module].kind)
    });
    let family = |mut members: Vec<usize>| {
        members.sort_by_key(|&module| &modules[module].name.numbers);
        let name = &modules[members[0]].name;
        let values = |place: usize| {
            let mut values: Vec<_> = members
                .iter()
                .map(|&module| modules[module].name.numbers[place])
                .collect();
            values.sort_unstable();
            values.dedup();
            values
        };
        let words = Words::of_module(
            &name.fill(str::to_owned, |place| name.numbers[place].to_string()),
            modules[members[0]].shape.len() == 2,
        );
        Family {
            values: (0..name.numbers.len()).map(values).collect(),
            words,
            turn: None,
            members,
        }
    };
    let mut families: Vec<_> = by_name.into_iter().map(family).collect();
    read_neighbours(modules, &mut families);
    families
}

/// Some words mean one thing or another by what else their block holds.
fn read_neighbours(modules: &[Module], families: &mut [Family]) {
    let first = |family: &Family| &modules[family.members[0]];
    let parent = |family: &Family| {
        (
            Key(&first(family).name.template).parent().0,
            first(family).signature,
        )
    };
    let gated: HashSet<_> = families
        .iter()
        .filter(|family| family.words.has("gate"))
        .map(parent)
        .collect();
    // Beside a gate, `up` is not the first of two layers, and another model's `inner` may be either.
    for family in families
        .iter_mut()
        .filter(|family| family.words.has("up") && gated.contains(&parent(family)))
    {
        family.words.replace("up", "gated up");
        family.words.place = None;
    }
    let block = |family: &Family| {
        let template = first(family).name.template.as_str();
        template
            .rfind(".\0.")
            .map_or(Key(template).parent().0, |at| &template[..at])
    };
    let norms = families
        .iter_mut()
        .filter(|family| first(family).shape.len() == 1 && family.words.is_block_norm());
    for mut norms in text::group_by(norms, |family| block(family)) {
        let all = norms.len();
        norms.retain(|family| family.words.norm_time().is_some());
        norms.sort_by_key(|family| family.words.norm_time());
        let times: Vec<_> = norms
            .iter()
            .filter_map(|family| family.words.norm_time())
            .collect();
        if times.len() < 2 || times.windows(2).any(|pair| pair[0] == pair[1]) {
            continue;
        }
        for (rank, family) in norms.iter_mut().enumerate() {
            family.turn = (times.len() == all).then_some(Ordinal {
                rank,
                count: all,
                index: None,
                inner: 0,
                ends_word: false,
            });
            // Of two norms, the one after attention is the feed-forward's.
            if matches!(times[..], [0..=10, 11..=u8::MAX])
                && all < 4
                && first(family).name.template.contains(".\0.")
            {
                family.words.set_sublayer(rank == 0);
            }
        }
    }
}

impl Family {
    /// The free members as one group, and cut by shape and by every few of their numbers. With `reversals`, also with the
    /// outermost counter running backwards, as the decoders of some autoencoders have it.
    pub fn groups(&self, modules: &[Module], is_free: &[bool], reversals: bool) -> Vec<Group> {
        let free: Vec<_> = self
            .members
            .iter()
            .copied()
            .filter(|&module| is_free[module])
            .collect();
        let varying: Vec<_> = (0..self.values.len())
            .filter(|&place| self.values[place].len() > 1)
            .collect();
        let naming = &varying[varying.len().saturating_sub(MOST_NAMING_NUMBERS)..];
        let mut groups = Vec::new();
        for subset in 0..1usize << naming.len() {
            let places: Vec<_> = naming
                .iter()
                .enumerate()
                .filter(|(bit, _)| subset >> bit & 1 == 1)
                .map(|(_, &place)| place)
                .collect();
            if places
                .iter()
                .map(|&place| self.values[place].len())
                .fold(1, usize::saturating_mul)
                > MOST_GROUPS
            {
                continue;
            }
            let shared = |&module: &usize| {
                places
                    .iter()
                    .map(|&place| modules[module].name.numbers[place])
                    .collect::<smallvec::SmallVec<[u32; 4]>>()
            };
            for members in text::group_by(free.iter().copied(), shared) {
                let ordinals = places
                    .iter()
                    .filter_map(|&place| self.ordinal(&modules[members[0]].name, place))
                    .collect();
                groups.push(Group::new(modules, members, ordinals));
            }
        }
        let by_shape = text::group_by(free.iter().copied(), |&module| {
            (modules[module].signature, modules[module].bias_len)
        });
        groups.extend(
            by_shape
                .into_iter()
                .take(MOST_GROUPS)
                .map(|members| Group::new(modules, members, Vec::new())),
        );
        let mut seen = HashSet::default();
        groups.retain(|group| {
            seen.insert((
                group.members[0],
                group.members[group.members.len() - 1],
                group.members.len(),
            ))
        });
        let reverse = |group: &Group| {
            let (outermost, mut members) = (
                *varying.first().filter(|_| reversals)?,
                group.members.clone(),
            );
            members
                .sort_by_key(|&module| std::cmp::Reverse(modules[module].name.numbers[outermost]));
            let reversed = Group {
                is_reversed: true,
                ..Group::new(modules, members, group.ordinals.clone())
            };
            (reversed.shapes != group.shapes
                && modules[group.members[0]].name.template.contains(".\0."))
            .then_some(reversed)
        };
        let reversed: Vec<_> = groups.iter().filter_map(reverse).collect();
        groups.extend(reversed);
        groups
    }

    /// Whether its members lie in repeated blocks, rather than once in the model or side by side in a list.
    pub fn is_in_blocks(&self, modules: &[Module]) -> bool {
        let holes = modules[self.members[0]]
            .name
            .template
            .rsplit_once('.')
            .map_or(0, |(parent, _)| parent.matches(Numbered::HOLE).count());
        self.counters_from(0) > self.counters_from(holes)
    }

    /// How many of its numbers vary, from number `place` on.
    pub fn counters_from(&self, place: usize) -> usize {
        self.values
            .iter()
            .skip(place)
            .filter(|values| values.len() > 1)
            .count()
    }

    fn ordinal(&self, name: &Numbered, place: usize) -> Option<Ordinal> {
        let values = &self.values[place];
        // Llama's w1, w2 and w3 are not numbered in the order that they run.
        let before = name.template.split(Numbered::HOLE).nth(place)?;
        let is_counted = values[values.len() - 1] as usize == values.len() - 1;
        let rank = values
            .binary_search(&name.numbers[place])
            .ok()
            .filter(|_| Key(before).leaf() != "w" || values.len() < 3)?;
        Some(Ordinal {
            rank,
            count: values.len(),
            index: is_counted.then_some(name.numbers[place]),
            inner: self.counters_from(place + 1),
            ends_word: !Key(before).leaf().is_empty(),
        })
    }
}

impl Group {
    fn new(modules: &[Module], members: Vec<usize>, ordinals: Vec<Ordinal>) -> Self {
        let mut hasher = foldhash::quality::FixedState::default().build_hasher();
        members
            .iter()
            .for_each(|&module| hasher.write_u64(modules[module].signature));
        Self {
            members,
            ordinals,
            shapes: hasher.finish(),
            is_reversed: false,
        }
    }
}

/// The pairs of families that have a shape in common. Where those are too many, they must share a rare word too.
pub fn comparable(sides: [(&[Module], &[Family], &[bool]); 2]) -> Vec<(usize, usize)> {
    const MOST_PAIRS: usize = 10_000;
    const MOST_PAIRS_FOR_A_WORD: usize = 64;
    let mut by_signature = HashMap::<u64, [Vec<usize>; 2]>::default();
    for (side, (modules, families, is_free)) in sides.into_iter().enumerate() {
        for (number, family) in families.iter().enumerate() {
            for &module in family.members.iter().filter(|&&module| is_free[module]) {
                let list = &mut by_signature.entry(modules[module].signature).or_default()[side];
                list.extend((list.last() != Some(&number)).then_some(number));
            }
        }
    }
    let mut pairs = Vec::new();
    let mut add = |[sources, targets]: &[Vec<usize>; 2], limit| {
        let fits = sources.len() * targets.len() <= limit;
        pairs.extend(
            sources
                .iter()
                .filter(|_| fits)
                .flat_map(|&source| targets.iter().map(move |&target| (source, target))),
        );
        fits
    };
    for lists in by_signature.values() {
        if !add(lists, MOST_PAIRS) {
            let mut by_word = HashMap::<&str, [Vec<usize>; 2]>::default();
            for (side, family) in
                (0..2).flat_map(|side| lists[side].iter().map(move |&family| (side, family)))
            {
                sides[side].1[family]
                    .words
                    .ordinary
                    .iter()
                    .for_each(|word| by_word.entry(word).or_default()[side].push(family));
            }
            by_word
                .values()
                .for_each(|lists| _ = add(lists, MOST_PAIRS_FOR_A_WORD));
        }
    }
    pairs.sort_unstable();
    pairs.dedup();
    pairs
}
