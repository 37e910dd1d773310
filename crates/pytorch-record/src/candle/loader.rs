//! Serves a builder the weights of a plan. They are read a batch ahead of its requests, so that all
//! cores have work and a builder that converts its weights never holds them all twice.
//!
//! No lock is held during a read, since the builder may itself run on rayon's threads.

use std::sync::{Arc, Mutex};

use candle_core::{Device, Tensor};
use candle_nn::Init;

use super::builder::{Ask, Server, has_key, refusal};
use super::devices::Devices;
use super::wants::Wants;
use crate::error::{Error, Result};
use crate::opened::Opened;
use crate::plan::{Plan, Target};
use crate::read::deliver::{BATCH_BYTES, Delivery, batch_len, deliver};
use crate::read::{Reader, Request};
use crate::rewrite::Table;
use crate::sync::lock;

/// A GPU's bus stands still between batches, so there are no more than this many.
const DEVICE_BATCHES: usize = 8;

pub struct Loader {
    source: Arc<Opened>,
    table: Arc<Table>,
    wants: Wants,
    requests: Vec<Request>,
    /// For each of the wants, its request, unless it keeps its initial values.
    request_of: Vec<Option<usize>>,
    reader: Reader,
    batch_bytes: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    initialised: foldhash::HashMap<Ask, Tensor>,
    /// For each request.
    progress: Vec<Progress>,
    is_served: Vec<bool>,
    /// What the builder asks for now, and did not with stand-ins.
    unplanned: Vec<(Ask, Device)>,
    refused: Vec<(Ask, Device)>,
    /// A tensor that cannot be read fails the load even if the builder carries on without it.
    failure: Option<Error>,
    /// A model may keep its `VarBuilder`, and ask for more later.
    is_finished: bool,
}

#[derive(Clone, Default)]
struct Progress {
    is_claimed: bool,
    tensor: Option<Tensor>,
    uses_left: usize,
}

impl Loader {
    /// `target` and `plan` must be those of `wants`.
    pub fn new(source: &Arc<Opened>, wants: Wants, target: &Target, plan: &Plan) -> Result<Self> {
        let Delivery { requests, numbers } =
            Delivery::new(source.requests(target, plan, |slot| wants.wanted[slot].device));
        let overall = source.admit_requests(&requests)?;
        let mut request_of = vec![None; wants.wanted.len()];
        let mut progress = vec![Progress::default(); requests.len()];
        for ((slot, _), request) in plan.bound().zip(numbers) {
            request_of[slot] = Some(request);
            progress[request].uses_left += wants.wanted[slot].times;
        }
        let state = State {
            progress,
            is_served: vec![false; request_of.len()],
            ..State::default()
        };
        let for_a_gpu = requests
            .iter()
            .filter(|request| !wants.devices.get(request.device).is_cpu());
        let bytes_for_a_gpu: usize = for_a_gpu.map(Request::byte_len).sum();
        Ok(Self {
            reader: Reader::following(overall.as_ref(), &requests),
            batch_bytes: BATCH_BYTES.max(bytes_for_a_gpu / DEVICE_BATCHES),
            source: source.clone(),
            table: plan.reading.table.clone(),
            wants,
            requests,
            request_of,

            state: Mutex::new(state),
        })
    }

    /// Makes the last checks on what was read. Gives what the builder really wanted, if that is not
    /// what it wanted with stand-ins.
    pub fn finish(&self, is_built: bool) -> Result<Option<Wants>> {
        let state = std::mem::replace(
            &mut *lock(&self.state),
            State {
                is_finished: true,
                ..State::default()
            },
        );
        self.wants.devices.free_host_memory();
        self.reader.finish(state.failure.map_or(Ok(()), Err))?;
        let is_as_planned = is_built
            && state.unplanned.is_empty()
            && state.is_served.iter().all(|&is_served| is_served);
        if is_as_planned && !self.wants.is_cut_short {
            return Ok(None);
        }
        let mut wants = Wants::default();
        wants.is_cut_short = !is_built;
        for (number, ask) in self
            .wants
            .asks()
            .into_iter()
            .enumerate()
            .filter(|&(number, _)| state.is_served[number])
        {
            wants.add(
                ask.clone(),
                self.wants.devices.get(self.wants.wanted[number].device),
            );
        }
        let fatal = state.refused.last().filter(|_| !is_built);
        for (ask, device) in state.unplanned.iter().chain(fatal) {
            wants.add(ask.clone(), device);
        }
        Ok(Some(wants))
    }

    fn planned(&self, number: usize) -> Result<Tensor> {
        let batch = {
            let progress = &mut lock(&self.state).progress;
            if let Some(tensor) = progress.get_mut(number).and_then(Progress::take) {
                return Ok(tensor);
            }
            self.claim(number, progress)
        };
        let requests: Vec<_> = batch.iter().map(|&number| &self.requests[number]).collect();
        let tensors = deliver(&self.reader, &requests, &self.wants.devices)?;
        let first = tensors[0].clone();
        let progress = &mut lock(&self.state).progress;
        for (&number, tensor) in batch.iter().zip(tensors) {
            if let Some(progress) = progress.get_mut(number) {
                progress.tensor = Some(tensor);
            }
        }
        progress.get_mut(number).and_then(Progress::take);
        Ok(first)
    }

    /// A request and those that follow it. A builder on rayon's threads has its own parallelism.
    fn claim(&self, first: usize, progress: &mut [Progress]) -> Vec<usize> {
        let is_free = |number: &usize| {
            progress
                .get(*number)
                .is_some_and(|progress| !progress.is_claimed)
        };
        let reads_ahead = rayon::current_thread_index().is_none();
        let following = (first + 1..).take_while(|number| reads_ahead && is_free(number));
        let len = batch_len(
            [first]
                .into_iter()
                .chain(following)
                .map(|number| &self.requests[number]),
            self.batch_bytes,
        );
        for progress in progress.iter_mut().skip(first).take(len) {
            progress.is_claimed = true;
        }
        (first..first + len).collect()
    }

    /// `None` if nothing fits.
    fn unplanned(&self, ask: &Ask, init: Init, device: &Device) -> Result<Option<Tensor>> {
        let rewriter = &self.source.rewriter;
        let Some(binding) = ask.bind(rewriter, &self.table) else {
            let initial = ask
                .initial_shape(rewriter, &self.table)
                .map(|shape| init.var(shape, ask.dtype, device));
            let initial = initial.transpose().map_err(super::tensors::device_error)?;
            // A second request for one key means a tied parameter.
            let first = |variable: candle_core::Var| {
                lock(&self.state)
                    .initialised
                    .entry(ask.clone())
                    .or_insert(variable.as_detached_tensor())
                    .clone()
            };
            return Ok(initial.map(first));
        };
        let request = Request {
            key: ask.key.as_str().into(),
            tensor: binding.tensor,
            dtype: binding.dtype,
            device: 0,
        };
        let delivery = Delivery::new(vec![request]);
        self.source.admit_requests(&delivery.requests)?;
        Ok(delivery.run(&Devices::only(device), None)?.pop())
    }
}

impl Progress {
    /// The last use takes the tensor with it.
    fn take(&mut self) -> Option<Tensor> {
        let tensor = self.tensor.clone()?;
        self.uses_left = self.uses_left.saturating_sub(1);
        if self.uses_left == 0 {
            self.tensor = None;
        }
        Some(tensor)
    }
}

impl Server for Loader {
    fn serve(&self, ask: Ask, init: Init, device: &Device) -> candle_core::Result<Tensor> {
        let is_finished = lock(&self.state).is_finished;
        let wanted = self.wants.number(&ask).filter(|_| !is_finished);
        let served = match wanted.and_then(|number| self.request_of[number]) {
            Some(request) => self.planned(request).map(Some),
            None => self.unplanned(&ask, init, device),
        };
        let state = &mut *lock(&self.state);
        let reason = match served {
            Ok(Some(tensor)) => {
                match wanted {
                    _ if state.is_finished => {}
                    Some(number) => state.is_served[number] = true,
                    None => state.unplanned.push((ask, device.clone())),
                }
                return Ok(tensor);
            }
            Ok(None) => {
                let reason = format!("no tensor fits {}", ask.key);
                state.refused.push((ask, device.clone()));
                reason
            }
            Err(error) => state.failure.insert(error).to_string(),
        };
        Err(if state.is_finished {
            candle_core::Error::Msg(reason)
        } else {
            refusal(0, reason)
        })
    }

    fn contains(&self, key: &str) -> bool {
        has_key(&self.table, key)
    }
}
