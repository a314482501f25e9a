//! The energy statistic of a sparse column, at a cost of its stored entries for each labeling.
//!
//! The integral of [`EnergyIntegrand`] is taken from each end of the column to its fill value, so
//! the rows that have that value are never read.

use super::exact::{EnergyDistances, EnergyScan, compute_energy_score};
use super::integral::{ColumnTail, EnergyIntegrand, FACTOR_BLOCK_LEN, integrate_squares};
use super::upper_bounds::{RowSegment, compute_upper_bounds, split_segments};
use crate::backend::planner::{ScanPlan, plan_univariate_energy};
use crate::cost_model::UPPER_BOUND_MIN_ENTRIES;
use crate::error::Result;
use crate::inference::{PackedLabelScorer, ScoreEstimate};
use crate::numeric::{F32_ROUNDOFF, UNIT_ROUNDOFF};
use crate::pairwise::SparseColumn;
use crate::permutation::{PackedLabels, RESAMPLES_PER_BLOCK, RESAMPLES_PER_WORD};
use crate::runtime::ExecutionContext;
use crate::simd::vectorized;

/// Smaller gaps are flushed to zero, since their terms would be subnormal in `f32`.
const MIN_GAP: f64 = 1e-30;
/// An extreme row is an outlier if its gap is this many times the remaining range of its tail.
const OUTLIER_RATIO: f64 = 64.0;

/// Scores one column under packed labelings.
pub(crate) struct SparseEnergy<'s> {
    column: SparseColumn,
    integrand: &'s EnergyIntegrand,
    tails: [ColumnTail; 2],
    segments: [Vec<RowSegment>; 2],
    /// The sum of each gap times the squared count of rows up to it: for the gaps that are
    /// integrated, and for those that are flushed to zero.
    gap_moments: [f64; 2],
    /// The outliers' rows and gaps. Their terms are computed in `f64`, since in `f32` their
    /// rounding errors would exceed the variation between labelings.
    outliers: Vec<(u32, f64)>,
    /// The last labels that were scored exactly, and their score. With a tiny group they repeat.
    last_exact: Option<(Vec<u32>, f64)>,
}

impl<'s> SparseEnergy<'s> {
    /// Whether the planner selects this backend.
    pub fn is_supported(row_count: usize, group_count: usize) -> bool {
        plan_univariate_energy(row_count, group_count) == ScanPlan::Vectorized
    }

    /// The memory that one test needs while it is scored.
    pub fn estimate_bytes(entry_count: usize, group_count: usize) -> usize {
        40 * entry_count + group_count * ((10 << 10) + 40 * group_count) + (128 << 10)
    }

    pub fn new(column: SparseColumn, integrand: &'s EnergyIntegrand) -> Self {
        let mut gap_moments = [0.0; 2];
        let mut segments = [Vec::new(), Vec::new()];
        let mut outliers = Vec::new();
        let lower_count = column.lower_count;
        let tails = [0, 1].map(|side| {
            let range = if side == 0 { 0..lower_count } else { lower_count..column.rows.len() };
            let mut rows = column.rows[range.clone()].to_vec();
            let mut values = column.values[range].to_vec();
            if side == 1 {
                rows.reverse();
                values.reverse();
            }
            values.push(column.fill_value);
            segments[side] = split_segments(&values, MIN_GAP);
            if let [first, second, ..] = values[..]
                && (second - first).abs() > OUTLIER_RATIO * (column.fill_value - second).abs()
            {
                outliers.push((rows[0], (second - first).abs()));
                values[0] = second;
            }
            let compute_roots = |(i, pair): (usize, &[f64])| {
                let gap = (pair[1] - pair[0]).abs();
                let count = (i + 1) as f64;
                let integrated = if gap < MIN_GAP { 0.0 } else { gap };
                gap_moments[0] += integrated * count * count;
                gap_moments[1] += (gap - integrated) * count * count;
                [integrated.sqrt() as f32, (integrated.sqrt() * count) as f32]
            };
            let gap_roots = values.windows(2).enumerate().map(compute_roots).collect();
            ColumnTail { rows, gap_roots }
        });
        Self { column, integrand, tails, segments, gap_moments, outliers, last_exact: None }
    }

    /// The distances of groups of these `sizes`, where `labels` are those of the stored rows.
    pub fn compute_distances(
        ctx: &ExecutionContext,
        column: &SparseColumn,
        sizes: &[f64],
        labels: &[u32],
    ) -> Result<EnergyDistances> {
        let mut fill_counts = sizes.to_vec();
        labels.iter().for_each(|&label| fill_counts[label as usize] -= 1.0);
        let mut scan =
            EnergyScan::new(sizes, column.iter_runs().next().map_or(0.0, |(value, _)| value));
        for i in 0..=labels.len() {
            ctx.check_cancelled_every(1024, i)?;
            if i == column.lower_count {
                for (group, &count) in fill_counts.iter().enumerate().filter(|(_, n)| **n > 0.0) {
                    scan.add_rows(column.fill_value, group, count);
                }
            }
            if let Some(&label) = labels.get(i) {
                scan.add_rows(column.values[i], label as usize, 1.0);
            }
        }
        Ok(scan.into_distances())
    }

    /// The error bound of an estimate, as a function of its integral P of weighted squares.
    ///
    /// Let y list, for all gaps and groups, d times the roots of w and of the gap, so P = |y|^2. A
    /// computed entry is c s - (t s) p, for an exact count c of t rows, a root s and a fraction p.
    /// 1. c s is rounded twice, t s p three times, and their difference once. As c s <= |d| s + t s
    ///    p, y's error is 3 v |y| + A, where A is 5 v times the norm of the t s p. Gaps that are
    ///    flushed to zero have |d| <= t, and are added to A in full.
    /// 2. The loadings have the norm sqrt(T), for the trace T. They are rounded once, and their
    ///    products k + 1 times, which is equivalent to a further error of (k + 2) v |y| in y.
    /// 3. An error e in y changes its square by (2 |y| + e) e, and the subtracted ones by T times
    ///    that.
    /// 4. A square is rounded once, and 64 times in its chunk. Three more roundoffs cover all `f64`
    ///    operations, and the exact score's error.
    /// 5. The factorization's residual contributes at most its trace times P.
    /// 6. A square that underflows loses less than the smallest normal number, and w is at most 2
    ///    k.
    #[inline(always)]
    fn create_error_bound(&self) -> impl Fn(f64) -> f64 {
        const V: f64 = F32_ROUNDOFF;
        let &EnergyIntegrand { ref terms, ref loadings, trace, residual, .. } = self.integrand;
        let weights: f64 = terms.iter().map(|term| term.weight).sum();
        let fractions: f64 = terms.iter().map(|term| term.weight * term.fraction.powi(2)).sum();
        let [integrated, flushed] = self.gap_moments;
        let absolute = 5.0 * V * (integrated * fractions).sqrt() + (flushed * weights).sqrt();
        let k = terms.len() as f64;
        let count =
            self.column.rows.len() as f64 * (k + (FACTOR_BLOCK_LEN * loadings.len()) as f64);
        let underflow = (2.0 * k + 2.0) * count * f64::from(f32::MIN_POSITIVE);
        #[inline(always)]
        move |integral| {
            let norm = 1.01 * ((integral + underflow).sqrt() + absolute);
            let error = (k + 5.0) * V * norm + absolute;
            let rounding = (2.0 * norm + error) * error + 68.0 * V * norm * norm;
            (1.0 + trace) * rounding + residual * norm * norm + underflow
        }
    }
}

impl PackedLabelScorer for SparseEnergy<'_> {
    fn estimate_scores(
        &self,
        ctx: &ExecutionContext,
        labels: &PackedLabels,
    ) -> Result<Vec<ScoreEstimate>> {
        let zero = ScoreEstimate { score: 0.0, error_bound: 0.0 };
        let mut estimates = vec![zero; labels.word_count() * RESAMPLES_PER_WORD];
        vectorized!(ctx.simd_level, simd => {
            let compute_bound = self.create_error_bound();
            // Shorter chunks keep the deviations for the subtracted squares in cache.
            let totals = if self.integrand.loadings.is_empty() {
                integrate_squares::<_, 64, false>(simd, ctx, &self.tails, self.integrand, labels)?
            } else {
                integrate_squares::<_, 16, true>(simd, ctx, &self.tails, self.integrand, labels)?
            };
            let words = estimates.as_chunks_mut::<RESAMPLES_PER_WORD>().0;
            for ([weighted, subtracted], estimates) in totals.iter().zip(words) {
                for lane in 0..RESAMPLES_PER_WORD {
                    let score = weighted[lane] - subtracted[lane];
                    estimates[lane] = ScoreEstimate { score, error_bound: compute_bound(weighted[lane]) };
                }
            }
            Result::Ok(())
        })?;
        estimates.truncate(labels.resample_count);
        // A weight is rounded k + 2 times, its term twice more, and the exact term 12 times.
        let relative_error = (self.integrand.sizes.len() + 20) as f64 * UNIT_ROUNDOFF;
        for &(row, gap) in &self.outliers {
            for (index, estimate) in estimates.iter_mut().enumerate() {
                let term =
                    gap * self.integrand.first_row_values[labels.get_label(row, index) as usize];
                estimate.score += term;
                estimate.error_bound += relative_error * term;
            }
        }
        Ok(estimates)
    }

    fn compute_upper_bounds(
        &self,
        ctx: &ExecutionContext,
        labels: &PackedLabels,
    ) -> Result<Option<Vec<f64>>> {
        if labels.resample_count != RESAMPLES_PER_BLOCK
            || self.column.rows.len() < UPPER_BOUND_MIN_ENTRIES
        {
            return Ok(None);
        }
        let tails = [0, 1].map(|side| (&self.tails[side].rows[..], &self.segments[side][..]));
        let terms = &self.integrand.terms;
        vectorized!(ctx.simd_level, simd => compute_upper_bounds(simd, ctx, tails, terms, labels))
            .map(Some)
    }

    fn count_exact_scores_per_block(&self) -> usize {
        let EnergyIntegrand { terms, loadings, .. } = self.integrand;
        // A row takes about 8 + k ns in an exact score, and 12 ns for each group in a block.
        12 * terms.len() * (1 + 2 * loadings.len()) / (8 + terms.len())
    }

    fn compute_exact_score(
        &mut self,
        ctx: &ExecutionContext,
        labels: &PackedLabels,
        index: usize,
    ) -> Result<f64> {
        let labels = labels.unpack_labels(&self.column.rows, index);
        if let Some((_, score)) = self.last_exact.as_ref().filter(|last| last.0 == labels) {
            return Ok(*score);
        }
        let sizes = &self.integrand.sizes;
        let (distances, _) = Self::compute_distances(ctx, &self.column, sizes, &labels)?;
        let score = compute_energy_score(sizes, &distances);
        self.last_exact = Some((labels, score));
        Ok(score)
    }
}
