//! The max statistic: the largest of several scores, each standardized by its null moments.
//!
//! The maximum is recomputed for every permutation, so the selection keeps the p-value valid.

use super::statistic::{
    CircularShiftScorer, NullMoments, PermutationStatistic, ScoreEstimate, Scorer,
};
use super::tie_tolerance::ObservedScore;
use crate::error::Result;
use crate::numeric::{ScaleFactor, UNIT_ROUNDOFF};
use crate::permutation::{PermutationBatch, PermutationLayout};
use crate::runtime::ExecutionContext;

/// A score is included only if its null standard deviation exceeds this multiple of its error bound.
const MIN_SD_TO_ERROR_RATIO: f64 = 65536.0;
/// Below this standard deviation, the squares from which it is computed would underflow.
const MIN_SD: f64 = 1e-120;

/// Maps a score to its z-score under unrestricted permutation.
#[derive(Clone, Copy)]
pub(crate) struct Standardizer {
    observed: f64,
    moments: NullMoments,
    zscore_error: f64,
}

impl Standardizer {
    /// `None` if the null distribution is degenerate.
    pub fn from_statistic(
        ctx: &ExecutionContext,
        statistic: &dyn PermutationStatistic,
        observed: f64,
        error_bound: f64,
    ) -> Result<Option<Self>> {
        let min_sd = (MIN_SD_TO_ERROR_RATIO * error_bound).max(MIN_SD);
        let moments = statistic
            .compute_null_moments(ctx, observed)?
            .filter(|moments| moments.standard_deviation > min_sd);
        Ok(moments.map(|moments| Self {
            observed,
            moments,
            zscore_error: error_bound / moments.standard_deviation,
        }))
    }

    fn compute_zscore(&self, score: f64) -> f64 {
        ((score - self.observed) + self.moments.deviation) / self.moments.standard_deviation
    }

    /// Standardizes `estimates`, and folds them into each permutation's `bounds`.
    fn update_bounds(&self, bounds: &mut Vec<MaxBounds>, estimates: &[ScoreEstimate]) {
        bounds.resize(estimates.len(), [f64::NEG_INFINITY; 3]);
        for (bounds, estimate) in bounds.iter_mut().zip(estimates) {
            let z = self.compute_zscore(estimate.score);
            // The three operations of the z-score round both the estimate and the exact score.
            let offset = (estimate.score - self.observed).abs();
            let magnitude = offset + estimate.error_bound + self.moments.deviation.abs();
            let error = (estimate.error_bound + 8.0 * UNIT_ROUNDOFF * magnitude)
                / self.moments.standard_deviation;
            let member = if z.is_finite() { [z, z - error, z + error] } else { [f64::INFINITY; 3] };
            *bounds = [0, 1, 2].map(|k| bounds[k].max(member[k]));
        }
    }
}

/// The estimate, lower bound and upper bound of one permutation's maximum.
type MaxBounds = [f64; 3];

fn convert_bounds(bounds: Vec<MaxBounds>) -> Vec<ScoreEstimate> {
    let to_estimate = |[score, lower, upper]: MaxBounds| ScoreEstimate {
        score,
        error_bound: (score - lower).max(upper - score) + 2.0 * UNIT_ROUNDOFF * score.abs(),
    };
    bounds.into_iter().map(to_estimate).collect()
}

/// Statistics, or their scorers, each with its standardizer.
pub(crate) struct MaxStatistic<T>(Vec<(T, Standardizer)>);

/// A max statistic whose members' circular shifts are cheaper to score in one pass.
pub(crate) struct JointMaxStatistic<'s> {
    pub max_statistic: MaxStatistic<&'s dyn PermutationStatistic>,
    /// Returns the estimates of the members that have a standardizer, concatenated.
    pub shift_scorer: &'s dyn CircularShiftScorer,
}

impl<'s> MaxStatistic<&'s dyn PermutationStatistic> {
    /// Also returns the observed maximum and the index of the first candidate that attains it within
    /// rounding error. `None` if no candidate has a standardizer.
    pub fn from_members(
        candidates: impl IntoIterator<Item = (&'s dyn PermutationStatistic, Option<Standardizer>)>,
    ) -> Option<(Self, ObservedScore, usize)> {
        let (indices, members): (Vec<_>, Vec<_>) = (candidates.into_iter().enumerate())
            .filter_map(|(index, (statistic, standardizer))| {
                Some((index, (statistic, standardizer?)))
            })
            .unzip();
        let get_zscore = |member: &(_, Standardizer)| member.1.compute_zscore(member.1.observed);
        let score = members.iter().map(get_zscore).reduce(f64::max)?;
        let error = members.iter().map(|member| member.1.zscore_error).fold(0.0, f64::max)
            + 4.0 * UNIT_ROUNDOFF * score.abs();
        let argmax = members.iter().position(|member| get_zscore(member) >= score - 2.0 * error)?;
        Some((Self(members), ObservedScore::new(score, error, ScaleFactor::ONE), indices[argmax]))
    }

    fn map_members<T>(
        &self,
        map: impl Fn(&'s dyn PermutationStatistic) -> Result<T>,
    ) -> Result<MaxStatistic<T>> {
        let members = self.0.iter().map(|&(member, standardizer)| Ok((map(member)?, standardizer)));
        members.collect::<Result<_>>().map(MaxStatistic)
    }
}

impl PermutationStatistic for MaxStatistic<&dyn PermutationStatistic> {
    fn create_scorer(
        &self,
        ctx: &ExecutionContext,
        layout: &PermutationLayout,
    ) -> Result<Box<dyn Scorer + '_>> {
        Ok(Box::new(self.map_members(|member| member.create_scorer(ctx, layout))?))
    }

    fn create_shift_scorer(
        &self,
        ctx: &ExecutionContext,
        layout: &PermutationLayout,
    ) -> Result<Box<dyn CircularShiftScorer + '_>> {
        Ok(Box::new(self.map_members(|member| member.create_shift_scorer(ctx, layout))?))
    }

    /// Standardizing removes any term that is common to all permutations.
    fn compute_typical_to_max_ratio(&self, _: &ExecutionContext) -> Result<f64> {
        Ok(1.0)
    }
}

impl Scorer for MaxStatistic<Box<dyn Scorer + '_>> {
    fn estimate_scores(
        &mut self,
        ctx: &ExecutionContext,
        batch: PermutationBatch,
    ) -> Result<Vec<ScoreEstimate>> {
        let mut bounds = Vec::new();
        let member_count = self.0.len();
        for (scorer, standardizer) in &mut self.0 {
            let estimates = scorer.estimate_scores(&ctx.split_progress(member_count), batch)?;
            standardizer.update_bounds(&mut bounds, &estimates);
        }
        Ok(convert_bounds(bounds))
    }

    fn compute_exact_scores(
        &self,
        ctx: &ExecutionContext,
        permutations: &[&[u32]],
    ) -> Result<Vec<f64>> {
        let mut maxima = vec![f64::NEG_INFINITY; permutations.len()];
        for (scorer, standardizer) in &self.0 {
            let pairs = maxima.iter_mut().zip(scorer.compute_exact_scores(ctx, permutations)?);
            pairs.for_each(|(max, score)| *max = max.max(standardizer.compute_zscore(score)));
        }
        Ok(maxima)
    }

    fn compute_cache_key(
        &self,
        ctx: &ExecutionContext,
        permutation: &[u32],
    ) -> Result<Option<Vec<u64>>> {
        let keys = self.0.iter().map(|(scorer, _)| scorer.compute_cache_key(ctx, permutation));
        Ok(keys.collect::<Result<Option<Vec<_>>>>()?.map(|keys| keys.concat()))
    }
}

impl CircularShiftScorer for MaxStatistic<Box<dyn CircularShiftScorer + '_>> {
    fn bytes_per_cycle(&self, ctx: &ExecutionContext, n: usize) -> usize {
        let member_bytes = self.0.iter().map(|(scorer, _)| scorer.bytes_per_cycle(ctx, n));
        member_bytes.max().unwrap_or(0) + n * size_of::<MaxBounds>()
    }

    fn estimate_scores(
        &self,
        ctx: &ExecutionContext,
        fixed_rows: &[u32],
        cycles: PermutationBatch,
    ) -> Result<Vec<ScoreEstimate>> {
        let mut bounds = Vec::new();
        for (scorer, standardizer) in &self.0 {
            let estimates =
                scorer.estimate_scores(&ctx.split_progress(self.0.len()), fixed_rows, cycles)?;
            standardizer.update_bounds(&mut bounds, &estimates);
        }
        Ok(convert_bounds(bounds))
    }
}

impl PermutationStatistic for JointMaxStatistic<'_> {
    fn create_scorer(
        &self,
        ctx: &ExecutionContext,
        layout: &PermutationLayout,
    ) -> Result<Box<dyn Scorer + '_>> {
        self.max_statistic.create_scorer(ctx, layout)
    }

    fn create_shift_scorer(
        &self,
        _: &ExecutionContext,
        _: &PermutationLayout,
    ) -> Result<Box<dyn CircularShiftScorer + '_>> {
        Ok(Box::new(self))
    }

    fn compute_typical_to_max_ratio(&self, ctx: &ExecutionContext) -> Result<f64> {
        self.max_statistic.compute_typical_to_max_ratio(ctx)
    }
}

impl CircularShiftScorer for &JointMaxStatistic<'_> {
    fn bytes_per_cycle(&self, ctx: &ExecutionContext, n: usize) -> usize {
        self.shift_scorer.bytes_per_cycle(ctx, n) + n * size_of::<MaxBounds>()
    }

    fn estimate_scores(
        &self,
        ctx: &ExecutionContext,
        fixed_rows: &[u32],
        cycles: PermutationBatch,
    ) -> Result<Vec<ScoreEstimate>> {
        let estimates = self.shift_scorer.estimate_scores(ctx, fixed_rows, cycles)?;
        let by_member = estimates.chunks(cycles.len() * fixed_rows.len());
        let mut bounds = Vec::new();
        for ((_, standardizer), estimates) in self.max_statistic.0.iter().zip(by_member) {
            standardizer.update_bounds(&mut bounds, estimates);
        }
        Ok(convert_bounds(bounds))
    }
}
