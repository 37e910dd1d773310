//! Compiles a rule's patterns, and catches replacements that the regex crate would silently turn into nothing.

use std::sync::Arc;

use regex::Regex;

use super::{Action, Rule};
use crate::error::{Result, bail, error};
use crate::{limits, text};

#[derive(Clone)]
pub struct Compiled {
    pub rule: Rule,
    /// One, but for a concatenation.
    pub regexes: Vec<Regex>,
    /// For a stack: the group that holds each tensor's position.
    pub index_group: usize,
}

impl Compiled {
    pub fn all(rules: impl IntoIterator<Item = Rule>) -> Result<Vec<Self>> {
        let compile = |(number, rule): (usize, Rule)| {
            let mut compiled = Self {
                rule,
                regexes: Vec::new(),
                index_group: 0,
            };
            compiled
                .compile()
                .map_err(|error| error.within(compiled.name(number)))?;
            Ok(compiled)
        };
        rules.into_iter().enumerate().map(compile).collect()
    }

    pub fn name(&self, number: usize) -> String {
        let place = self
            .rule
            .place
            .as_ref()
            .map(|place| format!("{place}: "))
            .unwrap_or_default();
        format!("{place}rule {} ({})", number + 1, self.rule)
    }

    pub fn is_match(&self, key: &str) -> bool {
        self.regexes[0].is_match(key)
    }

    fn compile(&mut self) -> Result<()> {
        let (others, replacements) = match &self.rule.action {
            Action::Concat { others, to, .. } => (&others[..], std::slice::from_ref(to)),
            Action::Rename { to, .. } | Action::Stack { to, .. } | Action::Tie { to } => {
                (&[][..], std::slice::from_ref(to))
            }
            Action::Split { into, .. } => (&[][..], &into[..]),
            _ => (&[][..], &[][..]),
        };
        let mut used = Vec::new();
        for pattern in [&self.rule.pattern].into_iter().chain(others) {
            let regex = compile_regex(pattern)?;
            for replacement in replacements {
                used.extend(groups_used(&regex, replacement)?);
            }
            self.regexes.push(regex);
        }
        match &self.rule.action {
            Action::Stack { .. } => {
                match (1..self.regexes[0].captures_len())
                    .filter(|group| !used.contains(group))
                    .collect::<Vec<_>>()[..]
                {
                    [group] => self.index_group = group,
                    _ => bail!(
                        Usage,
                        "the pattern needs exactly one group that the new key leaves out: the index, as in `experts\\.(\\d+)\\.`"
                    ),
                }
            }
            Action::Split { into, sizes, .. }
                if into.is_empty()
                    || sizes
                        .as_ref()
                        .is_some_and(|sizes| sizes.len() != into.len()) =>
            {
                bail!(
                    Usage,
                    "a split needs a new key for each part, and as many sizes if it has any"
                )
            }
            Action::Concat { others, .. } if others.is_empty() => {
                bail!(
                    Usage,
                    "a concatenation needs a pattern for each of two or more parts"
                )
            }
            Action::Shard {
                rank, world_size, ..
            } if rank >= world_size => {
                bail!(Usage, "the rank must be below the world size")
            }
            &Action::Rotary {
                head_dim,
                rotary_dim,
                ..
            } if rotary_dim.unwrap_or(head_dim) % 2 == 1
                || !(2..=head_dim).contains(&rotary_dim.unwrap_or(head_dim)) =>
            {
                bail!(
                    Usage,
                    "the number of rotated features must be even, and between 2 and the size of a head"
                )
            }
            _ => {}
        }
        Ok(())
    }
}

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

/// A replacement that gives `text`. An empty group follows each backslash, which would otherwise look like a slip.
pub fn escape_replacement(text: &str) -> String {
    text.replace('$', "$$").replace('\\', r"\${}")
}

fn groups_used(regex: &Regex, replacement: &str) -> Result<Vec<usize>> {
    let python_group = replacement
        .split('\\')
        .skip(1)
        .find_map(|rest| rest.trim_start_matches("g<").chars().next()?.to_digit(10));
    if let Some(group) = python_group.filter(|&group| (group as usize) < regex.captures_len()) {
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
    let (mut used, mut rest) = (Vec::new(), replacement);
    while let Some((_, after)) = rest.split_once('$') {
        let word_len = after
            .bytes()
            .take_while(|byte| byte.is_ascii_alphanumeric() || *byte == b'_')
            .count();
        let name;
        (name, rest) = match after
            .strip_prefix('{')
            .and_then(|inner| inner.split_once('}'))
        {
            Some(braced) => braced,
            None if word_len == 0 => ("", after.strip_prefix('$').unwrap_or(after)),
            None => after.split_at(word_len),
        };
        let find = |name: &str| match name.parse::<usize>() {
            Ok(number) => (number < regex.captures_len()).then_some(number),
            Err(_) => regex.capture_names().position(|known| known == Some(name)),
        };
        let meant = || {
            name.char_indices()
                .rev()
                .map(|(at, _)| name.split_at(at))
                .find(|(head, _)| find(head).is_some())
        };
        match find(name) {
            Some(group) => used.push(group),
            None if name.is_empty() => {}
            None if let Some((head, tail)) = meant() => {
                bail!(
                    Usage,
                    "`${name}` names the group `{name}`, which does not exist; write ${{{head}}}{tail}"
                )
            }
            None => bail!(
                Usage,
                "`${name}` names a group that does not exist; the pattern has {}",
                text::count(regex.captures_len() - 1, "group")
            ),
        }
    }
    Ok(used)
}
