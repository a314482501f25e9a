//! The sums and eigenvalues of one matrix that the approximation needs, in O(n) memory.

use ndarray::{Array1, Array2};

use super::concentration::*;
use super::sorted_column::{SortedColumn, ValueRun};
use super::subspace::*;
use super::u_centered::{LINEAR_LANE, RitzProjection, UCenteredOperator};
use crate::error::{Result, reject_argument};
use crate::numeric::{UNIT_ROUNDOFF, sum_compensated};
use crate::pairwise::{Matrix, UCentering, compute_distance_sums};
use crate::runtime::ExecutionContext;
use crate::simd::{LANES, LaneArray};
use crate::sort::argsort;

/// Up to this many rows, all are used in the subspace iteration.
const MAX_UNSAMPLED_ROWS: usize = 256;
/// Eighth powers of entries much smaller than this underflow.
const MIN_ENTRY_MAGNITUDE: f64 = 1e-35;
/// The groups' eigenvalues take cubic time, and cannot be interrupted.
const MAX_GROUPS: usize = 500;
/// The lane that holds l in the last multiplication of `from_runs`. The others hold the subspace.
const RUN_LINEAR_LANE: usize = LANES - 1;

/// Sums of the diagonal that makes U the doubly centered matrix: M[i,i] minus twice the row effect.
#[derive(Clone, Default)]
pub(super) struct DiagonalSums {
    pub sum: f64,
    pub squares: f64,
}

impl DiagonalSums {
    pub fn compute_centered_squares(&self, row_count: f64) -> f64 {
        (self.squares - self.sum * self.sum / row_count).max(0.0)
    }
}

/// Sums over distinct i, j, k of a U-centered matrix U and a centered vector l.
#[derive(Clone, Default)]
pub(crate) struct MatrixSummary {
    /// U[i,j]^2 and U[i,j]^3.
    pub(super) squares: f64,
    pub(super) cubes: f64,
    /// U[i,j] U[j,k] U[k,i]: exact up to sixteen rows, and estimated beyond.
    pub(super) triangles: f64,
    /// l[i]^2 and l[i]^3.
    pub(super) linear_squares: f64,
    pub(super) linear_cubes: f64,
    /// U[i,j]^2 l[i].
    pub(super) squares_by_linear: f64,
    /// l[i] U[i,j] l[j].
    pub(super) bilinear: f64,
    pub(super) eigenvalues: Vec<f64>,
    pub(super) diagonal: DiagonalSums,
    pub(super) concentration: Concentration,
    /// Whether U is too small, absolutely or relative to the row effects, to be accurate.
    pub(super) is_below_noise_floor: bool,
}

/// `count` evenly spaced rows of `ranked`, starting `shift` steps from either end.
fn sample_ranks(ranked: &[u32], count: usize, shift: f64) -> Vec<u32> {
    let step = (ranked.len() - 1) as f64 / (count as f64 - 1.0 + 2.0 * shift);
    (0..count).map(|k| ranked[((k as f64 + shift) * step).round() as usize]).collect()
}

/// Up to `max_count` evenly spaced items of `count`, including the first and the last.
fn sample_runs(count: usize, max_count: usize, item: impl Fn(usize) -> u32) -> Vec<u32> {
    let steps = (max_count.min(count) - 1).max(1) as f64;
    let get_index = |k: usize| ((k * (count - 1)) as f64 / steps).round() as usize;
    (0..max_count.min(count)).map(|k| item(get_index(k))).collect()
}

/// Zeroes the diagonal entries in the `columns` of the `selected` rows.
fn zero_diagonal(mut columns: Vec<LaneArray>, selected: &[u32]) -> Vec<LaneArray> {
    for lane in 0..LANES {
        columns[selected[lane.min(selected.len() - 1)] as usize][lane] = 0.0;
    }
    columns
}

/// Values for runs of equal rows. Run k has `counts[k]` rows.
struct RowRuns<'a> {
    counts: &'a [usize],
    linear: &'a [f64],
    diagonal: &'a [f64],
    /// What was subtracted from entries with a relative error of `rounding`; empty if U is exact.
    row_effects: &'a [f64],
    rounding: f64,
    level_count: Option<usize>,
}

impl MatrixSummary {
    /// Summarizes `scale` times U. `read_entries` returns U among up to sixteen runs.
    fn new(
        ctx: &ExecutionContext,
        projection: RitzProjection,
        runs: RowRuns,
        scale: f64,
        read_entries: impl Fn(&[u32]) -> Result<Vec<LaneArray>>,
    ) -> Result<Self> {
        let RitzProjection { sums, bilinear, eigenvalues, triangles } = projection;
        let RowRuns { counts, linear, diagonal, row_effects, rounding, level_count } = runs;
        let sum_rows = |values: &[f64], term: &dyn Fn(usize, f64) -> f64| {
            let terms = values.iter().enumerate().map(|(k, &x)| counts[k] as f64 * term(k, x));
            sum_compensated(terms).to_f64()
        };
        let n = sum_rows(linear, &|_, _| 1.0);
        let squares = sum_rows(&sums.row_squares, &|_, x| x);
        let effect_squares = 4.0 * n * sum_rows(row_effects, &|_, x| x * x);
        let concentration =
            Concentration::new(ctx, &sums, counts, scale, linear, level_count, read_entries)?;
        Ok(Self {
            squares: scale.powi(2) * squares,
            cubes: scale.powi(3) * sums.cubes,
            triangles: scale.powi(3) * triangles,
            linear_squares: sum_rows(linear, &|_, l| l.powi(2)),
            linear_cubes: sum_rows(linear, &|_, l| l.powi(3)),
            squares_by_linear: scale.powi(2) * sum_rows(linear, &|k, l| sums.row_squares[k] * l),
            bilinear: scale * bilinear,
            eigenvalues: eigenvalues.iter().map(|value| scale * value).collect(),
            diagonal: DiagonalSums {
                sum: scale * sum_rows(diagonal, &|_, x| x),
                squares: sum_rows(diagonal, &|_, x| (scale * x).powi(2)),
            },
            concentration,
            is_below_noise_floor: squares
                < effect_squares * (1e3 * (rounding + UNIT_ROUNDOFF)).powi(2)
                || (sums.max_abs < MIN_ENTRY_MAGNITUDE && row_effects.iter().any(|&x| x != 0.0)),
        })
    }

    /// Summarizes `scale` times the U of `matrix`, with `linear` minus its mean as l.
    pub fn from_matrix(
        ctx: &ExecutionContext,
        matrix: &Matrix,
        centering: &UCentering,
        scale: f64,
        linear: &[f64],
    ) -> Result<Self> {
        let n = matrix.n();
        let all_rows = &matrix.source.row_indices;
        let row_effects = &centering.row_effects;
        let _vectors = ctx.reserve_bytes(10 * n * size_of::<LaneArray>())?;
        let u = UCenteredOperator::new(ctx, matrix, centering)?;
        let mean = linear.iter().sum::<f64>() / n as f64;
        let linear: Vec<f64> = linear.iter().map(|l| l - mean).collect();
        // Selecting rows by their row effects makes the result independent of the row order.
        let ranked = argsort(ctx, row_effects)?;
        let selected = sample_ranks(&ranked, LANES.min(n), 0.0);
        let columns = u.read_entries(ctx, &selected, all_rows)?;
        let products = compute_inner_products(ctx, &columns, &columns)?;
        let squared_length = (0..LANES).map(|k| products[k][k]).sum::<f64>() / n as f64;
        let level_count = count_run_levels(columns.iter().map(|row| (row, 1)), squared_length);

        let mut diagonal = matrix.compute_diagonal();
        diagonal.iter_mut().zip(row_effects).for_each(|(entry, effect)| *entry -= 2.0 * effect);
        let low_rank = if n > LANES {
            RitzProjection::from_low_rank(ctx, &u, &columns, products, &diagonal, &linear)?
        } else {
            None
        };
        let projection = if let Some(projection) = low_rank {
            projection
        } else {
            let others = sample_ranks(&ranked, LINEAR_LANE, 0.6);
            let probes = zero_diagonal(u.read_entries(ctx, &others, all_rows)?, &others);
            // The extreme ranks are the atypical rows, so all of them are sampled.
            let is_extreme = |k: usize| k.min(n - 1 - k) < MAX_UNSAMPLED_ROWS / 2;
            let ranks = (0..n).filter(|&k| k.is_multiple_of(3) || is_extreme(k));
            let mut sampled: Vec<u32> = ranks.map(|k| ranked[k]).collect();
            sampled.sort_unstable();
            let columns = zero_diagonal(columns, &selected);
            RitzProjection::from_subspace_iteration(ctx, &u, columns, &sampled, probes, &linear)?
        };

        let runs = RowRuns {
            counts: &vec![1; n],
            linear: &linear,
            diagonal: &diagonal,
            row_effects,
            rounding: matrix.relative_error,
            level_count,
        };
        Self::new(ctx, projection, runs, scale, |rows| u.read_entries(ctx, rows, rows))
    }

    /// Summarizes the distances among `runs` of ascending values with their row counts, in time
    /// linear in their number. l is the centered row effects. Also returns the sum of all
    /// distances.
    pub fn from_runs(
        ctx: &ExecutionContext,
        runs: impl Iterator<Item = (f64, usize)>,
    ) -> Result<(Self, f64)> {
        let mut values = Vec::new();
        let mut counts = Vec::<usize>::new();
        for (value, rows) in runs {
            if values.last() != Some(&value) {
                values.push(value);
                counts.push(0);
            }
            counts[values.len() - 1] += rows;
        }
        let _vectors = ctx.reserve_bytes(4 * values.len() * size_of::<LaneArray>())?;
        let run_count = values.len();
        let sum_over_rows = |term: &dyn Fn(usize) -> f64| {
            sum_compensated((0..run_count).map(|run| counts[run] as f64 * term(run))).to_f64()
        };
        let ascending = RunRanking::new((0..run_count as u32).collect(), &counts);
        let n = ascending.count_rows() as f64;
        let median = values[ascending.get_run(ascending.count_rows() / 2) as usize];
        let row_sums = compute_distance_sums(&values, |run: usize| counts[run]);
        let total = sum_over_rows(&|run| row_sums[run]);
        let row_effects: Vec<f64> =
            row_sums.iter().map(|&sum| UCentering::compute_row_effect(sum, total, n)).collect();
        let mean = sum_over_rows(&|run| row_effects[run]) / n;
        let linear: Vec<f64> = row_effects.iter().map(|effect| effect - mean).collect();
        let create_run = |k| ValueRun::new(k, counts[k], values[k] - median, row_effects[k]);
        let u = SortedColumn((0..run_count).map(create_run).collect());
        let get_entries = |selected: &[u32], run: usize| -> LaneArray {
            std::array::from_fn(|lane| {
                selected.get(lane).map_or(0.0, |&other| u.get_entry(other as usize, run))
            })
        };

        let ranked = RunRanking::new(argsort(ctx, &row_effects)?, &counts);
        let selected = sample_runs(ranked.count_rows(), LANES, |rank| ranked.get_run(rank));
        let mut vectors: Vec<LaneArray> =
            (0..run_count).map(|run| get_entries(&selected, run)).collect();
        let length = sum_over_rows(&|run| vectors[run].iter().map(|entry| entry * entry).sum()) / n;
        let level_count = count_run_levels(vectors.iter().zip(counts.iter().copied()), length);

        // One step of subspace iteration on evenly spaced columns of U.
        let selected = sample_runs(run_count, RUN_LINEAR_LANE, |run| run as u32);
        for (run, vector) in vectors.iter_mut().enumerate() {
            let root = (counts[run] as f64).sqrt();
            *vector = get_entries(&selected, run).map(|entry| entry * root);
        }
        orthonormalize_vectors(ctx, &mut vectors)?;
        vectors = u.multiply_vectors(ctx, &vectors)?;
        let rank = orthonormalize_vectors(ctx, &mut vectors)?;
        (0..run_count).for_each(|run| {
            vectors[run][RUN_LINEAR_LANE] = linear[run] * (counts[run] as f64).sqrt()
        });
        let bilinears = compute_inner_products(ctx, &vectors, &u.multiply_vectors(ctx, &vectors)?)?;

        let projection = RitzProjection {
            sums: u.compute_power_sums(ctx)?,
            bilinear: bilinears[RUN_LINEAR_LANE][RUN_LINEAR_LANE],
            eigenvalues: compute_eigenvalues(&extract_submatrix(&bilinears, rank)),
            triangles: u.compute_cube_trace(),
        };
        let diagonal: Vec<f64> = row_effects.iter().map(|effect| -2.0 * effect).collect();
        let runs = RowRuns {
            counts: &counts,
            linear: &linear,
            diagonal: &diagonal,
            row_effects: &row_effects,
            rounding: UNIT_ROUNDOFF,
            level_count,
        };
        let read_entries = |selected: &[u32]| {
            Ok(selected.iter().map(|&run| get_entries(selected, run as usize)).collect())
        };
        Ok((Self::new(ctx, projection, runs, 1.0, read_entries)?, total))
    }

    /// Summarizes the matrix with `weight(a, b)` between rows of groups a and b, whose sizes are
    /// `counts`. l is the centered row effects.
    pub fn from_groups(
        ctx: &ExecutionContext,
        counts: &[usize],
        weight: impl Fn(usize, usize) -> f64,
    ) -> Result<Self> {
        let k = counts.len();
        if k > MAX_GROUPS {
            let message =
                format!("\"approximate\" supports at most {MAX_GROUPS} groups, but there are {k}");
            return reject_argument("calibration", message);
        }
        let tabulate = |entry: &dyn Fn(usize, usize) -> f64| {
            Array2::from_shape_fn((k, k), |(a, b)| entry(a, b))
        };
        let sizes: Array1<f64> = counts.iter().map(|&size| size as f64).collect();
        let n = sizes.sum();
        let weights = tabulate(&weight);
        let row_sums = weights.dot(&sizes) - weights.diag();
        let total = row_sums.dot(&sizes);
        let row_effects = row_sums.mapv(|sum| UCentering::compute_row_effect(sum, total, n));
        let linear = &row_effects - row_effects.dot(&sizes) / n;
        let u = tabulate(&|a, b| weights[[a, b]] - row_effects[a] - row_effects[b]);
        let count_partners = |a: usize, b: usize| sizes[b] - f64::from(a == b);
        let sum_rows = |term: &dyn Fn(usize, usize) -> f64| -> Array1<f64> {
            (0..k).map(|a| (0..k).map(|b| count_partners(a, b) * term(a, b)).sum()).collect()
        };
        // On vectors that are constant within groups U acts as this; on the rest, as -U[a,a].
        let between =
            tabulate(&|a, b| u[[a, b]] * ((sizes[a] * sizes[b]).sqrt() - f64::from(a == b)));
        let eigenvalues = compute_eigenvalues(&between);
        let within: f64 = (0..k).map(|a| (sizes[a] - 1.0) * -u[[a, a]].powi(3)).sum();

        let sum_powers = |power: i32| sum_rows(&|a, b| u[[a, b]].powi(power));
        let row_squares = sum_powers(2).to_vec();
        let [cubes, fourths, eighths] = [3, 4, 8].map(|p| sum_powers(p).dot(&sizes));
        let max_abs = u.fold(0.0, |max_abs, entry| entry.abs().max(max_abs));
        let projection = RitzProjection {
            sums: EntryPowerSums { row_squares, cubes, fourths, eighths, max_abs },
            bilinear: sum_rows(&|a, b| u[[a, b]] * linear[b]).dot(&(&linear * &sizes)),
            triangles: eigenvalues.iter().map(|value| value.powi(3)).sum::<f64>() + within,
            eigenvalues,
        };
        let runs = RowRuns {
            counts,
            linear: &linear.to_vec(),
            // With the within-group entry on the diagonal too, the matrix has rank k - 1.
            diagonal: &u.diag().to_vec(),
            row_effects: &[],
            rounding: 0.0,
            level_count: count_common_levels(counts),
        };
        Self::new(ctx, projection, runs, 1.0, |groups| {
            let get_group = |index: usize| groups[index.min(groups.len() - 1)] as usize;
            let read_row = |a| std::array::from_fn(|b| u[[get_group(a), get_group(b)]]);
            Ok((0..groups.len()).map(read_row).collect())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::options::Options;
    use ndarray::Axis;

    #[test]
    fn run_summary_matches_dense_matrix() -> Result<()> {
        let runs: Vec<(f64, usize)> = (0..40)
            .map(|k| ((f64::from(k) / 40.0).powi(3), [1, 1, 3, 1, 25, 2][k as usize % 6]))
            .collect();
        let (summary, total) = Options::default()
            .run_with_context(|ctx| MatrixSummary::from_runs(ctx, runs.iter().copied()))?;

        let x: Vec<f64> = runs.iter().flat_map(|&(value, rows)| vec![value; rows]).collect();
        let size = x.len();
        let n = x.len() as f64;
        let d = Array2::from_shape_fn((size, size), |(i, j)| (x[i] - x[j]).abs());
        let a = (d.sum_axis(Axis(1)) - d.sum() / (2.0 * n - 2.0)) / (n - 2.0);
        let center = |(i, j): (usize, usize)| f64::from(i != j) * (d[[i, j]] - a[i] - a[j]);
        let u = Array2::from_shape_fn(d.dim(), center);
        let l = &a - a.sum() / n;
        let find_min = |values: &[f64]| values.iter().copied().fold(0.0, f64::min);
        for (actual, expected) in [
            (total, d.sum()),
            (summary.squares, u.pow2().sum()),
            (summary.cubes, u.powi(3).sum()),
            (summary.triangles, (u.dot(&u) * &u).sum()),
            (summary.linear_cubes, l.powi(3).sum()),
            (summary.squares_by_linear, u.pow2().dot(&l).sum()),
            (summary.bilinear, l.dot(&u.dot(&l))),
            (summary.concentration.pairs[3], u.abs().fold(0.0, |max, entry| entry.max(max))),
            (find_min(&summary.eigenvalues), find_min(&compute_eigenvalues(&u))),
        ] {
            assert!((actual / expected - 1.0).abs() < 1e-8, "{actual} != {expected}");
        }
        Ok(())
    }
}
