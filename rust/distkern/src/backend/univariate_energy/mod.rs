//! The energy statistic of one column, in linear time a labeling.
//!
//! `exact` scans the sorted values at full precision. `sparse` estimates the scores of many
//! labelings at once, by the integral in `integral`. This file is the single test, which uses both.
//! Screens use `sparse` directly, with its `upper_bounds`.

mod exact;
mod integral;
mod sparse;
#[cfg(test)]
mod tests;
mod upper_bounds;

use std::sync::OnceLock;

use ndarray::Array2;

use super::group_sum::{Contrast, RowSumsByGroup};
use crate::backend::cyclic_fft::FftShiftScorer;
use crate::cost_model::LARGE_ENERGY_BATCH_MIN_GROUPS;
use crate::error::Result;
use crate::inference::{
    CircularShiftScorer, MatrixSummary, NullMoments, PackedLabelScorer, PermutationStatistic,
    ScoreEstimate, ScoreModel, Scorer, estimate_by_exact_scores,
};
use crate::numeric::UNIT_ROUNDOFF;
use crate::pairwise::{CenteredNorms, Matrix, SortedValues, SparseColumn, UCentering};
use crate::permutation::{PackedLabels, PermutationBatch, PermutationLayout, RESAMPLES_PER_BLOCK};
use crate::runtime::ExecutionContext;
use crate::simd::LANES;
pub(crate) use exact::compute_energy_score;
use exact::{EnergyDistances, EnergyScan};
pub(crate) use integral::EnergyIntegrand;
pub(crate) use sparse::SparseEnergy;

/// The energy statistic of one sorted column, as a function of the labeling.
pub(crate) struct SortedEnergy<'m> {
    matrix: &'m Matrix<'m>,
    sorted: SortedValues,
    sizes: Vec<usize>,
    /// The same as floats.
    float_sizes: Vec<f64>,
    centered_norms: OnceLock<CenteredNorms>,
    integrand: OnceLock<EnergyIntegrand>,
    /// Builds the same statistic as weights on the matrix, if a calibration needs it.
    create_contrast: fn(&[usize]) -> Contrast,
}

impl<'m> SortedEnergy<'m> {
    /// A bound on the relative error of a full-precision result, none of whose terms is negative.
    ///
    /// Differences of counts times sizes are exact. A term is rounded in its gap and two products
    /// (3), in adding compensated sums (2), in scaling to an energy distance (2), and in
    /// [`Self::compute_score`] (3). That makes 10, which leaves 2 for products of errors.
    pub const RELATIVE_ERROR: f64 = 12.0 * UNIT_ROUNDOFF;

    pub fn new(
        matrix: &'m Matrix<'m>,
        sorted: SortedValues,
        sizes: &[usize],
        create_contrast: fn(&[usize]) -> Contrast,
    ) -> Self {
        Self {
            matrix,
            sorted,
            sizes: sizes.to_vec(),
            float_sizes: sizes.iter().map(|&size| size as f64).collect(),
            centered_norms: OnceLock::new(),
            integrand: OnceLock::new(),
            create_contrast,
        }
    }

    pub fn compute_distances(
        &self,
        ctx: &ExecutionContext,
        labels: &[u32],
    ) -> Result<EnergyDistances> {
        let SortedValues { order, values } = &self.sorted;
        let mut scan = EnergyScan::new(&self.float_sizes, values[0]);
        for (i, (&row, &value)) in order.iter().zip(values).enumerate() {
            ctx.check_cancelled_every(1024, i)?;
            scan.add_rows(value, labels[row as usize] as usize, 1.0);
        }
        Ok(scan.into_distances())
    }

    pub fn compute_score(&self, distances: &Array2<f64>) -> f64 {
        compute_energy_score(&self.float_sizes, distances)
    }

    /// Each row's sum of distances to each of two groups.
    pub fn compute_row_sums_by_group(&self, labels: &[u32]) -> RowSumsByGroup {
        let sizes = [self.float_sizes[0], self.float_sizes[1]];
        RowSumsByGroup::from_sorted(&self.sorted, labels, sizes)
    }

    pub fn compute_centered_norms(&self) -> CenteredNorms {
        let row_count = self.sorted.order.len();
        let compute_norms = || CenteredNorms::from_runs(row_count, self.sorted.iter_runs());
        *self.centered_norms.get_or_init(compute_norms)
    }

    /// The column with its median as the fill value.
    fn to_sparse_column(&self) -> SparseColumn {
        let SortedValues { order, values } = &self.sorted;
        let median = values[values.len() / 2];
        let start = values.partition_point(|&value| value < median);
        let end = values.partition_point(|&value| value <= median);
        SparseColumn {
            n: order.len(),
            rows: [&order[..start], &order[end..]].concat(),
            values: [&values[..start], &values[end..]].concat(),
            lower_count: start,
            fill_value: median,
            unit: self.matrix.unit,
        }
    }
}

impl PermutationStatistic for SortedEnergy<'_> {
    fn create_scorer(
        &self,
        _: &ExecutionContext,
        _: &PermutationLayout,
    ) -> Result<Box<dyn Scorer + '_>> {
        let backend =
            SparseEnergy::is_supported(self.sorted.order.len(), self.sizes.len()).then(|| {
                let integrand = self.integrand.get_or_init(|| EnergyIntegrand::new(&self.sizes));
                SparseEnergy::new(self.to_sparse_column(), integrand)
            });
        Ok(Box::new(SortedEnergyScorer { energy: self, backend }))
    }

    fn fit_approximation(&self, ctx: &ExecutionContext) -> Result<ScoreModel> {
        let (summary, total) = MatrixSummary::from_runs(ctx, self.sorted.iter_runs())?;
        let contrast = (self.create_contrast)(&self.sizes);
        Ok(contrast.build_approximation([summary, contrast.compute_summary(ctx)?], total.into()))
    }

    fn create_shift_scorer(
        &self,
        _: &ExecutionContext,
        _: &PermutationLayout,
    ) -> Result<Box<dyn CircularShiftScorer + '_>> {
        let row_effects = UCentering::from_row_sums(self.sorted.compute_row_sums()).row_effects;
        let contrast = (self.create_contrast)(&self.sizes);
        let form = contrast.to_bilinear_form(self.matrix, row_effects.into());
        Ok(Box::new(FftShiftScorer(vec![form])))
    }

    fn compute_null_moments(
        &self,
        _: &ExecutionContext,
        observed: f64,
    ) -> Result<Option<NullMoments>> {
        let contrast = (self.create_contrast)(&self.sizes);
        Ok(Some(contrast.compute_null_moments(observed, self.compute_centered_norms())))
    }

    fn compute_typical_to_max_ratio(&self, ctx: &ExecutionContext) -> Result<f64> {
        self.matrix.compute_typical_to_max_ratio(ctx)
    }
}

/// Packs labelings into bits, and estimates their scores as a screen does.
struct SortedEnergyScorer<'s> {
    energy: &'s SortedEnergy<'s>,
    /// `None` if the plan is full precision.
    backend: Option<SparseEnergy<'s>>,
}

impl Scorer for SortedEnergyScorer<'_> {
    fn estimate_scores(
        &mut self,
        ctx: &ExecutionContext,
        batch: PermutationBatch,
    ) -> Result<Vec<ScoreEstimate>> {
        let n = self.energy.sorted.order.len();
        let k = self.energy.sizes.len();
        let plane_count = PackedLabels::count_planes(k);
        let len_per_worker = batch.len().div_ceil(ctx.worker_count());
        let chunk_len = len_per_worker.next_multiple_of(LANES).min(RESAMPLES_PER_BLOCK);
        let bytes = ctx.worker_count()
            * (PackedLabels::estimate_bytes(n, plane_count, chunk_len)
                + SparseEnergy::estimate_bytes(0, k));
        let Some(backend) = self.backend.as_ref().filter(|_| ctx.has_available_bytes(bytes, 1))
        else {
            return estimate_by_exact_scores(self, ctx, batch);
        };
        let cost_ns = (batch.len() * n) as f64 * (0.2 * plane_count as f64 + 0.03 * k as f64);
        let chunks = ctx.map_parallel(batch.split_chunks(chunk_len), cost_ns, |ctx, chunk| {
            let mut labels = PackedLabels::new(ctx, n, plane_count, chunk.len())?;
            labels.pack_labelings(ctx, 0, chunk)?;
            ctx.advance_progress(chunk.len() as f64 / batch.len() as f64);
            backend.estimate_scores(ctx, &labels)
        })?;
        Ok(chunks.concat())
    }

    fn prefers_large_batches(&self) -> bool {
        self.energy.sizes.len() >= LARGE_ENERGY_BATCH_MIN_GROUPS
    }

    fn compute_exact_scores(
        &self,
        ctx: &ExecutionContext,
        labelings: &[&[u32]],
    ) -> Result<Vec<f64>> {
        let energy = self.energy;
        let cost_ns = labelings.len() * energy.sorted.order.len() * (8 + energy.sizes.len());
        ctx.map_parallel(labelings, cost_ns as f64, |ctx, labels| {
            Ok(energy.compute_score(&energy.compute_distances(ctx, labels)?.0))
        })
    }

    fn is_exact_score_quadratic(&self) -> bool {
        false
    }
}
