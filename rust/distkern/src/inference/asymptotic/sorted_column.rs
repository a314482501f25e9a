//! The U-centered distances of one column, in linear time once it is sorted.
//!
//! For rows i below j, U[i,j] = (-x[i] - a[i]) + (x[j] - a[j]). A sum over pairs is therefore made
//! of prefix sums of the first term and of the second. a holds the row effects.

use super::concentration::EntryPowerSums;
use crate::error::Result;
use crate::pairwise::SortedValues;
use crate::runtime::ExecutionContext;
use crate::simd::*;

/// `count` equal rows, with their term in the entries where they are the lower row and the upper
/// one.
pub(super) struct ValueRun {
    index: usize,
    count: f64,
    terms: [f64; 2],
}

impl ValueRun {
    /// `deviation` is the rows' value minus the median.
    pub fn new(index: usize, count: usize, deviation: f64, row_effect: f64) -> Self {
        let terms = [-deviation - row_effect, deviation - row_effect];
        Self { index, count: count as f64, terms }
    }
}

/// Runs in ascending order. A vector has one entry for each run: the rows' entry times the square
/// root of their count, which preserves inner products.
pub(super) struct SortedColumn(pub Vec<ValueRun>);

impl SortedColumn {
    pub fn new(SortedValues { order, values }: SortedValues, row_effects: &[f64]) -> Self {
        let median = values[values.len() / 2];
        let runs = order.iter().zip(&values).map(|(&row, value)| {
            ValueRun::new(row as usize, 1, value - median, row_effects[row as usize])
        });
        Self(runs.collect())
    }

    /// U between a row of run `a` and another of run `b`.
    pub fn get_entry(&self, a: usize, b: usize) -> f64 {
        self.0[a.min(b)].terms[0] + self.0[a.max(b)].terms[1]
    }

    /// The trace of U cubed: six times the sum over i < j < k of U[i,j] U[j,k] (lower[i] + upper[k]).
    pub fn compute_cube_trace(&self) -> f64 {
        let accumulate = |sums: &mut [f64; 3], run: &ValueRun, side: usize| {
            let count = run.count;
            let term = run.terms[side];
            let next = [sums[0] + count, sums[1] + count * term, sums[2] + count * term * term];
            Some(std::mem::replace(sums, next))
        };
        let above = self.0.iter().rev().scan([0.0; 3], |sums, run| accumulate(sums, run, 1));
        let below = self.0.iter().scan([0.0; 3], |sums, run| accumulate(sums, run, 0));
        let sum_triangles = |((row, below), above): ((&ValueRun, [f64; 3]), [f64; 3])| {
            let m = row.count;
            let [lower, upper] = row.terms;
            // The unweighted and weighted sums of U[i,j] and of U[j,k], outside the run of j.
            let [left, left_weighted] = [0, 1].map(|k| below[k + 1] + upper * below[k]);
            let [right, right_weighted] = [0, 1].map(|k| above[k + 1] + lower * above[k]);
            let outside = m * (left_weighted * right + left * right_weighted);
            if m == 1.0 {
                return outside;
            }
            let within = lower + upper;
            let pairs = m * (m - 1.0) / 2.0;
            let one_inside = left_weighted + lower * right + left * upper + right_weighted;
            outside + pairs * within * (one_inside + (m - 2.0) / 3.0 * within * within)
        };
        let above: Vec<_> = above.collect();
        6.0 * self.0.iter().zip(below).zip(above.into_iter().rev()).map(sum_triangles).sum::<f64>()
    }

    /// Each run's index, count, and terms as the earlier and as the later row of a pair. Each
    /// direction covers half of the pairs within a run.
    #[inline(always)]
    fn iter_runs(&self, descending: bool) -> impl Iterator<Item = (usize, f64, f64, f64)> {
        let n = self.0.len();
        let side = usize::from(descending);
        (0..n).map(move |step| {
            let row = &self.0[if descending { n - 1 - step } else { step }];
            (row.index, row.count, row.terms[side], row.terms[1 - side])
        })
    }

    pub fn multiply_vectors(
        &self,
        ctx: &ExecutionContext,
        vectors: &[LaneArray],
    ) -> Result<Vec<LaneArray>> {
        let mut images = vec![[0.0; LANES]; vectors.len()];
        for descending in [false, true] {
            vectorized!(ctx.simd_level, simd => {
                let [mut prefix_sum, mut weighted] = [F64x16::splat(simd, 0.0); 2];
                for (step, (row, count, earlier, later)) in self.iter_runs(descending).enumerate() {
                    ctx.check_cancelled_every(1 << 14, step)?;
                    let mut vector = F64x16::load(simd, &vectors[row]);
                    let mut product = weighted + prefix_sum * later;
                    if count > 1.0 {
                        let within_run = (count - 1.0) / 2.0 * (earlier + later);
                        product = product * count.sqrt() + vector * within_run;
                        vector = vector * count.sqrt();
                    }
                    images[row] = (F64x16::load(simd, &images[row]) + product).to_array();
                    prefix_sum = prefix_sum + vector;
                    weighted = weighted + vector * earlier;
                }
                Result::Ok(())
            })?;
        }
        Ok(images)
    }

    pub fn compute_power_sums(&self, ctx: &ExecutionContext) -> Result<EntryPowerSums> {
        let mut sums =
            EntryPowerSums { row_squares: vec![0.0; self.0.len()], ..Default::default() };
        let compute_powers = |base: f64| {
            let mut powers = [1.0; 9];
            (1..9).for_each(|k| powers[k] = powers[k - 1] * base);
            powers
        };
        for descending in [false, true] {
            let mut prefix = [0.0; 9];
            let (mut low, mut high) = (f64::INFINITY, f64::NEG_INFINITY);
            for (step, (row, count, earlier, later)) in self.iter_runs(descending).enumerate() {
                ctx.check_cancelled_every(1 << 14, step)?;
                let later_powers = compute_powers(later);
                let earlier_powers = compute_powers(earlier);
                if count > 1.0 {
                    (0..9).for_each(|k| prefix[k] += (count - 1.0) / 2.0 * earlier_powers[k]);
                    (low, high) = (low.min(earlier), high.max(earlier));
                }
                let expand_binomial = |binomials: &[f64]| {
                    let order = binomials.len() - 1;
                    let get_term = |k: usize| binomials[k] * prefix[k] * later_powers[order - k];
                    (0..=order).map(get_term).sum::<f64>()
                };
                sums.row_squares[row] += expand_binomial(&[1.0, 2.0, 1.0]).max(0.0);
                sums.cubes += count * expand_binomial(&[1.0, 3.0, 3.0, 1.0]);
                sums.fourths += count * expand_binomial(&[1.0, 4.0, 6.0, 4.0, 1.0]).max(0.0);
                sums.eighths += count
                    * expand_binomial(&[1.0, 8.0, 28.0, 56.0, 70.0, 56.0, 28.0, 8.0, 1.0]).max(0.0);
                sums.max_abs = sums.max_abs.max(high + later).max(-low - later);
                (low, high) = (low.min(earlier), high.max(earlier));
                (0..9).for_each(|k| prefix[k] += (count + 1.0) / 2.0 * earlier_powers[k]);
            }
        }
        Ok(sums)
    }
}
