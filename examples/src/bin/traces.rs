//! Checks the five ports against PyTorch layer by layer: `traces FOLDER`, with the traces that
//! `xtask/python/port_traces.py` records there.

use std::path::PathBuf;

use anyhow::{Context, Result};
use burn::prelude::*;
use pytorch_record::Trace;
use pytorch_record_examples::{gpt2, minilm, resnet, smollm, whisper};

fn main() -> Result<()> {
    let folder = PathBuf::from(std::env::args_os().nth(1).context("usage: traces FOLDER")?);
    let device = Device::flex();
    let compare = |name: &str, run: &dyn Fn(&Trace) -> Result<()>| -> Result<()> {
        let trace = Trace::open(folder.join(format!("{name}.pt")))?;
        run(&trace)?;
        let checks = trace.finish()?.checks;
        let shares = checks
            .iter()
            .filter_map(|check| Some(check.relative_error? / check.tolerance?));
        let closest = 100.0 * shares.fold(0.0, f64::max);
        println!(
            "{name:8} {:2} checks, the closest at {closest:.0}% of its tolerance",
            checks.len()
        );
        Ok(())
    };
    let ids = |trace: &Trace| trace.input("input_ids", &device);

    compare("minilm", &|trace| {
        minilm::load(minilm::SOURCE, &device)?
            .0
            .forward(ids(trace)?, trace);
        Ok(())
    })?;
    compare("resnet", &|trace| {
        resnet::load(resnet::SOURCE, &device)?.forward(trace.input("x", &device)?, trace);
        Ok(())
    })?;
    compare("gpt2", &|trace| {
        gpt2::load(gpt2::SOURCE, &device)?
            .0
            .forward(ids(trace)?, trace);
        Ok(())
    })?;
    compare("smollm", &|trace| {
        smollm::load(smollm::SOURCE, &device)?.0.forward(
            ids(trace)?,
            &mut Default::default(),
            trace,
        );
        Ok(())
    })?;
    compare("whisper", &|trace| {
        let device = candle_core::Device::Cpu;
        let mel = trace.input("input_features", &device)?;
        trace.check(
            "(model)",
            whisper::load(whisper::SOURCE, &device)?.encode_features(&mel)?,
        );
        Ok(())
    })
}
