//! Files whose names differ in a rank's number.

use std::collections::BTreeMap;

use regex::Regex;

use crate::error::{Result, bail};
use crate::format::checkpoint::{Checkpoint, check_tensor_count};
use crate::format::container;
use crate::format::folder::Folder;
use crate::tensor::Tensor;
use crate::tensor::expression::Twin;
use crate::text;

/// By rank.
pub struct Numbered<'a>(pub BTreeMap<usize, &'a str>);

impl<'a> Numbered<'a> {
    /// One set for each spelling around the pattern's group `rank`.
    pub fn gather(names: impl IntoIterator<Item = &'a String>, pattern: &Regex) -> Vec<Self> {
        let mut sets = BTreeMap::<_, BTreeMap<_, _>>::new();
        for name in names {
            let rank = pattern.captures(name).and_then(|found| found.name("rank"));
            if let Some((rank, Ok(number))) = rank.map(|rank| (rank, rank.as_str().parse())) {
                sets.entry([&name[..rank.start()], &name[rank.end()..]])
                    .or_default()
                    .insert(number, name.as_str());
            }
        }
        sets.into_values().map(Self).collect()
    }

    pub fn first(&self) -> &'a str {
        self.0.values().next().expect("a set has a file")
    }

    /// Fails unless the files are those of the ranks from 0, and at least `ranks`.
    pub fn check_complete(&self, ranks: usize) -> Result<()> {
        const MOST_NAMED: usize = 1 << 16;
        let ranks = ranks.max(
            self.0
                .keys()
                .next_back()
                .map_or(0, |last| last.saturating_add(1)),
        );
        if self.0.len() < ranks {
            let missing = (0..ranks)
                .filter(|rank| !self.0.contains_key(rank))
                .take(MOST_NAMED);
            bail!(
                Damaged,
                "{} is one rank's part of {ranks}, and no file is here for {}; copy every rank's file into one folder",
                self.first(),
                list_of(missing)
            );
        }
        Ok(())
    }

    /// In the order of the ranks, each as it is.
    pub fn open(&self, folder: &dyn Folder) -> Result<Vec<Checkpoint>> {
        let (mut parts, mut tensors) = (Vec::new(), 0);
        let names: Vec<_> = self.0.values().copied().collect();
        folder.open_each(
            &names,
            0,
            |file| container::open_as_it_is(&file),
            |_, part| {
                tensors += part.tensors.len();
                parts.push(part);
                check_tensor_count(tensors)
            },
        )?;
        Ok(parts)
    }
}

pub fn open_part(folder: &dyn Folder, name: &str, keep_open: bool) -> Result<Checkpoint> {
    container::open_as_it_is(&folder.open_named(name, keep_open)?)
        .map_err(|error| error.within(name))
}

fn list_of(ranks: impl IntoIterator<Item = usize>) -> String {
    let ranks: Vec<_> = ranks.into_iter().collect();
    format!(
        "{} {}",
        if ranks.len() == 1 { "rank" } else { "ranks" },
        text::list(ranks)
    )
}

/// The first of the ranks' copies, which all must equal. `claim` says why, if they do not.
pub fn agreed(copies: &[Tensor], claim: &str) -> Result<Tensor> {
    let twin = |copy: &Tensor| Twin {
        tensor: copy.clone(),
        claim: claim.into(),
    };
    copies[0].agreeing_with(copies[1..].iter().map(twin).collect())
}

/// An empty checkpoint that is read from all the parts' files.
pub fn joined(kind: &str, ranks: usize, parts: &[Checkpoint]) -> Checkpoint {
    Checkpoint {
        format: format!("{kind} of {}", text::count(ranks, "rank")),
        size: parts.iter().map(|part| part.size).sum(),
        files: parts.iter().flat_map(|part| part.files.clone()).collect(),
        ..Checkpoint::default()
    }
}
