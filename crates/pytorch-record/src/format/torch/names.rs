//! How torch spells storages, dtypes, shapes and tensors in a pickle.

use std::borrow::Cow;

use crate::error::{Result, error};
use crate::format::pickle::{Object, Pickle, Value};
use crate::limits;
use crate::tensor::{DType, Dims};

pub const LONGEST_ID: usize = 256;

/// A persistent id that names a storage.
pub struct StorageId<'a> {
    pub key: Cow<'a, str>,
    pub class: &'a str,
    pub device: Cow<'a, str>,
    /// Early files could name a part of a storage.
    pub view_offset: usize,
    /// Its elements, which the storage's own record tells too.
    pub count: Option<usize>,
}

impl<'a> StorageId<'a> {
    pub fn parse(pickle: &'a Pickle, value: Value) -> Option<Self> {
        let &Object::Persistent(id) = pickle.object(value)? else {
            return None;
        };
        let [tag, class, key, device, count, view @ ..] = pickle.sequence(id)? else {
            return None;
        };
        let short = |&text: &Value| {
            pickle
                .string(text)
                .is_none_or(|text| text.len() <= LONGEST_ID)
        };
        if !pickle.is_text(*tag, "storage") || !short(key) || !short(device) {
            return None;
        }
        let view_offset = match view.first().and_then(|&view| pickle.sequence(view)) {
            Some(view) => view.get(1)?.size()?,
            None => 0,
        };
        Some(Self {
            key: pickle.label(*key)?,
            class: pickle.global(*class)?,
            device: pickle.text(*device)?,
            view_offset,
            count: count.size(),
        })
    }
}

/// A storage's element type by its class. Untyped storages hold bytes, and packed quantized types
/// have none.
pub fn storage_dtype(class: &str) -> Option<DType> {
    let name = class.rsplit('.').next()?;
    Some(
        match name
            .strip_suffix("Storage")
            .or_else(|| name.strip_suffix("Tensor"))?
        {
            "Float" => DType::F32,
            "BFloat16" => DType::BF16,
            "Half" => DType::F16,
            "Double" => DType::F64,
            "Long" => DType::I64,
            "Int" | "QInt32" => DType::I32,
            "Short" => DType::I16,
            "Char" | "QInt8" => DType::I8,
            "Byte" | "QUInt8" | "Untyped" | "_Untyped" => DType::U8,
            "Bool" => DType::Bool,
            "ComplexFloat" => DType::C64,
            "ComplexDouble" => DType::C128,
            "QUInt4x2" | "QUInt2x4" => DType::Bits8,
            _ => return None,
        },
    )
}

/// A tuple of sizes, or a `torch.Size` of one.
pub fn dims(pickle: &Pickle, value: Value) -> Option<Dims> {
    let tuple = match pickle.call(value) {
        Some((_, &[tuple, ..])) => tuple,
        _ => value,
    };
    let dims = pickle.sequence(tuple)?.iter().take(limits::RANK + 1);
    dims.map(|dim| dim.size()).collect()
}

pub fn dtype(pickle: &Pickle, value: Value) -> Result<DType> {
    let name = pickle.global(value).unwrap_or("an unnamed dtype");
    let known = name.strip_prefix("torch.").and_then(DType::from_torch);
    known.ok_or_else(|| error!(Unsupported, "{name} is not supported"))
}

/// The part of a rebuild function's name after `_rebuild_`.
pub fn rebuild_function(global: &str) -> Option<&str> {
    const PREFIXES: [&str; 3] = ["_utils._rebuild_", "_tensor._rebuild_", "tensor._rebuild_"];
    let rest = global.strip_prefix("torch.")?;
    PREFIXES.iter().find_map(|prefix| rest.strip_prefix(prefix))
}

pub fn is_parameter_class(name: &str) -> bool {
    matches!(
        name,
        "torch.nn.parameter.Parameter" | "torch.autograd.variable.Variable"
    )
}

/// Before torch 0.2, a tensor was an instance of a class such as `torch.FloatTensor`.
pub fn is_old_tensor_class(name: &str) -> bool {
    name.starts_with("torch.") && name.ends_with("Tensor") && storage_dtype(name).is_some()
}

/// What was saved of a tensor's Python attributes, if it has any.
pub fn tensor_state(pickle: &Pickle, tensor: Value) -> Option<Value> {
    let (name, &[_, _, _, state]) = pickle.call(tensor)? else {
        return None;
    };
    let has_state = matches!(
        rebuild_function(name)?,
        "from_type" | "from_type_v2" | "parameter_with_state"
    );
    has_state.then_some(state)
}

/// The function, class, arguments and state that make a subclass, which may be a parameter.
fn subclass_call(pickle: &Pickle, mut value: Value) -> Option<[Value; 4]> {
    if let (name, [inner, ..]) = pickle.call(value)?
        && rebuild_function(name)?.starts_with("parameter")
    {
        value = *inner;
    }
    pickle.call(value)?.1.try_into().ok()
}

pub fn subclass(pickle: &Pickle, value: Value) -> Option<&str> {
    let [_, class, ..] = subclass_call(pickle, value)?;
    pickle.global(class)
}

/// The shape of a subclass that wraps other tensors.
pub fn wrapper_shape(pickle: &Pickle, value: Value) -> Option<Dims> {
    let [_, _, arguments, _] = subclass_call(pickle, value)?;
    dims(pickle, *pickle.sequence(arguments)?.get(2)?)
}

/// The attributes of a tensor subclass that wraps other tensors and has no values itself.
pub fn wrapped_attributes(pickle: &Pickle, value: Value) -> Option<Value> {
    const MOST_SEARCHED: usize = 64;
    let [function, _, _, state] = subclass_call(pickle, value)?;
    if rebuild_function(pickle.global(function)?)? != "wrapper_subclass" {
        return None;
    }
    let is_tensor = |value| {
        pickle
            .call(value)
            .is_some_and(|(name, _)| rebuild_function(name).is_some())
    };
    let holds_tensor = |&dict: &Value| {
        let items = pickle.items(dict).unwrap_or_default();
        items
            .iter()
            .take(MOST_SEARCHED)
            .any(|&(_, value)| is_tensor(value))
    };
    // With `__slots__`, the state is a pair of dicts.
    let (first, second) = pickle.pair(state).unwrap_or((state, state));
    [first, second].into_iter().find(holds_tensor)
}
