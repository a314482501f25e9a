//! Sums over all pairwise distances of one column, in linear time after sorting.

use super::dynamic_range::ExponentHistogram;
use super::matrix::Matrix;
use crate::error::Result;
use crate::numeric::{DoubleDouble, ScaleFactor, get_exponent, sum_compensated, two_sum};
use crate::runtime::ExecutionContext;
use crate::sort::argsort;

pub(crate) struct SortedValues {
    /// The rows in ascending order of value.
    pub order: Vec<u32>,
    /// Their values, in the matrix's unit.
    pub values: Vec<f64>,
}

impl SortedValues {
    /// Returns `None` unless the entries of `matrix` are the absolute differences of one column.
    pub fn from_matrix(ctx: &ExecutionContext, matrix: &Matrix) -> Result<Option<Self>> {
        let Some((values, [a, b, c])) = matrix.as_univariate() else { return Ok(None) };
        let order = argsort(ctx, values)?;
        ctx.check_cancelled()?;
        let values = order.iter().map(|&row| values[row as usize] * a * b * c).collect();
        Ok(Some(Self { order, values }))
    }

    /// Yields each value as a run of length 1.
    pub fn iter_runs(&self) -> impl DoubleEndedIterator<Item = (f64, usize)> + Clone {
        self.values.iter().map(|&value| (value, 1))
    }

    /// Returns each row's sum of distances, in row order.
    pub fn compute_row_sums(&self) -> Vec<f64> {
        let mut sums = vec![0.0; self.order.len()];
        let ascending = self.order.iter().zip(compute_distance_sums(&self.values, |_| 1));
        ascending.for_each(|(&row, sum)| sums[row as usize] = sum);
        sums
    }
}

/// Returns a row's sum of distances for each of the ascending `values`, of which the k-th occurs
/// `get_count(k)` times. The gap between consecutive values counts once per row on its far side.
pub(crate) fn compute_distance_sums(
    values: &[f64],
    get_count: impl Fn(usize) -> usize,
) -> Vec<f64> {
    let mut sums = vec![0.0; values.len()];
    for is_descending in [false, true] {
        let get_index = |step: usize| if is_descending { values.len() - 1 - step } else { step };
        let mut row_count = 0;
        let (mut sum, mut compensation) = (0.0, 0.0);
        for (previous, k) in (1..values.len()).map(|step| (get_index(step - 1), get_index(step))) {
            row_count += get_count(previous);
            let (next, error) =
                two_sum(sum, (values[k] - values[previous]).abs() * row_count as f64);
            (sum, compensation) = (next, compensation + error);
            sums[k] += sum + compensation;
        }
    }
    sums
}

/// A column folded at its median. With h the absolute deviation from the median,
/// |x - x'| = h + h' - 2 k, where k is min(h, h') on the same side and 0 across. Centering removes
/// h + h', and k is never negative, so neither an offset nor an outlier causes cancellation.
///
/// Ranks list the lower side by descending h, and then the upper side by descending h.
pub(crate) struct MedianDeviations {
    /// The number of rows on the lower side.
    pub lower_count: usize,
    pub rank_of_row: Vec<u32>,
    /// h, by rank.
    pub deviations: Vec<f64>,
    /// The sum of k over the other rows, by rank.
    pub row_sums: Vec<f64>,
    /// The sums of k and of k^2 over all ordered pairs.
    pub total: DoubleDouble,
    pub square_sum: DoubleDouble,
    /// The sum of the squares of `row_sums`.
    pub row_sum_squares: DoubleDouble,
    pub deviation_sum: f64,
}

impl MedianDeviations {
    pub fn new(SortedValues { mut order, mut values }: SortedValues) -> Self {
        let n = values.len();
        let median = values[n / 2];
        values.iter_mut().for_each(|value| *value = (*value - median).abs());
        values[n / 2..].reverse();
        order[n / 2..].reverse();
        let mut rank_of_row = vec![0; n];
        order.iter().zip(0..).for_each(|(&row, rank)| rank_of_row[row as usize] = rank);

        let mut row_sums = vec![0.0; n];
        let mut square_sum = DoubleDouble::default();
        for side in [0..n / 2, n / 2..n] {
            let deviations = &values[side.clone()];
            let (mut suffix_sum, mut compensation) = (0.0, 0.0);
            for (rank, (&h, sum)) in deviations.iter().zip(&mut row_sums[side]).enumerate().rev() {
                *sum = rank as f64 * h + compensation + suffix_sum;
                let (next, error) = two_sum(suffix_sum, h);
                (suffix_sum, compensation) = (next, compensation + error);
            }
            let squares = deviations.iter().enumerate().map(|(rank, h)| 2.0 * rank as f64 * h * h);
            square_sum += sum_compensated(squares);
        }
        Self {
            lower_count: n / 2,
            rank_of_row,
            total: sum_compensated(row_sums.iter().copied()),
            square_sum,
            row_sum_squares: sum_compensated(row_sums.iter().map(|sum| sum * sum)),
            deviation_sum: sum_compensated(values.iter().copied()).to_f64(),
            deviations: values,
            row_sums,
        }
    }
}

/// For a matrix `a[i] + a[j] + U[i,j]`: the sum of a, the norm of a minus its mean, and the norm of U.
#[derive(Clone, Copy)]
pub(crate) struct CenteredNorms {
    pub row_effect_sum: f64,
    pub row_effect_norm: f64,
    pub norm: f64,
}

impl CenteredNorms {
    /// For the distances among `row_count` rows, given as ascending `runs` of a value and its count.
    /// Uses h and k of [`MedianDeviations`], so that offsets and outliers cause no cancellation.
    pub fn from_runs(
        row_count: usize,
        runs: impl DoubleEndedIterator<Item = (f64, usize)> + Clone,
    ) -> Self {
        let n = row_count as f64;
        let mut cumulative_count = 0;
        let contains_median = |&(_, count): &(f64, usize)| {
            cumulative_count += count;
            cumulative_count > row_count / 2
        };
        let median = runs.clone().find(contains_median).map_or(0.0, |run| run.0);
        let lower =
            sum_one_side(n, runs.clone().rev().map(|(value, count)| (median - value, count)));
        let upper = sum_one_side(n, runs.map(|(value, count)| (value - median, count)));
        let [deviations, total, squares, row_squares, distances, distance_squares] =
            std::array::from_fn(|k| lower[k] + upper[k]);
        let centered =
            squares - 2.0 * row_squares / (n - 2.0) + total * total / (n - 1.0) / (n - 2.0);
        let row_sum_norm = (distance_squares - distances * distances / n).max(0.0).sqrt();
        Self {
            row_effect_sum: (distances + n * deviations) / (2.0 * (n - 1.0)),
            row_effect_norm: if row_count > 2 { row_sum_norm / (n - 2.0) } else { 0.0 },
            // Below this threshold, the sum of squares is the rounding error of a zero U.
            norm: if centered > n * f64::EPSILON * squares { 2.0 * centered.sqrt() } else { 0.0 },
        }
    }
}

/// Over the ascending `runs` with h > 0, returns the sums of: h; k; k^2; the squared row sums of k;
/// each row's sum of distances minus the median's; and the squares of those.
fn sum_one_side(n: f64, runs: impl Iterator<Item = (f64, usize)> + Clone) -> [f64; 6] {
    let side = runs.filter(|run| run.0 > 0.0);
    let mut remaining = side.clone().map(|run| run.1).sum::<usize>() as f64;
    let mut sums = [0.0; 6];
    side.map(|(h, count)| (h, count as f64)).for_each(|(h, count)| {
        let row_sum = (remaining - 1.0) * h + sums[0];
        let distances = (n - 2.0) * h - 2.0 * row_sum;
        let squares = (2.0 * remaining - count - 1.0) * h * h;
        let terms = [h, row_sum, squares, row_sum * row_sum, distances, distances * distances];
        (0..6).for_each(|k| sums[k] += count * terms[k]);
        remaining -= count;
    });
    sums
}

/// A sorted column that omits the rows with its fill value: zero, or the median if no row is zero.
/// Values are in the unit of a [`Matrix`] of the column's distances, so that their sums agree.
pub(crate) struct SparseColumn {
    pub n: usize,
    /// The stored rows in ascending order of value, and their values.
    pub rows: Vec<u32>,
    pub values: Vec<f64>,
    /// The number of stored rows that precede the fill value.
    pub lower_count: usize,
    pub fill_value: f64,
    /// Converts a value to the data's units.
    pub unit: ScaleFactor,
}

impl SparseColumn {
    /// Takes the `rows` and ascending `values` of the non-zero entries among `n` rows.
    pub fn new(n: usize, mut rows: Vec<u32>, mut values: Vec<f64>) -> Self {
        let mut lower_count = values.partition_point(|&value| value < 0.0);
        let mut fill_value = 0.0;
        if rows.len() == n && n > 0 {
            lower_count = n / 2;
            rows.remove(lower_count);
            fill_value = values.remove(lower_count);
        }
        let min = values.first().map_or(fill_value, |first| first.min(fill_value));
        let max = values.last().map_or(fill_value, |last| last.max(fill_value));
        if min == max {
            let unit = ScaleFactor::ONE;
            return Self { n, rows: vec![], values: vec![], lower_count: 0, fill_value: 0.0, unit };
        }
        // Scale before subtracting, since `max - min` could overflow.
        let max_exponent = get_exponent(max.max(-min));
        let scale = ScaleFactor::from_exponent(-max_exponent);
        let exponent = max_exponent + get_exponent(scale.scale_value(max) - scale.scale_value(min));
        let unit = ScaleFactor::from_exponent(exponent);
        let [a, b, c] = ScaleFactor::from_exponent(-exponent).split_factors();
        values.iter_mut().chain([&mut fill_value]).for_each(|value| *value = *value * a * b * c);
        Self { n, rows, values, lower_count, fill_value, unit }
    }

    /// Yields ascending values, each with a row count. A value may be repeated.
    pub fn iter_runs(&self) -> impl DoubleEndedIterator<Item = (f64, usize)> + Clone {
        let (lower, upper) = self.values.split_at(self.lower_count);
        let to_run = |&value: &f64| (value, 1);
        let fill_run = (self.fill_value, self.n - self.rows.len());
        lower.iter().map(to_run).chain([fill_run]).chain(upper.iter().map(to_run))
    }

    /// Equivalent to [`Matrix::compute_typical_to_max_ratio`].
    pub fn compute_typical_to_max_ratio(&self) -> f64 {
        let find_index = |probe: u32| self.rows.iter().position(|&row| row == probe);
        let probes = ExponentHistogram::select_probes(self.n)
            .map(|probe| find_index(probe).map_or(self.fill_value, |index| self.values[index]));
        let mut histogram = ExponentHistogram::EMPTY;
        self.iter_runs().for_each(|(value, count)| {
            histogram.add_distances(probes.map(|probe| 2.0 * (value - probe).abs()), count as u32)
        });
        histogram.compute_ratio()
    }
}
