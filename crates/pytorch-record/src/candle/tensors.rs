//! Between our buffers and Candle's tensors.

use std::sync::Arc;

use candle_core::{DType as CandleDType, Device, DeviceLocation, Storage, Tensor, WithDType};
use half::{bf16, f16};

use crate::debug::printer::{AnyTensor, Description, FrameworkTensor, Values};
use crate::error::{Error, Result, error};
use crate::opened::RecordTensor;
use crate::read::Buffer;

use crate::rewrite::Entry;
use crate::tensor::held::OnHost;
use crate::tensor::{DType, Kind};

/// Runs `$body` with `$t` as the element type of a dtype that both sides have, or gives
/// `$otherwise`.
macro_rules! for_element_type {
    ($dtype:expr, $t:ident => $body:expr, $otherwise:expr) => {
        for_element_type!($dtype, $t, $body, $otherwise; F32 f32, F64 f64, F16 f16, BF16 bf16, I64 i64, I32 i32, I16 i16, U32 u32, U8 u8)
    };
    ($dtype:expr, $t:ident, $body:expr, $otherwise:expr; $($variant:ident $type:ty),*) => {
        match $dtype {
            $(DType::$variant => { type $t = $type; $body })*
            _ => $otherwise,
        }
    };
}

pub(super) use for_element_type;

pub fn from_candle(dtype: CandleDType) -> Result<DType> {
    dtype
        .as_str()
        .parse()
        .map_err(|_| error!(Cast, "Candle's {dtype:?} is not supported"))
}

pub fn to_candle(dtype: DType) -> Option<CandleDType> {
    for_element_type!(dtype, T => Some(T::DTYPE), None)
}

/// The dtype that an entry takes in Candle, which indexes with nothing narrower than these.
pub fn dtype_for(entry: &Entry, float: Option<DType>) -> DType {
    match (entry.tensor.dtype, entry.tensor.dtype.kind()) {
        (dtype, _)
            if entry.marks.has_fixed_dtype && for_element_type!(dtype, _T => true, false) =>
        {
            dtype
        }
        (dtype, Kind::Float) => float.unwrap_or(if dtype.is_float8() { DType::F32 } else { dtype }),
        (DType::Bool | DType::U8, _) => DType::U8,
        (DType::U16 | DType::U32, _) => DType::U32,
        (_, Kind::Signed | Kind::Unsigned) => DType::I64,
        _ => float.unwrap_or(DType::F32),
    }
}

pub fn upload(buffer: Buffer, dtype: DType, shape: &[usize], device: &Device) -> Result<Tensor> {
    for_element_type!(dtype, T => Tensor::from_vec(buffer.into_vec::<T>(), shape, device).map_err(device_error), Err(cannot_hold(dtype)))
}

/// Its values, which stay on their device until they are read. Those on the CPU are never copied.
pub fn held(tensor: &Tensor, dtype: DType) -> crate::tensor::Tensor {
    let dtype = if dtype.is_float8() { DType::F32 } else { dtype };
    let values = tensor.detach();
    crate::tensor::Tensor::held(dtype, tensor.dims(), move || {
        let wanted = to_candle(dtype).ok_or_else(|| cannot_hold(dtype))?;
        let on_cpu = values
            .to_device(&Device::Cpu)
            .and_then(|values| values.to_dtype(wanted)?.contiguous());
        Ok(Arc::new(OnCpu {
            tensor: on_cpu.map_err(device_error)?,
            dtype,
        }))
    })
}

/// A contiguous tensor.
struct OnCpu {
    tensor: Tensor,
    dtype: DType,
}

impl OnHost for OnCpu {
    fn read(&self, start: usize, out: &mut [u8]) -> Result<()> {
        let (storage, layout) = self.tensor.storage_and_layout();
        let Storage::Cpu(storage) = &*storage else {
            unreachable!("it was moved to the CPU")
        };
        let bytes: &[u8] = for_element_type!(self.dtype, T => bytemuck::cast_slice(storage.as_slice::<T>().map_err(device_error)?), &[]);
        out.copy_from_slice(
            &bytes[(layout.start_offset() + start) * self.dtype.size()..][..out.len()],
        );
        Ok(())
    }
}

pub fn cannot_hold(dtype: DType) -> Error {
    error!(Cast, "Candle cannot hold {dtype}")
}

pub fn device_error(cause: candle_core::Error) -> Error {
    error!(Device, "Candle: {}", without_backtrace(&cause)).caused_by(cause)
}

/// An error that a model's builder returned.
pub fn builder_error(cause: candle_core::Error) -> Error {
    use candle_core::Error::{Context, Cuda, Metal, WithBacktrace, WithPath};
    let mut root = &cause;
    while let Context { inner, .. } | WithPath { inner, .. } | WithBacktrace { inner, .. } = root {
        root = inner;
    }
    match root {
        Cuda(_) | Metal(_) => device_error(cause),
        _ => error!(
            Model,
            "the model's builder failed: {}",
            without_backtrace(&cause)
        )
        .caused_by(cause),
    }
}

/// Candle appends one when `RUST_BACKTRACE` is set.
fn without_backtrace(error: &candle_core::Error) -> &candle_core::Error {
    match error {
        candle_core::Error::WithBacktrace { inner, .. } => inner,
        other => other,
    }
}

pub fn device_name(device: &Device) -> String {
    match device.location() {
        DeviceLocation::Cpu => "cpu".into(),
        DeviceLocation::Cuda { gpu_id } => format!("cuda:{gpu_id}"),
        DeviceLocation::Metal { gpu_id } => format!("metal:{gpu_id}"),
    }
}

impl AnyTensor for Tensor {
    fn describe(&self) -> Result<Description> {
        Ok(Description {
            key: None,
            shape: self.dims().into(),
            dtype: from_candle(self.dtype())?,
            device: Some(device_name(self.device())),
        })
    }

    fn values(&self) -> Result<Values> {
        Ok(Values(held(self, from_candle(self.dtype())?)))
    }
}

impl FrameworkTensor for Tensor {
    type Device = Device;

    fn from_record(tensor: RecordTensor<'_>, device: &Device) -> Result<Self> {
        let dtype = dtype_for(tensor.entry, tensor.source.options.float_dtype);
        upload(tensor.read(dtype)?, dtype, tensor.shape(), device)
    }

    fn like(&self, tensor: RecordTensor<'_>) -> Result<Self> {
        let dtype = from_candle(self.dtype())?;
        upload(tensor.read(dtype)?, dtype, tensor.shape(), self.device())
    }
}
