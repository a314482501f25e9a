//! Sequential resampling: each round increases `n_resamples` for the undecided tests.

use super::row::{ResampleCounts, Row};
use super::settings::Settings;
use crate::error::{Error, reject_argument};
use crate::inference::Method;
use crate::options::MAX_RESAMPLES;
use crate::rng::Rng;

/// The factor by which `n_resamples` grows per round. Shuffles cannot be skipped, so a test
/// restarts in each round; the repeated resamples add at most 1/7.
const RESAMPLE_GROWTH: u64 = 8;

/// The results of a screen. Each vector has one entry per test.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Screen {
    /// The columns or groups that each test compares.
    pub tests: Vec<(usize, usize)>,
    /// The result of each test.
    pub rows: Vec<Row>,
    /// The p-values, adjusted by [`Settings::adjust`].
    pub pvalues_adjusted: Vec<f64>,
    /// The number of tests that are not significant, and would not be even at the minimum p-value
    /// that their design and `n_resamples` allow.
    pub out_of_reach: usize,
    /// A seed that replays the screen, unless it was given a stream.
    pub seed: Option<u128>,
}

fn count_out_of_reach(rows: &[Row], pvalues_adjusted: &[f64], settings: &Settings) -> usize {
    let Settings { adjust, alpha, rising, .. } = *settings;
    let test_count = pvalues_adjusted.iter().filter(|p| !p.is_nan()).count();
    let discovery_count = pvalues_adjusted.iter().filter(|&&p| p <= alpha).count();
    let threshold = adjust.compute_threshold(alpha, test_count, discovery_count);
    let get_min_pvalue = |row: &Row| {
        if rising || row.n_resamples == 0 || row.calibration == Some(Method::Exact) {
            return row.floor;
        }
        let resample_count = row.n_resamples.max(settings.options.n_resamples);
        row.floor.max(1.0 / (resample_count + 1) as f64)
    };
    let tests = rows.iter().zip(pvalues_adjusted);
    tests.filter(|&(row, &p)| p > alpha && get_min_pvalue(row) > threshold).count()
}

/// Runs the rounds of a screen. `run_round` executes one, locally or remotely: it receives the
/// pending tests, their counts so far and the round's settings, and returns one row per test, as
/// [`Workload::run_tests`](super::Workload::run_tests) does.
#[doc(hidden)]
pub fn run_rounds<E: From<Error>>(
    tests: Vec<(usize, usize)>,
    settings: &Settings,
    mut run_round: impl FnMut(&[(usize, usize)], &[ResampleCounts], &Settings) -> Result<Vec<Row>, E>,
) -> Result<Screen, E> {
    let Settings { adjust, alpha, rising, .. } = *settings;
    settings.options.validate_values()?;
    if !(alpha > 0.0 && alpha < 1.0) {
        reject_argument::<()>("alpha", format!("must be strictly between 0 and 1, not {alpha}"))?;
    }
    if tests.is_empty() {
        let reason = "has no tests: it requires a column, or two columns or groups to compare";
        reject_argument::<()>("screen", reason)?;
    }
    let min_threshold = adjust.compute_threshold(alpha, tests.len(), 0);
    let mut current = settings.clone();
    let seed = settings.options.rng.resolve_seed()?;
    current.options.rng = seed.map_or(settings.options.rng, Rng::Seed);
    let stop_after = settings.options.stop_after.filter(|_| rising);
    if rising && stop_after.is_none() {
        // Repeated testing is invalid without a stopping rule, so use one large enough round.
        let required = (2.0 / min_threshold) as u64;
        current.options.n_resamples = required.clamp(settings.options.n_resamples, MAX_RESAMPLES);
    }

    let mut rows = vec![Row::new_untested(0); tests.len()];
    let mut pending = (0..tests.len()).collect::<Vec<_>>();
    let mut progress = Vec::new();
    loop {
        let round_tests: Vec<_> = pending.iter().map(|&test| tests[test]).collect();
        let round_rows = run_round(&round_tests, &progress, &current)?;
        for (&test, mut row) in pending.iter().zip(round_rows) {
            if let Some(stop_after) = stop_after.filter(|_| row.unfinished && row.n_resamples > 0) {
                row.pvalue = row.compute_anytime_pvalue(stop_after);
            }
            rows[test] = row;
        }
        let pvalues_adjusted = adjust.adjust_pvalues(rows.iter().map(|row| row.pvalue).collect());
        pending.retain(|&test| rows[test].unfinished && pvalues_adjusted[test] > alpha);
        let is_last_round = stop_after.is_none() || current.options.n_resamples == MAX_RESAMPLES;
        if pending.is_empty() || is_last_round {
            let out_of_reach = count_out_of_reach(&rows, &pvalues_adjusted, &current);
            return Ok(Screen { tests, rows, pvalues_adjusted, out_of_reach, seed });
        }
        progress = pending.iter().map(|&test| rows[test].get_counts()).collect();
        let options = &mut current.options;
        options.first_round.get_or_insert(options.n_resamples);
        options.n_resamples = MAX_RESAMPLES.min(options.n_resamples * RESAMPLE_GROWTH);
    }
}
