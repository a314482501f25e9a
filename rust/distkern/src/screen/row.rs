//! The result of one test of a screen.

use crate::inference::{Method, Outcome};

/// One test of a screen. Its values are NaN if it has too few rows, or no permutation changes its
/// data.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Row {
    /// The test's statistic.
    pub statistic: f64,
    /// Its effect size: see [`Test`](crate::screen::Test).
    pub effect: f64,
    /// As in a single test's [`Outcome`].
    pub effect_corrected: f64,
    /// The lower end of its interval; NaN unless `confidence_level` was given.
    pub effect_low: f64,
    /// The upper end.
    pub effect_high: f64,
    /// The statistic in standard deviations of its null.
    pub zscore: f64,
    /// The unadjusted p-value.
    pub pvalue: f64,
    /// Whether the p-value is only the smallest that the calibration could give.
    pub pvalue_is_bound: bool,
    /// The rows used.
    pub n: usize,
    /// With `max_lag`, the lag of the largest statistic. Otherwise 0.
    pub lag: isize,
    /// The method that produced the p-value.
    pub calibration: Option<Method>,
    /// The number of resamples, or the size of the permutation set if it was enumerated.
    pub n_resamples: u64,
    /// The resamples at least as extreme as the data.
    pub exceedances: u64,
    /// Whether more resamples could lower the p-value.
    pub unfinished: bool,
    /// The minimum p-value that the permutation set allows; 0 without resampling.
    pub floor: f64,
    /// In the conditional test, whether `given` determines either side. The p-value is then 1.
    pub determined: bool,
}

/// The counts of a test after the previous rounds.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct ResampleCounts {
    /// The number of resamples.
    pub resample_count: u64,
    /// The number of resamples at least as extreme as the data.
    pub exceedances: u64,
}

impl Row {
    pub(super) fn get_counts(&self) -> ResampleCounts {
        ResampleCounts { resample_count: self.n_resamples, exceedances: self.exceedances }
    }

    pub(super) fn new(outcome: &Outcome, effect: f64) -> Self {
        let &Outcome { statistic, pvalue, n, n_resamples, exceedances, calibration, .. } = outcome;
        let (effect_low, effect_high) = outcome.effect_interval.unwrap_or((f64::NAN, f64::NAN));
        let (unfinished, min_pvalue) = match calibration {
            Some(Method::Approximate) => (pvalue <= outcome.min_pvalue, 0.0),
            _ => (outcome.is_sampled() && !outcome.stopped, outcome.min_pvalue),
        };
        Self {
            statistic,
            effect,
            effect_corrected: outcome.effect_corrected,
            effect_low,
            effect_high,
            zscore: outcome.zscore,
            pvalue,
            pvalue_is_bound: outcome.pvalue_is_bound(),
            n,
            lag: outcome.lag.unwrap_or(0),
            calibration,
            n_resamples,
            exceedances,
            unfinished,
            floor: min_pvalue,
            determined: false,
        }
    }

    /// An anytime-valid p-value for a test with fewer than `stop_after` exceedances.
    pub(super) fn compute_anytime_pvalue(&self, stop_after: u64) -> f64 {
        let stop_after = stop_after as f64;
        let resample_count = self.n_resamples as f64;
        match self.calibration {
            Some(Method::Cycles) => (stop_after / (resample_count + 1.0)).min(1.0),
            // Assumes that every further resample is an exceedance.
            _ => stop_after / (stop_after + (resample_count - self.exceedances as f64)),
        }
    }

    pub(super) fn new_untested(n: usize) -> Self {
        Self {
            statistic: f64::NAN,
            effect: f64::NAN,
            effect_corrected: f64::NAN,
            effect_low: f64::NAN,
            effect_high: f64::NAN,
            zscore: f64::NAN,
            pvalue: f64::NAN,
            n,
            ..Self::default()
        }
    }
}
