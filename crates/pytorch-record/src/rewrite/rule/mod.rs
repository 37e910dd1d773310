//! Rules as data. Each kind is read, spelt, checked and applied in the file of its family, so a
//! new rule takes that one file and its builder method.

mod edit;
mod fields;
mod regroup;
mod spelling;
mod statement;
mod transform;

pub use edit::Edit;
pub use fields::Fields;
pub use regroup::{INDEX, cut};
pub use spelling::{rust_string, toml_string};
pub use statement::Statement;
pub use transform::Transform;

use regex::Regex;

use self::spelling::Spelling;
use super::pattern::{compile_regex, escape_pattern};
use super::table::{Step, Table};
use crate::error::{Result, bail};
use crate::text;

#[derive(Debug, Clone, PartialEq)]
pub struct Rule {
    /// One, but for a concatenation.
    pub patterns: Vec<String>,
    pub action: Action,
    /// The file and line, for a rule from a rules file.
    pub place: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Action {
    /// Changes which keys there are.
    Edit(Edit),
    /// Changes a tensor, and keeps its key.
    Transform(Transform),
    /// Says something to the checker, and changes nothing.
    Statement(Statement),
}

/// A rule that has been checked.
#[derive(Clone)]
pub struct Compiled {
    pub rule: Rule,
    regexes: Vec<Regex>,
}

/// The word that starts a rule in a rules file, and how to read the rule's other fields.
type Kind = (&'static str, fn(&mut Fields) -> Result<Action>);

impl Rule {
    pub fn new(pattern: impl Into<String>, action: impl Into<Action>) -> Self {
        Self {
            patterns: vec![pattern.into()],
            action: action.into(),
            place: None,
        }
    }

    pub fn rename(pattern: impl Into<String>, to: impl Into<String>) -> Self {
        Self::new(
            pattern,
            Edit::Rename {
                to: to.into(),
                repeat: false,
            },
        )
    }

    pub fn concat(patterns: Vec<String>, to: impl Into<String>, dim: isize) -> Self {
        Self {
            patterns,
            action: Edit::Concat { to: to.into(), dim }.into(),
            place: None,
        }
    }

    /// An entry of a rules file.
    pub fn read(mut fields: Fields) -> Result<Self> {
        let kinds = || {
            edit::KINDS
                .iter()
                .chain(transform::KINDS)
                .chain(statement::KINDS)
        };
        let present: Vec<_> = kinds().filter(|(word, _)| fields.has(word)).collect();
        let [&(word, read_action)] = present[..] else {
            let words = text::join(kinds().map(|(word, _)| word), ", ");
            bail!(
                Usage,
                "a [[rule]] needs exactly one of {words}; this one has: {}",
                fields.names()
            );
        };
        let patterns = match word {
            "concat" => fields.required(word)?,
            "rotary_as_stored" => vec![String::new()],
            _ => vec![fields.required(word)?],
        };
        let action = read_action(&mut fields)?;
        fields.finish(word)?;
        Ok(Self {
            patterns,
            action,
            place: None,
        })
    }

    /// A call of the builder method.
    pub fn to_rust(&self) -> String {
        self.spelling().to_rust(&self.patterns)
    }

    /// The lines of an entry in a rules file.
    pub fn to_toml(&self) -> Vec<String> {
        self.spelling().to_toml(&self.patterns)
    }

    fn spelling(&self) -> Spelling<'_> {
        match &self.action {
            Action::Edit(edit) => edit.spelling(),
            Action::Transform(transform) => transform.spelling(),
            Action::Statement(statement) => statement.spelling(),
        }
    }

    /// How an error names it.
    fn name(&self, number: usize) -> String {
        let place = self
            .place
            .as_ref()
            .map(|place| format!("{place}: "))
            .unwrap_or_default();
        format!("{place}rule {} ({self})", number + 1)
    }
}

impl std::fmt::Display for Rule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.spelling().to_text(&self.patterns))
    }
}

impl Compiled {
    pub fn all(rules: impl IntoIterator<Item = Rule>) -> Result<Vec<Self>> {
        let compile = |(number, rule): (usize, Rule)| match checked_regexes(&rule) {
            Ok(regexes) => Ok(Self { rule, regexes }),
            Err(error) => Err(error.within(rule.name(number))),
        };
        rules.into_iter().enumerate().map(compile).collect()
    }

    pub fn is_match(&self, key: &str) -> bool {
        self.regexes[0].is_match(key)
    }

    pub fn statement(&self) -> Option<Statement> {
        match self.rule.action {
            Action::Statement(statement) => Some(statement),
            _ => None,
        }
    }

    pub fn is_about_keys(&self) -> bool {
        matches!(self.statement(), None | Some(Statement::AllowUnused))
    }

    /// Applies it as the table's next rule, and notes how many keys it changed.
    pub fn apply(&self, table: &mut Table) -> Result<()> {
        let number = table.counts.len();
        let step = Step::Rule(number as u32);
        let regex = &self.regexes[0];
        let rounds = match &self.rule.action {
            Action::Edit(edit) => edit.apply(&self.regexes, step, table),
            Action::Transform(transform) => {
                let changed =
                    table.replace_matches(regex, step, |entry| Ok(vec![transform.apply(entry)?]));
                changed.map(|count| vec![count])
            }
            Action::Statement(Statement::AllowUnused) => {
                Ok(vec![table.keys().filter(|key| regex.is_match(key)).count()])
            }
            Action::Statement(_) => Ok(Vec::new()),
        };
        table
            .counts
            .push(rounds.map_err(|error| error.within(self.rule.name(number)))?);
        Ok(())
    }
}

fn checked_regexes(rule: &Rule) -> Result<Vec<Regex>> {
    if rule.action == Action::Statement(Statement::FreshModule) {
        let path = escape_pattern(rule.patterns[0].trim_end_matches('.'));
        return Ok(vec![compile_regex(&format!(r"^{path}(\.|$)"))?]);
    }
    let regexes = rule
        .patterns
        .iter()
        .map(|pattern| compile_regex(pattern))
        .collect::<Result<Vec<_>>>()?;
    match &rule.action {
        Action::Edit(edit) => edit.check(&regexes)?,
        Action::Transform(transform) => transform.check()?,
        Action::Statement(_) => {}
    }
    Ok(regexes)
}

impl From<Edit> for Action {
    fn from(edit: Edit) -> Self {
        Self::Edit(edit)
    }
}

impl From<Transform> for Action {
    fn from(transform: Transform) -> Self {
        Self::Transform(transform)
    }
}

impl From<Statement> for Action {
    fn from(statement: Statement) -> Self {
        Self::Statement(statement)
    }
}
