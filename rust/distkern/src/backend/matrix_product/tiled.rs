//! <Ux, Uy> for a batch of permutations, in `f32` tiles and without gathers.
//!
//! With q the inverse of p, the sum of A[i,j] B[p(i),p(j)] equals that of A[q(k),j] B[p(j),k]. For
//! 16 values of j and of k, both factors are whole columns of a row panel, and one is transposed in
//! registers. One panel of A and a panel group of B stay in cache for all permutations.
//!
//! To visit each pair of rows once, only A's upper triangle is stored. Its other rows all index one
//! vector of zeros, which halves the cache traffic.

use std::ops::Range;

use crate::error::Result;
use crate::inference::ScoreEstimate;
use crate::numeric::{F32_ROUNDOFF, UNIT_ROUNDOFF, get_exponent, power_of_two};
use crate::pairwise::{CenteredMatrix, TILE_COLUMNS, TileReader, clear_diagonal};
use crate::permutation::PermutationBatch;
use crate::runtime::{AlignedBuffer, ExecutionContext, MemoryReservation};
use crate::simd::*;

/// The number of B's panels that are processed together, and stored interleaved.
const GROUP_LEN: usize = 8;
/// The maximum number of cached panels of a matrix. Beyond it, recomputing the other is negligible.
const MAX_CACHED_PANELS: usize = 256;
/// The number of permutations whose row indices are stored together.
const CHUNK_LEN: usize = 128;
const ACCUMULATOR_COUNT: usize = 4;

pub(super) struct TiledBackend<'p> {
    /// For A, the fixed matrix, and for B, the permuted one.
    caches: [PanelCache<'p>; 2],
    /// The number of panel groups that both caches may hold in total, reserved at the first batch.
    capacity: Option<(usize, MemoryReservation)>,
    /// The product of the matrices' Frobenius norms.
    norm_product: f64,
}

/// Consecutive row panels of a U-centered matrix in `f32`, in groups that each end in a zero row.
struct PanelCache<'p> {
    block: &'p CenteredMatrix<'p>,
    /// A power of two that brings typical entries near 1.
    scale: f64,
    /// True for A, whose groups are single panels that end at the diagonal.
    is_triangular: bool,
    panels: Range<usize>,
    entries: AlignedBuffer<LaneArray<f32>>,
}

impl PanelCache<'_> {
    /// The number of panels in a group. The last group may have fewer.
    fn get_group_len(&self) -> usize {
        if self.is_triangular { 1 } else { GROUP_LEN }
    }

    /// The number of rows in the group that starts at `panel`, without its zero row.
    fn count_rows(&self, panel: usize) -> usize {
        if self.is_triangular { self.block.n().min((panel + 1) * LANES) } else { self.block.n() }
    }

    fn load_panels(&mut self, ctx: &ExecutionContext, panels: Range<usize>) -> Result<()> {
        if self.panels == panels {
            return Ok(());
        }
        let matrix = &self.block.matrix;
        let n = matrix.n();
        let group_len = self.get_group_len();
        let mut entries = std::mem::take(&mut self.entries);
        let groups = entries.ensure_len(panels.len() * (n + 1))?.chunks_mut(group_len * (n + 1));
        let groups = groups.zip(panels.clone().step_by(group_len));
        let init =
            || Ok((matrix.create_reader()?, AlignedBuffer::new_zeroed(TILE_COLUMNS.min(n))?));
        let cost_ns = matrix.estimate_cost_ns(panels.len() * LANES * n);
        ctx.map_with_scratch(groups, cost_ns, init, |ctx, (reader, tile), task| {
            let (group, first_panel) = task;
            let width = group.len() / (n + 1);
            let (group, tail) = group.split_at_mut(self.count_rows(first_panel) * width);
            tail[..width].fill([0.0; LANES]);
            for (k, chunk) in group.chunks_mut(TILE_COLUMNS * width).enumerate() {
                ctx.check_cancelled_every(16, k)?;
                for panel in 0..width {
                    let first_row = (first_panel + panel) * LANES;
                    if k == 0 || width > 1 {
                        reader.set_rows(&matrix.source.row_indices[first_row..]);
                    }
                    let tile = &mut tile[..chunk.len() / width];
                    let target = &mut chunk[panel..];
                    self.store_tile(reader, first_row, k * TILE_COLUMNS, tile, target, width);
                }
            }
            Ok(())
        })?;
        self.panels = panels;
        self.entries = entries;
        Ok(())
    }

    /// Computes one `tile`, and writes it in `f32` to every `stride`-th element of `target`.
    fn store_tile(
        &self,
        reader: &TileReader,
        first_row: usize,
        first_column: usize,
        tile: &mut [LaneArray],
        target: &mut [LaneArray<f32>],
        stride: usize,
    ) {
        let source = &self.block.matrix.source;
        let columns = &source.row_indices[first_column..][..tile.len()];
        reader.fill_tile(columns, tile);
        vectorized!(source.simd_level, simd => {
            self.block.centering.center_tile(simd, &source.row_indices[first_row..], columns, tile);
            clear_diagonal(first_row, first_column, tile);
            if self.is_triangular {
                let square = tile.iter_mut().skip(first_row - first_column);
                square.enumerate().for_each(|(lane, column)| column[..lane].fill(0.0));
            }
            for (column, target) in tile.iter().zip(target.iter_mut().step_by(stride)) {
                (F64x16::load(simd, column) * self.scale).to_f32().store_slice(target);
            }
        });
    }

    /// Each group's first panel, and its entries.
    fn iter_groups(&self) -> impl Iterator<Item = (usize, &[LaneArray<f32>])> + Clone + Send {
        let height = self.block.n() + 1;
        let groups =
            self.entries[..self.panels.len() * height].chunks(self.get_group_len() * height);
        self.panels.clone().step_by(self.get_group_len()).zip(groups).map(move |(panel, group)| {
            (panel, &group[..group.len() / height * (self.count_rows(panel) + 1)])
        })
    }
}

impl<'p> TiledBackend<'p> {
    pub fn new(blocks: [&'p CenteredMatrix<'p>; 2], norms: [f64; 2]) -> Self {
        let caches = [0, 1].map(|k| PanelCache {
            block: blocks[k],
            scale: power_of_two(-get_exponent(norms[k] / blocks[k].n() as f64)),
            is_triangular: k == 0,
            panels: 0..0,
            entries: AlignedBuffer::default(),
        });
        Self { caches, capacity: None, norm_product: norms[0] * norms[1] }
    }

    pub fn estimate_products(
        &mut self,
        ctx: &ExecutionContext,
        fixed_rows: &[u32],
        batch: PermutationBatch,
    ) -> Result<Vec<ScoreEstimate>> {
        let mut sums = vec![0.0; batch.len()];
        let n = fixed_rows.len();
        let panel_count = n.div_ceil(LANES);
        let lane_count = vectorized!(ctx.simd_level, simd => get_f32_lane_count(simd));
        let error_bound = self.compute_error_bound(lane_count, panel_count);
        let [a, b] = &mut self.caches;
        if self.norm_product > 0.0 {
            let inverse = invert_permutations(fixed_rows, n);
            let cost_ns = (batch.len() * n) as f64;
            let chunks = ctx.map_parallel(batch.split_chunks(CHUNK_LEN), cost_ns, |_, chunk| {
                PairedRowIndices::new(&inverse.as_flattened()[..n], chunk)
            })?;
            // A is computed once a batch, and B once for each load of A, so A has priority.
            let group_bytes = GROUP_LEN * (n + 1) * size_of::<LaneArray<f32>>();
            let max_groups = panel_count.min(MAX_CACHED_PANELS).div_ceil(GROUP_LEN);
            let capacity = match &self.capacity {
                Some((capacity, _)) => *capacity,
                None => {
                    let bytes =
                        ctx.limit_to_available(2 * max_groups * group_bytes * 5 / 4, 1) * 4 / 5;
                    let capacity = (bytes / group_bytes).max(2);
                    self.capacity.insert((capacity, ctx.reserve_bytes(capacity * group_bytes)?)).0
                }
            };
            let b_groups = capacity.saturating_sub(max_groups).max(capacity.div_ceil(4));
            let split_panels = |len: usize| {
                (0..panel_count).step_by(len).map(move |first| first..panel_count.min(first + len))
            };
            for a_panels in split_panels((capacity - b_groups) * GROUP_LEN) {
                a.load_panels(ctx, a_panels)?;
                for b_panels in split_panels(b_groups * GROUP_LEN) {
                    b.load_panels(ctx, b_panels)?;
                    add_cached_panels(ctx, [a, b], &chunks, &mut sums)?;
                }
            }
        }
        let scores = sums.iter().map(|sum| 2.0 * sum / a.scale / b.scale);
        Ok(scores.map(|score| ScoreEstimate { score, error_bound }).collect())
    }

    /// The error bound of an estimate, with `lane_count` entries in a vector.
    ///
    /// 1. The exact score multiplies the same `f64` entries that are converted here, so only the
    ///    arithmetic after centering counts.
    /// 2. If each product is rounded at most d times, a sum's error is at most d roundoffs of the
    ///    sum of |A| |B|. By Cauchy-Schwarz that is at most `norm_product`, under any permutation.
    /// 3. The scales make `norm_product` at least n^2 / 4 in the loop's units, so underflow, at
    ///    2^-150 an operation, is negligible. No entry exceeds n, so nothing overflows.
    fn compute_error_bound(&self, lane_count: usize, panel_count: usize) -> f64 {
        // Converting either factor, and the product where it is not fused.
        const PRODUCT_ROUNDINGS: usize = 3;
        // The pairwise sums of the accumulators, and then of the lanes.
        const REDUCTION_ROUNDINGS: usize = (ACCUMULATOR_COUNT.ilog2() + LANES.ilog2()) as usize;
        // The exact score's chunks of eight, and adding the diagonal part to both scores.
        const OUTER_ROUNDINGS: usize = 8 + 3;
        let accumulator_len = GROUP_LEN * LANES * LANES / (lane_count * ACCUMULATOR_COUNT);
        let f32_count = PRODUCT_ROUNDINGS + accumulator_len + REDUCTION_ROUNDINGS;
        // The sum for each panel of A with each group of B is added in `f64`.
        let f64_count = panel_count * panel_count.div_ceil(GROUP_LEN) + OUTER_ROUNDINGS;
        (f32_count as f64 * F32_ROUNDOFF + f64_count as f64 * UNIT_ROUNDOFF) * self.norm_product
    }
}

/// The number of `f32` values in a native vector.
#[inline(always)]
pub(super) fn get_f32_lane_count<S: Simd>(_: S) -> usize {
    S::f32s::LEN
}

/// The inverses of consecutive permutations of `row_count` rows, each padded to whole vectors.
pub(super) fn invert_permutations(permutations: &[u32], row_count: usize) -> Vec<LaneArray<u32>> {
    let len = row_count.div_ceil(LANES);
    let mut inverses = vec![[0; LANES]; permutations.len() / row_count * len];
    for (rows, inverse) in permutations.chunks_exact(row_count).zip(inverses.chunks_exact_mut(len))
    {
        let inverse = inverse.as_flattened_mut();
        rows.iter().zip(0..).for_each(|(&row, index)| inverse[row as usize] = index);
    }
    inverses
}

/// The pairing of rows under a chunk of permutations, stored in the order in which it is read.
struct PairedRowIndices {
    permutation_count: usize,
    /// B's row for each row of A: by panel of A, then by permutation.
    b_rows: AlignedBuffer<LaneArray<u32>>,
    /// A's row for each row of B: by group of B, then by permutation, then by panel.
    a_rows: AlignedBuffer<LaneArray<u32>>,
}

impl PairedRowIndices {
    /// `indices[i]` is the index, in each permutation, of the row that is paired with A's row i.
    fn new(indices: &[u32], chunk: PermutationBatch) -> Result<Self> {
        let zero_row = indices.len() as u32;
        let count = chunk.len();
        let panel_count = indices.len().div_ceil(LANES);
        let mut a_buffer = AlignedBuffer::new_zeroed(panel_count * count)?;
        let mut b_buffer = AlignedBuffer::new_zeroed(panel_count * count)?;
        let [a_rows, b_rows] = [&mut a_buffer[..], &mut b_buffer[..]];
        let mut inverse = vec![[zero_row; LANES]; panel_count];
        b_rows[(panel_count - 1) * count..].fill([zero_row; LANES]);
        for (k, permutation) in chunk.iter().enumerate() {
            let flat_inverse = inverse.as_flattened_mut();
            for (panel, indices) in indices.chunks(LANES).enumerate() {
                let rows = b_rows[panel * count + k].iter_mut().zip(indices);
                for ((b_row, &index), a_row) in rows.zip(panel * LANES..) {
                    *b_row = permutation[index as usize];
                    flat_inverse[*b_row as usize] = a_row as u32;
                }
            }
            for (group, rows) in inverse.chunks(GROUP_LEN).enumerate() {
                let offset = group * GROUP_LEN * count + k * rows.len();
                a_rows[offset..][..rows.len()].copy_from_slice(rows);
            }
        }
        Ok(Self { permutation_count: count, b_rows: b_buffer, a_rows: a_buffer })
    }
}

/// Adds each permutation's sum over the cached panels of A and B to `sums`.
fn add_cached_panels(
    ctx: &ExecutionContext,
    [a, b]: [&PanelCache; 2],
    chunks: &[PairedRowIndices],
    sums: &mut [f64],
) -> Result<()> {
    let n = a.block.n();
    // With few groups, the permutations are split too, so that every thread has several tasks.
    let task_len =
        chunks.len().div_ceil((8 * ctx.worker_count()).div_ceil(b.iter_groups().count()));
    let tasks: Vec<_> = (b.iter_groups())
        .flat_map(|group| chunks.chunks(task_len).enumerate().map(move |task| (group, task)))
        .collect();
    let cost_ns = 12.0 * (a.panels.len() * b.panels.len() * sums.len()) as f64;
    let total_tiles = (n.div_ceil(LANES).pow(2) * sums.len()) as f64;
    let results =
        ctx.map_parallel(&tasks, cost_ns, |ctx, &((b_panel, b_entries), (_, chunks))| {
            let mut sums = vec![0.0; chunks.iter().map(|chunk| chunk.permutation_count).sum()];
            let width = b_entries.len() / (n + 1);
            for (a_panel, a_entries) in a.iter_groups() {
                ctx.check_cancelled()?;
                // A sequential read loads the panel into cache many times faster than random access.
                if sums.len() * width * LANES > n + 1 {
                    let bits = a_entries.iter().fold(0, |bits, row| bits | row[0].to_bits());
                    std::hint::black_box(bits);
                }
                for (chunk, sums) in chunks.iter().zip(sums.chunks_mut(CHUNK_LEN)) {
                    let a_rows = &chunk.a_rows[b_panel * sums.len()..][..width * sums.len()];
                    let b_rows = &chunk.b_rows[a_panel * sums.len()..][..sums.len()];
                    let entries = [a_entries, b_entries];
                    vectorized!(ctx.simd_level, simd => {
                        add_panel_group(simd, entries, a_rows, b_rows, sums)
                    });
                }
            }
            ctx.advance_progress((a.panels.len() * width * sums.len()) as f64 / total_tiles);
            Ok(sums)
        })?;
    for (&(_, (k, _)), terms) in tasks.iter().zip(results) {
        sums[k * task_len * CHUNK_LEN..].iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
    }
    Ok(())
}

/// Adds each permutation's sum over a panel of A and a panel group of B to `sums`.
#[inline(always)]
fn add_panel_group<S: Simd>(
    simd: S,
    [a, b]: [&[LaneArray<f32>]; 2],
    a_rows: &[LaneArray<u32>],
    b_rows: &[LaneArray<u32>],
    sums: &mut [f64],
) {
    let panel_count = (a_rows.len() / b_rows.len()).min(GROUP_LEN);
    // Double buffering: one permutation's rows are selected while the previous one is summed.
    let mut buffers = [0, 1].map(|_| [GatheredRows::<GROUP_LEN>::new(a), GatheredRows::new(b)]);
    for k in 0..=sums.len() {
        if let Some(rows) = b_rows.get(k) {
            let offsets = u32x16::from_slice(simd, rows) * panel_count as u32;
            let [a_buffer, b_buffer] = &mut buffers[k % 2];
            for (panel, rows) in a_rows[k * panel_count..][..panel_count].iter().enumerate() {
                a_buffer.set_rows(panel, u32x16::from_slice(simd, rows));
                b_buffer.set_rows(panel, offsets + panel as u32);
            }
        }
        let Some(previous) = k.checked_sub(1) else { continue };
        let mut terms = [S::f32s::splat(simd, 0.0); ACCUMULATOR_COUNT];
        for panel in 0..panel_count {
            add_tile(simd, &buffers[previous % 2], panel, &mut terms);
        }
        sums[previous] += f64::from(((terms[0] + terms[1]) + (terms[2] + terms[3])).reduce_sum());
    }
}

#[inline(always)]
fn add_tile<S: Simd>(
    simd: S,
    [a, b]: &[GatheredRows<GROUP_LEN>; 2],
    panel: usize,
    sums: &mut [S::f32s; ACCUMULATOR_COUNT],
) {
    let width = S::f32s::LEN;
    for j in (0..LANES / width).map(|index| index * width) {
        for k in (0..LANES / width).map(|index| index * width) {
            let mut square = [S::f32s::splat(simd, 0.0); LANES];
            for lane in 0..width {
                square[lane] = S::f32s::from_slice(simd, &a.get_row(panel, k + lane)[j..][..width]);
            }
            let square = transpose_square(simd, square);
            for lane in 0..width {
                let b_row = S::f32s::from_slice(simd, &b.get_row(panel, j + lane)[k..][..width]);
                let index = lane % ACCUMULATOR_COUNT;
                sums[index] = square[lane].mul_add(b_row, sums[index]);
            }
        }
    }
}
