//! The pickle machine, and what turns its objects into tensors and values.

#![no_main]

mod exercise;

libfuzzer_sys::fuzz_target!(|pickle: &[u8]| {
    exercise::exercise(exercise::around_pickle(pickle));
});
