//! The periodogram of a series' features, and its significant trends, seasons and steps.

use std::ops::Range;

use num_complex::Complex64;
use rustfft::{Fft, FftPlanner};

use crate::error::Result;
use crate::numeric::{compute_cube_root_moments, is_smooth_number};
use crate::runtime::ExecutionContext;
use crate::simd::*;

/// Trends are polynomials in time, up to this degree.
pub(super) const MAX_DEGREE: usize = 4;

/// Powers are in units in which white noise has 1 everywhere.
pub(super) struct Spectrum {
    /// From frequency 0 to 1/2, in steps of about half a cycle over the series.
    pub powers: Vec<f64>,
    /// The same after the trends are removed.
    pub detrended: Vec<f64>,
    pub trends: [f64; MAX_DEGREE],
    /// The number of independent columns that the features are equivalent to.
    pub effective_columns: f64,
}

impl Spectrum {
    /// Detrends `features`, whose lanes from `column_count` on must be zero. `None` if they are
    /// constant.
    pub fn new(
        ctx: &ExecutionContext,
        features: &mut [LaneArray],
        column_count: usize,
    ) -> Result<Option<Self>> {
        let row_count = features.len();
        let _reservation = ctx.reserve_bytes(16 * row_count * size_of::<Complex64>())?;
        let polynomials = build_polynomials(row_count);
        project_out(ctx, features, &polynomials[0]);
        let products = compute_inner_products(ctx, features, column_count);
        let total: f64 = (0..LANES).map(|lane| products[lane][lane]).sum();
        if !total.is_normal() {
            return Ok(None);
        }
        let squares = products.as_flattened().iter().map(|product| (product / total).powi(2));
        let length = (2 * row_count..).step_by(2).find(|&length| is_smooth_number(length, 7));
        let transform = FftPlanner::new().plan_fft_forward(length.unwrap_or(2 * row_count));
        let powers = sum_periodograms(ctx, &*transform, features, column_count, total)?;
        let trends = std::array::from_fn(|index| {
            project_out(ctx, features, &polynomials[index + 1]) / total * row_count as f64
        });
        let detrended = sum_periodograms(ctx, &*transform, features, column_count, total)?;
        let effective_columns = squares.sum::<f64>().recip();
        Ok(Some(Self { powers, detrended, trends, effective_columns }))
    }
}

/// Orthonormal polynomials on equal steps, from the constant up, by their three-term recurrence.
fn build_polynomials(row_count: usize) -> Vec<Vec<f64>> {
    let length = row_count as f64;
    let midpoint = (length - 1.0) / 2.0;
    let get_coefficient =
        |k: f64| k * ((length * length - k * k) / (16.0 * k * k - 4.0)).abs().sqrt();
    let mut polynomials = vec![vec![length.sqrt().recip(); row_count]];
    for degree in 0..MAX_DEGREE {
        let lower = get_coefficient(degree as f64);
        let upper = get_coefficient((degree + 1) as f64);
        let current = &polynomials[degree];
        let previous = &polynomials[degree.saturating_sub(1)];
        let evaluate =
            |t: usize| ((t as f64 - midpoint) * current[t] - lower * previous[t]) / upper;
        polynomials.push((0..row_count).map(evaluate).collect());
    }
    polynomials
}

/// Removes the unit vector `direction` from every column, and returns the sum of squares removed.
fn project_out(ctx: &ExecutionContext, features: &mut [LaneArray], direction: &[f64]) -> f64 {
    vectorized!(ctx.simd_level, simd => {
        let mut coefficients = F64x16::splat(simd, 0.0);
        for (row, &weight) in features.iter().zip(direction) {
            coefficients = coefficients + F64x16::load(simd, row) * weight;
        }
        for (row, &weight) in features.iter_mut().zip(direction) {
            *row = (F64x16::load(simd, row) - coefficients * weight).to_array();
        }
        (coefficients * coefficients).reduce_sum()
    })
}

fn compute_inner_products(
    ctx: &ExecutionContext,
    features: &[LaneArray],
    column_count: usize,
) -> [LaneArray; LANES] {
    let mut products = [[0.0; LANES]; LANES];
    vectorized!(ctx.simd_level, simd => for row in features {
        for (sums, &value) in products[..column_count].iter_mut().zip(row) {
            *sums = (F64x16::load(simd, sums) + F64x16::load(simd, row) * value).to_array();
        }
    });
    products
}

/// The sum of the columns' periodograms, over `total`. Two columns make one complex signal.
fn sum_periodograms(
    ctx: &ExecutionContext,
    transform: &dyn Fft<f64>,
    features: &[LaneArray],
    column_count: usize,
    total: f64,
) -> Result<Vec<f64>> {
    let length = transform.len();
    let mut signal = vec![Complex64::ZERO; length];
    let mut sums = vec![0.0; length];
    let mut scratch = vec![Complex64::ZERO; transform.get_inplace_scratch_len()];
    for lane in (0..column_count).step_by(2) {
        ctx.check_cancelled()?;
        for (value, row) in signal.iter_mut().zip(features) {
            *value = Complex64::new(row[lane], row[lane + 1]);
        }
        signal[features.len()..].fill(Complex64::ZERO);
        transform.process_with_scratch(&mut signal, &mut scratch);
        sums.iter_mut().zip(&signal).for_each(|(sum, value)| *sum += value.norm_sqr());
    }
    Ok((0..=length / 2).map(|f| (sums[f] + sums[(length - f) % length]) / (2.0 * total)).collect())
}

/// The frequencies with which a trend is compared: the lowest that detrending does not affect.
const TREND_BASELINE: Range<usize> = 5..19;
/// An integer period in this range is also tested in all its harmonics at once. That finds a sharp
/// season, such as a peak each December.
pub(super) const MIN_PERIOD: usize = 4;
const MAX_PERIOD: usize = 400;
/// Steps are located to one of this many blocks of consecutive rows.
const BLOCK_COUNT: usize = 20;

/// A pattern's power, and a z-score for how far that exceeds the power of nearby frequencies.
#[derive(Clone, Copy)]
pub(super) struct SpectralPeak {
    pub power: f64,
    pub zscore: f64,
}

/// The candidate patterns in one set of features of a series.
pub(super) struct SpectralPeaks {
    /// The spectrum before detrending.
    pub powers: Vec<f64>,
    pub trends: [SpectralPeak; MAX_DEGREE],
    /// One for each frequency.
    pub sinusoids: Vec<SpectralPeak>,
    /// One for each period from [`MIN_PERIOD`] up.
    pub seasons: Vec<SpectralPeak>,
    pub max_season_zscore: f64,
}

impl SpectralPeaks {
    pub fn new(spectrum: Spectrum, row_count: usize) -> Self {
        let Spectrum { powers, detrended, trends, effective_columns } = spectrum;
        let to_zscore = |ratio: f64, peak_df: usize, baseline_df: usize| {
            let scale_df = |df: usize| df as f64 * effective_columns;
            convert_ratio_to_zscore(ratio, scale_df(peak_df), scale_df(baseline_df))
        };
        let baseline = detrended[TREND_BASELINE].iter().sum::<f64>() / TREND_BASELINE.len() as f64;
        let trends = trends.map(|power| SpectralPeak {
            power,
            zscore: to_zscore(power / baseline, 1, TREND_BASELINE.len()),
        });
        let ratios: Vec<_> =
            (0..detrended.len()).map(|index| compare_with_neighbors(&detrended, index)).collect();
        let measure_sinusoid = |(&power, &(ratio, count)): (&f64, &(f64, usize))| SpectralPeak {
            power,
            zscore: to_zscore(ratio, 2, count),
        };
        let sinusoids = detrended.iter().zip(&ratios).map(measure_sinusoid).collect();
        let measure_season = |period: usize| {
            let mut power = 0.0;
            let mut ratio_sum = 0.0;
            let mut neighbor_count = 0;
            for index in list_harmonics(detrended.len(), period) {
                power += detrended[index];
                ratio_sum += ratios[index].0;
                neighbor_count += ratios[index].1;
            }
            let mean_ratio = ratio_sum / (period / 2) as f64;
            let zscore = to_zscore(mean_ratio, period - 1, neighbor_count.min(row_count));
            SpectralPeak { power, zscore }
        };
        let seasons: Vec<_> =
            (MIN_PERIOD..=MAX_PERIOD.min(row_count / 5)).map(measure_season).collect();
        let max_season_zscore = seasons.iter().map(|peak| peak.zscore).fold(0.0, f64::max);
        Self { powers, trends, sinusoids, seasons, max_season_zscore }
    }

    /// For each harmonic of `period`, its power minus the mean power of its neighbors.
    pub fn compute_harmonic_excesses(&self, period: usize) -> Vec<f64> {
        let powers: Vec<f64> = self.sinusoids.iter().map(|peak| peak.power).collect();
        list_harmonics(powers.len(), period)
            .map(|index| powers[index] - powers[index] / compare_with_neighbors(&powers, index).0)
            .collect()
    }
}

/// For each window of whole blocks, how far the mean of `values` inside differs from that outside.
/// The baseline is the variance of the block means, which allows for autocorrelation.
pub(super) fn scan_windows(values: &[f64]) -> Vec<SpectralPeak> {
    let row_count = values.len() as f64;
    let mean = values.iter().sum::<f64>() / row_count;
    let total: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
    let boundaries: [usize; BLOCK_COUNT + 1] =
        std::array::from_fn(|block| block * values.len() / BLOCK_COUNT);
    let mut prefix_sums = [0.0; BLOCK_COUNT + 1];
    let mut block_squares = 0.0;
    for (block, range) in boundaries.windows(2).enumerate() {
        let sum: f64 = values[range[0]..range[1]].iter().map(|value| value - mean).sum();
        prefix_sums[block + 1] = prefix_sums[block] + sum;
        block_squares += sum * sum / (range[1] - range[0]) as f64;
    }
    let measure_window = |(start, end): (usize, usize)| {
        let length = (boundaries[end] - boundaries[start]) as f64;
        let squares =
            (prefix_sums[end] - prefix_sums[start]).powi(2) / (length * (1.0 - length / row_count));
        let residual_df = (BLOCK_COUNT - 2) as f64;
        let baseline = (block_squares - squares).max(f64::EPSILON * total) / residual_df;
        let zscore = convert_ratio_to_zscore(squares / baseline, 1.0, residual_df);
        SpectralPeak { power: row_count * squares / total, zscore }
    };
    // A window that ends the series is the complement of one that starts it.
    let windows = (1..BLOCK_COUNT).flat_map(|end| (0..end).map(move |start| (start, end)));
    windows.map(measure_window).collect()
}

/// The indices of the harmonics of `period` in a spectrum from frequency 0 to 1/2.
fn list_harmonics(frequency_count: usize, period: usize) -> impl Iterator<Item = usize> {
    (1..=period / 2).map(move |order| (order * 2 * (frequency_count - 1) + period / 2) / period)
}

/// A frequency's power over the mean of its neighbors', and their number. The nearest are excluded,
/// as a sinusoid leaks into them, and low frequencies use fewer, as spectra are steep there.
fn compare_with_neighbors(powers: &[f64], index: usize) -> (f64, usize) {
    let radius = (index + 6).clamp(10, 26);
    let clamp_index = |index: usize| index.clamp(2, powers.len());
    let get_slice = |start, end| &powers[clamp_index(start)..clamp_index(end)];
    let below = get_slice(index.saturating_sub(radius), index.saturating_sub(2));
    let above = get_slice(index + 3, index + radius + 1);
    let sum = below.iter().sum::<f64>() + above.iter().sum::<f64>();
    let count = below.len() + above.len();
    (powers[index] * count as f64 / sum.max(1e-200), count)
}

/// The normal deviate of a ratio of mean squares, whose cube roots are nearly normal.
fn convert_ratio_to_zscore(ratio: f64, numerator_df: f64, denominator_df: f64) -> f64 {
    let (numerator_mean, numerator_variance) = compute_cube_root_moments(numerator_df);
    let (denominator_mean, denominator_variance) = compute_cube_root_moments(denominator_df);
    let root = libm::cbrt(ratio);
    (denominator_mean * root - numerator_mean)
        / (numerator_variance + denominator_variance * root * root).sqrt()
}
