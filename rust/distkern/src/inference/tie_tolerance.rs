//! The tie tolerance: when a resample's score counts as at least as extreme as the observed one.

use crate::numeric::{ScaleFactor, UNIT_ROUNDOFF};

const DEFAULT_TOLERANCE: f64 = 1.0 / (1u64 << 40) as f64;
/// The maximum tolerance, relative to the score that typical entries alone would give.
const MAX_TYPICAL_TOLERANCE: f64 = 1.0 / (1 << 18) as f64;

/// The observed score, and the affine map from scores to statistics.
#[derive(Clone, Copy)]
pub(crate) struct ObservedScore {
    pub score: f64,
    /// A bound on the score's rounding error.
    pub error_bound: f64,
    /// A permutation-invariant term of the statistic. Scores omit it, so that it cannot absorb the
    /// precision of the terms that vary.
    pub constant: f64,
    /// The statistic is `unit * (score + constant)`.
    pub unit: ScaleFactor,
    /// Scores within this fraction of the observed one are ties.
    pub tolerance: f64,
    /// Whether the statistic cannot be negative on this input, so that zero implies p = 1.
    pub is_nonnegative: bool,
}

/// The result of comparing a resample's score with the observed one.
#[derive(Clone, Copy)]
pub(super) struct ScoreComparison {
    pub is_exceedance: bool,
    pub is_undecidable: bool,
}

impl ObservedScore {
    /// For a statistic of either sign, with the default tolerance.
    pub fn new(score: f64, error_bound: f64, unit: ScaleFactor) -> Self {
        let tolerance = DEFAULT_TOLERANCE;
        Self { score, error_bound, constant: 0.0, unit, tolerance, is_nonnegative: false }
    }

    /// An outlier can add a large term to most resamples' scores, and a tolerance relative to that
    /// term would make them all ties. `typical_to_max_ratio` is a typical term over the largest.
    pub(super) fn limit_tolerance(self, typical_to_max_ratio: f64) -> Self {
        Self { tolerance: self.tolerance.min(MAX_TYPICAL_TOLERANCE * typical_to_max_ratio), ..self }
    }

    fn compute_total_error(&self) -> f64 {
        self.error_bound + 4.0 * UNIT_ROUNDOFF * (self.score.abs() + self.constant.abs())
    }

    pub fn is_zero(&self) -> bool {
        let total = self.score + self.constant;
        total.abs() <= self.compute_total_error() || (self.is_nonnegative && total < 0.0)
    }

    pub fn compute_statistic(&self) -> f64 {
        if self.is_zero() { 0.0 } else { self.convert_score(self.score) }
    }

    pub fn compute_statistic_error(&self) -> f64 {
        // Rounding the statistic to zero can double its error.
        self.unit.scale_value(self.compute_total_error() * if self.is_zero() { 2.0 } else { 1.0 })
    }

    /// The statistic that corresponds to `score`.
    pub(super) fn convert_score(&self, score: f64) -> f64 {
        self.unit.scale_value(score + self.constant)
    }

    pub(super) fn build_tie_rule(&self) -> TieRule {
        if self.is_nonnegative && self.is_zero() {
            let threshold = f64::NEG_INFINITY;
            return TieRule { threshold, tie_boundary: threshold, error_bound: 0.0 };
        }
        let tie_width = self.tolerance * self.score.abs().min((self.score + self.constant).abs());
        let error_bound = 2.0 * self.error_bound;
        let threshold = self.score - tie_width.max(error_bound);
        TieRule { threshold, tie_boundary: self.score - tie_width, error_bound }
    }
}

#[derive(Clone, Copy)]
pub(super) struct TieRule {
    /// The smallest score that is an exceedance.
    threshold: f64,
    /// A score within `error_bound` of this could be on either side of it in exact arithmetic.
    tie_boundary: f64,
    error_bound: f64,
}

impl TieRule {
    /// Whether `score` is not finite, or scores within `error_bound` of it could compare differently.
    pub fn is_near_tie(&self, score: f64, error_bound: f64) -> bool {
        let is_separated = (score - self.tie_boundary).abs() > error_bound + self.error_bound;
        let is_exact = error_bound == 0.0 && self.error_bound == 0.0;
        !(score.is_finite() && (is_separated || is_exact))
    }

    /// A score that counts as a tie, and as undecidable.
    pub fn get_undecidable_score(&self) -> f64 {
        self.tie_boundary.max(self.threshold)
    }

    pub fn compare_score(&self, score: f64) -> ScoreComparison {
        let is_undecidable =
            self.error_bound > 0.0 && (score - self.tie_boundary).abs() <= self.error_bound;
        // A score that overflowed exceeds any finite one.
        ScoreComparison { is_exceedance: score >= self.threshold || score.is_nan(), is_undecidable }
    }
}
