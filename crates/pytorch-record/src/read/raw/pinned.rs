//! Host memory that a CUDA device reads by itself, and the copies from it that are under way.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use candle_core::cuda::cudarc::driver::{
    CudaContext, CudaEvent, CudaSlice, CudaStream, DevicePtrMut, DeviceRepr, DriverError, result,
    sys,
};

use super::pages::{self, HUGE_PAGE};
use crate::error::Result;
use crate::io::zeroed;

/// Registering whole huge pages is ten times faster than the driver's own pinned allocations.
pub struct Pinned {
    memory: Vec<u8>,
    used: Range<usize>,
    /// `None` if the system refused. Copies are then slower, and as right.
    registered_with: Option<Arc<CudaContext>>,
}

/// Owns each slot from before its first copy until the device has read it.
pub struct Copies {
    stream: Arc<CudaStream>,
    open: Option<Pinned>,
    under_way: VecDeque<(Pinned, CudaEvent)>,
}

impl Pinned {
    pub fn new(context: &Arc<CudaContext>, len: usize) -> Result<Self> {
        let len = len.max(1).next_multiple_of(HUGE_PAGE);
        let mut memory: Vec<u8> = zeroed(len + HUGE_PAGE)?;
        let start = memory.as_ptr().align_offset(HUGE_PAGE);
        let pages = &mut memory[start..start + len];
        pages::prepare(pages);
        let registered = context.bind_to_thread().and_then(|()| {
            // SAFETY: the pages belong to `memory` alone, and are unregistered before it is freed.
            unsafe { sys::cuMemHostRegister_v2(pages.as_mut_ptr().cast(), len, 0) }.result()
        });
        Ok(Self {
            memory,
            used: start..start + len,
            registered_with: registered.ok().map(|()| context.clone()),
        })
    }
}

impl AsMut<[u8]> for Pinned {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.used.clone()]
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if let Some(context) = self.registered_with.take() {
            context.bind_to_thread().ok();
            // SAFETY: `new` registered this address, and no `Copies` owns the slot any more.
            unsafe { sys::cuMemHostUnregister(self.as_mut().as_mut_ptr().cast()) };
        }
    }
}

/// Device memory of any content.
pub fn allocate<T: DeviceRepr + bytemuck::Pod>(
    stream: &Arc<CudaStream>,
    len: usize,
) -> Result<CudaSlice<T>, DriverError> {
    // SAFETY: any bits are a valid `Pod`.
    unsafe { stream.alloc(len) }
}

impl Copies {
    pub fn new(stream: Arc<CudaStream>) -> Self {
        Self {
            stream,
            open: None,
            under_way: VecDeque::new(),
        }
    }

    /// Makes `slot` the source of the copies up to [`close`](Self::close).
    pub fn open(&mut self, slot: Pinned) {
        assert!(self.open.is_none(), "the last slot was not closed");
        self.open = Some(slot);
    }

    /// Starts to copy bytes of the open slot to the elements of `to` from `start` on.
    pub fn copy<T>(
        &mut self,
        bytes: Range<usize>,
        to: &mut CudaSlice<T>,
        start: usize,
    ) -> Result<(), DriverError> {
        let source = &self.open.as_mut().expect("a slot is open").as_mut()[bytes];
        let mut place = to.slice_mut(start..start + source.len().div_ceil(size_of::<T>()));
        self.stream.context().bind_to_thread()?;
        let (address, _use) = place.device_ptr_mut(&self.stream);
        // SAFETY: `place` has room for the bytes, and is freed in the stream's order. The slot stays
        // here, unchanged, until an event after this copy has passed or the stream has ended.
        unsafe { result::memcpy_htod_async(address, source, self.stream.cu_stream()) }
    }

    pub fn close(&mut self) -> Result<(), DriverError> {
        let event = self.stream.record_event(None)?;
        self.under_way
            .extend(self.open.take().map(|slot| (slot, event)));
        Ok(())
    }

    /// The oldest slot, if the device has read it.
    pub fn take_back(&mut self) -> Result<Option<Pinned>, DriverError> {
        match self.under_way.front() {
            Some((_, event)) if event.try_is_complete()? => {
                Ok(self.under_way.pop_front().map(|(slot, _)| slot))
            }
            _ => Ok(None),
        }
    }

    /// Waits for the oldest slot.
    pub fn wait(&mut self) -> Result<Pinned, DriverError> {
        self.under_way[0].1.synchronize()?;
        Ok(self.under_way.pop_front().expect("it was just seen").0)
    }
}

impl Drop for Copies {
    fn drop(&mut self) {
        if self.stream.synchronize().is_err() {
            // Nothing says that the device has stopped reading.
            std::mem::forget((self.open.take(), std::mem::take(&mut self.under_way)));
        }
    }
}
