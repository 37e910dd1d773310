//! What `record_trace.py` writes. Version 1 has the inputs and outputs alone.

use std::sync::OnceLock;

use foldhash::HashMap;
use serde::Deserialize;

use crate::args::LoadArgs;
use crate::error::{Result, bail, error};
use crate::format::RecordedModule;
use crate::key::Key;
use crate::opened::{self, Attempt, Opened, RecordTensor};
use crate::tensor::Tensor;
use crate::text;

const WHOLE_MODEL: &str = RecordedModule::WHOLE_MODEL;
/// In a sketch.
pub const SAMPLES: usize = 48;

#[derive(Debug)]
pub struct Recording {
    pub source: Opened,
    pub about: About,
    /// Read when the first check fails.
    sketches: OnceLock<Vec<f32>>,
}

/// What a trace holds beside its tensors.
#[derive(Debug, Default, Deserialize)]
pub struct About {
    pub modules: Vec<RecordedModule>,
    mistakes: Vec<Mistake>,
    outputs: HashMap<String, AboutOutput>,
}

/// Something that ports often get wrong, and that the recorder did on purpose.
#[derive(Debug, Deserialize)]
pub struct Mistake {
    pub cause: String,
    /// PyTorch's, and the one that was tried.
    pub epsilons: Option<[f64; 2]>,
}

#[derive(Debug, Deserialize)]
struct AboutOutput {
    noise: Option<f64>,
    /// Rows of the tensor `sketches`.
    sketches: Vec<usize>,
}

/// One of PyTorch's activations.
pub struct Output<'a> {
    recording: &'a Recording,
    pub tensor: RecordTensor<'a>,
}

/// How a mistake changes an output.
pub struct Sketch<'a> {
    pub mistake: &'a Mistake,
    /// Of the whole change.
    pub norm: f64,
    /// At the [sampled positions](sampled_positions). A NaN stands for any value.
    pub samples: &'a [f32],
}

pub fn sampled_positions(count: usize) -> impl Iterator<Item = usize> {
    const STEP: u64 = 2_654_435_761;
    (0..SAMPLES as u64).map(move |sample| (sample * STEP % count as u64) as usize)
}

impl About {
    /// `None` if the source is no trace.
    pub fn of(source: &Opened) -> Result<Option<Self>> {
        match source.value::<u32>("pytorch_record_trace") {
            Ok(1) => Ok(Some(Self::default())),
            Ok(2) => serde_json::from_str(&source.value::<String>("about")?).map_err(|cause| {
                source.error(error!(Damaged, "corrupt trace: {cause}; record it again"))
            }),
            Ok(version) => bail!(
                Unsupported,
                "{}: a trace of version {version}; update pytorch-record",
                source.name
            ),
            Err(_) => Ok(None),
        }
    }

    /// The module that a check is named after, and those inside it.
    pub fn modules_of(&self, check: &str) -> Vec<RecordedModule> {
        let name = module_name(check);
        let is_inside =
            |module: &&RecordedModule| name == WHOLE_MODEL || Key(&module.name).is_within(name);
        self.modules.iter().filter(is_inside).cloned().collect()
    }
}

fn module_name(output: &str) -> &str {
    output.split(['[', '#']).next().unwrap_or(output)
}

impl Recording {
    pub fn open(args: LoadArgs) -> Result<Self> {
        let Attempt { source, outcome } = opened::open(args)?;
        outcome?;
        let Some(about) = About::of(&source)? else {
            bail!(
                Usage,
                "{}: not a trace; record one with the script that `pytorch-record trace-script` prints",
                source.name
            );
        };
        Ok(Self {
            source,
            about,
            sketches: OnceLock::new(),
        })
    }

    /// Of all the calls of a module.
    pub fn outputs_of<'a>(&'a self, module: &'a str) -> impl Iterator<Item = Output<'a>> {
        let module = if module.is_empty() {
            WHOLE_MODEL
        } else {
            module
        };
        let all = self.source.tensors().map(|tensor| Output {
            recording: self,
            tensor,
        });
        all.filter(move |output| {
            output.tensor.key().starts_with("outputs.") && module_name(output.name()) == module
        })
    }

    /// `call` is what the trace adds to the name for a later call.
    pub fn find(&self, name: &str, call: &str) -> Result<Output<'_>> {
        let outputs = || {
            self.source
                .table
                .keys()
                .filter_map(|key| key.strip_prefix("outputs."))
        };
        let output = |name: &str| {
            let entry = self.source.table.get(&format!("outputs.{name}"))?;
            Some(Output {
                recording: self,
                tensor: RecordTensor {
                    source: &self.source,
                    entry,
                },
            })
        };
        let is_part = |output: &&str| {
            output
                .strip_prefix(name)
                .is_some_and(|rest| rest.starts_with('[') && rest.ends_with(&format!("]{call}")))
        };
        if let Some(found) =
            output(&format!("{name}{call}")).or_else(|| output(outputs().find(is_part)?))
        {
            return Ok(found);
        }
        if !call.is_empty() && self.find(name, "").is_ok() {
            bail!(Usage, "PyTorch did not call this module as often");
        }
        if self.about.modules.iter().any(|module| module.name == name) {
            bail!(
                Usage,
                "not in the trace: PyTorch got no tensor from this module, or the recorder was told to leave it out"
            );
        }
        bail!(
            Usage,
            "not in the trace{}",
            text::did_you_mean(name, outputs())
        )
    }
}

impl<'a> Output<'a> {
    pub fn name(&self) -> &'a str {
        let key = self.tensor.key();
        key.strip_prefix("outputs.").unwrap_or(key)
    }

    pub fn values(&self) -> Result<&'a Tensor> {
        let entry = self.tensor.entry;
        self.recording
            .source
            .admit([(&*entry.key, &entry.tensor)])?;
        Ok(&entry.tensor)
    }

    pub fn noise(&self) -> Option<f64> {
        self.about()?
            .noise
            .filter(|noise| (0.0..1.0).contains(noise))
    }

    pub fn sketches(&self) -> impl Iterator<Item = Sketch<'a>> {
        let Recording {
            source,
            about,
            sketches,
        } = self.recording;
        let rows = self.about().map_or(&[][..], |output| &output.sketches);
        let read = || {
            source
                .tensor("sketches")
                .and_then(|table| table.to_f32())
                .unwrap_or_default()
        };
        rows.iter().filter_map(move |&row| {
            let [mistake, norm, samples @ ..] = sketches
                .get_or_init(read)
                .chunks_exact(SAMPLES + 2)
                .nth(row)?
            else {
                return None;
            };
            Some(Sketch {
                mistake: about.mistakes.get(*mistake as usize)?,
                norm: f64::from(*norm),
                samples,
            })
        })
    }

    /// The inputs and outputs that were recorded before it, the latest first, with their names.
    pub fn earlier(&self) -> impl Iterator<Item = (&'a str, &'a Tensor)> {
        let table = &self.recording.source.table;
        let before = &table.entries[..table.position(self.tensor.key()).unwrap_or(0)];
        before
            .iter()
            .rev()
            .filter_map(|entry| Some((entry.key.split_once('.')?.1, &entry.tensor)))
    }

    fn about(&self) -> Option<&'a AboutOutput> {
        self.recording.about.outputs.get(self.name())
    }
}
