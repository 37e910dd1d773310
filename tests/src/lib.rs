//! What the end-to-end tests share: PyTorch's expected values, and ways to write checkpoints by
//! hand.

pub mod build;
pub mod server;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use burn::prelude::*;
use pytorch_record::{DType, Error, LoadArgs, PyTorchFileRecorder, Record, RecordTensor};

/// Compiles the Rust in the manual.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/loading.md")]
#[doc = include_str!("../../docs/rules.md")]
#[doc = include_str!("../../docs/porting.md")]
#[doc = include_str!("../../docs/saving.md")]
#[doc = include_str!("../../docs/debugging.md")]
#[doc = include_str!("../../docs/formats.md")]
#[doc = include_str!("../../docs/remote.md")]
struct Manual;

pub fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("fixtures")
        .join(path)
}

pub fn json<T: serde::de::DeserializeOwned>(path: &str) -> T {
    serde_json::from_slice(&std::fs::read(fixture(path)).unwrap()).unwrap()
}

pub fn open(args: impl Into<LoadArgs>) -> Record {
    PyTorchFileRecorder::load(args).unwrap()
}

/// Opens a source and reads all of it.
pub fn read_all(args: impl Into<LoadArgs>) -> Result<BTreeMap<String, Values>, Error> {
    PyTorchFileRecorder::load(args)?
        .tensors()
        .map(|tensor| Ok((tensor.key().into(), Values::read(tensor)?)))
        .collect()
}

/// What `save` writes to a file of this name.
pub fn saved<T>(
    name: &str,
    save: impl FnOnce(&Path) -> Result<T, Error>,
) -> BTreeMap<String, Values> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(name);
    save(&path).unwrap();
    read_all(path).unwrap()
}

/// A source with its floats changed, so that a save through it cannot get them by copying.
pub fn spoilt(source: impl Into<LoadArgs>) -> LoadArgs {
    let spoil = |(key, values): (String, Values)| match values.dtype {
        DType::F32 => {
            let changed: Vec<_> = values
                .floats()
                .iter()
                .map(|value| value * 0.5 + 3.0)
                .collect();
            (key, Values::new(DType::F32, &values.shape, &changed))
        }
        _ => (key, values),
    };
    LoadArgs::from_bytes(build::safetensors(
        read_all(source).unwrap().into_iter().map(spoil),
    ))
}

/// Asserts a failure whose message holds each of `phrases`, and returns the message.
#[track_caller]
pub fn refused<T>(outcome: Result<T, Error>, phrases: &[&str]) -> String {
    let message = outcome
        .err()
        .unwrap_or_else(|| panic!("it succeeded; expected {phrases:?}"))
        .to_string();
    assert_mentions(&message, phrases);
    message
}

#[track_caller]
pub fn assert_mentions(text: &str, phrases: &[&str]) {
    phrases
        .iter()
        .for_each(|phrase| assert!(text.contains(phrase), "`{phrase}` is not in:\n{text}"));
}

#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f32], what: &str) {
    assert_eq!(actual.len(), expected.len(), "{what}");
    assert!(
        actual
            .iter()
            .zip(expected)
            .all(|(a, b)| (a - b).abs() <= 1e-5),
        "{what}:\n{actual:?}\n{expected:?}"
    );
}

pub fn floats<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.into_data().try_into_vec_as().unwrap()
}

/// A fixture's `expected.json`.
#[derive(serde::Deserialize)]
pub struct Expected {
    #[serde(default)]
    pub input: String,
    pub tensors: BTreeMap<String, Values>,
}

/// A tensor's dtype, shape and dense bytes.
#[derive(Debug, Clone, PartialEq, serde::Deserialize)]
#[serde(from = "(DType, Vec<usize>, String)")]
pub struct Values {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Expected {
    pub fn of(folder: &str) -> Self {
        json(&format!("{folder}/expected.json"))
    }

    /// The tensors under a prefix, without it.
    pub fn under(&self, prefix: &str) -> BTreeMap<String, Values> {
        self.tensors
            .iter()
            .filter_map(|(key, values)| Some((key.strip_prefix(prefix)?.into(), values.clone())))
            .collect()
    }
}

impl From<(DType, Vec<usize>, String)> for Values {
    fn from((dtype, shape, hex): (DType, Vec<usize>, String)) -> Self {
        Self {
            dtype,
            shape,
            bytes: (0..hex.len())
                .step_by(2)
                .map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap())
                .collect(),
        }
    }
}

impl Values {
    pub fn read(tensor: RecordTensor<'_>) -> Result<Self, Error> {
        Ok(Self {
            dtype: tensor.dtype(),
            shape: tensor.shape().into(),
            bytes: tensor.to_bytes()?,
        })
    }

    pub fn new<T: bytemuck::Pod>(dtype: DType, shape: &[usize], elements: &[T]) -> Self {
        Self {
            dtype,
            shape: shape.into(),
            bytes: bytemuck::cast_slice(elements).into(),
        }
    }

    /// `start`, `start + 1` and so on, as f32.
    pub fn counting(shape: &[usize], start: usize) -> Self {
        Self::new(
            DType::F32,
            shape,
            &(start..start + shape.iter().product::<usize>())
                .map(|n| n as f32)
                .collect::<Vec<_>>(),
        )
    }

    pub fn floats(&self) -> Vec<f32> {
        assert_eq!(self.dtype, DType::F32);
        bytemuck::pod_collect_to_vec(&self.bytes)
    }

    pub fn burn<const D: usize>(&self) -> Tensor<D> {
        Tensor::from_data(
            TensorData::new(self.floats(), self.shape.clone()),
            &Device::flex(),
        )
    }
}
