//! The outcome of a trace's checks, as data and text.

use serde::Serialize;
use serde_json::Value as Json;

use crate::format::RecordedModule;
use crate::key::Key;
use crate::report::page::{Cell, Page, Render, display_as_page};
use crate::text;

/// Kinds of module that are shown under a failure.
const MOST_MODULES: usize = 24;

/// The checks of one forward pass, in order.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct TraceReport {
    /// Where the trace came from.
    pub source: String,
    /// Whether each check handed back PyTorch's value.
    pub is_isolating: bool,
    /// The checks.
    pub checks: Vec<Check>,
    /// The module of the first check that differs, and those inside it.
    pub modules: Vec<RecordedModule>,
}

/// One activation against PyTorch's.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Check {
    /// The module's name, with `#2` for its second call and so on.
    pub name: String,
    /// The shape of the port's tensor.
    pub shape: Vec<usize>,
    /// Whether it is within the tolerance.
    pub agrees: bool,
    /// The error against the scale of PyTorch's tensor, unless they could not be compared.
    pub relative_error: Option<f64>,
    /// The same measure between PyTorch's tensor and its own result in f64, if the trace has it.
    pub noise: Option<f64>,
    /// The largest relative error that agrees.
    pub tolerance: Option<f64>,
    /// The largest absolute error.
    pub largest_error: Option<f64>,
    /// The largest absolute value in PyTorch's tensor.
    pub scale: Option<f64>,
    /// The likely cause, or why there was nothing to compare with.
    pub note: Option<String>,
}

impl Check {
    pub(super) fn new(name: String, shape: Vec<usize>) -> Self {
        Self {
            name,
            shape,
            agrees: false,
            relative_error: None,
            noise: None,
            tolerance: None,
            largest_error: None,
            scale: None,
            note: None,
        }
    }
}

impl TraceReport {
    /// The first check that does not agree.
    pub fn first_difference(&self) -> Option<&Check> {
        self.checks.iter().find(|check| !check.agrees)
    }
}

impl Render for TraceReport {
    fn page(&self) -> Page {
        let mut page = Page::default();
        let (checks, differing) = (
            text::count(self.checks.len(), "check"),
            self.checks.iter().filter(|check| !check.agrees).count(),
        );
        page.line(Cell::strong(match self.first_difference() {
            Some(first) => format!(
                "{}: {differing} of {checks} failed, first {}",
                self.source, first.name
            ),
            None => format!("{}: {checks}, none failed", self.source),
        }));
        let mut is_first = true;
        let row = |check: &Check| {
            let verdict = match check.agrees {
                true => Cell::good("ok"),
                false if std::mem::take(&mut is_first) => Cell::bad("FIRST TO DIFFER"),
                false => Cell::warning("differs"),
            };
            let small = |value: Option<f64>| {
                value
                    .map(|value| format!("{value:.1e}"))
                    .unwrap_or_default()
                    .into()
            };
            let (scale, note) = (
                check.scale.map(text::number).unwrap_or_default(),
                check.note.as_deref().unwrap_or_default(),
            );
            vec![
                (&check.name).into(),
                Cell::shape(&check.shape),
                small(check.largest_error),
                scale.into(),
                small(check.relative_error),
                small(check.noise),
                verdict,
                note.into(),
            ]
        };
        page.table(
            &[
                "CHECK", "SHAPE", "ERROR", "SCALE", "RELATIVE", "NOISE", "", "NOTE",
            ],
            self.checks.iter().map(row),
        );
        if !self.modules.is_empty() {
            module_table(&mut page, &self.modules, MOST_MODULES);
        }
        page
    }
}
display_as_page!(TraceReport);

/// Up to `most` rows. Modules that differ only in their numbers share one.
pub fn module_table(page: &mut Page, modules: &[RecordedModule], most: usize) {
    let kinds = text::group_by(modules, |module| {
        (
            Key(&module.name).template(),
            &module.class,
            settings_text(module),
        )
    });
    let row = |alike: &Vec<&RecordedModule>| {
        let module = alike[0];
        let name = match alike.len() {
            1 => module.name.clone(),
            count => format!("{} and {} more", module.name, count - 1),
        };
        vec![
            name.into(),
            (&module.class).into(),
            module.source.as_deref().unwrap_or_default().into(),
            settings_text(module).into(),
        ]
    };
    page.line("");
    page.table(
        &["PYTORCH'S MODULE", "CLASS", "SOURCE", "SETTINGS"],
        kinds.iter().take(most).map(row),
    );
    if kinds.len() > most {
        page.line(format!(
            "and {} more, which `pytorch-record inspect` shows",
            kinds.len() - most
        ));
    }
}

fn settings_text(module: &RecordedModule) -> String {
    let setting = |(name, value): (&String, &Json)| match value {
        Json::String(text) => format!("{name}={text}"),
        _ => match value
            .as_f64()
            .filter(|number| *number != 0.0 && number.abs() < 0.01)
        {
            Some(small) => format!("{name}={small:e}"),
            None => format!("{name}={value}"),
        },
    };
    text::join(module.settings.iter().map(setting), ", ")
}
