//! An ordered partition, and its refinement.

use std::ops::Range;

/// Values within this relative difference are equal. It is far above the rounding error of rotating
/// or rescaling data, and far below the gaps in typical data.
const RELATIVE_TOLERANCE: f64 = 1.0 / (1u64 << 36) as f64;
/// Values are of order 1. Below this magnitude the tolerance is absolute.
const MIN_MAGNITUDE: f64 = 1.0 / 256.0;

/// Whether `high` exceeds `low` by more than rounding error.
pub(super) fn differs_beyond_tolerance(low: f64, high: f64) -> bool {
    high - low > RELATIVE_TOLERANCE * (low.abs().max(high.abs()) + MIN_MAGNITUDE)
}

#[derive(Clone)]
pub(super) struct OrderedPartition {
    pub order: Vec<u32>,
    /// The ranges of `order` that are cells of several items, in ascending order.
    pub tied: Vec<Range<usize>>,
}

impl OrderedPartition {
    /// The identity order, in which the first `tied_count` items form one cell.
    pub fn new(item_count: usize, tied_count: usize) -> Self {
        let tied = Vec::from_iter((tied_count > 1).then_some(0..tied_count));
        Self { order: (0..item_count as u32).collect(), tied }
    }

    pub fn is_discrete(&self) -> bool {
        self.tied.is_empty()
    }

    /// Every cell, including singletons.
    pub fn iter_cells(&self) -> impl Iterator<Item = Range<usize>> {
        let mut next = 0;
        let mut tied = self.tied.iter().peekable();
        std::iter::from_fn(move || {
            let cell = tied.next_if(|cell| cell.start == next).cloned().unwrap_or(next..next + 1);
            next = cell.end;
            (cell.end <= self.order.len()).then_some(cell)
        })
    }

    /// The start index of each item's cell, for items in `0..item_count`.
    pub fn compute_colors(&self, item_count: usize) -> Vec<u32> {
        let mut colors = vec![0; item_count];
        for cell in self.iter_cells() {
            let color = cell.start as u32;
            self.order[cell].iter().for_each(|&item| colors[item as usize] = color);
        }
        colors
    }

    /// Splits cells where `value` differs beyond the tolerance. Returns whether any cell was split.
    pub fn split_by_value(&mut self, value: impl Fn(u32) -> f64) -> bool {
        self.split_cells(value, |a, b| a.0.total_cmp(&b.0), differs_beyond_tolerance)
    }

    /// Splits cells where `key` differs. Returns whether any cell was split.
    pub fn split_by_key(&mut self, key: impl Fn(u32) -> u64) -> bool {
        self.split_cells(key, Ord::cmp, |a, b| a != b)
    }

    fn split_cells<K: Copy>(
        &mut self,
        key: impl Fn(u32) -> K,
        compare: impl Fn(&(K, u32), &(K, u32)) -> std::cmp::Ordering,
        differ: impl Fn(K, K) -> bool,
    ) -> bool {
        let mut keys = Vec::new();
        let mut changed = false;
        for cell in std::mem::take(&mut self.tied) {
            keys.clear();
            keys.extend(self.order[cell.clone()].iter().map(|&item| (key(item), item)));
            keys.sort_unstable_by(&compare);
            self.order[cell.clone()].iter_mut().zip(&keys).for_each(|(item, key)| *item = key.1);
            let mut start = cell.start;
            for part in keys.chunk_by(|a, b| !differ(a.0, b.0)) {
                self.tied.extend((part.len() > 1).then_some(start..start + part.len()));
                changed |= part.len() < cell.len();
                start += part.len();
            }
        }
        changed
    }
}
