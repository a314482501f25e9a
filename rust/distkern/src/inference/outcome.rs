//! The result that every test reports, and the Monte Carlo error of its p-value.

use super::exceedance_counter::ExceedanceCounter;
use super::tie_tolerance::ObservedScore;
use crate::options::MAX_RESAMPLES;
use crate::rng::Stream;

/// The method that computed a p-value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Method {
    /// By enumerating all permutations: p = b / B.
    Exact,
    /// By random permutations: p = (b + 1) / (B + 1), or b / B if stopped early.
    MonteCarlo,
    /// By all n circular shifts of each of some random permutations: p = (b + 1) / (B + 1).
    Cycles,
    /// From the permutation null's moments and leading eigenvalues.
    Approximate,
    /// By circular shifts of time series: p = (b + 1) / (B + 1). With three or more blocks the
    /// shifts may be random, and can then stop early, as Monte Carlo does.
    Shifts,
}

/// A statistic and its calibration.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Outcome {
    /// Infinite or 0 if it does not fit in an `f64`; the p-value is right regardless.
    pub statistic: f64,
    /// NaN without calibration.
    pub pvalue: f64,
    /// An effect size that is zero on average under unrestricted permutation, at any sizes. Each
    /// test defines it; NaN where there is none.
    pub effect_corrected: f64,
    /// Its confidence interval, if `confidence_level` was given.
    pub effect_interval: Option<(f64, f64)>,
    /// The statistic minus the null mean, over the null standard deviation: exact for two matrices
    /// under unrestricted permutation, else estimated from the resamples. NaN without either, or
    /// if the null distribution is degenerate.
    pub zscore: f64,
    /// The number of rows used, after any subsampling of clusters.
    pub n: usize,
    /// The number of clusters, if `clusters` was given.
    pub n_clusters: Option<usize>,
    /// For two series: the k at which `x[t]` and `y[t + k]` have the largest statistic.
    pub lag: Option<isize>,
    /// For two series: the statistic at each lag, from `-max_lag` up. Otherwise empty.
    pub by_lag: Vec<f64>,
    /// The method used; `None` without calibration.
    pub calibration: Option<Method>,
    /// B: the number of resamples, or of all permutations if they were enumerated.
    pub n_resamples: u64,
    /// b: the number of resamples at least as extreme as the data, ties included.
    pub exceedances: u64,
    /// Whether resampling ended because `stop_after` was reached.
    pub stopped: bool,
    /// The number of resamples within rounding error of the tie boundary.
    pub undecidable: u64,
    /// The p-value if every undecidable resample is an exceedance.
    pub pvalue_conservative: f64,
    /// A conservative estimate of the statistic's rounding error.
    pub statistic_error: f64,
    /// The estimated statistics of the first 10,000 resamples.
    pub null_distribution: Vec<f64>,
    /// A seed that replays the call, unless it was given a stream.
    pub seed: Option<u128>,
    /// The random stream after the last counted resample.
    pub stream: Option<Stream>,
    /// The minimum p-value that the approximation supports, or that the design allows.
    pub(crate) min_pvalue: f64,
    /// The statistic minus the mean of the resamples.
    pub(crate) null_mean_deviation: f64,
}

impl Outcome {
    /// Whether the resamples were a random sample of the permutations.
    pub(crate) fn is_sampled(&self) -> bool {
        self.stream.is_some()
    }

    /// The minimum p-value that resampling can give under this design; 0 without resampling.
    pub fn least_pvalue(&self) -> f64 {
        if self.n_resamples == 0 { 0.0 } else { self.min_pvalue }
    }

    /// Whether the p-value is only the smallest that the calibration could give, so that a stronger
    /// effect would get the same one.
    pub fn pvalue_is_bound(&self) -> bool {
        if self.is_sampled() {
            return self.exceedances == 0;
        }
        // The bound and the p-value are different roundings of one fraction.
        self.pvalue <= (self.min_pvalue * (1.0 + 1e-12)).max(f64::MIN_POSITIVE)
    }

    /// Whether the stopping rule forced the last resample to be an exceedance. Cycles stop only at a cycle's end.
    fn ends_on_exceedance(&self) -> bool {
        self.stopped && self.calibration != Some(Method::Cycles)
    }

    /// The Monte Carlo standard error of the p-value; `None` without random resampling.
    pub fn mcse(&self) -> Option<f64> {
        let resample_count = self.n_resamples as f64;
        let fraction = self.exceedances as f64 / resample_count;
        let count_sd = (resample_count * fraction * (1.0 - fraction)).sqrt();
        self.is_sampled()
            .then(|| count_sd / (resample_count + f64::from(!self.ends_on_exceedance())))
    }

    /// After random resampling, a 95% interval for the p-value as `n_resamples` tends to infinity.
    pub fn pvalue_interval(&self) -> Option<(f64, f64)> {
        self.is_sampled().then(|| {
            pvalue_interval(self.exceedances, self.n_resamples, self.ends_on_exceedance())
        })?
    }

    pub(super) fn from_observed(
        observed: &ObservedScore,
        n: usize,
        calibration: Option<Method>,
        seed: Option<u128>,
    ) -> Self {
        Self {
            statistic: observed.compute_statistic(),
            pvalue: f64::NAN,
            n,
            n_clusters: None,
            lag: None,
            by_lag: Vec::new(),
            calibration,
            n_resamples: 0,
            exceedances: 0,
            stopped: false,
            undecidable: 0,
            pvalue_conservative: f64::NAN,
            statistic_error: observed.compute_statistic_error(),
            null_distribution: Vec::new(),
            seed,
            stream: None,
            min_pvalue: 0.0,
            null_mean_deviation: f64::NAN,
            effect_corrected: f64::NAN,
            effect_interval: None,
            zscore: f64::NAN,
        }
    }

    /// For a test that computes its approximate `pvalue` itself.
    pub(crate) fn from_approximation(
        observed: &ObservedScore,
        n: usize,
        seed: Option<u128>,
        pvalue: f64,
    ) -> Self {
        let outcome = Self::from_observed(observed, n, Some(Method::Approximate), seed);
        Self { pvalue, pvalue_conservative: pvalue, ..outcome }
    }

    pub(super) fn with_counts(mut self, counter: ExceedanceCounter) -> Self {
        let ExceedanceCounter { observed, resample_count, .. } = counter;
        self.stopped = counter.has_reached_stop_after();
        // The data count as one more resample, except under enumeration and the stopping rule.
        let extra =
            u64::from(self.calibration != Some(Method::Exact) && !self.ends_on_exceedance());
        let compute_pvalue = |count: u64| (count + extra) as f64 / (resample_count + extra) as f64;
        let moments = counter.moments.to_null_moments(observed.score);
        let statistics = counter.scores.iter().map(|&score| observed.convert_score(score));
        Self {
            zscore: moments.compute_zscore(observed.error_bound),
            null_mean_deviation: observed.unit.scale_value(moments.deviation),
            pvalue: compute_pvalue(counter.exceedances),
            pvalue_conservative: compute_pvalue(counter.max_exceedances),
            n_resamples: resample_count,
            exceedances: counter.exceedances,
            undecidable: counter.undecidable,
            null_distribution: statistics.collect(),
            stream: counter.rng_state.map(|rng| rng.get_position()),
            ..self
        }
    }
}

/// Cycles round the resample count up to a multiple of the row count.
const MAX_ROUNDED_RESAMPLES: u64 = MAX_RESAMPLES + i32::MAX as u64;
const TAIL_PROBABILITY: f64 = 0.025;

/// The 95% interval of Clopper and Pearson (1934) for the probability of an exceedance, given
/// `exceedances` in `n_resamples`. If resampling `stopped` at the last exceedance, the limits are
/// the negative-binomial ones. `None` for counts that no run can give.
///
/// ```
/// let (low, high) = distkern::pvalue_interval(0, 999, false).unwrap();
/// assert!(low == 0.0 && (high - 0.003_685_763).abs() < 1e-9);
/// ```
pub fn pvalue_interval(exceedances: u64, n_resamples: u64, stopped: bool) -> Option<(f64, f64)> {
    if exceedances > n_resamples || n_resamples > MAX_ROUNDED_RESAMPLES {
        return None;
    }
    // A stopped run's last resample is always an exceedance, so the upper limit excludes it.
    let successes = exceedances.checked_sub(u64::from(stopped))?;
    let trials = n_resamples - u64::from(stopped);
    let low = match exceedances {
        0 => 0.0,
        _ => invert_binomial_tail(exceedances, n_resamples, TAIL_PROBABILITY),
    };
    if successes == trials {
        return Some((low, 1.0));
    }
    Some((low, invert_binomial_tail(successes + 1, trials, 1.0 - TAIL_PROBABILITY)))
}

/// The p at which P(Binomial(`trials`, p) >= `count`) is `tail`.
fn invert_binomial_tail(count: u64, trials: u64, tail: f64) -> f64 {
    // Bisecting the bit patterns gives full relative accuracy at any magnitude.
    let mut low = 1e-12f64.to_bits();
    let mut high = 1f64.to_bits();
    while high - low > 1 {
        let middle = low.midpoint(high);
        let is_below = compute_binomial_tail(count, trials, f64::from_bits(middle)) < tail;
        *(if is_below { &mut low } else { &mut high }) = middle;
    }
    f64::from_bits(high)
}

/// P(Binomial(`trials`, `p`) >= `count`), summed outward from the mode and relative to it. This
/// avoids the gamma function, whose rounding error is significant at 10^9 trials.
fn compute_binomial_tail(count: u64, trials: u64, p: f64) -> f64 {
    let n = trials as f64;
    let odds = p / (1.0 - p);
    let mode = (((n + 1.0) * p) as u64).min(trials);
    let mut tails = [0.0; 2];
    let mut add_term = |k: u64, term: f64| {
        tails[usize::from(k >= count)] += term;
        (term > 1e-19).then_some(term)
    };
    add_term(mode, 1.0);
    let get_ratio = |k: u64| (n - k as f64) / (k as f64 + 1.0) * odds;
    let get_inverse_ratio = |k: u64| (k as f64 + 1.0) / ((n - k as f64) * odds);
    (mode..trials).try_fold(1.0, |term, k| add_term(k + 1, term * get_ratio(k)));
    (0..mode).rev().try_fold(1.0, |term, k| add_term(k, term * get_inverse_ratio(k)));
    tails[1] / (tails[0] + tails[1])
}
