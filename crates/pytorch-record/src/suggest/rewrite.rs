//! Turns a map from old keys to new ones into few, anchored, readable rules.

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use rayon::prelude::*;
use regex::Regex;

use crate::key::Numbered;
use crate::rewrite::{Rule, Table, escape_pattern, escape_replacement};
use crate::text;

/// Goes before each renamed key where renames would otherwise catch each other's results, as in a swap.
const MARKER: &str = "~";
/// Up to this many keys times rules, every key takes part in shaping the rules; beyond it, a sample does.
const FULL_TRIAL: usize = 100_000;
/// More would be unreadable, and slow to apply.
const MOST_RULES: usize = 1000;
const MOST_KEYS_TIMES_RULES: usize = 20_000_000;

pub type Move<'a> = (&'a str, String);

pub struct Renames<'a> {
    pub rules: Vec<Rule>,
    goal: Goal<'a>,
}

/// Where each key may end.
struct Goal<'a> {
    moves: HashMap<&'a str, &'a str>,
    wanted: &'a HashSet<&'a str>,
}

/// A rule for keys that move alike. It names only the start of a key, less `dropped` segments that stay as they are.
#[derive(Clone)]
struct Sketch<'a> {
    from: Vec<String>,
    to: Vec<String>,
    dropped: usize,
    keys: Vec<&'a str>,
    numbers: Vec<u32>,
}

#[derive(Clone, Copy, PartialEq)]
enum Order {
    Ascending,
    Descending,
    Marked,
}

impl Renames<'_> {
    /// How many of the moves they make.
    pub fn count(&self) -> usize {
        self.goal.moves.len()
    }

    pub fn accepts(&self, key: &str, renamed: &str) -> bool {
        self.goal.accepts(key, renamed)
    }
}

impl Goal<'_> {
    /// A key without a move may go along with its neighbours, but not to or from a place that the target reads.
    fn accepts(&self, key: &str, renamed: &str) -> bool {
        match self.moves.get(key) {
            Some(&destination) => renamed == destination,
            None => renamed == key || !self.wanted.contains(renamed) && !self.wanted.contains(key),
        }
    }
}

pub fn renames<'a>(
    moves: &'a [Move<'a>],
    keys: &'a [Arc<str>],
    wanted: &'a HashSet<&'a str>,
) -> Option<Renames<'a>> {
    let keys: &Vec<&str> = &keys.iter().map(|key| &**key).collect();
    let mut goal = Goal {
        moves: moves
            .iter()
            .map(|(from, to)| (*from, to.as_str()))
            .collect(),
        wanted,
    };
    // A key cannot move onto one that stays.
    let present: HashSet<&str> = keys.iter().copied().collect();
    while let blocked @ [_, ..] = &goal
        .moves
        .iter()
        .filter(|(_, to)| present.contains(*to) && !goal.moves.contains_key(*to))
        .map(|(from, _)| *from)
        .collect::<Vec<_>>()[..]
    {
        blocked.iter().for_each(|from| _ = goal.moves.remove(from));
    }
    let changes: Vec<_> = moves
        .iter()
        .filter(|(from, to)| from != to && goal.moves.contains_key(from))
        .collect();
    // Where only some blocks of a family move, a rule for any number would take the others along.
    let rules = [true, false]
        .into_iter()
        .find_map(|captures| from_sketches(sketches(&changes, captures), keys, &goal))?;
    Some(Renames { rules, goal })
}

fn from_sketches<'a>(
    sketches: Vec<Sketch<'a>>,
    keys: &[&'a str],
    goal: &Goal<'_>,
) -> Option<Vec<Rule>> {
    let count = distinct_rules(&sketches, Order::Ascending).len();
    if count > MOST_RULES || count * keys.len() > MOST_KEYS_TIMES_RULES {
        return None;
    }
    let mut trial = keys.to_vec();
    if count * trial.len() > FULL_TRIAL {
        let ends = |keys: &[&'a str]| [keys[0], keys[keys.len() - 1]];
        let staying = keys
            .iter()
            .copied()
            .filter(|key| goal.moves.get(key).is_none_or(|to| to == key));
        let staying = text::group_by(staying, |key| Numbered::new(key).template);
        trial = sketches
            .iter()
            .map(|sketch| &sketch.keys)
            .chain(&staying)
            .flat_map(|keys| ends(keys))
            .collect();
    }
    let tried: HashSet<&str> = trial.iter().copied().collect();
    let keys_of = |(number, sketch): (usize, &Sketch<'a>)| {
        sketch
            .keys
            .iter()
            .filter(|key| tried.contains(*key))
            .map(|&key| (key, number))
            .collect::<Vec<_>>()
    };
    let owner = sketches.iter().enumerate().flat_map(keys_of).collect();
    let orders = [Order::Ascending, Order::Descending, Order::Marked];
    orders
        .into_iter()
        .find_map(|order| refine(sketches.clone(), order, &trial, &owner, goal))
}

/// Rules that name whole modules, so that they touch nothing else.
pub fn exact_renames(moves: &[Move<'_>]) -> Vec<Rule> {
    let mut sketches = sketches(&moves.iter().collect::<Vec<_>>(), true);
    sketches
        .iter_mut()
        .for_each(|sketch| sketch.dropped = sketch.dropped.min(1));
    distinct_rules(&sketches, Order::Ascending)
        .into_iter()
        .map(|group| sketches[group[0]].rule(""))
        .collect()
}

/// Lengthens the rules that catch keys not meant for them, until none does. `owner` gives each key's sketch.
fn refine(
    mut sketches: Vec<Sketch<'_>>,
    order: Order,
    trial: &[&str],
    owner: &HashMap<&str, usize>,
    goal: &Goal<'_>,
) -> Option<Vec<Rule>> {
    let marker = if order == Order::Marked { MARKER } else { "" };
    let mut regexes = HashMap::<String, Regex>::default();
    loop {
        let groups = distinct_rules(&sketches, order);
        let mut rules: Vec<_> = groups
            .iter()
            .map(|group| sketches[group[0]].texts(marker))
            .collect();
        rules.extend((order == Order::Marked).then(|| (format!("^{MARKER}"), String::new())));
        for (pattern, _) in &rules {
            if !regexes.contains_key(pattern) {
                regexes.insert(pattern.clone(), Regex::new(pattern).ok()?);
            }
        }
        let compiled: Vec<_> = rules
            .iter()
            .map(|(pattern, to)| (&regexes[pattern], to.as_str()))
            .collect();
        let mut too_short = HashSet::default();
        for &key in trial {
            let (mut renamed, mut hits) = (key.to_owned(), Vec::new());
            for (number, (regex, to)) in compiled.iter().enumerate() {
                if regex.is_match(&renamed) {
                    renamed = regex.replace(&renamed, *to).into_owned();
                    hits.push(number);
                }
            }
            if !goal.accepts(key, &renamed) {
                let own = owner.get(key).copied();
                let intruder = groups.get(*hits.iter().find(|&&rule| {
                    groups
                        .get(rule)
                        .zip(own)
                        .is_none_or(|(group, own)| !group.contains(&own))
                })?)?;
                // Of two rules for one prefix, the one for fewer keys gives way, and so comes first.
                let yields = own.filter(|&own| {
                    sketches[own].dropped > 0
                        && sketches[own].texts("").0 == sketches[intruder[0]].texts("").0
                });
                too_short.extend(yields.map_or(intruder.clone(), |own| vec![own]));
            }
        }
        if too_short.is_empty() {
            return Some(
                rules
                    .into_iter()
                    .map(|(pattern, to)| Rule::rename(pattern, to))
                    .collect(),
            );
        }
        too_short.retain(|&sketch| sketches[sketch].dropped > 0);
        too_short.iter().next()?;
        too_short
            .into_iter()
            .for_each(|sketch| sketches[sketch].dropped -= 1);
    }
}

/// The sketches behind each rule. Longer prefixes come first, so that they take their keys before shorter ones can.
fn distinct_rules(sketches: &[Sketch<'_>], order: Order) -> Vec<Vec<usize>> {
    let mut groups = text::group_by(0..sketches.len(), |&sketch| sketches[sketch].texts(""));
    groups.sort_by_cached_key(|group| {
        let sketch = &sketches[group[0]];
        let numbers: Vec<_> = sketch
            .numbers
            .iter()
            .map(|&number| {
                if order == Order::Descending {
                    !number
                } else {
                    number
                }
            })
            .collect();
        (
            Reverse(sketch.from.len() - sketch.dropped),
            numbers,
            Reverse(
                group
                    .iter()
                    .map(|&sketch| sketches[sketch].keys.len())
                    .sum::<usize>(),
            ),
        )
    });
    groups
}

fn sketches<'a>(moves: &[&Move<'a>], captures: bool) -> Vec<Sketch<'a>> {
    let parsed: Vec<_> = moves
        .par_iter()
        .map(|(from, to)| (*from, Numbered::new(from), Numbered::new(to)))
        .collect();
    let mut sketches = Vec::new();
    for family in text::group_by(&parsed, |(_, from, to)| (&from.template, &to.template)) {
        let (_, first_from, first_to) = family[0];
        // A number is captured if it varies, and some number of the new key always equals it.
        let mut sources: Vec<Option<usize>> = Vec::new();
        for place in 0..first_to.numbers.len() {
            let is_copied = |&source: &usize| {
                let varies = family
                    .iter()
                    .any(|(_, from, _)| from.numbers[source] != first_from.numbers[source]);
                varies
                    && !sources.contains(&Some(source))
                    && family
                        .iter()
                        .all(|(_, from, to)| from.numbers[source] == to.numbers[place])
            };
            sources.push(
                (0..first_from.numbers.len())
                    .filter(|_| captures)
                    .find(is_copied),
            );
        }
        let literals = |name: &Numbered, is_captured: &dyn Fn(usize) -> bool| -> Vec<u32> {
            name.numbers
                .iter()
                .enumerate()
                .filter(|(place, _)| !is_captured(*place))
                .map(|(_, &number)| number)
                .collect()
        };
        let cut = |sources: &[Option<usize>]| {
            text::group_by(family.iter().copied(), |(_, from, _)| {
                literals(from, &|place| sources.contains(&Some(place)))
            })
        };
        let destination = |to: &Numbered| literals(to, &|place| sources[place].is_some());
        let mut groups = cut(&sources);
        if !groups.iter().all(|group| {
            group
                .iter()
                .all(|(_, _, to)| destination(to) == destination(&group[0].2))
        }) {
            sources.fill(None);
            groups = cut(&sources);
        }
        sketches.extend(groups.iter().map(|group| {
            Sketch::new(
                &group[0].1,
                &group[0].2,
                &sources,
                group.iter().map(|(key, ..)| *key).collect(),
            )
        }));
    }
    sketches
}

impl<'a> Sketch<'a> {
    /// `sources` says which number of the old key each number of the new one copies.
    fn new(from: &Numbered, to: &Numbered, sources: &[Option<usize>], keys: Vec<&'a str>) -> Self {
        let is_captured = |place: usize| sources.contains(&Some(place));
        let reference = |place: usize| {
            format!(
                "${{{}}}",
                (0..=place).filter(|&place| is_captured(place)).count()
            )
        };
        let spell = |name: &Numbered, source: &dyn Fn(usize) -> Option<usize>| -> Vec<String> {
            let filled = name.fill(escape_replacement, |place| {
                source(place).map_or(name.numbers[place].to_string(), reference)
            });
            filled.split('.').map(String::from).collect()
        };
        let (same, to) = (
            spell(from, &|place| is_captured(place).then_some(place)),
            spell(to, &|place| sources[place]),
        );
        let pattern = from.fill(escape_pattern, |place| {
            if is_captured(place) {
                r"(\d+)".into()
            } else {
                from.numbers[place].to_string()
            }
        });
        let pattern: Vec<_> = pattern.split('.').collect();
        let unescaped = |(number, segment): (usize, &&str)| {
            if number + 1 < pattern.len() {
                segment[..segment.len() - 1].into()
            } else {
                (*segment).into()
            }
        };
        Self {
            from: pattern.iter().enumerate().map(unescaped).collect(),
            dropped: same
                .iter()
                .rev()
                .zip(to.iter().rev())
                .take_while(|(a, b)| a == b)
                .count(),
            to,
            keys,
            numbers: (0..from.numbers.len())
                .filter(|&place| !is_captured(place))
                .map(|place| from.numbers[place])
                .collect(),
        }
    }

    fn texts(&self, marker: &str) -> (String, String) {
        if self.dropped == 0 {
            return (
                format!("^{}$", self.from.join(r"\.")),
                format!("{marker}{}", self.to.join(".")),
            );
        }
        let start = |segments: &[String], dot: &str| {
            segments[..segments.len() - self.dropped]
                .iter()
                .flat_map(|segment| [segment, dot])
                .collect::<String>()
        };
        (
            format!("^{}", start(&self.from, r"\.")),
            format!("{marker}{}", start(&self.to, ".")),
        )
    }

    fn rule(&self, marker: &str) -> Rule {
        let (pattern, to) = self.texts(marker);
        Rule::rename(pattern, to)
    }
}

/// Patterns, without anchors, for exactly these keys of a table, each with the replacement that gives its key back.
pub fn cover(keys: &[&str], table: &Table) -> Vec<(String, String)> {
    if keys.is_empty() {
        return Vec::new();
    }
    let chosen: HashSet<&str> = keys.iter().copied().collect();
    let others: HashSet<String> = table
        .keys()
        .filter(|key| !chosen.contains(key))
        .map(|key| Numbered::new(key).template)
        .collect();
    let mut covers = Vec::new();
    for family in text::group_by(keys.iter().map(|key| Numbered::new(key)), |name| {
        name.template.clone()
    }) {
        let values = |place: usize| {
            text::group_by(family.iter().map(|name| name.numbers[place]), |number| {
                *number
            })
        };
        let values: Vec<_> = (0..family[0].numbers.len()).map(values).collect();
        let is_product = values.iter().map(Vec::len).fold(1, usize::saturating_mul) <= family.len();
        let is_whole = !others.contains(&family[0].template);
        let varies = |place: usize| (is_whole || is_product) && values[place].len() > 1;
        for name in family.iter().take(if is_whole || is_product {
            1
        } else {
            usize::MAX
        }) {
            let group = |place: usize| {
                if is_whole {
                    r"(\d+)".into()
                } else {
                    format!(
                        "({})",
                        text::join(values[place].iter().map(|value| value[0]), "|")
                    )
                }
            };
            let spell = |escape: fn(&str) -> String, varying: &dyn Fn(usize) -> String| {
                name.fill(escape, |place| {
                    if varies(place) {
                        varying(place)
                    } else {
                        name.numbers[place].to_string()
                    }
                })
            };
            let reference = |place: usize| {
                format!(
                    "${{{}}}",
                    (0..=place).filter(|&place| varies(place)).count()
                )
            };
            covers.push((
                spell(escape_pattern, &group),
                spell(escape_replacement, &reference),
            ));
        }
    }
    covers
}

/// Anchored patterns for exactly these keys of a table.
pub fn key_patterns(keys: &[&str], table: &Table) -> Vec<String> {
    let mut patterns: Vec<_> = cover(keys, table)
        .into_iter()
        .map(|(pattern, _)| format!("^{}$", pattern.replace(r"(\d+)", r"\d+")))
        .collect();
    patterns.dedup();
    patterns
}
