//! An opened checkpoint.

use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use crate::args::{LoadArgs, RuleSource};
use crate::error::{Error, Result, bail, error};
use crate::format::values::Query;
use crate::format::{Folder, Stored, Values};
use crate::read::stats::{Stats, summarize};
use crate::read::stream::Progress;
use crate::read::{Buffer, Reader, Request};
use crate::report::page::{Cell, Output, Page};
use crate::rewrite::{Adapter, Compiled, Entry, Fp8, Remapper, RulesFile, Table};
use crate::save::Inputs;
use crate::tensor::{DType, Tensor};
use crate::{limits, text};

/// A checkpoint's tensors under their final keys. It holds descriptions only: values are read when a model, a file or a
/// printer asks for them.
pub struct Record {
    pub(crate) name: String,
    pub(crate) format: String,
    pub(crate) size: u64,
    pub(crate) remapper: Remapper,
    pub(crate) table: Table,
    pub(crate) values: Values,
    pub(crate) float_dtype: Option<DType>,
    pub(crate) progress: Option<Progress>,
    pub(crate) debug: Option<Output>,
    folder: Option<Arc<dyn Folder>>,
    pub(crate) inputs: Inputs,
}

/// One tensor of a [`Record`].
#[derive(Clone, Copy)]
pub struct RecordTensor<'a> {
    pub(crate) record: &'a Record,
    pub(crate) entry: &'a Entry,
}

/// A key with its shape and dtype.
#[derive(Debug, Clone, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct TensorInfo {
    /// The tensor's key, or a parameter's path.
    pub key: String,
    /// Its shape.
    pub shape: Vec<usize>,
    /// Its dtype.
    pub dtype: DType,
}

impl Record {
    /// Opens the source and applies the rules. A failed rule still gives the record as far as it got, to be printed.
    pub(crate) fn open(args: LoadArgs) -> Result<(Self, Result<()>)> {
        let (mut rules, mut top_level_key) = (Vec::new(), args.top_level_key);
        for source in args.rules {
            match source {
                RuleSource::Rule(rule) => rules.push(rule),
                RuleSource::File(path) => {
                    let file = RulesFile::read(&path)?;
                    rules.extend(file.rules);
                    top_level_key = top_level_key.or(file.top_level_key);
                }
            }
        }
        let (rules, compiled) = match Compiled::all(rules) {
            Ok(rules) => (rules, Ok(())),
            Err(error) if args.debug.is_some() => (Vec::new(), Err(error)),
            Err(error) => return Err(error),
        };
        if let Some(dtype) = args
            .float_dtype
            .filter(|dtype| !dtype.is_float() || dtype.is_float8())
        {
            bail!(
                Usage,
                "the float dtype must be f16, bf16, f32 or f64, not {dtype}"
            );
        }
        let name = args.location.to_string();
        let mut checkpoint = args.location.open().map_err(|error| error.within(&name))?;
        let fp8 = Fp8::new(&checkpoint, args.keeps_fp8);
        let mut adapter = None;
        let mut other_inputs = Vec::new();
        if let Some(location) = args.adapter {
            let attached = Compiled::all(args.adapter_renames).and_then(|renames| {
                let opened = location.open()?;
                other_inputs.extend_from_slice(&opened.files);
                Adapter::attach(&mut checkpoint, opened, &renames)
            });
            adapter = Some(attached.map_err(|error| error.within(location))?);
        } else if !args.adapter_renames.is_empty() {
            bail!(
                Usage,
                "an adapter's keys are renamed, but there is no adapter; add with_lora (--lora)"
            );
        }
        let key = top_level_key
            .as_deref()
            .unwrap_or_default()
            .trim_end_matches('.');
        let prefix = if key.is_empty() {
            String::new()
        } else {
            format!("{key}.")
        };
        let remapper = Remapper {
            stored: checkpoint.tensors,
            branches: checkpoint.branches,
            prefix,
            rules,
            fp8,
            adapter,
            by_key: OnceLock::new(),
        };
        let (table, remapped) = remapper.run(&remapper.prefix, remapper.prefix.len());
        let outcome = compiled.and_then(|()| {
            has_tensors(&remapper)
                .and(remapped)
                .map_err(|error| error.within(&name))
        });
        let record = Self {
            name,
            format: checkpoint.format,
            size: checkpoint.size,
            remapper,
            table,
            values: checkpoint.values,
            float_dtype: args.float_dtype,
            progress: args.progress,
            debug: args.debug,
            folder: checkpoint.folder,
            inputs: Inputs {
                source: checkpoint.files,
                others: other_inputs,
            },
        };
        Ok((record, outcome))
    }

    /// The tensors, in the file's order.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = RecordTensor<'_>> {
        self.table.entries.iter().map(|entry| RecordTensor {
            record: self,
            entry,
        })
    }

    /// The tensor under a key. The error for an unknown key names near matches.
    pub fn tensor(&self, key: &str) -> Result<RecordTensor<'_>> {
        let entry = self.table.get(key).ok_or_else(|| self.absent(key))?;
        Ok(RecordTensor {
            record: self,
            entry,
        })
    }

    /// The tensors whose keys match a regex. It is an error if there are none.
    pub fn tensors_matching(&self, pattern: &str) -> Result<Vec<RecordTensor<'_>>> {
        let regex = crate::rewrite::compile_regex(pattern)?;
        let found: Vec<_> = self
            .tensors()
            .filter(|tensor| regex.is_match(tensor.key()))
            .collect();
        if found.is_empty() {
            Err(self.absent(pattern))
        } else {
            Ok(found)
        }
    }

    /// Deserializes a value that was saved beside the weights, such as `epoch` or `hyper_parameters.lr`.
    ///
    /// The dotted path starts at the file's root whatever the top-level key, and an empty one gives everything. Objects
    /// appear as maps of their attributes, and scalar tensors as numbers; other tensors are left out.
    pub fn value<T: serde::de::DeserializeOwned>(&self, path: &str) -> Result<T> {
        let plain = self
            .plain_value(path, usize::MAX, usize::MAX)
            .map_err(|error| self.error(error))?;
        serde_pickle::from_value(plain).map_err(|error| {
            self.error(error!(
                Usage,
                "the value `{path}` does not fit its Rust type: {error}"
            ))
        })
    }

    /// The path of a file beside the weights, such as `config.json`. For a Hub source it is downloaded from the same commit.
    pub fn file(&self, name: &str) -> Result<PathBuf> {
        let folder = self
            .folder
            .as_ref()
            .ok_or_else(|| error!(Usage, "they have no folder"));
        folder
            .and_then(|folder| folder.path(name))
            .map_err(|error| self.error(error.within(name)))
    }

    pub(crate) fn plain_value(
        &self,
        path: &str,
        most_entries: usize,
        most_values: usize,
    ) -> Result<serde_pickle::Value> {
        let scalars = self
            .remapper
            .own()
            .iter()
            .filter(|stored| stored.tensor.shape().is_empty());
        let scalars: foldhash::HashMap<_, _> = scalars
            .map(|stored| (&*stored.key, &stored.tensor))
            .collect();
        let find_tensor = &|key: &str| scalars.get(key).copied().cloned();
        self.values.get(Query {
            path,
            find_tensor,
            most_entries,
            most_values,
        })
    }

    fn absent(&self, key: &str) -> Error {
        self.error(error!(
            Usage,
            "no key matches `{key}`{}",
            text::did_you_mean(key, self.table.keys())
        ))
    }

    pub(crate) fn error(&self, error: Error) -> Error {
        error.within(&self.name)
    }

    /// The first stored tensor that an entry is made of.
    pub(crate) fn origin(&self, entry: &Entry) -> &Stored {
        &self.remapper.stored[entry.origins[0]]
    }

    /// Fails if a tensor is known to be unreadable, or if together they are more than this source can honestly hold.
    pub(crate) fn admit<'a>(
        &self,
        tensors: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
    ) -> Result<()> {
        let (limit, mut total) = (limits::expanded(self.size), 0u64);
        for (key, tensor) in tensors {
            total = total.saturating_add(tensor.byte_len() as u64);
            if let Some(problem) = tensor.problem() {
                return Err(problem.clone().within(key));
            }
            if total > limit {
                let [size, total, limit] = [self.size, total, limit].map(text::byte_size);
                bail!(
                    Limit,
                    "{key}: with this {:?} tensor, {size} would expand to {total}, over the limit of {limit}; drop it",
                    tensor.shape()
                );
            }
        }
        Ok(())
    }

    /// A failure to print never fails a load.
    pub(crate) fn debug_print(&self, page: impl FnOnce() -> Page) {
        if let Some(output) = &self.debug {
            output.write(&page()).ok();
        }
    }

    pub(crate) fn stats(&self, entries: &[&Entry]) -> Result<Vec<Stats>> {
        let tensors: Vec<_> = entries
            .iter()
            .map(|entry| (&*entry.key, &entry.tensor))
            .collect();
        self.admit(tensors.iter().copied())
            .and_then(|()| summarize(&tensors, self.progress.as_ref()))
            .map_err(|error| self.error(error))
    }
}

fn has_tensors(remapper: &Remapper) -> Result<()> {
    let own = remapper.own();
    if own.is_empty() {
        bail!(Unsupported, "it holds no tensors");
    }
    if own
        .iter()
        .all(|stored| stored.device.as_deref() == Some("meta"))
    {
        bail!(
            Unsupported,
            "it holds no tensor values, only shapes: it was saved from the meta device; load the weights before saving"
        );
    }
    if !remapper.prefix.is_empty() && remapper.under(&remapper.prefix).is_empty() {
        return Err(remapper.absent_branch());
    }
    Ok(())
}

impl<'a> RecordTensor<'a> {
    /// Its key after the rules.
    pub fn key(&self) -> &'a str {
        &self.entry.key
    }

    /// Its shape after the rules.
    pub fn shape(&self) -> &'a [usize] {
        self.entry.tensor.shape()
    }

    /// Its dtype after the rules.
    pub fn dtype(&self) -> DType {
        self.entry.tensor.dtype
    }

    /// The device that it was saved from, such as `cuda:0`, if the format records one.
    pub fn device(&self) -> Option<&'a str> {
        self.record.origin(self.entry).device.as_deref()
    }

    /// Reads its elements as they are: little-endian, in C order.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        Ok(self.read(self.dtype())?.bytes().into())
    }

    /// Reads its elements as `f32`, in C order.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        Ok(self.read(DType::F32)?.into_vec())
    }

    /// Reads a summary of its values, in bounded memory.
    pub fn stats(&self) -> Result<Stats> {
        Ok(self.record.stats(&[self.entry])?.remove(0))
    }

    pub(crate) fn read(&self, dtype: DType) -> Result<Buffer> {
        let Entry { key, tensor, .. } = self.entry;
        let read = || {
            self.record.admit([(&**key, tensor)])?;
            self.entry
                .check_cast(dtype)
                .map_err(|error| error.within(key))?;
            Ok(Reader::run(|reader| {
                reader.read_all(&[&Request {
                    key,
                    tensor: tensor.clone(),
                    dtype,
                }])
            })?
            .remove(0))
        };
        read().map_err(|error| self.record.error(error))
    }
}

impl TensorInfo {
    pub(crate) fn new(key: &str, tensor: &Tensor) -> Self {
        Self {
            key: key.into(),
            shape: tensor.shape().into(),
            dtype: tensor.dtype,
        }
    }

    pub(crate) fn cells(&self) -> [Cell; 3] {
        [
            (&self.key).into(),
            Cell::shape(&self.shape),
            self.dtype.into(),
        ]
    }
}

impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Record")
            .field("source", &self.name)
            .field("tensors", &self.table.entries.len())
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for RecordTensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {:?} {}", self.key(), self.shape(), self.dtype())
    }
}
