//! The debug print: what became of every tensor, and what each rule did.

use serde::Serialize;

use crate::opened::Opened;
use crate::report::page::{Cell, Page};
use crate::rewrite::{Compiled, Entry, Step};
use crate::tensor::TensorInfo;
use crate::text;

/// What became of one of the source's tensors: a row of the debug print, as data.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Trail {
    /// The tensor as the source has it.
    pub stored: TensorInfo,
    /// The device that it was saved from, if the format records one.
    pub device: Option<String>,
    /// Several if it was split or tied, and none if it is outside the top-level key.
    pub outcomes: Vec<Outcome>,
}

/// One end of a [`Trail`].
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The record's tensor that it became or went into. `None` if it was dropped, or replaced by an
    /// adapter's.
    pub tensor: Option<TensorInfo>,
    /// The rules that changed it, counted from 1.
    pub rules: Vec<usize>,
    /// Whether it was dequantized, or went with a weight that was.
    pub is_scaled: bool,
    /// The scheme that it was decoded from, such as `GPTQ`.
    pub scheme: Option<&'static str>,
    /// Whether a LoRA adapter was merged.
    pub is_adapted: bool,
}

/// What one rule did.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct RuleCount {
    /// The rule, as the debug print shows it.
    pub rule: String,
    /// The keys that it changed in each round. Empty for a rule that speaks of the model, or that
    /// was not reached.
    pub rounds: Vec<usize>,
}

/// A rule's line in the debug print and in the log.
struct RuleRow {
    name: String,
    rule: String,
    result: String,
    matched_nothing: bool,
}

pub fn trails(source: &Opened) -> Vec<Trail> {
    let mut trails = Vec::with_capacity(source.rewriter.stored.len());
    for stored in &source.rewriter.stored {
        trails.push(Trail {
            stored: stored.tensor.info(&stored.key),
            device: stored.device.as_deref().map(String::from),
            outcomes: Vec::new(),
        });
    }
    let kept = source.table.entries.iter().map(|entry| (entry, None));
    let removed = source
        .table
        .removed
        .iter()
        .map(|removed| (&removed.entry, Some(removed.by)));
    for (entry, removed_by) in kept.chain(removed) {
        let outcome = Outcome::new(entry, removed_by);
        for &origin in &entry.origins {
            if trails[origin].outcomes.last() != Some(&outcome) {
                trails[origin].outcomes.push(outcome.clone());
            }
        }
    }
    trails
}

pub fn rule_counts(source: &Opened) -> Vec<RuleCount> {
    let count = |(number, compiled): (usize, &Compiled)| RuleCount {
        rule: compiled.rule.to_string(),
        rounds: source.table.counts.get(number).cloned().unwrap_or_default(),
    };
    source
        .rewriter
        .rules
        .iter()
        .enumerate()
        .map(count)
        .collect()
}

/// With `summarize`, this reads the tensors.
pub fn page(source: &Opened, summarize: bool) -> Page {
    let summary = |key: &str| {
        let entry = source.table.get(key).filter(|_| summarize);
        match entry.map(|entry| source.stats(&[entry])) {
            Some(Ok(stats)) => stats[0].cell(),
            Some(Err(error)) => Cell::bad(error),
            None => Cell::default(),
        }
    };
    let mut page = Page::default();
    page.line(heading(source));
    page.table(
        &[
            "KEY", "SHAPE", "DTYPE", "DEVICE", "→", "KEY", "SHAPE", "DTYPE", "BY", "VALUES",
        ],
        trails(source).iter().flat_map(|trail| trail.rows(summary)),
    );
    let cells = |row: RuleRow| {
        let result = if row.matched_nothing {
            Cell::warning(row.result)
        } else {
            row.result.into()
        };
        vec![row.name.into(), row.rule.into(), result]
    };
    page.table(&[], rule_rows(source).map(cells));
    page
}

pub fn log_rules(source: &Opened) {
    if !log::log_enabled!(target: "pytorch_record", log::Level::Warn) {
        return;
    }
    for RuleRow {
        name,
        rule,
        result,
        matched_nothing,
    } in rule_rows(source)
    {
        let level = if matched_nothing {
            log::Level::Warn
        } else {
            log::Level::Info
        };
        let line = format!("{}: {name} ({rule}): {result}", source.name);
        log::log!(target: "pytorch_record", level, "{}", text::escape(&line));
    }
}

impl Trail {
    /// One for each outcome. Only the first names the stored tensor.
    fn rows(&self, summary: impl Fn(&str) -> Cell) -> Vec<Vec<Cell>> {
        let after = |outcome: &Outcome| match &outcome.tensor {
            Some(tensor) => [
                &Cell::of_tensor(tensor)[..],
                &[outcome.by().into(), summary(&tensor.key)],
            ]
            .concat(),
            None => vec![
                Cell::warning("(dropped)"),
                Cell::default(),
                Cell::default(),
                outcome.by().into(),
            ],
        };
        let mut halves: Vec<_> = self.outcomes.iter().map(after).collect();
        if halves.is_empty() {
            halves.push(vec![Cell::dim("(not selected)")]);
        }
        let mut before = Cell::of_tensor(&self.stored).to_vec();
        before.push(self.device.as_deref().unwrap_or_default().into());
        let mut rows = Vec::new();
        for after in halves {
            rows.push([&before[..], &[Cell::dim("→")], &after].concat());
            before.fill(Cell::default());
        }
        rows
    }
}

impl Outcome {
    fn new(entry: &Entry, removed_by: Option<Step>) -> Self {
        let mut outcome = Self {
            tensor: removed_by.is_none().then(|| entry.tensor.info(&entry.key)),
            rules: Vec::new(),
            is_scaled: false,
            scheme: None,
            is_adapted: false,
        };
        for step in entry.steps.iter().copied().chain(removed_by) {
            match step {
                Step::Rule(position) => outcome.rules.push(position as usize + 1),
                Step::Decoded(scheme) => {
                    (outcome.is_scaled, outcome.scheme) = (true, Some(scheme.name()))
                }
                Step::Spent => outcome.is_scaled = true,
                Step::Lora => outcome.is_adapted = true,
            }
        }
        outcome.rules.sort_unstable();
        outcome
    }

    fn by(&self) -> String {
        let rules = match &self.rules[..] {
            [] => None,
            [only] => Some(format!("rule {only}")),
            several => Some(format!("rules {}", text::join(several, ", "))),
        };
        let causes = [
            self.scheme.or(self.is_scaled.then_some("dequantizing")),
            self.is_adapted.then_some("LoRA"),
            rules.as_deref(),
        ];
        text::join(causes.into_iter().flatten(), ", ")
    }
}

fn heading(source: &Opened) -> Cell {
    let Opened {
        name, format, size, ..
    } = source;
    let tensors = match source.rewriter.own().len() {
        0 => "no tensors".into(),
        count => text::count(count, "tensor"),
    };
    Cell::strong(format!(
        "{name}: {format}, {tensors}, {}",
        text::byte_size(*size)
    ))
}

fn rule_rows(source: &Opened) -> impl Iterator<Item = RuleRow> {
    let applied = source.table.counts.len();
    let row = move |(number, RuleCount { rule, rounds }): (usize, RuleCount)| {
        let in_round = |(&count, round)| format!("{} in round {round}", text::count(count, "key"));
        let result = match rounds[..] {
            _ if number == applied => "failed".into(),
            _ if number > applied => "not reached".into(),
            [] => "for the model".into(),
            [0] => "matched nothing".into(),
            [count] => text::count(count, "key"),
            _ => text::join(rounds.iter().zip(1usize..).map(in_round), ", "),
        };
        RuleRow {
            name: format!("rule {}", number + 1),
            rule,
            result,
            matched_nothing: rounds == [0],
        }
    };
    rule_counts(source).into_iter().enumerate().map(row)
}
