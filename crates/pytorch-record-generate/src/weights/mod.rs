//! Works out how the port loads a checkpoint: first to the exported model's keys, then to its fields.

mod rules;

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::path::{Path, PathBuf};

use pytorch_record::{
    ErrorKind, Fault, FaultKind, LoadArgs, PyTorchFileRecorder, Record, Report, Tolerances,
};
pub use rules::Loading;

use crate::GenerateArgs;
use crate::archive::constants::elements;
use crate::clean;
use crate::error::{Result, bail, error, printable};
use crate::graph::{Graph, Role, State};

/// The archive's own weights.
pub struct Exported {
    path: PathBuf,
    /// Of tied weights, only the first.
    record: Record,
    /// Parameters that are never trained.
    fixed: HashSet<String>,
}

/// How a source's tensors get the exported model's keys.
pub struct Mapping {
    pub source: PathBuf,
    /// Builder calls.
    pub rules: Vec<String>,
    /// Each tensor of the source that is no copy of another.
    pub tensors: Vec<Mapped>,
}

pub struct Mapped {
    /// As the file spells it.
    pub key: String,
    /// In the exported model, if that has it.
    pub parameter: Option<String>,
}

pub struct Fit {
    pub checkpoint: Mapping,
    /// For the archive, if the traces were recorded with other values than the checkpoint's.
    pub own: Option<Mapping>,
}

/// A source with rules, and how it fits the exported model.
struct Attempt {
    record: Record,
    report: Report,
}

impl Exported {
    /// Makes the graph read each tied weight under its first name, which is the one that checkpoints hold.
    pub fn open(path: &Path, fixed: HashSet<String>, graph: &mut Graph) -> Result<Self> {
        let states: HashMap<_, _> = graph
            .state
            .iter()
            .filter(|state| state.role != Role::Constant)
            .map(|state| (state.key.as_str(), state.id))
            .collect();
        let (mut ties, mut left_out) = (HashMap::new(), Vec::new());
        for tensor in PyTorchFileRecorder::load(path)?.inspect(false)?.tensors {
            let first = tensor.alias_of.and_then(|first| states.get(first.as_str()));
            match (states.get(tensor.tensor.key.as_str()), first) {
                (Some(_), None) => continue,
                (Some(&alias), Some(&first)) => ties.extend([(alias, first)]),
                (None, _) => {}
            }
            left_out.push(tensor.tensor.key);
        }
        clean::replace(graph, &ties);
        let args = left_out.iter().fold(LoadArgs::new(path), |args, key| {
            args.with_drop(format!("^{}$", regex::escape(key)))
        });
        Ok(Self {
            path: path.into(),
            fixed,
            record: PyTorchFileRecorder::load(args)?,
        })
    }

    /// Buffers that the checkpoint lacks are carried by the graph from then on.
    pub fn fit(
        &self,
        args: &GenerateArgs,
        graph: &mut Graph,
        has_traces: bool,
        notes: &mut Vec<String>,
    ) -> Result<Fit> {
        let Some(source) = &args.weights else {
            return Ok(Fit {
                checkpoint: self.own_mapping(),
                own: None,
            });
        };
        let given = args
            .rules
            .iter()
            .fold(LoadArgs::new(source), LoadArgs::with_rules_file);
        let first = self.attempt(
            args.top_level_key
                .iter()
                .fold(given, LoadArgs::with_top_level_key),
        )?;
        let given_rules = first.report.rules.len();
        let misfit = first.report.to_string();
        let Attempt { record, report } = if first.report.fits() {
            first
        } else {
            self.with_suggestions(source, &first.report)?
        };

        let needed: HashMap<_, _> = graph
            .state
            .iter()
            .map(|state| (state.key.clone(), state.role))
            .collect();

        let unused: Vec<_> = report
            .faults
            .iter()
            .filter(|fault| fault.kind == FaultKind::Unused)
            .filter_map(|fault| fault.found.as_ref())
            .collect();
        let has_guessed = report.rules.len() > given_rules;
        let is_same = (has_traces || has_guessed || !report.fits())
            && self.has_values_of(&record, &report, graph)?;
        let can_do_without = |key: &String| match needed.get(key) {
            None => true,
            Some(Role::Parameter) => self.fixed.contains(key) && is_same,
            // Statistics are learnt, so another model's will not do.
            Some(_) => is_same || !key.contains("running_"),
        };
        // Equal values prove that nothing which is left over was meant for the model.
        let is_harmless = |fault: &Fault| match fault.kind {
            FaultKind::Missing => fault
                .expected
                .as_ref()
                .is_some_and(|expected| can_do_without(&expected.key)),
            FaultKind::Unused => is_same,
            _ => false,
        };
        let leaves_some_out = report
            .rules
            .iter()
            .skip(given_rules)
            .any(|rule| rule.starts_with(".with_allow_") || rule.starts_with(".with_drop"));
        if !report.faults.iter().all(is_harmless) || (leaves_some_out && !is_same) {
            bail!(
                "{misfit}\nPut what is meant in a rules file, and pass it with --rules. `pytorch-record check --write-rules` starts one."
            );
        }
        if has_guessed && !is_same {
            notes.push(
                "The rules in src/lib.rs come from names and shapes alone, so read them.".into(),
            );
        }
        let missing: HashSet<_> = report
            .faults
            .iter()
            .filter_map(|fault| Some(&fault.expected.as_ref()?.key))
            .collect();
        for state in graph
            .state
            .iter_mut()
            .filter(|state| missing.contains(&state.key))
        {
            notes.push(format!(
                "The checkpoint lacks {}, so the port carries the archive's.",
                printable(&state.key)
            ));
            state.carried = Some(elements(self.record.tensor(&state.key)?)?);
        }
        let filled = report.filled.iter().filter_map(|filled| {
            Some(Mapped {
                key: filled.key.clone()?,
                parameter: Some(filled.parameter.key.clone()),
            })
        });
        let left_over = unused.iter().map(|found| Mapped {
            key: found.key.clone(),
            parameter: None,
        });
        let checkpoint = Mapping {
            source: without_secrets(source, &report, notes),
            rules: report.rules.clone(),
            tensors: filled.chain(left_over).collect(),
        };
        Ok(Fit {
            checkpoint,
            own: (has_traces && !is_same).then(|| self.own_mapping()),
        })
    }

    fn own_mapping(&self) -> Mapping {
        let tensors = self.record.tensors().map(|tensor| Mapped {
            key: tensor.key().into(),
            parameter: Some(tensor.key().into()),
        });
        Mapping {
            source: self.path.clone(),
            rules: Vec::new(),
            tensors: tensors.collect(),
        }
    }

    /// What a load would unwrap on its own is spelt out, since rules for the fields may follow.
    fn attempt(&self, args: LoadArgs) -> Result<Attempt> {
        let open = |args| {
            let record = PyTorchFileRecorder::load(args)?;
            let report = record.check_against(&self.record);
            if let Some(failure) = &report.failure {
                bail!("{failure}");
            }
            Ok(Attempt { record, report })
        };
        let plain: Result<_> = open(args.clone());
        let plain = plain?;
        match plain
            .report
            .unwrapped
            .as_deref()
            .map(|branch| branch.trim_end_matches('.'))
        {
            None => Ok(plain),
            Some(branch) if plain.report.rules.is_empty() => open(args.with_top_level_key(branch)),
            Some(branch) => open(args.with_key_remap(format!(r"^{}\.", regex::escape(branch)), "")),
        }
    }

    fn with_suggestions(&self, source: &Path, report: &Report) -> Result<Attempt> {
        let unwritable = |cause| error!("cannot write a temporary file: {cause}");
        let mut rules = tempfile::NamedTempFile::new().map_err(unwritable)?;
        rules
            .write_all(report.rules_file.as_bytes())
            .map_err(unwritable)?;
        self.attempt(LoadArgs::new(source).with_rules_file(rules.path()))
    }

    /// Whether each tensor that the graph reads, and that the record has, holds the archive's values.
    fn has_values_of(&self, record: &Record, report: &Report, graph: &Graph) -> Result<bool> {
        let exactly = Tolerances {
            relative: Some(0.0),
            absolute: Some(0.0),
        };
        let diff = match record.diff_without_download(&self.record, exactly) {
            Ok(diff) => diff,
            Err(error)
                if [ErrorKind::Hub, ErrorKind::Network, ErrorKind::Damaged]
                    .contains(&error.kind()) =>
            {
                return Err(error.into());
            }
            Err(_) => return Ok(false),
        };
        let read: HashSet<_> = graph.state.iter().map(|State { key, .. }| key).collect();
        let compared = diff.differences.iter().filter(|difference| {
            difference.a.is_some()
                && difference
                    .b
                    .as_ref()
                    .is_some_and(|own| read.contains(&own.key))
        });
        let (agreeing, differing): (Vec<_>, Vec<_>) =
            compared.partition(|difference| difference.compared > 0 && difference.outside == 0);
        Ok(differing.is_empty() && 2 * (diff.same + agreeing.len()) > report.filled.len())
    }
}

/// A report names an address without its login and its query, which must not get into code.
fn without_secrets(source: &Path, report: &Report, notes: &mut Vec<String>) -> PathBuf {
    if source.exists() || source.to_string_lossy() == report.source {
        return source.into();
    }
    notes.push("WEIGHTS in src/lib.rs lacks the address's login and query, which may be secret. Pass the whole address to `load`.".into());
    report.source.clone().into()
}
