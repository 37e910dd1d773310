//! bitsandbytes' layers in a model that was pickled whole. Their scales are no part of its state.

use std::sync::LazyLock;

use foldhash::HashSet;
use regex::bytes::Regex;

use crate::error::error;
use crate::format::checkpoint::Stored;
use crate::format::modules::{self, RecordedModule};
use crate::format::pickle::Pickle;
use crate::key::Key;
use crate::tensor::Tensor;

/// Their codes must not pass for weights.
pub fn mark_unreadable(pickle: &Pickle, tensors: &mut [Stored]) {
    static SIGN_OF_LAYERS: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"bitsandbytes\.nn").expect("a valid pattern"));
    if !tensors.iter().any(|stored| may_be_packed(&stored.tensor))
        || !SIGN_OF_LAYERS.is_match(&pickle.bytes)
    {
        return;
    }
    let is_quantizing = |module: &RecordedModule| {
        ["4bit", "8bit", "8bitLt", "NF4", "FP4"]
            .iter()
            .any(|ending| module.class.ends_with(ending))
    };
    let weight_of = |module: RecordedModule| match module.name.as_str() {
        RecordedModule::WHOLE_MODEL => "weight".to_owned(),
        name => Key(name).child("weight"),
    };
    let weights: HashSet<_> = modules::of_pickle(pickle)
        .into_iter()
        .filter(is_quantizing)
        .map(weight_of)
        .collect();
    for Stored { key, tensor, .. } in tensors {
        if may_be_packed(tensor) && weights.contains(&**key) {
            let error = error!(
                Unsupported,
                "it is quantized with bitsandbytes in a module that was pickled whole; save the module's state_dict() instead"
            );
            *tensor = Tensor::unreadable(tensor.dtype, tensor.shape(), error);
        }
    }
}

/// A layer keeps its dense weight until it is moved to a device.
fn may_be_packed(tensor: &Tensor) -> bool {
    match tensor.shape() {
        [_, 1] | [1, _] => true,
        [_, _] => !tensor.dtype.is_float(),
        _ => false,
    }
}
