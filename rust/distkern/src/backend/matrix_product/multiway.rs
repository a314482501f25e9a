//! Three or more blocks: the score at full precision, its error bound, and its scorer.

use super::coordinates::CoordinateBackend;
use super::f32_entries::get_points;
use super::factor::{ProductFactor, ProductForm};
use super::stored_matrices::StoredMatrixBackend;
use super::tiled::get_f32_lane_count;
use super::two_block::{compute_contingency_key, compute_typical_to_max_ratio};
use crate::backend::planner::{MultiwayPlan, plan_multiway};
use crate::cost_model::CoordinateWorkload;
use crate::error::{Result, reject_argument};
use crate::inference::{
    MatrixSummary, PermutationStatistic, PermutedMatrix, ScoreEstimate, ScoreModel, Scorer,
    estimate_by_exact_scores,
};
use crate::numeric::{DoubleDouble, UNIT_ROUNDOFF, sum_compensated};
use crate::pairwise::{PermutedView, TileSpan, count_tile_tasks, for_each_tile, gather_lanes};
use crate::permutation::{PermutationBatch, PermutationLayout};
use crate::runtime::ExecutionContext;
use crate::simd::*;

/// `weight` times the sum over rows of the combination of each block's `values`.
#[derive(Clone)]
pub(crate) struct RowTerm {
    pub weight: f64,
    pub values: Vec<Vec<f64>>,
}

/// The score: the sum over ordered pairs of distinct rows of the combined `factors`, over n; plus
/// the `row_terms`; plus n times the combination of `means`, unless that is empty.
#[derive(Clone)]
pub(crate) struct MultiwayProduct<'p> {
    pub form: ProductForm,
    pub factors: Vec<ProductFactor<'p>>,
    pub row_terms: Vec<RowTerm>,
    pub means: Vec<f64>,
}

/// A combination of magnitudes is convex, so its finite difference, with each magnitude increased
/// by this fraction of the terms that it came from, bounds the effect of rounding.
const PERTURBATION: f64 = 1.0 / 4096.0;

impl<'p> MultiwayProduct<'p> {
    fn row_count(&self) -> usize {
        self.factors[0].block.n()
    }

    /// The observed score, and a bound on its error.
    pub fn compute_observed_score(&self, ctx: &ExecutionContext) -> Result<(f64, f64)> {
        let Self { form, factors, row_terms, means } = self;
        let n = self.row_count();
        let count = factors.len();
        let rows = vec![&factors[0].block.matrix.source.row_indices[..]; count];
        let [pair_sum, magnitude, perturbed] = self.sum_pairs::<true>(ctx, &rows)?;
        let score = (pair_sum + self.compute_linear_part(&rows)).to_f64();
        let compute_increase = |get: &dyn Fn(usize) -> f64| {
            let perturb = |k| {
                get(k).abs() + PERTURBATION * (get(k).abs() + factors[k].cancellation_magnitude)
            };
            form.combine_entries(count, perturb) - form.combine_entries(count, |k| get(k).abs())
        };
        let mut increase = (perturbed - magnitude).to_f64();
        for term in row_terms {
            increase += term.weight.abs()
                * (0..n).map(|row| compute_increase(&|k| term.values[k][row])).sum::<f64>();
        }
        if !means.is_empty() {
            increase += n as f64 * compute_increase(&|k| means[k]);
        }
        let entry_error = factors.iter().map(|x| x.block.matrix.relative_error).fold(0.0, f64::max);
        let error = increase / PERTURBATION * (entry_error + (count as f64 + 12.0) * UNIT_ROUNDOFF);
        if !(score + error).is_finite() {
            return reject_argument(
                "blocks",
                "are so many, with outliers in the same rows, that their product overflows float64",
            );
        }
        Ok((score, error))
    }

    /// The sum over pairs and, if `WITH_ERROR`, those of the magnitudes and perturbed magnitudes.
    fn sum_pairs<const WITH_ERROR: bool>(
        &self,
        ctx: &ExecutionContext,
        rows: &[&[u32]],
    ) -> Result<[DoubleDouble; 3]> {
        let n = self.row_count();
        let factors = || self.factors.iter().zip(rows);
        let views: Vec<_> = factors()
            .map(|(factor, order)| PermutedView { matrix: &factor.block.matrix, order })
            .collect();
        let init = || ([CompensatedLaneSums::default(); 3], Vec::new());
        let tasks = for_each_tile(ctx, &views, count_tile_tasks(n), init, |state, span, tiles| {
            let (totals, perturbed) = state;
            let width = span.columns.len();
            vectorized!(ctx.simd_level, simd => {
                for ((factor, rows), tile) in factors().zip(tiles.chunks_exact_mut(width)) {
                    let columns = &rows[span.columns.clone()];
                    factor.map_tile(simd, &rows[span.first_row..], columns, tile);
                }
                self.add_products(simd, span, tiles, &mut totals[0]);
                if WITH_ERROR {
                    perturbed.clear();
                    for ((factor, rows), tile) in factors().zip(tiles.chunks_exact_mut(width)) {
                        perturb_magnitudes(simd, factor, rows, span, tile, perturbed);
                    }
                    self.add_products(simd, span, tiles, &mut totals[1]);
                    self.add_products(simd, span, perturbed, &mut totals[2]);
                }
            });
        })?;
        let sum_tasks =
            |k: usize| tasks.iter().map(|task| task.0[k].sum_lanes()).sum::<DoubleDouble>();
        Ok([0, 1, 2].map(|k| sum_tasks(k).mul_power_of_two(2.0) / n as f64))
    }

    #[inline(always)]
    fn add_products<S: Simd>(
        &self,
        simd: S,
        span: &TileSpan,
        tiles: &[LaneArray],
        sum: &mut CompensatedLaneSums,
    ) {
        let len = span.columns.len();
        for first in (0..len).step_by(8) {
            let mut chunk_sum = F64x16::splat(simd, 0.0);
            for j in first..len.min(first + 8) {
                let value = self.form.combine_entries(
                    self.factors.len(),
                    #[inline(always)]
                    |k| F64x16::load(simd, &tiles[k * len + j]),
                );
                chunk_sum = chunk_sum + span.mask_column(simd, span.columns.start + j, value);
            }
            sum.add_terms(simd, chunk_sum);
        }
    }

    fn compute_constant(&self) -> f64 {
        match self.means.len() {
            0 => 0.0,
            count => self.row_count() as f64 * self.form.combine_entries(count, |k| self.means[k]),
        }
    }

    /// The score without its sum over pairs.
    fn compute_linear_part(&self, rows: &[&[u32]]) -> DoubleDouble {
        let sum_term = |term: &RowTerm| {
            let combine_row = |i: usize| {
                self.form.combine_entries(rows.len(), |k| term.values[k][rows[k][i] as usize])
            };
            sum_compensated((0..self.row_count()).map(combine_row)) * term.weight
        };
        self.row_terms.iter().map(sum_term).sum::<DoubleDouble>() + self.compute_constant()
    }
}

/// Replaces a factor's `tile` by its magnitudes, and appends the perturbed ones to `output`.
#[inline(always)]
fn perturb_magnitudes<S: Simd>(
    simd: S,
    factor: &ProductFactor,
    rows: &[u32],
    span: &TileSpan,
    tile: &mut [LaneArray],
    output: &mut Vec<LaneArray>,
) {
    let row_terms = gather_lanes(simd, &factor.offsets, &rows[span.first_row..]).abs() * 2.0
        + factor.cancellation_magnitude;
    for (entries, &column) in tile.iter_mut().zip(&rows[span.columns.clone()]) {
        let magnitude = F64x16::load(simd, entries).abs();
        let terms = magnitude + row_terms + 2.0 * factor.offsets[column as usize].abs();
        *entries = magnitude.to_array();
        output.push((magnitude + terms * PERTURBATION).to_array());
    }
}

impl PermutationStatistic for MultiwayProduct<'_> {
    fn compute_typical_to_max_ratio(&self, ctx: &ExecutionContext) -> Result<f64> {
        compute_typical_to_max_ratio(ctx, self.factors.iter().map(|factor| factor.block))
    }

    fn create_scorer(
        &self,
        _: &ExecutionContext,
        layout: &PermutationLayout,
    ) -> Result<Box<dyn Scorer + '_>> {
        let mut product = self.clone();
        product.factors = layout.block_order.iter().map(|&k| self.factors[k].clone()).collect();
        for RowTerm { values, .. } in &mut product.row_terms {
            *values = layout.block_order.iter().map(|&k| std::mem::take(&mut values[k])).collect();
        }
        Ok(Box::new(MultiwayScorer { product, layout: layout.clone(), backend: None }))
    }

    fn fit_approximation(&self, ctx: &ExecutionContext) -> Result<ScoreModel> {
        let [term] = &self.row_terms[..] else {
            return reject_argument(
                "calibration",
                "\"approximate\" needs constant diagonals in three or more Gram matrices, which \
                 those of clusters lack",
            );
        };
        let n = self.row_count() as f64;
        let compute_mean = |values: &[f64]| sum_compensated(values.iter().copied()).to_f64() / n;
        let shift = DoubleDouble::from(f64::from(self.form == ProductForm::Expanded));
        let mut matrices = Vec::new();
        let mut means = Vec::new();
        for (factor, values) in self.factors.iter().zip(&term.values) {
            let ProductFactor { block, scale, offsets, .. } = factor;
            // The factor's row effects are a linear function of its row values.
            let effects = block.centering.row_effects.iter().zip(offsets);
            let effects: Vec<f64> =
                effects.map(|(effect, offset)| scale * effect + offset).collect();
            let effect_mean = compute_mean(&effects);
            let row_mean = compute_mean(values);
            let sum_cross_products = |other: &[f64], mean: f64| {
                values.iter().zip(other).map(|(x, y)| (x - row_mean) * (y - mean)).sum::<f64>()
            };
            let summary =
                MatrixSummary::from_matrix(ctx, &block.matrix, &block.centering, *scale, values)?;
            matrices.push(PermutedMatrix {
                summary,
                pair_mean: shift + 2.0 * effect_mean,
                pair_slope: sum_cross_products(&effects, effect_mean)
                    / sum_cross_products(values, row_mean).max(f64::MIN_POSITIVE),
                row_mean: shift + row_mean,
            });
            means.push([2.0 * effect_mean, row_mean]);
        }
        let [pair_mean, row_mean] =
            [0, 1].map(|j| self.form.combine_entries(means.len(), |k| means[k][j]));
        let mean = (n - 1.0) * pair_mean + n * term.weight * row_mean + self.compute_constant();
        let row_weight = term.weight;
        Ok(ScoreModel { n: self.row_count(), matrices, pair_weight: 1.0 / n, row_weight, mean })
    }
}

enum MultiwayBackend {
    Coordinates(CoordinateBackend),
    StoredMatrices(StoredMatrixBackend),
    FullPrecision,
}

impl MultiwayBackend {
    /// An outlier or a narrow kernel loosens the error bound of the coordinates, which is known
    /// only once they are built. So a plan to use them is then made again with that bound.
    fn new(
        ctx: &ExecutionContext,
        MultiwayProduct { form, factors, .. }: &MultiwayProduct,
    ) -> Result<Self> {
        let make_plan =
            |workload| plan_multiway(workload, StoredMatrixBackend::can_fit(ctx, factors));
        let widths = factors[1..].iter().map(|factor| Some(get_points(factor)?.width));
        let workload = widths.sum::<Option<usize>>().map(|width| CoordinateWorkload {
            row_count: factors[0].block.n(),
            mean_width: width as f64 / (factors.len() - 1) as f64,
            lane_count: vectorized!(ctx.simd_level, simd => get_f32_lane_count(simd)),
            extra_roundings: 0.0,
        });
        let coordinates = match make_plan(workload) {
            MultiwayPlan::Coordinates => CoordinateBackend::new(ctx, *form, factors)?,
            _ => None,
        };
        let workload = workload.zip(coordinates.as_ref()).map(|(workload, backend)| {
            let stored = StoredMatrixBackend::count_roundings(factors.len());
            let extra_roundings = backend.bound.count_typical_roundings() - stored;
            CoordinateWorkload { extra_roundings, ..workload }
        });
        Ok(match (make_plan(workload), coordinates) {
            (MultiwayPlan::Coordinates, Some(backend)) => Self::Coordinates(backend),
            (MultiwayPlan::StoredMatrices, _) => {
                Self::StoredMatrices(StoredMatrixBackend::new(ctx, *form, factors)?)
            }
            _ => Self::FullPrecision,
        })
    }
}

struct MultiwayScorer<'p> {
    /// With its blocks in the layout's order.
    product: MultiwayProduct<'p>,
    layout: PermutationLayout,
    /// Built at the first batch.
    backend: Option<MultiwayBackend>,
}

impl Scorer for MultiwayScorer<'_> {
    fn estimate_scores(
        &mut self,
        ctx: &ExecutionContext,
        batch: PermutationBatch,
    ) -> Result<Vec<ScoreEstimate>> {
        if self.backend.is_none() {
            self.backend = Some(MultiwayBackend::new(ctx, &self.product)?);
        }
        let Self { product, layout, backend } = &*self;
        let mut estimates = match backend {
            Some(MultiwayBackend::Coordinates(backend)) => {
                backend.estimate_pair_sums(ctx, &product.factors[0], &layout.fixed_rows, batch)?
            }
            Some(MultiwayBackend::StoredMatrices(backend)) => {
                backend.estimate_pair_sums(ctx, &layout.fixed_rows, batch)?
            }
            _ => return estimate_by_exact_scores(self, ctx, batch),
        };
        let cost_ns = (2 * batch.len() * product.row_count() * product.factors.len()) as f64;
        let tasks = batch.split_chunks(64).zip(estimates.chunks_mut(64));
        ctx.map_parallel(tasks, cost_ns, |_, (chunk, estimates)| {
            let mut rows = Vec::new();
            for (permutation, estimate) in chunk.iter().zip(estimates) {
                rows.splice(.., layout.iter_block_rows(permutation));
                estimate.score = (product.compute_linear_part(&rows) + estimate.score).to_f64();
                estimate.error_bound += 4.0 * UNIT_ROUNDOFF * estimate.score.abs();
            }
            Ok(())
        })?;
        Ok(estimates)
    }

    fn compute_exact_scores(
        &self,
        ctx: &ExecutionContext,
        permutations: &[&[u32]],
    ) -> Result<Vec<f64>> {
        let entry_count = permutations.len() * self.product.row_count().pow(2);
        let cost_ns =
            self.product.factors.iter().map(|x| x.block.matrix.estimate_cost_ns(entry_count)).sum();
        ctx.map_parallel(permutations, cost_ns, |ctx, permutation| {
            let rows: Vec<_> = self.layout.iter_block_rows(permutation).collect();
            let [pair_sum, ..] = self.product.sum_pairs::<false>(ctx, &rows)?;
            Ok((pair_sum + self.product.compute_linear_part(&rows)).to_f64())
        })
    }

    fn compute_cache_key(
        &self,
        ctx: &ExecutionContext,
        permutation: &[u32],
    ) -> Result<Option<Vec<u64>>> {
        let blocks = self.product.factors.iter().map(|factor| factor.block);
        compute_contingency_key(ctx, blocks.zip(self.layout.iter_block_rows(permutation)))
    }
}
