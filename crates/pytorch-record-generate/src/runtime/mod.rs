//! Picks the functions of a port's `ops.rs`, for what Burn lacks or does otherwise than PyTorch.
//!
//! The files beside this one are that source. They are compiled as a part of the ports in the tests.

use std::collections::HashSet;
use std::sync::LazyLock;

use regex::Regex;

const SOURCES: [&str; 6] = [
    include_str!("attention.rs"),
    include_str!("math.rs"),
    include_str!("shapes.rs"),
    include_str!("indexing.rs"),
    include_str!("windows.rs"),
    include_str!("recurrent.rs"),
];

/// A function or a type, with its comment.
struct Item {
    name: &'static str,
    text: &'static str,
}

/// The items that `model` names, and those that they need in turn.
pub fn needed_by(model: &str) -> String {
    static NAMED: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?-u)\bops::(\w+)").expect("a valid pattern"));
    // A call that is no method's, or a type.
    static USED: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"//.*|[.:]\w+|\b([a-z]\w*)\(|\b([A-Z]\w*)").expect("a valid pattern")
    });
    let items = items();
    let mut waiting: Vec<_> = NAMED
        .captures_iter(model)
        .map(|found| found.extract::<1>().1[0])
        .collect();
    let mut needed = HashSet::new();
    while let Some(name) = waiting.pop() {
        if let Some(item) = items
            .iter()
            .find(|item| item.name == name)
            .filter(|_| needed.insert(name))
        {
            waiting.extend(
                USED.captures_iter(item.text)
                    .filter_map(|found| Some(found.get(1).or(found.get(2))?.as_str())),
            );
        }
    }
    items
        .iter()
        .filter(|item| needed.contains(item.name))
        .map(|item| item.text.trim().to_owned() + "\n\n")
        .collect()
}

fn items() -> Vec<Item> {
    let item = |text: &'static str| {
        let declaration = text
            .lines()
            .find(|line| line.starts_with(char::is_alphabetic))?;
        let name = declaration
            .trim_start_matches("pub ")
            .split([' ', '<', '('])
            .nth(1)?;
        Some(Item { name, text })
    };
    SOURCES
        .iter()
        .flat_map(|source| source.split_inclusive("\n}"))
        .filter_map(item)
        .collect()
}
