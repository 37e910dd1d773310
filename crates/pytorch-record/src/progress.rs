//! Telling a caller how far a read or a download has come.

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use crate::error::{Result, bail};
use crate::sync::lock;

/// Is told the work done and the total, and may ask to stop.
pub type Progress = Arc<dyn Fn(u64, u64) -> ControlFlow<()> + Send + Sync>;

/// Adds up what several threads have done. The caller hears of it one call at a time, in order.
pub struct Meter {
    progress: Progress,
    total: u64,
    /// `None` once the caller has asked to stop.
    done: Mutex<Option<u64>>,
}

impl Meter {
    pub fn new(progress: &Progress, total: u64) -> Self {
        Self {
            progress: progress.clone(),
            total,
            done: Mutex::new(Some(0)),
        }
    }

    pub fn add(&self, work: u64) -> Result<()> {
        let mut done = lock(&self.done);
        *done = done
            .map(|before| self.total.min(before + work))
            .filter(|&done| (self.progress)(done, self.total).is_continue());
        if done.is_none() {
            bail!(Interrupted, "interrupted");
        }
        Ok(())
    }
}
