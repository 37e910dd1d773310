//! Loads PyTorch checkpoints into Burn and Candle models, without Python.
//!
//! [`PyTorchFileRecorder::load`] opens a source and applies the rules of its [`LoadArgs`]. The
//! [`Record`] that it returns fills a model, and a load that succeeds has put the right values in
//! every parameter.
//!
//! ```no_run
//! use pytorch_record::{LoadArgs, PyTorchFileRecorder};
//!
//! let args = LoadArgs::new("model.pt").with_key_remap(r"^bert\.", "").with_debug_print();
//! let record = PyTorchFileRecorder::load(args)?;
//! for tensor in record.tensors() {
//!     println!("{} {:?}", tensor.key(), tensor.shape());
//! }
//! # Ok::<(), pytorch_record::Error>(())
//! ```
//!
//! | Feature | Adds |
//! |---|---|
//! | `burn` | `Record::load_into`, `Record::check`, `Record::save_from` and `PyTorchFileRecorder::save` |
//! | `candle` | `Record::candle_model`, `Record::candle_tensors`, `Record::load_varmap` and `Record::save_from_varmap` |
//! | `cuda` | the same, with Candle's CUDA devices and the fastest way onto them |
//! | `hub` | `hf://org/name` and `https://` sources |
//! | `object-store` | those, and `s3://`, `gs://` and `az://` |
//!
//! When a port computes the wrong numbers, [`Printer`] shows any tensor and [`Trace`] finds the
//! first layer that differs from PyTorch.

#![warn(missing_docs)]
// Parts of the checker and the printer serve only the frameworks.
#![cfg_attr(
    not(all(feature = "burn", feature = "candle")),
    allow(dead_code, unused_imports)
)]

#[cfg(target_endian = "big")]
compile_error!("pytorch-record supports little-endian processors only");

mod args;
#[cfg(feature = "burn")]
mod burn;
#[cfg(feature = "candle")]
mod candle;
mod debug;
mod error;
mod format;
mod io;
mod key;
mod limits;
mod opened;
mod plan;
mod progress;
mod read;
mod record;
mod recorder;
mod report;
mod rewrite;
mod save;
mod suggest;
mod sync;
mod tensor;
mod text;
mod write;

pub use args::LoadArgs;
pub use debug::diff::{Diff, Difference, Tolerances};
pub use debug::inspect::{Inspected, Inspection};
pub use debug::key_table::{Outcome, RuleCount, Trail};
pub use debug::printer::{AnyTensor, FrameworkTensor, Printer, print_tensor};
pub use debug::trace::{Check, Scope, Trace, TraceReport};
pub use error::{Error, ErrorKind, Result};
pub use format::RecordedModule;
pub use opened::RecordTensor;
pub use plan::{Fault, FaultKind};
pub use read::compare::Worst;
pub use read::stats::Stats;
pub use record::Record;
pub use recorder::PyTorchFileRecorder;
pub use report::page::{Output, Render};
pub use report::{Filled, Ignored, Report};
pub use save::{SaveArgs, Saved};
pub use tensor::{DType, TensorInfo};
