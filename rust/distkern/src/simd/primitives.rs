//! The only code that differs by instruction set.

use fearless_simd::{f32x16, prelude::*};

use super::{LANES, LaneArray};

/// For each byte, a vector with all ones in the lanes of its set bits.
#[repr(align(32))]
struct ByteMasks([[i32; 8]; 256]);

static BYTE_MASKS: ByteMasks = {
    let mut lanes = [[0; 8]; 256];
    let mut entry = 0;
    while entry < 256 * 8 {
        lanes[entry / 8][entry % 8] = -((entry / 8) as i32 >> (entry % 8) & 1);
        entry += 1;
    }
    ByteMasks(lanes)
};

/// Zeroes the lanes of `values` whose bit is clear. Lane k uses bit `vector_index * width + k` of
/// `bits`.
#[inline(always)]
pub(crate) fn mask_lanes<S: Simd, V, const N: usize>(
    simd: S,
    values: V,
    bits: &[u16; N],
    vector_index: usize,
) -> V
where
    V: Bytes<Bytes = S::u8s>,
    S::mask32s: Select<V>,
{
    let width = S::i32s::LEN;
    let zero = S::i32s::splat(simd, 0);
    let bits = bits[vector_index * width / 16 % N] >> (vector_index * width % 16);
    if width == LANES {
        return S::mask32s::from_bitmask(simd, bits.into()).select(values, zero.bitcast());
    }
    // Without mask registers, a table lookup is faster than expanding the bits.
    let lanes = S::i32s::from_slice(simd, &BYTE_MASKS.0[usize::from(bits as u8)][..width]);
    (values.bitcast::<S::i32s>() & lanes).bitcast()
}

/// Transposes the square held by the first `S::f32s::LEN` vectors.
#[inline(always)]
pub(crate) fn transpose_square<S: Simd>(simd: S, mut rows: [S::f32s; LANES]) -> [S::f32s; LANES] {
    let width = S::f32s::LEN;
    // Interleaving whole registers is slow on x86-64, so most steps there stay within lanes.
    #[cfg(target_arch = "x86_64")]
    match simd.level() {
        fearless_simd::Level::Avx512(avx512) => {
            return transform_as_arrays(
                simd,
                rows,
                #[inline(always)]
                |square| transpose_avx512(avx512, square),
            );
        }
        fearless_simd::Level::Avx2(avx2) => {
            return transform_as_arrays(
                simd,
                rows,
                #[inline(always)]
                |square| transpose_avx2(avx2, square),
            );
        }
        _ => {}
    }
    let _ = simd;
    for _ in 0..width.ilog2() {
        let previous = rows;
        for k in 0..width / 2 {
            (rows[2 * k], rows[2 * k + 1]) = previous[k].interleave(previous[k + width / 2]);
        }
    }
    rows
}

/// Transposes a 16 x 16 matrix in blocks of the native width. Row k of the result is written to
/// `output[get_output_index(k)]`.
#[inline(always)]
pub(crate) fn transpose_lane_arrays<'l, S: Simd>(
    simd: S,
    get_row: impl Fn(usize) -> &'l LaneArray<f32>,
    output: &mut [LaneArray<f32>],
    get_output_index: impl Fn(usize) -> usize,
) {
    let width = S::f32s::LEN;
    for first_row in (0..LANES / width).map(|block| block * width) {
        for first_column in (0..LANES / width).map(|block| block * width) {
            let mut square = [S::f32s::splat(simd, 0.0); LANES];
            for k in 0..width {
                square[k] =
                    S::f32s::from_slice(simd, &get_row(first_row + k)[first_column..][..width]);
            }
            let square = transpose_square(simd, square);
            for k in 0..width {
                let row = &mut output[get_output_index(first_column + k)];
                square[k].store_slice(&mut row[first_row..][..width]);
            }
        }
    }
}

/// Range reduction for 2^-t: a finite t >= 0, split exactly into the nearest integer and a
/// `fraction`. Without AVX-512, t is clamped to 125.
#[derive(Clone, Copy)]
pub(super) struct Exp2Reduction<S: Simd> {
    /// The negated integer; without AVX-512, in the low bits of the significand.
    integer: f32x16<S>,
    pub fraction: f32x16<S>,
}

impl<S: Simd> Exp2Reduction<S> {
    #[inline(always)]
    pub fn new(t: f32x16<S>) -> Self {
        const ROUNDING_BIAS: f32 = (3 << 22) as f32;
        #[cfg(target_arch = "x86_64")]
        if let fearless_simd::Level::Avx512(avx512) = t.simd.level() {
            let fraction = f32x16::from_slice(t.simd, &reduce_avx512(avx512, t.into()));
            return Self { integer: fraction - t, fraction };
        }
        let t = t.min(125.0);
        let integer = f32x16::splat(t.simd, ROUNDING_BIAS) - t;
        Self { integer, fraction: t + (integer - ROUNDING_BIAS) }
    }

    /// Multiplies `values`, which must lie in [1/2, 2], by 2^-integer.
    #[inline(always)]
    pub fn scale_values(self, values: f32x16<S>) -> f32x16<S> {
        #[cfg(target_arch = "x86_64")]
        if let fearless_simd::Level::Avx512(avx512) = values.simd.level() {
            let scaled = scale_avx512(avx512, values.into(), self.integer.into());
            return f32x16::from_slice(values.simd, &scaled);
        }
        f32x16::from_bits(values.to_bits() + (self.integer.to_bits() << 23))
    }
}

#[cfg(target_arch = "x86_64")]
fearless_simd::kernel!(
    #[inline(always)]
    fn reduce_avx512(avx512: Avx512, values: [f32; 16]) -> [f32; 16] {
        use std::arch::x86_64::*;
        const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
        bytemuck::cast(_mm512_reduce_ps::<NEAREST>(bytemuck::cast(values)))
    }
);

#[cfg(target_arch = "x86_64")]
fearless_simd::kernel!(
    #[inline(always)]
    fn scale_avx512(avx512: Avx512, values: [f32; 16], exponents: [f32; 16]) -> [f32; 16] {
        use std::arch::x86_64::*;
        bytemuck::cast(_mm512_scalef_ps(bytemuck::cast(values), bytemuck::cast(exponents)))
    }
);

/// Passes `rows` as arrays to `transform`, which cannot name their type. The copies are optimized
/// away.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn transform_as_arrays<S: Simd, const N: usize>(
    simd: S,
    mut rows: [S::f32s; LANES],
    transform: impl Fn([[f32; N]; N]) -> [[f32; N]; N],
) -> [S::f32s; LANES] {
    let mut square = [[0.0; N]; N];
    for k in 0..N {
        rows[k].store_slice(&mut square[k]);
    }
    let square = transform(square);
    for k in 0..N {
        rows[k] = S::f32s::from_slice(simd, &square[k]);
    }
    rows
}

#[cfg(target_arch = "x86_64")]
fearless_simd::kernel!(
    #[inline(always)]
    fn transpose_avx512(avx512: Avx512, square: [[f32; 16]; 16]) -> [[f32; 16]; 16] {
        use std::arch::x86_64::*;
        let mut rows: [__m512; 16] = bytemuck::cast(square);
        for _ in 0..2 {
            let previous = rows;
            for k in 0..8 {
                let (to, from) = (k / 2 * 4 + k % 2 * 2, k / 2 * 4 + k % 2);
                rows[to] = _mm512_unpacklo_ps(previous[from], previous[from + 2]);
                rows[to + 1] = _mm512_unpackhi_ps(previous[from], previous[from + 2]);
            }
        }
        for _ in 0..2 {
            let previous = rows;
            for k in 0..8 {
                let from = k / 4 * 8 + k % 4;
                rows[k] = _mm512_shuffle_f32x4::<0x88>(previous[from], previous[from + 4]);
                rows[k + 8] = _mm512_shuffle_f32x4::<0xdd>(previous[from], previous[from + 4]);
            }
        }
        bytemuck::cast(rows)
    }
);

#[cfg(target_arch = "x86_64")]
fearless_simd::kernel!(
    #[inline(always)]
    fn transpose_avx2(avx2: Avx2, square: [[f32; 8]; 8]) -> [[f32; 8]; 8] {
        use std::arch::x86_64::*;
        let mut rows: [__m256; 8] = bytemuck::cast(square);
        let previous = rows;
        for k in 0..4 {
            rows[k] = _mm256_permute2f128_ps::<0x20>(previous[k], previous[k + 4]);
            rows[k + 4] = _mm256_permute2f128_ps::<0x31>(previous[k], previous[k + 4]);
        }
        for _ in 0..2 {
            let previous = rows;
            for (to, from) in [(0, 0), (2, 1), (4, 4), (6, 5)] {
                rows[to] = _mm256_unpacklo_ps(previous[from], previous[from + 2]);
                rows[to + 1] = _mm256_unpackhi_ps(previous[from], previous[from + 2]);
            }
        }
        bytemuck::cast(rows)
    }
);
