//! Looking at records and tensors: the debug print, the tensor printer, and comparisons.

pub mod diff;
pub mod inspect;
pub mod key_table;
pub mod printer;
pub mod trace;
mod values;

use std::fmt;

use crate::read::stats::Stats;
use crate::report::page::Cell;
use crate::text::number;

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const BARS: [char; 9] = ['·', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
        let tallest = self.histogram.into_iter().max().unwrap_or(0).max(1);
        let bars: String = self
            .histogram
            .iter()
            .map(|count| BARS[(count * 8).div_ceil(tallest) as usize])
            .collect();
        let [min, max, mean, std] = [self.min, self.max, self.mean, self.std].map(number);
        let is_whole = self.nan + self.infinite == 0;
        let mut parts = match self.finite {
            0 if is_whole => vec!["empty".into()],
            0 => Vec::new(),
            _ if self.min != self.max => {
                vec![format!("{bars} {min} to {max}, mean {mean}, std {std}")]
            }
            _ if !is_whole => vec![format!("finite values all {min}")],
            _ if self.min == 0.0 => vec!["ALL ZEROS".into()],
            _ => vec![format!("all {min}")],
        };
        for (n, flag) in [(self.nan, "NaN"), (self.infinite, "INFINITE")] {
            parts.extend((n > 0).then(|| format!("{n} {flag}")));
        }
        f.write_str(&parts.join(", "))
    }
}

impl Stats {
    fn cell(&self) -> Cell {
        let is_suspect =
            self.nan + self.infinite > 0 || self.finite > 0 && (self.min, self.max) == (0.0, 0.0);
        if is_suspect {
            Cell::warning(self)
        } else {
            self.into()
        }
    }
}
