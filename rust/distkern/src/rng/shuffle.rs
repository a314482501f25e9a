//! The Fisher-Yates shuffle of `Generator.permutation` in two steps: sampling the swap indices,
//! which rejection sampling makes serial, and applying them, which any thread can do.

use std::ops::RangeInclusive;

use super::pcg64::{Pcg64U32Stream, VectorizedPcg64, seed_stream};
use crate::simd::*;

/// Above this index, the acceptance of a word rarely depends on the other fifteen in its vector.
const MIN_VECTORIZED_INDEX: usize = 512;
/// Up to this index, acceptance is looked up in a table. The mask changes so often there that
/// branching on it would dominate the time.
const MAX_TABLE_INDEX: usize = 63;

/// The smallest mask of low bits that covers `0..=i`.
const fn compute_mask(i: usize) -> u32 {
    u32::MAX >> (i as u32 | 1).leading_zeros()
}

/// For a word's low bits, the bitset of indices that accept it; and the mask of each index.
static ACCEPTANCE_TABLE: ([u64; MAX_TABLE_INDEX + 1], [u32; MAX_TABLE_INDEX + 1]) = {
    let mut accepted = [0; MAX_TABLE_INDEX + 1];
    let mut masks = [0; MAX_TABLE_INDEX + 1];
    let mut i = 1;
    while i <= MAX_TABLE_INDEX {
        masks[i] = compute_mask(i);
        let mut word = 0;
        while word <= MAX_TABLE_INDEX {
            accepted[word] |= ((word & masks[i] as usize <= i) as u64) << i;
            word += 1;
        }
        i += 1;
    }
    (accepted, masks)
};

impl Pcg64U32Stream {
    fn sample_permutation(&mut self, n: usize) -> Vec<u32> {
        let mut swaps = vec![0; n];
        let mut items = (0..n as u32).collect::<Vec<_>>();
        self.sample_swaps_scalar(&mut swaps);
        apply_swaps(&mut swaps, &mut items);
        swaps
    }

    /// Sets each `swaps[i]`, from the last down to 1, to a uniform index in `0..=i`.
    #[inline(always)]
    pub fn sample_swaps<S: Simd>(&mut self, simd: S, mut swaps: &mut [u32]) {
        if VectorizedPcg64::<S>::IS_FASTER && swaps.len() > MIN_VECTORIZED_INDEX + 4 * LANES {
            let mut i = swaps.len() - 1;
            if let Some(word) = self.take_pending() {
                i = try_word(word, swaps, i);
            }
            let mut previous = i;
            self.consume_vectors(
                simd,
                #[inline(always)]
                |words| {
                    // Using the `previous` index avoids a dependency on the last vector.
                    let mut accepted = accept_words(simd, words, previous - LANES..=previous);
                    if accepted.is_none() {
                        accepted = accept_words(simd, words, i..=i);
                    }
                    previous = i;
                    if let Some((values, count)) = accepted {
                        // The other lanes are overwritten by later swaps.
                        values.reverse().store_slice(&mut swaps[i + 1 - LANES..=i]);
                        i -= count;
                    } else {
                        i = words.as_slice().iter().fold(i, |i, &word| try_word(word, swaps, i));
                    }
                    i > MIN_VECTORIZED_INDEX
                },
            );
            swaps = &mut swaps[..=i];
        }
        self.sample_swaps_scalar(swaps);
    }

    /// A rejected word is overwritten by the next, so no branch depends on it.
    #[inline(always)]
    fn sample_swaps_scalar(&mut self, swaps: &mut [u32]) {
        let mut i = swaps.len().saturating_sub(1);
        while i > MAX_TABLE_INDEX {
            let mask = compute_mask(i);
            self.consume_words(
                #[inline(always)]
                |word| {
                    swaps[i] = word & mask;
                    i -= usize::from((word & mask) as usize <= i);
                    i > mask as usize / 2
                },
            );
        }
        if i > 0 {
            let (accepted, masks) = &ACCEPTANCE_TABLE;
            self.consume_words(
                #[inline(always)]
                |word| {
                    swaps[i] = word & masks[i & MAX_TABLE_INDEX];
                    i -= (accepted[word as usize & MAX_TABLE_INDEX] >> i & 1) as usize;
                    i > 0
                },
            );
        }
    }
}

/// Tries `word` as `swaps[i]`, and returns the next index to sample.
#[inline(always)]
fn try_word(word: u32, swaps: &mut [u32], i: usize) -> usize {
    let swap = word & compute_mask(i);
    swaps[i] = swap;
    i - usize::from(swap as usize <= i)
}

/// The accepted values among `words` and their count, if these are the same for all
/// `start_indices`. Word k is tried at an index up to k lower, so unless its value lies in that
/// range, its acceptance does not depend on the earlier words.
#[inline(always)]
fn accept_words<S: Simd>(
    simd: S,
    words: u32x16<S>,
    start_indices: RangeInclusive<usize>,
) -> Option<(u32x16<S>, usize)> {
    const LANE_OFFSETS: LaneArray<u32> = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];
    let (min_index, max_index) = start_indices.into_inner();
    let mask = compute_mask(max_index);
    let values = words & mask;
    let accepted = values.simd_le(max_index as u32);
    let limits = u32x16::splat(simd, min_index as u32) - u32x16::from_slice(simd, &LANE_OFFSETS);
    let is_ambiguous = accepted.to_bitmask() != values.simd_le(limits).to_bitmask();
    if is_ambiguous || min_index - LANES <= mask as usize / 2 {
        return None;
    }
    Some((values.compress(accepted), accepted.to_bitmask().count_ones() as usize))
}

/// `default_rng(seed).permutation(n)`.
pub(crate) fn generate_permutation(seed: u128, n: usize) -> Vec<u32> {
    Pcg64U32Stream::new(seed_stream(seed)).sample_permutation(n)
}

/// Replaces `swaps` by the permutation of `items` that they define. `items` is overwritten.
#[inline(always)]
pub(crate) fn apply_swaps(swaps: &mut [u32], items: &mut [u32]) {
    let items = &mut items[..swaps.len()];
    for i in (1..items.len()).rev() {
        let last = items[i];
        swaps[i] = std::mem::replace(&mut items[swaps[i] as usize], last);
    }
    swaps.iter_mut().zip(items).take(1).for_each(|(first, item)| *first = *item);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn permutation_matches_numpy_for_seed_7() {
        assert_eq!(generate_permutation(7, 10), [8, 0, 7, 1, 3, 6, 2, 4, 5, 9]);
    }

    #[test]
    fn vectorized_swaps_match_scalar_swaps() -> crate::Result<()> {
        for set in InstructionSet::available() {
            let level = InstructionSet::resolve_level(Some(set))?;
            let mut rng = Pcg64U32Stream::new(seed_stream(2));
            let mut scalar = rng;
            for n in (570..600).chain(1020..1050).chain([5000, 70_000]) {
                let mut swaps = vec![0; n];
                let mut expected = vec![0; n];
                vectorized!(level, simd => rng.sample_swaps(simd, &mut swaps));
                scalar.sample_swaps_scalar(&mut expected);
                assert_eq!((swaps, rng.get_position()), (expected, scalar.get_position()));
            }
        }
        Ok(())
    }

    #[test]
    fn saved_position_resumes_stream() {
        let mut rng = Pcg64U32Stream::new(seed_stream(1));
        for n in 0..300 {
            let mut resumed = Pcg64U32Stream::new(rng.get_position());
            assert_eq!(resumed.sample_permutation(n), rng.sample_permutation(n));
        }
    }
}
