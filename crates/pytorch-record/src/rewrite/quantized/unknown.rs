//! Codes of a declared method that no format has claimed. They are refused by the method's name,
//! where a model would otherwise only miss its weight.

use super::layer::not_implemented;
use super::names::{is_term, split_owner};
use super::{Format, may_be_codes};
use crate::key::Key;

pub const FORMAT: Format = Format {
    name: "another method",
    claims: |entry, model| {
        let (module, name) = split_owner(&entry.key);
        let is_codes = may_be_codes(&entry.tensor)
            && entry.tensor.shape().len() > 1
            && !is_term(name)
            && !name.ends_with("zeros");
        let key = Key(module).child("weight");
        let is_in_place_of_weight = || *entry.key == *key || model.find(&key, "").is_none();
        (model.method().is_some()
            && is_codes
            && model.has_terms_beside(&entry.key)
            && is_in_place_of_weight())
        .then_some(key)
    },
    decode: |layer| {
        Err(not_implemented(format_args!(
            "{}, in tensors such as {}",
            layer.model.method().unwrap_or_default(),
            layer.codes.key
        )))
    },
};
