//! Parts from which PyTorch computes a given weight. They stay as near to the old ones as they can.

use super::have_same_values;
use crate::error::{Result, bail, error};
use crate::read::{block_norms, read_f64, singular_value};
use crate::rewrite::Entry;
use crate::rewrite::parametrization::Parametrization;
use crate::tensor::expression::{Scales, SpectralNorm, norm_block};
use crate::tensor::held::with_values;
use crate::tensor::layout::axis;
use crate::tensor::{DType, Tensor};

/// New values for each of the `old` parts.
pub fn unfold(
    parametrization: Parametrization,
    weight: &Tensor,
    old: &[Entry],
) -> Result<Vec<Tensor>> {
    let old: Vec<_> = old.iter().map(|part| &part.tensor).collect();
    if weight.shape() != old[0].shape() && parametrization == Parametrization::WeightNorm {
        // A fresh weight of another size is its own direction.
        let lengths = old[1].shape().iter().zip(weight.shape());
        let gain_shape: Vec<_> = lengths
            .map(|(&old, &new)| if old == 1 { 1 } else { new })
            .collect();
        return with_values(&[weight], || {
            weight_norm(weight, weight, &Tensor::constant(1.0, &gain_shape))
        });
    }
    if weight.shape() != old[0].shape() {
        bail!(
            Usage,
            "it has another shape than the {parametrization} that it replaces; drop that one's tensors"
        );
    }
    with_values(&[weight], || match parametrization {
        Parametrization::WeightNorm => weight_norm(weight, old[0], old[1]),
        Parametrization::SpectralNorm { dim } => {
            spectral_norm(weight, axis(dim, weight.shape())?, &old)
        }
        Parametrization::Pruning => pruning(weight, old[1]),
    })
}

/// The direction keeps its old lengths, and the gain its signs.
fn weight_norm(weight: &Tensor, direction: &Tensor, gain: &Tensor) -> Result<Vec<Tensor>> {
    let block = norm_block(direction.shape(), gain.shape()).ok_or_else(|| {
        error!(
            Usage,
            "it has another rank than the weight that it replaces"
        )
    })?;
    let old_lengths = block_norms(direction, &block)?;
    let mut gains = read_f64(gain)?;
    let mut factors = Vec::new();
    let mut zero_points = Vec::new();
    for ((gain, length), old_length) in gains
        .iter_mut()
        .zip(block_norms(weight, &block)?)
        .zip(old_lengths)
    {
        *gain = length.copysign(*gain);
        // A direction of zeros would make torch divide 0 by 0, so it becomes ones.
        let is_zero = length == 0.0;
        factors.push(if is_zero { 1.0 } else { old_length / *gain });
        zero_points.push(if is_zero { -1.0 } else { 0.0 });
    }
    let as_tensor = |values: &[f64]| {
        Tensor::from_bytes(
            bytemuck::cast_slice(values).into(),
            DType::F64,
            gain.shape(),
        )
    };
    let scales = Scales {
        block,
        factors: as_tensor(&factors)?,
        zero_points: Some(as_tensor(&zero_points)?),
        in_f32: false,
    };
    Ok(vec![
        weight.scaled(scales)?,
        as_tensor(&gains)?.cast(weight.dtype.at_least_f32())?,
    ])
}

/// A trained weight's norm is no longer 1, and the left vector makes up for that.
fn spectral_norm(weight: &Tensor, dim: usize, old: &[&Tensor]) -> Result<Vec<Tensor>> {
    let (left, right) = (old[1], old[2]);
    let estimate = |weight| {
        singular_value(&SpectralNorm::new(weight, dim, left, right).expect("they were folded"))
    };
    let correction = Some(1.0 / estimate(weight)?).filter(|correction| correction.is_finite());
    let correction =
        correction.ok_or_else(|| error!(Usage, "no spectral norm gives this weight"))?;
    Ok(vec![
        weight.affine(estimate(old[0])?, 0.0)?,
        left.affine(correction, 0.0)?,
        right.clone(),
    ])
}

/// Where training has revived pruned weights, nothing is masked any more.
fn pruning(weight: &Tensor, mask: &Tensor) -> Result<Vec<Tensor>> {
    let is_still_pruned = weight
        .masked(mask)
        .is_some_and(|masked| have_same_values(&masked, weight));
    let ones = Tensor::constant(1.0, mask.shape()).cast(mask.dtype)?;
    Ok(vec![
        weight.clone(),
        if is_still_pruned { mask.clone() } else { ones },
    ])
}
