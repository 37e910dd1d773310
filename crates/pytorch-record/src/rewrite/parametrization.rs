//! Weights that PyTorch computes from several stored tensors, and how it spells those.

use smallvec::SmallVec;

use super::history::Making;
use super::table::{Entry, Table};
use crate::error::{Result, error};
use crate::key::Key;
use crate::tensor::layout::axis;
use crate::tensor::{DType, Tensor};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Parametrization {
    WeightNorm,
    /// `dim` counts the outputs: 0, or 1 in a transposed convolution.
    SpectralNorm {
        dim: isize,
    },
    Pruning,
}

/// The keys of a weight's parts: `before`, the weight's name, and one of `endings`.
pub struct Naming {
    pub parametrization: Parametrization,
    before: &'static str,
    /// The first is of the part that has the weight's shape.
    endings: &'static [&'static str],
}

/// Ends the key of a weight that was saved with a PEFT adapter around it.
const ADAPTED: &str = ".base_layer.weight";
const SPECTRAL_NORM: Parametrization = Parametrization::SpectralNorm { dim: 0 };

/// As the hooks of `torch.nn.utils` name them, and as its `parametrizations` do.
pub const NAMINGS: [Naming; 5] = [
    Naming::new(Parametrization::WeightNorm, "", &["_v", "_g"]),
    Naming::new(
        Parametrization::WeightNorm,
        "parametrizations.",
        &[".original1", ".original0"],
    ),
    Naming::new(SPECTRAL_NORM, "", &["_orig", "_u", "_v"]),
    Naming::new(
        SPECTRAL_NORM,
        "parametrizations.",
        &[".original", ".0._u", ".0._v"],
    ),
    Naming::new(Parametrization::Pruning, "", &["_orig", "_mask"]),
];

/// All the parts of one weight.
pub struct Parts {
    pub naming: &'static Naming,
    pub weight_key: String,
    /// In the order of the naming.
    pub positions: SmallVec<[usize; 3]>,
}

type Find<'a> = &'a dyn Fn(&str) -> Option<usize>;

impl Naming {
    const fn new(
        parametrization: Parametrization,
        before: &'static str,
        endings: &'static [&'static str],
    ) -> Self {
        Self {
            parametrization,
            before,
            endings,
        }
    }

    pub fn keys(&self, weight_key: &str) -> impl Iterator<Item = String> {
        let weight = Key(weight_key);
        let start = weight
            .parent()
            .child(&[self.before, weight.leaf()].concat());
        self.endings
            .iter()
            .map(move |ending| [&start, *ending].concat())
    }

    /// The weight whose first part would have this key.
    fn weight_of(&self, key: &str) -> Option<String> {
        let start = Key(key.strip_suffix(self.endings[0])?);
        let module = start
            .0
            .strip_suffix(start.leaf())?
            .strip_suffix(self.before)?;
        Some([module, start.leaf()].concat())
    }

    fn find(&'static self, weight_key: &str, find: Find<'_>) -> Option<Parts> {
        let positions = self
            .keys(weight_key)
            .map(|key| find(&key))
            .collect::<Option<_>>()?;
        Some(Parts {
            naming: self,
            weight_key: weight_key.into(),
            positions,
        })
    }
}

impl Parts {
    /// The parts that `key` is the first of, if `find` finds them all.
    pub fn around(key: &str, find: Find<'_>) -> Option<Self> {
        NAMINGS
            .iter()
            .find_map(|naming| naming.find(&naming.weight_of(key)?, find))
    }

    /// The same among a table's indexed keys.
    pub fn in_table(table: &Table, key: &str) -> Option<Self> {
        Self::around(key, &|key| table.position(key))
    }

    pub fn all_in(table: &Table) -> impl Iterator<Item = Self> {
        table.keys().filter_map(|key| Self::in_table(table, key))
    }

    pub fn of_weight_norm(weight_key: &str, find: Find<'_>) -> Option<Self> {
        let mut namings = NAMINGS
            .iter()
            .filter(|naming| naming.parametrization == Parametrization::WeightNorm);
        namings.find_map(|naming| naming.find(weight_key, find))
    }

    pub fn is_of(&self, parametrization: Parametrization) -> bool {
        std::mem::discriminant(&self.naming.parametrization)
            == std::mem::discriminant(&parametrization)
    }
}

impl Parametrization {
    pub fn folded(self, parts: &[&Entry], key: &str) -> Result<Entry> {
        let making = Making::Folded {
            parts: parts.iter().copied().cloned().collect(),
            parametrization: self,
        };
        Ok(Entry::made(making, key.into(), self.fold(parts)?))
    }

    /// The weight that PyTorch computes in eval mode.
    pub fn fold(self, parts: &[&Entry]) -> Result<Tensor> {
        parts
            .iter()
            .try_for_each(|part| part.check_cast(DType::F64))?;
        let [main, second, last] = [0, 1, parts.len() - 1].map(|number| &parts[number].tensor);
        let weight = match self {
            Self::WeightNorm => main.with_norm(second, main.dtype.at_least_f32()),
            Self::SpectralNorm { dim } => {
                main.over_spectral_norm(axis(dim, main.shape())?, second, last)
            }
            Self::Pruning => main.masked(second),
        };
        weight.ok_or_else(|| {
            let describe = |part: &&Entry| {
                format!(
                    "{} {:?} {}",
                    part.key,
                    part.tensor.shape(),
                    part.tensor.dtype
                )
            };
            error!(
                Misfit,
                "{} are not the parts of a {self}",
                crate::text::list(parts.iter().map(describe))
            )
        })
    }
}

impl std::fmt::Display for Parametrization {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::WeightNorm => f.write_str("weight norm"),
            Self::SpectralNorm { dim } => write!(f, "spectral norm along dimension {dim}"),
            Self::Pruning => f.write_str("pruned weight"),
        }
    }
}

/// Advice for a key that is a part of a weight which no rule can put together.
pub fn explain_unfoldable(table: &Table, key: &str) -> Option<String> {
    let module = unfoldable_module(table, key)?;
    let fix = match key.ends_with(ADAPTED) {
        true => "an unmerged adapter; merge it in Python, or load its base with `with_lora`",
        false => "a parametrization; remove it in Python, which leaves a plain weight",
    };
    Some(format!(
        "The weight of {module} is stored in parts, for {fix}."
    ))
}

pub fn unfoldable_module<'a>(table: &Table, key: &'a str) -> Option<&'a str> {
    let module = [".parametrizations.weight.original", ".weight_orig", ADAPTED]
        .iter()
        .find_map(|ending| key.strip_suffix(ending))?;
    Parts::in_table(table, key).is_none().then_some(module)
}
