//! The driver of the independence tests, from input validation to calibration.

use super::design::{BlockDesign, OrderedOutcome};
use crate::backend::{MultiwayProduct, TwoBlockProduct};
use crate::capabilities::Capabilities;
use crate::diagnostics::{reject_condensed_distances, require_stationary};
use crate::error::{Result, reject_argument};
use crate::inference::{
    MaxStatistic, ObservedScore, PermutationStatistic, Standardizer, build_lagged_rows,
};
use crate::input::{Block, select_usable_rows};
use crate::numeric::ScaleFactor;
use crate::options::Options;
use crate::pairwise::{CenteredMatrix, DistanceSource, MatrixKind};
use crate::runtime::ExecutionContext;

/// The maximum number of blocks in one test.
pub const MAX_BLOCKS: usize = 256;

/// The parameters that define an independence test.
pub(crate) struct IndependenceTest {
    pub family: MatrixKind,
    /// Whether it cannot be negative, given distances of negative type or definite kernels.
    pub is_squared_norm: bool,
    pub capabilities: &'static Capabilities,
    /// The capabilities with three or more blocks.
    pub multiway_capabilities: &'static Capabilities,
    /// Whether the statistic is symmetric in its blocks, so that resamples can use a canonical
    /// order.
    pub is_symmetric: bool,
    /// The minimum row count as a function of the block count.
    pub min_rows: fn(usize) -> usize,
    /// The factor that converts the inner product of the doubly centered matrices to the statistic.
    pub unit: fn(&CenteredMatrix, &CenteredMatrix) -> ScaleFactor,
}

impl IndependenceTest {
    /// Validates and prepares `blocks`, then calls `test`.
    pub fn run_test<T>(
        &self,
        blocks: &[Block],
        options: &Options,
        test: impl FnOnce(&ExecutionContext, &BlockDesign, Vec<CenteredMatrix>) -> Result<T>,
    ) -> Result<T> {
        options.run_with_context(|ctx| {
            if !(2..=MAX_BLOCKS).contains(&blocks.len()) {
                let reason = format!("must number from 2 to {MAX_BLOCKS}, not {}", blocks.len());
                return reject_argument("blocks", reason);
            }
            let capabilities =
                if blocks.len() > 2 { self.multiway_capabilities } else { self.capabilities };
            let has_grid = blocks.iter().any(|block| block.measure.bandwidth.is_grid());
            capabilities
                .validate_options(options, has_grid && self.family == MatrixKind::Kernel)?;
            let inputs: Vec<_> = blocks.iter().collect();
            let labels = options.collect_labels(None);
            let rows = select_usable_rows(ctx, &inputs, &labels, options.nan_policy)?;
            reject_condensed_distances(&inputs)?;
            let design = self.build_design(rows, &blocks[0].name, blocks.len(), options)?;
            let n = design.rows.len();
            let estimate_bytes =
                |block| CenteredMatrix::estimate_working_bytes(block, n, self.family);
            let _reservation = ctx.reserve_bytes(blocks.iter().map(estimate_bytes).sum())?;
            // Check the memory limit for all blocks before preparing any.
            let block_bytes = blocks.iter().map(|block| DistanceSource::estimate_bytes(block, n));
            drop(ctx.reserve_bytes(block_bytes.fold(0, usize::saturating_add))?);
            let prepare = |ctx: &ExecutionContext, block| {
                let centered = design.prepare_block(ctx, block, self.family)?;
                Ok((design.diagnose_series(ctx, &centered)?, centered))
            };
            // Sorting a column and a short pass over tiles are single-threaded, so those blocks run
            // in parallel. Other blocks use all threads internally.
            let block_cost_ns = match self.family {
                _ if !blocks.iter().all(Block::is_sortable) => 0,
                MatrixKind::Distance => 40 * n,
                _ if ctx.prefers_thread_per_block(n) => 40 * n + n * n / 2,
                _ => 0,
            };
            let cost_ns = (block_cost_ns * blocks.len()) as f64;
            let (diagnostics, blocks): (Vec<_>, _) =
                ctx.map_parallel(blocks, cost_ns, prepare)?.into_iter().unzip();
            require_stationary(ctx, &diagnostics.iter().map(Option::as_ref).collect::<Vec<_>>())?;
            test(ctx, &design, blocks)
        })
    }

    pub fn build_design(
        &self,
        rows: Vec<u32>,
        name: &str,
        block_count: usize,
        options: &Options,
    ) -> Result<BlockDesign> {
        let min_rows = (self.min_rows)(block_count);
        BlockDesign::new(rows, name, block_count, min_rows, self.is_symmetric, options)
    }

    /// Tests two prepared blocks.
    pub fn test_pair<'p>(
        &self,
        ctx: &ExecutionContext,
        design: &BlockDesign,
        blocks: [&'p CenteredMatrix<'p>; 2],
    ) -> Result<(TwoBlockProduct<'p>, OrderedOutcome)> {
        let is_grid = blocks.iter().any(|block| block.grid.is_some());
        let kernels = list_kernel_pairs(blocks);
        let build_pairs = |partners: &[u32]| -> Result<Vec<TwoBlockProduct>> {
            let build_pair = |&blocks| TwoBlockProduct::with_partners(ctx, blocks, partners);
            kernels.iter().map(build_pair).collect()
        };
        let mut pairs = build_pairs(&blocks[0].matrix.source.row_indices)?;
        let maximum = maximize_grid(ctx, &pairs, is_grid)?;
        let shifts = design.plan.scan_lags(ctx, select_statistic(&maximum, &pairs))?;
        if let Some(shifts) = shifts.as_ref().filter(|shifts| shifts.lag != 0) {
            pairs = build_pairs(&build_lagged_rows(blocks[0].n(), shifts.lag))?;
        }
        let maximum = maximize_grid(ctx, &pairs, is_grid)?;
        let statistic = select_statistic(&maximum, &pairs);
        let (observed, best_index) = match maximum {
            Some((_, observed, best_index)) => (observed, best_index),
            None => {
                let unit = (self.unit)(blocks[0], blocks[1]);
                let observed = ObservedScore::new(pairs[0].sum, pairs[0].error_bound, unit);
                (self.mark_nonnegative(observed, &blocks), 0)
            }
        };
        let mut calibrated = match &shifts {
            Some(shifts) => OrderedOutcome {
                outcome: design.plan.calibrate_shifts(ctx, &observed, statistic, shifts)?,
                order: None,
            },
            None => design.calibrate_statistic(ctx, &blocks, &observed, statistic)?,
        };
        let outcome = &mut calibrated.outcome;
        if maximum.is_some() {
            outcome.zscore = outcome.statistic;
        }
        let pair = pairs.swap_remove(best_index);
        outcome.effect_corrected = pair.compute_unbiased_correlation();
        if let Some(level) = design.confidence_level {
            let model = pair.estimate_sampling_error(ctx)?;
            outcome.effect_interval = Some(model.compute_interval(outcome.effect_corrected, level));
        }
        Ok((pair, calibrated))
    }

    /// Tests three or more blocks. The statistic is `unit` times the sum of the score and
    /// `constant`.
    pub(super) fn test_multiway(
        &self,
        ctx: &ExecutionContext,
        design: &BlockDesign,
        product: &MultiwayProduct,
        constant: f64,
        unit: ScaleFactor,
    ) -> Result<OrderedOutcome> {
        let blocks: Vec<_> = product.factors.iter().map(|factor| factor.block).collect();
        let (score, error) = product.compute_observed_score(ctx)?;
        let observed = ObservedScore { constant, ..ObservedScore::new(score, error, unit) };
        let observed = self.mark_nonnegative(observed, &blocks);
        design.calibrate_statistic(ctx, &blocks, &observed, product)
    }

    fn mark_nonnegative(
        &self,
        observed: ObservedScore,
        blocks: &[&CenteredMatrix],
    ) -> ObservedScore {
        let is_definite = blocks.iter().all(|block| block.matrix.is_definite());
        ObservedScore { is_nonnegative: self.is_squared_norm && is_definite, ..observed }
    }
}

/// Names two blocks `x` and `y`, for error messages.
pub(super) fn name_pair<'a>(x: impl Into<Block<'a>>, y: impl Into<Block<'a>>) -> [Block<'a>; 2] {
    [x.into().with_name("x"), y.into().with_name("y")]
}

/// Names the blocks `blocks[k]`, for error messages.
pub(super) fn name_by_index<'a>(
    blocks: impl IntoIterator<Item: Into<Block<'a>>>,
) -> Vec<Block<'a>> {
    let name_block = |(k, block): (usize, Block<'a>)| block.with_name(format!("blocks[{k}]"));
    blocks.into_iter().map(Into::into).enumerate().map(name_block).collect()
}

/// How many times each block's median bandwidth is halved when both are adaptive. Narrowing both
/// kernels detects local dependence, and narrowing one detects oscillating functions. The full
/// cross product would cost three times as much.
const BANDWIDTH_HALVINGS: [[usize; 2]; 5] = [[0, 0], [1, 1], [2, 2], [3, 0], [0, 3]];

/// The pairs of kernels to test: only `[x, y]`, unless a bandwidth is a grid.
fn list_kernel_pairs<'p>([x, y]: [&'p CenteredMatrix<'p>; 2]) -> Vec<[&'p CenteredMatrix<'p>; 2]> {
    let are_both_adaptive =
        [x, y].iter().all(|block| block.grid.as_ref().is_some_and(|grid| grid.is_adaptive));
    if are_both_adaptive {
        let pair =
            |&[a, b]: &[usize; 2]| Some([x.iter_kernels().nth(a)?, y.iter_kernels().nth(b)?]);
        return BANDWIDTH_HALVINGS.iter().filter_map(pair).collect();
    }
    x.iter_kernels().flat_map(|x| y.iter_kernels().map(move |y| [x, y])).collect()
}

/// The maximum z-score over a grid, its observed value, and the index of the maximizing pair.
type GridMaximum<'s> = Option<(MaxStatistic<&'s dyn PermutationStatistic>, ObservedScore, usize)>;

fn maximize_grid<'s>(
    ctx: &ExecutionContext,
    pairs: &'s [TwoBlockProduct],
    is_grid: bool,
) -> Result<GridMaximum<'s>> {
    let mut members = Vec::new();
    for pair in pairs.iter().filter(|_| is_grid) {
        let standardizer = Standardizer::from_statistic(ctx, pair, pair.sum, pair.error_bound)?;
        members.push((pair as &dyn PermutationStatistic, standardizer));
    }
    Ok(MaxStatistic::from_members(members))
}

/// The statistic to calibrate: `maximum` if there is one, otherwise the first pair's score.
fn select_statistic<'s>(
    maximum: &'s GridMaximum,
    pairs: &'s [TwoBlockProduct],
) -> &'s dyn PermutationStatistic {
    maximum.as_ref().map_or(&pairs[0], |maximum| &maximum.0)
}
