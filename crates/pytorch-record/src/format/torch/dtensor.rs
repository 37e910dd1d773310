//! Which part of a tensor one rank's `DTensor` holds.

use super::names;
use crate::error::{Result, bail, error};
use crate::format::pickle::{Pickle, Value};
use crate::key::Key;
use crate::tensor::Dims;
use crate::tensor::layout::{Block, check_shape};

const MOST_MESH_DIMS: usize = 16;

#[derive(Clone)]
pub struct Share {
    pub whole: Dims,
    pub place: Block,
    /// In its mesh.
    pub ranks: usize,
}

/// How one dimension of the mesh cuts the tensor.
struct Cut {
    dim: usize,
    parts: usize,
    number: usize,
    /// Into how many parts later cuts of the same dimension had divided it already.
    split_factor: usize,
}

pub fn is_dtensor(pickle: &Pickle, value: Value) -> bool {
    names::subclass(pickle, value)
        .is_some_and(|class| class.starts_with("torch.distributed.") && class.ends_with(".DTensor"))
}

pub fn share(pickle: &Pickle, tensor: Value) -> Result<Share> {
    let corrupt = || {
        error!(
            Damaged,
            "corrupt DTensor: its spec is not what torch writes"
        )
    };
    let whole = names::wrapper_shape(pickle, tensor).ok_or_else(corrupt)?;
    check_shape(&whole)?;
    let spec = names::wrapped_attributes(pickle, tensor)
        .and_then(|attributes| pickle.item(attributes, "_spec"))
        .ok_or_else(corrupt)?;
    let mesh = pickle.attribute(spec, "mesh").ok_or_else(corrupt)?;
    let sizes = mesh_sizes(pickle, mesh).ok_or_else(corrupt)?;
    let placements = pickle
        .attribute(spec, "placements")
        .and_then(|placements| pickle.sequence(placements));
    let placements = placements
        .filter(|placements| placements.len() == sizes.len())
        .ok_or_else(corrupt)?;
    let ranks = sizes
        .iter()
        .fold(1usize, |ranks, &size| ranks.saturating_mul(size));
    let Some(coordinates) = pickle
        .attribute(mesh, "_coordinate_on_dim")
        .and_then(|own| names::dims(pickle, own))
    else {
        // This rank is outside the mesh.
        return Ok(Share {
            place: Block::whole(&vec![0; whole.len().max(1)]),
            whole,
            ranks,
        });
    };
    if coordinates.len() != sizes.len()
        || coordinates
            .iter()
            .zip(&sizes)
            .any(|(own, size)| own >= size)
    {
        return Err(corrupt());
    }
    let mut cuts = Vec::new();
    for ((&placement, &parts), &number) in placements.iter().zip(&sizes).zip(&coordinates) {
        let setting = |name| pickle.attribute(placement, name).and_then(Value::size);
        let split_factor = match Key(pickle.call(placement).ok_or_else(corrupt)?.0).leaf() {
            "Replicate" => continue,
            "Shard" => 1,
            "_StridedShard" => setting("split_factor").ok_or_else(corrupt)?,
            other => bail!(
                Unsupported,
                "a DTensor with the placement {other} cannot be joined; save its full_tensor()"
            ),
        };
        cuts.push(Cut {
            dim: setting("dim")
                .filter(|&dim| dim < whole.len())
                .ok_or_else(corrupt)?,
            parts,
            number,
            split_factor,
        });
    }
    Ok(Share {
        place: place(&whole, cuts)?,
        whole,
        ranks,
    })
}

/// Newer versions keep a layout, and older ones a tensor of the ranks.
fn mesh_sizes(pickle: &Pickle, mesh: Value) -> Option<Dims> {
    let product = |sizes: Value| match sizes {
        Value::Int(_) => sizes.size(),
        _ => names::dims(pickle, sizes)?
            .iter()
            .try_fold(1usize, |product, &size| product.checked_mul(size)),
    };
    let Some(layout) = pickle.attribute(mesh, "_layout") else {
        return names::dims(
            pickle,
            *pickle.call(pickle.attribute(mesh, "mesh")?)?.1.get(2)?,
        );
    };
    match pickle.attribute(layout, "axes") {
        Some(axes) => pickle
            .sequence(axes)
            .filter(|axes| axes.len() <= MOST_MESH_DIMS)?
            .iter()
            .map(|&axis| product(pickle.attribute(axis, "shape")?))
            .collect(),
        None => pickle
            .sequence(pickle.attribute(layout, "shape")?)
            .filter(|axes| axes.len() <= MOST_MESH_DIMS)?
            .iter()
            .map(|&axis| product(axis))
            .collect(),
    }
}

/// Each cut is a `torch.chunk` of what the cuts before it left. FSDP over tensor parallelism comes
/// first in the mesh but cuts last, which its split factor tells.
fn place(whole: &[usize], mut cuts: Vec<Cut>) -> Result<Block> {
    let mut place = Block::whole(whole);
    let mut parts_so_far = vec![1usize; whole.len()];
    while !cuts.is_empty() {
        let is_due = |cut: &Cut| cut.split_factor == 1 || cut.split_factor == parts_so_far[cut.dim];
        let Some(next) = cuts.iter().position(is_due) else {
            bail!(
                Unsupported,
                "a DTensor whose shards are interleaved cannot be joined; save its full_tensor()"
            );
        };
        let Cut {
            dim, parts, number, ..
        } = cuts.remove(next);
        let len = place.shape[dim];
        let start = len.div_ceil(parts).saturating_mul(number).min(len);
        place.corner[dim] += start;
        place.shape[dim] = len.div_ceil(parts).min(len - start);
        parts_so_far[dim] = parts_so_far[dim].saturating_mul(parts);
    }
    Ok(place)
}
