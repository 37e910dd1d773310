//! Patterns and replacements, and the slips that the regex crate would silently turn into nothing.

use std::sync::Arc;

use regex::Regex;

use crate::error::{Result, bail, error};
use crate::{limits, text};

pub fn compile_regex(pattern: &str) -> Result<Regex> {
    if pattern.contains('\u{8}') {
        bail!(
            Usage,
            "the pattern holds a backspace; in a rules file, put patterns in 'single quotes' so that \\b stays as it is"
        );
    }
    Regex::new(pattern).map_err(|error| {
        let message = error.to_string();
        let cause = message
            .rsplit_once("error: ")
            .map_or(&*message, |(_, cause)| cause);
        let hint = if pattern.starts_with('*') {
            "; for any text, write .* rather than *"
        } else {
            ""
        };
        error!(Usage, "`{pattern}` is not a valid regex: {cause}{hint}")
    })
}

pub fn replace(regex: &Regex, key: &str, replacement: &str) -> Result<Arc<str>> {
    let replaced = regex.replace_all(key, replacement);
    if replaced.len() > limits::RENAMED_KEY_BYTES.max(key.len()) {
        bail!(
            Limit,
            "it never settles, or makes a key of over {} bytes",
            limits::RENAMED_KEY_BYTES
        );
    }
    Ok(replaced.into())
}

/// A pattern that matches `text` and prints safely.
pub fn escape_pattern(text: &str) -> String {
    let spell = |c: char| {
        if text::is_unprintable(c) {
            format!("\\x{{{:x}}}", u32::from(c))
        } else {
            c.into()
        }
    };
    regex::escape(text).chars().map(spell).collect()
}

/// A replacement that gives `text`. An empty group follows each backslash, which would otherwise
/// look like a slip.
pub fn escape_replacement(text: &str) -> String {
    text.replace('$', "$$").replace('\\', r"\${}")
}

/// The groups that a replacement names. It is an error if one does not exist.
pub fn groups_used(regex: &Regex, replacement: &str) -> Result<Vec<usize>> {
    let python_group = |after_backslash: &str| {
        after_backslash
            .trim_start_matches("g<")
            .chars()
            .next()?
            .to_digit(10)
    };
    if let Some(group) = replacement.split('\\').skip(1).find_map(python_group)
        && (group as usize) < regex.captures_len()
    {
        bail!(
            Usage,
            "`{replacement}` names a group as Python does; write ${{{group}}}"
        );
    }
    if replacement.contains("\\.") {
        bail!(
            Usage,
            "`{replacement}` is a replacement, not a regex; write its dots without a backslash"
        );
    }
    group_names(replacement)
        .into_iter()
        .map(|name| group_named(regex, name))
        .collect()
}

/// What follows each `$`, as the regex crate reads it.
fn group_names(mut replacement: &str) -> Vec<&str> {
    let mut names = Vec::new();
    while let Some((_, after)) = replacement.split_once('$') {
        let braced = after
            .strip_prefix('{')
            .and_then(|inner| inner.split_once('}'));
        let word_len = after
            .bytes()
            .take_while(|byte| byte.is_ascii_alphanumeric() || *byte == b'_')
            .count();
        let (name, rest) = match (braced, after.strip_prefix('$')) {
            (Some(name_and_rest), _) => name_and_rest,
            (None, Some(after_dollar)) => ("", after_dollar),
            (None, None) => after.split_at(word_len),
        };
        if !name.is_empty() {
            names.push(name);
        }
        replacement = rest;
    }
    names
}

fn group_named(regex: &Regex, name: &str) -> Result<usize> {
    let find = |name: &str| match name.parse::<usize>() {
        Ok(number) => (number < regex.captures_len()).then_some(number),
        Err(_) => regex.capture_names().position(|known| known == Some(name)),
    };
    if let Some(group) = find(name) {
        return Ok(group);
    }
    let mut cuts = name.char_indices().rev().map(|(at, _)| name.split_at(at));
    if let Some((group, text)) = cuts.find(|(group, _)| find(group).is_some()) {
        bail!(
            Usage,
            "`${name}` names the group `{name}`, which does not exist; write ${{{group}}}{text}"
        );
    }
    let groups = text::count(regex.captures_len() - 1, "group");
    bail!(
        Usage,
        "`${name}` names a group that does not exist; the pattern has {groups}"
    )
}
