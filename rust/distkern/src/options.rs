//! The options that every test takes.

use crate::error::{Error, Result, reject_argument};
use crate::input::{Labels, NanPolicy};
use crate::rng::Rng;
use crate::runtime::{ExecutionContext, MemoryBudget, Monitor, ProgressState};
use crate::simd::InstructionSet;

/// The maximum value of `n_resamples`.
pub const MAX_RESAMPLES: u64 = 1_000_000_000;
/// The maximum value of `workers`.
pub const MAX_WORKERS: usize = 1024;
/// The default `stop_after` of screens, and of the approximation's fallback to resampling.
pub(crate) const DEFAULT_STOP_AFTER: u64 = 20;

/// The method for computing the p-value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Calibration {
    /// Exact if there are at most `n_resamples` permutations, else Monte Carlo or cycles, whichever
    /// is cheaper by a cost model of sizes and options.
    #[default]
    Auto,
    /// Enumerate all permutations. It is an error if there are more than `n_resamples`.
    Exact,
    /// Sample `n_resamples` random permutations.
    MonteCarlo,
    /// Score all n circular shifts of enough random permutations to reach `n_resamples`. For two
    /// blocks, energy and MMD, without strata.
    Cycles,
    /// Fit a distribution to the permutation null's moments and leading eigenvalues. If the fit
    /// cannot support its p-value, resample as `Auto` does, with `stop_after = 20` by default.
    Approximate,
    /// Shift time series circularly. It requires `serial`, with which `Auto` means the same.
    Shifts,
    /// The statistic only; the p-value is NaN.
    None,
}

/// Options of a test. Fields may be added, so set the required ones and take the rest from
/// `Options::default()`.
#[derive(Clone, Debug)]
pub struct Options {
    /// The number of Monte Carlo resamples, and the limit for exact enumeration. 9,999 by default.
    pub n_resamples: u64,
    /// The method for computing the p-value.
    pub calibration: Calibration,
    /// The source of random permutations.
    pub rng: Rng,
    /// The thread count; by default every core that the process may use.
    pub workers: Option<usize>,
    /// The memory limit in bytes; by default half of what the process may use.
    pub max_memory: Option<usize>,
    /// One label for each row. Rows are permuted only within their stratum.
    pub strata: Option<Labels>,
    /// One label for each row. Clusters are the exchangeable units: they have equal weights, each
    /// represents the distribution of its rows, and they are permuted as units.
    pub clusters: Option<Labels>,
    /// For tests of independence: the rows are a stationary time series, in order, and the
    /// resamples are its circular shifts.
    pub serial: bool,
    /// With `serial` and two blocks: the statistic is the maximum over the lags from `-max_lag` to
    /// `max_lag`.
    pub max_lag: usize,
    /// Stop resampling at this many exceedances (Besag and Clifford 1991).
    pub stop_after: Option<u64>,
    /// The level of an interval for the corrected effect, for two blocks, or two groups under the
    /// energy test or MMD.
    pub confidence_level: Option<f64>,
    /// The handling of rows with missing values.
    pub nan_policy: NanPolicy,
    /// The vector instructions to use; by default the fastest available.
    pub instruction_set: Option<InstructionSet>,
    /// A hook for progress and cancellation.
    pub monitor: Option<Monitor>,
    /// In a screen's later rounds, the `n_resamples` by which a test chose its calibration.
    #[doc(hidden)]
    pub first_round: Option<u64>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            n_resamples: 9999,
            calibration: Calibration::default(),
            rng: Rng::default(),
            workers: None,
            max_memory: None,
            strata: None,
            clusters: None,
            serial: false,
            max_lag: 0,
            stop_after: None,
            confidence_level: None,
            nan_policy: NanPolicy::default(),
            instruction_set: None,
            monitor: None,
            first_round: None,
        }
    }
}

impl Options {
    pub(crate) fn validate_values(&self) -> Result<()> {
        if !(1..=MAX_RESAMPLES).contains(&self.n_resamples) {
            let problem = format!("must be from 1 to 10^9, not {}", self.n_resamples);
            return reject_argument("n_resamples", problem);
        }
        if self.workers.is_some_and(|workers| !(1..=MAX_WORKERS).contains(&workers)) {
            return reject_argument("workers", format!("must be from 1 to {MAX_WORKERS}"));
        }
        if self.max_memory == Some(0) {
            return reject_argument("max_memory", "must be a positive number of bytes");
        }
        if let Some(level) = self.confidence_level.filter(|&level| !(level > 0.0 && level < 1.0)) {
            let problem = format!("must be strictly between 0 and 1, not {level}");
            return reject_argument("confidence_level", problem);
        }
        if self.stop_after == Some(0) {
            return reject_argument("stop_after", "must be at least 1, not 0");
        }
        if !self.serial && self.calibration == Calibration::Shifts {
            return reject_argument("calibration", "\"shifts\" requires serial");
        }
        if !self.serial && self.max_lag > 0 {
            return reject_argument("max_lag", "requires serial");
        }
        Ok(())
    }

    /// Every argument that has one label for each row, with its name.
    pub(crate) fn collect_labels<'l>(
        &'l self,
        groups: Option<&'l Labels>,
    ) -> [(&'static str, Option<&'l Labels>); 3] {
        [("groups", groups), ("strata", self.strata.as_ref()), ("clusters", self.clusters.as_ref())]
    }

    /// Validates the options, and runs `call` in the execution context that they specify.
    pub(crate) fn run_with_context<T>(
        &self,
        call: impl FnOnce(&ExecutionContext) -> Result<T>,
    ) -> Result<T> {
        self.validate_values()?;
        let progress = ProgressState::new(self.monitor.clone());
        let level = InstructionSet::resolve_level(self.instruction_set)?;
        match call(&ExecutionContext::new(
            &progress,
            level,
            self.workers,
            &MemoryBudget::new(self.max_memory),
        )) {
            Err(Error::Missing { argument, place }) if self.serial => reject_argument(
                &argument,
                format!(
                    "has a missing value (NaN or null) in row {}; with serial, \
                     nan_policy=\"omit\" drops incomplete rows at the start and the end only, so \
                     interpolate interior gaps",
                    place.row
                ),
            ),
            result => result,
        }
    }
}
