//! Scores labelings: the planned backend's sum of U, plus the linear part of the row effects.

use super::backend::GroupSumBackend;
use super::block_sums::GroupSums;
use super::lookup_table::LookupTableBackend;
use super::submatrix::SubmatrixReader;
use super::weighted_sum::WeightedSumBackend;
use super::within_group::WithinGroupBackend;
use crate::backend::cyclic_fft::FftShiftScorer;
use crate::backend::planner::{GroupSumPlan, GroupSumWorkload, plan_group_sum};
use crate::error::Result;
use crate::inference::{
    CircularShiftScorer, NullMoments, PermutationStatistic, ScoreEstimate, ScoreModel, Scorer,
    compute_labeling_key, estimate_by_exact_scores,
};
use crate::numeric::{UNIT_ROUNDOFF, dot_gathered};
use crate::pairwise::Matrix;
use crate::permutation::{PermutationBatch, PermutationLayout};
use crate::runtime::ExecutionContext;
use crate::simd::*;

impl GroupSums<'_> {
    /// Scores the circular shifts of several matrices under one contrast, matrix by matrix.
    pub fn create_joint_shift_scorer<'s>(
        all_sums: impl Iterator<Item = &'s Self>,
    ) -> impl CircularShiftScorer + 's
    where
        Self: 's,
    {
        let to_form = |sums: &'s Self| {
            sums.contrast.to_bilinear_form(sums.matrix, sums.centering.row_effects[..].into())
        };
        FftShiftScorer(all_sums.map(to_form).collect())
    }

    pub(super) fn describe_workload(&self) -> GroupSumWorkload<'_> {
        let sizes = &self.contrast.sizes;
        let weights = self.contrast.compute_within_group_weights();
        GroupSumWorkload {
            matrix: self.matrix,
            group_count: sizes.len(),
            within_group_sizes: weights.map(|w| w.iter().map(|&(group, _)| sizes[group]).collect()),
            has_cached_sums: self.cached.is_some(),
        }
    }
}

impl PermutationStatistic for GroupSums<'_> {
    fn fit_approximation(&self, ctx: &ExecutionContext) -> Result<ScoreModel> {
        self.contrast.approximate_matrix(ctx, self.matrix, &self.centering)
    }

    fn create_shift_scorer(
        &self,
        _: &ExecutionContext,
        _: &PermutationLayout,
    ) -> Result<Box<dyn CircularShiftScorer + '_>> {
        Ok(Box::new(Self::create_joint_shift_scorer(std::iter::once(self))))
    }

    fn compute_null_moments(
        &self,
        ctx: &ExecutionContext,
        observed: f64,
    ) -> Result<Option<NullMoments>> {
        Ok(Some(self.contrast.compute_null_moments(observed, self.compute_centered_norms(ctx)?)))
    }

    fn compute_typical_to_max_ratio(&self, ctx: &ExecutionContext) -> Result<f64> {
        self.matrix.compute_typical_to_max_ratio(ctx)
    }

    fn create_scorer(
        &self,
        _: &ExecutionContext,
        _: &PermutationLayout,
    ) -> Result<Box<dyn Scorer + '_>> {
        Ok(Box::new(GroupSumScorer::new(self, plan_group_sum(&self.describe_workload()))))
    }
}

pub(super) struct GroupSumScorer<'s> {
    sums: &'s GroupSums<'s>,
    plan: GroupSumPlan,
    backend: Option<Box<dyn GroupSumBackend + 's>>,
    /// The linear part's coefficient for each group. Empty if all are zero, as with equal groups.
    slopes: Vec<f64>,
    intercept: f64,
    /// A bound on the rounding error of centering and of the linear part.
    linear_error: f64,
}

impl<'s> GroupSumScorer<'s> {
    pub fn new(sums: &'s GroupSums<'s>, plan: GroupSumPlan) -> Self {
        let contrast = &sums.contrast;
        let matrix = sums.as_centered();
        let backend: Option<Box<dyn GroupSumBackend>> = match plan {
            GroupSumPlan::LookupTable => Some(Box::new(LookupTableBackend::new(matrix, contrast))),
            GroupSumPlan::WeightedSum => Some(Box::new(WeightedSumBackend::new(matrix, contrast))),
            GroupSumPlan::WithinGroup => Some(Box::new(WithinGroupBackend::new(matrix, contrast))),
            GroupSumPlan::Deferred { switch_after } => {
                Some(Box::new(DeferredBackend { sums, switch_after, count: 0, cached: None }))
            }
            GroupSumPlan::FullPrecision => None,
        };
        let (mut slopes, intercept) = contrast.compute_linear_part(&sums.centering.row_effects);
        let max_slope = slopes.iter().fold(0.0, |max, slope| slope.abs().max(max));
        if max_slope < UNIT_ROUNDOFF * contrast.find_max_weight() {
            slopes.clear();
        }
        let linear_error = compute_linear_error_bound(sums, max_slope, intercept);
        Self { sums, plan, backend, slopes, intercept, linear_error }
    }
}

impl Scorer for GroupSumScorer<'_> {
    fn estimate_scores(
        &mut self,
        ctx: &ExecutionContext,
        batch: PermutationBatch,
    ) -> Result<Vec<ScoreEstimate>> {
        let Some(backend) = &mut self.backend else {
            return estimate_by_exact_scores(self, ctx, batch);
        };
        // The linear part comes first, while another thread is still generating the next batch.
        let effects = &self.sums.centering.row_effects;
        let mut linear = vec![0.0; batch.len()];
        if !self.slopes.is_empty() {
            let largest = self.sums.contrast.find_largest_group();
            let cost_ns = 0.3 * (batch.len() * effects.len()) as f64;
            let tasks = batch.split_chunks(64).zip(linear.chunks_mut(64));
            ctx.map_parallel(tasks, cost_ns, |ctx, (chunk, linear)| {
                for (sum, labels) in linear.iter_mut().zip(chunk.iter()) {
                    *sum = match &self.slopes[..] {
                        // The larger group's slope is zero.
                        w @ [_, _] => w[1 - largest] * sum_group(ctx, effects, labels, 1 - largest),
                        slopes => dot_gathered(effects, slopes, labels),
                    };
                }
                Ok(())
            })?;
        }
        let (sums, error) = backend.sum_batch(ctx, batch)?;
        // A backend visits each pair in one order only.
        let error_bound = 2.0 * error + self.linear_error;
        let scores =
            sums.iter().zip(linear).map(|(sum, linear)| 2.0 * sum + self.intercept + linear);
        Ok(scores.map(|score| ScoreEstimate { score, error_bound }).collect())
    }

    fn prefers_large_batches(&self) -> bool {
        !matches!(self.plan, GroupSumPlan::WithinGroup)
    }

    fn compute_exact_scores(
        &self,
        ctx: &ExecutionContext,
        labelings: &[&[u32]],
    ) -> Result<Vec<f64>> {
        self.sums.map_block_sums(ctx, labelings, |sums| self.sums.contrast.score_block_sums(sums))
    }

    fn compute_cache_key(
        &self,
        ctx: &ExecutionContext,
        labels: &[u32],
    ) -> Result<Option<Vec<u64>>> {
        Ok(Some(compute_labeling_key(self.sums.matrix.source.get_row_classes(ctx)?, labels)))
    }
}

/// The bound on an estimate's error outside its backend.
///
/// Let U be exactly M - a[i] - a[j], for the computed a. The score is sum(w U) plus the linear
/// part, and a backend computes sum(w' U) for w' = w + t[i] + t[j]. Below, R bounds the sum of |M|,
/// A is the sum of |a|, W is the largest |w|, and T the largest |t|.
///
/// 1. The two sums differ by 2 t[i] times each row sum of U, and those are not exactly zero. Over
///    all rows, M's row sums have an error of 9 u R. The two roundings of their scaled total add
///    2 u R n / (n - 2), and the two of each a[i] add 4 u (n - 1) A. At n = 2, U is zero.
/// 2. Centering rounds a[i] + a[j], which adds 2 u (n - 1) A (W + 2 T).
/// 3. A slope is rounded once, n times in the dot product, and once as that is added. If the slopes
///    were dropped, all were below u W, which adds u W A.
/// 4. The intercept is rounded once, and twice more as the score is assembled.
/// 5. The exact score is a compensated sum, rounded once: u W R.
fn compute_linear_error_bound(sums: &GroupSums, max_slope: f64, intercept: f64) -> f64 {
    // Eight along a lane or four across lanes, and one at the end of the compensated sum.
    const ROW_SUM_ROUNDINGS: f64 = 9.0;
    // For products of errors, and the rounding of the bound itself.
    const SAFETY_FACTOR: f64 = 1.01;
    let max_weight = sums.contrast.find_max_weight();
    let max_shift = sums.contrast.find_max_shift();
    let n = sums.matrix.n() as f64;
    let entries: f64 = sums.iter_row_magnitudes().sum();
    let effects: f64 = sums.centering.row_effects.iter().map(|effect| effect.abs()).sum();
    // Cached sums are of entries that may have been rounded differently, as on another machine.
    let cached_roundings =
        sums.cached.as_ref().map_or(0.0, |_| 2.0 * sums.compute_relative_error() / UNIT_ROUNDOFF);
    let row_sums = (ROW_SUM_ROUNDINGS + cached_roundings + 2.0 * n / (n - 2.0).max(1.0)) * entries
        + 4.0 * (n - 1.0) * effects;
    let steps = [
        2.0 * max_shift * row_sums,
        2.0 * (n - 1.0) * effects * (max_weight + 2.0 * max_shift),
        ((n + 2.0) * max_slope + max_weight) * effects,
        3.0 * intercept.abs(),
        max_weight * entries,
    ];
    SAFETY_FACTOR * UNIT_ROUNDOFF * steps.iter().sum::<f64>()
}

/// The sum of the `values` whose label is `group`, where all `labels` are 0 or 1.
fn sum_group(ctx: &ExecutionContext, values: &[f64], labels: &[u32], group: usize) -> f64 {
    let (vectors, tail) = values.as_chunks();
    let (label_vectors, tail_labels) = labels.as_chunks::<LANES>();
    let sum = vectorized!(ctx.simd_level, simd => {
        let mut sum = F64x16::splat(simd, 0.0);
        let mut mask = [0.0; LANES];
        for (values, labels) in vectors.iter().zip(label_vectors) {
            for lane in 0..LANES {
                mask[lane] = f64::from((labels[lane] ^ group as u32 ^ 1) as i32);
            }
            sum = F64x16::load(simd, values).mul_add(F64x16::load(simd, &mask), sum);
        }
        sum.reduce_sum()
    });
    let members = tail.iter().zip(tail_labels).filter(|&(_, &label)| label as usize == group);
    members.fold(sum, |sum, (value, _)| sum + value)
}

/// Sums `switch_after` labelings within groups. Then caches the matrix, and uses lookup tables.
struct DeferredBackend<'s> {
    sums: &'s GroupSums<'s>,
    switch_after: usize,
    /// The number of labelings requested so far.
    count: usize,
    cached: Option<Matrix<'s>>,
}

impl GroupSumBackend for DeferredBackend<'_> {
    fn sum_batch(
        &mut self,
        ctx: &ExecutionContext,
        batch: PermutationBatch,
    ) -> Result<(Vec<f64>, f64)> {
        let GroupSums { matrix, contrast, centering, .. } = self.sums;
        self.count += batch.len();
        if self.count > self.switch_after && self.cached.is_none() {
            self.cached = Some(matrix.with_distance_cache(ctx)?);
        }
        let Some(matrix) = &self.cached else {
            return WithinGroupBackend::new(self.sums.as_centered(), contrast)
                .sum_batch(ctx, batch);
        };
        let matrix = SubmatrixReader { matrix, centering: Some(centering) };
        LookupTableBackend::new(matrix, contrast).sum_batch(ctx, batch)
    }
}
