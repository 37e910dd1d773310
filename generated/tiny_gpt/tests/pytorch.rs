//! Compares the port with PyTorch, module by module. `cargo test -- --nocapture` shows the errors.

use burn::prelude::*;
use pytorch_record::{Result, Trace};

#[test]
fn agrees_on_sample_1() -> Result<()> {
    compare("../../tests/fixtures/exports/tiny_gpt.trace-1.pt")
}

#[test]
fn agrees_on_sample_2() -> Result<()> {
    compare("../../tests/fixtures/exports/tiny_gpt.trace-2.pt")
}

fn compare(path: &str) -> Result<()> {
    let device = Device::default();
    let model = tiny_gpt::load(tiny_gpt::WEIGHTS, &device)?;
    let trace = Trace::open(path)?;
    let output = model.forward_traced(trace.input("input_ids", &device)?, &trace.scope());
    trace.check("(model)", output.clone());
    println!("{}", trace.finish()?);
    Ok(())
}
