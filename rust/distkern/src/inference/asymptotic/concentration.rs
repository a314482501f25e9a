//! The concentration of a matrix on few rows and few pairs of rows.

use crate::error::Result;
use crate::runtime::ExecutionContext;
use crate::simd::{LANES, LaneArray};
use crate::sort::argsort;

/// With more distinct levels than this, the data are treated as continuous.
const MAX_LEVELS: usize = 24;
/// Rows are one level if their squared distance is below this fraction of a row's squared norm.
const LEVEL_TOLERANCE: f64 = 1e-2;

/// Sums of powers of U, over ordered pairs of distinct rows.
#[derive(Default)]
pub(super) struct EntryPowerSums {
    pub row_squares: Vec<f64>,
    pub cubes: f64,
    pub fourths: f64,
    pub eighths: f64,
    /// The maximum absolute entry.
    pub max_abs: f64,
}

/// The power means of order 2, 4 and 8, and the maximum absolute value.
pub(super) type PowerMeans = [f64; 4];

fn compute_power_means(power_sums: [f64; 3], max_abs: f64, count: f64) -> PowerMeans {
    let [squares, fourths, eighths] = power_sums.map(|sum| (sum / count).sqrt());
    [squares, fourths.sqrt(), eighths.sqrt().sqrt(), max_abs]
}

/// The `count` rows with the largest sums of squares.
#[derive(Clone)]
pub(super) struct LeverageGroup {
    pub count: usize,
    /// The root mean square of U among them, and their mean absolute l.
    pub pair_size: f64,
    pub row_size: f64,
}

#[derive(Clone, Default)]
pub(super) struct Concentration {
    /// The power means of U and of l.
    pub pairs: PowerMeans,
    pub rows: PowerMeans,
    /// The effective fraction of rows that contribute to U: 1 if all contribute equally.
    pub participation_ratio: f64,
    /// Groups whose sizes increase by factors of about sqrt(2).
    pub leverage_groups: Vec<LeverageGroup>,
    /// The number of common levels; `None` for continuous data.
    pub level_count: Option<usize>,
}

/// Run-length encoded rows in a given order, indexed by row rank.
pub(super) struct RunRanking {
    order: Vec<u32>,
    /// The cumulative row count at the end of each run.
    ends: Vec<usize>,
}

impl RunRanking {
    pub fn new(order: Vec<u32>, counts: &[usize]) -> Self {
        let accumulate = |total: &mut usize, &run: &u32| {
            *total += counts[run as usize];
            Some(*total)
        };
        Self { ends: order.iter().scan(0, accumulate).collect(), order }
    }

    pub fn count_rows(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    /// The run of the row that has this rank.
    pub fn get_run(&self, rank: usize) -> u32 {
        self.order[self.ends.partition_point(|&end| end <= rank)]
    }

    /// The sum of each run's `term` over the first `count` rows.
    fn sum_first_rows(&self, count: usize, term: impl Fn(usize) -> f64) -> f64 {
        let starts = [0].iter().chain(&self.ends).take_while(|&&start| start < count);
        let runs = starts.zip(&self.ends).zip(&self.order);
        runs.map(|((start, &end), &run)| (end.min(count) - start) as f64 * term(run as usize)).sum()
    }
}

impl Concentration {
    /// Index k of `sums` and `linear` stands for `counts[k]` equal rows. `read_entries` returns U
    /// divided by `scale` among up to sixteen indices.
    pub fn new(
        ctx: &ExecutionContext,
        sums: &EntryPowerSums,
        counts: &[usize],
        scale: f64,
        linear: &[f64],
        level_count: Option<usize>,
        read_entries: impl Fn(&[u32]) -> Result<Vec<LaneArray>>,
    ) -> Result<Self> {
        let with_count = |(run, &value): (usize, &f64)| (counts[run] as f64, value);
        let row_squares = sums.row_squares.iter().enumerate().map(with_count);
        let squares: f64 = row_squares.clone().map(|(count, row)| count * row).sum();
        let mut order = argsort(ctx, &sums.row_squares)?;
        order.reverse();
        let ranked = RunRanking::new(order, counts);
        let row_count = ranked.count_rows();
        let n = row_count as f64;
        let top_rows: Vec<u32> = (0..LANES.min(row_count)).map(|k| ranked.get_run(k)).collect();
        let top_entries = read_entries(&top_rows)?;
        let mut leverage_groups = Vec::new();
        let counts = (2..).map(|step| (f64::from(step) / 2.0).exp2().round() as usize);
        for count in counts.take_while(|&count| 4 * count <= row_count) {
            let size = count.min(LANES);
            let sample: LaneArray<u32> = std::array::from_fn(|k| ranked.get_run(k * count / LANES));
            let tile = if count <= LANES { &top_entries } else { &read_entries(&sample)? };
            let square_sum: f64 = (0..size).flat_map(|a| &tile[a][..a]).map(|u| u * u).sum();
            let row_size = ranked.sum_first_rows(count, |run| linear[run].abs()) / count as f64;
            let pair_size = scale.abs() * (2.0 * square_sum / (size * (size - 1)) as f64).sqrt();
            leverage_groups.push(LeverageGroup { count, pair_size, row_size });
        }
        let max_abs = linear.iter().fold(0.0, |max_abs, l| l.abs().max(max_abs));
        let row_powers =
            linear.iter().enumerate().map(with_count).fold([0.0; 3], |[a, b, c], (m, l)| {
                let square = l * l;
                [a + m * square, b + m * square * square, c + m * (square * square).powi(2)]
            });
        let squared_fractions: f64 =
            row_squares.map(|(count, row)| count * (row / squares).powi(2)).sum();
        let pair_powers = [squares, sums.fourths, sums.eighths];
        let pair_means = compute_power_means(pair_powers, sums.max_abs, n * (n - 1.0));
        Ok(Self {
            pairs: pair_means.map(|mean| mean * scale.abs()),
            rows: compute_power_means(row_powers, max_abs, n),
            participation_ratio: if squares > 0.0 { 1.0 / (n * squared_fractions) } else { 1.0 },
            leverage_groups,
            level_count,
        })
    }
}

/// The number of common levels among `runs` of equal rows, each given by some columns and its row
/// count. `squared_length` is a row's mean squared norm. Nearly equal rows are one level, since a
/// little noise does not smooth a lattice.
pub(super) fn count_run_levels<'r>(
    runs: impl Iterator<Item = (&'r LaneArray, usize)>,
    squared_length: f64,
) -> Option<usize> {
    let mut representatives = Vec::<&LaneArray>::new();
    let mut sizes = Vec::new();
    let tolerance = LEVEL_TOLERANCE * squared_length;
    for (row, count) in runs {
        let distance =
            |level: &LaneArray| level.iter().zip(row).map(|(a, b)| (a - b).powi(2)).sum::<f64>();
        let is_near = |level: &&LaneArray| {
            (level[0] - row[0]).powi(2) <= tolerance && distance(level) <= tolerance
        };
        match representatives.iter().position(is_near) {
            Some(level) => sizes[level] += count,
            None if representatives.len() == MAX_LEVELS => return None,
            None => {
                representatives.push(row);
                sizes.push(count);
            }
        }
    }
    count_common_levels(&sizes)
}

/// Levels with under 4% of the rows are excluded: they rarely fill the gaps in the lattice.
pub(super) fn count_common_levels(sizes: &[usize]) -> Option<usize> {
    let n: usize = sizes.iter().sum();
    let common = sizes.iter().filter(|&&size| 25 * size >= n).count();
    (sizes.len() <= MAX_LEVELS).then_some(common.max(2))
}
