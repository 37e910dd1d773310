//! Reads a pickled call to one of torch's rebuild functions as a tensor description.

use std::borrow::Cow;
use std::sync::Arc;

use foldhash::HashMap;

use super::names::{self, StorageId, dims, rebuild_function};
use super::{numpy, stream};
use crate::error::{Error, Result, bail, error};
use crate::format::pickle::{Id, Object, Pickle, Value};
use crate::io::Blob;
use crate::tensor::expression::{CompressedIndices, Fixup, Scales, SparseIndices};
use crate::tensor::layout::check_shape;
use crate::tensor::{DType, Layout, Storage, Tensor};

/// A parameter of a subclass of a sparse tensor takes four.
const MOST_WRAPPERS: usize = 8;

type FindStorage<'a> = &'a dyn Fn(&str) -> Result<Arc<Storage>>;

#[derive(Clone)]
pub struct Rebuilt {
    pub tensor: Tensor,
    /// Where it was saved from.
    pub device: Option<Arc<str>>,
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
    swapped: HashMap<View, Tensor>,
}

#[derive(PartialEq, Eq, Hash)]
struct View {
    storage: usize,
    dtype: DType,
    layout: Layout,
}

/// What a view's first argument says. Its faults fail only a caller who reads the tensor.
struct Backing {
    storage: Result<Arc<Storage>>,
    dtype: Result<DType>,
    device: Arc<str>,
    offset: usize,
}

/// Whether a value is a call that makes a tensor or a numeric array.
pub fn is_tensor_call(pickle: &Pickle, value: Value) -> bool {
    match pickle.call(value) {
        Some((name, _)) if rebuild_function(name).is_some() => {
            names::wrapped_attributes(pickle, value).is_none()
        }
        Some((name, _)) => {
            names::is_parameter_class(name)
                || names::is_old_tensor_class(name)
                || numpy::Array::parse(pickle, value).is_some()
        }
        None => false,
    }
}

fn malformed(name: &str) -> Error {
    error!(
        Damaged,
        "corrupt tensor: the arguments of {name} are not what torch writes"
    )
}

impl<'a> Rebuilder<'a> {
    /// `find_storage` takes a storage's key.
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
        is_tensor_call(self.pickle, value) || self.persistent_tensor(value).is_some()
    }

    pub fn tensor(&mut self, value: Value) -> Result<Rebuilt> {
        self.nested(value, 0)
    }

    fn persistent_tensor(&self, value: Value) -> Option<&Rebuilt> {
        let &Object::Persistent(id) = self.pickle.object(value)? else {
            return None;
        };
        if self
            .pickle
            .string(id)
            .is_some_and(|id| id.len() > names::LONGEST_ID)
        {
            return None;
        }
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
            let tensor = array.tensor(self.embedded(array.data)?)?;
            Rebuilt {
                tensor,
                device: None,
            }
        } else {
            let function = if names::is_parameter_class(name) {
                "parameter"
            } else {
                "tensor"
            };
            let state = pickle.state(value).and_then(|state| pickle.sequence(state));
            self.apply(function, state.unwrap_or(arguments), depth + 1)?
        };
        let is_plain_view = rebuilt.tensor.storage().is_some() && self.embedded.is_empty();
        if !is_plain_view && let Some(id) = value.id() {
            self.made.insert(id, rebuilt.clone());
        }
        Ok(rebuilt)
    }

    fn apply(&mut self, function: &str, arguments: &[Value], depth: usize) -> Result<Rebuilt> {
        let pickle = self.pickle;
        let bad = || malformed(&format!("_rebuild_{function}"));
        if depth > MOST_WRAPPERS {
            return Err(bad());
        }
        match (function, arguments) {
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
                let arguments = pickle.sequence(*arguments).ok_or_else(bad)?;
                self.apply(inner, arguments, depth + 1)
            }
            ("qtensor", [_, _, _, _, quantizer, ..]) => {
                let codes = self.view(arguments, None, None)?;
                let quantizer = pickle.sequence(*quantizer).ok_or_else(bad)?;
                let tensor = self.dequantized(&codes.tensor, quantizer, depth)?;
                Ok(Rebuilt { tensor, ..codes })
            }
            ("sparse_tensor" | "sparse_csr_tensor", [layout, parts]) => {
                self.sparse(*layout, *parts, depth)
            }
            (
                "device_tensor_from_cpu_tensor" | "device_tensor_from_numpy" | "xla_tensor",
                [data, dtype, device, ..],
            ) => {
                let on_cpu = self.nested(*data, depth)?.tensor;
                Ok(Rebuilt {
                    tensor: on_cpu.cast(names::dtype(pickle, *dtype)?)?,
                    device: pickle.text(*device).map(|device| self.intern(device)),
                })
            }
            ("meta_tensor_no_storage", [dtype, shape, ..]) => {
                let shape = dims(pickle, *shape).ok_or_else(bad)?;
                check_shape(&shape)?;
                let error = error!(
                    Unsupported,
                    "saved from the meta device, so the file holds its shape but no values"
                );
                Ok(Rebuilt {
                    tensor: Tensor::unreadable(names::dtype(pickle, *dtype)?, &shape, error),
                    device: Some(self.intern("meta".into())),
                })
            }
            _ => {
                let error = error!(
                    Unsupported,
                    "a tensor made by _rebuild_{function} cannot be read; save it as a plain tensor"
                );
                Ok(Rebuilt {
                    tensor: Tensor::unreadable(DType::F32, &[], error),
                    device: None,
                })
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
        let (Some(offset), Some(shape), Some(strides)) = (
            arguments[1].size(),
            dims(pickle, arguments[2]),
            dims(pickle, arguments[3]),
        ) else {
            bail!(
                Damaged,
                "corrupt tensor: a negative or non-integer shape, stride or offset"
            );
        };
        check_shape(&shape)?;
        let backing = self.backing(arguments[0])?;
        let layout = Layout {
            shape,
            strides,
            offset: offset.saturating_add(backing.offset),
        };
        let dtype = named_dtype.map_or(backing.dtype, |name| names::dtype(pickle, name));
        let mut tensor = match (backing.storage, dtype) {
            (Ok(storage), Ok(dtype)) => Tensor::stored(storage, dtype, layout)?,
            (Err(error), Ok(dtype)) => Tensor::unreadable(dtype, &layout.shape, error),
            (_, Err(error)) => Tensor::unreadable(DType::Bits8, &layout.shape, error),
        };
        // Torch leaves untyped storages unswapped, and only those come with a named dtype.
        if self.is_big_endian && named_dtype.is_none() && tensor.storage().is_some() {
            tensor = self.byte_swapped(&tensor);
        }
        for (flag, fixup) in [("conj", Fixup::Conjugate), ("neg", Fixup::Negate)] {
            if metadata.and_then(|&metadata| pickle.item(metadata, flag)) == Some(Value::Bool(true))
            {
                tensor = tensor.fixed_up(fixup);
            }
        }
        Ok(Rebuilt {
            tensor,
            device: Some(backing.device),
        })
    }

    fn backing(&mut self, value: Value) -> Result<Backing> {
        if let Some(id) = StorageId::parse(self.pickle, value) {
            let find = || (self.find_storage)(&id.key);
            let unknown = || error!(Unsupported, "{} is not supported", id.class);
            return Ok(Backing {
                storage: self
                    .storages
                    .entry(id.key.clone())
                    .or_insert_with(find)
                    .clone(),
                dtype: names::storage_dtype(id.class).ok_or_else(unknown),
                offset: id.view_offset,
                device: self.intern(id.device),
            });
        }
        let Some(("torch.storage._load_from_bytes", [bytes])) = self.pickle.call(value) else {
            bail!(
                Damaged,
                "corrupt tensor: its storage is not what torch writes"
            );
        };
        let own = stream::open_storage(&self.embedded(*bytes)?)?;
        Ok(Backing {
            storage: Ok(own.storage),
            dtype: Ok(own.dtype),
            device: own.device,
            offset: 0,
        })
    }

    /// Aliases stay aliases.
    fn byte_swapped(&mut self, tensor: &Tensor) -> Tensor {
        let view = View {
            storage: tensor.identity().array,
            dtype: tensor.dtype,
            layout: tensor.layout.clone(),
        };
        let swap = || tensor.fixed_up(Fixup::SwapBytes);
        self.swapped.entry(view).or_insert_with(swap).clone()
    }

    fn dequantized(&mut self, codes: &Tensor, quantizer: &[Value], depth: usize) -> Result<Tensor> {
        if !codes.dtype.is_integer() {
            let error = error!(
                Unsupported,
                "4-bit and 2-bit quantized tensors cannot be read; save tensor.dequantize()"
            );
            return Ok(Tensor::unreadable(DType::F32, codes.shape(), error));
        }
        let (factors, zero_points, channel_axis) = match *quantizer {
            [_, scale, zero_point] => (scale, zero_point, None),
            [_, scales, zero_points, axis] => (scales, zero_points, Some(axis)),
            _ => return Err(malformed("a quantizer")),
        };
        let mut block = codes.layout.shape.clone();
        if let Some(axis) = channel_axis {
            let channels = axis.size().and_then(|axis| block.get_mut(axis));
            *channels.ok_or_else(|| malformed("a quantizer"))? = 1;
        }
        codes.scaled(Scales {
            block,
            factors: self.numbers(factors, depth)?,
            zero_points: Some(self.numbers(zero_points, depth)?),
            in_f32: channel_axis.is_none(),
        })
    }

    /// A tensor, a list of numbers or one number.
    fn numbers(&mut self, value: Value, depth: usize) -> Result<Tensor> {
        if self.is_tensor(value) {
            return Ok(self.nested(value, depth)?.tensor);
        }
        let list = self
            .pickle
            .sequence(value)
            .unwrap_or(std::slice::from_ref(&value));
        let numbers: Option<Vec<f64>> = list.iter().map(|number| number.number()).collect();
        let numbers = numbers.ok_or_else(|| malformed("a quantizer"))?;
        Tensor::from_bytes(
            bytemuck::cast_slice(&numbers).to_vec(),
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
                (Some("coo"), Some(&[coordinates, values, shape, ..])) => {
                    let coordinates = self.nested(coordinates, depth)?.tensor;
                    (SparseIndices::Coordinates(coordinates), values, shape)
                }
                (
                    Some(kind @ ("csr" | "csc" | "bsr" | "bsc")),
                    Some(&[starts, plain, values, shape]),
                ) => {
                    let indices = CompressedIndices {
                        starts: self.nested(starts, depth)?.tensor,
                        plain: self.nested(plain, depth)?.tensor,
                        by_column: kind.ends_with('c'),
                        has_blocks: kind.starts_with('b'),
                    };
                    (SparseIndices::Compressed(indices), values, shape)
                }
                _ => return Err(bad()),
            };
        let Rebuilt {
            tensor: values,
            device,
        } = self.nested(values, depth)?;
        let shape = dims(pickle, shape).ok_or_else(bad)?;
        Ok(Rebuilt {
            tensor: Tensor::densified(indices, values, &shape)?,
            device,
        })
    }

    /// Bytes inside the pickle, without a copy where they are spelt as bytes.
    pub fn embedded(&mut self, value: Value) -> Result<Blob> {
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
        let shared = self
            .devices
            .entry(device)
            .or_insert_with_key(|device| device.as_ref().into());
        shared.clone()
    }
}
