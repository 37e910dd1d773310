//! Turns a map from old keys to new ones into few, anchored, readable rules. Each starts as short
//! as it can be, and is lengthened until it catches no key that it is not meant for.

mod sketch;

use std::cmp::Reverse;

use foldhash::{HashMap, HashSet};
use regex::Regex;

pub use sketch::Rename;

use self::sketch::{Numbers, Sketch, sketches};
use crate::key::Key;
use crate::rewrite::Rule;
use crate::text;

/// Goes before each new key where renames would otherwise catch each other's results, as in a swap.
const MARKER: &str = "~";
/// Up to this many keys times rules, every key takes part in shaping the rules, else a sample.
const FULL_TRIAL: usize = 100_000;
/// More would be unreadable, and slow to apply.
const MOST_RULES: usize = 1000;
const MOST_KEYS_TIMES_RULES: usize = 20_000_000;

pub struct Move<'a> {
    pub from: &'a str,
    pub to: String,
}

/// Where each key may end.
pub struct Goal<'a> {
    moves: Vec<&'a Move<'a>>,
    destinations: HashMap<&'a str, &'a str>,
    keys: &'a [&'a str],
    /// The keys that the target reads.
    wanted: &'a HashSet<&'a str>,
}

/// Of rules that differ only in their numbers.
#[derive(Clone, Copy, PartialEq)]
enum Order {
    Ascending,
    Descending,
    /// Any, behind the [`MARKER`].
    Marked,
}

/// The keys that rules are tried on.
struct Trial<'a> {
    goal: &'a Goal<'a>,
    keys: Vec<&'a str>,
    /// The sketch that is meant for each.
    owners: HashMap<&'a str, usize>,
    regexes: HashMap<String, Regex>,
}

/// One rule, and the sketches that give it.
struct Merged {
    rename: Rename,
    sketches: Vec<usize>,
}

impl<'a> Goal<'a> {
    /// `keys` are all that there are. A move onto a key that stays is left out.
    pub fn new(moves: &'a [Move<'a>], keys: &'a [&'a str], wanted: &'a HashSet<&'a str>) -> Self {
        let mut destinations: HashMap<_, _> = moves
            .iter()
            .map(|step| (step.from, step.to.as_str()))
            .collect();
        let arrivals: HashMap<_, _> = moves
            .iter()
            .map(|step| (step.to.as_str(), step.from))
            .collect();
        let mut staying: Vec<_> = keys
            .iter()
            .copied()
            .filter(|key| !destinations.contains_key(key))
            .collect();
        while let Some(key) = staying.pop() {
            if let Some(&blocked) = arrivals.get(key)
                && destinations.remove(blocked).is_some()
            {
                staying.push(blocked);
            }
        }
        let moves = moves
            .iter()
            .filter(|step| destinations.contains_key(step.from))
            .collect();
        Self {
            moves,
            destinations,
            keys,
            wanted,
        }
    }

    pub fn move_count(&self) -> usize {
        self.moves.len()
    }

    /// A key without a move may go along with its neighbours, but not to or from a wanted key.
    pub fn accepts(&self, key: &str, renamed: &str) -> bool {
        match self.destinations.get(key) {
            Some(&destination) => renamed == destination,
            None => renamed == key || !(self.wanted.contains(renamed) || self.wanted.contains(key)),
        }
    }

    /// `None` if they would be too many. They may have been tried on a sample only.
    pub fn renames(&self) -> Option<Vec<Rename>> {
        let changes: Vec<_> = self
            .moves
            .iter()
            .copied()
            .filter(|step| step.from != step.to)
            .collect();
        // Where only some blocks of a family move, a rule for any number would take the others too.
        [Numbers::Captured, Numbers::SpeltOut]
            .into_iter()
            .find_map(|numbers| {
                let sketches = sketches(&changes, numbers);
                let mut trial = Trial::new(self, &sketches)?;
                let orders = [Order::Ascending, Order::Descending, Order::Marked];
                orders
                    .into_iter()
                    .find_map(|order| trial.refine(sketches.clone(), order))
            })
    }
}

/// Rules that name whole modules, so that they touch nothing else.
pub fn exact(moves: &[Move<'_>]) -> Vec<Rename> {
    let mut sketches = sketches(&moves.iter().collect::<Vec<_>>(), Numbers::Captured);
    for sketch in &mut sketches {
        sketch.unnamed = sketch.unnamed.min(1);
    }
    merge(&sketches, Order::Ascending)
        .into_iter()
        .map(|merged| merged.rename)
        .collect()
}

impl From<Rename> for Rule {
    fn from(Rename { pattern, to }: Rename) -> Self {
        Self::rename(pattern, to)
    }
}

impl<'a> Trial<'a> {
    fn new(goal: &'a Goal<'a>, sketches: &[Sketch<'a>]) -> Option<Self> {
        let rule_count = merge(sketches, Order::Ascending).len();
        let work = rule_count * goal.keys.len();
        if rule_count > MOST_RULES || work > MOST_KEYS_TIMES_RULES {
            return None;
        }
        let mut keys = goal.keys.to_vec();
        if work > FULL_TRIAL {
            keys.retain(|key| goal.destinations.get(key).is_none_or(|to| to == key));
            let staying = text::group_by(keys, |key| Key(key).template());
            let families = sketches.iter().map(|sketch| &sketch.keys).chain(&staying);
            keys = families
                .flat_map(|keys| [keys[0], keys[keys.len() - 1]])
                .collect();
        }
        let mut owners = HashMap::default();
        for (number, sketch) in sketches.iter().enumerate() {
            owners.extend(sketch.keys.iter().map(|&key| (key, number)));
        }
        Some(Self {
            goal,
            keys,
            owners,
            regexes: HashMap::default(),
        })
    }

    fn refine(&mut self, mut sketches: Vec<Sketch<'_>>, order: Order) -> Option<Vec<Rename>> {
        loop {
            let mut rules = merge(&sketches, order);
            if order == Order::Marked {
                rules
                    .iter_mut()
                    .for_each(|rule| rule.rename.to.insert_str(0, MARKER));
                rules.push(Merged {
                    rename: Rename {
                        pattern: format!("^{MARKER}"),
                        to: String::new(),
                    },
                    sketches: Vec::new(),
                });
            }
            let mut too_short = self.too_short(&rules, &sketches)?;
            if too_short.is_empty() {
                return Some(rules.into_iter().map(|rule| rule.rename).collect());
            }
            too_short.retain(|&sketch| sketches[sketch].unnamed > 0);
            if too_short.is_empty() {
                return None;
            }
            for sketch in too_short {
                sketches[sketch].unnamed -= 1;
            }
        }
    }

    /// The sketches that send a key astray. `None` if one goes astray by no sketch's fault.
    fn too_short(&mut self, rules: &[Merged], sketches: &[Sketch<'_>]) -> Option<HashSet<usize>> {
        for Rename { pattern, .. } in rules.iter().map(|rule| &rule.rename) {
            if !self.regexes.contains_key(pattern) {
                self.regexes
                    .insert(pattern.clone(), Regex::new(pattern).ok()?);
            }
        }
        let regexes: Vec<_> = rules
            .iter()
            .map(|rule| &self.regexes[&rule.rename.pattern])
            .collect();
        let mut too_short = HashSet::default();
        for &key in &self.keys {
            let owner = self.owners.get(key).copied();
            let mut renamed = key.to_owned();
            let mut intruder = None;
            for (rule, regex) in rules.iter().zip(&regexes) {
                if regex.is_match(&renamed) {
                    renamed = regex.replace(&renamed, &rule.rename.to).into_owned();
                    if owner.is_none_or(|owner| !rule.sketches.contains(&owner)) {
                        intruder.get_or_insert(rule);
                    }
                }
            }
            if self.goal.accepts(key, &renamed) {
                continue;
            }
            let intruder = intruder.filter(|rule| !rule.sketches.is_empty())?;
            // Of two rules for one prefix, the one for fewer keys gives way, and so comes first.
            let gives_way = |&owner: &usize| {
                sketches[owner].unnamed > 0
                    && sketches[owner].rename().pattern == intruder.rename.pattern
            };
            match owner.filter(gives_way) {
                Some(owner) => too_short.extend([owner]),
                None => too_short.extend(&intruder.sketches),
            }
        }
        Some(too_short)
    }
}

/// Longer prefixes come first, so that they take their keys before shorter ones can.
fn merge(sketches: &[Sketch<'_>], order: Order) -> Vec<Merged> {
    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    struct Turn {
        segments: Reverse<usize>,
        numbers: Vec<i64>,
        keys: Reverse<usize>,
    }
    let direction = if order == Order::Descending { -1 } else { 1 };
    let mut groups = text::group_by(0..sketches.len(), |&sketch| sketches[sketch].rename());
    groups.sort_by_cached_key(|group| {
        let first = &sketches[group[0]];
        Turn {
            segments: Reverse(first.named_segments()),
            numbers: first
                .literals
                .iter()
                .map(|&number| direction * i64::from(number))
                .collect(),
            keys: Reverse(
                group
                    .iter()
                    .map(|&sketch| sketches[sketch].keys.len())
                    .sum(),
            ),
        }
    });
    groups
        .into_iter()
        .map(|group| Merged {
            rename: sketches[group[0]].rename(),
            sketches: group,
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each line of `moves` is `old new`, and each expected one is `pattern replacement`.
    fn check(moves: &[&str], expected: &[&str]) {
        let moves = moves.iter().map(|line| line.split_once(' ').unwrap());
        let moves: Vec<_> = moves
            .map(|(from, to)| Move {
                from,
                to: to.into(),
            })
            .collect();
        let keys: Vec<_> = moves.iter().map(|step| step.from).collect();
        let wanted = moves.iter().map(|step| step.to.as_str()).collect();
        let renames = Goal::new(&moves, &keys, &wanted).renames().unwrap();
        let found: Vec<_> = renames
            .iter()
            .map(|Rename { pattern, to }| format!("{pattern} {to}"))
            .collect();
        assert_eq!(found, expected);
    }

    #[test]
    fn keys_that_move_alike_share_the_shortest_rule() {
        check(
            &["h.0.w layers.0.w", "h.1.w layers.1.w", "h.1.b layers.1.b"],
            &[r"^h\. layers."],
        );
    }

    #[test]
    fn a_rule_grows_until_it_spares_what_stays() {
        check(&["a.x.w b.x.w", "a.y.w a.y.w"], &[r"^a\.x\. b.x."]);
    }

    #[test]
    fn shifted_numbers_move_in_the_order_that_frees_each_place() {
        check(&["0.w 1.w", "1.w 2.w"], &[r"^1\.w$ 2.w", r"^0\. 1."]);
    }

    #[test]
    fn a_swap_goes_through_a_marker() {
        check(&["a.w b.w", "b.w a.w"], &[r"^a\. ~b.", r"^b\. ~a.", "^~ "]);
    }
}
