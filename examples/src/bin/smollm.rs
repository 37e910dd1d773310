//! Answers a question: `smollm [--source PATH] [QUESTION]`.

use anyhow::Context;
use burn::prelude::*;
use pytorch_record::Trace;
use pytorch_record_examples::{Invocation, batch, continue_greedily, encode, smollm};

fn main() -> anyhow::Result<()> {
    let Invocation {
        source,
        words,
        defaults,
    } = Invocation::read(smollm::SOURCE)?;
    let question = if words.is_empty() {
        defaults.question
    } else {
        words.join(" ")
    };
    let device = Device::flex();
    let (model, tokenizer) = smollm::load(&source, &device)?;
    let end = tokenizer
        .token_to_id("<|im_end|>")
        .context("no end token")?;
    let (mut cache, mut seen) = (smollm::Cache::default(), 0);
    let logits = |ids: &[u32]| {
        let new = &ids[std::mem::replace(&mut seen, ids.len())..];
        Ok(model
            .forward(batch(new, &device), &mut cache, &Trace::default())
            .into_data()
            .try_into_vec()?)
    };
    println!(
        "{}",
        continue_greedily(
            &tokenizer,
            encode(&tokenizer, &smollm::chat(&question))?,
            end,
            128,
            logits
        )?
    );
    Ok(())
}
