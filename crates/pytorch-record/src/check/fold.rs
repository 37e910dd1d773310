//! Folds rows that differ only in an index: `layers.{0-6,8-31}`.

use std::collections::BTreeSet;

use crate::text;

/// Rows of one pattern, as the values that each of its counters takes. Every combination is a row.
type Product = Vec<BTreeSet<u64>>;

/// Each row is a list of cells. An index is a whole dot-separated segment of a cell.
pub fn fold(rows: impl IntoIterator<Item = Vec<String>>) -> Vec<Vec<String>> {
    let parsed = rows.into_iter().map(|row| {
        let (mut indices, mut pattern) = (Vec::new(), Vec::new());
        for cell in &row {
            let blank = |segment: &str| {
                let index = segment.parse::<u64>().ok().filter(|index| index.to_string() == segment);
                indices.extend(index);
                index.is_none().then(|| segment.to_owned())
            };
            pattern.push(cell.split('.').map(blank).collect::<Vec<_>>());
        }
        (pattern, indices)
    });
    let parsed: Vec<_> = parsed.collect();
    let mut folded = Vec::new();
    for group in text::group_by(&parsed, |(pattern, _)| pattern) {
        let (pattern, first) = group[0];
        // Indices that are equal in every row, such as a path's and its key's, are one counter.
        let twin =
            |place: usize| (0..=place).find(|&other| group.iter().all(|(_, indices)| indices[other] == indices[place]));
        let counter_of: Vec<_> = (0..first.len()).filter_map(twin).collect();
        let own =
            |indices: &[u64], place: usize| BTreeSet::from_iter((counter_of[place] == place).then_some(indices[place]));
        let mut products: Vec<Product> =
            group.iter().map(|(_, indices)| (0..first.len()).map(|place| own(indices, place)).collect()).collect();
        for counter in (0..first.len()).rev().filter(|&place| counter_of[place] == place) {
            products = merge_along(products, counter);
        }
        for product in products {
            let mut sets = counter_of.iter().map(|&counter| spell(&product[counter]));
            let mut cell = |segments: &[Option<String>]| {
                text::join(segments.iter().filter_map(|segment| segment.clone().or_else(|| sets.next())), ".")
            };
            folded.push(pattern.iter().map(|segments| cell(segments)).collect());
        }
    }
    folded
}

fn merge_along(products: Vec<Product>, counter: usize) -> Vec<Product> {
    let others = |product: &Product| [&product[..counter], &product[counter + 1..]].concat();
    let merge = |mut merged: Product, other: Product| {
        merged[counter].extend(&other[counter]);
        merged
    };
    text::group_by(products, others).into_iter().filter_map(|alike| alike.into_iter().reduce(merge)).collect()
}

fn spell(set: &BTreeSet<u64>) -> String {
    let values: Vec<_> = set.iter().copied().collect();
    let run = |run: &[u64]| if let [first, .., last] = run { format!("{first}-{last}") } else { run[0].to_string() };
    let runs = text::join(values.chunk_by(|a, b| a + 1 == *b).map(run), ",");
    if values.len() == 1 { runs } else { format!("{{{runs}}}") }
}
