//! A report as text.

use super::Report;
use super::fold::fold;
use super::page::{Cell, Page, Render, display_as_page};
use crate::plan::{Fault, FaultKind, Plan, Target};
use crate::tensor::TensorInfo;
use crate::text;

const FAULT_HEADINGS: [&str; 7] = [
    "FAULT",
    "PARAMETER",
    "EXPECTED",
    "KEY IN THE FILE",
    "FOUND",
    "RENAMED TO",
    "NOTE",
];

impl Render for Report {
    fn page(&self) -> Page {
        let mut page = Page::default();
        if let Some(failure) = &self.failure {
            page.line(failure);
            return page;
        }
        page.line(heading(self));
        // Faults with the same columns share a table, so that none has wide gaps.
        let sides = |fault: &&Fault| [fault.expected.is_some(), fault.found.is_some()];
        for faults in text::group_by(&self.faults, sides) {
            let headings: &[&str] = if sides(&faults[0]).contains(&true) {
                &FAULT_HEADINGS
            } else {
                &[]
            };
            let rows = fold(faults.into_iter().map(fault_row));
            page.table(headings, rows.into_iter().map(with_bad_first_cell));
        }
        if self.fits() {
            add_exemptions(self, &mut page);
        }
        for advice in &self.advice {
            page.line(advice);
        }
        for line in &self.suggestions {
            let style = if line.starts_with("//") {
                Cell::dim
            } else {
                Cell::good
            };
            page.line(style(format!("    {line}")));
        }
        page
    }
}
display_as_page!(Report);

/// What a load did, for the debug print. `device_of` takes a slot's number.
pub fn load_page(
    report: &Report,
    target: &Target,
    plan: &Plan,
    device_of: impl Fn(usize) -> String,
) -> Page {
    let mut rows = Vec::new();
    for (filled, (number, binding)) in report.filled.iter().zip(plan.bound()) {
        rows.push(vec![
            Cell::from(&filled.parameter.key),
            Cell::shape(binding.values_for(&target.slots[number]).shape()),
            filled.parameter.dtype.into(),
            device_of(number).into(),
            Cell::dim("←"),
            filled.key.as_deref().unwrap_or_default().into(),
            filled.steps.join(", ").into(),
        ]);
    }
    let mut page = Page::default();
    page.line(heading(report));
    page.table(
        &["PARAMETER", "SHAPE", "DTYPE", "DEVICE", "←", "KEY", "BY"],
        rows,
    );
    add_exemptions(report, &mut page);
    page
}

fn heading(report: &Report) -> Cell {
    let Report { source, target, .. } = report;
    let source = match (&report.completed_from, &report.unwrapped) {
        (Some(branch), _) => format!("{source}, with the rest from `{branch}`,"),
        (None, Some(prefix)) => format!("{source}, under `{prefix}`,"),
        (None, None) => source.clone(),
    };
    if report.fits() {
        let filled = text::count(report.filled.len(), "tensor");
        return Cell::strong(format!("{source} fits {target}: {filled} filled"));
    }
    let by_kind = report.faults.chunk_by(|a, b| a.kind == b.kind);
    let counts = by_kind.map(|faults| format!("{} {}", faults.len(), label(faults[0].kind)));
    Cell::strong(format!(
        "{source} does not fit {target}: {}",
        text::join(counts, ", ")
    ))
}

fn label(kind: FaultKind) -> &'static str {
    match kind {
        FaultKind::Missing => "missing",
        FaultKind::Unused => "unused",
        FaultKind::Shape => "wrong shape",
        FaultKind::DType => "wrong dtype",
        FaultKind::Unreadable => "unreadable",
        FaultKind::Unclear => "unclear",
        FaultKind::NothingFilled => "nothing filled",
    }
}

fn fault_row(fault: &Fault) -> Vec<String> {
    let side = |info: &Option<TensorInfo>| match info {
        Some(info) => [info.key.clone(), format!("{:?} {}", info.shape, info.dtype)],
        None => Default::default(),
    };
    let [parameter, expected] = side(&fault.expected);
    let [key, found] = side(&fault.found);
    let renamed = fault
        .renamed
        .clone()
        .filter(|renamed| *renamed != parameter)
        .unwrap_or_default();
    let note = fault.note.clone().unwrap_or_default();
    vec![
        label(fault.kind).into(),
        parameter,
        expected,
        key,
        found,
        renamed,
        note,
    ]
}

fn with_bad_first_cell(row: Vec<String>) -> Vec<Cell> {
    let mut texts = row.into_iter();
    let first = texts.next().map(Cell::bad);
    first.into_iter().chain(texts.map(Cell::from)).collect()
}

fn add_exemptions(report: &Report, page: &mut Page) {
    let row = |what: &str, key: &str, reason: &str| vec![what.into(), key.into(), reason.into()];
    let ignored = report
        .ignored
        .iter()
        .map(|ignored| row("ignored", &ignored.key, ignored.reason));
    let left_alone = report
        .left_alone
        .iter()
        .map(|path| row("left alone", path, "keeps its initial values"));
    let rows = fold(ignored.chain(left_alone)).into_iter();
    page.table(
        &[],
        rows.map(|row| row.into_iter().map(Cell::dim).collect()),
    );
}
