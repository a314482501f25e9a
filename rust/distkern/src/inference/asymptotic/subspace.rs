//! Linear algebra on up to sixteen long vectors, stored with one vector in each lane.

use ndarray::{Array2, ArrayView2, s};

use crate::error::Result;
use crate::numeric::compute_symmetric_eigenvalues;
use crate::runtime::ExecutionContext;
use crate::simd::*;

/// The number of vectors that are multiplied at once, limited by the register count.
pub(super) const VECTOR_BATCH: usize = LANES / 2;
/// Rows between two checks for cancellation.
const CHUNK_ROWS: usize = 1 << 14;

/// A row-major 16 x 16 matrix.
pub(super) type LaneMatrix = [LaneArray; LANES];

/// Adds to `totals[k]` the sum of the columns of `tile`, weighted by lane `first + k` of `weights`.
#[inline(always)]
pub(super) fn accumulate_products<S: Simd>(
    simd: S,
    tile: &[LaneArray],
    weights: &[LaneArray],
    first: usize,
    totals: &mut [LaneArray],
) {
    let mut sums = [F64x16::splat(simd, 0.0); VECTOR_BATCH];
    let first = first.min(VECTOR_BATCH);
    for (column, weights) in tile.iter().zip(weights) {
        let values = F64x16::load(simd, column);
        for k in 0..VECTOR_BATCH {
            sums[k] = values.mul_add(F64x16::splat(simd, weights[first + k]), sums[k]);
        }
    }
    for k in 0..VECTOR_BATCH {
        totals[k] = (sums[k] + F64x16::load(simd, &totals[k])).to_array();
    }
}

/// The inner product of each vector of `left` with each of `right`.
pub(super) fn compute_inner_products(
    ctx: &ExecutionContext,
    left: &[LaneArray],
    right: &[LaneArray],
) -> Result<LaneMatrix> {
    let mut products = [[0.0; LANES]; LANES];
    for (left, right) in left.chunks(CHUNK_ROWS).zip(right.chunks(CHUNK_ROWS)) {
        ctx.check_cancelled()?;
        vectorized!(ctx.simd_level, simd => for first in [0, VECTOR_BATCH] {
            accumulate_products(simd, right, left, first, &mut products[first..]);
        });
    }
    Ok(products)
}

/// Replaces `vectors` by their linear combinations, with the columns of `transform` as weights.
pub(super) fn transform_vectors(
    ctx: &ExecutionContext,
    vectors: &mut [LaneArray],
    transform: &LaneMatrix,
) -> Result<()> {
    for chunk in vectors.chunks_mut(CHUNK_ROWS) {
        ctx.check_cancelled()?;
        vectorized!(ctx.simd_level, simd => for row in chunk {
            let mut sums = [F64x16::splat(simd, 0.0); 2];
            for k in 0..LANES {
                let weight = F64x16::splat(simd, row[k]);
                sums[k % 2] = F64x16::load(simd, &transform[k]).mul_add(weight, sums[k % 2]);
            }
            *row = (sums[0] + sums[1]).to_array();
        });
    }
    Ok(())
}

/// Orthonormal linear combinations of some vectors, in the columns of `transform`.
pub(super) struct OrthonormalBasis {
    pub transform: LaneMatrix,
    pub rank: usize,
    /// The fraction of the vectors' squared norm that lies outside the span.
    pub residual_fraction: f64,
}

impl OrthonormalBasis {
    /// By pivoted Cholesky factorization of the vectors' Gram matrix.
    pub fn from_gram(mut gram: LaneMatrix, max_rank: usize) -> Self {
        let squared_norms: LaneArray = std::array::from_fn(|k| gram[k][k]);
        let mut coefficients: LaneMatrix =
            std::array::from_fn(|a| std::array::from_fn(|b| f64::from(a == b)));
        let mut transform = [[0.0; LANES]; LANES];
        let mut rank = 0;
        // A Gram matrix resolves a residual to only half the digits of `f64`.
        while let Some(pivot) = (0..LANES)
            .filter(|&k| rank < max_rank && gram[k][k] > 1e-8 * squared_norms[k])
            .max_by(|&a, &b| gram[a][a].total_cmp(&gram[b][b]))
        {
            let row = gram[pivot];
            let vector = coefficients[pivot];
            let length = row[pivot].sqrt();
            for a in 0..LANES {
                transform[a][rank] = vector[a] / length;
                let coefficient = row[a] / row[pivot];
                for b in 0..LANES {
                    gram[a][b] -= coefficient * row[b];
                    coefficients[a][b] -= coefficient * vector[b];
                }
            }
            rank += 1;
        }
        let residual: f64 = (0..LANES).map(|k| gram[k][k]).sum();
        let total = squared_norms.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        Self { transform, rank, residual_fraction: residual / total }
    }
}

/// Orthonormalizes `vectors` and returns their rank. Later lanes are set to zero.
pub(super) fn orthonormalize_vectors(
    ctx: &ExecutionContext,
    vectors: &mut [LaneArray],
) -> Result<usize> {
    let basis = OrthonormalBasis::from_gram(compute_inner_products(ctx, vectors, vectors)?, LANES);
    transform_vectors(ctx, vectors, &basis.transform)?;
    Ok(basis.rank)
}

/// The first `size` rows and columns.
pub(super) fn extract_submatrix(square: &LaneMatrix, size: usize) -> Array2<f64> {
    ArrayView2::from(square).slice_move(s![..size, ..size]).to_owned()
}

/// The sum of the products of two matrices' entries.
pub(super) fn sum_entry_products(left: &Array2<f64>, right: &Array2<f64>) -> f64 {
    (left * right).sum()
}

/// Empty if the iteration does not converge, so that the tail is fitted from the moments alone.
pub(super) fn compute_eigenvalues(symmetric: &Array2<f64>) -> Vec<f64> {
    let size = symmetric.nrows();
    let matrix = faer::Mat::from_fn(size, size, |a, b| symmetric[[a, b]]);
    let eigenvalues = (size > 0).then(|| compute_symmetric_eigenvalues(matrix.as_ref(), None));
    eigenvalues.flatten().unwrap_or_default()
}
