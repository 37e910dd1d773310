//! What a module wants, as a target for the plan.

use std::cell::LazyCell;

use burn::module::Module;

use super::conventions::{self, DIALECT, OPTIONAL, ROTARY};
use super::debug_text::DebugText;
use super::namesakes::Judge;
use super::spellings::{Step, meaning, spellings};
use super::tree::{Field, Leaf, Tree, path};
use crate::plan::{Slot, Target};
use crate::read::with_room;
use crate::rewrite::Rewriter;
use crate::tensor::{DType, Kind};

/// The target has one slot for each leaf of the tree.
pub struct Survey {
    pub target: Target,
    pub tree: Tree,
}

impl Survey {
    /// Floats take `float_dtype`, or else their device's.
    pub fn of(module: &impl Module, rewriter: &Rewriter, float_dtype: Option<DType>) -> Self {
        let tree = Tree::of(module);
        let text = LazyCell::new(|| DebugText::read(&format!("{module:?}")));
        let mut judge = Judge::new(&tree, &text, rewriter);
        let mut target = Target {
            name: "the model".into(),
            slots: with_room(tree.leaves.len()),
            dialect: Some(&DIALECT),
            ..Target::default()
        };
        for leaf in &tree.leaves {
            let defaults = &tree.devices[leaf.device];
            let dtype = match leaf.kind {
                Kind::Float => float_dtype.unwrap_or(defaults.float),
                Kind::Bool => DType::Bool,
                _ => defaults.int,
            };
            target
                .slots
                .push(slot(tree.field_of(leaf), leaf, dtype, &mut judge));
        }
        for field in tree.fields() {
            if field.is_empty() && OPTIONAL.contains(&field.name()) {
                let spellings = spellings(&steps(&field.chain(), &judge));
                target
                    .absent
                    .extend(spellings.into_iter().map(|spelling| spelling.key));
            }
            if field.layer() == ROTARY
                && field
                    .siblings()
                    .next()
                    .is_some_and(|first| first.name() == field.name())
            {
                let encoding = field.parent().map(|encoding| path(&encoding.chain()));
                target.rotary_encodings.push(encoding.unwrap_or_default());
            }
        }
        // A skipped field is never visited, so it may serve anywhere.
        if target.slots.iter().any(|slot| slot.matrix.is_some())
            && text.rotary_encodings > target.rotary_encodings.len()
        {
            target.rotary_encodings.push(String::new());
        }
        Self { target, tree }
    }
}

fn steps<'a>(chain: &[Field<'a>], judge: &Judge<'_>) -> Vec<Step<'a>> {
    chain
        .iter()
        .map(|&field| Step::new(field, |norm| judge.norm_order(norm)))
        .collect()
}

fn slot(field: Option<Field<'_>>, leaf: &Leaf, dtype: DType, judge: &mut Judge<'_>) -> Slot {
    let chain = field.map(Field::chain).unwrap_or_default();
    let steps = steps(&chain, judge);
    let path = path(&chain);
    let (layer, name) = field.map_or(("", ""), |field| (field.layer(), field.name()));
    let mut slot = Slot {
        matrix: field.and_then(|field| judge.matrix(field, leaf, &path)),
        path,
        spellings: spellings(&steps),
        shape: leaf.shape.clone(),
        takes_any_shape: false,
        dtype,
        flattens: conventions::FLATTENING.contains(&layer),
        default: conventions::default_value(layer, name),
        id: Some(leaf.id.val()),
        meaning: meaning(&steps),
    };
    if slot.is_inputs_first() {
        slot.shape.reverse();
    }
    slot
}
