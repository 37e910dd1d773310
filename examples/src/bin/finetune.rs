//! Fine-tunes MiniLM with a new head, and saves it for `from_pretrained`: `finetune [--source PATH]
//! [FOLDER]`.

use anyhow::Result;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Linear, LinearConfig};
use burn::optim::{AdamConfig, GradientsParams};
use burn::prelude::*;
use pytorch_record::{PyTorchFileRecorder, Trace};
use pytorch_record_examples::minilm::{self, MiniLm};
use pytorch_record_examples::{Invocation, batch, encode};

/// Each sentence is a class of its own.
const SENTENCES: [&str; 3] = [
    "I loved every minute.",
    "It was a film.",
    "What a waste of an evening.",
];
const STEPS: usize = 8;
const LEARNING_RATE: f64 = 1e-4;

/// The twin of transformers' `BertForSequenceClassification`.
#[derive(Module, Debug)]
struct Classifier {
    bert: MiniLm,
    pooler: Linear,
    classifier: Linear,
}

fn main() -> Result<()> {
    let Invocation { source, words, .. } = Invocation::read(minilm::SOURCE)?;
    let folder = words.first().map_or("tuned/", String::as_str);
    let args = minilm::args(&source)
        .with_key_remap("^", "bert.")
        .with_key_remap(r"^bert\.pooler\.dense\.", "pooler.")
        .with_fresh_module("classifier");
    let record = PyTorchFileRecorder::load(args)?;
    let device = Device::flex().autodiff();
    let config = pytorch_record_examples::json(&record, "config.json")?;
    let mut model = record.load_into(Classifier::new(&config, &device))?;

    let mut tokenizer = pytorch_record_examples::tokenizer(&record)?;
    tokenizer.with_padding(None);
    let inputs = SENTENCES
        .iter()
        .map(|sentence| Ok(batch(&encode(&tokenizer, sentence)?, &device)));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    let labels = Tensor::arange(0..SENTENCES.len() as i64, &device);
    let cross_entropy = CrossEntropyLossConfig::new().init(&device);
    let mut optimizer = AdamConfig::new().init();
    for step in 1..=STEPS {
        let loss = cross_entropy.forward(model.forward(&inputs), labels.clone());
        eprintln!("step {step}: loss {:.4}", loss.clone().into_scalar::<f32>());
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        model = optimizer.step(LEARNING_RATE, model, gradients);
    }

    eprintln!("{}", record.save_from(&model, folder)?);
    let logits = model.forward(&inputs).into_data().try_into_vec::<f32>()?;
    println!(
        "{}",
        serde_json::json!({ "sentences": SENTENCES, "logits": logits })
    );
    Ok(())
}

impl Classifier {
    fn new(config: &minilm::Config, device: &Device) -> Self {
        let linear = |outputs| LinearConfig::new(config.hidden_size, outputs).init(device);
        Self {
            bert: MiniLm::new(config, device),
            pooler: linear(config.hidden_size),
            classifier: linear(SENTENCES.len()),
        }
    }

    /// A row of logits for each sentence.
    fn forward(&self, sentences: &[Tensor<2, Int>]) -> Tensor<2> {
        let first_token = |ids: &Tensor<2, Int>| {
            let states = self.bert.forward(ids.clone(), &Trace::default());
            states.narrow(1, 0, 1).squeeze_dim::<2>(1)
        };
        let states = Tensor::cat(sentences.iter().map(first_token).collect(), 0);
        self.classifier.forward(self.pooler.forward(states).tanh())
    }
}
