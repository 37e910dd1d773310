//! The library, end to end, against values that PyTorch wrote.

mod adapters;
mod buckets;
mod burn_layers;
mod burn_models;
mod candle;
mod candle_families;
mod casts;
mod chains;
mod checker;
mod containers;
mod damage;
mod debug_print;
mod errors;
mod folders;
mod formats;
mod fp8;
mod generated;
mod hub;
mod namesakes;
mod planted_faults;
mod printer;
mod progress;
mod properties;
mod quantized;
mod ranks;
mod rivals;
mod rules;
mod saving;
mod suggestions;
mod traces;
mod web;
mod writers;

use std::io::Write;
use std::sync::{Arc, Mutex};

use pytorch_record::Output;

/// What `print` sends to an output.
fn captured(print: impl FnOnce(Output)) -> String {
    struct Shared(Arc<Mutex<Vec<u8>>>);

    impl Write for Shared {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            self.0.lock().unwrap().write(bytes)
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    let bytes = Arc::default();
    print(Output::writer(Shared(Arc::clone(&bytes))));
    String::from_utf8(bytes.lock().unwrap().clone()).unwrap()
}

/// A fixture from memory, so that messages hold no path.
fn in_memory(path: &str) -> pytorch_record::LoadArgs {
    pytorch_record::LoadArgs::from_bytes(
        std::fs::read(pytorch_record_tests::fixture(path)).unwrap(),
    )
}
