//! Nystrom features of the rational quadratic kernel 1 / (1 + d^2 / bandwidth^2).
//!
//! It is a mixture of Gaussian kernels of all bandwidths, so one ridge penalty can choose among
//! many degrees of smoothness, and it needs no exponential.

use std::ops::Range;

use faer::{Mat, MatRef};

use super::dense::Cholesky;
use super::feature_matrix::FeatureMatrix;
use super::tall_product::multiply_by_panels;
use super::vector::{add_scaled, as_slices, gather_rows, scale_vector};
use crate::error::Result;
use crate::runtime::ExecutionContext;
use crate::simd::vectorized;

/// A point is not a landmark if the others leave less than this fraction of its variance.
const MIN_PIVOT: f64 = 1e-8;
/// The first pivot within this fraction of the largest wins, so that rounding does not decide.
const PIVOT_TOLERANCE: f64 = 0.99;
pub(crate) const CANDIDATES_PER_LANDMARK: usize = 4;

/// The features of `points`, given by column, with at most `rank` of `candidates` as landmarks.
pub(crate) fn compute_features(
    ctx: &ExecutionContext,
    points: &[&[f64]],
    candidates: &[u32],
    bandwidth: f64,
    rank: usize,
) -> Result<FeatureMatrix> {
    let pivots = select_landmarks(ctx, &gather_rows(points, candidates), bandwidth, rank)?;
    let landmark_rows: Vec<u32> = pivots.iter().map(|&k| candidates[k]).collect();
    let landmarks = gather_rows(points, &landmark_rows);
    let fill = |points: &[&[f64]], rows: Range<usize>, output: &mut [f64]| {
        for (k, column) in output.chunks_exact_mut(rows.len()).enumerate() {
            evaluate_kernel(ctx, points, rows.clone(), &|j| landmarks[j][k], bandwidth, column);
        }
    };
    let count = pivots.len();
    let mut gram = vec![0.0; count * count];
    fill(&as_slices(&landmarks), 0..count, &mut gram);
    let gram = MatRef::from_column_major_slice(&gram, count, count);
    let whitening: Mat<f64> = Cholesky::new(gram, &|_| 1e-12)?.invert_lower();
    let fill_panel = |rows, output: &mut [f64]| fill(points, rows, output);
    multiply_by_panels(ctx, points[0].len(), &fill_panel, whitening.transpose())
}

/// The features of one column, with landmarks anywhere in its range.
pub(crate) fn compute_univariate_features(
    ctx: &ExecutionContext,
    values: &[f64],
    bandwidth: f64,
    rank: usize,
) -> Result<FeatureMatrix> {
    let low = values.iter().copied().fold(f64::MAX, f64::min);
    let high = values.iter().copied().fold(f64::MIN, f64::max);
    // Candidates are the minima of equal bins. The odd offset keeps integers off the bin edges.
    let mut minima = vec![None::<u32>; CANDIDATES_PER_LANDMARK * rank];
    let scale = (minima.len() as f64 - 0.618_034) / (high - low).max(1e-300);
    for (row, &value) in (0..).zip(values) {
        let minimum = &mut minima[((value - low) * scale) as usize];
        if minimum.is_none_or(|other| value < values[other as usize]) {
            *minimum = Some(row);
        }
    }
    let candidates: Vec<u32> = minima.into_iter().flatten().collect();
    compute_features(ctx, &[values], &candidates, bandwidth, rank)
}

/// The kernel between `rows` of `points` and the point whose coordinate j is `center(j)`.
fn evaluate_kernel(
    ctx: &ExecutionContext,
    points: &[&[f64]],
    rows: Range<usize>,
    center: &dyn Fn(usize) -> f64,
    bandwidth: f64,
    output: &mut [f64],
) {
    let square = bandwidth * bandwidth;
    vectorized!(ctx.simd_level, _simd => {
        output.fill(square);
        for (j, column) in points.iter().enumerate() {
            let origin = center(j);
            for (sum, value) in output.iter_mut().zip(&column[rows.clone()]) {
                *sum += (value - origin) * (value - origin);
            }
        }
        output.iter_mut().for_each(|sum| *sum = square / *sum);
    })
}

/// Pivoted Cholesky: each landmark is the point with the largest residual variance.
fn select_landmarks(
    ctx: &ExecutionContext,
    points: &[Vec<f64>],
    bandwidth: f64,
    rank: usize,
) -> Result<Vec<usize>> {
    let count = points[0].len();
    let mut variances = vec![1.0; count];
    let mut factor = Vec::<Vec<f64>>::new();
    let mut pivots = Vec::new();
    while pivots.len() < rank {
        ctx.check_cancelled()?;
        let threshold = PIVOT_TOLERANCE * variances.iter().copied().fold(MIN_PIVOT, f64::max);
        let Some(pivot) = variances.iter().position(|&value| value >= threshold) else { break };
        let mut column = vec![0.0; count];
        let center = |j: usize| points[j][pivot];
        evaluate_kernel(ctx, &as_slices(points), 0..count, &center, bandwidth, &mut column);
        vectorized!(ctx.simd_level, _simd => {
            for earlier in &factor {
                add_scaled(&mut column, -earlier[pivot], earlier);
            }
        });
        scale_vector(&mut column, 1.0 / variances[pivot].sqrt());
        variances.iter_mut().zip(&column).for_each(|(variance, value)| *variance -= value * value);
        factor.push(column);
        pivots.push(pivot);
    }
    Ok(pivots)
}
