//! How Python's own types are spelt in a pickle, where that takes a call.

use std::borrow::Cow;

use super::{Id, Object, Pickle, Value};

const DICT_CLASSES: [&str; 3] = [
    "collections.OrderedDict",
    "collections.defaultdict",
    "collections.Counter",
];

impl Pickle {
    /// The items of a dict, or of a subclass such as `OrderedDict`.
    pub fn items(&self, value: Value) -> Option<Cow<'_, [(Value, Value)]>> {
        if let Object::Dict(items) = self.object(value)? {
            return Some(Cow::Borrowed(items));
        }
        if let Some(filling) = self
            .filling(value)
            .filter(|filling| !filling.items.is_empty())
        {
            return Some(Cow::Borrowed(&filling.items));
        }
        let (name, arguments) = self.call(value)?;
        let is_dict = DICT_CLASSES.contains(&name) || builtin(name) == Some("dict");
        match arguments.first().and_then(|&content| self.object(content)) {
            _ if !is_dict => None,
            Some(Object::Dict(items)) => Some(Cow::Borrowed(items)),
            // Python 2 passes a list of pairs.
            Some(Object::List(pairs)) => pairs.iter().map(|&pair| self.pair(pair)).collect(),
            _ => Some(Cow::Borrowed(&[])),
        }
    }

    /// The item of a dict under a text key.
    pub fn item(&self, dict: Value, key: &str) -> Option<Value> {
        self.items(dict)?
            .iter()
            .rev()
            .find(|item| self.is_text(item.0, key))
            .map(|item| item.1)
    }

    /// The elements of a tuple, list or set, or of a subclass such as a named tuple.
    pub fn elements(&self, value: Value) -> Option<&[Value]> {
        let Object::Call(call) = self.object(value)? else {
            return self.sequence(value);
        };
        match (self.call(value)?, &call.filling) {
            (_, Some(filling)) if !filling.elements.is_empty() => Some(&filling.elements),
            ((name, [content]), _)
                if matches!(builtin(name), Some("set" | "frozenset" | "list" | "tuple")) =>
            {
                self.sequence(*content)
            }
            ((_, fields @ [_, ..]), None) if call.is_new => Some(fields),
            _ => None,
        }
    }

    /// The dict of an instance's attributes. With `__slots__`, the state is a pair of such dicts.
    pub fn attributes(&self, value: Value) -> Option<Value> {
        let state = self.state(value)?;
        let is_dict = |&dict: &Value| self.items(dict).is_some();
        Some(state)
            .filter(is_dict)
            .or_else(|| <[_; 2]>::from(self.pair(state)?).into_iter().find(is_dict))
    }

    pub fn attribute(&self, value: Value, name: &str) -> Option<Value> {
        self.item(self.attributes(value)?, name)
    }

    /// The content of `bytes`, `bytearray` or Python 2's `str`.
    pub fn binary(&self, value: Value) -> Option<Cow<'_, [u8]>> {
        let inner = match self.call(value) {
            Some((name, [])) if matches!(builtin(name), Some("bytes" | "bytearray")) => {
                return Some(Cow::Borrowed(&[]));
            }
            Some((name, [inner])) if builtin(name) == Some("bytearray") => *inner,
            _ => value,
        };
        match self.object(inner)? {
            Object::Bytes(span) | Object::OldString(span) => Some(Cow::Borrowed(self.slice(*span))),
            Object::EscapedOldString(bytes) => Some(Cow::Borrowed(bytes)),
            // Protocol 2 has no bytes: it writes one code point for each.
            _ => match self.call(inner)? {
                ("_codecs.encode", [text, ..]) => self
                    .text(*text)?
                    .chars()
                    .map(|c| u8::try_from(c).ok())
                    .collect(),
                _ => None,
            },
        }
    }

    /// A number or a string as Python's `str` spells it.
    pub fn label(&self, key: Value) -> Option<Cow<'_, str>> {
        Some(match key {
            Value::None => "None".into(),
            Value::Bool(true) => "True".into(),
            Value::Bool(false) => "False".into(),
            Value::Int(n) => n.to_string().into(),
            Value::Float(x) => format!("{x:?}").into(),
            Value::Object(_) => match self.text(key) {
                Some(text) => text,
                None => format!("b'{}'", self.binary(key)?.escape_ascii()).into(),
            },
        })
    }

    /// The first `limit` bytes of `bytes`, or the like, without decoding the rest.
    pub fn binary_head(&self, value: Value, limit: usize) -> Option<Cow<'_, [u8]>> {
        match self.call(value) {
            Some(("_codecs.encode", [text, ..])) => {
                let utf8 = self.string(*text)?;
                let head = String::from_utf8_lossy(&utf8[..utf8.len().min(2 * limit)]);
                Some(head.chars().take(limit).map(|c| c as u8).collect())
            }
            Some(_) => None,
            None => match self.object(value)? {
                Object::Bytes(span) | Object::OldString(span) => {
                    Some(self.slice(*span)[..span.len.min(limit)].into())
                }
                _ => None,
            },
        }
    }

    /// dill names a builtin type by a call that looks it up.
    pub(super) fn dill_builtin(&self, callee: Id) -> Option<&'static str> {
        const TYPES: [&str; 7] = [
            "builtins.set",
            "builtins.frozenset",
            "builtins.list",
            "builtins.tuple",
            "builtins.dict",
            "builtins.bytes",
            "builtins.bytearray",
        ];
        let Object::Call(lookup) = self.object(Value::Object(callee))? else {
            return None;
        };
        self.global(Value::Object(lookup.callee))
            .filter(|name| name.ends_with("dill._load_type"))?;
        let &[name] = self.sequence(Value::Object(lookup.arguments))? else {
            return None;
        };
        TYPES
            .into_iter()
            .find(|known| builtin(known).is_some_and(|known| self.is_text(name, known)))
    }

    pub fn pair(&self, value: Value) -> Option<(Value, Value)> {
        if let &[first, second] = self.sequence(value)? {
            Some((first, second))
        } else {
            None
        }
    }
}

/// The name of a builtin, under Python 2's module name or Python 3's.
fn builtin(global: &str) -> Option<&str> {
    global
        .strip_prefix("builtins.")
        .or_else(|| global.strip_prefix("__builtin__."))
}
