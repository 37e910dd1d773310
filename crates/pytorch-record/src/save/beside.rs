//! What a source holds beside the state dict that a model was loaded from.

use serde_pickle::{HashableValue, Value as Plain};

use super::branch::Branch;
use crate::error::Result;
use crate::format::Values;
use crate::format::values::Query;
use crate::opened::Opened;
use crate::text;
use crate::write::{Beside, Contents, Format, Item};

/// The plain values under a prefix, which is empty or ends in a dot.
pub fn values_under(source: &Opened, prefix: &str) -> Result<Beside> {
    let query = Query {
        path: prefix.trim_end_matches('.'),
        find_tensor: &|_| None,
        most_entries: usize::MAX,
        most_values: usize::MAX,
    };
    let branches = source
        .rewriter
        .branches
        .iter()
        .filter_map(|branch| branch.strip_prefix(prefix));
    Ok(Beside {
        values: source.values.get(query)?,
        branches: branches.map(String::from).collect(),
    })
}

/// A save over the source replaces its state dict alone, so that an optimizer's state is not lost.
pub fn keep(source: &Opened, branch: &Branch<'_>, contents: &mut Contents) -> Result<()> {
    for item in &mut contents.items {
        item.key = [&branch.container, &*item.key].concat().into();
    }
    source.admit(
        branch
            .outside()
            .map(|stored| (&*stored.key, &stored.tensor)),
    )?;
    contents.items.extend(
        branch
            .outside()
            .map(|stored| Item::new(stored.key.to_string(), stored.tensor.clone())),
    );
    if matches!(source.values, Values::Pickle(_)) {
        contents.beside = Some(values_under(source, "")?);
    }
    if !branch.container.is_empty() {
        contents.notes.push(format!(
            "Replaced `{}`, and kept the rest of the source.",
            branch.container.trim_end_matches('.')
        ));
    }
    Ok(())
}

/// Any other save takes only the modules' extra state, which is a part of their state dict.
pub fn leave(source: &Opened, branch: &Branch<'_>, format: Format, contents: &mut Contents) {
    if format == Format::Torch
        && let Ok(Beside {
            values: Plain::Dict(mut values),
            branches,
        }) = values_under(source, &branch.container)
    {
        values.retain(
            |key, _| matches!(key, HashableValue::String(key) if key.ends_with("_extra_state")),
        );
        contents.beside = Some(Beside {
            values: Plain::Dict(values),
            branches,
        });
    }
    let outside = branch.outside().count();
    if outside > 0 {
        contents.notes.push(format!(
            "Left out {} outside `{}`.",
            text::count(outside, "tensor"),
            branch.container.trim_end_matches('.')
        ));
    }
}
