//! The plain values beside the weights. They are worked out on request, from the pickle's bytes.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_pickle::{HashableValue, Value as Plain};

use super::numpy;
use super::rebuild::{Rebuilder, StorageId};
use crate::error::{Result, bail, error};
use crate::format::pickle::{Id, Object, Pickle, Value};
use crate::format::{Nesting, open_blob};
use crate::io::Blob;
use crate::read::Reader;
use crate::tensor::{DType, Tensor};
use crate::{limits, text};

/// Deserializing recurses, so it gets less room than keys do.
const MOST_LEVELS: usize = 64;

#[derive(Default)]
pub enum Values {
    #[default]
    None,
    Pickle(Arc<Vec<u8>>),
    /// A safetensors file's `__metadata__`.
    Metadata(BTreeMap<String, String>),
    /// One `torch.save` file for each key.
    Saved(Vec<(String, Blob)>),
}

/// Finds the tensor under a key, so that a scalar can stand as a number.
pub type FindTensor<'a> = &'a dyn Fn(&str) -> Option<Tensor>;

struct Converter<'a> {
    rebuilder: Rebuilder<'a>,
    find_tensor: FindTensor<'a>,
    ancestors: Vec<Id>,
    budget: usize,
}

impl Values {
    /// The value at a dotted path, or everything for an empty one.
    pub fn get(&self, path: &str, find_tensor: FindTensor<'_>) -> Result<Plain> {
        match self {
            Self::None => descend(Plain::Dict(BTreeMap::new()), path),
            Self::Metadata(metadata) => descend(
                dict(
                    metadata
                        .iter()
                        .map(|(key, text)| (key.clone(), Plain::String(text.clone()))),
                ),
                path,
            ),
            Self::Saved(items) => {
                let mut root = Plain::Dict(BTreeMap::new());
                for (key, blob) in items {
                    let value = open_blob(blob, Nesting::outermost(blob))?
                        .values
                        .get("", &|_| None)?;
                    insert(&mut root, key, value);
                }
                descend(root, path)
            }
            Self::Pickle(bytes) => {
                let pickle = Pickle::from_bytes(bytes.to_vec())?;
                let no_storage = |_: &StorageId<'_>| Err(error!(Usage, "values need no storages"));
                let rebuilder = Rebuilder::new(&pickle, &no_storage);
                let budget = limits::REVISITS / 8 + 2 * pickle.len;
                let mut converter = Converter {
                    rebuilder,
                    find_tensor,
                    ancestors: Vec::new(),
                    budget,
                };
                // Only the top-level item is converted, so that its neighbours cost nothing and cannot fail it.
                let first = path.split('.').next().unwrap_or_default();
                match pickle.item(pickle.root, first).filter(|_| {
                    !path.is_empty() && pickle.item(pickle.root, path).is_none_or(|_| path == first)
                }) {
                    Some(item) => descend(
                        dict(
                            converter
                                .convert(item, first)?
                                .map(|value| (first.into(), value)),
                        ),
                        path,
                    ),
                    None => descend(
                        converter.convert(pickle.root, "")?.unwrap_or(Plain::None),
                        path,
                    ),
                }
            }
        }
    }
}

fn dict(items: impl IntoIterator<Item = (String, Plain)>) -> Plain {
    Plain::Dict(
        items
            .into_iter()
            .map(|(key, value)| (HashableValue::String(key), value))
            .collect(),
    )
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

/// The children of a container, under their names.
pub fn children(value: Plain) -> Result<Vec<(String, Plain)>, Plain> {
    let name = |key| {
        if let HashableValue::String(name) = key {
            name
        } else {
            key.to_string()
        }
    };
    match value {
        Plain::Dict(items) => Ok(items
            .into_iter()
            .map(|(key, value)| (name(key), value))
            .collect()),
        Plain::List(elements) | Plain::Tuple(elements) => {
            Ok((0..).map(|i: usize| i.to_string()).zip(elements).collect())
        }
        other => Err(other),
    }
}

fn descend(mut value: Plain, mut path: &str) -> Result<Plain> {
    while !path.is_empty() {
        let mut children = children(value).unwrap_or_default();
        let leads_on = |name: &str| {
            path.strip_prefix(name)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        let Some(found) = children.iter().rposition(|(name, _)| leads_on(name)) else {
            let names = text::list(children.iter().map(|child| &child.0));
            bail!(
                Usage,
                "there is no value `{path}`; {}",
                if names.is_empty() {
                    "there are none".into()
                } else {
                    format!("there are: {names}")
                }
            );
        };
        let (name, child) = children.swap_remove(found);
        (value, path) = (child, path.get(name.len() + 1..).unwrap_or_default());
    }
    Ok(value)
}

fn number(tensor: &Tensor) -> Option<Plain> {
    let read = |dtype| {
        Reader::read_serially(tensor, dtype)
            .ok()
            .filter(|_| tensor.shape().is_empty())
    };
    match tensor.dtype {
        DType::Bool => Some(Plain::Bool(read(DType::Bool)?.bytes() != [0])),
        dtype if dtype.is_integer() => Some(Plain::I64(read(DType::I64)?.into_vec()[0])),
        _ => Some(Plain::F64(read(DType::F64)?.into_vec()[0])),
    }
}

impl Converter<'_> {
    /// `None` for what has no plain form: a tensor that is no scalar, or a container within itself.
    fn convert(&mut self, value: Value, key: &str) -> Result<Option<Plain>> {
        let pickle = self.rebuilder.pickle;
        let cost = 1 + (pickle.string(value).map_or(0, <[u8]>::len) + key.len()) / 32;
        self.spend(cost)?;
        let id = match value {
            Value::None => return Ok(Some(Plain::None)),
            Value::Bool(flag) => return Ok(Some(Plain::Bool(flag))),
            Value::Int(n) => return Ok(Some(Plain::I64(n))),
            Value::Float(x) => return Ok(Some(Plain::F64(x))),
            Value::Object(id) => id,
        };
        if self.rebuilder.is_tensor(value) {
            return Ok((self.find_tensor)(key)
                .filter(|tensor| tensor.shape().is_empty())
                .as_ref()
                .and_then(number));
        }
        if self.ancestors.contains(&id) {
            return Ok(None);
        }
        if self.ancestors.len() == MOST_LEVELS {
            bail!(
                Limit,
                "its values are nested over the limit of {MOST_LEVELS} levels deep"
            );
        }
        self.ancestors.push(id);
        let plain = self.object(value, key);
        self.ancestors.pop();
        plain
    }

    fn spend(&mut self, cost: usize) -> Result<()> {
        let left = self.budget.checked_sub(cost);
        self.budget = left
            .ok_or_else(|| error!(Limit, "shared references repeat its values over the limit"))?;
        Ok(())
    }

    fn object(&mut self, value: Value, key: &str) -> Result<Option<Plain>> {
        let pickle = self.rebuilder.pickle;
        let (class, arguments) = pickle.call(value).unwrap_or_default();
        if let Some(text) = pickle.text(value).or(pickle.global(value).map(Into::into)) {
            return Ok(Some(Plain::String(text.into())));
        }
        if let Some(bytes) = pickle.binary(value) {
            self.spend(bytes.len() / 32)?;
            return Ok(Some(Plain::Bytes(bytes.into())));
        }
        if let Some(scalar) = numpy::scalar(pickle, value) {
            return Ok(number(&scalar));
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
            let parts = text::join(
                arguments
                    .iter()
                    .take(MOST_LEVELS)
                    .filter_map(|&part| pickle.text(part)),
                "/",
            );
            self.spend(parts.len() / 32)?;
            return Ok(Some(Plain::String(parts.replacen("//", "/", 1))));
        }
        if let Some(items) = pickle
            .items(value)
            .or_else(|| pickle.items(pickle.attributes(value)?))
        {
            let mut plain = BTreeMap::new();
            for &(name, item) in &*items {
                let label = pickle.label(name).unwrap_or_default();
                let item = self.convert(item, &text::child_key(key, &label))?;
                if let Some(item) = item {
                    plain.extend(
                        self.convert(name, "")?
                            .and_then(|name| name.into_hashable().ok())
                            .map(|name| (name, item)),
                    );
                }
            }
            return Ok(Some(Plain::Dict(plain)));
        }
        Ok(
            match (pickle.object(value), pickle.elements(value), arguments) {
                (Some(Object::BigInt(span)), ..) => big_integer(&[
                    b"\x8b",
                    &(span.len as u32).to_le_bytes()[..],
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

    fn sequence(&mut self, elements: &[Value], key: &str) -> Result<Vec<Plain>> {
        let convert = |(i, &element): (usize, &Value)| {
            let key = if element.id().is_some() {
                text::child_key(key, &i.to_string())
            } else {
                String::new()
            };
            Ok(self.convert(element, &key)?.unwrap_or(Plain::None))
        };
        elements.iter().enumerate().map(convert).collect()
    }
}

/// serde-pickle does not export its big integer type, so it reads the integer from a pickle of its own.
fn big_integer(pickle: &[&[u8]]) -> Option<Plain> {
    let is_short = pickle.iter().all(|part| part.len() <= 1024);
    serde_pickle::value_from_slice(
        &is_short.then(|| pickle.concat())?,
        serde_pickle::DeOptions::new(),
    )
    .ok()
}
