//! Loading into Candle.

mod builder;
#[cfg(feature = "cuda")]
mod cuda;
mod devices;
mod loader;
mod model;
mod stand_ins;
mod survey;
mod tensors;
mod varmap;
mod wants;

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::{DType as CandleDType, Device, Tensor};
use candle_nn::VarBuilder;

pub use varmap::{load as load_varmap, save as save_varmap};

use self::builder::Builder;
use self::devices::Devices;
use crate::error::{Result, bail};
use crate::opened::Opened;
use crate::read::deliver::Delivery;
use crate::report::page::{Cell, Page};
use crate::rewrite::Entry;
use crate::tensor::DType;

pub fn build_model<T>(
    source: &Arc<Opened>,
    dtype: CandleDType,
    device: &Device,
    build: impl FnMut(VarBuilder<'static>) -> candle_core::Result<T>,
) -> Result<T> {
    float_dtype(dtype)?;
    model::build(
        source,
        Builder {
            build,
            dtype,
            device: device.clone(),
        },
    )
}

pub fn all_tensors(
    source: &Opened,
    dtype: CandleDType,
    device: &Device,
) -> Result<HashMap<String, Tensor>> {
    let float = Some(float_dtype(dtype)?);
    let entries = &source.table.entries;
    source.debug_print(|| listing(entries, float, device));
    let read = || {
        let requests = entries
            .iter()
            .map(|entry| entry.request(tensors::dtype_for(entry, float)));
        let delivery = Delivery::new(requests.collect::<Result<_>>()?);
        let progress = source.admit_requests(&delivery.requests)?;
        delivery.run(&Devices::only(device), progress.as_ref())
    };
    let tensors = read().map_err(|error| source.error(error))?;
    Ok(source.table.keys().map(String::from).zip(tensors).collect())
}

fn listing(entries: &[Entry], float: Option<DType>, device: &Device) -> Page {
    let row = |entry: &Entry| {
        let (stored, dtype) = (entry.tensor.dtype, tensors::dtype_for(entry, float));
        let cast = if stored == dtype {
            String::new()
        } else {
            format!("cast from {stored}")
        };
        vec![
            (&entry.key).into(),
            Cell::shape(entry.tensor.shape()),
            dtype.into(),
            tensors::device_name(device).into(),
            cast.into(),
        ]
    };
    let mut page = Page::default();
    page.table(
        &["CANDLE TENSOR", "SHAPE", "DTYPE", "DEVICE", "BY"],
        entries.iter().map(row),
    );
    page
}

fn float_dtype(dtype: CandleDType) -> Result<DType> {
    match tensors::from_candle(dtype) {
        Ok(float) if float.is_wide_float() => Ok(float),
        _ => bail!(
            Usage,
            "the dtype for floats must be F16, BF16, F32 or F64, not {dtype:?}"
        ),
    }
}
