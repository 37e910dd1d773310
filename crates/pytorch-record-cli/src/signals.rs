//! Stopping on Ctrl-C and its like, so that a conversion can remove its unfinished file.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

const SIGHUP: c_int = 1;
const TROUBLE: c_int = 2;

static MUST_STOP: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

pub fn must_stop() -> bool {
    MUST_STOP.load(Relaxed)
}

/// A second signal ends the process at once. A signal that the parent chose to ignore, as nohup
/// and background jobs do, stays ignored.
pub fn stop_gracefully() {
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        if !is_ignored(signal) {
            flag::register_conditional_shutdown(signal, TROUBLE, MUST_STOP.clone())
                .and_then(|_| flag::register(signal, MUST_STOP.clone()))
                .ok();
        }
    }
}

/// Only Linux tells this without `unsafe`. Elsewhere a hangup is left alone, for nohup's sake.
fn is_ignored(signal: c_int) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    match mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()) {
        Some(mask) => mask & (1 << (signal - 1)) != 0,
        None => signal == SIGHUP,
    }
}
