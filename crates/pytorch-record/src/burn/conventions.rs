//! How PyTorch spells the parameters of Burn's layers: one table.

use smallvec::SmallVec;

use crate::plan::{Caveat, Spelling};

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
    (
        &["PositionWiseFeedForward"],
        "linear_inner",
        Name("linear1"),
    ),
    (
        &["PositionWiseFeedForward"],
        "linear_outer",
        Name("linear2"),
    ),
    (TRANSFORMER_LAYERS, "pwff", Name("")),
    (&[ENCODER_LAYER], "mha", Name("self_attn")),
    (
        &[ENCODER_LAYER],
        "norm_1",
        Norm {
            post: "norm1",
            pre: "norm2",
        },
    ),
    (
        &[ENCODER_LAYER],
        "norm_2",
        Norm {
            post: "norm2",
            pre: "norm1",
        },
    ),
    (&[DECODER_LAYER], "cross_attn", Name("multihead_attn")),
    (
        &[DECODER_LAYER],
        "norm_1",
        Norm {
            post: "norm1",
            pre: "norm2",
        },
    ),
    (
        &[DECODER_LAYER],
        "norm_2",
        Norm {
            post: "norm2",
            pre: "norm3",
        },
    ),
    (
        &[DECODER_LAYER],
        "norm_3",
        Norm {
            post: "norm3",
            pre: "norm1",
        },
    ),
];

const MOST_SPELLINGS: usize = 64;
const NORMS: &[&str] = &[
    "BatchNorm",
    "LayerNorm",
    "GroupNorm",
    "InstanceNorm",
    "RmsNorm",
];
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
pub const DEFAULTS: &[(&str, &str, f32)] =
    &[("BatchNorm", "gamma", 1.0), ("BatchNorm", "beta", 0.0)];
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
    container: Container,
    pub field: String,
    /// For a transformer layer.
    pub norm_first: Option<bool>,
    rows: SmallVec<[Torch; 2]>,
}

#[derive(PartialEq)]
enum Container {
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
    /// Takes what a `ModuleVisitor` is told.
    pub fn new(field: &str, container: &str) -> Self {
        let container = match container.strip_prefix("Struct:") {
            Some(layer) => Container::Struct(layer.into()),
            None if container.starts_with("Enum:") => Container::Enum,
            None if matches!(container, "Vec" | "Array") => Container::List,
            None => Container::Other,
        };
        let mut step = Self {
            container,
            field: field.into(),
            norm_first: None,
            rows: SmallVec::new(),
        };
        step.rows = TABLE
            .iter()
            .filter(|row| row.1 == field && row.0.contains(&step.layer()))
            .map(|row| row.2)
            .collect();
        step
    }

    pub fn layer(&self) -> &str {
        if let Container::Struct(layer) = &self.container {
            layer
        } else {
            ""
        }
    }

    fn rows(&self) -> impl Iterator<Item = Torch> {
        self.rows.iter().copied()
    }
}

/// Every key that can name the parameter at the end of `steps`. The first keeps Burn's structure, but for PyTorch's leaf
/// names and recurrent layers.
pub fn spellings(steps: &[Step]) -> Vec<Spelling> {
    let mut partials = vec![Partial {
        path: String::with_capacity(64),
        ..Partial::default()
    }];
    for (number, step) in steps.iter().enumerate() {
        if partials.len() > MOST_SPELLINGS {
            // Each enum on the way doubles them. Keep the two that treat all alike.
            partials.drain(1..partials.len() - 1);
        }
        let holds_recurrent = steps
            .get(number + 1)
            .is_some_and(|next| RECURRENT.contains(&next.layer()));
        if step.container != Container::Enum && !holds_recurrent && step.rows().next().is_none() {
            partials
                .iter_mut()
                .for_each(|partial| *partial = std::mem::take(partial).named(&step.field));
        } else {
            partials = partials
                .into_iter()
                .flat_map(|partial| partial.take(step, holds_recurrent))
                .collect();
        }
    }
    partials.into_iter().flat_map(Partial::finish).collect()
}

/// The first spelling with PyTorch's names for the fields whose own mislead, if there are any.
pub fn meaning(steps: &[Step]) -> Option<String> {
    let misleads = |row: &Torch| matches!(row, Role(_) | Norm { .. });
    let take = |partial: Partial, step: &Step| match step
        .rows()
        .find(|row| misleads(row) || matches!(row, Leaf(_)))
    {
        Some(Norm { .. }) if step.norm_first.is_none() => partial.named(&step.field),
        Some(row) => partial.following(row, step),
        None if step.container == Container::Enum => partial,
        None => partial.named(&step.field),
    };
    steps
        .iter()
        .flat_map(Step::rows)
        .any(|row| misleads(&row))
        .then(|| steps.iter().fold(Partial::default(), take).path)
}

impl Partial {
    /// The ways to go on, the preferred one first.
    fn take(self, step: &Step, holds_recurrent: bool) -> Vec<Self> {
        let mut own = self.clone().named(&step.field);
        own.spelling.has_own_names = true;
        if step.rows().any(|row| matches!(row, Norm { .. })) && step.norm_first == Some(true) {
            own.spelling.caveat = Caveat::MisleadingNumber;
        }
        match step.container {
            Container::Enum => return vec![self, own],
            Container::List if holds_recurrent => {
                return vec![
                    Self {
                        layer: Some(step.field.clone()),
                        ..self
                    },
                    own,
                ];
            }
            _ => {}
        }
        // A recurrent parameter is named wholly in one style.
        let is_in_torch_style = self.is_recurrent || self.layer.is_some();
        let mut ways = Vec::new();
        for row in step.rows() {
            match row {
                Transform(_) if !self.is_recurrent => {}
                Gate(..) | Transform(_) | Direction(_) if is_in_torch_style => {
                    return vec![self.following(row, step)];
                }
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
                self.spelling.caveat = if step.norm_first.is_none() {
                    Caveat::UnknownNormOrder
                } else {
                    Caveat::None
                };
                return self.named(if step.norm_first == Some(true) {
                    pre
                } else {
                    post
                });
            }
            Attention(prefix, part) => {
                (self.prefix, self.spelling.part) = (prefix, part.map(|part| (part, 3)))
            }
            Gate(part, parts) => {
                (self.is_recurrent, self.spelling.part) =
                    (true, (parts > 1).then_some((part, parts)))
            }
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
        let keys: SmallVec<[String; 2]> = match (self.is_recurrent, &self.layer) {
            (false, None) => smallvec::smallvec![self.path],
            (_, Some(layer)) => {
                smallvec::smallvec![format!(
                    "{}{}_l{layer}{}",
                    self.path, self.transform, self.direction
                )]
            }
            (true, None) => ["_l0", ""]
                .map(|layer| [&self.path, self.transform, layer, self.direction].concat())
                .into(),
        };
        let spell = move |(number, key)| Spelling {
            key,
            has_own_names: self.spelling.has_own_names || number > 0,
            ..self.spelling
        };
        keys.into_iter().enumerate().map(spell)
    }
}

pub fn path(steps: &[Step]) -> String {
    steps
        .iter()
        .map(|step| step.field.as_str())
        .collect::<Vec<_>>()
        .join(".")
}
