//! The median heuristic: exact selection of the median distance, without storing all distances.
//!
//! A sample brackets the median. One pass then counts the distances below the bracket and collects
//! those inside. A bracket that misses the median, or holds too many distances, is refined.

use super::matrix::Matrix;
use super::sorted_column::SortedValues;
use super::tile_reader::{TILE_COLUMNS, count_tile_tasks, for_each_tile};
use crate::cost_model::SAMPLED_MEDIAN_MIN_ROWS;
use crate::error::{Result, reject_argument};
use crate::runtime::{AlignedBuffer, ExecutionContext};
use crate::simd::*;

/// The smallest positive `f64`, which is subnormal.
const MIN_DISTANCE: f64 = f64::from_bits(1);
const FULL_RANGE: Bracket = Bracket { low: MIN_DISTANCE, high: f64::MAX };
/// Limits the input to one selection, which cannot be cancelled.
const MAX_SELECTION_BYTES: usize = 192 << 20;
/// A round about halves the bracket at least, so more are needed only if the input is being modified.
const MAX_ROUNDS: usize = 128;
/// Chunks of a sorted column that are scanned in an interleaved order, to hide each step's latency.
const INTERLEAVED_SCANS: usize = 4;

/// Returns the median of the strictly positive distances, or `None` if there are none.
pub(super) fn compute_median_distance(
    ctx: &ExecutionContext,
    distances: &Matrix,
) -> Result<Option<f64>> {
    match SortedValues::from_matrix(ctx, distances)? {
        Some(sorted) => compute_column_median(ctx, &sorted.values),
        None => compute_matrix_median(ctx, distances),
    }
}

/// Returns the element of `rank` among positive `values`, and moves the larger ones after it.
fn select_rank(values: &mut [f64], rank: usize) -> f64 {
    // Positive floats have the same order as their bit patterns.
    f64::from_bits(*bytemuck::cast_slice_mut::<f64, u64>(values).select_nth_unstable(rank).1)
}

fn reject_modified_input<T>() -> Result<T> {
    reject_argument("the input", "changed during the call; do not write to it from another thread")
}

/// Sets `ends[i]` to the first index whose value is at least `distance` above `values[i]`. Returns the
/// number of pairs closer than `distance`, which must be positive. `values` must be ascending.
fn count_close_pairs(
    ctx: &ExecutionContext,
    values: &[f64],
    distance: f64,
    ends: &mut [u32],
) -> Result<usize> {
    ctx.check_cancelled()?;
    let n = values.len();
    let chunk_length = n.div_ceil(INTERLEAVED_SCANS);
    let mut cursors: [usize; INTERLEAVED_SCANS] = std::array::from_fn(|k| {
        values.partition_point(|&value| value - values[(k * chunk_length).min(n - 1)] < distance)
    });
    for step in 0..chunk_length {
        for (k, cursor) in cursors.iter_mut().enumerate() {
            let row = k * chunk_length + step;
            let Some(end) = ends.get_mut(row) else { break };
            let is_close = |&value: &f64| value - values[row] < distance;
            // The cursor advances by 1 on average. Testing 6 values at once avoids mispredictions.
            loop {
                let close_count = match values[*cursor..].first_chunk::<6>() {
                    Some(next) => next.iter().map(|value| usize::from(is_close(value))).sum(),
                    None => values[*cursor..].partition_point(is_close),
                };
                *cursor += close_count;
                if close_count < 6 {
                    break;
                }
            }
            *end = *cursor as u32;
        }
    }
    Ok(ends.iter().map(|&end| end as usize).sum::<usize>() - n * (n + 1) / 2)
}

/// For ascending `values`, each row's distances are sorted too, so no pass over the pairs is needed.
fn compute_column_median(ctx: &ExecutionContext, values: &[f64]) -> Result<Option<f64>> {
    if !values.iter().all(|value| value.is_finite()) {
        return reject_modified_input();
    }
    // The candidates for the lower median are the pairs of each row i with `low[i]..high[i]`.
    let n = values.len();
    let [mut low, mut high, mut ends] = [0, n as u32, 0].map(|index| vec![index; n]);
    let mut low_rank = count_close_pairs(ctx, values, MIN_DISTANCE, &mut low)?;
    let mut high_rank = n * (n - 1) / 2;
    if low_rank == high_rank {
        return Ok(None);
    }
    let rank = (low_rank + high_rank - 1) / 2;
    let upper_rank = (low_rank + high_rank) / 2;
    let mut sample = Vec::new();
    let mut is_stalled = false;
    let lower = loop {
        let remaining = high_rank - low_rank;
        let max_exhaustive = (12 * n).min(2 * n + (1 << 14));
        let stride = if remaining <= max_exhaustive { 1 } else { remaining.div_ceil(n) };
        let mut offset = 0;
        sample.clear();
        for (value, (&start, &end)) in values.iter().zip(low.iter().zip(&high)) {
            let mut j = start as usize + offset;
            while j < end as usize {
                sample.push(values[j] - value);
                j += stride;
            }
            offset = j - end as usize;
        }
        if stride == 1 {
            let lower = select_rank(&mut sample, rank - low_rank);
            if upper_rank < high_rank {
                // Selection has moved the larger distances after `lower`.
                let upper = sample[upper_rank - low_rank..].iter().fold(f64::MAX, |a, &b| a.min(b));
                return Ok(Some(lower.midpoint(upper)));
            }
            break lower;
        }
        // The sample is systematic, so a narrow margin suffices; a miss only costs one round.
        let center = (rank - low_rank) / stride;
        let margin = sample.len().isqrt() / 2;
        let [min, max] = [center.saturating_sub(margin), center + margin]
            .map(|index| index.min(sample.len() - 1))
            .map(|index| select_rank(&mut sample, index));
        // Ties can stop a bracket from shrinking. Pivots on both sides of one value always shrink it.
        let pivots = [min, if is_stalled { min.next_up() } else { max.next_up() }];
        let mut counts = [0; 2];
        for (count, pivot) in counts.iter_mut().zip(pivots) {
            *count = count_close_pairs(ctx, values, pivot, &mut ends)?;
            if *count <= rank {
                low_rank = *count;
                std::mem::swap(&mut low, &mut ends);
            } else if *count < high_rank {
                high_rank = *count;
                std::mem::swap(&mut high, &mut ends);
            }
        }
        if pivots[1] == min.next_up() && (counts[0]..counts[1]).contains(&rank) {
            break min;
        }
        is_stalled = !is_stalled && high_rank - low_rank > remaining / 2;
    };
    if count_close_pairs(ctx, values, lower.next_up(), &mut ends)? > upper_rank {
        return Ok(Some(lower));
    }
    let larger = ends.iter().zip(values).filter_map(|(&j, x)| Some(values.get(j as usize)? - x));
    Ok(Some(lower.midpoint(larger.fold(f64::INFINITY, f64::min))))
}

#[derive(Clone, Copy)]
struct Bracket {
    low: f64,
    high: f64,
}

impl Bracket {
    /// Narrows the bracket to six standard errors around `quantile` of `sample`.
    fn narrow_to_quantile(self, sample: &mut [f64], quantile: f64) -> Self {
        let size = sample.len() as f64;
        let margin = (3.0 * size.sqrt()).min(size / 4.0);
        let [low, high] = [quantile * size - margin, quantile * size + margin]
            .map(|rank| (rank >= 0.0 && rank < size).then(|| select_rank(sample, rank as usize)));
        Self { low: low.unwrap_or(self.low), high: high.unwrap_or(self.high) }
    }
}

/// Counts of positive distances relative to a bracket. Ties at its ends are counted, but not stored.
#[derive(Default)]
struct BracketCounts {
    positive: usize,
    below: usize,
    at_low: usize,
    inside: usize,
    at_high: usize,
    /// One in 2^`log_stride` of the distances strictly inside the bracket.
    sample: Vec<f64>,
    log_stride: u32,
}

impl BracketCounts {
    fn from_matrix(ctx: &ExecutionContext, distances: &Matrix, bracket: Bracket) -> Result<Self> {
        let task_count = count_tile_tasks(distances.n());
        // Growing and merging the samples can triple their memory.
        let bytes = ctx.limit_to_available((distances.n() * 6000).min(3 * MAX_SELECTION_BYTES), 2);
        let max_sample_size = (bytes / (3 * size_of::<f64>() * task_count)).max(1024);
        let views = [distances.as_view()];
        let tasks = for_each_tile(ctx, &views, task_count, Self::default, |counts, _, tile| {
            vectorized!(ctx.simd_level, simd => counts.add_tile(simd, tile, bracket));
            while counts.sample.len() > max_sample_size {
                counts.halve_sample();
            }
        })?;
        Ok(tasks.into_iter().fold(Self::default(), Self::merge_counts))
    }

    #[inline(always)]
    fn add_tile<S: Simd>(&mut self, simd: S, tile: &[LaneArray], bracket: Bracket) {
        let mut inside_masks = [0u64; TILE_COLUMNS / 4];
        for (j, lanes) in tile.iter().enumerate() {
            let values = F64x16::load(simd, lanes);
            let zero = values.mask_less_than(MIN_DISTANCE);
            let below = values.mask_less_than(bracket.low);
            let up_to_low = values.mask_less_than(bracket.low.next_up());
            let up_to_high = values.mask_less_than(bracket.high.next_up());
            let inside = values.mask_less_than(bracket.high) & !up_to_low;
            self.positive += LANES - zero.count_ones() as usize;
            self.below += (below & !zero).count_ones() as usize;
            self.at_low += (up_to_low & !below).count_ones() as usize;
            self.at_high += (up_to_high & !(inside | up_to_low)).count_ones() as usize;
            inside_masks[j / 4] |= u64::from(inside) << (j % 4 * LANES);
        }
        for (mut mask, values) in inside_masks.into_iter().zip(tile.as_flattened().chunks(64)) {
            while mask != 0 {
                if self.inside.trailing_zeros() >= self.log_stride {
                    self.sample.push(values[mask.trailing_zeros() as usize]);
                }
                self.inside += 1;
                mask &= mask - 1;
            }
        }
    }

    fn halve_sample(&mut self) {
        let mut keep = [true, false].into_iter().cycle();
        self.sample.retain(|_| keep.next() == Some(true));
        self.log_stride += 1;
    }

    fn merge_counts(mut self, mut other: Self) -> Self {
        while self.log_stride < other.log_stride {
            self.halve_sample();
        }
        while other.log_stride < self.log_stride {
            other.halve_sample();
        }
        self.sample.append(&mut other.sample);
        self.positive += other.positive;
        self.below += other.below;
        self.at_low += other.at_low;
        self.inside += other.inside;
        self.at_high += other.at_high;
        self
    }
}

fn compute_matrix_median(ctx: &ExecutionContext, distances: &Matrix) -> Result<Option<f64>> {
    let mut bracket = FULL_RANGE.narrow_to_quantile(&mut sample_distances(ctx, distances)?, 0.5);
    let mut counts = BracketCounts::from_matrix(ctx, distances, bracket)?;
    if counts.positive == 0 {
        return Ok(None);
    }
    let ranks = [(counts.positive - 1) / 2, counts.positive / 2];
    let mut find_value = |rank: usize| {
        let mut bounds = FULL_RANGE;
        for _ in 0..MAX_ROUNDS {
            let inside_start = counts.below + counts.at_low;
            let inside_end = inside_start + counts.inside;
            // `bounds` is known to contain the rank, unless the entries were modified.
            if (rank < counts.below && bracket.low <= bounds.low)
                || (rank >= inside_end + counts.at_high && bracket.high >= bounds.high)
            {
                break;
            } else if rank < counts.below {
                bounds.high = bracket.low;
                bracket = bounds;
            } else if rank < inside_start {
                return Ok(bracket.low);
            } else if rank < inside_end && counts.log_stride == 0 {
                return Ok(select_rank(&mut counts.sample, rank - inside_start));
            } else if rank < inside_end {
                let quantile = (rank - inside_start) as f64 / counts.inside as f64;
                bounds = bracket;
                bracket = bounds.narrow_to_quantile(&mut counts.sample, quantile);
            } else if rank < inside_end + counts.at_high {
                return Ok(bracket.high);
            } else {
                bounds.low = bracket.high;
                bracket = bounds;
            }
            counts = BracketCounts::from_matrix(ctx, distances, bracket)?;
        }
        reject_modified_input()
    };
    Ok(Some(f64::midpoint(find_value(ranks[0])?, find_value(ranks[1])?)))
}

/// Returns the positive distances of a quasi-random set of pairs that covers all rows about equally.
fn sample_distances(ctx: &ExecutionContext, distances: &Matrix) -> Result<Vec<f64>> {
    let n = distances.n();
    if !SAMPLED_MEDIAN_MIN_ROWS.is_reached(n) {
        return Ok(Vec::new());
    }
    let sample_rows = |count: usize, stride: f64| -> Vec<u32> {
        (0..count).map(|k| ((k as f64 * stride).fract() * n as f64) as u32).collect()
    };
    let column_bytes = n * size_of::<f64>();
    let requested_bytes = LANES * ((n as f64).cbrt() / 12.0).ceil() as usize * column_bytes;
    let bytes = ctx.limit_to_available(requested_bytes.min(MAX_SELECTION_BYTES / 2), 2);
    let width = (bytes / column_bytes).max(1);
    let rows = sample_rows(n, 5f64.sqrt().midpoint(1.0));
    let columns = sample_rows(n.div_ceil(LANES) * width, std::f64::consts::SQRT_2);
    let mut reader = distances.create_reader()?;
    let mut tile = AlignedBuffer::<LaneArray>::new_zeroed(width)?;
    let mut sample = Vec::with_capacity(columns.len() * LANES);
    for (rows, columns) in rows.chunks(LANES).zip(columns.chunks(width)) {
        ctx.check_cancelled()?;
        reader.set_rows(rows);
        reader.fill_tile(columns, &mut tile);
        sample.extend(tile.as_flattened().iter().filter(|&&distance| distance > 0.0));
    }
    Ok(sample)
}
