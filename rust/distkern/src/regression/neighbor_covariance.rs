//! The covariance between one row's value of `u` and its neighbors' values of `v`.
//!
//! Noise is independent between rows, so this covariance of residuals measures regression error.
//! Neighbors are the nearest rows in all covariates, or the rows of one cell of a quantile grid on
//! a few covariates. Grids find errors that depend on 2 of 20 columns, which distances do not.

use super::covariates::Covariates;
use crate::error::Result;
use crate::linalg::vector::{compute_mean_square, find_maximum, sort_descending};
use crate::runtime::ExecutionContext;

/// All subsets of two, three or four columns are scanned if there are at most this many.
const MAX_SUBSETS: [usize; 3] = [1000, 300, 130];
/// The best subset is extended by one column at a time, up to this size.
const MAX_SUBSET_SIZE: usize = 6;
/// The finest grid has one cell for two to four rows, and at most 2 to this power.
const MAX_GRID_BITS: u32 = 18;
/// The logarithm of the effective number of resolutions at which a subset is tested.
const LOG_RESOLUTION_COUNT: f64 = 1.5;

#[derive(Clone, Default)]
pub(crate) struct NeighborCovariance {
    /// The covariates that define the neighbors.
    pub columns: Vec<usize>,
    pub covariance: f64,
    /// About -ln of the p-value for a positive covariance, after a Bonferroni correction.
    pub significance: f64,
}

/// Sums over a set of rows of 1, u, v, u^2, v^2 and u v.
#[derive(Clone, Copy, Default)]
struct Moments([f64; 6]);

impl Moments {
    fn new(u: f64, v: f64) -> Self {
        Self([1.0, u, v, u * u, v * v, u * v])
    }

    fn add(&mut self, other: &Self) {
        (0..6).for_each(|k| self.0[k] += other.0[k]);
    }
}

/// Sums over ordered pairs of rows (i, j).
#[derive(Clone, Copy, Default)]
struct PairSums {
    count: f64,
    /// The sum of u_i v_j, and its variance for independent rows.
    sum: f64,
    variance: f64,
}

impl PairSums {
    /// Adds, with `weight`, the pairs whose first row is in `a` and whose second is in `b`.
    fn add_pairs(&mut self, Moments(a): &Moments, Moments(b): &Moments, weight: f64) {
        self.count += weight * a[0] * b[0];
        self.sum += weight * a[1] * b[2];
        self.variance += weight * (a[3] * b[4] + a[5] * b[5]);
    }

    /// The Chernoff bound of a chi-square with `df` degrees of freedom and the same z-score.
    fn to_covariance(self, columns: &[usize], df: f64, log_test_count: f64) -> NeighborCovariance {
        let is_defined = self.count >= 1.0
            && self.sum > 0.0
            && self.variance > 1e-9 * self.sum.powi(2) / self.count;
        let excess = if is_defined { self.sum * (2.0 / (df * self.variance)).sqrt() } else { 0.0 };
        let significance = df * (excess - excess.ln_1p()) / 2.0 - log_test_count;
        NeighborCovariance {
            columns: columns.to_vec(),
            covariance: self.sum / self.count.max(1.0),
            significance,
        }
    }
}

/// Each row's moments, and sums that cancel the pairs of a row with itself.
fn compute_row_moments(u: &[f64], v: &[f64]) -> (Vec<Moments>, PairSums) {
    let moments: Vec<Moments> = u.iter().zip(v).map(|(&u, &v)| Moments::new(u, v)).collect();
    let mut sums = PairSums::default();
    moments.iter().for_each(|row| sums.add_pairs(row, row, -1.0));
    // Rounding in that cancellation must not pass for a small variance.
    sums.variance *= 1.0 - 1e-9;
    (moments, sums)
}

/// The covariance between tied rows and nearest neighbors in all covariates, beyond `expected`. It
/// is the most significant over the closest of those pairs, and over four times as many, and so on.
pub(crate) fn measure_nearest_neighbors(
    ctx: &ExecutionContext,
    covariates: &Covariates,
    u: &[f64],
    v: &[f64],
    expected: f64,
) -> Result<NeighborCovariance> {
    let (rows, mut sums) = compute_row_moments(u, v);
    let mut sites = vec![Moments::default(); covariates.tree.site_count()];
    for (index, site) in sites.iter_mut().enumerate() {
        covariates.tree.get_site_rows(index).iter().for_each(|&row| site.add(&rows[row as usize]));
        sums.add_pairs(site, site, 1.0);
    }
    let pairs = covariates.get_neighbors(ctx)?;
    let columns: Vec<usize> = (0..covariates.column_count()).collect();
    let mut df = sites.iter().filter(|site| site.0[0] > 1.0).count();
    let mut results = Vec::new();
    for bounds in [0, pairs.len() / 16, pairs.len() / 4, pairs.len()].windows(2) {
        for [a, b] in
            pairs[bounds[0]..bounds[1]].iter().map(|pair| pair.map(|site| &sites[site as usize]))
        {
            // Sites with replicates are their own neighborhoods.
            if a.0[0].min(b.0[0]) <= 2.0 {
                sums.add_pairs(a, b, 1.0);
                sums.add_pairs(b, a, 1.0);
                df += 1;
            }
        }
        // Pairs that hold no rare event have almost no sample variance.
        let variance =
            sums.variance.max(sums.count * compute_mean_square(u) * compute_mean_square(v));
        let excess = PairSums { sum: sums.sum - expected * sums.count, variance, ..sums };
        results.push(excess.to_covariance(&columns, df.max(1) as f64, 0.0));
    }
    Ok(results.swap_remove(find_maximum(results.iter().map(|result| result.significance)).0))
}

/// The covariance within grid cells for each subset of the covariates, most significant first.
pub(crate) fn scan_grids(
    ctx: &ExecutionContext,
    covariates: &Covariates,
    u: &[f64],
    v: &[f64],
) -> Result<Vec<NeighborCovariance>> {
    let (rows, self_pairs) = compute_row_moments(u, v);
    let mut scan = GridScan { covariates, rows, self_pairs, cells: Vec::new(), codes: Vec::new() };
    let column_count = covariates.column_count();
    let mut results: Vec<NeighborCovariance> = Vec::new();
    let mut subsets = vec![Vec::new()];
    let mut is_exhaustive = true;
    for size in 1..=MAX_SUBSET_SIZE.min(column_count) {
        let max_count =
            if size == 1 { usize::MAX } else { *MAX_SUBSETS.get(size - 2).unwrap_or(&0) };
        is_exhaustive &= subsets.len() * (column_count + 1 - size) / size <= max_count;
        if !is_exhaustive {
            // Only a best subset of the previous size is extended.
            subsets.retain(|subset| *subset == results[0].columns);
        }
        let extend = |subset: &Vec<usize>| {
            let first = if is_exhaustive { subset.last().map_or(0, |last| last + 1) } else { 0 };
            let columns = (first..column_count).filter(|column| !subset.contains(column));
            columns.map(|column| [&subset[..], &[column]].concat()).collect::<Vec<_>>()
        };
        subsets = subsets.iter().flat_map(extend).collect();
        let log_subset_count: f64 =
            (0..size).map(|k| ((column_count - k) as f64 / (k + 1) as f64).ln()).sum();
        for subset in &subsets {
            ctx.check_cancelled()?;
            results.push(scan.measure_subset(subset, log_subset_count + LOG_RESOLUTION_COUNT));
        }
        sort_descending(&mut results, |result| result.significance);
    }
    Ok(results)
}

struct GridScan<'c> {
    covariates: &'c Covariates,
    rows: Vec<Moments>,
    self_pairs: PairSums,
    cells: Vec<Moments>,
    codes: Vec<u32>,
}

impl GridScan<'_> {
    /// Sets each row's Morton code in a quantile grid on `columns`. Returns the number of bits.
    fn assign_cells(&mut self, columns: &[usize]) -> usize {
        let axes: Vec<_> = columns.iter().map(|&j| &self.covariates.columns[j].axis).collect();
        let max_bits = (self.rows.len().ilog2() - 1).min(MAX_GRID_BITS);
        // The axis of each bit, from the most significant. An axis has no more bits than it needs.
        let levels = (0..max_bits).flat_map(|level| (0..axes.len()).map(move |k| (level, k)));
        let needed = levels.filter(|&(level, k)| 1 << level < axes[k].distinct_count);
        let owners: Vec<usize> = needed.map(|(_, k)| k).take(max_bits as usize).collect();
        self.codes.clear();
        self.codes.resize(self.rows.len(), 0);
        for (k, axis) in axes.iter().enumerate() {
            let mut bin_codes = vec![0];
            for (bit, _) in owners.iter().rev().enumerate().filter(|(_, owner)| **owner == k) {
                (0..bin_codes.len()).for_each(|bin| bin_codes.push(bin_codes[bin] | 1 << bit));
            }
            let scale = ((bin_codes.len() as u64) << 32) / axis.distinct_count as u64;
            for (code, &rank) in self.codes.iter_mut().zip(&axis.ranks) {
                *code |= bin_codes[((u64::from(rank) * scale + scale / 2) >> 32) as usize];
            }
        }
        owners.len()
    }

    /// The most significant covariance over the resolutions of the grid on `columns`.
    fn measure_subset(&mut self, columns: &[usize], log_test_count: f64) -> NeighborCovariance {
        let bit_count = self.assign_cells(columns);
        self.cells.clear();
        self.cells.resize(1 << bit_count, Moments::default());
        self.codes
            .iter()
            .zip(&self.rows)
            .for_each(|(&code, row)| self.cells[code as usize].add(row));
        let mut best = NeighborCovariance { significance: f64::NEG_INFINITY, ..Default::default() };
        // Coarser grids ignore the last column, and belong to a smaller subset.
        for level in (columns.len().min(bit_count)..=bit_count).rev() {
            let mut sums = self.self_pairs;
            let mut weight_sum = 0.0;
            let mut weight_squares = 0.0;
            for index in 0..1 << (level - 1) {
                let mut parent = Moments::default();
                for cell in &self.cells[2 * index..2 * index + 2] {
                    sums.add_pairs(cell, cell, 1.0);
                    let weight = cell.0[3] + cell.0[4];
                    weight_sum += weight;
                    weight_squares += weight * weight;
                    parent.add(cell);
                }
                self.cells[index] = parent;
            }
            // Satterthwaite's degrees of freedom for cells of unequal variance.
            let df = (weight_sum * weight_sum / weight_squares).max(1.0);
            let result = sums.to_covariance(columns, df, log_test_count);
            if result.significance > best.significance + 1e-9 {
                best = result;
            }
        }
        best
    }
}
