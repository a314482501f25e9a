//! Double-double arithmetic (Dekker 1971): about 106 bits.

use std::iter::Sum;
use std::ops::{Add, AddAssign, Div, Mul, Neg, Sub};

/// Knuth's TwoSum: the rounded sum and its exact rounding error, for scalars or vectors.
#[inline(always)]
pub(crate) fn two_sum<T: Copy + Add<Output = T> + Sub<Output = T>>(a: T, b: T) -> (T, T) {
    let sum = a + b;
    let rounded_b = sum - a;
    (sum, (a - (sum - rounded_b)) + (b - rounded_b))
}

#[inline(always)]
pub(crate) fn sum_compensated(terms: impl IntoIterator<Item = f64>) -> DoubleDouble {
    let (mut high, mut low) = (0.0, 0.0);
    for term in terms {
        let (sum, error) = two_sum(high, term);
        (high, low) = (sum, low + error);
    }
    DoubleDouble::from_sum(high, low)
}

/// An unevaluated sum of a high part and a low part below its rounding error, so the derived
/// lexicographic order is the numeric order.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub(crate) struct DoubleDouble(f64, f64);

impl DoubleDouble {
    #[inline(always)]
    pub fn from_sum(a: f64, b: f64) -> Self {
        let (high, low) = two_sum(a, b);
        Self(high, low)
    }

    #[inline(always)]
    pub fn to_f64(self) -> f64 {
        self.0
    }

    /// Exact, provided that `factor` is a power of two.
    #[inline(always)]
    pub fn mul_power_of_two(self, factor: f64) -> Self {
        Self(self.0 * factor, self.1 * factor)
    }
}

impl From<f64> for DoubleDouble {
    #[inline(always)]
    fn from(value: f64) -> Self {
        Self(value, 0.0)
    }
}

impl<T: Into<DoubleDouble>> Add<T> for DoubleDouble {
    type Output = Self;
    #[inline(always)]
    fn add(self, other: T) -> Self {
        let other = other.into();
        let (high, error) = two_sum(self.0, other.0);
        Self::from_sum(high, error + (self.1 + other.1))
    }
}

impl<T: Into<DoubleDouble>> AddAssign<T> for DoubleDouble {
    #[inline(always)]
    fn add_assign(&mut self, other: T) {
        *self = *self + other;
    }
}

impl Neg for DoubleDouble {
    type Output = Self;
    #[inline(always)]
    fn neg(self) -> Self {
        Self(-self.0, -self.1)
    }
}

impl<T: Into<DoubleDouble>> Sub<T> for DoubleDouble {
    type Output = Self;
    #[inline(always)]
    fn sub(self, other: T) -> Self {
        self.add(other.into().neg())
    }
}

impl<T: Into<DoubleDouble>> Mul<T> for DoubleDouble {
    type Output = Self;
    #[inline(always)]
    fn mul(self, other: T) -> Self {
        let other = other.into();
        let high = self.0 * other.0;
        Self::from_sum(high, self.0.mul_add(other.0, -high) + (self.0 * other.1 + self.1 * other.0))
    }
}

impl<T: Into<DoubleDouble>> Div<T> for DoubleDouble {
    type Output = Self;
    fn div(self, other: T) -> Self {
        let other = other.into();
        let quotient = self.0 / other.0;
        Self::from_sum(quotient, (self - other * quotient).0 / other.0)
    }
}

impl Sum for DoubleDouble {
    fn sum<I: Iterator<Item = Self>>(terms: I) -> Self {
        terms.fold(Self::default(), Add::add)
    }
}
