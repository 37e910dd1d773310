//! Where the target is a file with the same weights, their values leave no doubt.

use foldhash::{HashMap, HashSet};

use crate::read::compare::{are_equal, opening_values};
use crate::rewrite::{Entry, Step, Table};
use crate::suggest::draft::Draft;
use crate::suggest::modules::Module;
use crate::suggest::sides::{Both, Pair};
use crate::tensor::{Dims, Tensor};

/// Two modules with equal weights that no other module has.
pub struct Proof {
    pub pair: Pair,
    pub is_transposed: bool,
}

#[derive(PartialEq, Eq, Hash)]
struct Glimpse {
    shape: Dims,
    values: Vec<u64>,
}

/// The modules that show one glimpse.
#[derive(Default)]
struct Lookalikes {
    targets: Vec<usize>,
    /// Each with whether it shows the glimpse only when it is transposed.
    sources: Vec<(usize, bool)>,
}

pub fn pair(modules: Both<&[Module]>, tables: Both<&Table>) -> Vec<Proof> {
    let source_weight = |source: usize| {
        Some(
            &tables
                .source
                .get(modules.source[source].weight_key())?
                .tensor,
        )
    };
    let target_weight = |target: usize| {
        Some(
            &tables
                .target
                .get(modules.target[target].weight_key())?
                .tensor,
        )
    };
    let mut by_glimpse = HashMap::<Glimpse, Lookalikes>::default();
    for target in 0..modules.target.len() {
        if let Some(glimpse) = target_weight(target).and_then(Glimpse::of) {
            by_glimpse.entry(glimpse).or_default().targets.push(target);
        }
    }
    for source in 0..modules.source.len() {
        let Some(weight) = source_weight(source) else {
            continue;
        };
        let seen_as = |tensor: &Tensor| {
            Glimpse::of(tensor).filter(|glimpse| by_glimpse.contains_key(glimpse))
        };
        let as_it_is = seen_as(weight).map(|glimpse| (glimpse, false));
        let seen = as_it_is.or_else(|| {
            Some((
                seen_as(&(weight.shape().len() == 2).then(|| weight.transpose())?)?,
                true,
            ))
        });
        if let Some((glimpse, is_transposed)) = seen {
            by_glimpse
                .entry(glimpse)
                .or_default()
                .sources
                .push((source, is_transposed));
        }
    }
    let prove = |lookalikes: &Lookalikes| {
        let (&[(source, is_transposed)], &[target]) =
            (&lookalikes.sources[..], &lookalikes.targets[..])
        else {
            return None;
        };
        let weight = source_weight(source)?;
        let weight = if is_transposed {
            weight.transpose()
        } else {
            weight.clone()
        };
        are_equal(&weight, target_weight(target)?).then_some(Proof {
            pair: Pair { source, target },
            is_transposed,
        })
    };
    let mut proofs: Vec<_> = by_glimpse.values().filter_map(prove).collect();
    proofs.sort_by_key(|proof| proof.pair);
    proofs
}

/// A presumption needs no asking if all that it made equals the twin's tensors. `first_rule` is the
/// table's number for the draft's first rule.
pub fn confirm_presumptions(draft: &mut Draft<'_>, first_rule: usize, twin: &Table) {
    let entries = &draft.table.entries;
    draft.presumptions.retain(|presumption| {
        let is_made_by_it = |entry: &&Entry| {
            presumption.rules.clone().any(|rule| {
                entry
                    .steps
                    .contains(&Step::Rule((first_rule + rule) as u32))
            })
        };
        let made = || entries.iter().filter(is_made_by_it);
        let is_confirmed = |entry: &Entry| {
            twin.get(&entry.key)
                .is_some_and(|other| are_equal(&entry.tensor, &other.tensor))
        };
        !(made().any(|entry| Glimpse::of(&entry.tensor).is_some()) && made().all(is_confirmed))
    });
}

/// The keys that both have, with other values.
pub fn unequal(table: &Table, twin: &Table, proven: &HashSet<&str>) -> Vec<String> {
    let differs = |entry: &&Entry| {
        !proven.contains(&*entry.key)
            && twin
                .get(&entry.key)
                .is_some_and(|other| !are_equal(&entry.tensor, &other.tensor))
    };
    table
        .entries
        .iter()
        .filter(differs)
        .map(|entry| entry.key.to_string())
        .collect()
}

impl Glimpse {
    /// `None` for one value over and over, which fresh norms have in common.
    fn of(tensor: &Tensor) -> Option<Self> {
        let values = opening_values(tensor)?;
        let is_varied = values.iter().any(|&value| value != values[0]);
        is_varied.then(|| Self {
            shape: tensor.shape().into(),
            values,
        })
    }
}
