//! The witness function of two groups, from each row's sum of entries with each group.

use crate::pairwise::{SortedValues, TileSpan, pad_to_lanes};
use crate::simd::*;

/// One task's sum, for each row, over the other rows of one group.
pub(super) struct MaskedRowSums(Vec<LaneArray>);

impl MaskedRowSums {
    pub fn new(row_count: usize) -> Self {
        Self(vec![[0.0; LANES]; row_count.div_ceil(LANES)])
    }

    /// `masks` is 1 for the group's rows and 0 for the others.
    #[inline(always)]
    pub fn add_tile<S: Simd>(
        &mut self,
        simd: S,
        masks: &[LaneArray],
        span: &TileSpan,
        tile: &[LaneArray],
    ) {
        let row_mask = F64x16::load(simd, &masks[span.first_row / LANES]);
        let mut row_sums = [F64x16::splat(simd, 0.0); 2];
        for (k, square) in (span.columns.start / LANES..).zip(tile.chunks(LANES)) {
            let column_sums = match square.first_chunk() {
                Some(square) => add_square(simd, row_mask, &masks[k], square, &mut row_sums),
                None => add_square(simd, row_mask, &masks[k], &pad_to_lanes(square), &mut row_sums),
            };
            self.0[k] = (F64x16::load(simd, &self.0[k]) + column_sums).to_array();
        }
        let sums = &mut self.0[span.first_row / LANES];
        *sums = (F64x16::load(simd, sums) + (row_sums[0] + row_sums[1])).to_array();
    }

    pub fn merge_tasks<'s>(row_count: usize, tasks: impl Iterator<Item = &'s Self>) -> Vec<f64> {
        let mut sums = vec![0.0; row_count];
        for task in tasks {
            sums.iter_mut().zip(task.0.as_flattened()).for_each(|(sum, term)| *sum += term);
        }
        sums
    }
}

/// Adds a 16 x 16 `square` to the masked `row_sums`, and returns its masked column sums.
#[inline(always)]
fn add_square<S: Simd>(
    simd: S,
    row_mask: F64x16<S>,
    column_mask: &LaneArray,
    square: &[LaneArray; LANES],
    row_sums: &mut [F64x16<S>; 2],
) -> F64x16<S> {
    let mut partial_sums = [row_mask.0; LANES];
    for j in 0..LANES {
        let values = F64x16::load(simd, &square[j]);
        row_sums[j % 2] = values.mul_add(F64x16::splat(simd, column_mask[j]), row_sums[j % 2]);
        partial_sums[j] = values.0.mul_add(row_mask.0, values.1 * row_mask.1);
    }
    F64x16::reduce_sum_each(partial_sums)
}

/// Each row's sums of entries with the other rows of the first group, and of the second.
pub(crate) struct RowSumsByGroup(pub Vec<[f64; 2]>);

impl RowSumsByGroup {
    /// From each row's `sums` over `group`, and its `totals` over both groups.
    pub(super) fn from_totals(group: usize, sums: &[f64], totals: &[f64]) -> Self {
        let split =
            |(&sum, total)| if group == 0 { [sum, total - sum] } else { [total - sum, sum] };
        Self(sums.iter().zip(totals).map(split).collect())
    }

    /// For distances within one column. The gap between two adjacent values is part of a row's
    /// distance to every row on the other side of that gap.
    pub(crate) fn from_sorted(sorted: &SortedValues, labels: &[u32], sizes: [f64; 2]) -> Self {
        let SortedValues { order, values } = sorted;
        let in_second: Vec<bool> = order.iter().map(|&row| labels[row as usize] == 1).collect();
        let mut upper_sums = vec![[0.0; 2]; order.len()];
        let mut sums = [0.0; 2];
        let mut counts_above = [0.0; 2];
        for i in (1..order.len()).rev() {
            let second = f64::from(in_second[i]);
            counts_above = [counts_above[0] + (1.0 - second), counts_above[1] + second];
            sums = [0, 1].map(|a| sums[a] + (values[i] - values[i - 1]) * counts_above[a]);
            upper_sums[i - 1] = sums;
        }
        let mut by_row = vec![[0.0; 2]; order.len()];
        by_row[order[0] as usize] = upper_sums[0];
        sums = [0.0; 2];
        for i in 1..order.len() {
            let second = f64::from(in_second[i]);
            sums = [0, 1]
                .map(|a| sums[a] + (values[i] - values[i - 1]) * (sizes[a] - counts_above[a]));
            by_row[order[i] as usize] = [0, 1].map(|a| sums[a] + upper_sums[i][a]);
            counts_above = [counts_above[0] - (1.0 - second), counts_above[1] - second];
        }
        Self(by_row)
    }

    /// Each row's leave-one-out mean entry with the first group minus that with the second,
    /// centered at the midpoint of that quantity's two group means.
    pub fn compute_witness(&self, labels: &[u32], sizes: &[usize]) -> Vec<f64> {
        let weights = [0, 1].map(|a| [0, 1].map(|b| 1.0 / (sizes[b] - usize::from(a == b)) as f64));
        let midpoint_weights = [0, 1].map(|a| 0.5 / sizes[a] as f64);
        // The leave-one-out mean within a group of one row is undefined.
        let mut midpoint = if sizes.contains(&1) { f64::NAN } else { 0.0 };
        let compute_difference = |(sums, &label): (&[f64; 2], &u32)| {
            let weights = weights[label as usize];
            let difference = sums[0] * weights[0] - sums[1] * weights[1];
            midpoint += difference * midpoint_weights[label as usize];
            difference
        };
        let mut witness: Vec<f64> = self.0.iter().zip(labels).map(compute_difference).collect();
        witness.iter_mut().for_each(|difference| *difference -= midpoint);
        witness
    }
}
