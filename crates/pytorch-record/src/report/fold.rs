//! Folds rows that differ only in an index: `layers.{0-6,8-31}`.

use smallvec::{SmallVec, smallvec};

use crate::key::is_index;
use crate::text;

/// Rows of one pattern, as the values that each of its counters takes. Every combination is a row.
type Product = SmallVec<[Indices; 2]>;
type Indices = SmallVec<[u64; 4]>;

/// No segment holds a dot.
const CELL_END: &str = ".";

/// Each row is a list of cells. An index is a whole dot-separated segment of a cell.
pub fn fold(rows: impl IntoIterator<Item = Vec<String>>) -> Vec<Vec<String>> {
    let rows: Vec<_> = rows.into_iter().collect();
    let parsed: Vec<_> = rows.iter().map(|row| parse(row)).collect();
    let mut folded = Vec::new();
    for group in text::group_by(&parsed, |(pattern, _)| pattern) {
        let (pattern, first) = group[0];
        // Indices that are equal in every row, such as a path's and its key's, are one counter.
        let twin = |place: usize| {
            (0..=place).find(|&other| {
                group
                    .iter()
                    .all(|(_, indices)| indices[other] == indices[place])
            })
        };
        let counter_of: Vec<_> = (0..first.len()).filter_map(twin).collect();
        let counters: Vec<_> = (0..first.len())
            .filter(|&place| counter_of[place] == place)
            .collect();
        let product = |(_, indices): &&(_, Indices)| {
            counters
                .iter()
                .map(|&place| smallvec![indices[place]])
                .collect()
        };
        let products = (0..counters.len())
            .rev()
            .fold(group.iter().map(product).collect(), merge_along);
        for product in products {
            let mut sets = counter_of
                .iter()
                .map(|place| spell(&product[counters.partition_point(|counter| counter < place)]));
            let cell = |cell: &[Option<&str>]| {
                text::join(
                    cell.iter()
                        .filter_map(|segment| segment.map(String::from).or_else(|| sets.next())),
                    ".",
                )
            };
            folded.push(
                pattern
                    .split(|segment| *segment == Some(CELL_END))
                    .map(cell)
                    .collect(),
            );
        }
    }
    folded
}

/// A row's segments, with `None` for each index, and the indices.
fn parse(row: &[String]) -> (Vec<Option<&str>>, Indices) {
    let (mut pattern, mut indices) = (Vec::with_capacity(24), Indices::new());
    for segment in row
        .iter()
        .flat_map(|cell| [CELL_END].into_iter().chain(cell.split('.')))
        .skip(1)
    {
        let index = segment
            .parse::<u64>()
            .ok()
            .filter(|_| is_index(segment) && (segment == "0" || !segment.starts_with('0')));
        indices.extend(index);
        pattern.push(index.is_none().then_some(segment));
    }
    (pattern, indices)
}

fn merge_along(products: Vec<Product>, counter: usize) -> Vec<Product> {
    let others = |product: &Product| {
        let mut others = product.clone();
        others[counter].clear();
        others
    };
    let merge = |alike: Vec<Product>| {
        let mut values: Indices = alike
            .iter()
            .flat_map(|product| product[counter].iter().copied())
            .collect();
        values.sort_unstable();
        values.dedup();
        let mut merged = alike[0].clone();
        merged[counter] = values;
        merged
    };
    text::group_by(products, others)
        .into_iter()
        .map(merge)
        .collect()
}

fn spell(values: &[u64]) -> String {
    let run = |run: &[u64]| {
        if let [first, .., last] = run {
            format!("{first}-{last}")
        } else {
            run[0].to_string()
        }
    };
    let runs = text::join(values.chunk_by(|a, b| a + 1 == *b).map(run), ",");
    if values.len() == 1 {
        runs
    } else {
        format!("{{{runs}}}")
    }
}
