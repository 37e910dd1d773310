//! bitsandbytes, whose tensors describe themselves.

use serde::Deserialize;

use super::Format;
use super::layer::{Layer, Model, as_matrix, description, not_implemented};
use crate::error::{Result, bail};
use crate::read::read_f64;
use crate::rewrite::table::Entry;
use crate::tensor::decoding::{Decoding, Direction, Packing};
use crate::tensor::layout::check_shape;
use crate::tensor::{DType, Tensor};

const NF4_STATE: &str = ".quant_state.bitsandbytes__nf4";
const FP4_STATE: &str = ".quant_state.bitsandbytes__fp4";

pub const NF4: Format = Format {
    name: "bitsandbytes NF4",
    claims: |entry, model| with_state(entry, model, NF4_STATE),
    decode: |layer| decode_halves(layer, NF4_STATE),
};

pub const FP4: Format = Format {
    name: "bitsandbytes FP4",
    claims: |entry, model| with_state(entry, model, FP4_STATE),
    decode: |layer| decode_halves(layer, FP4_STATE),
};

pub const INT8: Format = Format {
    name: "bitsandbytes int8",
    claims: |entry, model| {
        let stem = entry
            .key
            .strip_suffix("weight")
            .filter(|_| entry.tensor.dtype == DType::I8)?;
        model.find(stem, "SCB").map(|_| entry.key.to_string())
    },
    decode: decode_bytes,
};

#[derive(Deserialize)]
struct State {
    shape: Vec<usize>,
    blocksize: usize,
    nested_blocksize: Option<usize>,
    nested_offset: Option<f64>,
}

/// The codes are a column of raw bytes, under any dtype.
fn with_state(entry: &Entry, model: &Model<'_>, state: &str) -> Option<String> {
    let is_vector = matches!(entry.tensor.shape(), [_, 1] | [1, _]);
    (is_vector && model.find(&entry.key, state).is_some()).then(|| entry.key.to_string())
}

/// Blocks run over the flattened weight, which is therefore decoded as one row.
fn decode_halves(layer: &mut Layer<'_>, state: &str) -> Result<Option<Tensor>> {
    let Some(state) = description::<State>(layer.part("", state)?)? else {
        bail!(
            Damaged,
            "{}{state} is not bitsandbytes' description of a weight",
            layer.key
        );
    };
    check_shape(&state.shape)?;
    let as_row = |tensor: &Tensor| tensor.reshape(&[1, tensor.count()]);
    let mut factors = layer.part("", ".absmax")?.clone();
    if let Some((block, offset)) = state.nested_blocksize.zip(state.nested_offset) {
        let nested = Decoding::new(
            as_row(&factors),
            [1, block],
            layer.part("", ".nested_absmax")?.clone(),
        );
        let table = Some(layer.part("", ".nested_quant_map")?.clone());
        factors = Decoding { table, ..nested }
            .dense()?
            .affine(1.0, f64::from(offset as f32))?;
    }
    let packing = Packing {
        words: as_row(&layer.codes.tensor),
        bits: 4,
        direction: Direction::HighHalfFirst,
    };
    let decoding = Decoding::new(
        packing.unpacked([1, state.shape.iter().product()])?,
        [1, state.blocksize],
        factors,
    );
    let table = Some(layer.part("", ".quant_map")?.clone());
    Ok(Some(
        Decoding { table, ..decoding }
            .dense()?
            .reshape(&state.shape),
    ))
}

fn decode_bytes(layer: &mut Layer<'_>) -> Result<Option<Tensor>> {
    if let Some(format) = layer.optional("weight", "weight_format")
        && (format.count() != 1 || read_f64(format)? != [0.0])
    {
        return Err(not_implemented("bitsandbytes int8 in a GPU's tile order"));
    }
    let (codes, factors) = (
        &layer.codes.tensor,
        layer.part("weight", "SCB")?.affine(1.0 / 127.0, 0.0)?,
    );
    Decoding::new(codes.clone(), [1, as_matrix(codes)?[1]], factors)
        .dense()
        .map(Some)
}
