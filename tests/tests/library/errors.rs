//! What a caller can learn from an error.

use std::error::Error as _;

use candle_core::{DType, Device};
use pytorch_record::{ErrorKind, FaultKind, PyTorchFileRecorder};
use pytorch_record_tests::*;

#[test]
fn an_error_keeps_its_cause() {
    let error = PyTorchFileRecorder::load(fixture("absent.pt")).unwrap_err();
    let cause = error
        .source()
        .unwrap()
        .downcast_ref::<std::io::Error>()
        .unwrap();
    assert_eq!(cause.kind(), std::io::ErrorKind::NotFound);
    assert!(error.report().is_none());
}

#[test]
fn only_a_misfit_is_a_misfit_and_it_has_a_report() {
    let record = open(build::shapes([("weight", [2])]));
    let misfit = record
        .candle_model(DType::F32, &Device::Cpu, |vb| vb.get(3, "weight"))
        .unwrap_err();
    assert_eq!(misfit.kind(), ErrorKind::Misfit);
    assert_eq!(misfit.report().unwrap().faults[0].kind, FaultKind::Shape);

    let own = record
        .candle_model(DType::F32, &Device::Cpu, |vb| {
            vb.get(2, "weight")?.reshape(5)
        })
        .unwrap_err();
    assert_eq!(own.kind(), ErrorKind::Model);
    assert!(own.source().unwrap().is::<candle_core::Error>());
}
