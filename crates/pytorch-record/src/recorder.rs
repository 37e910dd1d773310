//! The way in.

use std::path::{Path, PathBuf};

use crate::args::LoadArgs;
use crate::debug::key_table;
use crate::error::Result;
use crate::format;
use crate::record::Record;
use crate::report::page::Output;

const DEBUG_VARIABLE: &str = "PYTORCH_RECORD_DEBUG";

/// Opens checkpoints.
#[derive(Debug, Clone, Copy, Default)]
pub struct PyTorchFileRecorder;

impl PyTorchFileRecorder {
    /// Reads a source's headers and applies the rules. It takes [`LoadArgs`] or a bare path, and reads no tensor data.
    pub fn load(args: impl Into<LoadArgs>) -> Result<Record> {
        let mut args = args.into();
        let level = std::env::var(DEBUG_VARIABLE).unwrap_or_default();
        if !matches!(level.trim(), "" | "0" | "false") {
            args.debug.get_or_insert_with(Output::stderr);
        }
        let (record, outcome) = Record::open(args)?;
        record.debug_print(|| key_table::page(&record, level.trim() == "2"));
        key_table::log_rules(&record);
        outcome.map(|()| record)
    }

    /// The path of a file in a model's folder or Hub repository, without opening or downloading its weights. Use it
    /// where the rules depend on `config.json`; [`Record::file`] does the same for a source that is open.
    pub fn file(folder: impl AsRef<Path>, name: &str) -> Result<PathBuf> {
        let folder = folder.as_ref();
        format::file_in_folder(folder, name).map_err(|error| error.within(folder.display()))
    }
}
