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

pub fn is_unprintable(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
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
    let mut scored: Vec<_> = names
        .into_iter()
        .map(|name| (strsim::sorensen_dice(wanted, name), name))
        .filter(|near| near.0 > 0.3)
        .collect();
    scored.sort_by(|a, b| b.0.total_cmp(&a.0));
    scored.into_iter().take(3).map(|near| near.1).collect()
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

/// A key's module and last segment: `a.b.weight` gives `a.b` and `weight`.
pub fn split_leaf(key: &str) -> (&str, &str) {
    key.rsplit_once('.').unwrap_or(("", key))
}

/// The inverse of [`split_leaf`].
pub fn child_key(parent: &str, name: &str) -> String {
    if parent.is_empty() || name.is_empty() {
        [parent, name].concat()
    } else {
        [parent, ".", name].concat()
    }
}

pub fn is_index(segment: &str) -> bool {
    !segment.is_empty() && segment.bytes().all(|byte| byte.is_ascii_digit())
}

/// A key taken apart into its numbers and the text around them.
pub struct Numbered {
    /// The key with [`Numbered::HOLE`] for each number.
    pub template: String,
    pub numbers: smallvec::SmallVec<[u32; 4]>,
}

impl Numbered {
    pub const HOLE: char = '\0';

    /// Digit runs that would not print back as they are (`007`) stay text, as do keys that hold the hole itself.
    pub fn new(key: &str) -> Self {
        let mut parsed = Self {
            template: String::with_capacity(key.len()),
            numbers: Default::default(),
        };
        let (mut rest, holds_hole) = (key, key.contains(Self::HOLE));
        while let Some(start) = rest.bytes().position(|byte| byte.is_ascii_digit()) {
            let digits = rest[start..].bytes().take_while(u8::is_ascii_digit).count();
            let run = &rest[start..start + digits];
            parsed.template.push_str(&rest[..start]);
            match run.parse() {
                Ok(number) if (digits == 1 || !run.starts_with('0')) && !holds_hole => {
                    parsed.template.push(Self::HOLE);
                    parsed.numbers.push(number);
                }
                _ => parsed.template.push_str(run),
            }
            rest = &rest[start + digits..];
        }
        parsed.template.push_str(rest);
        parsed
    }

    /// Rebuilds the key, passing its text through `text` and writing `number(position)` for each number.
    pub fn fill(
        &self,
        text: impl Fn(&str) -> String,
        mut number: impl FnMut(usize) -> String,
    ) -> String {
        let mut filled = String::new();
        for (position, piece) in self
            .template
            .splitn(self.numbers.len() + 1, Self::HOLE)
            .enumerate()
        {
            filled += &text(piece);
            if position < self.numbers.len() {
                filled += &number(position);
            }
        }
        filled
    }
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
