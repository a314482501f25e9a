//! The check of fit: whether regression errors that x and y share could explain a small p-value.
//!
//! Dependence that is real links the residuals of one row only. Regression errors are functions of
//! `given`, so they also link one row's residual of x with its neighbors' residuals of y. A local
//! process removes that link along with most of the error, and its own estimate then stands in.

use super::given::Given;
use super::side::ResidualBlock;
use super::statistic::{Statistic, TermSum};
use crate::error::Result;
use crate::linalg::vector::{multiply_vectors, scale_vector};
use crate::numeric::dot;
use crate::regression::neighbor_covariance::{measure_nearest_neighbors, scan_grids};
use crate::runtime::ExecutionContext;

/// A sum with a larger p-value needs no check.
const MAX_CHECKED_PVALUE: f64 = 0.06;
/// The significance of a covariance between neighbors that causes a refit, and then an error.
const REFIT_SIGNIFICANCE: f64 = 3.0;
const ERROR_SIGNIFICANCE: f64 = 5.0;
/// Errors vary between neighbors too, so the bias may be this many times their covariance.
const NEIGHBOR_BIAS_FACTOR: f64 = 8.0;
/// After a refit it may still be this many times that covariance.
const REFIT_BIAS_FACTOR: f64 = 3.0;
/// The bias may be this many times what a local process implies, if that moves a z-score by this.
const LOCAL_BIAS_FACTOR: f64 = 2.0;
const MIN_LOCAL_BIAS: f64 = 0.35;
/// Local processes that the rows do not resolve explain any z-score, if they have this correlation.
const MIN_SHARED_CORRELATION: f64 = 0.3;
/// A row's influence on its neighbor's fit, relative to that on its own. With more columns than
/// the second, neighbors are distant, and it falls in proportion.
const NEIGHBOR_LEVERAGE_RATIO: f64 = 0.6;
const MAX_DENSE_COLUMNS: f64 = 3.0;
/// A bias explains a z-score if it leaves less than this.
const CRITICAL_ZSCORE: f64 = 2.0;

pub(crate) struct CheckedPair {
    pub statistic: Statistic,
    /// Whether the p-value is small, but could be due to regression errors.
    pub is_biased: bool,
    pub determined: [bool; 2],
    /// The sides, if they were fitted further.
    pub refitted: Option<[ResidualBlock; 2]>,
}

enum Diagnosis {
    Valid,
    /// Errors depend on these `columns` of `given`, and their covariance between neighbors alone
    /// would move the z-score by `bias`.
    SharedMisfit {
        columns: Vec<usize>,
        bias: f64,
    },
    /// Too much error may be left, and no further refit would lower it.
    Undersampled,
}

/// The statistic of two sides, after a refit if the check of fit calls for one.
pub(crate) fn test_pair(
    ctx: &ExecutionContext,
    given: &Given,
    sides: [&ResidualBlock; 2],
) -> Result<CheckedPair> {
    let mut statistic = Statistic::new(ctx, sides)?;
    let mut diagnosis = diagnose(ctx, given, sides, &statistic, REFIT_SIGNIFICANCE)?;
    let mut determined = sides.map(ResidualBlock::is_determined);
    let mut refitted = None;
    if let Diagnosis::SharedMisfit { columns, bias } = diagnosis {
        drop(statistic);
        let [x, y] = [sides[0].refit(ctx, given, &columns)?, sides[1].refit(ctx, given, &columns)?];
        statistic = Statistic::new(ctx, [&x, &y])?;
        diagnosis = diagnose(ctx, given, [&x, &y], &statistic, ERROR_SIGNIFICANCE)?;
        // A refit hides errors from neighbors, whether or not it removes them.
        let is_explained =
            |sum: &TermSum| sum.leading_zscore.abs() - REFIT_BIAS_FACTOR * bias < CRITICAL_ZSCORE;
        if statistic.pvalue <= MAX_CHECKED_PVALUE && statistic.sums.iter().all(is_explained) {
            diagnosis = Diagnosis::Undersampled;
        }
        determined = [x.is_determined(), y.is_determined()];
        refitted = Some([x, y]);
    }
    Ok(CheckedPair {
        statistic,
        is_biased: !matches!(diagnosis, Diagnosis::Valid),
        determined,
        refitted,
    })
}

/// Checks the first sum that accounts for a small p-value. Errors that bias the primary terms also
/// bias others, where they are harder to see.
fn diagnose(
    ctx: &ExecutionContext,
    given: &Given,
    sides: [&ResidualBlock; 2],
    statistic: &Statistic,
    min_significance: f64,
) -> Result<Diagnosis> {
    if given.covariates.column_count() == 0 || statistic.pvalue > MAX_CHECKED_PVALUE {
        return Ok(Diagnosis::Valid);
    }
    // A sum whose p-value is far above the statistic's does not account for that.
    let max_pvalue = statistic.pvalue.sqrt().clamp(1e-4, MAX_CHECKED_PVALUE);
    let sum = statistic.sums.iter().find(|sum| sum.approximate_pvalue() <= max_pvalue);
    sum.map_or(Ok(Diagnosis::Valid), |sum| diagnose_sum(ctx, given, sides, sum, min_significance))
}

fn diagnose_sum(
    ctx: &ExecutionContext,
    given: &Given,
    sides: [&ResidualBlock; 2],
    sum: &TermSum,
    min_significance: f64,
) -> Result<Diagnosis> {
    let ([a, b], modulator) = sum.leading_term.get_factors(sides);
    let n = a.values.len() as f64;
    let zscore = sum.leading_zscore.abs();
    let mut u = modulator
        .map_or_else(|| a.values.clone(), |modulator| multiply_vectors(&a.values, modulator));
    scale_vector(&mut u, sum.leading_zscore.signum());
    // Converts a covariance of the two factors to a z-score.
    let unit = n * zscore / dot(&u, &b.values).max(1e-300);

    let mut covariances = scan_grids(ctx, &given.covariates, &u, &b.values)?;
    covariances.truncate(1);
    // Each fit takes a part of a row's noise from its neighbors' residuals, which masks errors.
    let has_local = a.local_error.is_some() || b.local_error.is_some();
    let ratio = NEIGHBOR_LEVERAGE_RATIO
        * (MAX_DENSE_COLUMNS / given.covariates.column_count() as f64).min(1.0);
    let leverage = if has_local { 0.0 } else { ratio * a.leverage.min(b.leverage) };
    covariances.push(measure_nearest_neighbors(
        ctx,
        &given.covariates,
        &u,
        &b.values,
        -leverage * zscore / unit,
    )?);
    for neighbors in covariances {
        if neighbors.significance > min_significance
            && zscore - NEIGHBOR_BIAS_FACTOR * unit * neighbors.covariance < CRITICAL_ZSCORE
        {
            return Ok(Diagnosis::SharedMisfit {
                columns: given.covariates.get_source_indices(&neighbors.columns),
                bias: unit * neighbors.covariance,
            });
        }
    }
    if let (Some(x_error), Some(y_error)) = (&a.local_error, &b.local_error) {
        // The errors are taken to be as correlated as the fits.
        let correlation = sum.leading_zscore.signum() * dot(&x_error.fitted, &y_error.fitted) / n;
        let squares = x_error.fraction
            * dot(&a.values, &a.values)
            * y_error.fraction
            * dot(&b.values, &b.values);
        let bias = unit * correlation * squares.sqrt() / n;
        let is_unresolved =
            x_error.resolution + y_error.resolution < 0.0 && correlation > MIN_SHARED_CORRELATION;
        if is_unresolved
            || (bias > MIN_LOCAL_BIAS && zscore - LOCAL_BIAS_FACTOR * bias < CRITICAL_ZSCORE)
        {
            return Ok(Diagnosis::Undersampled);
        }
    }
    Ok(Diagnosis::Valid)
}
