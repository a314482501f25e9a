//! The interface of the group-sum backends, and the U-centered matrix that they read.

use super::submatrix::SubmatrixReader;
use crate::error::Result;
use crate::pairwise::{TileReader, TileSpan, count_tile_tasks};
use crate::permutation::PermutationBatch;
use crate::runtime::{AlignedBuffer, ExecutionContext};
use crate::simd::*;

/// The `f64` roundings that every backend's bound must include for each term: one in centering its
/// entry, one in its weight, and two as the scorer adds the linear part.
pub(super) const OUTER_ROUNDINGS: usize = 4;

/// An algorithm that sums the U-centered matrix under a contrast.
///
/// That matrix has zero row sums, so adding t[a] + t[b] to the weights changes no sum. Each backend
/// selects the t that suits it.
pub(super) trait GroupSumBackend: Send + Sync {
    /// Each labeling's weighted sum over unordered pairs, and one error bound for all of them.
    fn sum_batch(
        &mut self,
        ctx: &ExecutionContext,
        batch: PermutationBatch,
    ) -> Result<(Vec<f64>, f64)>;
}

impl SubmatrixReader<'_> {
    /// Writes the entries above the diagonal in `rows[span.first_row..]` x `rows[span.columns]`.
    /// The `reader` must be set to the former rows.
    pub fn fill_tile(
        &self,
        reader: &TileReader,
        rows: &[u32],
        span: &TileSpan,
        tile: &mut [LaneArray],
    ) {
        let columns = &rows[span.columns.clone()];
        let tile = &mut tile[..columns.len()];
        reader.fill_tile(columns, tile);
        self.center_tile(&rows[span.first_row..], columns, tile);
        span.mask_tile(tile);
    }

    /// The maximum number of additions of a term in [`Self::sum_panels`], with `per_panel` in each.
    pub fn count_additions(&self, per_panel: usize) -> usize {
        let tasks = count_tile_tasks(self.matrix.n());
        per_panel * self.matrix.n().div_ceil(LANES * tasks) + tasks
    }

    /// Calls `add_panel` for each row panel, with a reader that is set to it, scratch memory, its
    /// first row and `batch_len` sums to add to. Returns those sums, and the calls' results.
    pub fn sum_panels<S, T: Send>(
        &self,
        ctx: &ExecutionContext,
        batch_len: usize,
        cost_ns: f64,
        create_scratch: impl Fn() -> Result<S> + Sync,
        add_panel: impl Fn(&ExecutionContext, &TileReader, &mut S, usize, &mut [f64]) -> Result<T>
        + Sync,
    ) -> Result<(Vec<f64>, Vec<T>)> {
        let n = self.matrix.n();
        let count = count_tile_tasks(n);
        let init = || Ok((self.matrix.create_reader()?, create_scratch()?));
        let tasks =
            ctx.map_with_scratch(0..count, cost_ns, init, |ctx, (reader, scratch), task| {
                let mut sums = AlignedBuffer::<f64>::new_zeroed(batch_len)?;
                let mut results = Vec::new();
                for first_row in (task * LANES..n).step_by(count * LANES) {
                    reader.set_rows(&self.matrix.source.row_indices[first_row..]);
                    results.push(add_panel(ctx, reader, scratch, first_row, &mut sums)?);
                    ctx.advance_progress((2 * LANES * (n - first_row)) as f64 / (n * n) as f64);
                }
                Ok((sums, results))
            })?;
        let mut sums = vec![0.0; batch_len];
        for (terms, _) in &tasks {
            sums.iter_mut().zip(terms.iter()).for_each(|(sum, term)| *sum += term);
        }
        Ok((sums, tasks.into_iter().flat_map(|task| task.1).collect()))
    }
}

/// Each of a tile's rows' sum, and its sum of magnitudes.
#[inline(always)]
pub(super) fn sum_with_magnitudes<S: Simd>(simd: S, tile: &[LaneArray]) -> [F64x16<S>; 2] {
    let mut sums = [F64x16::splat(simd, 0.0); 2];
    for column in tile {
        let values = F64x16::load(simd, column);
        sums = [sums[0] + values, sums[1] + values.abs()];
    }
    sums
}
