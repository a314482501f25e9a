//! Sums over a submatrix of the pooled matrix: within one set of rows, or between two.

use crate::error::Result;
use crate::numeric::DoubleDouble;
use crate::pairwise::{
    Matrix, PermutedView, RowSums, TILE_COLUMNS, TileSpan, UCentering, count_tile_tasks,
    for_each_tile,
};
use crate::runtime::{AlignedBuffer, ExecutionContext};
use crate::simd::*;

/// The number of columns that stay in cache while every row panel is paired with them.
const COLUMN_BLOCK_LEN: usize = 8 * TILE_COLUMNS;

/// The largest magnitude and the sum of squares of some entries.
#[derive(Clone, Copy, Default)]
pub(super) struct EntryNorms {
    pub max_abs: f64,
    pub squares: DoubleDouble,
}

impl EntryNorms {
    #[inline(always)]
    pub fn add_tile<S: Simd>(&mut self, simd: S, tile: &[LaneArray]) {
        let mut max_abs = F64x16::splat(simd, self.max_abs);
        let mut squares = [F64x16::splat(simd, 0.0); 2];
        for column in tile {
            let values = F64x16::load(simd, column);
            max_abs = max_abs.max(values.abs());
            squares = [squares[1], values.mul_add(values, squares[0])];
        }
        self.max_abs = max_abs.reduce_max();
        self.squares += (squares[0] + squares[1]).reduce_sum();
    }

    pub fn from_tasks(tasks: impl Iterator<Item = Self> + Clone) -> Self {
        let max_abs = tasks.clone().map(|task| task.max_abs).fold(0.0, f64::max);
        Self { max_abs, squares: tasks.map(|task| task.squares).sum() }
    }
}

/// Adds every column of `tile` to `sum`.
#[inline(always)]
pub(super) fn add_columns<S: Simd>(simd: S, tile: &[LaneArray], sum: &mut CompensatedLaneSums) {
    // A local copy stays in registers.
    let mut local = *sum;
    for column in tile {
        local.add_terms(simd, F64x16::load(simd, column));
    }
    *sum = local;
}

/// The sums of a submatrix's entries, with each pair of rows counted once.
pub(super) struct SubmatrixSums {
    /// In the order in which the rows were given.
    pub row_sums: Vec<f64>,
    pub total: DoubleDouble,
    pub norms: EntryNorms,
}

/// One task's part of a [`SubmatrixSums`].
struct SubmatrixAccumulator {
    rows: RowSums,
    total: CompensatedLaneSums,
    norms: EntryNorms,
}

impl SubmatrixAccumulator {
    fn new(row_count: usize) -> Self {
        Self { rows: RowSums::new(row_count), total: Default::default(), norms: Default::default() }
    }

    fn add_tile(&mut self, level: Level, span: &TileSpan, tile: &[LaneArray]) {
        vectorized!(level, simd => {
            add_columns(simd, tile, &mut self.total);
            self.rows.add_tile(simd, span, tile);
            self.norms.add_tile(simd, tile);
        });
    }

    /// The sums of all `tasks`, with those of the first `row_count` rows.
    fn merge_tasks(tasks: &[Self], row_count: usize) -> SubmatrixSums {
        SubmatrixSums {
            row_sums: RowSums::merge_tasks(row_count, tasks.iter().map(|task| &task.rows)),
            total: tasks.iter().map(|task| task.total.sum_lanes()).sum(),
            norms: EntryNorms::from_tasks(tasks.iter().map(|task| task.norms)),
        }
    }
}

/// Reads a matrix or, with a `centering`, the matrix minus those row effects.
#[derive(Clone, Copy)]
pub(super) struct SubmatrixReader<'m> {
    pub matrix: &'m Matrix<'m>,
    pub centering: Option<&'m UCentering>,
}

impl<'m> SubmatrixReader<'m> {
    pub fn new(matrix: &'m Matrix<'m>) -> Self {
        Self { matrix, centering: None }
    }

    pub fn center_tile(&self, rows: &[u32], columns: &[u32], tile: &mut [LaneArray]) {
        if let Some(centering) = self.centering {
            let level = self.matrix.source.simd_level;
            vectorized!(level, simd => centering.center_tile(simd, rows, columns, tile));
        }
    }

    /// Sums over the pairs of distinct `rows`.
    pub fn sum_within(&self, ctx: &ExecutionContext, rows: &[u32]) -> Result<SubmatrixSums> {
        let views = [PermutedView { matrix: self.matrix, order: rows }];
        let init = || SubmatrixAccumulator::new(rows.len());
        let tasks =
            for_each_tile(ctx, &views, count_tile_tasks(rows.len()), init, |sums, span, tile| {
                self.center_tile(&rows[span.first_row..], &rows[span.columns.clone()], tile);
                span.mask_tile(tile);
                sums.add_tile(ctx.simd_level, span, tile);
            })?;
        Ok(SubmatrixAccumulator::merge_tasks(&tasks, rows.len()))
    }

    /// Sums over `rows` x `columns`, which are disjoint. The work is split by `columns`, so that
    /// should be the longer list. The row sums of the `columns` follow those of the `rows`.
    pub fn sum_between(
        &self,
        ctx: &ExecutionContext,
        rows: &[u32],
        columns: &[u32],
    ) -> Result<SubmatrixSums> {
        let task_len = columns.len().div_ceil(count_tile_tasks(columns.len()));
        let chunks = columns.chunks(task_len.next_multiple_of(COLUMN_BLOCK_LEN));
        // The index of a task's first column in its row sums.
        let offset = rows.len().next_multiple_of(LANES);
        let cost_ns = self.matrix.estimate_cost_ns(offset * columns.len());
        let init = || Ok((self.matrix.create_reader()?, AlignedBuffer::new_zeroed(TILE_COLUMNS)?));
        let tasks =
            ctx.map_with_scratch(chunks.clone(), cost_ns, init, |ctx, (reader, tile), chunk| {
                let mut sums = SubmatrixAccumulator::new(offset + chunk.len());
                for (k, block) in chunk.chunks(COLUMN_BLOCK_LEN).enumerate() {
                    for (first_row, panel) in (0..).step_by(LANES).zip(rows.chunks(LANES)) {
                        ctx.check_cancelled()?;
                        reader.set_rows(panel);
                        reader.scan_columns(ctx, block, tile, |first, tile| {
                            self.center_tile(panel, &block[first..], tile);
                            if panel.len() < LANES {
                                let count = panel.len();
                                vectorized!(ctx.simd_level, simd => truncate_lanes(simd, count, tile));
                            }
                            let start = offset + k * COLUMN_BLOCK_LEN + first;
                            let span = TileSpan { first_row, columns: start..start + tile.len() };
                            sums.add_tile(ctx.simd_level, &span, tile);
                        })?;
                    }
                }
                Ok(sums)
            })?;
        let mut sums = SubmatrixAccumulator::merge_tasks(&tasks, rows.len());
        for (task, chunk) in tasks.iter().zip(chunks) {
            sums.row_sums
                .extend((0..chunk.len()).map(|j| task.rows.get_row_sum(offset + j).to_f64()));
        }
        Ok(sums)
    }
}

/// Zeroes all but the first `count` lanes.
#[inline(always)]
fn truncate_lanes<S: Simd>(simd: S, count: usize, tile: &mut [LaneArray]) {
    let mask = F64x16::load(simd, &std::array::from_fn(|lane| f64::from(lane < count)));
    for column in tile {
        *column = (F64x16::load(simd, column) * mask).to_array();
    }
}
