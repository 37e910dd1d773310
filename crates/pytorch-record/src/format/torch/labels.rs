//! Dict keys as the segments of a tensor's key.

use std::borrow::Cow;

use super::numpy;
use crate::format::pickle::{Object, Pickle, Value};
use crate::read::Reader;
use crate::tensor::{DType, Tensor};

const LONGEST_TUPLE: usize = 8;

/// A key as Python prints it. NumPy scalars and enum members are spelt as their values.
pub fn spell(pickle: &Pickle, key: Value) -> Option<Cow<'_, str>> {
    spell_single(pickle, key).or_else(|| spell_tuple(pickle, key).map(Cow::Owned))
}

/// The one number of a tensor without dimensions.
pub fn number(tensor: &Tensor) -> Option<Value> {
    if !tensor.shape().is_empty() {
        return None;
    }
    let read = |dtype| Reader::read_serially(tensor, dtype).ok();
    Some(match tensor.dtype {
        DType::Bool => Value::Bool(read(DType::Bool)?.bytes() != [0]),
        dtype if dtype.is_integer() => Value::Int(read(DType::I64)?.into_vec()[0]),
        _ => Value::Float(read(DType::F64)?.into_vec()[0]),
    })
}

fn spell_single(pickle: &Pickle, key: Value) -> Option<Cow<'_, str>> {
    if let Some(label) = pickle.label(key).or(pickle.global(key).map(Cow::Borrowed)) {
        return Some(label);
    }
    if let Some(text) = numpy::text(pickle, key) {
        return Some(text.into());
    }
    if let Some(scalar) = numpy::scalar(pickle, key) {
        return match number(&scalar)? {
            Value::Float(x) if scalar.dtype == DType::F32 => Some(format!("{:?}", x as f32).into()),
            number => pickle.label(number),
        };
    }
    match pickle.call(key)? {
        // Some versions of Python look an enum's member up by its name.
        (function, &[_, name]) if function.ends_with(".getattr") => pickle.label(name),
        (_, &[value]) if pickle.filling(key).is_none() => pickle.label(value),
        _ => None,
    }
}

fn spell_tuple(pickle: &Pickle, key: Value) -> Option<String> {
    let Object::Tuple(_) = pickle.object(key)? else {
        return None;
    };
    let spell_part = |&part: &Value| {
        let label = spell_single(pickle, part)?;
        let is_quoted = pickle.label(part).is_some() && part.id().is_some();
        Some(if is_quoted {
            format!("'{label}'")
        } else {
            label.into()
        })
    };
    let parts = pickle
        .sequence(key)
        .filter(|parts| parts.len() <= LONGEST_TUPLE)?;
    let parts: Vec<_> = parts.iter().map(spell_part).collect::<Option<_>>()?;
    Some(match &parts[..] {
        [only] => format!("({only},)"),
        _ => format!("({})", parts.join(", ")),
    })
}
