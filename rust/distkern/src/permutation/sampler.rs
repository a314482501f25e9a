//! Batches of permutations: Fisher-Yates shuffles, circular shifts, or a full enumeration.

use super::batch::ENTRIES_PER_TASK;
use super::enumerator::{advance_permutation, advance_shifts};
use crate::error::Result;
use crate::rng::{Pcg64U32Stream, apply_swaps};
use crate::runtime::{AlignedBuffer, ExecutionContext};
use crate::simd::vectorized;

/// The time to generate one entry of a permutation.
pub(crate) const SAMPLING_NS_PER_ENTRY: f64 = 1.5;

/// The permutations of `template` that keep every item within its segment.
#[derive(Clone)]
pub(super) struct PermutationSet {
    pub template: Vec<u32>,
    pub segment_lengths: Vec<usize>,
    /// The index in the output of each position of `template`. `None` is the identity.
    pub output_indices: Option<Vec<u32>>,
}

impl PermutationSet {
    fn split_segments<'d>(&self, mut items: &'d mut [u32]) -> impl Iterator<Item = &'d mut [u32]> {
        self.segment_lengths.iter().filter_map(move |&len| items.split_off_mut(..len))
    }

    fn scatter_items(&self, items: &[u32], output: &mut [u32]) {
        let Some(indices) = &self.output_indices else { return output.copy_from_slice(items) };
        indices.iter().zip(items).for_each(|(&index, &item)| output[index as usize] = item);
    }

    /// Fills `chunk` with Fisher-Yates swap indices, and records the generator after each shuffle.
    fn fill_swaps(
        &self,
        ctx: &ExecutionContext,
        rng: &mut Pcg64U32Stream,
        chunk: &mut [u32],
        states: &mut Vec<Pcg64U32Stream>,
    ) {
        vectorized!(ctx.simd_level, simd => {
            // A local copy stays in registers.
            let mut local_rng = *rng;
            for permutation in chunk.chunks_exact_mut(self.template.len()) {
                for swaps in self.split_segments(permutation) {
                    local_rng.sample_swaps(simd, swaps);
                }
                states.push(local_rng);
            }
            *rng = local_rng;
        });
    }

    /// Replaces the swap indices in `permutation` by the shuffle that they define.
    fn shuffle_template(&self, permutation: &mut [u32], scratch: &mut [u32]) {
        scratch.copy_from_slice(&self.template);
        let segments = self.split_segments(permutation).zip(self.split_segments(scratch));
        segments.for_each(|(swaps, items)| apply_swaps(swaps, items));
        if self.output_indices.is_some() {
            scratch.copy_from_slice(permutation);
            self.scatter_items(scratch, permutation);
        }
    }

    /// Writes the template with each segment shifted circularly, as by `numpy.roll`.
    fn shift_template(&self, shifts: impl Iterator<Item = usize>, output: &mut [u32]) {
        output.copy_from_slice(&self.template);
        self.split_segments(output).zip(shifts).for_each(|(items, by)| items.rotate_right(by));
    }
}

/// Generates the members of a permutation set, in batches.
#[derive(Clone)]
pub(crate) struct PermutationSampler {
    set: PermutationSet,
    state: SamplerState,
}

#[derive(Clone)]
enum SamplerState {
    /// The next permutation of the enumeration.
    AllPermutations(Vec<u32>),
    RandomPermutations(Pcg64U32Stream),
    /// Each segment's shift in the previous permutation. The enumeration skips the identity.
    AllShifts(Vec<usize>),
    RandomShifts(Pcg64U32Stream),
}

/// The reusable storage of a batch.
#[derive(Default)]
pub(crate) struct BatchBuffer {
    /// The permutations, followed by stale entries of any earlier, larger batch.
    pub entries: AlignedBuffer<u32>,
    pub permutation_count: usize,
    /// The generator's state after each permutation.
    pub rng_states: Vec<Pcg64U32Stream>,
}

impl PermutationSampler {
    /// Random members of `set` or, without `rng`, all of them.
    pub(super) fn new(set: PermutationSet, rng: Option<Pcg64U32Stream>) -> Self {
        let state = rng.map(SamplerState::RandomPermutations).unwrap_or_else(|| {
            let mut first = set.template.clone();
            set.split_segments(&mut first).for_each(<[u32]>::sort_unstable);
            SamplerState::AllPermutations(first)
        });
        Self { set, state }
    }

    /// Independent circular shifts of the segments: random ones or, without `rng`, all of them.
    pub(super) fn from_shifts(set: PermutationSet, rng: Option<Pcg64U32Stream>) -> Self {
        let all_shifts = SamplerState::AllShifts(vec![0; set.segment_lengths.len()]);
        Self { set, state: rng.map_or(all_shifts, SamplerState::RandomShifts) }
    }

    /// The number of entries in one permutation.
    pub fn get_width(&self) -> usize {
        self.set.template.len()
    }

    pub fn sample_one(&mut self, ctx: &ExecutionContext) -> Result<Vec<u32>> {
        let mut batch = BatchBuffer::default();
        self.fill_batch(ctx, 1, &mut batch)?;
        Ok(batch.entries.to_vec())
    }

    /// Replaces the contents of `batch` by the next `count` permutations.
    pub fn fill_batch(
        &mut self,
        ctx: &ExecutionContext,
        count: usize,
        batch: &mut BatchBuffer,
    ) -> Result<()> {
        let set = &self.set;
        let width = self.get_width();
        batch.permutation_count = count;
        batch.rng_states.clear();
        let entries = batch.entries.ensure_len(count * width)?;
        let chunk_length = ENTRIES_PER_TASK.next_multiple_of(width);
        match &mut self.state {
            SamplerState::AllPermutations(next) => {
                for chunk in entries.chunks_mut(chunk_length) {
                    ctx.check_cancelled()?;
                    for permutation in chunk.chunks_exact_mut(width) {
                        set.scatter_items(next, permutation);
                        // A segment that wraps around carries into the next one.
                        let _has_next = set.split_segments(next).any(advance_permutation);
                    }
                }
            }
            SamplerState::AllShifts(shifts) => {
                for permutation in entries.chunks_exact_mut(width) {
                    advance_shifts(shifts, &set.segment_lengths);
                    set.shift_template(shifts.iter().copied(), permutation);
                }
            }
            SamplerState::RandomShifts(rng) => {
                for permutation in entries.chunks_exact_mut(width) {
                    let shifts =
                        set.segment_lengths.iter().map(|&n| rng.sample_below(n as u32) as usize);
                    set.shift_template(shifts, permutation);
                    batch.rng_states.push(*rng);
                }
            }
            SamplerState::RandomPermutations(rng) => {
                batch.rng_states.reserve(count);
                // Sampling the swaps is serial. Each thread then applies those that it sampled.
                #[expect(clippy::manual_inspect, reason = "sampling writes to the chunk")]
                let chunks = entries.chunks_mut(chunk_length).map(|chunk| {
                    set.fill_swaps(ctx, rng, chunk, &mut batch.rng_states);
                    chunk
                });
                let cost_ns = SAMPLING_NS_PER_ENTRY * (count * width) as f64;
                let new_scratch = || Ok(vec![0; width]);
                // Sampling takes as long as shuffling, so a third thread would be idle.
                let ctx = ctx.with_max_threads(2);
                ctx.map_with_scratch(chunks, cost_ns, new_scratch, |_, scratch, chunk| {
                    for permutation in chunk.chunks_exact_mut(width) {
                        set.shuffle_template(permutation, scratch);
                    }
                    Ok(())
                })?;
            }
        }
        Ok(())
    }
}
