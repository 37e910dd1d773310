//! Writes a readable Burn crate from an exported PyTorch model. It depends on neither framework.
//!
//! ```no_run
//! use pytorch_record_generate::{GenerateArgs, generate};
//!
//! let args = GenerateArgs {
//!     weights: Some("hf://google-bert/bert-base-uncased".into()),
//!     ..GenerateArgs::new("bert.pt2", "bert")
//! };
//! println!("{}", generate(&args)?);
//! # Ok::<(), pytorch_record_generate::Error>(())
//! ```

#![warn(missing_docs)]

mod archive;
mod body;
mod clean;
mod code;
mod constants;
mod error;
mod graph;
mod guards;
mod interface;
mod lower;
mod model;
mod names;
mod package;
mod port;
mod print;
mod runtime;
mod settings;
mod skeleton;
mod weights;

use std::fmt;
use std::path::PathBuf;

pub use error::{Error, Result};

use self::archive::Archive;
use self::error::printable;

/// What to generate, and where.
#[derive(Debug, Clone, Default)]
pub struct GenerateArgs {
    /// What `torch.export.save` wrote. Any other checkpoint gives the structs without a `forward`.
    pub model: PathBuf,
    /// The crate's folder, after which it is named.
    pub out: PathBuf,
    /// The checkpoint that the port is to load. By default it is `model`.
    pub weights: Option<PathBuf>,
    /// The branch of the checkpoint that holds the weights.
    pub top_level_key: Option<String>,
    /// Rules files for what cannot be worked out.
    pub rules: Vec<PathBuf>,
    /// Traces to test against, by default those that `export` wrote beside `model`. Without a
    /// graph, the first tells the modules' classes and settings.
    pub traces: Vec<PathBuf>,
    /// A folder or a git URL of this library. By default it is where the command came from.
    pub library: Option<String>,
    /// Whether an operation that cannot be ported becomes a `todo!`, rather than an error.
    pub allow_todo: bool,
    /// Whether files in `out` may be replaced.
    pub overwrite: bool,
}

/// What was written. It displays as a summary for the user.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Generated {
    /// The crate's folder.
    pub out: PathBuf,
    /// The struct of the whole model.
    pub root: String,
    /// How many structs there are.
    pub structs: usize,
    /// The lines under `src/model`.
    pub model_lines: usize,
    /// What the user should know.
    pub notes: Vec<String>,
}

impl GenerateArgs {
    /// With the defaults for all else.
    pub fn new(model: impl Into<PathBuf>, out: impl Into<PathBuf>) -> Self {
        Self {
            model: model.into(),
            out: out.into(),
            ..Self::default()
        }
    }
}

/// Writes the crate.
///
/// # Errors
///
/// If the model cannot be read, has operations that cannot be ported, or does not fit the weights,
/// or if a file would be overwritten. Nothing has then been written.
pub fn generate(args: &GenerateArgs) -> Result<Generated> {
    if args.model.to_string_lossy().contains("://") {
        error::bail!(
            "the model to port must be a file on this machine; only its weights may be on a server"
        );
    }
    let package = match Archive::open(&args.model) {
        Some(archive) => port::package(archive, args)?,
        None => skeleton::package(args)?,
    };
    package.write(args)
}

impl fmt::Display for Generated {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let out = printable(&self.out.to_string_lossy());
        let structs = if self.structs == 1 {
            "struct"
        } else {
            "structs"
        };
        writeln!(
            f,
            "{out}: {} in {} lines, with {} {structs}",
            self.root, self.model_lines, self.structs
        )?;
        for note in &self.notes {
            writeln!(f, "{note}")?;
        }
        write!(f, "Next, run `cargo test` in {out}.")
    }
}
