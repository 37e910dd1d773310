//! Follows a transfer down a tensor's description. Rearrangements only redirect it, and uniform
//! arithmetic moves to where it ends, so that each element is moved once however long the chain is.

use smallvec::{SmallVec, smallvec};

use super::raw::transfer::{Cut, Transfer};
use super::{Context, PIECE_BYTES};
use crate::error::Result;
use crate::tensor::expression::{Derived, Operation};
use crate::tensor::layout::{Block, coordinates};
use crate::tensor::{DType, Dims, Layout, Tensor, Tile, Tiles};

/// Reshapes whose sizes do not divide each other cut a transfer into fragments, which may each read
/// the same stored bytes. Past this many, the array is read in its own order instead.
const MOST_FRAGMENTS: usize = 4;
/// Tiles that interleave in the output are read this many at a time, into a part that stays cached.
const INTERLEAVED_TILES: usize = 64;

/// What a transfer has gathered on its way down.
#[derive(Clone, Copy)]
struct Route<'a> {
    context: Context<'a>,
    dtype: DType,
    /// The innermost of the operations that are still to be done.
    deferred: Option<&'a Deferred<'a>>,
    /// How many it is one of.
    fragments: usize,
    /// Whether it fills scratch memory in which its tiles are rows.
    is_in_rows: bool,
}

struct Deferred<'a> {
    operation: &'a Derived,
    outer: Option<&'a Deferred<'a>>,
}

/// A transfer's elements as coordinates in an array of some shape.
struct Walk {
    /// It reaches past the shape where the walk runs over the end of a row.
    bounds: Block,
    /// For each of the transfer's axes.
    steps: SmallVec<[Dims; 4]>,
}

/// How to keep a walk from running over the end of a row.
enum Mend {
    Fold { axis: usize, period: usize },
    Cut(Cut),
}

impl Context<'_> {
    /// Carries out a transfer from the array under `tensor`.
    pub(super) fn copy(self, tensor: &Tensor, dtype: DType, transfer: Transfer<'_>) -> Result<()> {
        if transfer.count() == 0 {
            return tensor.problem().map_or(Ok(()), |error| Err(error.clone()));
        }
        Route::new(self, dtype).follow(tensor, transfer)
    }

    /// Carries out a transfer of one run from an array of tiles.
    pub(super) fn copy_run(
        self,
        tiles: &Tiles,
        shape: &[usize],
        dtype: DType,
        run: Transfer<'_>,
    ) -> Result<()> {
        let parts = split_at_rows(run, shape, usize::MAX).expect("there is no limit");
        parts
            .into_iter()
            .try_for_each(|part| Route::new(self, dtype).enter_tiles(tiles, shape, part))
    }
}

impl<'a> Route<'a> {
    fn new(context: Context<'a>, dtype: DType) -> Self {
        Self {
            context,
            dtype,
            deferred: None,
            fragments: 1,
            is_in_rows: false,
        }
    }

    fn follow(mut self, tensor: &Tensor, transfer: Transfer<'_>) -> Result<()> {
        self.context.is_share |= tensor.is_share;
        let Some(derived) = tensor.derivation() else {
            return self.end(tensor, transfer);
        };
        let deferred = Deferred {
            operation: derived,
            outer: self.deferred,
        };
        match (&derived.operation, derived.operation.uniform_input()) {
            (Operation::Tiled(tiles), _) => {
                self.pass(tensor, &derived.shape, transfer, |route, part| {
                    route.enter_tiles(tiles, &derived.shape, part)
                })
            }
            (Operation::Packed(input), _) => {
                self.enter_input(tensor, input, self.deferred, transfer)
            }
            (_, Some(input)) if !derived.is_in_runs => {
                self.enter_input(tensor, input, Some(&deferred), transfer)
            }
            _ => self.end(tensor, transfer),
        }
    }

    fn enter_input(
        self,
        tensor: &Tensor,
        input: &Tensor,
        deferred: Option<&Deferred<'_>>,
        transfer: Transfer<'_>,
    ) -> Result<()> {
        let layout = input.layout.coalesced();
        self.pass(tensor, &layout.shape, transfer, |route, mut part| {
            let locate = |position| layout.distance(&coordinates(&layout.shape, position));
            part.redirect(layout.offset + locate(part.start()), locate);
            Route { deferred, ..route }.follow(input, part)
        })
    }

    /// Hands `enter` the transfer in parts that move along the dimensions of `shape`, which is that
    /// of the array under `tensor`. If that takes too many, the route ends at this array.
    fn pass(
        mut self,
        tensor: &Tensor,
        shape: &[usize],
        transfer: Transfer<'_>,
        enter: impl Fn(Self, Transfer<'_>) -> Result<()>,
    ) -> Result<()> {
        let is_one_run = transfer.axes().len() <= 1 && transfer.count() == transfer.span();
        let most = if is_one_run {
            2 * shape.len() + MOST_FRAGMENTS
        } else {
            MOST_FRAGMENTS / self.fragments
        };
        // A trial tells whether to start, since parts cannot be joined again.
        if split_at_rows(transfer.without_output(), shape, most).is_none() {
            return self.end_early(&tensor.with_layout(Layout::contiguous(shape)), transfer);
        }
        let parts = split_at_rows(transfer, shape, most).expect("the trial took the same steps");
        if !is_one_run {
            self.fragments *= parts.len();
        }
        parts.into_iter().try_for_each(|part| enter(self, part))
    }

    fn end_early(self, array: &Tensor, transfer: Transfer<'_>) -> Result<()> {
        if array.is_in_runs() {
            return self.end(array, transfer);
        }
        // What is deferred must round once, from all the digits.
        let dtype = self.deferred.map_or(self.dtype, |_| DType::F64);
        let copy = self.context.reordered(array, dtype, transfer.count())?;
        self.end(copy.as_ref().unwrap_or(array), transfer)
    }

    fn enter_tiles(self, tiles: &Tiles, shape: &[usize], transfer: Transfer<'_>) -> Result<()> {
        let near = tiles.overlapping(&Walk::new(&transfer, shape).bounds);
        self.distribute(&near, shape, transfer)
    }

    /// Distributes a transfer that may run over the ends of rows.
    fn distribute_any(self, near: &[&Tile], shape: &[usize], transfer: Transfer<'_>) -> Result<()> {
        let parts = split_at_rows(transfer, shape, usize::MAX).expect("there is no limit");
        parts
            .into_iter()
            .try_for_each(|part| self.distribute(near, shape, part))
    }

    /// Halves the transfer at the edges of tiles until each part lies in one.
    fn distribute(self, near: &[&Tile], shape: &[usize], mut transfer: Transfer<'_>) -> Result<()> {
        let walk = Walk::new(&transfer, shape);
        let tiles: SmallVec<[&Tile; 8]> = near
            .iter()
            .copied()
            .filter(|tile| tile.place.overlaps(&walk.bounds))
            .collect();
        if let [Tile { place, tensor }] = tiles[..] {
            let corner: Dims = walk
                .bounds
                .corner
                .iter()
                .zip(&place.corner)
                .map(|(at, origin)| at - origin)
                .collect();
            let start = tensor.layout.offset + tensor.layout.distance(&corner);
            transfer.redirect(start, |stride| {
                tensor.layout.distance(&coordinates(shape, stride))
            });
            return self.follow(tensor, transfer);
        }
        let mut cut = walk.cut_between(&tiles, &transfer);
        if tiles.len() <= INTERLEAVED_TILES
            && !self.is_in_rows
            && let Some(across) = transfer.cut_across_interleaving(cut)
        {
            if transfer.byte_len() <= 2 * PIECE_BYTES {
                return self.distribute_as_rows(&tiles, shape, cut.axis, transfer);
            }
            cut = across;
        }
        let front = transfer.split_off(cut);
        self.context
            .both(front, transfer, |half| self.distribute(&tiles, shape, half))
    }

    /// Reads tiles that interleave along `axis` one after the other, and then transposes them.
    fn distribute_as_rows(
        self,
        tiles: &[&Tile],
        shape: &[usize],
        axis: usize,
        mut transfer: Transfer<'_>,
    ) -> Result<()> {
        let source = transfer.source();
        let others = (0..source.shape.len()).filter(|&other| other != axis);
        let order: Dims = [axis].into_iter().chain(others).collect();
        self.context.with_scratch(transfer.byte_len(), |rows| {
            let to_rows = Transfer::new(rows, self.dtype.size(), &source.permute(&order));
            Self {
                is_in_rows: true,
                ..self
            }
            .distribute_any(tiles, shape, to_rows)?;
            transfer.pack_source_by(&order);
            transfer.scatter(rows);
            Ok(())
        })
    }

    fn end(self, tensor: &Tensor, mut transfer: Transfer<'_>) -> Result<()> {
        if self.deferred.is_none() {
            return self.context.pour(tensor, self.dtype, transfer);
        }
        let mut values = tensor.with_layout(transfer.source());
        for deferred in std::iter::successors(self.deferred, |deferred| deferred.outer) {
            values = deferred.operation.applied_to(values);
        }
        transfer.pack_source();
        self.context.pour(&values, self.dtype, transfer)
    }
}

type Parts<'t> = SmallVec<[Transfer<'t>; 2]>;

/// Splits a transfer so that no part runs over the end of a row of `shape`. `None` if that takes
/// more than `most` parts.
fn split_at_rows<'t>(transfer: Transfer<'t>, shape: &[usize], most: usize) -> Option<Parts<'t>> {
    let mut parts: Parts<'t> = smallvec![transfer];
    let mut mended = 0;
    while let Some(part) = parts.get_mut(mended) {
        match Walk::new(part, shape).mend(part, shape) {
            None => mended += 1,
            Some(Mend::Fold { axis, period }) => part.fold(axis, period),
            Some(Mend::Cut(cut)) => {
                let front = part.split_off(cut);
                parts.insert(mended, front);
            }
        }
        if parts.len() > most {
            return None;
        }
    }
    Some(parts)
}

impl Walk {
    fn new(transfer: &Transfer<'_>, shape: &[usize]) -> Self {
        let mut walk = Self {
            bounds: Block {
                corner: coordinates(shape, transfer.start()),
                shape: smallvec![1; shape.len()],
            },
            steps: SmallVec::new(),
        };
        for axis in transfer.axes() {
            let step = coordinates(shape, axis.from);
            for (extent, along) in walk.bounds.shape.iter_mut().zip(&step) {
                *extent += (axis.len - 1) * along;
            }
            walk.steps.push(step);
        }
        walk
    }

    /// `None` if it needs no mending.
    fn mend(&self, transfer: &Transfer<'_>, shape: &[usize]) -> Option<Mend> {
        let dim = (0..shape.len()).rfind(|&dim| self.bounds.end(dim) > shape[dim])?;
        let reach = |axis: usize| (transfer.axes()[axis].len - 1) * self.steps[axis][dim];
        let axis = (0..self.steps.len()).max_by_key(|&axis| reach(axis))?;
        let (len, step) = (transfer.axes()[axis].len, self.steps[axis][dim]);
        let reach_of_others = self.bounds.end(dim) - 1 - reach(axis);
        let fitting = shape[dim]
            .saturating_sub(reach_of_others)
            .div_ceil(step)
            .max(1);
        let fills_rows = fitting * step == shape[dim] && fitting > 1;
        Some(match fills_rows {
            true if len.is_multiple_of(fitting) => Mend::Fold {
                axis,
                period: fitting,
            },
            true => Mend::Cut(Cut {
                axis,
                steps: len / fitting * fitting,
            }),
            false => Mend::Cut(Cut {
                axis,
                steps: fitting,
            }),
        })
    }

    /// A cut at or near the middle one of the edges among two or more tiles.
    fn cut_between(&self, tiles: &[&Tile], transfer: &Transfer<'_>) -> Cut {
        let corner = &self.bounds.corner;
        let (front, back) = tiles.split_at(tiles.len() / 2);
        let edge_of = |tile: &&Tile| {
            let dim = (0..corner.len()).find(|&dim| tile.place.corner[dim] > corner[dim])?;
            Some((dim, tile.place.corner[dim]))
        };
        let (dim, edge) = back
            .iter()
            .chain(front)
            .find_map(edge_of)
            .expect("only one tile holds the corner");
        let axis = (0..self.steps.len())
            .max_by_key(|&axis| self.steps[axis][dim])
            .expect("the walk reaches the edge");
        let steps = (edge - corner[dim]) / self.steps[axis][dim];
        Cut {
            axis,
            steps: steps.clamp(1, transfer.axes()[axis].len - 1),
        }
    }
}
