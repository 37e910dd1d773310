//! Host memory that is lent to a Burn device, and comes back when the device drops it.

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, Sender, channel};

use burn::tensor::{AllocationProperty, Bytes, DType, Device, TensorData};

use super::tensors::into_bytes;
use crate::error::Result;
use crate::read::Buffer;

pub struct Slot(Bytes);

/// A slot while its parts are with the device.
pub struct Loan {
    bytes: bytes::Bytes,
    property: AllocationProperty,
}

pub struct Lender {
    home: Sender<Returned>,
    returned: Receiver<Returned>,
    /// The length of each slot that is out, by the number of its loan.
    out: BTreeMap<usize, usize>,
    loans: usize,
}

struct Lent {
    number: usize,
    slot: Option<Slot>,
    home: Sender<Returned>,
}

struct Returned {
    number: usize,
    slot: Slot,
}

impl Slot {
    pub fn on_heap(len: usize) -> Result<Self> {
        Ok(Self(into_bytes(Buffer::for_bytes(len)?)))
    }

    /// In the memory that the device reads fastest, which is pinned if it has such.
    pub fn staged(len: usize, device: &Device) -> Result<Self> {
        let Self(bytes) = Self::on_heap(len)?;
        let shape = [bytes.len()];
        let mut data = TensorData::from_bytes(bytes, shape, DType::U8);
        device.staging(std::iter::once(&mut data));
        Ok(Self(data.into_parts().0))
    }

    pub fn is_pinned(&self) -> bool {
        self.0.property() == AllocationProperty::Pinned
    }
}

impl AsMut<[u8]> for Slot {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Loan {
    pub fn part(&self, range: std::ops::Range<usize>) -> Bytes {
        match range.is_empty() {
            true => Bytes::from_elems(Vec::<u64>::new()),
            false => Bytes::from_shared(self.bytes.slice(range), self.property),
        }
    }
}

impl Lender {
    pub fn new() -> Self {
        let (home, returned) = channel();
        Self {
            home,
            returned,
            out: BTreeMap::new(),
            loans: 0,
        }
    }

    pub fn lend(&mut self, slot: Slot) -> Loan {
        self.loans += 1;
        self.out.insert(self.loans, slot.0.len());
        let property = if slot.is_pinned() {
            AllocationProperty::Pinned
        } else {
            AllocationProperty::Other
        };
        let lent = Lent {
            number: self.loans,
            slot: Some(slot),
            home: self.home.clone(),
        };
        Loan {
            bytes: bytes::Bytes::from_owner(lent),
            property,
        }
    }

    pub fn take_back(&mut self) -> Option<Slot> {
        let mut returned = self.returned.try_iter();
        returned.find_map(|Returned { number, slot }| self.out.remove(&number).map(|_| slot))
    }

    /// Gives up on the oldest loan, and makes a slot in its stead.
    pub fn replace_oldest(&mut self) -> Result<Slot> {
        let (_, len) = self
            .out
            .pop_first()
            .expect("the ring waits only for what it has sent");
        Slot::on_heap(len)
    }
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        self.slot.as_ref().map_or(&[], |slot| &slot.0)
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        if let Some(slot) = self.slot.take() {
            self.home
                .send(Returned {
                    number: self.number,
                    slot,
                })
                .ok();
        }
    }
}
