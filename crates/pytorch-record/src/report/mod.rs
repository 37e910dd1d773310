//! The checker's report, as data and as text.

mod fold;
pub mod page;

use serde::Serialize;

use crate::error::Error;
use crate::plan::{Checked, Choice, Target};
use crate::record::{Record, TensorInfo};
use crate::report::fold::fold;
use crate::report::page::{Cell, Page, Render, display_as_page};
use crate::rewrite::{Entry, Rule, RulesFile, rust_string, toml_string};
use crate::{suggest, text};

/// How a record fits a model or another checkpoint. It is made from metadata alone.
///
/// Shapes are in PyTorch's layout, as the file holds them.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The record's source.
    pub source: String,
    /// What it was checked against.
    pub target: String,
    /// The branch or shared prefix that was unwrapped, if any.
    pub unwrapped: Option<String>,
    /// Everything that stands in the way of a load.
    pub faults: Vec<Fault>,
    /// The parameters that have a tensor.
    pub filled: Vec<Filled>,
    /// The parameters that are allowed to keep their initial values.
    pub left_alone: Vec<String>,
    /// The tensors that go unused with good reason.
    pub ignored: Vec<Ignored>,
    /// Explanations and near matches.
    pub advice: Vec<String>,
    /// Builder calls to paste after those already made. Open choices follow as `//` comments.
    pub suggestions: Vec<String>,
    /// The record's rules and the suggested ones, as the text of a rules file. Open choices follow as comments.
    pub rules_file: String,
}

/// One reason why a record does not fit.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Fault {
    /// What is wrong.
    pub kind: FaultKind,
    /// The parameter, under its path in the model.
    pub expected: Option<TensorInfo>,
    /// The tensor, under its key as the file spells it.
    pub found: Option<TensorInfo>,
    /// Its key after the rules, if that differs.
    pub renamed: Option<String>,
    /// Any more that is known.
    pub note: Option<String>,
}

/// The kinds of [`Fault`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FaultKind {
    /// A parameter has no tensor.
    Missing,
    /// A tensor has no parameter.
    Unused,
    /// The shapes differ.
    Shape,
    /// The tensor cannot be cast to the parameter's dtype.
    #[serde(rename = "dtype")]
    DType,
    /// The tensor's values cannot be read.
    Unreadable,
    /// Two readings fit, and the user must say which is meant.
    Unclear,
    /// No parameter would be filled.
    NothingFilled,
}

/// A parameter and the tensor that fills it.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Filled {
    /// The parameter, under its path in the model.
    pub parameter: TensorInfo,
    /// The key as the file spells it, unless the values are a constant.
    pub key: Option<String>,
    /// Each split, fold or cast on the way.
    pub steps: Vec<String>,
}

/// A tensor that goes unused without being a fault.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Ignored {
    /// The key as the file spells it.
    pub key: String,
    /// Why that is fine.
    pub reason: &'static str,
}

impl Fault {
    pub(crate) fn new(kind: FaultKind) -> Self {
        Self {
            kind,
            expected: None,
            found: None,
            renamed: None,
            note: None,
        }
    }

    pub(crate) fn about(record: &Record, entry: &Entry, kind: FaultKind) -> Self {
        let stored = &record.origin(entry).key;
        let renamed = (*stored != entry.key).then(|| entry.key.to_string());
        let reshaped = Some(record.origin(entry).tensor.shape())
            .filter(|shape| *shape != entry.tensor.shape());
        let note = reshaped.map(|shape| format!("{shape:?} before the rules"));
        Self {
            found: Some(TensorInfo::new(stored, &entry.tensor)),
            renamed,
            note,
            ..Self::new(kind)
        }
    }

    pub(crate) fn noting(self, note: Option<String>) -> Self {
        let notes: Vec<_> = note.into_iter().chain(self.note.clone()).collect();
        Self {
            note: (!notes.is_empty()).then(|| notes.join("; ")),
            ..self
        }
    }

    fn cells(&self) -> Vec<String> {
        let side = |info: &Option<TensorInfo>| {
            info.as_ref()
                .map(|info| [info.key.clone(), format!("{:?} {}", info.shape, info.dtype)])
                .unwrap_or_default()
        };
        let renamed = self.renamed.clone().filter(|renamed| {
            self.expected
                .as_ref()
                .is_none_or(|expected| expected.key != *renamed)
        });
        [
            &[self.kind.label().into()],
            &side(&self.expected)[..],
            &side(&self.found),
            &[
                renamed.unwrap_or_default(),
                self.note.clone().unwrap_or_default(),
            ],
        ]
        .concat()
    }
}

impl FaultKind {
    fn label(self) -> &'static str {
        match self {
            Self::Missing => "missing",
            Self::Unused => "unused",
            Self::Shape => "wrong shape",
            Self::DType => "wrong dtype",
            Self::Unreadable => "unreadable",
            Self::Unclear => "unclear",
            Self::NothingFilled => "nothing filled",
        }
    }
}

impl Report {
    /// Whether a load would go ahead.
    pub fn fits(&self) -> bool {
        self.faults.is_empty()
    }

    /// Writes [`rules_file`](Self::rules_file), whole or not at all.
    ///
    /// # Errors
    ///
    /// If `path` exists and is not a rules file, or cannot be written.
    pub fn write_rules_file(&self, path: impl AsRef<std::path::Path>) -> crate::Result<()> {
        RulesFile::write(path.as_ref(), &self.rules_file)
    }

    /// A report with suggestions, which need the whole target.
    pub(crate) fn new(record: &Record, target: &Target, checked: &Checked<'_>) -> Self {
        let Checked {
            reading,
            plan,
            rivals,
        } = checked;
        let mut top_level_key = reading.top_level_key.clone();
        let mut report = Self::without_suggestions(record, target, checked);
        let mut fix = suggest::fix(record, target, &reading.table, plan);
        fix.rules.splice(0..0, reading.rule());
        if !rivals.is_empty() {
            top_level_key = None;
        }
        report.advice.extend(fix.advice);
        if !report.fits() {
            report.suggestions.extend(
                top_level_key
                    .iter()
                    .map(|key| format!(".with_top_level_key({})", rust_string(key))),
            );
            report
                .suggestions
                .extend(fix.rules.iter().map(Rule::to_rust));
            report
                .suggestions
                .extend(comments(&fix.choices, "//", |rule| vec![rule.to_rust()]));
        }
        let own_key = Some(record.remapper.prefix.trim_end_matches('.').to_owned())
            .filter(|key| !key.is_empty());
        let mut lines = vec![format!("version = {}", RulesFile::VERSION)];
        lines.extend(
            top_level_key
                .or(own_key)
                .map(|key| format!("top_level_key = {}", toml_string(&key))),
        );
        for rule in record
            .remapper
            .rules
            .iter()
            .map(|compiled| &compiled.rule)
            .chain(&fix.rules)
        {
            lines.extend([String::new()].into_iter().chain(rule.to_toml()));
        }
        for choice in fix.choices.chunks(1) {
            lines.extend(
                [String::new()]
                    .into_iter()
                    .chain(comments(choice, "#", Rule::to_toml)),
            );
        }
        Self {
            rules_file: lines.join("\n") + "\n",
            ..report
        }
    }

    pub(crate) fn without_suggestions(
        record: &Record,
        target: &Target,
        Checked {
            reading,
            plan,
            rivals,
        }: &Checked<'_>,
    ) -> Self {
        let key = |entry: usize| record.origin(&reading.table.entries[entry]).key.to_string();
        let mut report = Self {
            source: record.name.clone(),
            target: target.name.clone(),
            unwrapped: Some(reading.prefix()).filter(|prefix| !prefix.is_empty()),
            faults: plan.faults.clone(),
            filled: Vec::new(),
            left_alone: Vec::new(),
            ignored: plan
                .ignored
                .iter()
                .map(|&(entry, reason)| Ignored {
                    key: key(entry),
                    reason,
                })
                .collect(),
            advice: plan.advice.clone(),
            suggestions: Vec::new(),
            rules_file: String::new(),
        };
        let faulty: foldhash::HashSet<_> = plan
            .faults
            .iter()
            .filter_map(|fault| Some(&fault.expected.as_ref()?.key))
            .collect();
        for (slot, fill) in target.slots.iter().zip(&plan.fills) {
            match fill {
                Some(fill) => {
                    let parameter = TensorInfo {
                        dtype: fill.dtype,
                        ..slot.info(&slot.shape)
                    };
                    report.filled.push(Filled {
                        parameter,
                        key: fill.entry.map(key),
                        steps: fill.steps.clone(),
                    });
                }
                None if !faulty.contains(&slot.path) => report.left_alone.push(slot.path.clone()),
                None => {}
            }
        }
        if !rivals.is_empty() {
            let branches: Vec<_> = [reading.prefix()]
                .into_iter()
                .chain(rivals.iter().cloned())
                .collect();
            let note = format!(
                "{} do equally well",
                text::list(branches.iter().map(|branch| format!("`{branch}`")))
            );
            report.faults.push(Fault {
                note: Some(note),
                ..Fault::new(FaultKind::Unclear)
            });
            let calls = branches
                .iter()
                .take(20)
                .map(|branch| format!(".with_top_level_key({})", rust_string(branch)));
            report.advice.push(format!(
                "Choose the branch with {} (--top-level-key).",
                text::join(calls, " or ")
            ));
        }
        report.faults.sort_by_key(|fault| fault.kind);
        report
    }

    pub(crate) fn to_error(&self) -> Error {
        self.page().to_misfit()
    }

    /// What a load did, for the debug print. `placed` gives each filled parameter's final shape, its device, and any
    /// last step.
    pub(crate) fn load_page(
        &self,
        placed: impl Iterator<Item = (Vec<usize>, String, Option<&'static str>)>,
    ) -> Page {
        let mut page = Page::default();
        page.line(self.heading());
        let row =
            |(filled, (shape, device, step)): (&Filled, (Vec<usize>, String, Option<&str>))| {
                let steps = text::join(filled.steps.iter().map(String::as_str).chain(step), ", ");
                let Filled { parameter, key, .. } = filled;
                vec![
                    (&parameter.key).into(),
                    Cell::shape(&shape),
                    parameter.dtype.into(),
                    device.into(),
                    Cell::dim("←"),
                    key.as_deref().unwrap_or_default().into(),
                    steps.into(),
                ]
            };
        page.table(
            &["PARAMETER", "SHAPE", "DTYPE", "DEVICE", "←", "KEY", "BY"],
            self.filled.iter().zip(placed).map(row),
        );
        self.add_exemptions(&mut page);
        page
    }

    fn heading(&self) -> Cell {
        let source = self
            .unwrapped
            .as_ref()
            .map_or(self.source.clone(), |prefix| {
                format!("{}, under `{prefix}`,", self.source)
            });
        let kinds = self
            .faults
            .chunk_by(|a, b| a.kind == b.kind)
            .map(|faults| format!("{} {}", faults.len(), faults[0].kind.label()));
        Cell::strong(match self.fits() {
            true => format!(
                "{source} fits {}: {} filled",
                self.target,
                text::count(self.filled.len(), "tensor")
            ),
            false => format!(
                "{source} does not fit {}: {}",
                self.target,
                text::join(kinds, ", ")
            ),
        })
    }

    fn add_exemptions(&self, page: &mut Page) {
        let ignored = self
            .ignored
            .iter()
            .map(|ignored| vec!["ignored".into(), ignored.key.clone(), ignored.reason.into()]);
        let left_alone = self.left_alone.iter().map(|path| {
            vec![
                "left alone".into(),
                path.clone(),
                "allowed to be missing".into(),
            ]
        });
        page.table(
            &[],
            fold(ignored.chain(left_alone))
                .into_iter()
                .map(|row| row.into_iter().map(Cell::dim).collect()),
        );
    }
}

/// Open choices as comments, in which each answer can be switched on.
fn comments(choices: &[Choice], marker: &str, spell: impl Fn(&Rule) -> Vec<String>) -> Vec<String> {
    let mut lines = Vec::new();
    for Choice { question, answers } in choices {
        lines.push(format!("{marker} Open: {}", text::escape(question)));
        for (number, answer) in answers.iter().enumerate() {
            lines.extend((number > 0).then(|| format!("{marker} or")));
            lines.extend(
                answer
                    .iter()
                    .flat_map(&spell)
                    .map(|line| format!("{marker}   {line}")),
            );
        }
    }
    lines
}

impl Render for Report {
    fn page(&self) -> Page {
        let mut page = Page::default();
        page.line(self.heading());
        let row = |row: Vec<String>| {
            row.into_iter()
                .enumerate()
                .map(|(column, text)| {
                    if column == 0 {
                        Cell::bad(text)
                    } else {
                        text.into()
                    }
                })
                .collect()
        };
        // Faults with the same columns share a table, so that none has wide gaps.
        for faults in text::group_by(&self.faults, |fault| {
            (fault.expected.is_some(), fault.found.is_some())
        }) {
            let headings = [
                "FAULT",
                "PARAMETER",
                "EXPECTED",
                "KEY IN THE FILE",
                "FOUND",
                "RENAMED TO",
                "NOTE",
            ];
            let has_headings = faults[0].expected.is_some() || faults[0].found.is_some();
            page.table(
                if has_headings { &headings } else { &[] },
                fold(faults.into_iter().map(Fault::cells))
                    .into_iter()
                    .map(row),
            );
        }
        if self.fits() {
            self.add_exemptions(&mut page);
        }
        self.advice.iter().for_each(|advice| page.line(advice));
        self.suggestions.iter().for_each(|line| {
            page.line(if line.starts_with("//") {
                Cell::dim(format!("    {line}"))
            } else {
                Cell::good(format!("    {line}"))
            })
        });
        page
    }
}
display_as_page!(Report);
