//! Times generated ports beside the hand-written examples, and checks that both give the same.

use std::time::Instant;

use burn::prelude::*;
use burn::tensor::Distribution;
use pytorch_record::Trace;
use pytorch_record_examples as by_hand;

const ROUNDS: usize = 9;
const PROMPT: usize = 16;
const NEW_TOKENS: usize = 32;

fn main() -> anyhow::Result<()> {
    let (device, trace) = (Device::flex(), Trace::default());
    let ids = |batch: usize, length: usize| {
        Tensor::arange(1000..1000 + (batch * length) as i64, &device).reshape([batch, length])
    };
    println!("| Model | Input | Generated | By hand |\n|---|---|--:|--:|");

    let (generated, (written, _)) = (
        minilm::load(minilm::WEIGHTS, &device)?,
        by_hand::minilm::load(minilm::WEIGHTS, &device)?,
    );
    for (batch, length) in [(1, 16), (8, 128)] {
        let ids = ids(batch, length);
        let own = || {
            generated
                .forward(ids.clone(), ids.ones_like())
                .last_hidden_state
        };
        compare(&format!("MiniLM | {batch} × {length} tokens"), own, || {
            written.forward(ids.clone(), &trace)
        });
    }

    let (generated, written) = (
        resnet::load(resnet::WEIGHTS, &device)?,
        by_hand::resnet::load(resnet::WEIGHTS, &device)?,
    );
    for batch in [1, 8] {
        let images = Tensor::random([batch, 3, 224, 224], Distribution::Default, &device);
        compare(
            &format!("ResNet-18 | {batch} × 224 × 224"),
            || generated.forward(images.clone()),
            || written.forward(images.clone(), &trace),
        );
    }

    let (generated, (written, _)) = (
        smollm::load(smollm::WEIGHTS, &device)?,
        by_hand::smollm::load(smollm::WEIGHTS, &device)?,
    );
    let own = || {
        let empty = vec![Tensor::zeros([1, 3, 0, 64], &device); 30];
        let (mut keys, mut values) = (empty.clone(), empty);
        decode(ids(1, PROMPT), |ids| {
            let mask = Tensor::ones([1, keys[0].dims()[2] + ids.dims()[1]], &device);
            let output = generated.forward(
                ids,
                mask,
                std::mem::take(&mut keys),
                std::mem::take(&mut values),
            );
            (keys, values) = (output.keys, output.values);
            output.logits.select_dim(1, -1)
        })
    };
    let other = || {
        let mut cache = by_hand::smollm::Cache::default();
        decode(ids(1, PROMPT), |ids| {
            written.forward(ids, &mut cache, &trace)
        })
    };
    compare(
        &format!("SmolLM2-135M | {PROMPT} tokens, then {NEW_TOKENS} one by one"),
        own,
        other,
    );
    Ok(())
}

/// The last logits of a greedy decoding.
fn decode(prompt: Tensor<2, Int>, mut step: impl FnMut(Tensor<2, Int>) -> Tensor<2>) -> Tensor<2> {
    let first = step(prompt);
    (0..NEW_TOKENS).fold(first, |logits, _| step(logits.argmax(1)))
}

/// Prints the medians of runs in turn.
fn compare<const D: usize>(
    row: &str,
    generated: impl Fn() -> Tensor<D>,
    written: impl Fn() -> Tensor<D>,
) {
    let expected = written();
    let error: f32 =
        ((generated() - expected.clone()).max_abs() / expected.max_abs()).into_scalar();
    assert!(error < 1e-4, "{row}: the two differ by {error}");
    let time = |run: &dyn Fn() -> Tensor<D>| {
        let start = Instant::now();
        run().into_data();
        start.elapsed()
    };
    let (own, other): (Vec<_>, Vec<_>) = (0..ROUNDS)
        .map(|_| (time(&generated), time(&written)))
        .unzip();
    let [own, other] = [own, other].map(|mut times| {
        times.sort();
        times[ROUNDS / 2].as_secs_f64() * 1e3
    });
    println!("| {row} | {own:.1} ms | {other:.1} ms |");
}
