//! Builds a [`Matrix`] from a block or from other matrices, and caches expensive distances.

use std::sync::Arc;

use super::bandwidth::compute_median_distance;
use super::entry_table::{EntryTable, PackedTriangle};
use super::matrix::{DistanceSource, EntryStorage, Matrix};
use super::tile_reader::TILE_COLUMNS;
use crate::cost_model::{self, DISTANCE_CACHE_MIN_WIDTH};
use crate::error::Result;
use crate::input::{Bandwidth, Block, Measure, reject_grid};
use crate::numeric::{ScaleFactor, UNIT_ROUNDOFF};
use crate::runtime::ExecutionContext;
use crate::simd::LaneArray;
use crate::sort::compute_dense_ranks;

/// Limits the distance cache, so that a call's memory stays linear in the row count.
pub(crate) const MAX_CACHE_BYTES: usize = 512 << 20;

/// The transform that a test applies to distances.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum MatrixKind {
    /// None: distances stay in stored units.
    RawDistance,
    /// The measure's exponent.
    Distance,
    /// The kernel minus 1. Centering removes the offset, and a huge bandwidth loses no precision.
    Kernel,
}

/// One term of a linear combination of matrices.
pub(crate) struct MatrixTerm<'a> {
    pub coefficient: f64,
    /// Must have a zero diagonal.
    pub matrix: Matrix<'a>,
    /// An upper bound on the Frobenius norm of `matrix`.
    pub norm: f64,
}

impl<'a> Matrix<'a> {
    pub fn new(
        ctx: &ExecutionContext,
        block: &Block<'a>,
        rows: &[u32],
        kind: MatrixKind,
    ) -> Result<Self> {
        if kind == MatrixKind::Distance {
            block.require_distances()?;
        }
        let raw = Self::from_source(ctx, DistanceSource::new(ctx, block, rows)?, true)?;
        raw.apply_measure(ctx, &block.measure, kind)
    }

    /// Returns the raw matrix of `source`. Set `allow_cache` only if all entries will be read.
    pub fn from_source(
        ctx: &ExecutionContext,
        source: DistanceSource<'a>,
        allow_cache: bool,
    ) -> Result<Self> {
        let mut raw = Self::from_raw(Arc::new(source));
        if allow_cache
            && let Some(cache) = raw.build_cache(ctx)?
            && let Some(source) = Arc::get_mut(&mut raw.source)
        {
            source.set_cache(cache);
        }
        Ok(raw)
    }

    /// Returns the linear combination of the entries of `terms`, ignoring their units, in `unit`.
    pub fn from_terms(
        ctx: &ExecutionContext,
        terms: Vec<MatrixTerm<'a>>,
        unit: ScaleFactor,
    ) -> Result<Self> {
        let n = terms[0].matrix.n();
        let classes = terms.iter().map(|term| term.matrix.source.get_row_classes(ctx));
        let classes = classes.collect::<Result<Vec<_>>>()?;
        let get_key = |row: u32| classes.iter().map(move |classes| classes[row as usize]);
        let joint_classes = compute_dense_ranks(ctx, n, |i, j| get_key(i).cmp(get_key(j)))?;
        // A term is rounded in its product, and in each addition after it.
        let sum_error = terms.len() as f64 * UNIT_ROUNDOFF;
        let bound_error = |term: &MatrixTerm| {
            (term.matrix.relative_error + sum_error) * term.coefficient.abs() * term.norm
        };
        let cancellation_error = terms.iter().map(bound_error).sum();
        let terms = terms.into_iter().map(|term| (term.coefficient, term.matrix)).collect();
        let source = DistanceSource::from_derived(ctx, EntryStorage::Sum(terms), n)?;
        let raw = Self::from_raw(Arc::new(source.with_row_classes(joint_classes)));
        Ok(Self { unit, cancellation_error, ..raw })
    }

    /// Applies the transform `kind` to this raw matrix, with the parameters in `measure`.
    pub fn apply_measure(
        self,
        ctx: &ExecutionContext,
        measure: &Measure,
        kind: MatrixKind,
    ) -> Result<Self> {
        Ok(match kind {
            MatrixKind::RawDistance => self,
            MatrixKind::Distance => self.raise_to_power(measure.exponent),
            MatrixKind::Kernel if measure.bandwidth.is_grid() => {
                reject_grid("a single Gram matrix")?
            }
            MatrixKind::Kernel => self.apply_kernels(ctx, measure, &[])?.remove(0),
        })
    }

    /// Returns one matrix per bandwidth of `measure`, all sharing this raw matrix's distances. Adaptive
    /// bandwidths are the median times 2 to each of `exponents`. A grid is in descending order.
    pub fn apply_kernels(
        mut self,
        ctx: &ExecutionContext,
        measure: &Measure,
        exponents: &[i32],
    ) -> Result<Vec<Self>> {
        if self.source.is_gram() {
            return Ok(vec![self.raise_to_power(1.0)]);
        }
        let to_data_unit = |distance| ScaleFactor::from_f64(distance) * self.unit;
        let compute_median = || Ok(compute_median_distance(ctx, &self)?.map(to_data_unit));
        let to_bandwidth = |&value: &f64| Some(ScaleFactor::from_f64(value));
        let bandwidths = match &measure.bandwidth {
            Bandwidth::Fixed(value) => vec![to_bandwidth(value)],
            Bandwidth::Grid(grid) => grid.values().iter().rev().map(to_bandwidth).collect(),
            Bandwidth::Median => vec![compute_median()?],
            Bandwidth::Adaptive => {
                let median = compute_median()?;
                exponents.iter().map(|&k| Some(median? * ScaleFactor::from_exponent(k))).collect()
            }
        };
        self.has_median_bandwidth = measure.bandwidth == Bandwidth::Median;
        let apply_kernel = |bandwidth| self.clone().apply_kernel(measure.kernel, bandwidth);
        Ok(bandwidths.into_iter().map(apply_kernel).collect())
    }

    /// Returns the same matrix, with its distances cached if that is faster and fits in memory.
    pub fn with_distance_cache(&self, ctx: &ExecutionContext) -> Result<Self> {
        let Some(points) = self.source.points() else { return Ok(self.clone()) };
        let mut source = DistanceSource::from_points(ctx, points.clone(), self.n(), 0)?;
        source.set_last_rows(self.source.get_last_rows());
        Ok(Self { source: Self::from_source(ctx, source, true)?.source, ..*self })
    }

    /// Estimates the time that one thread takes to fill the cache, copying what is already cached.
    pub fn estimate_caching_cost_ns(&self) -> f64 {
        let cached_count = self.source.get_last_rows().map_or(0, |source| source.n).pow(2);
        self.estimate_cost_ns((self.n().pow(2) - cached_count) / 2)
            + cost_model::estimate_entry_cost_ns(0, false) * (cached_count / 2) as f64
    }

    /// Stores this raw matrix's entries, if the rows are wide enough and the memory is available.
    fn build_cache(&self, ctx: &ExecutionContext) -> Result<Option<EntryTable<'static>>> {
        if !DISTANCE_CACHE_MIN_WIDTH.is_reached(self.source.count_computed_columns()) {
            return Ok(None);
        }
        let bytes = PackedTriangle::count_lane_arrays(self.n()) * size_of::<LaneArray>();
        if bytes > ctx.limit_to_available(MAX_CACHE_BYTES.min(bytes), 4) {
            return Ok(None);
        }
        let mut cache = PackedTriangle::new(ctx, self.n())?;
        let cached = self.source.get_last_rows().map(Matrix::from_raw);
        let cached_start = self.n() - cached.as_ref().map_or(0, Matrix::n);
        let create_readers =
            || Ok([self.create_reader()?, cached.as_ref().unwrap_or(self).create_reader()?]);
        let panels = cache.split_panels();
        let cost_ns = self.estimate_caching_cost_ns();
        ctx.map_with_scratch(panels, cost_ns, create_readers, |ctx, readers, (start, panel)| {
            let (reader, rows) = match &cached {
                Some(cached) if start >= cached_start => {
                    (&mut readers[1], &cached.source.row_indices[start - cached_start..])
                }
                _ => (&mut readers[0], &self.source.row_indices[start..]),
            };
            reader.set_rows(rows);
            for (columns, tile) in rows.chunks(TILE_COLUMNS).zip(panel.chunks_mut(TILE_COLUMNS)) {
                ctx.check_cancelled()?;
                reader.fill_tile(columns, tile);
            }
            Ok(())
        })?;
        Ok(Some(cache.into_table()))
    }
}
