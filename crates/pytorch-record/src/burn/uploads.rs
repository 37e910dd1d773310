//! Reading onto any Burn device that has memory of its own, through Burn's public calls alone.
//!
//! A small tensor is made straight from its slot. A large one is allocated once, and each piece is
//! uploaded and then assigned to its place.

use burn::tensor::{Bytes, DType as BurnDType, Device, ExecutionError, Tensor, Transaction};

use super::flat::Flat;
use super::slots::{Lender, Slot};
use super::tensors::{device_name, to_burn, upload};
use crate::error::{Error, Result, error};
use crate::read::ring::{Geometry, Link, Part, Ring};
use crate::read::{Reader, Request, widening};
use crate::tensor::DType;

/// CubeCL gives back a buffer of over 10 MB as soon as it has been read, and smaller ones in batches.
const SLOT_BYTES: usize = 16 << 20;
const SLOTS: usize = 6;
/// With less than this in large tensors, sending them whole is faster than compiling a kernel.
const WORTH_CUTTING: usize = 128 << 20;
/// A device that copies unpinned slots into buffers of its own may queue this much.
const MOST_QUEUED: usize = 64 << 20;

struct Uploads<'a> {
    device: &'a Device,
    sent: &'a [&'a Request],
    dtypes: &'a [BurnDType],
    flats: Vec<Option<Flat>>,
    lender: Lender,
    /// Whether something was sent since the last flush.
    is_pending: bool,
    queued_bytes: usize,
}

/// `dtypes` has the device's own name for each request's dtype.
pub fn fill(
    device: &Device,
    reader: &Reader,
    requests: &[&Request],
    dtypes: &[BurnDType],
) -> Result<Vec<Flat>> {
    let sent = widening::as_sent(requests, |dtype, bits| try_widening(device, dtype, bits));
    let large: Vec<_> = (0..sent.len())
        .filter(|&number| sent[number].byte_len() > SLOT_BYTES)
        .collect();
    let large_bytes: usize = large.iter().map(|&number| sent[number].byte_len()).sum();
    let cuts_tensors = large_bytes > WORTH_CUTTING && !ignores_pieces(device, dtypes[large[0]]);
    let geometry = Geometry {
        slot_bytes: SLOT_BYTES,
        slots: SLOTS,
        cuts_tensors,
    };
    let sent: Vec<_> = sent.iter().collect();
    let flats = Uploads::new(device, &sent, dtypes).run(reader, geometry);
    // The pieces and the slots came from pools, which would otherwise keep their memory.
    device.memory_cleanup();
    flats
}

/// Where a kernel cannot be compiled, as with half a CUDA installation, Burn may skip it and report
/// nothing.
fn ignores_pieces(device: &Device, dtype: BurnDType) -> bool {
    const LEN: usize = 4096;
    let filled = |len: usize, byte: u8| {
        let words = vec![u64::from_ne_bytes([byte; 8]); len * dtype.size() / 8];
        Flat::new(Bytes::from_elems(words), dtype, device)
    };
    let assigned = filled(2 * LEN, 1).with_piece(0, filled(LEN, 0));
    match assigned.add_sample(Transaction::default()).try_execute() {
        Ok(samples) => samples[0].as_bytes().first() == Some(&1),
        Err(_) => true,
    }
}

fn try_widening(device: &Device, dtype: DType, bits: &[u16]) -> Option<Vec<f32>> {
    let dtype = to_burn(dtype, device).ok()?;
    let narrow: Tensor<1> = upload(
        Bytes::from_elems(bits.to_vec()),
        &[bits.len()],
        dtype,
        device,
    );
    narrow
        .cast(BurnDType::F32)
        .try_to_data()
        .ok()?
        .try_into_vec_as()
        .ok()
}

impl<'a> Uploads<'a> {
    fn new(device: &'a Device, sent: &'a [&'a Request], dtypes: &'a [BurnDType]) -> Self {
        Self {
            device,
            sent,
            dtypes,
            flats: vec![None; sent.len()],
            lender: Lender::new(),
            is_pending: false,
            queued_bytes: 0,
        }
    }

    fn run(mut self, reader: &Reader, geometry: Geometry) -> Result<Vec<Flat>> {
        Ring::default().run(reader, self.sent, geometry, &mut self)?;
        let flats: Vec<_> = std::mem::take(&mut self.flats)
            .into_iter()
            .flatten()
            .collect();
        // A failed allocation or copy shows only when its tensor is read, and not in a `sync`.
        let filled = flats
            .iter()
            .zip(self.sent)
            .filter(|(_, request)| request.tensor.count() > 0);
        let samples = filled.fold(Transaction::default(), |samples, (flat, _)| {
            flat.add_sample(samples)
        });
        if self.sent.iter().any(|request| request.tensor.count() > 0) {
            samples.try_execute().map_err(|cause| self.failure(cause))?;
        }
        Ok(flats)
    }

    /// Whether a part is its tensor as the device is to hold it.
    fn is_final(&self, part: &Part) -> bool {
        let request = self.sent[part.request];
        part.elements.len() == request.tensor.count()
            && request.dtype.size() == self.dtypes[part.request].size()
    }

    fn failure(&self, cause: ExecutionError) -> Error {
        let text = cause.to_string();
        let lines = text
            .lines()
            .map(str::trim)
            .filter(|line| !["", "Caused by:"].contains(line));
        let summary = crate::text::join(lines.skip(1).take(5), "; ");
        error!(
            Device,
            "the upload to {} failed, perhaps for lack of memory: {summary}",
            device_name(self.device)
        )
        .caused_by(cause)
    }

    fn flush(&mut self) -> Result<()> {
        self.is_pending = false;
        self.device.flush().map_err(|cause| self.failure(cause))
    }

    fn sync(&mut self) -> Result<()> {
        self.queued_bytes = 0;
        self.device.sync().map_err(|cause| self.failure(cause))
    }
}

impl Link for Uploads<'_> {
    type Slot = Slot;

    fn new_slot(&mut self, len: usize) -> Result<Slot> {
        match len <= SLOT_BYTES {
            true => Slot::staged(len, self.device),
            false => Slot::on_heap(len),
        }
    }

    fn send(&mut self, slot: Slot, parts: &[Part]) -> Result<()> {
        if !slot.is_pinned() {
            if self.queued_bytes >= MOST_QUEUED {
                self.sync()?;
            }
            self.queued_bytes += parts.iter().map(|part| part.bytes.len()).sum::<usize>();
        }
        let (device, loan) = (self.device, self.lender.lend(slot));
        self.is_pending = true;

        let new: Vec<_> = parts
            .iter()
            .filter(|part| self.flats[part.request].is_none())
            .collect();
        if !new.is_empty() {
            let makers: Vec<_> = new
                .iter()
                .map(|part| {
                    let (len, dtype) = (
                        self.sent[part.request].tensor.count(),
                        self.dtypes[part.request],
                    );
                    let bytes = self.is_final(part).then(|| loan.part(part.bytes.clone()));
                    move || {
                        bytes.map_or_else(
                            || Flat::empty(len, dtype, device),
                            |bytes| Flat::new(bytes, dtype, device),
                        )
                    }
                })
                .collect();
            // Weights get memory of their exact size, and not a share of the pools' pages.
            let made: Vec<Flat> = device.memory_persistent_allocations(makers, |makers| {
                makers.into_iter().map(|make| make()).collect()
            });
            for (part, flat) in new.iter().zip(made) {
                self.flats[part.request] = Some(flat);
            }
        }
        for part in parts {
            if !self.is_final(part) {
                let dtype = to_burn(self.sent[part.request].dtype, device)?;
                let piece = Flat::new(loan.part(part.bytes.clone()), dtype, device);
                let whole = &mut self.flats[part.request];
                *whole = whole
                    .take()
                    .map(|whole| whole.with_piece(part.elements.start, piece));
            }
        }
        Ok(())
    }

    fn take_back(&mut self) -> Result<Option<Slot>> {
        Ok(self.lender.take_back())
    }

    /// A flush frees what was sent before the last one. A device that has not let go after a sync
    /// uses the memory as its tensor's own.
    fn wait_for_slot(&mut self) -> Result<Slot> {
        for nudge in [Self::flush, Self::flush, Self::sync, Self::flush] {
            if let Some(slot) = self.lender.take_back() {
                return Ok(slot);
            }
            nudge(self)?;
        }
        self.lender
            .take_back()
            .map_or_else(|| self.lender.replace_oldest(), Ok)
    }

    /// Burn queues calls until it has a few dozen.
    fn pause(&mut self) -> Result<()> {
        if self.is_pending {
            self.flush()
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::read::ring::tests::{counting, requests};

    fn uploaded(requests: &[Request], cuts_tensors: bool) -> Vec<Vec<f32>> {
        let requests: Vec<_> = requests.iter().collect();
        let geometry = Geometry {
            slot_bytes: 1024,
            slots: 3,
            cuts_tensors,
        };
        let dtypes = vec![BurnDType::F32; requests.len()];
        let flats =
            Uploads::new(&Device::flex(), &requests, &dtypes).run(&Reader::default(), geometry);
        let floats = |flat: &Flat| {
            flat.of_kind::<burn::tensor::Float>()
                .unwrap()
                .to_data()
                .try_into_vec_as()
                .unwrap()
        };
        flats.unwrap().iter().map(floats).collect()
    }

    /// Flex keeps the slots of whole tensors, and gives back those of pieces.
    #[test]
    fn tensors_arrive_whole_and_in_pieces() {
        let requests = requests();
        let expected: Vec<_> = requests
            .iter()
            .enumerate()
            .map(|(number, request)| counting(number, request.tensor.count()))
            .collect();
        assert_eq!(uploaded(&requests, true), expected);
        assert_eq!(uploaded(&requests, false), expected);
    }

    #[test]
    fn the_device_widens_what_is_sent_narrow() {
        let narrow = Request {
            dtype: DType::F16,
            ..requests().swap_remove(0)
        };
        assert_eq!(uploaded(&[narrow], true), [[0.0, 1.0, 2.0]]);
    }
}
