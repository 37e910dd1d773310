//! Classifies an image, after a trip through Burn's own format: `resnet [--source PATH] [IMAGE]`.

use std::collections::HashMap;

use burn::prelude::*;
use burn::tensor::activation::softmax;
use pytorch_record::{PyTorchFileRecorder, Trace};
use pytorch_record_examples::{Invocation, asset, resnet};

/// timm's repository does not name the ImageNet classes, and this one does.
const CLASS_NAMES: &str = "hf://microsoft/resnet-50";

#[derive(serde::Deserialize)]
struct Classes {
    id2label: HashMap<usize, String>,
}

fn main() -> anyhow::Result<()> {
    let Invocation { source, words, .. } = Invocation::read(resnet::SOURCE)?;
    let device = Device::flex();
    let burnpack = std::env::temp_dir().join(format!("resnet18-{}.bpk", std::process::id()));
    resnet::load(&source, &device)?.save_file(&burnpack)?;
    let model = resnet::ResNet::new(&device).try_load_file(&burnpack)?;

    let image = resnet::read_image(
        &words.first().map_or(asset("clock.png"), Into::into),
        &device,
    )?;
    let probabilities = softmax(model.forward(image, &Trace::default()), 1)
        .into_data()
        .try_into_vec::<f32>()?;
    // Burn reads the file lazily, so it is needed until here.
    std::fs::remove_file(burnpack)?;
    let Classes { id2label } = serde_json::from_slice(&std::fs::read(PyTorchFileRecorder::file(
        CLASS_NAMES,
        "config.json",
    )?)?)?;
    let mut ranked: Vec<_> = probabilities.into_iter().enumerate().collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    ranked[..3].iter().for_each(|(class, probability)| {
        println!("{:5.1}%  {}", 100.0 * probability, id2label[class])
    });
    Ok(())
}
