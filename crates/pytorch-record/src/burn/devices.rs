//! A module's devices, as the places that its tensors are read to.

use std::collections::hash_map::Entry;
use std::rc::Rc;

use burn::tensor::{Bytes, DType as BurnDType};

use super::flat::Flat;
use super::tensors::{Defaults, into_bytes, is_in_host_memory, to_burn};
use super::uploads;
use crate::error::Result;
use crate::read::deliver::{self, Sink};
use crate::read::{Reader, Request};
use crate::tensor::DType;

pub struct Devices<'a> {
    devices: &'a [Defaults],
    /// By device and dtype.
    dtypes: foldhash::HashMap<(usize, DType), BurnDType>,
}

impl<'a> Devices<'a> {
    /// Fails if a device lacks a dtype that is asked of it.
    pub fn for_requests(devices: &'a [Defaults], requests: &[Request]) -> Result<Self> {
        let mut dtypes = foldhash::HashMap::default();
        for request in requests {
            if let Entry::Vacant(place) = dtypes.entry((request.device, request.dtype)) {
                let dtype = to_burn(request.dtype, &devices[request.device].device);
                place.insert(dtype.map_err(|error| error.within(&request.key))?);
            }
        }
        Ok(Self { devices, dtypes })
    }

    pub fn flat(&self, request: &Request, bytes: Bytes) -> Rc<Flat> {
        Rc::new(Flat::new(
            bytes,
            self.dtype(request),
            &self.devices[request.device].device,
        ))
    }

    fn dtype(&self, request: &Request) -> BurnDType {
        self.dtypes[&(request.device, request.dtype)]
    }
}

impl Sink for Devices<'_> {
    /// Burn's tensors are large to move and to clone.
    type Tensor = Rc<Flat>;

    fn fill(&self, device: usize, reader: &Reader, requests: &[&Request]) -> Result<Vec<Rc<Flat>>> {
        let device = &self.devices[device].device;
        if is_in_host_memory(device) {
            return deliver::in_place(reader, requests, |request, buffer| {
                Ok(self.flat(request, into_bytes(buffer)))
            });
        }
        let dtypes: Vec<_> = requests.iter().map(|request| self.dtype(request)).collect();
        Ok(uploads::fill(device, reader, requests, &dtypes)?
            .into_iter()
            .map(Rc::new)
            .collect())
    }
}
