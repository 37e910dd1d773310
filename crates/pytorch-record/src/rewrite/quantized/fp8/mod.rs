//! FP8 weights with a scale beside them, in the spellings of many tools.

mod declaration;
mod scales;

use self::declaration::Declaration;
use self::scales::Encoding;
use super::Format;
use super::layer::{Layer, describe};
use super::names::{Role, is_term, split_owner};
use crate::error::{Error, Result, bail};
use crate::rewrite::table::Entry;
use crate::tensor::Tensor;

pub const FORMAT: Format = Format {
    name: "FP8",
    claims: |entry, _| is_weight(entry).then(|| entry.key.to_string()),
    decode,
};

pub fn is_weight(entry: &Entry) -> bool {
    entry.tensor.dtype.is_float8() && !is_term(split_owner(&entry.key).1)
}

fn decode(layer: &mut Layer<'_>) -> Result<Option<Tensor>> {
    let with_role = |role| {
        layer
            .untaken()
            .filter(|companion| companion.role == role)
            .collect::<Vec<_>>()
    };
    let (scales, unknown) = (with_role(Role::Scale), with_role(Role::Unknown));
    let description = with_role(Role::Description).pop();
    let declaration = layer.model.config().and_then(Declaration::of);
    match (&scales[..], &unknown[..]) {
        ([scale], []) => {
            layer.taken.extend(
                [Some(*scale), description]
                    .iter()
                    .flatten()
                    .map(|companion| companion.position),
            );
            let encoding = Encoding {
                weight: &layer.codes.tensor,
                scale: scale.entry,
                description: description.map(|description| description.entry),
                declaration: declaration.as_ref().map_err(Error::clone),
            };
            encoding.decode().map(Some)
        }
        ([], []) if description.is_some() || layer.model.method().is_some() => {
            bail!(
                Cast,
                "FP8 weights are declared as scaled, but no scale lies beside this one; open the whole model's folder"
            )
        }
        ([], []) => Ok(None),
        _ => bail!(
            Cast,
            "these FP8 values need a scale, and it is unclear how {} applies; dequantize the checkpoint in Python",
            describe(&[scales, unknown].concat())
        ),
    }
}
