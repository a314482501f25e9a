//! The univariate energy test of many columns, in time linear in their non-zero entries.

use std::sync::OnceLock;

use super::design::GroupDesign;
use super::energy::{
    build_contrast, build_observed, compute_corrected_effect, compute_unbiased_energy,
    estimate_shift_cost, recover_mean_distances,
};
use crate::backend::{Contrast, EnergyIntegrand, SortedEnergy, SparseEnergy, compute_energy_score};
use crate::error::Result;
use crate::inference::{MatrixSummary, Outcome, PackedCounter, ResamplingConfig};
use crate::pairwise::{CenteredNorms, SparseColumn};
use crate::runtime::ExecutionContext;

/// The state that the tests of all columns have in common.
pub(crate) struct UnivariateEnergyTests<'d> {
    design: &'d GroupDesign<'d>,
    pub config: ResamplingConfig,
    pub integrand: EnergyIntegrand,
    contrast: Contrast,
    summary: OnceLock<Result<MatrixSummary>>,
}

/// The effect sizes of one column, which require no resampling.
pub(crate) struct ColumnEffects {
    /// The energy distance, summed over pairs of groups.
    pub effect: f64,
    corrected: f64,
    zscore: Option<f64>,
}

impl ColumnEffects {
    pub fn fill_outcome(&self, mut outcome: Outcome) -> Outcome {
        outcome.effect_corrected = self.corrected;
        outcome.zscore = self.zscore.unwrap_or(outcome.zscore);
        outcome
    }
}

pub(crate) enum ColumnTestState {
    Finished(Outcome),
    Pending(PackedCounter),
}

impl<'d> UnivariateEnergyTests<'d> {
    /// Only the shape of `design.block` is used, not its values.
    pub fn new(design: &'d GroupDesign<'d>) -> Result<Self> {
        Ok(Self {
            design,
            config: design.plan.configure_resampling(estimate_shift_cost(design))?,
            integrand: EnergyIntegrand::new(&design.sizes),
            contrast: build_contrast(&design.sizes),
            summary: OnceLock::new(),
        })
    }

    /// Computes the statistic of `column`, and its outcome if that requires no resampling.
    pub fn start_test(
        &self,
        ctx: &ExecutionContext,
        column: &SparseColumn,
    ) -> Result<(ColumnEffects, ColumnTestState)> {
        let GroupDesign { labels, sizes, plan, .. } = self.design;
        let contrast = &self.contrast;
        let labels: Vec<u32> = column.rows.iter().map(|&row| labels[row as usize]).collect();
        let (energy, within) =
            SparseEnergy::compute_distances(ctx, column, &self.integrand.sizes, &labels)?;
        let means = recover_mean_distances(&energy, &within);
        let score = compute_energy_score(&self.integrand.sizes, &energy);
        let observed =
            build_observed(score, score * SortedEnergy::RELATIVE_ERROR, column.unit, true);
        let compute_zscore = || {
            let norms = CenteredNorms::from_runs(column.n, column.iter_runs());
            contrast.compute_null_moments(score, norms).compute_zscore(observed.error_bound)
        };
        let unbiased = compute_unbiased_energy(&energy, &means, sizes);
        let effects = ColumnEffects {
            corrected: compute_corrected_effect(&unbiased, &means, sizes),
            effect: energy.mapv_into(|energy| column.unit.scale_value(energy)).sum() / 2.0,
            zscore: plan.design.is_unrestricted().then(compute_zscore),
        };
        let fit_approximation = || {
            let (data_summary, total) = MatrixSummary::from_runs(ctx, column.iter_runs())?;
            let contrast_summary =
                self.summary.get_or_init(|| contrast.compute_summary(ctx)).clone()?;
            Ok(contrast.build_approximation([data_summary, contrast_summary], total.into()))
        };
        if let Some(outcome) = plan.calibrate_without_resampling(&observed, fit_approximation)? {
            return Ok((effects, ColumnTestState::Finished(outcome)));
        }
        let needs_moments = effects.zscore.is_none();
        let typical_to_max = column.compute_typical_to_max_ratio();
        let counter = PackedCounter::new(&self.config, observed, typical_to_max, needs_moments);
        Ok((effects, ColumnTestState::Pending(counter)))
    }
}
