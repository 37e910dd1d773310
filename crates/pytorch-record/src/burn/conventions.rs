//! How PyTorch spells the parameters of Burn's layers: one table.

use crate::check::{Caveat, Spelling};

use Torch::{Attention, Direction, Gate, Leaf, Name, Norm, Role, Transform};

/// Layers, one of their fields, and what PyTorch makes of it. A field may have several rows.
const TABLE: &[(&[&str], &str, Torch)] = &[
    (NORMS, "gamma", Leaf("weight")),
    (NORMS, "beta", Leaf("bias")),
    (&["PRelu"], "alpha", Leaf("weight")),
    (&["SwiGlu"], "linear_inner", Role("gate_proj")),
    (&["SwiGlu"], "linear_outer", Role("up_proj")),
    (&["Lstm"], "input_gate", Gate(0, 4)),
    (&["Lstm"], "forget_gate", Gate(1, 4)),
    (&["Lstm"], "cell_gate", Gate(2, 4)),
    (&["Lstm"], "output_gate", Gate(3, 4)),
    (&["Gru"], "reset_gate", Gate(0, 3)),
    (&["Gru"], "update_gate", Gate(1, 3)),
    (&["Gru"], "new_gate", Gate(2, 3)),
    (&["Rnn"], "gate", Gate(0, 1)),
    (&["GateController"], "input_transform", Transform("_ih")),
    (&["GateController"], "hidden_transform", Transform("_hh")),
    (BIDIRECTIONAL, "forward", Direction("")),
    (BIDIRECTIONAL, "reverse", Direction("_reverse")),
    (ATTENTIONS, "query", Attention("q_proj_", None)),
    (ATTENTIONS, "key", Attention("k_proj_", None)),
    (ATTENTIONS, "value", Attention("v_proj_", None)),
    (ATTENTIONS, "query", Attention("in_proj_", Some(0))),
    (ATTENTIONS, "key", Attention("in_proj_", Some(1))),
    (ATTENTIONS, "value", Attention("in_proj_", Some(2))),
    (ATTENTIONS, "output", Name("out_proj")),
    (&["PositionWiseFeedForward"], "linear_inner", Name("linear1")),
    (&["PositionWiseFeedForward"], "linear_outer", Name("linear2")),
    (TRANSFORMER_LAYERS, "pwff", Name("")),
    (&[ENCODER_LAYER], "mha", Name("self_attn")),
    (&[ENCODER_LAYER], "norm_1", Norm { post: "norm1", pre: "norm2" }),
    (&[ENCODER_LAYER], "norm_2", Norm { post: "norm2", pre: "norm1" }),
    (&[DECODER_LAYER], "cross_attn", Name("multihead_attn")),
    (&[DECODER_LAYER], "norm_1", Norm { post: "norm1", pre: "norm2" }),
    (&[DECODER_LAYER], "norm_2", Norm { post: "norm2", pre: "norm3" }),
    (&[DECODER_LAYER], "norm_3", Norm { post: "norm3", pre: "norm1" }),
];

const MOST_SPELLINGS: usize = 64;
const NORMS: &[&str] = &["BatchNorm", "LayerNorm", "GroupNorm", "InstanceNorm", "RmsNorm"];
const ATTENTIONS: &[&str] = &["MultiHeadAttention", "CrossAttention"];
const BIDIRECTIONAL: &[&str] = &["BiLstm", "BiGru", "BiRnn"];
const RECURRENT: &[&str] = &["Lstm", "Gru", "Rnn", "BiLstm", "BiGru", "BiRnn"];
const ENCODER_LAYER: &str = "TransformerEncoderLayer";
const DECODER_LAYER: &str = "TransformerDecoderLayer";
pub const TRANSFORMER_LAYERS: &[&str] = &[ENCODER_LAYER, DECODER_LAYER];

/// The weight that PyTorch stores as `[out, in]`.
pub const LINEAR_WEIGHT: (&str, &str) = ("Linear", "weight");
/// Layers whose parameters PyTorch gives the shape of all the normalized dimensions.
pub const FLATTENING: &[&str] = &["LayerNorm", "RmsNorm"];
/// What `affine=False` leaves out.
pub const DEFAULTS: &[(&str, &str, f32)] = &[("BatchNorm", "gamma", 1.0), ("BatchNorm", "beta", 0.0)];
pub const ROTARY: &str = "RotaryEncoding";

#[derive(Clone, Copy)]
enum Torch {
    /// Another name for a parameter.
    Leaf(&'static str),
    /// Another name for a child, or none.
    Name(&'static str),
    /// The same, where Burn's name would suggest the wrong role.
    Role(&'static str),
    /// A name that depends on `norm_first`.
    Norm {
        post: &'static str,
        pre: &'static str,
    },
    /// A prefix of the parameter's name, and which third of that tensor.
    Attention(&'static str, Option<usize>),
    /// Which of how many parts of a recurrent layer's tensors.
    Gate(usize, usize),
    /// Suffixes of a recurrent parameter's name, before and after the layer's number.
    Transform(&'static str),
    Direction(&'static str),
}

/// A field of a container, on the way to a parameter.
pub struct Step {
    pub container: Container,
    pub field: String,
    /// For a transformer layer.
    pub norm_first: Option<bool>,
}

#[derive(PartialEq)]
pub enum Container {
    Struct(String),
    Enum,
    List,
    Other,
}

/// A key in the making.
#[derive(Clone, Default)]
struct Partial {
    path: String,
    prefix: &'static str,
    transform: &'static str,
    /// The number of a recurrent layer that PyTorch keeps in one module with the others.
    layer: Option<String>,
    direction: &'static str,
    is_recurrent: bool,
    spelling: Spelling,
}

impl Step {
    pub fn layer(&self) -> &str {
        if let Container::Struct(layer) = &self.container { layer } else { "" }
    }

    fn rows(&self) -> impl Iterator<Item = Torch> {
        TABLE
            .iter()
            .filter(|(layers, field, _)| *field == self.field && layers.contains(&self.layer()))
            .map(|row| row.2)
    }
}

/// Every key that can name the parameter at the end of `steps`. The first keeps Burn's structure, but for PyTorch's leaf
/// names and recurrent layers; the last is PyTorch's throughout.
pub fn spellings(steps: &[Step]) -> Vec<Spelling> {
    let mut partials = vec![Partial::default()];
    for (number, step) in steps.iter().enumerate() {
        if partials.len() > MOST_SPELLINGS {
            // Each enum on the way doubles them. Keep the two that treat all alike.
            partials.drain(1..partials.len() - 1);
        }
        let holds_recurrent = steps.get(number + 1).is_some_and(|next| RECURRENT.contains(&next.layer()));
        if step.container != Container::Enum && !holds_recurrent && step.rows().next().is_none() {
            partials.iter_mut().for_each(|partial| *partial = std::mem::take(partial).named(&step.field));
        } else {
            partials = partials.into_iter().flat_map(|partial| partial.take(step, holds_recurrent)).collect();
        }
    }
    let mut spellings: Vec<_> = partials.into_iter().flat_map(Partial::finish).collect();
    if spellings.len() > 1 {
        let torch = spell_by(steps, |_| true);
        let is_recurrent = steps.iter().any(|step| RECURRENT.contains(&step.layer()));
        let last = spellings.iter().find(|spelling| spelling.key == torch && !is_recurrent).unwrap_or(&spellings[0]);
        spellings.push(last.clone());
    }
    spellings
}

/// The first spelling with PyTorch's names for the fields whose own mislead, if there are any.
pub fn meaning(steps: &[Step]) -> Option<String> {
    let misleads = |row| matches!(row, Role(_) | Norm { .. });
    steps
        .iter()
        .flat_map(Step::rows)
        .any(misleads)
        .then(|| spell_by(steps, |row| misleads(row) || matches!(row, Leaf(_))))
}

/// The key that results from taking the last row of each step that `is_wanted`.
fn spell_by(steps: &[Step], is_wanted: impl Fn(Torch) -> bool) -> String {
    let take = |partial: Partial, step: &Step| match step.rows().filter(|&row| is_wanted(row)).last() {
        Some(Norm { .. }) if step.norm_first.is_none() && !is_wanted(Name("")) => partial.named(&step.field),
        Some(row) => partial.following(row, step),
        None if step.container == Container::Enum => partial,
        None => partial.named(&step.field),
    };
    steps.iter().fold(Partial::default(), take).finish().next().map(|spelling| spelling.key).unwrap_or_default()
}

impl Partial {
    /// The ways to go on, the preferred one first.
    fn take(self, step: &Step, holds_recurrent: bool) -> Vec<Self> {
        let mut own = self.clone().named(&step.field);
        if step.rows().any(|row| matches!(row, Norm { .. })) && step.norm_first == Some(true) {
            own.spelling.caveat = Caveat::MisleadingNumber;
        }
        match step.container {
            Container::Enum => return vec![self, own],
            Container::List if holds_recurrent => return vec![Self { layer: Some(step.field.clone()), ..self }, own],
            _ => {}
        }
        // A recurrent parameter is named wholly in one style.
        let is_in_torch_style = self.is_recurrent || self.layer.is_some();
        let mut ways = Vec::new();
        for row in step.rows() {
            match row {
                Transform(_) if !self.is_recurrent => {}
                Gate(..) | Transform(_) | Direction(_) if is_in_torch_style => return vec![self.following(row, step)],
                Leaf(_) | Gate(..) | Direction(_) => return vec![self.following(row, step), own],
                _ => ways.push(self.clone().following(row, step)),
            }
        }
        [own].into_iter().chain(ways).collect()
    }

    fn following(mut self, row: Torch, step: &Step) -> Self {
        match row {
            Leaf(name) | Name(name) | Role(name) => return self.named(name),
            Norm { post, pre } => {
                self.spelling.caveat = if step.norm_first.is_none() { Caveat::UnknownNormOrder } else { Caveat::None };
                return self.named(if step.norm_first == Some(true) { pre } else { post });
            }
            Attention(prefix, part) => (self.prefix, self.spelling.part) = (prefix, part.map(|part| (part, 3))),
            Gate(part, parts) => (self.is_recurrent, self.spelling.part) = (true, (parts > 1).then_some((part, parts))),
            Transform(suffix) => self.transform = suffix,
            Direction(suffix) => (self.is_recurrent, self.direction) = (true, suffix),
        }
        self
    }

    fn named(mut self, name: &str) -> Self {
        if !self.path.is_empty() && !name.is_empty() {
            self.path.push('.');
        }
        self.path.push_str(std::mem::take(&mut self.prefix));
        self.path.push_str(name);
        self
    }

    /// A recurrent layer that stands alone is layer 0, or a cell, which has no number.
    fn finish(self) -> impl Iterator<Item = Spelling> {
        let keys = match (self.is_recurrent, &self.layer) {
            (false, None) => vec![self.path],
            (_, Some(layer)) => vec![format!("{}{}_l{layer}{}", self.path, self.transform, self.direction)],
            (true, None) => {
                ["_l0", ""].map(|layer| [&self.path, self.transform, layer, self.direction].concat()).into()
            }
        };
        keys.into_iter().map(move |key| Spelling { key, ..self.spelling.clone() })
    }
}

pub fn path(steps: &[Step]) -> String {
    steps.iter().map(|step| step.field.as_str()).collect::<Vec<_>>().join(".")
}
