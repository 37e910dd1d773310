//! What both targets, and the test that replays their findings, do with a source.

use pytorch_record::{LoadArgs, Output, Printer, PyTorchFileRecorder};

/// Larger tensors are within the limits, but would only slow the search.
const MOST_ELEMENTS: usize = 1 << 14;

/// Opens, lists and reads. Errors are fine; panics, hangs and runaway memory are findings. Returns whether it opened.
pub fn exercise(source: Vec<u8>) -> bool {
    let Ok(record) = PyTorchFileRecorder::load(LoadArgs::from_bytes(source)) else { return false };
    let printer = Printer::new().with_limit(50).with_output(Output::writer(std::io::sink()));
    record.inspect(false).map(|inspection| inspection.to_string()).ok();
    for tensor in record.tensors().take(64) {
        let count: usize = tensor.shape().iter().product();
        if count <= MOST_ELEMENTS {
            assert!(tensor.to_bytes().ok().is_none_or(|bytes| bytes.len() == count * tensor.dtype().size()));
            tensor.to_f32().ok();
            tensor.stats().ok();
            printer.print(&tensor).ok();
        }
    }
    true
}

/// A torch zip of any pickle and the storages `0` to `7`. Its CRCs are off, so that none stands in the fuzzer's way.
pub fn around_pickle(pickle: &[u8]) -> Vec<u8> {
    let mut zip = Vec::new();
    let mut directory = Vec::new();
    let storage: Vec<u8> = (0..1024u32).map(|at| if at % 8 == 0 { (at / 8 % 3) as u8 } else { 0 }).collect();
    let storages = (0..8).map(|key| (format!("a/data/{key}"), &storage[..]));
    for (name, data) in [("a/data.pkl".to_owned(), pickle)].into_iter().chain(storages) {
        let len = (data.len() as u32).to_le_bytes();
        // From the version needed to the length of the extra field. Times and the CRC are zero.
        let shared = [&[20, 0][..], &[0; 12], &len, &len, &(name.len() as u16).to_le_bytes(), &[0; 2]].concat();
        directory.extend(
            [b"PK\x01\x02\x14\0", &shared[..], &[0; 10], &(zip.len() as u32).to_le_bytes(), name.as_bytes()].concat(),
        );
        zip.extend([b"PK\x03\x04", &shared[..], name.as_bytes(), data].concat());
    }
    let (len, start) = ((directory.len() as u32).to_le_bytes(), (zip.len() as u32).to_le_bytes());
    [&zip[..], &directory, b"PK\x05\x06\0\0\0\0\x09\0\x09\0", &len, &start, &[0; 2]].concat()
}
