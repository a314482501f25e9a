//! Exceedance counting for many tests at once, on labelings that are generated only once.
//!
//! Every test of a screen starts from the same generator state, so tests with the same groups get
//! the same labelings, and each gets the count of the corresponding single call.

use super::monte_carlo::ResamplingConfig;
use super::packed_counter::{PackedCounter, PackedLabelScorer, count_blocks};
use crate::error::Result;
use crate::permutation::{
    BatchBuffer, PackedLabels, PermutationBatch, PermutationDesign, PermutationLayout,
    PermutationSampler, PermutationTarget, RESAMPLES_PER_BLOCK, RESAMPLES_PER_WORD,
};
use crate::runtime::ExecutionContext;
use crate::simd::LANES;

/// The unfinished tests count a batch of blocks together. Most tests stop early, so batches start
/// small, and grow by this factor until they amortize the creation of each test's scorer.
const BATCH_GROWTH_FACTOR: usize = 8;
const MAX_BATCH_BLOCKS: usize = 64;
pub(super) const MAX_PACKED_BATCH_BYTES: usize = 64 << 20;
/// With few tests, sampling dominates the cost, so a batch has one block for this many tests.
const TESTS_PER_BLOCK: usize = 16;
/// The size of the labels that are generated before they are packed. They should stay in cache.
const MAX_UNPACKED_BYTES: usize = 4 << 20;

/// The labelings of one design. The first blocks are cached for later sets of tests.
pub(crate) struct SharedResamples {
    design: PermutationDesign,
    /// If it serves several nested designs: the sizes of their first groups, ascending.
    nested_sizes: Vec<usize>,
    cached_blocks: Vec<PackedLabels>,
    /// Positioned after `cached_blocks`.
    sampler: BlockSampler,
}

impl SharedResamples {
    pub fn new(
        ctx: &ExecutionContext,
        design: PermutationDesign,
        config: &ResamplingConfig,
    ) -> Result<Self> {
        let sampler = BlockSampler::new(ctx, &design, config)?;
        Ok(Self { design, nested_sizes: Vec::new(), cached_blocks: Vec::new(), sampler })
    }

    /// Random labelings for every two-group design whose first group is the first k rows, for k in
    /// `sizes`. A shuffle does not depend on the values that it permutes, so it can permute labels
    /// that count the `sizes` at or below each row index.
    pub fn new_nested(
        ctx: &ExecutionContext,
        mut sizes: Vec<usize>,
        config: &ResamplingConfig,
    ) -> Result<Self> {
        sizes.sort_unstable();
        sizes.dedup();
        let get_label = |row| sizes.partition_point(|&size| size <= row) as u32;
        let target = PermutationTarget::Labels((0..config.row_count).map(get_label).collect());
        let nested_sizes = if sizes.len() > 1 { sizes } else { Vec::new() };
        Ok(Self { nested_sizes, ..Self::new(ctx, PermutationDesign::new(target, None), config)? })
    }

    pub fn has_cached_blocks(&self) -> bool {
        !self.cached_blocks.is_empty()
    }

    /// The minimum memory for shared labelings of `n` rows: one word of them, and its unpacked labels.
    pub fn estimate_min_bytes(n: usize, group_count: usize) -> usize {
        let plane_count = PackedLabels::count_planes(group_count) + 1;
        PackedLabels::estimate_bytes(n, plane_count, RESAMPLES_PER_WORD)
            + estimate_unpacked_bytes(n, LANES)
    }

    /// Finishes each test's count. New blocks are cached while they fit in `cache_bytes`, which
    /// decreases by their size. Progress advances by `progress_fraction` for each test.
    pub fn count_exceedances<T: Send + Sync, S: PackedLabelScorer>(
        &mut self,
        ctx: &ExecutionContext,
        (config, first_group_size): (&ResamplingConfig, usize),
        cache_bytes: &mut usize,
        (tests, progress_fraction): (&mut [(T, PackedCounter)], f64),
        create_scorer: impl Fn(&T) -> S + Sync,
    ) -> Result<()> {
        let Self { design, nested_sizes, cached_blocks, sampler } = self;
        let max_resamples = config.max_resamples as usize;
        let plane_count = sampler.plane_count;
        let threshold = nested_sizes.binary_search(&first_group_size).ok();
        let estimate_bytes =
            |planes, count| PackedLabels::estimate_bytes(config.row_count, planes, count);
        let full_block_bytes = estimate_bytes(plane_count, RESAMPLES_PER_BLOCK);
        let count_bytes =
            |block: &PackedLabels| estimate_bytes(block.plane_count(), block.resample_count);
        let count_active = |tests: &[(T, PackedCounter)]| {
            tests.iter().filter_map(|test| test.1.get_next_index()).count()
        };
        let mut sampled = 0;
        let mut index = 0;
        let mut max_blocks = 1;
        let mut uncached_sampler = None;
        while count_active(tests) > 0 {
            // Each entry is a block's index, and its bits unless `cached_blocks` holds them.
            let mut batch = Vec::new();
            let mut bytes = 0;
            let start = sampled as u64;
            let max_bytes = ctx.limit_to_available(MAX_PACKED_BATCH_BYTES, 4);
            while batch.is_empty()
                || (batch.len() < max_blocks && sampled < max_resamples && bytes < max_bytes)
            {
                let mut owned = None;
                if index >= cached_blocks.len() {
                    let is_full = index > 0 && ctx.has_available_bytes(full_block_bytes, 4);
                    let max_count = if is_full { RESAMPLES_PER_BLOCK } else { RESAMPLES_PER_WORD };
                    let count = max_count.min(max_resamples - sampled);
                    let block_bytes =
                        estimate_bytes(plane_count, count) + size_of::<PackedLabels>();
                    if uncached_sampler.is_none() && block_bytes <= *cache_bytes {
                        cached_blocks.push(sampler.sample_block(ctx, design, count)?);
                        *cache_bytes -= block_bytes;
                    } else {
                        let sampler = uncached_sampler.get_or_insert_with(|| sampler.clone());
                        owned = Some(sampler.sample_block(ctx, design, count)?);
                    }
                }
                let block = owned.as_ref().unwrap_or_else(|| &cached_blocks[index]);
                sampled += block.resample_count;
                if let Some(threshold) = threshold {
                    owned = Some(block.binarize_labels(ctx, threshold as u32)?);
                }
                bytes += owned.as_ref().map_or(0, count_bytes);
                batch.push((index, owned));
                index += 1;
            }
            let blocks: Vec<_> = (batch.iter())
                .map(|(index, owned)| owned.as_ref().unwrap_or_else(|| &cached_blocks[*index]))
                .collect();
            count_blocks(ctx, config, start, &blocks, tests, progress_fraction, &create_scorer)?;
            let limit = MAX_BATCH_BLOCKS.min(1 + count_active(tests) / TESTS_PER_BLOCK);
            max_blocks = limit.min(max_blocks * BATCH_GROWTH_FACTOR);
        }
        Ok(())
    }
}

/// The memory for generating `labeling_count` labelings of `n` rows, before they are packed.
fn estimate_unpacked_bytes(n: usize, labeling_count: usize) -> usize {
    (labeling_count + 8) * n * size_of::<u32>()
}

/// Generates a single call's labelings as packed blocks. A clone continues from the same position.
#[derive(Clone)]
struct BlockSampler {
    sampler: PermutationSampler,
    layout: PermutationLayout,
    /// Under cycles: the current permutation, and its next circular shift.
    cycle: Option<(Vec<u32>, usize)>,
    plane_count: usize,
}

impl BlockSampler {
    fn new(
        ctx: &ExecutionContext,
        design: &PermutationDesign,
        config: &ResamplingConfig,
    ) -> Result<Self> {
        let (mut sampler, layout) = config.create_sampler(ctx, design, design.default_layout())?;
        // The first cycle starts with the observed labeling, which is not a resample.
        let cycle =
            if config.cycle_length() > 1 { Some((sampler.sample_one(ctx)?, 1)) } else { None };
        let plane_count = PackedLabels::count_planes(design.count_groups());
        Ok(Self { sampler, layout, cycle, plane_count })
    }

    fn sample_block(
        &mut self,
        ctx: &ExecutionContext,
        design: &PermutationDesign,
        resample_count: usize,
    ) -> Result<PackedLabels> {
        let n = design.row_count();
        let mut batch = BatchBuffer::default();
        let mut block = PackedLabels::new(ctx, n, self.plane_count, resample_count)?;
        let max_entries = ctx.limit_to_available(MAX_UNPACKED_BYTES, 4) / size_of::<u32>();
        let batch_size = (max_entries / n / LANES * LANES).clamp(LANES, RESAMPLES_PER_WORD);
        let _reservation = ctx.reserve_bytes(estimate_unpacked_bytes(n, batch_size))?;
        for start in (0..resample_count).step_by(batch_size) {
            let count = batch_size.min(resample_count - start);
            if let Some((permutation, shift)) = &mut self.cycle {
                for labeling in batch.entries.ensure_len(count * n)?.chunks_exact_mut(n) {
                    ctx.check_cancelled()?;
                    if *shift == n {
                        *permutation = self.sampler.sample_one(ctx)?;
                        *shift = 0;
                    }
                    let shifted = design.apply_circular_shift(&self.layout, permutation, *shift);
                    labeling.copy_from_slice(&shifted);
                    *shift += 1;
                }
            } else {
                self.sampler.fill_batch(ctx, count, &mut batch)?;
            }
            let labelings = PermutationBatch::new(&batch.entries[..count * n], n);
            block.pack_labelings(ctx, start, labelings)?;
        }
        Ok(block)
    }
}
