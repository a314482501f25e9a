//! Vectorized exponentials and powers, accurate to a few units in the last place. Each is a long
//! dependency chain, so the `f64` versions interleave the two halves of their argument.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

use fearless_simd::{f32x16, f64x8, prelude::*, u64x8};

use super::lanes::F64x16;
use super::primitives::Exp2Reduction;

/// Adding this rounds to an integer, which is then in the low bits of the significand.
pub(crate) const ROUNDING_BIAS: f64 = (3u64 << 51) as f64;
/// ln 2 split so that multiples of the first part are exact.
const LN_2_HIGH: f64 = f64::from_bits(LN_2.to_bits() & !0xffff_ffff);
const LN_2_LOW: f64 = (LN_2 - LN_2_HIGH) + 2.319_046_813_846_299_6e-17;

/// 1/2!, 1/3!, ...: enough of the series for |r| <= ln(2) / 2.
const INVERSE_FACTORIALS: [f64; 12] = {
    let mut terms = [0.0; 12];
    let mut factorial = 1.0;
    let mut k = 0;
    while k < terms.len() {
        factorial *= (k + 2) as f64;
        terms[k] = 1.0 / factorial;
        k += 1;
    }
    terms
};

/// 2/3, 2/5, ...: after its first term, the series of ln((1 + s) / (1 - s)) / s in s^2.
const ODD_RECIPROCALS: [f64; 12] = {
    let mut terms = [0.0; 12];
    let mut k = 0;
    while k < terms.len() {
        terms[k] = 2.0 / (2 * k + 3) as f64;
        k += 1;
    }
    terms
};

/// `(s, q)` with exp(x) = s (1 + q) and s a power of two, for x <= 0. Keeping them apart gives
/// exp(x) - 1 = s q + (s - 1) without cancellation. Below the normal range s is 0.
#[inline(always)]
pub(crate) fn compute_exp_parts<S: Simd>(simd: S, x: F64x16<S>) -> (F64x16<S>, F64x16<S>) {
    let x = x.max(F64x16::splat(simd, -1023.0 * LN_2));
    let integer = mul_add_scalar(x, LOG2_E, F64x16::splat(simd, ROUNDING_BIAS)) - ROUNDING_BIAS;
    let reduced = mul_add_scalar(integer, -LN_2_LOW, mul_add_scalar(integer, -LN_2_HIGH, x));
    (power_of_two(integer), exp_m1_reduced(simd, reduced))
}

/// x^exponent for 0 <= x <= 1 and 0 < exponent < 2.
#[inline(always)]
pub(crate) fn compute_power<S: Simd>(simd: S, x: F64x16<S>, exponent: f64) -> F64x16<S> {
    let (low, high) = (split_exponent(x.0), split_exponent(x.1));
    let (k, m) = (F64x16(low.0, high.0), F64x16(low.1, high.1));
    let s = (m - 1.0) / (m + 1.0);
    let series =
        evaluate_polynomial(simd, s * s, &ODD_RECIPROCALS).mul_add(s * s, F64x16::splat(simd, 2.0));
    let log2_m = series * s * LOG2_E;

    // k times the leading bits of the exponent is exact, so a large k costs no accuracy.
    let leading = f64::from_bits(exponent.to_bits() & !0xfff);
    let (coarse, fine) = (k * leading, mul_add_scalar(k, exponent - leading, log2_m * exponent));
    let integer = (coarse + fine + ROUNDING_BIAS) - ROUNDING_BIAS;
    let q = exp_m1_reduced(simd, (coarse - integer + fine) * LN_2);
    let scale = power_of_two(integer.max(F64x16::splat(simd, -1023.0)));
    let F64x16(low, high) = q.mul_add(scale, scale);
    F64x16(x.0.simd_gt(0.0).select(low, x.0), x.1.simd_gt(0.0).select(high, x.1))
}

/// `(k, m)` with x = 2^k m, and m within a factor sqrt(2) of 1.
#[inline(always)]
fn split_exponent<S: Simd>(x: f64x8<S>) -> (f64x8<S>, f64x8<S>) {
    // Scaling by 2^64 makes subnormal values normal.
    let bits = (x * (1u128 << 64) as f64).to_bits();
    let biased: u64x8<S> = (bits + (1f64.to_bits() - FRAC_1_SQRT_2.to_bits())) >> 52;
    let k = f64x8::from_bits(biased + ROUNDING_BIAS.to_bits()) - (ROUNDING_BIAS + 1023.0 + 64.0);
    (k, f64x8::from_bits(bits + 1f64.to_bits() - (biased << 52)))
}

#[inline(always)]
fn mul_add_scalar<S: Simd>(x: F64x16<S>, factor: f64, term: F64x16<S>) -> F64x16<S> {
    F64x16(x.0.mul_add(factor, term.0), x.1.mul_add(factor, term.1))
}

#[inline(always)]
fn power_of_two<S: Simd>(integer: F64x16<S>) -> F64x16<S> {
    let F64x16(low, high) = integer + (ROUNDING_BIAS + 1023.0);
    F64x16(f64x8::from_bits(low.to_bits() << 52), f64x8::from_bits(high.to_bits() << 52))
}

#[inline(always)]
fn exp_m1_reduced<S: Simd>(simd: S, r: F64x16<S>) -> F64x16<S> {
    evaluate_polynomial(simd, r, &INVERSE_FACTORIALS).mul_add(r * r, r)
}

/// Estrin's scheme, whose chain of dependent operations is a third as long as Horner's.
#[inline(always)]
fn evaluate_polynomial<S: Simd>(simd: S, x: F64x16<S>, coefficients: &[f64; 12]) -> F64x16<S> {
    let square = x * x;
    let mut cubics = [x; 3];
    for (cubic, &[a, b, c, d]) in cubics.iter_mut().zip(coefficients.as_chunks().0) {
        let low = mul_add_scalar(x, b, F64x16::splat(simd, a));
        *cubic = mul_add_scalar(x, d, F64x16::splat(simd, c)).mul_add(square, low);
    }
    let fourth = square * square;
    cubics[2].mul_add(fourth, cubics[1]).mul_add(fourth, cubics[0])
}

/// The minimax polynomial for (2^-r - 1) / r on |r| <= 1/2, in the relative error of 2^-r.
#[expect(clippy::approx_constant, reason = "the fit moves it off ln 2")]
const EXP2_COEFFICIENTS: [f32; 5] =
    [-0.693_147, 0.240_222_47, -0.055_507_11, 0.009_671_291, -0.001_326_952_1];

/// A bound on the relative error of [`exp2_neg`] in `f32` roundoffs u, fused or not.
///
/// The reduction and the scaling are exact, and the fit has error 1.6 u. The series lies in
/// [0.58, 0.83], and Horner's rule adds an error of 0.8 u, or 0.4 u after the product with r, whose
/// rounding adds 0.25 u. That is 0.92 u of a result of 0.707 or more. The last sum adds u.
pub(crate) const EXP2_NEG_ROUNDOFFS: f64 = 3.6;

/// 2^-t for a finite `t` >= 0. For `t` > 125 the result is only guaranteed to lie in [0, 2^-124].
#[inline(always)]
pub(crate) fn exp2_neg<S: Simd>(t: f32x16<S>) -> f32x16<S> {
    let reduction = Exp2Reduction::new(t);
    reduction
        .scale_values(evaluate_exp2_series(reduction.fraction).mul_add(reduction.fraction, 1.0))
}

/// 2^-t - `offset`, without cancellation for a small `t` if `offset` is 1.
#[inline(always)]
pub(crate) fn exp2_neg_minus<S: Simd>(t: f32x16<S>, offset: f32) -> f32x16<S> {
    let reduction = Exp2Reduction::new(t);
    let scale = reduction.scale_values(f32x16::splat(t.simd, 1.0));
    (evaluate_exp2_series(reduction.fraction) * reduction.fraction).mul_add(scale, scale - offset)
}

#[inline(always)]
fn evaluate_exp2_series<S: Simd>(r: f32x16<S>) -> f32x16<S> {
    let mut sum = r.mul_add(EXP2_COEFFICIENTS[4], EXP2_COEFFICIENTS[3]);
    for k in (0..3).rev() {
        sum = sum.mul_add(r, EXP2_COEFFICIENTS[k]);
    }
    sum
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::numeric::F32_ROUNDOFF;
    use crate::simd::{InstructionSet, vectorized};

    #[test]
    fn exp_and_power_match_std() {
        let is_close = |actual: f64, expected: f64| {
            (actual - expected).abs() <= 3.0 * f64::EPSILON * expected.abs()
        };
        for level in InstructionSet::available().filter_map(InstructionSet::detect_level) {
            for step in 0..4000 {
                let x = 700.0 * 0.99f64.powi(step);
                let (s, q) = vectorized!(level, simd => {
                    let (s, q) = compute_exp_parts(simd, F64x16::splat(simd, -x));
                    (s.0[0], q.1[0])
                });
                assert!(is_close(s * q + s, (-x).exp()), "exp(-{x})");
                assert!(is_close(s * q + (s - 1.0), (-x).exp_m1()), "expm1(-{x})");
                for exponent in [0.013, 0.5, 1.3, 1.999] {
                    let x = if step == 3999 { 0.0 } else { 0.93f64.powi(step) };
                    let actual = vectorized!(level, simd => compute_power(simd, F64x16::splat(simd, x), exponent).1[0]);
                    assert!(is_close(actual, x.powf(exponent)), "{x}^{exponent}");
                }
            }
        }
    }

    #[test]
    fn exp2_neg_error_is_within_bound() {
        for level in InstructionSet::available().filter_map(InstructionSet::detect_level) {
            let evaluate = |t| vectorized!(level, simd => exp2_neg(f32x16::splat(simd, t))[0]);
            for bits in (1e-9f32.to_bits()..=125f32.to_bits()).step_by(997).chain([0]) {
                let t = f32::from_bits(bits);
                let error = (f64::from(evaluate(t)) * f64::from(t).exp2() - 1.0).abs();
                assert!(error <= EXP2_NEG_ROUNDOFFS * F32_ROUNDOFF, "2^-{t} on {level:?}");
            }
            for t in [125.3, 126.5, 140.0, 300.0, 1e7, 3e9, f32::MAX] {
                let actual = evaluate(t);
                assert!((0.0..=4.0 * f32::MIN_POSITIVE).contains(&actual), "2^-{t} on {level:?}");
            }
        }
    }
}
