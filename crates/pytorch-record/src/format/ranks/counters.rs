//! A save that was cut off leaves files of two steps side by side. Only their counters show it.

use crate::error::{Result, bail};
use crate::format::checkpoint::Checkpoint;
use crate::format::pickle::Value;

pub const COUNTERS: [&str; 6] = [
    "step",
    "global_step",
    "global_steps",
    "iteration",
    "iter_num",
    "epoch",
];

/// For files that each hold a dict.
pub fn check_one_save(parts: &[Checkpoint]) -> Result<()> {
    let mut first = None;
    for part in parts {
        let Some(pickle) = part.values.pickle()? else {
            continue;
        };
        let own = COUNTERS.map(|name| pickle.item(pickle.root, name).and_then(Value::size));
        let first = *first.get_or_insert(own);
        for ((name, first), own) in COUNTERS.into_iter().zip(first).zip(own) {
            check_same(name, first, own)?;
        }
    }
    Ok(())
}

/// For two ranks' files that hold nothing but the counter `name`.
pub fn check_one_counter(name: &str, first: &Checkpoint, other: &Checkpoint) -> Result<()> {
    let count = |file: &Checkpoint| file.values.pickle().map(|pickle| pickle?.root.size());
    check_same(name, count(first)?, count(other)?)
}

fn check_same(name: &str, first: Option<usize>, other: Option<usize>) -> Result<()> {
    if let Some((first, other)) = first.zip(other)
        && first != other
    {
        bail!(
            Damaged,
            "one rank's file has {name} {first} and another's {other}, so they are not from one save; use an earlier checkpoint"
        );
    }
    Ok(())
}
