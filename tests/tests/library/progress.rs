//! `with_progress` during loads into models.

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use burn::nn::LinearConfig;
use burn::prelude::*;
use candle_core::{DType, Device as CandleDevice};
use pytorch_record::{ErrorKind, LoadArgs, Record, Result};
use pytorch_record_tests::*;

const INPUTS: usize = 1500;
const OUTPUTS: usize = 1000;

const LOADS: [fn(&Record) -> Result<()>; 3] = [
    |record| {
        record
            .load_into(LinearConfig::new(INPUTS, OUTPUTS).init(&Device::flex()))
            .map(drop)
    },
    |record| {
        record
            .candle_tensors(DType::F32, &CandleDevice::Cpu)
            .map(drop)
    },
    |record| {
        record
            .candle_model(DType::F32, &CandleDevice::Cpu, |vb| {
                candle_nn::linear(INPUTS, OUTPUTS, vb)
            })
            .map(drop)
    },
];

fn linear() -> LoadArgs {
    build::shapes([("weight", &[OUTPUTS, INPUTS][..]), ("bias", &[OUTPUTS])])
}

#[test]
fn a_load_reports_its_way_to_the_total() {
    let total = (OUTPUTS * INPUTS + OUTPUTS) as u64;
    for load in LOADS {
        let calls = Arc::new(Mutex::new(Vec::new()));
        let noted = calls.clone();
        let record = open(linear().with_progress(move |done, total| {
            noted.lock().unwrap().push((done, total));
            ControlFlow::Continue(())
        }));
        load(&record).unwrap();
        let calls = calls.lock().unwrap();
        assert!(calls.len() > 2 && calls.is_sorted(), "{calls:?}");
        assert_eq!(calls.last(), Some(&(total, total)));
    }
}

#[test]
fn a_load_can_be_stopped() {
    for load in LOADS {
        let record = open(linear().with_progress(|_, _| ControlFlow::Break(())));
        assert_eq!(load(&record).unwrap_err().kind(), ErrorKind::Interrupted);
    }
}
