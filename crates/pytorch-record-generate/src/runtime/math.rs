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

/// `torch.nn.functional.bilinear`.
pub fn bilinear<const D: usize>(
    left: Tensor<D>,
    right: Tensor<D>,
    weight: Tensor<3>,
    bias: Option<Tensor<1>>,
) -> Tensor<D> {
    let product = Tensor::<D>::einsum(
        "...i,oij,...j->...o",
        [left.into(), weight.into(), right.into()],
    );
    match bias {
        Some(bias) => product + bias.unsqueeze(),
        None => product,
    }
}

/// `torch.where`, which broadcasts all three.
pub fn choose<const D: usize, K: Basic>(
    condition: Tensor<D, Bool>,
    chosen: Tensor<D, K>,
    otherwise: Tensor<D, K>,
) -> Tensor<D, K> {
    let shape = broadcast(broadcast(condition.dims(), chosen.dims()), otherwise.dims());
    otherwise.expand::<D, _>(Shape::new(shape)).mask_where(
        condition.expand(Shape::new(shape)),
        chosen.expand(Shape::new(shape)),
    )
}

fn broadcast<const D: usize>(one: [usize; D], other: [usize; D]) -> [usize; D] {
    std::array::from_fn(|dim| if one[dim] == 1 { other[dim] } else { one[dim] })
}

/// Python's `//`. Burn's division of integers rounds towards zero.
pub fn floor_divide<const D: usize, K: Numeric>(
    x: Tensor<D, K>,
    divisor: Tensor<D, K>,
) -> Tensor<D, K> {
    (x.clone() - x.remainder(divisor.clone())) / divisor
}

/// A cast to a narrow integer type, whose values are `range`.
pub fn wrap<const D: usize>(x: Tensor<D, Int>, range: std::ops::Range<i64>) -> Tensor<D, Int> {
    (x - range.start).remainder_scalar(range.end - range.start) + range.start
}

/// `exp(x) - 1`, which stays exact near zero.
pub fn expm1<const D: usize>(x: Tensor<D>) -> Tensor<D> {
    (x.clone() / 2.0).tanh() * (x.exp() + 1.0)
}

/// `torch.sinc`.
pub fn sinc<const D: usize>(x: Tensor<D>) -> Tensor<D> {
    let is_zero = x.clone().equal_elem(0.0);
    let angle = x.mask_fill(is_zero.clone(), 1.0) * std::f64::consts::PI;
    (angle.clone().sin() / angle).mask_fill(is_zero, 1.0)
}

/// `torch.nan_to_num`.
pub fn nan_to_num<const D: usize>(x: Tensor<D>, nan: f64, highest: f64, lowest: f64) -> Tensor<D> {
    let [is_highest, is_lowest] =
        [f64::INFINITY, f64::NEG_INFINITY].map(|bound| x.clone().equal_elem(bound));
    x.clone()
        .mask_fill(x.is_nan(), nan)
        .mask_fill(is_highest, highest)
        .mask_fill(is_lowest, lowest)
}

/// `torch.arange` in floats.
pub fn arange(start: f64, end: f64, step: f64, device: &Device) -> Tensor<1> {
    let count = ((end - start) / step).ceil() as usize;
    progression(start, step, count, device)
}

/// `torch.linspace`.
pub fn linspace(start: f64, end: f64, count: usize, device: &Device) -> Tensor<1> {
    progression(
        start,
        (end - start) / (count.max(2) - 1) as f64,
        count,
        device,
    )
}

fn progression(start: f64, step: f64, count: usize, device: &Device) -> Tensor<1> {
    let values: Vec<_> = (0..count)
        .map(|index| start + step * index as f64)
        .collect();
    Tensor::from_data(values.as_slice(), device)
}

/// `torch.bucketize`.
pub fn bucketize<const D: usize>(
    x: Tensor<D>,
    boundaries: Tensor<1>,
    is_right: bool,
) -> Tensor<D, Int> {
    let dims = x.dims();
    let (column, row) = (x.reshape([-1, 1]), boundaries.unsqueeze());
    let is_past = if is_right {
        column.greater_equal(row)
    } else {
        column.greater(row)
    };
    is_past.int().sum_dim(1).reshape(dims)
}

/// `torch.diff`.
pub fn diff<const D: usize, K: Numeric>(x: Tensor<D, K>, dim: usize, times: usize) -> Tensor<D, K> {
    (0..times).fold(x, |x, _| {
        x.clone().slice_dim(dim, 1..) - x.slice_dim(dim, ..-1)
    })
}

/// `torch.logsumexp` with `keepdim`.
pub fn logsumexp<const D: usize>(x: Tensor<D>, dims: &[usize]) -> Tensor<D> {
    let largest = x.clone().detach().max_dims(dims);
    let shift = largest.clone().mask_fill(largest.is_inf(), 0.0);
    (x - shift.clone()).exp().sum_dims(dims).log() + shift
}

/// `torch.var` with `keepdim`.
pub fn variance<const D: usize>(x: Tensor<D>, dims: &[usize], correction: f64) -> Tensor<D> {
    let count: usize = dims.iter().map(|&dim| x.dims()[dim]).product();
    (x.clone() - x.mean_dims(dims)).square().sum_dims(dims) / (count as f64 - correction).max(0.0)
}

/// `torch.linalg.vector_norm` with `keepdim`.
pub fn norm<const D: usize>(x: Tensor<D>, dims: &[usize], order: f64) -> Tensor<D> {
    match order {
        2.0 => x.square().sum_dims(dims).sqrt(),
        0.0 => x.not_equal_elem(0.0).float().sum_dims(dims),
        f64::INFINITY => x.abs().max_dims(dims),
        f64::NEG_INFINITY => x.abs().min_dims(dims),
        _ => x
            .abs()
            .powf_scalar(order)
            .sum_dims(dims)
            .powf_scalar(order.recip()),
    }
}

/// Gives `dims` a mean of 0 and a variance of 1.
pub fn standardize<const D: usize>(x: Tensor<D>, dims: &[usize], epsilon: f64) -> Tensor<D> {
    let centred = x.clone() - x.mean_dims(dims);
    rms_norm(centred, dims, epsilon)
}

/// Gives `dims` a mean square of 1.
pub fn rms_norm<const D: usize>(x: Tensor<D>, dims: &[usize], epsilon: f64) -> Tensor<D> {
    x.clone() / (x.square().mean_dims(dims) + epsilon).sqrt()
}

/// `torch.nn.functional.group_norm` without a weight and a bias.
pub fn group_norm<const D: usize>(x: Tensor<D>, groups: usize, epsilon: f64) -> Tensor<D> {
    let dims = x.dims();
    standardize(x.reshape([(dims[0] * groups) as i64, -1]), &[1], epsilon).reshape(dims)
}

/// A constant from little-endian `f32`.
pub fn floats(bytes: &[u8], device: &Device) -> Tensor<1> {
    let values: Vec<_> = bytes
        .as_chunks()
        .0
        .iter()
        .copied()
        .map(f32::from_le_bytes)
        .collect();
    Tensor::from_data(values.as_slice(), device)
}

/// A constant from little-endian `i32`.
pub fn ints(bytes: &[u8], device: &Device) -> Tensor<1, Int> {
    let values: Vec<_> = bytes
        .as_chunks()
        .0
        .iter()
        .copied()
        .map(i32::from_le_bytes)
        .collect();
    Tensor::from_data(values.as_slice(), device)
}

/// `torch.nn.functional.nll_loss` without a reduction. The classes are along dimension 1.
pub fn nll_loss<const D: usize, const T: usize>(
    log_probabilities: Tensor<D>,
    target: Tensor<T, Int>,
    ignored: i64,
) -> Tensor<T> {
    let is_ignored = target.clone().equal_elem(ignored);
    let chosen =
        log_probabilities.gather(1, target.mask_fill(is_ignored.clone(), 0).unsqueeze_dim(1));
    (-chosen).squeeze_dim(1).mask_fill(is_ignored, 0.0)
}

/// `torch.histc`.
pub fn histogram<const D: usize>(x: Tensor<D>, bins: usize, min: f64, max: f64) -> Tensor<1, Int> {
    let x = x.reshape([-1]);
    let is_inside = x.clone().greater_equal_elem(min) & x.clone().lower_equal_elem(max);
    let places = ((x - min) * bins as f64 / (max - min))
        .int()
        .clamp(0, bins as i64 - 1);
    Tensor::zeros([bins], &places.device()).select_assign(
        0,
        places,
        is_inside.int(),
        IndexingUpdateOp::Add,
    )
}

/// Multiplies each run of rows, up to its end in `ends`, by its own matrix. Later rows give zeros.
pub fn grouped_matmul(x: Tensor<2>, matrices: Tensor<3>, ends: Tensor<1, Int>) -> Tensor<2> {
    let (mut products, mut start) = (Vec::new(), 0);
    for (group, end) in ends
        .into_data()
        .iter::<i64>()
        .map(|end| end as usize)
        .enumerate()
    {
        if end > start {
            products.push(
                x.clone()
                    .narrow(0, start, end - start)
                    .matmul(matrices.clone().select_dim(0, group)),
            );
            start = end;
        }
    }
    products.push(Tensor::zeros(
        [x.dims()[0] - start, matrices.dims()[2]],
        (&x.device(), x.dtype()),
    ));
    Tensor::cat(products, 0)
}

/// Burn combines only integers of one width.
pub fn as_device_int<const D: usize>(x: Tensor<D, Int>) -> Tensor<D, Int> {
    let dtype = x.device().settings().int_dtype;
    x.cast(dtype)
}

/// `torch.nn.functional.smooth_l1_loss` of a difference, without a reduction.
pub fn smooth_l1<const D: usize>(difference: Tensor<D>, beta: f64) -> Tensor<D> {
    let near = difference.clone().abs().clamp_max(beta);
    difference.abs() - near.clone() + near.square() * if beta > 0.0 { 0.5 / beta } else { 0.0 }
}

/// `x * log(y)`, which is 0 where `x` is.
pub fn xlogy<const D: usize>(x: Tensor<D>, y: Tensor<D>) -> Tensor<D> {
    x.clone() * choose(x.equal_elem(0.0), y.ones_like(), y).log()
}

/// `torch.isin`.
pub fn is_in<const D: usize>(x: Tensor<D>, set: Tensor<1>) -> Tensor<D, Bool> {
    let dims = x.dims();
    x.reshape([-1, 1])
        .equal(set.unsqueeze())
        .any_dim(1)
        .reshape(dims)
}

/// `torch.median` with `keepdim`: of two in the middle, the lower.
pub fn median<const D: usize, K: Ordered>(x: Tensor<D, K>, dim: usize) -> Tensor<D, K> {
    let middle = (x.dims()[dim] - 1) / 2;
    x.sort(dim).narrow(dim, middle, 1)
}
