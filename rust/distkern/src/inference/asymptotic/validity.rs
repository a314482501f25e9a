//! The smallest p-value for which the fitted null curve is valid.
//!
//! The curve is the limit for many small terms. It fails if the score takes few values, if few rows
//! dominate it, or if one row, one pair or a coincidence of high-leverage rows can change it much.
//! Each check uses the matrices alone, never the observed pairing of their rows.

use super::concentration::PowerMeans;
use super::moments::ScoreModel;
use super::null_curve::NullCurve;
use super::saddlepoint::TailPoint;
use crate::numeric::DoubleDouble;

/// A product of (mean + deviation) over matrices, by its terms' degree in the deviations. Only
/// terms of degree two or more vary under permutation.
#[derive(Clone, Copy)]
struct ProductExpansion {
    constant: f64,
    linear: f64,
    higher_order: f64,
}

impl ProductExpansion {
    const IDENTITY: Self = Self { constant: 1.0, linear: 0.0, higher_order: 0.0 };

    fn multiply_factor(self, mean: DoubleDouble, deviation: f64) -> Self {
        let mean = mean.to_f64().abs();
        self.multiply_bounded_factor(mean, deviation, mean + deviation)
    }

    /// For a factor whose `magnitude` is less than `mean + deviation`.
    fn multiply_bounded_factor(self, mean: f64, deviation: f64, magnitude: f64) -> Self {
        Self {
            constant: self.constant * mean,
            linear: self.linear * mean + self.constant * deviation,
            higher_order: self.higher_order * magnitude + self.linear * deviation,
        }
    }
}

/// Counts with a larger mean are approximately normal.
const MAX_COINCIDENCE_MEAN: f64 = 30.0;
/// Sets with a smaller mean count are covered by the check of single rows.
const MIN_COINCIDENCE_MEAN: f64 = 1e-8;

/// One set of high-leverage rows, or all rows, from each matrix. Of sets of m and m' rows, about m
/// m' / n coincide in a permutation. That count is Poisson, not normal, and the score grows as its
/// square.
#[derive(Clone, Copy)]
struct Coincidence {
    /// The mean and the maximum of the number of coinciding rows.
    mean: f64,
    max_count: usize,
    /// The matrices' product for a pair of those rows, and for one row.
    pair_size: ProductExpansion,
    row_size: ProductExpansion,
}

/// The coincidences that change the score most for their probability.
fn select_coincidences(score: &ScoreModel) -> Vec<Coincidence> {
    let n = score.n as f64;
    let width = score.matrices[0].summary.concentration.leverage_groups.len() + 1;
    let [pair_size, row_size] = [ProductExpansion::IDENTITY; 2];
    let all = Coincidence { mean: n, max_count: score.n, pair_size, row_size };
    // Candidates are indexed by the sum and the maximum of their sets' size ranks.
    let mut best = vec![Some(all)];
    for matrix in &score.matrices {
        let leverage_groups = matrix.summary.concentration.leverage_groups.iter().rev();
        let sets = std::iter::once((score.n, 0.0, 0.0))
            .chain(leverage_groups.map(|rows| (rows.count, rows.pair_size, rows.row_size)));
        let mut next: Vec<Option<Coincidence>> = vec![None; best.len() + width * width];
        for (index, previous) in best.iter().enumerate() {
            let Some(previous) = previous else { continue };
            for (steps, (count, pair_size, row_size)) in sets.clone().enumerate() {
                let candidate = Coincidence {
                    mean: previous.mean * count as f64 / n,
                    max_count: previous.max_count.min(count),
                    pair_size: previous.pair_size.multiply_factor(matrix.pair_mean, pair_size),
                    row_size: previous.row_size.multiply_factor(matrix.row_mean, row_size),
                };
                let get_size = |x: &Coincidence| (x.pair_size.higher_order, x.pair_size.linear);
                let slot = &mut next[(index / width + steps) * width + (index % width).max(steps)];
                if candidate.mean >= MIN_COINCIDENCE_MEAN
                    && slot.is_none_or(|incumbent| get_size(&incumbent) < get_size(&candidate))
                {
                    *slot = Some(candidate);
                }
            }
        }
        next.truncate(next.iter().rposition(Option::is_some).map_or(0, |last| last + 1));
        best = next;
    }
    best.into_iter().flatten().filter(|candidate| candidate.mean <= MAX_COINCIDENCE_MEAN).collect()
}

/// Calls `visit` with the tail probability of each count of coinciding rows, down to
/// `min_probability`, and with the resulting increase of the score.
fn for_each_coincidence(score: &ScoreModel, min_probability: f64, mut visit: impl FnMut(f64, f64)) {
    for Coincidence { mean, max_count, pair_size, row_size } in select_coincidences(score) {
        let pair = score.pair_weight * pair_size.higher_order;
        let row = score.compute_net_row_weight() * row_size.higher_order;
        // The count is modeled as binomial, since the smallest set bounds it.
        let max_count = max_count as f64;
        let odds = mean / (max_count - mean);
        let mut count = 0.0;
        let mut probability = (1.0 + odds).powi(-max_count as i32);
        while count < max_count && (count < mean || probability >= min_probability) {
            let get_ratio = |count: f64| odds * (max_count - count) / (count + 1.0);
            probability *= get_ratio(count);
            count += 1.0;
            if count > mean {
                let excess = count - mean;
                let increase = pair * (excess * excess - count) + row * excess;
                visit(probability / (1.0 - get_ratio(count)), increase);
            }
        }
    }
}

/// The p-values at which the curve is checked; the last is the minimum. A fixed grid gives similar
/// data the same minimum, so that stronger effects tie instead of being ranked by noise.
const PVALUE_GRID: [f64; 11] =
    [0.03, 0.01, 3e-3, 1e-3, 2e-4, 1e-5, 1e-7, 1e-9, 1e-11, 1e-13, 1e-15];
/// A p-value requires `MIN_EFFECTIVE_ROWS - ROWS_PER_LOG_UNIT * ln(p)` effective rows.
const ROWS_PER_LOG_UNIT: f64 = 2.5;
const MIN_EFFECTIVE_ROWS: f64 = 4.0;
/// A chi-square with df = 1 has skewness 2.83. Much more indicates rare jumps, which no curve fits.
const MAX_SKEWNESS: f64 = 3.3;
/// The minimum p-value is this multiple of the probability of any event that the curve misses.
const SAFETY_FACTOR: f64 = 2.0;

/// Many independent small jumps of the score, in units of its standard deviation.
struct JumpMoments {
    /// The mean sums of the jumps' powers 2, 4 and 8.
    powers: [f64; 3],
    max_jump: f64,
}

impl JumpMoments {
    /// From `count` products of the `factors`, each a mean with the norms of a deviation from it.
    fn from_factors(
        factors: impl Iterator<Item = (DoubleDouble, PowerMeans)>,
        weight: f64,
        count: f64,
    ) -> Self {
        let mut squares = [ProductExpansion::IDENTITY; 3];
        let mut max_jump = ProductExpansion::IDENTITY;
        for (mean, norms) in factors {
            max_jump = max_jump.multiply_factor(mean, norms[3]);
            // The product's terms are uncorrelated, so their squared norms add approximately.
            for ((square, norm), order) in squares.iter_mut().zip(norms).zip([2.0, 4.0, 8.0]) {
                let mean = mean.to_f64().abs();
                let norm_squared = norm * norm;
                let magnitude = mean * mean + norm_squared + (order - 2.0) * norms[0] * norms[0];
                let magnitude = magnitude.min((mean + norm).powi(2));
                *square = square.multiply_bounded_factor(mean * mean, norm_squared, magnitude);
            }
        }
        let sum_power = |k: usize| count * (weight * weight * squares[k].higher_order).powi(1 << k);
        Self { powers: [0, 1, 2].map(sum_power), max_jump: weight * max_jump.higher_order }
    }

    /// The increase of the score's square root per unit of -ln p. A jump of size J adds sqrt(J),
    /// and costs 1.5 units as in Bernstein's inequality, or more if such jumps are rare. That cost
    /// is divided among the jump's `rows`, since each of them can take part in further jumps.
    fn compute_bernstein_scale(&self, rows: f64) -> f64 {
        let Self { powers: [.., eighths], max_jump } = *self;
        let rarity = (max_jump.powi(8) / eighths).ln();
        let common = max_jump.min(((1.5 * rows).exp() * eighths).powf(0.125));
        (common.sqrt() / 1.5).max(max_jump.sqrt() / (rarity / rows).max(1.5))
    }

    /// The jumps' contribution to the cumulant generating function at `tilt`, beyond the three
    /// fitted moments. That is about the logarithm of the factor by which the curve's p-value is
    /// too low.
    fn compute_remainder(&self, tilt: f64, neg_log_p: f64) -> f64 {
        let [_, fourths, eighths] = self.powers;
        // A jump beyond the quantile has no further effect.
        let typical =
            neg_log_p.min(tilt * (eighths / fourths.max(f64::MIN_POSITIVE)).sqrt().sqrt());
        let series = (5..=12).rev().fold(1.0, |sum, order| 1.0 + sum * typical / f64::from(order));
        fourths * tilt.powi(4) / 24.0 * series
    }
}

/// A score with its standard deviation and fitted curve.
pub(super) struct ValidityCheck<'s> {
    score: &'s ScoreModel,
    curve: &'s NullCurve,
    sd: f64,
    /// The jumps due to single rows, and to single pairs.
    jumps: [JumpMoments; 2],
    /// The expected overlap of the dominant rows of two matrices. Uses the two smallest
    /// participation ratios only: a product of many moderate ratios would look like an outlier.
    effective_rows: f64,
}

impl<'s> ValidityCheck<'s> {
    pub fn new(score: &'s ScoreModel, curve: &'s NullCurve, sd: f64) -> Self {
        let n = score.n as f64;
        let matrices = score.matrices.iter();
        let stats = matrices.clone().map(|matrix| &matrix.summary.concentration);
        let mut ratios: Vec<_> = stats.map(|stats| stats.participation_ratio).collect();
        ratios.sort_by(f64::total_cmp);
        let effective_rows = n * ratios[0] * ratios[1];
        let rows =
            matrices.clone().map(|matrix| (matrix.row_mean, matrix.summary.concentration.rows));
        let pairs = matrices.map(|matrix| (matrix.pair_mean, matrix.summary.concentration.pairs));
        let jumps = [
            JumpMoments::from_factors(rows, score.compute_net_row_weight() / sd, n),
            JumpMoments::from_factors(pairs, 2.0 * score.pair_weight / sd, n * (n - 1.0) / 2.0),
        ];
        Self { score, curve, sd, jumps, effective_rows }
    }

    /// Whether the score takes so few values that a smooth curve would misjudge its ties.
    fn is_lattice(&self) -> bool {
        let summaries = self.score.matrices.iter().map(|matrix| &matrix.summary);
        let varying = summaries.filter(|summary| summary.squares > 0.0);
        // The free cells of a table of counts, each of which changes in integer steps.
        let mut cells = 1.0;
        let mut margins = 1.0;
        let mut has_few_values = true;
        for summary in varying {
            let level_count = summary.concentration.level_count.map_or(1e3, |count| count as f64);
            cells *= level_count;
            margins = margins + level_count - 1.0;
            // Pearson's inequality is an equality for two values.
            let [second, fourth, ..] = summary.concentration.pairs;
            let skewness = summary.cubes / (summary.squares * second);
            has_few_values &=
                level_count <= 4.0 || skewness * skewness + 1.0 > 0.8 * (fourth / second).powi(4);
        }
        let [squares, fourths, _] = self.jumps[1].powers;
        // Several cells smooth each other. Few-valued entries make the score a count of pairs.
        self.effective_rows < 4096.0 / (cells - margins).powi(3)
            || (has_few_values && fourths > squares / 100.0)
    }

    /// The maximum of [`JumpMoments::compute_remainder`] at `neg_log_p` = -ln p.
    fn get_tolerance(&self, neg_log_p: f64) -> f64 {
        // Products of three or more matrices have jumps of all sizes, which smooth the center.
        let is_multiway = self.score.matrices.len() > 2;
        if is_multiway && neg_log_p < 5.0 { 0.3 } else { neg_log_p * neg_log_p / 400.0 }
    }

    /// The minimum p-value for which the curve is valid, or 0 if that is at most `pvalue`.
    pub fn find_min_pvalue(&self, pvalue: f64) -> f64 {
        if self.is_lattice() || self.curve.skewness > MAX_SKEWNESS {
            return f64::INFINITY;
        }
        let required_index =
            PVALUE_GRID.iter().position(|&p| p <= pvalue).unwrap_or(PVALUE_GRID.len());
        let mut valid_points: Vec<TailPoint> = Vec::new();
        for &grid_pvalue in PVALUE_GRID.iter().take(required_index + 1) {
            let point = self.curve.find_quantile(grid_pvalue, valid_points.last());
            let neg_log_p = -grid_pvalue.ln();
            let remainders =
                self.jumps.iter().map(|jumps| jumps.compute_remainder(point.tilt, neg_log_p));
            let remainder: f64 = remainders.sum();
            let min_rows = MIN_EFFECTIVE_ROWS + ROWS_PER_LOG_UNIT * neg_log_p;
            if !(min_rows <= self.effective_rows && remainder <= self.get_tolerance(neg_log_p)) {
                break;
            }
            valid_points.push(point);
        }
        let Some(last_point) = valid_points.last() else { return f64::INFINITY };
        // The curve is invalid below the probability of any event that alone exceeds its quantile.
        let mut max_missed = 0.0;
        let min_probability = last_point.probability / SAFETY_FACTOR;
        for_each_coincidence(self.score, min_probability, |probability, increase| {
            let x = increase / self.sd;
            let is_candidate = x > valid_points[0].x && probability > max_missed;
            if is_candidate && probability > extrapolate_tail(&valid_points, x) {
                max_missed = probability;
            }
        });
        let min_pvalue = SAFETY_FACTOR * max_missed;
        match PVALUE_GRID[..valid_points.len()].iter().rposition(|&p| p >= min_pvalue) {
            None => f64::INFINITY,
            Some(last) if last == required_index => 0.0,
            Some(last) => PVALUE_GRID[last],
        }
    }

    /// An upper bound on the p-value of the standardized score `x`, without the curve. It has the
    /// form of Bernstein's inequality for a sum in a Hilbert space: at L = -ln p, the score is at
    /// most sqrt(2 L) + (sqrt(2 w L) + b L)^2, where b is [`JumpMoments::compute_bernstein_scale`]
    /// and no weight w of a chi-square exceeds 1 / sqrt(2).
    pub fn compute_pvalue_bound(&self, x: f64) -> f64 {
        let [rows, pairs] = &self.jumps;
        let scale = rows.compute_bernstein_scale(1.0).max(pairs.compute_bernstein_scale(2.0));
        let coefficient = 2f64.sqrt().sqrt();
        // The root of L at which the square alone is y; the first term there is an overestimate.
        let solve_root = |y: f64| {
            2.0 * y.sqrt() / (coefficient + (coefficient.powi(2) + 4.0 * scale * y.sqrt()).sqrt())
        };
        let neg_log_p = solve_root((x - 2f64.sqrt() * solve_root(x.max(0.0))).max(0.0)).powi(2);
        PVALUE_GRID.into_iter().rfind(|grid_pvalue| -grid_pvalue.ln() <= neg_log_p).unwrap_or(1.0)
    }
}

/// The curve's tail probability at `x`, which must exceed the first of `points`.
fn extrapolate_tail(points: &[TailPoint], x: f64) -> f64 {
    let before = points[points.partition_point(|point| point.x < x) - 1];
    before.probability * (before.tilt * (before.x - x)).exp()
}
