//! The tensors that no slot took: harmless, or a fault.
//!
//! Two kinds are harmless only by their values, so those are read: rotary frequencies, and copies.

use foldhash::{HashMap, HashSet};
use half::{bf16, f16};

use super::fault::{Fault, FaultKind};
use super::target::TargetKind;
use super::{Fitting, Plan};
use crate::key::Key;
use crate::read::compare::{fetch_opening_values, look_equal, opening_values, samples};
use crate::read::{Reader, fetch_together};
use crate::rewrite::{Entry, Rewriter, Statement};
use crate::tensor::{DType, Identity, Tensor};

/// Buffers that a model works out for itself, or that count steps.
const INERT: [&str; 5] = [
    "num_batches_tracked",
    "n_averaged",
    "position_ids",
    "masked_bias",
    FREQUENCIES,
];
const FREQUENCIES: &str = "inv_freq";
/// Of the used entries that start as an unused one does.
const MOST_COMPARED: usize = 4;
const MOST_FREQUENCIES: usize = 1 << 16;

/// An entry that goes unused with good reason.
#[derive(Clone, Copy)]
pub struct Ignored {
    pub entry: usize,
    pub reason: Reason,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Reason {
    Allowed,
    /// It is a fresh module's.
    Replaced,
    Inert,
    /// The same view of the same storage as this entry, which was used.
    AliasOf(usize),
    /// The same values as this entry, as a tied tensor has after a conversion.
    CopyOf(usize),
}

#[derive(Clone, Copy, PartialEq)]
enum Use {
    None,
    /// A bit for each part of a fused tensor that no slot has taken.
    AllBut(u32),
    Whole,
}

/// The entries that were used, to find an unused one's original among them.
struct Originals<'a> {
    entries: &'a [Entry],
    by_identity: HashMap<Identity<'a>, usize>,
    by_values: HashMap<Glimpse<'a>, Vec<usize>>,
}

#[derive(PartialEq, Eq, Hash)]
struct Glimpse<'a> {
    shape: &'a [usize],
    opening_values: Vec<u64>,
}

/// Whether a key and a shape are those of a buffer that no model needs from a file.
pub fn is_named_inert(key: &str, shape: &[usize]) -> bool {
    let is_square = matches!(shape, [ones @ .., rows, columns] if rows == columns && ones.iter().all(|&dim| dim == 1));
    let is_in_attention = || {
        ["attn", "attention"]
            .iter()
            .any(|word| Key(key).parent().leaf().contains(word))
    };
    match Key(key).leaf() {
        "causal_mask" | "tril" => is_square,
        "bias" => is_square && shape.len() == 4 && is_in_attention(),
        "mask" | "attn_mask" => is_square && is_in_attention(),
        leaf => INERT.contains(&leaf),
    }
}

pub fn is_allowed(rewriter: &Rewriter, entry: &Entry) -> bool {
    let is_named = |key: &str| rewriter.states_of(key, Statement::AllowUnused);
    is_named(&entry.key) || is_named(&rewriter.origin(entry).key)
}

pub(super) fn account_for_entries(fitting: Fitting<'_>, plan: &mut Plan) {
    let Fitting {
        rewriter,
        table,
        target,
    } = fitting;
    let uses = uses(fitting, plan);
    let replaced: HashSet<_> = plan
        .fresh
        .iter()
        .flat_map(|fresh| fresh.replaced())
        .collect();
    let frequencies = table
        .entries
        .iter()
        .filter(|entry| Key(&entry.key).leaf() == FREQUENCIES);
    fetch_together(
        frequencies
            .map(|entry| &entry.tensor)
            .filter(|tensor| tensor.count() <= MOST_FREQUENCIES),
    );
    let mut leftovers = Vec::new();
    for (position, entry) in table
        .entries
        .iter()
        .enumerate()
        .filter(|&(position, _)| uses[position] != Use::Whole)
    {
        let reason = if replaced.contains(&position) || rewriter.is_fresh(&entry.key) {
            Reason::Replaced
        } else if is_allowed(rewriter, entry) {
            Reason::Allowed
        } else if is_named_inert(&entry.key, entry.tensor.shape())
            && !has_learned_frequencies(entry)
        {
            Reason::Inert
        } else {
            leftovers.push(position);
            continue;
        };
        plan.ignored.push(Ignored {
            entry: position,
            reason,
        });
    }
    if leftovers.is_empty() {
        return;
    }
    let mut originals = Originals::new(fitting, &uses);
    // While a slot is empty, a copy may be what it needs under another name.
    if plan.missing.is_empty() {
        originals.glimpse_at_values(&uses, &leftovers);
    }
    let absent: HashSet<&str> = target.absent.iter().map(String::as_str).collect();
    for position in leftovers {
        let entry = &table.entries[position];
        if let Some(reason) = originals.of(entry) {
            if let Reason::CopyOf(original) = reason {
                plan.presume_copy(
                    &rewriter.origin(entry).key,
                    &entry.tensor,
                    &table.entries[original].tensor,
                );
            }
            plan.ignored.push(Ignored {
                entry: position,
                reason,
            });
            continue;
        }
        let mut fault = Fault::about(rewriter, entry, FaultKind::Unused);
        if uses[position] != Use::None {
            fault = fault.noting("the model takes only some of its parts");
        } else if absent.contains(&*entry.key) && target.kind == TargetKind::Model {
            fault = fault.noting("the model's is None; enable it in the layer's config");
        } else if Key(&entry.key).leaf() == FREQUENCIES {
            fault = fault.noting("learned or scaled, so no base gives these frequencies");
        }
        plan.unused.push(position);
        plan.faults.push(fault);
    }
}

fn uses(Fitting { table, target, .. }: Fitting<'_>, plan: &Plan) -> Vec<Use> {
    let mut uses = vec![Use::None; table.entries.len()];
    for (slot, found) in target.slots.iter().zip(&plan.matches) {
        let Some(found) = found else { continue };
        if let Some(gain) = found.gain {
            uses[gain] = Use::Whole;
        }
        let parts_left = match (slot.spellings[found.spelling].part, uses[found.entry]) {
            (Some(part), Use::None) => ((1 << part.count) - 1) & !(1 << part.index),
            (Some(part), Use::AllBut(left)) => left & !(1 << part.index),
            _ => 0,
        };
        uses[found.entry] = if parts_left == 0 {
            Use::Whole
        } else {
            Use::AllBut(parts_left)
        };
    }
    uses
}

impl<'a> Originals<'a> {
    fn new(
        Fitting {
            rewriter, table, ..
        }: Fitting<'a>,
        uses: &[Use],
    ) -> Self {
        let mut by_identity = HashMap::default();
        for (position, entry) in table
            .entries
            .iter()
            .enumerate()
            .filter(|&(position, _)| uses[position] == Use::Whole)
        {
            by_identity.insert(entry.tensor.identity(), position);
            // A transposed or cast tensor was still used whole, and a rank's share stands for the
            // whole.
            let stored = &rewriter.origin(entry).tensor;
            if stored.count() == entry.tensor.count() || entry.tensor.is_share {
                by_identity.insert(stored.identity(), position);
            }
        }
        Self {
            entries: &table.entries,
            by_identity,
            by_values: HashMap::default(),
        }
    }

    /// Looks at the used entries that have the shape of a leftover.
    fn glimpse_at_values(&mut self, uses: &[Use], leftovers: &[usize]) {
        let tensors = leftovers
            .iter()
            .map(|&position| &self.entries[position].tensor);
        let strangers = tensors.filter(|tensor| !self.by_identity.contains_key(&tensor.identity()));
        let strangers: Vec<_> = strangers.collect();
        let shapes: HashSet<_> = strangers.iter().map(|tensor| tensor.shape()).collect();
        let tensor_at = |position: usize| &self.entries[position].tensor;
        let candidates: Vec<_> = (0..self.entries.len())
            .filter(|&position| {
                uses[position] == Use::Whole && shapes.contains(tensor_at(position).shape())
            })
            .collect();
        if candidates.is_empty() {
            return;
        }
        fetch_opening_values(
            candidates
                .iter()
                .copied()
                .map(tensor_at)
                .chain(strangers.iter().copied()),
        );
        for position in candidates {
            if let Some(glimpse) = Glimpse::of(tensor_at(position)) {
                self.by_values.entry(glimpse).or_default().push(position);
            }
        }
        self.fetch_samples(&strangers);
    }

    /// Fetches together what [`of`](Self::of) will compare, where that lies on a server.
    fn fetch_samples(&self, strangers: &[&Tensor]) {
        let mut wanted = Vec::new();
        for stranger in strangers.iter().filter(|tensor| tensor.is_remote()) {
            let lookalikes = Glimpse::of(stranger).and_then(|glimpse| self.by_values.get(&glimpse));
            for &position in lookalikes.into_iter().flatten().take(MOST_COMPARED) {
                wanted.extend(
                    samples(stranger, &self.entries[position].tensor)
                        .into_iter()
                        .flatten(),
                );
            }
        }
        fetch_together(&wanted);
    }

    fn of(&self, entry: &Entry) -> Option<Reason> {
        if let Some(&original) = self.by_identity.get(&entry.tensor.identity()) {
            return Some(Reason::AliasOf(original));
        }
        if self.by_values.is_empty() {
            return None;
        }
        let glimpse = Glimpse::of(&entry.tensor)?;
        // Fresh norms and biases are equal by chance. A tied bias lies next to its original, and an
        // embedding may start with a row of zeros.
        let is_flat = glimpse
            .opening_values
            .iter()
            .all(|&value| value == glimpse.opening_values[0]);
        let may_be_chance = |original: &Entry| {
            let is_tied_bias = Key(&entry.key).parent().parent() == Key(&original.key).parent()
                && Key(&entry.key).leaf() == Key(&original.key).leaf();
            is_flat && !is_tied_bias && !has_varied_end(&entry.tensor)
        };
        let is_original = |&&position: &&usize| {
            let original = &self.entries[position];
            !may_be_chance(original) && look_equal(&entry.tensor, &original.tensor)
        };
        let original = self
            .by_values
            .get(&glimpse)?
            .iter()
            .take(MOST_COMPARED)
            .find(is_original)?;
        Some(Reason::CopyOf(*original))
    }
}

impl<'a> Glimpse<'a> {
    fn of(tensor: &'a Tensor) -> Option<Self> {
        Some(Self {
            shape: tensor.shape(),
            opening_values: opening_values(tensor)?,
        })
    }
}

fn has_varied_end(tensor: &Tensor) -> bool {
    let &[rows @ 1..=usize::MAX, _, ..] = tensor.shape() else {
        return false;
    };
    let last_row = opening_values(&tensor.narrow(0, rows - 1, 1)).unwrap_or_default();
    last_row.iter().any(|&value| value != last_row[0])
}

/// Whether an `inv_freq` is anything but the powers of one number, from the zeroth on.
fn has_learned_frequencies(Entry { key, tensor, .. }: &Entry) -> bool {
    if Key(key).leaf() != FREQUENCIES {
        return false;
    }
    let read = Some(tensor)
        .filter(|tensor| tensor.count() <= MOST_FREQUENCIES)
        .map(|tensor| Reader::read_serially(tensor, DType::F64));
    match read {
        Some(Ok(values)) => !are_powers(&values.into_vec()),
        _ => true,
    }
}

fn are_powers(values: &[f64]) -> bool {
    // Files often hold them rounded to 16 bits, whatever their dtype.
    let all_survive = |round: fn(f64) -> f64| values.iter().all(|&value| round(value) == value);
    let (relative, absolute) = if all_survive(|x| bf16::from_f64(x).to_f64()) {
        (bf16::EPSILON.to_f64() / 2.0, 0.0)
    } else if all_survive(|x| f16::from_f64(x).to_f64()) {
        (
            f16::EPSILON.to_f64() / 2.0,
            f16::MIN_POSITIVE_SUBNORMAL.to_f64(),
        )
    } else {
        (16.0 * f64::from(f32::EPSILON), 0.0)
    };
    // Each value leaves a range for the ratio, and one ratio must lie in all of them.
    let (mut least, mut most) = (0.0, f64::INFINITY);
    for (power, &value) in values.iter().enumerate().skip(1) {
        let error = relative * value + absolute;
        let root = |bound: f64| bound.max(0.0).powf(1.0 / power as f64);
        least = root(value - error).max(least);
        most = root(value + error).min(most);
    }
    values.first().is_none_or(|&first| first == 1.0) && least <= most
}
