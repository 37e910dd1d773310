//! Reading onto a CUDA device: pieces go from pinned slots straight into the final tensors.

use candle_core::backend::BackendStorage;
use candle_core::cuda::WrapErr;
use candle_core::op::BackpropOp;
use candle_core::{CudaDevice, CudaStorage, DType as CandleDType, Device, Layout, Storage, Tensor};
use half::{bf16, f16};

use super::tensors::{cannot_hold, device_error, for_element_type, to_candle};
use crate::error::Result;
use crate::read::raw::pinned::{self, Copies, Pinned};
use crate::read::ring::{Geometry, Link, Part, Ring};
use crate::read::{Reader, Request, widening};
use crate::tensor::DType;

const GEOMETRY: Geometry = Geometry {
    slot_bytes: 8 << 20,
    slots: 16,
    cuts_tensors: true,
};

struct Uploads<'a> {
    copies: Copies,
    device: &'a CudaDevice,
    wanted: &'a [&'a Request],
    sent: &'a [&'a Request],
    /// Each is allocated with its first part, while earlier copies run.
    storages: Vec<Option<CudaStorage>>,
}

pub fn fill(
    device: &CudaDevice,
    ring: &mut Ring<Pinned>,
    reader: &Reader,
    wanted: &[&Request],
) -> Result<Vec<Tensor>> {
    let sent = widening::as_sent(wanted, |dtype, bits| try_widening(device, dtype, bits));
    let sent: Vec<_> = sent.iter().collect();
    let mut uploads = Uploads {
        copies: Copies::new(device.cuda_stream()),
        device,
        wanted,
        sent: &sent,
        storages: wanted.iter().map(|_| None).collect(),
    };
    ring.run(reader, &sent, GEOMETRY, &mut uploads)?;
    // The stream is this thread's own, and the tensors may go to another.
    device
        .cuda_stream()
        .synchronize()
        .w()
        .map_err(device_error)?;
    let tensor = |(storage, request): (CudaStorage, &&Request)| {
        Tensor::from_storage(
            Storage::Cuda(storage),
            request.tensor.shape(),
            BackpropOp::none(),
            false,
        )
    };
    Ok(uploads
        .storages
        .into_iter()
        .flatten()
        .zip(wanted)
        .map(tensor)
        .collect())
}

fn try_widening(device: &CudaDevice, dtype: DType, bits: &[u16]) -> Option<Vec<f32>> {
    let device = Device::Cuda(device.clone());
    let narrow = Tensor::from_raw_buffer(
        bytemuck::cast_slice(bits),
        to_candle(dtype)?,
        &[bits.len()],
        &device,
    );
    narrow
        .and_then(|narrow| narrow.to_dtype(CandleDType::F32)?.to_vec1())
        .ok()
}

impl Uploads<'_> {
    fn send_part(&mut self, part: &Part) -> Result<()> {
        let Request { tensor, dtype, .. } = self.wanted[part.request];
        let mut whole = match self.storages[part.request].take() {
            Some(whole) => whole,
            None => self.allocate(*dtype, tensor.count())?,
        };
        let sent_as = self.sent[part.request].dtype;
        if sent_as != *dtype {
            let mut narrow = self.allocate(sent_as, part.elements.len())?;
            self.copy(part, sent_as, &mut narrow, 0)?;
            self.widen(&narrow, &mut whole, part)
                .map_err(device_error)?;
        } else if !part.elements.is_empty() {
            self.copy(part, sent_as, &mut whole, part.elements.start)?;
        }
        self.storages[part.request] = Some(whole);
        Ok(())
    }

    fn allocate(&self, dtype: DType, len: usize) -> Result<CudaStorage> {
        for_element_type!(dtype, T => {
            let memory = pinned::allocate::<T>(&self.device.cuda_stream(), len).w().map_err(device_error)?;
            Ok(CudaStorage::wrap_cuda_slice(memory, self.device.clone()))
        }, Err(cannot_hold(dtype)))
    }

    fn copy(
        &mut self,
        part: &Part,
        dtype: DType,
        to: &mut CudaStorage,
        start: usize,
    ) -> Result<()> {
        for_element_type!(dtype, T => {
            let to = to.as_cuda_slice_mut::<T>().map_err(device_error)?;
            self.copies.copy(part.bytes.clone(), to, start).w().map_err(device_error)
        }, Err(cannot_hold(dtype)))
    }

    fn widen(
        &self,
        narrow: &CudaStorage,
        whole: &mut CudaStorage,
        part: &Part,
    ) -> candle_core::Result<()> {
        let wide = narrow.to_dtype(&Layout::contiguous(part.elements.len()), CandleDType::F32)?;
        let mut place = whole
            .as_cuda_slice_mut::<f32>()?
            .slice_mut(part.elements.clone());
        self.device
            .cuda_stream()
            .memcpy_dtod(wide.as_cuda_slice::<f32>()?, &mut place)
            .w()
    }
}

impl Link for Uploads<'_> {
    type Slot = Pinned;

    fn new_slot(&mut self, len: usize) -> Result<Pinned> {
        Pinned::new(self.device.cuda_stream().context(), len)
    }

    fn send(&mut self, slot: Pinned, parts: &[Part]) -> Result<()> {
        self.copies.open(slot);
        for part in parts {
            self.send_part(part)
                .map_err(|error| error.within(&self.wanted[part.request].key))?;
        }
        self.copies.close().w().map_err(device_error)
    }

    fn take_back(&mut self) -> Result<Option<Pinned>> {
        self.copies.take_back().w().map_err(device_error)
    }

    fn wait_for_slot(&mut self) -> Result<Pinned> {
        self.copies.wait().w().map_err(device_error)
    }
}
