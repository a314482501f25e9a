//! Exceedance counting for one test of a screen, on blocks of packed labelings that tests share.

use super::exceedance_counter::ExceedanceCounter;
use super::monte_carlo::ResamplingConfig;
use super::outcome::Outcome;
use super::statistic::ScoreEstimate;
use super::tie_tolerance::ObservedScore;
use crate::error::Result;
use crate::permutation::{PackedLabels, RESAMPLES_PER_BLOCK};
use crate::runtime::ExecutionContext;

/// Upper bounds are disabled once their failures outnumber their successes by this many blocks.
const MAX_BOUND_FAILURES: u32 = 2;

/// Scores packed labelings.
pub(crate) trait PackedLabelScorer {
    /// Estimates the score of each resample of `block`, with an error bound.
    fn estimate_scores(
        &self,
        ctx: &ExecutionContext,
        block: &PackedLabels,
    ) -> Result<Vec<ScoreEstimate>>;

    /// Upper bounds that are cheaper than the estimates, if any exist. No score is negative.
    fn compute_upper_bounds(
        &self,
        ctx: &ExecutionContext,
        block: &PackedLabels,
    ) -> Result<Option<Vec<f64>>>;

    /// The number of exact scores that cost about as much as one block's estimates.
    fn count_exact_scores_per_block(&self) -> usize;

    /// Scores the resample at `index` at full precision.
    fn compute_exact_score(
        &mut self,
        ctx: &ExecutionContext,
        block: &PackedLabels,
        index: usize,
    ) -> Result<f64>;
}

/// One test's exceedance counter, and the state of its upper-bound shortcut.
pub(crate) struct PackedCounter {
    counter: ExceedanceCounter,
    /// If false, only the comparisons with the observed score are correct, and not the null moments.
    needs_moments: bool,
    remaining_bound_failures: u32,
}

impl PackedCounter {
    pub fn new(
        config: &ResamplingConfig,
        observed: ObservedScore,
        typical_to_max_ratio: f64,
        needs_moments: bool,
    ) -> Self {
        let counter = config.create_counter(observed.limit_tolerance(typical_to_max_ratio));
        let remaining_bound_failures = if needs_moments { 0 } else { MAX_BOUND_FAILURES };
        Self { counter, needs_moments, remaining_bound_failures }
    }

    /// Continues from the counts of an earlier, unfinished round.
    pub fn resume_from(mut self, resample_count: u64, exceedances: u64) -> Self {
        self.counter.resample_count = resample_count;
        self.counter.exceedances = exceedances;
        self.counter.max_exceedances = exceedances;
        self
    }

    /// The index of the next resample, or `None` if counting has finished.
    pub(super) fn get_next_index(&self) -> Option<u64> {
        (!self.counter.is_finished()).then_some(self.counter.resample_count)
    }

    pub fn into_outcome(mut self, config: &ResamplingConfig) -> Outcome {
        // A screen does not track each test's final generator state. This marks it as sampled.
        self.counter.rng_state = config.is_random().then_some(config.rng);
        config.build_outcome(self.counter)
    }

    /// Estimates the scores of `block`. Upper bounds suffice if the observed score exceeds nearly all.
    fn estimate_scores(
        &mut self,
        ctx: &ExecutionContext,
        scorer: &impl PackedLabelScorer,
        block: &PackedLabels,
    ) -> Result<Vec<ScoreEstimate>> {
        if self.remaining_bound_failures > 0
            && self.counter.exceedances * RESAMPLES_PER_BLOCK as u64 <= self.counter.resample_count
            && let Some(bounds) = scorer.compute_upper_bounds(ctx, block)?
        {
            let to_estimate =
                |bound: f64| ScoreEstimate { score: bound / 2.0, error_bound: bound / 2.0 };
            let is_near_tie =
                |&&bound: &&f64| self.counter.rule.is_near_tie(bound / 2.0, bound / 2.0);
            if bounds.iter().filter(is_near_tie).count() <= scorer.count_exact_scores_per_block() {
                self.remaining_bound_failures = self.remaining_bound_failures.saturating_add(1);
                return Ok(bounds.into_iter().map(to_estimate).collect());
            }
            self.remaining_bound_failures -= 1;
        }
        scorer.estimate_scores(ctx, block)
    }

    /// Counts the resamples of `block` from `index` on. Near ties are rescored one at a time, so
    /// that none is rescored after the test has stopped.
    fn count_block(
        &mut self,
        ctx: &ExecutionContext,
        scorer: &mut impl PackedLabelScorer,
        block: &PackedLabels,
        mut index: usize,
    ) -> Result<()> {
        let estimates = self.estimate_scores(ctx, scorer, block)?;
        let counter = &mut self.counter;
        while index < estimates.len() && !counter.is_finished() {
            let is_near_tie =
                |item: &ScoreEstimate| counter.rule.is_near_tie(item.score, item.error_bound);
            let is_skipped = |estimate: &&ScoreEstimate| {
                !self.needs_moments
                    && !is_near_tie(estimate)
                    && !counter.rule.compare_score(estimate.score).is_exceedance
            };
            let remaining = estimates[index..].iter().take(counter.count_remaining() as usize);
            let skipped_count = remaining.take_while(is_skipped).count();
            if skipped_count > 0 {
                counter.resample_count += skipped_count as u64;
                index += skipped_count;
            } else if is_near_tie(&estimates[index]) {
                index += counter.add_scores(&[scorer.compute_exact_score(ctx, block, index)?]);
            } else {
                index += counter.add_scores(&[estimates[index].score]);
            }
        }
        // A screen reports no null distribution.
        counter.scores.clear();
        Ok(())
    }
}

/// Counts consecutive `blocks`, which begin at the resample index `start`, for each unfinished
/// test. Progress advances by `progress_fraction` over a test's full count.
pub(super) fn count_blocks<T: Send + Sync, S: PackedLabelScorer>(
    ctx: &ExecutionContext,
    config: &ResamplingConfig,
    start: u64,
    blocks: &[&PackedLabels],
    tests: &mut [(T, PackedCounter)],
    progress_fraction: f64,
    create_scorer: impl Fn(&T) -> S + Sync,
) -> Result<()> {
    let active: Vec<_> = tests.iter_mut().filter(|test| !test.1.counter.is_finished()).collect();
    ctx.map_parallel(active, f64::INFINITY, |ctx, (test, state)| {
        let mut scorer = create_scorer(test);
        let initial_count = state.counter.resample_count;
        let mut block_start = start;
        for block in blocks {
            let block_end = block_start + block.resample_count as u64;
            if let Some(next) = state.get_next_index().filter(|&next| next < block_end) {
                ctx.check_cancelled()?;
                state.count_block(ctx, &mut scorer, block, (next - block_start) as usize)?;
            }
            block_start = block_end;
        }
        let added_count = state.get_next_index().unwrap_or(config.max_resamples) - initial_count;
        ctx.advance_progress(progress_fraction * added_count as f64 / config.max_resamples as f64);
        Ok(())
    })?;
    Ok(())
}
