//! How Python's own types are spelt in a pickle, where that takes a call.

use std::borrow::Cow;

use super::{Id, Object, Pickle, Value};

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
        let is_dict = name.starts_with("collections.") && !name.ends_with("deque")
            || builtin(name) == Some("dict");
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

    /// A dict key as Python's `str` spells it, for the kinds that name weights.
    pub fn label(&self, key: Value) -> Option<Cow<'_, str>> {
        let scalar = |key| match key {
            Value::None => Some(Cow::Borrowed("None")),
            Value::Bool(flag) => Some(Cow::Borrowed(if flag { "True" } else { "False" })),
            Value::Int(n) => Some(n.to_string().into()),
            Value::Float(x) => Some(format!("{x:?}").into()),
            Value::Object(_) => self
                .text(key)
                .or_else(|| Some(format!("b'{}'", self.binary(key)?.escape_ascii()).into())),
        };
        scalar(key).or_else(|| {
            let parts = self
                .sequence(key)
                .filter(|parts| parts.len() <= 8)?
                .iter()
                .map(|&part| {
                    Some(if part.id().is_some() {
                        format!("'{}'", scalar(part)?)
                    } else {
                        scalar(part)?.into()
                    })
                });
            let parts: Vec<_> = parts.collect::<Option<_>>()?;
            Some(
                format!(
                    "({}{})",
                    parts.join(", "),
                    if parts.len() == 1 { "," } else { "" }
                )
                .into(),
            )
        })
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
