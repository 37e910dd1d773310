//! A progress bar for long work.

use std::ops::ControlFlow;
use std::sync::OnceLock;

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use pytorch_record::LoadArgs;

/// Shorter work needs no bar.
const DELAY: Duration = Duration::from_millis(300);

/// Draws on stderr if that is a terminal, and clears itself when dropped.
pub struct Progress(ProgressBar);

impl Progress {
    pub fn new(activity: &'static str) -> Self {
        let style = ProgressStyle::with_template("{prefix} {wide_bar} {percent}% {eta}")
            .expect("a valid template");
        Self(
            ProgressBar::no_length()
                .with_style(style)
                .with_prefix(activity),
        )
    }

    pub fn watch(&self, args: LoadArgs) -> LoadArgs {
        let (bar, start) = (self.0.clone(), OnceLock::new());
        args.with_progress(move |done, total| {
            if start.get_or_init(Instant::now).elapsed() > DELAY {
                if bar.length() != Some(total) {
                    bar.set_length(total);
                }
                bar.set_position(done);
            }
            if crate::signals::must_stop() {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        })
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.0.length().is_some() {
            self.0.finish_and_clear();
        }
    }
}
