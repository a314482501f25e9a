//! Scale factors that may lie far outside the range of `f64`.

use std::ops::Mul;

/// The k with 2^(k-1) <= |value| < 2^k; 0 for 0.
pub(crate) fn get_exponent(value: f64) -> i32 {
    libm::frexp(value).1
}

/// 2^exponent, with `exponent` clamped to the normal range.
pub(crate) fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent.clamp(-1022, 1023) + 1023) as u64) << 52)
}

/// The positive factor `fraction` x 2^`exponent`. Computations use values near 1 and only reported
/// values are scaled back, so only those can overflow.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ScaleFactor {
    fraction: f64,
    exponent: i32,
}

impl ScaleFactor {
    pub const ONE: Self = Self::from_exponent(0);

    pub const fn from_exponent(exponent: i32) -> Self {
        Self { fraction: 1.0, exponent }
    }

    pub fn from_f64(value: f64) -> Self {
        let (fraction, exponent) = libm::frexp(value);
        Self { fraction, exponent }
    }

    pub fn get_exponent(self) -> i32 {
        self.exponent + get_exponent(self.fraction)
    }

    pub fn recip(self) -> Self {
        Self { fraction: self.fraction.recip(), exponent: -self.exponent }
    }

    pub fn powf(self, power: f64) -> Self {
        let exponent = f64::from(self.exponent);
        let integer = (exponent * power).round();
        let fraction = self.fraction.powf(power) * exponent.mul_add(power, -integer).exp2();
        Self { fraction, exponent: integer as i32 }
    }

    pub fn scale_value(self, value: f64) -> f64 {
        match self.exponent {
            -1022..=1023 => value * self.fraction * power_of_two(self.exponent),
            _ => libm::scalbn(value * self.fraction, self.exponent),
        }
    }

    /// Three finite factors whose product is `self`, for scaling many values.
    pub fn split_factors(self) -> [f64; 3] {
        let first = self.exponent.clamp(-900, 900);
        let second = (self.exponent - first).clamp(-900, 900);
        let third = (self.exponent - first - second).clamp(-900, 900);
        [power_of_two(third), power_of_two(second), power_of_two(first) * self.fraction]
    }
}

impl Mul for ScaleFactor {
    type Output = Self;
    fn mul(self, other: Self) -> Self {
        let product = Self::from_f64(self.fraction * other.fraction);
        Self { exponent: product.exponent + self.exponent + other.exponent, ..product }
    }
}
