//! Rust text with marks for what is decided later: the names of values and whether they are cloned,
//! and numbers that may turn out to be settings. The marks are control characters, which no
//! identifier or escaped literal holds.

use std::fmt::Display;

use crate::graph::Id;

const MOVE: char = '\u{1}';
const BORROW: char = '\u{2}';
const HOLE: char = '\u{3}';
const FIELD: char = '\u{4}';
const END: char = '\u{5}';

#[derive(Clone, Copy)]
pub enum Piece<'a> {
    Text(&'a str),
    /// A value that is consumed, or cloned if it is needed again.
    Move(Id),
    /// A value's bare name.
    Borrow(Id),
    Hole(Hole<'a>),
}

/// A literal that may differ between the modules of one struct.
#[derive(Clone, Copy)]
pub struct Hole<'a> {
    pub of_type: &'a str,
    /// What to call it if it does.
    pub role: &'a str,
    pub literal: &'a str,
}

pub fn moved(id: Id) -> String {
    format!("{MOVE}{}{END}", id.0)
}

pub fn borrowed(id: Id) -> String {
    format!("{BORROW}{}{END}", id.0)
}

pub fn hole(of_type: &str, role: &str, literal: impl Display) -> String {
    format!("{HOLE}{of_type}{FIELD}{role}{FIELD}{literal}{END}")
}

pub fn size_hole(role: &str, size: impl Display) -> String {
    hole("usize", role, size)
}

pub fn float_hole(role: &str, value: f64) -> String {
    hole("f64", role, float(value))
}

pub fn float(value: f64) -> String {
    use std::f64::consts::*;
    // Clippy asks for these by name.
    const NAMED: [(f64, &str); 12] = [
        (PI, "PI"),
        (TAU, "TAU"),
        (E, "E"),
        (SQRT_2, "SQRT_2"),
        (FRAC_1_SQRT_2, "FRAC_1_SQRT_2"),
        (LN_2, "LN_2"),
        (LN_10, "LN_10"),
        (LOG2_E, "LOG2_E"),
        (FRAC_PI_2, "FRAC_PI_2"),
        (FRAC_PI_4, "FRAC_PI_4"),
        (FRAC_1_PI, "FRAC_1_PI"),
        (FRAC_2_PI, "FRAC_2_PI"),
    ];
    let (sign, size) = (if value < 0.0 { "-" } else { "" }, value.abs());
    match NAMED.iter().find(|(known, _)| (known - size).abs() < 1e-12) {
        Some((_, name)) => format!("{sign}std::f64::consts::{name}"),
        None if value.is_nan() => "f64::NAN".into(),
        None if value == f64::NEG_INFINITY => "f64::NEG_INFINITY".into(),
        None if value == f64::INFINITY => "f64::INFINITY".into(),
        None if size >= f64::from(f32::MAX) => format!(
            "f64::from(f32::{})",
            if value < 0.0 { "MIN" } else { "MAX" }
        ),
        None if size > 0.0 && size < f64::from(f32::MIN_POSITIVE) => {
            format!("{sign}f64::from(f32::MIN_POSITIVE)")
        }
        None => format!("{value:?}"),
    }
}

pub fn list(items: impl IntoIterator<Item: Display>) -> String {
    items
        .into_iter()
        .map(|item| item.to_string())
        .collect::<Vec<_>>()
        .join(", ")
}

/// One item stands alone.
pub fn tuple(items: Vec<String>) -> String {
    if items.len() == 1 {
        list(items)
    } else {
        format!("({})", list(items))
    }
}

pub fn pieces(mut code: &str) -> impl Iterator<Item = Piece<'_>> {
    std::iter::from_fn(move || {
        let first = code.chars().next()?;
        if ![MOVE, BORROW, HOLE].contains(&first) {
            let text;
            (text, code) = code.split_at(code.find([MOVE, BORROW, HOLE]).unwrap_or(code.len()));
            return Some(Piece::Text(text));
        }
        let inside;
        (inside, code) = code[1..].split_once(END)?;
        let mut fields = inside.split(FIELD);
        Some(match first {
            MOVE => Piece::Move(Id(inside.parse().ok()?)),
            BORROW => Piece::Borrow(Id(inside.parse().ok()?)),
            _ => Piece::Hole(Hole {
                of_type: fields.next()?,
                role: fields.next()?,
                literal: fields.next()?,
            }),
        })
    })
}

pub fn uses(code: &str) -> impl Iterator<Item = Id> {
    pieces(code).filter_map(|piece| match piece {
        Piece::Move(id) | Piece::Borrow(id) => Some(id),
        _ => None,
    })
}

pub fn holes(code: &str) -> impl Iterator<Item = Hole<'_>> {
    pieces(code).filter_map(|piece| match piece {
        Piece::Hole(hole) => Some(hole),
        _ => None,
    })
}

/// Rebuilds the code, with what `replacement` gives for a piece in place of that piece.
pub fn rewrite(code: &str, mut replacement: impl FnMut(Piece<'_>) -> Option<String>) -> String {
    let spell = |piece| match piece {
        Piece::Text(text) => text.to_owned(),
        Piece::Move(id) => moved(id),
        Piece::Borrow(id) => borrowed(id),
        Piece::Hole(Hole {
            of_type,
            role,
            literal,
        }) => hole(of_type, role, literal),
    };
    pieces(code)
        .map(|piece| replacement(piece).unwrap_or_else(|| spell(piece)))
        .collect()
}

pub fn with_literals(code: &str) -> String {
    rewrite(code, |piece| match piece {
        Piece::Hole(hole) => Some(hole.literal.into()),
        _ => None,
    })
}

/// How loosely an expression is bound at its top level.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Binding {
    Atom,
    Unary,
    Cast,
    Product,
    Sum,
    Logic,
}

fn binding(code: &str) -> Binding {
    let mut loosest = if code.starts_with(['-', '!']) {
        Binding::Unary
    } else {
        Binding::Atom
    };
    let mut depth = 0;
    for (at, c) in code.char_indices() {
        depth += i32::from("([{".contains(c)) - i32::from(")]}".contains(c));
        let operator = code[at..]
            .strip_prefix(' ')
            .filter(|_| depth == 0)
            .and_then(|rest| rest.split(' ').next());
        let here = match operator {
            Some("as") => Binding::Cast,
            Some("*" | "/" | "%") => Binding::Product,
            Some("+" | "-") => Binding::Sum,
            Some("&" | "|" | "^") => Binding::Logic,
            _ => Binding::Atom,
        };
        loosest = if here > loosest { here } else { loosest };
    }
    loosest
}

/// `inner`, in brackets if it needs them between these two texts.
pub fn between(before: &str, inner: &str, after: &str) -> String {
    let allowed_after = match after {
        _ if after.starts_with(['.', '[']) => Binding::Atom,
        _ if after.starts_with(" as ") => Binding::Cast,
        _ if [" * ", " / ", " % "]
            .iter()
            .any(|operator| after.starts_with(operator)) =>
        {
            Binding::Product
        }
        _ if [" + ", " - "]
            .iter()
            .any(|operator| after.starts_with(operator)) =>
        {
            Binding::Sum
        }
        _ if [" & ", " | ", " ^ "]
            .iter()
            .any(|operator| after.starts_with(operator)) =>
        {
            Binding::Cast
        }
        _ => Binding::Logic,
    };
    let allowed_before = match before {
        _ if before.ends_with(['-', '!', '&']) => Binding::Atom,
        _ if [" * ", " / ", " % ", " & ", " | ", " ^ "]
            .iter()
            .any(|operator| before.ends_with(operator)) =>
        {
            Binding::Cast
        }
        _ if [" + ", " - "]
            .iter()
            .any(|operator| before.ends_with(operator)) =>
        {
            Binding::Product
        }
        _ => Binding::Logic,
    };
    let binding = binding(inner);
    if binding <= allowed_after && binding <= allowed_before {
        inner.into()
    } else {
        format!("({inner})")
    }
}

/// `code`, ready for a method call.
pub fn receiver(code: &str) -> String {
    between("", code, ".")
}

pub fn binary(left: &str, operator: &str, right: &str) -> String {
    let operator = format!(" {operator} ");
    [
        between("", left, &operator),
        operator.clone(),
        between(&operator, right, ""),
    ]
    .concat()
}

/// A string literal, which is raw where that spares a pattern its doubled backslashes.
pub fn literal(text: &str) -> String {
    let can_be_raw = text.chars().all(|c| c.is_ascii_graphic() && c != '"');
    if can_be_raw && text.contains('\\') {
        format!("r\"{text}\"")
    } else {
        format!("{text:?}")
    }
}
