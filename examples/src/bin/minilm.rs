//! Ranks sentences by their likeness to the first: `minilm [--source PATH] [QUERY SENTENCE...]`.

use burn::prelude::*;
use pytorch_record_examples::{Invocation, minilm};

fn main() -> anyhow::Result<()> {
    let Invocation {
        source,
        mut words,
        defaults,
    } = Invocation::read(minilm::SOURCE)?;
    if words.is_empty() {
        words = defaults.sentences;
    }
    let device = Device::flex();
    let (model, tokenizer) = minilm::load(&source, &device)?;
    let embeddings = model.embed(&tokenizer, &words, &device)?;
    let likeness = (embeddings.clone() * embeddings.narrow(0, 0, 1))
        .sum_dim(1)
        .into_data()
        .try_into_vec::<f32>()?;
    let mut ranked: Vec<_> = likeness.into_iter().zip(&words).skip(1).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    println!("{}", words[0]);
    ranked
        .into_iter()
        .for_each(|(likeness, sentence)| println!("{likeness:7.3}  {sentence}"));
    Ok(())
}
