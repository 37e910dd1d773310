//! The sizes for which the port computes what PyTorch does.

use burn::prelude::*;

/// Panics for any others.
#[allow(clippy::all, reason = "the conditions are PyTorch's own")]
pub fn check(input_ids: &Tensor<2, Int>) {
    let batch = input_ids.dims()[0] as i64;
    let length = input_ids.dims()[1] as i64;
    expect_shape("input_ids", input_ids.dims(), [batch, length]);
    assert!(
        length <= 16,
        "the exported model needs `length <= 16`, but length is {length}"
    );
}

fn expect_shape<const D: usize>(name: &str, actual: [usize; D], expected: [i64; D]) {
    assert!(
        actual.map(|len| len as i64) == expected,
        "`{name}` has the shape {actual:?}, but the port needs {expected:?}; a size is fixed unless it differed between the exported samples"
    );
}
