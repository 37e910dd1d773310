//! Takes the five ports back to PyTorch: `roundtrip FOLDER`.
//!
//! Each is saved as it was loaded, which must give the source's values. Then its weights are
//! changed and saved again, beside its outputs, for `xtask/python/roundtrip.py` to compare.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use burn::module::{ModuleMapper, Param};
use burn::prelude::*;
use burn::tensor::Distribution;
use candle_nn::{VarBuilder, VarMap};
use candle_transformers::models::whisper::model::Whisper;
use pytorch_record::{LoadArgs, PyTorchFileRecorder, Record, SaveArgs, Saved, Trace};
use pytorch_record_examples::{
    Invocation, asset, batch, encode, gpt2, json, minilm, resnet, smollm, whisper,
};

/// Each weight changes by up to this share of itself.
const CHANGE: f64 = 0.05;

struct Trips {
    folder: PathBuf,
    outputs: BTreeMap<&'static str, Vec<f32>>,
}

struct Shaker;

fn main() -> Result<()> {
    let Invocation {
        words, defaults, ..
    } = Invocation::read("")?;
    let folder = words.first().context("usage: roundtrip FOLDER")?.into();
    let mut trips = Trips {
        folder,
        outputs: BTreeMap::new(),
    };
    let (device, trace) = (Device::flex(), Trace::default());

    let (model, tokenizer) = minilm::load(minilm::SOURCE, &device)?;
    let model = trips.burn("minilm", minilm::SOURCE, minilm::args, model)?;
    trips.note(
        "minilm",
        model.embed(&tokenizer, &defaults.sentences, &device)?,
    )?;

    let model = trips.burn(
        "resnet",
        resnet::SOURCE,
        resnet::args,
        resnet::load(resnet::SOURCE, &device)?,
    )?;
    trips.note(
        "resnet",
        model.forward(resnet::read_image(&asset("clock.png"), &device)?, &trace),
    )?;

    let (model, tokenizer) = gpt2::load(gpt2::SOURCE, &device)?;
    let model = trips.burn("gpt2", gpt2::SOURCE, gpt2::args, model)?;
    trips.note(
        "gpt2",
        model.forward(
            batch(&encode(&tokenizer, &defaults.prompt)?, &device),
            &trace,
        ),
    )?;

    let (model, tokenizer) = smollm::load(smollm::SOURCE, &device)?;
    let model = trips.burn("smollm", smollm::SOURCE, smollm::args, model)?;
    let ids = batch(
        &encode(&tokenizer, &smollm::chat(&defaults.question))?,
        &device,
    );
    trips.note(
        "smollm",
        model.forward(ids, &mut Default::default(), &trace),
    )?;

    trips.whisper()?;
    std::fs::write(
        trips.folder.join("outputs.json"),
        serde_json::to_vec(&trips.outputs)?,
    )?;
    Ok(())
}

impl Trips {
    /// Returns the changed model.
    fn burn<M: Module>(
        &self,
        name: &str,
        source: &str,
        args: fn(&str) -> LoadArgs,
        model: M,
    ) -> Result<M> {
        let record = PyTorchFileRecorder::load(args(source))?;
        self.check_unchanged(name, source, |args| record.save_from(&model, args))?;
        let model = model.map(&mut Shaker);
        record.save_from(
            &model,
            SaveArgs::new(self.folder.join(name)).with_max_shard_bytes(200_000_000),
        )?;
        Ok(model)
    }

    fn whisper(&mut self) -> Result<()> {
        let device = candle_core::Device::Cpu;
        let record = PyTorchFileRecorder::load(whisper::args(whisper::SOURCE))?;
        let varmap = VarMap::new();
        let variables = VarBuilder::from_varmap(&varmap, candle_core::DType::F32, &device);
        let mut transcriber = whisper::load(whisper::SOURCE, &device)?;
        transcriber.model = Whisper::load(&variables, json(&record, "config.json")?)?;
        record.load_varmap(&varmap)?;
        self.check_unchanged("whisper", whisper::SOURCE, |args| {
            record.save_from_varmap(&varmap, args)
        })?;
        for variable in varmap.all_vars() {
            variable
                .set(&(variable.as_tensor() * variable.rand_like(1.0 - CHANGE, 1.0 + CHANGE)?)?)?;
        }
        record.save_from_varmap(&varmap, self.folder.join("whisper"))?;
        let audio = transcriber.encode(&asset("speech.wav"))?;

        self.outputs.insert(
            "whisper decoder",
            transcriber.decode_step(&transcriber.prompt()?, &audio)?,
        );
        Ok(())
    }

    fn check_unchanged(
        &self,
        name: &str,
        source: &str,
        save: impl FnOnce(SaveArgs) -> pytorch_record::Result<Saved>,
    ) -> Result<()> {
        std::fs::create_dir_all(&self.folder)?;
        let path = self.folder.join(format!("{name}.pt"));
        save(SaveArgs::new(&path).with_source_dtypes())?;
        ensure!(
            have_same_bits(&PyTorchFileRecorder::load(source)?, &path)?,
            "{name} does not come back as its source"
        );
        println!("{name:16} comes back bit for bit");
        Ok(())
    }

    fn note(&mut self, name: &'static str, output: Tensor<2>) -> Result<()> {
        self.outputs
            .insert(name, output.into_data().try_into_vec()?);
        Ok(())
    }
}

fn have_same_bits(source: &Record, path: &Path) -> Result<bool> {
    let saved = PyTorchFileRecorder::load(path)?;
    for old in source.tensors() {
        let new = saved.tensor(old.key())?;
        if new.shape() != old.shape()
            || new.dtype() != old.dtype()
            || new.to_bytes()? != old.to_bytes()?
        {
            return Ok(false);
        }
    }
    // A torch file also names the tied tensors that safetensors leaves out.
    let is_tied_head = |key: &str| key == "lm_head.weight" || key == "proj_out.weight";
    Ok(saved
        .tensors()
        .all(|new| source.tensor(new.key()).is_ok() || is_tied_head(new.key())))
}

impl ModuleMapper for Shaker {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|values| {
            values.random_like(Distribution::Uniform(1.0 - CHANGE, 1.0 + CHANGE)) * values
        })
    }
}
