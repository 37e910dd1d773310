//! What stands in the way of a load.

use serde::Serialize;

use super::target::Slot;
use crate::rewrite::{Entry, Rewriter, Rule};
use crate::tensor::TensorInfo;

/// One reason why a record does not fit.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Fault {
    /// What is wrong.
    pub kind: FaultKind,
    /// The parameter, under its path in the model.
    pub expected: Option<TensorInfo>,
    /// The tensor, under its key as the file spells it.
    pub found: Option<TensorInfo>,
    /// Its key after the rules, if that differs.
    pub renamed: Option<String>,
    /// Any more that is known.
    pub note: Option<String>,
}

/// The kinds of [`Fault`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FaultKind {
    /// A parameter has no tensor.
    Missing,
    /// A tensor has no parameter.
    Unused,
    /// The shapes differ.
    Shape,
    /// The tensor cannot be cast to the parameter's dtype.
    #[serde(rename = "dtype")]
    DType,
    /// The tensor's values cannot be read.
    Unreadable,
    /// Two readings fit, and the user must say which is meant.
    Unclear,
    /// No parameter would be filled.
    NothingFilled,
}

/// A question that only the user can answer, with the rules for each answer.
#[derive(Clone)]
pub struct Choice {
    pub question: String,
    pub answers: Vec<Vec<Rule>>,
}

impl Fault {
    pub(super) fn new(kind: FaultKind) -> Self {
        Self {
            kind,
            expected: None,
            found: None,
            renamed: None,
            note: None,
        }
    }

    pub(super) fn about(rewriter: &Rewriter, entry: &Entry, kind: FaultKind) -> Self {
        let stored = rewriter.origin(entry);
        let was_reshaped = stored.tensor.shape() != entry.tensor.shape();
        Self {
            found: Some(entry.tensor.info(&stored.key)),
            renamed: (stored.key != entry.key).then(|| entry.key.to_string()),
            note: was_reshaped.then(|| format!("{:?} before the rules", stored.tensor.shape())),
            ..Self::new(kind)
        }
    }

    pub(super) fn expecting(self, slot: &Slot, shape: &[usize]) -> Self {
        let expected = TensorInfo {
            key: slot.path.clone(),
            shape: shape.into(),
            dtype: slot.dtype,
        };
        Self {
            expected: Some(expected),
            ..self
        }
    }

    /// Puts a note before any other.
    pub(super) fn noting(mut self, note: impl std::fmt::Display) -> Self {
        self.note = Some(match self.note {
            Some(other) => format!("{note}; {other}"),
            None => note.to_string(),
        });
        self
    }
}
