//! Extended precision, extended range, linear algebra, and shared scalar functions.

mod double_double;
mod linalg;
mod scale;

pub(crate) use double_double::{DoubleDouble, sum_compensated, two_sum};
pub(crate) use linalg::{
    compute_centered_norm, compute_symmetric_eigenvalues, dot, dot_gathered, sum_mapped,
};
pub(crate) use scale::{ScaleFactor, get_exponent, power_of_two};

/// The relative error of one `f64` operation: u in the derivations.
pub(crate) const UNIT_ROUNDOFF: f64 = f64::EPSILON / 2.0;
/// The relative error of one `f32` operation, with a 1% margin for products of such errors and for
/// the rounding of a bound itself: v in the derivations.
pub(crate) const F32_ROUNDOFF: f64 = 1.01 * f32::EPSILON as f64 / 2.0;

pub(crate) fn signed_sqrt(value: f64) -> f64 {
    value.abs().sqrt().copysign(value)
}

/// The mean and variance of the cube root of a chi-square over its `df` degrees of freedom, which
/// is nearly normal (Wilson and Hilferty 1931).
pub(crate) fn compute_cube_root_moments(df: f64) -> (f64, f64) {
    let variance = 2.0 / (9.0 * df);
    (1.0 - variance, variance)
}

const GOLDEN_GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

/// The SplitMix64 output function.
pub(crate) fn hash_u64(value: u64) -> u64 {
    let value = value.wrapping_add(GOLDEN_GAMMA);
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

/// Output number `index` of SplitMix64 with seed 0.
pub(crate) fn hash_index(index: usize) -> u64 {
    hash_u64((index as u64).wrapping_mul(GOLDEN_GAMMA))
}

/// An FFT whose length has a larger prime factor is padded to twice that length.
pub(crate) const MAX_FFT_RADIX: usize = 11;

/// Whether no prime factor of `length` exceeds `max_factor`.
pub(crate) fn is_smooth_number(mut length: usize, max_factor: usize) -> bool {
    for factor in 2..=max_factor {
        while length > 1 && length.is_multiple_of(factor) {
            length /= factor;
        }
    }
    length <= 1
}
