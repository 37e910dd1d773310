//! Whisper tiny, through candle-transformers' own model, unchanged.

use std::f32::consts::TAU;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, IndexOp, Tensor};
use candle_transformers::models::whisper::model::Whisper;
use candle_transformers::models::whisper::{
    self, Config, HOP_LENGTH, N_FFT, N_FRAMES, N_SAMPLES, SAMPLE_RATE,
};
use pytorch_record::{LoadArgs, PyTorchFileRecorder};
use tokenizers::Tokenizer;

pub const SOURCE: &str = "hf://openai/whisper-tiny";

#[derive(serde::Deserialize)]
struct Preprocessor {
    mel_filters: Vec<Vec<f32>>,
}

pub struct Transcriber {
    pub model: Whisper,
    pub tokenizer: Tokenizer,
    mel_filters: Tensor,
}

/// The source with the port's rules.
pub fn args(source: &str) -> LoadArgs {
    // The encoder computes its positions itself.
    LoadArgs::new(source).with_allow_unused(r"^model\.encoder\.embed_positions\.weight$")
}

pub fn load(source: &str, device: &Device) -> Result<Transcriber> {
    let record = PyTorchFileRecorder::load(args(source))?;
    let config: Config = crate::json(&record, "config.json")?;
    let model = record.candle_model(DType::F32, device, |vb| Whisper::load(&vb, config.clone()))?;
    let Preprocessor { mel_filters } = crate::json(&record, "preprocessor_config.json")?;
    Ok(Transcriber {
        model,
        tokenizer: crate::tokenizer(&record)?,
        mel_filters: Tensor::new(mel_filters, device)?,
    })
}

impl Transcriber {
    /// Encodes the first 30 seconds of a WAV file.
    pub fn encode(&mut self, path: &Path) -> Result<Tensor> {
        let wav = hound::WavReader::open(path)?;
        ensure!(
            (wav.spec().channels, wav.spec().sample_rate) == (1, SAMPLE_RATE as u32),
            "the audio must be mono, at 16 kHz"
        );
        let samples = wav
            .into_samples::<i16>()
            .map(|sample| Ok(f32::from(sample?) / 32768.0))
            .collect::<Result<_>>()?;
        let mel = self.log_mel(samples)?;
        self.encode_features(&mel)
    }

    /// The same from a spectrogram.
    pub fn encode_features(&mut self, mel: &Tensor) -> Result<Tensor> {
        Ok(self.model.encoder.forward(mel, true)?)
    }

    /// The tokens that ask for an English transcript.
    pub fn prompt(&self) -> Result<Vec<u32>> {
        let tokens = [
            whisper::SOT_TOKEN,
            "<|en|>",
            whisper::TRANSCRIBE_TOKEN,
            whisper::NO_TIMESTAMPS_TOKEN,
        ];
        tokens
            .into_iter()
            .map(|token| self.tokenizer.token_to_id(token).context(token))
            .collect()
    }

    /// The logits of the token after `ids`.
    pub fn decode_step(&mut self, ids: &[u32], audio: &Tensor) -> Result<Vec<f32>> {
        let states = self.model.decoder.forward(
            &Tensor::new(ids, audio.device())?.unsqueeze(0)?,
            audio,
            true,
        )?;
        Ok(self
            .model
            .decoder
            .final_linear(&states.i((.., ids.len() - 1..))?)?
            .flatten_all()?
            .to_vec1()?)
    }

    /// The spectrogram that the model was trained on. Its frames are centred, unlike
    /// candle-transformers' own.
    fn log_mel(&self, mut samples: Vec<f32>) -> Result<Tensor> {
        let device = self.mel_filters.device();
        samples.resize(N_SAMPLES, 0.0);
        let mirrored = |at: usize| {
            samples[at
                .abs_diff(N_FFT / 2)
                .min(2 * (N_SAMPLES - 1) - at.abs_diff(N_FFT / 2))]
        };
        let frames = (0..N_FRAMES * N_FFT).map(|i| mirrored(i / N_FFT * HOP_LENGTH + i % N_FFT));
        let frames = Tensor::from_iter(frames, device)?.reshape((N_FRAMES, N_FFT))?;
        let angle = |steps: usize| TAU * (steps % N_FFT) as f32 / N_FFT as f32;
        let power = |wave: fn(f32) -> f32| {
            let basis = (0..=N_FFT / 2).flat_map(|bin| {
                (0..N_FFT).map(move |n| (0.5 - 0.5 * angle(n).cos()) * wave(angle(bin * n)))
            });
            Tensor::from_iter(basis, device)?
                .reshape(((), N_FFT))?
                .matmul(&frames.t()?)?
                .sqr()
        };
        let mel = (self
            .mel_filters
            .matmul(&(power(f32::cos)? + power(f32::sin)?)?)?
            .maximum(1e-10)?
            .log()?
            / 10f64.ln())?;
        let floor = mel.max_all()?.to_scalar::<f32>()? - 8.0;
        Ok(mel.maximum(floor)?.affine(0.25, 1.0)?.unsqueeze(0)?)
    }
}
