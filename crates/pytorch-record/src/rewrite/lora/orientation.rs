//! Whether a weight is `[out, in]`, as a Linear's, or `[in, out]`, as a Conv1D's or an embedding's.
//!
//! PEFT corrects `fan_in_fan_out` for each layer and saves the last value, so that setting alone
//! cannot be trusted.

use crate::key::Key;
use foldhash::HashMap;

#[derive(Clone, Copy, PartialEq)]
pub enum Orientation {
    OutputsFirst,
    InputsFirst,
}

/// What the weights that are not square show, for each parent module.
#[derive(Default)]
pub struct Evidence(HashMap<String, Seen>);

#[derive(Clone, Copy, Default)]
struct Seen {
    outputs_first: bool,
    inputs_first: bool,
}

impl Evidence {
    /// Notes a weight of this shape in a module with so many outputs.
    pub fn observe(&mut self, key: &str, shape: &[usize], outputs: usize) {
        if let &[rows, columns] = shape
            && rows != columns
        {
            let seen = self.0.entry(parent(key).into()).or_default();
            seen.inputs_first |= columns == outputs;
            seen.outputs_first |= columns != outputs;
        }
    }

    /// A square weight lies as its siblings do, or else as `stated` in a base of one kind.
    pub fn of_square(&self, key: &str, stated: Orientation) -> Option<Orientation> {
        let siblings = self.0.get(parent(key)).copied().unwrap_or_default();
        match (siblings.outputs_first, siblings.inputs_first) {
            (false, true) => Some(Orientation::InputsFirst),
            (true, false) if stated == Orientation::OutputsFirst => Some(stated),
            _ if self.0.values().any(|seen| seen.inputs_first) => None,
            _ => Some(stated),
        }
    }
}

fn parent(key: &str) -> &str {
    Key(key).parent().parent().0
}
