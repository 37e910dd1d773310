//! The checker's report: a plan and its suggestions as plain data, and as text.

mod fold;
pub mod page;
mod render;

use std::path::Path;

use serde::Serialize;

pub use render::load_page;

use self::page::Render;
use crate::error::{Error, Result, bail};
use crate::key::Key;
use crate::plan::unused::Reason;
use crate::plan::{Binding, Choice, Fault, Plan, Step, Target};
use crate::rewrite::{Rewriter, Rule, RulesFile, rust_string};
use crate::suggest::{Fix, Suggestion};
use crate::tensor::TensorInfo;
use crate::text;

/// How a record fits a model or another checkpoint.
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
    /// The branch that adds its buffers, where the top-level key selects a copy of its parameters.
    pub completed_from: Option<String>,
    /// Why the check could not be finished, as when a server stopped answering. All that follows
    /// is then empty.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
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
    /// The record's top-level key and rules, as builder calls.
    pub rules: Vec<String>,
    /// Builder calls to paste after those already made. Open choices follow as `//` comments.
    pub suggestions: Vec<String>,
    /// The record's rules and the suggested ones, as the text of a rules file. Open choices follow
    /// as comments.
    pub rules_file: String,
}

/// A parameter and the tensor that fills it.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Filled {
    /// The parameter, under its path in the model.
    pub parameter: TensorInfo,
    /// The key as the file spells it, unless the values are a constant.
    pub key: Option<String>,
    /// Each split, fold, cast or transposition on the way.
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

impl Report {
    /// Whether a load would go ahead.
    pub fn fits(&self) -> bool {
        self.faults.is_empty() && self.failure.is_none()
    }

    /// Writes [`rules_file`](Self::rules_file), whole or not at all.
    ///
    /// # Errors
    ///
    /// If the check failed, or if `path` exists and is not a rules file or cannot be written.
    pub fn write_rules_file(&self, path: impl AsRef<Path>) -> Result<()> {
        if let Some(failure) = &self.failure {
            bail!(Network, "{failure}");
        }
        RulesFile::write(path.as_ref(), &self.rules_file)
    }

    pub(crate) fn new(source: &str, rewriter: &Rewriter, target: &Target, plan: &Plan) -> Self {
        let stored_key = |entry: usize| {
            rewriter
                .origin(&plan.reading.table.entries[entry])
                .key
                .to_string()
        };
        let filled = |(number, binding): (usize, &Binding)| Filled {
            parameter: TensorInfo {
                dtype: binding.dtype,
                ..binding.tensor.info(&target.slots[number].path)
            },
            key: binding.entry.map(stored_key),
            steps: binding
                .steps
                .iter()
                .map(|&step| describe(step, target))
                .collect(),
        };
        let ignored = plan.ignored.iter().map(|ignored| Ignored {
            key: stored_key(ignored.entry),
            reason: explain(ignored.reason),
        });
        let mut faults = plan.faults.clone();
        faults.sort_by_key(|fault| fault.kind);
        Self {
            source: source.into(),
            target: target.name.clone(),
            unwrapped: Some(plan.reading.prefix()).filter(|prefix| !prefix.is_empty()),
            completed_from: plan.reading.completed_from.clone(),
            failure: None,
            faults,
            filled: plan.bound().map(filled).collect(),
            left_alone: plan
                .left_alone
                .iter()
                .map(|&number| target.slots[number].path.clone())
                .collect(),
            ignored: ignored.collect(),
            advice: plan.advice.clone(),
            rules: Vec::new(),
            suggestions: Vec::new(),
            rules_file: String::new(),
        }
    }

    pub(crate) fn with_fix(mut self, rewriter: &Rewriter, fix: Fix) -> Self {
        self.advice.extend(fix.advice);
        if !self.fits() {
            let branch = fix
                .top_level_key
                .iter()
                .map(|key| format!(".with_top_level_key({})", rust_string(key)));
            self.suggestions.extend(branch);
            self.suggestions.extend(
                fix.suggestions
                    .iter()
                    .flat_map(|suggestion| lines(suggestion, "//", |rule| vec![rule.to_rust()])),
            );
        }
        let own_key = Key(&rewriter.prefix).parent();
        let own_branch = Some(own_key).filter(|key| !key.is_empty());
        self.rules
            .extend(own_branch.map(|key| format!(".with_top_level_key({})", rust_string(&key))));
        self.rules.extend(
            rewriter
                .rules
                .iter()
                .map(|compiled| compiled.rule.to_rust()),
        );
        let own = RulesFile {
            top_level_key: fix
                .top_level_key
                .or((!own_key.is_empty()).then(|| own_key.to_string())),
            rules: rewriter
                .rules
                .iter()
                .map(|compiled| compiled.rule.clone())
                .collect(),
        };
        self.rules_file = own.to_text();
        for suggestion in &fix.suggestions {
            self.rules_file += &format!("\n{}\n", lines(suggestion, "#", Rule::to_toml).join("\n"));
        }
        self
    }

    pub(crate) fn into_error(self) -> Error {
        self.page().to_misfit().with_attachment(self)
    }
}

impl Error {
    /// The report behind a load that did not fit.
    ///
    /// ```no_run
    /// # fn load() -> pytorch_record::Result<()> { Ok(()) }
    /// if let Err(error) = load()
    ///     && let Some(report) = error.report()
    /// {
    ///     report.write_rules_file("rules.toml")?;
    /// }
    /// # Ok::<(), pytorch_record::Error>(())
    /// ```
    pub fn report(&self) -> Option<&Report> {
        self.attachment()
    }
}

fn describe(step: Step, target: &Target) -> String {
    match step {
        Step::Constant(value) => format!("all {value}, as for affine=False"),
        Step::TiedTo(slot) => format!("tied to {}", target.slots[slot].path),
        Step::FoldWeightNorm => "weight norm folded".into(),
        Step::Flatten => "flattened".into(),
        Step::TakePart(part) => format!("part {} of {}", part.index + 1, part.count),
        Step::Cast { from } => format!("cast from {from}"),
        Step::Transpose => "transposed".into(),
    }
}

fn explain(reason: Reason) -> &'static str {
    match reason {
        Reason::Allowed => "allowed to go unused",
        Reason::Replaced => "its module is fresh",
        Reason::Inert => "an inert buffer",
        Reason::AliasOf(_) => "an alias of a tensor that was used",
        Reason::CopyOf(_) => "an equal copy of a tensor that was used",
    }
}

/// An open choice becomes comments, in which each answer can be switched on.
fn lines(
    suggestion: &Suggestion,
    marker: &str,
    spell: impl Fn(&Rule) -> Vec<String>,
) -> Vec<String> {
    let Choice { question, answers } = match suggestion {
        Suggestion::Rule(rule) => return spell(rule),
        Suggestion::Open(choice) => choice,
    };
    let mut lines = vec![format!("{marker} Open: {}", text::escape(question))];
    for (number, answer) in answers.iter().enumerate() {
        if number > 0 {
            lines.push(format!("{marker} or"));
        }
        lines.extend(
            answer
                .iter()
                .flat_map(&spell)
                .map(|line| format!("{marker}   {line}")),
        );
    }
    lines
}
