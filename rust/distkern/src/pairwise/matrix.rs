//! The implicit matrix: a source of distances, and the transform that is applied to them.

use std::f64::consts::FRAC_1_SQRT_2;
use std::sync::{Arc, OnceLock};

use super::entry_table::EntryTable;
use super::kernel::EntryTransform;
use super::metric::PointSet;
use crate::cost_model;
use crate::error::Result;
use crate::input::{Block, BlockData, ClusterLayout, Kernel};
use crate::numeric::{ScaleFactor, UNIT_ROUNDOFF, get_exponent};
use crate::runtime::{ExecutionContext, MemoryReservation};
use crate::simd::Level;
use crate::sort::compute_dense_ranks;

/// If d / s is below 2 to minus this, kernel - 1 is proportional to a power of d / s, to rounding.
const FLAT_KERNEL_EXPONENT: i32 = 60;
/// The bytes per row for its index, its class and its two table offsets.
const INDEX_BYTES_PER_ROW: usize = 4 * size_of::<usize>();

/// Where the entries of a [`DistanceSource`] come from.
pub(super) enum EntryStorage<'a> {
    Coordinates {
        points: PointSet,
        /// All distances. If present, it is read instead of `points`.
        cache: Option<EntryTable<'static>>,
        /// A source of the same unit that has cached the distances among the last rows.
        last_rows: Option<Arc<DistanceSource<'static>>>,
    },
    /// A precomputed matrix, or one between clusters. `origin` is set if the table holds the
    /// aggregated entries of another matrix.
    Table { table: EntryTable<'a>, is_gram: bool, origin: Option<ClusterOrigin<'a>> },
    /// The sum of these matrices, each multiplied by its coefficient.
    Sum(Vec<(f64, Matrix<'a>)>),
}

/// The row-level matrix and the clusters from which a matrix between clusters was aggregated.
pub(crate) struct ClusterOrigin<'a> {
    pub rows: Matrix<'a>,
    pub clusters: ClusterLayout,
}

/// Untransformed entries in stored units: distances, a Gram matrix, or a sum of matrices.
pub(crate) struct DistanceSource<'a> {
    pub n: usize,
    pub simd_level: Level,
    /// The identity permutation `0..n`.
    pub row_indices: Vec<u32>,
    storage: EntryStorage<'a>,
    /// Bounds the magnitude of a stored entry, apart from rounding.
    max_abs_entry: f64,
    row_classes: OnceLock<Vec<u32>>,
    _reservation: MemoryReservation,
}

impl<'a> DistanceSource<'a> {
    pub fn new(ctx: &ExecutionContext, block: &Block<'a>, rows: &[u32]) -> Result<Self> {
        let n = rows.len();
        let reservation = ctx.reserve_bytes(Self::estimate_bytes(block, n))?;
        match &block.data {
            BlockData::Coordinates(samples) => {
                let points = PointSet::new(ctx, block, samples, rows)?;
                let storage = EntryStorage::Coordinates { points, cache: None, last_rows: None };
                Ok(Self::from_storage(ctx, storage, n, reservation))
            }
            BlockData::Precomputed(matrix) => {
                let stats = matrix.validate_entries(ctx, &block.name, rows)?;
                let table = EntryTable::from_precomputed(ctx, matrix, rows, &stats)?;
                let storage = EntryStorage::Table { table, is_gram: matrix.is_gram, origin: None };
                let source = Self::from_storage(ctx, storage, n, reservation);
                Ok(Self { max_abs_entry: stats.max_abs_entry, ..source })
            }
        }
    }

    /// Wraps `n` points, whose coordinates are already reserved except for `new_row_count` rows.
    pub fn from_points(
        ctx: &ExecutionContext,
        points: PointSet,
        n: usize,
        new_row_count: usize,
    ) -> Result<Self> {
        let reservation =
            ctx.reserve_bytes((new_row_count * points.width + 10 * n) * size_of::<f64>())?;
        let storage = EntryStorage::Coordinates { points, cache: None, last_rows: None };
        Ok(Self::from_storage(ctx, storage, n, reservation))
    }

    /// Wraps entries derived from other matrices, which are at most about 1.
    pub(super) fn from_derived(
        ctx: &ExecutionContext,
        storage: EntryStorage<'a>,
        n: usize,
    ) -> Result<Self> {
        Ok(Self::from_storage(ctx, storage, n, ctx.reserve_bytes(n * INDEX_BYTES_PER_ROW)?))
    }

    fn from_storage(
        ctx: &ExecutionContext,
        storage: EntryStorage<'a>,
        n: usize,
        reservation: MemoryReservation,
    ) -> Self {
        let max_abs_entry = match &storage {
            EntryStorage::Coordinates { points, .. } => points.max_distance,
            _ => 1.0,
        };
        Self {
            n,
            simd_level: ctx.simd_level,
            row_indices: (0..n as u32).collect(),
            storage,
            max_abs_entry,
            row_classes: OnceLock::new(),
            _reservation: reservation,
        }
    }

    pub(super) fn with_row_classes(self, classes: Vec<u32>) -> Self {
        Self { row_classes: classes.into(), ..self }
    }

    #[inline(always)]
    pub fn points(&self) -> Option<&PointSet> {
        let EntryStorage::Coordinates { points, .. } = &self.storage else { return None };
        Some(points)
    }

    /// Returns the table from which entries are read, which may be a cache.
    #[inline(always)]
    pub(super) fn get_table(&self) -> Option<&EntryTable<'a>> {
        match &self.storage {
            EntryStorage::Coordinates { cache, .. } => cache.as_ref(),
            EntryStorage::Table { table, .. } => Some(table),
            EntryStorage::Sum(_) => None,
        }
    }

    pub fn is_gram(&self) -> bool {
        matches!(self.storage, EntryStorage::Table { is_gram: true, .. })
    }

    pub(super) fn get_last_rows(&self) -> Option<Arc<DistanceSource<'static>>> {
        let EntryStorage::Coordinates { last_rows, .. } = &self.storage else { return None };
        last_rows.clone()
    }

    /// Reuses the cached distances of `source` for the last rows of these coordinates.
    pub fn set_last_rows(&mut self, source: Option<Arc<DistanceSource<'static>>>) {
        if let EntryStorage::Coordinates { last_rows, .. } = &mut self.storage {
            *last_rows = source;
        }
    }

    pub(super) fn set_cache(&mut self, table: EntryTable<'static>) {
        if let EntryStorage::Coordinates { cache, .. } = &mut self.storage {
            *cache = Some(table);
        }
    }

    /// The bytes that `n` prepared rows of `block` retain: coordinates, and ten sums per row.
    pub fn estimate_bytes(block: &Block, n: usize) -> usize {
        let width = match &block.data {
            BlockData::Coordinates(samples) => samples[0].ncols(),
            BlockData::Precomputed(_) => 2,
        };
        (n + 64).saturating_mul(width + 10).saturating_mul(size_of::<f64>())
    }

    /// The temporary bytes that a test needs for each block of `n` rows.
    pub fn estimate_working_bytes(n: usize) -> usize {
        (n + 64) * 14 * size_of::<f64>()
    }

    /// The number of columns from which entries are computed; 0 if they are read from a table.
    pub fn count_computed_columns(&self) -> usize {
        self.points().filter(|_| self.get_table().is_none()).map_or(0, |points| points.width)
    }

    /// Whether any of `rows` differs from the first.
    pub fn has_distinct_rows(&self, rows: &[u32]) -> bool {
        rows.iter().any(|&row| match (self.points(), self.get_table()) {
            (Some(points), _) => points.compare_rows(rows[0], row).is_ne(),
            (None, Some(table)) => {
                let entry = table.get_entry(rows[0], row);
                entry != table.get_entry(row, row) || entry != table.get_entry(rows[0], rows[0])
            }
            (None, None) => (self.row_classes.get())
                .is_some_and(|classes| classes[rows[0] as usize] != classes[row as usize]),
        })
    }

    /// Returns a class per row, equal only for interchangeable rows. Classes of coordinates are in
    /// lexicographic order. They are computed on first use.
    pub fn get_row_classes(&self, ctx: &ExecutionContext) -> Result<&[u32]> {
        if let Some(classes) = self.row_classes.get() {
            return Ok(classes);
        }
        let classes = match (self.points(), self.get_table()) {
            (Some(points), _) => {
                compute_dense_ranks(ctx, self.n, |i, j| points.compare_rows(i, j))?
            }
            (None, Some(table)) => table.classify_rows(ctx)?,
            (None, None) => self.row_indices.clone(),
        };
        Ok(self.row_classes.get_or_init(|| classes))
    }
}

/// An implicit symmetric matrix, whose entries are at most about 1. Clones share their source.
#[derive(Clone)]
pub(crate) struct Matrix<'a> {
    pub source: Arc<DistanceSource<'a>>,
    /// Their product converts a stored entry to the transform's argument.
    pub(super) factors: [f64; 3],
    pub(super) transform: EntryTransform,
    /// Converts an entry to its true value.
    pub unit: ScaleFactor,
    /// A bound on an entry's relative error.
    pub relative_error: f64,
    /// A kernel's bandwidth in data units; NaN for a Gram matrix or the median of no distances.
    pub bandwidth: f64,
    /// Whether `bandwidth` is the median of these distances, and so varies with the sample.
    pub(super) has_median_bandwidth: bool,
    /// A bound on the Frobenius norm of the error from cancellation among the terms of a sum.
    pub cancellation_error: f64,
}

impl<'a> Matrix<'a> {
    /// Wraps the entries of `source` without a transform, in stored units.
    pub(super) fn from_raw(source: Arc<DistanceSource<'a>>) -> Self {
        let count_roundoffs = |points: &PointSet| {
            if points.width > 1 { points.width as f64 / 2.0 + 5.0 } else { 1.0 }
        };
        let unit_exponent = source.points().map_or(0, |points| points.unit_exponent);
        Self {
            factors: [1.0; 3],
            transform: EntryTransform::Identity,
            unit: ScaleFactor::from_exponent(unit_exponent),
            relative_error: UNIT_ROUNDOFF * source.points().map_or(0.0, count_roundoffs),
            bandwidth: f64::NAN,
            has_median_bandwidth: false,
            cancellation_error: 0.0,
            source,
        }
    }

    /// Whether entries are still in stored units, and so may be far above 1.
    pub(super) fn is_raw(&self) -> bool {
        matches!(self.transform, EntryTransform::Identity) && self.factors == [1.0; 3]
    }

    /// Scales raw distances to at most 1, and raises them to `exponent`.
    pub fn raise_to_power(self, exponent: f64) -> Self {
        let scale = ScaleFactor::from_exponent(get_exponent(self.source.max_abs_entry));
        let factors = scale.recip().split_factors();
        let unit = self.unit * scale;
        if exponent == 1.0 {
            return Self { factors, unit, ..self };
        }
        Self {
            factors,
            transform: EntryTransform::Power(exponent),
            unit: unit.powf(exponent),
            relative_error: exponent * self.relative_error + 8.0 * UNIT_ROUNDOFF,
            ..self
        }
    }

    /// Applies `kernel` minus 1 to raw distances. `bandwidth` is `None` if all distances are 0.
    pub(super) fn apply_kernel(self, kernel: Kernel, bandwidth: Option<ScaleFactor>) -> Self {
        let is_squared = kernel == Kernel::Rbf;
        let slope = bandwidth.unwrap_or(ScaleFactor::ONE).recip() * self.unit;
        // To avoid underflow, a huge bandwidth is divided by 2^shift, and `unit` compensates.
        let max_entry = self.source.max_abs_entry;
        let max_exponent = (slope * ScaleFactor::from_f64(max_entry)).get_exponent();
        let shift =
            if max_entry == 0.0 { 0 } else { (-FLAT_KERNEL_EXPONENT - max_exponent).max(0) };
        let slope = slope
            * ScaleFactor::from_exponent(shift)
            * ScaleFactor::from_f64(if is_squared { FRAC_1_SQRT_2 } else { 1.0 });
        Self {
            factors: slope.split_factors(),
            transform: EntryTransform::Exponential { is_squared, offset: 1.0 },
            unit: ScaleFactor::from_exponent(if is_squared { -2 * shift } else { -shift }),
            relative_error: 2.0 * self.relative_error + 12.0 * UNIT_ROUNDOFF,
            bandwidth: bandwidth.map_or(f64::NAN, |bandwidth| bandwidth.scale_value(1.0)),
            ..self
        }
    }

    /// Switches from kernel - 1 to the kernel itself, which is more accurate where it is small.
    pub(super) fn remove_kernel_offset(&mut self) {
        if let EntryTransform::Exponential { offset, .. } = &mut self.transform {
            *offset = 0.0;
            // If the bandwidth was reduced, the kernel is all ones to rounding either way.
            self.unit = ScaleFactor::ONE;
            // exp(-t) has t times the relative error of t; entries below 1 / n are negligible.
            self.relative_error *= 1.0 + (self.n() as f64).ln();
        }
    }

    /// Returns the coefficients and matrices of a sum, or an empty slice for any other matrix.
    #[inline(always)]
    pub(super) fn get_terms(&self) -> &[(f64, Self)] {
        if let EntryStorage::Sum(terms) = &self.source.storage { terms } else { &[] }
    }

    /// Returns `Some` if this matrix was aggregated over clusters.
    pub fn get_origin(&self) -> Option<&ClusterOrigin<'a>> {
        let EntryStorage::Table { origin, .. } = &self.source.storage else { return None };
        origin.as_ref()
    }

    fn get_row_matrix(&self) -> &Self {
        self.get_origin().map_or(self, |origin| &origin.rows)
    }

    /// Whether the distances are guaranteed to be of negative type, or the kernel positive definite.
    /// That holds for coordinates, but not for precomputed input.
    pub fn is_definite(&self) -> bool {
        self.get_row_matrix().source.points().is_some()
    }

    /// Whether entries are similarities rather than distances.
    pub(super) fn is_kernel(&self) -> bool {
        let rows = self.get_row_matrix();
        rows.source.is_gram() || matches!(rows.transform, EntryTransform::Exponential { .. })
    }

    /// Whether entries are kernel values minus 1.
    pub fn is_kernel_minus_one(&self) -> bool {
        matches!(self.get_row_matrix().transform, EntryTransform::Exponential { offset: 1.0, .. })
    }

    /// Returns the distances to which the kernel was applied, or `None` if none was applied.
    pub fn get_kernel_distances(&self) -> Option<Self> {
        matches!(self.transform, EntryTransform::Exponential { .. })
            .then(|| Self::from_raw(self.source.clone()).raise_to_power(1.0))
    }

    /// For a kernel minus 1 whose bandwidth is the median distance: the entry at that distance.
    pub fn get_entry_at_median(&self) -> Option<f64> {
        let EntryTransform::Exponential { is_squared, offset: 1.0 } = self.transform else {
            return None;
        };
        self.has_median_bandwidth.then(|| f64::exp_m1(if is_squared { -0.5 } else { -1.0 }))
    }

    pub fn n(&self) -> usize {
        self.source.n
    }

    /// If the entries are the absolute differences of one column: its stored values, and the factors
    /// that convert them to the matrix's unit.
    pub fn as_univariate(&self) -> Option<(&[f64], [f64; 3])> {
        let values = self.source.points()?.as_column()?;
        matches!(self.transform, EntryTransform::Identity).then_some((values, self.factors))
    }

    /// Returns the transform, and the factors that convert a stored distance to its argument.
    pub fn get_transform(&self) -> (EntryTransform, [f64; 3]) {
        (self.transform, self.factors)
    }

    /// Whether the matrix or any of its terms reads a table.
    pub(super) fn has_table(&self) -> bool {
        self.source.get_table().is_some() || self.get_terms().iter().any(|term| term.1.has_table())
    }

    /// Estimates the time that one thread takes to produce `entry_count` entries.
    pub fn estimate_cost_ns(&self, entry_count: usize) -> f64 {
        let is_transcendental =
            !matches!(self.transform, EntryTransform::Identity | EntryTransform::Power(2.0));
        let terms_ns: f64 =
            self.get_terms().iter().map(|term| term.1.estimate_cost_ns(entry_count)).sum();
        let width = self.source.count_computed_columns();
        entry_count as f64 * cost_model::estimate_entry_cost_ns(width, is_transcendental) + terms_ns
    }

    pub fn compute_diagonal(&self) -> Vec<f64> {
        let [a, b, c] = self.factors;
        match (self.source.get_table(), self.transform) {
            (Some(table), _) if self.source.is_gram() => {
                self.source.row_indices.iter().map(|&i| table.get_entry(i, i) * a * b * c).collect()
            }
            (_, EntryTransform::Exponential { offset, .. }) => vec![1.0 - offset; self.n()],
            _ => vec![0.0; self.n()],
        }
    }
}
