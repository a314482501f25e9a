//! Choosing the prior variance of each group by marginal likelihood.
//!
//! With the model of [`super::ridge`], a greedy search raises one v_g at a time. It keeps
//! P = [F t]' V^-1 [F t], whose size does not depend on the number of rows. Raising v_g by
//! 1 / penalty subtracts P_{.g} (P_gg + penalty I)^-1 P_{g.} from P, and raises the log likelihood,
//! with s profiled out, by
//!
//!   -(n / 2) ln(P_tt after / P_tt before) - (1 / 2) ln det(I + P_gg / penalty).

use faer::{Mat, MatMut};

use super::covariates::LINEAR_GROUP;
use super::ridge::{Basis, MIN_PENALTY};
use crate::error::Result;
use crate::linalg::dense::{Cholesky, add_lower_gram, factor_in_place};
use crate::linalg::feature_matrix::FeatureMatrix;
use crate::linalg::tall_product::compute_cross_product;
use crate::numeric::dot;
use crate::runtime::ExecutionContext;

/// The ratio between successive penalties that are tried.
const PENALTY_STEP: f64 = 6.0;
/// The fraction of a target's sum of squares that rounding alone may leave.
const ROUNDING_FRACTION: f64 = 1e-12;
/// Once the gain is this far below its maximum, smaller penalties are not tried.
const MAX_GAIN_DROP: f64 = 8.0;
/// Gains are relative to the current residuals, so a pass that leaves less than this fraction of
/// them is followed by another.
const REPEAT_FRACTION: f64 = 0.7;
const MAX_PASSES: usize = 6;
/// The likelihood overfits few rows, so any group but a narrow linear one needs a further gain:
/// the square of this divided by the sample size.
const SMALL_SAMPLE_SIZE: f64 = 50.0;

#[derive(Clone, Copy)]
pub(crate) struct Criterion {
    /// The gain in log likelihood that admits a group.
    pub min_gain: f64,
    /// The number of rows, or less for a target whose information is in a few of them.
    pub sample_size: usize,
}

impl Criterion {
    /// The degrees of freedom that a model may use, so that enough are left for a test.
    fn max_df(self) -> f64 {
        (0.3 * self.sample_size as f64).max(0.8 * self.sample_size as f64 - 20.0)
    }
}

#[derive(Clone)]
pub(crate) struct RidgeModel {
    /// The prior variance of each group, relative to the noise variance.
    pub variances: Vec<f64>,
    /// The first target's log marginal likelihood, up to a constant.
    pub log_likelihood: f64,
    /// The first target's noise variance.
    pub noise_variance: f64,
    /// Whether only rounding is left of the first target.
    pub is_exact: bool,
}

/// Starts from the prior variances `initial`, and raises those of the groups for which
/// `is_candidate` holds while that raises any target's log likelihood enough.
pub(crate) fn select_model(
    ctx: &ExecutionContext,
    basis: &Basis,
    targets: &[&[f64]],
    initial: &[f64],
    is_candidate: &dyn Fn(usize) -> bool,
    criterion: Criterion,
) -> Result<RidgeModel> {
    let _memory =
        ctx.reserve_bytes(3 * (basis.width() + targets.len()).pow(2) * size_of::<f64>())?;
    let mut search = GreedySearch::new(ctx, basis, targets, criterion)?;
    for (group, &variance) in initial.iter().enumerate().filter(|(_, variance)| **variance > 0.0) {
        ctx.check_cancelled()?;
        search.raise_variance(group, 1.0 / variance);
    }
    let candidates: Vec<usize> =
        (1..basis.ranges.len()).filter(|&group| is_candidate(group)).collect();
    for _ in 0..MAX_PASSES {
        let before: Vec<f64> = (0..targets.len()).map(|t| search.get_residual_sum(t)).collect();
        search.run_pass(ctx, &candidates)?;
        if (0..targets.len()).all(|t| search.get_residual_sum(t) > REPEAT_FRACTION * before[t]) {
            break;
        }
    }
    let residual_sum = search.get_residual_sum(0);
    Ok(RidgeModel {
        is_exact: residual_sum <= 1e3 * search.min_sums[0],
        log_likelihood: -(search.row_count * residual_sum.ln() + search.log_determinant) / 2.0,
        noise_variance: residual_sum / search.row_count,
        variances: search.variances,
    })
}

struct GreedySearch<'b> {
    basis: &'b Basis,
    criterion: Criterion,
    row_count: f64,
    /// The lower triangle of P.
    products: Mat<f64>,
    /// For each target, the sum of squares below which a fit is exact.
    min_sums: Vec<f64>,
    variances: Vec<f64>,
    /// The approximate degrees of freedom that each candidate group uses.
    group_dfs: Vec<f64>,
    log_determinant: f64,
}

/// A penalty for one group, and what it would add to the log likelihood and degrees of freedom.
#[derive(Clone, Copy, Default)]
struct Step {
    penalty: f64,
    gain: f64,
    df: f64,
}

impl<'b> GreedySearch<'b> {
    fn new(
        ctx: &ExecutionContext,
        basis: &'b Basis,
        targets: &[&[f64]],
        criterion: Criterion,
    ) -> Result<Self> {
        let width = basis.width();
        let solved = basis.solve_local(ctx, targets)?;
        let solved = solved.as_ref().map_or_else(|| targets.to_vec(), FeatureMatrix::columns);
        let mut products = Mat::zeros(width + targets.len(), width + targets.len());
        products.get_mut(..width, ..width).copy_from(&basis.gram);
        let cross_product = compute_cross_product(ctx, &basis.columns(), &solved)?;
        products.get_mut(width.., ..width).copy_from(cross_product.transpose());
        let sums: Vec<f64> = targets.iter().zip(solved).map(|(a, b)| dot(a, b)).collect();
        (0..sums.len()).for_each(|t| products[(width + t, width + t)] = sums[t]);
        Ok(Self {
            basis,
            criterion,
            row_count: targets[0].len() as f64,
            products,
            min_sums: sums
                .iter()
                .map(|sum| (ROUNDING_FRACTION * sum).max(f64::MIN_POSITIVE))
                .collect(),
            variances: vec![0.0; basis.ranges.len()],
            group_dfs: vec![0.0; basis.ranges.len()],
            log_determinant: basis.local.as_ref().map_or(0.0, |local| local.log_determinant),
        })
    }

    fn get_residual_sum(&self, target: usize) -> f64 {
        let index = self.basis.width() + target;
        self.products[(index, index)].max(self.min_sums[target])
    }

    /// Tries each group once, best first. Gains mostly fall as other groups enter, so only the
    /// leader's is recomputed (lazy greedy selection).
    fn run_pass(&mut self, ctx: &ExecutionContext, candidates: &[usize]) -> Result<()> {
        let extra_gain = (SMALL_SAMPLE_SIZE / self.criterion.sample_size as f64).powi(2);
        let mut queue: Vec<_> =
            candidates.iter().rev().map(|&group| (f64::INFINITY, group)).collect();
        while let Some((_, group)) = queue.pop() {
            let is_exempt = group == LINEAR_GROUP
                && 2 * self.basis.ranges[group].len() < self.criterion.sample_size;
            let min_gain = self.criterion.min_gain + if is_exempt { 0.0 } else { extra_gain };
            let step = self.find_best_step(ctx, group)?;
            let position = queue.partition_point(|&(gain, _)| gain <= step.gain + 1e-6);
            if step.gain > min_gain && position < queue.len() {
                queue.insert(position, (step.gain, group));
            } else if step.gain > min_gain {
                self.raise_variance(group, step.penalty);
                self.group_dfs[group] = self.group_dfs[group].max(step.df);
            }
        }
        Ok(())
    }

    /// The two terms of the gain from `penalty`: the improvement in fit, and the complexity.
    fn evaluate_penalty(
        &self,
        group: usize,
        penalty: f64,
        buffer: &mut Vec<f64>,
    ) -> Option<(f64, f64)> {
        let range = self.basis.ranges[group].clone();
        let width = range.len();
        let size = width + self.min_sums.len();
        // With the targets' rows below P_gg, one factorization also solves for them. Their own
        // diagonal is not used, and only has to be large.
        buffer.clear();
        for column in range.clone().map(|j| self.products.col_as_slice(j)) {
            buffer.extend_from_slice(&column[range.clone()]);
            buffer.extend_from_slice(&column[self.basis.width()..]);
        }
        buffer.resize(size * size, 0.0);
        (0..size).for_each(|j| buffer[j * (size + 1)] += if j < width { penalty } else { 1e100 });
        factor_in_place(MatMut::from_column_major_slice_mut(buffer, size, size)).ok()?;
        let complexity: f64 =
            (0..width).map(|j| (buffer[j * (size + 1)].powi(2) / penalty).ln()).sum();
        let ratios = self.min_sums.iter().enumerate().map(|(t, &min_sum)| {
            let explained: f64 = (0..width).map(|j| buffer[j * size + width + t].powi(2)).sum();
            self.get_residual_sum(t) / (self.get_residual_sum(t) - explained).max(min_sum)
        });
        Some((self.row_count * ratios.fold(1.0, f64::max).ln() / 2.0, complexity / 2.0))
    }

    fn find_best_step(&self, ctx: &ExecutionContext, group: usize) -> Result<Step> {
        let min_penalty = MIN_PENALTY * self.row_count;
        let available_df =
            self.criterion.max_df() - self.group_dfs.iter().sum::<f64>() + self.group_dfs[group];
        let mut buffer = Vec::new();
        // No penalty fits better than the smallest, and the complexity rises as the penalty falls.
        let max_fit = self
            .evaluate_penalty(group, min_penalty, &mut buffer)
            .map_or(f64::INFINITY, |terms| terms.0);
        let mut penalty =
            self.basis.ranges[group].clone().map(|j| self.products[(j, j)]).sum::<f64>() / 2.0;
        let mut previous_complexity = 0.0;
        let mut best = Step::default();
        while penalty >= min_penalty
            && let Some((fit, complexity)) = self.evaluate_penalty(group, penalty, &mut buffer)
        {
            ctx.check_cancelled()?;
            // The degrees of freedom are the derivative of the log determinant by -ln(penalty).
            let df = 2.0 * (complexity - previous_complexity) / PENALTY_STEP.ln();
            let gain = fit - complexity;
            if gain > best.gain && df <= available_df {
                best = Step { penalty, gain, df };
            }
            if df > available_df
                || max_fit - complexity <= best.gain
                || gain < best.gain - MAX_GAIN_DROP
            {
                break;
            }
            previous_complexity = complexity;
            penalty /= PENALTY_STEP;
        }
        Ok(best)
    }

    fn raise_variance(&mut self, group: usize, penalty: f64) {
        let range = &self.basis.ranges[group];
        let block = self.products.get(range.clone(), range.clone());
        let Ok(factor) = Cholesky::new(block, &|_| penalty) else { return };
        self.log_determinant += factor.log_determinant() - range.len() as f64 * penalty.ln();
        let rows = Mat::from_fn(range.len(), self.products.ncols(), |i, j| {
            self.products[((range.start + i).max(j), (range.start + i).min(j))]
        });
        add_lower_gram(self.products.as_mut(), factor.solve_lower(rows.as_ref()).as_ref(), -1.0);
        self.variances[group] += 1.0 / penalty;
    }
}
