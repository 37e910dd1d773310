//! What all targets do with a source.

use pytorch_record::{LoadArgs, Output, Printer, PyTorchFileRecorder};

/// Larger tensors are within the limits, but would only slow the search.
const MOST_ELEMENTS: usize = 1 << 14;

/// Opens, lists and reads. Errors are fine; panics, hangs and runaway memory are findings.
pub fn exercise(source: LoadArgs) {
    let Ok(record) = PyTorchFileRecorder::load(source) else {
        return;
    };
    let printer = Printer::new()
        .with_limit(50)
        .with_output(Output::writer(std::io::sink()));
    record
        .inspect(false)
        .map(|inspection| inspection.to_string())
        .ok();
    for tensor in record.tensors().take(64) {
        let count: usize = tensor.shape().iter().product();
        if count <= MOST_ELEMENTS {
            assert!(
                tensor
                    .to_bytes()
                    .ok()
                    .is_none_or(|bytes| bytes.len() == count * tensor.dtype().size())
            );
            tensor.to_f32().ok();
            tensor.stats().ok();
            printer.print(&tensor).ok();
        }
    }
}
