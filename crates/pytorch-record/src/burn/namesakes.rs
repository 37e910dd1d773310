//! Tells Burn's layers from a user's structs of the same name, by all that Burn shows: the fields
//! that it visits, the `Debug` text, and the shapes. It matters where a convention moves values.

use std::ops::Deref;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::conventions::NormOrder;
use super::debug_text::{DebugText, Shown};
use super::tree::{Field, Leaf, Tree, path};
use crate::plan::{Matrix, Orientation};
use crate::rewrite::{Rewriter, Statement};
use crate::tensor::Kind;
use crate::text;

const LINEAR: &str = "Linear";
const ATTENTION_FIELDS: &[&str] = &["query", "key", "value", "output", "dropout", "activation"];

/// The fields that Burn visits in its own layers, in order.
const FIELDS: [(&str, &[&str]); 8] = [
    (LINEAR, &["weight", "bias"]),
    ("MultiHeadAttention", ATTENTION_FIELDS),
    (
        "CrossAttention",
        &["query", "key", "value", "output", "dropout"],
    ),
    (
        "PositionWiseFeedForward",
        &["linear_inner", "linear_outer", "dropout"],
    ),
    ("SwiGlu", &["linear_inner", "linear_outer"]),
    ("GateController", &["input_transform", "hidden_transform"]),
    (
        "TransformerEncoderLayer",
        &["mha", "pwff", "norm_1", "norm_2", "dropout"],
    ),
    (
        "TransformerDecoderLayer",
        &[
            "cross_attn",
            "self_attn",
            "pwff",
            "norm_1",
            "norm_2",
            "norm_3",
            "dropout",
        ],
    ),
];

/// Formatting a large model takes a while, so the text is read only if it is needed.
pub type LazyText<'a> = &'a dyn Deref<Target = DebugText>;

pub struct Judge<'a> {
    rewriter: &'a Rewriter,
    text: LazyText<'a>,
    /// What the biases show of the Linears that look like Burn's and stand outside its layers.
    lookalikes: HashSet<Orientation>,
    layer_names: HashMap<String, Arc<str>>,
}

impl<'a> Judge<'a> {
    pub fn new(tree: &Tree, text: LazyText<'a>, rewriter: &'a Rewriter) -> Self {
        let mut judge = Self {
            rewriter,
            text,
            lookalikes: HashSet::default(),
            layer_names: HashMap::default(),
        };
        for leaf in &tree.leaves {
            if let Some(field) = tree
                .field_of(leaf)
                .filter(|&field| is_linear_weight(field, leaf))
                && judge.looks_like_burns_linear(field, leaf)
                && !is_in_burns_layer(field)
            {
                judge.lookalikes.extend(shown_by_bias(field, leaf));
            }
        }
        judge
    }

    /// How a parameter holds its values, if it is a weight matrix.
    pub fn matrix(&mut self, field: Field<'_>, leaf: &Leaf, path: &str) -> Option<Matrix> {
        if leaf.kind != Kind::Float || leaf.shape.len() != 2 || field.layer() == "Embedding" {
            return None;
        }
        let stated = self
            .rewriter
            .statements_on(path)
            .find_map(|statement| match statement {
                Statement::InputsFirst(true) => Some(Orientation::InputsFirst),
                Statement::InputsFirst(false) => Some(Orientation::OutputsFirst),
                _ => None,
            });
        let mut layer = field.layer().to_owned();
        let shown = if !is_linear_weight(field, leaf) {
            Orientation::AsGiven
        } else if self.looks_like_burns_linear(field, leaf) {
            self.of_lookalike(field, leaf)
        } else {
            layer = format!(
                "own {LINEAR} of {}",
                text::join(field.siblings().map(Field::name), ", ")
            );
            shown_by_bias(field, leaf).unwrap_or(Orientation::Unknown)
        };
        let orientation = if leaf.transposes_on_load {
            Orientation::OutputsFirst
        } else {
            stated.unwrap_or(shown)
        };
        let is_settled_apart = leaf.transposes_on_load
            || (is_in_burns_layer(field) && shown == Orientation::InputsFirst);
        let layer = self
            .layer_names
            .entry(layer)
            .or_insert_with_key(|name| name.as_str().into());
        Some(Matrix {
            layer: (!is_settled_apart).then(|| layer.clone()),
            orientation,
        })
    }

    /// For a field of a struct that has the name of one of Burn's transformer layers.
    pub fn norm_order(&self, field: Field<'_>) -> NormOrder {
        let first_norm = field.sibling("norm_1").and_then(Field::first_leaf);
        let Some(first_norm) = first_norm.filter(|_| has_burns_fields(field)) else {
            return self.order_of_namesake(field);
        };
        let stated = || {
            let layer_path = field
                .parent()
                .map(|layer| path(&layer.chain()))
                .unwrap_or_default();
            self.rewriter
                .statements_on(&layer_path)
                .find_map(|statement| match statement {
                    Statement::NormFirst(norm_first) => Some(norm_first),
                    _ => None,
                })
        };
        let norm_first = match self.text.layer(first_norm.id) {
            Shown::NormFirst(norm_first) => Some(norm_first),
            Shown::Nothing => stated(),
            Shown::OtherFields => return NormOrder::ByNumber,
        };
        match norm_first {
            Some(true) => NormOrder::Shifted,
            Some(false) => NormOrder::ByNumber,
            None => NormOrder::Unknown,
        }
    }

    /// One that ends as Burn's pre-norm layer does may be an edited copy, which runs as Burn's.
    fn order_of_namesake(&self, field: Field<'_>) -> NormOrder {
        let first_norm = field.sibling("norm_1").and_then(Field::first_leaf);
        let is_pre_norm_copy = field.sibling("pwff").is_some()
            && first_norm.is_some_and(|norm| self.text.layer(norm.id) == Shown::NormFirst(true));
        if is_pre_norm_copy {
            NormOrder::NoConvention
        } else {
            NormOrder::ByNumber
        }
    }

    fn looks_like_burns_linear(&self, field: Field<'_>, leaf: &Leaf) -> bool {
        has_burns_fields(field) && !self.text.shows_other_linear(leaf.id)
    }

    fn of_lookalike(&self, field: Field<'_>, leaf: &Leaf) -> Orientation {
        match shown_by_bias(field, leaf) {
            Some(orientation) => orientation,
            None if is_in_burns_layer(field) => Orientation::InputsFirst,
            None if self.lookalikes.contains(&Orientation::OutputsFirst) => Orientation::Unknown,
            None if self.lookalikes.contains(&Orientation::InputsFirst) => Orientation::InputsFirst,
            None => Orientation::PresumedInputsFirst,
        }
    }
}

fn is_linear_weight(field: Field<'_>, leaf: &Leaf) -> bool {
    field.layer() == LINEAR && field.name() == "weight" && leaf.shape.len() == 2
}

fn has_burns_fields(field: Field<'_>) -> bool {
    let burns = FIELDS.iter().find(|(layer, _)| *layer == field.layer());
    burns.is_some_and(|(_, names)| field.siblings().map(Field::name).eq(names.iter().copied()))
}

fn is_in_burns_layer(weight: Field<'_>) -> bool {
    weight.parent().is_some_and(has_burns_fields)
}

/// A bias has one value for each output, which tells the sides of an oblong weight apart.
fn shown_by_bias(weight: Field<'_>, leaf: &Leaf) -> Option<Orientation> {
    let outputs: usize = weight.sibling("bias")?.first_leaf()?.shape.iter().product();
    match leaf.shape[..] {
        _ if leaf.transposes_on_load => None,
        [rows, columns] if rows != columns && columns == outputs => Some(Orientation::InputsFirst),
        [rows, columns] if rows != columns && rows == outputs => Some(Orientation::OutputsFirst),
        _ => None,
    }
}
