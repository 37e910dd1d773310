//! The keys that can name a parameter, by the conventions of the fields on the way to it.

use smallvec::{SmallVec, smallvec};

use super::conventions::{self, NormOrder, RECURRENT, Torch};
use super::tree::{Container, Field};
use crate::plan::{Caveat, Part, Spelling};

const MOST_SPELLINGS: usize = 64;

/// A field on the way to a parameter.
pub struct Step<'a> {
    field: Field<'a>,
    /// The name that the field stands for, if Rust cannot spell that.
    unescaped: Option<&'a str>,
    rows: SmallVec<[Torch; 2]>,
    /// For a numbered norm of a transformer layer.
    norm_order: Option<NormOrder>,
}

/// A key in the making.
#[derive(Clone, Default)]
struct Partial<'a> {
    spelling: Spelling,
    /// Goes before the next name.
    prefix: &'static str,
    is_recurrent: bool,
    /// The three suffixes of a recurrent parameter. The second is the number of a layer that
    /// PyTorch keeps in one module with the others.
    transform: &'static str,
    layer: Option<&'a str>,
    direction: &'static str,
}

impl<'a> Step<'a> {
    pub fn new(field: Field<'a>, norm_order: impl FnOnce(Field<'a>) -> NormOrder) -> Self {
        let mut rows: SmallVec<_> = conventions::rows(field.layer(), field.name()).collect();
        let is_norm = rows.iter().any(|row| matches!(row, Torch::Norm { .. }));
        let norm_order = is_norm.then(|| norm_order(field));
        if norm_order == Some(NormOrder::NoConvention) {
            rows.clear();
        }
        Self {
            field,
            unescaped: unescaped(field.name()),
            rows,
            norm_order,
        }
    }
}

/// `self_` stands for `self`, which no raw identifier can spell, and `_0` for `0`.
fn unescaped(field: &str) -> Option<&str> {
    let keyword = field
        .strip_suffix('_')
        .filter(|name| ["self", "super", "crate"].contains(name));
    keyword.or(field
        .strip_prefix('_')
        .filter(|name| crate::key::is_index(name)))
}

/// Every key that can name the parameter at the end of `steps`. The first keeps Burn's structure,
/// but for PyTorch's leaf names and recurrent layers.
pub fn spellings(steps: &[Step<'_>]) -> SmallVec<[Spelling; 1]> {
    let mut partials: SmallVec<[Partial<'_>; 2]> = smallvec![Partial::default()];
    for (number, step) in steps.iter().enumerate() {
        if partials.len() > MOST_SPELLINGS {
            // Each enum on the way doubles them. Keep the two that treat all alike.
            partials.drain(1..partials.len() - 1);
        }
        let holds_recurrent = steps
            .get(number + 1)
            .is_some_and(|next| RECURRENT.contains(&next.field.layer()));
        if step.rows.is_empty()
            && step.unescaped.is_none()
            && step.field.container() != Container::Enum
            && !holds_recurrent
        {
            partials
                .iter_mut()
                .for_each(|partial| partial.push(step.field.name()));
        } else {
            partials = partials
                .into_iter()
                .flat_map(|partial| partial.ways_on(step, holds_recurrent))
                .collect();
        }
    }
    partials.into_iter().flat_map(Partial::finish).collect()
}

/// The first spelling with PyTorch's names for the fields whose own mislead, if there are any.
pub fn meaning(steps: &[Step<'_>]) -> Option<String> {
    let misleads = |row: &Torch| matches!(row, Torch::Role(_) | Torch::Norm { .. });
    if !steps.iter().flat_map(|step| &step.rows).any(misleads) {
        return None;
    }
    let mut partial = Partial::default();
    for step in steps {
        let row = step
            .rows
            .iter()
            .find(|row| misleads(row) || matches!(row, Torch::Leaf(_)));
        match row {
            Some(&row) if step.norm_order != Some(NormOrder::Unknown) => {
                partial = partial.following(row, step)
            }
            None if step.field.container() == Container::Enum => {}
            _ => partial.push(step.field.name()),
        }
    }
    Some(partial.spelling.key)
}

impl<'a> Partial<'a> {
    /// The preferred way comes first.
    fn ways_on(self, step: &Step<'a>, holds_recurrent: bool) -> SmallVec<[Self; 2]> {
        let mut own = self.clone();
        own.push(step.field.name());
        own.spelling.has_own_names = true;
        if step.norm_order == Some(NormOrder::Shifted) {
            own.spelling.caveat = Caveat::MisleadingNumber;
        }
        match step.field.container() {
            Container::Enum => return smallvec![self, own],
            Container::List if holds_recurrent => {
                return smallvec![
                    Self {
                        layer: Some(step.field.name()),
                        ..self
                    },
                    own
                ];
            }
            _ => {}
        }
        // A recurrent parameter is named wholly in one style.
        let is_in_torch_style = self.is_recurrent || self.layer.is_some();
        let mut ways: SmallVec<[Self; 2]> = smallvec![own.clone()];
        if let Some(name) = step.unescaped {
            let mut plain = self.clone();
            plain.push(name);
            ways.insert(0, plain);
        }
        for &row in &step.rows {
            match row {
                Torch::Transform(_) if !self.is_recurrent => {}
                Torch::Gate(..) | Torch::Transform(_) | Torch::Direction(_)
                    if is_in_torch_style =>
                {
                    return smallvec![self.following(row, step)];
                }
                Torch::Leaf(_) | Torch::Gate(..) | Torch::Direction(_) => {
                    return smallvec![self.following(row, step), own];
                }
                _ => ways.push(self.clone().following(row, step)),
            }
        }
        ways
    }

    fn following(mut self, row: Torch, step: &Step<'_>) -> Self {
        match row {
            Torch::Leaf(name) | Torch::Name(name) | Torch::Role(name) => self.push(name),
            Torch::Norm { post, pre } => {
                if step.norm_order == Some(NormOrder::Unknown) {
                    self.spelling.caveat = Caveat::UnknownNormOrder;
                }
                self.push(if step.norm_order == Some(NormOrder::Shifted) {
                    pre
                } else {
                    post
                });
            }
            Torch::Attention(prefix, third) => {
                self.prefix = prefix;
                self.spelling.part = third.map(|index| Part { index, count: 3 });
            }
            Torch::Gate(index, count) => {
                self.is_recurrent = true;
                self.spelling.part = (count > 1).then_some(Part { index, count });
            }
            Torch::Transform(suffix) => self.transform = suffix,
            Torch::Direction(suffix) => {
                self.is_recurrent = true;
                self.direction = suffix;
            }
        }
        self
    }

    fn push(&mut self, name: &str) {
        let key = &mut self.spelling.key;
        if !key.is_empty() && !name.is_empty() {
            key.push('.');
        }
        key.push_str(std::mem::take(&mut self.prefix));
        key.push_str(name);
    }

    /// A recurrent layer that stands alone is layer 0, or a cell, which has no number.
    fn finish(self) -> SmallVec<[Spelling; 2]> {
        let with_layer = |layer: &str| Spelling {
            key: [&self.spelling.key, self.transform, layer, self.direction].concat(),
            ..self.spelling
        };
        match self.layer {
            Some(number) => smallvec![with_layer(&format!("_l{number}"))],
            None if self.is_recurrent => smallvec![
                with_layer("_l0"),
                Spelling {
                    has_own_names: true,
                    ..with_layer("")
                }
            ],
            None => smallvec![self.spelling],
        }
    }
}
