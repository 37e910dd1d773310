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

/// `torch.roll`: a positive shift moves elements towards the end.
pub fn roll<const D: usize, K: Basic>(x: Tensor<D, K>, dim: usize, shift: i64) -> Tensor<D, K> {
    let len = x.dims()[dim];
    match shift.rem_euclid(len as i64) as usize {
        0 => x,
        moved => Tensor::cat(
            vec![
                x.clone().narrow(dim, len - moved, moved),
                x.narrow(dim, 0, len - moved),
            ],
            dim,
        ),
    }
}

/// Pads the last dimensions with a value, before and after. A negative amount cuts.
pub fn pad<const D: usize, K: Basic, E: ElementConversion + Copy>(
    mut x: Tensor<D, K>,
    amounts: &[[i64; 2]],
    value: E,
) -> Tensor<D, K> {
    for (dim, &[before, after]) in (D - amounts.len()..).zip(amounts) {
        let margin = |len: i64| {
            let mut dims = x.dims();
            dims[dim] = len as usize;
            Tensor::full(dims, value, (&x.device(), x.dtype()))
        };
        let kept = (-before).max(0)..x.dims()[dim] as i64 + after.min(0);
        let parts = [
            (before > 0).then(|| margin(before)),
            Some(x.clone().slice_dim(dim, kept)),
            (after > 0).then(|| margin(after)),
        ];
        x = Tensor::cat(parts.into_iter().flatten().collect(), dim);
    }
    x
}

/// How a tensor goes on past its ends.
#[derive(Clone, Copy)]
#[allow(dead_code, reason = "a model needs only some")]
pub enum Edge {
    Reflect,
    Replicate,
    Circular,
}

/// Pads the last dimensions with their own elements, before and after.
pub fn extend<const D: usize, K: Basic>(
    mut x: Tensor<D, K>,
    amounts: &[[i64; 2]],
    edge: Edge,
) -> Tensor<D, K> {
    for (dim, &[before, after]) in (D - amounts.len()..).zip(amounts) {
        let last = x.dims()[dim] as i64 - 1;
        let source = |place: i64| match edge {
            Edge::Reflect => last - (last - place.abs()).abs(),
            Edge::Replicate => place.clamp(0, last),
            Edge::Circular => place.rem_euclid(last + 1),
        };
        let sources: Vec<_> = (-before..=last + after).map(source).collect();
        let sources = Tensor::from_data(sources.as_slice(), &x.device());
        x = x.select(dim, sources);
    }
    x
}

/// `torch.pixel_shuffle`.
pub fn pixel_shuffle<const D: usize>(x: Tensor<D>, factor: usize) -> Tensor<D> {
    let mut dims = x.dims();
    let [height, width] = [dims[D - 2], dims[D - 1]];
    let planes = x.shape().num_elements() / (factor * factor * height * width);
    [dims[D - 3], dims[D - 2], dims[D - 1]] = [
        dims[D - 3] / (factor * factor),
        height * factor,
        width * factor,
    ];
    x.reshape([planes, factor, factor, height, width])
        .permute([0, 3, 1, 4, 2])
        .reshape(dims)
}

/// `torch.pixel_unshuffle`.
pub fn pixel_unshuffle<const D: usize>(x: Tensor<D>, factor: usize) -> Tensor<D> {
    let mut dims = x.dims();
    let [height, width] = [dims[D - 2] / factor, dims[D - 1] / factor];
    let planes = dims[..D - 2].iter().product();
    [dims[D - 3], dims[D - 2], dims[D - 1]] = [dims[D - 3] * factor * factor, height, width];
    x.reshape([planes, height, factor, width, factor])
        .permute([0, 2, 4, 1, 3])
        .reshape(dims)
}

/// `torch.channel_shuffle`.
pub fn channel_shuffle<const D: usize>(x: Tensor<D>, groups: usize) -> Tensor<D> {
    let dims = x.dims();
    x.reshape([
        dims[0],
        groups,
        dims[1] / groups,
        dims[2..].iter().product(),
    ])
    .swap_dims(1, 2)
    .reshape(dims)
}
