//! Copies on a server. A plan goes by a few of their values, and a load compares them all.

use super::Plan;
use super::fault::{Fault, FaultKind};
use crate::io::remote::side_by_side;
use crate::read::compare::are_equal;
use crate::rewrite::rust_string;
use crate::tensor::Tensor;

const COMPARED_AT_ONCE: usize = 8;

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
        let presumed = std::mem::take(&mut self.presumed_copies);
        let compare = |presumed: &PresumedCopy| Ok(are_equal(&presumed.copy, &presumed.original));
        let verdicts =
            side_by_side(&presumed, COMPARED_AT_ONCE, compare).expect("no comparison fails");
        for (PresumedCopy { key, copy, .. }, is_copy) in presumed.into_iter().zip(verdicts) {
            if is_copy {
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
