//! A listing of a record.

use foldhash::HashMap;
use serde::Serialize;
use serde_json::Value as Json;

use super::trace::{About, module_table};
use crate::error::Result;
use crate::format::RecordedModule;
use crate::format::values::to_json;
use crate::key::Key;
use crate::opened::{Opened, RecordTensor};
use crate::read::stats::Stats;
use crate::report::page::{Cell, Page, Render, display_as_page};
use crate::rewrite::{Entry, Scheme};
use crate::tensor::{Tensor, TensorInfo};
use crate::text;

/// With more plain values than this, each list and dict shows only its first entries.
const MOST_VALUES: usize = 250_000;
const ABRIDGED_ENTRIES: usize = 100;
/// Characters of a value in the text form.
const LONGEST_VALUE: usize = 100;

/// A record's tensors, totals and plain values, as `pytorch-record inspect` shows them.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// The path or address that was opened.
    pub source: String,
    /// The kind of container.
    pub format: String,
    /// The source's size on disk.
    pub file_bytes: u64,
    /// Elements in all tensors, counting exact aliases once.
    pub parameters: u64,
    /// Their size in memory.
    pub bytes: u64,
    /// The tensors, after the rules.
    pub tensors: Vec<Inspected>,
    /// Each set of keys that are views of one storage.
    pub shared_storages: Vec<Vec<String>>,
    /// The plain values beside the weights.
    pub values: Json,
    /// Why the values cannot be shown, if they cannot.
    pub values_problem: Option<String>,
    /// The modules of the model, if the source is a trace.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub modules: Vec<RecordedModule>,
}

/// One tensor of an [`Inspection`].
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Inspected {
    /// Its key, shape and dtype.
    #[serde(flatten)]
    pub tensor: TensorInfo,
    /// The device that it was saved from.
    pub device: Option<String>,
    /// The first key of the very same tensor, as for tied weights.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alias_of: Option<String>,
    /// The scheme of a quantized weight, whether it is decoded or these are its codes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quantization: Option<&'static str>,
    /// A summary of its values, if one was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stats: Option<Stats>,
    /// Why it cannot be read, if that shows without reading.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}

impl Inspection {
    pub(crate) fn of(source: &Opened, with_stats: bool) -> Result<Self> {
        let entries = &source.table.entries;
        let readable: Vec<_> = entries
            .iter()
            .filter(|entry| with_stats && entry.tensor.problem().is_none())
            .collect();
        let mut summaries = source.stats(&readable)?.into_iter();
        let mut first_keys = HashMap::default();
        for entry in entries {
            first_keys
                .entry(entry.tensor.identity())
                .or_insert(&entry.key);
        }
        let alias_of = |entry: &Entry| {
            let first = first_keys[&entry.tensor.identity()];
            (*first != entry.key).then(|| first.to_string())
        };
        let inspected = |tensor: RecordTensor<'_>| {
            let problem = tensor.entry.tensor.problem().map(ToString::to_string);
            Inspected {
                tensor: tensor.entry.tensor.info(tensor.key()),
                device: tensor.device().map(String::from),
                alias_of: alias_of(tensor.entry),
                quantization: tensor.entry.scheme().map(Scheme::name),
                stats: if problem.is_none() {
                    summaries.next()
                } else {
                    None
                },
                problem,
            }
        };
        let distinct: Vec<_> = entries
            .iter()
            .filter(|entry| alias_of(entry).is_none())
            .map(|entry| &entry.tensor)
            .collect();
        let total = |size: fn(&Tensor) -> usize| {
            distinct
                .iter()
                .map(|tensor| size(tensor) as u64)
                .fold(0, u64::saturating_add)
        };
        let by_storage = text::group_by(entries, |entry| entry.tensor.identity().array);
        let shared = by_storage.into_iter().filter(|group| group.len() > 1);
        let whole_values = source.plain_value("", usize::MAX, MOST_VALUES);
        let values =
            whole_values.or_else(|_| source.plain_value("", ABRIDGED_ENTRIES, MOST_VALUES));
        source
            .check_requests()
            .map_err(|error| source.error(error))?;
        let values_problem = values.as_ref().err().map(ToString::to_string);
        let mut values = values.ok().and_then(to_json).unwrap_or_default();
        let mut modules = Vec::new();
        if values.get("pytorch_record_trace").is_some()
            && let Ok(Some(about)) = About::of(source)
        {
            modules = about.modules;
            values
                .as_object_mut()
                .and_then(|values| values.remove("about"));
        }
        Ok(Self {
            source: source.name.clone(),
            format: source.format.clone(),
            file_bytes: source.size,
            parameters: total(Tensor::count),
            bytes: total(Tensor::byte_len),
            tensors: source.tensors().map(inspected).collect(),
            shared_storages: shared
                .map(|group| group.iter().map(|entry| entry.key.to_string()).collect())
                .collect(),
            values_problem,
            values,
            modules,
        })
    }
}

fn value_rows(key: &str, value: &Json, rows: &mut Vec<Vec<Cell>>) {
    match value {
        Json::Object(items) => items
            .iter()
            .for_each(|(name, value)| value_rows(&Key(key).child(name), value, rows)),
        Json::Null if key.is_empty() => {}
        _ => {
            let text = value.to_string();
            let cut = text
                .char_indices()
                .nth(LONGEST_VALUE)
                .map(|(end, _)| format!("{}…", &text[..end]));
            rows.push(vec![key.into(), cut.unwrap_or(text).into()]);
        }
    }
}

impl Render for Inspection {
    fn page(&self) -> Page {
        let mut page = Page::default();
        page.line(Cell::strong(format!(
            "{}: {}, {}",
            self.source,
            self.format,
            text::byte_size(self.file_bytes)
        )));
        let row = |inspected: &Inspected| {
            let values = inspected
                .problem
                .as_ref()
                .map(Cell::bad)
                .or(inspected.stats.as_ref().map(Stats::cell));
            [
                &Cell::of_tensor(&inspected.tensor)[..],
                &[
                    inspected.device.as_deref().unwrap_or_default().into(),
                    values.unwrap_or_default(),
                ],
            ]
            .concat()
        };
        page.table(
            &["KEY", "SHAPE", "DTYPE", "DEVICE", "VALUES"],
            self.tensors.iter().map(row),
        );
        let (tensors, parameters) = (
            text::count(self.tensors.len(), "tensor"),
            text::count(self.parameters as usize, "parameter"),
        );
        page.line(Cell::strong(format!(
            "{tensors}, {parameters}, {}",
            text::byte_size(self.bytes)
        )));
        let schemes = self
            .tensors
            .iter()
            .filter_map(|inspected| inspected.quantization);
        for weights in text::group_by(schemes, |scheme| *scheme) {
            page.line(format!(
                "quantized as {}: {}",
                weights[0],
                text::count(weights.len(), "weight")
            ));
        }
        for keys in &self.shared_storages {
            page.line(format!("one storage: {}", keys.join(", ")));
        }
        let mut rows = Vec::new();
        value_rows("", &self.values, &mut rows);
        if !rows.is_empty() {
            page.line("");
        }
        page.table(&["BESIDE THE WEIGHTS", "VALUE"], rows);
        if !self.modules.is_empty() {
            module_table(&mut page, &self.modules, usize::MAX);
        }
        if let Some(problem) = &self.values_problem {
            page.line(Cell::warning(format!(
                "the values beside the weights are not shown: {problem}"
            )));
        }
        page
    }
}
display_as_page!(Inspection);
