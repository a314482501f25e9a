//! The out-of-fold predictions of the caller's regressor.

use super::{BasisProposer, Context, Proposal};
use crate::error::Result;
use crate::linalg::feature_matrix::FeatureMatrix;
use crate::linalg::nystrom::compute_univariate_features;
use crate::linalg::vector::standardize;
use crate::runtime::ExecutionContext;

/// The bandwidth and rank of a kernel that recalibrates the predictions.
const CALIBRATION_KERNEL: (f64, usize) = (1.2, 10);

#[derive(Default)]
pub(super) struct PredictionProposer {
    has_run: bool,
}

impl BasisProposer for PredictionProposer {
    fn propose(&mut self, ctx: &ExecutionContext, context: &Context) -> Result<Vec<Proposal>> {
        let has_run = std::mem::replace(&mut self.has_run, true);
        let Some(fitter) = context.settings.cross_fitter.filter(|_| !has_run) else {
            return Ok(Vec::new());
        };
        let mut predictions = fitter.predict(ctx, context.basis.covariates, context.target)?;
        // Dividing by the largest first keeps the squares finite.
        let largest =
            predictions.iter().fold(f64::MIN_POSITIVE, |largest, value| value.abs().max(largest));
        predictions.iter_mut().for_each(|value| *value /= largest);
        standardize(&mut predictions);
        let (bandwidth, rank) = CALIBRATION_KERNEL;
        let groups = vec![
            FeatureMatrix::from_columns(ctx, &[&predictions])?,
            compute_univariate_features(ctx, &predictions, bandwidth, rank)?,
        ];
        Ok(vec![Proposal::new(groups, Proposal::UNCONDITIONAL)])
    }
}
