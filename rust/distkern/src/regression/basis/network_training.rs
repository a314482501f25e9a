//! Fitting the networks by the Levenberg-Marquardt method.
//!
//! The proposal is not the fit but its Jacobian. A regression on that is one more step of the fit,
//! and gives each row's leverage.

use faer::Mat;

use super::network::{Evaluation, Network};
use crate::error::Result;
use crate::linalg::dense::Cholesky;
use crate::linalg::feature_matrix::FeatureMatrix;
use crate::linalg::tall_product::{compute_cross_product, compute_gram};
use crate::linalg::vector::{
    as_slices, compute_mean_square, find_maximum, gather_rows, scale_vector, subtract_vectors,
};
use crate::numeric::dot;
use crate::regression::axis::AxisKind;
use crate::regression::covariates::LINEAR_GROUP;
use crate::regression::fit::{AdaptiveBasis, Fit, SearchSettings};
use crate::regression::model_selection::select_model;
use crate::regression::ridge::{MIN_PENALTY, Ridge, extrapolate_error};
use crate::runtime::ExecutionContext;

/// The gain in log likelihood from interactions for which a network is trained.
const MIN_INTERACTION_GAIN: f64 = 5.0;
/// A local process with shorter length scales has more detail than a network could.
const MIN_LENGTH_SCALE: f64 = 0.17;
/// A network reads at most this many coordinates, and needs this many rows for each.
const MAX_INPUTS: usize = 12;
const MIN_ROWS_PER_INPUT: usize = 30;
/// Networks are trained on this many rows, and then corrected on all of them.
const SAMPLE_ROWS: usize = 2000;
const MAX_WEIGHTS: usize = 160;
/// Each weight takes about a row from the test, so more would cost much of its power.
const MAX_WEIGHTS_PER_ROW: f64 = 0.3;
/// With fewer rows than this for each weight, networks of half the size compete too.
pub(in super::super) const AMPLE_ROWS_PER_WEIGHT: usize = 8;
/// The steps that every network gets, those that the best then gets, and those on all rows.
const STEP_COUNTS: [usize; 3] = [10, 30, 5];
/// After its first steps, a network whose error exceeds the model's by this factor is discarded,
/// unless rows are so few that training is fast.
const MAX_ERROR_RATIO: f64 = 1.25;
/// Training ends after two consecutive steps that each lower n ln(loss) by less than this.
const MIN_PROGRESS: f64 = 1.0;
const INITIAL_DAMPING: f64 = 1e-3;
/// The times that a step is retried with more damping.
const MAX_ATTEMPTS: usize = 6;
/// Below this loss the target may have no noise, which further steps would show.
const NEARLY_EXACT_LOSS: f64 = 3e-4;
/// The vectors that two evaluations and their residuals hold at most.
const EVALUATION_VECTORS: usize = 96;

pub(in super::super) struct NetworkProposal {
    pub jacobian: FeatureMatrix,
    pub prior_variance: f64,
    /// The prediction error of the model without it.
    pub baseline_error: f64,
}

/// Trains networks if `fit` has interactions, and proposes the best one if it is competitive.
pub(in super::super) fn propose_network(
    ctx: &ExecutionContext,
    fit: &Fit,
    settings: &SearchSettings,
    target: &[f64],
) -> Result<Option<NetworkProposal>> {
    let n = target.len();
    let affine = select_inputs(&fit.basis);
    let max_weights = MAX_WEIGHTS.min((MAX_WEIGHTS_PER_ROW * n as f64) as usize);
    // A network would isolate each rare event of a binary target, and leave no noise.
    if affine.len() < 3 || settings.distinct_count == 2 || !fit.has_signal || fit.model.is_exact {
        return Ok(None);
    }
    let is_promising = match &fit.basis.basis.local {
        Some(local) => {
            local.kernel.length_scales.iter().filter(|scale| scale.1 > MIN_LENGTH_SCALE).count() > 1
        }
        None => has_interactions(ctx, fit, settings, target)?,
    };
    if !is_promising {
        return Ok(None);
    }
    let _memory = ctx.reserve_bytes(EVALUATION_VECTORS * size_of_val(target))?;
    let rows = fit.basis.covariates.tree.sample_rows(SAMPLE_ROWS, Some(target));
    let columns = gather_rows(&[&affine[..], &[target]].concat(), &rows);
    let sample =
        Dataset { affine: &as_slices(&columns[..affine.len()]), target: &columns[affine.len()] };
    let sizes = if n < AMPLE_ROWS_PER_WEIGHT * max_weights {
        vec![max_weights / 2, max_weights]
    } else {
        vec![max_weights]
    };
    let mut trainers = Vec::new();
    for network in sizes.into_iter().flat_map(|size| Network::list_largest(affine.len(), size)) {
        let weights = network.initialize_weights(ctx, sample.affine)?;
        let mut trainer =
            Trainer { network, weights, damping: INITIAL_DAMPING, loss: f64::INFINITY };
        trainer.train(ctx, &sample, STEP_COUNTS[0])?;
        trainers.push(trainer);
    }
    let estimate_error = |trainer: &Trainer| {
        extrapolate_error(trainer.loss, 1.0 - trainer.weights.len() as f64 / n as f64)
    };
    let (index, precision) =
        find_maximum(trainers.iter().map(|trainer| 1.0 / estimate_error(trainer)));
    let baseline_error = Ridge::new(&fit.basis.basis, &fit.model.variances, 1.0)?
        .estimate_prediction_error(ctx, target)?;
    if n >= AMPLE_ROWS_PER_WEIGHT * max_weights / 2
        && precision * MAX_ERROR_RATIO * baseline_error < 1.0
    {
        return Ok(None);
    }
    let mut best = trainers.swap_remove(index);
    best.train(ctx, &sample, STEP_COUNTS[1])?;
    if best.loss < NEARLY_EXACT_LOSS {
        best.train(ctx, &sample, 2 * STEP_COUNTS[1])?;
    }
    if rows.len() < n {
        best.train(ctx, &Dataset { affine: &affine, target }, STEP_COUNTS[2])?;
    }
    let mut jacobian = best.network.compute_jacobian(
        ctx,
        &affine,
        &best.network.evaluate(&affine, &best.weights),
    )?;
    for (column, deviation) in
        jacobian.columns_mut().zip(best.network.list_prior_deviations(affine.len()))
    {
        scale_vector(column, deviation);
    }
    let prior_variance = 1.0 / best.loss.max(MIN_PENALTY * n as f64);
    Ok(Some(NetworkProposal { jacobian, prior_variance, baseline_error }))
}

/// The constant and all coordinates or, if those are too many, the directions that were found.
fn select_inputs<'b>(basis: &'b AdaptiveBasis) -> Vec<&'b [f64]> {
    let covariates = basis.covariates;
    let max_count = MAX_INPUTS.min(covariates.row_count() / MIN_ROWS_PER_INPUT);
    let mut affine = covariates.basis.columns();
    affine.truncate(covariates.basis.ranges[LINEAR_GROUP].end);
    if affine.len() > 1 + max_count || !covariates.columns.iter().any(|column| column.is_ordered())
    {
        let projections = basis.axes.iter().filter(|axis| axis.kind == AxisKind::Projection);
        affine.splice(1.., projections.take(max_count).map(|axis| &axis.values[..]));
    }
    affine
}

/// Whether the model would be clearly worse without its interaction groups.
fn has_interactions(
    ctx: &ExecutionContext,
    Fit { basis, model, .. }: &Fit,
    settings: &SearchSettings,
    target: &[f64],
) -> Result<bool> {
    if basis.interaction_groups.iter().all(|&group| model.variances[group] == 0.0) {
        return Ok(false);
    }
    let is_additive = |group| !basis.interaction_groups.contains(&group);
    let initial = &basis.covariates.initial_variances;
    let additive =
        select_model(ctx, &basis.basis, &[target], initial, &is_additive, settings.criterion)?;
    Ok(model.log_likelihood > additive.log_likelihood + MIN_INTERACTION_GAIN)
}

struct Dataset<'d> {
    /// The constant, then coordinates with variance 1.
    affine: &'d [&'d [f64]],
    target: &'d [f64],
}

struct Trainer {
    network: Network,
    weights: Vec<f64>,
    /// The ridge on a step, divided by the number of rows.
    damping: f64,
    /// The mean square of the residuals.
    loss: f64,
}

impl Trainer {
    /// Lowers the sum of squares plus the prior's penalty, for noise as large as the residuals.
    fn train(&mut self, ctx: &ExecutionContext, data: &Dataset, step_count: usize) -> Result<()> {
        let n = data.target.len() as f64;
        let deviations = self.network.list_prior_deviations(data.affine.len());
        let evaluate = |weights: &[f64]| -> (Evaluation, Vec<f64>) {
            let evaluation = self.network.evaluate(data.affine, weights);
            let residuals = subtract_vectors(data.target, &evaluation.fitted);
            (evaluation, residuals)
        };
        let (mut evaluation, mut residuals) = evaluate(&self.weights);
        let mut slow_steps = 0;
        for _ in 0..step_count {
            let noise_variance = compute_mean_square(&residuals).max(1e-300);
            let penalties: Vec<f64> = deviations.iter().map(|d| noise_variance / (d * d)).collect();
            let compute_objective = |residuals: &[f64], weights: &[f64]| {
                dot(residuals, residuals)
                    + weights
                        .iter()
                        .zip(&penalties)
                        .map(|(w, penalty)| penalty * w * w)
                        .sum::<f64>()
            };
            let jacobian = self.network.compute_jacobian(ctx, data.affine, &evaluation)?;
            let hessian = compute_gram(ctx, &jacobian.columns())?;
            let products = compute_cross_product(ctx, &jacobian.columns(), &[&residuals])?;
            let descent = Mat::from_fn(penalties.len(), 1, |j, _| {
                products[(j, 0)] - penalties[j] * self.weights[j]
            });
            let objective = compute_objective(&residuals, &self.weights);
            slow_steps += 1;
            for _ in 0..MAX_ATTEMPTS {
                ctx.check_cancelled()?;
                if let Ok(factor) =
                    Cholesky::new(hessian.as_ref(), &|j| penalties[j] + n * self.damping)
                {
                    let mut weights = factor.solve(descent.as_ref()).col_as_slice(0).to_vec();
                    weights
                        .iter_mut()
                        .zip(&self.weights)
                        .for_each(|(step, weight)| *step += weight);
                    let next = evaluate(&weights);
                    let progress = n * (objective / compute_objective(&next.1, &weights)).ln();
                    if progress > 0.0 {
                        (evaluation, residuals) = next;
                        self.weights = weights;
                        self.damping /= 4.0;
                        slow_steps *= usize::from(progress < MIN_PROGRESS);
                        break;
                    }
                }
                self.damping *= 5.0;
            }
            if slow_steps == 2 {
                break;
            }
        }
        self.loss = compute_mean_square(&residuals);
        Ok(())
    }
}
