//! Mistakes in the order of axes.

use crate::tensor::Tensor;

/// The port's tensor as it would be without a mistake in its axes.
pub struct Rearrangement {
    pub cause: String,
    pub tensor: Tensor,
}

pub fn rearrangements(actual: &Tensor, expected: &Tensor) -> Vec<Rearrangement> {
    let rank = actual.shape().len();
    let mut found = Vec::new();
    let mut add = |cause, tensor| found.push(Rearrangement { cause, tensor });
    for second in 0..rank {
        for first in 0..second {
            let mut order: Vec<_> = (0..rank).collect();
            order.swap(first, second);
            add(
                format!("axes {first} and {second} are swapped"),
                actual.permute(&order),
            );
            if actual.shape() == expected.shape() {
                let before_reshape = actual.reshape(expected.permute(&order).shape());
                add(
                    format!("axes {first} and {second} were swapped before a reshape"),
                    before_reshape.permute(&order),
                );
            }
        }
    }
    // Channels first against channels last.
    if rank > 3 {
        for (from, to) in [(1, rank - 1), (rank - 1, 1)] {
            let mut order: Vec<_> = (0..rank).filter(|&axis| axis != from).collect();
            order.insert(to, from);
            add(
                format!("axis {from} belongs at {to}"),
                actual.permute(&order),
            );
        }
    }
    if actual.shape() != expected.shape() && actual.count() == expected.count() {
        add(
            "the same values in another shape".into(),
            actual.reshape(expected.shape()),
        );
    }
    found
}
