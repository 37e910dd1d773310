//! What each of an adapter's tensors is, and where it belongs in the base model.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::config::Config;
use crate::error::{Error, Result, bail, error};
use crate::rewrite::table::{Entry, Table};
use crate::tensor::Tensor;
use crate::tensor::layout::check_shape;
use crate::text;

pub struct Parts<'a> {
    pub updates: Vec<Update<'a>>,
    pub wholes: Vec<Whole<'a>>,
}

/// The low-rank update of one module.
pub struct Update<'a> {
    /// The key of the weight that it changes.
    pub key: String,
    /// The module as the adapter's config names it.
    pub own_name: &'a str,
    pub a: &'a Entry,
    pub b: &'a Entry,
    /// DoRA's length for each output.
    pub magnitude: Option<&'a Entry>,
    pub is_embedding: bool,
}

/// A tensor that takes the place of the base's.
pub struct Whole<'a> {
    pub key: String,
    pub entry: &'a Entry,
    /// Whether it is of a module's trained copy, which is tied to nothing. Otherwise PEFT writes
    /// it into the base's own parameter.
    pub is_copy: bool,
}

/// What the error for an adapter with other names carries, so that renames can be suggested.
pub struct Unplaced {
    /// Stand-ins for the weights that it changes, under its own names.
    pub adapted: Vec<Entry>,
    pub base: Vec<Entry>,
}

#[derive(Default)]
struct Factors<'a> {
    a: Option<&'a Entry>,
    b: Option<&'a Entry>,
    magnitude: Option<&'a Entry>,
    is_embedding: bool,
}

/// How the adapter's names differ from the base's, when one of the two lacks the task's head.
enum Prefix<'a> {
    Strip(&'a str),
    Add(&'a str),
}

impl<'a> Parts<'a> {
    /// `own_key` gives an entry's key before any rename.
    pub fn sort(
        adapter: &'a Table,
        config: &Config,
        own_key: impl Fn(&Entry) -> &'a str,
    ) -> Result<Self> {
        let mut modules = BTreeMap::<&str, Factors<'a>>::new();
        let mut wholes = Vec::new();
        for entry in &adapter.entries {
            let Some((module, part)) = entry.key.split_once(".lora_") else {
                wholes.push(Whole::new(entry, config.is_in_saved_module(own_key(entry))));
                continue;
            };
            let factors = modules.entry(module).or_default();
            factors.is_embedding |= part.starts_with("embedding_");
            match part {
                "A.weight" | "embedding_A" => factors.a = Some(entry),
                "B.weight" | "embedding_B" => factors.b = Some(entry),
                "magnitude_vector" | "magnitude_vector.weight" => factors.magnitude = Some(entry),
                _ => bail!(
                    Unsupported,
                    "the adapter's {} belongs to a variant of LoRA that is not implemented",
                    entry.key
                ),
            }
        }
        let mut updates = Vec::new();
        for (
            module,
            Factors {
                a,
                b,
                magnitude,
                is_embedding,
            },
        ) in modules
        {
            let (Some(a), Some(b)) = (a, b) else {
                bail!(
                    Damaged,
                    "the adapter has only one of the two factors of {module}"
                );
            };
            if magnitude.is_some() != config.uses_dora {
                bail!(
                    Damaged,
                    "the adapter's config and the tensors of {module} disagree on use_dora"
                );
            }
            let own_name = own_key(a).split(".lora_").next().unwrap_or(module);
            updates.push(Update {
                key: format!("{module}.weight"),
                own_name,
                a,
                b,
                magnitude,
                is_embedding,
            });
        }
        if updates.is_empty() {
            bail!(Unsupported, "the adapter holds no LoRA factors");
        }
        Ok(Self { updates, wholes })
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        let updated = self.updates.iter().map(|update| update.key.as_str());
        updated.chain(self.wholes.iter().map(|whole| whole.key.as_str()))
    }

    pub fn unplaced(&self, base: &Table) -> Unplaced {
        let weight = |update: &Update<'_>| {
            let (&outputs, inputs) = (
                update.b.tensor.shape().first()?,
                update.a.tensor.shape().get(1..)?,
            );
            let shape = [&[outputs], inputs].concat();
            check_shape(&shape).ok()?;
            Some(Entry::new(
                update.key.as_str().into(),
                Tensor::constant(0.0, &shape),
                update.a.origin(),
            ))
        };
        let is_weight = |entry: &&Entry| entry.tensor.shape().len() > 1;
        Unplaced {
            adapted: self.updates.iter().filter_map(weight).collect(),
            base: base.entries.iter().filter(is_weight).cloned().collect(),
        }
    }

    /// Spells every key as the base does.
    pub fn align_with(&mut self, base: &HashMap<String, usize>) -> Result<()> {
        let first_key = self.updates[0].key.clone();
        let prefix = self.prefix(&first_key, base)?;
        let keys = self.updates.iter_mut().map(|update| &mut update.key);
        for key in keys.chain(self.wholes.iter_mut().map(|whole| &mut whole.key)) {
            *key = prefix.apply(key);
        }
        Ok(())
    }

    fn prefix<'b>(
        &self,
        first_key: &'b str,
        base: &'b HashMap<String, usize>,
    ) -> Result<Prefix<'b>> {
        let first_missing = |prefix: &Prefix<'_>| {
            self.updates
                .iter()
                .find(|update| !base.contains_key(&prefix.apply(&update.key)))
        };
        let Some(missing) = first_missing(&Prefix::Strip("")) else {
            return Ok(Prefix::Strip(""));
        };
        let own_head = first_key.split_inclusive('.').next().unwrap_or_default();
        let base_heads = base.keys().filter_map(|key| key.strip_suffix(first_key));
        let added = base_heads
            .filter(|head| head.find('.').is_some_and(|dot| dot + 1 == head.len()))
            .map(Prefix::Add);
        let mut fitting = added
            .chain([Prefix::Strip(own_head)])
            .filter(|prefix| first_missing(prefix).is_none());
        match (fitting.next(), fitting.next()) {
            (Some(only), None) => Ok(only),
            _ => Err(lacks(&missing.key, base)),
        }
    }
}

pub fn lacks(key: &str, base: &HashMap<String, usize>) -> Error {
    let mut keys: Vec<_> = base.keys().map(String::as_str).collect();
    keys.sort_unstable();
    let near = text::did_you_mean(key, keys);
    error!(Misfit, "the adapter changes {key}, which the base model lacks{near}").with_lines([
        "If this is its base, the two name their modules differently, as transformers 5 does in memory. \
         Rename the adapter's keys with .with_lora_key_remap(PATTERN, REPLACEMENT), or --lora-remap.",
    ])
}

impl<'a> Whole<'a> {
    fn new(entry: &'a Entry, is_in_saved_module: bool) -> Self {
        const WRAPPERS: [&str; 4] = [
            ".base_layer.",
            ".original_module.",
            ".modules_to_save.default.",
            ".modules_to_save.",
        ];
        let key = WRAPPERS.iter().fold(entry.key.to_string(), |key, wrapper| {
            key.replace(wrapper, ".")
        });
        let is_copy = is_in_saved_module && !entry.key.contains(".original_module.");
        Self {
            key,
            entry,
            is_copy,
        }
    }
}

impl Prefix<'_> {
    fn apply(&self, key: &str) -> String {
        match self {
            Self::Strip(prefix) => key.strip_prefix(prefix).unwrap_or(key).into(),
            Self::Add(prefix) => [prefix, key].concat(),
        }
    }
}
