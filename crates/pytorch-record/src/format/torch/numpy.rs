//! Pickled NumPy arrays and scalars.

use std::sync::Arc;

use super::names::dims;
use crate::error::{Result, bail};
use crate::format::pickle::{Pickle, Value};
use crate::io::Blob;
use crate::tensor::expression::Fixup;
use crate::tensor::{DType, Dims, Tensor};

/// A numeric or boolean array.
pub struct Array {
    pub data: Value,
    elements: Elements,
}

/// How an array lies in its bytes.
pub struct Elements {
    dtype: DType,
    is_big_endian: bool,
    /// The shape of the data in C order, and the permutation that gives the array.
    pub stored_shape: Dims,
    order: Dims,
}

/// NumPy 2 moved `numpy.core` to `numpy._core`.
fn function(global: &str) -> Option<&str> {
    global
        .strip_prefix("numpy.core.")
        .or_else(|| global.strip_prefix("numpy._core."))
}

/// A numeric or boolean NumPy scalar, as a tensor without dimensions.
pub fn scalar(pickle: &Pickle, value: Value) -> Option<Tensor> {
    let (dtype, data) = scalar_parts(pickle, value)?;
    let array = Array::new(pickle, data, dtype, Dims::new(), false)?;
    let bytes = pickle
        .binary_head(data, array.elements.dtype.size())?
        .into_owned();
    array.tensor(Blob::memory(Arc::new(bytes))).ok()
}

/// A `numpy.str_`, which is stored in UTF-32.
pub fn text(pickle: &Pickle, value: Value) -> Option<String> {
    let (dtype, data) = scalar_parts(pickle, value)?;
    if !pickle
        .string(*pickle.call(dtype)?.1.first()?)?
        .starts_with(b"U")
    {
        return None;
    }
    let bytes = pickle.binary(data)?;
    let codes = bytes
        .as_chunks()
        .0
        .iter()
        .map(|&code| u32::from_le_bytes(code));
    codes.map(char::from_u32).collect()
}

/// The elements of an array of Python objects, in C order.
pub fn objects(pickle: &Pickle, value: Value) -> Option<&[Value]> {
    if function(pickle.call(value)?.0)? != "multiarray._reconstruct" {
        return None;
    }
    let state = pickle.sequence(pickle.state(value)?)?;
    pickle.sequence(*state.last()?)
}

/// A scalar's dtype and data.
fn scalar_parts(pickle: &Pickle, value: Value) -> Option<(Value, Value)> {
    let (name, &[dtype, data]) = pickle.call(value)? else {
        return None;
    };
    (function(name)? == "multiarray.scalar").then_some((dtype, data))
}

impl Array {
    pub fn parse(pickle: &Pickle, value: Value) -> Option<Self> {
        let (name, arguments) = pickle.call(value)?;
        match (function(name)?, arguments) {
            ("multiarray._reconstruct", _) => {
                let &[_, shape, dtype, is_fortran, data, ..] =
                    pickle.sequence(pickle.state(value)?)?
                else {
                    return None;
                };
                Self::new(
                    pickle,
                    data,
                    dtype,
                    dims(pickle, shape)?,
                    matches!(is_fortran, Value::Bool(true) | Value::Int(1)),
                )
            }
            ("numeric._frombuffer", &[data, dtype, shape, order, ref axes @ ..]) => {
                let array = Self::new(
                    pickle,
                    data,
                    dtype,
                    dims(pickle, shape)?,
                    pickle.is_text(order, "F"),
                )?;
                let axes = axes
                    .first()
                    .filter(|_| pickle.is_text(order, "K"))
                    .and_then(|&axes| dims(pickle, axes));
                let order = axes.unwrap_or(array.elements.order);
                Some(Self {
                    data,
                    elements: Elements {
                        order,
                        ..array.elements
                    },
                })
            }
            _ => None,
        }
    }

    fn new(
        pickle: &Pickle,
        data: Value,
        dtype: Value,
        shape: Dims,
        is_fortran: bool,
    ) -> Option<Self> {
        let code = pickle.string(*pickle.call(dtype)?.1.first()?)?;
        let is_big_endian = pickle.is_text(*pickle.sequence(pickle.state(dtype)?)?.get(1)?, ">");
        Some(Self {
            data,
            elements: Elements::new(dtype_of(code)?, is_big_endian, shape, is_fortran),
        })
    }

    pub fn tensor(&self, data: Blob) -> Result<Tensor> {
        let Elements {
            dtype,
            stored_shape,
            ..
        } = &self.elements;
        self.elements
            .arranged(Tensor::from_blob(data, *dtype, stored_shape)?)
    }
}

/// From NumPy's kind and size in bytes, such as `f4`.
pub fn dtype_of(code: &[u8]) -> Option<DType> {
    match code {
        b"b1" => Some(DType::Bool),
        b"f2" => Some(DType::F16),
        b"f4" => Some(DType::F32),
        b"f8" => Some(DType::F64),
        b"c8" => Some(DType::C64),
        b"c16" => Some(DType::C128),
        [kind @ (b'i' | b'u'), bytes @ (b'1' | b'2' | b'4' | b'8')] => {
            format!("{}{}", char::from(*kind), 8 * (bytes - b'0'))
                .parse()
                .ok()
        }
        _ => None,
    }
}

impl Elements {
    pub fn new(
        dtype: DType,
        is_big_endian: bool,
        mut stored_shape: Dims,
        is_fortran: bool,
    ) -> Self {
        let mut order: Dims = (0..stored_shape.len()).collect();
        if is_fortran {
            stored_shape.reverse();
            order.reverse();
        }
        Self {
            dtype,
            is_big_endian,
            stored_shape,
            order,
        }
    }

    /// The array, from its bytes under the stored shape.
    pub fn arranged(&self, stored: Tensor) -> Result<Tensor> {
        if !crate::tensor::layout::is_permutation(&self.order, self.stored_shape.len()) {
            bail!(
                Damaged,
                "corrupt NumPy array: {:?} is no order of its axes",
                self.order
            );
        }
        let native = if self.is_big_endian {
            stored.fixed_up(Fixup::SwapBytes)
        } else {
            stored
        };
        Ok(native.permute(&self.order))
    }
}
