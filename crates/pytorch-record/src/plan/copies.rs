//! A second set of the same weights in one file, such as their moving average.
//!
//! A copy has the original's names under another prefix, or is a plain list in the order of its
//! parameters. It may lack buffers and frozen weights, and may have anything else beside it.

use foldhash::{HashMap, HashSet};

use super::reading::{branches, prefixes_of};
use super::unused::is_named_inert;
use crate::format::Stored;
use crate::key::Key;
use crate::rewrite::Rewriter;
use crate::text;

/// Prefixes that are tried for a copy by name.
const MOST_CANDIDATES: usize = 64;
/// A copy that is kept in buffers has no dots in its names, which torch forbids there.
const DOTS: [&str; 3] = [".", "_", ""];

/// Some stored tensors in the file's order, whose keys all start with `prefix`.
pub struct Original<'a> {
    rewriter: &'a Rewriter,
    prefix: String,
    weights: Vec<usize>,
}

/// For each of the original's tensors that has one, its counterpart.
pub type Counterparts = HashMap<usize, usize>;

/// A branch of which the selected one is a partial copy.
pub struct Completion {
    pub branch: String,
    pub counterparts: Counterparts,
}

/// Whether a path leads into an optimizer's state, which has the weights' shapes but not their
/// meaning.
pub fn is_optimizer_state(path: &str) -> bool {
    const WORDS: [&str; 12] = [
        "optimizer",
        "optimizers",
        "optimiser",
        "optim",
        "opt",
        "adam",
        "adamw",
        "sgd",
        "moments",
        "grad",
        "grads",
        "gradients",
    ];
    // Some optimizers keep the moving average, and OPT is a model too.
    const WEIGHTS: [&str; 5] = ["ema", "swa", "shadow", "averaged", "slow"];
    const STATES: [&str; 4] = ["exp_avg", "momentum_buffer", "square_avg", "acc_delta"];
    let path = path.to_lowercase();
    let has_any = |known: &[&str]| {
        path.split(|c: char| !c.is_alphabetic())
            .any(|word| known.contains(&word))
    };
    let is_of_weights = has_any(&WEIGHTS) || path.contains("opt_model");
    STATES.iter().any(|state| path.contains(state)) || (has_any(&WORDS) && !is_of_weights)
}

/// The one branch that completes the selected one, if there is just one.
pub fn completion(rewriter: &Rewriter) -> Option<Completion> {
    let selected = &rewriter.prefix;
    let copy_prefixes = prefixes_of(rewriter, selected);
    let is_weight = |&&origin: &&usize| {
        is_weight(&rewriter.stored[origin]) && !rewriter.stored[origin].tensor.shape().is_empty()
    };
    let copies: HashSet<usize> = rewriter
        .under(selected)
        .iter()
        .filter(is_weight)
        .copied()
        .collect();
    let is_candidate = |branch: &String| {
        !branch.starts_with(selected)
            && !is_optimizer_state(branch)
            && rewriter.under(branch).len() >= copies.len()
    };
    let mut candidates: Vec<_> = branches(rewriter, "").filter(is_candidate).collect();
    candidates.sort_by_key(|branch| rewriter.under(branch).len());

    let complete = |branch: String| {
        let outside = rewriter
            .under(&branch)
            .iter()
            .copied()
            .filter(|&origin| !rewriter.stored[origin].key.starts_with(selected));
        let counterparts = prefixes_of(rewriter, &branch)
            .into_iter()
            .find_map(|prefix| {
                let original = Original::new(rewriter, outside.clone(), prefix);
                let in_full = |copy_prefix: &String| {
                    let counterparts = original
                        .by_name(copy_prefix)
                        .or_else(|| original.by_certain_order(copy_prefix))?;
                    let placed: HashSet<_> = counterparts.values().copied().collect();
                    copies.is_subset(&placed).then_some(counterparts)
                };
                copy_prefixes.iter().find_map(in_full)
            })?;
        Some(Completion {
            branch,
            counterparts,
        })
    };
    let mut completions = candidates
        .into_iter()
        .take(MOST_CANDIDATES)
        .filter_map(complete);
    let first = completions.next()?;
    let originals = |completion: &Completion| -> HashSet<_> {
        completion
            .counterparts
            .keys()
            .map(|&origin| rewriter.stored[origin].tensor.identity())
            .collect()
    };
    completions
        .all(|other| originals(&other) == originals(&first))
        .then_some(first)
}

fn is_weight(stored: &Stored) -> bool {
    stored.tensor.dtype.is_float() && !is_named_inert(&stored.key, stored.tensor.shape())
}

impl<'a> Original<'a> {
    pub fn new(
        rewriter: &'a Rewriter,
        origins: impl IntoIterator<Item = usize>,
        prefix: String,
    ) -> Self {
        let belongs = |&origin: &usize| {
            let stored = rewriter.own().get(origin);
            stored.is_some_and(|stored| is_weight(stored) && stored.key.starts_with(&prefix))
        };
        let mut weights: Vec<_> = origins.into_iter().filter(belongs).collect();
        weights.sort_unstable();
        weights.dedup();
        Self {
            rewriter,
            prefix,
            weights,
        }
    }

    /// The paths of its copies among `others`, but for aliases and an optimizer's state.
    pub fn copies(&self, others: &HashSet<usize>) -> Vec<String> {
        let is_rival = |prefix: &String| {
            let counterparts = self
                .by_name(prefix)
                .or_else(|| self.by_order(prefix, Direction::Forward))
                .unwrap_or_default();
            let differs = |(&own, &other): (&usize, &usize)| {
                self.stored(own).tensor.identity() != self.stored(other).tensor.identity()
            };
            counterparts.values().all(|other| others.contains(other))
                && counterparts.iter().any(differs)
        };
        let prefixes = self.likely_prefixes(others).into_iter().filter(is_rival);
        prefixes
            .map(|prefix| prefix.trim_end_matches('.').into())
            .collect()
    }

    /// What comes before the name of one of its largest tensors, or before the start of a list.
    fn likely_prefixes(&self, others: &HashSet<usize>) -> Vec<String> {
        let mut largest = self.weights.clone();
        largest.sort_by_key(|&origin| std::cmp::Reverse(self.stored(origin).tensor.count()));
        let mut endings: Vec<_> = largest
            .iter()
            .take(4)
            .flat_map(|&origin| DOTS.map(|dot| self.name(origin).replace('.', dot)))
            .collect();
        let shapes: HashSet<_> = self
            .weights
            .iter()
            .map(|&origin| self.stored(origin).tensor.shape())
            .collect();
        endings.push("0".into());
        let mut others: Vec<_> = others.iter().copied().collect();
        others.sort_unstable();
        let candidates = others
            .iter()
            .map(|&origin| self.stored(origin))
            .filter(|stored| shapes.contains(stored.tensor.shape()));
        let prefixes = candidates.flat_map(|stored| {
            endings
                .iter()
                .filter_map(|ending| stored.key.strip_suffix(ending.as_str()))
        });
        let plausible =
            prefixes.filter(|prefix| prefix.ends_with('.') && !is_optimizer_state(prefix));
        text::distinct(plausible)
            .into_iter()
            .take(MOST_CANDIDATES)
            .map(String::from)
            .collect()
    }

    fn by_name(&self, prefix: &str) -> Option<Counterparts> {
        let counterpart = |&own: &usize| {
            let find = |dot: &&str| {
                self.rewriter
                    .find(&[prefix, &self.name(own).replace('.', dot)].concat())
            };
            let other = DOTS.iter().find_map(find)?;
            self.have_one_shape(own, other).then_some((own, other))
        };
        self.if_most_of_it(self.weights.iter().filter_map(counterpart).collect())
    }

    /// The order must leave no doubt which parameters the list skips.
    fn by_certain_order(&self, prefix: &str) -> Option<Counterparts> {
        let forward = self.by_order(prefix, Direction::Forward)?;
        (self.by_order(prefix, Direction::Backward)? == forward).then_some(forward)
    }

    /// Pairs each element of a list with the next parameter of its shape.
    fn by_order(&self, prefix: &str, direction: Direction) -> Option<Counterparts> {
        let mut list: Vec<_> = (0..)
            .map_while(|index: usize| self.rewriter.find(&format!("{prefix}{index}")))
            .collect();
        let mut seen = HashSet::default();
        let mut parameters = self.weights.clone();
        parameters.retain(|&origin| {
            !Key(&self.stored(origin).key).leaf().starts_with("running_")
                && seen.insert(self.stored(origin).tensor.identity())
        });
        if direction == Direction::Backward {
            list.reverse();
            parameters.reverse();
        }
        let mut parameters = parameters.into_iter();
        let pair = |element| {
            Some((
                parameters.find(|&own| self.have_one_shape(own, element))?,
                element,
            ))
        };
        self.if_most_of_it(list.into_iter().map(pair).collect::<Option<_>>()?)
    }

    /// Adds the aliases of the tensors that have a counterpart, and then wants half of all
    /// elements.
    fn if_most_of_it(&self, mut counterparts: Counterparts) -> Option<Counterparts> {
        let identity = |origin: usize| self.stored(origin).tensor.identity();
        let by_identity: HashMap<_, _> = counterparts
            .iter()
            .map(|(&own, &other)| (identity(own), other))
            .collect();
        for &own in &self.weights {
            if let Some(&other) = by_identity.get(&identity(own)) {
                counterparts.entry(own).or_insert(other);
            }
        }
        let size = |&origin: &usize| self.stored(origin).tensor.count() as u128;
        let covered: u128 = counterparts.keys().map(size).sum();
        (covered > 0 && 2 * covered >= self.weights.iter().map(size).sum()).then_some(counterparts)
    }

    fn stored(&self, origin: usize) -> &'a Stored {
        &self.rewriter.stored[origin]
    }

    fn name(&self, origin: usize) -> &'a str {
        &self.stored(origin).key[self.prefix.len()..]
    }

    fn have_one_shape(&self, a: usize, b: usize) -> bool {
        self.stored(a).tensor.shape() == self.stored(b).tensor.shape()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Forward,
    Backward,
}
