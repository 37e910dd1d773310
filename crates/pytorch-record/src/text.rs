//! Wording helpers shared by errors and reports.

use std::borrow::Cow;
use std::fmt::Display;

/// Spells out characters that a terminal would obey, or that reorder text.
pub fn escape(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unprintable) {
        return Cow::Borrowed(text);
    }
    let mut escaped = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        if is_unprintable(c) {
            escaped.extend(c.escape_default())
        } else {
            escaped.push(c)
        }
    }
    Cow::Owned(escaped)
}

/// The same for JSON or TOML, whose own writers let some of these characters stand in a string.
pub fn escape_in_strings(document: &str) -> Cow<'_, str> {
    let must_escape = |c: char| c != '\n' && is_unprintable(c);
    if !document.contains(must_escape) {
        return Cow::Borrowed(document);
    }
    let spell = |c: char| {
        if must_escape(c) {
            format!("\\u{:04X}", u32::from(c))
        } else {
            c.into()
        }
    };
    document.chars().map(spell).collect()
}

pub fn is_unprintable(c: char) -> bool {
    let is_direction_mark = matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}');
    let is_separator_or_override = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    c.is_control() || is_direction_mark || is_separator_or_override
}

/// `1 tensor`, `1,200 tensors`.
pub fn count(n: usize, noun: &str) -> String {
    let digits = n.to_string();
    let groups: Vec<_> = digits
        .as_bytes()
        .rchunks(3)
        .rev()
        .map(String::from_utf8_lossy)
        .collect();
    format!(
        "{} {noun}{}",
        groups.join(","),
        if n == 1 { "" } else { "s" }
    )
}

/// `512 B`, `1.2 MB`.
pub fn byte_size(bytes: u64) -> String {
    const UNITS: [&str; 7] = ["B", "kB", "MB", "GB", "TB", "PB", "EB"];
    match bytes.max(1).ilog10() / 3 {
        0 => format!("{bytes} B"),
        power => format!(
            "{:.1} {}",
            bytes as f64 / 1000f64.powi(power as i32),
            UNITS[power as usize]
        ),
    }
}

/// Four significant digits.
pub fn number(value: f64) -> String {
    match value.abs() {
        size if size == 0.0 || !size.is_finite() => value.to_string(),
        size if (1e-3..1e5).contains(&size) => format!(
            "{value:.*}",
            (3 - size.log10().floor() as i32).max(0) as usize
        ),
        _ => format!("{value:.3e}"),
    }
}

pub fn join(items: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    items
        .into_iter()
        .map(|item| item.to_string())
        .collect::<Vec<_>>()
        .join(separator)
}

/// The first twenty items, and how many follow.
pub fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    let mut items = items.into_iter();
    let shown = join(items.by_ref().take(20), ", ");
    match items.count() {
        0 => shown,
        rest => format!("{shown} and {rest} more"),
    }
}

/// Up to three of `names` that look most like `wanted`.
pub fn near_matches<'a>(wanted: &str, names: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
    const LEAST_LIKENESS: f64 = 0.3;
    let scored = names
        .into_iter()
        .map(|name| (strsim::sorensen_dice(wanted, name), name));
    let mut near: Vec<_> = scored
        .filter(|&(likeness, _)| likeness > LEAST_LIKENESS)
        .collect();
    near.sort_by(|(a, _), (b, _)| b.total_cmp(a));
    near.into_iter().take(3).map(|(_, name)| name).collect()
}

/// `; did you mean a, b?`, or nothing.
pub fn did_you_mean<'a>(wanted: &str, names: impl IntoIterator<Item = &'a str>) -> String {
    let near = near_matches(wanted, names);
    if near.is_empty() {
        String::new()
    } else {
        format!("; did you mean {}?", list(near))
    }
}

/// The items without repeats, in order of first appearance.
pub fn distinct<T: std::hash::Hash + Eq + Clone>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut seen = foldhash::HashSet::default();
    items
        .into_iter()
        .filter(|item| seen.insert(item.clone()))
        .collect()
}

/// Groups items by key, in order of first appearance.
pub fn group_by<K: std::hash::Hash + Eq, T>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> Vec<Vec<T>> {
    let mut positions = foldhash::HashMap::default();
    let mut groups: Vec<Vec<T>> = Vec::new();
    for item in items {
        let position = *positions.entry(key(&item)).or_insert(groups.len());
        if position == groups.len() {
            groups.push(Vec::new());
        }
        groups[position].push(item);
    }
    groups
}
