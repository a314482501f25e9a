//! Growing a basis for one target.
//!
//! In each round, every proposer inspects the residuals and may propose functions. Proposals enter,
//! best first, if they raise the marginal likelihood by more than the search for them would have on
//! noise. For a target that the common basis fits, the first round proposes nothing.

use std::ops::Range;

use super::basis::network_training::{AMPLE_ROWS_PER_WEIGHT, NetworkProposal, propose_network};
use super::basis::{BasisProposer, Context, Proposal, create_proposers};
use super::covariates::Covariates;
use super::fit::{AdaptiveBasis, Fit, SearchSettings};
use super::model_selection::select_model;
use super::neighbor_covariance::{NeighborCovariance, scan_grids};
use super::ridge::Ridge;
use crate::error::Result;
use crate::linalg::vector::compute_mean;
use crate::numeric::sum_mapped;
use crate::runtime::ExecutionContext;

const MAX_ROUNDS: usize = 12;
/// The most columns that proposals add to the common basis.
pub(crate) const MAX_ADDED_WIDTH: usize = 900;
/// With a smaller sample size, only the common basis is used.
const MIN_SAMPLE_SIZE: usize = 40;
/// The gain in log likelihood over a constant that shows a target to depend on the covariates.
const SIGNAL_GAIN: f64 = 4.0;
/// The gain without which a local process is removed once the basis is complete.
const MIN_LOCAL_GAIN: f64 = 3.0;
/// A network whose prediction error is below the first multiple of the model's replaces that model,
/// and below the second it joins it. With scarce rows, joining costs more, but either errs more.
const AMPLE_ERROR_RATIOS: [f64; 2] = [0.5, 1.0];
const SCARCE_ERROR_RATIOS: [f64; 2] = [0.85, 1.25];

/// Adds the functions that `target` needs to `basis`, and selects its model.
pub(crate) fn fit_target<'c>(
    ctx: &ExecutionContext,
    basis: AdaptiveBasis<'c>,
    target: &[f64],
    settings: SearchSettings,
) -> Result<Fit<'c>> {
    let covariates = basis.covariates;
    let search = Search {
        ctx,
        target,
        settings,
        signal_threshold: compute_signal_threshold(covariates, target),
    };
    let mut fit = search.evaluate(basis, &covariates.initial_variances, 0.0)?;
    if covariates.column_count() == 0 || settings.criterion.sample_size < MIN_SAMPLE_SIZE {
        return Ok(fit);
    }
    let mut tiers = create_proposers();
    let mut state = RoundState { misfit_columns: settings.misfit_columns, first_pattern: None };
    let inherited_count = fit.model.variances.len();
    for _ in 0..MAX_ROUNDS {
        let Some(improved) = search.run_round(&fit, &mut tiers, &mut state)? else { break };
        fit = improved;
        // Unused groups would slow every later step. The first may serve another target.
        let variances = &fit.model.variances;
        fit.basis
            .basis
            .retain_groups(ctx, |group| group <= inherited_count || variances[group] > 0.0)?;
    }
    if fit.basis.basis.local.is_some() && settings.misfit_columns.is_none() {
        let global = search.evaluate(
            fit.basis.without_local(ctx)?,
            &covariates.initial_variances,
            fit.search_cost,
        )?;
        if global.model.log_likelihood + MIN_LOCAL_GAIN > fit.model.log_likelihood {
            fit = global;
        }
    }
    search.try_network(fit)
}

fn apply_proposal<'c>(
    ctx: &ExecutionContext,
    basis: &AdaptiveBasis<'c>,
    proposal: &Proposal,
) -> Result<AdaptiveBasis<'c>> {
    let mut extended = basis.clone();
    if proposal.local.is_some() {
        extended.basis = basis.basis.with_local(ctx, proposal.local.clone())?;
    }
    extended.basis = extended.basis.with_groups(ctx, &proposal.groups)?;
    extended.axes.extend_from_slice(&proposal.axes);
    extended.factors.extend_from_slice(&proposal.factors);
    extended.ambiguous_rows.extend(&proposal.ambiguous_rows);
    extended
        .rule_groups
        .extend(proposal.threshold_bands.clone().map(|bands| (basis.basis.ranges.len(), bands)));
    if proposal.is_interaction {
        extended.interaction_groups.extend(basis.basis.ranges.len()..extended.basis.ranges.len());
    }
    Ok(extended)
}

/// The log likelihood above which a model is clearly better than a constant. Unpenalized slopes
/// are charged 1 each, as by Akaike's criterion, and not what their vague prior costs.
fn compute_signal_threshold(covariates: &Covariates, target: &[f64]) -> f64 {
    let n = target.len() as f64;
    let mean = compute_mean(target);
    let sum_of_squares = sum_mapped(target, |value| (value - mean).powi(2));
    let groups = covariates.initial_variances.iter().zip(&covariates.basis.ranges);
    let charge = |(variance, range): (&f64, &Range<usize>)| {
        ((variance * n).ln() / 2.0 - 1.0).max(0.0) * range.len() as f64
    };
    SIGNAL_GAIN - n * sum_of_squares.ln() / 2.0 - groups.map(charge).sum::<f64>() - 1.0
}

struct RoundState<'s> {
    /// These count as the strongest pattern until the last tier has seen them.
    misfit_columns: Option<&'s [usize]>,
    first_pattern: Option<NeighborCovariance>,
}

struct Search<'s> {
    ctx: &'s ExecutionContext<'s>,
    target: &'s [f64],
    settings: SearchSettings<'s>,
    signal_threshold: f64,
}

impl Search<'_> {
    fn evaluate<'c>(
        &self,
        basis: AdaptiveBasis<'c>,
        initial: &[f64],
        search_cost: f64,
    ) -> Result<Fit<'c>> {
        let model =
            basis.select_model(self.ctx, &[self.target], initial, self.settings.criterion)?;
        let has_signal = model.log_likelihood - search_cost > self.signal_threshold;
        Ok(Fit { basis, model, has_signal, search_cost })
    }

    /// Consults one tier of proposers after another, until one improves `fit`.
    fn run_round<'c>(
        &self,
        fit: &Fit<'c>,
        tiers: &mut [Vec<Box<dyn BasisProposer>>],
        state: &mut RoundState,
    ) -> Result<Option<Fit<'c>>> {
        if fit.model.is_exact {
            return Ok(None);
        }
        let ridge = Ridge::new(&fit.basis.basis, &fit.model.variances, 1.0)?;
        let residuals = ridge.compute_residual(self.ctx, self.target)?;
        let mut patterns = scan_grids(self.ctx, fit.basis.covariates, &residuals, &residuals)?;
        let first_pattern = state.first_pattern.get_or_insert_with(|| patterns[0].clone());
        if let Some(columns) = state.misfit_columns {
            patterns.insert(
                0,
                NeighborCovariance {
                    columns: columns.to_vec(),
                    covariance: 0.0,
                    significance: f64::INFINITY,
                },
            );
        }
        let context = Context {
            basis: &fit.basis,
            settings: &self.settings,
            target: self.target,
            model: &fit.model,
            ridge: &ridge,
            residuals: &residuals,
            patterns: &patterns,
            first_pattern,
            has_signal: fit.has_signal,
        };
        let tier_count = tiers.len();
        for (index, tier) in tiers.iter_mut().enumerate() {
            let mut proposals = Vec::new();
            for proposer in tier {
                proposals.extend(proposer.propose(self.ctx, &context)?);
            }
            state.misfit_columns.take_if(|_| index + 1 == tier_count);
            if let Some(improved) = self.accept_proposals(fit, proposals)? {
                return Ok(Some(improved));
            }
        }
        Ok(None)
    }

    /// Lazy greedy selection: a proposal's net gain is recomputed only when it leads.
    fn accept_proposals<'c>(
        &self,
        start: &Fit<'c>,
        proposals: Vec<Proposal>,
    ) -> Result<Option<Fit<'c>>> {
        let mut queue: Vec<_> =
            proposals.into_iter().rev().map(|proposal| (f64::INFINITY, proposal, None)).collect();
        let mut improved = None;
        while let Some((_, proposal, cached)) = queue.pop() {
            let current = improved.as_ref().unwrap_or(start);
            let covariates = current.basis.covariates;
            let added_width: usize = proposal.groups.iter().map(|group| group.width()).sum();
            if current.basis.basis.width() + added_width
                > covariates.basis.width() + MAX_ADDED_WIDTH
            {
                continue;
            }
            let search_cost = current.search_cost + proposal.search_cost.max(0.0);
            let candidate = match cached {
                Some(candidate) => candidate,
                None => self.evaluate(
                    apply_proposal(self.ctx, &current.basis, &proposal)?,
                    &covariates.initial_variances,
                    search_cost,
                )?,
            };
            let gain = candidate.model.log_likelihood
                - current.model.log_likelihood
                - proposal.search_cost
                - self.settings.extra_cost;
            let position = queue.partition_point(|entry| entry.0 <= gain);
            if gain > 0.0 && position < queue.len() {
                queue.insert(position, (gain, proposal, Some(candidate)));
            } else if gain > 0.0 {
                improved = Some(candidate);
                // A local process is slow to evaluate, and is proposed again if a pattern remains.
                queue.retain(|entry| entry.1.local.is_none() || entry.0 > gain / 2.0);
                queue.iter_mut().for_each(|entry| entry.2 = None);
            }
        }
        Ok(improved)
    }

    /// The marginal likelihood charges for every weight that the data fix, and would often keep a
    /// model whose error both sides share. So a network is judged by its prediction error.
    fn try_network<'c>(&self, fit: Fit<'c>) -> Result<Fit<'c>> {
        let Some(NetworkProposal { jacobian, prior_variance, baseline_error }) =
            propose_network(self.ctx, &fit, &self.settings, self.target)?
        else {
            return Ok(fit);
        };
        let append_variance = |variances: &[f64]| {
            let mut variances = variances.to_vec();
            variances.resize(fit.model.variances.len(), 0.0);
            variances.push(prior_variance);
            variances
        };
        let has_ample_rows = self.target.len() >= AMPLE_ROWS_PER_WEIGHT * jacobian.width();
        let mut joined = fit.basis.clone();
        joined.add_group(self.ctx, jacobian)?;
        let alone = self.evaluate(
            joined.without_local(self.ctx)?,
            &append_variance(&joined.covariates.initial_variances),
            0.0,
        )?;
        let error = Ridge::new(&alone.basis.basis, &alone.model.variances, 1.0)?
            .estimate_prediction_error(self.ctx, self.target)?;
        let [alone_ratio, joined_ratio] =
            if has_ample_rows { AMPLE_ERROR_RATIOS } else { SCARCE_ERROR_RATIOS };
        if error < alone_ratio * baseline_error {
            return Ok(Fit { has_signal: true, ..alone });
        } else if error >= joined_ratio * baseline_error {
            return Ok(fit);
        }
        // Neither is clearly right, and each can fit what the other misses.
        let both = append_variance(&fit.model.variances);
        let model = select_model(
            self.ctx,
            &joined.basis,
            &[self.target],
            &both,
            &|_| false,
            self.settings.criterion,
        )?;
        Ok(Fit { basis: joined, model, ..fit })
    }
}
