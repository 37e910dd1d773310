//! Operations that ATen knows under a second name, with the same arguments.

const ALIASES: [(&str, &str); 41] = [
    ("absolute", "abs"),
    ("arccos", "acos"),
    ("arccosh", "acosh"),
    ("arcsin", "asin"),
    ("arcsinh", "asinh"),
    ("arctan", "atan"),
    ("arctan2", "atan2"),
    ("arctanh", "atanh"),
    ("broadcast_to", "expand"),
    ("clip", "clamp"),
    ("concat", "cat"),
    ("concatenate", "cat"),
    ("divide", "div"),
    ("fix", "trunc"),
    ("greater", "gt"),
    ("greater_equal", "ge"),
    ("less", "lt"),
    ("less_equal", "le"),
    ("linalg_matmul", "matmul"),
    ("moveaxis", "movedim"),
    ("multiply", "mul"),
    ("negative", "neg"),
    ("not_equal", "ne"),
    ("ravel", "flatten"),
    ("row_stack", "vstack"),
    ("sgn", "sign"),
    ("special_erf", "erf"),
    ("special_erfc", "erfc"),
    ("special_exp2", "exp2"),
    ("special_expit", "sigmoid"),
    ("special_expm1", "expm1"),
    ("special_log1p", "log1p"),
    ("special_log_softmax", "log_softmax"),
    ("special_logit", "logit"),
    ("special_logsumexp", "logsumexp"),
    ("special_softmax", "softmax"),
    ("subtract", "sub"),
    ("swapdims", "transpose"),
    ("true_divide", "div"),
    ("_unsafe_view", "view"),
    ("nonzero_numpy", "where"),
];

/// An in-place form keeps its underscore.
pub fn usual_name(op: &str) -> String {
    let pure = op.strip_suffix('_').unwrap_or(op);
    ALIASES
        .iter()
        .find(|(alias, _)| *alias == pure)
        .map_or(op.into(), |(_, usual)| [usual, &op[pure.len()..]].concat())
}
