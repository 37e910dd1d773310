//! What the name of a tensor beside a quantized weight says about it.

use crate::key::Key;

/// Words that mark a tensor as a term of some quantization.
const TERMS: [&str; 10] = [
    "scale",
    "scales",
    "qscale",
    "zero",
    "zeros",
    "amax",
    "quant",
    "quantizer",
    "idx",
    "offset",
];
/// What else than a weight may be quantized.
const ACTIVATIONS: [&str; 13] = [
    "input",
    "output",
    "act",
    "activation",
    "k",
    "v",
    "q",
    "kv",
    "prob",
    "kv_cache",
    "k_bmm",
    "v_bmm",
    "q_bmm",
];
/// What lies beside a weight in a module that is not quantized at all.
const ORDINARY: [&str; 4] = [
    "logit_scale",
    "running_mean",
    "running_var",
    "num_batches_tracked",
];
/// ComfyUI's description of a layer, and its mark on a whole model.
const COMFY_DESCRIPTION: &str = "comfy_quant";
pub const COMFY_MARK: &str = "scaled_fp8";

/// What a tensor beside a weight means for it.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Scale,
    Description,
    /// Left over from quantizing, or about activations.
    Spent,
    /// A parameter in its own right.
    Independent,
    Unknown,
}

pub fn is_term(name: &str) -> bool {
    name.split(['_', '.']).any(|word| TERMS.contains(&word))
}

/// A key's module and the rest. A quantizer belongs to the module around it, and so do the parts
/// of a weight that is a tensor subclass.
pub fn split_owner(key: &str) -> (&str, &str) {
    let module = Key(key).parent();
    let is_part = |inner: &Key<'_>| {
        inner.leaf() == "weight" || (*inner == module && inner.leaf().ends_with("_quantizer"))
    };
    match [module, module.parent()].into_iter().find(is_part) {
        Some(inner) => (
            inner.parent().0,
            key[inner.parent().len()..].trim_start_matches('.'),
        ),
        None => (module.0, Key(key).leaf()),
    }
}

/// Scales that smooth an activation were folded into the weight, so they are not among these.
pub fn is_about_activations(name: &str) -> bool {
    const ENDINGS: [&str; 7] = [
        "_scale",
        "_scale_ub",
        "_global_scale",
        "_zero_point",
        "_quantizer._amax",
        "_quantizer._scale",
        "_amax",
    ];
    let subject = ENDINGS
        .iter()
        .filter_map(|ending| name.strip_suffix(ending))
        .chain(name.strip_prefix("scale_"));
    subject
        .into_iter()
        .any(|subject| ACTIVATIONS.contains(&subject))
}

pub fn role(name: &str, weight: &str) -> Role {
    match name.strip_prefix(weight) {
        _ if weight == "bias" && !name.starts_with("bias") => Role::Independent,
        Some("_scale" | "_scale_inv" | "_quantizer._scale") => Role::Scale,
        Some("_quantizer._amax" | "_activation_scale" | "_input_scale") => Role::Spent,
        _ if name.strip_prefix("scale_") == Some(weight) => Role::Scale,
        _ if name == COMFY_DESCRIPTION => Role::Description,
        _ if is_about_activations(name) => Role::Spent,
        _ if name == COMFY_MARK || name.ends_with("bias") || ORDINARY.contains(&name) => {
            Role::Independent
        }
        _ if is_term(name) || weight == "weight" => Role::Unknown,
        _ => Role::Independent,
    }
}
