//! Harmonics of a period that the periodogram of the residuals shows in one covariate.
//!
//! Rows may be irregularly spaced: they are binned on a fine grid for the FFT, and the frequency is
//! then refined on their exact positions. Frequencies count cycles over the covariate's range.

use std::f64::consts::{LN_2, TAU};
use std::sync::Arc;

use num_complex::Complex64;

use super::{BasisProposer, Context, Proposal};
use crate::error::Result;
use crate::linalg::feature_matrix::FeatureMatrix;
use crate::linalg::vector::{find_maximum, multiply_into, multiply_vectors, standardize};
use crate::numeric::{dot, sum_mapped};
use crate::regression::axis::{Axis, AxisKind, Covariate};
use crate::runtime::ExecutionContext;

const MIN_DISTINCT_VALUES: usize = 16;
/// Kernels fit slower cycles.
const MIN_FREQUENCY: f64 = 3.0;
/// The FFT is zero-padded to this many bins a cycle.
const BINS_PER_CYCLE: f64 = 2.0;
/// A peak is compared with the median power of this many bins, so that red noise has none.
const BACKGROUND_BINS: usize = 96;
/// The power that a peak needs beyond the logarithm of the number of frequencies searched.
const MIN_EXCESS_POWER: f64 = 3.5;
/// The fraction of that logarithm that is its search cost. The prior charges the rest.
const SEARCH_COST_FRACTION: f64 = 0.7;
/// A peak may be up to this harmonic of the fundamental frequency.
const MAX_DIVISOR: usize = 8;
/// The z-score of their power at which the harmonics of a lower fundamental are taken as real.
const MIN_SUBHARMONIC_ZSCORE: f64 = 5.0;
/// Harmonics are grouped in octaves, each with its own penalty: 1, 2 to 3, and so on up to this.
const MAX_HARMONIC: usize = 63;
/// Harmonics with less power are noise when the frequency is refined.
const NOISE_POWER: f64 = 3.0;
const REFINEMENT_STEPS: usize = 7;
/// Keeps the phases of a regular series, whose first row has phase 0, away from the wrap-around.
const PHASE_OFFSET: f64 = 0.017;
/// A column with a lower kurtosis is nearly uniform, as times are. Cycles along it are also sought
/// in the slopes of up to this many other coordinates.
const MAX_TIME_KURTOSIS: f64 = 2.2;
const MAX_SLOPES: usize = 12;
const MAX_PROPOSALS: usize = 3;

#[derive(Default)]
pub(super) struct PeriodProposer {
    /// The covariate, the index of the slope, and the frequency of each peak so far.
    peaks: Vec<(usize, usize, f64)>,
}

struct Periodogram {
    /// Each row's position in the covariate's range, from 0 to 1.
    positions: Vec<f64>,
    /// Each bin's power, scaled to mean 1 for noise.
    powers: Vec<f64>,
}

impl Periodogram {
    fn new(
        context: &Context,
        covariate: &Covariate,
        residuals: &[f64],
        buffer: &mut Vec<Complex64>,
    ) -> Self {
        let values = covariate.untransformed.as_ref().unwrap_or(&covariate.axis.values);
        let order = &covariate.axis.order;
        let origin = values[order[0] as usize];
        let range = values[order[order.len() - 1] as usize] - origin;
        let positions: Vec<f64> = values.iter().map(|value| (value - origin) / range).collect();
        let fft = &context.basis.covariates.fft;
        buffer.clear();
        buffer.resize(fft.len() + fft.get_inplace_scratch_len(), Complex64::ZERO);
        let (signal, scratch) = buffer.split_at_mut(fft.len());
        // The odd offset keeps the rows of a regular series off the bin edges.
        let bin_count = fft.len() as f64 / BINS_PER_CYCLE;
        for (position, residual) in positions.iter().zip(residuals) {
            signal[(position * bin_count + 0.499_973) as usize].re += residual;
        }
        fft.process_with_scratch(signal, scratch);
        // Above the Nyquist frequency of the smallest gap, there are only aliases.
        let gaps =
            order.windows(2).map(|pair| positions[pair[1] as usize] - positions[pair[0] as usize]);
        let min_gap = gaps.filter(|&gap| gap > 1e-12).fold(1.0, f64::min);
        let length = (fft.len() / 2).min((BINS_PER_CYCLE * 0.5 / min_gap + 2.5) as usize);
        let scale = 1.0 / dot(residuals, residuals).max(1e-300);
        Self {
            positions,
            powers: signal[..length].iter().map(|value| scale * value.norm_sqr()).collect(),
        }
    }

    /// Divides the powers by their local mean, where that is above 1.
    fn remove_background(&mut self) {
        for bins in self.powers.chunks_mut(BACKGROUND_BINS) {
            let mut sorted = bins.to_vec();
            let median = *sorted.select_nth_unstable_by(bins.len() / 2, f64::total_cmp).1;
            bins.iter_mut().for_each(|power| *power /= (median / LN_2).max(1.0));
        }
    }

    /// The frequency and power of the highest peak.
    fn find_peak(&self) -> (f64, f64) {
        let first = (MIN_FREQUENCY * BINS_PER_CYCLE) as usize;
        let (index, power) = find_maximum(self.powers.iter().skip(first).copied());
        ((first + index) as f64 / BINS_PER_CYCLE, power)
    }

    /// Which harmonic of the fundamental the peak at `frequency` is.
    fn find_divisor(&self, frequency: f64) -> usize {
        let (index, zscore) = find_maximum((2..=MAX_DIVISOR).map(|divisor| {
            let fundamental = frequency / divisor as f64;
            let harmonics =
                (1..3 * divisor).filter(|k| k % divisor != 0 && fundamental >= MIN_FREQUENCY);
            let bins =
                harmonics.map(|k| (k as f64 * fundamental * BINS_PER_CYCLE).round() as usize);
            let excesses: Vec<f64> =
                bins.filter_map(|bin| Some(self.powers.get(bin)? - 1.0)).collect();
            excesses.iter().sum::<f64>() / (excesses.len().max(1) as f64).sqrt()
        }));
        if zscore > MIN_SUBHARMONIC_ZSCORE { index + 2 } else { 1 }
    }

    fn compute_phasors(&self, frequency: f64) -> Vec<Complex64> {
        self.positions.iter().map(|position| Complex64::cis(TAU * frequency * position)).collect()
    }

    /// The exact power of each of the first `count` harmonics of `frequency`.
    fn measure_harmonics(&self, residuals: &[f64], frequency: f64, count: usize) -> Vec<f64> {
        let phasors = self.compute_phasors(frequency);
        let mut terms: Vec<Complex64> = residuals.iter().map(Complex64::from).collect();
        let scale = 1.0 / dot(residuals, residuals);
        let measure_next = |_| {
            terms.iter_mut().zip(&phasors).for_each(|(term, phasor)| *term *= phasor);
            scale * terms.iter().sum::<Complex64>().norm_sqr()
        };
        (0..count).map(measure_next).collect()
    }

    /// Maximizes the power of `count` harmonics by a pattern search that starts with `step`.
    fn refine_frequency(
        &self,
        ctx: &ExecutionContext,
        residuals: &[f64],
        mut frequency: f64,
        mut step: f64,
        count: usize,
    ) -> Result<f64> {
        let measure = |frequency| -> f64 {
            self.measure_harmonics(residuals, frequency, count)
                .iter()
                .map(|power| (power - NOISE_POWER).max(0.0))
                .sum()
        };
        let mut power = measure(frequency);
        for _ in 0..REFINEMENT_STEPS {
            ctx.check_cancelled()?;
            let index;
            (index, power) =
                find_maximum([power, measure(frequency - step), measure(frequency + step)]);
            frequency += [0.0, -step, step][index];
            step /= 2.0;
        }
        Ok(frequency)
    }

    /// `residuals` are already multiplied by `slope`, if the cycle is in the slope of a covariate.
    fn create_proposal(
        &self,
        ctx: &ExecutionContext,
        residuals: &[f64],
        slope: Option<&[f64]>,
        peak: f64,
        search_cost: f64,
    ) -> Result<Proposal> {
        let n = residuals.len();
        let peak = self.refine_frequency(ctx, residuals, peak, 0.5 / BINS_PER_CYCLE, 1)?;
        let divisor = self.find_divisor(peak);
        let step = 0.1 / (divisor as f64 * BINS_PER_CYCLE);
        let frequency = self.refine_frequency(
            ctx,
            residuals,
            peak / divisor as f64,
            step,
            MAX_DIVISOR.max(3 * divisor),
        )?;
        let powers = self.measure_harmonics(residuals, frequency, MAX_HARMONIC);
        let compute_harmonics = |harmonics: std::ops::Range<usize>| {
            let phasors = self.compute_phasors(frequency);
            let mut waves = self.compute_phasors(frequency * (harmonics.start - 1) as f64);
            FeatureMatrix::from_fn(ctx, n, 2 * harmonics.len(), |j, output| {
                if j % 2 == 0 {
                    waves.iter_mut().zip(&phasors).for_each(|(wave, phasor)| *wave *= phasor);
                }
                output
                    .iter_mut()
                    .zip(&waves)
                    .for_each(|(output, wave)| *output = [wave.re, wave.im][j % 2]);
            })
        };
        let main = compute_harmonics(divisor..divisor + 1)?;
        let mut groups = Vec::new();
        for first in (0..=MAX_HARMONIC.ilog2()).map(|octave| 1 << octave) {
            let excess = powers[first - 1..2 * first - 1].iter().sum::<f64>() - first as f64;
            if first <= 2 * divisor || (excess > (first as f64).sqrt() && 16 * first <= n) {
                groups.push(compute_harmonics(first..2 * first)?);
            }
        }
        // A drift of amplitude or phase, which also absorbs the error of the frequency.
        let drifting = compute_harmonics(1..(divisor + 1).max(4))?;
        let trend: Vec<f64> = self.positions.iter().map(|position| 2.0 * position - 1.0).collect();
        groups.push(FeatureMatrix::from_fn(ctx, n, drifting.width(), |j, output| {
            multiply_into(drifting.column(j), &trend, output)
        })?);
        if let Some(slope) = slope {
            for column in groups.iter_mut().flat_map(FeatureMatrix::columns_mut) {
                column.iter_mut().zip(slope).for_each(|(value, factor)| *value *= factor);
            }
        }
        let mut proposal = Proposal::new(groups, search_cost);
        main.columns().into_iter().for_each(|wave| proposal.add_factor(wave));
        let phases =
            self.positions.iter().map(|position| (frequency * position + PHASE_OFFSET).fract());
        proposal.axes.push(Arc::new(Axis::new(ctx, AxisKind::Numeric, phases.collect())?));
        Ok(proposal)
    }
}

impl BasisProposer for PeriodProposer {
    fn propose(&mut self, ctx: &ExecutionContext, context: &Context) -> Result<Vec<Proposal>> {
        let covariates = context.basis.covariates;
        let _memory = ctx.reserve_bytes(3 * covariates.fft.len() * size_of::<Complex64>())?;
        let mut buffer = Vec::new();
        let mut proposals = Vec::new();
        for (column, covariate) in covariates.columns.iter().enumerate() {
            let values = &covariate.axis.values;
            if !covariate.is_ordered() || covariate.axis.distinct_count < MIN_DISTINCT_VALUES {
                continue;
            }
            let is_time =
                sum_mapped(values, |value| value.powi(4)) < MAX_TIME_KURTOSIS * values.len() as f64;
            let others =
                covariates.columns.iter().enumerate().filter(|other| is_time && other.0 != column);
            let slopes = others
                .flat_map(|(_, other)| &other.coordinates)
                .take(MAX_SLOPES)
                .map(|slope| Some(slope.clone()));
            for (index, mut slope) in [None].into_iter().chain(slopes).enumerate() {
                ctx.check_cancelled()?;
                slope.iter_mut().for_each(|slope| _ = standardize(slope));
                let residuals = slope.as_ref().map_or_else(
                    || context.residuals.to_vec(),
                    |slope| multiply_vectors(context.residuals, slope),
                );
                let mut periodogram = Periodogram::new(context, covariate, &residuals, &mut buffer);
                let test_count = periodogram.powers.len()
                    * covariates.column_count()
                    * if index > 0 { MAX_SLOPES } else { 1 };
                let log_test_count = (test_count as f64).ln();
                let min_power = log_test_count + MIN_EXCESS_POWER + context.settings.extra_cost;
                if periodogram.find_peak().1 < min_power {
                    continue;
                }
                periodogram.remove_background();
                let (frequency, power) = periodogram.find_peak();
                if power >= min_power
                    && !self.peaks.contains(&(column, index, frequency))
                    && proposals.len() < MAX_PROPOSALS
                {
                    self.peaks.push((column, index, frequency));
                    proposals.push(periodogram.create_proposal(
                        ctx,
                        &residuals,
                        slope.as_deref(),
                        frequency,
                        SEARCH_COST_FRACTION * log_test_count,
                    )?);
                }
            }
        }
        Ok(proposals)
    }
}
