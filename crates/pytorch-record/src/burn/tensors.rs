//! Between our buffers and Burn's tensors.

use burn::module::{Param, Parameter};
use burn::tensor::kind::{Basic, Kind as BurnKind};
use burn::tensor::{BoolStore, Bytes, DType as BurnDType, Device, Tensor, TensorData};

use crate::debug::printer::{AnyTensor, Description, FrameworkTensor, Values};
use crate::error::{Result, bail, error};
use crate::opened::RecordTensor;
use crate::read::Buffer;

use crate::tensor::{DType, Kind};

const DTYPES: [(DType, BurnDType); 14] = [
    (DType::F32, BurnDType::F32),
    (DType::F32, BurnDType::Flex32),
    (DType::F64, BurnDType::F64),
    (DType::F16, BurnDType::F16),
    (DType::BF16, BurnDType::BF16),
    (DType::I64, BurnDType::I64),
    (DType::I32, BurnDType::I32),
    (DType::I16, BurnDType::I16),
    (DType::I8, BurnDType::I8),
    (DType::U64, BurnDType::U64),
    (DType::U32, BurnDType::U32),
    (DType::U16, BurnDType::U16),
    (DType::U8, BurnDType::U8),
    (DType::Bool, BurnDType::Bool(BoolStore::U8)),
];

/// A device with its default dtypes.
pub struct Defaults {
    pub device: Device,
    pub float: DType,
    pub int: DType,
}

impl Defaults {
    pub fn of(device: &Device) -> Self {
        let settings = device.settings();
        Self {
            device: device.clone(),
            float: from_burn(settings.float_dtype.into()),
            int: from_burn(settings.int_dtype.into()),
        }
    }
}

/// Quantized tensors are seen dequantized.
pub fn from_burn(dtype: BurnDType) -> DType {
    let other = if dtype.is_bool() {
        DType::Bool
    } else {
        DType::F32
    };
    DTYPES
        .iter()
        .find(|pair| pair.1 == dtype)
        .map_or(other, |pair| pair.0)
}

pub fn to_burn(dtype: DType, device: &Device) -> Result<BurnDType> {
    let found = DTYPES
        .iter()
        .find(|pair| pair.0 == dtype)
        .map(|pair| pair.1);
    let supported = found.filter(|&found| found.is_bool() || device.supports_dtype(found));
    supported.ok_or_else(|| {
        error!(
            Cast,
            "{} has no {dtype}; choose another dtype",
            device_name(device)
        )
    })
}

pub fn into_bytes(buffer: Buffer) -> Bytes {
    match buffer {
        Buffer::One(vec) => Bytes::from_elems(vec),
        Buffer::Two(vec) => Bytes::from_elems(vec),
        Buffer::Four(vec) => Bytes::from_elems(vec),
        Buffer::Eight(vec) => Bytes::from_elems(vec),
    }
}

pub fn upload<const D: usize, K: Basic>(
    bytes: Bytes,
    shape: &[usize],
    dtype: BurnDType,
    device: &Device,
) -> Tensor<D, K> {
    let data = TensorData::from_bytes(bytes, shape.to_vec(), dtype);
    // Each device has its own way to store booleans.
    if dtype.is_bool() {
        Tensor::from_data(data, device)
    } else {
        Tensor::from_data(data, (device, dtype))
    }
}

pub fn device_name(device: &Device) -> String {
    let name = format!("{device:?}");
    let inner = name
        .strip_prefix("Device<")
        .and_then(|name| name.strip_suffix('>'))
        .unwrap_or(&name);
    inner.replace("(FlexDevice)", "").replace("(Cpu)", "")
}

/// Whether its tensors are plain memory of this process.
pub fn is_in_host_memory(device: &Device) -> bool {
    let name = format!("{device:?}");
    ["Flex(", "NdArray("]
        .iter()
        .any(|backend| name.contains(backend))
}

/// In the dtype that [`from_burn`] gives.
pub fn host_data<const D: usize, K: Basic>(tensor: &Tensor<D, K>) -> Result<TensorData> {
    let data = tensor
        .try_to_data()
        .map_err(|error| error!(Device, "cannot read the tensor from its device: {error}"))?;
    Ok(match data.dtype() {
        BurnDType::QFloat(_) => TensorData::new(data.iter::<f32>().collect(), tensor.dims()),
        BurnDType::Bool(_) => data.convert_dtype(BurnDType::U8),
        _ => data,
    })
}

impl<const D: usize, K: Basic> AnyTensor for Tensor<D, K> {
    fn describe(&self) -> Result<Description> {
        Ok(Description {
            key: None,
            shape: self.dims().into(),
            dtype: from_burn(self.dtype()),
            device: Some(device_name(&self.device())),
        })
    }

    fn values(&self) -> Result<Values> {
        let dtype = from_burn(self.dtype());
        let data = host_data(self)?;
        crate::tensor::Tensor::from_bytes(data.as_bytes().to_vec(), dtype, &self.dims()).map(Values)
    }
}

impl<T: Parameter + AnyTensor> AnyTensor for Param<T> {
    fn describe(&self) -> Result<Description> {
        self.val().describe()
    }

    fn values(&self) -> Result<Values> {
        self.val().values()
    }
}

impl<const D: usize, K: Basic> FrameworkTensor for Tensor<D, K> {
    type Device = Device;

    fn from_record(tensor: RecordTensor<'_>, device: &Device) -> Result<Self> {
        let defaults = Defaults::of(device);
        let dtype = match K::KIND {
            BurnKind::Float => tensor.source.options.float_dtype.unwrap_or(defaults.float),
            BurnKind::Int => defaults.int,
            BurnKind::Bool => DType::Bool,
        };
        if K::KIND == BurnKind::Float && tensor.dtype().kind() != Kind::Float {
            bail!(
                Cast,
                "{}: {} holds {}, not floats; ask for an Int or Bool tensor",
                tensor.source.name,
                tensor.key(),
                tensor.dtype()
            );
        }
        read_as(tensor, dtype, device)
    }

    fn like(&self, tensor: RecordTensor<'_>) -> Result<Self> {
        read_as(tensor, from_burn(self.dtype()), &self.device())
    }
}

fn read_as<const D: usize, K: Basic>(
    tensor: RecordTensor<'_>,
    dtype: DType,
    device: &Device,
) -> Result<Tensor<D, K>> {
    if tensor.shape().len() != D {
        bail!(
            Misfit,
            "{}: {} is {:?}, not of rank {D}",
            tensor.source.name,
            tensor.key(),
            tensor.shape()
        );
    }
    Ok(upload(
        into_bytes(tensor.read(dtype)?),
        tensor.shape(),
        to_burn(dtype, device)?,
        device,
    ))
}
