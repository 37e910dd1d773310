//! The threads that drive connections, and how long to wait for one.

use std::env;
use std::sync::LazyLock;
use std::thread;
use std::time::Duration;

use tokio::runtime::{Builder, Handle, Runtime};

use crate::error::{Result, error};

pub const TIMEOUT_VARIABLE: &str = "PYTORCH_RECORD_TIMEOUT";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// Enough to decrypt what a fast network delivers.
const MOST_THREADS: usize = 8;

static RUNTIME: LazyLock<Result<Runtime>> = LazyLock::new(|| {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let runtime = Builder::new_multi_thread()
        .worker_threads(cores.min(MOST_THREADS))
        .enable_all()
        .build();
    runtime.map_err(no_thread)
});

/// Runs a future to its end, on this thread if that may block.
pub fn block_on<T: Send>(future: impl Future<Output = T> + Send) -> Result<T> {
    let runtime = RUNTIME.as_ref().map_err(Clone::clone)?;
    if Handle::try_current().is_err() {
        return Ok(runtime.block_on(future));
    }
    // Tokio panics on a thread of the caller's own runtime.
    thread::scope(|scope| {
        let worker = thread::Builder::new().spawn_scoped(scope, || runtime.block_on(future));
        let outcome = worker.map_err(no_thread)?.join();
        Ok(outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

/// The seconds that a variable gives, or ten.
pub fn timeout(variable: &str) -> Duration {
    let seconds = env::var(variable)
        .ok()
        .and_then(|text| text.trim().parse::<u32>().ok());
    match seconds {
        None | Some(0) => DEFAULT_TIMEOUT,
        Some(seconds) => Duration::from_secs(seconds.into()),
    }
}

fn no_thread(cause: std::io::Error) -> crate::Error {
    error!(Io, "cannot start a thread for the network: {cause}").caused_by(cause)
}
