//! What Burn lacks, or does otherwise than PyTorch.

use burn::prelude::*;
use burn::tensor::kind::Basic;
use burn::tensor::module;
use burn::tensor::ops::AttentionModuleOptions;

/// Which keys each query sees.
#[allow(dead_code, reason = "a model needs only some")]
pub enum Mask<const D: usize> {
    None,
    /// Those up to its own position, counted from the first key.
    Causal,
    /// Those that are `true`, as in PyTorch. Burn's own masks are the other way round.
    Visible(Tensor<D, Bool>),
    /// It is added to the scores.
    Bias(Tensor<D>),
}

/// `torch.nn.functional.scaled_dot_product_attention`.
pub fn attention<const D: usize>(
    query: Tensor<D>,
    key: Tensor<D>,
    value: Tensor<D>,
    mask: Mask<D>,
    scale: Option<f64>,
) -> Tensor<D> {
    let mut dims = broadcast(query.dims(), key.dims());
    [dims[D - 2], dims[D - 1]] = [query.dims()[D - 2], key.dims()[D - 2]];
    let (hidden, bias) = match mask {
        Mask::None => (None, None),
        Mask::Causal => (
            Some(
                Tensor::<2, Bool>::tril_mask([dims[D - 2], dims[D - 1]], 0, &query.device())
                    .unsqueeze(),
            ),
            None,
        ),
        Mask::Visible(visible) => (Some(as_mask(!visible, dims)), None),
        Mask::Bias(bias) => (None, Some(as_mask(bias, dims))),
    };
    let [query, key, value] = [query, key, value].map(|x| as_heads(x, dims));
    dims[D - 1] = value.dims()[3];
    let options = AttentionModuleOptions {
        scale,
        ..Default::default()
    };
    module::attention(query, key, value, hidden, bias, options).reshape(dims)
}

/// Gives `[batch, heads, ..]` with the leading sizes of `scores`. Grouped heads are repeated.
fn as_heads<const D: usize, K: Basic>(mut x: Tensor<D, K>, scores: [usize; D]) -> Tensor<4, K> {
    for (dim, &wanted) in scores[..D - 2].iter().enumerate() {
        let times = wanted / x.dims()[dim];
        x = repeat_interleave(x, dim, times);
    }
    let (dims, heads) = (x.dims(), if D > 2 { scores[D - 3] } else { 1 });
    x.reshape([
        scores[..D - 2].iter().product::<usize>() / heads,
        heads,
        dims[D - 2],
        dims[D - 1],
    ])
}

/// Burn broadcasts a mask of four dimensions itself.
fn as_mask<const D: usize, K: Basic>(mask: Tensor<D, K>, scores: [usize; D]) -> Tensor<4, K> {
    if D <= 4 {
        mask.clone().reshape(Shape::from(
            [vec![1; 4 - D.min(4)], mask.dims().to_vec()].concat(),
        ))
    } else {
        as_heads(mask, scores)
    }
}

/// `x @ weight.T + bias`, for a weight in PyTorch's layout.
pub fn linear<const D: usize>(
    x: Tensor<D>,
    weight: Tensor<2>,
    bias: Option<Tensor<1>>,
) -> Tensor<D> {
    let product = matmul(x, weight.transpose());
    match bias {
        Some(bias) => product + bias.unsqueeze(),
        None => product,
    }
}

/// `x @ matrix`. Broadcasting the matrix instead would copy it if it is transposed.
pub fn matmul<const D: usize>(x: Tensor<D>, matrix: Tensor<2>) -> Tensor<D> {
    let (mut dims, [inputs, outputs]) = (x.dims(), matrix.dims());
    let rows = dims[..D - 1].iter().product();
    dims[D - 1] = outputs;
    x.reshape(Shape::new([rows, inputs]))
        .matmul(matrix)
        .reshape(dims)
}

fn broadcast<const D: usize>(one: [usize; D], other: [usize; D]) -> [usize; D] {
    std::array::from_fn(|dim| if one[dim] == 1 { other[dim] } else { one[dim] })
}

/// `torch.repeat_interleave`.
pub fn repeat_interleave<const D: usize, K: Basic>(
    x: Tensor<D, K>,
    dim: usize,
    times: usize,
) -> Tensor<D, K> {
    if times == 1 {
        return x;
    }
    let mut dims = x.dims();
    let rows: usize = dims[..=dim].iter().product();
    dims[dim] *= times;
    x.reshape([rows as i64, 1, -1])
        .repeat_dim(1, times)
        .reshape(dims)
}
