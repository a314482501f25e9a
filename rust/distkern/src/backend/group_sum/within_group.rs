//! The group sum for small groups: computes only the entries within groups.
//!
//! It applies if only those have weight: for the smaller of two groups, or for equal groups.

use super::backend::{GroupSumBackend, OUTER_ROUNDINGS, sum_with_magnitudes};
use super::contrast::Contrast;
use super::submatrix::SubmatrixReader;
use crate::cost_model::estimate_within_group_cost_ns;
use crate::error::Result;
use crate::input::Partition;
use crate::numeric::UNIT_ROUNDOFF;
use crate::pairwise::{TILE_COLUMNS, TileReader, TileSpan};
use crate::permutation::PermutationBatch;
use crate::runtime::{AlignedBuffer, ExecutionContext};
use crate::simd::*;

pub(super) struct WithinGroupBackend<'m> {
    centered: SubmatrixReader<'m>,
    sizes: &'m [usize],
    /// Each group with non-zero weight, and that weight.
    weights: Vec<(usize, f64)>,
}

impl<'m> WithinGroupBackend<'m> {
    pub fn new(centered: SubmatrixReader<'m>, contrast: &'m Contrast) -> Self {
        let weights = contrast.compute_within_group_weights().expect("checked by the planner");
        Self { centered, sizes: &contrast.sizes, weights }
    }

    fn iter_sizes(&self) -> impl ExactSizeIterator<Item = usize> {
        self.weights.iter().map(|&(group, _)| self.sizes[group])
    }

    /// The error bound of an `f64` sum whose terms' magnitudes sum to `magnitude`.
    ///
    /// A term is added along its lane of a tile, pairwise across the lanes, and to the sum of its
    /// group's tiles. That is multiplied by a weight, and added to the sum over groups.
    fn compute_error_bound(&self, magnitude: f64) -> f64 {
        // For products of errors, and the rounding of `magnitude` itself.
        const SAFETY_FACTOR: f64 = 1.01;
        let max_size = self.iter_sizes().max().unwrap_or(0);
        let tile_count = max_size.div_ceil(LANES) * max_size.div_ceil(TILE_COLUMNS);
        let within_group = max_size.min(TILE_COLUMNS) + LANES.ilog2() as usize + tile_count;
        let roundings = within_group + 1 + self.weights.len() + OUTER_ROUNDINGS;
        SAFETY_FACTOR * roundings as f64 * UNIT_ROUNDOFF * magnitude
    }

    /// The sum over the pairs of `members`, and the sum of its terms' magnitudes.
    fn sum_members(
        &self,
        reader: &mut TileReader,
        members: &[u32],
        tile: &mut [LaneArray],
    ) -> [f64; 2] {
        let mut totals = [0.0; 2];
        for first_row in (0..members.len().saturating_sub(1)).step_by(LANES) {
            reader.set_rows(&members[first_row..]);
            for first in (first_row..members.len()).step_by(TILE_COLUMNS) {
                let span =
                    TileSpan { first_row, columns: first..members.len().min(first + TILE_COLUMNS) };
                self.centered.fill_tile(reader, members, &span, tile);
                vectorized!(self.centered.matrix.source.simd_level, simd => {
                    let [sum, magnitude] = sum_with_magnitudes(simd, &tile[..span.columns.len()]);
                    totals = [totals[0] + sum.reduce_sum(), totals[1] + magnitude.reduce_sum()];
                });
            }
        }
        totals
    }
}

/// Writes the rows of `group` to `members`, comparing one vector of labels at a time.
#[inline(always)]
fn find_members<S: Simd>(simd: S, labels: &[u32], group: u32, members: &mut Vec<u32>) {
    members.clear();
    let vectors = labels.as_chunks::<LANES>().0;
    for (first_row, vector) in (0..).step_by(LANES).zip(vectors) {
        let mut bits = u32x16::from_slice(simd, vector).simd_eq(group).to_bitmask();
        while bits != 0 {
            members.push(first_row + bits.trailing_zeros());
            bits &= bits - 1;
        }
    }
    let tail = (vectors.len() * LANES) as u32..labels.len() as u32;
    members.extend(tail.filter(|&row| labels[row as usize] == group));
}

impl GroupSumBackend for WithinGroupBackend<'_> {
    fn sum_batch(
        &mut self,
        ctx: &ExecutionContext,
        batch: PermutationBatch,
    ) -> Result<(Vec<f64>, f64)> {
        let matrix = self.centered.matrix;
        let width = matrix.source.count_computed_columns();
        let entry_ns = matrix.estimate_cost_ns(1);
        let cost_ns = batch.len() as f64
            * estimate_within_group_cost_ns(matrix.n(), self.iter_sizes(), width, entry_ns);
        let init =
            || Ok((matrix.create_reader()?, AlignedBuffer::new_zeroed(TILE_COLUMNS)?, Vec::new()));
        let chunks = ctx.map_with_scratch(batch.split_tasks(), cost_ns, init, |ctx, scratch, chunk| {
            let (reader, tile, members) = scratch;
            ctx.advance_progress(chunk.len() as f64 / batch.len() as f64);
            let sum_labeling = |labels: &[u32]| {
                let mut totals = (0.0, 0.0);
                let mut add_group = |members: &[u32], weight: f64| {
                    let [sum, magnitude] = self.sum_members(reader, members, tile);
                    totals = (totals.0 + weight * sum, totals.1 + weight.abs() * magnitude);
                };
                if let [(group, weight)] = self.weights[..] {
                    let label = group as u32;
                    vectorized!(ctx.simd_level, simd => find_members(simd, labels, label, members));
                    add_group(members, weight);
                } else {
                    let partition = Partition::from_codes(labels);
                    let groups: Vec<_> = partition.iter_classes().collect();
                    for &(group, weight) in &self.weights {
                        add_group(groups[group], weight);
                    }
                }
                totals
            };
            Ok(chunk.iter().map(sum_labeling).collect::<Vec<_>>())
        })?;
        let (sums, magnitudes): (_, Vec<f64>) = chunks.into_iter().flatten().unzip();
        Ok((sums, self.compute_error_bound(magnitudes.into_iter().fold(0.0, f64::max))))
    }
}
