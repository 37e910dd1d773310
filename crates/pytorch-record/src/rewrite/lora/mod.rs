//! A PEFT LoRA adapter, merged into its base as `merge_and_unload()` merges it.

mod config;
mod orientation;
mod parts;

use std::rc::Rc;

use foldhash::HashMap;

use self::config::Config;
use self::orientation::{Evidence, Orientation};
pub use self::parts::Unplaced;
use self::parts::{Parts, Update, Whole};
use super::rule::Compiled;
use super::table::{Entry, Removed, Step, Table};
use super::ties::{self, Ties};
use crate::error::{Result, bail, error};
use crate::format::{Checkpoint, Stored};
use crate::key::Key;
use crate::tensor::{DType, Dims, Tensor};
use crate::text;

/// What PEFT's wrapper puts before every key.
const WRAPPER: &str = "base_model.model.";

pub struct Adapter {
    /// Where its tensors start among the stored ones.
    pub first: usize,
    /// Its tensors, under their renamed keys.
    table: Table,
    config: Config,
    /// Failing to read them matters only to an adapter that touches one.
    ties: Result<Ties>,
}

/// The base's table while an adapter is merged into it.
struct Base<'a> {
    table: &'a mut Table,
    positions: HashMap<String, usize>,
    /// For each entry that is tied, all entries that are one parameter with it.
    ties: HashMap<usize, Rc<[usize]>>,
}

impl Adapter {
    /// Appends the adapter's tensors to the base's. `renames` apply to its keys.
    pub fn attach(
        base: &mut Checkpoint,
        adapter: Checkpoint,
        renames: &[Compiled],
    ) -> Result<Self> {
        let is_kohyas = |stored: &Stored| {
            stored.key.contains(".lora_down.") || stored.key.starts_with("lora_unet_")
        };
        if adapter.tensors.iter().any(is_kohyas) {
            bail!(
                Unsupported,
                "a kohya-style adapter, as sd-scripts writes, is not implemented; merge it with diffusers' fuse_lora()"
            );
        }
        let folder = adapter
            .folder
            .ok_or_else(|| error!(Usage, "an adapter needs its {}", config::FILE))?;
        let config = folder
            .open(config::FILE, true)
            .and_then(|file| Config::read(&file));
        let config = config.map_err(|error| error.within(config::FILE))?;
        let ties = match &base.folder {
            Some(folder) => Ties::read(&**folder),
            None => Ok(Ties::default()),
        };
        let first = base.tensors.len();
        base.tensors.extend(adapter.tensors);
        let mut table = Table::default();
        for (origin, stored) in base.tensors.iter().enumerate().skip(first) {
            table.entries.push(Entry::new(
                unwrapped(&stored.key).into(),
                stored.tensor.clone(),
                origin,
            ));
        }
        renames
            .iter()
            .try_for_each(|rename| rename.apply(&mut table))?;
        table.index_keys(&base.tensors)?;
        Ok(Self {
            first,
            table,
            config,
            ties,
        })
    }

    pub fn merge(&self, stored: &[Stored], table: &mut Table) -> Result<()> {
        let mut parts = Parts::sort(&self.table, &self.config, |entry| {
            unwrapped(&stored[entry.origin()].key)
        })?;
        let first_implied = table.entries.len();
        if parts.keys().any(ties::may_be_tied) {
            self.ties.clone()?.restore(table);
        }
        let implied = first_implied..table.entries.len();
        let mut base = Base::new(table);
        if let Err(error) = parts.align_with(&base.positions) {
            return Err(error.with_attachment(parts.unplaced(base.table)));
        }

        // A module's copy is made from the parameter, so it comes second.
        parts.wholes.sort_by_key(|whole| whole.is_copy);
        for whole in &parts.wholes {
            base.replace(whole)?;
        }
        base.refuse_dora_on_ties(&parts.updates)?;
        let evidence = base.evidence(&parts.updates);
        for update in &parts.updates {
            let position = base.positions[&update.key];
            let mut entry = base.table.entries[position].clone();
            entry.tensor = self
                .updated(&entry, update, &evidence)
                .map_err(|error| error.within(&entry.key))?;
            let factors = [update.a, update.b].into_iter().chain(update.magnitude);
            entry.origins.extend(factors.map(|factor| factor.origin()));
            base.set_parameter(position, entry);
        }
        let still_tied: Vec<_> = implied
            .filter(|&position| base.is_tied_to_earlier(position))
            .collect();
        for position in still_tied.into_iter().rev() {
            table.entries.remove(position);
        }
        Ok(())
    }

    fn updated(&self, weight: &Entry, update: &Update<'_>, evidence: &Evidence) -> Result<Tensor> {
        weight.check_cast(DType::F32)?;
        let (base, a, b) = (&weight.tensor, &update.a.tensor, &update.b.tensor);
        if !base.dtype.is_float() {
            bail!(
                Unsupported,
                "an adapter cannot be merged into {} weights; use the unquantized base model",
                base.dtype
            );
        }
        let misfit = || {
            error!(
                Misfit,
                "the adapter's factors {:?} and {:?} do not fit {:?}; is this its base model?",
                a.shape(),
                b.shape(),
                base.shape()
            )
        };
        let (&[rank @ (1..), ..], &[outputs, ..]) = (a.shape(), b.shape()) else {
            return Err(misfit());
        };
        let scale = self.config.scale(update.own_name, rank)?;
        let inputs = a.count() / rank;
        let has_right_sizes = outputs.checked_mul(rank) == Some(b.count())
            && outputs.checked_mul(inputs) == Some(base.count());
        if !has_right_sizes || base.count() == 0 {
            return Err(misfit());
        }
        let (a, b) = (a.reshape(&[rank, inputs]), b.reshape(&[outputs, rank]));
        let (left, right, output_axis) =
            match self.orientation(update, base.shape(), [inputs, outputs], evidence)? {
                Orientation::OutputsFirst => (b, a, 0),
                Orientation::InputsFirst => (a.transpose(), b.transpose(), 1),
            };
        if base.shape().get(output_axis) != Some(&outputs) {
            return Err(misfit());
        }
        let merged = base.plus_product(left, right, scale);
        let Some(magnitude) = update.magnitude else {
            return Ok(merged);
        };
        if magnitude.tensor.count() != outputs {
            return Err(misfit());
        }
        let mut gain_shape: Dims = base.shape().iter().map(|_| 1).collect();
        gain_shape[output_axis] = outputs;
        merged
            .with_norm(&magnitude.tensor.reshape(&gain_shape), merged.dtype)
            .ok_or_else(misfit)
    }

    fn orientation(
        &self,
        update: &Update<'_>,
        shape: &[usize],
        inputs_first: [usize; 2],
        evidence: &Evidence,
    ) -> Result<Orientation> {
        if shape != inputs_first {
            return Ok(Orientation::OutputsFirst);
        }
        if shape[0] != shape[1] || update.is_embedding {
            return Ok(Orientation::InputsFirst);
        }
        let stated = if self.config.is_fan_in_fan_out {
            Orientation::InputsFirst
        } else {
            Orientation::OutputsFirst
        };
        evidence.of_square(&update.key, stated).ok_or_else(|| {
            error!(Usage, "the base has both Linear and Conv1D layers, and this square weight could be either; merge the adapter in Python")
        })
    }
}

fn unwrapped(key: &str) -> &str {
    key.strip_prefix(WRAPPER).unwrap_or(key)
}

impl<'a> Base<'a> {
    fn new(table: &'a mut Table) -> Self {
        let positions = table.keys().map(String::from).zip(0..).collect();
        let mut ties = HashMap::default();
        let aliases = text::group_by(0..table.entries.len(), |&position| {
            table.entries[position].tensor.identity()
        });
        for group in aliases.into_iter().filter(|group| group.len() > 1) {
            let group: Rc<[usize]> = group.into();
            ties.extend(group.iter().map(|&position| (position, group.clone())));
        }
        Self {
            table,
            positions,
            ties,
        }
    }

    /// The entries that still hold the same tensor as this one, itself included.
    fn parameter(&self, position: usize) -> Vec<usize> {
        let identity = |position: usize| self.table.entries[position].tensor.identity();
        let mut group = self
            .ties
            .get(&position)
            .map_or(vec![position], |group| group.to_vec());
        group.retain(|&other| identity(other) == identity(position));
        group
    }

    fn is_tied_to_earlier(&self, position: usize) -> bool {
        self.parameter(position)[0] < position
    }

    /// Whether a tensor is an addition, rather than one of the base's under another name.
    fn is_new(&self, whole: &Whole<'_>) -> bool {
        const TASK_HEADS: [&str; 6] = [
            "classifier",
            "pre_classifier",
            "classification_head",
            "score",
            "qa_outputs",
            "pooler",
        ];
        let entries = || self.table.entries.iter();
        if ties::is_head(Key(&whole.key).parent()) {
            return !entries().any(|entry| {
                ties::is_head(Key(&entry.key).parent())
                    && Key(&entry.key).leaf() == Key(&whole.key).leaf()
            });
        }
        let is_task_head = whole
            .key
            .split('.')
            .any(|segment| TASK_HEADS.contains(&segment));
        let has_lookalike =
            || entries().any(|entry| entry.tensor.shape() == whole.entry.tensor.shape());
        whole.is_copy && (is_task_head || !has_lookalike())
    }

    /// Gives new values to an entry and to all that are tied to it.
    fn set_parameter(&mut self, position: usize, values: Entry) {
        for tied in self.parameter(position) {
            self.set(tied, values.clone());
        }
    }

    fn set(&mut self, position: usize, mut values: Entry) {
        let place = &mut self.table.entries[position];
        values.key = place.key.clone();
        values.took(Step::Lora);
        let old = std::mem::replace(place, values);
        if !place.origins.contains(&old.origin()) {
            self.table.removed.push(Removed {
                entry: old,
                by: Step::Lora,
            });
        }
    }

    fn replace(&mut self, whole: &Whole<'_>) -> Result<()> {
        let mut entry = Entry::new(
            whole.key.as_str().into(),
            whole.entry.tensor.clone(),
            whole.entry.origin(),
        );
        match self.positions.get(&whole.key) {
            Some(&position) if whole.is_copy => self.set(position, entry),
            Some(&position) => self.set_parameter(position, entry),
            None if self.is_new(whole) => {
                entry.took(Step::Lora);
                self.positions
                    .insert(whole.key.clone(), self.table.entries.len());
                self.table.entries.push(entry);
            }
            None => return Err(parts::lacks(&whole.key, &self.positions)),
        }
        Ok(())
    }

    /// PEFT normalizes each use apart and merges them one over the other, so no one weight is right.
    fn refuse_dora_on_ties(&self, updates: &[Update<'_>]) -> Result<()> {
        let mut weights = foldhash::HashSet::default();
        for update in updates.iter().filter(|update| update.magnitude.is_some()) {
            if !weights.insert(
                self.table.entries[self.positions[&update.key]]
                    .tensor
                    .identity(),
            ) {
                bail!(
                    Unsupported,
                    "{}: DoRA adapts this and a weight that it is tied to; merge it with PEFT's merge_and_unload()",
                    update.key
                );
            }
        }
        Ok(())
    }

    /// A bias or a second factor tells how many outputs a weight has.
    fn evidence(&self, updates: &[Update<'_>]) -> Evidence {
        let mut evidence = Evidence::default();
        let mut observe = |weight_key: &str, witness: &Tensor| {
            if let (Some(&position), Some(&outputs)) =
                (self.positions.get(weight_key), witness.shape().first())
            {
                evidence.observe(
                    weight_key,
                    self.table.entries[position].tensor.shape(),
                    outputs,
                );
            }
        };
        for entry in &self.table.entries {
            if let Some(module) = entry.key.strip_suffix(".bias") {
                observe(&format!("{module}.weight"), &entry.tensor);
            }
        }
        for update in updates.iter().filter(|update| !update.is_embedding) {
            observe(&update.key, &update.b.tensor);
        }
        evidence
    }
}
