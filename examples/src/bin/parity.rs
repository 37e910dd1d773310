//! Runs the five ports on fixed inputs, and fails unless each is within 1e-4 of PyTorch.
//!
//! `parity --source PATH` checks only MiniLM, loaded from there. With the `wgpu` feature it checks
//! only MiniLM, on wgpu.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use burn::prelude::*;
use pytorch_record::Trace;
use pytorch_record_examples::{
    Invocation, asset, batch, encode, gpt2, minilm, resnet, smollm, whisper,
};

const TOLERANCE: f32 = 1e-4;

/// Every `stride`th value of one of PyTorch's outputs.
#[derive(serde::Deserialize)]
struct Reference {
    count: usize,
    largest: f32,
    stride: usize,
    values: Vec<f32>,
}

fn main() -> Result<()> {
    let Invocation {
        source, defaults, ..
    } = Invocation::read(minilm::SOURCE)?;
    let references: HashMap<String, Reference> =
        serde_json::from_str(include_str!("../../../tests/fixtures/ports/expected.json"))?;
    #[cfg(feature = "wgpu")]
    let device = Device::wgpu(Default::default());
    #[cfg(not(feature = "wgpu"))]
    let device = Device::flex();
    let (trace, values) = (Trace::default(), |tensor: Tensor<2>| {
        tensor.into_data().try_into_vec::<f32>()
    });

    let (model, tokenizer) = minilm::load(&source, &device)?;
    let mut outputs = vec![(
        "minilm",
        values(model.embed(&tokenizer, &defaults.sentences, &device)?)?,
    )];
    if source == minilm::SOURCE && !cfg!(feature = "wgpu") {
        let image = resnet::read_image(&asset("clock.png"), &device)?;
        outputs.push((
            "resnet",
            values(resnet::load(resnet::SOURCE, &device)?.forward(image, &trace))?,
        ));

        let (model, tokenizer) = gpt2::load(gpt2::SOURCE, &device)?;
        outputs.push((
            "gpt2",
            values(model.forward(
                batch(&encode(&tokenizer, &defaults.prompt)?, &device),
                &trace,
            ))?,
        ));

        let (model, tokenizer) = smollm::load(smollm::SOURCE, &device)?;
        let ids = batch(
            &encode(&tokenizer, &smollm::chat(&defaults.question))?,
            &device,
        );
        outputs.push((
            "smollm",
            values(model.forward(ids, &mut Default::default(), &trace))?,
        ));

        let mut transcriber = whisper::load(whisper::SOURCE, &candle_core::Device::Cpu)?;
        let audio = transcriber.encode(&asset("speech.wav"))?;
        outputs.push(("whisper encoder", audio.flatten_all()?.to_vec1()?));
        outputs.push((
            "whisper decoder",
            transcriber.decode_step(&transcriber.prompt()?, &audio)?,
        ));
    }

    let mut failed = 0;
    for (name, output) in &outputs {
        let error = references[*name].error(output);
        let stock = references
            .get(&format!("stock {name}"))
            .map(|stock| format!(" ({:.1e} from the stock model)", stock.error(output)));
        println!("{name:16} {error:.1e}{}", stock.unwrap_or_default());
        failed += usize::from(error > TOLERANCE);
    }
    println!("parity: {} passed, {failed} failed", outputs.len() - failed);
    ensure!(
        failed == 0,
        "an output differs from PyTorch's by more than {TOLERANCE:e} of its largest value"
    );
    Ok(())
}

impl Reference {
    fn error(&self, output: &[f32]) -> f32 {
        if output.len() != self.count || output.iter().any(|value| !value.is_finite()) {
            return f32::INFINITY;
        }
        output
            .iter()
            .step_by(self.stride)
            .zip(&self.values)
            .map(|(a, b)| (a - b).abs())
            .fold(0.0, f32::max)
            / self.largest
    }
}
