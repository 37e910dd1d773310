//! The stack machine: one loop over opcodes, without recursion.

use foldhash::HashMap;

use super::opcodes::*;
use super::stream::Stream;
use super::{Call, Filling, Id, Object, Pickle, Span, Value, literal};
use crate::error::{Error, Result, bail, error};
use crate::limits;
use crate::read::with_room;

/// Picklers number their memo densely, so an index far beyond the entries written is damage.
const MEMO_SLACK: usize = 1024;
/// Bounds the copy that each global makes of memoized strings.
const LONGEST_NAME: usize = 1024;
const MOST_RESERVED: usize = 1 << 23;
const NO_OBJECT: Id = Id::MAX;

struct Machine<'a> {
    stream: Stream<'a>,
    stack: Vec<Value>,
    marks: Vec<usize>,
    /// Python memoizes nothing but objects. Other entries are [`NO_OBJECT`].
    memo: Vec<Id>,
    memoized_scalars: HashMap<usize, Value>,
    memo_writes: usize,
    objects: Vec<Object>,
    tuple_items: Vec<Value>,
    detached: Vec<Value>,
}

pub fn run(stream: Stream<'_>) -> Result<Pickle> {
    // A state dict has about an object and two tuple items for every eight bytes.
    let expected = (stream.bytes.len() / 8).min(MOST_RESERVED);
    let mut machine = Machine {
        stream,
        stack: Vec::new(),
        marks: Vec::new(),
        memo: with_room(expected),
        memoized_scalars: HashMap::default(),
        memo_writes: 0,
        objects: with_room(expected),
        tuple_items: with_room(2 * expected),
        detached: Vec::new(),
    };
    let root = loop {
        let offset = machine.stream.position;
        match machine.step() {
            Ok(None) => {}
            Ok(Some(root)) => break root,
            Err(error) => return Err(error.within(format_args!("pickle byte {offset}"))),
        }
    };
    Ok(Pickle {
        root,
        len: machine.stream.position,
        bytes: machine.stream.bytes,
        detached: machine.detached,
        objects: machine.objects,
        tuple_items: machine.tuple_items,
    })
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
            STOP => return self.pop().map(Some),
            PROTO => match self.stream.uint::<1>()? {
                0..=5 => {}
                protocol => bail!(
                    Unsupported,
                    "pickle protocol {protocol} is newer than the supported 0 to 5"
                ),
            },
            FRAME => drop(self.stream.take(8)?),
            MARK if self.marks.len() == limits::OPEN_MARKS => {
                bail!(
                    Limit,
                    "nested too deeply: over the limit of {} open containers",
                    limits::OPEN_MARKS
                )
            }
            MARK => self.marks.push(self.stack.len()),
            POP if self.marks.last() != Some(&self.stack.len()) => self.detach(self.last(1)?),
            POP | POP_MARK => self.pop_mark().map(|start| self.detach(start))?,
            PUT => self.decimal().and_then(|index| self.memoize(index))?,
            BINPUT => self
                .stream
                .uint::<1>()
                .and_then(|index| self.memoize(index))?,
            LONG_BINPUT => self
                .stream
                .uint::<4>()
                .and_then(|index| self.memoize(index))?,
            MEMOIZE => self.memoize(self.memo.len() as u64)?,
            APPEND => self.append(self.last(1)?)?,
            APPENDS | ADDITEMS => self.pop_mark().and_then(|start| self.append(start))?,
            SETITEM => self.set_items(self.last(2)?)?,
            SETITEMS => self.pop_mark().and_then(|start| self.set_items(start))?,
            BUILD => self.build()?,
            READONLY_BUFFER => {}
            _ => {
                let value = self.produce(opcode)?;
                self.stack
                    .try_reserve(1)
                    .map_err(|_| self.out_of_memory())?;
                self.stack.push(value);
            }
        }
        Ok(None)
    }

    /// Runs an opcode that pushes one value.
    #[inline]
    fn produce(&mut self, opcode: u8) -> Result<Value> {
        Ok(match opcode {
            DUP => self.stack[self.last(1)?],
            GET => self.decimal().and_then(|index| self.recall(index))?,
            BINGET => self
                .stream
                .uint::<1>()
                .and_then(|index| self.recall(index))?,
            LONG_BINGET => self
                .stream
                .uint::<4>()
                .and_then(|index| self.recall(index))?,
            NONE => Value::None,
            NEWTRUE => Value::Bool(true),
            NEWFALSE => Value::Bool(false),
            BININT1 => Value::Int(self.stream.uint::<1>()? as i64),
            BININT2 => Value::Int(self.stream.uint::<2>()? as i64),
            BININT => Value::Int(i32::from_le_bytes(self.stream.array()?).into()),
            BINFLOAT => Value::Float(f64::from_be_bytes(self.stream.array()?)),
            FLOAT => Value::Float(self.decimal()?),
            INT | LONG => self.decimal_integer()?,
            LONG1 => self
                .stream
                .counted::<1>()
                .and_then(|bytes| self.binary_integer(bytes))?,
            LONG4 => self
                .stream
                .counted::<4>()
                .and_then(|bytes| self.binary_integer(bytes))?,
            _ => self
                .produce_object(opcode)
                .and_then(|object| self.add(object))?,
        })
    }

    #[inline]
    fn produce_object(&mut self, opcode: u8) -> Result<Object> {
        Ok(match opcode {
            UNICODE => Object::EscapedText(self.decoded_line(literal::escaped_text)?),
            SHORT_BINUNICODE => Object::Text(self.stream.counted::<1>()?),
            BINUNICODE => Object::Text(self.stream.counted::<4>()?),
            BINUNICODE8 => Object::Text(self.stream.counted::<8>()?),
            STRING => Object::EscapedOldString(self.decoded_line(literal::quoted_string)?),
            SHORT_BINSTRING => Object::OldString(self.stream.counted::<1>()?),
            BINSTRING => Object::OldString(self.stream.counted::<4>()?),
            SHORT_BINBYTES => Object::Bytes(self.stream.counted::<1>()?),
            BINBYTES => Object::Bytes(self.stream.counted::<4>()?),
            BINBYTES8 | BYTEARRAY8 => Object::Bytes(self.stream.counted::<8>()?),
            EMPTY_TUPLE => self.tuple(self.stack.len()),
            TUPLE1 => self.tuple(self.last(1)?),
            TUPLE2 => self.tuple(self.last(2)?),
            TUPLE3 => self.tuple(self.last(3)?),
            TUPLE => self.pop_mark().map(|start| self.tuple(start))?,
            EMPTY_LIST => Object::List(Vec::new()),
            LIST => Object::List(self.pop_to_mark()?),
            EMPTY_DICT => Object::Dict(Vec::new()),
            DICT => Object::Dict(self.pop_mark().and_then(|start| self.pairs(start))?),
            EMPTY_SET => Object::Set(Vec::new()),
            FROZENSET => Object::Set(self.pop_to_mark()?),
            GLOBAL => self.global_from_lines()?,
            STACK_GLOBAL => {
                let name = self.pop_text()?;
                let module = self.pop_text()?;
                self.global(module, name)?
            }
            EXT1 => self.extension(1)?,
            EXT2 => self.extension(2)?,
            EXT4 => self.extension(4)?,
            REDUCE | NEWOBJ => Object::Call(self.pop_call(opcode == NEWOBJ)?),
            NEWOBJ_EX => {
                let keywords = self.pop()?;
                let mut call = self.pop_call(true)?;
                filling(&mut call).keywords = Some(keywords);
                Object::Call(call)
            }
            INST | OBJ => self.old_instance(opcode == INST)?,
            PERSID => {
                let id = Object::Text(self.stream.line()?);
                Object::Persistent(self.add(id)?)
            }
            BINPERSID => Object::Persistent(self.pop()?),
            NEXT_BUFFER => bail!(
                Unsupported,
                "the pickle's buffers were saved out of band, so the file lacks them"
            ),
            _ => bail!(Damaged, "corrupt pickle: unknown opcode {opcode:#04x}"),
        })
    }

    #[cold]
    fn out_of_memory(&self) -> Error {
        error!(Limit, "out of memory after {} objects", self.objects.len())
    }

    #[inline(always)]
    fn add(&mut self, object: Object) -> Result<Value> {
        let id = Id::try_from(self.objects.len())
            .map_err(|_| error!(Limit, "over the limit of 2^32 objects"))?;
        self.objects
            .try_reserve(1)
            .map_err(|_| self.out_of_memory())?;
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

    fn pop_to_mark(&mut self) -> Result<Vec<Value>> {
        let start = self.pop_mark()?;
        Ok(self.stack.split_off(start))
    }

    fn pop_call(&mut self, is_new: bool) -> Result<Call> {
        let malformed = || corrupt("a call is malformed");
        let arguments = self.pop()?.id().ok_or_else(malformed)?;
        let callee = self.pop()?.id().ok_or_else(malformed)?;
        Ok(Call {
            callee,
            arguments,
            is_new,
            filling: None,
        })
    }

    /// Takes the items from `start` on off the stack, for good.
    fn detach(&mut self, start: usize) {
        let objects = self
            .stack
            .drain(start..)
            .filter(|value| value.id().is_some());
        self.detached.extend(objects);
    }

    fn build(&mut self) -> Result<()> {
        let state = self.pop()?;
        let displaced = match self.object_below(self.stack.len()) {
            Some(Object::Call(call)) => filling(call).state.replace(state),
            _ => Some(state),
        };
        self.detached.extend(displaced);
        Ok(())
    }

    /// A global that was registered under a code of `len` bytes.
    fn extension(&mut self, len: u64) -> Result<Object> {
        self.stream.take(len)?;
        Ok(Object::Global("copyreg.extension".into()))
    }

    fn binary_integer(&mut self, bytes: Span) -> Result<Value> {
        match literal::small_integer(self.stream.slice(bytes)) {
            Some(n) => Ok(Value::Int(n)),
            None => self.add(Object::BigInt(bytes)),
        }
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
        let index = index as usize;
        if index >= self.memo.len() {
            self.memo.resize(index + 1, NO_OBJECT);
        }
        self.memo[index] = value.id().unwrap_or(NO_OBJECT);
        if self.memo[index] == NO_OBJECT {
            self.memoized_scalars.insert(index, value);
        }
        Ok(())
    }

    fn recall(&self, index: u64) -> Result<Value> {
        let value = match self.memo.get(index as usize) {
            Some(&NO_OBJECT) | None => self.memoized_scalars.get(&(index as usize)).copied(),
            Some(&id) => Some(Value::Object(id)),
        };
        value.ok_or_else(|| corrupt("a reference points to nothing"))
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
        // Raw bytes follow it, which are no opcodes.
        if joined.ends_with(b"joblib.numpy_pickle.NumpyArrayWrapper") {
            return Err(error!(
                Unsupported,
                "a joblib dump, not PyTorch weights; {}",
                crate::format::sniff::JOBLIB
            ));
        }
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
        self.stack.push(arguments);
        self.pop_call(false).map(Object::Call)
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
