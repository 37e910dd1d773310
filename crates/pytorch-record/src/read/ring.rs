//! Reading onto a device through a few reused slots of host memory. All cores fill slots, while the
//! caller's thread hands full ones to the device and takes back those that it is done with.

use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{Receiver, channel};

use super::{Order, Reader, Request, TASK_BYTES, workers};
use crate::error::Result;

/// Of the parts in a slot. It suits every dtype and every copy engine.
const ALIGNMENT: usize = 256;

/// The way to one device. Only the caller's thread uses it, since a device's queue may be a
/// thread's own.
pub trait Link {
    type Slot: AsMut<[u8]> + Send;

    fn new_slot(&mut self, len: usize) -> Result<Self::Slot>;

    /// Starts to copy each part to its place in its tensor. A tensor's parts come in any order.
    fn send(&mut self, slot: Self::Slot, parts: &[Part]) -> Result<()>;

    /// A slot that the device is done with, if there is one.
    fn take_back(&mut self) -> Result<Option<Self::Slot>>;

    /// Waits for one of the slots that were sent.
    fn wait_for_slot(&mut self) -> Result<Self::Slot>;

    /// Is called when there is nothing more to send for now.
    fn pause(&mut self) -> Result<()> {
        Ok(())
    }
}

/// A run of a request's elements, and where it lies in a slot.
pub struct Part {
    /// The request's number.
    pub request: usize,
    pub elements: Range<usize>,
    pub bytes: Range<usize>,
}

#[derive(Clone, Copy)]
pub struct Geometry {
    /// A link's slots must not be rounded up past it.
    pub slot_bytes: usize,
    pub slots: usize,
    /// Otherwise a tensor that is larger than a slot gets a slot of its own size.
    pub cuts_tensors: bool,
}

/// Its slots are made when they are first needed, and serve any number of runs on one device.
pub struct Ring<S> {
    free: Vec<S>,
    /// The slots that are being filled or sent: those of the usual size, and larger ones.
    busy: usize,
    busy_large: usize,
}

/// What goes into one slot.
#[derive(Default)]
struct Parcel {
    parts: Vec<Part>,
    len: usize,
}

struct Filled<S> {
    slot: S,
    parcel: Parcel,
    outcome: std::thread::Result<Result<()>>,
}

impl<S> Default for Ring<S> {
    fn default() -> Self {
        Self {
            free: Vec::new(),
            busy: 0,
            busy_large: 0,
        }
    }
}

impl<S: AsMut<[u8]> + Send> Ring<S> {
    /// Sends every request, and returns when the device has read all of them.
    pub fn run(
        &mut self,
        reader: &Reader,
        requests: &[&Request],
        mut geometry: Geometry,
        link: &mut impl Link<Slot = S>,
    ) -> Result<()> {
        requests.iter().try_for_each(|request| request.check())?;
        let parcels = pack(requests, geometry);
        // A small load pins no more than it needs.
        let usual_len = if let [only] = &parcels[..] {
            only.len
        } else {
            geometry.slot_bytes
        };
        if rayon::current_thread_index().is_some() {
            // Each of a builder's threads has a ring.
            geometry.slots = 2;
        }
        workers::start();
        // Enough to keep every core busy. More would only push each other out of the caches.
        let most_filling =
            1 + (rayon::current_num_threads() * TASK_BYTES).div_ceil(geometry.slot_bytes);
        let (sender, receiver) = channel();
        let mut parcels = parcels.into_iter().peekable();
        let mut filling = 0;
        rayon::in_place_scope(|scope| -> Result<()> {
            while filling > 0 || parcels.peek().is_some() {
                while filling < most_filling
                    && let Some(next) = parcels.peek()
                    && let Some(slot) = self.find_slot(next.len.max(usual_len), geometry, link)?
                {
                    let (parcel, sender) =
                        (parcels.next().expect("it was just seen"), sender.clone());
                    let fill = move || _ = sender.send(Filled::new(reader, requests, slot, parcel));
                    // One of rayon's own threads may be the only one, and so must not wait for others.
                    match rayon::current_thread_index() {
                        Some(_) => fill(),
                        None => scope.spawn(|_| fill()),
                    }
                    filling += 1;
                }
                if filling == 0 {
                    self.release(link.wait_for_slot()?, geometry);
                } else {
                    send_next(&receiver, link)?;
                    filling -= 1;
                }
            }
            Ok(())
        })?;
        while self.busy + self.busy_large > 0 {
            self.release(link.wait_for_slot()?, geometry);
        }
        Ok(())
    }

    /// `None` if one must come back first.
    fn find_slot(
        &mut self,
        len: usize,
        geometry: Geometry,
        link: &mut impl Link<Slot = S>,
    ) -> Result<Option<S>> {
        while let Some(slot) = link.take_back()? {
            self.release(slot, geometry);
        }
        let is_large = len > geometry.slot_bytes;
        let is_alike = |slot: &mut S| (slot.as_mut().len() > geometry.slot_bytes) == is_large;
        // Where large slots are the rule, two let reading and sending overlap.
        let (busy, most) = match is_large {
            true => (
                &mut self.busy_large,
                if geometry.cuts_tensors { 1 } else { 2 },
            ),
            false => (&mut self.busy, geometry.slots),
        };
        if *busy >= most {
            return Ok(None);
        }
        *busy += 1;
        // The last one to come back is the likeliest to be in a cache.
        if let Some(place) = self
            .free
            .iter_mut()
            .rposition(|slot| is_alike(slot) && slot.as_mut().len() >= len)
        {
            return Ok(Some(self.free.remove(place)));
        }
        self.free.retain_mut(|too_small| !is_alike(too_small));
        link.new_slot(len).map(Some)
    }

    fn release(&mut self, mut slot: S, geometry: Geometry) {
        match slot.as_mut().len() > geometry.slot_bytes {
            true => self.busy_large -= 1,
            false => self.busy -= 1,
        }
        self.free.push(slot);
    }
}

fn send_next<S>(receiver: &Receiver<Filled<S>>, link: &mut impl Link<Slot = S>) -> Result<()> {
    let Filled {
        slot,
        parcel,
        outcome,
    } = match receiver.try_recv() {
        Ok(filled) => filled,
        Err(_) => {
            link.pause()?;
            receiver.recv().expect("the caller has a sender")
        }
    };
    outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))?;
    link.send(slot, &parcel.parts)
}

impl<S: AsMut<[u8]>> Filled<S> {
    fn new(reader: &Reader, requests: &[&Request], mut slot: S, parcel: Parcel) -> Self {
        let mut orders = Vec::with_capacity(parcel.parts.len());
        let mut rest = slot.as_mut();
        for part in &parcel.parts {
            let (place, after) = rest.split_at_mut(part.bytes.len().next_multiple_of(ALIGNMENT));
            let out = &mut place[..part.bytes.len()];
            orders.push(Order {
                request: requests[part.request],
                start: part.elements.start,
                out,
            });
            rest = after;
        }
        // The caller's progress function runs in here, and the caller's thread waits for an answer.
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| reader.fill(&mut orders, |_| ())));
        Self {
            slot,
            parcel,
            outcome,
        }
    }
}

/// Small tensors share a slot. Every request gets a part, even an empty one.
fn pack(requests: &[&Request], geometry: Geometry) -> Vec<Parcel> {
    let mut parcels: Vec<Parcel> = Vec::new();
    for (number, request) in requests.iter().enumerate() {
        let (count, width) = (request.tensor.count(), request.dtype.size());
        // A run of a tensor that is stored in another order would read a little of every row.
        let is_cut = geometry.cuts_tensors && request.tensor.is_in_runs();
        let most = if is_cut {
            geometry.slot_bytes / width
        } else {
            count.max(1)
        };
        for start in (0..count.max(1)).step_by(most) {
            let elements = start..count.min(start + most);
            let len = elements.len() * width;
            if parcels
                .last()
                .is_none_or(|last| last.len + len > geometry.slot_bytes)
            {
                parcels.push(Parcel::default());
            }
            let parcel = parcels.last_mut().expect("there is one by now");
            parcel.parts.push(Part {
                request: number,
                elements,
                bytes: parcel.len..parcel.len + len,
            });
            parcel.len += len.next_multiple_of(ALIGNMENT);
        }
    }
    parcels
}

#[cfg(test)]
pub mod tests {
    use crate::read::Request;
    use crate::tensor::{DType, Tensor};

    pub fn counting(number: usize, len: usize) -> Vec<f32> {
        (0..len).map(|at| (10_000 * number + at) as f32).collect()
    }

    /// Vectors that are empty, share a slot of 1 kB, fill one, and need several.
    pub fn requests() -> Vec<Request> {
        let lengths = [3, 0, 256, 1, 1000, 70, 70, 257, 5000, 0, 12].repeat(3);
        let request = |(number, len)| {
            let bytes = bytemuck::cast_slice(&counting(number, len)).to_vec();
            let tensor = Tensor::from_bytes(bytes, DType::F32, &[len]).unwrap();
            Request {
                key: "w".into(),
                tensor,
                dtype: DType::F32,
                device: 0,
            }
        };
        lengths.into_iter().enumerate().map(request).collect()
    }
}
