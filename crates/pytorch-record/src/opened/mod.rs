//! An opened source with its rules applied: what a `Record` is a handle to, and what the
//! frameworks, the writers and the debug tools work on.

mod download;
mod open;
mod tensor;

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use foldhash::HashMap;

pub use open::{Attempt, open};
pub use tensor::RecordTensor;

use crate::args::Options;
use crate::error::{Error, Result, bail, error};
use crate::format::values::Query;
use crate::format::{Folder, Values};
use crate::plan::{Plan, Target};
use crate::progress::Progress;
use crate::read::stats::{Stats, summarize};
use crate::read::{Request, fetch_together};
use crate::report::page::{Page, Render};
use crate::report::{Report, load_page};
use crate::rewrite::{Entry, Rewriter, Table};
use crate::sync::lock;
use crate::tensor::Tensor;
use crate::write::Inputs;
use crate::{limits, suggest, text};

pub struct Opened {
    /// The path or address, for messages.
    pub name: String,
    pub format: String,
    /// Bytes on disk.
    pub size: u64,
    pub rewriter: Rewriter,
    /// The tensors after the rules.
    pub table: Arc<Table>,
    pub values: Values,
    pub folder: Option<Arc<dyn Folder>>,
    pub inputs: Inputs,
    pub options: Options,
    /// What the last load that succeeded unwrapped.
    unwrapped: Mutex<Option<String>>,
    /// Bytes that the next read's progress counts on from.
    downloaded: AtomicU64,
}

impl std::fmt::Debug for Opened {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Record")
            .field("source", &self.name)
            .field("tensors", &self.table.entries.len())
            .finish_non_exhaustive()
    }
}

impl Opened {
    pub fn error(&self, error: Error) -> Error {
        error.within(&self.name)
    }

    /// A failure to print never fails a load.
    pub fn debug_print(&self, page: impl FnOnce() -> Page) {
        if let Some(output) = &self.options.debug {
            output.write(&page()).ok();
        }
    }

    pub fn tensors(&self) -> impl ExactSizeIterator<Item = RecordTensor<'_>> {
        self.table.entries.iter().map(|entry| RecordTensor {
            source: self,
            entry,
        })
    }

    pub fn tensor(&self, key: &str) -> Result<RecordTensor<'_>> {
        let entry = self.table.get(key).ok_or_else(|| self.absent(key))?;
        Ok(RecordTensor {
            source: self,
            entry,
        })
    }

    pub fn absent(&self, key: &str) -> Error {
        let near = text::did_you_mean(key, self.table.keys());
        self.error(error!(Usage, "no key matches `{key}`{near}"))
    }

    pub fn value<T: serde::de::DeserializeOwned>(&self, path: &str) -> Result<T> {
        let value = self
            .plain_value(path, usize::MAX, usize::MAX)
            .and_then(|plain| {
                serde_pickle::from_value(plain).map_err(|cause| {
                    error!(
                        Usage,
                        "the value `{path}` does not fit its Rust type: {cause}"
                    )
                    .caused_by(cause)
                })
            });
        value.map_err(|error| self.error(error))
    }

    /// The limits are those of [`Query`].
    pub fn plain_value(
        &self,
        path: &str,
        most_entries: usize,
        most_values: usize,
    ) -> Result<serde_pickle::Value> {
        let scalars = self
            .rewriter
            .own()
            .iter()
            .filter(|stored| stored.tensor.shape().is_empty());
        let scalars: HashMap<_, _> = scalars
            .map(|stored| (&*stored.key, &stored.tensor))
            .collect();
        let on_the_path = scalars.iter().filter(|(key, _)| key.starts_with(path));
        fetch_together(on_the_path.map(|(_, tensor)| *tensor));
        let find_tensor = &|key: &str| scalars.get(key).copied().cloned();
        let value = self.values.get(Query {
            path,
            find_tensor,
            most_entries,
            most_values,
        });
        self.check_requests().and(value)
    }

    pub fn stats(&self, entries: &[&Entry]) -> Result<Vec<Stats>> {
        let tensors: Vec<_> = entries
            .iter()
            .map(|entry| (&*entry.key, &entry.tensor))
            .collect();
        let stats = self
            .admit(tensors.iter().copied())
            .and_then(|()| self.prepare(entries.iter().map(|entry| &entry.tensor)))
            .and_then(|progress| summarize(&tensors, progress.as_ref()));
        stats.map_err(|error| self.error(error))
    }

    /// Fails if a tensor is known to be unreadable, or if together they are more than this source
    /// can honestly hold.
    pub fn admit<'a>(
        &self,
        tensors: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
    ) -> Result<()> {
        let limit = limits::expanded(self.size);
        let mut total = 0u64;
        for (key, tensor) in tensors {
            tensor.check_readable(key)?;
            total = total.saturating_add(tensor.byte_len() as u64);
            if total > limit {
                let [size, total, limit] = [self.size, total, limit].map(text::byte_size);
                let shape = tensor.shape();
                bail!(
                    Limit,
                    "{key}: with this {shape:?} tensor, {size} would expand to {total}, over the limit of {limit}; drop it"
                );
            }
        }
        Ok(())
    }

    /// [`admit`](Self::admit), and then [`prepare`](Self::prepare).
    pub fn admit_requests(&self, requests: &[Request]) -> Result<Option<Progress>> {
        self.admit(
            requests
                .iter()
                .map(|request| (&*request.key, &request.tensor)),
        )?;
        self.prepare(requests.iter().map(|request| &request.tensor))
    }

    pub fn plan(&self, target: &Target) -> Plan {
        Plan::new(&self.rewriter, &self.table, target)
    }

    /// `twin` is the target's own table, if it is a file.
    pub fn report(&self, target: &Target, plan: &Plan, twin: Option<&Table>) -> Report {
        let fix = suggest::fix(&self.rewriter, target, plan, twin);
        if let Err(error) = self.check_requests() {
            let mut report = Report::new(&self.name, &self.rewriter, target, &Plan::default());
            report.failure = Some(self.error(error).to_string());
            return report;
        }
        Report::new(&self.name, &self.rewriter, target, plan).with_fix(&self.rewriter, fix)
    }

    /// The error of a plan that does not fit is its report.
    pub fn approve(&self, target: &Target, mut plan: Plan) -> Result<Plan> {
        if plan.fits() && !plan.presumed_copies.is_empty() {
            let copies = plan.presumed_copies.iter().map(|presumed| &presumed.copy);
            self.download_for(
                plan.bound()
                    .map(|(_, binding)| &binding.tensor)
                    .chain(copies),
            )
            .map_err(|error| self.error(error))?;
            plan.compare_presumed_copies();
        }
        if plan.fits() {
            return Ok(plan);
        }
        self.check_requests().map_err(|error| self.error(error))?;
        let report = self.report(target, &plan, None);
        self.debug_print(|| report.page());
        Err(report.into_error())
    }

    /// What to read for the slots that a plan fills. `device_of` takes a slot's number.
    pub fn requests(
        &self,
        target: &Target,
        plan: &Plan,
        device_of: impl Fn(usize) -> usize,
    ) -> Vec<Request> {
        let mut requests = Vec::with_capacity(plan.bindings.len());
        for (number, binding) in plan.bound() {
            let slot = &target.slots[number];
            let key = match binding.entry {
                Some(entry) => self
                    .rewriter
                    .origin(&plan.reading.table.entries[entry])
                    .key
                    .clone(),
                None => slot.path.as_str().into(),
            };
            requests.push(Request {
                key,
                tensor: binding.values_for(slot),
                dtype: binding.dtype,
                device: device_of(number),
            });
        }
        requests
    }

    /// Shows a plan in the debug print. `device_of` takes a slot's number.
    pub fn print_plan(&self, target: &Target, plan: &Plan, device_of: impl Fn(usize) -> String) {
        self.debug_print(|| {
            let report = Report::new(&self.name, &self.rewriter, target, plan);
            load_page(&report, target, plan, device_of)
        });
    }

    /// Notes a load that has succeeded.
    pub fn note_load(&self, plan: &Plan) {
        *lock(&self.unwrapped) = Some(plan.reading.prefix()).filter(|prefix| !prefix.is_empty());
    }

    pub fn unwrapped(&self) -> Option<String> {
        lock(&self.unwrapped).clone()
    }
}
