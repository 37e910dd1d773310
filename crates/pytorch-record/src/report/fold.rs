//! Folds rows that differ only in an index: `layers.{0-6,8-31}`.

use smallvec::{SmallVec, smallvec};

use crate::key::is_index;
use crate::text;

/// An index is a whole segment between dots.
#[derive(PartialEq, Eq, Hash)]
enum Token<'a> {
    Text(&'a str),
    Index,
    NextCell,
}

struct Row<'a> {
    pattern: Vec<Token<'a>>,
    indices: Indices,
}

type Indices = SmallVec<[u64; 4]>;
/// Rows of one pattern, as the values that each of its counters takes. Every combination is a row.
type Product = SmallVec<[Indices; 2]>;

/// More counters than this are not worth the search for their combinations.
const MOST_INDICES: usize = 16;

/// Each row is a list of cells.
pub fn fold(rows: impl IntoIterator<Item = Vec<String>>) -> Vec<Vec<String>> {
    let cells: Vec<_> = rows.into_iter().collect();
    let rows: Vec<_> = cells.iter().map(|cells| Row::parse(cells)).collect();
    let groups = text::group_by(&rows, |row| &row.pattern);
    groups.iter().flat_map(|alike| fold_alike(alike)).collect()
}

fn fold_alike(rows: &[&Row<'_>]) -> Vec<Vec<String>> {
    // Indices that are equal in every row, such as a path's and its key's, are one counter.
    let mut counter_places: Vec<usize> = Vec::new();
    let mut counter_of_index = Vec::new();
    for place in 0..rows[0].indices.len() {
        let is_twin = |&other: &usize| {
            rows.iter()
                .all(|row| row.indices[other] == row.indices[place])
        };
        let twin = counter_places.iter().position(is_twin);
        counter_of_index.push(twin.unwrap_or(counter_places.len()));
        counter_places.extend(twin.is_none().then_some(place));
    }
    let alone = |row: &&Row<'_>| {
        counter_places
            .iter()
            .map(|&place| smallvec![row.indices[place]])
            .collect()
    };
    let mut products: Vec<Product> = rows.iter().map(alone).collect();
    for counter in (0..counter_places.len()).rev() {
        products = merge_along(products, counter);
    }
    let spell_row = |product: &Product| {
        rows[0].spell(
            counter_of_index
                .iter()
                .map(|&counter| spell(&product[counter])),
        )
    };
    products.iter().map(spell_row).collect()
}

impl<'a> Row<'a> {
    fn parse(cells: &'a [String]) -> Self {
        let mut row = Self {
            pattern: Vec::with_capacity(24),
            indices: Indices::new(),
        };
        for cell in cells {
            row.pattern.push(Token::NextCell);
            for segment in cell.split('.') {
                let prints_back =
                    is_index(segment) && (segment == "0" || !segment.starts_with('0'));
                match segment.parse() {
                    Ok(index) if prints_back && row.indices.len() < MOST_INDICES => {
                        row.indices.push(index);
                        row.pattern.push(Token::Index);
                    }
                    _ => row.pattern.push(Token::Text(segment)),
                }
            }
        }
        row
    }

    /// The cells, with other text for the indices.
    fn spell(&self, mut indices: impl Iterator<Item = String>) -> Vec<String> {
        let mut segment = |token: &Token<'_>| match token {
            Token::Text(text) => text.to_string(),
            _ => indices.next().unwrap_or_default(),
        };
        let cells = self
            .pattern
            .split(|token| *token == Token::NextCell)
            .skip(1);
        cells
            .map(|cell| text::join(cell.iter().map(&mut segment), "."))
            .collect()
    }
}

/// Joins the products that differ in this counter alone.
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
    let spell_run = |run: &[u64]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let runs = text::join(values.chunk_by(|a, b| a + 1 == *b).map(spell_run), ",");
    if values.len() == 1 {
        runs
    } else {
        format!("{{{runs}}}")
    }
}
