//! Random labelings of only the first rows, for the tests that outlast a screen's first round.
//!
//! A shuffle permutes every row, and its random stream cannot be split between threads. But the
//! score of a sparse column reads only the labels of its m stored entries, and under the null those
//! are distributed as the labels of the first m rows. So entry j of every column takes row j's label.
//!
//! Each block has a separate stream, and a row's labels do not depend on how many rows follow.
//! So a count does not depend on the other tests, the thread count or the memory limit.

use super::monte_carlo::ResamplingConfig;
use super::packed_counter::{PackedCounter, PackedLabelScorer, count_blocks};
use super::shared_resamples::MAX_PACKED_BATCH_BYTES;
use crate::error::Result;
use crate::permutation::{PackedLabels, RESAMPLES_PER_BLOCK};
use crate::rng::Pcg64U32Stream;
use crate::runtime::{AlignedBuffer, ExecutionContext};
use crate::simd::*;

/// Block k starts k + 1 times this many steps into the stream: more than any round's shuffles
/// consume, and in total less than a screen advances the caller's generator. A power of two would
/// leave the states' low bits equal.
const BLOCK_STREAM_STRIDE: u128 = (1u128 << 113).isqrt() | 1;
/// Rejection sampling is used if at most one row in this many is outside the largest group.
const MIN_ROWS_PER_MINORITY_ROW: usize = 32;
/// The blocks that each thread generates before the tests read them.
const BLOCKS_PER_THREAD: usize = 8;

pub(crate) struct PartialResamples<'d> {
    pub config: &'d ResamplingConfig,
    pub group_sizes: &'d [usize],
}

impl PartialResamples<'_> {
    /// Finishes each test's count. A test reads only the first `count_rows(test)` rows, which must
    /// be fewer than all. Progress advances by `progress_fraction` for each test.
    pub fn count_exceedances<T: Send + Sync, S: PackedLabelScorer>(
        &self,
        ctx: &ExecutionContext,
        (tests, progress_fraction): (&mut [(T, PackedCounter)], f64),
        count_rows: impl Fn(&T) -> usize,
        create_scorer: impl Fn(&T) -> S + Sync,
    ) -> Result<()> {
        let config = self.config;
        let plane_count = PackedLabels::count_planes(self.group_sizes.len());
        let resumed_count: u64 = tests.iter().filter_map(|test| test.1.get_next_index()).sum();
        let total = config.max_resamples as f64;
        ctx.advance_progress(progress_fraction * resumed_count as f64 / total);
        while let Some(next) = tests.iter().filter_map(|test| test.1.get_next_index()).min() {
            let active = tests.iter().filter(|test| test.1.get_next_index().is_some());
            let row_count = active.map(|(test, _)| count_rows(test)).fold(1, usize::max);
            let block_bytes =
                PackedLabels::estimate_bytes(row_count, plane_count, RESAMPLES_PER_BLOCK);
            let max_blocks = ctx.limit_to_available(MAX_PACKED_BATCH_BYTES, 2) / block_bytes;
            let first_block = next / RESAMPLES_PER_BLOCK as u64;
            let indices = (first_block..config.max_resamples.div_ceil(RESAMPLES_PER_BLOCK as u64))
                .take(max_blocks.clamp(1, BLOCKS_PER_THREAD * ctx.worker_count()));
            let sample_block =
                |ctx: &ExecutionContext, index| self.sample_block(ctx, index, row_count);
            let blocks = ctx.map_parallel(indices, f64::INFINITY, sample_block)?;
            let blocks: Vec<_> = blocks.iter().collect();
            let start = first_block * RESAMPLES_PER_BLOCK as u64;
            count_blocks(ctx, config, start, &blocks, tests, progress_fraction, &create_scorer)?;
        }
        Ok(())
    }

    fn sample_block(
        &self,
        ctx: &ExecutionContext,
        index: u64,
        row_count: usize,
    ) -> Result<PackedLabels> {
        let n = self.config.row_count;
        let rng = self.config.rng.advance_by(u128::from(index + 1) * BLOCK_STREAM_STRIDE);
        let plane_count = PackedLabels::count_planes(self.group_sizes.len());
        let mut block = PackedLabels::new(ctx, row_count, plane_count, RESAMPLES_PER_BLOCK)?;
        match self.group_sizes.iter().position(|size| MIN_ROWS_PER_MINORITY_ROW * (n - size) <= n) {
            Some(majority) => self.sample_by_rejection(ctx, rng, majority, &mut block)?,
            None => {
                vectorized!(ctx.simd_level, simd => self.sample_by_row(simd, ctx, rng, &mut block))?
            }
        }
        Ok(block)
    }

    /// Samples each row's label without replacement, with one resample in each lane.
    #[inline(always)]
    fn sample_by_row<S: Simd>(
        &self,
        simd: S,
        ctx: &ExecutionContext,
        mut rng: Pcg64U32Stream,
        block: &mut PackedLabels,
    ) -> Result<()> {
        let plane_count = block.plane_count();
        // `remaining` has the cumulative count of unassigned labels, for each group but the last.
        let mut buffer =
            AlignedBuffer::<[u32; RESAMPLES_PER_BLOCK]>::new_zeroed(self.group_sizes.len() + 1)?;
        let Some(([ranks, labels], remaining)) = buffer.split_first_chunk_mut() else {
            return Ok(());
        };
        let mut cumulative_size = 0;
        for (counts, size) in remaining.iter_mut().zip(self.group_sizes) {
            cumulative_size += *size as u32;
            counts.fill(cumulative_size);
        }
        for (row, bits) in block.as_blocks_mut().chunks_exact_mut(plane_count).enumerate() {
            ctx.check_cancelled_every((4096 / self.group_sizes.len()).max(1), row)?;
            rng.fill_below(simd, (self.config.row_count - row) as u32, ranks);
            for (vector, labels) in labels.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                let ranks = u32x16::from_slice(simd, &ranks[vector * LANES..][..LANES]);
                let mut label = u32x16::splat(simd, 0);
                for counts in &mut *remaining {
                    let counts = &mut counts[vector * LANES..][..LANES];
                    let previous = u32x16::from_slice(simd, counts);
                    let is_within = ranks.simd_lt(previous);
                    label = is_within.select(label, label + 1);
                    is_within.select(previous - 1, previous).store_slice(counts);
                }
                label.store_slice(labels);
            }
            for (plane, bits) in bits.iter_mut().enumerate() {
                for (bits, labels) in bits.iter_mut().zip(labels.as_chunks::<LANES>().0) {
                    let digits = u32x16::from_slice(simd, labels) & (1 << plane);
                    *bits = digits.simd_eq(1 << plane).to_bitmask() as u16;
                }
            }
        }
        Ok(())
    }

    /// Starts with every row in the `majority` group. For each resample, assigns the other groups'
    /// labels to random rows, and rejects rows that are already assigned.
    fn sample_by_rejection(
        &self,
        ctx: &ExecutionContext,
        mut rng: Pcg64U32Stream,
        majority: usize,
        block: &mut PackedLabels,
    ) -> Result<()> {
        let n = self.config.row_count;
        let plane_count = block.plane_count();
        let bits = block.as_blocks_mut();
        let iter_set_bits = |label: usize| (0..plane_count).filter(move |k| label >> k & 1 == 1);
        for row in bits.chunks_exact_mut(plane_count) {
            iter_set_bits(majority).for_each(|plane| row[plane].fill(u16::MAX));
        }
        // The last resample that assigned each row a label, counted from 1.
        let stamps = &mut *AlignedBuffer::<u16>::new_reserved(ctx, n)?;
        let mut random_rows = [0; RESAMPLES_PER_BLOCK];
        let mut used_count = RESAMPLES_PER_BLOCK;
        let mut sample_row = || {
            if used_count == RESAMPLES_PER_BLOCK {
                vectorized!(ctx.simd_level, simd => rng.fill_below(simd, n as u32, &mut random_rows));
                used_count = 0;
            }
            used_count += 1;
            random_rows[used_count - 1] as usize
        };
        for (i, stamp) in (0..RESAMPLES_PER_BLOCK).zip(1..) {
            ctx.check_cancelled_every(16, i)?;
            let groups = self.group_sizes.iter().enumerate();
            for (label, &size) in groups.filter(|group| group.0 != majority) {
                let unassigned = std::iter::repeat_with(&mut sample_row)
                    .filter(|&row| std::mem::replace(&mut stamps[row], stamp) != stamp);
                for row in unassigned.take(size) {
                    if let Some(row) = bits.get_mut(row * plane_count..(row + 1) * plane_count) {
                        let flip_bit = |plane: usize| row[plane][i / LANES] ^= 1 << (i % LANES);
                        iter_set_bits(label ^ majority).for_each(flip_bit);
                    }
                }
            }
        }
        Ok(())
    }
}
