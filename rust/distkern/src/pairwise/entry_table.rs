//! Stored symmetric matrices: precomputed input, cached distances, and entries between clusters.

use std::ops::Deref;

use bytemuck::Pod;
use ndarray::ArrayViewD;

use crate::error::Result;
use crate::input::{FloatView, PrecomputedMatrix, ValidationStats, factorize_codes};
use crate::runtime::{AlignedBuffer, ExecutionContext};
use crate::simd::{LANES, LaneArray, prefetch};

/// Prefetch distance. The columns' stride is too large for the hardware prefetcher.
const PREFETCH_COLUMNS: usize = 16;

enum CowBuffer<'a, T> {
    Borrowed(&'a [T]),
    Owned(AlignedBuffer<T>),
}

impl<T: Pod> Deref for CowBuffer<'_, T> {
    type Target = [T];
    #[inline(always)]
    fn deref(&self) -> &[T] {
        match self {
            Self::Borrowed(entries) => entries,
            Self::Owned(entries) => entries,
        }
    }
}

enum FloatBuffer<'a> {
    F32(CowBuffer<'a, f32>),
    F64(CowBuffer<'a, f64>),
}

/// A stored matrix of which only one triangle is read, so that it is exactly symmetric.
pub(crate) struct EntryTable<'a> {
    entries: FloatBuffer<'a>,
    /// Each row's index in the stored matrix, which decides the triangle that is read.
    ranks: Vec<u32>,
    /// If `ranks[i] <= ranks[j]`, entry (i, j) is at `row_offsets[i] + column_offsets[j]`, wrapping.
    row_offsets: Vec<usize>,
    column_offsets: Vec<usize>,
    has_diagonal: bool,
    /// Whether both triangles are stored and exactly equal, so that either may be read.
    is_symmetric: bool,
    /// Whether distances have rounding noise on the diagonal or below zero, which is read as zero.
    has_noise: bool,
}

impl<'a> EntryTable<'a> {
    /// Wraps the submatrix of `rows`. Contiguous input is not copied.
    pub fn from_precomputed(
        ctx: &ExecutionContext,
        matrix: &PrecomputedMatrix<'a>,
        rows: &[u32],
        stats: &ValidationStats,
    ) -> Result<Self> {
        let (entries, is_transposed) = match &matrix.view {
            FloatView::F32(view) => make_contiguous(ctx, view, FloatBuffer::F32)?,
            FloatView::F64(view) => make_contiguous(ctx, view, FloatBuffer::F64)?,
        };
        let n = matrix.count_rows();
        let is_square = matrix.get_shape().len() == 2;
        let get_offsets = |row: &u32| match *row as usize {
            row if !is_square => (PrecomputedMatrix::get_condensed_offset(n, row), row),
            row if is_transposed && !stats.is_symmetric() => (row * n, row),
            row => (row, row * n),
        };
        let (row_offsets, column_offsets) = rows.iter().map(get_offsets).unzip();
        Ok(Self {
            entries,
            ranks: rows.to_vec(),
            row_offsets,
            column_offsets,
            has_diagonal: is_square,
            is_symmetric: is_square && stats.is_symmetric(),
            has_noise: !matrix.is_gram && stats.has_noise_near_zero(),
        })
    }

    pub fn get_entry(&self, i: u32, j: u32) -> f64 {
        let stored = match &self.entries {
            FloatBuffer::F32(entries) => self.read_stored(entries, i, j),
            FloatBuffer::F64(entries) => self.read_stored(entries, i, j),
        };
        if self.has_noise { remove_noise(stored, i, j) } else { stored }
    }

    /// Returns a class per row. Two rows have the same class if and only if their entries are equal.
    pub fn classify_rows(&self, ctx: &ExecutionContext) -> Result<Vec<u32>> {
        let n = self.ranks.len() as u32;
        let mut classes: Vec<u32> = (0..n).collect();
        let mut representatives: Vec<(u32, f64)> = Vec::new();
        for row in 0..n {
            ctx.check_cancelled()?;
            let diagonal = self.get_entry(row, row);
            // Equal rows have M[i,i] = M[i,j] = M[j,j], which rules out most pairs.
            let is_equal = |&&(other, other_diagonal): &&(u32, f64)| {
                other_diagonal == diagonal
                    && self.get_entry(row, other) == diagonal
                    && (0..n).all(|j| self.get_entry(row, j) == self.get_entry(other, j))
            };
            match representatives.iter().find(is_equal) {
                Some(&(other, _)) => classes[row as usize] = other,
                None => representatives.push((row, diagonal)),
            }
        }
        Ok(factorize_codes(classes))
    }

    /// Sets `tile[j][lane]` to entry `(rows[lane], columns[j])`.
    #[inline(always)]
    pub fn fill_tile(&self, rows: &LaneArray<u32>, columns: &[u32], tile: &mut [LaneArray]) {
        match &self.entries {
            FloatBuffer::F32(entries) => self.copy_tile(entries, rows, columns, tile),
            FloatBuffer::F64(entries) => self.copy_tile(entries, rows, columns, tile),
        }
        if self.has_noise {
            for (lanes, &column) in tile.iter_mut().zip(columns) {
                (0..LANES).for_each(|k| lanes[k] = remove_noise(lanes[k], rows[k], column));
            }
        }
    }

    /// Sets `tile[j][lane]` to entry `(rows[lane], columns[j + lane])`.
    #[inline(always)]
    pub fn fill_diagonals(&self, rows: &[u32], columns: &[u32], tile: &mut [LaneArray]) {
        match &self.entries {
            FloatBuffer::F32(entries) => self.copy_diagonals(entries, rows, columns, tile),
            FloatBuffer::F64(entries) => self.copy_diagonals(entries, rows, columns, tile),
        }
    }

    #[inline(always)]
    fn copy_diagonals<T: Copy + Into<f64>>(
        &self,
        entries: &[T],
        rows: &[u32],
        columns: &[u32],
        tile: &mut [LaneArray],
    ) {
        for (lane, &row) in rows[..LANES].iter().enumerate() {
            for (lanes, &j) in tile.iter_mut().zip(&columns[lane..]) {
                let stored = self.read_stored(entries, row, j);
                lanes[lane] = if self.has_noise { remove_noise(stored, row, j) } else { stored };
            }
        }
    }

    #[inline(always)]
    fn read_stored<T: Copy + Into<f64>>(&self, entries: &[T], i: u32, j: u32) -> f64 {
        if i == j && !self.has_diagonal {
            return 0.0;
        }
        let is_swapped = self.is_symmetric || self.ranks[j as usize] < self.ranks[i as usize];
        let (i, j) = if is_swapped { (j, i) } else { (i, j) };
        entries[self.row_offsets[i as usize].wrapping_add(self.column_offsets[j as usize])].into()
    }

    #[inline(always)]
    fn copy_tile<T: Copy + Into<f64>>(
        &self,
        entries: &[T],
        rows: &LaneArray<u32>,
        columns: &[u32],
        tile: &mut [LaneArray],
    ) {
        let row_offsets = rows.map(|row| self.row_offsets[row as usize]);
        let transposed_offsets = rows.map(|row| self.column_offsets[row as usize]);
        let is_contiguous = (0..LANES).all(|k| row_offsets[k] == row_offsets[0].wrapping_add(k));
        let get_start = |j: u32| row_offsets[0].wrapping_add(self.column_offsets[j as usize]);
        let ranks = rows.iter().map(|&row| self.ranks[row as usize]);
        let (min_rank, max_rank) =
            ranks.fold((u32::MAX, 0), |(min, max), rank| (min.min(rank), max.max(rank)));
        for (index, (lanes, &column)) in tile.iter_mut().zip(columns).enumerate() {
            let rank = self.ranks[column as usize];
            if rank > max_rank && is_contiguous {
                if let Some(&upcoming) = columns.get(index + PREFETCH_COLUMNS) {
                    let start = get_start(upcoming);
                    for lane in [0, LANES / 2, LANES - 1] {
                        prefetch(entries, start.wrapping_add(lane));
                    }
                }
                let stored = &entries[get_start(column)..][..LANES];
                (0..LANES).for_each(|k| lanes[k] = stored[k].into());
            } else if rank > max_rank || rank < min_rank || self.is_symmetric {
                let (offsets, base) = if rank > max_rank && !self.is_symmetric {
                    (&row_offsets, self.column_offsets[column as usize])
                } else {
                    (&transposed_offsets, self.row_offsets[column as usize])
                };
                (0..LANES).for_each(|k| lanes[k] = entries[offsets[k].wrapping_add(base)].into());
            } else {
                (0..LANES).for_each(|k| lanes[k] = self.read_stored(entries, rows[k], column));
            }
        }
    }
}

#[inline(always)]
fn remove_noise(distance: f64, row: u32, column: u32) -> f64 {
    if row == column || distance < 0.0 { 0.0 } else { distance }
}

/// Returns the entries of `view` as one slice, and whether that is in column-major order.
fn make_contiguous<'a, T: Pod>(
    ctx: &ExecutionContext,
    view: &ArrayViewD<'a, T>,
    wrap: fn(CowBuffer<'a, T>) -> FloatBuffer<'a>,
) -> Result<(FloatBuffer<'a>, bool)> {
    if let Some(entries) = view.to_slice().or_else(|| view.clone().reversed_axes().to_slice()) {
        return Ok((wrap(CowBuffer::Borrowed(entries)), !view.is_standard_layout()));
    }
    let mut copy = AlignedBuffer::new_reserved(ctx, view.len())?;
    for (target, row) in copy.chunks_mut(view.shape()[view.ndim() - 1]).zip(view.rows()) {
        ctx.check_cancelled()?;
        target.iter_mut().zip(row).for_each(|(target, &entry)| *target = entry);
    }
    Ok((wrap(CowBuffer::Owned(copy)), false))
}

/// A writable upper triangle with its diagonal. Each row panel stores one lane array per column,
/// from the panel's first row on.
pub(super) struct PackedTriangle {
    entries: AlignedBuffer<f64>,
    n: usize,
}

impl PackedTriangle {
    /// Creates a triangle of zeros.
    pub fn new(ctx: &ExecutionContext, n: usize) -> Result<Self> {
        let entries = AlignedBuffer::new_reserved(ctx, Self::count_lane_arrays(n) * LANES)?;
        Ok(Self { entries, n })
    }

    pub fn count_lane_arrays(n: usize) -> usize {
        (0..n).step_by(LANES).map(|start| n - start).sum()
    }

    /// Returns the index of entry (`row`, `column`), which must not be left of the row's panel.
    #[inline(always)]
    fn get_index(&self, row: usize, column: usize) -> usize {
        let panel = row / LANES;
        (panel * self.n + column - LANES * panel * (panel + 1) / 2) * LANES + row % LANES
    }

    /// Yields each row panel with the index of its first row.
    pub fn split_panels(&mut self) -> impl Iterator<Item = (usize, &mut [LaneArray])> {
        let n = self.n;
        let mut remaining = self.entries.as_chunks_mut().0;
        (0..n).step_by(LANES).filter_map(move |i| Some((i, remaining.split_off_mut(..n - i)?)))
    }

    /// Yields the entries of `row` from the diagonal on.
    #[inline(always)]
    pub fn iter_row_mut(&mut self, row: usize) -> impl Iterator<Item = &mut f64> {
        let start = self.get_index(row, row) / LANES;
        let panel = &mut self.entries.as_chunks_mut::<LANES>().0[start..][..self.n - row];
        panel.iter_mut().map(move |lanes| &mut lanes[row % LANES])
    }

    pub fn get_mut(&mut self, i: usize, j: usize) -> &mut f64 {
        let index = self.get_index(i.min(j), i.max(j));
        &mut self.entries[index]
    }

    pub fn has_negative_entry(&self) -> bool {
        self.entries.iter().any(|&entry| entry < 0.0)
    }

    pub fn into_table(self) -> EntryTable<'static> {
        EntryTable {
            ranks: (0..self.n as u32).collect(),
            row_offsets: (0..self.n).map(|row| self.get_index(row, 0)).collect(),
            column_offsets: (0..self.n).map(|column| column * LANES).collect(),
            entries: FloatBuffer::F64(CowBuffer::Owned(self.entries)),
            has_diagonal: true,
            is_symmetric: false,
            has_noise: false,
        }
    }
}
