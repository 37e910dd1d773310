//! Patterns that match exactly some keys of a table.

use foldhash::HashSet;

use super::pattern::{escape_pattern, escape_replacement};
use super::rule::{Action, Rule};
use super::table::Table;
use crate::key::{Key, Numbered};
use crate::text;

pub const ANY_NUMBER: &str = r"(\d+)";

/// A pattern without anchors, and the replacement that gives each of its keys back.
pub struct Cover {
    pub pattern: String,
    pub replacement: String,
}

/// How a cover spells one of a key's numbers.
enum Number {
    AsItIs,
    Any,
    OneOf(Vec<u32>),
}

/// One rule for each family of the keys.
pub fn rules_for(keys: &[&str], table: &Table, action: impl Into<Action>) -> Vec<Rule> {
    let action = action.into();
    let rule = |cover: Cover| Rule::new(cover.anchored(), action.clone());
    let mut rules: Vec<_> = cover(keys, table).into_iter().map(rule).collect();
    rules.dedup();
    rules
}

/// A pattern for a path, whatever its numbers.
pub fn any_numbers(path: &str) -> String {
    Numbered::new(path).fill(escape_pattern, |_| r"\d+".into())
}

pub fn cover(keys: &[&str], table: &Table) -> Vec<Cover> {
    if keys.is_empty() {
        return Vec::new();
    }
    let chosen: HashSet<&str> = keys.iter().copied().collect();
    let others = table.keys().filter(|key| !chosen.contains(key));
    let other_families: HashSet<String> = others.map(|key| Key(key).template()).collect();
    let mut covers = Vec::new();
    for family in text::group_by(keys.iter().map(|key| Numbered::new(key)), |name| {
        name.template.clone()
    }) {
        let values = values_by_place(&family);
        let is_whole = !other_families.contains(&family[0].template);
        let combinations = values.iter().map(Vec::len).fold(1, usize::saturating_mul);
        if is_whole || combinations <= family.len() {
            let number = |values: Vec<u32>| match values.len() {
                1 => Number::AsItIs,
                _ if is_whole => Number::Any,
                _ => Number::OneOf(values),
            };
            let numbers: Vec<_> = values.into_iter().map(number).collect();
            covers.push(Cover::new(&family[0], &numbers));
        } else {
            let numbers: Vec<_> = values.iter().map(|_| Number::AsItIs).collect();
            covers.extend(family.iter().map(|name| Cover::new(name, &numbers)));
        }
    }
    covers
}

/// For each number of a family's names, the values that it takes, sorted.
pub fn values_by_place<'a>(family: impl IntoIterator<Item = &'a Numbered>) -> Vec<Vec<u32>> {
    let mut values = Vec::<Vec<u32>>::new();
    for name in family {
        values.resize(name.numbers.len(), Vec::new());
        values
            .iter_mut()
            .zip(&name.numbers)
            .for_each(|(known, &number)| known.push(number));
    }
    for known in &mut values {
        known.sort_unstable();
        known.dedup();
    }
    values
}

impl Cover {
    fn new(name: &Numbered, numbers: &[Number]) -> Self {
        let pattern = name.fill(escape_pattern, |place| match &numbers[place] {
            Number::AsItIs => name.numbers[place].to_string(),
            Number::Any => ANY_NUMBER.into(),
            Number::OneOf(values) => format!("({})", text::join(values, "|")),
        });
        let mut groups = 0;
        let replacement = name.fill(escape_replacement, |place| match numbers[place] {
            Number::AsItIs => name.numbers[place].to_string(),
            Number::Any | Number::OneOf(_) => {
                groups += 1;
                format!("${{{groups}}}")
            }
        });
        Self {
            pattern,
            replacement,
        }
    }

    /// For a rule that needs no groups.
    pub fn anchored(&self) -> String {
        format!("^{}$", self.pattern.replace(ANY_NUMBER, r"\d+"))
    }
}
