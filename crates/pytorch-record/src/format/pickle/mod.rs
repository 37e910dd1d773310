//! Pickle protocols 0 to 5, read into an arena of inert objects. Nothing is imported or called, and
//! nothing here knows of torch.

mod literal;
mod machine;
pub mod opcodes;
mod python;
mod stream;

use std::borrow::Cow;
use std::io::Read;
use std::sync::Arc;

use crate::error::Result;

/// An object's place in the arena. Shared and cyclic references are equal ids.
pub type Id = u32;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Value {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Object(Id),
}

/// A run of the pickle's bytes, or of its tuple items.
#[derive(Debug, Clone, Copy)]
pub struct Span {
    pub start: usize,
    pub len: usize,
}

#[derive(Debug)]
pub enum Object {
    /// UTF-8 text.
    Text(Span),
    /// Python 2's `str`, which serves for both text and bytes.
    OldString(Span),
    /// Protocol 0's spellings of the two above, decoded.
    EscapedText(Box<[u8]>),
    EscapedOldString(Box<[u8]>),
    Bytes(Span),
    /// An integer beyond 64 bits, in little-endian two's complement.
    BigInt(Span),
    /// An integer beyond 64 bits, in decimal digits.
    BigDecimal(Span),
    Tuple(Span),
    List(Vec<Value>),
    Set(Vec<Value>),
    Dict(Vec<(Value, Value)>),
    /// A module and a name, as `module.name`.
    Global(Box<str>),
    Call(Call),
    Persistent(Value),
}

/// A call that was never made, and what was done to its result.
#[derive(Debug)]
pub struct Call {
    pub callee: Id,
    pub arguments: Id,
    /// Whether the call is `callee.__new__`.
    pub is_new: bool,
    pub filling: Option<Box<Filling>>,
}

#[derive(Debug, Default)]
pub struct Filling {
    pub keywords: Option<Value>,
    pub state: Option<Value>,
    pub elements: Vec<Value>,
    pub items: Vec<(Value, Value)>,
}

pub struct Pickle {
    pub root: Value,
    /// How many bytes of the input the pickle took.
    pub len: usize,
    pub bytes: Arc<Vec<u8>>,
    /// What was made and is no part of the root, such as the call of a state setter.
    pub detached: Vec<Value>,
    objects: Vec<Object>,
    tuple_items: Vec<Value>,
}

impl Pickle {
    /// Reads one pickle from the start of `input`, which holds `available` bytes.
    pub fn read(input: &mut dyn Read, available: u64) -> Result<Self> {
        machine::run(stream::Stream::new(Arc::default(), input, available))
    }

    pub fn from_bytes(bytes: Arc<Vec<u8>>) -> Result<Self> {
        machine::run(stream::Stream::new(bytes, &mut std::io::empty(), 0))
    }

    pub fn objects(&self) -> &[Object] {
        &self.objects
    }

    pub fn object(&self, value: Value) -> Option<&Object> {
        Some(&self.objects[value.id()? as usize])
    }

    pub fn slice(&self, span: Span) -> &[u8] {
        &self.bytes[span.start..][..span.len]
    }

    /// The bytes of any kind of string.
    pub fn string(&self, value: Value) -> Option<&[u8]> {
        match self.object(value)? {
            Object::Text(span) | Object::OldString(span) => Some(self.slice(*span)),
            Object::EscapedText(bytes) | Object::EscapedOldString(bytes) => Some(bytes),
            _ => None,
        }
    }

    pub fn text(&self, value: Value) -> Option<Cow<'_, str>> {
        self.string(value).map(String::from_utf8_lossy)
    }

    pub fn is_text(&self, value: Value, text: &str) -> bool {
        self.string(value) == Some(text.as_bytes())
    }

    /// The elements of a tuple, list or set.
    pub fn sequence(&self, value: Value) -> Option<&[Value]> {
        match self.object(value)? {
            Object::Tuple(span) => Some(&self.tuple_items[span.start..][..span.len]),
            Object::List(elements) | Object::Set(elements) => Some(elements),
            _ => None,
        }
    }

    pub fn global(&self, value: Value) -> Option<&str> {
        match self.object(value)? {
            Object::Global(name) => Some(name),
            _ => None,
        }
    }

    /// The name of what is called, which is empty unless that is a global, and the arguments.
    pub fn call(&self, value: Value) -> Option<(&str, &[Value])> {
        let Object::Call(call) = self.object(value)? else {
            return None;
        };
        let name = self
            .global(Value::Object(call.callee))
            .or_else(|| self.dill_builtin(call.callee))
            .unwrap_or_default();
        Some((
            name,
            self.sequence(Value::Object(call.arguments))
                .unwrap_or_default(),
        ))
    }

    pub fn filling(&self, value: Value) -> Option<&Filling> {
        match self.object(value)? {
            Object::Call(call) => call.filling.as_deref(),
            _ => None,
        }
    }

    pub fn state(&self, value: Value) -> Option<Value> {
        self.filling(value)?.state
    }
}

impl Value {
    pub fn id(self) -> Option<Id> {
        if let Self::Object(id) = self {
            Some(id)
        } else {
            None
        }
    }

    pub fn size(self) -> Option<usize> {
        if let Self::Int(n) = self {
            n.try_into().ok()
        } else {
            None
        }
    }

    pub fn number(self) -> Option<f64> {
        match self {
            Self::Int(n) => Some(n as f64),
            Self::Float(x) => Some(x),
            _ => None,
        }
    }
}
