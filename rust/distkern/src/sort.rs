//! Cancellable argsort. An LSD radix sort orders the values by a short monotone key, and recurses
//! on the few ties. That is three times as fast as a comparison sort.

use std::cmp::Ordering;

use crate::cost_model::RADIX_SORT_MIN_LENGTH;
use crate::error::Result;
use crate::runtime::ExecutionContext;
use crate::simd::ROUNDING_BIAS;

/// Key bits beyond those needed to distinguish evenly spaced values.
const EXTRA_KEY_BITS: u32 = 6;
const MAX_DIGIT_BITS: u32 = 10;
/// The number of items processed between checks for cancellation.
const CHECK_INTERVAL: usize = 1 << 15;

/// The indices that sort `values` in ascending order. The sort is stable.
pub(crate) fn argsort(ctx: &ExecutionContext, values: &[f64]) -> Result<Vec<u32>> {
    let mut order = vec![0; values.len()];
    RadixSorter::default().argsort_into(ctx, values, &mut order)?;
    Ok(order)
}

/// The dense rank of each index in `0..n` under `compare`: equal items have equal ranks.
pub(crate) fn compute_dense_ranks(
    ctx: &ExecutionContext,
    n: usize,
    compare: impl Fn(u32, u32) -> Ordering,
) -> Result<Vec<u32>> {
    let mut order: Vec<u32> = (0..n as u32).collect();
    // Partitioning at the median bounds the time between checks for cancellation.
    let mut partitions = vec![&mut order[..]];
    while let Some(partition) = partitions.pop() {
        ctx.check_cancelled()?;
        if partition.len() <= CHECK_INTERVAL {
            partition.sort_unstable_by(|&i, &j| compare(i, j));
        } else {
            let (low, _, high) =
                partition.select_nth_unstable_by(partition.len() / 2, |&i, &j| compare(i, j));
            partitions.extend([low, high]);
        }
    }
    let mut ranks = vec![0; n];
    for (step, pair) in order.windows(2).enumerate() {
        ctx.check_cancelled_every(1024, step)?;
        ranks[pair[1] as usize] =
            ranks[pair[0] as usize] + u32::from(compare(pair[0], pair[1]).is_ne());
    }
    Ok(ranks)
}

/// Reusable buffers. An item has a radix key in its high 32 bits and an index in its low ones.
#[derive(Default)]
pub(crate) struct RadixSorter {
    items: Vec<u64>,
    scratch: Vec<u64>,
}

impl RadixSorter {
    /// As [`argsort`], into `order`.
    pub fn argsort_into(
        &mut self,
        ctx: &ExecutionContext,
        values: &[f64],
        order: &mut [u32],
    ) -> Result<()> {
        let (low, high) = find_min_max(values);
        let bits = count_key_bits(values.len());
        // Halving first keeps the differences finite.
        let scale = ((1u64 << bits) - 1) as f64 / (high / 2.0 - low / 2.0).max(1e-290);
        let pack_item = |(&value, index): (&f64, u64)| {
            let radix_key = (value / 2.0 - low / 2.0) * scale + ROUNDING_BIAS;
            radix_key.to_bits() << 32 | index
        };
        self.items.clear();
        self.items.extend(values.iter().zip(0..values.len() as u64).map(pack_item));
        self.scratch.resize(values.len(), 0);
        sort_items(ctx, values, &mut self.items, &mut self.scratch)?;
        order.iter_mut().zip(&self.items).for_each(|(output, &item)| *output = item as u32);
        Ok(())
    }
}

/// The minimum and maximum of finite `values`.
fn find_min_max(values: &[f64]) -> (f64, f64) {
    // Eight accumulators with plain comparisons compile to vector instructions.
    let (mut low, mut high) = ([f64::MAX; 8], [f64::MIN; 8]);
    let mut update = |values: &[f64]| {
        for (k, &value) in values.iter().enumerate() {
            low[k] = if value < low[k] { value } else { low[k] };
            high[k] = if value > high[k] { value } else { high[k] };
        }
    };
    let (chunks, remaining) = values.as_chunks::<8>();
    chunks.iter().for_each(|chunk| update(chunk));
    update(remaining);
    (low.into_iter().fold(f64::MAX, f64::min), high.into_iter().fold(f64::MIN, f64::max))
}

/// The number of passes for `len` items, and the digit bits of each.
fn plan_passes(len: usize) -> (u32, u32) {
    let key_bits = (len.max(1).ilog2() + 1 + EXTRA_KEY_BITS).min(3 * MAX_DIGIT_BITS);
    let passes = key_bits.div_ceil(MAX_DIGIT_BITS);
    (passes, key_bits.div_ceil(passes))
}

fn count_key_bits(len: usize) -> u32 {
    let (passes, bits) = plan_passes(len);
    passes * bits
}

fn sort_items(
    ctx: &ExecutionContext,
    values: &[f64],
    items: &mut [u64],
    scratch: &mut [u64],
) -> Result<()> {
    let get_key = |item: &u64| {
        let bits = (values[*item as u32 as usize] + 0.0).to_bits();
        bits ^ ((bits as i64 >> 63) as u64 | 1 << 63)
    };
    if !RADIX_SORT_MIN_LENGTH.is_reached(items.len()) {
        items.sort_by_key(get_key);
        return Ok(());
    }
    sort_by_radix_key(ctx, items, scratch)?;
    let mut first = 0;
    let is_tied = |pair: &[u64]| (pair[0] ^ pair[1]) >> 32 == 0;
    while let Some(skipped) = items[first..].windows(2).position(is_tied) {
        let remaining = &mut items[first + skipped..];
        let len = remaining.iter().take_while(|&item| (item ^ remaining[0]) >> 32 == 0).count();
        let run = &mut remaining[..len];
        if first / CHECK_INTERVAL < (first + skipped + len) / CHECK_INTERVAL {
            ctx.check_cancelled()?;
        }
        first += skipped + len;
        // Keys from the bit patterns get finer at each recursion, for any distribution.
        let keys = run.iter().map(get_key);
        let (low, high) =
            keys.fold((u64::MAX, 0), |(low, high), key| (low.min(key), high.max(key)));
        if low < high {
            let shift = ((high - low).ilog2() + 1).saturating_sub(count_key_bits(len));
            run.iter_mut().for_each(|item| {
                *item = (get_key(item) - low) >> shift << 32 | u64::from(*item as u32)
            });
            sort_items(ctx, values, run, &mut scratch[..len])?;
        }
    }
    Ok(())
}

fn sort_by_radix_key(ctx: &ExecutionContext, items: &mut [u64], scratch: &mut [u64]) -> Result<()> {
    let (passes, bits) = plan_passes(items.len());
    let (mut source, mut target) = (items, scratch);
    for pass in 0..passes {
        if source.len() > CHECK_INTERVAL {
            ctx.check_cancelled()?;
        }
        let get_digit = |item: u64| {
            (item >> (32 + pass * bits) & ((1 << bits) - 1)) as usize % (1 << MAX_DIGIT_BITS)
        };
        let mut starts = [0u32; 1 << MAX_DIGIT_BITS];
        source.iter().for_each(|&item| starts[get_digit(item)] += 1);
        let counts = starts[..1 << bits].iter_mut();
        counts.fold(0, |start, count| start + std::mem::replace(count, start));
        for &item in source.iter() {
            let start = &mut starts[get_digit(item)];
            target[*start as usize] = item;
            *start += 1;
        }
        (source, target) = (target, source);
    }
    if passes % 2 == 1 {
        target.copy_from_slice(source);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Options;

    #[test]
    fn argsort_matches_stable_comparison_sort() {
        let distributions: [fn(f64) -> f64; 6] = [
            |u| u,
            |u| (u * 3.0).round(),
            |u| (1.57 * u).tan().powi(9),
            |u| u.signum() * (1400.0 * u.abs() - 700.0).exp(),
            |u| (u * 50.0).round() * 5e-324,
            |u| if u.abs() > 0.99 { f64::MAX.copysign(u) } else { 1.0 + u * 1e-14 },
        ];
        let lengths = [0, 1, 48, 49, 700, 20_000];
        for (distribution, n) in distributions.iter().flat_map(|f| lengths.map(|n| (f, n))) {
            let values: Vec<f64> = (0..n).map(|k| distribution(f64::from(k * k).sin())).collect();
            let mut expected: Vec<u32> = (0..n).collect();
            expected.sort_by(|&i, &j| values[i as usize].partial_cmp(&values[j as usize]).unwrap());
            let order = Options::default().run_with_context(|ctx| argsort(ctx, &values));
            assert_eq!(order, Ok(expected));
        }
    }
}
