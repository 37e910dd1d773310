//! The ways to cut a family into groups that could be paired whole.

use std::cmp::Reverse;
use std::hash::{BuildHasher, Hasher};

use foldhash::HashSet;
use smallvec::SmallVec;

use super::families::{Family, Ordinal};
use crate::key::Numbered;
use crate::suggest::modules::Module;
use crate::text;

/// A number that takes more values than this is a counter, never a name.
const MOST_GROUPS: usize = 128;
/// Only the innermost numbers are tried as names.
const MOST_NAMING_NUMBERS: usize = 4;

pub struct Group {
    pub members: Vec<usize>,
    /// For each number that the members share and the rest of the family does not, its rank there.
    pub ordinals: Vec<Ordinal>,
    /// A hash of the members' signatures, in order.
    pub shapes: u64,
    pub is_reversed: bool,
}

/// The free members as one group, cut by every few of their numbers, and cut by shape.
pub fn of_family(family: &Family<'_>, modules: &[Module], is_free: &[bool]) -> Vec<Group> {
    let free = || {
        family
            .members
            .iter()
            .copied()
            .filter(|&module| is_free[module])
    };
    let mut groups = Vec::new();
    for places in naming_numbers(family) {
        let names = |&module: &usize| -> SmallVec<[u32; 4]> {
            places
                .iter()
                .map(|&place| modules[module].name.numbers[place])
                .collect()
        };
        for members in text::group_by(free(), names) {
            let ordinals = places
                .iter()
                .filter_map(|&place| family.ordinal(&modules[members[0]], place))
                .collect();
            groups.push(Group::new(modules, members, ordinals));
        }
    }
    let by_shape = text::group_by(free(), |&module| {
        (modules[module].signature, modules[module].bias_len)
    });
    groups.extend(
        by_shape
            .into_iter()
            .take(MOST_GROUPS)
            .map(|members| Group::new(modules, members, Vec::new())),
    );

    let mut seen = HashSet::default();
    groups.retain(|Group { members, .. }| {
        seen.insert([members[0], members[members.len() - 1], members.len()])
    });
    groups
}

/// Adds each group with its outermost counter running backwards, as some autoencoders' decoders do.
pub fn add_reversals(groups: &mut Vec<Group>, family: &Family<'_>, modules: &[Module]) {
    let is_in_blocks = family.template().contains(Numbered::BLOCK_INDEX);
    let Some(outermost) = varying_numbers(family).next().filter(|_| is_in_blocks) else {
        return;
    };
    let reverse = |group: &Group| {
        let mut members = group.members.clone();
        members.sort_by_key(|&module| Reverse(modules[module].name.numbers[outermost]));
        let reversed = Group {
            is_reversed: true,
            ..Group::new(modules, members, group.ordinals.clone())
        };
        (reversed.shapes != group.shapes).then_some(reversed)
    };
    let reversed: Vec<_> = groups.iter().filter_map(reverse).collect();
    groups.extend(reversed);
}

fn varying_numbers(family: &Family<'_>) -> impl Iterator<Item = usize> {
    (0..family.values.len()).filter(|&place| family.values[place].len() > 1)
}

/// Every set of the family's numbers that could be names rather than counters.
fn naming_numbers(family: &Family<'_>) -> Vec<Vec<usize>> {
    let too_far_out = varying_numbers(family)
        .count()
        .saturating_sub(MOST_NAMING_NUMBERS);
    let mut sets = vec![Vec::new()];
    for place in varying_numbers(family).skip(too_far_out) {
        let with_it: Vec<_> = sets
            .iter()
            .map(|set| [set, &[place][..]].concat())
            .collect();
        sets.extend(with_it);
    }
    let groups_made = |set: &[usize]| {
        set.iter()
            .map(|&place| family.values[place].len())
            .fold(1, usize::saturating_mul)
    };
    sets.retain(|set| groups_made(set) <= MOST_GROUPS);
    sets
}

impl Group {
    fn new(modules: &[Module], members: Vec<usize>, ordinals: Vec<Ordinal>) -> Self {
        let mut hasher = foldhash::quality::FixedState::default().build_hasher();
        for &module in &members {
            hasher.write_u64(modules[module].signature);
        }
        Self {
            members,
            ordinals,
            shapes: hasher.finish(),
            is_reversed: false,
        }
    }

    pub fn only_ordinal(&self) -> Option<Ordinal> {
        match self.ordinals[..] {
            [only] => Some(only),
            _ => None,
        }
    }
}
