//! The way in.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::args::LoadArgs;
use crate::debug::key_table;
use crate::error::Result;
use crate::format;
use crate::opened::{self, Attempt};
use crate::record::Record;
use crate::report::page::Output;

const DEBUG_VARIABLE: &str = "PYTORCH_RECORD_DEBUG";

/// Opens checkpoints.
#[derive(Debug, Clone, Copy, Default)]
pub struct PyTorchFileRecorder;

impl PyTorchFileRecorder {
    /// Reads a source's headers and applies the rules. It takes [`LoadArgs`] or a bare path, and
    /// reads no weights.
    ///
    /// ```no_run
    /// use pytorch_record::{LoadArgs, PyTorchFileRecorder};
    ///
    /// let plain = PyTorchFileRecorder::load("model.pt")?;
    /// let renamed = PyTorchFileRecorder::load(LoadArgs::new("model.pt").with_key_remap(r"^bert\.", ""))?;
    /// # Ok::<(), pytorch_record::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the source cannot be read, is no checkpoint, is damaged or is over a limit, or if a rule
    /// is wrong. A single tensor that cannot be read fails only a later call that needs it.
    pub fn load(args: impl Into<LoadArgs>) -> Result<Record> {
        let mut args = args.into();
        let level = std::env::var(DEBUG_VARIABLE).unwrap_or_default();
        if !matches!(level.trim(), "" | "0" | "false") {
            args.options.debug.get_or_insert_with(Output::stderr);
        }
        let Attempt { source, outcome } = opened::open(args)?;
        source.debug_print(|| key_table::page(&source, level.trim() == "2"));
        key_table::log_rules(&source);
        outcome.map(|()| Record(Arc::new(source)))
    }

    /// Writes a Burn module that has no source, by torch.nn's conventions, so that it loads into
    /// its PyTorch twin. It takes [`SaveArgs`](crate::SaveArgs) or a bare path.
    ///
    /// ```no_run
    /// # fn run(model: burn::nn::Linear) -> pytorch_record::Result<()> {
    /// pytorch_record::PyTorchFileRecorder::save(&model, "model.pt")?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If a parameter's key or layout in PyTorch cannot be told, or as for [`Record::save`].
    #[cfg(feature = "burn")]
    pub fn save<M: burn::module::Module>(
        module: &M,
        args: impl Into<crate::SaveArgs>,
    ) -> Result<crate::Saved> {
        crate::burn::save(None, module, &args.into())
    }

    /// The path of a file in a model's folder, here or on a server, without opening or downloading its
    /// weights. Use it where the rules depend on `config.json`; [`Record::file`] does the same for
    /// a source that is open.
    pub fn file(folder: impl AsRef<Path>, name: &str) -> Result<PathBuf> {
        let folder = folder.as_ref();
        format::file_in_folder(folder, name).map_err(|error| error.within(format::shown(folder)))
    }
}
