//! Opening and reading a folder: quantized weights with their config, or the files of ranks.

#![no_main]

mod exercise;

/// Each file is a line with its name, then its bytes, then this.
const END_OF_FILE: &[u8] = b"\n--end of file--\n";

libfuzzer_sys::fuzz_target!(|files: &[u8]| {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let is_plain = |name: &&str| {
        name.bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
    };
    for file in bstr::ByteSlice::split_str(files, END_OF_FILE).take(16) {
        if let Some((name, bytes)) = bstr::ByteSlice::split_once_str(file, "\n")
            && let Some(name) = str::from_utf8(name).ok().filter(is_plain)
        {
            std::fs::write(folder.path().join(name), bytes).ok();
        }
    }
    exercise::exercise(folder.path().into());
});
