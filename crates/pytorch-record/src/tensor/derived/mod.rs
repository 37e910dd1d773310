//! Tensors computed from others. All stay lazy, and compute only the piece that is asked for.

mod low_rank;
mod scaled;
mod sparse;
mod tiled;

use std::sync::{Arc, OnceLock};

pub use low_rank::plus_product;
pub use scaled::{Scales, scaled, weight_norm};
pub use sparse::{SparseIndices, densified};
pub use tiled::{concat, covers_once, tiled};

use super::layout::coordinates;
use super::{DType, Derive, Kind, Layout, Tensor};
use crate::error::{Result, bail};
use crate::io::Blob;
use crate::read::{Context, Reader, cast};

impl<F: Fn(usize, &mut [u8], Context<'_>) -> Result<()> + Send + Sync> Derive for F {
    fn fill(&self, start: usize, out: &mut [u8], context: Context<'_>) -> Result<()> {
        self(start, out, context)
    }
}

/// A tensor of the shape of `like` that `fill` computes. It is unreadable at once if `like` is.
fn derive(
    like: &Tensor,
    dtype: DType,
    fill: impl Fn(usize, &mut [u8], Context<'_>) -> Result<()> + Send + Sync + 'static,
) -> Tensor {
    match like.problem() {
        Some(error) => Tensor::unreadable(dtype, like.shape(), error.clone()),
        None => Tensor::derived(dtype, like.shape(), fill),
    }
}

/// The same values in C order, as `dtype`.
pub fn copied(tensor: &Tensor, dtype: DType) -> Tensor {
    let inner = tensor.clone();
    derive(tensor, dtype, move |start, out, context| {
        context.read(&inner, start, dtype, out)
    })
}

pub fn cast_to(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    cast::check(tensor.dtype, dtype)?;
    Ok(if dtype == tensor.dtype {
        tensor.clone()
    } else {
        copied(tensor, dtype)
    })
}

pub fn constant(value: f32, shape: &[usize]) -> Result<Tensor> {
    let scalar = Tensor::from_blob(Blob::memory(Arc::new(value.to_le_bytes())), DType::F32, &[])?;
    Ok(scalar.with_layout(Layout {
        shape: shape.into(),
        strides: smallvec::smallvec![0; shape.len()],
        offset: 0,
    }))
}

/// A tensor whose description is found when it is first read.
pub fn deferred(
    dtype: DType,
    shape: &[usize],
    open: impl Fn() -> Result<Tensor> + Send + Sync + 'static,
) -> Tensor {
    let inner = Lazy::new(open);
    Tensor::derived(
        dtype,
        shape,
        move |start, out: &mut [u8], context: Context<'_>| {
            context.read(inner.get()?, start, dtype, out)
        },
    )
}

/// A change to the stored bits of each element.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Fixup {
    SwapBytes,
    Negate,
    Conjugate,
}

pub fn fixed_up(tensor: &Tensor, fixup: Fixup) -> Tensor {
    let (inner, dtype, width) = (
        tensor.clone(),
        tensor.dtype,
        tensor.dtype.component().size(),
    );
    derive(tensor, dtype, move |start, out, context| {
        context.read(&inner, start, dtype, out)?;
        let numbers = out.chunks_exact_mut(width);
        match (fixup, dtype.kind()) {
            (Fixup::SwapBytes, _) => numbers.for_each(<[u8]>::reverse),
            (Fixup::Conjugate, Kind::Complex) => numbers
                .skip(1)
                .step_by(2)
                .for_each(|number| number[width - 1] ^= 0x80),
            (Fixup::Conjugate, _) => {}
            (Fixup::Negate, Kind::Float | Kind::Complex) => {
                numbers.for_each(|number| number[width - 1] ^= 0x80)
            }
            (Fixup::Negate, _) => numbers.for_each(|number| {
                let mut wide = [0; 8];
                wide[..width].copy_from_slice(number);
                number.copy_from_slice(
                    &u64::from_le_bytes(wide).wrapping_neg().to_le_bytes()[..width],
                );
            }),
        }
        Ok(())
    })
}

/// The values of two tensors that must be equal. Reading fails where they are not, saying `claim`.
pub fn agreeing(first: &Tensor, second: &Tensor, claim: String) -> Result<Tensor> {
    if first.identity() == second.identity() {
        return Ok(first.clone());
    }
    let (dtype, shape) = (first.dtype, first.shape());
    if (dtype, shape) != (second.dtype, second.shape()) {
        bail!(
            Misfit,
            "{claim}, but one is {shape:?} {dtype} and the other {:?} {}",
            second.shape(),
            second.dtype
        );
    }
    let (one, other) = (first.clone(), second.clone());
    Ok(derive(first, dtype, move |start, out, context| {
        context.read(&one, start, dtype, out)?;
        context.with_scratch(out.len(), |twin| {
            context.read(&other, start, dtype, twin)?;
            if out != twin {
                let position =
                    start + out.iter().zip(twin).take_while(|(a, b)| a == b).count() / dtype.size();
                bail!(
                    Misfit,
                    "{claim}, but their stored values differ at {:?}",
                    coordinates(one.shape(), position)
                );
            }
            Ok(())
        })
    }))
}

/// Something small that every piece needs, made on first use.
struct Lazy<T> {
    value: OnceLock<Result<T>>,
    make: Box<dyn Fn() -> Result<T> + Send + Sync>,
}

impl<T> Lazy<T> {
    fn new(make: impl Fn() -> Result<T> + Send + Sync + 'static) -> Self {
        Self {
            value: OnceLock::new(),
            make: Box::new(make),
        }
    }

    fn get(&self) -> Result<&T> {
        self.value
            .get_or_init(&self.make)
            .as_ref()
            .map_err(Clone::clone)
    }
}

fn read_f64(tensor: &Tensor) -> Result<Vec<f64>> {
    Ok(Reader::read_serially(tensor, DType::F64)?.into_vec())
}

/// Reads `source` from `start` on as `f64`, lets `change` work on each run within a row, and rounds into `out`.
/// `change` also gets the position of its run.
fn map_rows(
    source: &Tensor,
    (start, out, dtype): (usize, &mut [u8], DType),
    context: Context<'_>,
    mut change: impl FnMut(usize, &mut [f64]),
) -> Result<()> {
    let (count, width) = (out.len() / dtype.size(), source.dtype.size());
    let row_len = source.shape().last().copied().unwrap_or(1);
    context.with_scratch(count * width, |stored| {
        context.read(source, start, source.dtype, stored)?;
        let (mut stage, mut done) = ([0f64; cast::STAGE], 0);
        while done < count {
            let len = (count - done)
                .min(cast::STAGE)
                .min(row_len - (start + done) % row_len);
            cast::widen(
                source.dtype,
                &stored[done * width..][..len * width],
                &mut stage[..len],
            );
            change(start + done, &mut stage[..len]);
            cast::narrow(
                &stage[..len],
                dtype,
                &mut out[done * dtype.size()..][..len * dtype.size()],
            )?;
            done += len;
        }
        Ok(())
    })
}
