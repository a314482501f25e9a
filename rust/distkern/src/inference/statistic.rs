//! The traits through which a statistic is calibrated.

use super::asymptotic::ScoreModel;
use crate::capabilities::Feature;
use crate::error::Result;
use crate::permutation::{PermutationBatch, PermutationLayout};
use crate::runtime::ExecutionContext;

/// A score, and a rigorous bound on its distance from the full-precision one.
#[derive(Clone, Copy)]
pub(crate) struct ScoreEstimate {
    pub score: f64,
    pub error_bound: f64,
}

/// The first two null moments of a score, relative to its observed value.
#[derive(Clone, Copy)]
pub(crate) struct NullMoments {
    /// The observed score minus the null mean.
    pub deviation: f64,
    pub standard_deviation: f64,
}

impl NullMoments {
    /// For the inner product of two U-centered matrices with Frobenius norms `pair_norms`, plus that
    /// of two centered vectors with norms `row_norms`. The two are uncorrelated under permutation.
    pub fn new(n: usize, deviation: f64, pair_norms: [f64; 2], row_norms: [f64; 2]) -> Self {
        let n = n as f64;
        let [a, b] = pair_norms;
        // A U-centered matrix of fewer than four rows is zero.
        let pair_sd = if n < 4.0 { 0.0 } else { a * b * (2.0 / (n * (n - 3.0))).sqrt() };
        let row_sd = row_norms[0] * row_norms[1] / (n - 1.0).sqrt();
        Self { deviation, standard_deviation: pair_sd.hypot(row_sd) }
    }

    /// NaN if the standard deviation is explained by the score's rounding `error_bound`.
    pub fn compute_zscore(self, error_bound: f64) -> f64 {
        let is_resolved = self.standard_deviation > 4.0 * error_bound;
        if is_resolved { self.deviation / self.standard_deviation } else { f64::NAN }
    }
}

/// A statistic that can be calibrated. It is shared between threads.
pub(crate) trait PermutationStatistic: Sync {
    /// A scorer for permutations in the given `layout`.
    fn create_scorer(
        &self,
        ctx: &ExecutionContext,
        layout: &PermutationLayout,
    ) -> Result<Box<dyn Scorer + '_>>;

    /// A scorer for cycles, if the score is an inner product of two matrices.
    fn create_shift_scorer(
        &self,
        _: &ExecutionContext,
        _: &PermutationLayout,
    ) -> Result<Box<dyn CircularShiftScorer + '_>> {
        Feature::Cycles.reject_option("is not available for this statistic")
    }

    /// The moments and eigenvalues of the score's null distribution under unrestricted permutation.
    fn fit_approximation(&self, _: &ExecutionContext) -> Result<ScoreModel> {
        Feature::Approximate.reject_option("is not available for this statistic")
    }

    /// Exact moments under unrestricted permutation, if the score is an inner product of two matrices.
    fn compute_null_moments(
        &self,
        _: &ExecutionContext,
        _observed: f64,
    ) -> Result<Option<NullMoments>> {
        Ok(None)
    }

    /// A typical term of the score over the largest term, which limits the tie tolerance.
    fn compute_typical_to_max_ratio(&self, ctx: &ExecutionContext) -> Result<f64>;
}

/// Scores permutations for one run of the counting loop, and owns that run's scratch buffers.
pub(crate) trait Scorer: Send + Sync {
    /// Estimates the score of each permutation, with an error bound.
    fn estimate_scores(
        &mut self,
        ctx: &ExecutionContext,
        batch: PermutationBatch,
    ) -> Result<Vec<ScoreEstimate>>;

    /// Whether a batch has a fixed cost to amortize, such as computing a matrix.
    fn prefers_large_batches(&self) -> bool {
        true
    }

    /// Scores a few permutations at full precision.
    fn compute_exact_scores(
        &self,
        ctx: &ExecutionContext,
        permutations: &[&[u32]],
    ) -> Result<Vec<f64>>;

    /// Whether each exact score takes a pass over all pairs of rows.
    fn is_exact_score_quadratic(&self) -> bool {
        true
    }

    /// A key that is equal only for permutations with equal scores, if that is much cheaper to
    /// compute than the score. It avoids rescoring every resample of heavily tied data.
    fn compute_cache_key(
        &self,
        _ctx: &ExecutionContext,
        _permutation: &[u32],
    ) -> Result<Option<Vec<u64>>> {
        Ok(None)
    }
}

/// Scores all n circular shifts of a permutation at once.
pub(crate) trait CircularShiftScorer: Sync {
    /// The memory that each cycle of a batch requires. The caller reserves it.
    fn bytes_per_cycle(&self, ctx: &ExecutionContext, n: usize) -> usize;

    /// For each cycle v, and each shift s from 0 to n - 1, the score when the row `fixed_rows[i]` is
    /// paired with the row or label `v[(i - s) mod n]`.
    fn estimate_scores(
        &self,
        ctx: &ExecutionContext,
        fixed_rows: &[u32],
        cycles: PermutationBatch,
    ) -> Result<Vec<ScoreEstimate>>;
}

/// Estimates with zero error, for inputs that no faster backend supports.
pub(crate) fn estimate_by_exact_scores(
    scorer: &impl Scorer,
    ctx: &ExecutionContext,
    batch: PermutationBatch,
) -> Result<Vec<ScoreEstimate>> {
    let mut estimates = Vec::with_capacity(batch.len());
    for chunk in batch.split_chunks(256) {
        let scores = scorer
            .compute_exact_scores(&ctx.without_progress(), &chunk.iter().collect::<Vec<_>>())?;
        estimates.extend(scores.into_iter().map(|score| ScoreEstimate { score, error_bound: 0.0 }));
        ctx.advance_progress(chunk.len() as f64 / batch.len() as f64);
    }
    Ok(estimates)
}

/// The contingency table of `classes` by `labels`, which determines the labeling's score.
pub(crate) fn compute_labeling_key(classes: &[u32], labels: &[u32]) -> Vec<u64> {
    let group_count = labels.iter().copied().fold(0, u32::max) as u64 + 1;
    let to_cell = |(&class, &label)| u64::from(class) * group_count + u64::from(label);
    tabulate_counts(classes.iter().zip(labels).map(to_cell).collect())
}

/// Each distinct value of `cells`, in ascending order, followed by its count.
pub(crate) fn tabulate_counts(mut cells: Vec<u64>) -> Vec<u64> {
    let max_cell = cells.iter().copied().fold(0, u64::max);
    if max_cell >= 2 * cells.len() as u64 {
        cells.sort_unstable();
        return cells.chunk_by(PartialEq::eq).flat_map(|run| [run[0], run.len() as u64]).collect();
    }
    // Four counters for each cell break the dependency chain in a run of equal cells.
    let mut counts = vec![[0u32; 4]; max_cell as usize + 1];
    cells.iter().enumerate().for_each(|(k, &cell)| counts[cell as usize][k % 4] += 1);
    let totals = counts.iter().map(|counters| u64::from(counters.iter().sum::<u32>()));
    (0..).zip(totals).filter(|&(_, total)| total > 0).flat_map(<[u64; 2]>::from).collect()
}
