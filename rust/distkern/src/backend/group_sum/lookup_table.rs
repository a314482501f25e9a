//! The group sum for few groups, by the method of four Russians.
//!
//! Group membership is one bit, so a table of subset sums replaces six additions by one load.
//! Entries are quantized to integers, with a separate step for each tile. The sums are then exact,
//! and the quantization is nearly the whole error.

use ndarray::Array2;

use super::backend::{GroupSumBackend, OUTER_ROUNDINGS, sum_with_magnitudes};
use super::contrast::Contrast;
use super::submatrix::SubmatrixReader;
use crate::cost_model::estimate_lookup_table_cost_ns;
use crate::error::Result;
use crate::numeric::UNIT_ROUNDOFF;
use crate::pairwise::{TileReader, TileSpan, pad_to_lanes};
use crate::permutation::PermutationBatch;
use crate::runtime::{AlignedBuffer, ExecutionContext};
use crate::simd::*;

/// The number of columns in a table, and of tables that fit in the L1 cache together.
const TABLE_BITS: usize = 6;
const TABLE_COUNT: usize = 8;
/// The number of columns whose membership bits form one word.
const WORD_BITS: usize = TABLE_BITS * TABLE_COUNT;
/// The number of columns that share a quantization step. More would make the step coarser.
const TILE_WIDTH: usize = 12 * WORD_BITS;

type SubsetSumTables = [[LaneArray<u32>; 1 << TABLE_BITS]; TABLE_COUNT];

pub(super) struct LookupTableBackend<'m> {
    centered: SubmatrixReader<'m>,
    /// The groups with non-zero weight, which are all but the largest, and their weights.
    groups: Vec<u32>,
    weights: Array2<f64>,
    /// The sum of the weights' magnitudes over unordered pairs of rows.
    total_weight: f64,
}

struct LookupScratch {
    tile: AlignedBuffer<LaneArray>,
    quantized: AlignedBuffer<LaneArray<u32>>,
    tables: AlignedBuffer<SubsetSumTables>,
    /// The panel's row sums, by labeling and then by group.
    row_sums: AlignedBuffer<LaneArray<u32>>,
}

/// The tiles' quantization steps: their maximum, and their sums over rows and over entries.
#[derive(Clone, Copy, Default)]
struct QuantizationSteps {
    max: f64,
    row_sum: f64,
    entry_sum: f64,
}

impl QuantizationSteps {
    fn merge_with(self, other: Self) -> Self {
        Self {
            max: self.max.max(other.max),
            row_sum: self.row_sum + other.row_sum,
            entry_sum: self.entry_sum + other.entry_sum,
        }
    }
}

impl<'m> LookupTableBackend<'m> {
    pub fn new(centered: SubmatrixReader<'m>, contrast: &Contrast) -> Self {
        let sizes = &contrast.sizes;
        let all_weights = contrast.eliminate_largest_group();
        let mut groups: Vec<u32> = (0..sizes.len() as u32).collect();
        groups.remove(contrast.find_largest_group());
        let weights = Array2::from_shape_fn([groups.len(); 2], |(a, b)| {
            all_weights[[groups[a] as usize, groups[b] as usize]]
        });
        let total_weight = (all_weights.indexed_iter())
            .map(|((a, b), weight)| weight.abs() * (sizes[a] * sizes[b]) as f64 / 2.0)
            .sum();
        Self { centered, groups, weights, total_weight }
    }

    /// The error bound of a sum.
    ///
    /// 1. An entry's error is half its step, so a sum's is half the sum of |weight| step. For any
    ///    labeling that sum is at most `weighted`: take the largest step or the largest weight.
    /// 2. By [`quantize_tile`], an entry is at most 2^31 steps, and the magnitudes in a tile's row
    ///    sum to at most 2^32. Either bounds the sum of the terms' magnitudes.
    /// 3. A term is rounded twice in its conversion to an integer, and twice in the conversion
    ///    back. Then it is added to a labeling's sum, to which every tile adds once for each group
    ///    pair.
    fn compute_error_bound(&self, steps: QuantizationSteps) -> f64 {
        const CONVERSION_ROUNDINGS: usize = 4;
        const MAX_QUANTIZED: f64 = (1u64 << 31) as f64;
        // Above 1/2, because the bound is itself a sum of many rounded terms.
        const HALF_STEP: f64 = 0.501;
        let max_weight = self.weights.fold(0.0, |max, weight| weight.abs().max(max));
        let weighted = (steps.max * self.total_weight).min(steps.entry_sum * max_weight);
        let magnitude = MAX_QUANTIZED * weighted.min(2.0 * steps.row_sum * max_weight);
        let per_panel = self.weights.len() * self.centered.matrix.n().div_ceil(TILE_WIDTH);
        let additions = self.centered.count_additions(per_panel);
        let roundings = CONVERSION_ROUNDINGS + additions + OUTER_ROUNDINGS;
        HALF_STEP * weighted + roundings as f64 * UNIT_ROUNDOFF * magnitude
    }

    /// The membership bits: by word of columns, then by labeling, then by group.
    fn pack_membership(
        &self,
        ctx: &ExecutionContext,
        batch: PermutationBatch,
    ) -> Result<AlignedBuffer<u64>> {
        let n = self.centered.matrix.n();
        let stride = batch.len() * self.groups.len();
        let mut words = AlignedBuffer::new_zeroed(n.div_ceil(WORD_BITS) * stride)?;
        let tasks = words.chunks_exact_mut(stride).zip((0..n).step_by(WORD_BITS));
        ctx.map_parallel(tasks, 0.1 * (n * stride) as f64, |_, (words, first)| {
            let columns = first..n.min(first + WORD_BITS);
            let valid_bits = u64::MAX >> (64 - columns.len());
            let words = words.chunks_exact_mut(self.groups.len());
            vectorized!(ctx.simd_level, simd => for (labels, words) in batch.iter().zip(words) {
                for (k, labels) in labels[columns.clone()].chunks(LANES).enumerate() {
                    let labels = u32x16::from_slice(simd, &pad_to_lanes(labels));
                    for (word, &group) in words.iter_mut().zip(&self.groups) {
                        *word |= labels.simd_eq(group).to_bitmask() << (k * LANES) & valid_bits;
                    }
                }
            });
            Ok(())
        })?;
        Ok(words)
    }

    /// Adds the tile in `scratch` to the labelings' `sums`, and returns its quantization step.
    #[inline(always)]
    fn add_tile<S: Simd>(
        &self,
        simd: S,
        TileSpan { first_row, columns }: &TileSpan,
        words: &[u64],
        LookupScratch { tile, quantized, tables, row_sums }: &mut LookupScratch,
        sums: &mut [f64],
    ) -> f64 {
        let row_sums = &mut row_sums[..];
        let stride = row_sums.len();
        let offset = columns.start % WORD_BITS;
        let quantized = &mut quantized[..(offset + columns.len()).next_multiple_of(WORD_BITS)];
        quantized.fill([0; LANES]);
        let step = quantize_tile(simd, &tile[..columns.len()], &mut quantized[offset..]);
        for (k, entries) in quantized.as_chunks::<WORD_BITS>().0.iter().enumerate() {
            build_tables(simd, entries, &mut tables[0]);
            let words = &words[(columns.start / WORD_BITS + k) * stride..];
            if k == 0 {
                add_lookups::<_, true>(simd, &tables[0], words, row_sums);
            } else {
                add_lookups::<_, false>(simd, &tables[0], words, row_sums);
            }
        }
        let row_words = &words[first_row / WORD_BITS * stride..];
        let shift = first_row % WORD_BITS;
        let count = self.groups.len();
        for ((a, b), weight) in self.weights.indexed_iter() {
            for (k, sum) in sums.iter_mut().enumerate() {
                let mask = mask32x16::from_bitmask(simd, row_words[k * count + a] >> shift);
                let rows = u32x16::from_slice(simd, &row_sums[k * count + b]);
                let (low, high) = mask.select(rows, u32x16::splat(simd, 0)).cast_signed().widen();
                *sum += (low + high).reduce_sum() as f64 * (weight * step);
            }
        }
        step
    }
}

impl GroupSumBackend for LookupTableBackend<'_> {
    fn sum_batch(
        &mut self,
        ctx: &ExecutionContext,
        batch: PermutationBatch,
    ) -> Result<(Vec<f64>, f64)> {
        let centered = self.centered;
        let n = centered.matrix.n();
        let words = &self.pack_membership(ctx, batch)?[..];
        let max_width = TILE_WIDTH.min(n.next_multiple_of(WORD_BITS));
        let init = || {
            Ok(LookupScratch {
                tile: AlignedBuffer::new_zeroed(max_width)?,
                quantized: AlignedBuffer::new_zeroed(max_width)?,
                tables: AlignedBuffer::new_zeroed(1)?,
                row_sums: AlignedBuffer::new_zeroed(batch.len() * self.groups.len())?,
            })
        };
        let cost_ns = estimate_lookup_table_cost_ns(n, self.groups.len() + 1) * batch.len() as f64
            + centered.matrix.estimate_cost_ns(n * n);
        let rows = &centered.matrix.source.row_indices;
        let add_panel = |ctx: &ExecutionContext,
                         reader: &TileReader,
                         scratch: &mut LookupScratch,
                         first_row: usize,
                         sums: &mut [f64]| {
            let mut steps = QuantizationSteps::default();
            for start in (first_row / WORD_BITS * WORD_BITS..n).step_by(TILE_WIDTH) {
                ctx.check_cancelled()?;
                let columns = start.max(first_row)..n.min(start + TILE_WIDTH);
                let span = TileSpan { first_row, columns };
                centered.fill_tile(reader, rows, &span, &mut scratch.tile);
                let max = vectorized!(ctx.simd_level, simd => {
                    self.add_tile(simd, &span, words, scratch, sums)
                });
                let row_sum = max * LANES as f64;
                let entry_sum = max * (LANES * span.columns.len()) as f64;
                steps = steps.merge_with(QuantizationSteps { max, row_sum, entry_sum });
            }
            Ok(steps)
        };
        let (sums, steps) = centered.sum_panels(ctx, batch.len(), cost_ns, init, add_panel)?;
        let steps = steps.into_iter().fold(Default::default(), QuantizationSteps::merge_with);
        Ok((sums, self.compute_error_bound(steps)))
    }
}

/// Rounds a tile to multiples of the returned step: the smallest at which every subset sum of a
/// row fits in 32 bits.
#[inline(always)]
fn quantize_tile<S: Simd>(simd: S, tile: &[LaneArray], quantized: &mut [LaneArray<u32>]) -> f64 {
    let [sum, magnitude] = sum_with_magnitudes(simd, tile);
    // The larger of a row's positive and negative totals, with a margin for each entry to round up.
    let step = (magnitude + sum.abs()).reduce_max() / 2.0 / f64::from(i32::MAX - TILE_WIDTH as i32);
    let step = if step > 0.0 { step.max(f64::MIN_POSITIVE) } else { return 0.0 };
    let inverse = F64x16::splat(simd, step.recip());
    let bias = F64x16::splat(simd, ROUNDING_BIAS);
    for (column, quantized) in tile.iter().zip(quantized) {
        let F64x16(low, high) = F64x16::load(simd, column).mul_add(inverse, bias);
        low.to_bits().narrow(high.to_bits()).store_slice(quantized);
    }
    step
}

#[inline(always)]
fn build_tables<S: Simd>(
    simd: S,
    columns: &[LaneArray<u32>; WORD_BITS],
    tables: &mut SubsetSumTables,
) {
    const HALF: usize = TABLE_BITS / 2;
    for (table, columns) in tables.iter_mut().zip(columns.as_chunks::<TABLE_BITS>().0) {
        // Each entry is the sum of entries from two half tables, which stay in registers.
        let mut halves = [[u32x16::splat(simd, 0); 1 << HALF]; 2];
        for (half, sums) in halves.iter_mut().enumerate() {
            for subset in 1..1usize << HALF {
                let column = &columns[half * HALF + subset.trailing_zeros() as usize];
                sums[subset] = sums[subset & (subset - 1)] + u32x16::from_slice(simd, column);
            }
        }
        for (entries, high) in table.as_chunks_mut::<{ 1 << HALF }>().0.iter_mut().zip(halves[1]) {
            for (entry, low) in entries.iter_mut().zip(halves[0]) {
                (low + high).store_slice(entry);
            }
        }
    }
}

/// Adds the subset sums that each of the `words` selects to `row_sums`, or with `RESET` to zero.
#[inline(always)]
fn add_lookups<S: Simd, const RESET: bool>(
    simd: S,
    tables: &SubsetSumTables,
    words: &[u64],
    row_sums: &mut [LaneArray<u32>],
) {
    for (sums, &word) in row_sums.iter_mut().zip(words) {
        let mut sum = if RESET { u32x16::splat(simd, 0) } else { u32x16::from_slice(simd, sums) };
        for (k, table) in tables.iter().enumerate() {
            let subset = (word >> (k * TABLE_BITS)) as usize % (1 << TABLE_BITS);
            sum += u32x16::from_slice(simd, &table[subset]);
        }
        sum.store_slice(sums);
    }
}
