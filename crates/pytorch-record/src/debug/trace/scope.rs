//! Checks that follow a model's modules without each knowing its whole path.

use std::fmt::Display;

use super::Trace;
use crate::debug::printer::FrameworkTensor;
use crate::key::Key;

/// A place among the modules of a [`Trace`], which a `forward` hands on to its parts. Generated
/// ports use it.
///
/// The default scope is switched off, and costs nothing.
#[derive(Debug, Clone, Default)]
pub struct Scope<'a> {
    trace: Option<&'a Trace>,
    path: String,
}

impl Trace {
    /// The scope of the whole model.
    pub fn scope(&self) -> Scope<'_> {
        Scope {
            trace: self.recording.is_some().then_some(self),
            path: String::new(),
        }
    }
}

impl Scope<'_> {
    /// The scope of a module inside this one, by PyTorch's name for it.
    #[must_use]
    pub fn at(&self, name: impl Display) -> Self {
        match self.trace {
            Some(trace) => Self {
                trace: Some(trace),
                path: Key(&self.path).child(&name.to_string()),
            },
            None => Self::default(),
        }
    }

    /// Compares `tensor` with the closest of this module's outputs that have its shape, and hands it
    /// back. If the trace has none, nothing is compared.
    pub fn check<T: FrameworkTensor>(&self, tensor: T) -> T {
        match self.trace {
            Some(trace) => trace.check_closest(&self.path, tensor),
            None => tensor,
        }
    }
}
