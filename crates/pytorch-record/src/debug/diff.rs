//! Comparing two checkpoints.

use serde::Serialize;

use crate::error::{Result, bail};
use crate::read::compare::{Pair, Tolerance, Worst, comparable, compare};
use crate::record::{Record, TensorInfo};
use crate::report::page::{Cell, Page, Render, display_as_page};
use crate::text;

/// How close values must be: `|a - b| <= absolute + relative * |b|`.
///
/// What is left `None` is as in `torch.testing.assert_close`, for the less precise of each pair's dtypes.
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

impl Record {
    /// Compares this record, A, with `other`, B, in bounded memory. NaN equals NaN.
    pub fn diff(&self, other: &Record, tolerances: Tolerances) -> Result<Diff> {
        if [tolerances.relative, tolerances.absolute]
            .into_iter()
            .flatten()
            .any(|tolerance| tolerance.is_nan() || tolerance < 0.0)
        {
            bail!(Usage, "a tolerance must be zero or more");
        }
        let info = |entry: &crate::rewrite::Entry| TensorInfo::new(&entry.key, &entry.tensor);
        let unmeasured = |a, b| Difference {
            a,
            b,
            compared: 0,
            outside: 0,
            worst: None,
        };
        let (mut differences, mut pairs, mut rows) = (Vec::new(), Vec::new(), Vec::new());
        for entry in &self.table.entries {
            let (actual, twin) = (&entry.tensor, other.table.get(&entry.key));
            if let Some(expected) = twin.map(|twin| &twin.tensor).filter(|twin| {
                twin.shape() == actual.shape() && comparable(actual.dtype, twin.dtype)
            }) {
                let default = Tolerance::for_dtypes(actual.dtype, expected.dtype);
                let tolerance = Tolerance {
                    relative: tolerances.relative.unwrap_or(default.relative),
                    absolute: tolerances.absolute.unwrap_or(default.absolute),
                };
                pairs.push(Pair {
                    key: &entry.key,
                    actual,
                    expected,
                    tolerance,
                });
                rows.push(differences.len());
            }
            differences.push(unmeasured(Some(info(entry)), twin.map(info)));
        }
        self.admit(pairs.iter().map(|pair| (pair.key, pair.actual)))
            .map_err(|error| self.error(error))?;
        other
            .admit(pairs.iter().map(|pair| (pair.key, pair.expected)))
            .map_err(|error| other.error(error))?;
        let comparisons = compare(&pairs, false, self.progress.as_ref())
            .map_err(|error| error.within(format_args!("{} or {}", self.name, other.name)))?;
        for (row, found) in rows.into_iter().zip(comparisons) {
            let difference = &mut differences[row];
            (difference.compared, difference.outside, difference.worst) =
                (found.count, found.outside, found.worst);
        }
        differences.retain(|difference| difference.outside > 0 || difference.a != difference.b);
        let same = self.table.entries.len() - differences.len();
        let only_in_b = other
            .table
            .entries
            .iter()
            .filter(|entry| self.table.get(&entry.key).is_none());
        differences.extend(only_in_b.map(|entry| unmeasured(None, Some(info(entry)))));
        Ok(Diff {
            a: self.name.clone(),
            b: other.name.clone(),
            same,
            differences,
        })
    }
}

impl Diff {
    /// Whether nothing differs.
    pub fn is_same(&self) -> bool {
        self.differences.is_empty()
    }
}

impl Difference {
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
