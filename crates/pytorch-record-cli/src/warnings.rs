//! Shows the library's warnings, such as that a cached commit serves or that a value was left out.

use std::io::Write;

use log::{Level, LevelFilter, Log, Metadata, Record};

struct Warnings;

pub fn show() {
    if log::set_logger(&Warnings).is_ok() {
        log::set_max_level(LevelFilter::Warn);
    }
}

impl Log for Warnings {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= Level::Warn
            && [
                "pytorch_record::hub",
                "pytorch_record::open",
                "pytorch_record::save",
            ]
            .contains(&metadata.target())
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            writeln!(
                anstream::stderr(),
                "\x1b[1;33mwarning:\x1b[0m {}",
                record.args()
            )
            .ok();
        }
    }

    fn flush(&self) {}
}
