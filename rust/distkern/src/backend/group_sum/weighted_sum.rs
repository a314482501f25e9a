//! The group sum for many groups: every entry is multiplied by its weight, in `f32`.
//!
//! For a row panel and a labeling, one vector of weights for each group serves all of that group's
//! columns, so the cost is nearly independent of the number of groups.

use super::backend::{GroupSumBackend, sum_with_magnitudes};
use super::contrast::Contrast;
use super::submatrix::SubmatrixReader;
use crate::backend::planner::WEIGHTED_SUM_MAX_GROUPS;
use crate::cost_model::estimate_weighted_sum_cost_ns;
use crate::error::Result;
use crate::numeric::{F32_ROUNDOFF, get_exponent, power_of_two};
use crate::pairwise::{TileReader, TileSpan};
use crate::permutation::PermutationBatch;
use crate::runtime::{AlignedBuffer, ExecutionContext};
use crate::simd::*;

/// The number of labelings that share each load of an entry.
const UNROLL: usize = 4;
/// The number of columns that are summed in `f32`.
const F32_SUM_LEN: usize = 32;

/// For `UNROLL` labelings, the weights of a panel's rows with each group.
type PanelWeights = [[LaneArray<f32>; WEIGHTED_SUM_MAX_GROUPS]; UNROLL];
/// A row panel in `f64` and in `f32`, and its weights.
type PanelScratch =
    (AlignedBuffer<LaneArray>, AlignedBuffer<LaneArray<f32>>, AlignedBuffer<PanelWeights>);

pub(super) struct WeightedSumBackend<'m> {
    centered: SubmatrixReader<'m>,
    /// Each group's weights, divided by `max_weight`.
    weights: Vec<[LaneArray<f32>; WEIGHTED_SUM_MAX_GROUPS / LANES]>,
    max_weight: f64,
    /// The Euclidean norm of the weights over unordered pairs of rows.
    weight_norm: f64,
}

impl<'m> WeightedSumBackend<'m> {
    pub fn new(centered: SubmatrixReader<'m>, contrast: &Contrast) -> Self {
        let sizes = &contrast.sizes;
        let unscaled = contrast.subtract_between_weight();
        let max_weight = unscaled.fold(f64::MIN_POSITIVE, |max, weight| weight.abs().max(max));
        let mut weights = vec![[[0.0; LANES]; WEIGHTED_SUM_MAX_GROUPS / LANES]; sizes.len()];
        let mut squares = 0.0;
        for ((a, b), weight) in unscaled.indexed_iter() {
            weights[a][b / LANES][b % LANES] = (weight / max_weight) as f32;
            squares += weight * weight * (sizes[a] * sizes[b]) as f64;
        }
        Self { centered, weights, max_weight, weight_norm: (squares / 2.0).sqrt() }
    }

    /// The error bound of a sum, from each panel's sum of magnitudes and Euclidean norm.
    ///
    /// 1. A term is rounded in converting its entry and its weight, in their product where that is
    ///    not fused, and in at most `F32_SUM_LEN` - 1 additions: `F32_SUM_LEN` + 2 times in `f32`.
    /// 2. Fewer than n + 64 roundings follow in `f64`, including the outer ones. Two more in `f32`
    ///    cover 2^30 of them.
    /// 3. For any labeling, the terms' magnitudes sum to at most the largest weight times the
    ///    entries' magnitudes and, by Cauchy-Schwarz, to at most the product of the norms.
    /// 4. In the loop's units, a panel's sum of magnitudes and the largest weight are both about 1.
    ///    So underflow, at 2^-150 an operation, is negligible.
    fn compute_error_bound(&self, panels: &[[f64; 2]]) -> f64 {
        const ROUNDINGS: f64 = (F32_SUM_LEN + 2 + 2) as f64;
        let magnitude: f64 = panels.iter().map(|panel| panel[0]).sum();
        let norm = panels.iter().fold(0.0, |norm, panel| panel[1].hypot(norm));
        ROUNDINGS * F32_ROUNDOFF * (self.max_weight * magnitude).min(self.weight_norm * norm)
    }

    /// The sums over a `panel` for `UNROLL` labelings, whose `labels` start at its first row.
    #[inline(always)]
    fn sum_panel<S: Simd>(
        &self,
        simd: S,
        panel: &[LaneArray<f32>],
        labels: &[[u8; UNROLL]],
        weights: &mut PanelWeights,
    ) -> [f64; UNROLL] {
        for (k, weights) in weights.iter_mut().enumerate() {
            let mut rows = [&self.weights[0]; LANES];
            for (row, labels) in rows.iter_mut().zip(labels) {
                *row = &self.weights[usize::from(labels[k])];
            }
            let squares = weights.as_chunks_mut::<LANES>().0.iter_mut();
            for (index, square) in squares.take(self.weights.len().div_ceil(LANES)).enumerate() {
                transpose_lane_arrays(
                    simd,
                    #[inline(always)]
                    |lane| &rows[lane][index],
                    square,
                    |lane| lane,
                );
            }
        }
        let mut totals = [F64x16::splat(simd, 0.0); UNROLL];
        for (columns, labels) in panel.chunks(F32_SUM_LEN).zip(labels.chunks(F32_SUM_LEN)) {
            let mut sums = [f32x16::splat(simd, 0.0); UNROLL];
            for (column, labels) in columns.iter().zip(labels) {
                let values = f32x16::from_slice(simd, column);
                for k in 0..UNROLL {
                    let weights = f32x16::from_slice(simd, &weights[k][usize::from(labels[k])]);
                    sums[k] = values.mul_add(weights, sums[k]);
                }
            }
            for k in 0..UNROLL {
                totals[k] = totals[k] + F64x16::from_f32(sums[k]);
            }
        }
        let mut sums = [0.0; UNROLL];
        for k in 0..UNROLL {
            sums[k] = totals[k].reduce_sum();
        }
        sums
    }
}

impl GroupSumBackend for WeightedSumBackend<'_> {
    fn sum_batch(
        &mut self,
        ctx: &ExecutionContext,
        batch: PermutationBatch,
    ) -> Result<(Vec<f64>, f64)> {
        let centered = self.centered;
        let n = centered.matrix.n();
        let chunks =
            ctx.map_parallel(batch.split_chunks(UNROLL), (batch.len() * n) as f64, |_, chunk| {
                let mut interleaved = vec![[0; UNROLL]; n];
                for (k, labels) in chunk.iter().enumerate() {
                    for (row, &label) in interleaved.iter_mut().zip(labels) {
                        row[k] = label as u8;
                    }
                }
                Ok(interleaved)
            })?;
        let init = || {
            let tile = AlignedBuffer::new_zeroed(n)?;
            Ok((tile, AlignedBuffer::new_zeroed(n)?, AlignedBuffer::new_zeroed(1)?))
        };
        let cost_ns = estimate_weighted_sum_cost_ns(n, self.weights.len()) * batch.len() as f64;
        let add_panel = |ctx: &ExecutionContext,
                         reader: &TileReader,
                         (tile, panel, weights): &mut PanelScratch,
                         first_row: usize,
                         sums: &mut [f64]| {
            let tile = &mut tile[..n - first_row];
            let panel = &mut panel[..n - first_row];
            let weights = &mut weights[0];
            let span = TileSpan { first_row, columns: first_row..n };
            centered.fill_tile(reader, &centered.matrix.source.row_indices, &span, tile);
            let (norms, scale) =
                vectorized!(ctx.simd_level, simd => convert_to_f32(simd, tile, panel));
            for (k, (labels, sums)) in chunks.iter().zip(sums.chunks_mut(UNROLL)).enumerate() {
                ctx.check_cancelled_every(8, k)?;
                let labels = &labels[first_row..];
                let terms = vectorized!(ctx.simd_level, simd => self.sum_panel(simd, panel, labels, weights));
                for (sum, term) in sums.iter_mut().zip(terms) {
                    *sum += term * self.max_weight / scale;
                }
            }
            Ok(norms)
        };
        let (sums, norms) = centered.sum_panels(ctx, batch.len(), cost_ns, init, add_panel)?;
        Ok((sums, self.compute_error_bound(&norms)))
    }
}

/// Writes `tile` to `panel`, times a scale that prevents underflow. Returns the entries' sum of
/// magnitudes and Euclidean norm, and that scale.
#[inline(always)]
fn convert_to_f32<S: Simd>(
    simd: S,
    tile: &[LaneArray],
    panel: &mut [LaneArray<f32>],
) -> ([f64; 2], f64) {
    let magnitude = sum_with_magnitudes(simd, tile)[1].reduce_sum();
    let scale = power_of_two(-get_exponent(magnitude));
    let mut squares = F64x16::splat(simd, 0.0);
    for (column, target) in tile.iter().zip(panel) {
        let values = F64x16::load(simd, column) * scale;
        values.to_f32().store_slice(target);
        squares = values.mul_add(values, squares);
    }
    ([magnitude, squares.reduce_sum().sqrt() / scale], scale)
}
