//! Copies on a server. A plan goes by a few of their values, and a load compares them all.

use super::Plan;
use super::fault::{Fault, FaultKind};
use crate::read::compare::are_equal;
use crate::rewrite::rust_string;
use crate::tensor::Tensor;

/// A tensor that may go unused only if it equals one that is used.
pub struct PresumedCopy {
    key: String,
    pub copy: Tensor,
    original: Tensor,
}

impl Plan {
    /// Does nothing for tensors that are at hand, which were compared whole.
    pub(super) fn presume_copy(&mut self, key: &str, copy: &Tensor, original: &Tensor) {
        if copy.is_remote() || original.is_remote() {
            self.presumed_copies.push(PresumedCopy {
                key: key.into(),
                copy: copy.clone(),
                original: original.clone(),
            });
        }
    }

    pub fn compare_presumed_copies(&mut self) {
        for PresumedCopy {
            key,
            copy,
            original,
        } in std::mem::take(&mut self.presumed_copies)
        {
            if are_equal(&copy, &original) {
                continue;
            }
            let fault = Fault {
                found: Some(copy.info(&key)),
                ..Fault::new(FaultKind::Unclear)
            };
            self.faults
                .push(fault.noting("unused, and only in part a copy of a tensor that is used"));
            let pattern = rust_string(&format!("^{}$", regex::escape(&key)));
            self.advice.push(format!("Give {key} a parameter of its own. To do without it, add .with_allow_unused({pattern})."));
        }
    }
}
