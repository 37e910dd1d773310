//! FP8 weights and the tensors that go with them.
//!
//! Every companion of a weight is consumed by its decoding, or is known to say nothing about it.
//! Any other companion makes the weight unreadable.

mod declaration;
mod scales;

use foldhash::{HashMap, HashSet};

use self::declaration::Declaration;
use self::scales::Encoding;
use super::table::{Entry, Removed, Step, Table};
use crate::error::{Result, bail};
use crate::format::Checkpoint;
use crate::key::Key;
use crate::tensor::Tensor;
use crate::text;

/// Words that mark a tensor as a term of some quantization.
const TERMS: [&str; 10] = [
    "scale",
    "scales",
    "qscale",
    "zero",
    "zeros",
    "amax",
    "quant",
    "quantizer",
    "idx",
    "offset",
];
/// What else than a weight may be quantized.
const ACTIVATIONS: [&str; 13] = [
    "input",
    "output",
    "act",
    "activation",
    "k",
    "v",
    "q",
    "kv",
    "prob",
    "kv_cache",
    "k_bmm",
    "v_bmm",
    "q_bmm",
];
/// What lies beside a weight in a module that is not quantized at all.
const ORDINARY: [&str; 4] = [
    "logit_scale",
    "running_mean",
    "running_var",
    "num_batches_tracked",
];
/// ComfyUI's description of a layer, and its mark on a whole model.
const COMFY_DESCRIPTION: &str = "comfy_quant";
const COMFY_MARK: &str = "scaled_fp8";

pub struct Fp8 {
    keeps_stored: bool,
    /// What `config.json` says, or why that cannot be known.
    declaration: Result<Declaration>,
}

/// What a tensor beside a weight means for it.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Scale,
    Description,
    /// Left over from quantizing, or about activations.
    Spent,
    /// A parameter in its own right.
    Independent,
    Unknown,
}

struct Companion<'a> {
    entry: &'a Entry,
    position: usize,
    role: Role,
}

/// The table's tensors by the module that they belong to.
struct Modules<'a> {
    entries: &'a [Entry],
    members: HashMap<&'a str, Vec<usize>>,
}

impl Fp8 {
    pub fn new(checkpoint: &Checkpoint, keeps_stored: bool) -> Self {
        let has_fp8 = || {
            checkpoint
                .tensors
                .iter()
                .any(|stored| stored.tensor.dtype.is_float8())
        };
        let declaration = match &checkpoint.folder {
            Some(folder) if !keeps_stored && has_fp8() => Declaration::read(&**folder),
            _ => Ok(Declaration::default()),
        };
        Self {
            keeps_stored,
            declaration,
        }
    }

    /// Multiplies each scaled weight by its scale. Its companions leave the table.
    pub fn apply(&self, table: &mut Table) {
        if !table.entries.iter().any(is_weight) {
            return;
        }
        let stored = table.entries.clone();
        let modules = Modules::new(&stored);
        let mut consumed = HashSet::default();
        let mut spent = HashSet::default();
        let mut parents = HashSet::default();
        for entry in table.entries.iter_mut().filter(|entry| is_weight(entry)) {
            let companions = modules.companions_of(entry);
            if self.keeps_stored {
                entry.marks.lacks_scale = companions
                    .iter()
                    .any(|companion| companion.role != Role::Spent);
                continue;
            }
            match self.widen(entry, &companions) {
                Ok(None) => continue,
                Ok(Some(widened)) => entry.tensor = widened,
                Err(error) => {
                    entry.tensor =
                        Tensor::unreadable(entry.tensor.dtype, entry.tensor.shape(), error);
                    continue;
                }
            }
            entry.took(Step::Scale);
            for companion in companions {
                if companion.role == Role::Spent {
                    spent.insert(companion.position);
                } else {
                    entry.origins.extend_from_slice(&companion.entry.origins);
                    consumed.insert(companion.position);
                }
            }
            parents.insert(Key(&entry.key).parent().parent().to_string());
        }
        // An attention's cache has scales too.
        spent.extend(
            parents
                .iter()
                .flat_map(|parent| modules.activation_terms(parent)),
        );
        for (position, entry) in std::mem::take(&mut table.entries).into_iter().enumerate() {
            if spent.contains(&position)
                || (!consumed.is_empty() && Key(&entry.key).leaf() == COMFY_MARK)
            {
                table.removed.push(Removed {
                    entry,
                    by: Step::Scale,
                });
            } else if !consumed.contains(&position) {
                table.entries.push(entry);
            }
        }
    }

    /// `None` for FP8 values that stand for themselves.
    fn widen(&self, weight: &Entry, companions: &[Companion<'_>]) -> Result<Option<Tensor>> {
        let with_role = |role| {
            companions
                .iter()
                .filter(move |companion| companion.role == role)
                .map(|companion| companion.entry)
        };
        let scales: Vec<_> = with_role(Role::Scale).collect();
        let description = with_role(Role::Description).next();
        let unknown: Vec<_> = with_role(Role::Unknown).collect();
        let declaration = self.declaration.as_ref().map_err(Clone::clone);
        match (&scales[..], &unknown[..]) {
            ([scale], []) => {
                let encoding = Encoding {
                    weight: &weight.tensor,
                    scale,
                    description,
                    declaration,
                };
                encoding.decode().map(Some)
            }
            ([], [])
                if description.is_some()
                    || declaration.is_ok_and(|declared| declared.method.is_some()) =>
            {
                bail!(
                    Cast,
                    "FP8 weights are declared as scaled, but no scale lies beside this one; open the whole model's folder"
                )
            }
            ([], []) => Ok(None),
            _ => {
                let describe = |entry: &&Entry| format!("{} ({})", entry.key, entry.tensor.dtype);
                bail!(
                    Cast,
                    "these FP8 values need a scale, and it is unclear how {} applies; dequantize the checkpoint in Python",
                    text::list(scales.iter().chain(&unknown).map(describe))
                )
            }
        }
    }
}

impl<'a> Modules<'a> {
    fn new(entries: &'a [Entry]) -> Self {
        let mut members = HashMap::<_, Vec<_>>::default();
        for (position, entry) in entries.iter().enumerate() {
            if !is_weight(entry) {
                members
                    .entry(split_owner(&entry.key).0)
                    .or_default()
                    .push(position);
            }
        }
        Self { entries, members }
    }

    fn members(&self, module: &str) -> impl Iterator<Item = usize> + use<'_> {
        self.members.get(module).into_iter().flatten().copied()
    }

    fn companions_of(&self, weight: &Entry) -> Vec<Companion<'a>> {
        let (module, weight_name) = split_owner(&weight.key);
        let mut companions = Vec::new();
        for position in self.members(module) {
            let entry = &self.entries[position];
            let role = role(split_owner(&entry.key).1, weight_name);
            if role != Role::Independent {
                companions.push(Companion {
                    entry,
                    position,
                    role,
                });
            }
        }
        // Beside several weights, a scale that names another one is not this one's.
        if weight_name != "weight"
            && companions
                .iter()
                .any(|companion| companion.role == Role::Scale)
        {
            companions.retain(|companion| {
                companion.role != Role::Unknown
                    || split_owner(&companion.entry.key).1.contains(weight_name)
            });
        }
        companions
    }

    fn activation_terms(&self, module: &str) -> Vec<usize> {
        let is_activation = |&position: &usize| {
            let Entry { key, tensor, .. } = &self.entries[position];
            tensor.count() == 1 && is_about_activations(split_owner(key).1)
        };
        self.members(module).filter(is_activation).collect()
    }
}

fn is_weight(entry: &Entry) -> bool {
    entry.tensor.dtype.is_float8() && !is_term(split_owner(&entry.key).1)
}

fn is_term(name: &str) -> bool {
    name.split(['_', '.']).any(|word| TERMS.contains(&word))
}

/// A key's module and the rest. A quantizer belongs to the module around it, and so do the parts
/// of a weight that is a tensor subclass.
fn split_owner(key: &str) -> (&str, &str) {
    let module = Key(key).parent();
    let (outer, name) = (module.parent().0, module.leaf());
    if name.ends_with("_quantizer") || name == "weight" {
        return (outer, key[outer.len()..].trim_start_matches('.'));
    }
    (module.0, Key(key).leaf())
}

/// Scales that smooth an activation were folded into the weight, so they are not among these.
fn is_about_activations(name: &str) -> bool {
    const ENDINGS: [&str; 7] = [
        "_scale",
        "_scale_ub",
        "_global_scale",
        "_zero_point",
        "_quantizer._amax",
        "_quantizer._scale",
        "_amax",
    ];
    let subject = ENDINGS
        .iter()
        .filter_map(|ending| name.strip_suffix(ending))
        .chain(name.strip_prefix("scale_"));
    subject
        .into_iter()
        .any(|subject| ACTIVATIONS.contains(&subject))
}

fn role(name: &str, weight: &str) -> Role {
    match name.strip_prefix(weight) {
        _ if weight == "bias" && !name.starts_with("bias") => Role::Independent,
        Some("_scale" | "_scale_inv" | "_quantizer._scale") => Role::Scale,
        Some("_quantizer._amax" | "_activation_scale" | "_input_scale") => Role::Spent,
        _ if name.strip_prefix("scale_") == Some(weight) => Role::Scale,
        _ if name == COMFY_DESCRIPTION => Role::Description,
        _ if is_about_activations(name) => Role::Spent,
        _ if name == COMFY_MARK || name.ends_with("bias") || ORDINARY.contains(&name) => {
            Role::Independent
        }
        _ if is_term(name) || weight == "weight" => Role::Unknown,
        _ => Role::Independent,
    }
}
