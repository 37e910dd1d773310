/// Applies a pool of one dimension to each of the last three in turn.
fn pool3d(x: Tensor<5>, pool: impl Fn(Tensor<3>, usize) -> Tensor<3>) -> Tensor<5> {
    (0..3).fold(x, |x, axis| {
        let lines = x.swap_dims(axis + 2, 4);
        let mut dims = lines.dims();
        let pooled = pool(lines.reshape([dims[0] as i64, -1, dims[4] as i64]), axis);
        dims[4] = pooled.dims()[2];
        pooled.reshape(dims).swap_dims(axis + 2, 4)
    })
}

/// `torch.max_pool3d`.
pub fn max_pool3d(
    x: Tensor<5>,
    kernel: [usize; 3],
    stride: [usize; 3],
    padding: [usize; 3],
    dilation: [usize; 3],
    ceil_mode: bool,
) -> Tensor<5> {
    pool3d(x, |lines, axis| {
        let options = MaxPoolOptions::new([kernel[axis]])
            .with_stride([stride[axis]])
            .with_padding([padding[axis]]);
        module::max_pool1d(
            lines,
            options
                .with_dilation([dilation[axis]])
                .with_ceil_mode(ceil_mode),
        )
    })
}

/// `torch.nn.functional.avg_pool3d`.
pub fn avg_pool3d(
    x: Tensor<5>,
    kernel: [usize; 3],
    stride: [usize; 3],
    padding: [usize; 3],
    ceil_mode: bool,
    counts_padding: bool,
) -> Tensor<5> {
    pool3d(x, |lines, axis| {
        let options = AvgPoolOptions::new([kernel[axis]])
            .with_stride([stride[axis]])
            .with_padding([padding[axis]]);
        module::avg_pool1d(
            lines,
            options
                .with_count_include_pad(counts_padding)
                .with_ceil_mode(ceil_mode),
        )
    })
}

/// `torch.nn.functional.adaptive_max_pool2d` and its kin, over the last dimensions.
pub fn adaptive_max_pool<const D: usize>(mut x: Tensor<D>, sizes: &[usize]) -> Tensor<D> {
    for (dim, &size) in (D - sizes.len()..).zip(sizes) {
        let len = x.dims()[dim];
        let window = |place: usize| {
            x.clone()
                .slice_dim(dim, place * len / size..((place + 1) * len).div_ceil(size))
                .max_dim(dim)
        };
        x = Tensor::cat((0..size).map(window).collect(), dim);
    }
    x
}

/// The length of a resized dimension.
#[derive(Clone, Copy)]
#[allow(dead_code, reason = "a model needs only some")]
pub enum Length {
    Of(usize),
    Times(f64),
}

/// PyTorch's modes of interpolation. The smooth ones are those with `antialias`.
#[derive(Clone, Copy, PartialEq)]
#[allow(dead_code, reason = "a model needs only some")]
pub enum Filter {
    Nearest,
    NearestExact,
    Linear,
    Cubic,
    SmoothLinear,
    SmoothCubic,
}

/// `torch.nn.functional.interpolate` of the last dimensions. Unlike Burn's, it samples by the factor
/// that was given, and not by the rounded sizes.
pub fn resize<const D: usize>(
    mut x: Tensor<D>,
    lengths: &[Length],
    filter: Filter,
    align_corners: bool,
) -> Tensor<D> {
    for (dim, &length) in (D - lengths.len()..D).zip(lengths).rev() {
        let len = x.dims()[dim];
        let (size, step) = match length {
            Length::Of(size) => (size, len as f32 / size as f32),
            Length::Times(factor) => ((len as f64 * factor) as usize, factor.recip() as f32),
        };
        let step = if align_corners {
            (len - 1) as f32 / (size.max(2) - 1) as f32 * f32::from(size > 1)
        } else {
            step
        };
        let all: Vec<_> = (0..size)
            .map(|place| taps(filter, place as f32, step, len, align_corners))
            .collect();
        let mut shape = [1; D];
        shape[dim] = size;
        let term = |number: usize| {
            let tap =
                |taps: &Vec<(i64, f32)>| taps.get(number).copied().unwrap_or((taps[0].0, 0.0));
            let (sources, weights): (Vec<_>, Vec<_>) = all.iter().map(tap).unzip();
            let taken = x
                .clone()
                .select(dim, Tensor::from_data(sources.as_slice(), &x.device()));
            if weights.iter().all(|&weight| weight == 1.0) {
                taken
            } else {
                taken
                    * Tensor::<1>::from_data(weights.as_slice(), (&x.device(), x.dtype()))
                        .reshape(shape)
            }
        };
        x = (0..all.iter().map(Vec::len).max().unwrap_or(0))
            .map(term)
            .reduce(|sum, term| sum + term)
            .expect("the result is not empty");
    }
    x
}

/// The sources and weights of the element at `place`, of which each covers `step` of the `len` sources.
fn taps(filter: Filter, place: f32, step: f32, len: usize, align_corners: bool) -> Vec<(i64, f32)> {
    let last = len as i64 - 1;
    let centre = if align_corners {
        place * step
    } else {
        (place + 0.5) * step - 0.5
    };
    let cubic = |a: f32, distance: f32| match distance.abs() {
        d @ ..1.0 => ((a + 2.0) * d - (a + 3.0)) * d * d + 1.0,
        d @ ..2.0 => (((d - 5.0) * d + 8.0) * d - 4.0) * a,
        _ => 0.0,
    };
    let triangle = |distance: f32| (1.0 - distance.abs()).max(0.0);
    let near = |reach: i64| (1 - reach..=reach).map(move |offset| centre.floor() as i64 + offset);
    match filter {
        Filter::Nearest => vec![(((place * step) as i64).min(last), 1.0)],
        Filter::NearestExact => vec![((((place + 0.5) * step) as i64).min(last), 1.0)],
        Filter::Linear => near(1)
            .map(|source| (source.clamp(0, last), triangle(source as f32 - centre)))
            .collect(),
        Filter::Cubic => near(2)
            .map(|source| (source.clamp(0, last), cubic(-0.75, source as f32 - centre)))
            .collect(),
        Filter::SmoothLinear | Filter::SmoothCubic => {
            let (centre, width) = ((place + 0.5) * step - 0.5, step.max(1.0));
            let weight = |source: i64| {
                let distance = (source as f32 - centre) / width;
                if filter == Filter::SmoothCubic {
                    cubic(-0.5, distance)
                } else {
                    triangle(distance)
                }
            };
            let sources =
                ((centre - 2.0 * width) as i64).max(0)..=((centre + 2.0 * width) as i64).min(last);
            let total: f32 = sources.clone().map(weight).sum();
            sources
                .map(|source| (source, weight(source) / total))
                .collect()
        }
    }
}

/// `torch.nn.functional.max_unpool2d`.
pub fn max_unpool<const D: usize>(
    x: Tensor<D>,
    indices: Tensor<D, Int>,
    [height, width]: [usize; 2],
) -> Tensor<D> {
    let mut dims = x.dims();
    let planes = dims[..D - 2].iter().product();
    [dims[D - 2], dims[D - 1]] = [height, width];
    let zeros = Tensor::zeros([planes, height * width], (&x.device(), x.dtype()));
    let flat = [planes as i64, -1];
    zeros
        .scatter(
            1,
            indices.reshape(flat),
            x.reshape(flat),
            IndexingUpdateOp::Assign,
        )
        .reshape(dims)
}

/// `torch.nn.functional.affine_grid`, for images.
pub fn affine_grid(
    theta: Tensor<3>,
    [height, width]: [usize; 2],
    align_corners: bool,
) -> Tensor<4> {
    let line = |len: usize| {
        let end = if align_corners && len > 1 {
            1.0
        } else {
            1.0 - 1.0 / len as f64
        };
        linspace(-end, end, len, &theta.device())
    };
    let [across, down] = [
        line(width).unsqueeze_dim::<2>(0),
        line(height).unsqueeze_dim(1),
    ]
    .map(|line| line.expand([height, width]));
    let points = Tensor::stack::<3>(vec![across.clone(), down, across.ones_like()], 2);
    let batch = theta.dims()[0];
    points
        .reshape([1, height * width, 3])
        .matmul(theta.transpose())
        .reshape([batch, height, width, 2])
}
