//! Scores all n circular shifts of a resample at once, by FFT.
//!
//! A circular shift maps each wrapped diagonal of a matrix to itself. So the inner product of two
//! matrices under every shift is a sum of circular correlations, one for each diagonal. Their
//! spectra add, and one more transform gives all n sums, in O(n^2 log n) time and linear memory.

mod correlation;
mod operand;
#[cfg(test)]
mod tests;

use crate::error::Result;
use crate::inference::{CircularShiftScorer, ScoreEstimate};
use crate::numeric::{UNIT_ROUNDOFF, dot};
use crate::pairwise::{MAX_CACHE_BYTES, count_diagonal_groups};
use crate::permutation::PermutationBatch;
use crate::runtime::{AlignedBuffer, ExecutionContext};
use crate::simd::*;
use correlation::{Correlator, add_cross_spectrum};
use operand::PermutedOperand;
pub(super) use operand::ShiftOperand;

/// The number of complex signals in a group of 16 diagonals.
const SIGNAL_COUNT: usize = LANES / 2;
/// Each task ends with a transform and n sums for each cycle, so their number is limited.
const MAX_TASKS: usize = 32;
/// Entries are at most about 1, but may be tiny relative to an outlier. Multiplied by this, no
/// significant product or square underflows, and none overflows.
const PRESCALE: f64 = f64::from_bits((1023 + 400) << 52);

/// With f[i] and m[i] the fixed and the shifted item at index i, a score is `constant`, plus the
/// sum over i of `linear[0][f[i]] * linear[1][m[i]]`, plus that over i != j of the operands'
/// products.
pub(crate) struct BilinearForm<'m> {
    /// The fixed operand, then the shifted one.
    pub operands: [ShiftOperand<'m>; 2],
    pub linear: [Vec<f64>; 2],
    pub constant: f64,
    /// From the operands' Frobenius norms, a bound on the difference between this form in exact
    /// arithmetic and the full-precision score.
    pub bound_mismatch: Box<dyn Fn([f64; 2]) -> f64 + Send + Sync + 'm>,
}

/// Scores forms that have the same shifted operand, such as several kernels under one labeling, and
/// transforms that operand once. Its estimates are ordered by form.
pub(crate) struct FftShiftScorer<'m>(pub Vec<BilinearForm<'m>>);

/// One task's sums over its diagonals.
struct CorrelationSums {
    /// By cycle, then by form, then by shift.
    products: Vec<Vec<f64>>,
    /// The sum of squares of each fixed operand, then of the shifted one.
    squares: Vec<f64>,
}

struct FftScratch {
    /// The signals of one diagonal group: for each fixed operand, and for the shifted one.
    fixed_signals: AlignedBuffer<f64>,
    shifted_signals: AlignedBuffer<f64>,
    /// The summed cross spectrum, for each cycle and form.
    spectra: AlignedBuffer<f64>,
    transform: AlignedBuffer<f64>,
}

/// Depends only on n, so that the sums are bit-identical for any number of threads.
fn count_tasks(n: usize) -> usize {
    (count_diagonal_groups(n) / 8 * 2).clamp(1, MAX_TASKS)
}

impl CircularShiftScorer for FftShiftScorer<'_> {
    fn bytes_per_cycle(&self, ctx: &ExecutionContext, n: usize) -> usize {
        let len = (count_tasks(n) + 8) * n + 5 * n * ctx.worker_count().min(count_tasks(n));
        self.0.iter().map(|form| form.operands[1].estimate_bytes(n) + len * size_of::<f64>()).sum()
    }

    fn estimate_scores(
        &self,
        ctx: &ExecutionContext,
        fixed_rows: &[u32],
        cycles: PermutationBatch,
    ) -> Result<Vec<ScoreEstimate>> {
        let forms = &self.0;
        let n = fixed_rows.len();
        let correlator = &Correlator::new(n);
        let task_count = count_tasks(n);
        let _operands =
            ctx.reserve_bytes(forms.iter().map(|x| x.operands[0].estimate_bytes(n)).sum())?;
        let group_len = SIGNAL_COUNT * correlator.get_signal_len();
        let bytes =
            ((forms.len() + 1) * group_len + correlator.get_scratch_len()) * size_of::<f64>();
        let threads =
            (ctx.limit_to_available(bytes * ctx.worker_count().min(task_count), 1) / bytes).max(1);
        let _signals = ctx.reserve_bytes(bytes * threads)?;

        let mut cache_bytes = MAX_CACHE_BYTES;
        let orders: Vec<_> = cycles.iter().collect();
        let shifted = forms[0].operands[1].apply_orders(ctx, &orders, &mut cache_bytes)?;
        let mut fixed = Vec::new();
        for form in forms {
            fixed.extend(form.operands[0].apply_orders(ctx, &[fixed_rows], &mut cache_bytes)?);
        }
        let spectra_len = cycles.len() * forms.len() * correlator.get_signal_len();
        let init = || {
            Ok(FftScratch {
                fixed_signals: AlignedBuffer::new_zeroed(forms.len() * group_len)?,
                shifted_signals: AlignedBuffer::new_zeroed(group_len)?,
                spectra: AlignedBuffer::new_zeroed(spectra_len)?,
                transform: AlignedBuffer::new_zeroed(correlator.get_scratch_len())?,
            })
        };
        let cost_ns = ((cycles.len() + forms.len()) * n * n) as f64;
        let limited_ctx = ctx.with_max_threads(threads);
        let tasks =
            limited_ctx.map_with_scratch(0..task_count, cost_ns, init, |ctx, scratch, k| {
                sum_diagonals(ctx, correlator, &fixed, &shifted, k, scratch)
            })?;

        let sum_squares = |k: usize| tasks.iter().map(|task| task.squares[k]).sum::<f64>();
        let additions = SIGNAL_COUNT * count_diagonal_groups(n).div_ceil(task_count) + task_count;
        let mut estimates = Vec::with_capacity(forms.len() * cycles.len() * n);
        for (k, form) in forms.iter().enumerate() {
            // Each pair of rows was visited once, for both of its orders. The middle diagonal holds
            // its pairs twice, halved in the fixed operand, so these norms are upper bounds.
            let squares = [4.0 * sum_squares(k), 2.0 * sum_squares(forms.len())];
            let norms = squares.map(|squares| squares.sqrt() / PRESCALE);
            let error = correlator.compute_relative_error(additions) * norms[0] * norms[1]
                + (form.bound_mismatch)(norms);
            for (cycle, items) in cycles.iter().enumerate() {
                let (linear, linear_error) =
                    form.correlate_linear(ctx, correlator, [fixed_rows, items])?;
                let index = cycle * forms.len() + k;
                estimates.extend(linear.into_iter().enumerate().map(|(shift, linear)| {
                    let pairs = tasks.iter().map(|task| task.products[index][shift]).sum::<f64>();
                    let pairs = 2.0 * pairs / PRESCALE / PRESCALE;
                    // Two additions here, and twelve roundoffs of a full-precision score.
                    let rounding =
                        16.0 * UNIT_ROUNDOFF * (pairs.abs() + linear.abs() + form.constant.abs());
                    let score = pairs + linear + form.constant;
                    ScoreEstimate { score, error_bound: error + linear_error + rounding }
                }));
            }
        }
        Ok(estimates)
    }
}

impl BilinearForm<'_> {
    /// The linear part under each shift, and its error bound. It is transformed separately, since
    /// an outlier can make it far larger than the sum over pairs.
    fn correlate_linear(
        &self,
        ctx: &ExecutionContext,
        correlator: &Correlator,
        items: [&[u32]; 2],
    ) -> Result<(Vec<f64>, f64)> {
        let mut scratch = vec![0.0; correlator.get_scratch_len()];
        let mut spectrum = vec![0.0; correlator.get_signal_len()];
        let [(fixed, fixed_norm), (shifted, shifted_norm)] = [0, 1].map(|k| {
            let mut signal = vec![0.0; spectrum.len()];
            for (real_part, &item) in signal.iter_mut().step_by(2).zip(items[k]) {
                *real_part = PRESCALE * self.linear[k][item as usize];
            }
            let norm = dot(&signal, &signal).sqrt() / PRESCALE;
            correlator.compute_spectrum(&mut signal, &mut scratch);
            (signal, norm)
        });
        ctx.check_cancelled()?;
        vectorized!(ctx.simd_level, simd => add_cross_spectrum(simd, &fixed, &shifted, &mut spectrum));
        let mut sums = correlator.compute_correlations(ctx.simd_level, &mut spectrum, &mut scratch);
        sums.iter_mut().for_each(|sum| *sum = *sum / PRESCALE / PRESCALE);
        // Eight more roundoffs cover computing the two vectors, here and at full precision.
        Ok((sums, correlator.compute_relative_error(8) * fixed_norm * shifted_norm))
    }
}

/// Correlates the diagonal groups that belong to `task`.
fn sum_diagonals(
    ctx: &ExecutionContext,
    correlator: &Correlator,
    fixed: &[PermutedOperand],
    shifted: &[PermutedOperand],
    task: usize,
    FftScratch { fixed_signals, shifted_signals, spectra, transform }: &mut FftScratch,
) -> Result<CorrelationSums> {
    let level = ctx.simd_level;
    let n = correlator.row_count;
    let len = correlator.get_signal_len();
    let mut squares = vec![0.0; fixed.len() + 1];
    spectra.fill(0.0);
    for group in (task..count_diagonal_groups(n)).step_by(count_tasks(n)) {
        let first = 1 + group * LANES;
        let [fixed_scales, shifted_scales] = [0.5, 1.0].map(|middle_weight| {
            std::array::from_fn(|j| match (2 * (first + j)).cmp(&n) {
                std::cmp::Ordering::Less => PRESCALE,
                std::cmp::Ordering::Equal => middle_weight * PRESCALE,
                std::cmp::Ordering::Greater => 0.0,
            })
        });
        let signal_count = (n / 2 + 1 - first).div_ceil(2);
        for (k, signals) in fixed_signals.chunks_exact_mut(SIGNAL_COUNT * len).enumerate() {
            squares[k] += fixed[k].write_signals(level, first, &fixed_scales, signals);
            for signal in signals.chunks_exact_mut(len).take(signal_count) {
                correlator.compute_spectrum(signal, transform);
            }
        }
        for (cycle, spectra) in spectra.chunks_exact_mut(fixed.len() * len).enumerate() {
            ctx.check_cancelled_every((4096 / n).max(1), cycle)?;
            let sum = shifted[cycle].write_signals(level, first, &shifted_scales, shifted_signals);
            squares[fixed.len()] += if cycle == 0 { sum } else { 0.0 };
            for (j, signal) in shifted_signals.chunks_exact_mut(len).take(signal_count).enumerate()
            {
                correlator.compute_spectrum(signal, transform);
                for (k, spectrum) in spectra.chunks_exact_mut(len).enumerate() {
                    let fixed = &fixed_signals[(k * SIGNAL_COUNT + j) * len..][..len];
                    vectorized!(level, simd => add_cross_spectrum(simd, fixed, signal, spectrum));
                }
            }
        }
        ctx.advance_progress(1.0 / count_diagonal_groups(n) as f64);
    }
    let invert = |spectrum| correlator.compute_correlations(level, spectrum, transform);
    Ok(CorrelationSums { products: spectra.chunks_exact_mut(len).map(invert).collect(), squares })
}
