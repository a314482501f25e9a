//! Upper bounds on the energy of one column, at a third of the cost of estimating it.
//!
//! Most labelings in a screen belong to tests with a large effect, and need only be shown to score
//! below it. So consecutive rows form a *segment*, in which a bit-sliced adder counts a group's
//! rows for a whole block of labelings. If j of its m rows are in a group with the fraction p, then
//! d stays within the radius (j (1 - p) + (m - j) p) / 2 of the mean of its values before and after
//! the segment. The integrand's subtracted squares are omitted, which can only increase the sum.

use std::slice::ChunksExact;

use super::integral::GroupTerm;
use crate::error::Result;
use crate::numeric::F32_ROUNDOFF;
use crate::permutation::{BitsetBlock, PackedLabels, RESAMPLES_PER_BLOCK};
use crate::runtime::{AlignedBuffer, ExecutionContext};
use crate::simd::*;

/// A count within a segment then fits in five bits.
const MAX_SEGMENT_LEN: usize = 31;
/// The number of segments that are summed in `f32`.
const CHUNK_LEN: usize = 64;
const V: f32 = F32_ROUNDOFF as f32;

/// Consecutive rows of a column's tail.
pub(super) struct RowSegment {
    start: usize,
    len: usize,
    /// An upper bound on the square root of the sum of its gaps.
    gap_root: f32,
}

/// Splits a tail's `values`, which end in the fill value. A non-zero gap is at least `min_gap`.
pub(super) fn split_segments(values: &[f64], min_gap: f64) -> Vec<RowSegment> {
    let mut segments = Vec::new();
    let mut start = 0;
    while start + 1 < values.len() {
        // d's standard deviation grows as sqrt(start), and the radius should be a small fraction of
        // it. The last gap is often large, so it is a separate segment.
        let limit = [(64, 3), (400, 7), (1600, 15)].into_iter().find(|&(end, _)| start < end);
        let len =
            limit.map_or(MAX_SEGMENT_LEN, |(_, len)| len).min(values.len() - 2 - start).max(1);
        let gap = (values[start + len] - values[start]).abs();
        let gap_root = if gap > 0.0 { gap.max(min_gap).sqrt() as f32 } else { 0.0 };
        segments.push(RowSegment { start, len, gap_root });
        start += len;
    }
    segments
}

/// An upper bound on the exact score of each labeling in a full block.
///
/// With the count c before a segment and t rows up to its middle, the mean is c + j / 2 - t p. As c
/// is at most |mean| + t p, its rounding error is 2 v |mean| + 4 v t p. The radius has an error of
/// at most 4 v m. Those two absolute terms are added to the radius. The remaining errors are
/// relative: under 20 roundings in a square and the exact score, and one for each term of a chunk.
#[inline(always)]
pub(super) fn compute_upper_bounds<S: Simd>(
    simd: S,
    ctx: &ExecutionContext,
    tails: [(&[u32], &[RowSegment]); 2],
    terms: &[GroupTerm],
    labels: &PackedLabels,
) -> Result<Vec<f64>> {
    let mut buffer = AlignedBuffer::<[f32; RESAMPLES_PER_BLOCK]>::new_zeroed(1 + terms.len())?;
    let Some((sums, counts)) = buffer.split_first_mut() else { return Ok(Vec::new()) };
    let gather_buffer =
        &mut AlignedBuffer::<BitsetBlock>::new_zeroed(MAX_SEGMENT_LEN * labels.plane_count())?[..];
    let mut totals = vec![0.0; RESAMPLES_PER_BLOCK];
    let scales: Vec<[f32; 2]> =
        terms.iter().map(|term| [term.fraction as f32, term.weight.sqrt() as f32]).collect();
    for (rows, segments) in tails {
        counts.fill([0.0; RESAMPLES_PER_BLOCK]);
        for (k, chunk) in segments.chunks(CHUNK_LEN).enumerate() {
            ctx.check_cancelled_every((256 / terms.len()).max(1), k)?;
            for segment in chunk {
                let (rows, later_rows) = rows[segment.start..].split_at(segment.len);
                labels.prefetch_rows(&later_rows[..later_rows.len().min(segment.len)]);
                let planes = labels.gather_block_rows(rows, gather_buffer);
                for ((term, counts), &scales) in terms.iter().zip(&mut *counts).zip(&scales) {
                    let input = (planes.chunks_exact(labels.plane_count()), term.label);
                    match segment.len {
                        0..4 => add_segment::<S, 2>(simd, segment, scales, input, counts, sums),
                        4..8 => add_segment::<S, 3>(simd, segment, scales, input, counts, sums),
                        8..16 => add_segment::<S, 4>(simd, segment, scales, input, counts, sums),
                        _ => add_segment::<S, 5>(simd, segment, scales, input, counts, sums),
                    }
                }
            }
            totals.iter_mut().zip(&*sums).for_each(|(total, &sum)| *total += f64::from(sum));
            sums.fill(0.0);
        }
    }
    let factor = (f64::from(V) * (CHUNK_LEN * terms.len() + 20) as f64).exp();
    let square_count = terms.len() * (tails[0].1.len() + tails[1].1.len());
    let underflow = square_count as f64 * f64::from(f32::MIN_POSITIVE);
    totals.iter_mut().for_each(|total| *total = *total * factor + underflow);
    Ok(totals)
}

/// The binary digits of the number of `rows` that have the `label`, under each labeling. A row is
/// its label's bit planes.
#[inline(always)]
fn count_label<const DIGITS: usize>(
    rows: ChunksExact<BitsetBlock>,
    label: u32,
) -> [BitsetBlock; DIGITS] {
    let mut digits = [[0; RESAMPLES_PER_BLOCK / LANES]; DIGITS];
    for row in rows {
        let mut carry = [u16::MAX; RESAMPLES_PER_BLOCK / LANES];
        for (plane, bits) in row.iter().enumerate() {
            let flip = (label as u16 >> plane & 1).wrapping_sub(1);
            for k in 0..RESAMPLES_PER_BLOCK / LANES {
                carry[k] &= bits[k] ^ flip;
            }
        }
        for digit in &mut digits {
            for k in 0..RESAMPLES_PER_BLOCK / LANES {
                (digit[k], carry[k]) = (digit[k] ^ carry[k], digit[k] & carry[k]);
            }
        }
    }
    digits
}

/// Advances the `counts` of one `label` over a segment's `rows`, and adds its bound to `sums`.
#[inline(always)]
fn add_segment<S: Simd, const DIGITS: usize>(
    simd: S,
    &RowSegment { start, len, gap_root }: &RowSegment,
    [fraction, weight_root]: [f32; 2],
    (rows, label): (ChunksExact<BitsetBlock>, u32),
    counts: &mut [f32; RESAMPLES_PER_BLOCK],
    sums: &mut [f32; RESAMPLES_PER_BLOCK],
) {
    let digits = &count_label::<DIGITS>(rows, label);
    let width = S::f32s::LEN;
    let scale = weight_root * gap_root;
    let expected = (start as f32 + len as f32 / 2.0) * fraction;
    let base_radius = len as f32 * fraction / 2.0 + 5.0 * V * (expected + len as f32);
    let base_radius = S::f32s::splat(simd, base_radius * scale);
    let offset = S::f32s::splat(simd, -expected * scale);
    let slope = S::f32s::splat(simd, (0.5 - fraction) * scale);
    let scale = S::f32s::splat(simd, scale);
    for v in 0..RESAMPLES_PER_BLOCK / width {
        let counts = &mut counts[v * width..][..width];
        let sums = &mut sums[v * width..][..width];
        let mut added = mask_lanes(simd, S::f32s::splat(simd, 1.0), &digits[0], v);
        for digit in 1..DIGITS {
            added -=
                mask_lanes(simd, S::f32s::splat(simd, -((1 << digit) as f32)), &digits[digit], v);
        }
        let previous = S::f32s::from_slice(simd, counts);
        (previous + added).store_slice(counts);
        let mean = added.mul_add(S::f32s::splat(simd, 0.5), previous).mul_add(scale, offset);
        let bound = mean.abs() + added.mul_add(slope, base_radius);
        bound.mul_add(bound, S::f32s::from_slice(simd, sums)).store_slice(sums);
    }
}
