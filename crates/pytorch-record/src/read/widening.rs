//! Sending 16-bit floats as they are stored, for the device to widen to f32. That halves what the
//! host writes and the bus carries.

use super::{Request, cast};
use crate::tensor::DType;

/// For less, loading the kernel costs more than it saves.
const WORTH_A_KERNEL: usize = 512 << 20;
/// Smaller tensors are widened on the host all the same.
const LEAST_ELEMENTS: usize = 1 << 16;

/// The requests, each with the dtype in which to send it. `widen` tries the device on some values.
pub fn as_sent(
    requests: &[&Request],
    widen: impl Fn(DType, &[u16]) -> Option<Vec<f32>>,
) -> Vec<Request> {
    let mut sent: Vec<Request> = requests.iter().copied().cloned().collect();
    for narrow in [DType::BF16, DType::F16] {
        let may_be_narrow = |request: &Request| {
            request.dtype == DType::F32
                && request.tensor.fetched_as(DType::F32) == narrow
                && request.tensor.count() >= LEAST_ELEMENTS
        };
        let bytes: usize = sent
            .iter()
            .filter(|request| may_be_narrow(request))
            .map(Request::byte_len)
            .sum();
        if bytes >= WORTH_A_KERNEL && is_exact(narrow, &widen) {
            for request in sent.iter_mut().filter(|request| may_be_narrow(request)) {
                request.dtype = narrow;
            }
        }
    }
    sent
}

/// Tries every value, since a device may lack the kernel or turn the smallest values into zeros.
fn is_exact(narrow: DType, widen: impl Fn(DType, &[u16]) -> Option<Vec<f32>>) -> bool {
    let all: Vec<u16> = (0..=u16::MAX).collect();
    let mut expected = vec![0f64; all.len()];
    cast::widen(narrow, bytemuck::cast_slice(&all), &mut expected);
    let is_same = |(&actual, expected): (&f32, f64)| {
        f64::from(actual).to_bits() == expected.to_bits() || (actual.is_nan() && expected.is_nan())
    };
    widen(narrow, &all).is_some_and(|actual| actual.iter().zip(expected).all(is_same))
}
