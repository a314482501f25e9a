//! Dense and sparse input tables, and the extraction of their columns' non-zero entries.

use std::ops::Range;
use std::sync::Arc;

use ndarray::{Array2, ArrayView2, Ix2, ShapeBuilder};

use crate::error::{Error, Place, Result, reject_argument};
use crate::input::{Block, CovariantView, NanPolicy, select_usable_rows};
use crate::runtime::ExecutionContext;

/// Columns per task, except for CSR matrices, where each task scans every row.
const COLUMNS_PER_TASK: usize = 16;
/// A chunk of columns is `1 / CHUNK_COUNT` of the table, but at least `MIN_CHUNK_BYTES`.
const CHUNK_COUNT: usize = 8;
const MIN_CHUNK_BYTES: usize = 64 << 20;

/// A screen's table, with one column per test. Array views and [`Sparse`] convert into it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Table<'a> {
    /// A view in any layout.
    Dense(CovariantView<'a, f64, Ix2>),
    /// A CSC or CSR matrix.
    Sparse(Sparse<'a>),
}

impl<'a> From<ArrayView2<'a, f64>> for Table<'a> {
    fn from(table: ArrayView2<'a, f64>) -> Self {
        Self::Dense(table)
    }
}

impl<'a> From<Sparse<'a>> for Table<'a> {
    fn from(table: Sparse<'a>) -> Self {
        Self::Sparse(table)
    }
}

/// A column's non-zero entries and their row indices.
#[derive(Default)]
pub(super) struct ColumnEntries {
    pub rows: Vec<u32>,
    pub values: Vec<f64>,
}

impl ColumnEntries {
    pub const ENTRY_BYTES: usize = size_of::<u32>() + size_of::<f64>();

    fn push_nonzero(&mut self, row: usize, value: f64) {
        if value != 0.0 {
            self.rows.push(row as u32);
            self.values.push(value);
        }
    }

    /// Sums the duplicate entries of each row, in storage order.
    fn sum_duplicates(self, column: usize, sum: fn(f64, f64) -> f64) -> Result<Self> {
        if self.rows.is_sorted_by(|a, b| a < b) {
            return Ok(self);
        }
        let mut entries: Vec<(u32, f64)> = self.rows.into_iter().zip(self.values).collect();
        entries.sort_by_key(|entry| entry.0);
        let mut merged = Self::default();
        for run in entries.chunk_by(|a, b| a.0 == b.0) {
            let row = run[0].0 as usize;
            let value = run.iter().fold(0.0, |total, entry| sum(total, entry.1));
            if value.is_infinite() {
                let place = Place { row, column: Some(column) };
                return Err(Error::Infinite { argument: "table".into(), place });
            }
            merged.push_nonzero(row, value);
        }
        Ok(merged)
    }

    /// Stacks `columns` into a dense `n`-row array.
    pub fn stack_dense<'c>(
        n: usize,
        columns: impl ExactSizeIterator<Item = &'c Self>,
    ) -> Array2<f64> {
        let mut dense = Array2::zeros((n, columns.len()).f());
        for (mut dense, Self { rows, values }) in dense.columns_mut().into_iter().zip(columns) {
            rows.iter().zip(values).for_each(|(&row, &value)| dense[row as usize] = value);
        }
        dense
    }
}

impl Table<'_> {
    /// Rows and columns.
    pub(super) fn shape(&self) -> (usize, usize) {
        match self {
            Self::Dense(table) => table.dim(),
            Self::Sparse(table) => table.shape,
        }
    }

    pub(super) fn entry_bytes(&self) -> usize {
        match self {
            Self::Dense(_) => size_of::<f64>(),
            Self::Sparse(table) => table.entry_bytes,
        }
    }

    pub(super) fn total_bytes(&self) -> usize {
        match self {
            Self::Dense(table) => table.len().saturating_mul(size_of::<f64>()),
            Self::Sparse(table) => table.entry_count() * table.entry_bytes,
        }
    }

    /// The maximum bytes of extracted columns to hold at a time.
    pub(super) fn max_chunk_bytes(&self, ctx: &ExecutionContext) -> usize {
        ctx.limit_to_available(MIN_CHUNK_BYTES.max(self.total_bytes() / CHUNK_COUNT), 4)
    }

    /// Validates every entry, and returns the number of stored entries in each column.
    pub(super) fn validate_entries(
        &self,
        ctx: &ExecutionContext,
        policy: NanPolicy,
    ) -> Result<Vec<usize>> {
        let (n, width) = self.shape();
        let validate_dense = |table: ArrayView2<f64>| {
            select_usable_rows(ctx, &[&Block::from(table).with_name("table")], &[], policy)
        };
        let table = match self {
            Self::Dense(table) => return validate_dense(*table).map(|_| vec![n; width]),
            Self::Sparse(table) => table,
        };
        drop(ctx.reserve_bytes(width.saturating_mul(size_of::<usize>()))?);
        let mut counts = vec![0; width];
        let mut is_out_of_bounds = false;
        let mut first_invalid = None;
        for major in 0..table.major_len() {
            ctx.check_cancelled_every(64, major)?;
            table.visit_entries(major, 0..usize::MAX, &mut |index, value| {
                let (row, column) = if table.by_rows { (major, index) } else { (index, major) };
                match counts.get_mut(column).filter(|_| row < n) {
                    Some(count) => *count += 1,
                    None => is_out_of_bounds = true,
                }
                if !value.is_finite() && (value.is_infinite() || policy == NanPolicy::Raise) {
                    let invalid_entry = (row, column, value.is_nan());
                    first_invalid = Some(invalid_entry.min(first_invalid.unwrap_or(invalid_entry)));
                }
            });
        }
        if is_out_of_bounds {
            let reason = "is not a valid sparse matrix: an index is outside its shape";
            return reject_argument("table", reason);
        }
        if let Some((row, column, is_missing)) = first_invalid {
            let argument = "table".into();
            let place = Place { row, column: (width > 1).then_some(column) };
            if is_missing {
                return Err(Error::Missing { argument, place });
            }
            return Err(Error::Infinite { argument, place });
        }
        // Detect a distance matrix passed as data. It has few zeros, so densifying it is cheap.
        if n == width && table.entry_count() >= n.saturating_mul(n) / 2 {
            let sparse_bytes = table.entry_count() * ColumnEntries::ENTRY_BYTES;
            let _copies = ctx.reserve_bytes(n * n * size_of::<f64>() + sparse_bytes)?;
            let columns = self.extract_columns(ctx, &(0..n).collect::<Vec<_>>(), &counts)?;
            validate_dense(ColumnEntries::stack_dense(n, columns.iter()).view())?;
        }
        Ok(counts)
    }

    /// Extracts `columns`, which must be ascending. `counts` is from [`Self::validate_entries`].
    pub(super) fn extract_columns(
        &self,
        ctx: &ExecutionContext,
        columns: &[usize],
        counts: &[usize],
    ) -> Result<Vec<ColumnEntries>> {
        let columns_per_worker = columns.len().div_ceil(ctx.worker_count()).max(1);
        let is_csr = matches!(self, Self::Sparse(table) if table.by_rows);
        let task_len = if is_csr { columns_per_worker } else { COLUMNS_PER_TASK };
        let cost_ns = 4.0 * columns.iter().map(|&column| counts[column]).sum::<usize>() as f64;
        let parts = ctx.map_parallel(columns.chunks(task_len), cost_ns, |ctx, columns| {
            let allocate = |&column: &usize| ColumnEntries {
                rows: Vec::with_capacity(counts[column]),
                values: Vec::with_capacity(counts[column]),
            };
            let mut output: Vec<ColumnEntries> = columns.iter().map(allocate).collect();
            let table = match self {
                Self::Dense(table) => {
                    for (row, values) in table.rows().into_iter().enumerate() {
                        ctx.check_cancelled_every(1 << 14, row)?;
                        for (output, &column) in output.iter_mut().zip(columns) {
                            output.push_nonzero(row, values[column]);
                        }
                    }
                    return Ok(output);
                }
                Self::Sparse(table) => table,
            };
            if table.by_rows {
                let column_range = columns[0]..columns[columns.len() - 1] + 1;
                let mut slots = vec![usize::MAX; column_range.len()];
                for (slot, column) in columns.iter().enumerate() {
                    slots[column - column_range.start] = slot;
                }
                for row in 0..table.major_len() {
                    ctx.check_cancelled_every(64, row)?;
                    table.visit_entries(row, column_range.clone(), &mut |column, value| {
                        if let Some(output) = output.get_mut(slots[column - column_range.start]) {
                            output.push_nonzero(row, value);
                        }
                    });
                }
            } else {
                for (output, &column) in output.iter_mut().zip(columns) {
                    let mut push_entry = |row, value| output.push_nonzero(row, value);
                    table.visit_entries(column, 0..usize::MAX, &mut push_entry);
                }
            }
            let merge =
                |(output, &column): (ColumnEntries, _)| output.sum_duplicates(column, table.sum);
            output.into_iter().zip(columns).map(merge).collect()
        })?;
        Ok(parts.into_iter().flatten().collect())
    }
}

/// A type of number that a [`Sparse`] table may store.
pub trait Number: Copy + Send + Sync {
    /// The nearest `f64`.
    fn widened(self) -> f64;
    /// The sum of two widened numbers, in this type's own arithmetic.
    fn sum(a: f64, b: f64) -> f64;
}

macro_rules! impl_number {
    ($add:path => $($number:ty),+) => {$(
        impl Number for $number {
            fn widened(self) -> f64 {
                self as f64
            }
            fn sum(a: f64, b: f64) -> f64 {
                $add(a as Self, b as Self) as f64
            }
        }
    )+};
}
impl_number!(std::ops::Add::add => f32, f64);
impl_number!(Self::wrapping_add => i8, i16, i32, i64, u8, u16, u32, u64);

impl Number for bool {
    fn widened(self) -> f64 {
        self.into()
    }
    fn sum(a: f64, b: f64) -> f64 {
        a.max(b)
    }
}

/// The stored entries, with their index and value types erased.
trait SparseEntries: Send + Sync {
    /// Visits the entries at `offsets` whose index is in `indices`. A negative index is read as
    /// `usize::MAX - 1`.
    fn visit_entries(&self, offsets: Range<usize>, indices: Range<usize>, visitor: Visitor);
}

/// Receives the index and the value of an entry.
type Visitor<'v> = &'v mut dyn FnMut(usize, f64);

impl<I: Copy + Send + Sync + TryInto<usize>, V: Number> SparseEntries for (&[I], &[V]) {
    fn visit_entries(&self, offsets: Range<usize>, indices: Range<usize>, visitor: Visitor) {
        for (&index, value) in self.0[offsets.clone()].iter().zip(&self.1[offsets]) {
            let index = index.try_into().unwrap_or(usize::MAX - 1);
            if indices.contains(&index) {
                visitor(index, value.widened());
            }
        }
    }
}

/// A sparse table, borrowed as the three arrays of a CSC or CSR matrix.
///
/// Indices may be in any order. Duplicate entries are summed, and explicit zeros are allowed.
///
/// ```
/// use distkern::screen::{self, Settings, Sparse, Test};
///
/// // Twelve rows. The first column is 2 in the last six, and the second is 1 in two rows.
/// let (starts, rows) = ([0, 6, 8], [6, 7, 8, 9, 10, 11, 0, 7]);
/// let values = [2f32, 2.0, 2.0, 2.0, 2.0, 2.0, 1.0, 1.0];
/// let table = Sparse::by_columns((12, 2), &starts, &rows, &values)?;
/// let groups = distkern::Labels::new((0..12).map(|row| row < 6));
/// let result = screen::columns_by_groups(table, groups, &Settings::new(Test::EnergyDistance))?;
/// assert_eq!([result.rows[0].pvalue, result.rows[1].pvalue], [2.0 / 924.0, 1.0]);
/// # Ok::<(), distkern::Error>(())
/// ```
#[derive(Clone)]
pub struct Sparse<'a> {
    shape: (usize, usize),
    /// Whether the major axis is the rows (CSR) or the columns (CSC).
    by_rows: bool,
    starts: Arc<[usize]>,
    entries: Arc<dyn SparseEntries + 'a>,
    entry_bytes: usize,
    sum: fn(f64, f64) -> f64,
}

impl<'a> Sparse<'a> {
    /// A CSC matrix: column j has `rows` and `values` from `starts[j]` up to `starts[j + 1]`.
    pub fn by_columns<I: Copy + Send + Sync + TryInto<usize>, V: Number>(
        shape: (usize, usize),
        starts: &[impl Copy + TryInto<usize>],
        rows: &'a [I],
        values: &'a [V],
    ) -> Result<Self> {
        let starts: Option<Arc<[usize]>> =
            starts.iter().map(|&start| start.try_into().ok()).collect();
        let is_valid = |starts: &Arc<[usize]>| {
            starts.len().checked_sub(1) == Some(shape.1)
                && starts.is_sorted()
                && starts[shape.1] <= rows.len().min(values.len())
        };
        let Some(starts) = starts.filter(is_valid) else {
            return reject_argument(
                "table",
                "is not a valid sparse matrix: its index pointers must be ascending, at most the \
                 number of entries, and one more in number than the major axis's length",
            );
        };
        let entries = Arc::new((rows, values));
        let entry_bytes = size_of::<I>() + size_of::<V>();
        Ok(Self { shape, by_rows: false, starts, entries, entry_bytes, sum: V::sum })
    }

    /// A CSR matrix: row i has `columns` and `values` from `starts[i]` up to `starts[i + 1]`.
    pub fn by_rows<I: Copy + Send + Sync + TryInto<usize>, V: Number>(
        shape: (usize, usize),
        starts: &[impl Copy + TryInto<usize>],
        columns: &'a [I],
        values: &'a [V],
    ) -> Result<Self> {
        let transposed = Self::by_columns((shape.1, shape.0), starts, columns, values)?;
        Ok(Self { shape, by_rows: true, ..transposed })
    }

    fn major_len(&self) -> usize {
        self.starts.len() - 1
    }

    fn entry_count(&self) -> usize {
        self.starts[self.major_len()]
    }

    /// Visits the index and value of each entry of slice `major` whose index is in `indices`.
    fn visit_entries(&self, major: usize, indices: Range<usize>, visitor: Visitor) {
        self.entries.visit_entries(self.starts[major]..self.starts[major + 1], indices, visitor);
    }
}

impl std::fmt::Debug for Sparse<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Sparse({:?}, {} entries)", self.shape, self.entry_count())
    }
}
