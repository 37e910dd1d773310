//! Candle's devices, as the places that tensors are read to.

use std::sync::Mutex;

use candle_core::{Device, Tensor};
use half::{bf16, f16};

use super::tensors::{self, cannot_hold, device_error, for_element_type};
use crate::error::Result;
use crate::read::deliver::{self, Sink};
use crate::read::ring::{Geometry, Link, Part, Ring};
use crate::read::{Buffer, Reader, Request};
use crate::sync::lock;
use crate::tensor::DType;

/// Candle's own calls make a tensor of one buffer.
const WHOLE_TENSORS: Geometry = Geometry {
    slot_bytes: 32 << 20,
    slots: 4,
    cuts_tensors: false,
};

/// By their numbers.
#[derive(Default)]
pub struct Devices(Vec<Destination>);

/// A device, and the host memory that one batch leaves to the next.
struct Destination {
    device: Device,
    ring: Mutex<Ring<Buffer>>,
    #[cfg(feature = "cuda")]
    pinned_ring: Mutex<Ring<crate::read::raw::pinned::Pinned>>,
}

/// Uploads through `Tensor::from_slice`, which is done with a slot when it returns.
struct Copying<'a> {
    device: &'a Device,
    requests: &'a [&'a Request],
    tensors: Vec<Option<Tensor>>,
    sent: Vec<Buffer>,
}

impl Devices {
    pub fn only(device: &Device) -> Self {
        let mut devices = Self::default();
        devices.number(device);
        devices
    }

    pub fn number(&mut self, device: &Device) -> usize {
        let known = self
            .0
            .iter()
            .position(|known| known.device.same_device(device));
        known.unwrap_or_else(|| {
            self.0.push(Destination {
                device: device.clone(),
                ring: Mutex::default(),
                #[cfg(feature = "cuda")]
                pinned_ring: Mutex::default(),
            });
            self.0.len() - 1
        })
    }

    pub fn get(&self, number: usize) -> &Device {
        &self.0[number].device
    }

    pub fn free_host_memory(&self) {
        for destination in &self.0 {
            *lock(&destination.ring) = Ring::default();
            #[cfg(feature = "cuda")]
            drop(std::mem::take(&mut *lock(&destination.pinned_ring)));
        }
    }
}

impl Sink for Devices {
    type Tensor = Tensor;

    fn fill(&self, device: usize, reader: &Reader, requests: &[&Request]) -> Result<Vec<Tensor>> {
        let destination = &self.0[device];
        match &destination.device {
            Device::Cpu => deliver::in_place(reader, requests, |request, buffer| {
                tensors::upload(buffer, request.dtype, request.tensor.shape(), &Device::Cpu)
            }),
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => lend(&destination.pinned_ring, |ring| {
                super::cuda::fill(device, ring, reader, requests)
            }),
            device => lend(&destination.ring, |ring| {
                copy_to(device, ring, WHOLE_TENSORS, reader, requests)
            }),
        }
    }
}

/// Holds no lock during the work. A builder on several threads gets a ring for each.
fn lend<S, T>(kept: &Mutex<Ring<S>>, work: impl FnOnce(&mut Ring<S>) -> Result<T>) -> Result<T> {
    let mut ring = std::mem::take(&mut *lock(kept));
    let outcome = work(&mut ring)?;
    *lock(kept) = ring;
    Ok(outcome)
}

fn copy_to(
    device: &Device,
    ring: &mut Ring<Buffer>,
    geometry: Geometry,
    reader: &Reader,
    requests: &[&Request],
) -> Result<Vec<Tensor>> {
    let mut link = Copying {
        device,
        requests,
        tensors: vec![None; requests.len()],
        sent: Vec::new(),
    };
    ring.run(reader, requests, geometry, &mut link)?;
    device.synchronize().map_err(device_error)?;
    Ok(link.tensors.into_iter().flatten().collect())
}

impl Link for Copying<'_> {
    type Slot = Buffer;

    fn new_slot(&mut self, len: usize) -> Result<Buffer> {
        Buffer::for_bytes(len)
    }

    fn send(&mut self, slot: Buffer, parts: &[Part]) -> Result<()> {
        for part in parts {
            let Request {
                key, tensor, dtype, ..
            } = self.requests[part.request];
            let bytes = &slot.bytes()[part.bytes.clone()];
            let uploaded = for_element_type!(
                *dtype,
                T => Tensor::from_slice::<_, T>(bytemuck::cast_slice(bytes), tensor.shape(), self.device).map_err(device_error),
                Err(cannot_hold(*dtype))
            );
            self.tensors[part.request] = Some(uploaded.map_err(|error| error.within(key))?);
        }
        self.sent.push(slot);
        Ok(())
    }

    fn take_back(&mut self) -> Result<Option<Buffer>> {
        Ok(self.sent.pop())
    }

    fn wait_for_slot(&mut self) -> Result<Buffer> {
        Ok(self
            .sent
            .pop()
            .expect("the ring waits only for what it has sent"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::read::ring::tests::{counting, requests};

    #[test]
    fn reused_slots_carry_whole_tensors() {
        let requests = requests();
        let requests: Vec<_> = requests.iter().collect();
        let geometry = Geometry {
            slot_bytes: 1024,
            slots: 3,
            ..WHOLE_TENSORS
        };
        let mut ring = Ring::default();
        for _ in 0..2 {
            let tensors = copy_to(
                &Device::Cpu,
                &mut ring,
                geometry,
                &Reader::default(),
                &requests,
            )
            .unwrap();
            assert_eq!(tensors.len(), requests.len());
            for (number, (tensor, request)) in tensors.iter().zip(&requests).enumerate() {
                assert_eq!(tensor.dims(), request.tensor.shape());
                assert_eq!(
                    tensor.flatten_all().unwrap().to_vec1::<f32>().unwrap(),
                    counting(number, tensor.elem_count())
                );
            }
        }
    }
}
