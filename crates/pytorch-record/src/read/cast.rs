//! Conversions between dtypes. They round as torch does, but refuse to lose a value to overflow or
//! truncation.

use std::sync::LazyLock;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16};

use super::raw::simd::{self, vectorized};
use crate::error::{Result, bail};
use crate::tensor::DType;

/// Elements staged at a time between two dtypes without a direct path.
pub const STAGE: usize = 1024;

/// Converts aligned buffers with equally many elements.
pub fn cast(from: DType, source: &[u8], to: DType, out: &mut [u8]) -> Result<()> {
    use DType::{BF16, F16, F32};
    let is_in_range = match (from, to) {
        (BF16, F32) => map(source, out, |bits: u16| ((bits as u32) << 16, true)),
        (F32, BF16) => {
            let is_ordinary = |bits: u32| bits & 0x7fff_ffff < 0x7f7f_8000;
            map(source, out, |bits: u32| {
                (round_finite_to_bf16(bits), is_ordinary(bits))
            })
        }
        (F16, F32) => {
            simd::f16_to_f32(cast_slice(source), cast_slice_mut(out));
            true
        }
        (F32, F16) => {
            simd::f32_to_f16(cast_slice(source), cast_slice_mut(out));
            let halves: &[u16] = cast_slice(out);
            vectorized(|| {
                halves
                    .iter()
                    .fold(0, |largest, bits| largest.max(bits & 0x7fff))
                    < 0x7c00
            })
        }
        (DType::U8, F32) => map(source, out, |code: u8| (f32::from(code), true)),
        (DType::I8, F32) => map(source, out, |code: i8| (f32::from(code), true)),
        (_, F32) if from.is_float8() => {
            let table = float8_table(from);
            map(source, out, |bits: u8| (table[usize::from(bits)], true))
        }
        (_, BF16 | F16) if from.is_float() && from.size() <= 2 => {
            return through_f32(from, source, to, out);
        }
        _ => false,
    };
    // The general path also finds and words what a direct path stumbled on.
    if is_in_range {
        Ok(())
    } else {
        through_widest(from, source, to, out)
    }
}

fn through_f32(from: DType, source: &[u8], to: DType, out: &mut [u8]) -> Result<()> {
    let mut stage = [0f32; STAGE];
    source
        .chunks(STAGE * from.size())
        .zip(out.chunks_mut(STAGE * to.size()))
        .try_for_each(|(source, out)| {
            let stage = cast_slice_mut(&mut stage[..source.len() / from.size()]);
            cast(from, source, DType::F32, stage)?;
            cast(DType::F32, stage, to, out)
        })
}

fn through_widest(from: DType, source: &[u8], to: DType, out: &mut [u8]) -> Result<()> {
    from.check_cast(to)?;
    let (mut floats, mut integers) = ([0f64; STAGE], [0i128; STAGE]);
    for (source, out) in source
        .chunks(STAGE * from.size())
        .zip(out.chunks_mut(STAGE * to.size()))
    {
        let count = source.len() / from.size();
        let (floats, integers) = (&mut floats[..count], &mut integers[..count]);
        if from.is_float() {
            widen(from, source, floats)
        } else {
            widen_integers(from, source, integers)
        }
        if to.is_float() && from.is_float() {
            narrow(floats, to, out)?;
        } else if to.is_float() {
            floats
                .iter_mut()
                .zip(&*integers)
                .for_each(|(float, &integer)| *float = integer as f64);
            narrow(floats, to, out)?;
            widen(to, out, floats);
            if let Some((integer, _)) = integers
                .iter()
                .zip(floats)
                .find(|(integer, float)| **integer != **float as i128)
            {
                bail!(
                    Cast,
                    "the integer {integer} does not fit {to} exactly; use a wider dtype"
                );
            }
        } else {
            for (integer, &float) in integers
                .iter_mut()
                .zip(&*floats)
                .filter(|_| from.is_float())
            {
                *integer = float as i128;
                if *integer as f64 != float {
                    bail!(Cast, "the value {float} does not fit {to}");
                }
            }
            narrow_integers(integers, to, out)?;
        }
    }
    Ok(())
}

/// Each real number as `f64`: two for a complex element, and the bits as an integer for a packed
/// one.
pub fn widen(from: DType, source: &[u8], out: &mut [f64]) {
    let bytes = cast_slice_mut(out);
    match from.component() {
        DType::F64 => map(source, bytes, |x: f64| (x, true)),
        DType::F32 => map(source, bytes, |x: f32| (f64::from(x), true)),
        DType::BF16 => map(source, bytes, |bits: u16| {
            (f64::from(f32::from_bits(u32::from(bits) << 16)), true)
        }),
        DType::F16 => {
            let mut stage = [0f32; STAGE];
            cast_slice::<_, f16>(source)
                .chunks(STAGE)
                .zip(out.chunks_mut(STAGE))
                .all(|(halves, out)| {
                    simd::f16_to_f32(halves, &mut stage[..halves.len()]);
                    map(
                        cast_slice(&stage[..halves.len()]),
                        cast_slice_mut(out),
                        |x: f32| (f64::from(x), true),
                    )
                })
        }
        dtype if dtype.is_float8() => {
            let table = float8_table(dtype);
            map(source, bytes, |bits: u8| {
                (f64::from(table[usize::from(bits)]), true)
            })
        }
        dtype => for_integer_type!(dtype, T => map(source, bytes, |n: T| (n as f64, true))),
    };
}

/// Rounds to one of the four wide float types.
pub fn narrow(values: &[f64], to: DType, out: &mut [u8]) -> Result<()> {
    fn each<T: Pod>(
        values: &[f64],
        out: &mut [u8],
        round: impl Fn(f64) -> T,
        is_infinite: impl Fn(T) -> bool,
    ) -> Option<f64> {
        let convert = |x: f64| (round(x), !is_infinite(round(x)) | x.is_infinite());
        if map(cast_slice(values), out, convert) {
            None
        } else {
            values.iter().copied().find(|&x| !convert(x).1)
        }
    }
    let overflow = match to {
        DType::F32 => each(values, out, |x| x as f32, f32::is_infinite),
        DType::F16 => each(
            values,
            out,
            |x| f16::from_f32(round_to_odd(x)),
            f16::is_infinite,
        ),
        DType::BF16 => each(
            values,
            out,
            |x| bf16::from_bits(round_to_bf16(round_to_odd(x).to_bits())),
            bf16::is_infinite,
        ),
        _ => each(values, out, |x| x, f64::is_infinite),
    };
    match overflow {
        Some(value) => {
            bail!(
                Cast,
                "the value {value:e} is too large for {to} and would turn infinite; use a wider dtype"
            )
        }
        None => Ok(()),
    }
}

pub fn widen_integers(from: DType, source: &[u8], out: &mut [i128]) {
    for_integer_type!(from, T => map(source, cast_slice_mut(out), |n: T| (i128::from(n), true)));
}

fn narrow_integers(values: &[i128], to: DType, out: &mut [u8]) -> Result<()> {
    for_integer_type!(to, T => {
        let range = i128::from(T::MIN)..=if to == DType::Bool { 1 } else { T::MAX.into() };
        if let Some(value) = values.iter().find(|value| !range.contains(value)) {
            bail!(Cast, "the integer {value} does not fit {to}; use a wider dtype");
        }
        map(cast_slice(values), out, |n: i128| (n as T, true));
    });
    Ok(())
}

/// Converts each element, and tells whether all were in range.
#[inline(always)]
fn map<S: Pod, T: Pod>(source: &[u8], out: &mut [u8], convert: impl Fn(S) -> (T, bool)) -> bool {
    let (source, out): (&[S], &mut [T]) = (cast_slice(source), cast_slice_mut(out));
    vectorized(move || {
        // Indexing, unlike iterators, costs no calls in an unoptimised build.
        let (len, mut i, mut misfits) = (out.len(), 0, 0u32);
        let source = &source[..len];
        while i < len {
            let (value, is_in_range) = convert(source[i]);
            out[i] = value;
            misfits |= !is_in_range as u32;
            i += 1;
        }
        misfits == 0
    })
}

#[inline(always)]
fn round_to_bf16(bits: u32) -> u16 {
    if bits & 0x7fff_ffff > 0x7f80_0000 {
        0x7fc0
    } else {
        round_finite_to_bf16(bits)
    }
}

#[inline(always)]
fn round_finite_to_bf16(bits: u32) -> u16 {
    (bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16
}

/// Keeps a sticky last bit, so that rounding the result again equals rounding `x` once.
#[inline(always)]
fn round_to_odd(x: f64) -> f32 {
    let nearest = x as f32;
    if f64::from(nearest) == x || x.is_nan() {
        return nearest;
    }
    f32::from_bits((nearest.to_bits() - u32::from(f64::from(nearest).abs() > x.abs())) | 1)
}

fn float8_table(dtype: DType) -> &'static [f32; 256] {
    use DType::{F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F8E5M3, F8E8M0};
    const FORMATS: [DType; 6] = [F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F8E5M3, F8E8M0];
    static TABLES: LazyLock<[[f32; 256]; 6]> = LazyLock::new(|| {
        FORMATS.map(|format| std::array::from_fn(|bits| decode(format, bits as i32) as f32))
    });

    fn decode(format: DType, bits: i32) -> f64 {
        let unsigned = |bits: i32, mantissa_bits: i32, bias: i32| {
            let (exponent, mantissa) = (bits >> mantissa_bits, bits & ((1 << mantissa_bits) - 1));
            let significand = if exponent == 0 {
                mantissa
            } else {
                mantissa + (1 << mantissa_bits)
            };
            f64::from(significand) * 2f64.powi(exponent.max(1) - bias - mantissa_bits)
        };
        let signed = |mantissa_bits, bias| {
            unsigned(bits & 0x7f, mantissa_bits, bias).copysign(f64::from(0x7f - bits))
        };
        match (format, bits) {
            (F8E5M2, _) => f16::from_bits((bits << 8) as u16).to_f64(),
            (F8E4M3, 0x7f | 0xff) | (F8E4M3Fnuz | F8E5M2Fnuz, 0x80) | (F8E5M3 | F8E8M0, 0xff) => {
                f64::NAN
            }
            (F8E4M3, _) => signed(3, 7),
            (F8E4M3Fnuz, _) => signed(3, 8),
            (F8E5M2Fnuz, _) => signed(2, 16),
            (F8E5M3, _) => unsigned(bits, 3, 15),
            _ => 2f64.powi(bits - 127),
        }
    }
    &TABLES[FORMATS
        .iter()
        .position(|&format| format == dtype)
        .expect("every 8-bit float has a table")]
}

/// Runs `$body` with `$t` as the Rust type that holds a dtype's bits.
macro_rules! for_integer_type {
    ($dtype:expr, $t:ident => $body:expr) => {
        for_integer_type!($dtype, $t, $body; I64 i64, I32 i32, I16 i16, I8 i8, U64 u64, U32 u32, U16 u16, Bits16 u16)
    };
    ($dtype:expr, $t:ident, $body:expr; $($variant:ident $type:ty),*) => {
        match $dtype {
            $(DType::$variant => { type $t = $type; $body })*
            _ => { type $t = u8; $body }
        }
    };
}
use for_integer_type;
