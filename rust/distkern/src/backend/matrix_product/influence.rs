//! The influence function of the correlation of two doubly centered matrices.
//!
//! With the matrices A and B scaled to norm 1, and r their correlation, row i's influence on r is
//! twice the sum over j of A B - r (A^2 + B^2) / 2. The squared influences sum to r's variance.

use super::inner_products::as_univariate;
use crate::error::Result;
use crate::inference::{SamplingModel, compute_concentration, compute_rarity};
use crate::numeric::{DoubleDouble, compute_centered_norm, dot};
use crate::pairwise::{
    CenteredMatrix, PermutedView, RowSums, TILE_COLUMNS, count_tile_tasks, for_each_tile,
    gather_lanes,
};
use crate::runtime::ExecutionContext;
use crate::simd::*;
use crate::sort::argsort;

/// The minimum size of the subsample that keeps univariate blocks from taking quadratic time.
const MIN_SAMPLE_SIZE: usize = 1024;
/// The half-width, in kernel values, of the smoothed sign in [`BandwidthInfluence`].
const SMOOTHING_WIDTH: f64 = 0.1;

/// `squares` are the doubly centered matrices' squared norms. A block counts as constant if its
/// U-centered matrix is zero, as it is when all rows but one are equal.
pub(super) fn estimate_sampling_error(
    ctx: &ExecutionContext,
    blocks: [&CenteredMatrix; 2],
    squares: [f64; 2],
    correlation: f64,
    has_constant_block: bool,
) -> Result<SamplingModel> {
    let n = blocks[0].n() as f64;
    let is_definite = blocks.iter().all(|block| block.matrix.is_definite());
    let range = (if is_definite { 0.0 } else { -1.0 }, 1.0);
    if has_constant_block {
        return Ok(SamplingModel::without_information(range));
    }
    let rows = &select_rows(ctx, blocks)?;
    let count = rows.len();
    let fraction = count as f64 / n;
    let scales = squares.map(|squares| 1.0 / (fraction * squares.sqrt()));
    let diagonals = blocks.map(|block| block.matrix.compute_diagonal());
    let offsets: [Vec<f64>; 2] = [0, 1].map(|k| {
        let half_mean = blocks[k].compute_mean() / 2.0;
        let sums = blocks[k].centering.row_sums.iter().zip(&diagonals[k]);
        sums.map(|(sum, diagonal)| (sum + diagonal) / n - half_mean).collect()
    });
    let views = blocks.map(|block| PermutedView { matrix: &block.matrix, order: rows });
    let init = || {
        let bandwidths = blocks.map(|block| BandwidthInfluence::new(block, count));
        (RowSums::new(count), DoubleDouble::default(), bandwidths)
    };
    let tasks = for_each_tile(ctx, &views, count_tile_tasks(count), init, |state, span, tiles| {
        let (influences, product, bandwidths) = state;
        let (x_tile, y_tile) = tiles.split_at_mut(span.columns.len());
        vectorized!(ctx.simd_level, simd => {
            let x_offsets = gather_lanes(simd, &offsets[0], &rows[span.first_row..]);
            let y_offsets = gather_lanes(simd, &offsets[1], &rows[span.first_row..]);
            let mut sum = F64x16::splat(simd, 0.0);
            for ((x, y), j) in x_tile.iter_mut().zip(&*y_tile).zip(span.columns.clone()) {
                let row = rows[j] as usize;
                let entries = [F64x16::load(simd, x), F64x16::load(simd, y)];
                let a = (entries[0] - (x_offsets + offsets[0][row])) * scales[0];
                let b = (entries[1] - (y_offsets + offsets[1][row])) * scales[1];
                let [a, b] = [span.mask_column(simd, j, a), span.mask_column(simd, j, b)];
                sum = a.mul_add(b, sum);
                for (k, (centered, other)) in [(a, b), (b, a)].into_iter().enumerate() {
                    if let Some(bandwidth) = &mut bandwidths[k] {
                        let gradient = (other - centered * correlation) * scales[k];
                        bandwidth.add_column(simd, j - span.columns.start, entries[k], gradient);
                    }
                }
                *x = (a * b - a.mul_add(a, b * b) * (correlation / 2.0)).to_array();
            }
            *product += 2.0 * sum.reduce_sum();
            influences.add_tile(simd, span, x_tile);
            for bandwidth in bandwidths.iter_mut().flatten() {
                bandwidth.sign_sums.add_tile(simd, span, &bandwidth.signs[..span.columns.len()]);
            }
        });
    })?;
    let mut influences = RowSums::merge_tasks(count, tasks.iter().map(|task| &task.0));
    for k in 0..2 {
        let bandwidths = tasks.iter().filter_map(|task| task.2[k].as_ref());
        BandwidthInfluence::add_influences(bandwidths, &mut influences);
    }
    let mut sample_correlation = tasks.iter().map(|task| task.1).sum::<DoubleDouble>().to_f64();
    for (influence, &row) in influences.iter_mut().zip(rows) {
        let row = row as usize;
        let [a, b] = [0, 1].map(|k| (diagonals[k][row] - 2.0 * offsets[k][row]) * scales[k]);
        *influence += a * b - (a * a + b * b) * correlation / 2.0;
        sample_correlation += a * b;
    }
    // A subsample's variance is proportionally larger. Only its ratio to the correlation is used.
    let ratio = if sample_correlation == 0.0 { 1.0 } else { correlation / sample_correlation };
    let steps = blocks.map(|block| {
        compute_concentration(&block.diagonal_residuals) * compute_rarity(&block.diagonal_residuals)
    });
    Ok(SamplingModel {
        null_sd: (2.0 / (n * (n - 3.0))).sqrt() * compute_cluster_inflation(blocks),
        biased_estimate: correlation,
        variance: fraction * ratio.abs() * (2.0 * compute_centered_norm(&influences)).powi(2),
        row_count: count as f64,
        min_null_weight: 0.0,
        rare_row_step: steps[0].max(steps[1]),
        range,
    })
}

/// The factor by which unequal cluster sizes raise the null's standard deviation: a small cluster
/// is far from the center in both blocks, even if they are independent.
fn compute_cluster_inflation([x, y]: [&CenteredMatrix; 2]) -> f64 {
    if x.matrix.get_origin().is_none() {
        return 1.0;
    }
    let [x_sum, y_sum] = [x, y].map(|block| block.residual_sum.to_f64());
    let products = dot(&x.diagonal_residuals, &y.diagonal_residuals);
    (x.n() as f64 * products / (x_sum * y_sum)).max(1.0).sqrt()
}

/// All rows or, for univariate blocks, a systematic sample ordered by distance from the center.
fn select_rows(ctx: &ExecutionContext, [x, y]: [&CenteredMatrix; 2]) -> Result<Vec<u32>> {
    let n = x.n();
    let count = MIN_SAMPLE_SIZE.max(6 * n.isqrt());
    if as_univariate([x, y]).is_none() || n <= count {
        return Ok(x.matrix.source.row_indices.clone());
    }
    let products: Vec<f64> =
        x.diagonal_residuals.iter().zip(&y.diagonal_residuals).map(|(a, b)| a * b).collect();
    let order = argsort(ctx, &products)?;
    Ok((0..count).map(|k| order[(2 * k + 1) * n / (2 * count)]).collect())
}

/// One task's sums for the rows' influence through one block's median bandwidth.
///
/// The median solves sum(sign(K - K at the median)) = 0 over the pairs at a positive distance, for
/// a smoothed sign. So a row's influence on the log bandwidth is minus twice its sum of signs over
/// the derivative of the whole sum, and the chain rule gives its influence on the correlation.
struct BandwidthInfluence {
    median_entry: f64,
    /// The signs in the current tile.
    signs: Vec<LaneArray>,
    sign_sums: RowSums,
    /// Up to a common factor, the derivatives of the correlation and of the sum of signs.
    derivatives: [LaneArray; 2],
}

impl BandwidthInfluence {
    /// `None` unless the block has a median bandwidth.
    fn new(block: &CenteredMatrix, row_count: usize) -> Option<Self> {
        Some(Self {
            median_entry: block.matrix.get_entry_at_median()?,
            signs: vec![[0.0; LANES]; TILE_COLUMNS],
            sign_sums: RowSums::new(row_count),
            derivatives: [[0.0; LANES]; 2],
        })
    }

    /// Adds tile column `j`, whose `entries` are K - 1, with the correlation's `gradient` in them.
    #[inline(always)]
    fn add_column<S: Simd>(&mut self, simd: S, j: usize, entries: F64x16<S>, gradient: F64x16<S>) {
        let zero = F64x16::splat(simd, 0.0);
        let one = F64x16::splat(simd, 1.0);
        // K^(1/2) - K^(3/2) approximates -K ln K, the derivative of K in the log bandwidth.
        let slope = (entries + 1.0).max(zero).sqrt() * (zero - entries);
        let is_distinct = (entries * -f64::MAX).min(one);
        let t = ((entries - self.median_entry) * (1.0 / SMOOTHING_WIDTH)).max(zero - one).min(one);
        self.signs[j] = (is_distinct * t * (t * t * -0.5 + 1.5)).to_array();
        let sign_gradient = (one - t * t) * (1.5 / SMOOTHING_WIDTH);
        for (sum, factor) in self.derivatives.iter_mut().zip([gradient, sign_gradient]) {
            *sum = slope.mul_add(factor, F64x16::load(simd, sum)).to_array();
        }
    }

    /// Adds half of each row's influence to `influences`.
    fn add_influences<'s>(tasks: impl Iterator<Item = &'s Self> + Clone, influences: &mut [f64]) {
        let [correlation_slope, sign_slope] =
            [0, 1].map(|k| tasks.clone().flat_map(|task| task.derivatives[k]).sum::<f64>());
        if sign_slope > 0.0 {
            let sign_sums =
                RowSums::merge_tasks(influences.len(), tasks.map(|task| &task.sign_sums));
            for (influence, sign_sum) in influences.iter_mut().zip(sign_sums) {
                *influence -= correlation_slope / sign_slope * sign_sum;
            }
        }
    }
}
