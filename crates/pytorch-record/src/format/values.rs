//! The plain values beside the weights. They are worked out on request, from the pickle's bytes.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_pickle::{HashableValue, Value as Plain};

use super::checkpoint::Values;
use super::container;
use super::pickle::{Id, Object, Pickle, Value};
use super::torch::rebuild::is_tensor_call;
use super::torch::{labels, names, numpy};
use crate::error::{Result, bail, error};
use crate::key::Key;
use crate::tensor::Tensor;
use crate::{limits, text};
use serde_json::Value as Json;

/// Deserializing recurses, so it gets less room than keys do.
const MOST_LEVELS: usize = 64;
/// Text costs one step for this many bytes.
const BYTES_PER_STEP: usize = 32;

/// What is wanted of the values.
#[derive(Clone, Copy)]
pub struct Query<'a> {
    /// A dotted path, or nothing for everything.
    pub path: &'a str,
    /// Finds the tensor under a key, so that a scalar can stand as a number.
    pub find_tensor: &'a dyn Fn(&str) -> Option<Tensor>,
    /// Longer lists and dicts are cut here, and end in a note of how many entries follow.
    pub most_entries: usize,
    /// More than this in all is an error.
    pub most_values: usize,
}

struct Converter<'a> {
    pickle: &'a Pickle,
    query: Query<'a>,
    ancestors: Vec<Id>,
    steps_left: usize,
    values: usize,
}

impl Values {
    /// Parsed anew. `None` if the source is no pickle.
    pub fn pickle(&self) -> Result<Option<Pickle>> {
        match self {
            Self::Pickle(bytes) => Pickle::from_bytes(bytes.clone()).map(Some),
            _ => Ok(None),
        }
    }

    /// The modules of a model that was pickled whole.
    pub fn modules(&self) -> Result<Vec<super::RecordedModule>> {
        Ok(self
            .pickle()?
            .as_ref()
            .map(super::modules::of_pickle)
            .unwrap_or_default())
    }

    pub fn get(&self, query: Query<'_>) -> Result<Plain> {
        let root = match self {
            Self::None => dict([]),
            Self::Metadata(metadata) => dict(
                metadata
                    .iter()
                    .map(|(key, text)| (key.clone(), Plain::String(text.clone()))),
            ),
            Self::Saved(items) => {
                let whole = Query {
                    path: "",
                    find_tensor: &|_| None,
                    ..query
                };
                let mut root = dict([]);
                for (key, file) in items {
                    insert(&mut root, key, container::open(file)?.values.get(whole)?);
                }
                root
            }
            Self::Pickle(bytes) => from_pickle(bytes, query)?,
        };
        descend(root, query.path)
    }
}

/// Only the top-level item on the path is converted, so that its neighbours cost nothing and
/// cannot fail it.
fn from_pickle(bytes: &Arc<Vec<u8>>, query: Query<'_>) -> Result<Plain> {
    let pickle = Pickle::from_bytes(bytes.clone())?;
    let mut converter = Converter {
        pickle: &pickle,
        query,
        ancestors: Vec::new(),
        steps_left: limits::REVISITS / 8 + 2 * pickle.len,
        values: 0,
    };
    let first_segment = query.path.split('.').next().unwrap_or_default();
    let top_level = [query.path, first_segment]
        .into_iter()
        .filter(|name| !name.is_empty())
        .find_map(|name| Some((name, pickle.item(pickle.root, name)?)));
    Ok(match top_level {
        Some((name, item)) => dict(
            converter
                .convert(item, name)?
                .map(|value| (name.into(), value)),
        ),
        None => converter.convert(pickle.root, "")?.unwrap_or(Plain::None),
    })
}

fn dict(items: impl IntoIterator<Item = (String, Plain)>) -> Plain {
    let items = items
        .into_iter()
        .map(|(key, value)| (HashableValue::String(key), value));
    Plain::Dict(items.collect())
}

fn insert(mut place: &mut Plain, key: &str, value: Plain) {
    for part in key.splitn(MOST_LEVELS, '.') {
        let Plain::Dict(items) = place else { return };
        place = items
            .entry(HashableValue::String(part.into()))
            .or_insert_with(|| dict([]));
    }
    *place = value;
}

pub fn key_name(key: HashableValue) -> String {
    match key {
        HashableValue::String(name) => name,
        other => other.to_string(),
    }
}

/// `None` for a dict with nothing plain in it, such as a state dict.
pub fn to_json(value: Plain) -> Option<Json> {
    Some(match value {
        Plain::Dict(items) => {
            let items = items
                .into_iter()
                .filter_map(|(key, value)| Some((key_name(key), to_json(value)?)));
            let items: serde_json::Map<_, _> = items.collect();
            return (!items.is_empty()).then_some(Json::Object(items));
        }
        Plain::List(elements) | Plain::Tuple(elements) => elements
            .into_iter()
            .map(|value| to_json(value).unwrap_or_default())
            .collect(),
        Plain::None => Json::Null,
        Plain::Bool(flag) => flag.into(),
        Plain::I64(n) => n.into(),
        Plain::F64(x) if x.is_finite() => x.into(),
        Plain::String(text) => text.into(),
        Plain::Bytes(bytes) => format!("({})", text::count(bytes.len(), "byte")).into(),
        other => other.to_string().into(),
    })
}

fn descend(mut value: Plain, mut path: &str) -> Result<Plain> {
    while !path.is_empty() {
        let mut children: Vec<(String, Plain)> = match value {
            Plain::Dict(items) => items
                .into_iter()
                .map(|(key, value)| (key_name(key), value))
                .collect(),
            Plain::List(elements) | Plain::Tuple(elements) => {
                (0..).map(|i: usize| i.to_string()).zip(elements).collect()
            }
            _ => Vec::new(),
        };
        let leads_on = |name: &str| {
            path.strip_prefix(name)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        let Some(found) = children.iter().rposition(|(name, _)| leads_on(name)) else {
            if children.is_empty() {
                bail!(Usage, "there is no value `{path}`; there are none");
            }
            let names = text::list(children.iter().map(|(name, _)| name));
            bail!(Usage, "there is no value `{path}`; there are: {names}");
        };
        let (name, child) = children.swap_remove(found);
        value = child;
        path = path.get(name.len() + 1..).unwrap_or_default();
    }
    Ok(value)
}

/// `None` for an object.
fn scalar(value: Value) -> Option<Plain> {
    match value {
        Value::None => Some(Plain::None),
        Value::Bool(flag) => Some(Plain::Bool(flag)),
        Value::Int(n) => Some(Plain::I64(n)),
        Value::Float(x) => Some(Plain::F64(x)),
        Value::Object(_) => None,
    }
}

fn more(count: usize) -> Plain {
    Plain::String(format!("(and {count} more)"))
}

impl Converter<'_> {
    /// `None` for what has no plain form: a tensor that is no scalar, or a container within itself.
    fn convert(&mut self, value: Value, key: &str) -> Result<Option<Plain>> {
        let text_len = self.pickle.string(value).map_or(0, <[u8]>::len);
        self.spend(1 + (text_len + key.len()) / BYTES_PER_STEP)?;
        let plain = match value.id() {
            None => scalar(value),
            Some(_) if is_tensor_call(self.pickle, value) => {
                (self.query.find_tensor)(key).and_then(|tensor| scalar(labels::number(&tensor)?))
            }
            Some(_) if names::wrapped_attributes(self.pickle, value).is_some() => None,
            Some(id) if self.ancestors.contains(&id) => None,
            Some(_) if self.ancestors.len() == MOST_LEVELS => {
                bail!(
                    Limit,
                    "its values are nested over the limit of {MOST_LEVELS} levels deep"
                )
            }
            Some(id) => {
                self.ancestors.push(id);
                let plain = self.object(value, key)?;
                self.ancestors.pop();
                plain
            }
        };
        self.values += usize::from(plain.is_some());
        if self.values > self.query.most_values {
            bail!(
                Limit,
                "over the limit of {}",
                text::count(self.query.most_values, "value")
            );
        }
        Ok(plain)
    }

    fn spend(&mut self, steps: usize) -> Result<()> {
        let left = self.steps_left.checked_sub(steps);
        self.steps_left = left
            .ok_or_else(|| error!(Limit, "shared references repeat its values over the limit"))?;
        Ok(())
    }

    fn object(&mut self, value: Value, key: &str) -> Result<Option<Plain>> {
        let pickle = self.pickle;
        let (class, arguments) = pickle.call(value).unwrap_or_default();
        if let Some(text) = pickle.text(value).or(pickle.global(value).map(Into::into)) {
            return Ok(Some(Plain::String(text.into())));
        }
        if let Some(bytes) = pickle.binary(value) {
            self.spend(bytes.len() / BYTES_PER_STEP)?;
            return Ok(Some(Plain::Bytes(bytes.into())));
        }
        if let Some(tensor) = numpy::scalar(pickle, value) {
            return Ok(labels::number(&tensor).and_then(scalar));
        }
        if let Some(text) = numpy::text(pickle, value) {
            self.spend(text.len() / BYTES_PER_STEP)?;
            return Ok(Some(Plain::String(text)));
        }
        // OmegaConf wraps each container and value in a node.
        if class.starts_with("omegaconf.")
            && let Some(inner) = pickle
                .attribute(value, "_content")
                .or_else(|| pickle.attribute(value, "_val"))
        {
            return self.convert(inner, key);
        }
        if class.starts_with("pathlib.") {
            let parts = arguments
                .iter()
                .take(MOST_LEVELS)
                .filter_map(|&part| pickle.text(part));
            let path = text::join(parts, "/");
            self.spend(path.len() / BYTES_PER_STEP)?;
            return Ok(Some(Plain::String(path.replacen("//", "/", 1))));
        }
        if let Some(items) = pickle
            .items(value)
            .or_else(|| pickle.items(pickle.attributes(value)?))
        {
            return self.dict(&items, key).map(Some);
        }
        Ok(
            match (pickle.object(value), pickle.elements(value), arguments) {
                (Some(Object::BigInt(span)), ..) => big_integer(&[
                    b"\x8b",
                    &(span.len as u32).to_le_bytes(),
                    pickle.slice(*span),
                    b".",
                ]),
                (Some(Object::BigDecimal(span)), ..) => {
                    big_integer(&[b"L", pickle.slice(*span), b"\n."])
                }
                (Some(Object::Persistent(_)), ..) => None,
                (Some(Object::Tuple(_)), Some(elements), _) => {
                    Some(Plain::Tuple(self.sequence(elements, key)?))
                }
                (_, Some(elements), _) => Some(Plain::List(self.sequence(elements, key)?)),
                // Enums, `torch.Size` and the like are a call on their value.
                (_, _, &[only]) => self.convert(only, key)?,
                _ => Some(Plain::Tuple(self.sequence(arguments, key)?)),
            },
        )
    }

    fn dict(&mut self, items: &[(Value, Value)], key: &str) -> Result<Plain> {
        let mut plain = BTreeMap::new();
        for (position, &(name, item)) in items.iter().enumerate() {
            if plain.len() == self.query.most_entries {
                plain.insert(
                    HashableValue::String("…".into()),
                    more(items.len() - position),
                );
                break;
            }
            let label = labels::spell(self.pickle, name).unwrap_or_default();
            if let Some(item) = self.convert(item, &Key(key).child(&label))?
                && let Some(Ok(name)) = self.convert(name, "")?.map(Plain::into_hashable)
            {
                plain.insert(name, item);
            }
        }
        Ok(Plain::Dict(plain))
    }

    fn sequence(&mut self, elements: &[Value], key: &str) -> Result<Vec<Plain>> {
        let mut plain = Vec::new();
        for (position, &element) in elements.iter().enumerate().take(self.query.most_entries) {
            let key = match element {
                Value::Object(_) => Key(key).child(&position.to_string()),
                _ => String::new(),
            };
            plain.push(self.convert(element, &key)?.unwrap_or(Plain::None));
        }
        if plain.len() < elements.len() {
            plain.push(more(elements.len() - plain.len()));
        }
        Ok(plain)
    }
}

/// serde-pickle does not export its big integer type, so it reads the integer from a pickle of
/// its own.
fn big_integer(pickle: &[&[u8]]) -> Option<Plain> {
    const LONGEST: usize = 1024;
    if pickle.iter().any(|part| part.len() > LONGEST) {
        return None;
    }
    serde_pickle::value_from_slice(&pickle.concat(), serde_pickle::DeOptions::new()).ok()
}
