//! Ball divergence for a batch: one scan of a center's neighbors, with a labeling in each lane.
//!
//! A lane compares the center's group under its labeling with one other group, so K groups take
//! K - 1 scans. Labels are stored as bit planes, which give the masks of 128 labelings at once.

use super::neighbors::{Neighbor, NeighborLists};
use crate::error::Result;
use crate::inference::ScoreEstimate;
use crate::numeric::F32_ROUNDOFF;
use crate::permutation::{BitsetWord, PermutationBatch, RESAMPLES_PER_WORD};
use crate::runtime::ExecutionContext;
use crate::simd::*;

/// The number of balls that are summed in `f32`.
const CHUNK_LEN: usize = 512;
/// The number of vectors of labelings that are scanned together.
const UNROLL: usize = 4;
/// The bound on an estimate's relative error, which exists since no term is negative.
///
/// 1. Count differences are exact, as the planner keeps them within 32 bits.
/// 2. A difference is rounded to `f32`, which counts twice in its square, and the square is rounded
///    where it is not fused. At most `CHUNK_LEN` - 1 additions follow: `CHUNK_LEN` + 2 roundings.
/// 3. The sums over chunks, groups and centers, the weight and the exact score take fewer than
///    K n + 64 roundings in `f64`. Six more in `f32` cover 3 x 2^30 of them.
const RELATIVE_ERROR: f64 = (CHUNK_LEN + 2 + 6) as f64 * F32_ROUNDOFF;

/// Converts the integer sum for balls centered in a group of `center_size` rows to its term.
#[inline(always)]
pub(super) fn compute_pair_weight(center_size: f64, other_size: f64) -> f64 {
    let scale = center_size * other_size * center_size;
    (scale * scale).recip()
}

pub(super) fn estimate_scores(
    ctx: &ExecutionContext,
    lists: &NeighborLists,
    sizes: &[usize],
    batch: PermutationBatch,
) -> Result<Vec<ScoreEstimate>> {
    let n = lists.distances.n();
    let k = sizes.len();
    let transpose_ns = 0.3 * (batch.len() * n) as f64;
    let words =
        ctx.map_parallel(batch.split_chunks(RESAMPLES_PER_WORD), transpose_ns, |_, chunk| {
            Ok(vectorized!(ctx.simd_level, _simd => TransposedLabels::new(chunk, n, k)))
        })?;
    let weights: Vec<f64> = (0..k * k)
        .map(|pair| compute_pair_weight(sizes[pair / k] as f64, sizes[pair % k] as f64))
        .collect();
    let cost_ns = 0.025 * (batch.len() * (k - 1)) as f64;
    let init =
        || (vec![[0.0; RESAMPLES_PER_WORD]; words.len()], vec![BitsetWord::default(); 2 * n]);
    let tasks = lists.fold_centers(ctx, cost_ns, init, |ctx, (totals, masks), center, list| {
        let (center_masks, other_masks) = masks.split_at_mut(n);
        for (index, (word, totals)) in words.iter().zip(totals).enumerate() {
            ctx.check_cancelled_every(4, index)?;
            let labels = &word.labels[center];
            vectorized!(ctx.simd_level, simd => {
                word.fill_masks(simd, list, labels, center_masks);
                for shift in 1..k {
                    let mut other_labels = *labels;
                    let mut increments = [[0; RESAMPLES_PER_WORD]; 2];
                    for lane in 0..RESAMPLES_PER_WORD {
                        let label = labels[lane] + shift as u8;
                        other_labels[lane] = label.min(label.wrapping_sub(k as u8));
                        increments[0][lane] = sizes[usize::from(other_labels[lane])] as i32;
                        increments[1][lane] = sizes[usize::from(labels[lane])] as i32;
                    }
                    let sums = if k == 2 {
                        sum_balls::<_, true>(simd, list, [center_masks, other_masks], &increments)
                    } else {
                        word.fill_masks(simd, list, &other_labels, other_masks);
                        sum_balls::<_, false>(simd, list, [center_masks, other_masks], &increments)
                    };
                    for lane in 0..RESAMPLES_PER_WORD {
                        let pair = usize::from(labels[lane]) * k + usize::from(other_labels[lane]);
                        totals[lane] += sums[lane] * weights[pair];
                    }
                }
            });
        }
        Ok(())
    })?;
    let get_estimate = |index: usize| {
        let word = index / RESAMPLES_PER_WORD;
        let score: f64 = tasks.iter().map(|task| task.0[word][index % RESAMPLES_PER_WORD]).sum();
        ScoreEstimate { score, error_bound: RELATIVE_ERROR * score }
    };
    Ok((0..batch.len()).map(get_estimate).collect())
}

/// Each row's labels under one bitset word of labelings.
struct TransposedLabels {
    labels: Vec<[u8; RESAMPLES_PER_WORD]>,
    /// Indexed by bit plane, then by row.
    planes: Vec<BitsetWord>,
}

#[inline(always)]
fn extract_bit_plane(labels: &[u8; RESAMPLES_PER_WORD], bit: usize) -> BitsetWord {
    // The product gathers the low bits of eight bytes in its top byte.
    let pack = |bytes: &[u8; 8]| {
        let bits = u64::from_le_bytes(*bytes) >> bit & 0x0101_0101_0101_0101;
        (bits.wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8
    };
    let bytes = labels.as_chunks().0;
    std::array::from_fn(|k| u16::from_le_bytes([pack(&bytes[2 * k]), pack(&bytes[2 * k + 1])]))
}

impl TransposedLabels {
    #[inline(always)]
    fn new(batch: PermutationBatch, row_count: usize, group_count: usize) -> Self {
        let mut labels = vec![[0; RESAMPLES_PER_WORD]; row_count];
        for (first_row, rows) in (0..).step_by(256).zip(labels.chunks_mut(256)) {
            for (lane, labeling) in batch.iter().enumerate() {
                let rows = rows.iter_mut().zip(&labeling[first_row..]);
                rows.for_each(|(row, &label)| row[lane % RESAMPLES_PER_WORD] = label as u8);
            }
        }
        let planes = (0..=(group_count - 1).ilog2() as usize)
            .flat_map(|bit| labels.iter().map(move |row| extract_bit_plane(row, bit)));
        Self { planes: planes.collect(), labels }
    }

    /// Writes, for each neighbor, the mask of the labelings under which it has the `target` label.
    #[inline(always)]
    fn fill_masks<S: Simd>(
        &self,
        simd: S,
        neighbors: &[Neighbor],
        target: &[u8; RESAMPLES_PER_WORD],
        masks: &mut [BitsetWord],
    ) {
        for (bit, rows) in self.planes.chunks_exact(neighbors.len()).enumerate() {
            let inverted = !u16x8::from_slice(simd, &extract_bit_plane(target, bit));
            for (mask, neighbor) in masks.iter_mut().zip(neighbors) {
                let equal = u16x8::from_slice(simd, &rows[neighbor.row()]) ^ inverted;
                if bit == 0 { equal } else { equal & u16x8::from_slice(simd, mask) }
                    .store_slice(mask);
            }
        }
    }
}

/// Each labeling's sum of squared count differences, over the balls through the rows of the
/// center's group. A difference is that of the two groups' fractions, times both sizes.
///
/// `masks` and `increments` are for the center's group and then the other one: a row adds the first
/// increment or subtracts the second. With `TWO_GROUPS`, the other group's masks are not read.
#[inline(always)]
fn sum_balls<S: Simd, const TWO_GROUPS: bool>(
    simd: S,
    neighbors: &[Neighbor],
    masks: [&[BitsetWord]; 2],
    increments: &[[i32; RESAMPLES_PER_WORD]; 2],
) -> [f64; RESAMPLES_PER_WORD] {
    let n = neighbors.len();
    let width = S::f32s::LEN;
    let center_masks = &masks[0][..n];
    let other_masks = &masks[1][..n];
    let mut totals = [0.0; RESAMPLES_PER_WORD];
    for (first, totals) in (0..).step_by(UNROLL).zip(totals.chunks_exact_mut(UNROLL * width)) {
        let mut differences = [S::i32s::splat(simd, 0); UNROLL];
        let mut steps = [[differences[0]; 2]; UNROLL];
        for v in 0..UNROLL {
            let up = S::i32s::from_slice(simd, &increments[0][(first + v) * width..][..width]);
            let down = S::i32s::from_slice(simd, &increments[1][(first + v) * width..][..width]);
            steps[v] = [if TWO_GROUPS { up + down } else { up }, down];
        }
        let mut ball_len = 0;
        for start in (0..n).step_by(CHUNK_LEN) {
            let end = n.min(start + CHUNK_LEN);
            let mut sums = [S::f32s::splat(simd, 0.0); UNROLL];
            let mut index = start;
            while index < end {
                if ball_len == index {
                    while index < end && !neighbors[index].is_tied_with_next() {
                        let masks = [&center_masks[index], &other_masks[index]];
                        add_row::<S, TWO_GROUPS>(simd, &steps, masks, first, &mut differences);
                        add_squares(simd, &differences, masks[0], first, &mut sums);
                        index += 1;
                    }
                    ball_len = index;
                    // A closed ball contains every row that ties with its radius.
                    let mut is_tied = index < end;
                    while is_tied {
                        let masks = [&center_masks[ball_len], &other_masks[ball_len]];
                        add_row::<S, TWO_GROUPS>(simd, &steps, masks, first, &mut differences);
                        is_tied = neighbors[ball_len].is_tied_with_next();
                        ball_len += 1;
                    }
                }
                while index < end.min(ball_len) {
                    add_squares(simd, &differences, &center_masks[index], first, &mut sums);
                    index += 1;
                }
            }
            for (totals, sums) in totals.chunks_exact_mut(width).zip(sums) {
                let lanes = totals.iter_mut().zip(sums.as_slice());
                lanes.for_each(|(total, &sum)| *total += f64::from(sum));
            }
        }
    }
    totals
}

/// Updates the `differences` of the vectors from `first` on, for a row that enters the ball.
#[inline(always)]
fn add_row<S: Simd, const TWO_GROUPS: bool>(
    simd: S,
    steps: &[[S::i32s; 2]; UNROLL],
    [center_mask, other_mask]: [&BitsetWord; 2],
    first: usize,
    differences: &mut [S::i32s; UNROLL],
) {
    for v in 0..UNROLL {
        let [up, down] = steps[v];
        let down = if TWO_GROUPS { down } else { mask_lanes(simd, down, other_mask, first + v) };
        differences[v] = differences[v] - down + mask_lanes(simd, up, center_mask, first + v);
    }
}

/// Adds the squared `differences` to `sums`, in the lanes that are set in `mask`.
#[inline(always)]
fn add_squares<S: Simd>(
    simd: S,
    differences: &[S::i32s; UNROLL],
    mask: &BitsetWord,
    first: usize,
    sums: &mut [S::f32s; UNROLL],
) {
    for v in 0..UNROLL {
        let difference = mask_lanes(simd, S::f32s::float_from(differences[v]), mask, first + v);
        sums[v] = difference.mul_add(difference, sums[v]);
    }
}
