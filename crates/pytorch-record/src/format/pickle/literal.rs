//! The spellings of numbers and strings in protocols 0 and 1.

/// A little-endian two's complement integer, if it fits 64 bits.
pub fn small_integer(bytes: &[u8]) -> Option<i64> {
    let sign = if bytes.last().is_some_and(|&byte| byte >= 0x80) {
        0xff
    } else {
        0
    };
    let mut wide = [sign; 16];
    wide.get_mut(..bytes.len())?.copy_from_slice(bytes);
    i128::from_le_bytes(wide).try_into().ok()
}

pub fn parse<T: std::str::FromStr>(digits: &[u8]) -> Option<T> {
    std::str::from_utf8(digits).ok()?.trim().parse().ok()
}

/// The bytes of a quoted Python 2 string literal.
pub fn quoted_string(literal: &[u8]) -> Option<Vec<u8>> {
    let [quote @ (b'\'' | b'"'), body @ .., end] = literal else {
        return None;
    };
    let (mut rest, mut bytes) = (body, Vec::with_capacity(body.len()));
    loop {
        let (byte, tail) = match rest {
            [] => return (quote == end).then_some(bytes),
            [b'\\', b'x', tail @ ..] => (hex(tail.get(..2)?)? as u8, &tail[2..]),
            [b'\\', b'n', tail @ ..] => (b'\n', tail),
            [b'\\', b'r', tail @ ..] => (b'\r', tail),
            [b'\\', b't', tail @ ..] => (b'\t', tail),
            [b'\\', byte @ (b'\\' | b'\'' | b'"'), tail @ ..] | [byte, tail @ ..] => (*byte, tail),
        };
        bytes.push(byte);
        rest = tail;
    }
}

/// Python's `raw-unicode-escape`, as UTF-8.
pub fn escaped_text(mut rest: &[u8]) -> Option<Vec<u8>> {
    let mut text = String::with_capacity(rest.len());
    loop {
        let (code, tail) = match rest {
            [] => return Some(text.into_bytes()),
            [b'\\', b'u', tail @ ..] => (hex(tail.get(..4)?)?, &tail[4..]),
            [b'\\', b'U', tail @ ..] => (hex(tail.get(..8)?)?, &tail[8..]),
            [byte, tail @ ..] => (u32::from(*byte), tail),
        };
        text.push(char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER));
        rest = tail;
    }
}

fn hex(digits: &[u8]) -> Option<u32> {
    u32::from_str_radix(std::str::from_utf8(digits).ok()?, 16).ok()
}
