//! U-centering (Szekely and Rizzo, 2014).
//!
//! Off the diagonal, M[i,j] = a[i] + a[j] + U[i,j], where U has zero row sums. An outlier or an offset
//! goes into the row effects a, which are summed in `f64`, so U stays small enough for `f32`.

use super::construction::{MatrixKind, MatrixTerm};
use super::matrix::{DistanceSource, Matrix};
use super::sorted_column::{MedianDeviations, SortedValues};
use super::tile_reader::{TileSpan, count_tile_tasks, for_each_tile, gather_lanes, pad_to_lanes};
use crate::error::Result;
use crate::input::{Bandwidth, Block, ClusterLayout, Partition};
use crate::numeric::{DoubleDouble, compute_centered_norm, sum_compensated};
use crate::runtime::{ExecutionContext, MemoryReservation};
use crate::simd::*;

/// The adaptive bandwidths are the median times 2 to each of these, in this order.
const ADAPTIVE_EXPONENTS: [i32; 4] = [0, -1, -2, -3];

/// Accumulates each row's off-diagonal sum from upper-triangle tiles.
pub(crate) struct RowSums(Vec<CompensatedLaneSums>);

impl RowSums {
    pub fn new(n: usize) -> Self {
        Self(vec![CompensatedLaneSums::default(); n.div_ceil(LANES)])
    }

    /// The total bytes of the accumulators of all tasks.
    pub fn estimate_bytes(n: usize) -> usize {
        count_tile_tasks(n) * n * size_of::<DoubleDouble>()
    }

    #[inline(always)]
    pub fn add_tile<S: Simd>(&mut self, simd: S, span: &TileSpan, tile: &[LaneArray]) {
        for (index, square) in tile.chunks(LANES).enumerate() {
            let [row_sums, column_sums] = match square.first_chunk() {
                Some(square) => sum_rows_and_columns(simd, square),
                None => sum_rows_and_columns(simd, &pad_to_lanes(square)),
            };
            self.0[span.first_row / LANES].add_terms(simd, row_sums);
            self.0[span.columns.start / LANES + index].add_terms(simd, column_sums);
        }
    }

    pub fn get_row_sum(&self, row: usize) -> DoubleDouble {
        self.0[row / LANES].get_lane(row % LANES)
    }

    pub fn merge_tasks<'s>(n: usize, tasks: impl Iterator<Item = &'s Self> + Clone) -> Vec<f64> {
        // Interleaving the sums of a row panel hides the latency of each addition.
        let merge_panel = |panel: usize| {
            let mut sums = [DoubleDouble::default(); LANES];
            for task in tasks.clone() {
                (0..LANES).for_each(|lane| sums[lane] += task.0[panel].get_lane(lane));
            }
            sums.map(DoubleDouble::to_f64)
        };
        (0..n.div_ceil(LANES)).flat_map(merge_panel).take(n).collect()
    }
}

#[inline(always)]
fn sum_rows_and_columns<S: Simd>(simd: S, square: &[LaneArray; LANES]) -> [F64x16<S>; 2] {
    let mut row_sums = [F64x16::splat(simd, 0.0); 2];
    let mut column_partials = [f64x8::splat(simd, 0.0); LANES];
    for j in 0..LANES {
        let values = F64x16::load(simd, &square[j]);
        row_sums[j % 2] = row_sums[j % 2] + values;
        column_partials[j] = values.0 + values.1;
    }
    [row_sums[0] + row_sums[1], F64x16::reduce_sum_each(column_partials)]
}

#[derive(Clone)]
pub(crate) struct UCentering {
    /// Each row's off-diagonal sum.
    pub row_sums: Vec<f64>,
    pub row_effects: Vec<f64>,
}

impl UCentering {
    pub fn from_matrix(ctx: &ExecutionContext, matrix: &Matrix) -> Result<Self> {
        let n = matrix.n();
        if let Some(points) = matrix.source.points().filter(|points| points.is_discrete()) {
            // Under the discrete metric there are only two values: within and between classes.
            let classes: Vec<_> = (0..n as u32).map(|row| points.get_row(row)[0] as u32).collect();
            let sizes = Partition::from_codes(&classes).sizes;
            let other_row = classes.iter().position(|&class| class != classes[0]).unwrap_or(0);
            let within = matrix.compute_diagonal()[0];
            let between = matrix.compute_entry(0, other_row as u32)?;
            let sum_row = |size: usize| (size - 1) as f64 * within + (n - size) as f64 * between;
            let row_sums = classes.iter().map(|&class| sum_row(sizes[class as usize]));
            return Ok(Self::from_row_sums(row_sums.collect()));
        }
        let create_sums = || RowSums::new(n);
        let views = [matrix.as_view()];
        let task_count = count_tile_tasks(n);
        let tasks = for_each_tile(ctx, &views, task_count, create_sums, |sums, span, tile| {
            vectorized!(ctx.simd_level, simd => sums.add_tile(simd, span, tile));
        })?;
        Ok(Self::from_row_sums(RowSums::merge_tasks(n, tasks.iter())))
    }

    pub fn from_row_sums(row_sums: Vec<f64>) -> Self {
        let n = row_sums.len() as f64;
        let total = sum_compensated(row_sums.iter().copied()).to_f64();
        let row_effects = row_sums.iter().map(|&sum| Self::compute_row_effect(sum, total, n));
        Self { row_effects: row_effects.collect(), row_sums }
    }

    /// Returns `a[i]` for `n` rows, from row i's off-diagonal sum and the `total` of all such sums.
    pub fn compute_row_effect(row_sum: f64, total: f64, n: f64) -> f64 {
        if n > 2.0 { (row_sum - total / (2.0 * (n - 1.0))) / (n - 2.0) } else { row_sum / 2.0 }
    }

    /// Converts a `tile` of M, for the first sixteen of `rows` and for `columns`, to a tile of U.
    /// Entries on the diagonal are unspecified.
    #[inline(always)]
    pub fn center_tile<S: Simd>(
        &self,
        simd: S,
        rows: &[u32],
        columns: &[u32],
        tile: &mut [LaneArray],
    ) {
        let row_effects = gather_lanes(simd, &self.row_effects, rows);
        for (lanes, &j) in tile.iter_mut().zip(columns) {
            let effects = row_effects + self.row_effects[j as usize];
            *lanes = (F64x16::load(simd, lanes) - effects).to_array();
        }
    }
}

/// A matrix M with the terms of H M H = U + H diag(`diagonal_residuals`) H, where H is the centering
/// matrix. This is all that an independence test needs of one block; a screen builds it once per column.
pub(crate) struct CenteredMatrix<'a> {
    pub matrix: Matrix<'a>,
    pub centering: UCentering,
    /// `M[i,i] - 2 a[i]` for each row.
    pub diagonal_residuals: Vec<f64>,
    pub residual_sum: DoubleDouble,
    pub residual_square_sum: DoubleDouble,
    /// The norm of the residuals minus their mean.
    pub residual_centered_norm: f64,
    /// The magnitude of each residual's operands, to which its error is relative.
    pub residual_error_scales: Vec<f64>,
    pub median_deviations: Option<MedianDeviations>,
    /// Whether shape and options alone make this one sorted column. Dropping constant columns can
    /// also leave one.
    pub is_sortable: bool,
    /// Set if the bandwidth is a grid.
    pub grid: Option<KernelGrid<'a>>,
}

/// The same block under each bandwidth of a grid after the first.
pub(crate) struct KernelGrid<'a> {
    pub is_adaptive: bool,
    others: Vec<CenteredMatrix<'a>>,
    _reservation: MemoryReservation,
}

impl<'a> CenteredMatrix<'a> {
    /// The temporary bytes for centering and testing `n` rows of `block`.
    pub fn estimate_working_bytes(block: &Block, n: usize, kind: MatrixKind) -> usize {
        let is_sorted = kind == MatrixKind::Distance && block.is_sortable();
        DistanceSource::estimate_working_bytes(n)
            + if is_sorted { 0 } else { RowSums::estimate_bytes(n) }
    }

    pub fn new(
        ctx: &ExecutionContext,
        block: &Block<'a>,
        rows: &[u32],
        kind: MatrixKind,
    ) -> Result<Self> {
        Self::from_clusters(ctx, block, rows, None, kind)
    }

    /// Centers the matrix between `clusters`, if any. `rows` must then be grouped by cluster.
    pub fn from_clusters(
        ctx: &ExecutionContext,
        block: &Block<'a>,
        rows: &[u32],
        clusters: Option<&ClusterLayout>,
        kind: MatrixKind,
    ) -> Result<Self> {
        let center_matrix =
            |matrix: Matrix<'a>| Self::from_matrix(ctx, matrix.aggregate_clusters(ctx, clusters)?);
        if kind == MatrixKind::Kernel && block.measure.bandwidth.is_grid() {
            let raw = Matrix::new(ctx, block, rows, MatrixKind::RawDistance)?;
            let kernels = raw.apply_kernels(ctx, &block.measure, &ADAPTIVE_EXPONENTS)?;
            let _reservation =
                ctx.reserve_bytes(kernels.len() * 4 * rows.len() * size_of::<f64>())?;
            let mut others = kernels.into_iter().map(center_matrix).collect::<Result<Vec<_>>>()?;
            let first = others.remove(0);
            let is_adaptive = block.measure.bandwidth == Bandwidth::Adaptive;
            let grid = Some(KernelGrid { is_adaptive, others, _reservation });
            return Ok(Self { grid, ..first });
        }
        let centered = center_matrix(Matrix::new(ctx, block, rows, kind)?)?;
        let has_plain_rows = kind == MatrixKind::Distance && centered.matrix.get_origin().is_none();
        Ok(Self { is_sortable: has_plain_rows && block.is_sortable(), ..centered })
    }

    /// Switches from kernel - 1 to the kernel itself.
    pub fn with_unshifted_kernel(self, ctx: &ExecutionContext) -> Result<Self> {
        if !self.matrix.is_kernel_minus_one() {
            return Ok(self);
        }
        Self::from_matrix(ctx, self.matrix.with_unshifted_kernel(ctx)?)
    }

    pub fn from_matrix(ctx: &ExecutionContext, matrix: Matrix<'a>) -> Result<Self> {
        Self::with_added_diagonal(ctx, matrix, &[])
    }

    /// Centers `matrix + diag(added)`. `added` must be empty unless `matrix` is a sum of matrices.
    pub fn with_added_diagonal(
        ctx: &ExecutionContext,
        matrix: Matrix<'a>,
        added: &[f64],
    ) -> Result<Self> {
        let folded = SortedValues::from_matrix(ctx, &matrix)?.map(MedianDeviations::new);
        ctx.check_cancelled()?;
        // One column is centered through -2 k, which has the same U as its distances.
        let (mut centering, mut diagonal) = match &folded {
            Some(folded) => {
                let gather_by_row = |values: &[f64]| {
                    folded.rank_of_row.iter().map(|&rank| -2.0 * values[rank as usize]).collect()
                };
                let centering = UCentering::from_row_sums(gather_by_row(&folded.row_sums));
                (centering, gather_by_row(&folded.deviations))
            }
            None => (UCentering::from_matrix(ctx, &matrix)?, matrix.compute_diagonal()),
        };
        ctx.check_cancelled()?;
        diagonal.iter_mut().zip(added).for_each(|(entry, added)| *entry += added);
        let n = matrix.n() as f64;
        let mean_abs = centering.row_effects.iter().map(|effect| effect.abs()).sum::<f64>() / n;
        let (residuals, error_scales) = (diagonal.iter().zip(&centering.row_effects))
            .map(|(entry, effect)| (entry - 2.0 * effect, entry.abs() + effect.abs() + mean_abs))
            .unzip();
        if let Some(folded) = &folded {
            // Restore the terms h + h' by which the distances differ from -2 k.
            for (i, entry) in diagonal.iter().enumerate() {
                centering.row_effects[i] -= entry / 2.0;
                centering.row_sums[i] += folded.deviation_sum - (n - 2.0) * entry / 2.0;
            }
        }
        let centered = Self::from_parts(matrix, centering, residuals, error_scales);
        Ok(Self { median_deviations: folded, ..centered })
    }

    fn from_parts(
        matrix: Matrix<'a>,
        centering: UCentering,
        residuals: Vec<f64>,
        error_scales: Vec<f64>,
    ) -> Self {
        Self {
            matrix,
            centering,
            residual_sum: sum_compensated(residuals.iter().copied()),
            residual_square_sum: sum_compensated(residuals.iter().map(|value| value * value)),
            residual_centered_norm: compute_centered_norm(&residuals),
            diagonal_residuals: residuals,
            residual_error_scales: error_scales,
            median_deviations: None,
            is_sortable: false,
            grid: None,
        }
    }

    /// Sums the U-centered parts of `parts`, in the first one's unit. Each is a coefficient, a block
    /// and the norm of its U. The diagonal is excluded, as in Szekely and Rizzo (2014).
    pub fn from_u_centered_terms(
        ctx: &ExecutionContext,
        parts: &[(f64, &Self, f64)],
    ) -> Result<Self> {
        let n = parts[0].1.n();
        let mut sums = vec![0.0; n];
        let mut terms = Vec::new();
        for &(coefficient, block, centered_norm) in parts {
            let UCentering { row_sums, row_effects } = &block.centering;
            sums.iter_mut().zip(row_sums).for_each(|(sum, row_sum)| *sum += coefficient * row_sum);
            let effect_squares = row_effects.iter().map(|effect| effect * effect).sum::<f64>();
            let norm = centered_norm + 2.0 * (n as f64 * effect_squares).sqrt();
            terms.push(MatrixTerm { coefficient, matrix: block.matrix.clone(), norm });
        }
        let matrix = Matrix::from_terms(ctx, terms, parts[0].1.matrix.unit)?;
        Ok(Self::from_parts(matrix, UCentering::from_row_sums(sums), vec![0.0; n], vec![0.0; n]))
    }

    /// Yields the block under each of its bandwidths.
    pub fn iter_kernels(&self) -> impl Iterator<Item = &Self> + Clone {
        std::iter::once(self).chain(self.grid.iter().flat_map(|grid| &grid.others))
    }

    pub fn n(&self) -> usize {
        self.matrix.n()
    }

    /// Returns the mean of all n^2 entries.
    pub fn compute_mean(&self) -> f64 {
        let entries = self.centering.row_sums.iter().copied().chain(self.matrix.compute_diagonal());
        sum_compensated(entries).to_f64() / (self.n() as f64).powi(2)
    }
}
