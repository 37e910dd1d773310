//! Vector instructions, chosen at run time. Other processors take the portable paths of the
//! callers.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use half::f16;
use half::slice::HalfFloatSliceExt;

#[cfg(target_arch = "x86_64")]
fn has_wide_vectors() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
}

/// Runs a loop compiled for the widest vectors at hand. `work` and what it calls must be inlined
/// for that.
#[inline]
pub fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if has_wide_vectors() {
        #[target_feature(enable = "avx2,f16c")]
        fn wide<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the processor has both features.
        return unsafe { wide(work) };
    }
    work()
}

pub fn f16_to_f32(source: &[f16], out: &mut [f32]) {
    #[cfg(target_arch = "x86_64")]
    let (source, out) = by_eights(source, out, |eight| {
        // SAFETY: `by_eights` calls this only on a processor with F16C.
        bytemuck::cast(unsafe { _mm256_cvtph_ps(bytemuck::cast(eight)) })
    });
    source.convert_to_f32_slice(out);
}

pub fn f32_to_f16(source: &[f32], out: &mut [f16]) {
    #[cfg(target_arch = "x86_64")]
    let (source, out) = by_eights(source, out, |eight| {
        // SAFETY: `by_eights` calls this only on a processor with F16C.
        bytemuck::cast(unsafe {
            _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(bytemuck::cast(eight))
        })
    });
    out.convert_from_f32_slice(source);
}

/// Only a code's low four bits count.
pub fn look_up(codes: &[u8], table: &[f32; 16], out: &mut [f32]) {
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    fn wide(codes: &[[u8; 8]], [low, high]: [__m256; 2], out: &mut [[f32; 8]]) {
        for (values, &eight) in out.iter_mut().zip(codes) {
            let codes = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(i64::from_le_bytes(eight)));
            let is_high = _mm256_castsi256_ps(_mm256_slli_epi32::<28>(codes));
            let [from_low, from_high] = [
                _mm256_permutevar8x32_ps(low, codes),
                _mm256_permutevar8x32_ps(high, codes),
            ];
            *values = bytemuck::cast(_mm256_blendv_ps(from_low, from_high, is_high));
        }
    }
    #[cfg(target_arch = "x86_64")]
    let (codes, out) = if has_wide_vectors() {
        let ((groups, codes), (outs, out)) = (codes.as_chunks(), out.as_chunks_mut());
        // SAFETY: the processor has AVX2.
        unsafe { wide(groups, bytemuck::cast(*table), outs) };
        (codes, out)
    } else {
        (codes, out)
    };
    for (value, code) in out.iter_mut().zip(codes) {
        *value = table[usize::from(code & 15)];
    }
}

/// Converts whole groups of eight if the processor has wide vectors, and returns what is left.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn by_eights<'a, S: Copy, T>(
    source: &'a [S],
    out: &'a mut [T],
    convert: impl Fn([S; 8]) -> [T; 8],
) -> (&'a [S], &'a mut [T]) {
    if !has_wide_vectors() {
        return (source, out);
    }
    let ((groups, source), (outs, out)) = (source.as_chunks(), out.as_chunks_mut());
    vectorized(|| {
        outs.iter_mut()
            .zip(groups)
            .for_each(|(out, group)| *out = convert(*group))
    });
    (source, out)
}

/// The side of the square that [`transpose_tile`] moves.
pub const fn tile_side(width: usize) -> usize {
    if cfg!(target_arch = "x86_64") {
        16 / width
    } else {
        4
    }
}

/// Transposes a square. `source_rows` has each row's start in elements; `out_stride` counts bytes.
///
/// # Safety
///
/// [`tile_side`] starts must be readable, and rows of as many elements must be readable from `source`
/// and writable from `out`.
#[inline(always)]
pub unsafe fn transpose_tile<const WIDTH: usize>(
    source: *const u8,
    source_rows: *const usize,
    out: *mut u8,
    out_stride: usize,
) {
    let side = tile_side(WIDTH);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE2 is part of x86-64, and each row is the 16 bytes that the caller vouches for.
    unsafe {
        let mut rows = [_mm_setzero_si128(); 16];
        for (i, row) in rows[..side].iter_mut().enumerate() {
            *row = _mm_loadu_si128(source.add(*source_rows.add(i) * WIDTH).cast());
        }
        // Interleaving the two halves log2(side) times transposes.
        for _ in 0..side.ilog2() {
            let before = rows;
            for i in 0..side / 2 {
                let (a, b) = (before[i], before[i + side / 2]);
                (rows[2 * i], rows[2 * i + 1]) = match WIDTH {
                    1 => (_mm_unpacklo_epi8(a, b), _mm_unpackhi_epi8(a, b)),
                    2 => (_mm_unpacklo_epi16(a, b), _mm_unpackhi_epi16(a, b)),
                    4 => (_mm_unpacklo_epi32(a, b), _mm_unpackhi_epi32(a, b)),
                    _ => (_mm_unpacklo_epi64(a, b), _mm_unpackhi_epi64(a, b)),
                };
            }
        }
        for (i, row) in rows[..side].iter().enumerate() {
            _mm_storeu_si128(out.add(i * out_stride).cast(), *row);
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    for column in 0..side {
        for row in 0..side {
            // SAFETY: both indices are below the side.
            unsafe {
                let element = source.add((*source_rows.add(row) + column) * WIDTH);
                element.copy_to_nonoverlapping(out.add(column * out_stride + row * WIDTH), WIDTH);
            }
        }
    }
}

/// Copies bytes, writing whole cache lines without reading them into the cache first.
///
/// # Safety
///
/// As for `copy_nonoverlapping`. [`end_streams`] must run on this thread before anything touches
/// the output.
#[inline(always)]
pub unsafe fn stream(source: *const u8, out: *mut u8, len: usize) {
    let streamed = if cfg!(target_arch = "x86_64") && out.addr().is_multiple_of(64) {
        len / 64 * 64
    } else {
        0
    };
    #[cfg(target_arch = "x86_64")]
    for offset in (0..streamed).step_by(16) {
        // SAFETY: the 16 bytes are within `len`, and aligned in the output.
        unsafe {
            _mm_stream_si128(
                out.add(offset).cast(),
                _mm_loadu_si128(source.add(offset).cast()),
            )
        }
    }
    if streamed < len {
        // SAFETY: the caller vouches for both ranges.
        unsafe {
            source
                .add(streamed)
                .copy_to_nonoverlapping(out.add(streamed), len - streamed)
        }
    }
}

pub fn end_streams() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64.
    unsafe {
        _mm_sfence()
    }
}
