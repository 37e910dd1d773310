//! Comparing a port's activations with those that PyTorch recorded.

mod cause;
mod recording;
mod report;
mod scope;

use std::sync::Mutex;

use foldhash::HashMap;

pub use recording::About;
pub use report::{Check, TraceReport, module_table};

pub use scope::Scope;

use self::cause::{likely_cause, measure};
use self::recording::{Output, Recording};
use super::printer::FrameworkTensor;
use crate::args::LoadArgs;
use crate::error::{Result, bail, error};
use crate::read::compare::comparable;
use crate::report::page::Render;
use crate::sync::lock;
use crate::tensor::DType;
use crate::text;

/// One forward pass as PyTorch ran it, to check a port against layer by layer.
///
/// [`Trace::SCRIPT`] records it. The default trace is switched off: its checks cost nothing and
/// compare nothing.
#[derive(Debug, Default)]
pub struct Trace {
    recording: Option<Recording>,
    is_isolating: bool,
    tolerance: Option<f64>,
    progress: Mutex<Progress>,
}

#[derive(Debug, Default)]
struct Progress {
    checks: Vec<Check>,
    calls: HashMap<String, usize>,
}

impl Trace {
    /// The Python file that records a trace. `pytorch-record trace-script` prints it.
    pub const SCRIPT: &str = include_str!("record_trace.py");

    /// Opens a recorded trace.
    pub fn open(source: impl Into<LoadArgs>) -> Result<Self> {
        Ok(Self {
            recording: Some(Recording::open(source.into())?),
            ..Self::default()
        })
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

    /// Sets the relative error that still agrees, for every check. By default each has its own, which
    /// follows from how far PyTorch's own rounding moves that output.
    #[must_use]
    pub fn with_tolerance(self, tolerance: f64) -> Self {
        Self {
            tolerance: Some(tolerance),
            ..self
        }
    }

    /// An input of the recorded pass, by its argument's name.
    pub fn input<T: FrameworkTensor>(&self, name: &str, device: &T::Device) -> Result<T> {
        let Some(Recording { source: record, .. }) = &self.recording else {
            bail!(Usage, "the trace is switched off, so it has no inputs");
        };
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
        let Some(recording) = &self.recording else {
            return tensor;
        };
        let name = name.to_string();
        let suffix = lock(&self.progress).count_call(&name);
        self.check_against(
            format!("{name}{suffix}"),
            recording.find(&name, &suffix),
            tensor,
        )
    }

    fn check_closest<T: FrameworkTensor>(&self, module: &str, tensor: T) -> T {
        let (Some(recording), Ok(actual)) = (&self.recording, tensor.values()) else {
            return tensor;
        };
        let error = |output: &Output<'_>| {
            let expected = output
                .values()
                .ok()
                .filter(|expected| expected.shape() == actual.0.shape())?;
            Some(measure(&actual.0, expected).ok()?.relative_error())
        };
        let candidates = recording
            .outputs_of(module)
            .filter_map(|output| Some((error(&output)?, output)));
        match candidates.min_by(|a, b| a.0.total_cmp(&b.0)) {
            Some((_, output)) => self.check_against(output.name().into(), Ok(output), tensor),
            None => tensor,
        }
    }

    fn check_against<T: FrameworkTensor>(
        &self,
        name: String,
        output: Result<Output<'_>>,
        tensor: T,
    ) -> T {
        let shape = tensor
            .describe()
            .map(|description| description.shape)
            .unwrap_or_default();
        let mut check = Check::new(name, shape);
        let outcome = output.and_then(|output| {
            self.compare(&tensor, &output, &mut check)?;
            let expected = output.tensor;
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
        let mut report = TraceReport {
            source: "no trace".into(),
            is_isolating: self.is_isolating,
            checks: lock(&self.progress).checks.clone(),
            modules: Vec::new(),
        };
        if let Some(recording) = &self.recording {
            report.source = recording.source.name.clone();
            if let Some(first) = report.first_difference() {
                report.modules = recording.about.modules_of(&first.name);
            }
        }
        report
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
        output: &Output<'_>,
        check: &mut Check,
    ) -> Result<()> {
        let (mut actual, expected) = (tensor.values()?.0, output.values()?);
        // Burn has no tensors of rank 0.
        if expected.shape().is_empty() && actual.shape() == [1] {
            actual = actual.reshape(&[]);
        }
        if !comparable(actual.dtype, expected.dtype) {
            bail!(Cast, "PyTorch has {}", expected.dtype);
        }
        check.noise = output.noise();
        let tolerance = self
            .tolerance
            .unwrap_or_else(|| tolerance([actual.dtype, expected.dtype], check.noise));
        check.tolerance = Some(tolerance);
        let mut notes = Vec::new();
        if actual.shape() == expected.shape() {
            let found = measure(&actual, expected)?;
            check.agrees = found.relative_error() <= tolerance;
            check.relative_error = Some(found.relative_error());
            check.largest_error = Some(found.largest_error);
            check.scale = Some(found.largest_expected);
        } else {
            notes.push(format!("PyTorch has {:?}", expected.shape()));
        }
        if !check.agrees {
            notes.extend(likely_cause(&actual, output, tolerance)?);
            check.note = (!notes.is_empty()).then(|| notes.join(": "));
        }
        Ok(())
    }
}

/// The relative error that rounding alone may cause between tensors of these dtypes.
fn tolerance(dtypes: [DType; 2], noise: Option<f64>) -> f64 {
    /// A port sums less carefully than PyTorch, and where a few huge values carry the error, PyTorch
    /// may have been lucky.
    const TIMES_NOISE: f64 = 20.0;
    /// Where the noise is large it has averaged out, and so much would hide real faults.
    const TIMES_LARGE_NOISE: f64 = 3.0;
    const LARGE_NOISE: f64 = 1e-3;
    /// A few roundings of f32, for an output that PyTorch happens to compute exactly.
    const LEAST: f64 = 3e-6;
    let least = |dtype: DType| match dtype {
        DType::BF16 => 5e-2,
        DType::F16 => 1e-2,
        _ if !dtype.is_float() => 0f64,
        _ if noise.is_some() => LEAST,
        _ => 1e-4,
    };
    let noise = noise.unwrap_or(0.0);
    let measured = (TIMES_NOISE * noise).min(TIMES_LARGE_NOISE * noise + LARGE_NOISE);
    dtypes.map(least).into_iter().fold(measured, f64::max)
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
