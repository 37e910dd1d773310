//! The debug print: what became of every tensor, and what each rule did.

use serde::Serialize;

use crate::record::{Record, TensorInfo};
use crate::report::page::{Cell, Page};
use crate::rewrite::{Entry, Step};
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
    /// The record's tensor that it became or went into. `None` if it was dropped, or replaced by an adapter's.
    pub tensor: Option<TensorInfo>,
    /// The rules that changed it, counted from 1.
    pub rules: Vec<usize>,
    /// Whether an FP8 scale was applied.
    pub is_scaled: bool,
    /// Whether a LoRA adapter was merged.
    pub is_adapted: bool,
}

/// What one rule did.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct RuleCount {
    /// The rule, as the debug print shows it.
    pub rule: String,
    /// The keys that it changed in each round. Empty for a rule that speaks of the model, or that was not reached.
    pub rounds: Vec<usize>,
}

impl Record {
    /// What became of each of the source's tensors, in the file's order.
    pub fn trails(&self) -> Vec<Trail> {
        let mut trails: Vec<_> = self
            .remapper
            .stored
            .iter()
            .map(|stored| Trail {
                stored: TensorInfo::new(&stored.key, &stored.tensor),
                device: stored.device.as_deref().map(String::from),
                outcomes: Vec::new(),
            })
            .collect();
        let kept = self.table.entries.iter().map(|entry| (entry, None));
        for (entry, removed_by) in kept.chain(
            self.table
                .removed
                .iter()
                .map(|(entry, step)| (entry, Some(*step))),
        ) {
            let outcome = Outcome::new(entry, removed_by);
            for &origin in &entry.origins {
                if trails[origin].outcomes.last() != Some(&outcome) {
                    trails[origin].outcomes.push(outcome.clone());
                }
            }
        }
        trails
    }

    /// How many keys each rule changed.
    pub fn rule_counts(&self) -> Vec<RuleCount> {
        let count = |(number, compiled): (usize, &crate::rewrite::Compiled)| RuleCount {
            rule: compiled.rule.to_string(),
            rounds: self.table.counts.get(number).cloned().unwrap_or_default(),
        };
        self.remapper.rules.iter().enumerate().map(count).collect()
    }
}

impl Outcome {
    fn new(entry: &Entry, removed_by: Option<Step>) -> Self {
        let steps: Vec<_> = entry.steps.iter().copied().chain(removed_by).collect();
        let mut rules: Vec<_> = steps
            .iter()
            .filter_map(|step| {
                if let Step::Rule(rule) = step {
                    Some(*rule as usize + 1)
                } else {
                    None
                }
            })
            .collect();
        rules.sort_unstable();
        let tensor = removed_by
            .is_none()
            .then(|| TensorInfo::new(&entry.key, &entry.tensor));
        Self {
            tensor,
            rules,
            is_scaled: steps.contains(&Step::Scale),
            is_adapted: steps.contains(&Step::Lora),
        }
    }

    fn by(&self) -> String {
        let rules = format!(
            "rule{} {}",
            if self.rules.len() == 1 { "" } else { "s" },
            text::join(&self.rules, ", ")
        );
        let parts = [
            (self.is_scaled, "FP8 scale"),
            (self.is_adapted, "LoRA"),
            (!self.rules.is_empty(), &rules),
        ];
        text::join(parts.iter().filter(|part| part.0).map(|part| part.1), ", ")
    }
}

fn heading(record: &Record) -> Cell {
    let tensors = match record.remapper.own().len() {
        0 => "no tensors".into(),
        count => text::count(count, "tensor"),
    };
    Cell::strong(format!(
        "{}: {}, {tensors}, {}",
        record.name,
        record.format,
        text::byte_size(record.size)
    ))
}

/// With `summarize`, this reads the tensors.
pub fn page(record: &Record, summarize: bool) -> Page {
    let summary = |key: &str| match record
        .table
        .get(key)
        .filter(|_| summarize)
        .map(|entry| record.stats(&[entry]))
    {
        Some(Ok(stats)) => stats[0].cell(),
        Some(Err(error)) => Cell::bad(error),
        None => Cell::default(),
    };
    let mut rows = Vec::new();
    for trail in record.trails() {
        let mut before = [
            trail.stored.cells().to_vec(),
            vec![trail.device.unwrap_or_default().into()],
        ]
        .concat();
        let mut row = |after: Vec<Cell>| {
            rows.push(
                [
                    std::mem::replace(&mut before, vec![Cell::default(); 4]),
                    vec![Cell::dim("→")],
                    after,
                ]
                .concat(),
            )
        };
        if trail.outcomes.is_empty() {
            row(vec![Cell::dim("(not selected)")]);
        }
        for outcome in trail.outcomes {
            row(match &outcome.tensor {
                Some(tensor) => [
                    &tensor.cells()[..],
                    &[outcome.by().into(), summary(&tensor.key)],
                ]
                .concat(),
                None => vec![
                    Cell::warning("(dropped)"),
                    Cell::default(),
                    Cell::default(),
                    outcome.by().into(),
                ],
            });
        }
    }
    let mut page = Page::default();
    page.line(heading(record));
    page.table(
        &[
            "KEY", "SHAPE", "DTYPE", "DEVICE", "→", "KEY", "SHAPE", "DTYPE", "BY", "VALUES",
        ],
        rows,
    );
    page.table(
        &[],
        rule_rows(record).map(|(name, rule, result, is_idle)| {
            vec![
                name.into(),
                rule.into(),
                if is_idle {
                    Cell::warning(result)
                } else {
                    result.into()
                },
            ]
        }),
    );
    page
}

pub fn log_rules(record: &Record) {
    if log::log_enabled!(log::Level::Warn) {
        for (name, rule, result, is_idle) in rule_rows(record) {
            let line = format!("{}: {name} ({rule}): {result}", record.name);
            log::log!(target: "pytorch_record", if is_idle { log::Level::Warn } else { log::Level::Info }, "{}", text::escape(&line));
        }
    }
}

/// Each rule's number, text and result, and whether it matched nothing.
fn rule_rows(record: &Record) -> impl Iterator<Item = (String, String, String, bool)> {
    record
        .rule_counts()
        .into_iter()
        .enumerate()
        .map(|(number, RuleCount { rule, rounds })| {
            let result = match rounds[..] {
                _ if number == record.table.counts.len() => "failed".into(),
                _ if number > record.table.counts.len() => "not reached".into(),
                [] => "for the model".into(),
                [0] => "matched nothing".into(),
                [count] => text::count(count, "key"),
                _ => text::join(
                    rounds.iter().zip(1..).map(|(&count, round)| {
                        format!("{} in round {round}", text::count(count, "key"))
                    }),
                    ", ",
                ),
            };
            (format!("rule {}", number + 1), rule, result, rounds == [0])
        })
}
