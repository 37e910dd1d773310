//! Transcribes English speech: `whisper [--source PATH] [WAV]`.

use anyhow::Context;
use candle_core::Device;
use pytorch_record_examples::{Invocation, asset, continue_greedily, whisper};

fn main() -> anyhow::Result<()> {
    let Invocation { source, words, .. } = Invocation::read(whisper::SOURCE)?;
    let mut transcriber = whisper::load(&source, &Device::Cpu)?;
    let audio = transcriber.encode(&words.first().map_or(asset("speech.wav"), Into::into))?;
    let (tokenizer, prompt) = (transcriber.tokenizer.clone(), transcriber.prompt()?);
    let end = tokenizer
        .token_to_id("<|endoftext|>")
        .context("no end token")?;
    println!(
        "{}",
        continue_greedily(&tokenizer, prompt, end, 100, |ids| transcriber
            .decode_step(ids, &audio))?
        .trim()
    );
    Ok(())
}
