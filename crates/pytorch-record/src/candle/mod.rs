//! Loading into Candle.

mod backend;
mod tensors;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use backend::{Backend, Session};
use candle_core::{DType as CandleDType, Device, Tensor};
use candle_nn::VarBuilder;
use foldhash::HashMapExt;

use crate::error::{Result, bail};
use crate::read::{Reader, Request, batch, lock, with_room};
use crate::record::Record;
use crate::report::page::{Cell, Page};
use crate::tensor::DType;

impl Record {
    /// Reads every tensor. Floats become `dtype`; signed integers become `I64`, since Candle indexes with nothing
    /// narrower; booleans become `U8`.
    pub fn candle_tensors(
        &self,
        dtype: CandleDType,
        device: &Device,
    ) -> Result<HashMap<String, Tensor>> {
        let float = float_dtype(dtype)?;
        let entries = &self.table.entries;
        self.debug_print(|| {
            let row = |entry: &crate::rewrite::Entry| {
                let (stored, dtype) = (entry.tensor.dtype, tensors::dtype_for(entry, Some(float)));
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
        });
        let read = || {
            // Aliases are read once, and share one Candle tensor.
            let (mut requests, mut known) = (
                with_room(entries.len()),
                foldhash::HashMap::with_capacity(entries.len()),
            );
            let mut numbers = Vec::with_capacity(entries.len());
            for entry in entries {
                let dtype = tensors::dtype_for(entry, Some(float));
                entry
                    .check_cast(dtype)
                    .map_err(|error| error.within(&entry.key))?;
                numbers.push(
                    *known
                        .entry((entry.tensor.identity(), dtype))
                        .or_insert_with(|| {
                            requests.push(Request {
                                key: &entry.key,
                                tensor: entry.tensor.clone(),
                                dtype,
                            });
                            requests.len() - 1
                        }),
                );
            }
            self.admit(
                requests
                    .iter()
                    .map(|request| (request.key, &request.tensor)),
            )?;
            let mut uploaded = Vec::with_capacity(requests.len());
            Reader::run(|reader| {
                batch::read_overlapped(
                    reader,
                    &requests,
                    &(0..requests.len()).collect::<Vec<_>>(),
                    |buffers| {
                        buffers.into_iter().try_for_each(|(number, buffer)| {
                            let Request { tensor, dtype, .. } = &requests[number];
                            uploaded.push(tensors::upload(buffer, *dtype, tensor.shape(), device)?);
                            Ok(())
                        })
                    },
                )
            })?;
            Ok(entries
                .iter()
                .zip(numbers)
                .map(|(entry, number)| (entry.key.to_string(), uploaded[number].clone()))
                .collect())
        };
        read().map_err(|error| self.error(error))
    }

    /// Builds a Candle model from a `VarBuilder` over the record.
    ///
    /// If `build` fails, the error names the requests that failed and their near matches. If it succeeds, requests that
    /// failed were probes, and it is an error only if a tensor went unused. A training checkpoint's branch and the
    /// prefixes `module.` and `_orig_mod.` are unwrapped.
    pub fn candle_model<T>(
        &self,
        dtype: CandleDType,
        device: &Device,
        build: impl FnOnce(VarBuilder<'_>) -> candle_core::Result<T>,
    ) -> Result<T> {
        float_dtype(dtype)?;
        let session = Arc::new(Mutex::new(Session::new(self)));
        let built = build(VarBuilder::from_backend(
            Box::new(Backend(session.clone())),
            dtype,
            device.clone(),
        ));
        lock(&session).finish(built)
    }
}

fn float_dtype(dtype: CandleDType) -> Result<DType> {
    match tensors::from_candle(dtype) {
        Ok(float) if float.is_float() && !float.is_float8() => Ok(float),
        _ => bail!(
            Usage,
            "the dtype for floats must be F16, BF16, F32 or F64, not {dtype:?}"
        ),
    }
}
