//! Reads a matrix in tiles, and runs parallel passes over them in linear memory.
//!
//! A row panel is sixteen rows, one per lane. A tile is a row panel's entries in up to
//! [`TILE_COLUMNS`] columns, with one lane array per column.

use std::ops::Range;

use super::matrix::Matrix;
use crate::error::Result;
use crate::runtime::{AlignedBuffer, ExecutionContext};
use crate::simd::*;

/// Two tiles of this many columns fit in the L1 cache.
pub(crate) const TILE_COLUMNS: usize = 128;

/// Computes the entries of one row panel. An entry has the same bits at any position in a tile, and
/// on either side of the diagonal.
pub(crate) struct TileReader<'m> {
    matrix: &'m Matrix<'m>,
    rows: LaneArray<u32>,
    /// The transposed coordinates of `rows`. Empty if entries are read from a table.
    panel: AlignedBuffer<LaneArray>,
    /// For a sum of matrices: each term's coefficient and reader.
    term_readers: Vec<(f64, TileReader<'m>)>,
}

impl TileReader<'_> {
    /// Selects the first sixteen of `rows`. If there are fewer, the last one is repeated.
    pub fn set_rows(&mut self, rows: &[u32]) {
        self.rows = std::array::from_fn(|lane| rows[lane.min(rows.len() - 1)]);
        if let Some(points) = self.matrix.source.points() {
            points.pack_panel(&self.rows, &mut self.panel);
        }
        self.term_readers.iter_mut().for_each(|(_, reader)| reader.set_rows(rows));
    }

    /// Writes one lane array for each of `columns` to the start of `tile`.
    pub fn fill_tile(&self, columns: &[u32], tile: &mut [LaneArray]) {
        let source = &self.matrix.source;
        let tile = &mut tile[..columns.len()];
        if !self.term_readers.is_empty() {
            return self.fill_sum(columns, tile);
        }
        vectorized!(source.simd_level, simd => {
            if let Some(table) = source.get_table() {
                table.fill_tile(&self.rows, columns, tile);
            } else if let Some(points) = source.points() {
                points.fill_tile(simd, &self.panel, columns, tile);
            }
            self.matrix.transform.apply_to_tile(simd, self.matrix.factors, tile);
        });
    }

    /// Calls `visit` with each tile of `columns`, and with the tile's offset in `columns`.
    pub fn scan_columns(
        &self,
        ctx: &ExecutionContext,
        columns: &[u32],
        scratch: &mut [LaneArray],
        mut visit: impl FnMut(usize, &mut [LaneArray]),
    ) -> Result<()> {
        for (index, columns) in columns.chunks(TILE_COLUMNS).enumerate() {
            ctx.check_cancelled_every(64, index)?;
            self.fill_tile(columns, scratch);
            visit(index * TILE_COLUMNS, &mut scratch[..columns.len()]);
        }
        Ok(())
    }

    fn fill_sum(&self, columns: &[u32], tile: &mut [LaneArray]) {
        let mut term = [[0.0; LANES]; 2 * LANES];
        tile.fill([0.0; LANES]);
        for (columns, sums) in columns.chunks(term.len()).zip(tile.chunks_mut(term.len())) {
            for (coefficient, reader) in &self.term_readers {
                reader.fill_tile(columns, &mut term);
                vectorized!(self.matrix.source.simd_level, simd => add_term(simd, *coefficient, &term, sums));
            }
        }
    }
}

/// Adds `coefficient * term` to `sums`.
#[inline(always)]
pub(super) fn add_term<S: Simd>(
    simd: S,
    coefficient: f64,
    term: &[LaneArray],
    sums: &mut [LaneArray],
) {
    for (sum, lanes) in sums.iter_mut().zip(term) {
        *sum = (F64x16::load(simd, lanes) * coefficient + F64x16::load(simd, sum)).to_array();
    }
}

/// A matrix with its rows and columns permuted by `order`.
#[derive(Clone, Copy)]
pub(crate) struct PermutedView<'m> {
    pub matrix: &'m Matrix<'m>,
    pub order: &'m [u32],
}

impl Matrix<'_> {
    pub fn create_reader(&self) -> Result<TileReader<'_>> {
        let term_readers =
            self.get_terms().iter().map(|term| Ok((term.0, term.1.create_reader()?)));
        let term_readers = term_readers.collect::<Result<_>>()?;
        let panel = AlignedBuffer::new_zeroed(self.source.count_computed_columns())?;
        Ok(TileReader { matrix: self, rows: [0; LANES], panel, term_readers })
    }

    /// Creates a reader, and a buffer for one of its tiles.
    pub(super) fn create_scratch(&self) -> Result<(TileReader<'_>, AlignedBuffer<LaneArray>)> {
        Ok((self.create_reader()?, AlignedBuffer::new_zeroed(TILE_COLUMNS.min(self.n()))?))
    }

    pub fn compute_entry(&self, row: u32, column: u32) -> Result<f64> {
        let mut reader = self.create_reader()?;
        let mut tile = [[0.0; LANES]];
        reader.set_rows(&[row]);
        reader.fill_tile(&[column], &mut tile);
        Ok(tile[0][0])
    }

    pub fn as_view(&self) -> PermutedView<'_> {
        PermutedView { matrix: self, order: &self.source.row_indices }
    }

    /// Visits every row's entries in `columns`; [`for_each_tile`] visits only the upper triangle.
    /// Each row panel takes one of `states`. `visit` receives that state, the panel's rows, the tile's
    /// offset in `columns`, and the tile. Returns the states.
    pub fn for_each_row_panel<T: Send>(
        &self,
        ctx: &ExecutionContext,
        (columns, cost_ns): (&[u32], f64),
        states: impl Iterator<Item = T> + Send,
        visit: impl Fn(&mut T, &[u32], usize, &mut [LaneArray]) + Sync,
    ) -> Result<Vec<T>> {
        let panels = self.source.row_indices.chunks(LANES).zip(states);
        let create_scratch = || {
            Ok((self.create_reader()?, AlignedBuffer::new_zeroed(TILE_COLUMNS.min(columns.len()))?))
        };
        ctx.map_with_scratch(panels, cost_ns, create_scratch, |ctx, (reader, tile), task| {
            let (rows, mut state) = task;
            reader.set_rows(rows);
            let visit_tile = |offset, tile: &mut _| visit(&mut state, rows, offset, tile);
            reader.scan_columns(ctx, columns, tile, visit_tile)?;
            Ok(state)
        })
    }

    /// Multiplies the matrix by each of `vectors`. Sums are compensated after every eight terms.
    pub fn multiply_vectors(
        &self,
        ctx: &ExecutionContext,
        vectors: &[Vec<f64>],
    ) -> Result<Vec<Vec<f64>>> {
        let n = self.n();
        let columns = &self.source.row_indices;
        let cost_ns = self.estimate_cost_ns(n * n) + (n * n * vectors.len()) as f64 / 16.0;
        let zeros = std::iter::repeat(vec![CompensatedLaneSums::default(); vectors.len()]);
        let panels = self.for_each_row_panel(ctx, (columns, cost_ns), zeros, |sums, _, offset, tile| {
            vectorized!(ctx.simd_level, simd => for (sum, vector) in sums.iter_mut().zip(vectors) {
                for (chunk, factors) in tile.chunks(8).zip(vector[offset..].chunks(8)) {
                    let mut partial = F64x16::splat(simd, 0.0);
                    for (lanes, &factor) in chunk.iter().zip(factors) {
                        partial = F64x16::load(simd, lanes).mul_add(F64x16::splat(simd, factor), partial);
                    }
                    sum.add_terms(simd, partial);
                }
            });
        })?;
        let get_entry =
            |k: usize, row: usize| panels[row / LANES][k].get_lane(row % LANES).to_f64();
        Ok((0..vectors.len()).map(|k| (0..n).map(|row| get_entry(k, row)).collect()).collect())
    }
}

/// The position of a tile: sixteen rows from `first_row`, and `columns` that start no earlier.
#[derive(Clone)]
pub(crate) struct TileSpan {
    pub first_row: usize,
    pub columns: Range<usize>,
}

/// `UPPER_TRIANGLE_MASK[j][lane]` is 1 if `lane < j`, else 0.
static UPPER_TRIANGLE_MASK: [LaneArray; LANES] = {
    let mut mask = [[0.0; LANES]; LANES];
    let mut j = 1;
    while j < LANES {
        mask[j] = mask[j - 1];
        mask[j][j - 1] = 1.0;
        j += 1;
    }
    mask
};

impl TileSpan {
    /// Zeroes the lanes of `column` that are on or below the diagonal, padding included.
    #[inline(always)]
    pub fn mask_column<S: Simd>(&self, simd: S, column: usize, values: F64x16<S>) -> F64x16<S> {
        match UPPER_TRIANGLE_MASK.get(column - self.first_row) {
            Some(mask) => values * F64x16::load(simd, mask),
            None => values,
        }
    }

    /// Zeroes the entries of `tile` that are on or below the diagonal.
    pub fn mask_tile(&self, tile: &mut [LaneArray]) {
        for (lanes, column) in tile.iter_mut().zip(self.columns.start..self.first_row + LANES) {
            lanes[column - self.first_row..].fill(0.0);
        }
    }
}

/// Returns the first sixteen of `values`, padded with zeros.
#[inline(always)]
pub(crate) fn pad_to_lanes<T: Copy + Default>(values: &[T]) -> LaneArray<T> {
    values.first_chunk().copied().unwrap_or_else(|| {
        std::array::from_fn(|lane| values.get(lane).copied().unwrap_or_default())
    })
}

/// Loads `values` at the first sixteen of `rows`. As in a [`TileReader`], the last row is repeated.
#[inline(always)]
pub(crate) fn gather_lanes<S: Simd>(simd: S, values: &[f64], rows: &[u32]) -> F64x16<S> {
    F64x16::load(simd, &std::array::from_fn(|lane| values[rows[lane.min(rows.len() - 1)] as usize]))
}

/// Zeroes the entries of the matrix's diagonal that `tile` contains.
pub(crate) fn clear_diagonal(first_row: usize, first_column: usize, tile: &mut [LaneArray]) {
    for column in first_column.max(first_row)..(first_column + tile.len()).min(first_row + LANES) {
        tile[column - first_column][column - first_row] = 0.0;
    }
}

/// Depends only on `n`, so that sums are bitwise equal for any number of threads.
pub(crate) fn count_tile_tasks(n: usize) -> usize {
    (n / 96).clamp(1, 16) * 2
}

/// Visits every pair of rows once. `visit` receives its task's state, and the concatenated tiles of
/// all `views`, which are zero on and below the diagonal. Returns the tasks' states.
pub(crate) fn for_each_tile<T: Send>(
    ctx: &ExecutionContext,
    views: &[PermutedView],
    task_count: usize,
    create_state: impl Fn() -> T + Sync,
    visit: impl Fn(&mut T, &TileSpan, &mut [LaneArray]) + Sync,
) -> Result<Vec<T>> {
    let n = views[0].order.len();
    let create_scratch = || {
        let readers = views.iter().map(|view| view.matrix.create_reader());
        let readers = readers.collect::<Result<Vec<_>>>()?;
        Ok((readers, AlignedBuffer::<LaneArray>::new_zeroed(views.len() * TILE_COLUMNS.min(n))?))
    };
    let cost_ns = views.iter().map(|view| 1.5 * view.matrix.estimate_cost_ns(n * n / 2)).sum();
    ctx.map_with_scratch(0..task_count, cost_ns, create_scratch, |ctx, (readers, buffer), task| {
        let mut state = create_state();
        for first_row in (task * LANES..n).step_by(task_count * LANES) {
            for (reader, view) in readers.iter_mut().zip(views) {
                reader.set_rows(&view.order[first_row..]);
            }
            for (step, first_column) in (first_row..n).step_by(TILE_COLUMNS).enumerate() {
                if step % 16 == 0 && n > 4 * TILE_COLUMNS {
                    ctx.check_cancelled()?;
                }
                let columns = first_column..n.min(first_column + TILE_COLUMNS);
                let span = TileSpan { first_row, columns };
                let tiles = &mut buffer[..views.len() * span.columns.len()];
                for (k, tile) in tiles.chunks_exact_mut(span.columns.len()).enumerate() {
                    readers[k].fill_tile(&views[k].order[span.columns.clone()], tile);
                    span.mask_tile(tile);
                }
                visit(&mut state, &span, tiles);
            }
        }
        Ok(state)
    })
}
