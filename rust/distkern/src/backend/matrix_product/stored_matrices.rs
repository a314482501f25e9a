//! The multiway sum over pairs for a batch of permutations, from stored `f32` matrices.
//!
//! Sixteen permuted rows of each matrix are transposed, and each resulting vector is scattered to
//! its permuted column index, so that the panels multiply sequentially with no gathers. A task is
//! one row panel: its buffers stay in cache, and the fixed block's serves all its permutations.

use super::factor::{ProductFactor, ProductForm, compute_abs_power};
use super::tiled::invert_permutations;
use crate::error::Result;
use crate::inference::ScoreEstimate;
use crate::numeric::F32_ROUNDOFF;
use crate::pairwise::{TileSpan, clear_diagonal};
use crate::permutation::PermutationBatch;
use crate::runtime::{AlignedBuffer, ExecutionContext};
use crate::simd::*;

const PERMUTATIONS_PER_TASK: usize = 128;
/// The number of columns that are combined together.
const UNROLL: usize = 4;
/// The number of such column groups that are summed in `f32`.
const F32_SUM_LEN: usize = 8;
/// How many vectors ahead of the transposition rows are prefetched.
const PREFETCH_DISTANCE: usize = 4;

/// The rows of a stored matrix that make up one panel.
type PanelRows<'m> = [&'m [LaneArray<f32>]; LANES];

pub(super) struct StoredMatrixBackend {
    form: ProductForm,
    row_count: usize,
    /// Each factor in row-major order, with rows [`compute_stride`] vectors apart.
    matrices: Vec<AlignedBuffer<LaneArray<f32>>>,
    /// A bound on any permutation's sum of magnitudes, or `None` if no term is negative.
    magnitude: Option<f64>,
}

/// An odd stride distributes the rows over the cache's sets.
fn compute_stride(row_count: usize) -> usize {
    row_count.div_ceil(LANES) | 1
}

impl StoredMatrixBackend {
    /// Whether the matrices and the threads' buffers fit in the memory budget.
    pub fn can_fit(ctx: &ExecutionContext, factors: &[ProductFactor]) -> bool {
        let n = factors[0].block.n();
        let len = factors.len() * (n + ctx.worker_count() * LANES) * compute_stride(n);
        ctx.has_available_bytes(len * size_of::<LaneArray<f32>>(), 1)
    }

    pub fn new(
        ctx: &ExecutionContext,
        form: ProductForm,
        factors: &[ProductFactor],
    ) -> Result<Self> {
        let n = factors[0].block.n();
        let count = factors.len();
        let mut matrices = Vec::new();
        let mut norms = Vec::new();
        let mut is_signed = form == ProductForm::Expanded;
        for factor in factors {
            let mut matrix = AlignedBuffer::new_reserved(ctx, n * compute_stride(n))?;
            let EntryStats { power_sum, min, max } = store_factor(ctx, factor, count, &mut matrix)?;
            matrices.push(matrix);
            // With many blocks the powers underflow, but no norm exceeds the largest magnitude.
            let norm = (power_sum / (n * n) as f64 + f64::MIN_POSITIVE).powf(1.0 / count as f64);
            norms.push(norm.min(max.max(-min)));
            is_signed |= min < 0.0;
        }
        // By Hoelder's inequality, which holds under every permutation.
        let magnitude =
            is_signed.then(|| (n * n) as f64 * form.combine_entries(count, |k| norms[k]));
        Ok(Self { form, row_count: n, matrices, magnitude })
    }

    /// A sum's error in `f32` roundoffs of its terms' magnitudes, for d = `factor_count`. A term is
    /// rounded in converting each factor, at most twice for each but the first in combining them,
    /// twice within its column group, and `F32_SUM_LEN` times after that: 3 d + `F32_SUM_LEN`
    /// times. One more covers second-order terms, and rounding in `f64` here and in the exact
    /// score.
    pub fn count_roundings(factor_count: usize) -> f64 {
        (3 * factor_count + F32_SUM_LEN + 1) as f64
    }

    /// Each permutation's sum over ordered pairs of distinct rows, over n.
    pub fn estimate_pair_sums(
        &self,
        ctx: &ExecutionContext,
        fixed_rows: &[u32],
        batch: PermutationBatch,
    ) -> Result<Vec<ScoreEstimate>> {
        let n = self.row_count;
        let count = self.matrices.len();
        let panel_count = n.div_ceil(LANES);
        let fixed = (fixed_rows, &invert_permutations(fixed_rows, n)[..]);
        let cost_ns = (batch.len() * n * count) as f64;
        let chunks =
            ctx.map_parallel(batch.split_chunks(PERMUTATIONS_PER_TASK), cost_ns, |_, chunk| {
                let inverses = chunk.iter().map(|rows| invert_permutations(rows, n));
                Ok((chunk, inverses.collect::<Vec<_>>()))
            })?;
        let tasks: Vec<_> = (chunks.iter())
            .flat_map(|chunk| (0..n).step_by(LANES).map(move |first_row| (chunk, first_row)))
            .collect();
        // An odd length maps the panels to different cache sets.
        let init = || AlignedBuffer::<LaneArray<f32>>::new_reserved(ctx, count * (n | 1));
        let cost_ns = 15.0 * (batch.len() * panel_count * panel_count * count) as f64;
        let results =
            ctx.map_with_scratch(&tasks, cost_ns, init, |ctx, scratch, &(chunk, first_row)| {
                let sums = self.sum_row_panel(ctx, fixed, chunk, first_row, scratch);
                ctx.advance_progress(1.0 / tasks.len() as f64);
                sums
            })?;
        let sums = results.chunks(panel_count).flat_map(|panels| {
            (0..panels[0].len()).map(|k| 2.0 * panels.iter().map(|sums| sums[k]).sum::<f64>())
        });
        let relative_error = Self::count_roundings(count) * F32_ROUNDOFF;
        // An entry or a product that underflows loses 2^-24 of this, before other factors.
        let underflow = (n * n * count) as f64 * f64::from(f32::MIN_POSITIVE);
        let to_estimate = |sum: f64| ScoreEstimate {
            score: sum / n as f64,
            error_bound: (relative_error * self.magnitude.unwrap_or(sum) + underflow) / n as f64,
        };
        Ok(sums.map(to_estimate).collect())
    }

    /// Each permutation's sum over the row panel at `first_row`.
    fn sum_row_panel(
        &self,
        ctx: &ExecutionContext,
        (fixed_rows, fixed_inverse): (&[u32], &[LaneArray<u32>]),
        (chunk, inverses): &(PermutationBatch, Vec<Vec<LaneArray<u32>>>),
        first_row: usize,
        scratch: &mut [LaneArray<f32>],
    ) -> Result<Vec<f64>> {
        let n = self.row_count;
        let mut panels: Vec<_> =
            scratch.chunks_exact_mut(n | 1).map(|panel| &mut panel[..n - first_row]).collect();
        // The last row is repeated to fill a panel.
        let select_rows = |(block, rows): (usize, &[u32])| -> PanelRows {
            let matrix = &self.matrices[block][..];
            let get_offset =
                |lane: usize| rows[(first_row + lane).min(n - 1)] as usize * compute_stride(n);
            std::array::from_fn(|lane| &matrix[get_offset(lane)..][..n.div_ceil(LANES)])
        };
        let mut queue =
            chunk.iter().flat_map(|rows| (1..).zip(rows.chunks_exact(n))).map(select_rows);
        let mut current = select_rows((0, fixed_rows));
        let mut sums = Vec::with_capacity(chunk.len());
        for inverses in inverses {
            ctx.check_cancelled_every(64, sums.len())?;
            let fixed = sums.is_empty().then_some((0, fixed_inverse));
            let permuted = (1..).zip(inverses.chunks_exact(fixed_inverse.len()));
            for (block, inverse) in fixed.into_iter().chain(permuted) {
                let next = queue.next().unwrap_or(current);
                vectorized!(ctx.simd_level, simd => {
                    fill_panel(simd, [&current, &next], inverse, first_row, panels[block])
                });
                current = next;
            }
            sums.push(vectorized!(ctx.simd_level, simd => match self.form {
                ProductForm::Direct => sum_upper_triangle(simd, ProductForm::Direct, &panels),
                ProductForm::Expanded => sum_upper_triangle(simd, ProductForm::Expanded, &panels),
            }));
        }
        Ok(sums)
    }
}

/// Fills `panel` with the columns of `rows` whose permuted index is above `first_row`, and
/// prefetches `next_rows`. The other columns all overwrite `panel[0]`, which is never read.
#[inline(always)]
fn fill_panel<S: Simd>(
    simd: S,
    [rows, next_rows]: [&PanelRows; 2],
    inverse: &[LaneArray<u32>],
    first_row: usize,
    panel: &mut [LaneArray<f32>],
) {
    let first = u32x16::splat(simd, first_row as u32);
    for (k, indices) in inverse.iter().enumerate() {
        let ahead = k + PREFETCH_DISTANCE;
        let (prefetched, offset) =
            ahead.checked_sub(inverse.len()).map_or((rows, ahead), |offset| (next_rows, offset));
        for row in prefetched {
            prefetch(row, offset);
        }
        let mut targets = [0; LANES];
        (u32x16::from_slice(simd, indices).max(first) - first).store_slice(&mut targets);
        transpose_lane_arrays(
            simd,
            #[inline(always)]
            |lane| &rows[lane][k],
            panel,
            #[inline(always)]
            |lane| targets[lane] as usize,
        );
    }
}

/// The sum of some entries' magnitudes to a power, and the extrema of those entries and 0.
#[derive(Clone, Copy, Default)]
struct EntryStats {
    power_sum: f64,
    min: f64,
    max: f64,
}

impl EntryStats {
    fn merge_with(self, other: Self) -> Self {
        let power_sum = self.power_sum + other.power_sum;
        Self { power_sum, min: self.min.min(other.min), max: self.max.max(other.max) }
    }
}

/// Writes a factor's rows to `target`, and returns their statistics for the power `exponent`.
fn store_factor(
    ctx: &ExecutionContext,
    factor: &ProductFactor,
    exponent: usize,
    target: &mut [LaneArray<f32>],
) -> Result<EntryStats> {
    let matrix = &factor.block.matrix;
    let all_rows = &matrix.source.row_indices;
    let stride = compute_stride(matrix.n());
    let panels = target.chunks_mut(LANES * stride).map(|panel| (panel, EntryStats::default()));
    let cost_ns = 2.0 * matrix.estimate_cost_ns(matrix.n().pow(2));
    let panels =
        matrix.for_each_row_panel(ctx, (all_rows, cost_ns), panels, |state, rows, first, tile| {
            let (panel, stats) = state;
            vectorized!(ctx.simd_level, simd => {
                factor.map_tile(simd, rows, &all_rows[first..], tile);
                clear_diagonal(rows[0] as usize, first, tile);
                let [mut powers, mut min, mut max] = [F64x16::splat(simd, 0.0); 3];
                for column in &*tile {
                    let values = F64x16::load(simd, column);
                    powers = powers + compute_abs_power(values, exponent);
                    min = min.min(values);
                    max = max.max(values);
                }
                // The lanes beyond `rows` repeat the last row.
                let power_sum = powers.to_array()[..rows.len()].iter().sum();
                let tile_stats = EntryStats { power_sum, min: min.reduce_min(), max: max.reduce_max() };
                *stats = stats.merge_with(tile_stats);
                write_rows(simd, tile, &mut panel[first / LANES..], stride);
            })
        })?;
    Ok(panels.into_iter().fold(EntryStats::default(), |total, (_, stats)| total.merge_with(stats)))
}

/// Writes a tile in `f32` to rows that start `stride` vectors apart.
#[inline(always)]
fn write_rows<S: Simd>(simd: S, tile: &[LaneArray], target: &mut [LaneArray<f32>], stride: usize) {
    for (k, square) in tile.chunks(LANES).enumerate() {
        let [mut columns, mut rows] = [[[0.0; LANES]; LANES]; 2];
        for (source, column) in square.iter().zip(&mut columns) {
            F64x16::load(simd, source).to_f32().store_slice(column);
        }
        transpose_lane_arrays(
            simd,
            #[inline(always)]
            |j| &columns[j],
            &mut rows,
            |j| j,
        );
        target.chunks_mut(stride).zip(rows).for_each(|(target, row)| target[k] = row);
    }
}

/// The sum over a row panel's pairs above the diagonal.
#[inline(always)]
fn sum_upper_triangle<S: Simd>(
    simd: S,
    form: ProductForm,
    panels: &[&mut [LaneArray<f32>]],
) -> f64 {
    let len = panels[0].len();
    let mut total = F64x16::splat(simd, 0.0);
    // The square on the diagonal and the last incomplete column group are not unrolled.
    let unrolled = LANES.min(len)..len - len.saturating_sub(LANES) % UNROLL;
    let span = TileSpan { first_row: 0, columns: 0..len };
    for column in (1..unrolled.start).chain(unrolled.end..len) {
        let [value] = combine_columns(simd, form, panels, column);
        total = total + span.mask_column(simd, column, F64x16::from_f32(value));
    }
    for first in unrolled.clone().step_by(F32_SUM_LEN * UNROLL) {
        let mut sum = f32x16::splat(simd, 0.0);
        for column in (first..unrolled.end.min(first + F32_SUM_LEN * UNROLL)).step_by(UNROLL) {
            let [a, b, c, d] = combine_columns::<S, UNROLL>(simd, form, panels, column);
            sum += (a + b) + (c + d);
        }
        total = total + F64x16::from_f32(sum);
    }
    total.reduce_sum()
}

/// The combination of the factors in each of the `N` columns from `column` on.
#[inline(always)]
fn combine_columns<S: Simd, const N: usize>(
    simd: S,
    form: ProductForm,
    panels: &[&mut [LaneArray<f32>]],
    column: usize,
) -> [f32x16<S>; N] {
    let mut values = [f32x16::splat(simd, 0.0); N];
    let mut products = [form.start_product(values[0], values[0]); N];
    let [x, y] = [&panels[0][column..][..N], &panels[1][column..][..N]];
    for k in 0..N {
        products[k] =
            form.start_product(f32x16::from_slice(simd, &x[k]), f32x16::from_slice(simd, &y[k]));
    }
    for panel in &panels[2..] {
        let columns = &panel[column..][..N];
        for k in 0..N {
            form.extend_product(&mut products[k], f32x16::from_slice(simd, &columns[k]));
        }
    }
    for k in 0..N {
        values[k] = products[k].value;
    }
    values
}
