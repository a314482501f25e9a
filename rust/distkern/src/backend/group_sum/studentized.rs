//! The studentized ratio of one factor: F2 of Anderson and others (2017), with a floor.
//!
//! With N and R the sums of squares between and within groups, F is proportional to N / R. The
//! studentized ratio is N / max(D, R / 4), where D weights each group's sum of squares so that its
//! expectation is proportional to that of N even if the groups' dispersions differ.
//!
//! The score is the value of N at which F would equal that ratio. Unlike the ratio, it is finite
//! for completely separated groups, and its null moments are close to those of N.

use super::block_sums::GroupSums;
use super::contrast::{Contrast, GroupPairTable};
use crate::error::Result;
use crate::inference::{
    CircularShiftScorer, NullMoments, ObservedScore, PermutationStatistic, ScoreEstimate,
    ScoreModel, Scorer,
};
use crate::numeric::{DoubleDouble, ScaleFactor, UNIT_ROUNDOFF, dot_gathered};
use crate::pairwise::Matrix;
use crate::permutation::{PermutationBatch, PermutationLayout};
use crate::runtime::ExecutionContext;
use crate::simd::*;

/// The floor of the denominator, as a fraction of R. Without one, a resample with a constant
/// group has an enormous ratio, and tests of sparse counts lose their power.
pub(crate) const DENOMINATOR_FLOOR: f64 = 0.25;
/// Circular shifts whose denominators are accumulated together in the L1 cache.
const SHIFTS_PER_TASK: usize = 1024;

/// The studentized ratio of a distance matrix, ready for calibration.
pub(crate) struct StudentizedRatio<'m> {
    between: GroupSums<'m>,
    denominator: GroupSums<'m>,
    /// N + R.
    total: f64,
    two_group_form: Option<TwoGroupForm>,
}

/// For two groups, D is an affine function of N and the diagonal of the centered matrix G, so that
/// one summation serves both. A group's sum of squares is its sum of G[i,i] minus N (1 - size / n).
struct TwoGroupForm {
    diagonal: Vec<f64>,
    smaller_group: usize,
    /// The coefficient of the smaller group's sum of G[i,i].
    diagonal_slope: f64,
    between_slope: f64,
    intercept: f64,
    rounding_error: f64,
}

/// Each group's weight in D. They are 1 for groups of equal size, where D is R.
fn compute_group_weights(sizes: &[usize]) -> Vec<f64> {
    let row_count = sizes.iter().sum::<usize>() as f64;
    let group_count = sizes.len() as f64;
    let singleton_count = sizes.iter().filter(|&&size| size == 1).count() as f64;
    // A group of one row has no dispersion estimate, so it uses the pooled residual.
    let pooled_weight = singleton_count * (1.0 - 1.0 / row_count);
    let compute_weight = |&size: &usize| {
        let weight = (1.0 - size as f64 / row_count) / (size - 1).max(1) as f64;
        (weight * (row_count - group_count) + pooled_weight) / (group_count - 1.0)
    };
    sizes.iter().map(compute_weight).collect()
}

impl<'m> GroupSums<'m> {
    /// The block sums of a distance matrix, under the contrast whose score is N.
    pub fn from_anova_contrast(
        ctx: &ExecutionContext,
        matrix: &'m Matrix<'m>,
        labels: &[u32],
        sizes: &[usize],
    ) -> Result<Self> {
        let half = DoubleDouble::from(0.5);
        let overall = half / labels.len() as f64;
        let within = sizes.iter().map(|&size| overall - half / size as f64).collect();
        Self::new(ctx, matrix, labels, Contrast::from_diagonal(sizes, within, overall), false)
    }

    /// N + R, for a distance matrix.
    pub fn compute_total_sum_of_squares(&self) -> f64 {
        (self.block_sums.iter_cells().sum::<DoubleDouble>() / (2 * self.matrix.n()) as f64).to_f64()
    }
}

impl<'m> StudentizedRatio<'m> {
    /// `between` comes from [`GroupSums::from_anova_contrast`]. `None` if the total sum of squares
    /// or the residual degrees of freedom are zero.
    pub fn new(between: &GroupSums<'m>) -> Option<Self> {
        let sizes = &between.contrast.sizes;
        let total = between.compute_total_sum_of_squares();
        if total <= between.compute_error_bound() || sizes.len() == between.matrix.n() {
            return None;
        }
        let weights = compute_group_weights(sizes);
        let within = (weights.iter().zip(sizes))
            .map(|(&weight, &size)| DoubleDouble::from(weight) / (2 * size) as f64);
        let contrast = Contrast::from_diagonal(sizes, within.collect(), DoubleDouble::default());
        Some(Self {
            between: between.with_contrast(between.contrast.clone()),
            denominator: between.with_contrast(contrast),
            total,
            two_group_form: (sizes.len() == 2).then(|| TwoGroupForm::new(between, &weights)),
        })
    }

    /// The observed D, before the floor.
    pub fn compute_weighted_residual(&self) -> f64 {
        self.denominator.compute_score()
    }

    /// The score's denominator is at least a quarter of the total. So its slope is at most 4 in N,
    /// with 1 more through the floor, and at most 4 |score| / total in D.
    pub fn compute_observed_score(&self) -> ObservedScore {
        let score = self.score_block_sums(&self.between.block_sums);
        let denominator_slope = 4.0 * score.abs() / self.total;
        let error = 5.0 * self.between.compute_error_bound()
            + denominator_slope * self.denominator.compute_error_bound()
            + 8.0 * UNIT_ROUNDOFF * score.abs();
        let is_nonnegative = self.between.matrix.is_definite();
        ObservedScore { is_nonnegative, ..ObservedScore::new(score, error, ScaleFactor::ONE) }
    }

    fn apply_floor(&self, between: f64, denominator: f64) -> f64 {
        denominator.max(DENOMINATOR_FLOOR * (self.total - between)).max(0.0)
    }

    /// Non-Euclidean distances can make N negative. Leaving it out of the divisor there keeps the
    /// score increasing in the ratio.
    fn compute_score(&self, between: f64, denominator: f64) -> f64 {
        self.total * (between / (between.max(0.0) + self.apply_floor(between, denominator)))
    }

    fn score_block_sums(&self, sums: &GroupPairTable) -> f64 {
        let between = self.between.contrast.score_block_sums(sums);
        self.compute_score(between, self.denominator.contrast.score_block_sums(sums))
    }

    /// The score is monotone in N and in D, so its extremes lie at the corners of their intervals.
    /// Each evaluation is rounded at most six times.
    fn combine_estimates(
        &self,
        between: Vec<ScoreEstimate>,
        denominators: Vec<ScoreEstimate>,
    ) -> Vec<ScoreEstimate> {
        let combine = |(n, d): (ScoreEstimate, ScoreEstimate)| {
            let score = self.compute_score(n.score, d.score);
            let [low, high] = [n.score - n.error_bound, n.score + n.error_bound];
            let lowest = self.compute_score(low, d.score + d.error_bound.copysign(low));
            let highest = self.compute_score(high, d.score - d.error_bound.copysign(high));
            let error = (score - lowest).max(highest - score);
            let error_bound = error + 16.0 * UNIT_ROUNDOFF * (score.abs() + error);
            ScoreEstimate { score, error_bound }
        };
        between.into_iter().zip(denominators).map(combine).collect()
    }
}

impl TwoGroupForm {
    /// Rounding: a row sum and the total each have an error of 10 roundoffs of their magnitudes,
    /// and summing G[i,i] over a group takes n more. The magnitudes of those terms, and of the
    /// full-precision D's, sum to at most 3 / (2 n) of the entries' magnitudes.
    fn new(between: &GroupSums, weights: &[f64]) -> Self {
        let row_count = between.matrix.n() as f64;
        let total = between.compute_total_sum_of_squares();
        let larger = between.contrast.find_largest_group();
        let smaller = 1 - larger;
        let fraction = between.contrast.sizes[smaller] as f64 / row_count;
        let magnitude = 1.5 * between.iter_row_magnitudes().sum::<f64>() / row_count;
        let relative_error = (row_count + 32.0) * UNIT_ROUNDOFF;
        Self {
            diagonal: between.row_sums().iter().map(|sum| (sum - total) / row_count).collect(),
            smaller_group: smaller,
            diagonal_slope: weights[smaller] - weights[larger],
            between_slope: -(weights[smaller] * (1.0 - fraction) + weights[larger] * fraction),
            intercept: weights[larger] * total,
            rounding_error: relative_error * magnitude * (weights[0] + weights[1]),
        }
    }

    fn estimate_denominators(
        &self,
        between: &[ScoreEstimate],
        diagonal_sums: Vec<Vec<f64>>,
    ) -> Vec<ScoreEstimate> {
        let estimate = |(between, sum): (&ScoreEstimate, f64)| ScoreEstimate {
            score: self.intercept + self.diagonal_slope * sum + self.between_slope * between.score,
            error_bound: self.between_slope.abs() * between.error_bound + self.rounding_error,
        };
        between.iter().zip(diagonal_sums.into_iter().flatten()).map(estimate).collect()
    }

    /// The smaller group's sum of G[i,i] under each labeling, in chunks.
    fn sum_labelings(
        &self,
        ctx: &ExecutionContext,
        labelings: PermutationBatch,
    ) -> Result<Vec<Vec<f64>>> {
        let mask = [0, 1].map(|group| f64::from(group == self.smaller_group));
        let cost_ns = 0.3 * (labelings.len() * self.diagonal.len()) as f64;
        ctx.map_parallel(labelings.split_tasks(), cost_ns, |_, chunk| {
            Ok(chunk.iter().map(|labels| dot_gathered(&self.diagonal, &mask, labels)).collect())
        })
    }

    /// The same under each circular shift of each of the `cycles`.
    fn sum_shifts(
        &self,
        ctx: &ExecutionContext,
        fixed: &[u32],
        cycles: PermutationBatch,
    ) -> Result<Vec<Vec<f64>>> {
        let row_count = fixed.len();
        let wrapped: Vec<f64> =
            fixed.iter().chain(fixed).map(|&row| self.diagonal[row as usize]).collect();
        let tasks = cycles.iter().flat_map(|labels| {
            (0..row_count).step_by(SHIFTS_PER_TASK).map(move |first_shift| (labels, first_shift))
        });
        let cost_ns = 0.1 * (cycles.len() * row_count * row_count) as f64;
        ctx.map_parallel(tasks.collect::<Vec<_>>(), cost_ns, |ctx, (labels, first_shift)| {
            ctx.check_cancelled()?;
            let mut sums = vec![0.0; SHIFTS_PER_TASK.min(row_count - first_shift)];
            let members = (0..row_count).filter(|&i| labels[i] as usize == self.smaller_group);
            vectorized!(ctx.simd_level, _simd => for member in members {
                for (sum, value) in sums.iter_mut().zip(&wrapped[member + first_shift..]) {
                    *sum += value;
                }
            });
            Ok(sums)
        })
    }
}

/// The backends that estimate N and, unless the two-group form gives it, D.
struct RatioBackends<'s, T: ?Sized> {
    ratio: &'s StudentizedRatio<'s>,
    between: Box<T>,
    denominator: Box<T>,
}

impl PermutationStatistic for StudentizedRatio<'_> {
    fn create_scorer(
        &self,
        ctx: &ExecutionContext,
        layout: &PermutationLayout,
    ) -> Result<Box<dyn Scorer + '_>> {
        let between = self.between.create_scorer(ctx, layout)?;
        let denominator = self.denominator.create_scorer(ctx, layout)?;
        Ok(Box::new(RatioBackends { ratio: self, between, denominator }))
    }

    fn create_shift_scorer(
        &self,
        ctx: &ExecutionContext,
        layout: &PermutationLayout,
    ) -> Result<Box<dyn CircularShiftScorer + '_>> {
        let between = self.between.create_shift_scorer(ctx, layout)?;
        let denominator = self.denominator.create_shift_scorer(ctx, layout)?;
        Ok(Box::new(RatioBackends { ratio: self, between, denominator }))
    }

    /// A resample reaches the observed N / D if and only if its D N* - N D* is at least 0, which is
    /// a contrast. Ignoring the smaller of the observed D and floor can only increase the p-value.
    fn fit_approximation(&self, ctx: &ExecutionContext) -> Result<ScoreModel> {
        let GroupSums { matrix, centering, contrast, block_sums: sums, .. } = &self.between;
        let between = self.between.compute_score();
        let denominator = self.denominator.compute_score();
        let score = self.compute_score(between, denominator);
        let is_floored = self.apply_floor(between, denominator) > denominator;
        let slope = if is_floored { 0.0 } else { score / self.total };
        let get_weight = |a: usize, b: usize| {
            contrast.weights[[a, b]] * (1.0 - slope)
                - self.denominator.contrast.weights[[a, b]] * slope
        };
        let within = (0..contrast.sizes.len()).map(|a| get_weight(a, a)).collect();
        let linear = Contrast::from_diagonal(&contrast.sizes, within, get_weight(0, 1));
        let mut approximation = linear.approximate_matrix(ctx, matrix, centering)?;
        approximation.mean += score - linear.score_block_sums(sums);
        Ok(approximation)
    }

    fn compute_null_moments(
        &self,
        ctx: &ExecutionContext,
        observed: f64,
    ) -> Result<Option<NullMoments>> {
        self.between.compute_null_moments(ctx, observed)
    }

    fn compute_typical_to_max_ratio(&self, ctx: &ExecutionContext) -> Result<f64> {
        self.between.compute_typical_to_max_ratio(ctx)
    }
}

impl<'s> Scorer for RatioBackends<'s, dyn Scorer + 's> {
    fn estimate_scores(
        &mut self,
        ctx: &ExecutionContext,
        batch: PermutationBatch,
    ) -> Result<Vec<ScoreEstimate>> {
        let Some(form) = &self.ratio.two_group_form else {
            let between = self.between.estimate_scores(&ctx.split_progress(2), batch)?;
            let denominators = self.denominator.estimate_scores(&ctx.split_progress(2), batch)?;
            return Ok(self.ratio.combine_estimates(between, denominators));
        };
        let diagonal_sums = form.sum_labelings(ctx, batch)?;
        let between = self.between.estimate_scores(ctx, batch)?;
        let denominators = form.estimate_denominators(&between, diagonal_sums);
        Ok(self.ratio.combine_estimates(between, denominators))
    }

    fn prefers_large_batches(&self) -> bool {
        self.between.prefers_large_batches()
    }

    fn compute_exact_scores(
        &self,
        ctx: &ExecutionContext,
        labelings: &[&[u32]],
    ) -> Result<Vec<f64>> {
        self.ratio.between.map_block_sums(ctx, labelings, |sums| self.ratio.score_block_sums(sums))
    }

    fn compute_cache_key(
        &self,
        ctx: &ExecutionContext,
        labels: &[u32],
    ) -> Result<Option<Vec<u64>>> {
        self.between.compute_cache_key(ctx, labels)
    }
}

impl<'s> CircularShiftScorer for RatioBackends<'s, dyn CircularShiftScorer + 's> {
    fn bytes_per_cycle(&self, ctx: &ExecutionContext, n: usize) -> usize {
        self.between.bytes_per_cycle(ctx, n) + 3 * n * size_of::<ScoreEstimate>()
    }

    fn estimate_scores(
        &self,
        ctx: &ExecutionContext,
        fixed: &[u32],
        cycles: PermutationBatch,
    ) -> Result<Vec<ScoreEstimate>> {
        let Some(form) = &self.ratio.two_group_form else {
            let between = self.between.estimate_scores(&ctx.split_progress(2), fixed, cycles)?;
            let denominators =
                self.denominator.estimate_scores(&ctx.split_progress(2), fixed, cycles)?;
            return Ok(self.ratio.combine_estimates(between, denominators));
        };
        let between = self.between.estimate_scores(ctx, fixed, cycles)?;
        let denominators =
            form.estimate_denominators(&between, form.sum_shifts(ctx, fixed, cycles)?);
        Ok(self.ratio.combine_estimates(between, denominators))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::test_support::{InputKind, check_error_bounds};

    #[test]
    fn studentized_estimates_are_within_bound() {
        let kinds = [InputKind::Multivariate, InputKind::Univariate];
        check_error_bounds("studentized ratio", &[7, 37, 100], &kinds, |case| {
            let matrix = case.build_matrix(0)?;
            let layout = PermutationLayout::from_input_order(case.n, 1);
            for sizes in case.list_group_sizes(&[2, 3, 12]) {
                let labelings = case.sample_labelings(&sizes);
                let between =
                    GroupSums::from_anova_contrast(case.ctx, &matrix, &labelings[0], &sizes)?;
                if let Some(ratio) = StudentizedRatio::new(&between) {
                    let mut scorer = ratio.create_scorer(case.ctx, &layout)?;
                    case.assert_estimates_within_bounds(&mut *scorer, &labelings)?;
                }
            }
            Ok(())
        });
    }
}
