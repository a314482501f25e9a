//! The covariates, length scales, smoothness and variance of a local process, by maximum likelihood.

use std::sync::Arc;

use faer::Mat;

use super::{BasisProposer, Context, Proposal};
use crate::error::Result;
use crate::linalg::vector::find_maximum;
use crate::numeric::dot;
use crate::regression::covariates::Covariates;
use crate::regression::local_process::{LocalProcess, MaternKernel, Smoothness};
use crate::regression::ridge::Ridge;
use crate::runtime::ExecutionContext;

/// The likelihood is that of one block in `SAMPLE_STRIDE`, or of more to reach the minimum.
const MIN_SAMPLE_BLOCKS: usize = 16;
const SAMPLE_STRIDE: usize = 8;
const SAMPLE_BLOCK_SITES: usize = 64;
const MAX_KERNEL_COLUMNS: usize = 8;
/// With up to this many covariates, each is tried as a further column, with this length scale.
const MAX_TRIED_COLUMNS: usize = 24;
const TRIAL_LENGTH_SCALE: f64 = 2.0;
/// A column with a longer length scale is dropped.
const MAX_LENGTH_SCALE: f64 = 30.0;
const MAX_VARIANCE: f64 = 1e6;
/// The factors by which the pattern search moves, and the gain that a move needs.
const STEP_FACTORS: [f64; 2] = [2.0, 1.3];
const MIN_MOVE_GAIN: f64 = 0.3;
const MAX_MOVES: usize = 6;
const MAX_SWEEPS: usize = 4;
/// The gain in log likelihood that each hyperparameter must bring.
const PARAMETER_COST: f64 = 1.5;
/// The first attempt sees residuals of the model with its variances multiplied by this, so that
/// they contain more of the low frequencies. Later ones refit the process beside the model.
const OVERSMOOTHING: f64 = 0.1;
const MAX_ATTEMPTS: usize = 4;
/// The search starts from the best of these variances at a ladder of length scales.
const INITIAL_VARIANCES: [f64; 2] = [0.04, 0.4];
/// A fit masks the pattern of what it misses. So a process is also tried on the first round's
/// pattern if that had this significance, and on up to this many covariates if their finest common
/// kernel is in use at all.
const MIN_FIRST_SIGNIFICANCE: f64 = 2.0;
const MAX_SPATIAL_COLUMNS: usize = 3;
/// The signal-to-noise ratio of a common kernel's last feature that calls for a local process.
const MIN_SATURATION: f64 = 0.3;

#[derive(Default)]
pub(super) struct LocalKernelProposer {
    tried_columns: Vec<Vec<usize>>,
}

/// The sufficient statistics of a sample of blocks.
struct Sample<'c> {
    covariates: &'c Covariates,
    /// For each block: a row of each site, the roots of the sites' counts, and their sums over those.
    blocks: Vec<(Vec<u32>, Vec<f64>, Mat<f64>)>,
    row_count: f64,
    /// The sum of squares within sites.
    within_sum: f64,
}

impl<'c> Sample<'c> {
    fn new(
        ctx: &ExecutionContext,
        covariates: &'c Covariates,
        kernel: &MaternKernel,
        values: &[f64],
    ) -> Result<Self> {
        let tree = kernel.build_tree(ctx, &covariates.columns)?;
        let blocks = tree.split_blocks(SAMPLE_BLOCK_SITES);
        let mut sample = Self { covariates, blocks: Vec::new(), row_count: 0.0, within_sum: 0.0 };
        let count = blocks.len().min(MIN_SAMPLE_BLOCKS).max(blocks.len() / SAMPLE_STRIDE);
        for block in (0..count).map(|k| blocks[k * blocks.len() / count].clone()) {
            let mut weights = Vec::new();
            let mut sums = Mat::zeros(block.len(), 1);
            for (index, site) in block.clone().enumerate() {
                let site_values: Vec<f64> =
                    tree.get_site_rows(site).iter().map(|&row| values[row as usize]).collect();
                weights.push((site_values.len() as f64).sqrt());
                sums[(index, 0)] = site_values.iter().sum::<f64>() / weights[index];
                sample.within_sum +=
                    (dot(&site_values, &site_values) - sums[(index, 0)].powi(2)).max(0.0);
                sample.row_count += site_values.len() as f64;
            }
            sample.blocks.push((tree.get_representatives(block), weights, sums));
        }
        Ok(sample)
    }

    /// With the noise variance profiled out.
    fn compute_log_likelihood(&self, ctx: &ExecutionContext, kernel: &MaternKernel) -> Result<f64> {
        ctx.check_cancelled()?;
        let mut sum = self.within_sum + f64::MIN_POSITIVE;
        let mut log_determinant = 0.0;
        for (rows, weights, sums) in &self.blocks {
            let factor = kernel.factor_block(&self.covariates.columns, rows, weights)?;
            sum += factor.solve_lower(sums.as_ref()).squared_norm_l2();
            log_determinant += factor.log_determinant();
        }
        let parameter_cost = PARAMETER_COST * kernel.length_scales.len() as f64;
        Ok(-(self.row_count * sum.ln() + log_determinant) / 2.0 - parameter_cost)
    }

    /// Replaces `best` by the likeliest of `candidates`, if that is clearly better.
    fn improve(
        &self,
        ctx: &ExecutionContext,
        best: &mut (MaternKernel, f64),
        mut candidates: Vec<MaternKernel>,
    ) -> Result<bool> {
        let likelihoods = candidates.iter().map(|kernel| self.compute_log_likelihood(ctx, kernel));
        let gains =
            likelihoods.map(|likelihood| Ok(likelihood? - best.1)).collect::<Result<Vec<f64>>>()?;
        let (index, gain) = find_maximum(gains);
        if gain > MIN_MOVE_GAIN {
            *best = (candidates.swap_remove(index), best.1 + gain);
        }
        Ok(gain > MIN_MOVE_GAIN)
    }

    /// A pattern search from `best`, a kernel and its likelihood.
    fn maximize_likelihood(
        &self,
        ctx: &ExecutionContext,
        mut best: (MaternKernel, f64),
        is_refit: bool,
    ) -> Result<(MaternKernel, f64)> {
        for &step in &STEP_FACTORS[usize::from(is_refit)..] {
            for _ in 0..MAX_SWEEPS {
                // The variance, all length scales, and each length scale.
                let count = best.0.length_scales.len();
                let single = (0..count).filter(|_| count > 1).map(|k| (k..k + 1, 0));
                for (columns, power) in [(0..0, 2), (0..count, 0)].into_iter().chain(single) {
                    for factor in [step, 1.0 / step] {
                        let mut move_count = 0;
                        while move_count < MAX_MOVES {
                            let moved =
                                rescale(&best.0, columns.clone(), factor, factor.powi(power));
                            if !self.improve(ctx, &mut best, vec![moved])? {
                                break;
                            }
                            move_count += 1;
                        }
                        if move_count > 0 {
                            break;
                        }
                    }
                }
                let changes = self.list_structural_changes(&best.0);
                if !self.improve(ctx, &mut best, changes)? {
                    break;
                }
            }
        }
        Ok(best)
    }

    /// `kernel` with another smoothness, with one column more, or with one less.
    fn list_structural_changes(&self, kernel: &MaternKernel) -> Vec<MaternKernel> {
        let others =
            [Smoothness::Rough, Smoothness::Differentiable, Smoothness::Analytic].into_iter();
        let others = others.filter(|&smoothness| smoothness != kernel.smoothness);
        let mut changes: Vec<_> =
            others.map(|smoothness| MaternKernel { smoothness, ..kernel.clone() }).collect();
        let count = kernel.length_scales.len();
        for column in 0..self.covariates.column_count() {
            let mut changed = kernel.clone();
            match kernel.length_scales.iter().position(|scale| scale.0 == column) {
                Some(index) if count > 1 => _ = changed.length_scales.remove(index),
                None if count < MAX_KERNEL_COLUMNS
                    && self.covariates.column_count() <= MAX_TRIED_COLUMNS =>
                {
                    changed.length_scales.push((column, TRIAL_LENGTH_SCALE));
                }
                _ => continue,
            }
            changes.push(changed);
        }
        changes
    }
}

fn rescale(
    kernel: &MaternKernel,
    columns: std::ops::Range<usize>,
    length_factor: f64,
    variance_factor: f64,
) -> MaternKernel {
    let mut kernel = kernel.clone();
    kernel.length_scales[columns]
        .iter_mut()
        .for_each(|scale| scale.1 = (scale.1 * length_factor).min(MAX_LENGTH_SCALE));
    kernel.variance = (kernel.variance * variance_factor).min(MAX_VARIANCE);
    kernel
}

/// The covariates on which a first process should be tried, if any.
fn choose_columns(context: &Context) -> Vec<usize> {
    let count = context.basis.covariates.column_count();
    // The signal-to-noise ratio of the last feature of the finest common kernel.
    let group = context.basis.covariates.finest_group;
    let last = context.basis.basis.ranges[group].end - 1;
    let saturation = context.model.variances[group] * context.basis.basis.gram[(last, last)];
    let min_saturation = if count <= MAX_SPATIAL_COLUMNS { 0.0 } else { MIN_SATURATION };
    if let Some(subset) = context.find_significant_subsets(1).pop() {
        subset.to_vec()
    } else if context.first_pattern.significance > MIN_FIRST_SIGNIFICANCE && context.has_signal {
        context.first_pattern.columns.clone()
    } else if context.has_signal && count <= MAX_KERNEL_COLUMNS && saturation > min_saturation {
        (0..count).collect()
    } else {
        Vec::new()
    }
}

impl BasisProposer for LocalKernelProposer {
    fn propose(&mut self, ctx: &ExecutionContext, context: &Context) -> Result<Vec<Proposal>> {
        let covariates = context.basis.covariates;
        let current = context.basis.basis.local.as_ref();
        let mut columns = choose_columns(context);
        columns.truncate(MAX_KERNEL_COLUMNS);
        let is_repeated =
            self.tried_columns.contains(&columns) && context.find_significant_subsets(1).is_empty();
        if self.tried_columns.len() == MAX_ATTEMPTS
            || (current.is_none() && (columns.is_empty() || is_repeated))
        {
            return Ok(Vec::new());
        }
        self.tried_columns.push(columns.clone());
        let is_required = context.patterns[0].significance == f64::INFINITY;
        let ridge = Ridge::new(
            &context.basis.basis,
            &context.model.variances,
            if current.is_some() { 1.0 } else { OVERSMOOTHING },
        )?;
        let values = ridge.compute_partial_residuals(ctx, &[context.target])?;
        let length_scales = columns.iter().map(|&column| (column, TRIAL_LENGTH_SCALE)).collect();
        let absent =
            MaternKernel { length_scales, smoothness: Smoothness::Differentiable, variance: 0.0 };
        let start = current.map_or(absent, |process| process.kernel.clone());
        let sample = Sample::new(ctx, covariates, &start, values.column(0))?;
        let start_likelihood = sample.compute_log_likelihood(ctx, &start)?;
        let mut best = (
            start.clone(),
            start_likelihood - if is_required { covariates.row_count() as f64 } else { 0.0 },
        );
        if current.is_none() {
            // From a global length scale down to about the spacing of the rows.
            let levels = 1..=(covariates.row_count().ilog(3) as usize / columns.len() + 1) as i32;
            let create = |level: i32, variance| {
                rescale(
                    &MaternKernel { variance, ..start.clone() },
                    0..columns.len(),
                    3f64.powi(-level),
                    1.0,
                )
            };
            let ladder =
                levels.flat_map(|level| INITIAL_VARIANCES.map(|variance| create(level, variance)));
            if !sample.improve(ctx, &mut best, ladder.collect())? {
                return Ok(Vec::new());
            }
        }
        let (kernel, likelihood) = sample.maximize_likelihood(ctx, best, current.is_some())?;
        let cost = PARAMETER_COST * if current.is_some() { 1.0 } else { 2.0 };
        if likelihood < start_likelihood + cost && !is_required {
            return Ok(Vec::new());
        }
        let tree = Arc::new(kernel.build_tree(ctx, &covariates.columns)?);
        let local = Some(Arc::new(LocalProcess::new(ctx, &covariates.columns, kernel, tree)?));
        Ok(vec![Proposal {
            local,
            ..Proposal::new(Vec::new(), if is_required { Proposal::UNCONDITIONAL } else { cost })
        }])
    }
}
