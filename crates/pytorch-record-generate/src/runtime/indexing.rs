/// Replaces a slice of one dimension.
pub fn assign<const D: usize, K: Basic>(
    x: Tensor<D, K>,
    dim: usize,
    part: impl Into<Slice>,
    values: Tensor<D, K>,
) -> Tensor<D, K> {
    let mut slices = [Slice::full(); D];
    slices[dim] = part.into();
    x.slice_assign(slices, values)
}

/// `x[a, b]`, from each tensor of indices with its dimension. The result has rank `R`.
pub fn index<const R: usize, const D: usize, const I: usize, K: Basic>(
    x: Tensor<D, K>,
    indices: Vec<(usize, Tensor<I, Int>)>,
) -> Tensor<R, K> {
    let (dims, indexed) = (
        x.dims(),
        indices.iter().map(|(dim, _)| *dim).collect::<Vec<_>>(),
    );
    let mut positions = Tensor::<I, Int>::zeros([1; I], &x.device());
    for (dim, index) in indices {
        let len = dims[dim] as i64;
        positions = positions * len + (index.clone() + index.lower_elem(0).int() * len);
    }
    // The indices' own dimensions come first, unless those that they replace are adjacent.
    let are_adjacent = indexed.windows(2).all(|pair| pair[0] + 1 == pair[1]);
    let first = if are_adjacent { indexed[0] } else { 0 };
    let after: Vec<_> = (first..D).filter(|dim| !indexed.contains(dim)).collect();
    let order: Vec<_> = (0..first)
        .chain(indexed.iter().copied())
        .chain(after.iter().copied())
        .collect();
    let sizes = |axes: &[usize]| axes.iter().map(|&dim| dims[dim]).collect::<Vec<_>>();
    let own = if R == D - indexed.len() {
        Vec::new()
    } else {
        positions.dims().to_vec()
    };
    let shape = Shape::from([&dims[..first], &own, &sizes(&after)].concat());
    if shape.num_elements() == 0 {
        return Tensor::empty(shape, (&x.device(), x.dtype()));
    }
    let blocks = [&dims[..first], &sizes(&indexed), &sizes(&after)]
        .map(|sizes| sizes.iter().product::<usize>());
    x.permute(std::array::from_fn(|dim| order[dim]))
        .reshape(blocks)
        .select(1, positions.reshape([-1]))
        .reshape(shape)
}

/// `x[a, b] = values`, where `x[a, b]` has rank `R`.
pub fn index_put<const R: usize, const D: usize, const I: usize, const V: usize, K: Basic>(
    x: Tensor<D, K>,
    indices: Vec<(usize, Tensor<I, Int>)>,
    values: Tensor<V, K>,
    update: IndexingUpdateOp,
) -> Tensor<D, K> {
    let positions: Tensor<R, Int> = index(positions_in(&x), indices);
    let values = values.expand(positions.shape());
    put(x, positions, values, update)
}

/// The indices of a mask that starts at dimension `first`.
pub fn where_true<const D: usize>(
    first: usize,
    mask: Tensor<D, Bool>,
) -> Vec<(usize, Tensor<1, Int>)> {
    let none = vec![Tensor::empty([0], &mask.device()); D];
    let found = mask.nonzero();
    (first..)
        .zip(if found.is_empty() { none } else { found })
        .collect()
}

/// Each element's place in C order.
fn positions_in<const D: usize, K: Basic>(x: &Tensor<D, K>) -> Tensor<D, Int> {
    Tensor::arange(0..x.shape().num_elements() as i64, &x.device()).reshape(x.dims())
}

fn put<const D: usize, const R: usize, K: Basic>(
    x: Tensor<D, K>,
    positions: Tensor<R, Int>,
    values: Tensor<R, K>,
    update: IndexingUpdateOp,
) -> Tensor<D, K> {
    if positions.shape().num_elements() == 0 {
        return x;
    }
    let dims = x.dims();
    x.reshape([-1])
        .select_assign(0, positions.reshape([-1]), values.reshape([-1]), update)
        .reshape(dims)
}

/// `torch.masked_scatter`.
pub fn masked_scatter<const D: usize, K: Basic>(
    x: Tensor<D, K>,
    mask: Tensor<D, Bool>,
    source: Tensor<1, K>,
) -> Tensor<D, K> {
    let (dims, mask) = (x.dims(), mask.expand(x.dims()));
    let places = (mask.clone().int().reshape([-1]).cumsum(0) - 1).clamp_min(0);
    x.mask_where(mask, source.select(0, places).reshape(dims))
}

/// `torch.gather`, whose indices may be smaller than `x` in every dimension.
pub fn gather<const D: usize, K: Basic>(
    x: Tensor<D, K>,
    dim: usize,
    indices: Tensor<D, Int>,
) -> Tensor<D, K> {
    let mut corner = indices.dims();
    corner[dim] = x.dims()[dim];
    x.slice(corner.map(|len| 0..len)).gather(dim, indices)
}

/// `torch.take_along_dim`, which broadcasts.
pub fn take_along_dim<const D: usize, K: Basic>(
    x: Tensor<D, K>,
    dim: usize,
    indices: Tensor<D, Int>,
) -> Tensor<D, K> {
    let [mut all, mut taken] = [broadcast(x.dims(), indices.dims()); 2];
    [all[dim], taken[dim]] = [x.dims()[dim], indices.dims()[dim]];
    x.expand(all).gather(dim, indices.expand(taken))
}

/// `torch.scatter`, whose indices may be smaller than `x` and than `values`.
pub fn scatter<const D: usize, K: Basic>(
    x: Tensor<D, K>,
    dim: usize,
    indices: Tensor<D, Int>,
    values: Tensor<D, K>,
    update: IndexingUpdateOp,
) -> Tensor<D, K> {
    let values = values.slice(indices.dims().map(|len| 0..len));
    let positions = gather(positions_in(&x), dim, indices);
    put(x, positions, values, update)
}

/// `torch.diagonal`. The result has rank `R`.
pub fn diagonal<const R: usize, const D: usize, K: Basic>(
    x: Tensor<D, K>,
    offset: i64,
    [rows, columns]: [usize; 2],
) -> Tensor<R, K> {
    let starts = [(-offset).max(0), offset.max(0)];
    let len = (x.dims()[rows] as i64 - starts[0])
        .min(x.dims()[columns] as i64 - starts[1])
        .max(0);
    let [down, across] = starts.map(|start| Tensor::arange(start..start + len, &x.device()));
    let order: Vec<_> = (0..D)
        .filter(|&dim| dim != rows && dim != columns)
        .chain([rows, columns])
        .collect();
    index(
        x.permute(std::array::from_fn(|dim| order[dim])),
        vec![(D - 2, down), (D - 1, across)],
    )
}

/// `torch.diagonal_scatter`.
pub fn assign_diagonal<const D: usize, const R: usize, K: Basic>(
    x: Tensor<D, K>,
    offset: i64,
    dims: [usize; 2],
    values: Tensor<R, K>,
) -> Tensor<D, K> {
    let positions = diagonal(positions_in(&x), offset, dims);
    put(x, positions, values, IndexingUpdateOp::Assign)
}
