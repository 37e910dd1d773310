//! Reads a pickled call to one of torch's rebuild functions as a tensor description.

use std::borrow::Cow;
use std::sync::Arc;

use foldhash::HashMap;

use super::{legacy, numpy};
use crate::error::{Error, Result, bail, error};
use crate::format::pickle::{Id, Object, Pickle, Value};
use crate::io::Blob;
use crate::tensor::expression::{CompressedIndices, Fixup, Scales, SparseIndices};
use crate::tensor::layout::check_shape;
use crate::tensor::{DType, Dims, Layout, Storage, Tensor};

/// A parameter of a subclass of a sparse tensor takes four.
const MOST_WRAPPERS: usize = 8;
const LONGEST_ID: usize = 256;

/// A tensor and the device it was saved from.
pub type Rebuilt = (Tensor, Option<Arc<str>>);
type FindStorage<'a> = &'a dyn Fn(&StorageId<'_>) -> Result<Arc<Storage>>;

/// A persistent id that names a storage.
pub struct StorageId<'a> {
    pub key: Cow<'a, str>,
    pub class: &'a str,
    pub device: Cow<'a, str>,
    /// Early files could name a part of a storage.
    view_offset: usize,
}

pub struct Rebuilder<'a> {
    pub pickle: &'a Pickle,
    pub is_big_endian: bool,
    /// In the oldest container, a persistent id stands for a whole tensor.
    pub persistent_tensors: HashMap<String, Rebuilt>,
    find_storage: FindStorage<'a>,
    storages: HashMap<Cow<'a, str>, Result<Arc<Storage>>>,
    devices: HashMap<Cow<'a, str>, Arc<str>>,
    /// What is costly to make, or must be the same object each time to count as an alias.
    made: HashMap<Id, Rebuilt>,
    embedded: HashMap<Id, Blob>,
    swapped: HashMap<(usize, DType, Layout), Tensor>,
}

/// A storage's element type by its class. Untyped storages hold bytes, and packed quantized types have none.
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

impl<'a> StorageId<'a> {
    pub fn parse(pickle: &'a Pickle, value: Value) -> Option<Self> {
        let &Object::Persistent(id) = pickle.object(value)? else {
            return None;
        };
        let [tag, class, key, device, _, view @ ..] = pickle.sequence(id)? else {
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
        })
    }
}

/// The part of a rebuild function's name after `_rebuild_`.
fn rebuild_function(global: &str) -> Option<&str> {
    let rest = global.strip_prefix("torch.")?;
    ["_utils._rebuild_", "_tensor._rebuild_", "tensor._rebuild_"]
        .iter()
        .find_map(|prefix| rest.strip_prefix(prefix))
}

/// The attributes of a tensor subclass that wraps other tensors and has no values itself.
pub fn wrapped_attributes(pickle: &Pickle, mut value: Value) -> Option<Value> {
    if let (name, [inner, ..]) = pickle.call(value)?
        && rebuild_function(name)?.starts_with("parameter")
    {
        value = *inner;
    }
    let (_, &[function, _, _, state]) = pickle.call(value)? else {
        return None;
    };
    if rebuild_function(pickle.global(function)?)? != "wrapper_subclass" {
        return None;
    }
    let dicts = pickle.pair(state).map_or([state; 2], <[_; 2]>::from);
    let holds_tensor = |items: &[(Value, Value)]| {
        items.iter().take(64).any(|item| {
            pickle
                .call(item.1)
                .is_some_and(|(name, _)| rebuild_function(name).is_some())
        })
    };
    dicts
        .into_iter()
        .find(|&dict| pickle.items(dict).is_some_and(|items| holds_tensor(&items)))
}

fn is_parameter_class(name: &str) -> bool {
    matches!(
        name,
        "torch.nn.parameter.Parameter" | "torch.autograd.variable.Variable"
    )
}

/// Before torch 0.2, a tensor was an instance of a class such as `torch.FloatTensor`.
fn is_old_tensor_class(name: &str) -> bool {
    name.starts_with("torch.") && name.ends_with("Tensor") && storage_dtype(name).is_some()
}

fn malformed(name: &str) -> Error {
    error!(
        Damaged,
        "corrupt tensor: the arguments of {name} are not what torch writes"
    )
}

pub fn dims(pickle: &Pickle, value: Value) -> Option<Dims> {
    let tuple = pickle
        .call(value)
        .and_then(|(_, arguments)| arguments.first().copied())
        .unwrap_or(value);
    pickle
        .sequence(tuple)?
        .iter()
        .take(crate::limits::RANK + 1)
        .map(|dim| dim.size())
        .collect()
}

pub fn dtype(pickle: &Pickle, value: Value) -> Result<DType> {
    let name = pickle.global(value).unwrap_or("an unnamed dtype");
    name.strip_prefix("torch.")
        .and_then(DType::from_torch)
        .ok_or_else(|| error!(Unsupported, "{name} is not supported"))
}

impl<'a> Rebuilder<'a> {
    pub fn new(pickle: &'a Pickle, find_storage: FindStorage<'a>) -> Self {
        Self {
            pickle,
            is_big_endian: false,
            persistent_tensors: HashMap::default(),
            find_storage,
            storages: HashMap::default(),
            devices: HashMap::default(),
            made: HashMap::default(),
            embedded: HashMap::default(),
            swapped: HashMap::default(),
        }
    }

    pub fn reserve(&mut self, tensors: usize) {
        self.storages
            .reserve(tensors.min(self.pickle.objects().len()));
    }

    pub fn is_tensor(&self, value: Value) -> bool {
        match self.pickle.call(value) {
            Some((name, _)) if rebuild_function(name).is_some() => {
                wrapped_attributes(self.pickle, value).is_none()
            }
            Some((name, _)) => {
                is_parameter_class(name)
                    || is_old_tensor_class(name)
                    || numpy::is_array(self.pickle, value)
            }
            None => self.persistent_tensor(value).is_some(),
        }
    }

    pub fn tensor(&mut self, value: Value) -> Result<Rebuilt> {
        self.nested(value, 0)
    }

    fn persistent_tensor(&self, value: Value) -> Option<&Rebuilt> {
        let &Object::Persistent(id) = self.pickle.object(value)? else {
            return None;
        };
        self.pickle
            .string(id)
            .is_none_or(|id| id.len() <= LONGEST_ID)
            .then_some(())?;
        self.persistent_tensors.get(&*self.pickle.label(id)?)
    }

    fn nested(&mut self, value: Value, depth: usize) -> Result<Rebuilt> {
        if let Some(known) = self
            .persistent_tensor(value)
            .or_else(|| self.made.get(&value.id()?))
        {
            return Ok(known.clone());
        }
        let pickle = self.pickle;
        let (name, arguments) = pickle.call(value).ok_or_else(|| malformed("a tensor"))?;
        let rebuilt = if let Some(function) = rebuild_function(name) {
            self.apply(function, arguments, depth + 1)?
        } else if let Some(array) = numpy::Array::parse(pickle, value) {
            (array.tensor(self.embedded(array.data)?)?, None)
        } else {
            let state = pickle
                .state(value)
                .and_then(|state| pickle.sequence(state))
                .unwrap_or(arguments);
            self.apply(
                if is_parameter_class(name) {
                    "parameter"
                } else {
                    "tensor"
                },
                state,
                depth + 1,
            )?
        };
        let is_plain_view = rebuilt.0.storage().is_some() && self.embedded.is_empty();
        if !is_plain_view {
            self.made.extend(value.id().map(|id| (id, rebuilt.clone())));
        }
        Ok(rebuilt)
    }

    fn apply(&mut self, function: &str, arguments: &[Value], depth: usize) -> Result<Rebuilt> {
        let pickle = self.pickle;
        let bad = || malformed(&format!("_rebuild_{function}"));
        let unreadable = |dtype, shape: Dims, error| {
            check_shape(&shape).map(|()| Tensor::unreadable(dtype, &shape, error))
        };
        match (function, arguments) {
            _ if depth > MOST_WRAPPERS => Err(bad()),
            ("tensor" | "tensor_v2", [_, _, _, _, rest @ ..]) => {
                self.view(arguments, None, rest.get(2))
            }
            ("tensor_v3", [_, _, _, _, _, _, dtype, rest @ ..]) => {
                self.view(arguments, Some(*dtype), rest.first())
            }
            ("parameter" | "parameter_with_state", [inner, ..]) => self.nested(*inner, depth),
            ("from_type" | "from_type_v2", [inner, _, arguments, ..]) => {
                let inner = pickle
                    .global(*inner)
                    .and_then(rebuild_function)
                    .ok_or_else(bad)?;
                self.apply(
                    inner,
                    pickle.sequence(*arguments).ok_or_else(bad)?,
                    depth + 1,
                )
            }
            ("qtensor", [_, _, _, _, quantizer, ..]) => {
                let (values, device) = self.view(arguments, None, None)?;
                Ok((
                    self.dequantized(&values, pickle.sequence(*quantizer).ok_or_else(bad)?, depth)?,
                    device,
                ))
            }
            ("sparse_tensor" | "sparse_csr_tensor", [layout, parts]) => {
                self.sparse(*layout, *parts, depth)
            }
            (
                "device_tensor_from_cpu_tensor" | "device_tensor_from_numpy" | "xla_tensor",
                [data, to, device, ..],
            ) => {
                let tensor = self.nested(*data, depth)?.0.cast(dtype(pickle, *to)?)?;
                Ok((
                    tensor,
                    pickle.text(*device).map(|device| self.intern(device)),
                ))
            }
            ("meta_tensor_no_storage", [to, shape, ..]) => {
                let error = error!(
                    Unsupported,
                    "saved from the meta device, so the file holds its shape but no values"
                );
                Ok((
                    unreadable(
                        dtype(pickle, *to)?,
                        dims(pickle, *shape).ok_or_else(bad)?,
                        error,
                    )?,
                    Some(self.intern("meta".into())),
                ))
            }
            _ => {
                let error = error!(
                    Unsupported,
                    "a tensor made by _rebuild_{function} cannot be read; save it as a plain tensor"
                );
                Ok((unreadable(DType::F32, Dims::new(), error)?, None))
            }
        }
    }

    /// `arguments` start with the storage, offset, shape and strides.
    fn view(
        &mut self,
        arguments: &[Value],
        named_dtype: Option<Value>,
        metadata: Option<&Value>,
    ) -> Result<Rebuilt> {
        let pickle = self.pickle;
        let layout = || {
            Some(Layout {
                offset: arguments[1].size()?,
                shape: dims(pickle, arguments[2])?,
                strides: dims(pickle, arguments[3])?,
            })
        };
        let mut layout = layout().ok_or_else(|| {
            error!(
                Damaged,
                "corrupt tensor: a negative or non-integer shape, stride or offset"
            )
        })?;
        check_shape(&layout.shape)?;
        let (storage, class_dtype, device) = match StorageId::parse(pickle, arguments[0]) {
            Some(id) => {
                layout.offset = layout.offset.saturating_add(id.view_offset);
                let storage = self
                    .storages
                    .entry(id.key.clone())
                    .or_insert_with(|| (self.find_storage)(&id))
                    .clone();
                let unknown = || error!(Unsupported, "{} is not supported", id.class);
                (
                    storage,
                    storage_dtype(id.class).ok_or_else(unknown),
                    self.intern(id.device.clone()),
                )
            }
            None => match pickle.call(arguments[0]) {
                Some(("torch.storage._load_from_bytes", [bytes])) => {
                    let (storage, dtype, device) = legacy::open_storage(&self.embedded(*bytes)?)?;
                    (Ok(storage), Ok(dtype), device)
                }
                _ => bail!(
                    Damaged,
                    "corrupt tensor: its storage is not what torch writes"
                ),
            },
        };
        let dtype = named_dtype.map_or(class_dtype, |name| dtype(pickle, name));
        let mut tensor = match (storage, dtype) {
            (Ok(storage), Ok(dtype)) => Tensor::stored(storage, dtype, layout)?,
            (Err(error), Ok(dtype)) => Tensor::unreadable(dtype, &layout.shape, error),
            (_, Err(error)) => Tensor::unreadable(DType::Bits8, &layout.shape, error),
        };
        if self.is_big_endian && named_dtype.is_none() && tensor.storage().is_some() {
            let view = (tensor.identity().array, tensor.dtype, tensor.layout.clone());
            let swap = || tensor.fixed_up(Fixup::SwapBytes);
            tensor = self.swapped.entry(view).or_insert_with(swap).clone();
        }
        for (flag, fixup) in [("conj", Fixup::Conjugate), ("neg", Fixup::Negate)] {
            if metadata.and_then(|&metadata| pickle.item(metadata, flag)) == Some(Value::Bool(true))
            {
                tensor = tensor.fixed_up(fixup);
            }
        }
        Ok((tensor, Some(device)))
    }

    fn dequantized(
        &mut self,
        values: &Tensor,
        quantizer: &[Value],
        depth: usize,
    ) -> Result<Tensor> {
        if !values.dtype.is_integer() {
            let error = error!(
                Unsupported,
                "4-bit and 2-bit quantized tensors cannot be read; save tensor.dequantize()"
            );
            return Ok(Tensor::unreadable(DType::F32, values.shape(), error));
        }
        let mut block = values.layout.shape.clone();
        let (factors, zero_points) = match *quantizer {
            [_, scale, zero_point] => (scale, zero_point),
            [_, scales, zero_points, axis] => {
                *axis
                    .size()
                    .and_then(|axis| block.get_mut(axis))
                    .ok_or_else(|| malformed("a quantizer"))? = 1;
                (scales, zero_points)
            }
            _ => return Err(malformed("a quantizer")),
        };
        let (factors, zero_points) = (
            self.numbers(factors, depth)?,
            Some(self.numbers(zero_points, depth)?),
        );
        values.scaled(Scales {
            block,
            factors,
            zero_points,
            in_f32: quantizer.len() == 3,
        })
    }

    /// A tensor, a list of numbers or one number.
    fn numbers(&mut self, value: Value, depth: usize) -> Result<Tensor> {
        if self.is_tensor(value) {
            return Ok(self.nested(value, depth)?.0);
        }
        let numbers = self
            .pickle
            .sequence(value)
            .unwrap_or(std::slice::from_ref(&value))
            .iter()
            .map(|number| number.number());
        let numbers: Vec<f64> = numbers
            .collect::<Option<_>>()
            .ok_or_else(|| malformed("a quantizer"))?;
        Tensor::from_blob(
            Blob::memory(Arc::new(bytemuck::cast_slice::<_, u8>(&numbers).to_vec())),
            DType::F64,
            &[numbers.len()],
        )
    }

    fn sparse(&mut self, layout: Value, parts: Value, depth: usize) -> Result<Rebuilt> {
        let pickle = self.pickle;
        let bad = || malformed("a sparse tensor");
        let layout = pickle
            .call(layout)
            .and_then(|(_, arguments)| pickle.text(*arguments.first()?))
            .ok_or_else(bad)?;
        let (indices, values, shape) =
            match (layout.strip_prefix("torch.sparse_"), pickle.sequence(parts)) {
                (Some("coo"), Some(&[indices, values, shape, ..])) => (
                    SparseIndices::Coordinates(self.nested(indices, depth)?.0),
                    values,
                    shape,
                ),
                (
                    Some(kind @ ("csr" | "csc" | "bsr" | "bsc")),
                    Some(&[starts, plain, values, shape]),
                ) => {
                    let (starts, plain) =
                        (self.nested(starts, depth)?.0, self.nested(plain, depth)?.0);
                    let (by_column, has_blocks) = (kind.ends_with('c'), kind.starts_with('b'));
                    (
                        SparseIndices::Compressed(CompressedIndices {
                            starts,
                            plain,
                            by_column,
                            has_blocks,
                        }),
                        values,
                        shape,
                    )
                }
                _ => return Err(bad()),
            };
        let (values, device) = self.nested(values, depth)?;
        Ok((
            Tensor::densified(indices, values, &dims(pickle, shape).ok_or_else(bad)?)?,
            device,
        ))
    }

    /// Bytes inside the pickle, without a copy where they are spelt as bytes.
    fn embedded(&mut self, value: Value) -> Result<Blob> {
        let bad = || error!(Damaged, "corrupt tensor: its data is not bytes");
        let id = value.id().ok_or_else(bad)?;
        if !self.embedded.contains_key(&id) {
            let blob = match self.pickle.object(value) {
                Some(Object::Bytes(span) | Object::OldString(span)) => {
                    Blob::memory(self.pickle.bytes.clone())
                        .slice(span.start as u64, span.len as u64)?
                }
                _ => Blob::memory(Arc::new(
                    self.pickle.binary(value).ok_or_else(bad)?.into_owned(),
                )),
            };
            self.embedded.insert(id, blob);
        }
        Ok(self.embedded[&id].clone())
    }

    fn intern(&mut self, device: Cow<'a, str>) -> Arc<str> {
        self.devices
            .entry(device)
            .or_insert_with_key(|device| device.as_ref().into())
            .clone()
    }
}
