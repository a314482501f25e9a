//! The multiway sum over pairs for a batch of permutations, with no stored matrix.
//!
//! The coordinates are packed in each permutation's order, and the permuted blocks' entries are
//! recomputed from them in `f32`. A product of kernels takes one exponential. The fixed block,
//! which may be of any kind, is computed one cache block at a time, which serves many permutations.

use std::ops::Range;

use super::f32_entries::{
    CoordinateErrorBound, F32Coordinates, MAX_FACTORS, PanelPair, REDUCTION_DEPTH,
};
use super::factor::{PartialProduct, ProductFactor, ProductForm};
use super::tiled::get_f32_lane_count;
use crate::error::Result;
use crate::inference::ScoreEstimate;
use crate::pairwise::{EntryTransform, TILE_COLUMNS, TileReader};
use crate::permutation::PermutationBatch;
use crate::runtime::{AlignedBuffer, ExecutionContext};
use crate::simd::*;

/// The height and width, in panels, of a [`CacheBlock`].
const BLOCK_HEIGHT: usize = 8;
const BLOCK_WIDTH: usize = 32;
/// The maximum number of permutations that are packed together, and their maximum size.
const MAX_CHUNK_LEN: usize = 256;
const MAX_CHUNK_BYTES: usize = 64 << 20;
/// Each task computes its cache blocks again, so it needs at least this many permutations.
const MIN_PERMUTATIONS_PER_TASK: usize = 64;

pub(super) struct CoordinateBackend {
    form: ProductForm,
    row_count: usize,
    /// The factors after the first.
    permuted: Vec<F32Coordinates>,
    /// The number of vectors in a packed row panel, over all permuted factors.
    panel_len: usize,
    pub bound: CoordinateErrorBound,
}

/// The 16 x 16 squares, on or above the diagonal, in ranges of row and column panels. The fixed
/// factor's entries in them stay in the L2 cache.
struct CacheBlock {
    rows: Range<usize>,
    columns: Range<usize>,
}

impl CoordinateBackend {
    /// `None` if the backend does not support these factors, or exceeds the memory budget.
    pub fn new(
        ctx: &ExecutionContext,
        form: ProductForm,
        factors: &[ProductFactor],
    ) -> Result<Option<Self>> {
        let is_kernel = |factor: &ProductFactor| {
            let transform = factor.block.matrix.get_transform().0;
            matches!(transform, EntryTransform::Exponential { offset: 0.0, .. })
                && factor.scale == 1.0
                && factor.offsets.iter().all(|&offset| offset == 0.0)
        };
        let is_supported = form == ProductForm::Expanded || factors.iter().all(is_kernel);
        if factors.len() > MAX_FACTORS || !is_supported {
            return Ok(None);
        }
        let row_count = factors[0].block.n();
        let mut permuted = Vec::new();
        let mut panel_len = 0;
        for factor in &factors[1..] {
            let Some(factor) = F32Coordinates::new(ctx, factor, panel_len)? else {
                return Ok(None);
            };
            panel_len = factor.panel_range.end;
            permuted.push(factor);
        }
        // Constant blocks have no coordinates, but chunk lengths must not be zero.
        let panel_len = panel_len.max(1);
        let len = ctx.worker_count() * CacheBlock::count_vectors(row_count)
            + row_count.div_ceil(LANES) * panel_len;
        if !ctx.has_available_bytes(len * size_of::<LaneArray<f32>>(), 2) {
            return Ok(None);
        }
        let bound = CoordinateErrorBound::new(ctx, form, factors, &permuted, panel_len)?;
        let is_finite = bound.evaluate_at(0.0).is_finite();
        Ok(is_finite.then_some(Self { form, row_count, permuted, panel_len, bound }))
    }

    /// Each permutation's sum over ordered pairs of distinct rows, over n.
    pub fn estimate_pair_sums(
        &self,
        ctx: &ExecutionContext,
        fixed: &ProductFactor,
        fixed_rows: &[u32],
        batch: PermutationBatch,
    ) -> Result<Vec<ScoreEstimate>> {
        let n = self.row_count;
        let packed_len = n.div_ceil(LANES) * self.panel_len;
        let bytes = packed_len * size_of::<LaneArray<f32>>();
        let budget = ctx
            .limit_to_available((MAX_CHUNK_LEN.min(batch.len()) * bytes).min(MAX_CHUNK_BYTES), 2);
        let chunk_len = batch.len().div_ceil(batch.len().div_ceil((budget / bytes).max(1)));
        let task_len = (1usize << 12).div_ceil(n);
        let mut buffer = AlignedBuffer::new_reserved(ctx, chunk_len * packed_len)?;
        let mut sums = Vec::with_capacity(batch.len());
        for chunk in batch.split_chunks(chunk_len) {
            let packed = &mut buffer[..chunk.len() * packed_len];
            let tasks = chunk.split_chunks(task_len).zip(packed.chunks_mut(task_len * packed_len));
            let cost_ns = 0.15 * (chunk.len() * n * self.panel_len) as f64;
            ctx.map_parallel(tasks, cost_ns, |_, (task, packed)| {
                for (permutation, panels) in task.iter().zip(packed.chunks_exact_mut(packed_len)) {
                    for (factor, rows) in self.permuted.iter().zip(permutation.chunks_exact(n)) {
                        factor.pack_panels(ctx.simd_level, rows, panels, self.panel_len);
                    }
                }
                Ok(())
            })?;
            sums.extend(self.sum_packed(ctx, fixed, fixed_rows, packed, batch.len())?);
        }
        let to_estimate = |sum: f64| {
            let score = 2.0 * sum / n as f64;
            let error_bound = (n - 1) as f64 * self.bound.evaluate_at(score / (n - 1) as f64);
            ScoreEstimate { score, error_bound }
        };
        Ok(sums.into_iter().map(to_estimate).collect())
    }

    /// The sums above the diagonal for the `packed` permutations, out of `batch_len` in all.
    fn sum_packed(
        &self,
        ctx: &ExecutionContext,
        fixed: &ProductFactor,
        fixed_rows: &[u32],
        packed: &[LaneArray<f32>],
        batch_len: usize,
    ) -> Result<Vec<f64>> {
        let n = self.row_count;
        let panel_count = n.div_ceil(LANES);
        let packed_len = panel_count * self.panel_len;
        let count = packed.len() / packed_len;
        let split_count = (4 * ctx.worker_count()).div_ceil(panel_count.div_ceil(BLOCK_HEIGHT));
        let task_len = count.div_ceil(split_count.min(count.div_ceil(MIN_PERMUTATIONS_PER_TASK)));
        let tasks: Vec<_> = ((0..panel_count).step_by(BLOCK_HEIGHT))
            .flat_map(|top| (0..count).step_by(task_len).map(move |first| (top, first)))
            .collect();
        let init = || {
            let entries = AlignedBuffer::new_reserved(ctx, CacheBlock::count_vectors(n))?;
            let reader = fixed.block.matrix.create_reader()?;
            Ok((reader, AlignedBuffer::new_zeroed(TILE_COLUMNS.min(n))?, entries))
        };
        let total_squares = (batch_len * panel_count * (panel_count + 1) / 2) as f64;
        let cost_ns = 20.0 * (count * panel_count * panel_count) as f64;
        let results =
            ctx.map_with_scratch(&tasks, cost_ns, init, |ctx, scratch, &(top, first)| {
                let (reader, tile, entries) = scratch;
                let mut sums = vec![0.0; task_len.min(count - first)];
                for left in (top..panel_count).step_by(BLOCK_WIDTH) {
                    let rows = top..panel_count.min(top + BLOCK_HEIGHT);
                    let block =
                        CacheBlock { rows, columns: left..panel_count.min(left + BLOCK_WIDTH) };
                    let squares =
                        block.fill_entries(ctx, fixed, fixed_rows, reader, tile, entries)?;
                    let permutations = packed[first * packed_len..].chunks_exact(packed_len);
                    for (k, (sum, panels)) in sums.iter_mut().zip(permutations).enumerate() {
                        ctx.check_cancelled_every(32, k)?;
                        *sum += if self.form == ProductForm::Direct {
                            self.dispatch_sum::<true>(ctx.simd_level, &block, entries, panels)
                        } else {
                            self.dispatch_sum::<false>(ctx.simd_level, &block, entries, panels)
                        };
                    }
                    ctx.advance_progress((squares * sums.len()) as f64 / total_squares);
                }
                Ok(sums)
            })?;
        let mut sums = vec![0.0; count];
        for (&(_, first), terms) in tasks.iter().zip(results) {
            sums[first..].iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
        }
        Ok(sums)
    }

    /// Calls [`Self::sum_block`] with as many columns at once as there are registers for.
    fn dispatch_sum<const DIRECT: bool>(
        &self,
        level: Level,
        block: &CacheBlock,
        fixed: &[LaneArray<f32>],
        panels: &[LaneArray<f32>],
    ) -> f64 {
        vectorized!(level, simd => match get_f32_lane_count(simd) {
            LANES => self.sum_block::<_, DIRECT, 8>(simd, block, fixed, panels),
            _ => self.sum_block::<_, DIRECT, 4>(simd, block, fixed, panels),
        })
    }

    /// One permutation's sum over a cache block, `N` columns at a time.
    #[inline(always)]
    fn sum_block<S: Simd, const DIRECT: bool, const N: usize>(
        &self,
        simd: S,
        block: &CacheBlock,
        fixed: &[LaneArray<f32>],
        panels: &[LaneArray<f32>],
    ) -> f64 {
        const { assert!(N.is_power_of_two() && N.ilog2() <= REDUCTION_DEPTH) };
        let len = self.panel_len;
        let mut total = F64x16::splat(simd, 0.0);
        let lanes = u32x16::from_slice(simd, &std::array::from_fn::<_, LANES, _>(|k| k as u32));
        let row_panels = &panels[block.rows.start * len..block.rows.end * len];
        let fixed = fixed.as_chunks::<LANES>().0.chunks_exact(block.rows.len());
        for (j, fixed) in block.columns.clone().zip(fixed) {
            let columns = &panels[j * len..][..len];
            (0..len).for_each(|k| prefetch(panels, (j + 1) * len + k));
            let rows = (block.rows.start..j + 1).zip(row_panels.chunks_exact(len));
            for ((i, rows), fixed) in rows.zip(fixed) {
                let pair = PanelPair { rows, columns };
                let needs_mask = i == j || (j + 1) * LANES > self.row_count;
                for (group, fixed) in fixed.as_chunks::<N>().0.iter().enumerate() {
                    let mut terms = self.compute_terms::<S, DIRECT, N>(simd, pair, group, fixed);
                    if needs_mask {
                        for c in 0..N {
                            let column = j * LANES + group * N + c;
                            let end = if column < self.row_count { column - i * LANES } else { 0 };
                            let zero = f32x16::splat(simd, 0.0);
                            terms[c] = lanes.simd_lt(end as u32).select(terms[c], zero);
                        }
                    }
                    for c in 0..N / 2 {
                        let [a, b] = [terms[c], terms[c + N / 2]];
                        let x = f32x16::from_slice(simd, &fixed[c]);
                        let y = f32x16::from_slice(simd, &fixed[c + N / 2]);
                        terms[c] = if DIRECT { a.mul_add(x, b * y) } else { a + b };
                    }
                    for level in (0..N.ilog2() - 1).rev() {
                        for c in 0..1 << level {
                            terms[c] += terms[c + (1 << level)];
                        }
                    }
                    total = total + F64x16::from_f32(terms[0]);
                }
            }
        }
        total.reduce_sum()
    }

    /// The combined factors for the `group`-th `N` columns of a square. The direct form omits the
    /// fixed factor, so that its multiplication can be fused with a sum.
    #[inline(always)]
    fn compute_terms<S: Simd, const DIRECT: bool, const N: usize>(
        &self,
        simd: S,
        pair: PanelPair,
        group: usize,
        fixed: &[LaneArray<f32>; N],
    ) -> [f32x16<S>; N] {
        let second = &self.permuted[0];
        let mut arguments = second.compute_arguments::<S, N>(simd, pair, group);
        if DIRECT {
            for factor in &self.permuted[1..] {
                let next = factor.compute_arguments::<S, N>(simd, pair, group);
                for c in 0..N {
                    arguments[c] += next[c];
                }
            }
            for c in 0..N {
                arguments[c] = exp2_neg(arguments[c]);
            }
            return arguments;
        }
        // Both factors' square roots are issued before either is needed, to hide their latency.
        let third = &self.permuted[1];
        let third_arguments = third.compute_arguments::<S, N>(simd, pair, group);
        let entries = second.compute_entries(simd, pair, group, arguments);
        // The first and last steps of the form are fused, as the adders are the bottleneck.
        let mut products = [ProductForm::Expanded.start_product(entries[0], entries[0]); N];
        for c in 0..N {
            let [x, y] = [f32x16::from_slice(simd, &fixed[c]), entries[c]];
            products[c] = PartialProduct { multiplicand: x.mul_add(y, x) + y, value: x * y };
        }
        let mut last = third.compute_entries(simd, pair, group, third_arguments);
        for factor in &self.permuted[2..] {
            for c in 0..N {
                ProductForm::Expanded.extend_product(&mut products[c], last[c]);
            }
            let arguments = factor.compute_arguments(simd, pair, group);
            last = factor.compute_entries(simd, pair, group, arguments);
        }
        for c in 0..N {
            last[c] = products[c].multiplicand.mul_add(last[c], products[c].value);
        }
        last
    }
}

impl CacheBlock {
    /// The maximum number of vectors in a block.
    fn count_vectors(row_count: usize) -> usize {
        let panel_count = row_count.div_ceil(LANES);
        BLOCK_HEIGHT.min(panel_count) * BLOCK_WIDTH.min(panel_count) * LANES
    }

    /// Writes the fixed factor's squares to `target` in column-major order, and counts them.
    fn fill_entries(
        &self,
        ctx: &ExecutionContext,
        fixed: &ProductFactor,
        fixed_rows: &[u32],
        reader: &mut TileReader,
        tile: &mut [LaneArray],
        target: &mut [LaneArray<f32>],
    ) -> Result<usize> {
        let mut square_count = 0;
        for i in self.rows.clone() {
            ctx.check_cancelled()?;
            let rows = &fixed_rows[i * LANES..];
            let panels = self.columns.start.max(i)..self.columns.end;
            let columns =
                &fixed_rows[panels.start * LANES..fixed_rows.len().min(panels.end * LANES)];
            reader.set_rows(rows);
            reader.scan_columns(ctx, columns, tile, |first, tile| {
                vectorized!(ctx.simd_level, simd => {
                    fixed.map_tile(simd, rows, &columns[first..], tile);
                    for (j, square) in (panels.start + first / LANES..).zip(tile.chunks(LANES)) {
                        let offset = (j - self.columns.start) * self.rows.len();
                        let index = offset + i - self.rows.start;
                        for (column, target) in square.iter().zip(&mut target[index * LANES..]) {
                            F64x16::load(simd, column).to_f32().store_slice(target);
                        }
                    }
                })
            })?;
            square_count += panels.len();
        }
        Ok(square_count)
    }
}
