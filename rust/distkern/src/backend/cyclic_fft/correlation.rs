//! Circular correlations by the discrete Fourier transform, and their error bound.

use std::sync::Arc;

use num_complex::Complex64;
use rustfft::{Fft, FftPlanner};

use crate::numeric::{MAX_FFT_RADIX, UNIT_ROUNDOFF, is_smooth_number};
use crate::simd::*;

/// A bound on a twiddle factor's error, in roundoffs. rustfft rounds pi, a quotient and a product
/// to get an angle of up to 2 pi, whose error is then 2.36 x 2 pi. Its sine and cosine add at most
/// 2.
const TWIDDLE_ROUNDOFFS: f64 = 17.0;
/// Roundoffs for each doubling of a transform's length. A radix-2 stage needs those of its twiddle
/// factors and 4 sqrt(2) more (Higham 2002, theorem 24.2). Stages of the other small radices add
/// fewer terms for each doubling of the length.
const ROUNDOFFS_PER_STAGE: f64 = TWIDDLE_ROUNDOFFS + 7.0;

/// Complex numbers, with interleaved real and imaginary parts.
type Signal = [f64];

/// The planned transform for circular correlations of length `row_count`.
pub(super) struct Correlator {
    pub row_count: usize,
    transform: Arc<dyn Fft<f64>>,
}

impl Correlator {
    /// A length n with a large prime factor is zero-padded to a smooth one of at least 2n - 1. That
    /// is faster than rustfft's algorithms for such lengths, and has a simpler error bound.
    pub fn new(row_count: usize) -> Self {
        let mut padded = ((2 * row_count - 1).next_multiple_of(32)..).step_by(32);
        let len = if is_smooth_number(row_count, MAX_FFT_RADIX) {
            row_count
        } else {
            padded.find(|&len| is_smooth_number(len, 5)).unwrap_or(row_count)
        };
        Self { row_count, transform: FftPlanner::new().plan_fft_forward(len) }
    }

    /// The number of floats in a signal, padded so that its values can be written 16 at a time.
    pub fn get_signal_len(&self) -> usize {
        2 * self.transform.len().next_multiple_of(LANES)
    }

    pub fn get_scratch_len(&self) -> usize {
        2 * self.transform.get_inplace_scratch_len()
    }

    /// Replaces the first `row_count` values of `signal` by their spectrum.
    pub fn compute_spectrum(&self, signal: &mut Signal, scratch: &mut Signal) {
        signal[2 * self.row_count..].fill(0.0);
        self.apply_fft(signal, scratch);
    }

    fn apply_fft(&self, signal: &mut Signal, scratch: &mut Signal) {
        let len = 2 * self.transform.len();
        let signal: &mut [Complex64] = bytemuck::cast_slice_mut(&mut signal[..len]);
        self.transform.process_with_scratch(signal, bytemuck::cast_slice_mut(scratch));
    }

    /// For each s, the real part of the sum over i of conj(a[i]) b[(i - s) mod n], from the
    /// `spectrum` that [`add_cross_spectrum`] accumulated. Overwrites `spectrum`.
    pub fn compute_correlations(
        &self,
        level: Level,
        spectrum: &mut Signal,
        scratch: &mut Signal,
    ) -> Vec<f64> {
        vectorized!(level, simd => for values in spectrum.as_chunks_mut::<LANES>().0 {
            let F64x16(real, imaginary) = F64x16::load(simd, values);
            let (low, high) = real.interleave(imaginary);
            *values = F64x16(low, high).to_array();
        });
        // A second forward transform gives the lag -s at index s, times the length.
        self.apply_fft(spectrum, scratch);
        let n = self.row_count;
        let len = self.transform.len();
        // With padding, the pairs that wrap around are at the lag n - s.
        let get_wrapped =
            |s: usize| if len > n && s > 0 { spectrum[2 * (len - n + s)] } else { 0.0 };
        (0..n).map(|s| (spectrum[2 * s] + get_wrapped(s)) / len as f64).collect()
    }

    /// The error bound of any shift's sum, relative to the product of the 2-norms of all signals of
    /// each operand, if a product passes through at most `additions` sums.
    ///
    /// A transform of length L has an error of at most e = 24 u log2(L) of its result's 2-norm. By
    /// Cauchy-Schwarz and Parseval, that changes a lag's sum by e |a| |b| for each operand, and the
    /// products' magnitudes total at most L |a| |b|. Multiplying adds 3 u of that total, and each
    /// addition u. The last transform connects each input to each output by one path, so it adds e.
    /// Padding sums two lags, which doubles all of this. The division and that addition add 2 u.
    pub fn compute_relative_error(&self, additions: usize) -> f64 {
        let transform = ROUNDOFFS_PER_STAGE * (self.transform.len() as f64).log2().max(1.0);
        let lag_count = if self.transform.len() > self.row_count { 2.0 } else { 1.0 };
        lag_count * (3.0 * transform + (3 + additions + 2) as f64) * UNIT_ROUNDOFF
    }
}

/// Adds conj(`x`) `y` to `sums`, which stores eight real parts and then their imaginary parts.
#[inline(always)]
pub(super) fn add_cross_spectrum<S: Simd>(simd: S, x: &Signal, y: &Signal, sums: &mut Signal) {
    let spectra = x.as_chunks::<LANES>().0.iter().zip(y.as_chunks::<LANES>().0);
    for ((x, y), sums) in spectra.zip(sums.as_chunks_mut::<LANES>().0) {
        let [x, y] = [F64x16::load(simd, x), F64x16::load(simd, y)];
        let (a, b) = x.0.deinterleave(x.1);
        let (c, d) = y.0.deinterleave(y.1);
        let F64x16(real, imaginary) = F64x16::load(simd, sums);
        *sums = F64x16(a.mul_add(c, b * d) + real, a.mul_add(d, -(b * c)) + imaginary).to_array();
    }
}

#[cfg(test)]
mod tests {
    use std::f64::consts::TAU;

    use rustfft::FftDirection;
    use rustfft::algorithm::Dft;

    use super::*;

    /// exp(-2 pi i index / length) to about one roundoff, from an angle in two parts.
    fn compute_accurate_twiddle(index: usize, length: usize) -> Complex64 {
        const TAU_RESIDUAL: f64 = 2.449_293_598_294_706_4e-16;
        let turns = index as f64 / length as f64;
        let turns_residual = (-turns).mul_add(length as f64, index as f64) / length as f64;
        let angle = TAU * turns;
        let residual = TAU.mul_add(turns, -angle) + TAU * turns_residual + TAU_RESIDUAL * turns;
        let (sine, cosine) = angle.sin_cos();
        Complex64::new(cosine - residual * sine, -sine - residual * cosine)
    }

    /// The largest error, in roundoffs, of the transform of a unit impulse at `impulse_index`.
    fn measure_impulse_error(transform: &dyn Fft<f64>, impulse_index: usize) -> f64 {
        let length = transform.len();
        let mut signal = vec![Complex64::ZERO; length];
        signal[impulse_index] = Complex64::ONE;
        transform.process(&mut signal);
        let errors = signal.iter().enumerate().map(|(index, value)| {
            (value - compute_accurate_twiddle(index * impulse_index % length, length)).norm()
        });
        errors.fold(0.0, f64::max) / UNIT_ROUNDOFF
    }

    #[test]
    fn twiddle_errors_are_within_bound() {
        // The direct transform of an impulse at index 1 is rustfft's table of twiddle factors.
        let max_error = (2..=800)
            .filter(|&length| is_smooth_number(length, MAX_FFT_RADIX))
            .map(|length| measure_impulse_error(&Dft::new(length, FftDirection::Forward), 1))
            .fold(0.0, f64::max);
        println!("twiddle factors: {max_error:.1} of {TWIDDLE_ROUNDOFFS} roundoffs");
        assert!((4.0..=TWIDDLE_ROUNDOFFS).contains(&max_error), "{max_error}");
    }

    #[test]
    fn planned_transforms_are_within_bound() {
        let mut max_error_per_stage = 0.0f64;
        for row_count in (2..=600).chain([1_000, 4_001, 7_777, 16_384, 59_049]) {
            let transform = Correlator::new(row_count).transform;
            let length = transform.len();
            for impulse_index in [1, length / 3, length - 1] {
                let error = measure_impulse_error(&*transform, impulse_index);
                max_error_per_stage = max_error_per_stage.max(error / (length as f64).log2());
            }
        }
        println!("transforms: {max_error_per_stage:.1} of {ROUNDOFFS_PER_STAGE} roundoffs a stage");
        assert!(max_error_per_stage <= ROUNDOFFS_PER_STAGE, "{max_error_per_stage}");
    }
}
