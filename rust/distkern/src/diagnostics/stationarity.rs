//! Detects two series for which circular shifts are not a valid null distribution.
//!
//! Shifts are valid if either series is stationary. They fail when both depend on time in the same
//! way, so the level and the variance of each series are searched for trends and seasons, and a pair
//! is rejected if it shares one that is large enough to matter. The pairing of the rows is not used.
//! The thresholds come from simulations, which `python -m audit serial` repeats.

use super::spectrum::{MIN_PERIOD, SpectralPeak, SpectralPeaks, Spectrum, scan_windows};
use crate::error::{Error, Result};
use crate::runtime::{AlignedBuffer, ExecutionContext, MemoryReservation};
use crate::simd::{LANES, LaneArray};

/// A shorter series has too few frequencies for the comparison.
const MIN_ROWS: usize = 20;
/// The z-scores that each series' trend, sinusoid or sharp season must reach alone.
const MIN_TREND_ZSCORE: f64 = 2.2;
const MIN_SINUSOID_ZSCORE: f64 = 2.6;
const MIN_SEASON_ZSCORE: f64 = 3.3;
/// The same for a window of rows with another variance, among all those that are scanned.
const MIN_WINDOW_ZSCORE: f64 = 2.9;
/// The lowest threshold for a season that is the other series' strongest. It rises with that
/// season's z-score, which then passes the joint threshold alone.
const MIN_LEADING_SEASON_ZSCORE: f64 = 1.8;
/// A period is divided by k if every k-th harmonic holds this fraction of its excess power.
const MIN_HARMONIC_FRACTION: f64 = 0.75;
/// A change of variance also shows in the level features, and a change of level in the deviations.
/// The variance is the cause if its pattern has this multiple of the level's power.
const MIN_VARIANCE_POWER_RATIO: f64 = 2.5;

/// How large a shared pattern must be.
struct Thresholds {
    /// The bias that it can cause in a correlation, in standard deviations of the null.
    min_bias: f64,
    /// Added to the z-scores that each series must reach alone.
    zscore_margin: f64,
}

const LEVEL_THRESHOLDS: Thresholds = Thresholds { min_bias: 0.4, zscore_margin: 0.0 };
/// Deviations from the center are a minor component of the statistics, so a larger bias is harmless.
const VARIANCE_THRESHOLDS: Thresholds = Thresholds { min_bias: 0.8, zscore_margin: 0.7 };
/// For the level of one series and the variance of the other.
const MIXED_THRESHOLDS: Thresholds = Thresholds { min_bias: 0.8, zscore_margin: 1.0 };

const LEVEL_HINT: &str = "difference them, or remove the trend and season, and test what is left";
const VARIANCE_HINT: &str = "take logarithms of the original values if they grow, or divide each \
    series by a running scale (a rolling mean of its absolute deviations, or for a season their \
    mean at each phase), and test the result";

/// A pattern that both series have.
#[derive(Clone, Copy)]
struct SharedPattern {
    /// `None` for a trend or a step.
    period: Option<f64>,
    /// The geometric mean of its powers in the two series.
    power: f64,
}

/// A candidate pattern that passes all thresholds.
struct PeakMatch {
    index: usize,
    zscore_sum: f64,
    power: f64,
}

/// The trends and seasons of one series.
pub(crate) struct StationarityDiagnostic {
    row_count: usize,
    level: SpectralPeaks,
    /// `None` if all rows are equally far from the center.
    variance: Option<SpectralPeaks>,
    variance_windows: Vec<SpectralPeak>,
    _reservation: MemoryReservation,
}

/// Rejects any two series that both have a trend or seasonality, in mean or variance. Blocks without
/// a diagnostic are skipped.
pub(crate) fn require_stationary(
    ctx: &ExecutionContext,
    diagnostics: &[Option<&StationarityDiagnostic>],
) -> Result<()> {
    let pair_count = diagnostics.len() * (diagnostics.len() - 1) / 2;
    let iter_series = || (0..).zip(diagnostics).filter_map(|(index, &item)| Some((index, item?)));
    for (a, first) in iter_series() {
        ctx.check_cancelled()?;
        for (b, second) in iter_series().filter(|&(b, _)| b > a) {
            if let Some(sign) = first.describe_violation(second, pair_count) {
                let series = match pair_count {
                    1 => "these".into(),
                    _ => format!("blocks[{a}] and blocks[{b}]"),
                };
                return Err(Error::NotStationary { series, sign });
            }
        }
    }
    Ok(())
}

impl StationarityDiagnostic {
    /// From each row's `level_features` and its deviation from the center. `None` if the series is
    /// constant or very short.
    pub fn new(
        ctx: &ExecutionContext,
        mut level_features: AlignedBuffer<LaneArray>,
        deviations: &[f64],
    ) -> Result<Option<Self>> {
        let row_count = deviations.len();
        if row_count < MIN_ROWS {
            return Ok(None);
        }
        let _reservation = ctx.reserve_bytes(8 * row_count * size_of::<f64>())?;
        let find_peaks = |features: &mut [LaneArray], column_count| -> Result<_> {
            let spectrum = Spectrum::new(ctx, features, column_count)?;
            Ok(spectrum.map(|spectrum| SpectralPeaks::new(spectrum, row_count)))
        };
        let Some(level) = find_peaks(&mut level_features, LANES)? else { return Ok(None) };
        let mut variance_features = level_features;
        for (row, &deviation) in variance_features.iter_mut().zip(deviations) {
            *row = [0.0; LANES];
            row[0] = deviation;
        }
        let variance = find_peaks(&mut variance_features, 1)?;
        let variance_windows = scan_windows(deviations);
        Ok(Some(Self { row_count, level, variance, variance_windows, _reservation }))
    }

    /// Describes what invalidates circular shifts of the two series, if anything, and how to remove
    /// it. The thresholds rise with the `pair_count` of the test.
    fn describe_violation(&self, other: &Self, pair_count: usize) -> Option<String> {
        let row_count = self.row_count as f64;
        let levels = PeakComparison::new([&self.level, &other.level], row_count, pair_count);
        let variance_pattern = self.find_variance_pattern(other, pair_count);
        if let Some(level) = levels.find_shared_pattern(&LEVEL_THRESHOLDS) {
            let min_power = MIN_VARIANCE_POWER_RATIO * level.power;
            return Some(match (variance_pattern, level.period) {
                (Some(pattern), _) if pattern.power > min_power => describe_variance(pattern),
                (_, Some(period)) => {
                    format!("share a season of about {period:.0} rows; {LEVEL_HINT}")
                }
                (_, None) => format!("both have a trend or a unit root; {LEVEL_HINT}"),
            });
        }
        let effective_size = row_count * row_count / levels.null_variance;
        let min_effective_size = (0.9 * row_count.sqrt()).min(30.0);
        if effective_size < min_effective_size {
            return Some(format!(
                "are both so autocorrelated that their effective sample size is \
                 {effective_size:.1} (minimum {min_effective_size:.1} for {row_count} rows); \
                 {LEVEL_HINT}"
            ));
        }
        let find_mixed_pattern = |first: &Self, second: &Self| {
            PeakComparison::new([&first.level, second.variance.as_ref()?], row_count, pair_count)
                .find_shared_pattern(&MIXED_THRESHOLDS)
        };
        variance_pattern
            .or_else(|| find_mixed_pattern(self, other))
            .or_else(|| find_mixed_pattern(other, self))
            .map(describe_variance)
    }

    fn find_variance_pattern(&self, other: &Self, pair_count: usize) -> Option<SharedPattern> {
        let peaks = [self.variance.as_ref()?, other.variance.as_ref()?];
        let variances = PeakComparison::new(peaks, self.row_count as f64, pair_count);
        variances.find_shared_pattern(&VARIANCE_THRESHOLDS).or_else(|| {
            variances.find_shared_window([&self.variance_windows, &other.variance_windows])
        })
    }
}

fn describe_variance(pattern: SharedPattern) -> String {
    let cause = match pattern.period {
        None => "a trend or step".into(),
        Some(period) => format!("a season of about {period:.0} rows"),
    };
    format!("share {cause} that changes the variance of one or both; {VARIANCE_HINT}")
}

/// The peaks of two series.
struct PeakComparison<'a> {
    peaks: [&'a SpectralPeaks; 2],
    /// n^2 times the variance of the features' correlation under the null.
    null_variance: f64,
    /// The standard deviation of the sum of two z-scores.
    zscore_sum_sd: f64,
    /// The squared z-score that accounts for the number of pairs of series.
    multiplicity: f64,
}

impl<'a> PeakComparison<'a> {
    fn new(peaks: [&'a SpectralPeaks; 2], row_count: f64, pair_count: usize) -> Self {
        let [first, second] = peaks;
        let overlap: f64 = first.powers.iter().zip(&second.powers).map(|(a, b)| a * b).sum();
        Self {
            peaks,
            null_variance: overlap * row_count / (first.powers.len() - 1) as f64,
            zscore_sum_sd: (2.0 + 2.0 * correlate_zscores(first, second)).sqrt(),
            multiplicity: 2.0 * (pair_count as f64).ln(),
        }
    }

    /// The strongest candidate that passes all thresholds.
    fn find_strongest(
        &self,
        candidates: [&[SpectralPeak]; 2],
        thresholds: &Thresholds,
        min_joint_zscore: f64,
        component_count: f64,
        get_min_zscore: impl Fn([f64; 2]) -> f64,
    ) -> Option<PeakMatch> {
        let is_shared = |&(_, (a, b)): &(usize, (&SpectralPeak, &SpectralPeak))| {
            a.zscore + b.zscore > min_joint_zscore * self.zscore_sum_sd
                && a.zscore.min(b.zscore)
                    > get_min_zscore([a.zscore, b.zscore]) + thresholds.zscore_margin
                && component_count * (a.power * b.power / self.null_variance).sqrt()
                    > thresholds.min_bias
        };
        (candidates[0].iter().zip(candidates[1]).enumerate().filter(is_shared))
            .map(|(index, (a, b))| PeakMatch {
                index,
                zscore_sum: a.zscore + b.zscore,
                power: component_count * (a.power * b.power).sqrt(),
            })
            .max_by(|a, b| a.zscore_sum.total_cmp(&b.zscore_sum))
    }

    /// The threshold for a search among `candidates`. The largest of k z-scores is about the root of
    /// 2 ln k.
    fn compute_joint_zscore(&self, candidates: &[SpectralPeak]) -> f64 {
        (2.0 * (candidates.len() as f64).ln() + self.multiplicity).sqrt() + 0.8
    }

    fn find_shared_window(&self, windows: [&[SpectralPeak]; 2]) -> Option<SharedPattern> {
        let joint_zscore = self.compute_joint_zscore(windows[0]);
        self.find_strongest(windows, &VARIANCE_THRESHOLDS, joint_zscore, 1.0, |_| MIN_WINDOW_ZSCORE)
            .map(|window| SharedPattern { period: None, power: window.power })
    }

    fn find_shared_pattern(&self, thresholds: &Thresholds) -> Option<SharedPattern> {
        let [first, second] = self.peaks;
        let trend_zscore = (9.0 + self.multiplicity).sqrt();
        let trends = [&first.trends[..], &second.trends];
        let trend =
            self.find_strongest(trends, thresholds, trend_zscore, 1.0, |_| MIN_TREND_ZSCORE);
        if let Some(PeakMatch { power, .. }) = trend {
            return Some(SharedPattern { period: None, power });
        }
        let sinusoids = [&first.sinusoids[..], &second.sinusoids];
        let joint_zscore = self.compute_joint_zscore(&first.sinusoids);
        let sinusoid =
            self.find_strongest(sinusoids, thresholds, joint_zscore, 2.0, |_| MIN_SINUSOID_ZSCORE);
        // A season also shows at every multiple of its period, each a possible false match.
        let get_min_season_zscore = |[a, b]: [f64; 2]| {
            let is_leading =
                if a > b { a >= first.max_season_zscore } else { b >= second.max_season_zscore };
            if is_leading {
                (a.max(b) / 3.0).clamp(MIN_LEADING_SEASON_ZSCORE, MIN_SINUSOID_ZSCORE)
            } else {
                MIN_SEASON_ZSCORE
            }
        };
        let seasons = [&first.seasons[..], &second.seasons];
        let joint_zscore = self.compute_joint_zscore(&first.seasons);
        let season =
            self.find_strongest(seasons, thresholds, joint_zscore, 2.0, get_min_season_zscore);
        let sinusoid_zscore = sinusoid.as_ref().map_or(0.0, |found| found.zscore_sum);
        let (period, power) = match season {
            Some(season) if season.zscore_sum >= sinusoid_zscore => {
                (self.find_fundamental_period(season.index + MIN_PERIOD), season.power)
            }
            _ => sinusoid.map(|found| (self.interpolate_period(found.index), found.power))?,
        };
        Some(SharedPattern { period: Some(period), power })
    }

    /// The period of the peak at or next to the frequency `index`, from a parabola through it.
    fn interpolate_period(&self, index: usize) -> f64 {
        let last_index = self.peaks[0].sinusoids.len() - 1;
        // The spectrum is symmetric about its last frequency.
        let get_amplitude = |index: usize| {
            let index = last_index - index.abs_diff(last_index);
            self.peaks.iter().map(|peaks| peaks.sinusoids[index].power.sqrt()).sum::<f64>()
        };
        let peak = (index.saturating_sub(1).max(1)..=(index + 1).min(last_index))
            .max_by(|&a, &b| get_amplitude(a).total_cmp(&get_amplitude(b)))
            .unwrap_or(1);
        let [below, center, above] = [peak - 1, peak, peak + 1].map(get_amplitude);
        let offset =
            (above - below) / (2.0 * (2.0 * center - below - above)).max(f64::MIN_POSITIVE);
        2.0 * last_index as f64 / (peak as f64 + offset.clamp(-0.5, 0.5))
    }

    /// The shortest `period` / k whose harmonics explain the season that was found at `period`.
    fn find_fundamental_period(&self, period: usize) -> f64 {
        let [first, second] = self.peaks.map(|peaks| peaks.compute_harmonic_excesses(period));
        let excesses: Vec<f64> = first.iter().zip(second).map(|(a, b)| a + b).collect();
        let sum_harmonics = |step: usize| excesses[step - 1..].iter().step_by(step).sum::<f64>();
        let min_excess = MIN_HARMONIC_FRACTION * sum_harmonics(1);
        let divisor =
            (1..=excesses.len()).rfind(|&step| sum_harmonics(step) >= min_excess).unwrap_or(1);
        let fundamental = period as f64 / divisor as f64;
        if excesses[divisor - 1] < min_excess {
            return fundamental;
        }
        // Several integer periods share the frequency index of a long sinusoid.
        let transform_length = 2.0 * (self.peaks[0].sinusoids.len() - 1) as f64;
        self.interpolate_period((transform_length / fundamental).round() as usize)
    }
}

/// The correlation of two series' z-scores over ordinary frequencies. Dependent series have their
/// random peaks at the same frequencies, which is then no evidence of a season.
fn correlate_zscores(first: &SpectralPeaks, second: &SpectralPeaks) -> f64 {
    let mut sums = [0.0; 3];
    for (a, b) in first.sinusoids.iter().zip(&second.sinusoids) {
        let [a, b] = [a, b].map(|peak| peak.zscore.clamp(-1.5, 1.5));
        sums = [sums[0] + a * b, sums[1] + a * a, sums[2] + b * b];
    }
    (sums[0] / (sums[1] * sums[2]).sqrt()).max(0.0)
}
