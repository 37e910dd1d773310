//! Serves a model's requests one at a time, reading ahead so that all cores have work, and keeps account of them.

use std::borrow::Cow;
use std::sync::{Arc, Mutex};

use candle_core::{DType as CandleDType, Device, Shape, Tensor};
use candle_nn::Init;
use candle_nn::var_builder::SimpleBackend;
use foldhash::{HashMap, HashSet};

use super::tensors;
use crate::error::{Error, Result, error};
use crate::plan::{Checked, Reading, Scope, Slot, Target, fit, is_exempt};
use crate::read::batch::BATCH_BYTES;
use crate::read::{Buffer, Reader, Request, lock};
use crate::record::Record;
use crate::report::page::Render;
use crate::report::{FaultKind, Report};
use crate::tensor::{DType, Layout};
use crate::text;

/// What `DataParallel` and `torch.compile` put before every key.
const WRAPPERS: [&str; 2] = ["module", "_orig_mod"];
/// Ends the errors that the builder gets, so that one of them can be told from the builder's own.
const REFUSAL: &str = "(see the report of candle_model)";

type Identity = (usize, DType, Layout, DType);

pub struct Backend<'a>(pub Arc<Mutex<Session<'a>>>);

pub struct Session<'a> {
    record: &'a Record,
    reading: Reading<'a>,
    /// The other ways to read the keys, until a request is found in one.
    undecided: Option<std::cell::OnceCell<Vec<Reading<'static>>>>,
    rivals: Vec<String>,
    reader: Reader,
    /// Tensors that were read ahead, by entry.
    ahead: HashMap<usize, (DType, Buffer)>,
    is_touched: HashSet<usize>,
    /// Served tensors that have aliases, so that those share their memory.
    shared: HashMap<Identity, Option<Tensor>>,
    served: Vec<(Slot, String)>,
    refused: Vec<Slot>,
    /// A tensor that is there but cannot be read fails the load even if the builder carries on without it.
    failure: Option<Error>,
}

impl<'a> Session<'a> {
    pub fn new(record: &'a Record) -> Self {
        Self {
            record,
            reading: Reading {
                table: Cow::Borrowed(&record.table),
                ..Reading::default()
            },
            undecided: Some(Default::default()),
            rivals: Vec::new(),
            reader: Reader::default(),
            ahead: HashMap::default(),
            is_touched: HashSet::default(),
            shared: HashMap::default(),
            served: Vec::new(),
            refused: Vec::new(),
            failure: None,
        }
    }

    /// The first key that is found decides how all are read.
    fn find(&mut self, key: &str, shape: Option<&[usize]>) -> Option<usize> {
        if let Some(others) = self
            .undecided
            .as_ref()
            .filter(|_| self.reading.table.get(key).is_none())
        {
            let mut holders: Vec<_> = others
                .get_or_init(|| unwrappings(self.record))
                .iter()
                .filter(|reading| reading.table.get(key).is_some())
                .collect();
            let fits = |reading: &&Reading<'_>| {
                reading
                    .table
                    .get(key)
                    .is_some_and(|entry| shape == Some(entry.tensor.shape()))
            };
            if holders.iter().any(fits) {
                holders.retain(fits);
            }
            let origin =
                |reading: &Reading<'_>| reading.table.get(key).map(|entry| entry.origins[0]);
            let mut branches = text::group_by(holders, |reading| origin(reading))
                .into_iter()
                .map(|readings| readings[0]);
            self.reading = branches.next()?.clone();
            self.rivals = branches.map(Reading::prefix).collect();
        }
        self.undecided = None;
        self.reading
            .table
            .position(key)
            .filter(|_| self.rivals.is_empty())
    }

    fn serve(
        &mut self,
        key: &str,
        shape: Option<&[usize]>,
        dtype: CandleDType,
        device: &Device,
    ) -> Result<Tensor> {
        let asked = tensors::from_candle(dtype)?;
        let position = self.find(key, shape);
        let entry = position.map(|position| &self.reading.table.entries[position]);
        let slot = Slot::new(
            key,
            shape
                .or(entry.map(|entry| entry.tensor.shape()))
                .unwrap_or_default(),
            asked,
        );
        let dtype = entry
            .filter(|entry| entry.marks.has_fixed_dtype)
            .map_or(asked, |entry| entry.tensor.dtype);
        let Some(position) =
            position.filter(|&position| slot.accepts(&self.reading.table.entries[position], dtype))
        else {
            self.refused.push(slot);
            return Err(error!(Misfit, "no tensor fits {key}"));
        };
        let tensor = self
            .read(position, dtype, device)
            .inspect_err(|error| _ = self.failure.get_or_insert(error.clone()))?;
        self.served.push((slot, tensors::device_name(device)));
        Ok(tensor)
    }

    fn read(&mut self, position: usize, dtype: DType, device: &Device) -> Result<Tensor> {
        let entries = &self.reading.table.entries;
        let identity = |position: usize| {
            let tensor = &entries[position].tensor;
            (
                tensor.identity().array,
                tensor.dtype,
                tensor.layout.clone(),
                dtype,
            )
        };
        if self.is_touched.is_empty() {
            let mut seen = HashSet::default();
            let aliases = (0..entries.len())
                .filter(|&position| !seen.insert(entries[position].tensor.identity()));
            self.shared = aliases.map(|position| (identity(position), None)).collect();
        }
        let own = identity(position);
        if let Some(Some(tensor)) = self.shared.get(&own)
            && tensor.device().same_device(device)
        {
            return Ok(tensor.clone());
        }
        let buffer = match self.ahead.remove(&position) {
            Some((read_as, buffer)) if read_as == dtype => buffer,
            _ => {
                let request = |position: usize| Request {
                    key: &self.record.origin(&entries[position]).key,
                    tensor: entries[position].tensor.clone(),
                    dtype,
                };
                let held: usize = if device.is_cpu() {
                    0
                } else {
                    self.ahead
                        .values()
                        .map(|(_, buffer)| buffer.bytes().len())
                        .sum()
                };
                let (mut batch, mut room) = (vec![position], BATCH_BYTES.saturating_sub(held));
                self.is_touched.insert(position);
                for next in
                    (position + 1..entries.len()).take_while(|next| self.is_touched.insert(*next))
                {
                    let entry = &entries[next];
                    let is_likely = entry.tensor.dtype.is_float()
                        && dtype.is_float()
                        && !entry.marks.has_fixed_dtype
                        && is_exempt(self.record, entry).is_none();
                    if is_likely
                        && entry.check_cast(dtype).is_ok()
                        && (self.shared.is_empty() || !self.shared.contains_key(&identity(next)))
                    {
                        let Some(left) = room.checked_sub(entry.tensor.count() * dtype.size())
                        else {
                            break;
                        };
                        room = left;
                        batch.push(next);
                    }
                }
                let requests: Vec<_> = batch.iter().map(|&position| request(position)).collect();
                let requests: Vec<_> = requests.iter().collect();
                self.record
                    .admit([(requests[0].key, &requests[0].tensor)])?;
                // A neighbour's fault is not this request's.
                let mut buffers = self
                    .reader
                    .read_all(&requests)
                    .or_else(|_| self.reader.read_all(&requests[..1]))?
                    .into_iter();
                let first = buffers.next().expect("one buffer for each request");
                self.ahead.extend(
                    batch[1..]
                        .iter()
                        .copied()
                        .zip(buffers.map(|buffer| (dtype, buffer))),
                );
                first
            }
        };
        let tensor = tensors::upload(buffer, dtype, entries[position].tensor.shape(), device)?;
        if let Some(shared) = self.shared.get_mut(&own) {
            *shared = Some(tensor.clone());
        }
        Ok(tensor)
    }

    pub fn finish<T>(&mut self, built: candle_core::Result<T>) -> Result<T> {
        let record = self.record;
        self.ahead.clear();
        self.reader
            .finish(self.failure.take().map_or(Ok(()), Err))
            .map_err(|error| record.error(error))?;
        let mut seen = HashSet::default();
        let (mut slots, devices): (Vec<_>, Vec<_>) = self
            .served
            .drain(..)
            .filter(|(slot, _)| seen.insert(slot.path.clone()))
            .unzip();
        let (model, scope) = match built {
            Ok(model) => (Some(model), Scope::Whole),
            Err(error) if error.to_string().contains(REFUSAL) => (None, Scope::Partial),
            Err(error) => {
                return Err(self.with_refusals(record.error(tensors::candle_error(error))));
            }
        };
        let mut refusals = HashSet::default();
        slots.extend(self.refused.drain(..).filter(|slot| {
            model.is_none() && refusals.insert((slot.path.clone(), slot.shape.clone()))
        }));
        let target = Target {
            name: "the model".into(),
            slots,
            ..Target::default()
        };
        let plan = fit(record, &self.reading.table, &target, scope);
        let checked = Checked {
            reading: std::mem::take(&mut self.reading),
            plan,
            rivals: std::mem::take(&mut self.rivals),
        };
        if let Some(model) =
            model.filter(|_| checked.plan.faults.is_empty() && checked.rivals.is_empty())
        {
            let placed = target
                .slots
                .iter()
                .zip(devices)
                .map(|(slot, device)| (slot.shape.to_vec(), device, None));
            record.debug_print(|| {
                Report::without_suggestions(record, &target, &checked).load_page(placed)
            });
            return Ok(model);
        }
        let mut report = if scope == Scope::Whole {
            Report::new(record, &target, &checked)
        } else {
            Report::without_suggestions(record, &target, &checked)
        };
        let unused = || {
            checked
                .reading
                .table
                .keys()
                .filter(|key| !seen.contains(*key))
        };
        for missing in report
            .faults
            .iter()
            .filter(|fault| fault.kind == FaultKind::Missing)
            .filter_map(|fault| fault.expected.as_ref())
            .take(8)
        {
            let same_shape = unused().filter(|key| {
                checked
                    .reading
                    .table
                    .get(key)
                    .is_some_and(|entry| entry.tensor.shape() == missing.shape)
            });
            let near = Some(text::near_matches(&missing.key, same_shape))
                .filter(|near| !near.is_empty())
                .unwrap_or_else(|| text::near_matches(&missing.key, unused()));
            report.advice.extend(
                (!near.is_empty()).then(|| format!("Near {}: {}", missing.key, text::list(near))),
            );
        }
        if scope == Scope::Partial && report.faults.len() > 1 {
            report.advice.push(
                "Candle models try alternatives, so some of these requests may have been probes."
                    .into(),
            );
        }
        record.debug_print(|| report.page());
        Err(report.to_error())
    }

    /// A builder may have worded a refusal in its own way.
    fn with_refusals(&self, error: Error) -> Error {
        let line = |slot: &Slot| {
            format!(
                "no tensor fitted {} {:?}{}",
                slot.path,
                slot.shape,
                text::did_you_mean(&slot.path, self.reading.table.keys())
            )
        };
        error.with_lines(self.refused.iter().rev().take(3).map(line))
    }
}

/// Each branch of a training checkpoint, and the whole, with and without the wrappers' prefixes.
fn unwrappings(record: &Record) -> Vec<Reading<'static>> {
    let of_branch = |branch: String| {
        let is_wrapper = |reading: &Reading<'_>| {
            let before_rules = reading
                .top_level_key
                .as_deref()
                .and_then(|key| key.get(branch.len()..))
                .unwrap_or_default();
            let after_rules = reading
                .unstripped
                .as_ref()
                .and_then(|branch| reading.dropped.strip_prefix(branch))
                .unwrap_or(&reading.dropped);
            before_rules
                .split('.')
                .chain(after_rules.split('.'))
                .all(|segment| segment.is_empty() || WRAPPERS.contains(&segment))
        };
        record
            .readings(&branch, &[])
            .into_iter()
            .filter(is_wrapper)
            .collect::<Vec<_>>()
    };
    record.branches().flat_map(of_branch).collect()
}

impl Backend<'_> {
    fn serve(
        &self,
        key: &str,
        shape: Option<&[usize]>,
        dtype: CandleDType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        lock(&self.0)
            .serve(key, shape, dtype, device)
            .map_err(|error| candle_core::Error::Msg(format!("{error} {REFUSAL}")))
    }
}

impl SimpleBackend for Backend<'_> {
    fn get(
        &self,
        shape: Shape,
        key: &str,
        _: Init,
        dtype: CandleDType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        self.serve(key, Some(shape.dims()), dtype, device)
    }

    fn get_unchecked(
        &self,
        key: &str,
        dtype: CandleDType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        self.serve(key, None, dtype, device)
    }

    fn contains_tensor(&self, key: &str) -> bool {
        lock(&self.0).find(key, None).is_some()
    }
}
