//! The stack machine: one loop over opcodes, without recursion.

use std::sync::Arc;

use super::stream::Stream;
use super::{Call, Filling, Id, Object, Pickle, Span, Value, literal};
use crate::error::{Error, Result, bail, error};
use crate::limits;
use crate::read::with_room;

/// Picklers number their memo densely, so an index far beyond the entries written is damage.
const MEMO_SLACK: usize = 1024;
/// Bounds the copy that each global makes of memoized strings.
const LONGEST_NAME: usize = 1024;
const MOST_RESERVED: usize = 1 << 20;

struct Machine<'a> {
    stream: Stream<'a>,
    stack: Vec<Value>,
    marks: Vec<usize>,
    memo: Vec<Option<Value>>,
    memo_writes: usize,
    objects: Vec<Object>,
    tuple_items: Vec<Value>,
}

pub fn run(stream: Stream<'_>) -> Result<Pickle> {
    // A state dict has about one of each for every eight bytes.
    let expected = (stream.bytes.len() / 8).min(MOST_RESERVED);
    let mut machine = Machine {
        stream,
        stack: Vec::new(),
        marks: Vec::new(),
        memo: with_room(expected),
        memo_writes: 0,
        objects: with_room(expected),
        tuple_items: with_room(expected),
    };
    loop {
        let offset = machine.stream.position;
        if let Some(root) = machine
            .step()
            .map_err(|error| error.within(format_args!("pickle byte {offset}")))?
        {
            let Machine {
                stream,
                objects,
                tuple_items,
                ..
            } = machine;
            return Ok(Pickle {
                root,
                len: stream.position,
                bytes: Arc::new(stream.bytes),
                objects,
                tuple_items,
            });
        }
    }
}

fn corrupt(what: &str) -> Error {
    error!(Damaged, "corrupt pickle: {what}")
}

impl Machine<'_> {
    /// Runs one opcode. `STOP` returns the result.
    #[inline]
    fn step(&mut self) -> Result<Option<Value>> {
        let [opcode] = self.stream.array()?;
        match opcode {
            // STOP, PROTO, FRAME, MARK, POP, POP_MARK
            b'.' => return self.pop().map(Some),
            0x80 => match self.stream.uint::<1>()? {
                0..=5 => {}
                protocol => bail!(
                    Unsupported,
                    "pickle protocol {protocol} is newer than the supported 0 to 5"
                ),
            },
            0x95 => drop(self.stream.take(8)?),
            b'(' => self.marks.push(self.stack.len()),
            b'0' if self.marks.last() != Some(&self.stack.len()) => drop(self.pop()?),
            b'0' | b'1' => {
                let start = self.pop_mark()?;
                self.stack.truncate(start);
            }
            // PUT, BINPUT, LONG_BINPUT, MEMOIZE
            b'p' => self.decimal().and_then(|index| self.memoize(index))?,
            b'q' => self
                .stream
                .uint::<1>()
                .and_then(|index| self.memoize(index))?,
            b'r' => self
                .stream
                .uint::<4>()
                .and_then(|index| self.memoize(index))?,
            0x94 => self.memoize(self.memo.len() as u64)?,
            // APPEND, APPENDS, ADDITEMS, SETITEM, SETITEMS, BUILD
            b'a' => self.append(self.last(1)?)?,
            b'e' | 0x90 => self.pop_mark().and_then(|start| self.append(start))?,
            b's' => self.set_items(self.last(2)?)?,
            b'u' => self.pop_mark().and_then(|start| self.set_items(start))?,
            b'b' => {
                let state = self.pop()?;
                if let Some(Object::Call(call)) = self.object_below(self.stack.len()) {
                    filling(call).state = Some(state);
                }
            }
            // READONLY_BUFFER
            0x98 => {}
            _ => {
                let value = self.produce(opcode)?;
                self.stack.push(value);
            }
        }
        if self.marks.len() > limits::OPEN_MARKS {
            bail!(
                Limit,
                "nested too deeply: over the limit of {} open items",
                limits::OPEN_MARKS
            );
        }
        Ok(None)
    }

    /// Runs an opcode that pushes one value.
    #[inline]
    fn produce(&mut self, opcode: u8) -> Result<Value> {
        let object = match opcode {
            // DUP, GET, BINGET, LONG_BINGET
            b'2' => return Ok(self.stack[self.last(1)?]),
            b'g' => return self.decimal().and_then(|index| self.recall(index)),
            b'h' => return self.stream.uint::<1>().and_then(|index| self.recall(index)),
            b'j' => return self.stream.uint::<4>().and_then(|index| self.recall(index)),
            // NONE, NEWTRUE, NEWFALSE, BININT1, BININT2, BININT, BINFLOAT, FLOAT, INT, LONG, LONG1, LONG4
            b'N' => return Ok(Value::None),
            0x88 | 0x89 => return Ok(Value::Bool(opcode == 0x88)),
            b'K' => return Ok(Value::Int(self.stream.uint::<1>()? as i64)),
            b'M' => return Ok(Value::Int(self.stream.uint::<2>()? as i64)),
            b'J' => return Ok(Value::Int(i32::from_le_bytes(self.stream.array()?).into())),
            b'G' => return Ok(Value::Float(f64::from_be_bytes(self.stream.array()?))),
            b'F' => return self.decimal().map(Value::Float),
            b'I' | b'L' => return self.decimal_integer(),
            0x8a | 0x8b => {
                let span = if opcode == 0x8a {
                    self.stream.counted::<1>()?
                } else {
                    self.stream.counted::<4>()?
                };
                match literal::small_integer(self.stream.slice(span)) {
                    Some(n) => return Ok(Value::Int(n)),
                    None => Object::BigInt(span),
                }
            }
            // The UNICODE, STRING and BYTES families, and BYTEARRAY8
            b'V' => Object::EscapedText(self.decoded_line(literal::escaped_text)?),
            0x8c => Object::Text(self.stream.counted::<1>()?),
            b'X' => Object::Text(self.stream.counted::<4>()?),
            0x8d => Object::Text(self.stream.counted::<8>()?),
            b'S' => Object::EscapedOldString(self.decoded_line(literal::quoted_string)?),
            b'U' => Object::OldString(self.stream.counted::<1>()?),
            b'T' => Object::OldString(self.stream.counted::<4>()?),
            b'C' => Object::Bytes(self.stream.counted::<1>()?),
            b'B' => Object::Bytes(self.stream.counted::<4>()?),
            0x8e | 0x96 => Object::Bytes(self.stream.counted::<8>()?),
            // EMPTY_TUPLE, TUPLE1 to TUPLE3, TUPLE, EMPTY_LIST, LIST, EMPTY_DICT, DICT, EMPTY_SET, FROZENSET
            b')' => self.tuple(self.stack.len()),
            0x85..=0x87 => self.tuple(self.last(usize::from(opcode - 0x84))?),
            b't' => self.pop_mark().map(|start| self.tuple(start))?,
            b']' => Object::List(Vec::new()),
            b'l' => self
                .pop_mark()
                .map(|start| Object::List(self.stack.split_off(start)))?,
            b'}' => Object::Dict(Vec::new()),
            b'd' => self
                .pop_mark()
                .and_then(|start| self.pairs(start))
                .map(Object::Dict)?,
            0x8f => Object::Set(Vec::new()),
            0x91 => self
                .pop_mark()
                .map(|start| Object::Set(self.stack.split_off(start)))?,
            // GLOBAL, STACK_GLOBAL, EXT1, EXT2, EXT4
            b'c' => self.global_from_lines()?,
            0x93 => {
                let (name, module) = (self.pop_text()?, self.pop_text()?);
                self.global(module, name)?
            }
            0x82..=0x84 => self
                .stream
                .take(1 << (opcode - 0x82))
                .map(|_| Object::Global("copyreg.extension".into()))?,
            // REDUCE, NEWOBJ, NEWOBJ_EX, INST, OBJ
            b'R' | 0x81 | 0x92 => {
                if opcode == 0x92 {
                    self.pop()?;
                }
                let (arguments, callee) = (self.pop()?, self.pop()?);
                call(callee, arguments, opcode != b'R')?
            }
            b'i' | b'o' => self.old_instance(opcode == b'i')?,
            // PERSID, BINPERSID
            b'P' => self
                .stream
                .line()
                .and_then(|line| self.add(Object::Text(line)))
                .map(Object::Persistent)?,
            b'Q' => Object::Persistent(self.pop()?),
            0x97 => bail!(
                Unsupported,
                "the pickle's buffers were saved out of band, so the file lacks them"
            ),
            _ => bail!(Damaged, "corrupt pickle: unknown opcode {opcode:#04x}"),
        };
        self.add(object)
    }

    #[inline(always)]
    fn add(&mut self, object: Object) -> Result<Value> {
        let id = Id::try_from(self.objects.len())
            .map_err(|_| error!(Limit, "over the limit of 2^32 objects"))?;
        self.objects
            .try_reserve(1)
            .map_err(|_| error!(Limit, "out of memory after {id} objects"))?;
        self.objects.push(object);
        Ok(Value::Object(id))
    }

    /// Where the top `count` items start. Items under a mark are out of reach.
    fn last(&self, count: usize) -> Result<usize> {
        let floor = self.marks.last().copied().unwrap_or(0);
        self.stack
            .len()
            .checked_sub(count)
            .filter(|&start| start >= floor)
            .ok_or_else(|| corrupt("the stack is empty"))
    }

    fn pop(&mut self) -> Result<Value> {
        let top = self.last(1)?;
        Ok(self.stack.swap_remove(top))
    }

    fn pop_mark(&mut self) -> Result<usize> {
        self.marks.pop().ok_or_else(|| corrupt("no mark is open"))
    }

    fn pop_text(&mut self) -> Result<Span> {
        match self.pop()?.id().map(|id| &self.objects[id as usize]) {
            Some(Object::Text(span)) => Ok(*span),
            _ => Err(corrupt("a global's name is not text")),
        }
    }

    fn object_below(&mut self, start: usize) -> Option<&mut Object> {
        let id = self.stack[..start].last()?.id()?;
        Some(&mut self.objects[id as usize])
    }

    #[inline(always)]
    fn memoize(&mut self, index: u64) -> Result<()> {
        let value = self.stack[self.last(1)?];
        self.memo_writes += 1;
        if index > (self.memo_writes + MEMO_SLACK) as u64 {
            return Err(corrupt("a memo index is out of sequence"));
        }
        if index as usize > self.memo.len() {
            self.memo.resize(index as usize, None);
        }
        match self.memo.get_mut(index as usize) {
            Some(known) => *known = Some(value),
            None => self.memo.push(Some(value)),
        }
        Ok(())
    }

    fn recall(&self, index: u64) -> Result<Value> {
        self.memo
            .get(index as usize)
            .copied()
            .flatten()
            .ok_or_else(|| corrupt("a reference points to nothing"))
    }

    fn tuple(&mut self, start: usize) -> Object {
        let span = Span {
            start: self.tuple_items.len(),
            len: self.stack.len() - start,
        };
        self.tuple_items.extend_from_slice(&self.stack[start..]);
        self.stack.truncate(start);
        Object::Tuple(span)
    }

    fn pairs(&mut self, start: usize) -> Result<Vec<(Value, Value)>> {
        let (pairs, []) = self.stack[start..].as_chunks() else {
            return Err(corrupt("a key has no value"));
        };
        let pairs = pairs.iter().map(|&[key, value]| (key, value)).collect();
        self.stack.truncate(start);
        Ok(pairs)
    }

    fn append(&mut self, start: usize) -> Result<()> {
        let added = self.stack.split_off(start);
        match self.object_below(start) {
            Some(Object::List(elements) | Object::Set(elements)) => elements.extend(added),
            Some(Object::Call(call)) => filling(call).elements.extend(added),
            _ => {
                return Err(corrupt(
                    "elements are added to something that is not a list",
                ));
            }
        }
        Ok(())
    }

    fn set_items(&mut self, start: usize) -> Result<()> {
        let added = self.pairs(start)?;
        match self.object_below(start) {
            Some(Object::Dict(items)) => items.extend(added),
            Some(Object::Call(call)) => filling(call).items.extend(added),
            _ => return Err(corrupt("items are added to something that is not a dict")),
        }
        Ok(())
    }

    fn global_from_lines(&mut self) -> Result<Object> {
        let (module, name) = (self.stream.line()?, self.stream.line()?);
        self.global(module, name)
    }

    fn global(&self, module: Span, name: Span) -> Result<Object> {
        if module.len + name.len > LONGEST_NAME {
            return Err(corrupt("a global's name is too long"));
        }
        let joined = [self.stream.slice(module), b".", self.stream.slice(name)].concat();
        Ok(Object::Global(String::from_utf8_lossy(&joined).into()))
    }

    /// An instance of a Python 2 class, named either after the opcode or first after the mark.
    fn old_instance(&mut self, named_inline: bool) -> Result<Object> {
        let start = self.pop_mark()?;
        if named_inline {
            let class = self.global_from_lines().and_then(|class| self.add(class))?;
            self.stack.insert(start, class);
        }
        let arguments = self.tuple((start + 1).min(self.stack.len()));
        let arguments = self.add(arguments)?;
        call(self.pop()?, arguments, false)
    }

    fn decimal<T: std::str::FromStr>(&mut self) -> Result<T> {
        let line = self.stream.line()?;
        literal::parse(self.stream.slice(line)).ok_or_else(|| corrupt("a number is misspelt"))
    }

    fn decimal_integer(&mut self) -> Result<Value> {
        let mut line = self.stream.line()?;
        line.len -= usize::from(self.stream.slice(line).ends_with(b"L"));
        match self.stream.slice(line) {
            b"00" => Ok(Value::Bool(false)),
            b"01" => Ok(Value::Bool(true)),
            digits => match literal::parse(digits) {
                Some(n) => Ok(Value::Int(n)),
                None => self.add(Object::BigDecimal(line)),
            },
        }
    }

    fn decoded_line(&mut self, decode: fn(&[u8]) -> Option<Vec<u8>>) -> Result<Box<[u8]>> {
        let line = self.stream.line()?;
        decode(self.stream.slice(line))
            .map(Box::from)
            .ok_or_else(|| corrupt("a string is misspelt"))
    }
}

fn filling(call: &mut Call) -> &mut Filling {
    call.filling.get_or_insert_default()
}

fn call(callee: Value, arguments: Value, is_new: bool) -> Result<Object> {
    let (callee, arguments) = callee
        .id()
        .zip(arguments.id())
        .ok_or_else(|| corrupt("a call is malformed"))?;
    Ok(Object::Call(Call {
        callee,
        arguments,
        is_new,
        filling: None,
    }))
}
