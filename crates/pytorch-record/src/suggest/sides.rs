//! The two sides of a pairing.

use std::ops::{Index, IndexMut};

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Source,
    Target,
}

pub const SIDES: [Side; 2] = [Side::Source, Side::Target];

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Both<T> {
    pub source: T,
    pub target: T,
}

/// A module of each side, by its number.
pub type Pair = Both<usize>;

impl Side {
    pub fn other(self) -> Self {
        match self {
            Self::Source => Self::Target,
            Self::Target => Self::Source,
        }
    }
}

impl<T> Both<T> {
    pub fn from_fn(mut make: impl FnMut(Side) -> T) -> Self {
        Self {
            source: make(Side::Source),
            target: make(Side::Target),
        }
    }

    pub fn map<U>(self, change: impl Fn(T) -> U) -> Both<U> {
        Both {
            source: change(self.source),
            target: change(self.target),
        }
    }

    pub fn as_ref(&self) -> Both<&T> {
        Both {
            source: &self.source,
            target: &self.target,
        }
    }
}

impl<'a> Both<&'a [usize]> {
    /// The first with the first, and so on.
    pub fn pairs(self) -> impl Iterator<Item = Pair> + Clone + 'a {
        self.source
            .iter()
            .zip(self.target)
            .map(|(&source, &target)| Pair { source, target })
    }
}

impl<T> Index<Side> for Both<T> {
    type Output = T;

    fn index(&self, side: Side) -> &T {
        match side {
            Side::Source => &self.source,
            Side::Target => &self.target,
        }
    }
}

impl<T> IndexMut<Side> for Both<T> {
    fn index_mut(&mut self, side: Side) -> &mut T {
        match side {
            Side::Source => &mut self.source,
            Side::Target => &mut self.target,
        }
    }
}
