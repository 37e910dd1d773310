//! Comparing two checkpoints.

use serde::Serialize;

use crate::error::{Result, bail};
use crate::opened::Opened;
use crate::read::compare::{Pair, Tolerance, Worst, comparable, compare, samples};
use crate::report::page::{Cell, Page, Render, display_as_page};
use crate::rewrite::{Entry, Table};
use crate::tensor::TensorInfo;
use crate::text;

/// How close values must be: `|a - b| <= absolute + relative * |b|`.
///
/// What is left `None` is as in `torch.testing.assert_close`, for the less precise of each pair's
/// dtypes.
#[derive(Debug, Clone, Copy, Default)]
pub struct Tolerances {
    /// `rtol`.
    pub relative: Option<f64>,
    /// `atol`.
    pub absolute: Option<f64>,
}

/// The differences between two checkpoints, A and B.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Diff {
    /// The source of A.
    pub a: String,
    /// The source of B.
    pub b: String,
    /// How many tensors agree in key, shape, dtype and values.
    pub same: usize,
    /// The others.
    pub differences: Vec<Difference>,
}

/// A key whose tensors differ, or that one side lacks.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Difference {
    /// The tensor in A.
    pub a: Option<TensorInfo>,
    /// The tensor in B.
    pub b: Option<TensorInfo>,
    /// How many values were compared: none unless the shapes agree.
    pub compared: u64,
    /// How many of them are outside the tolerance.
    pub outside: u64,
    /// The one of those that differs most.
    pub worst: Option<Worst>,
}

impl Tolerances {
    fn check(self) -> Result<()> {
        let mut given = [self.relative, self.absolute].into_iter().flatten();
        if given.any(|tolerance| tolerance.is_nan() || tolerance < 0.0) {
            bail!(Usage, "a tolerance must be zero or more");
        }
        Ok(())
    }

    /// `None` if their values cannot be compared.
    fn pair<'a>(self, a: &'a Entry, b: &'a Entry) -> Option<Pair<'a>> {
        let (actual, expected) = (&a.tensor, &b.tensor);
        if actual.shape() != expected.shape() || !comparable(actual.dtype, expected.dtype) {
            return None;
        }
        let default = Tolerance::for_dtypes(actual.dtype, expected.dtype);
        let tolerance = Tolerance {
            relative: self.relative.unwrap_or(default.relative),
            absolute: self.absolute.unwrap_or(default.absolute),
        };
        Some(Pair {
            key: &a.key,
            actual,
            expected,
            tolerance,
        })
    }
}

impl Diff {
    pub(crate) fn of(a: &Opened, b: &Opened, tolerances: Tolerances) -> Result<Self> {
        Self::of_tables([a, b], [&a.table, &b.table], tolerances)
    }

    /// Of two tensors of one shape, only a sample is compared if either lies on a server.
    pub(crate) fn without_download(a: &Opened, b: &Opened, tolerances: Tolerances) -> Result<Self> {
        let [mut ours, mut theirs] = [a, b].map(|source| Table::clone(&source.table));
        for entry in &mut ours.entries {
            let Some(twin) = b
                .table
                .position(&entry.key)
                .map(|position| &mut theirs.entries[position])
            else {
                continue;
            };
            if let Some(samples) = samples(&entry.tensor, &twin.tensor) {
                [entry.tensor, twin.tensor] = samples;
            }
        }
        Self::of_tables([a, b], [&ours, &theirs], tolerances)
    }

    fn of_tables(
        [a, b]: [&Opened; 2],
        [ours, theirs]: [&Table; 2],
        tolerances: Tolerances,
    ) -> Result<Self> {
        tolerances.check()?;
        let mut differences = Vec::new();
        let (mut pairs, mut row_of_pair) = (Vec::new(), Vec::new());
        for entry in &ours.entries {
            let twin = theirs.get(&entry.key);
            if let Some(pair) = twin.and_then(|twin| tolerances.pair(entry, twin)) {
                pairs.push(pair);
                row_of_pair.push(differences.len());
            } else if let Some(twin) = twin {
                // The shape of an unreadable tensor need not be its own.
                for (source, Entry { key, tensor, .. }) in [(a, entry), (b, twin)] {
                    tensor
                        .check_readable(key)
                        .map_err(|error| source.error(error))?;
                }
            }
            differences.push(Difference::unmeasured(Some(entry), twin));
        }
        a.admit(pairs.iter().map(|pair| (pair.key, pair.actual)))
            .map_err(|error| a.error(error))?;
        b.admit(pairs.iter().map(|pair| (pair.key, pair.expected)))
            .map_err(|error| b.error(error))?;
        b.prepare(pairs.iter().map(|pair| pair.expected))
            .map_err(|error| b.error(error))?;
        let progress = a
            .prepare(pairs.iter().map(|pair| pair.actual))
            .map_err(|error| a.error(error))?;
        let comparisons = compare(&pairs, false, progress.as_ref())
            .map_err(|error| error.within(format_args!("{} or {}", a.name, b.name)))?;
        for (row, comparison) in row_of_pair.into_iter().zip(comparisons) {
            let difference = &mut differences[row];
            difference.compared = comparison.count;
            difference.outside = comparison.outside;
            difference.worst = comparison.worst;
        }
        differences.retain(|difference| difference.outside > 0 || difference.a != difference.b);
        let same = a.table.entries.len() - differences.len();
        let only_in_b = b
            .table
            .entries
            .iter()
            .filter(|entry| a.table.get(&entry.key).is_none());
        differences.extend(only_in_b.map(|entry| Difference::unmeasured(None, Some(entry))));
        Ok(Self {
            a: a.name.clone(),
            b: b.name.clone(),
            same,
            differences,
        })
    }

    /// Whether nothing differs.
    pub fn is_same(&self) -> bool {
        self.differences.is_empty()
    }
}

impl Difference {
    fn unmeasured(a: Option<&Entry>, b: Option<&Entry>) -> Self {
        let [a, b] = [a, b].map(|entry| entry.map(|entry| entry.tensor.info(&entry.key)));
        Self {
            a,
            b,
            compared: 0,
            outside: 0,
            worst: None,
        }
    }

    fn row(&self) -> Vec<Cell> {
        let side = |tensor: &Option<TensorInfo>| {
            tensor.as_ref().map_or(Cell::bad("absent"), |tensor| {
                format!("{:?} {}", tensor.shape, tensor.dtype).into()
            })
        };
        let key = self
            .a
            .iter()
            .chain(&self.b)
            .next()
            .map_or("", |tensor| &tensor.key);
        let outside = match (self.compared, self.outside) {
            (0, _) => Cell::default(),
            (_, 0) => Cell::good("none"),
            (all, some) => Cell::bad(format!(
                "{some} of {all} ({}%)",
                text::number(100.0 * some as f64 / all as f64)
            )),
        };
        let precise = |value: f64| {
            if f64::from(value as f32) == value {
                format!("{:?}", value as f32)
            } else {
                format!("{value:?}")
            }
        };
        let worst = self.worst.as_ref().map(|worst| {
            format!(
                "{} vs {} at {:?}",
                precise(worst.actual),
                precise(worst.expected),
                worst.index
            )
        });
        vec![
            key.into(),
            side(&self.a),
            side(&self.b),
            outside,
            worst.unwrap_or_default().into(),
        ]
    }
}

impl Render for Diff {
    fn page(&self) -> Page {
        let mut page = Page::default();
        page.line(Cell::strong(format!("A is {}, B is {}", self.a, self.b)));
        page.table(
            &["KEY", "A", "B", "OUTSIDE TOLERANCE", "WORST"],
            self.differences.iter().map(Difference::row),
        );
        let verdict = format!(
            "{} the same, {} different",
            text::count(self.same, "tensor"),
            self.differences.len()
        );
        page.line(if self.is_same() {
            Cell::good(verdict)
        } else {
            Cell::bad(verdict)
        });
        page
    }
}
display_as_page!(Diff);
