//! Tensors that no checkpoint holds. They are computed, written out, or kept in a file of the crate.

use crate::code::list;
use crate::graph::Kind;
use crate::model::OwnTensor;
use crate::names::{self, Taken};

const MOST_WRITTEN_OUT: usize = 64;

#[derive(Default)]
pub struct Constants {
    /// By their paths in the crate: little-endian `f32` or `i32`, in C order.
    pub files: Vec<(String, Vec<u8>)>,
    taken: Taken,
}

impl Constants {
    /// The code that makes a tensor on `device`.
    pub fn code(&mut self, key: &str, tensor: &OwnTensor) -> String {
        let (kind, values) = (
            tensor.of_type.kind,
            tensor.carried.as_deref().unwrap_or_default(),
        );
        let dims = tensor
            .of_type
            .dims()
            .filter(|dims| !dims.is_empty())
            .unwrap_or(vec![1]);
        let (shape, of_type) = (
            format!("[{}]", list(&dims)),
            format!("Tensor::{}", kind.generics(dims.len())),
        );
        let shaped = |flat: String| {
            if dims.len() == 1 {
                flat
            } else {
                format!("{flat}.reshape({shape})")
            }
        };
        let literal = |value: f64| match kind {
            Kind::Float if !value.is_finite() || value.abs() >= f32::MAX.into() => {
                crate::code::float(value)
            }
            Kind::Float => format!("{:?}", value as f32),
            Kind::Int => (value as i32).to_string(),
            Kind::Bool => (value != 0.0).to_string(),
        };
        let first = values.first().copied().unwrap_or(0.0);
        if values.iter().all(|&value| value == 0.0) {
            format!("{of_type}::zeros({shape}, device)")
        } else if values.iter().all(|&value| value == first) {
            format!("{of_type}::full({shape}, {}, device)", literal(first))
        } else if kind == Kind::Int
            && values
                .iter()
                .zip(0..)
                .all(|(&value, step)| value == first + f64::from(step))
        {
            shaped(format!(
                "Tensor::<1, Int>::arange({first}..{}, device)",
                first + values.len() as f64
            ))
        } else if values.len() <= MOST_WRITTEN_OUT {
            shaped(format!(
                "Tensor::{}::from_data([{}], device)",
                kind.generics(1),
                list(values.iter().copied().map(literal))
            ))
        } else {
            let bytes = |&value: &f64| {
                if kind == Kind::Float {
                    (value as f32).to_le_bytes()
                } else {
                    (value as i32).to_le_bytes()
                }
            };
            let path = self.file(key, values.iter().flat_map(bytes).collect());
            let reader = if kind == Kind::Float {
                "floats"
            } else {
                "ints"
            };
            let flat = format!("ops::{reader}(include_bytes!(\"../../{path}\"), device)");
            shaped(if kind == Kind::Bool {
                flat + ".bool()"
            } else {
                flat
            })
        }
    }

    fn file(&mut self, key: &str, bytes: Vec<u8>) -> String {
        if let Some((path, _)) = self.files.iter().find(|(_, known)| *known == bytes) {
            return path.clone();
        }
        let path = format!(
            "constants/{}.bin",
            self.taken
                .claim(&names::snake(key.rsplit('.').next().unwrap_or(key)))
        );
        self.files.push((path.clone(), bytes));
        path
    }
}
