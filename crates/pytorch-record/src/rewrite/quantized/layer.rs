//! A quantized weight's codes and the tensors beside them.

use foldhash::HashMap;

use super::Quantization;
use super::config::Config;
use super::names::{Role, is_about_activations, is_term, role, split_owner};
use crate::error::{Error, Result, bail, error};
use crate::format::Stored;
use crate::read::Reader;
use crate::rewrite::table::Entry;
use crate::tensor::{DType, Tensor};
use crate::text;

const LONGEST_DESCRIPTION: usize = 1 << 16;

/// The table's tensors before any is decoded.
pub struct Model<'a> {
    pub entries: &'a [Entry],
    pub stored: &'a [Stored],
    pub quantization: &'a Quantization,
    positions: HashMap<&'a str, usize>,
    /// By module.
    members: HashMap<&'a str, Vec<usize>>,
}

pub struct Layer<'a> {
    pub model: &'a Model<'a>,
    pub codes: &'a Entry,
    /// The dense weight's.
    pub key: &'a str,
    /// The positions of the parts that the decoding reads.
    pub taken: Vec<usize>,
    companions: Vec<Companion<'a>>,
}

#[derive(Clone, Copy)]
pub struct Companion<'a> {
    pub entry: &'a Entry,
    pub position: usize,
    pub role: Role,
}

impl<'a> Model<'a> {
    pub fn new(entries: &'a [Entry], stored: &'a [Stored], quantization: &'a Quantization) -> Self {
        let mut members = HashMap::<_, Vec<_>>::default();
        for (position, entry) in entries
            .iter()
            .enumerate()
            .filter(|(_, entry)| !super::fp8::is_weight(entry))
        {
            members
                .entry(split_owner(&entry.key).0)
                .or_default()
                .push(position);
        }
        let positions = entries.iter().map(|entry| &*entry.key).zip(0..).collect();
        Self {
            entries,
            stored,
            quantization,
            positions,
            members,
        }
    }

    /// The tensor whose key is these two joined.
    pub fn find(&self, stem: &str, ending: &str) -> Option<&'a Tensor> {
        Some(&self.entries[self.position(stem, ending)?].tensor)
    }

    pub fn config(&self) -> Result<&'a Config> {
        self.quantization.config.as_ref().map_err(Error::clone)
    }

    pub fn method(&self) -> Option<&'a str> {
        self.quantization.method()
    }

    pub fn has_terms_beside(&self, key: &str) -> bool {
        let is_other_term = |position: usize| {
            let other = &*self.entries[position].key;
            other != key && is_term(split_owner(other).1)
        };
        self.members(split_owner(key).0).any(is_other_term)
    }

    pub fn activation_terms(&self, module: &str) -> Vec<usize> {
        let is_activation = |&position: &usize| {
            let Entry { key, tensor, .. } = &self.entries[position];
            tensor.count() == 1 && is_about_activations(split_owner(key).1)
        };
        self.members(module).filter(is_activation).collect()
    }

    fn position(&self, stem: &str, ending: &str) -> Option<usize> {
        self.positions
            .get([stem, ending].concat().as_str())
            .copied()
    }

    fn members(&self, module: &str) -> impl Iterator<Item = usize> + use<'_> {
        self.members.get(module).into_iter().flatten().copied()
    }
}

impl<'a> Layer<'a> {
    pub fn new(model: &'a Model<'a>, position: usize, key: &'a str) -> Self {
        let codes = &model.entries[position];
        let (module, weight) = (split_owner(&codes.key).0, split_owner(key).1);
        let companion = |position| {
            let entry: &Entry = &model.entries[position];
            Companion {
                entry,
                position,
                role: role(split_owner(&entry.key).1, weight),
            }
        };
        let mut companions: Vec<_> = model
            .members(module)
            .filter(|&other| other != position)
            .map(companion)
            .collect();
        companions.retain(|companion| companion.role != Role::Independent);
        // Beside several weights, a term that names another one is not this one's.
        let is_own =
            |companion: &Companion<'_>| split_owner(&companion.entry.key).1.contains(weight);
        if weight != "weight" && companions.iter().any(is_own) {
            companions.retain(|companion| companion.role != Role::Unknown || is_own(companion));
        }
        Self {
            model,
            codes,
            key,
            taken: Vec::new(),
            companions,
        }
    }

    /// The part whose key is the codes' with `old` at its end made `new`.
    pub fn optional(&mut self, old: &str, new: &str) -> Option<&'a Tensor> {
        let position = self
            .model
            .position(self.codes.key.strip_suffix(old)?, new)?;
        self.taken.push(position);
        Some(&self.model.entries[position].tensor)
    }

    pub fn part(&mut self, old: &str, new: &str) -> Result<&'a Tensor> {
        let (key, stem) = (
            &self.codes.key,
            self.codes.key.strip_suffix(old).unwrap_or_default(),
        );
        self.optional(old, new).ok_or_else(|| {
            error!(
                Damaged,
                "{key} is quantized, but {stem}{new} is missing; open the whole model's folder"
            )
        })
    }

    pub fn untaken(&self) -> impl Iterator<Item = Companion<'a>> + use<'a, '_> {
        self.companions
            .iter()
            .copied()
            .filter(|companion| !self.taken.contains(&companion.position))
    }

    pub fn check_all_taken(&self) -> Result<()> {
        let unknown: Vec<_> = self
            .untaken()
            .filter(|companion| companion.role != Role::Spent)
            .collect();
        if !unknown.is_empty() {
            bail!(
                Unsupported,
                "it is quantized, and it is unclear how {} applies; {WAYS_OUT}",
                describe(&unknown)
            );
        }
        Ok(())
    }
}

const WAYS_OUT: &str = "dequantize the checkpoint in Python, or take its tensors as they are with with_quantized_as_stored()";

/// For a variant that is known by name.
pub fn not_implemented(variant: impl std::fmt::Display) -> Error {
    error!(
        Unsupported,
        "it is quantized as {variant}, which is not implemented; {WAYS_OUT}"
    )
}

pub fn describe(companions: &[Companion<'_>]) -> String {
    text::list(
        companions
            .iter()
            .map(|Companion { entry, .. }| format!("{} ({})", entry.key, entry.tensor.dtype)),
    )
}

/// Parses JSON that is stored as a tensor of bytes.
pub fn description<T: serde::de::DeserializeOwned>(tensor: &Tensor) -> Result<Option<T>> {
    if tensor.dtype != DType::U8 || tensor.count() > LONGEST_DESCRIPTION {
        return Ok(None);
    }
    Ok(serde_json::from_slice(Reader::read_serially(tensor, DType::U8)?.bytes()).ok())
}

pub fn as_matrix(tensor: &Tensor) -> Result<[usize; 2]> {
    tensor.shape().try_into().map_err(|_| {
        not_implemented(format_args!(
            "a tensor {:?} that is no matrix",
            tensor.shape()
        ))
    })
}
