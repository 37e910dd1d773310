//! The public handle to an opened checkpoint. Each method hands over to the part that does the
//! work.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

#[cfg(feature = "burn")]
use burn::module::Module;
#[cfg(feature = "candle")]
use candle_core::{DType, Device, Tensor};
#[cfg(feature = "candle")]
use candle_nn::{VarBuilder, VarMap};

use crate::debug::diff::{Diff, Tolerances};
use crate::debug::inspect::Inspection;
use crate::debug::key_table::{self, RuleCount, Trail};
use crate::error::{Result, error};
use crate::opened::{Opened, RecordTensor};
use crate::plan::Target;
use crate::report::Report;
use crate::rewrite::compile_regex;
use crate::save::{self, SaveArgs, Saved};
use crate::write::Format;

/// A checkpoint's tensors under their final keys. It holds descriptions only: values are read when
/// a model, a file or a printer asks for them.
///
/// [`PyTorchFileRecorder::load`](crate::PyTorchFileRecorder::load) makes one.
pub struct Record(pub(crate) Arc<Opened>);

impl Record {
    /// Fills every parameter of a Burn module, or fails without having changed it or its clones.
    ///
    /// No random initializer runs, and ids and gradient settings stay. Floats take the device's
    /// float type unless [`with_float_dtype`](crate::LoadArgs::with_float_dtype) was set.
    ///
    /// ```no_run
    /// # fn run(device: burn::tensor::Device) -> pytorch_record::Result<()> {
    /// let model = burn::nn::LinearConfig::new(4, 6).init(&device);
    /// let model = pytorch_record::PyTorchFileRecorder::load("linear.pt")?.load_into(model)?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Misfit`](crate::ErrorKind::Misfit), with the [report](crate::Error::report) that
    /// [`check`](Self::check) gives, before any weight is read. After that, a damaged file, a value
    /// that does not fit its dtype, or a device that fails.
    #[cfg(feature = "burn")]
    pub fn load_into<M: Module>(&self, module: M) -> Result<M> {
        crate::burn::load(&self.0, module, None)
    }

    /// Checks the record against a Burn module, without loading or downloading it.
    #[cfg(feature = "burn")]
    pub fn check<M: Module>(&self, module: &M) -> Report {
        crate::burn::check(&self.0, module)
    }

    /// Builds a Candle model from a `VarBuilder` over the record.
    ///
    /// `build` is called more than once: first with stand-in tensors, to find out all that it wants
    /// and which of its requests are probes, and last with the weights.
    ///
    /// ```no_run
    /// use candle_core::{DType, Device};
    ///
    /// let record = pytorch_record::PyTorchFileRecorder::load("linear.pt")?;
    /// let model = record.candle_model(DType::F32, &Device::Cpu, |vb| candle_nn::linear(4, 6, vb))?;
    /// # Ok::<(), pytorch_record::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Misfit`](crate::ErrorKind::Misfit), with a [report](crate::Error::report) of every fault,
    /// before any weight is read. [`Model`](crate::ErrorKind::Model) for an error of the builder's
    /// own. Otherwise a damaged file, a value that does not fit its dtype, or a device that fails.
    #[cfg(feature = "candle")]
    pub fn candle_model<T>(
        &self,
        dtype: DType,
        device: &Device,
        build: impl FnMut(VarBuilder<'static>) -> candle_core::Result<T>,
    ) -> Result<T> {
        crate::candle::build_model(&self.0, dtype, device, build)
    }

    /// Sets every variable of a `VarMap`, or fails without having changed one. Each keeps its dtype
    /// and device.
    ///
    /// ```no_run
    /// use candle_core::{DType, Device};
    /// use candle_nn::{VarBuilder, VarMap};
    ///
    /// let varmap = VarMap::new();
    /// let model = candle_nn::linear(4, 6, VarBuilder::from_varmap(&varmap, DType::F32, &Device::Cpu))?;
    /// pytorch_record::PyTorchFileRecorder::load("linear.pt")?.load_varmap(&varmap)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`candle_model`](Self::candle_model).
    #[cfg(feature = "candle")]
    pub fn load_varmap(&self, varmap: &VarMap) -> Result<()> {
        crate::candle::load_varmap(&self.0, varmap)
    }

    /// Reads every tensor. Floats become `dtype`; signed integers become `I64`, since Candle
    /// indexes with nothing narrower; booleans become `U8`.
    ///
    /// # Errors
    ///
    /// If a tensor cannot be read or cast, or the device fails.
    #[cfg(feature = "candle")]
    pub fn candle_tensors(
        &self,
        dtype: DType,
        device: &Device,
    ) -> Result<std::collections::HashMap<String, Tensor>> {
        crate::candle::all_tensors(&self.0, dtype, device)
    }

    /// The branch or shared prefix, such as `state_dict.module`, that the last successful load into
    /// a model took its tensors from. `None` if the keys fitted as they are.
    pub fn unwrapped(&self) -> Option<String> {
        self.0.unwrapped()
    }

    /// The tensors, in the file's order.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = RecordTensor<'_>> {
        self.0.tensors()
    }

    /// The tensor under a key. The error for an unknown key names near matches.
    pub fn tensor(&self, key: &str) -> Result<RecordTensor<'_>> {
        self.0.tensor(key)
    }

    /// The tensors whose keys match a regex. It is an error if there are none.
    pub fn tensors_matching(&self, pattern: &str) -> Result<Vec<RecordTensor<'_>>> {
        let regex = compile_regex(pattern)?;
        let found: Vec<_> = self
            .tensors()
            .filter(|tensor| regex.is_match(tensor.key()))
            .collect();
        if found.is_empty() {
            Err(self.0.absent(pattern))
        } else {
            Ok(found)
        }
    }

    /// Deserializes a value that was saved beside the weights.
    ///
    /// The dotted path starts at the file's root whatever the top-level key, and an empty one gives
    /// everything. Objects appear as maps of their attributes, and scalar tensors as numbers; other
    /// tensors are left out.
    ///
    /// ```no_run
    /// let record = pytorch_record::PyTorchFileRecorder::load("last.ckpt")?;
    /// let rate: f64 = record.value("hyper_parameters.lr")?;
    /// # Ok::<(), pytorch_record::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If there is no such value, which lists those that there are, or if it does not fit `T`.
    pub fn value<T: serde::de::DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.0.value(path)
    }

    /// The path of a file beside the weights, such as `config.json`. For a source on a server it is
    /// downloaded, and for the Hub from the same commit.
    pub fn file(&self, name: &str) -> Result<PathBuf> {
        let folder = self
            .0
            .folder
            .as_ref()
            .ok_or_else(|| error!(Usage, "they have no folder"));
        let path = folder.and_then(|folder| folder.path(name));
        path.map_err(|error| self.0.error(error.within(name)))
    }

    /// Writes the record's tensors, after its rules, in bounded memory. It takes [`SaveArgs`] or a
    /// bare path, which chooses the format. They keep their dtypes unless
    /// [`with_float_dtype`](crate::LoadArgs::with_float_dtype) was set.
    ///
    /// ```no_run
    /// pytorch_record::PyTorchFileRecorder::load("model.pt")?.save("model.safetensors")?;
    /// # Ok::<(), pytorch_record::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If a tensor cannot be read or cast, or the path cannot be written or is a file of another
    /// kind. An old output then stays as it was.
    pub fn save(&self, args: impl Into<SaveArgs>) -> Result<Saved> {
        let args = args.into();
        save::record::save(&self.0, args.format()?, &args)
    }

    /// [`save`](Self::save) as safetensors, whatever the path's ending.
    pub fn save_safetensors(&self, path: impl AsRef<Path>) -> Result<()> {
        save::record::save(&self.0, Format::Safetensors, &SaveArgs::new(path)).map(drop)
    }

    /// Writes a Burn module's current values under the source's keys and in its layouts, so that
    /// PyTorch loads them strictly. What the module does not use is copied from the source.
    ///
    /// ```no_run
    /// # fn run(model: burn::nn::Linear, train: fn(burn::nn::Linear) -> burn::nn::Linear) -> pytorch_record::Result<()> {
    /// let record = pytorch_record::PyTorchFileRecorder::load("base/")?;
    /// let model = train(record.load_into(model)?);
    /// println!("{}", record.save_from(&model, "tuned/")?);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Misfit`](crate::ErrorKind::Misfit) if the record would not load into the module.
    /// [`Usage`](crate::ErrorKind::Usage) for what cannot be undone, such as one rank's share. Both
    /// come before anything is written. Otherwise as for [`save`](Self::save).
    #[cfg(feature = "burn")]
    pub fn save_from<M: Module>(&self, module: &M, args: impl Into<SaveArgs>) -> Result<Saved> {
        crate::burn::save(Some(&self.0), module, &args.into())
    }

    /// Writes a `VarMap`'s current values under the source's keys and in its layouts, so that
    /// PyTorch loads them strictly. What it does not use is copied from the source.
    ///
    /// # Errors
    ///
    /// If [`load_varmap`](Self::load_varmap) would fail, if a rule cannot be undone, or as for
    /// [`save`](Self::save).
    #[cfg(feature = "candle")]
    pub fn save_from_varmap(&self, varmap: &VarMap, args: impl Into<SaveArgs>) -> Result<Saved> {
        crate::candle::save_varmap(&self.0, varmap, &args.into())
    }

    /// Checks the record against another checkpoint's keys and shapes, as if that were the model.
    /// Where they do not fit, tensors that hold the same values are paired for certain, unless
    /// that would take a download.
    pub fn check_against(&self, other: &Self) -> Report {
        let target = Target::of_file(&other.0.name, &other.0.table, &self.0.table);
        let is_at_hand = |record: &Self| {
            !record
                .0
                .table
                .entries
                .iter()
                .any(|entry| entry.tensor.is_remote())
        };
        let twin = (is_at_hand(self) && is_at_hand(other)).then_some(&*other.0.table);
        self.0.report(&target, &self.0.plan(&target), twin)
    }

    /// Compares this record, A, with `other`, B, in bounded memory. NaN equals NaN.
    pub fn diff(&self, other: &Self, tolerances: Tolerances) -> Result<Diff> {
        Diff::of(&self.0, &other.0, tolerances)
    }

    /// For the generator: [`diff`](Self::diff), by a few values of each tensor that lies on a server.
    #[doc(hidden)]
    pub fn diff_without_download(&self, other: &Self, tolerances: Tolerances) -> Result<Diff> {
        Diff::without_download(&self.0, &other.0, tolerances)
    }

    /// Lists the record. With `stats`, it reads every tensor to summarize it, in bounded memory.
    pub fn inspect(&self, stats: bool) -> Result<Inspection> {
        Inspection::of(&self.0, stats)
    }

    /// The classes and settings of the model, if the source is a trace or a model that was pickled
    /// whole.
    pub fn modules(&self) -> Result<Vec<crate::RecordedModule>> {
        match crate::debug::trace::About::of(&self.0)? {
            Some(about) => Ok(about.modules),
            None => self.0.values.modules().map_err(|error| self.0.error(error)),
        }
    }

    /// What became of each of the source's tensors, in the file's order.
    pub fn trails(&self) -> Vec<Trail> {
        key_table::trails(&self.0)
    }

    /// How many keys each rule changed.
    pub fn rule_counts(&self) -> Vec<RuleCount> {
        key_table::rule_counts(&self.0)
    }
}

impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
