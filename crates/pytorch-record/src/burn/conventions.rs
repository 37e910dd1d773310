//! How PyTorch spells the parameters of Burn's layers: one table.

use crate::plan::Dialect;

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

const NORMS: &[&str] = &[
    "BatchNorm",
    "LayerNorm",
    "GroupNorm",
    "InstanceNorm",
    "RmsNorm",
];
const ATTENTIONS: &[&str] = &["MultiHeadAttention", "CrossAttention"];
const BIDIRECTIONAL: &[&str] = &["BiLstm", "BiGru", "BiRnn"];
pub const RECURRENT: &[&str] = &["Lstm", "Gru", "Rnn", "BiLstm", "BiGru", "BiRnn"];
const ENCODER_LAYER: &str = "TransformerEncoderLayer";
const DECODER_LAYER: &str = "TransformerDecoderLayer";
const TRANSFORMER_LAYERS: &[&str] = &[ENCODER_LAYER, DECODER_LAYER];

/// Layers whose parameters PyTorch gives the shape of all the normalized dimensions.
pub const FLATTENING: &[&str] = &["LayerNorm", "RmsNorm"];
pub const ROTARY: &str = "RotaryEncoding";
/// Parameters that a layer's config may leave out.
pub const OPTIONAL: [&str; 3] = ["bias", "beta", "gamma"];

pub static DIALECT: Dialect = Dialect {
    telltale: "pwff.",
    norm_advice: "Burn's pre-norm layers do not run their norms in the order of their numbers. Rename to \
                  PyTorch's norm1 (before attention), norm2 and norm3, which go to the right places.",
};

#[derive(Clone, Copy)]
pub enum Torch {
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

/// Which of PyTorch's norms a transformer layer's numbered ones are.
#[derive(Clone, Copy, PartialEq)]
pub enum NormOrder {
    ByNumber,
    /// As in Burn's pre-norm layers.
    Shifted,
    /// The layer is Burn's, and hides its `norm_first`.
    Unknown,
    /// The layer is the user's, and may run either way.
    NoConvention,
}

pub fn rows(layer: &str, field: &str) -> impl Iterator<Item = Torch> {
    let applies = move |(layers, name, _): &&(&[&str], &str, Torch)| {
        *name == field && layers.contains(&layer)
    };
    TABLE.iter().filter(applies).map(|&(_, _, torch)| torch)
}

/// What `affine=False` leaves out.
pub fn default_value(layer: &str, field: &str) -> Option<f32> {
    match (layer, field) {
        ("BatchNorm", "gamma") => Some(1.0),
        ("BatchNorm", "beta") => Some(0.0),
        _ => None,
    }
}
