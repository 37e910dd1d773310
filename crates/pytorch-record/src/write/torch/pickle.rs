//! `data.pkl`, in the few opcodes and globals that `weights_only=True` accepts.

use serde_pickle::Value as Plain;

use super::nest::Node;
use crate::format::pickle::opcodes::*;
use crate::tensor::{DType, Layout};
use crate::write::Item;

/// Newer dtypes have no class, and go in untyped storages.
const STORAGE_CLASSES: [(DType, &str); 12] = [
    (DType::F32, "FloatStorage"),
    (DType::F64, "DoubleStorage"),
    (DType::F16, "HalfStorage"),
    (DType::BF16, "BFloat16Storage"),
    (DType::I64, "LongStorage"),
    (DType::I32, "IntStorage"),
    (DType::I16, "ShortStorage"),
    (DType::I8, "CharStorage"),
    (DType::U8, "ByteStorage"),
    (DType::Bool, "BoolStorage"),
    (DType::C64, "ComplexFloatStorage"),
    (DType::C128, "ComplexDoubleStorage"),
];

struct Pickler<'a> {
    bytes: Vec<u8>,
    items: &'a [Item],
    /// For each item, the number of its storage.
    storages: &'a [usize],
}

pub fn pickle(root: Node, items: &[Item], storages: &[usize]) -> Vec<u8> {
    let mut pickler = Pickler {
        bytes: vec![PROTO, 2],
        items,
        storages,
    };
    pickler.node(root);
    pickler.bytes.push(STOP);
    pickler.bytes
}

impl Pickler<'_> {
    fn node(&mut self, node: Node) {
        match node {
            Node::Tensor(number) => self.tensor(number),
            Node::Plain(value) => self.plain(value),
            Node::Tuple(elements) => self.marked(TUPLE, |pickler| {
                elements
                    .into_iter()
                    .for_each(|element| pickler.node(element))
            }),
            Node::List(elements) => {
                self.bytes.push(EMPTY_LIST);
                self.marked(APPENDS, |pickler| {
                    elements
                        .into_iter()
                        .for_each(|element| pickler.node(element))
                });
            }
            Node::Dict(items) => {
                self.bytes.push(EMPTY_DICT);
                self.marked(SETITEMS, |pickler| {
                    for (key, value) in items {
                        pickler.plain(key);
                        pickler.node(value);
                    }
                });
            }
        }
    }

    fn plain(&mut self, value: Plain) {
        let nodes = |values: Vec<Plain>| values.into_iter().map(Node::Plain).collect();
        match value {
            Plain::None => self.bytes.push(NONE),
            Plain::Bool(flag) => self.bytes.push(if flag { NEWTRUE } else { NEWFALSE }),
            Plain::I64(n) => self.integer(n),
            Plain::Int(big) => self.long(&big.to_signed_bytes_le()),
            Plain::F64(x) => self.with_argument(BINFLOAT, &x.to_be_bytes()),
            Plain::String(text) => self.text(&text),
            Plain::Bytes(bytes) => self.call("_codecs", "encode", |pickler| {
                pickler.text(
                    &bytes
                        .iter()
                        .map(|&byte| char::from(byte))
                        .collect::<String>(),
                );
                pickler.text("latin1");
            }),
            Plain::List(elements) => self.node(Node::List(nodes(elements))),
            Plain::Tuple(elements) => self.node(Node::Tuple(nodes(elements))),
            Plain::Set(elements) | Plain::FrozenSet(elements) => self.plain(Plain::List(
                elements
                    .into_iter()
                    .map(|element| element.into_value())
                    .collect(),
            )),
            Plain::Dict(items) => self.node(Node::Dict(
                items
                    .into_iter()
                    .map(|(key, value)| (key.into_value(), Node::Plain(value)))
                    .collect(),
            )),
        }
    }

    fn tensor(&mut self, number: usize) {
        let item = &self.items[number];
        let class = STORAGE_CLASSES
            .iter()
            .find(|(dtype, _)| *dtype == item.dtype)
            .map(|&(_, class)| class);
        let rebuild = if class.is_some() {
            "_rebuild_tensor_v2"
        } else {
            "_rebuild_tensor_v3"
        };
        let Layout {
            shape,
            strides,
            offset,
        } = Layout::contiguous(item.tensor.shape());
        self.call("torch._utils", rebuild, |pickler| {
            pickler.storage(number, class);
            pickler.integer(offset as i64);
            for dims in [shape, strides] {
                pickler.marked(TUPLE, |pickler| {
                    dims.iter().for_each(|&dim| pickler.integer(dim as i64))
                });
            }
            // `requires_grad`, and the backward hooks.
            pickler.bytes.push(NEWFALSE);
            pickler.call("collections", "OrderedDict", |_| {});
            if class.is_none() {
                pickler.global("torch", item.dtype.torch_name());
            }
        });
    }

    fn storage(&mut self, number: usize, class: Option<&str>) {
        let item = &self.items[number];
        self.marked(TUPLE, |pickler| {
            pickler.text("storage");
            match class {
                Some(class) => pickler.global("torch", class),
                None => pickler.global("torch.storage", "UntypedStorage"),
            }
            pickler.text(&pickler.storages[number].to_string());
            pickler.text("cpu");
            pickler.integer(if class.is_some() {
                item.tensor.count() as i64
            } else {
                item.byte_len() as i64
            });
        });
        self.bytes.push(BINPERSID);
    }

    fn call(&mut self, module: &str, name: &str, arguments: impl FnOnce(&mut Self)) {
        self.global(module, name);
        self.marked(TUPLE, arguments);
        self.bytes.push(REDUCE);
    }

    fn global(&mut self, module: &str, name: &str) {
        self.with_argument(GLOBAL, format!("{module}\n{name}\n").as_bytes());
    }

    /// `opcode` takes all that `contents` writes.
    fn marked(&mut self, opcode: u8, contents: impl FnOnce(&mut Self)) {
        self.bytes.push(MARK);
        contents(self);
        self.bytes.push(opcode);
    }

    fn text(&mut self, text: &str) {
        self.with_argument(BINUNICODE, &(text.len() as u32).to_le_bytes());
        self.bytes.extend_from_slice(text.as_bytes());
    }

    fn integer(&mut self, n: i64) {
        match i32::try_from(n) {
            Ok(short) => self.with_argument(BININT, &short.to_le_bytes()),
            Err(_) => self.long(&n.to_le_bytes()),
        }
    }

    fn long(&mut self, bytes: &[u8]) {
        match u8::try_from(bytes.len()) {
            Ok(len) => self.with_argument(LONG1, &[len]),
            Err(_) => self.with_argument(LONG4, &(bytes.len() as u32).to_le_bytes()),
        }
        self.bytes.extend_from_slice(bytes);
    }

    fn with_argument(&mut self, opcode: u8, argument: &[u8]) {
        self.bytes.push(opcode);
        self.bytes.extend_from_slice(argument);
    }
}
