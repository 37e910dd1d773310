//! What only a module's `Debug` text shows: fields that are no modules, and so are never visited.

use burn::module::ParamId;
use foldhash::{HashMap, HashSet};

#[derive(Default)]
pub struct DebugText {
    /// By the id of the weight of a layer's `norm_1`.
    layers: HashMap<String, Shown>,
    /// The ids of weights whose `Linear` has other fields than Burn's.
    other_linears: HashSet<String>,
    pub rotary_encodings: usize,
}

/// What the text shows of a transformer layer.
#[derive(Clone, Copy, PartialEq)]
pub enum Shown {
    /// Its fields end as those of Burn's do.
    NormFirst(bool),
    OtherFields,
    /// A custom `Debug` hides it, or its clones differ.
    Nothing,
}

impl DebugText {
    pub fn read(text: &str) -> Self {
        let mut shown = Self {
            rotary_encodings: text.matches("RotaryEncoding { freq_complex").count(),
            ..Self::default()
        };
        for rest in text.split(" norm_1: LayerNorm { gamma: Param: ").skip(1) {
            let layer = norm_first(rest).map_or(Shown::OtherFields, Shown::NormFirst);
            let known = shown.layers.entry(first_word(rest).into()).or_insert(layer);
            if *known != layer {
                *known = Shown::Nothing;
            }
        }
        for fields in text
            .split("Linear { ")
            .skip(1)
            .filter(|fields| !are_burns_linear(fields))
        {
            let weight = fields
                .split_once("weight: Param: ")
                .map(|(_, rest)| first_word(rest));
            shown.other_linears.extend(weight.map(String::from));
        }
        shown
    }

    pub fn layer(&self, first_norm: ParamId) -> Shown {
        self.layers
            .get(&first_norm.to_string())
            .copied()
            .unwrap_or(Shown::Nothing)
    }

    pub fn shows_other_linear(&self, weight: ParamId) -> bool {
        !self.other_linears.is_empty() && self.other_linears.contains(&weight.to_string())
    }
}

fn first_word(text: &str) -> &str {
    text.split(' ').next().unwrap_or_default()
}

/// `text` starts inside the first norm. Burn's layers end with their norms, a dropout and the flag.
fn norm_first(text: &str) -> Option<bool> {
    let mut rest = after_closing(text)?;
    for norm in [", norm_2: LayerNorm {", ", norm_3: LayerNorm {"] {
        if let Some(inside) = rest.strip_prefix(norm) {
            rest = after_closing(inside)?;
        }
    }
    let rest = after_closing(rest.strip_prefix(", dropout: Dropout {")?)?;
    let (flag, _) = rest.strip_prefix(", norm_first: ")?.split_once(" }")?;
    flag.parse().ok()
}

fn are_burns_linear(fields: &str) -> bool {
    fn after_param(text: &str) -> Option<&str> {
        Some(text.strip_prefix("Param: ")?.split_once('}')?.1)
    }
    let after_bias = || {
        let bias = after_param(fields.strip_prefix("weight: ")?)?.strip_prefix(", bias: ")?;
        bias.strip_prefix("None")
            .or_else(|| after_param(bias.strip_prefix("Some(")?)?.strip_prefix(')'))
    };
    after_bias().is_some_and(|rest| rest.starts_with(" }"))
}

/// What follows the brace that closes the one that `text` starts inside.
fn after_closing(text: &str) -> Option<&str> {
    let mut open = 1;
    for (at, brace) in text.match_indices(['{', '}']) {
        open += if brace == "{" { 1 } else { -1 };
        if open == 0 {
            return Some(&text[at + 1..]);
        }
    }
    None
}
