//! Reads a permuted, U-centered matrix along its wrapped diagonals.
//!
//! Position i of diagonal d holds the entry of the rows at positions i and (i + d) mod n. A diagonal
//! group is sixteen consecutive diagonals.

use super::matrix::Matrix;
use super::tile_reader::add_term;
use crate::cost_model::DIAGONAL_CACHE_MIN_ROWS;
use crate::error::Result;
use crate::runtime::{AlignedBuffer, ExecutionContext};
use crate::simd::*;

/// Sixteen diagonals at sixteen consecutive positions span at most this many columns.
pub(crate) const WINDOW: usize = 2 * LANES;
/// Coordinates are stored column-major in segments of this many positions, which overlap by `WINDOW`.
const SEGMENT_LENGTH: usize = 7 * LANES;

/// One coordinate of every position in a segment.
type SegmentColumn = [LaneArray; (SEGMENT_LENGTH + WINDOW) / LANES];

/// Maps `permutation` through `get_value`, and wraps around for `WINDOW` more positions.
pub(crate) fn gather_wrapped<T>(permutation: &[u32], get_value: impl Fn(u32) -> T) -> Vec<T> {
    permutation.iter().cycle().take(permutation.len() + WINDOW).map(|&row| get_value(row)).collect()
}

/// Diagonals 1 to n / 2 hold each pair of rows once, except that diagonal n / 2 of an even n holds
/// its pairs twice.
pub(crate) fn count_diagonal_groups(n: usize) -> usize {
    (n / 2).div_ceil(LANES)
}

pub(crate) struct DiagonalReader<'m> {
    rows: Vec<u32>,
    row_effects: Vec<f64>,
    source: DiagonalSource<'m>,
}

enum DiagonalSource<'m> {
    Single(PermutedEntries<'m>),
    /// The terms of a sum of matrices, with their coefficients.
    Sum(Vec<(f64, PermutedEntries<'m>)>),
    Cache(DiagonalCache),
}

impl<'m> DiagonalReader<'m> {
    pub fn estimate_bytes(matrix: &Matrix) -> usize {
        let term_widths =
            matrix.get_terms().iter().map(|term| term.1.source.count_computed_columns());
        let width = matrix.source.count_computed_columns() + term_widths.sum::<usize>();
        matrix.n().div_ceil(SEGMENT_LENGTH) * (width + 2) * size_of::<SegmentColumn>()
    }

    /// Creates one reader per permutation; the caller reserves [`Self::estimate_bytes`] for each. Any
    /// caches are subtracted from `available_bytes`.
    pub fn from_permutations(
        ctx: &ExecutionContext,
        (matrix, row_effects): (&'m Matrix, &[f64]),
        permutations: &[&[u32]],
        available_bytes: &mut usize,
    ) -> Result<Vec<Self>> {
        let mut caches = build_caches(ctx, matrix, permutations, available_bytes)?.into_iter();
        let create_reader = |permutation: &&[u32]| {
            let rows = gather_wrapped(permutation, |row| row);
            let permute = |matrix| PermutedEntries::new(ctx, matrix, &rows);
            let source = match (caches.next(), matrix.get_terms()) {
                (Some(cache), _) => DiagonalSource::Cache(cache),
                (None, []) => DiagonalSource::Single(permute(matrix)?),
                (None, terms) => {
                    let terms = terms.iter().map(|term| Ok((term.0, permute(&term.1)?)));
                    DiagonalSource::Sum(terms.collect::<Result<_>>()?)
                }
            };
            let row_effects = gather_wrapped(permutation, |row| row_effects[row as usize]);
            Ok(Self { rows, row_effects, source })
        };
        permutations.iter().map(create_reader).collect()
    }

    /// Sets `tile[j][lane]` to the entry at positions `row + lane` and `column + j + lane`. It has
    /// the same bits as from a `TileReader` and `UCentering::center_tile`.
    #[inline(always)]
    pub fn fill_tile<S: Simd>(
        &self,
        simd: S,
        row: usize,
        column: usize,
        tile: &mut [LaneArray; LANES],
    ) {
        match &self.source {
            DiagonalSource::Single(matrix) => matrix.fill_tile(simd, &self.rows, row, column, tile),
            DiagonalSource::Sum(terms) => {
                let mut term = [[0.0; LANES]; LANES];
                *tile = term;
                for (coefficient, matrix) in terms {
                    matrix.fill_tile(simd, &self.rows, row, column, &mut term);
                    add_term(simd, *coefficient, &term, tile);
                }
            }
            DiagonalSource::Cache(cache) => {
                let diagonal = if column > row { column - row } else { column + cache.n - row };
                cache.fill_tile(&self.rows[row..], diagonal, tile);
            }
        }
        let row_effects = F64x16::load_at(simd, &self.row_effects, row);
        let column_effects = &self.row_effects[column..][..WINDOW];
        for (j, lanes) in tile.iter_mut().enumerate() {
            let effects = row_effects + F64x16::load_at(simd, column_effects, j);
            *lanes = (F64x16::load(simd, lanes) - effects).to_array();
        }
    }
}

struct PermutedEntries<'m> {
    matrix: &'m Matrix<'m>,
    /// Indexed by segment, then by column. Empty if entries are read from a table.
    coordinates: AlignedBuffer<SegmentColumn>,
}

impl<'m> PermutedEntries<'m> {
    fn new(ctx: &ExecutionContext, matrix: &'m Matrix, rows: &[u32]) -> Result<Self> {
        let width = matrix.source.count_computed_columns();
        let segment_count = matrix.n().div_ceil(SEGMENT_LENGTH);
        let mut coordinates = AlignedBuffer::<SegmentColumn>::new_zeroed(segment_count * width)?;
        if let Some(points) = matrix.source.points().filter(|_| width > 0) {
            for (segment, columns) in coordinates.chunks_exact_mut(width).enumerate() {
                ctx.check_cancelled_every(16, segment)?;
                let rows = rows[segment * SEGMENT_LENGTH..].iter().take(SEGMENT_LENGTH + WINDOW);
                for (index, &row) in rows.enumerate() {
                    for (column, &value) in columns.iter_mut().zip(points.get_row(row)) {
                        column.as_flattened_mut()[index] = value;
                    }
                }
            }
        }
        Ok(Self { matrix, coordinates })
    }

    #[inline(always)]
    fn fill_tile<S: Simd>(
        &self,
        simd: S,
        rows: &[u32],
        i: usize,
        j: usize,
        tile: &mut [LaneArray; LANES],
    ) {
        if let Some(table) = self.matrix.source.get_table() {
            table.fill_diagonals(&rows[i..], &rows[j..], tile);
        } else if let Some(points) = self.matrix.source.points() {
            let left = &self.coordinates[i / SEGMENT_LENGTH * points.width..][..points.width];
            let right = &self.coordinates[j / SEGMENT_LENGTH * points.width..][..points.width];
            points.fill_distances(
                simd,
                #[inline(always)]
                |k| F64x16::load_at(simd, left[k].as_flattened(), i % SEGMENT_LENGTH),
                #[inline(always)]
                |diagonal| j % SEGMENT_LENGTH + diagonal % LANES,
                #[inline(always)]
                |index, k| F64x16::load_at(simd, right[k].as_flattened(), index),
                tile,
            );
        }
        self.matrix.transform.apply_to_tile(simd, self.matrix.factors, tile);
    }
}

/// A permuted table, copied by diagonal. Under a random permutation, every entry of a diagonal is a
/// cache miss in the table. Reading the table once by whole rows is several times faster.
struct DiagonalCache {
    n: usize,
    /// For each diagonal group, one lane array per row, with its entries on the sixteen diagonals.
    entries: AlignedBuffer<LaneArray>,
}

impl DiagonalCache {
    /// Sets `tile[j][lane]` to the entry of `rows[lane]` on `diagonal + j`. `diagonal` starts a group.
    #[inline(always)]
    fn fill_tile(&self, rows: &[u32], diagonal: usize, tile: &mut [LaneArray; LANES]) {
        let group = &self.entries[(diagonal - 1) / LANES * self.n..][..self.n];
        for lane in 0..LANES {
            let upcoming = rows[LANES + lane] as usize * LANES;
            prefetch(group.as_flattened(), upcoming);
            prefetch(group.as_flattened(), upcoming + LANES / 2);
            let entries = &group[rows[lane] as usize];
            (0..LANES).for_each(|j| tile[j][lane] = entries[j]);
        }
    }
}

/// If caching is faster, caches as many of the leading `permutations` as fit in `available_bytes`.
fn build_caches(
    ctx: &ExecutionContext,
    matrix: &Matrix,
    permutations: &[&[u32]],
    available_bytes: &mut usize,
) -> Result<Vec<DiagonalCache>> {
    let n = matrix.n();
    if !(matrix.has_table() && DIAGONAL_CACHE_MIN_ROWS.is_reached(n)) {
        return Ok(Vec::new());
    }
    let group_count = count_diagonal_groups(n);
    let bytes = (group_count + ctx.worker_count() + 1) * n * size_of::<LaneArray>();
    let count =
        ctx.limit_to_available((*available_bytes).min(permutations.len() * bytes), 2) / bytes;
    *available_bytes -= count * bytes;
    let allocate =
        |_| Ok(DiagonalCache { n, entries: AlignedBuffer::new_reserved(ctx, group_count * n)? });
    let mut caches = (0..count).map(allocate).collect::<Result<Vec<_>>>()?;
    let orders: Vec<_> = permutations[..count].iter().map(|rows| CyclicOrder::new(rows)).collect();

    let groups = caches.iter_mut().flat_map(|cache| cache.entries.chunks_mut(n));
    let mut groups: Vec<_> = groups.map(|group| group.chunks_mut(LANES)).collect();
    // Each row panel writes its sixteen rows in every diagonal group of every cache.
    let outputs = std::iter::repeat_with(|| groups.iter_mut().filter_map(Iterator::next).collect());
    let outputs = outputs.take_while(|outputs: &Vec<_>| !outputs.is_empty());
    let panels = matrix.source.row_indices.chunks(LANES).zip(outputs);
    let create_scratch = || Ok((matrix.create_scratch()?, AlignedBuffer::new_zeroed(LANES * n)?));
    let cost_ns = matrix.estimate_cost_ns(n * n) + (count * n * n) as f64;
    ctx.map_with_scratch(panels, cost_ns, create_scratch, |ctx, scratch, (rows, mut outputs)| {
        let ((reader, tile), panel) = scratch;
        reader.set_rows(rows);
        reader.scan_columns(ctx, &matrix.source.row_indices, tile, |offset, tile| {
            for (lane, row) in panel.chunks_exact_mut(n).enumerate() {
                let pairs = row[offset..].iter_mut().zip(&*tile);
                pairs.for_each(|(entry, lanes)| *entry = lanes[lane % LANES]);
            }
        })?;
        for (lane, (&row, entries)) in rows.iter().zip(panel.chunks_exact(n)).enumerate() {
            for (order, outputs) in orders.iter().zip(outputs.chunks_mut(group_count)) {
                for (output, columns) in outputs.iter_mut().zip(order.get_successors(row)) {
                    output[lane] = columns.map(|column| entries[column as usize]);
                }
            }
        }
        Ok(())
    })?;
    Ok(caches)
}

struct CyclicOrder {
    /// The permutation, wrapped around as far as the last diagonal group.
    rows: Vec<u32>,
    inverse: Vec<u32>,
}

impl CyclicOrder {
    fn new(permutation: &[u32]) -> Self {
        let n = permutation.len();
        let mut inverse = vec![0; n];
        permutation.iter().zip(0..).for_each(|(&row, index)| inverse[row as usize] = index);
        let length = n + count_diagonal_groups(n) * LANES;
        Self { rows: permutation.iter().copied().cycle().take(length).collect(), inverse }
    }

    /// Returns the rows that follow `row`, one lane array per diagonal group.
    fn get_successors(&self, row: u32) -> &[LaneArray<u32>] {
        self.rows[self.inverse[row as usize] as usize + 1..].as_chunks().0
    }
}
