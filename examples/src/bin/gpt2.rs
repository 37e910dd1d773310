//! Continues a prompt: `gpt2 [--source PATH] [PROMPT]`. With `--trace FILE` in place of a prompt,
//! it compares its activations with a trace of PyTorch's.

use anyhow::Context;
use burn::prelude::*;
use pytorch_record::Trace;
use pytorch_record_examples::{Invocation, batch, continue_greedily, encode, gpt2};

fn main() -> anyhow::Result<()> {
    let Invocation {
        source,
        words,
        defaults,
    } = Invocation::read(gpt2::SOURCE)?;
    let device = Device::flex();
    let (model, tokenizer) = gpt2::load(&source, &device)?;
    if let ["--trace", path] = words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        let trace = Trace::open(path)?;
        model.forward(trace.input("input_ids", &device)?, &trace);
        println!("{}", trace.finish()?);
        return Ok(());
    }
    let prompt = if words.is_empty() {
        defaults.prompt
    } else {
        words.join(" ")
    };
    let end = tokenizer
        .token_to_id("<|endoftext|>")
        .context("no end token")?;
    let logits = |ids: &[u32]| {
        Ok(model
            .forward(batch(ids, &device), &Trace::default())
            .into_data()
            .try_into_vec()?)
    };
    println!(
        "{prompt}{}",
        continue_greedily(&tokenizer, encode(&tokenizer, &prompt)?, end, 16, logits)?
    );
    Ok(())
}
