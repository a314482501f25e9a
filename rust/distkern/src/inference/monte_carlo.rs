//! The counting loop: any number of statistics on one stream of permutations, in bounded memory.
//!
//! Under cycles, each permutation represents all n of its circular shifts. The shifts are a group,
//! and under the null its cosets are exchangeable, so the type I error rate is exact too.

use super::exceedance_counter::ExceedanceCounter;
use super::outcome::{Method, Outcome};
use super::refinement::{compute_max_rescored, refine_near_ties};
use super::statistic::{CircularShiftScorer, PermutationStatistic, Scorer};
use super::tie_tolerance::ObservedScore;
use crate::error::Result;
use crate::permutation::{
    BatchBuffer, PermutationBatch, PermutationDesign, PermutationLayout, PermutationSampler,
    SAMPLING_NS_PER_ENTRY,
};
use crate::rng::Pcg64U32Stream;
use crate::runtime::{ExecutionContext, Stage};

/// Enough permutations to amortize recomputing a matrix, and few enough to keep their sums in cache.
const MAX_BATCH_SIZE: usize = 2048;
const MAX_BATCH_BYTES: usize = 256 << 20;
/// Where permutations share no work, a thread's part of a batch is just large enough to amortize its
/// scheduling. It then stays in cache, and a run that stops early wastes few permutations.
const SMALL_BATCH_BYTES: usize = 1 << 20;
const SMALL_BATCH_SIZE: usize = 16;
/// The cycles of a batch share the transforms of the fixed side.
const MIN_CYCLES_PER_BATCH: usize = 4;
/// Short cycles are batched up to this many resamples, whose spectra stay in cache.
const MAX_SHIFTS_PER_BATCH: usize = 1 << 15;
/// With `stop_after = h`, the first batch has `3 * h` resamples.
const FIRST_BATCH_FACTOR: u64 = 3;

/// The resolved method and limits of one resampling run.
pub(crate) struct ResamplingConfig {
    pub(super) method: Method,
    pub(super) row_count: usize,
    pub(super) max_resamples: u64,
    pub(super) stop_after: Option<u64>,
    /// Whether the resamples are all the design's permutations.
    pub(super) is_enumerated: bool,
    pub(super) seed: Option<u128>,
    pub(super) rng: Pcg64U32Stream,
    /// The minimum p-value that the design allows.
    pub(super) min_pvalue: f64,
}

impl ResamplingConfig {
    /// The number of resamples that each permutation represents.
    pub(super) fn cycle_length(&self) -> usize {
        if self.method == Method::Cycles { self.row_count } else { 1 }
    }

    /// The source of permutations, and the layout in which to read them.
    pub(super) fn create_sampler(
        &self,
        ctx: &ExecutionContext,
        design: &PermutationDesign,
        layout: PermutationLayout,
    ) -> Result<(PermutationSampler, PermutationLayout)> {
        match self.method {
            _ if self.is_enumerated => Ok(design.create_sampler(design.default_layout(), None)),
            Method::Cycles => design.create_cycle_sampler(ctx, layout, self.rng),
            _ => Ok(design.create_sampler(layout, Some(self.rng))),
        }
    }

    pub(super) fn create_counter(&self, observed: ObservedScore) -> ExceedanceCounter {
        ExceedanceCounter::new(observed, self.max_resamples, self.stop_after, self.cycle_length())
    }

    pub fn is_random(&self) -> bool {
        matches!(self.method, Method::MonteCarlo | Method::Cycles)
    }

    pub fn is_monte_carlo(&self) -> bool {
        self.method == Method::MonteCarlo
    }

    pub(super) fn build_outcome(&self, counter: ExceedanceCounter) -> Outcome {
        let outcome =
            Outcome::from_observed(&counter.observed, self.row_count, Some(self.method), self.seed);
        Outcome { min_pvalue: self.min_pvalue, ..outcome }.with_counts(counter)
    }
}

/// One statistic's backends and counts.
struct StatisticRun<'s> {
    scorer: Box<dyn Scorer + 's>,
    /// Set under cycles.
    shift_scorer: Option<Box<dyn CircularShiftScorer + 's>>,
    counter: ExceedanceCounter,
}

impl StatisticRun<'_> {
    /// The preferred number of permutations in a batch, the bytes that each needs, and the inverse
    /// of the fraction of free memory that they may take.
    fn plan_batch(&self, ctx: &ExecutionContext, width: usize) -> (usize, usize, usize) {
        if let Some(shift_scorer) = &self.shift_scorer {
            let size = MIN_CYCLES_PER_BATCH.max(MAX_SHIFTS_PER_BATCH / width);
            return (size, shift_scorer.bytes_per_cycle(ctx, width), 2);
        }
        let count_permutations = |bytes: usize| bytes.div_ceil(width * size_of::<u32>());
        let mut size = MAX_BATCH_SIZE.min(count_permutations(MAX_BATCH_BYTES));
        if !self.scorer.prefers_large_batches() {
            let size_per_thread = count_permutations(SMALL_BATCH_BYTES).max(SMALL_BATCH_SIZE);
            size = size.min(ctx.worker_count() * size_per_thread);
        }
        // Two batches are in flight, and a scorer may derive twice a batch's size from one.
        (size, 4 * width * size_of::<u32>() + 512, 3)
    }

    /// Estimates, refines and counts a batch. Returns how many of its permutations were used.
    fn count_batch(
        &mut self,
        ctx: &ExecutionContext,
        design: &PermutationDesign,
        layout: &PermutationLayout,
        batch: PermutationBatch,
    ) -> Result<usize> {
        let Self { scorer, shift_scorer, counter } = self;
        let scorer = &mut **scorer;
        let rule = counter.rule;
        let Some(shift_scorer) = shift_scorer else {
            let estimates = scorer.estimate_scores(ctx, batch)?;
            let get_resample = |index| batch.get(index).into();
            let scores =
                refine_near_ties(ctx, scorer, &rule, &estimates, usize::MAX, get_resample)?;
            return Ok(counter.add_scores(&scores));
        };
        let row_count = design.row_count();
        let max_rescored = compute_max_rescored(scorer, row_count);
        let estimates = shift_scorer.estimate_scores(ctx, &layout.fixed_rows, batch)?;
        for (index, (cycle, estimates)) in batch.iter().zip(estimates.chunks(row_count)).enumerate()
        {
            if counter.is_finished() {
                return Ok(index);
            }
            let first_shift = usize::from(counter.resample_count == 0);
            let get_resample = |index: usize| {
                design.apply_circular_shift(layout, cycle, first_shift + index).into()
            };
            let estimates = &estimates[first_shift..];
            let scores =
                refine_near_ties(ctx, scorer, &rule, estimates, max_rescored, get_resample)?;
            counter.add_scores(&scores);
        }
        Ok(batch.len())
    }
}

/// The size of the batch that follows `sampled` permutations. Batches have equal sizes, of at most
/// `max_size`.
fn choose_batch_size(config: &ResamplingConfig, sampled: u64, max_size: u64) -> usize {
    let cycle_length = config.cycle_length() as u64;
    let remaining = (config.max_resamples + u64::from(cycle_length > 1)) / cycle_length - sampled;
    let even_size = remaining.div_ceil(remaining.div_ceil(max_size).max(1));
    let get_growing_size = |stop_after: u64| {
        stop_after.saturating_mul(FIRST_BATCH_FACTOR).div_ceil(cycle_length).max(2 * sampled)
    };
    even_size.min(config.stop_after.map_or(even_size, get_growing_size)) as usize
}

/// Counts each statistic's exceedances of its observed score. Each stops independently.
pub(super) fn count_exceedances(
    ctx: &ExecutionContext,
    statistics: &[(&dyn PermutationStatistic, ObservedScore)],
    design: &PermutationDesign,
    layout: PermutationLayout,
    config: &ResamplingConfig,
) -> Result<Vec<ExceedanceCounter>> {
    let (mut sampler, layout) = config.create_sampler(ctx, design, layout)?;
    let mut runs = Vec::new();
    for &(statistic, observed) in statistics {
        let uses_cycles = config.method == Method::Cycles;
        let shift_scorer =
            uses_cycles.then(|| statistic.create_shift_scorer(ctx, &layout)).transpose()?;
        let scorer = statistic.create_scorer(ctx, &layout)?;
        let observed = observed.limit_tolerance(statistic.compute_typical_to_max_ratio(ctx)?);
        runs.push(StatisticRun { scorer, shift_scorer, counter: config.create_counter(observed) });
    }
    let width = sampler.get_width();
    let cycle_length = config.cycle_length() as u64;
    let plans = runs.iter().map(|run| run.plan_batch(ctx, width));
    let (size, bytes, divisor) = plans.max_by_key(|plan| plan.1).unwrap_or((1, 1, 1));
    let size = size.min(config.max_resamples.div_ceil(cycle_length) as usize);
    let max_size = (ctx.limit_to_available(size * bytes, divisor) / bytes).max(1);
    let _reservation = ctx.reserve_bytes(max_size * bytes)?;
    let get_batch_size = |sampled: u64| choose_batch_size(config, sampled, max_size as u64);

    let mut batch = BatchBuffer::default();
    let mut next_batch = BatchBuffer::default();
    let mut sampled = 0;
    while runs.iter().any(|run| !run.counter.is_finished()) {
        let size = get_batch_size(sampled);
        let completed = sampled * cycle_length;
        let batch_resamples = size as u64 * cycle_length;
        ctx.report_progress(Stage::Draws, completed, batch_resamples, config.max_resamples);
        if batch.permutation_count == 0 {
            sampler.fill_batch(ctx, size, &mut batch)?;
        }
        sampled += batch.permutation_count as u64;
        // A run that may stop does not sample ahead.
        let next_size = if config.stop_after.is_none() { get_batch_size(sampled) } else { 0 };
        let permutations =
            PermutationBatch::new(&batch.entries[..batch.permutation_count * width], width);
        let count_batch = |ctx: &ExecutionContext| {
            let ctx = &ctx.split_progress(statistics.len());
            for run in runs.iter_mut().filter(|run| !run.counter.is_finished()) {
                let used_count = run.count_batch(ctx, design, &layout, permutations)?;
                run.counter.rng_state = batch.rng_states.get(used_count - 1).copied();
            }
            Ok(())
        };
        let cost_ns = SAMPLING_NS_PER_ENTRY * (next_size * width) as f64;
        let sample_next =
            |ctx: &ExecutionContext| sampler.fill_batch(ctx, next_size, &mut next_batch);
        ctx.join_tasks(cost_ns, sample_next, count_batch)?;
        std::mem::swap(&mut batch, &mut next_batch);
    }
    Ok(runs.into_iter().map(|run| run.counter).collect())
}
