//! Dotted keys and paths, taken apart.

use std::fmt;
use std::ops::Deref;

use smallvec::SmallVec;

/// A tensor's key or a module's path. The empty one is the root.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key<'a>(pub &'a str);

/// A key as its numbers and the text around them.
#[derive(Debug, Clone)]
pub struct Numbered {
    /// The key with [`Numbered::HOLE`] for each number.
    pub template: String,
    pub numbers: SmallVec<[u32; 4]>,
}

impl<'a> Key<'a> {
    /// `a.b` for `a.b.weight`.
    pub fn parent(self) -> Self {
        Self(self.0.rsplit_once('.').map_or("", |(parent, _)| parent))
    }

    /// `weight` for `a.b.weight`.
    pub fn leaf(self) -> &'a str {
        self.0.rsplit_once('.').map_or(self.0, |(_, leaf)| leaf)
    }

    /// `a` for `a.b.weight`.
    pub fn first(self) -> &'a str {
        self.0.split_once('.').map_or(self.0, |(first, _)| first)
    }

    pub fn child(self, name: &str) -> String {
        let dot = if self.is_empty() || name.is_empty() {
            ""
        } else {
            "."
        };
        [self.0, dot, name].concat()
    }

    /// The key with a dot after it, unless it is the root.
    pub fn as_prefix(self) -> String {
        if self.is_empty() {
            String::new()
        } else {
            format!("{self}.")
        }
    }

    /// From the root down to the parent.
    pub fn ancestors(self) -> impl DoubleEndedIterator<Item = Self> + Clone {
        let ends = self.0.match_indices('.').map(|(dot, _)| dot);
        std::iter::once(0)
            .chain(ends)
            .map(move |end| Self(&self.0[..end]))
    }

    /// Whether it is `ancestor`, or lies under it.
    pub fn is_within(self, ancestor: &str) -> bool {
        let rest = self.0.strip_prefix(ancestor);
        ancestor.is_empty() || rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    }

    /// The innermost numbered block around a parameter's module, or else the root.
    pub fn block(self) -> Self {
        let mut around_module = self.parent().ancestors().rev();
        around_module
            .find(|ancestor| is_index(ancestor.leaf()))
            .unwrap_or(Self(""))
    }

    /// The same for every key that differs from this one only in its numbers.
    pub fn template(self) -> String {
        Numbered::new(self.0).template
    }
}

impl Deref for Key<'_> {
    type Target = str;

    fn deref(&self) -> &str {
        self.0
    }
}

impl fmt::Display for Key<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

pub fn is_index(segment: &str) -> bool {
    !segment.is_empty() && segment.bytes().all(|byte| byte.is_ascii_digit())
}

impl Numbered {
    pub const HOLE: char = '\0';
    /// An index between two names, in a template.
    pub const BLOCK_INDEX: &str = ".\0.";

    /// Digits that would not print back as they are (`007`) stay text, and so do all in a key that
    /// holds the hole itself.
    pub fn new(key: &str) -> Self {
        let holds_hole = key.contains(Self::HOLE);
        let mut template = String::with_capacity(key.len());
        let mut numbers = SmallVec::new();
        let mut rest = key;
        while let Some(start) = rest.bytes().position(|byte| byte.is_ascii_digit()) {
            let len = rest[start..].bytes().take_while(u8::is_ascii_digit).count();
            let digits = &rest[start..start + len];
            let prints_back = len == 1 || !digits.starts_with('0');
            template.push_str(&rest[..start]);
            match digits.parse() {
                Ok(number) if prints_back && !holds_hole => {
                    template.push(Self::HOLE);
                    numbers.push(number);
                }
                _ => template.push_str(digits),
            }
            rest = &rest[start + len..];
        }
        template.push_str(rest);
        Self { template, numbers }
    }

    /// Rebuilds the key, passing its text through `text` and writing `number(place)` for each
    /// number.
    pub fn fill(
        &self,
        text: impl Fn(&str) -> String,
        mut number: impl FnMut(usize) -> String,
    ) -> String {
        let mut filled = String::new();
        let pieces = self.template.splitn(self.numbers.len() + 1, Self::HOLE);
        for (place, piece) in pieces.enumerate() {
            filled += &text(piece);
            if place < self.numbers.len() {
                filled += &number(place);
            }
        }
        filled
    }
}
