//! 4-bit floats, E2M1, two to a byte along `in`: NVFP4 and MXFP4.

use super::Format;
use super::compressed_tensors::{self, PACKED};
use super::layer::{Layer, as_matrix, not_implemented};
use crate::error::{Result, bail};
use crate::tensor::decoding::{Decoding, Direction, Packing};
use crate::tensor::{DType, Tensor};

const VALUES: [f32; 16] = [
    0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0,
];
const BLOCKS: &str = "_blocks";
const MX_BLOCK: usize = 32;

pub const OF_COMPRESSED_TENSORS: Format = Format {
    name: "compressed-tensors FP4",
    claims: |entry, model| compressed_tensors::claims_packed(entry, model, DType::U8),
    decode: decode_packed,
};

pub const OF_GPT_OSS: Format = Format {
    name: "MXFP4",
    claims: |entry, model| {
        let key = entry
            .key
            .strip_suffix(BLOCKS)
            .filter(|_| entry.tensor.dtype == DType::U8)?;
        (model.method().is_none_or(|method| method == "mxfp4")
            && model.find(key, "_scales").is_some())
        .then(|| key.into())
    },
    decode: decode_experts,
};

/// Scales in `u8` are powers of two.
fn decoding(bytes: Tensor, block: usize, scales: &Tensor) -> Result<Decoding> {
    let [rows, columns] = as_matrix(&bytes)?;
    let codes = Packing {
        words: bytes,
        bits: 4,
        direction: Direction::AlongRows,
    }
    .unpacked([rows, 2 * columns])?;
    let factors = scales
        .reinterpret(DType::F8E8M0)
        .filter(|_| scales.dtype == DType::U8)
        .unwrap_or_else(|| scales.clone());
    let table = Tensor::from_bytes(
        bytemuck::cast_slice(&VALUES).into(),
        DType::F32,
        &[VALUES.len()],
    )?;
    Ok(Decoding {
        table: Some(table),
        ..Decoding::new(codes, [1, block], factors)
    })
}

fn decode_packed(layer: &mut Layer<'_>) -> Result<Option<Tensor>> {
    let groups = compressed_tensors::groups(layer.model.config()?)?;
    let scales = layer.part(PACKED, "_scale")?;
    let (columns, blocks) = (
        2 * as_matrix(&layer.codes.tensor)?[1],
        as_matrix(scales)?[1],
    );
    let of_halves = groups.iter().filter(|weights| {
        weights.num_bits == Some(4) && weights.r#type.as_deref() == Some("float")
    });
    let Some(block) = of_halves
        .filter_map(|weights| weights.group_size)
        .find(|&size| size.saturating_mul(blocks) == columns)
    else {
        bail!(
            Damaged,
            "none of the config_groups in config.json fits 4-bit floats with {:?} scales",
            scales.shape()
        );
    };
    // NVFP4's scales are FP8, and too small a range to do without one.
    let divisor = if scales.dtype == DType::U8 {
        None
    } else {
        Some(layer.part(PACKED, "_global_scale")?.clone())
    };
    Decoding {
        divisor,
        ..decoding(layer.codes.tensor.clone(), block, scales)?
    }
    .dense()
    .map(Some)
}

/// The blocks are `[experts, out, in / 32, 16]`, and the dense tensor `[experts, in, out]`.
fn decode_experts(layer: &mut Layer<'_>) -> Result<Option<Tensor>> {
    layer.model.config()?.settings::<serde::de::IgnoredAny>()?;
    let (blocks, scales) = (&layer.codes.tensor, layer.part(BLOCKS, "_scales")?);
    let (&[experts, outputs, count, 16], DType::U8) = (blocks.shape(), scales.dtype) else {
        return Err(not_implemented(format_args!(
            "MXFP4 in blocks of the shape {:?}",
            blocks.shape()
        )));
    };
    let rows = blocks.reshape(&[experts * outputs, count * MX_BLOCK / 2]);
    let dense = decoding(rows, MX_BLOCK, scales)?.dense()?;
    Ok(Some(
        dense
            .reshape(&[experts, outputs, count * MX_BLOCK])
            .permute(&[0, 2, 1]),
    ))
}
