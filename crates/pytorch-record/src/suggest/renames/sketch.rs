//! Rules for keys that move alike, which can be made more or less specific.

use foldhash::HashMap;
use rayon::prelude::*;

use super::Move;
use crate::key::Numbered;
use crate::rewrite::cover::ANY_NUMBER;
use crate::rewrite::{escape_pattern, escape_replacement};
use crate::text;

/// It names only the start of a key.
#[derive(Clone)]
pub struct Sketch<'a> {
    /// The segments of the pattern, and of the replacement.
    from: Vec<String>,
    to: Vec<String>,
    /// How many segments at the end stay as they are, and go unnamed.
    pub unnamed: usize,
    pub keys: Vec<&'a str>,
    /// The numbers that the pattern spells out.
    pub literals: Vec<u32>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Rename {
    pub pattern: String,
    pub to: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Numbers {
    Captured,
    SpeltOut,
}

struct Parsed<'a> {
    key: &'a str,
    from: Numbered,
    to: Numbered,
}

/// Which numbers of the old key the new key copies.
#[derive(Default)]
struct Copies {
    /// For each number of the new key.
    sources: Vec<Option<usize>>,
    /// For each number of the old key, the group that captures it.
    groups: Vec<Option<usize>>,
}

pub fn sketches<'a>(moves: &[&Move<'a>], numbers: Numbers) -> Vec<Sketch<'a>> {
    let parse = |step: &&Move<'a>| Parsed {
        key: step.from,
        from: Numbered::new(step.from),
        to: Numbered::new(&step.to),
    };
    let parsed: Vec<_> = moves.par_iter().map(parse).collect();
    let mut sketches = Vec::new();
    for family in text::group_by(&parsed, |step| [&step.from.template, &step.to.template]) {
        let found = (numbers == Numbers::Captured).then(|| Copies::find(&family));
        let copies = found
            .filter(|copies| copies.explain(&family))
            .unwrap_or_default();
        sketches.extend(
            copies
                .cut(&family)
                .iter()
                .map(|group| Sketch::new(group, &copies)),
        );
    }
    sketches
}

impl Copies {
    /// A number is copied if it varies, and some number of the new key always equals it.
    fn find(family: &[&Parsed<'_>]) -> Self {
        let first = family[0];
        let across_family = |number: &dyn Fn(&Parsed<'_>) -> u32| -> Vec<u32> {
            family.iter().map(|step| number(step)).collect()
        };
        // Each list runs from the last place to the first, which is taken first.
        let mut varying = HashMap::<Vec<u32>, Vec<usize>>::default();
        for old in (0..first.from.numbers.len()).rev() {
            let values = across_family(&|step| step.from.numbers[old]);
            if values.iter().any(|&value| value != values[0]) {
                varying.entry(values).or_default().push(old);
            }
        }
        let source = |new: usize| {
            varying
                .get_mut(&across_family(&|step| step.to.numbers[new]))?
                .pop()
        };
        let sources: Vec<_> = (0..first.to.numbers.len()).map(source).collect();

        let mut captured: Vec<_> = sources.iter().flatten().copied().collect();
        captured.sort_unstable();
        let mut groups = vec![None; first.from.numbers.len()];
        for (earlier, old) in captured.into_iter().enumerate() {
            groups[old] = Some(earlier + 1);
        }
        Self { sources, groups }
    }

    fn captures(&self, old: usize) -> bool {
        self.groups.get(old).is_some_and(Option::is_some)
    }

    fn source_of(&self, new: usize) -> Option<usize> {
        *self.sources.get(new)?
    }

    /// How a replacement names the group that captures a number.
    fn reference(&self, old: usize) -> String {
        format!("${{{}}}", self.groups[old].expect("the number is captured"))
    }

    fn old_literals(&self, step: &Parsed<'_>) -> Vec<u32> {
        let places = (0..step.from.numbers.len()).filter(|&old| !self.captures(old));
        places.map(|old| step.from.numbers[old]).collect()
    }

    fn new_literals(&self, step: &Parsed<'_>) -> Vec<u32> {
        let places = (0..step.to.numbers.len()).filter(|&new| self.source_of(new).is_none());
        places.map(|new| step.to.numbers[new]).collect()
    }

    /// The moves that one pattern would catch.
    fn cut<'p, 'a>(&self, family: &[&'p Parsed<'a>]) -> Vec<Vec<&'p Parsed<'a>>> {
        text::group_by(family.iter().copied(), |step| self.old_literals(step))
    }

    /// Whether each pattern needs just one replacement.
    fn explain(&self, family: &[&Parsed<'_>]) -> bool {
        let ends_alike = |group: &Vec<&Parsed<'_>>| {
            let first = self.new_literals(group[0]);
            group.iter().all(|step| self.new_literals(step) == first)
        };
        self.cut(family).iter().all(ends_alike)
    }
}

impl<'a> Sketch<'a> {
    fn new(group: &[&Parsed<'a>], copies: &Copies) -> Self {
        let Parsed { from, to, .. } = group[0];
        let pattern = from.fill(escape_pattern, |old| match copies.captures(old) {
            true => ANY_NUMBER.into(),
            false => from.numbers[old].to_string(),
        });
        let unchanged = from.fill(escape_replacement, |old| match copies.captures(old) {
            true => copies.reference(old),
            false => from.numbers[old].to_string(),
        });
        let changed = to.fill(escape_replacement, |new| match copies.source_of(new) {
            Some(old) => copies.reference(old),
            None => to.numbers[new].to_string(),
        });
        let from_the_end = unchanged.rsplit('.').zip(changed.rsplit('.'));
        Self {
            from: pattern.split(r"\.").map(String::from).collect(),
            to: changed.split('.').map(String::from).collect(),
            unnamed: from_the_end.take_while(|(old, new)| old == new).count(),
            keys: group.iter().map(|step| step.key).collect(),
            literals: copies.old_literals(group[0]),
        }
    }

    pub fn named_segments(&self) -> usize {
        self.from.len() - self.unnamed
    }

    pub fn rename(&self) -> Rename {
        if self.unnamed == 0 {
            return Rename {
                pattern: format!("^{}$", self.from.join(r"\.")),
                to: self.to.join("."),
            };
        }
        let start = |segments: &[String], dot: &str| -> String {
            let named = &segments[..segments.len() - self.unnamed];
            named.iter().flat_map(|segment| [segment, dot]).collect()
        };
        Rename {
            pattern: format!("^{}", start(&self.from, r"\.")),
            to: start(&self.to, "."),
        }
    }
}
