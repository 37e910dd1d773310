//! Quantized weights appear as the dense weights that they stand for.
//!
//! Every companion of a weight is consumed by its decoding, or is known to say nothing about it.
//! Any other companion makes the weight unreadable.

mod awq;
mod bitsandbytes;
mod compressed_tensors;
mod config;
mod fp4;
mod fp8;
mod gptq;
mod layer;
mod names;
mod torchao;
mod unknown;

use std::fmt;

use foldhash::HashSet;

pub use self::config::is_older_config;
pub use self::torchao::remove_metadata;

use self::config::Config;
use self::layer::{Layer, Model};
use super::table::{Entry, Removed, Step, Table};
use crate::error::Result;
use crate::format::{Checkpoint, Stored};
use crate::key::Key;
use crate::read::fetch_together;
use crate::tensor::{DType, Tensor};

const LONGEST_NOTE: usize = 512;

/// One way to store a weight.
struct Format {
    name: &'static str,
    /// The dense weight's key, if the entry holds its codes. It reads no values.
    claims: fn(&Entry, &Model<'_>) -> Option<String>,
    /// Takes the parts that it needs from the layer. `None` if the codes stand for themselves.
    decode: fn(&mut Layer<'_>) -> Result<Option<Tensor>>,
}

/// The first that claims an entry decodes it.
const FORMATS: [Format; 12] = [
    torchao::FORMAT,
    bitsandbytes::NF4,
    bitsandbytes::FP4,
    bitsandbytes::INT8,
    awq::FORMAT,
    gptq::FORMAT,
    compressed_tensors::INTEGERS,
    compressed_tensors::PACKED_INTEGERS,
    fp4::OF_COMPRESSED_TENSORS,
    fp4::OF_GPT_OSS,
    fp8::FORMAT,
    unknown::FORMAT,
];

/// One of the formats.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Scheme(u8);

/// Which weights stay as the file holds them.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum AsStored {
    #[default]
    None,
    Fp8,
    All,
}

pub struct Quantization {
    as_stored: AsStored,
    /// What the files beside the weights say, or why that cannot be known.
    config: Result<Config>,
    classes: torchao::Classes,
}

/// What becomes of the table's other entries, by their positions.
#[derive(Default)]
struct Companions {
    consumed: HashSet<usize>,
    /// Left over from quantizing, or about activations.
    spent: HashSet<usize>,
}

impl Quantization {
    pub fn new(checkpoint: &Checkpoint, as_stored: AsStored) -> Self {
        let is_matrix_of_codes = |stored: &Stored| {
            stored.tensor.dtype.is_float8()
                || (may_be_codes(&stored.tensor) && stored.tensor.shape().len() > 1)
        };
        let config = match &checkpoint.folder {
            Some(folder) if checkpoint.tensors.iter().any(is_matrix_of_codes) => {
                Config::read(&**folder)
            }
            _ => Ok(Config::default()),
        };
        Self {
            as_stored,
            config,
            classes: torchao::Classes::of(checkpoint),
        }
    }

    /// `quant_method`, if it is known to be declared.
    fn method(&self) -> Option<&str> {
        self.config.as_ref().ok()?.method.as_deref()
    }

    /// Whether the stored tensors mean nothing without the config.
    pub fn needs_config(&self) -> bool {
        self.method()
            .is_some_and(|method| !["bitsandbytes", "torchao"].contains(&method))
    }

    /// Whether they mean nothing without torchao's classes.
    pub fn needs_classes(&self) -> bool {
        !self.classes.is_empty()
    }

    /// Puts each dense weight in the place of its codes. Their companions leave the table.
    pub fn apply(&self, stored: &[Stored], table: &mut Table) {
        if self.classes.is_empty()
            && !table
                .entries
                .iter()
                .any(|entry| may_be_codes(&entry.tensor))
        {
            return;
        }
        let before = table.entries.clone();
        if self.as_stored != AsStored::All {
            // Some formats keep a layer's shape and settings in a tensor.
            let is_note =
                |tensor: &&Tensor| !tensor.dtype.is_float() && tensor.byte_len() <= LONGEST_NOTE;
            fetch_together(before.iter().map(|entry| &entry.tensor).filter(is_note));
        }
        let model = Model::new(&before, stored, self);
        let mut companions = Companions::default();
        let mut decoded = HashSet::default();
        for (position, entry) in table.entries.iter_mut().enumerate() {
            let claim = |(number, format): (u8, &Format)| {
                Some((Scheme(number), (format.claims)(entry, &model)?))
            };
            let Some((scheme, key)) = (0..)
                .zip(&FORMATS)
                .find_map(claim)
                .filter(|_| !companions.consumed.contains(&position))
            else {
                continue;
            };
            let layer = Layer::new(&model, position, &key);
            if self.as_stored == AsStored::All
                || (self.as_stored == AsStored::Fp8 && entry.tensor.dtype.is_float8())
            {
                keep(entry, scheme, &layer);
            } else if decode(entry, scheme, layer, &mut companions) {
                decoded.insert(Key(&key).parent().parent().to_string());
            }
        }
        // An attention's cache has scales too.
        companions.spent.extend(
            decoded
                .iter()
                .flat_map(|parent| model.activation_terms(parent)),
        );
        for (position, entry) in std::mem::take(&mut table.entries).into_iter().enumerate() {
            if companions.spent.contains(&position)
                || (!decoded.is_empty() && Key(&entry.key).leaf() == names::COMFY_MARK)
            {
                table.removed.push(Removed {
                    entry,
                    by: Step::Spent,
                });
            } else if !companions.consumed.contains(&position) {
                table.entries.push(entry);
            }
        }
    }
}

fn may_be_codes(tensor: &Tensor) -> bool {
    use DType::{I8, I16, I32, U8, U32};
    tensor.dtype.is_float8() || [I8, U8, I16, I32, U32].contains(&tensor.dtype)
}

/// Integers may be cast, but floats that are codes would pass for the weight.
fn keep(entry: &mut Entry, scheme: Scheme, layer: &Layer<'_>) {
    let has_terms = layer
        .untaken()
        .any(|companion| companion.role != names::Role::Spent);
    entry.marks.stored_as = has_terms.then_some(scheme);
    entry.marks.lacks_scale = has_terms && entry.tensor.dtype.is_float();
}

/// Returns whether the entry is now another.
fn decode(
    entry: &mut Entry,
    scheme: Scheme,
    mut layer: Layer<'_>,
    companions: &mut Companions,
) -> bool {
    let outcome = (scheme.format().decode)(&mut layer);
    let Some(outcome) = outcome.transpose() else {
        return false;
    };
    let dense = outcome.and_then(|dense| layer.check_all_taken().map(|()| dense));
    entry.tensor =
        dense.unwrap_or_else(|error| Tensor::unreadable(DType::F32, entry.tensor.shape(), error));
    entry.key = layer.key.into();
    entry.took(Step::Decoded(scheme));
    let (spent, rest): (Vec<_>, Vec<_>) = layer
        .untaken()
        .partition(|companion| companion.role == names::Role::Spent);
    companions
        .spent
        .extend(spent.iter().map(|companion| companion.position));
    for position in layer
        .taken
        .iter()
        .copied()
        .chain(rest.iter().map(|companion| companion.position))
    {
        entry
            .origins
            .extend_from_slice(&layer.model.entries[position].origins);
        companions.consumed.insert(position);
    }
    true
}

impl Scheme {
    fn format(self) -> &'static Format {
        &FORMATS[usize::from(self.0)]
    }

    pub fn name(self) -> &'static str {
        self.format().name
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
