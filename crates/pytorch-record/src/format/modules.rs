//! The classes and settings of a model that was pickled whole.

use std::collections::BTreeMap;

use foldhash::HashSet;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::pickle::{Pickle, Value};
use crate::key::Key;
use crate::limits;

const LONGEST_LIST: usize = 8;
const LONGEST_TEXT: usize = 40;
const MOST_ATTRIBUTES: usize = 256;

/// A module of a PyTorch model, as a trace or a pickled model describes it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RecordedModule {
    /// Its path, as in `named_modules()`.
    pub name: String,
    /// Its Python class.
    pub class: String,
    /// The file and line of its `forward`.
    pub source: Option<String>,
    /// Its plain attributes, such as an epsilon or a stride, and the activation that it computes.
    pub settings: BTreeMap<String, serde_json::Value>,
}

impl RecordedModule {
    /// The name of the outermost module.
    pub const WHOLE_MODEL: &str = "(model)";
}

/// Each module once, outermost first. They may lie in dicts, as in a training checkpoint.
pub fn of_pickle(pickle: &Pickle) -> Vec<RecordedModule> {
    let mut modules = Vec::new();
    let (mut seen, mut key_bytes) = (HashSet::default(), 0);
    let mut waiting = vec![(String::new(), pickle.root)];
    while let Some((path, value)) = waiting.pop() {
        let submodules = pickle.attribute(value, "_modules");
        let container = submodules.unwrap_or(value);
        if submodules.is_some() {
            modules.push(describe(pickle, &path, value));
        }
        let items = container
            .id()
            .filter(|&id| seen.insert(id))
            .and_then(|_| pickle.items(container));
        for &(key, inner) in items
            .unwrap_or_default()
            .iter()
            .rev()
            .filter(|(_, inner)| inner.id().is_some())
        {
            let name = pickle
                .label(key)
                .map(|name| Key(&path).child(&name))
                .unwrap_or_default();
            key_bytes += name.len();
            if key_bytes > limits::KEY_BYTES {
                return modules;
            }
            waiting.push((name, inner));
        }
    }
    modules
}

fn describe(pickle: &Pickle, path: &str, module: Value) -> RecordedModule {
    // Before protocol 2, an instance is made by a call that takes its class.
    let class = match pickle.call(module) {
        Some((name, [class, ..])) if name.ends_with("._reconstructor") => pickle.global(*class),
        call => call.map(|(name, _)| name),
    };
    let attributes = pickle
        .attributes(module)
        .and_then(|attributes| pickle.items(attributes));
    let setting = |&(name, value): &(Value, Value)| {
        let name = pickle
            .label(name)
            .filter(|name| !name.starts_with('_') && name != "training")?;
        Some((name.into_owned(), plain(pickle, value)?))
    };
    RecordedModule {
        name: if path.is_empty() {
            RecordedModule::WHOLE_MODEL
        } else {
            path
        }
        .into(),
        class: Key(class.unwrap_or_default()).leaf().into(),
        source: None,
        settings: attributes
            .unwrap_or_default()
            .iter()
            .take(MOST_ATTRIBUTES)
            .filter_map(setting)
            .collect(),
    }
}

fn plain(pickle: &Pickle, value: Value) -> Option<Json> {
    match value {
        Value::None => None,
        Value::Bool(flag) => Some(flag.into()),
        Value::Int(number) => Some(number.into()),
        Value::Float(number) => Some(number.into()),
        Value::Object(_) => match pickle.sequence(value) {
            Some(items) if items.len() <= LONGEST_LIST => items
                .iter()
                .map(|item| item.size())
                .collect::<Option<Vec<_>>>()
                .map(Json::from),
            _ => pickle
                .string(value)
                .filter(|text| text.len() <= LONGEST_TEXT)
                .map(|text| String::from_utf8_lossy(text).into()),
        },
    }
}
