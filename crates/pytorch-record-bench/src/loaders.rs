//! One timed run of one loader. The clock runs from the path to owned, usable weights.

// Candle's fastest way and ours both map files, which nothing changes during a run.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::fs::File;
use std::hint::black_box;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use burn::module::{ModuleVisitor, Param};
use burn::prelude::*;
use burn_store::{ModuleSnapshot, PyTorchToBurnAdapter, PytorchStore, SafetensorsStore};
use candle_nn::{VarBuilder, VarMap};
use pytorch_record::{FrameworkTensor, LoadArgs, PyTorchFileRecorder, Record};
use rayon::prelude::*;

use crate::cases::{Case, Loader, Work};
use crate::models::{self, Model};

const CPU: candle_core::Device = candle_core::Device::Cpu;

pub fn run(case: &Case, loader: Loader, data: &Path) -> Result<Duration> {
    let (path, out) = (data.join(case.file), data.join("out.safetensors"));
    let dtype: candle_core::DType = case.dtype.to_string().parse()?;
    let open = || PyTorchFileRecorder::load(LoadArgs::new(&path).with_float_dtype(case.dtype));
    let model = || Model::new(case.architecture, &Device::flex());
    let into_burn = |model: Model| {
        if loader == Loader::IntoBurn {
            Ok(open()?.load_into(model)?)
        } else {
            burn_store(&path, model)
        }
    };
    let keys = models::keys(case.architecture);
    let get_all = |vb: VarBuilder<'_>| {
        keys.iter()
            .map(|key| vb.get_unchecked(key))
            .collect::<candle_core::Result<Vec<_>>>()
    };
    match (case.work, loader) {
        (Work::List, Loader::Candle) => time((), |()| {
            Ok(candle_core::pickle::read_pth_tensor_info(
                &path, false, None,
            )?)
        }),
        (Work::List, _) => time((), |()| Ok(open()?)),
        (Work::Convert, Loader::Candle) => time((), |()| {
            Ok(candle_core::safetensors::save(
                &candle(&path, dtype)?,
                &out,
            )?)
        }),
        (Work::Convert, _) => time((), |()| Ok(open()?.save_safetensors(&out)?)),
        (Work::Save(extension), Loader::IntoBurn) => {
            let record = open()?;
            let model = record.load_into(model())?;
            time((), |()| {
                Ok(record.save_from(&model, out.with_extension(extension))?)
            })
        }
        (Work::Save(extension), _) => {
            let (record, out) = (open()?, out.with_extension(extension));
            let varmap = loaded_varmap(&record)?;
            match loader {
                Loader::Candle => time((), |()| Ok(varmap.save(out)?)),
                _ => time((), |()| Ok(record.save_from_varmap(&varmap, out)?)),
            }
        }
        (Work::Map, _) => time(model(), |model| {
            // SAFETY: see the top of the file.
            let model = unsafe { open()?.load_into_mapped(model) }?;
            model.visit(&mut PageToucher);
            Ok(model)
        }),
        (Work::Forward(tokens), _) => {
            let model = into_burn(model())?;
            model.forward(tokens);
            time(model, |model| {
                Ok((model.forward(tokens).into_data(), model))
            })
        }
        (_, Loader::IntoBurn | Loader::BurnStore) => time(model(), into_burn),
        (_, Loader::IntoCandleTensors) => time((), |()| Ok(open()?.candle_tensors(dtype, &CPU)?)),
        (_, Loader::IntoCandleModel) => {
            time((), |()| Ok(open()?.candle_model(dtype, &CPU, get_all)?))
        }
        (_, Loader::Candle) => time((), |()| candle(&path, dtype)),
        (_, Loader::Floor) => time((), |()| {
            files(&path)?
                .iter()
                .map(|file| read_plainly(file))
                .collect::<Result<Vec<_>>>()
        }),
        (_, Loader::Torch) => bail!("torch runs in Python"),
    }
}

/// One rank's part of every matrix, and of every vector too along dimension 0.
pub fn share(source: &str, dim: isize, ranks: usize) -> Result<Duration> {
    const RANK: usize = 3;
    let pattern = if dim == 0 {
        ""
    } else {
        r"(embed|attention\.\d|up|down)\.weight"
    };
    let args = LoadArgs::new(source).with_shard(pattern, dim, RANK, ranks);
    time(args, |args| {
        Ok(PyTorchFileRecorder::load(args)?.candle_tensors(candle_core::DType::F32, &CPU)?)
    })
}

/// Making the empty model and dropping the result are off the clock.
fn time<A, T>(argument: A, work: impl FnOnce(A) -> Result<T>) -> Result<Duration> {
    let start = Instant::now();
    let result = black_box(work(argument)?);
    let elapsed = start.elapsed();
    std::mem::forget(result);
    Ok(elapsed)
}

fn loaded_varmap(record: &Record) -> Result<VarMap> {
    let varmap = VarMap::new();
    for tensor in record.tensors() {
        let variable =
            candle_core::Var::from_tensor(&candle_core::Tensor::from_record(tensor, &CPU)?)?;
        varmap
            .data()
            .lock()
            .expect("no other thread")
            .insert(tensor.key().into(), variable);
    }
    Ok(varmap)
}

fn is_safetensors(path: &Path) -> bool {
    path.extension()
        .is_some_and(|extension| extension == "safetensors")
}

/// A file, or the shards in a folder.
pub fn files(path: &Path) -> Result<Vec<PathBuf>> {
    if path.is_file() {
        return Ok(vec![path.into()]);
    }
    Ok(path
        .read_dir()?
        .flatten()
        .map(|entry| entry.path())
        .filter(|file| is_safetensors(file))
        .collect())
}

fn burn_store(path: &Path, mut model: Model) -> Result<Model> {
    if is_safetensors(path) {
        model.load_from(
            &mut SafetensorsStore::from_file(path).with_from_adapter(PyTorchToBurnAdapter),
        )?;
    } else {
        model.load_from(&mut PytorchStore::from_file(path))?;
    }
    Ok(model)
}

/// Each tensor is cast as soon as it is read, as a `VarBuilder` does.
fn candle(path: &Path, dtype: candle_core::DType) -> Result<HashMap<String, candle_core::Tensor>> {
    if path.is_dir() || is_safetensors(path) {
        // SAFETY: see the top of the file.
        let mapped = unsafe { candle_core::safetensors::MmapedSafetensors::multi(&files(path)?) }?;
        return mapped
            .tensors()
            .into_iter()
            .map(|(key, _)| Ok((key.clone(), mapped.load(&key, &CPU)?.to_dtype(dtype)?)))
            .collect();
    }
    let file = candle_core::pickle::PthTensors::new(path, None)?;
    file.tensor_infos()
        .keys()
        .map(|key| {
            Ok((
                key.clone(),
                file.get(key)?.expect("a listed key").to_dtype(dtype)?,
            ))
        })
        .collect()
}

fn read_plainly(path: &Path) -> Result<memmap2::MmapMut> {
    const PIECE: usize = 2 << 20;
    let mut memory = memmap2::MmapMut::map_anon(path.metadata()?.len() as usize)?;
    #[cfg(target_os = "linux")]
    memory.advise(memmap2::Advice::HugePage)?;
    let open = || File::open(path).expect("the file was just seen");
    memory
        .par_chunks_mut(PIECE)
        .enumerate()
        .try_for_each_init(open, |file, (number, piece)| {
            file.seek(SeekFrom::Start((number * PIECE) as u64))?;
            file.read_exact(piece)
        })?;
    Ok(memory)
}

struct PageToucher;

impl ModuleVisitor for PageToucher {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        // A Linear weight is a transposed view, and only its stored order reshapes without a copy.
        let is_linear = D == 2 && param.dims()[0] < 10_000;
        let stored = if is_linear {
            param.val().transpose()
        } else {
            param.val()
        };
        black_box(
            stored
                .reshape([-1, 1024])
                .narrow(1, 0, 1)
                .sum()
                .into_scalar::<f32>(),
        );
    }
}
