//! The circular shift test of two series, on the maximum score over a window of lags.

use super::exceedance_counter::ExceedanceCounter;
use super::outcome::Outcome;
use super::refinement::{compute_max_rescored, refine_near_ties};
use super::statistic::{PermutationStatistic, ScoreEstimate};
use super::tie_tolerance::ObservedScore;
use crate::error::Result;
use crate::permutation::{PermutationBatch, PermutationLayout};
use crate::runtime::{ExecutionContext, Stage};

/// The row indices `(t + lag) mod n`, for t from 0 to `n - 1`.
pub(crate) fn build_lagged_rows(n: usize, lag: isize) -> Vec<u32> {
    let start = lag.rem_euclid(n as isize) as u32;
    (start..n as u32).chain(0..start).collect()
}

/// The scores of two series at every lag.
pub(crate) struct LagScan {
    /// The lag of the maximum score within the window. Ties go to the smallest absolute lag.
    pub lag: isize,
    max_lag: isize,
    /// Indexed by the shift of the second series, which is `-lag mod n`.
    estimates: Vec<ScoreEstimate>,
}

impl LagScan {
    pub(super) fn new(
        ctx: &ExecutionContext,
        statistic: &dyn PermutationStatistic,
        n: usize,
        max_lag: usize,
    ) -> Result<Self> {
        let layout = PermutationLayout::from_input_order(n, 2);
        let scorer = statistic.create_shift_scorer(ctx, &layout)?;
        let _reservation = ctx.reserve_bytes(scorer.bytes_per_cycle(ctx, n))?;
        ctx.report_progress(Stage::Draws, 0, n as u64 - 1, n as u64 - 1);
        let identity = PermutationBatch::new(&layout.fixed_rows, n);
        let estimates = scorer.estimate_scores(ctx, &layout.fixed_rows, identity)?;
        let scan = Self { lag: 0, max_lag: max_lag as isize, estimates };
        Ok(Self { lag: scan.find_best_lag(&ctx.without_progress(), statistic)?, ..scan })
    }

    fn get_shift(&self, lag: isize) -> usize {
        (-lag).rem_euclid(self.estimates.len() as isize) as usize
    }

    fn find_best_lag(
        &self,
        ctx: &ExecutionContext,
        statistic: &dyn PermutationStatistic,
    ) -> Result<isize> {
        let n = self.estimates.len();
        let get_estimate = |&lag: &isize| self.estimates[self.get_shift(lag)];
        let mut lags: Vec<isize> = (-self.max_lag..=self.max_lag).collect();
        let lower_bounds = lags.iter().map(get_estimate).map(|item| item.score - item.error_bound);
        let max_lower_bound = lower_bounds.fold(f64::MIN, f64::max);
        let get_upper_bound = |estimate: ScoreEstimate| estimate.score + estimate.error_bound;
        lags.retain(|lag| get_upper_bound(get_estimate(lag)) >= max_lower_bound);
        lags.sort_by_key(|lag| lag.abs());
        let mut best_lag = lags.first().copied().unwrap_or(0);
        let mut best_score = f64::NEG_INFINITY;
        if lags.len() > 1 {
            let scorer =
                statistic.create_scorer(ctx, &PermutationLayout::from_input_order(n, 2))?;
            for &lag in lags.iter().take(compute_max_rescored(&*scorer, n)) {
                let score = scorer.compute_exact_scores(ctx, &[&build_lagged_rows(n, lag)])?[0];
                if score > best_score {
                    best_score = score;
                    best_lag = lag;
                }
            }
        }
        Ok(best_lag)
    }

    /// Counts over the n - 1 other windows. `observed` is the score at the best lag.
    pub(super) fn count_exceedances(
        &self,
        ctx: &ExecutionContext,
        statistic: &dyn PermutationStatistic,
        observed: &ObservedScore,
    ) -> Result<ExceedanceCounter> {
        let n = self.estimates.len();
        let best_shift = self.get_shift(self.lag);
        let mut counter = ExceedanceCounter::new(*observed, n as u64 - 1, None, 1);
        let scorer = &*statistic.create_scorer(ctx, &PermutationLayout::from_input_order(n, 2))?;
        let others = [&self.estimates[..best_shift], &self.estimates[best_shift + 1..]].concat();
        let get_resample =
            |i| build_lagged_rows(n, -((i + usize::from(i >= best_shift)) as isize)).into();
        let max_rescored = compute_max_rescored(scorer, n);
        let mut scores =
            refine_near_ties(ctx, scorer, &counter.rule, &others, max_rescored, get_resample)?;
        scores.insert(best_shift, observed.score);
        counter.add_scores(&compute_window_maxima(scores, self.max_lag as usize)[1..]);
        Ok(counter)
    }

    /// Returns `outcome` with `lag` and `by_lag` set.
    pub(super) fn attach_lags(&self, observed: &ObservedScore, outcome: Outcome) -> Outcome {
        let compute_statistic = |lag: isize| {
            let estimate = self.estimates[self.get_shift(lag)].score.min(observed.score);
            let score = if lag == self.lag { observed.score } else { estimate };
            ObservedScore { score, ..*observed }.compute_statistic()
        };
        let by_lag = (-self.max_lag..=self.max_lag).map(compute_statistic).collect();
        Outcome { lag: Some(self.lag), by_lag, ..outcome }
    }
}

/// For each index, the maximum of `scores` within the circular distance `radius`.
fn compute_window_maxima(mut scores: Vec<f64>, radius: usize) -> Vec<f64> {
    // Each iteration merges two windows that start `step` apart.
    let mut width = 1;
    while width <= 2 * radius {
        let step = width.min(2 * radius + 1 - width);
        let mut shifted = scores.clone();
        shifted.rotate_left(step);
        scores.iter_mut().zip(shifted).for_each(|(score, shifted)| *score = score.max(shifted));
        width += step;
    }
    scores.rotate_right(radius);
    scores
}
