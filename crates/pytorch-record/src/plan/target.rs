//! What is to be filled: a model's parameters, or another file's keys.

use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::unused;
use crate::rewrite::{Entry, Table};
use crate::tensor::{DType, Dims, Tensor};

#[derive(Default)]
pub struct Target {
    /// `the model`, or a file's name.
    pub name: String,
    pub kind: TargetKind,
    pub slots: Vec<Slot>,
    /// Keys that it would take, had it the optional parameter or had the file the key.
    pub absent: Vec<String>,
    /// The paths of its rotary encodings that pair neighbouring features.
    pub rotary_encodings: Vec<String>,
    /// Whether it could not be surveyed to its end, so that what it leaves unused says nothing.
    pub is_cut_short: bool,
    /// For a framework whose layers differ from PyTorch's.
    pub dialect: Option<&'static Dialect>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum TargetKind {
    /// It computes with its parameters, so weight norm may be folded for it.
    #[default]
    Model,
    File,
}

/// What a framework tells the checker about its own names.
pub struct Dialect {
    /// A part of a key that only the framework's own files have.
    pub telltale: &'static str,
    /// What to do about a norm that was matched by its misleading number.
    pub norm_advice: &'static str,
}

/// One parameter.
#[derive(Clone)]
pub struct Slot {
    pub path: String,
    /// The keys that can fill it, the preferred one first.
    pub spellings: SmallVec<[Spelling; 1]>,
    /// In PyTorch's layout, as far as that is known.
    pub shape: Dims,
    /// Whether it asked for a tensor without naming a shape.
    pub takes_any_shape: bool,
    pub dtype: DType,
    /// For a weight that could be taken transposed by mistake.
    pub matrix: Option<Matrix>,
    /// Whether any shape with as many elements will do.
    pub flattens: bool,
    /// Its value in a norm that was saved without scale and shift.
    pub default: Option<f32>,
    /// Slots with one id hold one tensor.
    pub id: Option<u64>,
    /// The key that names its role as PyTorch would, where its own name misleads.
    pub meaning: Option<String>,
}

#[derive(Clone, Default)]
pub struct Spelling {
    pub key: String,
    pub part: Option<Part>,
    pub caveat: Caveat,
    /// Whether it has the model's name for something that PyTorch names otherwise.
    pub has_own_names: bool,
}

/// One of several equal parts along dimension 0.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Part {
    pub index: usize,
    pub count: usize,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Caveat {
    #[default]
    None,
    /// Right only if the layer is post-norm, which is not known.
    UnknownNormOrder,
    /// The number in this name is not the one that PyTorch gives the same role.
    MisleadingNumber,
}

#[derive(Clone)]
pub struct Matrix {
    /// The type that holds it, if the target tells. Matrices of one type are taken to lie alike.
    pub layer: Option<Arc<str>>,
    pub orientation: Orientation,
}

/// How a target holds a matrix.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Orientation {
    /// `[out, in]`, as PyTorch does.
    OutputsFirst,
    InputsFirst,
    /// In a layer that looks like one that holds `[in, out]`, though no shape bears that out.
    PresumedInputsFirst,
    /// In a type of the user's own, which takes the tensor as the rules leave it.
    AsGiven,
    /// In a type of the user's own that has the name of one that holds `[in, out]`.
    Unknown,
}

impl Target {
    /// Another checkpoint's keys and shapes. It need not get the inert buffers that `source` lacks.
    pub fn of_file(name: &str, table: &Table, source: &Table) -> Self {
        let is_needed = |entry: &&Entry| {
            source.get(&entry.key).is_some()
                || !unused::is_named_inert(&entry.key, entry.tensor.shape())
        };
        let slot = |entry: &Entry| Slot::new(&entry.key, entry.tensor.shape(), entry.tensor.dtype);
        Self {
            name: name.into(),
            kind: TargetKind::File,
            slots: table.entries.iter().filter(is_needed).map(slot).collect(),
            ..Self::default()
        }
    }
}

impl Slot {
    /// A parameter that has PyTorch's name and layout.
    pub fn new(key: &str, shape: &[usize], dtype: DType) -> Self {
        let is_weight_matrix = shape.len() == 2 && key.ends_with("weight");
        Self {
            path: key.into(),
            spellings: smallvec![Spelling {
                key: key.into(),
                ..Spelling::default()
            }],
            shape: shape.into(),
            takes_any_shape: false,
            dtype,
            matrix: is_weight_matrix.then_some(Matrix {
                layer: None,
                orientation: Orientation::OutputsFirst,
            }),
            flattens: false,
            default: None,
            id: None,
            meaning: None,
        }
    }

    pub fn orientation(&self) -> Option<Orientation> {
        Some(self.matrix.as_ref()?.orientation)
    }

    /// Whether the parameter holds the transpose of [`shape`](Self::shape).
    pub fn is_inputs_first(&self) -> bool {
        matches!(
            self.orientation(),
            Some(Orientation::InputsFirst | Orientation::PresumedInputsFirst)
        )
    }

    /// Turns values in PyTorch's layout into the parameter's, and back.
    pub fn reorient(&self, values: &Tensor) -> Tensor {
        if self.is_inputs_first() {
            values.transpose()
        } else {
            values.clone()
        }
    }

    /// The shape of the tensor that a spelling names.
    pub fn shape_under(&self, spelling: &Spelling) -> Dims {
        let mut shape = self.shape.clone();
        if let (Some(part), Some(rows)) = (spelling.part, shape.first_mut()) {
            *rows *= part.count;
        }
        shape
    }
}
