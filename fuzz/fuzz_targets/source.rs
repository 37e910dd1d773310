//! Opening and reading a file of any kind.

#![no_main]

mod exercise;

libfuzzer_sys::fuzz_target!(|source: &[u8]| {
    exercise::exercise(pytorch_record::LoadArgs::from_bytes(source.to_vec()));
});
