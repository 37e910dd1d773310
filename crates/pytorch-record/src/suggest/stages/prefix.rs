//! A whole model under one of a file's prefixes, as a tower, a student or a teacher is.

use crate::plan::Choice;
use crate::rewrite::{Rule, Statement, escape_pattern};
use crate::suggest::MOST_CHOICES;
use crate::suggest::draft::{Draft, Stuck};
use crate::suggest::modules::Named;

/// Returns whether that settles everything.
pub fn unwrap(draft: &mut Draft<'_>, wanted: &[Named]) -> Result<bool, Stuck> {
    let table = &draft.table;
    let Some(first) = wanted.first() else {
        return Ok(false);
    };
    let holds_all = |prefix: &&str| {
        let is_under_it = |named: &Named| {
            table
                .get(&[prefix, &*named.key].concat())
                .is_some_and(|entry| *entry.tensor.shape() == *named.shape)
        };
        wanted
            .iter()
            .all(|named| is_under_it(named) && table.get(&named.key).is_none())
    };
    let starts = table
        .keys()
        .filter_map(|key| key.strip_suffix(&first.key))
        .filter(|start| start.ends_with('.'));
    let patterns: Vec<_> = starts
        .filter(holds_all)
        .take(MOST_CHOICES)
        .map(|prefix| format!("^{}", escape_pattern(prefix)))
        .collect();
    match &patterns[..] {
        [] => return Ok(false),
        [only] => draft.add(vec![Rule::rename(only, "")])?,
        all => {
            let answer = |chosen: &String| {
                let others = all
                    .iter()
                    .filter(|other| *other != chosen)
                    .map(|other| Rule::new(other, Statement::AllowUnused));
                [Rule::rename(chosen, "")]
                    .into_iter()
                    .chain(others)
                    .collect()
            };
            draft.choices.push(Choice {
                question: "which of these sets of weights is the model's?".into(),
                answers: all.iter().map(answer).collect(),
            });
        }
    }
    Ok(true)
}
