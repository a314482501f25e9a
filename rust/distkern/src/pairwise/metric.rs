//! Vectorized distances between coordinates, which are scaled so that no distance overflows.

use std::cmp::Ordering;
use std::sync::Arc;

use ndarray::ArrayView2;

use super::preprocessing::{ColumnRange, preprocess_rows, rescale_coordinates};
use crate::error::Result;
use crate::input::{Block, Metric};
use crate::runtime::ExecutionContext;
use crate::simd::*;
use crate::sort::compute_dense_ranks;

/// If coordinates have binary exponents within plus or minus this, differences square safely.
const MAX_SAFE_EXPONENT: i32 = 450;
/// Joined rows may exceed [`MAX_SAFE_EXPONENT`] by this, and their differences still square safely.
const JOIN_EXPONENT_MARGIN: i32 = 32;
/// The binary exponent of the largest coordinate if differences are not squared directly.
const MAX_UNSQUARED_EXPONENT: i32 = 1000;
/// From this width a row panel exceeds the L1 cache, so each load should serve more columns.
const MIN_WIDTH_FOR_8_COLUMNS: usize = 128;

#[derive(Clone, Copy, PartialEq)]
enum DistanceFormula {
    /// The absolute difference of one column.
    Absolute,
    Euclidean,
    /// Euclidean, scaled per pair like `hypot`, for data whose range is too large to square.
    Scaled,
    /// Euclidean, with each column's difference limited to its cap.
    Capped,
    /// One column of class indices.
    Discrete,
}

/// The non-constant columns in row-major order, times a power of two. Clones share the coordinates.
#[derive(Clone)]
pub(crate) struct PointSet {
    coordinates: Arc<Vec<f64>>,
    /// The rows after `coordinates`, if two sets were joined.
    appended: Option<Arc<Vec<f64>>>,
    /// One per input column, constant ones included.
    ranges: Vec<ColumnRange>,
    pub width: usize,
    formula: DistanceFormula,
    /// One per column under the standardized metric, else empty.
    caps: Vec<f64>,
    /// A stored distance times 2 to this power is the true distance.
    pub unit_exponent: i32,
    /// Bounds the stored distances, apart from rounding.
    pub max_distance: f64,
}

impl PointSet {
    pub fn new(
        ctx: &ExecutionContext,
        block: &Block,
        samples: &[ArrayView2<f64>],
        rows: &[u32],
    ) -> Result<Self> {
        let width = samples[0].ncols();
        let (mut coordinates, caps) = preprocess_rows(ctx, block, samples, rows)?;
        if block.measure.metric == Metric::Discrete {
            let get_row = |i: u32| &coordinates[i as usize * width..][..width];
            let compare_rows = |i, j| compare_slices(get_row(i), get_row(j));
            let classes = compute_dense_ranks(ctx, rows.len(), compare_rows)?;
            return Ok(Self {
                coordinates: Arc::new(classes.into_iter().map(f64::from).collect()),
                appended: None,
                ranges: Vec::new(),
                width: 1,
                formula: DistanceFormula::Discrete,
                caps,
                unit_exponent: 0,
                max_distance: 1.0,
            });
        }
        let ranges = ColumnRange::include_rows(ctx, vec![ColumnRange::EMPTY; width], &coordinates)?;
        let width = ColumnRange::iter_varying(&ranges).count();
        let [min_exponent, max_exponent] = ColumnRange::find_exponents(&ranges);
        let formula = match width {
            _ if caps.iter().any(|cap| cap.is_finite()) => DistanceFormula::Capped,
            1 => DistanceFormula::Absolute,
            _ if max_exponent - min_exponent > 2 * MAX_SAFE_EXPONENT => DistanceFormula::Scaled,
            _ => DistanceFormula::Euclidean,
        };
        let is_squared = matches!(formula, DistanceFormula::Capped | DistanceFormula::Euclidean);
        let target_exponent = if is_squared { MAX_SAFE_EXPONENT } else { MAX_UNSQUARED_EXPONENT };
        let unit_exponent = max_exponent - target_exponent;
        let (max_distance, caps) =
            rescale_coordinates(&mut coordinates, &ranges, &caps, unit_exponent);
        Ok(Self {
            coordinates: Arc::new(coordinates),
            appended: None,
            ranges,
            width,
            formula,
            caps,
            unit_exponent,
            max_distance,
        })
    }

    /// Appends or prepends `rows` without copying these points. Distances equal those of
    /// [`Self::new`] up to a power of two. Returns `None` if `rows` would change the set of
    /// non-constant columns, the scale or the formula.
    pub fn join_rows(
        &self,
        ctx: &ExecutionContext,
        (block, samples): (&Block, &[ArrayView2<f64>]),
        rows: &[u32],
        prepend: bool,
    ) -> Result<Option<Self>> {
        if self.formula != DistanceFormula::Euclidean {
            return Ok(None);
        }
        let (mut added, _) = preprocess_rows(ctx, block, samples, rows)?;
        let ranges = ColumnRange::include_rows(ctx, self.ranges.clone(), &added)?;
        let [min_exponent, max_exponent] = ColumnRange::find_exponents(&ranges);
        if max_exponent - self.unit_exponent > MAX_SAFE_EXPONENT + JOIN_EXPONENT_MARGIN
            || max_exponent - min_exponent > 2 * MAX_SAFE_EXPONENT
            || ColumnRange::iter_varying(&ranges).count() != self.width
        {
            return Ok(None);
        }
        let (max_distance, caps) =
            rescale_coordinates(&mut added, &ranges, &[], self.unit_exponent);
        let mut coordinates = Arc::clone(&self.coordinates);
        let added = Arc::new(added);
        let appended =
            Some(if prepend { std::mem::replace(&mut coordinates, added) } else { added });
        Ok(Some(Self { coordinates, appended, ranges, caps, max_distance, ..*self }))
    }

    #[inline(always)]
    pub fn get_row(&self, row: u32) -> &[f64] {
        self.create_row_accessor()(row)
    }

    /// Dereferences the `Arc`s once, outside the caller's loop.
    #[inline(always)]
    fn create_row_accessor<'p>(&'p self) -> impl Fn(u32) -> &'p [f64] {
        let width = self.width;
        let leading = &self.coordinates[..];
        let appended = self.appended.as_ref().map_or(&[][..], |rows| &rows[..]);
        #[inline(always)]
        move |row| match row as usize * width {
            start if start < leading.len() => &leading[start..][..width],
            start => &appended[start - leading.len()..][..width],
        }
    }

    /// Returns the values, if distances are the absolute differences of one column.
    pub(super) fn as_column(&self) -> Option<&[f64]> {
        (self.formula == DistanceFormula::Absolute).then_some(&self.coordinates[..])
    }

    pub fn is_capped(&self) -> bool {
        self.formula == DistanceFormula::Capped
    }

    /// Returns the upper limit on a difference in `column`.
    pub fn get_cap(&self, column: usize) -> f64 {
        self.caps.get(column).copied().unwrap_or(f64::INFINITY)
    }

    pub fn is_discrete(&self) -> bool {
        self.formula == DistanceFormula::Discrete
    }

    /// Compares rows `i` and `j` lexicographically.
    pub fn compare_rows(&self, i: u32, j: u32) -> Ordering {
        compare_slices(self.get_row(i), self.get_row(j))
    }

    /// Transposes the coordinates of `rows` into `panel`, one lane array per column.
    pub(super) fn pack_panel(&self, rows: &LaneArray<u32>, panel: &mut [LaneArray]) {
        // A chunk stays in the L1 cache until all its lanes are written.
        const CHUNK_WIDTH: usize = 64;
        for (start, chunk) in (0..).step_by(CHUNK_WIDTH).zip(panel.chunks_mut(CHUNK_WIDTH)) {
            for (lane, &row) in rows.iter().enumerate() {
                let values = &self.get_row(row)[start..];
                chunk.iter_mut().zip(values).for_each(|(lanes, &value)| lanes[lane] = value);
            }
        }
    }

    /// Fills `tile` with the distances from the rows in `panel` to each of `columns`.
    #[inline(always)]
    pub(super) fn fill_tile<S: Simd>(
        &self,
        simd: S,
        panel: &[LaneArray],
        columns: &[u32],
        tile: &mut [LaneArray],
    ) {
        let panel = &panel[..self.width];
        let get_row = self.create_row_accessor();
        self.fill_distances(
            simd,
            #[inline(always)]
            |k| F64x16::load(simd, &panel[k]),
            #[inline(always)]
            |j| get_row(columns[j]),
            #[inline(always)]
            |row, k| F64x16::splat(simd, row[k]),
            tile,
        );
    }

    /// Sets `tile[j]` to the lane-wise distances between sixteen left points and sixteen right points.
    /// Their k-th coordinates are `load_left(k)` and `load_right(find_right(j), k)`.
    #[inline(always)]
    pub(super) fn fill_distances<S: Simd, P: Copy>(
        &self,
        simd: S,
        load_left: impl Fn(usize) -> F64x16<S>,
        find_right: impl Fn(usize) -> P,
        load_right: impl Fn(P, usize) -> F64x16<S>,
        tile: &mut [LaneArray],
    ) {
        let mut filled = 0;
        // Fills as many further groups of `$size` columns as fit in the tile.
        macro_rules! fill_euclidean {
            ($size:literal, capped: $is_capped:literal) => {
                for group in tile[filled..].as_chunks_mut::<$size>().0 {
                    let mut right = [find_right(filled); $size];
                    for c in 1..group.len() {
                        right[c] = find_right(filled + c);
                    }
                    let mut sums = [F64x16::splat(simd, 0.0); $size];
                    for k in 0..self.width {
                        let left = load_left(k);
                        for c in 0..$size {
                            let mut difference = left - load_right(right[c], k);
                            if $is_capped {
                                difference =
                                    difference.abs().min(F64x16::splat(simd, self.caps[k]));
                            }
                            sums[c] = difference.mul_add(difference, sums[c]);
                        }
                    }
                    for c in 0..$size {
                        group[c] = sums[c].sqrt().to_array();
                    }
                    filled += $size;
                }
            };
        }
        match self.formula {
            DistanceFormula::Absolute | DistanceFormula::Discrete => {
                let left = load_left(0);
                let cap = F64x16::splat(simd, self.max_distance);
                for (j, lanes) in tile.iter_mut().enumerate() {
                    *lanes = (left - load_right(find_right(j), 0)).abs().min(cap).to_array();
                }
            }
            DistanceFormula::Scaled => {
                for (j, lanes) in tile.iter_mut().enumerate() {
                    let right = find_right(j);
                    let mut scale = F64x16::splat(simd, f64::MIN_POSITIVE);
                    for k in 0..self.width {
                        scale = scale.max((load_left(k) - load_right(right, k)).abs());
                    }
                    let inverse = F64x16::splat(simd, 1.0) / scale;
                    let mut sum = F64x16::splat(simd, 0.0);
                    for k in 0..self.width {
                        let ratio = (load_left(k) - load_right(right, k)) * inverse;
                        sum = ratio.mul_add(ratio, sum);
                    }
                    *lanes = (sum.sqrt() * scale).to_array();
                }
            }
            DistanceFormula::Capped => {
                fill_euclidean!(2, capped: true);
                fill_euclidean!(1, capped: true);
            }
            DistanceFormula::Euclidean => {
                // The group size is limited by the instruction set's vector registers.
                if S::f32s::LEN == LANES {
                    if self.width >= MIN_WIDTH_FOR_8_COLUMNS {
                        fill_euclidean!(8, capped: false);
                    }
                    fill_euclidean!(4, capped: false);
                } else {
                    fill_euclidean!(2, capped: false);
                }
                fill_euclidean!(1, capped: false);
            }
        }
    }
}

fn compare_slices(a: &[f64], b: &[f64]) -> Ordering {
    a.partial_cmp(b).unwrap_or(Ordering::Equal)
}
