//! Approximate p-values, without resampling.
//!
//! A score is a sum, over pairs of rows and over single rows, of products of independently
//! permuted matrices. Its first three moments under permutation follow from a few sums of each
//! matrix, and its far tail from their leading eigenvalues. The concentration of the matrices on
//! few rows determines the smallest p-value for which the fitted curve is valid.

mod concentration;
mod moments;
mod null_curve;
mod saddlepoint;
mod sorted_column;
mod subspace;
mod summary;
mod u_centered;
mod validity;

pub(crate) use moments::{PermutedMatrix, ScoreModel};
use null_curve::{NullCurve, blend_pvalues, compute_form_pvalue, compute_pair_pvalue};
use saddlepoint::{ChiSquareTerm, StandardizedChiSquareSum, compute_skewness};
pub(crate) use summary::MatrixSummary;
use validity::ValidityCheck;

use crate::error::Result;
use crate::inference::ObservedScore;

/// Third moments involve six distinct rows.
pub(crate) const MIN_APPROXIMATION_ROWS: usize = 8;
/// An upper bound is reported only up to this p-value, below which resampling is too expensive.
const MAX_REPORTED_BOUND: f64 = 1e-7;

/// The p-value of the fitted curve, and the limit of its validity.
pub(crate) struct TailProbability {
    pub pvalue: f64,
    /// The minimum p-value that is valid without resampling: infinite if none is, and 0 if `pvalue`
    /// is above it.
    pub min_supported_pvalue: f64,
}

const UNSUPPORTED: TailProbability =
    TailProbability { pvalue: 1.0, min_supported_pvalue: f64::INFINITY };

impl ScoreModel {
    pub fn compute_pvalue(&self, observed: &ObservedScore) -> Result<TailProbability> {
        let [first, second, third] = moments::compute_raw_moments(self);
        let sd = (second - first * first).to_f64().max(0.0).sqrt();
        let is_below_noise_floor =
            self.matrices.iter().any(|matrix| matrix.summary.is_below_noise_floor);
        let skewness = (third - first * (second * 3.0 - first * first * 2.0)).to_f64() / sd.powi(3);
        // The central moments are differences of raw ones, which hold about 30 digits.
        let min_sd = (3e-10 * first.to_f64().abs()).max(1e3 * observed.error_bound);
        if is_below_noise_floor || !(sd > min_sd && skewness.is_finite()) {
            return Ok(UNSUPPORTED);
        }
        let curve = NullCurve::from_moments(self, skewness);
        let x = (observed.score - self.mean) / sd;
        let compute_lower = || compute_pair_pvalue(self, observed.score - self.mean, sd);
        let pvalue = blend_pvalues(curve.evaluate_tail(x).probability, compute_lower);
        if pvalue.is_nan() {
            return Ok(UNSUPPORTED);
        }
        let validity = ValidityCheck::new(self, &curve, sd);
        let min_pvalue = validity.find_min_pvalue(pvalue);
        let bound = validity.compute_pvalue_bound(x);
        let min_supported_pvalue =
            if bound <= MAX_REPORTED_BOUND { min_pvalue.min(bound) } else { min_pvalue };
        Ok(TailProbability { pvalue, min_supported_pvalue })
    }
}

/// The distribution of s' K s, for a positive semidefinite K that is not diagonal.
pub(crate) struct QuadraticForm {
    /// The eigenvalues of K, which weight the chi-squares of the limiting distribution.
    pub eigenvalues: Vec<f64>,
    pub mean: f64,
    pub variance: f64,
    pub third_moment: f64,
}

impl QuadraticForm {
    /// The probability of at least `score`, from the limiting distribution fitted to three moments.
    pub fn compute_pvalue(&self, score: f64) -> f64 {
        let sd = self.variance.sqrt();
        let weights = self.eigenvalues.iter().filter(|&&weight| weight > 0.0);
        let terms: Vec<_> = weights.map(|&weight| ChiSquareTerm { weight, df: 1.0 }).collect();
        // If few rows dominate the form, its skewness vanishes although its tail is not normal.
        let limit_skewness = compute_skewness(&terms, &terms);
        let skewness = (self.third_moment / sd.powi(3)).max(limit_skewness / 2.0);
        let curve = StandardizedChiSquareSum::new(&terms, (limit_skewness / skewness).powi(2));
        let zscore = (score - self.mean) / sd;
        let compute_lower = || compute_form_pvalue(terms, self.mean / sd, 0.0, zscore);
        blend_pvalues(curve.evaluate_tail(zscore).probability, compute_lower)
    }
}
