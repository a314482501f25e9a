//! Arithmetic on sixteen `f64` lanes.

use std::ops::{Add, Div, Mul, Sub};

use fearless_simd::{f32x16, f64x8, prelude::*};

use crate::numeric::{DoubleDouble, two_sum};

/// The number of lanes. Matrices are computed, stored and read in units of this many entries.
pub(crate) const LANES: usize = 16;

/// One column's entries for the sixteen rows of a row panel.
pub(crate) type LaneArray<T = f64> = [T; LANES];

/// A [`LaneArray`] in registers. The width is fixed so that sums round identically on every
/// instruction set.
#[derive(Clone, Copy)]
pub(crate) struct F64x16<S: Simd>(pub f64x8<S>, pub f64x8<S>);

impl<S: Simd> F64x16<S> {
    #[inline(always)]
    pub fn splat(simd: S, value: f64) -> Self {
        Self(f64x8::splat(simd, value), f64x8::splat(simd, value))
    }

    #[inline(always)]
    pub fn load(simd: S, values: &LaneArray) -> Self {
        Self(f64x8::from_slice(simd, &values[..8]), f64x8::from_slice(simd, &values[8..]))
    }

    /// Loads `values[start..start + LANES]`.
    #[inline(always)]
    pub fn load_at(simd: S, values: &[f64], start: usize) -> Self {
        let lanes = &values[start..start + LANES];
        Self(f64x8::from_slice(simd, &lanes[..8]), f64x8::from_slice(simd, &lanes[8..]))
    }

    #[inline(always)]
    pub fn to_array(self) -> LaneArray {
        let mut values = [0.0; LANES];
        self.0.store_slice(&mut values[..8]);
        self.1.store_slice(&mut values[8..]);
        values
    }

    #[inline(always)]
    pub fn from_f32(values: f32x16<S>) -> Self {
        let (low, high) = values.widen();
        Self(low, high)
    }

    #[inline(always)]
    pub fn to_f32(self) -> f32x16<S> {
        self.0.narrow(self.1)
    }

    #[inline(always)]
    pub fn mul_add(self, factor: Self, term: Self) -> Self {
        Self(self.0.mul_add(factor.0, term.0), self.1.mul_add(factor.1, term.1))
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        Self(self.0.abs(), self.1.abs())
    }

    #[inline(always)]
    pub fn sqrt(self) -> Self {
        Self(self.0.sqrt(), self.1.sqrt())
    }

    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        Self(self.0.max(other.0), self.1.max(other.1))
    }

    #[inline(always)]
    pub fn min(self, other: Self) -> Self {
        Self(self.0.min(other.0), self.1.min(other.1))
    }

    /// A bitmask of the lanes that are less than `limit`.
    #[inline(always)]
    pub fn mask_less_than(self, limit: f64) -> u32 {
        (self.0.simd_lt(limit).to_bitmask() | self.1.simd_lt(limit).to_bitmask() << 8) as u32
    }

    #[inline(always)]
    pub fn reduce_sum(self) -> f64 {
        (self.0 + self.1).reduce_sum()
    }

    /// Lane j is the horizontal sum of `half_sums[j]`, at a third of the cost of separate
    /// reductions.
    #[inline(always)]
    pub fn reduce_sum_each(mut half_sums: [f64x8<S>; LANES]) -> Self {
        for count in [8, 4, 2] {
            for k in 0..count {
                let (even, odd) = half_sums[2 * k].deinterleave(half_sums[2 * k + 1]);
                half_sums[k] = even + odd;
            }
        }
        Self(half_sums[0], half_sums[1])
    }

    #[inline(always)]
    pub fn reduce_max(self) -> f64 {
        self.0.max(self.1).reduce_max()
    }

    #[inline(always)]
    pub fn reduce_min(self) -> f64 {
        self.0.min(self.1).reduce_min()
    }
}

macro_rules! impl_operators {
    ($($name:ident $method:ident),*) => {$(
        impl<S: Simd> $name for F64x16<S> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.0.$method(other.0), self.1.$method(other.1))
            }
        }
        impl<S: Simd> $name<f64> for F64x16<S> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: f64) -> Self {
                Self(self.0.$method(other), self.1.$method(other))
            }
        }
    )*};
}
impl_operators!(Add add, Sub sub, Mul mul, Div div);

/// Sixteen running sums, each with its accumulated rounding error.
#[derive(Clone, Copy, Default)]
pub(crate) struct CompensatedLaneSums {
    high: LaneArray,
    low: LaneArray,
}

impl CompensatedLaneSums {
    #[inline(always)]
    pub fn add_terms<S: Simd>(&mut self, simd: S, terms: F64x16<S>) {
        let (sum, error) = two_sum(F64x16::load(simd, &self.high), terms);
        self.high = sum.to_array();
        self.low = (F64x16::load(simd, &self.low) + error).to_array();
    }

    #[inline]
    pub fn get_lane(&self, lane: usize) -> DoubleDouble {
        DoubleDouble::from_sum(self.high[lane], self.low[lane])
    }

    pub fn sum_lanes(&self) -> DoubleDouble {
        (0..LANES).map(|lane| self.get_lane(lane)).sum()
    }
}
