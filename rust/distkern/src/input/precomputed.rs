//! Precomputed distance and Gram matrices: their storage formats and their validation.

use std::ops::Range;

use ndarray::{Array, ArrayView, ArrayView2, ArrayViewD, Dimension, Ix1, Ix2, IxDyn};

use crate::error::{Error, Place, Result, reject_argument};
use crate::runtime::ExecutionContext;
use crate::simd::*;

/// A smaller table of small integers could pass for a distance matrix by chance.
const MIN_ROWS_TO_DETECT_DISTANCES: usize = 5;
/// Validation reads square tiles of this side, so that both triangles are read along rows.
const TILE_SIDE: usize = 120;
/// Prefetch distance. A tile's rows are too short for the hardware prefetcher.
const PREFETCH_ROWS: usize = 4;

/// An `ArrayView` with an explicit element type, which makes it covariant in `'a`.
pub(crate) type CovariantView<'a, T, D> = ndarray::ArrayBase<ndarray::ViewRepr<&'a T>, D, T>;

/// An array or view of `f32` or `f64` that holds precomputed distances or a Gram matrix.
pub trait Precomputed<'a> {
    #[doc(hidden)]
    fn into_float_view(self) -> FloatView<'a>;
}

#[doc(hidden)]
#[derive(Clone, Debug)]
pub enum FloatView<'a> {
    F32(CovariantView<'a, f32, IxDyn>),
    F64(CovariantView<'a, f64, IxDyn>),
}

impl<'a, D: Dimension> Precomputed<'a> for ArrayView<'a, f32, D> {
    fn into_float_view(self) -> FloatView<'a> {
        FloatView::F32(self.into_dyn())
    }
}

impl<'a, D: Dimension> Precomputed<'a> for ArrayView<'a, f64, D> {
    fn into_float_view(self) -> FloatView<'a> {
        FloatView::F64(self.into_dyn())
    }
}

impl<'a, T, D: Dimension> Precomputed<'a> for &'a Array<T, D>
where
    ArrayView<'a, T, D>: Precomputed<'a>,
{
    fn into_float_view(self) -> FloatView<'a> {
        self.view().into_float_view()
    }
}

/// A square matrix, or the upper triangle of a distance matrix in SciPy's condensed format.
#[derive(Clone, Debug)]
pub(crate) struct PrecomputedMatrix<'a> {
    pub view: FloatView<'a>,
    pub is_gram: bool,
}

impl PrecomputedMatrix<'_> {
    pub fn get_shape(&self) -> &[usize] {
        match &self.view {
            FloatView::F32(view) => view.shape(),
            FloatView::F64(view) => view.shape(),
        }
    }

    pub fn count_rows(&self) -> usize {
        match *self.get_shape() {
            [pair_count] => (2 * pair_count).isqrt() + 1,
            ref shape => shape.first().copied().unwrap_or(0),
        }
    }

    /// In the condensed format, entry (i, j) with i < j has index `offset + j`, wrapping.
    pub fn get_condensed_offset(n: usize, i: usize) -> usize {
        (i * n - i * (i + 1) / 2).wrapping_sub(i + 1)
    }

    pub fn validate_shape(&self, name: &str) -> Result<()> {
        let n = self.count_rows();
        let expected = if self.is_gram { "Gram" } else { "or condensed distance" };
        match *self.get_shape() {
            [row_count, column_count] if row_count == column_count => Ok(()),
            [pair_count] if !self.is_gram && pair_count == n * (n - 1) / 2 => Ok(()),
            ref shape => reject_argument(
                name,
                format!("must be a square {expected} matrix, but has shape {shape:?}"),
            ),
        }
    }

    /// Sets `missing` for each row whose off-diagonal entries are all NaN.
    pub fn mark_missing_rows(&self, missing: &mut [bool]) {
        fn mark_rows(read_entry: impl Fn(usize, usize) -> f64, missing: &mut [bool]) {
            let n = missing.len();
            for (i, is_missing) in missing.iter_mut().enumerate() {
                *is_missing |= n > 1 && (0..n).all(|j| j == i || read_entry(i, j).is_nan());
            }
        }
        match &self.view {
            FloatView::F32(view) => mark_rows(create_accessor(view, missing.len()), missing),
            FloatView::F64(view) => mark_rows(create_accessor(view, missing.len()), missing),
        }
    }

    /// Scans the submatrix of `rows`. Fails if an entry is not finite.
    fn compute_stats(
        &self,
        ctx: &ExecutionContext,
        name: &str,
        rows: &[u32],
    ) -> Result<ValidationStats> {
        let n = self.count_rows();
        let cost_ns = (rows.len() * rows.len()) as f64;
        let starts = (0..rows.len()).step_by(TILE_SIDE);
        let task_stats = ctx.map_parallel(starts, cost_ns, |ctx, start| match &self.view {
            FloatView::F32(view) => scan_tile_row(ctx, name, view, n, &rows[start..]),
            FloatView::F64(view) => scan_tile_row(ctx, name, view, n, &rows[start..]),
        })?;
        Ok(task_stats.into_iter().fold(ValidationStats::default(), ValidationStats::merge_stats))
    }

    /// Checks that the submatrix of `rows` is a distance or Gram matrix, as `is_gram` declares.
    pub fn validate_entries(
        &self,
        ctx: &ExecutionContext,
        name: &str,
        rows: &[u32],
    ) -> Result<ValidationStats> {
        let stats = self.compute_stats(ctx, name, rows)?;
        let tolerance = match self.view {
            FloatView::F32(_) => F32_TOLERANCE,
            FloatView::F64(_) => F64_TOLERANCE,
        };
        let problem = if self.is_gram {
            stats.find_gram_violation(tolerance)
        } else {
            stats.find_distance_violation(tolerance)
        };
        problem.map_or(Ok(stats), |problem| reject_argument(name, problem))
    }
}

/// Fails if the coordinates `rows` are a valid square distance matrix.
pub(super) fn reject_distance_matrix(
    ctx: &ExecutionContext,
    name: &str,
    rows: ArrayView2<f64>,
) -> Result<()> {
    let n = rows.nrows();
    if n != rows.ncols() || n < MIN_ROWS_TO_DETECT_DISTANCES {
        return Ok(());
    }
    let matrix = PrecomputedMatrix { view: rows.into_float_view(), is_gram: false };
    match matrix.compute_stats(ctx, name, &(0..n as u32).collect::<Vec<_>>()) {
        // The caller may have converted the entries from `f32`.
        Ok(stats) if stats.is_nonzero_distance_matrix(F32_TOLERANCE) => reject_argument(
            name,
            "looks like a matrix of distances: square and symmetric, with a zero diagonal and no \
             negative entry. If it is one, pass it with metric \"precomputed\". If its rows really \
             are features, pass scipy.spatial.distance.pdist(x) with metric \"precomputed\"",
        ),
        Err(Error::Cancelled) => Err(Error::Cancelled),
        _ => Ok(()),
    }
}

/// Returns a function that reads entry (i, j) of a square or condensed `view` with `n` rows.
fn create_accessor<T: Copy + Into<f64>>(
    view: &ArrayViewD<T>,
    n: usize,
) -> impl Fn(usize, usize) -> f64 {
    let square = view.view().into_dimensionality::<Ix2>().ok();
    let condensed = view.view().into_dimensionality::<Ix1>().ok();
    move |i, j| match (&square, &condensed) {
        (Some(square), _) => square[[i, j]].into(),
        (_, Some(condensed)) if i != j => {
            let offset = PrecomputedMatrix::get_condensed_offset(n, i.min(j));
            condensed[offset.wrapping_add(i.max(j))].into()
        }
        _ => 0.0,
    }
}

/// Accepted rounding errors, as fractions of the matrix's largest absolute entry.
#[derive(Clone, Copy)]
struct EntryTolerance {
    asymmetry: f64,
    /// For the diagonal entries and the negative entries of a distance matrix.
    near_zero: f64,
}

const F32_TOLERANCE: EntryTolerance = EntryTolerance { asymmetry: 2e-6, near_zero: 1e-3 };
const F64_TOLERANCE: EntryTolerance = EntryTolerance { asymmetry: 1e-10, near_zero: 1e-6 };

/// The value of largest magnitude seen so far, with its position.
#[derive(Clone, Copy, Default)]
struct MaxAbsEntry {
    value: f64,
    row: u32,
    column: u32,
}

impl MaxAbsEntry {
    #[inline(always)]
    fn include_entry(&mut self, entry: Self) {
        if entry.value.abs() > self.value.abs() {
            *self = entry;
        }
    }
}

/// The extrema that decide whether a matrix is a valid distance or Gram matrix.
#[derive(Clone, Copy, Default)]
pub(crate) struct ValidationStats {
    pub max_abs_entry: f64,
    asymmetry: MaxAbsEntry,
    diagonal: MaxAbsEntry,
    negative: MaxAbsEntry,
}

impl ValidationStats {
    fn merge_stats(mut self, other: Self) -> Self {
        self.max_abs_entry = self.max_abs_entry.max(other.max_abs_entry);
        self.asymmetry.include_entry(other.asymmetry);
        self.diagonal.include_entry(other.diagonal);
        self.negative.include_entry(other.negative);
        self
    }

    /// Whether the two triangles are exactly equal.
    pub fn is_symmetric(&self) -> bool {
        self.asymmetry.value == 0.0
    }

    /// Whether any diagonal entry is non-zero or any entry is negative.
    pub fn has_noise_near_zero(&self) -> bool {
        self.diagonal.value != 0.0 || self.negative.value != 0.0
    }

    fn is_nonzero_distance_matrix(&self, tolerance: EntryTolerance) -> bool {
        self.max_abs_entry > 0.0 && self.find_distance_violation(tolerance).is_none()
    }

    fn find_asymmetry(&self, tolerance: EntryTolerance) -> Option<String> {
        let MaxAbsEntry { value, row, column } = self.asymmetry;
        let difference = value.abs();
        (difference > tolerance.asymmetry * self.max_abs_entry).then(|| {
            format!(
                "is not symmetric: row {row}, column {column} differs by {difference:?} from row \
                 {column}, column {row}"
            )
        })
    }

    fn find_distance_violation(&self, tolerance: EntryTolerance) -> Option<String> {
        for (entry, kind) in [(self.diagonal, "non-zero diagonal"), (self.negative, "negative")] {
            let MaxAbsEntry { value, row, column } = entry;
            if value.abs() > tolerance.near_zero * self.max_abs_entry {
                return Some(format!(
                    "has a {kind} entry, {value:?}, in row {row}, column {column}, so it is not a \
                     matrix of distances"
                ));
            }
        }
        self.find_asymmetry(tolerance)
    }

    fn find_gram_violation(&self, tolerance: EntryTolerance) -> Option<String> {
        let problem = "has a zero diagonal and no negative entry, so it holds distances and is not a \
                       Gram matrix; pass metric \"precomputed\" instead of kernel \"precomputed\"";
        self.find_asymmetry(tolerance)
            .or_else(|| self.is_nonzero_distance_matrix(tolerance).then(|| problem.into()))
    }
}

/// Scans the entries between the first `TILE_SIDE` of `rows` and all of `rows`. A tile is read entry
/// by entry only if its vectorized extrema are unavailable or exceed those found so far.
fn scan_tile_row<T: Copy + Into<f64>>(
    ctx: &ExecutionContext,
    name: &str,
    view: &ArrayViewD<T>,
    n: usize,
    rows: &[u32],
) -> Result<ValidationStats> {
    let read_entry = create_accessor(view, n);
    // The error stays small inside the loops, and is converted only on failure.
    let read_finite = |row: u32, column: u32| match read_entry(row as usize, column as usize) {
        value if value.is_finite() => Ok(value),
        value => Err((value, Place { row: row as usize, column: Some(column as usize) })),
    };
    let to_error = |(value, position)| create_non_finite_error(name, value, position);
    let tile_rows = &rows[..TILE_SIDE.min(rows.len())];
    let mut stats = ValidationStats::default();
    let mut tile = Vec::new();
    for columns in rows.chunks(TILE_SIDE) {
        ctx.check_cancelled()?;
        if let Some(extrema) = compute_tile_extrema(ctx.simd_level, view, n, [tile_rows, columns])
            && extrema.max_abs_entry.is_finite()
            && extrema.max_asymmetry <= stats.asymmetry.value.abs()
            && extrema.min_entry >= stats.negative.value
        {
            stats.max_abs_entry = stats.max_abs_entry.max(extrema.max_abs_entry);
            continue;
        }
        tile.resize(tile_rows.len() * tile_rows.len(), 0.0);
        for (values, &i) in tile.chunks_exact_mut(tile_rows.len()).zip(tile_rows) {
            for (value, &j) in values.iter_mut().zip(columns) {
                *value = read_finite(i, j).map_err(to_error)?;
                if value.abs() > stats.max_abs_entry {
                    stats.max_abs_entry = value.abs();
                }
                if *value < 0.0 {
                    stats.negative.include_entry(MaxAbsEntry { value: *value, row: i, column: j });
                }
            }
        }
        for (index, &j) in columns.iter().enumerate().filter(|_| view.ndim() == 2) {
            for (values, &i) in tile.chunks_exact(tile_rows.len()).zip(tile_rows) {
                let difference = values[index] - read_finite(j, i).map_err(to_error)?;
                stats.asymmetry.include_entry(MaxAbsEntry { value: difference, row: i, column: j });
            }
        }
    }
    for &i in tile_rows {
        let value = read_entry(i as usize, i as usize);
        stats.diagonal.include_entry(MaxAbsEntry { value, row: i, column: i });
    }
    Ok(stats)
}

#[cold]
fn create_non_finite_error(name: &str, value: f64, position: Place) -> Error {
    if value.is_infinite() {
        return Error::Infinite { argument: name.into(), place: position };
    }
    let problem = format!(
        "has a missing value (NaN or null) in {position}; nan_policy \"omit\" drops only \
         observations whose whole row is missing"
    );
    Error::Invalid { argument: name.into(), problem }
}

/// A NaN entry makes `max_abs_entry` or `max_asymmetry` NaN.
struct TileExtrema {
    max_abs_entry: f64,
    /// The maximum of `|M[i,j] - M[j,i]|`.
    max_asymmetry: f64,
    /// The minimum entry, or zero if none is negative.
    min_entry: f64,
}

/// Returns `None` unless `view` is contiguous and the row and column `indices` are ranges on or above
/// its diagonal. Omitted rows and clusters can put the indices in any order.
fn compute_tile_extrema<T: Copy + Into<f64>>(
    simd_level: Level,
    view: &ArrayViewD<T>,
    n: usize,
    indices: [&[u32]; 2],
) -> Option<TileExtrema> {
    let are_consecutive = indices.iter().all(|axis| axis.is_sorted_by(|a, b| a + 1 == *b));
    if !are_consecutive || indices[1][0] < indices[0][0] {
        return None;
    }
    let mut ranges = indices.map(|axis| axis[0] as usize..axis[0] as usize + axis.len());
    let is_square = view.ndim() == 2;
    let entries = view.as_slice().or_else(|| {
        ranges.reverse();
        view.t().to_slice()
    })?;
    let [rows, columns] = ranges;
    let get_stored = |row: usize, columns: &Range<usize>| {
        if is_square {
            return &entries[row * n..][columns.clone()];
        }
        let offset = PrecomputedMatrix::get_condensed_offset(n, row);
        let get_index = |column: usize| offset.wrapping_add(column.max(row + 1));
        &entries[get_index(columns.start)..get_index(columns.end)]
    };
    let read_row = |row: usize, rows: &Range<usize>, columns: &Range<usize>| {
        if row + PREFETCH_ROWS < rows.end {
            let upcoming = get_stored(row + PREFETCH_ROWS, columns);
            (0..upcoming.len()).step_by(64 / size_of::<T>()).for_each(|k| prefetch(upcoming, k));
        }
        get_stored(row, columns)
    };
    let mut transpose = vec![[0.0; TILE_SIDE]; if is_square { rows.len() } else { 0 }];
    for (index, column) in columns.clone().enumerate().filter(|_| is_square) {
        let pairs = transpose.iter_mut().zip(read_row(column, &columns, &rows));
        pairs.for_each(|(target, &entry)| target[index % TILE_SIDE] = entry.into());
    }
    // As integers, magnitudes keep their order with NaN last, and negative values exceed the rest.
    let [mut max_abs, mut asymmetry, mut min_entry] = [0, 0, (-0f64).to_bits()];
    for (index, row) in rows.clone().enumerate() {
        let values = read_row(row, &rows, &columns);
        let transposed_row = transpose.get(index);
        vectorized!(simd_level, _simd => {
            let values = values.iter().map(|&value| value.into());
            (max_abs, min_entry) = values.clone().fold((max_abs, min_entry), |(max, min), value: f64| {
                (max.max(value.abs().to_bits()), min.max(value.to_bits()))
            });
            let pairs = values.zip(transposed_row.map_or(&[][..], |row| row));
            asymmetry = pairs.fold(asymmetry, |max, (a, b)| max.max((a - b).abs().to_bits()));
        });
    }
    let [max_abs_entry, max_asymmetry, min_entry] =
        [max_abs, asymmetry, min_entry].map(f64::from_bits);
    Some(TileExtrema { max_abs_entry, max_asymmetry, min_entry })
}
