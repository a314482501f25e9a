//! Telling a column that `given` determines from one with little noise.
//!
//! No regression fits a nonlinear function exactly. The residuals of two such columns are
//! correlated, and with no noise to hide that, the test would nearly always reject.

use crate::error::Result;
use crate::linalg::vector::{multiply_vectors, standardize};
use crate::numeric::dot;
use crate::regression::fit::Fit;
use crate::regression::neighbor_covariance::measure_nearest_neighbors;
use crate::runtime::ExecutionContext;

/// Residual variances of a standardized column. Above the first there is noise. Below the second
/// there is only rounding. The last two apply to a fit with `MIN_NONLINEAR_DF`.
const MAX_VARIANCE: f64 = 0.01;
const ROUNDING_VARIANCE: f64 = 1e-12;
const INTERPOLATION_VARIANCE: f64 = 1e-8;
const EXTRAPOLATION_VARIANCE: f64 = 5e-5;
const MIN_NONLINEAR_DF: f64 = 7.0;
/// The mean squared error of a local process on rows that are left out, above which there is noise.
const MAX_PREDICTION_ERROR: f64 = 0.05;
/// The standardized magnitude of a binary column's rarer value, if a fifth of the rows have it.
const MIN_EVENT_MAGNITUDE: f64 = 2.0;
/// With fewer residual degrees of freedom, a small residual shows nothing.
const MIN_RESIDUAL_DF: f64 = 6.0;
/// Regression errors are this many times larger in a row left out of the fit. Noise is not.
const MIN_LEAVE_ONE_OUT_RATIO: f64 = 2.3;
/// The correlation between neighbors, and its significance, that noise does not have.
const MIN_NEIGHBOR_CORRELATION: f64 = 0.15;
const MIN_SIGNIFICANCE: f64 = 5.0;
/// Residuals are sparse if most have a square below this fraction of the mean square.
const NEGLIGIBLE_FRACTION: f64 = 0.02;
/// At a jump between two values, a fit errs by at most this fraction of the gap. Noise errs by all.
const MAX_GAP_FRACTION: f64 = 0.9;

/// Whether the `residuals` of a standardized `target` are rounding or regression error only.
pub(super) fn is_determined(
    ctx: &ExecutionContext,
    fit: &Fit,
    target: &[f64],
    distinct_count: usize,
    residuals: &[f64],
    retention: &[f64],
) -> Result<bool> {
    let covariates = fit.basis.covariates;
    let n = residuals.len() as f64;
    let residual_df: f64 = retention.iter().sum();
    // An undersmoothed local process leaves far less than the noise.
    let min_variance = if fit.basis.basis.local.is_some() { fit.model.noise_variance } else { 0.0 };
    let variance = min_variance.max(dot(residuals, residuals) / residual_df);
    if variance >= MAX_VARIANCE || covariates.column_count() == 0 || residual_df < MIN_RESIDUAL_DF {
        return Ok(variance == 0.0);
    }
    // A local process with a short length scale interpolates noise too, but cannot predict it.
    if let Some(local) = &fit.basis.basis.local {
        let errors =
            residuals.iter().zip(&local.retention).map(|(r, retention)| (r / retention).powi(2));
        if errors.sum::<f64>() / n > MAX_PREDICTION_ERROR {
            return Ok(false);
        }
    }
    let nonlinear_df = n - residual_df - (1 + covariates.coordinates().len()) as f64;
    // A fit that spends a degree of freedom on each rare event reproduces any such column.
    let event_count =
        target.iter().filter(|&&value| value.abs() > MIN_EVENT_MAGNITUDE).count() as f64;
    if distinct_count == 2 && event_count > 0.0 && nonlinear_df > event_count.max(MIN_NONLINEAR_DF)
    {
        return Ok(false);
    }
    let leave_one_out =
        residuals.iter().zip(retention).map(|(r, retention)| (r / retention).powi(2)).sum::<f64>()
            / n;
    let is_interpolated = variance < INTERPOLATION_VARIANCE
        || (variance < EXTRAPOLATION_VARIANCE
            && leave_one_out > MIN_LEAVE_ONE_OUT_RATIO * variance);
    if variance < ROUNDING_VARIANCE || (nonlinear_df > MIN_NONLINEAR_DF && is_interpolated) {
        return Ok(true);
    }
    let is_clustered = |mut values: Vec<f64>| -> Result<bool> {
        standardize(&mut values);
        let neighbors = measure_nearest_neighbors(ctx, covariates, &values, &values, 0.0)?;
        Ok(neighbors.covariance > MIN_NEIGHBOR_CORRELATION
            && neighbors.significance > MIN_SIGNIFICANCE)
    };
    if distinct_count > 2 && 2 * distinct_count <= target.len() && is_rounded_fit(target, residuals)
    {
        return Ok(true);
    }
    let squares = multiply_vectors(residuals, residuals);
    let is_negligible = |square: &&f64| **square < NEGLIGIBLE_FRACTION * variance * residual_df / n;
    let is_sparse = 2 * squares.iter().filter(is_negligible).count() > squares.len();
    // Errors at a kink are sparse too, but they lie together, while sparse noise is scattered.
    Ok(is_clustered(residuals.to_vec())?
        || (is_sparse
            && nonlinear_df > MIN_NONLINEAR_DF
            && is_clustered(residuals.iter().map(|r| r.abs()).collect())?))
}

/// The distinct `values` in ascending order.
pub(super) fn list_levels(values: &[f64]) -> Vec<f64> {
    let mut levels = values.to_vec();
    levels.sort_unstable_by(f64::total_cmp);
    levels.dedup();
    levels
}

/// Whether rounding the fit gives `target`, except in a few rows whose fit lies between two values.
fn is_rounded_fit(target: &[f64], residuals: &[f64]) -> bool {
    let levels = list_levels(target);
    let measure_error = |(value, residual): (&f64, &f64)| {
        let index = levels.partition_point(|level| level < value);
        let neighbor = if *residual > 0.0 { index.checked_sub(1) } else { Some(index + 1) };
        neighbor.and_then(|index| levels.get(index)).map_or(0.0, |level| residual / (value - level))
    };
    let errors: Vec<f64> = target
        .iter()
        .zip(residuals)
        .map(measure_error)
        .filter(|&fraction| fraction > 0.5)
        .collect();
    errors.len() < target.len().isqrt()
        && errors.iter().all(|&fraction| fraction < MAX_GAP_FRACTION)
}
