//! Selection of the calibration method before any computation, and its execution.

use super::asymptotic::{MIN_APPROXIMATION_ROWS, ScoreModel, TailProbability};
use super::lag_scan::LagScan;
use super::monte_carlo::{ResamplingConfig, count_exceedances};
use super::outcome::{Method, Outcome};
use super::statistic::PermutationStatistic;
use super::tie_tolerance::ObservedScore;
use crate::error::{Error, Result, reject_argument, require_rows};
use crate::numeric::{MAX_FFT_RADIX, is_smooth_number};
use crate::options::{Calibration, DEFAULT_STOP_AFTER, Options};
use crate::permutation::{PermutationDesign, PermutationLayout};
use crate::rng::{Pcg64U32Stream, Rng};
use crate::runtime::ExecutionContext;

/// A window of lags may hold one circular shift in this many, which keeps p = 0.05 attainable.
const SHIFTS_PER_LAG: usize = 20;

#[derive(Clone)]
pub(crate) struct CalibrationPlan {
    pub design: PermutationDesign,
    /// Whether the approximation is tried first.
    pub uses_approximation: bool,
    /// How to resample, if that is needed.
    pub method: Option<Method>,
    pub max_resamples: u64,
    /// If cycles may replace Monte Carlo: the number of resamples at which their costs are compared.
    cost_comparison_count: Option<u64>,
    is_enumerated: bool,
    min_pvalue: f64,
    /// Set for two series.
    max_lag: Option<usize>,
    rng: Rng,
    stop_after: Option<u64>,
}

fn validate_max_lag(max_lag: usize, row_count: usize) -> Result<()> {
    let limit = (row_count / SHIFTS_PER_LAG).saturating_sub(1) / 2;
    if max_lag > limit {
        let message = format!(
            "can be at most {limit} for {row_count} rows, not {max_lag}: the minimum p-value, \
             (2 * max_lag + 1) / n, would exceed 0.05"
        );
        return reject_argument("max_lag", message);
    }
    Ok(())
}

impl CalibrationPlan {
    /// `options` have been validated against the test's capabilities.
    pub fn new(options: &Options, design: PermutationDesign) -> Result<Self> {
        let &Options { calibration, n_resamples, max_lag, .. } = options;
        let size = design.count_permutations();
        if design.strata().is_some() && size.exact == Some(1) {
            return Err(Error::NothingMoves);
        }
        let row_count = design.row_count();
        validate_max_lag(max_lag, row_count)?;
        let uses_approximation = calibration == Calibration::Approximate;
        if uses_approximation {
            require_rows("calibration \"approximate\"", row_count, MIN_APPROXIMATION_ROWS)?;
        }
        // All shifts of two series cost no more than one cycle.
        let is_series_pair = design.is_serial() && design.block_count() == 2;
        let may_enumerate = !matches!(calibration, Calibration::MonteCarlo | Calibration::Cycles);
        let enumerated_count = (size.exact)
            .filter(|&count| is_series_pair || (may_enumerate && count <= n_resamples.into()))
            .map(|count| count as u64);
        let (method, max_resamples) = match (calibration, enumerated_count) {
            (Calibration::None, _) => (None, 0),
            (Calibration::Exact, None) => {
                return Err(Error::OrbitTooLarge { size: size.to_string(), limit: n_resamples });
            }
            (_, Some(count)) if design.is_serial() => (Some(Method::Shifts), count - 1),
            (_, None) if design.is_serial() => (Some(Method::Shifts), n_resamples),
            (Calibration::Cycles, _) => (Some(Method::Cycles), n_resamples),
            (_, None) => (Some(Method::MonteCarlo), n_resamples),
            (_, Some(count)) => (Some(Method::Exact), count),
        };
        let may_use_cycles = method == Some(Method::MonteCarlo)
            && may_enumerate
            && design.is_unrestricted()
            && design.block_count() <= 2;
        Ok(Self {
            uses_approximation,
            method,
            max_resamples,
            cost_comparison_count: may_use_cycles
                .then(|| options.first_round.unwrap_or(n_resamples)),
            is_enumerated: enumerated_count.is_some(),
            min_pvalue: size.exact.map_or(0.0, |count| design.count_symmetries() / count as f64),
            max_lag: is_series_pair.then_some(max_lag),
            rng: options.rng,
            stop_after: options.stop_after.or(uses_approximation.then_some(DEFAULT_STOP_AFTER)),
            design,
        })
    }

    /// Restricts `Calibration::Auto` to Monte Carlo.
    pub fn rule_out_cycles(&mut self) {
        self.cost_comparison_count = None;
    }

    /// For two series, their scores at every lag, unless only the statistic at lag 0 is requested.
    pub fn scan_lags(
        &self,
        ctx: &ExecutionContext,
        statistic: &dyn PermutationStatistic,
    ) -> Result<Option<LagScan>> {
        let max_lag = self.max_lag.filter(|&max_lag| max_lag > 0 || self.method.is_some());
        let row_count = self.design.row_count();
        max_lag.map(|max_lag| LagScan::new(ctx, statistic, row_count, max_lag)).transpose()
    }

    /// Computes the p-value of two series. `observed` is their score at the best lag.
    pub fn calibrate_shifts(
        &self,
        ctx: &ExecutionContext,
        observed: &ObservedScore,
        statistic: &dyn PermutationStatistic,
        scan: &LagScan,
    ) -> Result<Outcome> {
        let outcome = scan.attach_lags(observed, self.create_outcome(observed, self.method)?);
        if self.method.is_none() {
            return Ok(outcome);
        }
        let observed = &observed.limit_tolerance(statistic.compute_typical_to_max_ratio(ctx)?);
        let min_pvalue = outcome.by_lag.len() as f64 / outcome.n as f64;
        let counter = scan.count_exceedances(ctx, statistic, observed)?;
        Ok(Outcome { min_pvalue, ..outcome }.with_counts(counter))
    }

    /// Computes one statistic's p-value; see [`Self::calibrate_all`].
    pub fn calibrate_statistic(
        &self,
        ctx: &ExecutionContext,
        observed: &ObservedScore,
        statistic: &dyn PermutationStatistic,
        cycle_cost: CyclicShiftCost,
        get_layout: impl FnOnce() -> Result<Option<PermutationLayout>>,
    ) -> Result<Outcome> {
        Ok(self.calibrate_all(ctx, &[(statistic, *observed)], cycle_cost, get_layout)?.remove(0))
    }

    /// Computes the p-values of several statistics from one stream of permutations. `get_layout` is
    /// called before random sampling, and may give the order in which that takes rows and blocks.
    pub fn calibrate_all(
        &self,
        ctx: &ExecutionContext,
        statistics: &[(&dyn PermutationStatistic, ObservedScore)],
        cycle_cost: CyclicShiftCost,
        get_layout: impl FnOnce() -> Result<Option<PermutationLayout>>,
    ) -> Result<Vec<Outcome>> {
        let mut approximated = Vec::new();
        let mut unresolved = Vec::new();
        for &(statistic, observed) in statistics {
            let outcome =
                self.calibrate_without_resampling(&observed, || statistic.fit_approximation(ctx))?;
            unresolved.extend(outcome.is_none().then_some((statistic, observed)));
            approximated.push(outcome);
        }
        let mut resampled = Vec::new();
        if !unresolved.is_empty() {
            let config = self.configure_resampling(cycle_cost)?;
            let layout = if config.is_random() { get_layout()? } else { None };
            let layout = layout.unwrap_or_else(|| self.design.default_layout());
            let counters = count_exceedances(ctx, &unresolved, &self.design, layout, &config)?;
            resampled
                .extend(counters.into_iter().rev().map(|counter| config.build_outcome(counter)));
        }
        let fill_missing = |outcome: Option<_>| outcome.or_else(|| resampled.pop());
        let mut outcomes: Vec<_> = approximated.into_iter().filter_map(fill_missing).collect();
        for (outcome, (statistic, observed)) in outcomes.iter_mut().zip(statistics) {
            if self.design.is_unrestricted()
                && let Some(moments) = statistic.compute_null_moments(ctx, observed.score)?
            {
                outcome.zscore = moments.compute_zscore(observed.error_bound);
            }
        }
        Ok(outcomes)
    }

    /// Resolves the resampling method, given the cost of a cycle.
    pub fn configure_resampling(&self, cycle_cost: CyclicShiftCost) -> Result<ResamplingConfig> {
        let seed = self.rng.resolve_seed()?;
        let n = self.design.row_count();
        let is_cheaper = |count| cycle_cost.is_cheaper(n, count, self.stop_after);
        let method = match self.cost_comparison_count {
            Some(count) if is_cheaper(count) => Method::Cycles,
            _ => self.method.unwrap_or(Method::MonteCarlo),
        };
        let cycle_length = if method == Method::Cycles { n as u64 } else { 1 };
        Ok(ResamplingConfig {
            method,
            row_count: n,
            max_resamples: (self.max_resamples + 1).next_multiple_of(cycle_length) - 1,
            stop_after: self.stop_after.filter(|_| !self.is_enumerated),
            is_enumerated: self.is_enumerated,
            seed,
            rng: Pcg64U32Stream::new(self.rng.create_stream(seed)),
            min_pvalue: self.min_pvalue,
        })
    }

    fn create_outcome(&self, observed: &ObservedScore, method: Option<Method>) -> Result<Outcome> {
        let seed = self.rng.resolve_seed()?;
        Ok(Outcome::from_observed(observed, self.design.row_count(), method, seed))
    }

    /// The outcome, if it needs no resampling.
    pub fn calibrate_without_resampling(
        &self,
        observed: &ObservedScore,
        fit_approximation: impl FnOnce() -> Result<ScoreModel>,
    ) -> Result<Option<Outcome>> {
        if !self.uses_approximation {
            return self.method.is_none().then(|| self.create_outcome(observed, None)).transpose();
        }
        let TailProbability { pvalue, min_supported_pvalue: min_pvalue } =
            if observed.is_nonnegative && observed.is_zero() {
                TailProbability { pvalue: 1.0, min_supported_pvalue: 0.0 }
            } else {
                fit_approximation()?.compute_pvalue(observed)?
            };
        // Resampling gives p >= 1 / (B + 1), so it is used only if that can improve on the bound.
        if pvalue < min_pvalue && min_pvalue >= 1.0 / (self.max_resamples + 1) as f64 {
            return Ok(None);
        }
        let pvalue = pvalue.max(min_pvalue);
        let seed = self.rng.resolve_seed()?;
        let outcome = Outcome::from_approximation(observed, self.design.row_count(), seed, pvalue);
        Ok(Some(Outcome { min_pvalue, ..outcome }))
    }
}

/// Below this row count, Monte Carlo is fast enough, and other packages can replay its permutations.
const MIN_CYCLE_ROWS: usize = 500;

/// The cost model by which `Calibration::Auto` selects cycles, from sizes and options alone.
///
/// Results depend on it, so it is stated in the manual and must not vary with the machine.
/// `python -m benchmarks.crossover` measures the costs.
#[derive(Clone, Copy)]
pub(crate) struct CyclicShiftCost {
    /// The number of Monte Carlo resamples that cost as much as one cycle.
    resamples_per_cycle: f64,
    /// The fixed cost, in cycles.
    setup_cycles: f64,
}

impl CyclicShiftCost {
    pub const NEVER: Self = Self::new(f64::INFINITY);

    const fn new(resamples_per_cycle: f64) -> Self {
        Self { resamples_per_cycle, setup_cycles: 0.0 }
    }

    /// Reading a precomputed matrix's diagonals in a random order misses the cache at every entry.
    pub fn with_precomputed_matrix(self) -> Self {
        Self { setup_cycles: 9.0, ..self }
    }

    pub fn from_two_blocks() -> Self {
        Self::new(20.0)
    }

    /// For two univariate blocks, whose resamples are scored from sorted values.
    pub fn from_two_columns(row_count: usize) -> Self {
        Self::new(row_count as f64 / 10.0)
    }

    pub fn from_groups(sizes: &[usize]) -> Self {
        let n = sizes.iter().sum::<usize>() as f64;
        let k = sizes.len() as f64;
        // A resample may need only the pairs within the smaller of two groups, or within equal groups.
        let pair_fraction = match sizes {
            &[a, b] => (a.min(b) as f64 / n).powi(2),
            _ if sizes.iter().all(|&size| size == sizes[0]) => 1.0 / k,
            _ => 1.0,
        };
        Self::new(1.0 / (5.0 / n + ((k - 1.0) / 300.0).min(1.0 / 100.0).min(pair_fraction / 5.0)))
    }

    /// For univariate groups, whose resamples are scored by a scan of the sorted values.
    pub fn from_sorted_groups(row_count: usize) -> Self {
        Self::new(row_count as f64 / 4.0)
    }

    /// Whether cycles are cheaper than Monte Carlo with up to `max_resamples` resamples.
    fn is_cheaper(self, n: usize, max_resamples: u64, stop_after: Option<u64>) -> bool {
        let b = max_resamples as f64;
        // Under the null, a run that stops at h exceedances uses about h (1 + ln(b / h)) resamples.
        let expected_count = match stop_after.map(|h| h as f64) {
            Some(h) if h < b => h * (1.0 + (b / h).ln()),
            _ => b,
        };
        let padding = if is_smooth_number(n, MAX_FFT_RADIX) { 1.0 } else { 2.0 };
        let cycle_count = padding * ((expected_count + 1.0) / n as f64).ceil() + self.setup_cycles;
        n >= MIN_CYCLE_ROWS && expected_count >= self.resamples_per_cycle * cycle_count
    }
}

#[cfg(test)]
mod tests {
    use ndarray::Array1;

    use super::*;
    use crate::backend::GroupSums;
    use crate::input::Block;
    use crate::numeric::ScaleFactor;
    use crate::pairwise::{Matrix, MatrixKind};
    use crate::permutation::PermutationTarget;

    #[test]
    fn statistics_on_one_stream_match_separate_runs() -> Result<()> {
        let labels: Vec<u32> = (0..40).map(|row| row % 2).collect();
        let rows: Vec<u32> = (0..40).collect();
        let columns = [0.0, 2.0].map(|shift| {
            let compute_value =
                |&row: &u32| f64::from(row * row).sin() + shift * f64::from(row % 2);
            Array1::from_iter(rows.iter().map(compute_value))
        });
        let base_options = Options { rng: Rng::Seed(1), stop_after: Some(5), ..Options::default() };
        for calibration in [Calibration::MonteCarlo, Calibration::Cycles, Calibration::Approximate]
        {
            let options = Options { calibration, ..base_options.clone() };
            let design = PermutationDesign::new(PermutationTarget::Labels(labels.clone()), None);
            let plan = CalibrationPlan::new(&options, design)?;
            options.run_with_context(|ctx| {
                let build_matrix =
                    |column| Matrix::new(ctx, &Block::from(column), &rows, MatrixKind::Distance);
                let matrices = [build_matrix(&columns[0])?, build_matrix(&columns[1])?];
                let compute_sums =
                    |matrix| GroupSums::from_anova_contrast(ctx, matrix, &labels, &[20, 20]);
                let sums = [compute_sums(&matrices[0])?, compute_sums(&matrices[1])?];
                let statistics = sums.each_ref().map(|sums| {
                    let error_bound = sums.compute_error_bound();
                    let observed =
                        ObservedScore::new(sums.compute_score(), error_bound, ScaleFactor::ONE);
                    (sums as &dyn PermutationStatistic, observed)
                });
                let calibrate = |selected| {
                    plan.calibrate_all(ctx, selected, CyclicShiftCost::NEVER, || Ok(None))
                };
                let get_counts = |outcomes: Vec<Outcome>| -> Vec<_> {
                    outcomes.iter().map(|run| (run.pvalue, run.n_resamples, run.stream)).collect()
                };
                let joint = get_counts(calibrate(&statistics)?);
                let separate =
                    [calibrate(&statistics[..1])?, calibrate(&statistics[1..])?].concat();
                assert_eq!(joint, get_counts(separate));
                assert!(joint[0].0 > 0.05 && joint[1].0 < 0.001);
                Ok(())
            })?;
        }
        Ok(())
    }
}
