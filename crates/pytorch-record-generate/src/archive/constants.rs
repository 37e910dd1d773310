//! The tensors that an archive holds and a state dict does not.

use std::rc::Rc;

use pytorch_record::{DType, LoadArgs, PyTorchFileRecorder, RecordTensor};

use super::Archive;
use super::schema::{Payloads, Size, TensorMeta};
use crate::error::{Result, error, printable};

/// A constant is written into the port, so it must not be as large as weights are.
const MOST_ELEMENTS: usize = 1 << 26;

impl Archive {
    /// Its elements in C order.
    pub fn constant(&mut self, key: &str) -> Result<Rc<[f64]>> {
        let lacks = || {
            error!(
                "it has no values for the constant {}; a model on the meta device loses them, so export it on the CPU",
                printable(key)
            )
        };
        let folder = format!("{}data/constants/", self.root);
        if let Some(config) = self.read(&format!("{folder}model_constants_config.json"))? {
            let mut payloads: Payloads = serde_json::from_slice(&config).map_err(|_| lacks())?;
            let payload = payloads.config.remove(key).ok_or_else(lacks)?;
            let bytes = self
                .read(&format!("{folder}{}", payload.path_name))?
                .ok_or_else(lacks)?;
            return match payload.tensor_meta.filter(|_| !payload.use_pickle) {
                Some(meta) => gather(&meta, &bytes).ok_or_else(lacks),
                None => elements(
                    PyTorchFileRecorder::load(LoadArgs::from_bytes(bytes))?.tensor("tensor")?,
                ),
            };
        }
        // Earlier archives have a `torch.save` of all, and keep unsaved buffers among the weights.
        for name in [
            "serialized_constants.pt".into(),
            format!("{folder}model.pt"),
            "serialized_state_dict.pt".into(),
        ] {
            let saved = self
                .read(&name)?
                .and_then(|bytes| PyTorchFileRecorder::load(LoadArgs::from_bytes(bytes)).ok());
            if let Some(tensor) = saved.as_ref().and_then(|record| record.tensor(key).ok()) {
                return elements(tensor);
            }
        }
        Err(lacks())
    }
}

pub fn elements(tensor: RecordTensor<'_>) -> Result<Rc<[f64]>> {
    let bytes = tensor.to_bytes()?;
    let decoded: Option<_> = bytes
        .chunks(tensor.dtype().size())
        .map(|element| decode(tensor.dtype(), element))
        .collect();
    decoded.ok_or_else(|| {
        error!(
            "{} holds {}, which a port cannot carry",
            printable(tensor.key()),
            tensor.dtype()
        )
    })
}

fn gather(meta: &TensorMeta, storage: &[u8]) -> Option<Rc<[f64]>> {
    use DType::*;
    let dtype = match meta.dtype {
        code @ 1..=8 => [U8, I8, I16, I32, I64, F16, F32, F64][code as usize - 1],
        12 => Bool,
        13 => BF16,
        _ => return None,
    };
    let plain = |size: &Size| usize::try_from(size.as_int?).ok();
    let mut positions = vec![plain(&meta.storage_offset)?];
    for (len, stride) in meta.sizes.iter().zip(&meta.strides) {
        let (len, stride) = (plain(len)?, plain(stride)?);
        positions
            .len()
            .checked_mul(len)
            .filter(|&count| count <= MOST_ELEMENTS)?;
        let steps = |start: usize| {
            (0..len).map(move |step| start.saturating_add(step.saturating_mul(stride)))
        };
        positions = positions.into_iter().flat_map(steps).collect();
    }
    let element = |position| decode(dtype, storage.chunks_exact(dtype.size()).nth(position)?);
    positions.into_iter().map(element).collect()
}

fn decode(dtype: DType, bytes: &[u8]) -> Option<f64> {
    Some(match dtype {
        DType::Bool | DType::U8 => bytes[0].into(),
        DType::I8 => (bytes[0] as i8).into(),
        DType::I16 => i16::from_le_bytes(bytes.try_into().ok()?).into(),
        DType::I32 => i32::from_le_bytes(bytes.try_into().ok()?).into(),
        DType::I64 => i64::from_le_bytes(bytes.try_into().ok()?) as f64,
        DType::F16 => half::f16::from_le_bytes(bytes.try_into().ok()?).into(),
        DType::BF16 => half::bf16::from_le_bytes(bytes.try_into().ok()?).into(),
        DType::F32 => f32::from_le_bytes(bytes.try_into().ok()?).into(),
        DType::F64 => f64::from_le_bytes(bytes.try_into().ok()?),
        _ => return None,
    })
}
