//! Which FP8 values each scale multiplies.

use super::declaration::{Declaration, Extent};
use crate::error::{Error, Result, bail, error};
use crate::rewrite::quantized::layer::description;
use crate::rewrite::table::Entry;
use crate::tensor::expression::{Scales, block_grid};
use crate::tensor::{DType, Dims, Tensor};

/// Methods whose blocks are known to lie in row order.
const METHODS_WITH_BLOCKS: [&str; 3] = ["fp8", "mxfp8", "compressed-tensors"];

pub struct Encoding<'a> {
    pub weight: &'a Tensor,
    pub scale: &'a Entry,
    /// ComfyUI's JSON for the layer.
    pub description: Option<&'a Entry>,
    pub declaration: Result<&'a Declaration>,
}

#[derive(serde::Deserialize)]
struct Description {
    format: String,
}

impl Encoding<'_> {
    pub fn decode(&self) -> Result<Tensor> {
        let (factors, block) = match self.described_format()?.as_deref() {
            Some("mxfp8") => self.comfy_tiles().ok_or_else(|| self.unclear())?,
            None | Some("float8_e4m3fn" | "float8_e5m2") => (self.factors()?, self.block()?),
            Some(other) => bail!(
                Unsupported,
                "ComfyUI's format {other} is not implemented; dequantize the checkpoint in Python"
            ),
        };
        self.weight.scaled(Scales {
            block,
            factors,
            zero_points: None,
            in_f32: false,
        })
    }

    fn described_format(&self) -> Result<Option<String>> {
        let Some(Entry { key, tensor, .. }) = self.description else {
            return Ok(None);
        };
        let invalid = || error!(Damaged, "{key} is not ComfyUI's description of a layer");
        let description: Description = description(tensor)?.ok_or_else(invalid)?;
        Ok(Some(description.format))
    }

    fn factors(&self) -> Result<Tensor> {
        let scale = &self.scale.tensor;
        match scale.dtype {
            DType::F64 => scale.cast(DType::F32),
            DType::U8 if self.declaration.clone()?.has_exponent_scales => scale
                .reinterpret(DType::F8E8M0)
                .ok_or_else(|| self.unclear()),
            dtype if dtype.is_float() => Ok(scale.clone()),
            _ => Err(self.unclear()),
        }
    }

    /// The size of a block along each of the weight's dimensions.
    fn block(&self) -> Result<Dims> {
        let (weight, scale) = (self.weight.shape(), self.scale.tensor.shape());
        let declared = self.declaration.clone()?;
        let method = declared.method.as_deref();
        let knows_blocks = method.is_none_or(|method| METHODS_WITH_BLOCKS.contains(&method));
        let mut readings: Vec<Dims> = match (method, weight) {
            // Its experts are `[expert, in, out]` with a scale for each output, whatever the
            // scales' shape says.
            (Some("fbgemm_fp8"), &[experts, inputs, outputs]) => {
                let fits = [[experts, 1, outputs], [experts, outputs, 1]]
                    .iter()
                    .any(|shape| shape == scale);
                fits.then(|| Dims::from_slice(&[1, inputs, 1]))
                    .into_iter()
                    .collect()
            }
            _ if !declared.extents.is_empty() => {
                let is_known =
                    |extent: &&Extent| knows_blocks || !matches!(extent, Extent::Block { .. });
                let blocks = declared
                    .extents
                    .iter()
                    .filter(is_known)
                    .flat_map(|extent| extent.blocks_in(weight));
                blocks
                    .filter(|block| has_one_for_each(scale, weight, block))
                    .collect()
            }
            _ => {
                // Powers of two come from MX formats, which often lie in tiles.
                let may_have_blocks = knows_blocks && self.scale.tensor.dtype.is_wide_float();
                undeclared_block(weight, scale, may_have_blocks)
                    .into_iter()
                    .collect()
            }
        };
        readings.sort_unstable();
        readings.dedup();
        match &readings[..] {
            [only] => Ok(only.clone()),
            _ => Err(self.unclear()),
        }
    }

    /// ComfyUI pads the scales of blocks of 32, and stores them in tiles of 128 rows by 4 columns,
    /// with the rows of a tile interleaved by 32.
    fn comfy_tiles(&self) -> Option<(Tensor, Dims)> {
        let &[rows, columns] = self.weight.shape() else {
            return None;
        };
        let blocks = columns.div_ceil(32);
        let (tile_rows, tile_columns) = (rows.div_ceil(128), blocks.div_ceil(4));
        let stored = self.scale.tensor.reinterpret(DType::F8E8M0)?;
        if stored.count() != tile_rows * tile_columns * 512 {
            return None;
        }
        let tiles = stored.reshape(&[tile_rows, tile_columns, 32, 4, 4]);
        let padded = tiles
            .permute(&[0, 3, 2, 1, 4])
            .reshape(&[tile_rows * 128, tile_columns * 4]);
        let factors = padded.narrow(0, 0, rows).narrow(1, 0, blocks);
        Some((factors, Dims::from_slice(&[1, 32])))
    }

    fn unclear(&self) -> Error {
        let fix = match &self.declaration {
            Ok(Declaration {
                method: Some(method),
                extents,
                ..
            }) => {
                format!(
                    "config.json declares {method} {extents:?}, which does not settle it, so dequantize the checkpoint in Python"
                )
            }
            _ => "put the model's config.json, with its quantization_config, beside the weights"
                .into(),
        };
        error!(
            Cast,
            "it is unclear which of these {:?} FP8 values each of the {:?} {} in {} scales; {fix}",
            self.weight.shape(),
            self.scale.tensor.shape(),
            self.scale.tensor.dtype,
            self.scale.key
        )
    }
}

impl Extent {
    /// What it can mean: dimensions before a matrix may count experts, each with scales of its own,
    /// or the weight is a convolution's.
    fn blocks_in(self, weight: &[usize]) -> Vec<Dims> {
        let of_whole = match (self, weight) {
            (Self::Tensor, _) => Some(weight.into()),
            (Self::Channel, [_, rest @ ..]) => Some([&[1], rest].concat().into()),
            _ => None,
        };
        let of_each_matrix = weight
            .split_last_chunk()
            .map(|(experts, &[rows, columns])| {
                let matrix = match self {
                    Self::Tensor => [rows, columns],
                    Self::Channel => [1, columns],
                    Self::Block {
                        rows: height,
                        columns: width,
                    } => [height.min(rows).max(1), width.min(columns).max(1)],
                };
                experts.iter().map(|_| 1).chain(matrix).collect()
            });
        of_whole.into_iter().chain(of_each_matrix).collect()
    }
}

/// Whether scales of this shape are the grid of the blocks, but for dimensions of size 1 at its
/// end.
fn has_one_for_each(scale: &[usize], weight: &[usize], block: &[usize]) -> bool {
    let significant = |shape: &[usize]| {
        shape
            .iter()
            .rposition(|&len| len != 1)
            .map_or(0, |last| last + 1)
    };
    let grid = block_grid(weight, block).shape;
    scale[..significant(scale)] == grid[..significant(&grid)]
}

/// The one reading that the shapes allow, if there is one.
fn undeclared_block(weight: &[usize], scale: &[usize], may_have_blocks: bool) -> Option<Dims> {
    if scale.iter().all(|&len| len == 1) {
        return Some(weight.into());
    }
    // One scale for each output, unless it could as well be one for each input.
    if let ([rows, rest @ ..], [count]) = (weight, scale) {
        return (count == rows && !rest.contains(count)).then(|| [&[1], rest].concat().into());
    }
    if weight.len() != scale.len() {
        return None;
    }
    // A vector of scales that fits the other side of a matrix may run along that one.
    if let ([.., rows, columns], [.., count, 1] | [.., 1, count]) = (weight, scale)
        && *count > 1
    {
        let (own, other) = if scale.ends_with(&[1]) {
            (rows, columns)
        } else {
            (columns, rows)
        };
        if count == other && (count != own || weight.len() > 2) {
            return None;
        }
    }
    let block_len = |(&len, &count): (&usize, &usize)| match count {
        1 => Some(len),
        _ if count == len => Some(1),
        _ if may_have_blocks => only_block_len(len, count),
        _ => None,
    };
    weight.iter().zip(scale).map(block_len).collect()
}

/// Blocks divide a dimension evenly, or are a power of two with a short one at the end.
fn only_block_len(len: usize, count: usize) -> Option<usize> {
    let even = len.checked_div(count).filter(|block| block * count == len);
    let powers_of_two = (1..=len.checked_ilog2()?).map(|power| 1usize << power);
    let mut lengths = powers_of_two
        .filter(|block| len.div_ceil(*block) == count)
        .chain(even);
    let first = lengths.next()?;
    lengths.all(|other| other == first).then_some(first)
}
