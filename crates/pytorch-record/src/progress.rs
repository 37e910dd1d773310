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

    /// Without the caller's function, a bar is drawn on a terminal.
    pub fn for_download(progress: Option<&Progress>, total: u64) -> Self {
        Self::new(&progress.cloned().unwrap_or_else(terminal_bar), total)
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

/// For a step of some larger work, with so much before it and after it.
pub fn between(overall: &Progress, before: u64, after: u64) -> Progress {
    let overall = overall.clone();
    Arc::new(move |done, total| overall(before + done, before + total + after))
}

/// It clears itself when dropped.
#[cfg(feature = "hub")]
fn terminal_bar() -> Progress {
    use indicatif::{ProgressBar, ProgressStyle};
    let style = ProgressStyle::with_template("downloading {wide_bar} {bytes}/{total_bytes} {eta}")
        .expect("a valid template");
    let bar = ProgressBar::no_length().with_style(style);
    Arc::new(move |done, total| {
        if bar.length().is_none() {
            bar.set_length(total);
        }
        bar.set_position(done);
        ControlFlow::Continue(())
    })
}

#[cfg(not(feature = "hub"))]
use unheard as terminal_bar;

/// For work that is too short to tell of.
pub fn unheard() -> Progress {
    Arc::new(|_, _| ControlFlow::Continue(()))
}
