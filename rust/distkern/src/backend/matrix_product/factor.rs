//! The factors of a multiway product, and how their entries are multiplied without cancellation.

use std::ops::{Add, Mul};

use crate::pairwise::{CenteredMatrix, gather_lanes};
use crate::simd::*;

/// A block whose entry for rows i and j is `scale * M[i,j] + offsets[i] + offsets[j]`.
#[derive(Clone)]
pub(crate) struct ProductFactor<'p> {
    pub block: &'p CenteredMatrix<'p>,
    pub scale: f64,
    pub offsets: Vec<f64>,
    /// The magnitude of the terms that cancelled in computing the offsets.
    pub cancellation_magnitude: f64,
}

impl ProductFactor<'_> {
    /// Converts a tile of the block's matrix to a tile of this factor, in place.
    #[inline(always)]
    pub(super) fn map_tile<S: Simd>(
        &self,
        simd: S,
        rows: &[u32],
        columns: &[u32],
        tile: &mut [LaneArray],
    ) {
        let row_offsets = gather_lanes(simd, &self.offsets, rows);
        for (entries, &column) in tile.iter_mut().zip(columns) {
            let offsets = row_offsets + self.offsets[column as usize];
            *entries = (F64x16::load(simd, entries) * self.scale + offsets).to_array();
        }
    }
}

/// How the factors' entries x are combined.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ProductForm {
    /// The product of the x.
    Direct,
    /// The product of the 1 + x, minus its terms of order 0 and 1. No permutation changes their
    /// sum, and they would cancel when the x are small.
    Expanded,
}

/// A scalar or a vector.
pub(crate) trait Arithmetic: Copy + Add<Output = Self> + Mul<Output = Self> {}

impl<T: Copy + Add<Output = T> + Mul<Output = T>> Arithmetic for T {}

/// The combination of the first few factors.
#[derive(Clone, Copy)]
pub(super) struct PartialProduct<T> {
    /// What the next factor multiplies. In the expanded form, the terms of order 1 and above.
    pub multiplicand: T,
    pub value: T,
}

impl ProductForm {
    #[inline(always)]
    pub(super) fn start_product<T: Arithmetic>(self, first: T, second: T) -> PartialProduct<T> {
        let value = first * second;
        let multiplicand = if self == Self::Direct { value } else { first + second + value };
        PartialProduct { multiplicand, value }
    }

    #[inline(always)]
    pub(super) fn extend_product<T: Arithmetic>(self, partial: &mut PartialProduct<T>, next: T) {
        let product = partial.multiplicand * next;
        (partial.multiplicand, partial.value) = match self {
            Self::Direct => (product, product),
            Self::Expanded => (partial.multiplicand + next + product, partial.value + product),
        };
    }

    /// Combines `get_entry(k)` for k in `0..count`, where `count` is at least 2.
    #[inline(always)]
    pub fn combine_entries<T: Arithmetic>(self, count: usize, get_entry: impl Fn(usize) -> T) -> T {
        let mut partial = self.start_product(get_entry(0), get_entry(1));
        for k in 2..count {
            self.extend_product(&mut partial, get_entry(k));
        }
        partial.value
    }
}

/// |`values`| to the power `exponent`, which is at least 1.
#[inline(always)]
pub(super) fn compute_abs_power<S: Simd>(values: F64x16<S>, exponent: usize) -> F64x16<S> {
    let mut power = values;
    for _ in 1..exponent {
        power = power * values;
    }
    power.abs()
}
