//! Comparing a port's activations with those that PyTorch recorded.

use std::sync::Mutex;

use foldhash::HashMap;
use serde::Serialize;

use super::cause::{likely_cause, measure};
use super::printer::FrameworkTensor;
use crate::args::LoadArgs;
use crate::error::{Result, bail, error};
use crate::opened::{self, Attempt, Opened, RecordTensor};
use crate::read::compare::comparable;
use crate::read::lock;
use crate::report::page::{Cell, Page, Render, display_as_page};
use crate::tensor::DType;
use crate::text;

const VERSION: u32 = 1;

/// One forward pass as PyTorch ran it, to check a port against layer by layer.
///
/// [`Trace::SCRIPT`] records it. The default trace is switched off: its checks cost nothing and
/// compare nothing.
#[derive(Debug, Default)]
pub struct Trace {
    record: Option<Opened>,
    is_isolating: bool,
    tolerance: Option<f64>,
    progress: Mutex<Progress>,
}

#[derive(Debug, Default)]
struct Progress {
    checks: Vec<Check>,
    calls: HashMap<String, usize>,
}

/// The checks of one forward pass, in order.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct TraceReport {
    /// Where the trace came from.
    pub source: String,
    /// Whether each check handed back PyTorch's value.
    pub is_isolating: bool,
    /// The checks.
    pub checks: Vec<Check>,
}

/// One activation against PyTorch's.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Check {
    /// The module's name, with `#2` for its second call and so on.
    pub name: String,
    /// The shape of the port's tensor.
    pub shape: Vec<usize>,
    /// Whether it is within the tolerance.
    pub agrees: bool,
    /// The error against the scale of PyTorch's tensor, unless they could not be compared.
    pub relative_error: Option<f64>,
    /// The largest absolute error.
    pub largest_error: Option<f64>,
    /// The largest absolute value in PyTorch's tensor.
    pub scale: Option<f64>,
    /// The likely cause, or why there was nothing to compare with.
    pub note: Option<String>,
}

impl Trace {
    /// The Python file that records a trace. `pytorch-record trace-script` prints it.
    pub const SCRIPT: &str = include_str!("record_trace.py");

    /// Opens a recorded trace.
    pub fn open(source: impl Into<LoadArgs>) -> Result<Self> {
        let Attempt {
            source: record,
            outcome,
        } = opened::open(source.into())?;
        match outcome.map(|()| record.value::<u32>("pytorch_record_trace"))? {
            Ok(VERSION) => Ok(Self {
                record: Some(record),
                ..Self::default()
            }),
            Ok(version) => bail!(
                Unsupported,
                "{}: a trace of version {version}; update pytorch-record",
                record.name
            ),
            Err(_) => bail!(
                Usage,
                "{}: not a trace; record one with the script that `pytorch-record trace-script` prints",
                record.name
            ),
        }
    }

    /// Makes each check hand back PyTorch's value, so that an error does not spread and one run
    /// shows every faulty layer.
    #[must_use]
    pub fn isolating(self) -> Self {
        Self {
            is_isolating: true,
            ..self
        }
    }

    /// Sets the relative error that still agrees. The default is 1e-4, or 1e-2 where either side is
    /// f16 and 5e-2 for bf16.
    #[must_use]
    pub fn with_tolerance(self, tolerance: f64) -> Self {
        Self {
            tolerance: Some(tolerance),
            ..self
        }
    }

    /// An input of the recorded pass, by its argument's name.
    pub fn input<T: FrameworkTensor>(&self, name: &str, device: &T::Device) -> Result<T> {
        let record = self
            .record
            .as_ref()
            .ok_or_else(|| error!(Usage, "the trace is switched off, so it has no inputs"))?;
        let inputs = record
            .table
            .keys()
            .filter_map(|key| key.strip_prefix("inputs."));
        let absent = |_| {
            record.error(error!(
                Usage,
                "there is no input `{name}`; there are: {}",
                text::list(inputs)
            ))
        };
        record
            .tensor(&format!("inputs.{name}"))
            .map_err(absent)?
            .to_tensor(device)
    }

    /// Compares `tensor` with the output of PyTorch's module `name`, and hands it back.
    ///
    /// Checking a name again compares with the module's next call. Of several outputs the first is
    /// meant, unless the name picks one as in `attn[1]` or `encoder[pooler_output]`. The whole
    /// model is called `(model)`.
    pub fn check<T: FrameworkTensor>(&self, name: impl std::fmt::Display, tensor: T) -> T {
        let Some(record) = &self.record else {
            return tensor;
        };
        let name = name.to_string();
        let suffix = lock(&self.progress).count_call(&name);
        let shape = tensor
            .describe()
            .map(|description| description.shape)
            .unwrap_or_default();
        let mut check = Check {
            name: format!("{name}{suffix}"),
            shape,
            agrees: false,
            relative_error: None,
            largest_error: None,
            scale: None,
            note: None,
        };
        let outcome = find(record, &name, &suffix).and_then(|expected| {
            self.compare(&tensor, expected, &mut check)?;
            (self.is_isolating && check.shape == expected.shape())
                .then(|| tensor.like(expected))
                .transpose()
        });
        if let Err(error) = &outcome {
            check.agrees = false;
            check.note = Some(error.to_string());
        }
        lock(&self.progress).checks.push(check);
        outcome.ok().flatten().unwrap_or(tensor)
    }

    /// The checks so far.
    pub fn report(&self) -> TraceReport {
        let source = self
            .record
            .as_ref()
            .map_or("no trace", |record| &record.name)
            .into();
        TraceReport {
            source,
            is_isolating: self.is_isolating,
            checks: lock(&self.progress).checks.clone(),
        }
    }

    /// The report if every check agrees. If one does not, or nothing was compared, the error holds
    /// the report.
    pub fn finish(&self) -> Result<TraceReport> {
        let report = self.report();
        if report.checks.is_empty() {
            bail!(
                Usage,
                "{}: nothing was compared; pass activations through `Trace::check`",
                report.source
            );
        }
        if report.first_difference().is_some() {
            Err(report.page().to_misfit())
        } else {
            Ok(report)
        }
    }

    fn compare(
        &self,
        tensor: &impl FrameworkTensor,
        expected: RecordTensor<'_>,
        check: &mut Check,
    ) -> Result<()> {
        use super::printer::AnyTensor;
        let (actual, expected) = (tensor.values()?.0, expected.values()?.0);
        if !comparable(actual.dtype, expected.dtype) {
            bail!(Cast, "PyTorch has {}", expected.dtype);
        }
        let default = |dtype| match dtype {
            DType::BF16 => 5e-2,
            DType::F16 => 1e-2,
            _ if dtype.is_float() => 1e-4,
            _ => 0f64,
        };
        let tolerance = self
            .tolerance
            .unwrap_or(default(actual.dtype).max(default(expected.dtype)));
        if actual.shape() == expected.shape() {
            let found = measure(&actual, &expected)?;
            check.agrees = found.relative_error() <= tolerance;
            check.relative_error = Some(found.relative_error());
            check.largest_error = Some(found.largest_error);
            check.scale = Some(found.largest_expected);
        }
        if !check.agrees {
            let shape = (actual.shape() != expected.shape())
                .then(|| format!("PyTorch has {:?}", expected.shape()));
            let notes: Vec<_> = shape
                .into_iter()
                .chain(likely_cause(&actual, &expected, tolerance)?)
                .collect();
            check.note = (!notes.is_empty()).then(|| notes.join(": "));
        }
        Ok(())
    }
}

fn find<'a>(record: &'a Opened, name: &str, call: &str) -> Result<RecordTensor<'a>> {
    let outputs = || {
        record
            .table
            .keys()
            .filter_map(|key| key.strip_prefix("outputs."))
    };
    let is_part = |output: &&str| {
        output
            .strip_prefix(name)
            .is_some_and(|rest| rest.starts_with('[') && rest.ends_with(&format!("]{call}")))
    };
    let key = record.tensor(&format!("outputs.{name}{call}")).ok();
    let key = key.or_else(|| {
        record
            .tensor(&format!("outputs.{}", outputs().find(is_part)?))
            .ok()
    });
    key.ok_or_else(|| match call {
        _ if !call.is_empty() && find(record, name, "").is_ok() => {
            error!(Usage, "PyTorch did not call this module as often")
        }
        _ => error!(
            Usage,
            "not in the trace{}",
            text::did_you_mean(name, outputs())
        ),
    })
}

impl Progress {
    /// Returns what the trace adds to the name for this call.
    fn count_call(&mut self, name: &str) -> String {
        let calls = self.calls.entry(name.into()).or_default();
        *calls += 1;
        if *calls == 1 {
            String::new()
        } else {
            format!("#{calls}")
        }
    }
}

impl TraceReport {
    /// The first check that does not agree.
    pub fn first_difference(&self) -> Option<&Check> {
        self.checks.iter().find(|check| !check.agrees)
    }
}

impl Render for TraceReport {
    fn page(&self) -> Page {
        let mut page = Page::default();
        let (checks, differing) = (
            text::count(self.checks.len(), "check"),
            self.checks.iter().filter(|check| !check.agrees).count(),
        );
        page.line(Cell::strong(match self.first_difference() {
            Some(first) => format!(
                "{}: {differing} of {checks} failed, first {}",
                self.source, first.name
            ),
            None => format!("{}: {checks}, none failed", self.source),
        }));
        let mut is_first = true;
        let row = |check: &Check| {
            let verdict = match check.agrees {
                true => Cell::good("ok"),
                false if std::mem::take(&mut is_first) => Cell::bad("FIRST TO DIFFER"),
                false => Cell::warning("differs"),
            };
            let small = |value: Option<f64>| {
                value
                    .map(|value| format!("{value:.1e}"))
                    .unwrap_or_default()
                    .into()
            };
            let (scale, note) = (
                check.scale.map(text::number).unwrap_or_default(),
                check.note.as_deref().unwrap_or_default(),
            );
            vec![
                (&check.name).into(),
                Cell::shape(&check.shape),
                small(check.largest_error),
                scale.into(),
                small(check.relative_error),
                verdict,
                note.into(),
            ]
        };
        page.table(
            &["CHECK", "SHAPE", "ERROR", "SCALE", "RELATIVE", "", "NOTE"],
            self.checks.iter().map(row),
        );
        page
    }
}
display_as_page!(TraceReport);
